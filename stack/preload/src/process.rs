//! The process as a whole: loading, its id, and falling silent.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

use sockets_direct::internal::background;

use crate::{config, fork, guard, imports, private, real, report, threads, upgrade};

static PID: AtomicI32 = AtomicI32::new(0);
static IS_SILENT: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

/// Reads the settings now: a server may soon clear its environment and give up its rights.
extern "C" fn on_load() {
    guard::within(|| {
        real::find_all();
        imports::find_all();
        note_id();
        sdp_fabric::descriptors::set_placer(private::adopt);
        threads::on_load();
        background::end_when_idle();
        config::get();
        report::open();
        background::report_others(report::rows);
        fork::hook();
        hook_exit();
    });
}

/// The program's exit handlers and the destructors of its libraries may still use sockets. They
/// all run before a handler that is registered ahead of `main` and belongs to no library.
fn hook_exit() {
    type Handler = extern "C" fn(*mut c_void);
    unsafe extern "C" {
        fn __cxa_atexit(handler: Handler, argument: *mut c_void, library: *mut c_void) -> c_int;
        fn __cxa_at_quick_exit(handler: Handler, library: *mut c_void) -> c_int;
    }
    extern "C" fn on_exit(_: *mut c_void) {
        upgrade::depart();
    }
    // SAFETY: the handler ignores its argument, and this library is never unloaded.
    unsafe {
        __cxa_atexit(on_exit, ptr::null_mut(), ptr::null_mut());
        __cxa_at_quick_exit(on_exit, ptr::null_mut());
    }
}

fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

/// Makes the calling process the owner of this memory.
pub fn note_id() {
    PID.store(pid(), Relaxed);
}

/// The process that owns this memory, without a system call.
pub fn id() -> i32 {
    PID.load(Relaxed)
}

/// True after `vfork`, where the memory is still the parent's but the descriptors are not.
pub fn in_vfork_child() -> bool {
    let known = PID.load(Relaxed);
    known != 0 && known != pid()
}

/// Whether the library has handed everything to the kernel, and must make no system call itself.
#[inline]
pub fn is_silent() -> bool {
    IS_SILENT.load(Relaxed)
}

pub fn fall_silent() {
    IS_SILENT.store(true, Relaxed);
}
