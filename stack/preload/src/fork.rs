//! A fork holds every lock of the library, so that the child inherits none that is held for good.
//!
//! The C library then waits for `malloc`, which a signal may have interrupted in another thread. If
//! that signal's handler uses a socket, each waits for the other. So such a handler *breaks* the
//! fork: it releases the locks. The child that follows may inherit work that is half done, so it
//! exits at once, and the parent forks again.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{mem, ptr, thread};

use libc::pid_t;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::futex;
use sockets_direct::internal;

use crate::epoll::{self, Epoll};
use crate::guard::{self, THREAD, lock};
use crate::shared::Shared;
use crate::socket::Socket;
use crate::wait::cancel;
use crate::{heap, private, process, real, table, threads, upgrade};

/// A handler counts its wait in turns, since a long copy of the memory stalls it too.
const TURN: Duration = Duration::from_millis(10);
/// Each attempt gets so many more than the one before, so that a fork that is merely slow succeeds.
const TURNS_PER_ATTEMPT: u32 = 20;

/// The child and a handler race to replace the first of these, so both processes know the outcome.
const UNDECIDED: u8 = 0;
const INTACT: u8 = 1;
const BROKEN: u8 = 2;

static IS_HOOKED: AtomicBool = AtomicBool::new(false);

/// The fork that a handler may break. Whoever replaces it with null has its locks.
static BREAKABLE: AtomicPtr<Fork> = AtomicPtr::new(ptr::null_mut());
static TURNS_LEFT: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORK: Cell<*mut Fork> = const { Cell::new(ptr::null_mut()) };
    /// For the coming fork, if its caller can repeat it: the number of the attempt.
    static ATTEMPT: Cell<Option<u32>> = const { Cell::new(None) };
    static WAS_BROKEN: Cell<bool> = const { Cell::new(false) };
}

struct Fork {
    // Dropped before what they lock.
    locks: UnsafeCell<Locks>,
    /// A handler has released the locks, and has no more use for this.
    is_released: AtomicBool,
    /// Present if the fork may be broken.
    outcome: Option<Shared<AtomicU8>>,
    epolls: Vec<Arc<Epoll>>,
    sockets: Vec<Arc<Socket>>,
    movable: Vec<Arc<upgrade::Connection>>,
}

struct Locks {
    heap: Option<MutexGuard<'static, heap::Pools>>,
    others: Vec<Box<dyn Any>>,
    stack: internal::Fork,
}

impl Locks {
    /// Any thread may do this, since each lock is a futex that records no owner.
    fn release(&mut self) {
        self.heap = None;
        self.stack.unlock();
        self.others.clear();
    }
}

impl Fork {
    /// Settles the outcome, unless it is settled. True if the fork is broken.
    fn decide(&self, proposal: u8) -> bool {
        self.outcome.as_ref().is_some_and(|outcome| {
            let known = outcome.compare_exchange(UNDECIDED, proposal, SeqCst, SeqCst).err();
            known.unwrap_or(proposal) == BROKEN
        })
    }
}

/// Registers the hooks, unless that is done. Hooks run before a fork in the reverse of this order,
/// and each may wait for a thread that holds its lock. A thread that holds another library's lock
/// may use a socket, and one that holds ours may call the program's allocator. So that comes first.
pub fn hook() {
    extern "C" fn before() {
        prepare(ATTEMPT.take());
    }
    if !IS_HOOKED.swap(true, SeqCst) {
        heap::prime_programs_allocator();
        let owner = ptr::null_mut();
        // SAFETY: the hooks may run at any fork, and a preloaded library is never unloaded.
        unsafe { real::__register_atfork(Some(before), Some(in_parent), Some(in_child), owner) };
    }
}

/// Call before another library registers `function` as a hook.
pub fn before_foreign_hook(function: *const c_void) {
    // The search takes the loader's lock, which a `dlopen` that waits for this thread may hold.
    if !IS_HOOKED.load(SeqCst) && !heap::is_of_programs_allocator(function) {
        hook();
    }
}

/// Runs `copy`, which forks and gives the child's id, until its fork is not broken. `undo` closes
/// what a broken one has opened in the parent.
pub fn until_intact(copy: impl Fn() -> pid_t, undo: impl Fn()) -> pid_t {
    let mut attempt = 0;
    loop {
        attempt += 1;
        // This may be in a handler that has interrupted another fork.
        let outer = (ATTEMPT.replace(Some(attempt)), WAS_BROKEN.replace(false));
        let pid = copy();
        ATTEMPT.set(outer.0);
        if !WAS_BROKEN.replace(outer.1) || pid < 0 {
            return pid;
        }
        undo();
        // It fails only if the program has reaped the child itself.
        let _ = retry_on_intr(|| waitpid(Pid::from_raw(pid), WaitOptions::empty()));
    }
}

/// How a signal handler waits for a lock of the library, whose futex is `word`. It may return early.
pub fn wait_in_handler(word: &AtomicU32, locked: u32) {
    let turn = futex::Timespec::try_from(TURN).ok();
    if futex::wait(word, futex::Flags::PRIVATE, locked, turn.as_ref()) == Err(Errno::TIMEDOUT)
        && TURNS_LEFT.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_err()
        // SAFETY: its thread keeps it until `is_released`, and leaves the locks alone.
        && let Some(fork) = unsafe { BREAKABLE.swap(ptr::null_mut(), SeqCst).as_ref() }
    {
        fork.decide(BROKEN);
        // SAFETY: as above.
        unsafe { &mut *fork.locks.get() }.release();
        fork.is_released.store(true, SeqCst);
    }
}

/// # Safety
/// The result is dropped before the mutex.
unsafe fn hold<T: 'static>(mutex: &Mutex<T>) -> Box<dyn Any> {
    // SAFETY: only the lifetime changes, and the caller answers for that.
    Box::new(unsafe { mem::transmute::<MutexGuard<'_, T>, MutexGuard<'static, T>>(lock(mutex)) })
}

/// True on a thread that is between this library's fork hooks.
pub fn is_under_way() -> bool {
    !FORK.get().is_null()
}

/// Takes the locks. A handler may break the fork only if it has the number of an `attempt`.
pub fn prepare(attempt: Option<u32>) {
    if guard::is_inside() || process::is_silent() {
        return;
    }
    THREAD.with(|thread| thread.set_inside(true));
    // SAFETY: it is an atomic.
    let outcome = attempt.and_then(|_| unsafe { Shared::zeroed() });
    let changing = table::exclude_fork();
    let (epolls, sockets) = (table::epolls(), table::sockets());
    let movable = upgrade::before_fork(&sockets);
    epoll::before_fork();
    // SAFETY: `Fork` keeps each owner for longer than its guard.
    let mut others: Vec<_> = epolls.iter().map(|epoll| unsafe { hold(epoll.mutex()) }).collect();
    // SAFETY: as above.
    others.extend(movable.iter().map(|connection| unsafe { hold(connection.mutex()) }));
    let stack = internal::Fork::prepare();
    // SAFETY: as above.
    others.extend(sockets.iter().map(|socket| unsafe { hold(socket.mutex()) }));
    // SAFETY: as above.
    others.extend(epolls.iter().map(|epoll| unsafe { hold(epoll.shadow_mutex()) }));
    others.push(Box::new((lock(&cancel::PARKERS), lock(&private::PLACING), changing)));
    others.push(Box::new(lock(&upgrade::UNFINISHED_RESCUES)));
    let (locks, is_released) = (Locks { heap: None, others, stack }.into(), false.into());
    let mut fork = Box::new(Fork { locks, is_released, outcome, epolls, sockets, movable });
    // Last, since all of the above allocates.
    fork.locks.get_mut().heap = Some(heap::hold());
    let attempt = attempt.filter(|_| fork.outcome.is_some());
    FORK.set(Box::into_raw(fork));
    if let Some(attempt) = attempt {
        TURNS_LEFT.store(attempt * TURNS_PER_ATTEMPT, SeqCst);
        BREAKABLE.store(FORK.get(), SeqCst);
    }
}

pub extern "C" fn in_parent() {
    // SAFETY: only this thread frees it.
    if let Some(fork) = unsafe { FORK.get().as_ref() }
        && fork.outcome.is_some()
        && BREAKABLE.compare_exchange(FORK.get(), ptr::null_mut(), SeqCst, SeqCst).is_err()
    {
        while !fork.is_released.load(SeqCst) {
            thread::sleep(TURN / 10);
        }
        WAS_BROKEN.set(fork.decide(INTACT));
    }
    finish(|_| ());
}

pub extern "C" fn in_child() {
    if process::is_silent() && !is_under_way() {
        return;
    }
    // SAFETY: only this thread frees it.
    if unsafe { FORK.get().as_ref() }.is_some_and(|fork| fork.decide(INTACT)) {
        // SAFETY: it has no precondition.
        unsafe { real::_exit(0) };
    }
    BREAKABLE.store(ptr::null_mut(), SeqCst);
    process::note_id();
    finish(|fork| {
        // SAFETY: a child has one thread, and `prepare` found it outside the library.
        unsafe { table::forked() };
        threads::after_fork();
        mem::take(&mut fork.locks.get_mut().stack).finish_in_child();
        upgrade::after_fork(&fork.movable);
        fork.sockets.iter().for_each(Socket::forked);
        fork.epolls.iter().for_each(|epoll| epoll.forked());
    });
}

fn finish(work: impl FnOnce(&mut Fork)) {
    if !is_under_way() {
        return;
    }
    // SAFETY: `prepare` has made it, and no handler can reach it any more.
    let mut fork = unsafe { Box::from_raw(FORK.take()) };
    fork.locks.get_mut().release();
    fork.sockets.iter().for_each(|socket| socket.mark_shared());
    work(&mut fork);
    drop(fork);
    THREAD.with(|thread| thread.set_inside(false));
    // Delivers the signals that came meanwhile.
    guard::within(|| ());
}
