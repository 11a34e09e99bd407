//! Signal handlers, threads and fork hooks.

use std::ffi::{c_int, c_void};

use libc::{pthread_attr_t, pthread_t, sighandler_t};

use crate::real::{self, ForkHook, ThreadStart};
use crate::wait::cancel;
use crate::{fork, guard, signals, threads};

unsafe extern "C" {
    /// Its address tells this library's registrations from others'.
    static __dso_handle: u8;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    let Some(replaced) = signals::exchange(signal, new.as_ref().copied()) else { return -1 };
    if !old.is_null() {
        *old = replaced;
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    signals::wrap_installed(signal, real::signal(signal, handler))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    signals::wrap_installed(signal, real::sysv_signal(signal, handler))
}

/// What `signal` becomes in a program that is compiled as strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    sysv_signal(signal, handler)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
    signals::wrap_installed(signal, real::sigset(signal, handler))
}

/// A thread that the stack starts is inside the library for life.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: ThreadStart,
    argument: *mut c_void,
) -> c_int {
    // An allocator's fork hooks run while the forking thread is inside.
    if guard::is_inside() && !fork::is_under_way() {
        threads::create(thread, attributes, start, argument)
    } else {
        real::pthread_create(thread, attributes, start, argument)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cancel(thread: pthread_t) -> c_int {
    // Before, so that no thread enters unprotected; after, so that each then looks again.
    guard::within(cancel::announce);
    let status = real::pthread_cancel(thread);
    guard::within(cancel::announce);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int {
    cancel::note_type(kind);
    real::pthread_setcanceltype(kind, old)
}

/// What `pthread_atfork` calls.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __register_atfork(
    prepare: ForkHook,
    parent: ForkHook,
    child: ForkHook,
    owner: *mut c_void,
) -> c_int {
    // The library's own hooks do the work of the stack's.
    if owner.cast_const() == (&raw const __dso_handle).cast() {
        return 0;
    }
    if let Some(function) = prepare.or(child).or(parent) {
        fork::before_foreign_hook(function as *const c_void);
    }
    real::__register_atfork(prepare, parent, child, owner)
}
