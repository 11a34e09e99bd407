//! The process as a whole: its one background thread, and exit.

use std::cell::Cell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;
use std::{ptr, thread};

use super::background::Background;
use super::reactor::Reactor;
use super::{fork, now};

/// A child makes its own, so it inherits no lock in it.
static BACKGROUND: AtomicPtr<Background> = AtomicPtr::new(ptr::null_mut());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn existing() -> Option<&'static Background> {
    // SAFETY: it is null, or leaked.
    unsafe { BACKGROUND.load(Acquire).as_ref() }
}

/// `None` in a process that has had no socket.
pub(super) fn reactor() -> Option<&'static Reactor> {
    existing().map(|background| &background.reactor)
}

pub(super) fn background() -> &'static Background {
    existing().unwrap_or_else(make_background)
}

pub(super) fn abandon_background() {
    BACKGROUND.store(ptr::null_mut(), Relaxed);
}

#[cold]
fn make_background() -> &'static Background {
    static IS_EXIT_HOOKED: AtomicBool = AtomicBool::new(false);
    fork::hook();
    if !IS_EXIT_HOOKED.swap(true, Relaxed) {
        // SAFETY: the function is this crate's, and may run at that moment.
        unsafe { libc::atexit(flush_at_exit) };
    }
    // A child must not inherit the clock half initialized.
    now();
    let new = Box::into_raw(Box::default());
    if BACKGROUND.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).is_err() {
        // SAFETY: no other thread has seen it.
        drop(unsafe { Box::from_raw(new) });
    }
    background()
}

/// Does what the kernel does for TCP: ends every stream, and delivers what was written.
extern "C" fn flush_at_exit() {
    let Some(reactor) = reactor() else { return };
    IS_EXITING_THREAD.set(true);
    IS_EXITING.store(true, Relaxed);
    let mut unfinished = reactor.handlers();
    while {
        unfinished.retain(|handler| !handler.finish_for_exit());
        !unfinished.is_empty()
    } {
        thread::sleep(Duration::from_millis(1));
    }
    sdp_fabric::disconnect_for_exit();
}

/// A thread that writes while another exits would never have seen an error from TCP. This holds the
/// writer back, but not for ever, in case an exit handler waits for it.
#[cold]
pub(crate) fn yield_to_exit() {
    if IS_EXITING.load(Relaxed) && !IS_EXITING_THREAD.get() {
        thread::sleep(Duration::from_secs(2));
    }
}
