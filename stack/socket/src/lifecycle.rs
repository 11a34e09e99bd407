//! The process as a whole: the first socket, fork, and exit.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;
use std::{io, ptr, thread};

use crate::background::Background;
use crate::connection::Connection;
use crate::{fork, survey};

static BACKGROUND: AtomicPtr<Background> = AtomicPtr::new(ptr::null_mut());
/// Not a mutex, which a child could inherit locked.
static STARTING: AtomicBool = AtomicBool::new(false);
static HOOKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn running() -> Option<&'static Background> {
    // SAFETY: it is null, or was made from a `&'static`.
    unsafe { BACKGROUND.load(Acquire).as_ref() }
}

/// This process's background thread, which the first call starts.
pub(crate) fn background() -> io::Result<&'static Background> {
    if let Some(background) = running() {
        return Ok(background);
    }
    while STARTING.swap(true, Acquire) {
        thread::yield_now();
    }
    if !HOOKED.swap(true, Relaxed) {
        // SAFETY: all are functions of this crate that may run at those moments.
        unsafe {
            libc::pthread_atfork(Some(fork::prepare), Some(fork::in_parent), Some(forget_parent));
            libc::atexit(flush_at_exit);
        }
    }
    let started = running().map_or_else(start, Ok);
    if let Ok(background) = started {
        BACKGROUND.store(ptr::from_ref(background).cast_mut(), Release);
    }
    STARTING.store(false, Release);
    started
}

fn start() -> io::Result<&'static Background> {
    let background = Background::start()?;
    if let Err(error) = survey::open_office(background) {
        tracing::warn!(%error, "this process will not show in sdp stat");
    }
    Ok(background)
}

/// False in a child, for what it inherited.
#[inline(always)]
pub(crate) fn is_current(background: &Background) -> bool {
    ptr::eq(BACKGROUND.load(Relaxed), background)
}

#[cold]
pub(crate) fn inherited() -> io::Error {
    let reason =
        "a forked child can use only inheritable SDP sockets, on shm, that were open at the fork";
    io::Error::new(io::ErrorKind::Unsupported, reason)
}

/// The thread is gone, and sockets that are not shared stay the parent's.
extern "C" fn forget_parent() {
    BACKGROUND.store(ptr::null_mut(), Relaxed);
    STARTING.store(false, Relaxed);
    survey::close_in_child();
    sdp_fabric::forget_after_fork();
    fork::in_child();
}

/// Does what the kernel does for TCP: ends every stream, and delivers what was written.
extern "C" fn flush_at_exit() {
    let Some(background) = running() else { return };
    IS_EXITING_THREAD.set(true);
    EXITING.store(true, Relaxed);
    let mut unfinished = background.all::<Connection>();
    while {
        unfinished.retain(|connection| !connection.finish_for_exit());
        !unfinished.is_empty()
    } {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A thread that writes while another exits would never have seen an error from TCP. It is held
/// back, but not for ever, in case an exit handler waits for it.
#[cold]
pub(crate) fn yield_to_exit() {
    if EXITING.load(Relaxed) && !IS_EXITING_THREAD.get() {
        thread::sleep(Duration::from_secs(2));
    }
}
