//! The library's threads, which the program does not know that it has.

pub mod ending;
mod last;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use libc::{pthread_attr_t, pthread_t};
pub use sockets_direct::internal::Thread;
use sockets_direct::internal::background::{self, Paused};

use crate::guard::{self, Outcome, THREAD};
use crate::process;
use crate::real::{self, Address, ThreadStart};
use crate::upgrade::{self, Suspended};
use crate::wait::cancel;

const STACK_LEN: usize = 256 << 10;
const START_TIMEOUT: Duration = Duration::from_secs(1);
const START_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Counts of the library's threads that only grow, so that their differences are safe bounds.
static REQUESTED: AtomicU64 = AtomicU64::new(0);
static STARTED: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);
/// Those that the kernel is known to have removed.
static REMOVED: AtomicU64 = AtomicU64::new(0);

/// What the C library takes from every stack, mostly for the program's thread-local variables.
static STACK_OVERHEAD: AtomicUsize = AtomicUsize::new(0);
static SET_STACK_SIZE: Address = Address::new("pthread_attr_setstacksize\0");

pub fn on_load() {
    type MinimumStack = unsafe extern "C" fn(*const pthread_attr_t) -> usize;
    SET_STACK_SIZE.find();
    // SAFETY: that is the function's signature, and zeros are the default attributes.
    let overhead = unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        mem::transmute::<*mut c_void, Option<MinimumStack>>(found).map(|ask| ask(&mem::zeroed()))
    };
    STACK_OVERHEAD.store(overhead.unwrap_or(0), Relaxed);
    ending::watch_this_thread();
}

/// In a child, whose one thread is now its main one.
pub fn after_fork() {
    [&REQUESTED, &STARTED, &ENDED, &REMOVED].iter().for_each(|count| count.store(0, SeqCst));
    last::forget();
    ending::watch_this_thread();
}

/// Starts a thread that is inside the library for life. Call it inside.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    Thread::spawn(name, work)
}

/// Gives each thread that Rust starts a small stack, since it counts against the program's limits.
pub unsafe extern "C" fn set_stack_size(attributes: *mut pthread_attr_t, _: usize) -> c_int {
    type Set = unsafe extern "C" fn(*mut pthread_attr_t, usize) -> c_int;
    let len = STACK_LEN + STACK_OVERHEAD.load(Relaxed);
    // SAFETY: that is its signature, and the caller has given the attributes.
    unsafe { mem::transmute::<usize, Set>(SET_STACK_SIZE.own())(attributes, len) }
}

/// `pthread_create`, for a thread of the library's.
///
/// # Safety
/// As for that function.
pub unsafe fn create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: ThreadStart,
    argument: *mut c_void,
) -> c_int {
    let task = Box::into_raw(Box::new((start, argument)));
    REQUESTED.fetch_add(1, SeqCst);
    // SAFETY: `run` takes the task, if the thread starts.
    let status = unsafe { real::pthread_create(thread, attributes, run, task.cast()) };
    if status == 0 {
        last::watch_if_needed();
    } else {
        REQUESTED.fetch_sub(1, SeqCst);
        // SAFETY: no thread has it.
        drop(unsafe { Box::from_raw(task) });
    }
    status
}

unsafe extern "C-unwind" fn run(task: *mut c_void) -> *mut c_void {
    THREAD.with(|thread| thread.set_inside(true));
    IS_OURS.set(true);
    STARTED.fetch_add(1, SeqCst);
    // SAFETY: `create` has made the task, from what its caller vouched for.
    let result = unsafe {
        let (start, argument) = *Box::from_raw(task.cast::<(ThreadStart, *mut c_void)>());
        start(argument)
    };
    ENDED.fetch_add(1, SeqCst);
    // If this is the last thread, the C library runs the program's exit handlers on it.
    THREAD.with(|thread| thread.set_inside(false));
    result
}

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Whether the library has started the calling thread, which must then not wait for another of them.
pub fn is_ours() -> bool {
    IS_OURS.get()
}

/// Waits until the library's new threads have begun. A child of `_Fork` keeps the C library's record
/// of each, and its `setuid` would wait for ever for one that has not.
pub fn await_starts() {
    // A signal handler may be holding up the `malloc` that a thread's creation needs.
    let began = Instant::now();
    while STARTED.load(SeqCst) < REQUESTED.load(SeqCst) && began.elapsed() < START_TIMEOUT {
        std::thread::sleep(START_POLL_INTERVAL);
    }
}

fn any_runs() -> bool {
    ENDED.load(SeqCst) != REQUESTED.load(SeqCst)
}

/// Ends every thread of the library's, until the result is dropped. That is by hand: a handler may
/// jump away as `enter` returns, and what follows may be cancelled.
fn pause() -> Outcome<ManuallyDrop<(Paused, Suspended)>> {
    guard::enter(|| {
        let (suspended, paused) = cancel::held_off(|| (upgrade::suspend(), background::pause()));
        last::await_end();
        REMOVED.store(ENDED.load(SeqCst), SeqCst);
        Ok(ManuallyDrop::new((paused, suspended)))
    })
}

/// Ends every thread of the library's for good.
pub fn end() {
    if let Ok((paused, suspended)) = pause().map(ManuallyDrop::into_inner) {
        paused.abandon();
        mem::forget(suspended);
    }
}

/// Makes a call of the program's while the library has no thread.
///
/// The kernel refuses some calls to a process with threads, and applies others to one thread only.
/// The C library repeats a change of user in every thread, and aborts if the results differ.
pub fn without<T>(call: impl FnOnce() -> T) -> T {
    if REQUESTED.load(SeqCst) == REMOVED.load(SeqCst) || process::in_vfork_child() {
        return call();
    }
    let paused = pause();
    let result = call();
    if let Ok(paused) = paused {
        guard::within(|| drop(ManuallyDrop::into_inner(paused)));
    }
    result
}
