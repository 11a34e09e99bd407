//! Thread cancellation. It unwinds the stack, so it may act only outside the library.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::alarm;
use crate::guard::{Outcome, Stop};

const DISABLE: c_int = 1;

/// Calls of `pthread_cancel` so far, whichever thread they were for.
static REQUESTS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static SEEN: Cell<u32> = const { Cell::new(0) };
}

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Sends every waiting thread back to a cancellation point.
pub fn announce() {
    REQUESTS.fetch_add(1, SeqCst);
    alarm::ring_all();
}

#[inline]
pub fn check() -> Outcome<()> {
    match REQUESTS.load(SeqCst) {
        0 => Ok(()),
        requests if SEEN.replace(requests) == requests => Ok(()),
        _ => Err(Stop::Restart),
    }
}

/// A cancellation point. Call it outside the library.
#[inline]
pub fn point() {
    if REQUESTS.load(Relaxed) != 0 {
        pthread_testcancel();
    }
}

fn set_state(state: c_int) -> c_int {
    let mut old = 0;
    // SAFETY: `old` is writable.
    unsafe { pthread_setcancelstate(state, &mut old) };
    old
}

/// Holds off cancellation, in a program that has used it.
#[inline]
pub fn suspend() -> Option<c_int> {
    (REQUESTS.load(Relaxed) != 0).then(|| set_state(DISABLE))
}

#[inline]
pub fn resume(state: Option<c_int>) {
    if let Some(state) = state {
        set_state(state);
    }
}
