//! Signal handlers, threads and fork hooks.

use std::ffi::{c_int, c_void};

use libc::{pthread_attr_t, pthread_t, sighandler_t};

use crate::guard::{self, THREAD};
use crate::process::{self, Hooks};
use crate::real::{self, ForkHook, ThreadStart};
use crate::signals;
use crate::wait::cancel;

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

unsafe extern "C-unwind" fn start_inside(task: *mut c_void) -> *mut c_void {
    THREAD.with(|thread| thread.set_inside(true));
    let (start, argument) = *Box::from_raw(task.cast::<(ThreadStart, *mut c_void)>());
    start(argument)
}

/// A thread that the stack starts is inside the library for life.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: ThreadStart,
    argument: *mut c_void,
) -> c_int {
    if !guard::is_inside() {
        return real::pthread_create(thread, attributes, start, argument);
    }
    let task = Box::into_raw(Box::new((start, argument)));
    let status = real::pthread_create(thread, attributes, start_inside, task.cast());
    if status != 0 {
        drop(Box::from_raw(task));
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cancel(thread: pthread_t) -> c_int {
    // Before, so that no thread enters unprotected; after, so that each then looks again.
    guard::within(cancel::announce);
    let status = real::pthread_cancel(thread);
    guard::within(cancel::announce);
    status
}

/// What `pthread_atfork` calls.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __register_atfork(
    prepare: ForkHook,
    parent: ForkHook,
    child: ForkHook,
    owner: *mut c_void,
) -> c_int {
    if owner.cast_const() != (&raw const __dso_handle).cast() {
        return real::__register_atfork(prepare, parent, child, owner);
    }
    if process::add_hooks(Hooks { prepare, parent, child }) { 0 } else { libc::ENOMEM }
}
