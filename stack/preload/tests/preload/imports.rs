//! What the library takes from the process, where a program or another library may replace it.

use std::ffi::CStr;

use elf::ElfBytes;
use elf::endian::AnyEndian;

use crate::support::*;

/// Before a name is added here, consider who hooks it, and whether it calls `malloc`. A function that
/// sleeps, reads a clock or does I/O belongs in `src/imports.rs`.
const ALLOWED: &[&str] = &[
    // The toolchain's, and the loader's.
    "_ITM_* _Unwind_* __gmon_start__ __cxa_atexit __cxa_finalize __tls_get_addr __errno_location",
    "__cxa_at_quick_exit __stack_chk_* dl_iterate_phdr dladdr dlclose dlerror dlopen dlsym getauxval",
    // They only compute.
    "bcmp memcmp memcpy memmove memset strlen __xpg_strerror_r fnmatch __libc_current_sigrtm*",
    "sigaddset sigemptyset sigfillset sigismember",
    // They act for the program, or tell of its state.
    "__chk_fail abort exit raise fileno getdtablesize getenv getcwd program_invocation_short_name",
    "pthread_setcancelstate pthread_testcancel sysconf gnu_get_libc_version",
    // A sanitizer has to see threads begin and end.
    "pthread_attr_* pthread_detach pthread_getattr_np pthread_join pthread_self pthread_setname_np",
    "pthread_key_* pthread_getspecific pthread_setspecific pthread_mutexattr_* pthread_mutex_init",
    "pthread_mutex_consistent pause sigaltstack",
    // For rules, logs and the search for interfaces and adapters.
    "getifaddrs freeifaddrs if_nametoindex getpwuid_r syslog closedir dirfd readdir64",
    "stat64 fstat64 __xstat64 __fxstat64",
];

fn is_allowed(name: &str) -> bool {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == pattern,
    };
    ALLOWED.iter().flat_map(|names| names.split(' ')).any(matches)
}

/// A relocation also shows a call of a function that the library itself exports.
#[test]
fn only_harmless_names_are_left_to_the_loader() {
    let bytes = std::fs::read(library()).unwrap();
    let file = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap();
    let (symbols, strings) = file.dynamic_symbol_table().unwrap().unwrap();
    let names: Vec<_> = (file.section_headers().unwrap().iter())
        .filter_map(|section| file.section_data_as_relas(&section).ok())
        .flatten()
        .filter(|relocation| relocation.r_sym != 0)
        .map(|relocation| symbols.get(relocation.r_sym as usize).unwrap().st_name)
        .map(|name| strings.get(name as usize).unwrap())
        .collect();
    assert!(names.contains(&"dlsym"), "{names:?}");
    let others: Vec<_> = names.into_iter().filter(|name| !is_allowed(name)).collect();
    assert!(others.is_empty(), "{others:?}");
}

#[test]
fn the_program_keeps_its_own_malloc_and_clock() {
    under(&["upgrade"], || {
        let home_of = |name: &CStr| unsafe {
            let mut info = std::mem::zeroed();
            assert_ne!(libc::dladdr(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()), &mut info), 0);
            CStr::from_ptr(info.dli_fname).to_string_lossy()
        };
        assert!(home_of(c"close").contains("libsdp_preload"));
        for name in [c"malloc", c"free", c"clock_gettime", c"pthread_attr_setstacksize"] {
            assert!(!home_of(name).contains("libsdp_preload"), "{name:?}");
        }
    });
}
