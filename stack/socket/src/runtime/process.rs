//! The process as a whole: the start of the background thread, fork, and exit.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use super::reactor::Reactor;
use super::{EventHandler, ForkStage, Held, diag, lock, now};

static REACTOR: AtomicPtr<Reactor> = AtomicPtr::new(ptr::null_mut());
/// Not a mutex, which a child could inherit locked.
static IS_STARTING: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
    static FORK: RefCell<Option<Fork>> = const { RefCell::new(None) };
}

pub(super) fn running() -> Option<&'static Reactor> {
    // SAFETY: it is null, or was made from a `&'static`.
    unsafe { REACTOR.load(Acquire).as_ref() }
}

/// This process's background thread, which the first call starts.
pub(super) fn start() -> io::Result<&'static Reactor> {
    if let Some(reactor) = running() {
        return Ok(reactor);
    }
    while IS_STARTING.swap(true, Acquire) {
        thread::yield_now();
    }
    let started = running().map_or_else(start_first, Ok);
    IS_STARTING.store(false, Release);
    started
}

fn start_first() -> io::Result<&'static Reactor> {
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    if !IS_HOOKED.swap(true, Relaxed) {
        // SAFETY: the functions are this crate's, and may run at those moments.
        unsafe {
            libc::pthread_atfork(Some(prepare_fork), Some(in_parent), Some(in_child));
            libc::atexit(flush_at_exit);
        }
    }
    // A child must not inherit the clock half initialized.
    now();
    let reactor = Reactor::start()?;
    REACTOR.store(ptr::from_ref(reactor).cast_mut(), Release);
    if let Err(error) = diag::serve() {
        tracing::warn!(%error, "this process will not show in sdp stat");
    }
    Ok(reactor)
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
    let Some(reactor) = running() else { return };
    let mut fork = Fork { guards: vec![Box::new(lock(&reactor.working))], handlers: Vec::new() };
    // An `accept` adds a connection under its listener's lock, so each stage lists the handlers anew.
    for stage in [ForkStage::Listeners, ForkStage::Connections] {
        for handler in reactor.handlers() {
            // SAFETY: `Fork` keeps the handler for longer than its guard.
            fork.guards.extend(unsafe { &*Arc::as_ptr(&handler) }.hold_for_fork(stage));
            fork.handlers.push(handler);
        }
    }
    fork.guards.push(Box::new(lock(&reactor.table)));
    FORK.set(Some(fork));
}

extern "C" fn in_parent() {
    FORK.take();
}

/// The child has no background thread, and the sockets that are not shared stay the parent's.
extern "C" fn in_child() {
    let parent = running();
    REACTOR.store(ptr::null_mut(), Relaxed);
    IS_STARTING.store(false, Relaxed);
    sdp_fabric::forget_after_fork();
    if let (Some(parent), Some(fork)) = (parent, FORK.take()) {
        drop(fork);
        // A socket that the child drops must really close, so the parent's table lets go of it.
        let handlers = mem::take(&mut lock(&parent.table).handlers);
        handlers.values().for_each(|(handler, _)| handler.clone().forked());
    }
}

/// Does what the kernel does for TCP: ends every stream, and delivers what was written.
extern "C" fn flush_at_exit() {
    let Some(reactor) = running() else { return };
    IS_EXITING_THREAD.set(true);
    IS_EXITING.store(true, Relaxed);
    let mut unfinished = reactor.handlers();
    while {
        unfinished.retain(|handler| !handler.finish_for_exit());
        !unfinished.is_empty()
    } {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A thread that writes while another exits would never have seen an error from TCP. This holds the
/// writer back, but not for ever, in case an exit handler waits for it.
#[cold]
pub(crate) fn yield_to_exit() {
    if IS_EXITING.load(Relaxed) && !IS_EXITING_THREAD.get() {
        thread::sleep(Duration::from_secs(2));
    }
}
