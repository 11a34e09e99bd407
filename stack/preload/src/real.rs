//! The C library's own versions of the functions that this library replaces.
//!
//! Those that can be cancellation points, or run signal handlers, may unwind.

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd,
    pthread_attr_t, pthread_t, sighandler_t, sigset_t, sockaddr, socklen_t, timespec, timeval,
};

type Text = *const c_char;
type Texts = *const *const c_char;
pub type ForkHook = Option<unsafe extern "C" fn()>;
pub type CloneStart = Option<unsafe extern "C" fn(*mut c_void) -> c_int>;
pub type ThreadStart = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// Stands in for a function that this C library lacks.
extern "C" fn missing() -> isize {
    crate::guard::set_errno(libc::ENOSYS);
    -1
}

/// These keep records of every thread or handler in a sanitizer or a runtime that replaces them.
const NEVER_BYPASSED: [&str; 3] = ["pthread_create\0", "sigaction\0", "__register_atfork\0"];

/// Where a function is.
pub struct Address {
    /// With a NUL at its end.
    name: &'static str,
    /// The next definition, which may be that of another preloaded library.
    next: AtomicUsize,
    /// The C library's, if that is another one.
    own: AtomicUsize,
}

impl Address {
    pub const fn new(name: &'static str) -> Self {
        Self { name, next: AtomicUsize::new(0), own: AtomicUsize::new(0) }
    }

    /// Call it at load: `dlopen` allocates.
    pub fn find(&self) {
        static C_LIBRARY: LazyLock<usize> = LazyLock::new(|| {
            // SAFETY: it is loaded already, so no code of it runs.
            unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) as _ }
        });
        if self.next() != missing_address()
            && *C_LIBRARY != 0
            && !NEVER_BYPASSED.contains(&self.name)
        {
            // SAFETY: the handle stays open, and the name ends with a NUL.
            let own = unsafe { libc::dlsym(*C_LIBRARY as _, self.name.as_ptr().cast()) } as usize;
            self.own.store(if own == self.next() { 0 } else { own }, Relaxed);
        }
    }

    #[inline]
    fn next(&self) -> usize {
        match self.next.load(Relaxed) {
            0 => {
                let found = address_of(self.name);
                self.next.store(found, Relaxed);
                found
            }
            known => known,
        }
    }

    /// For the library's own calls, which no hook may see.
    #[inline]
    pub fn own(&self) -> usize {
        match self.own.load(Relaxed) {
            0 => self.next(),
            own => own,
        }
    }

    /// The program's calls go on to other libraries' hooks.
    #[inline]
    fn for_caller(&self) -> usize {
        match self.own.load(Relaxed) {
            own if own != 0 && crate::guard::is_inside() => own,
            _ => self.next(),
        }
    }
}

fn missing_address() -> usize {
    missing as extern "C" fn() -> isize as usize
}

/// Before version 2.34 the C library has it in another file, which the program may load only later.
fn load_forkpty() {
    if address_of("forkpty\0") == missing_address() {
        // SAFETY: that file is part of the C library, and runs no code when it is loaded.
        unsafe { libc::dlopen(c"libutil.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL) };
    }
}

/// The next function whose name, with a NUL at its end, is `name`.
#[cold]
pub fn address_of(name: &str) -> usize {
    // SAFETY: the name ends with a NUL.
    match unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) } as usize {
        0 => missing_address(),
        found => found,
    }
}

macro_rules! real {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[allow(non_upper_case_globals)]
        mod address {
            $(pub static $name: super::Address = super::Address::new(concat!(stringify!($name), "\0"));)*
        }

        $(
            /// # Safety
            /// As for the C function.
            #[inline]
            #[allow(clippy::too_many_arguments, non_snake_case)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                let address = address::$name.for_caller();
                // SAFETY: that is the function's signature. On Linux's 64-bit ABIs, variadic
                // integers are passed as fixed ones are.
                let call = || unsafe { std::mem::transmute::<usize, Function>(address)($($argument),*) };
                if crate::guard::is_inside() { crate::wait::cancel::held_off(call) } else { call() }
            }
        )*

        /// Looks all of them up now, since that cannot be done in a signal handler.
        pub fn find_all() {
            load_forkpty();
            $(address::$name.find();)*
        }
    };
}

real! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn listen(fd: c_int, backlog: c_int) -> c_int;
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t)
        -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t)
        -> c_int;

    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize;
    fn preadv2(fd: c_int, vectors: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize;
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr,
        from_len: *mut socklen_t) -> isize;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int,
        timeout: *mut timespec) -> c_int;
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> isize;
    fn pwritev2(fd: c_int, vectors: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize;
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr,
        to_len: socklen_t) -> isize;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    fn sendfile(to: c_int, from: c_int, at: *mut off_t, len: usize) -> isize;
    fn splice(from: c_int, from_at: *mut off_t, to: c_int, to_at: *mut off_t, len: usize,
        flags: c_uint) -> isize;

    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t)
        -> c_int;
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, urgent: *mut fd_set,
        timeout: *mut timeval) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, urgent: *mut fd_set,
        timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_create(size: c_int) -> c_int;
    fn epoll_create1(flags: c_int) -> c_int;
    fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    fn epoll_wait(epoll: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int;
    fn epoll_pwait(epoll: c_int, events: *mut epoll_event, count: c_int, timeout: c_int,
        mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(epoll: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec,
        mask: *const sigset_t) -> c_int;

    fn open(path: Text, flags: c_int, mode: c_uint) -> c_int;
    fn open64(path: Text, flags: c_int, mode: c_uint) -> c_int;
    fn __open_2(path: Text, flags: c_int) -> c_int;
    fn __open64_2(path: Text, flags: c_int) -> c_int;
    fn openat(directory: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int;
    fn openat64(directory: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int;
    fn pipe(ends: *mut c_int) -> c_int;
    fn pipe2(ends: *mut c_int, flags: c_int) -> c_int;
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, ends: *mut c_int) -> c_int;
    fn fopen(path: Text, mode: Text) -> *mut FILE;
    fn fopen64(path: Text, mode: Text) -> *mut FILE;
    fn opendir(path: Text) -> *mut c_void;
    fn close(fd: c_int) -> c_int;
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, new: c_int) -> c_int;
    fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;
    fn eventfd(initial: c_uint, flags: c_int) -> c_int;
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize)
        -> c_long;
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE;
    fn fclose(file: *mut FILE) -> c_int;

    fn setuid(user: libc::uid_t) -> c_int;
    fn setgid(group: libc::gid_t) -> c_int;
    fn seteuid(user: libc::uid_t) -> c_int;
    fn setegid(group: libc::gid_t) -> c_int;
    fn setreuid(actual: libc::uid_t, effective: libc::uid_t) -> c_int;
    fn setregid(actual: libc::gid_t, effective: libc::gid_t) -> c_int;
    fn setresuid(actual: libc::uid_t, effective: libc::uid_t, saved: libc::uid_t) -> c_int;
    fn setresgid(actual: libc::gid_t, effective: libc::gid_t, saved: libc::gid_t) -> c_int;
    fn setgroups(count: usize, groups: *const libc::gid_t) -> c_int;
    fn initgroups(user: Text, group: libc::gid_t) -> c_int;
    fn capset(header: *mut c_void, data: *const c_void) -> c_int;
    fn unshare(flags: c_int) -> c_int;
    fn setns(fd: c_int, kind: c_int) -> c_int;
    fn mlockall(flags: c_int) -> c_int;

    fn execv(path: Text, arguments: Texts) -> c_int;
    fn execvp(file: Text, arguments: Texts) -> c_int;
    fn execve(path: Text, arguments: Texts, environment: Texts) -> c_int;
    fn execvpe(file: Text, arguments: Texts, environment: Texts) -> c_int;
    fn fexecve(fd: c_int, arguments: Texts, environment: Texts) -> c_int;
    fn execveat(directory: c_int, path: Text, arguments: Texts, environment: Texts, flags: c_int)
        -> c_int;
    fn posix_spawn(pid: *mut pid_t, path: Text, actions: *const c_void, attributes: *const c_void,
        arguments: Texts, environment: Texts) -> c_int;
    fn posix_spawnp(pid: *mut pid_t, file: Text, actions: *const c_void, attributes: *const c_void,
        arguments: Texts, environment: Texts) -> c_int;
    fn posix_spawn_file_actions_adddup2(actions: *mut c_void, fd: c_int, new: c_int) -> c_int;
    fn system(command: Text) -> c_int;
    fn popen(command: Text, mode: Text) -> *mut FILE;
    fn fork() -> pid_t;
    fn forkpty(master: *mut c_int, name: *mut c_char, settings: *const c_void, size: *const c_void)
        -> pid_t;
    fn _Fork() -> pid_t;
    fn clone(start: CloneStart, stack: *mut c_void, flags: c_int, argument: *mut c_void,
        parent_tid: usize, tls: usize, child_tid: usize) -> c_int;
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int;
    fn longjmp(place: *mut c_void, value: c_int) -> ();
    fn _longjmp(place: *mut c_void, value: c_int) -> ();
    fn siglongjmp(place: *mut c_void, value: c_int) -> ();
    fn __longjmp_chk(place: *mut c_void, value: c_int) -> ();
    fn _exit(status: c_int) -> ();
    fn _Exit(status: c_int) -> ();
    fn vdprintf(fd: c_int, format: Text, list: *mut c_void) -> c_int;
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: Text, list: *mut c_void) -> c_int;

    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn pthread_create(thread: *mut pthread_t, attributes: *const pthread_attr_t, start: ThreadStart,
        argument: *mut c_void) -> c_int;
    fn pthread_cancel(thread: pthread_t) -> c_int;
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int;
    fn __register_atfork(prepare: ForkHook, parent: ForkHook, child: ForkHook, owner: *mut c_void)
        -> c_int;
}
