//! Thread cancellation. It unwinds the stack, so it may act only outside the library.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

use sockets_direct::internal::Parker;

use crate::guard::{Outcome, Stop, lock};
use crate::real;

const DISABLE: c_int = 1;
const DEFERRED: c_int = 0;

/// Calls of `pthread_cancel` so far, whichever thread they were for. It is above zero too once any
/// thread [is asynchronous](IS_ASYNCHRONOUS).
static REQUESTS: AtomicU32 = AtomicU32::new(0);

/// The program has asked that a thread's cancellation may act at any instruction.
static IS_ASYNCHRONOUS: AtomicBool = AtomicBool::new(false);

/// The parker of every thread that has slept in the library.
pub static PARKERS: Mutex<Vec<Weak<Parker>>> = Mutex::new(Vec::new());

thread_local! {
    static REGISTERED: RefCell<Weak<Parker>> = const { RefCell::new(Weak::new()) };
    static SEEN: Cell<u32> = const { Cell::new(0) };
}

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Sends every waiting thread back to a cancellation point.
pub fn announce() {
    REQUESTS.fetch_add(1, SeqCst);
    wake_all();
}

/// Wakes every thread that sleeps in the library. False if no other thread ever has.
pub fn wake_all() -> bool {
    let parkers: Vec<_> = lock(&PARKERS).iter().filter_map(Weak::upgrade).collect();
    parkers.iter().for_each(Wake::wake_by_ref);
    parkers.len() > usize::from(has_parker())
}

/// Has [`announce`] wake the calling thread through its `parker`.
pub fn register(parker: &Arc<Parker>) {
    let _ = REGISTERED.try_with(|registered| {
        if registered.borrow().as_ptr() != Arc::as_ptr(parker) {
            registered.replace(Arc::downgrade(parker));
            let mut parkers = lock(&PARKERS);
            parkers.retain(|known| known.strong_count() > 0);
            parkers.push(Arc::downgrade(parker));
        }
    });
}

pub fn has_parker() -> bool {
    REGISTERED.try_with(|registered| registered.borrow().strong_count() > 0).unwrap_or(false)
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

fn set_type(kind: c_int) -> c_int {
    let mut old = DEFERRED;
    // SAFETY: `old` is writable.
    unsafe { real::pthread_setcanceltype(kind, &mut old) };
    old
}

/// The program gives a thread this type of cancellation.
pub fn note_type(kind: c_int) {
    if kind != DEFERRED && !IS_ASYNCHRONOUS.load(SeqCst) {
        REQUESTS.fetch_add(1, SeqCst);
        IS_ASYNCHRONOUS.store(true, SeqCst);
    }
}

/// Runs a signal handler. The C library makes cancellation asynchronous during a blocking call, and
/// it would stay so in a handler that interrupts the call, and for good after a jump out of that.
pub fn deferred(handler: impl FnOnce()) {
    let kind = (!IS_ASYNCHRONOUS.load(SeqCst)).then(|| set_type(DEFERRED));
    handler();
    kind.filter(|kind| *kind != DEFERRED).map(set_type);
}

/// For a call of the library's that may be a cancellation point. The program's first cancellation
/// can come after this thread has entered, and so after [`suspend`] has done nothing.
#[inline(never)]
pub fn held_off<T>(call: impl FnOnce() -> T) -> T {
    let state = set_state(DISABLE);
    let result = call();
    set_state(state);
    result
}

/// The thread's settings before [`suspend`].
#[derive(Clone, Copy)]
pub struct Suspension {
    state: c_int,
    kind: c_int,
}

/// Holds off cancellation, in a program that has used it. An asynchronous one must not find the thread
/// inside the library, so that is deferred before the thread may `enter`.
#[inline(always)]
pub fn suspend(enter: impl FnOnce()) -> Option<Suspension> {
    if REQUESTS.load(Relaxed) == 0 {
        enter();
        return None;
    }
    let kind = if IS_ASYNCHRONOUS.load(Relaxed) { set_type(DEFERRED) } else { DEFERRED };
    enter();
    Some(Suspension { state: set_state(DISABLE), kind })
}

/// An asynchronous cancellation acts at once, so the thread must `leave` the library before that.
#[inline(always)]
pub fn resume(suspension: Option<Suspension>, leave: impl FnOnce()) {
    let Some(Suspension { state, kind }) = suspension else { return leave() };
    set_state(state);
    leave();
    if kind != DEFERRED {
        set_type(kind);
    }
}
