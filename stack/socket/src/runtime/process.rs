//! The process as a whole: fork and exit.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;
use std::{io, ptr, thread};

use super::background::{self, Background};
use super::reactor::Reactor;
use super::{EventHandler, ForkStage, Held, lock, now};

/// A child makes its own, so it inherits no lock in it.
static BACKGROUND: AtomicPtr<Background> = AtomicPtr::new(ptr::null_mut());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
    static FORK: RefCell<Option<Fork>> = const { RefCell::new(None) };
}

fn existing() -> Option<&'static Background> {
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

/// Registers the fork hooks. A fork that has begun already does not run them.
pub(super) fn hook_fork() {
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    if !IS_HOOKED.swap(true, Relaxed) {
        // SAFETY: the functions are this crate's, and may run at those moments.
        unsafe { libc::pthread_atfork(Some(prepare_fork), Some(in_parent), Some(in_child)) };
    }
}

#[cold]
fn make_background() -> &'static Background {
    static IS_EXIT_HOOKED: AtomicBool = AtomicBool::new(false);
    hook_fork();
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

#[cold]
pub(crate) fn inherited() -> io::Error {
    let reason =
        "a forked child can use only inheritable SDP sockets, on shm, that were open at the fork";
    io::Error::new(io::ErrorKind::Unsupported, reason)
}

/// The locks that the forking thread holds. The guards are dropped before the handlers they borrow.
struct Fork {
    guards: Vec<Box<dyn Held>>,
    handlers: Vec<Arc<dyn EventHandler>>,
}

extern "C" fn prepare_fork() {
    let Some(reactor) = reactor() else { return };
    let mut fork = Fork { guards: vec![Box::new(lock(&reactor.working))], handlers: Vec::new() };
    // An `accept` adds a connection under its listener's lock, so each stage lists the handlers anew.
    for stage in [ForkStage::Listeners, ForkStage::Connections] {
        for handler in reactor.handlers() {
            // SAFETY: `Fork` keeps the handler for longer than its guard.
            fork.guards.extend(unsafe { &*Arc::as_ptr(&handler) }.hold_for_fork(stage));
            fork.handlers.push(handler);
        }
    }
    fork.guards.push(Box::new(sdp_fabric::verbs::hold_library()));
    let mut table = lock(&reactor.table);
    // The child gets every mapping, so none that exists now may serve a later connection.
    table.spares = None;
    fork.guards.push(Box::new(table));
    FORK.set(Some(fork));
}

extern "C" fn in_parent() {
    FORK.take();
}

/// The child has no background thread, and the sockets that are not shared stay the parent's.
extern "C" fn in_child() {
    let parent = existing();
    abandon_background();
    sdp_fabric::forget_after_fork();
    if let (Some(parent), Some(fork)) = (parent, FORK.take()) {
        drop(fork);
        background::disown(parent);
    }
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
