//! The C library's own versions of the functions that this library replaces.
//!
//! Those that can be cancellation points, or run signal handlers, may unwind.

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd,
    pthread_attr_t, pthread_t, sighandler_t, sigset_t, sockaddr, socklen_t, timespec, timeval,
};

type Text = *const c_char;
type Texts = *const *const c_char;
pub type ForkHook = Option<unsafe extern "C" fn()>;
pub type ThreadStart = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// Stands in for a function that this C library lacks.
extern "C" fn missing() -> isize {
    crate::guard::set_errno(libc::ENOSYS);
    -1
}

#[cold]
fn find(name: &str, address: &AtomicUsize) -> usize {
    // SAFETY: the name ends with a NUL.
    let found = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) } as usize;
    let found = if found == 0 { missing as extern "C" fn() -> isize as usize } else { found };
    address.store(found, Relaxed);
    found
}

/// The function whose name, with a NUL at its end, is `name`.
pub fn address_of(name: &str) -> usize {
    find(name, &AtomicUsize::new(0))
}

macro_rules! real {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[allow(non_upper_case_globals)]
        mod address {
            $(pub static $name: super::AtomicUsize = super::AtomicUsize::new(0);)*
        }

        $(
            /// # Safety
            /// As for the C function.
            #[inline]
            #[allow(clippy::too_many_arguments, non_snake_case)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                let address = match address::$name.load(Relaxed) {
                    0 => find(concat!(stringify!($name), "\0"), &address::$name),
                    known => known,
                };
                // SAFETY: that is the function's signature. On Linux's 64-bit ABIs, variadic
                // integers are passed as fixed ones are.
                unsafe { std::mem::transmute::<usize, Function>(address)($($argument),*) }
            }
        )*

        /// Looks all of them up now, since that cannot be done in a signal handler.
        pub fn find_all() {
            $(find(concat!(stringify!($name), "\0"), &address::$name);)*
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
    fn daemon(keeps_directory: c_int, keeps_stdio: c_int) -> c_int;
    fn _Fork() -> pid_t;
    fn _exit(status: c_int) -> ();
    fn _Exit(status: c_int) -> ();
    fn quick_exit(status: c_int) -> ();
    fn vdprintf(fd: c_int, format: Text, list: *mut c_void) -> c_int;
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: Text, list: *mut c_void) -> c_int;

    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn pthread_create(thread: *mut pthread_t, attributes: *const pthread_attr_t, start: ThreadStart,
        argument: *mut c_void) -> c_int;
    fn pthread_cancel(thread: pthread_t) -> c_int;
    fn __register_atfork(prepare: ForkHook, parent: ForkHook, child: ForkHook, owner: *mut c_void)
        -> c_int;
}
