//! A connection that several processes hold after a fork.
//!
//! Each has an engine of its own. They take turns under a lock in memory that only they map, and
//! each turn ends by leaving a snapshot there. None of them closes the connection: the kernel
//! counts the holders of its socket, and the peer then reads the will that the last turn left.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;
use std::{io, mem};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Inner, Stage};
use crate::engine::{Engine, PROMISED_BUFFERING, Snapshot};
use crate::lifecycle;

/// Holds the stash of two turns.
const STASH_RING: usize = 4 * PROMISED_BUFFERING;

/// Another process may answer a ring that was meant for this one, so waiters are looked after by
/// the clock while several processes use the connection.
const CROWDED_VISIT: Duration = Duration::from_millis(2);

#[repr(C)]
struct Page {
    lock: UnsafeCell<libc::pthread_mutex_t>,
    /// Counts turns. Its lowest bit names the newest snapshot, so a death never leaves half of one.
    turns: AtomicU64,
    /// The processes that have used the connection and not let go.
    users: AtomicU32,
    snapshots: [UnsafeCell<MaybeUninit<Snapshot>>; 2],
    stash: [AtomicU8; STASH_RING],
}

/// One process's view of the page.
pub(super) struct Share {
    page: NonNull<Page>,
    id: usize,
    /// The turn that this process's engine is at.
    turn: u64,
    /// The stashed bytes before this position are in the page.
    stash_end: u64,
    is_user: bool,
}

// SAFETY: the page is reached through atomics, or under its lock.
unsafe impl Send for Share {}

impl Share {
    pub fn new(id: usize, engine: &mut Engine) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping aliases nothing, and zeros are a valid page once its lock is set up.
        let page = unsafe {
            let page =
                mm::mmap_anonymous(ptr::null_mut(), size_of::<Page>(), access, MapFlags::SHARED)?;
            let mut attributes = mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(page.cast(), &attributes);
            NonNull::new_unchecked(page.cast())
        };
        let mut this = Self { page, id, turn: 0, stash_end: 0, is_user: false };
        this.join();
        this.save(engine);
        Ok(this)
    }

    fn page(&self) -> &Page {
        // SAFETY: it is mapped until `self` is dropped.
        unsafe { self.page.as_ref() }
    }

    /// Counts this process as a user. True if there are others.
    pub fn join(&mut self) -> bool {
        self.is_user = true;
        self.page().users.fetch_add(1, Relaxed) > 0
    }

    pub fn leave(&mut self) {
        if mem::take(&mut self.is_user) {
            self.page().users.fetch_sub(1, Relaxed);
        }
    }

    /// In a child, which has not used the connection yet.
    pub fn forked(&mut self) {
        self.is_user = false;
    }

    fn begin_turn(&mut self, engine: &mut Engine) {
        let page = self.page();
        // SAFETY: the lock was set up in `new`, and this thread does not hold it.
        let holder_died = unsafe {
            libc::pthread_mutex_lock(page.lock.get()) == libc::EOWNERDEAD
                && libc::pthread_mutex_consistent(page.lock.get()) == 0
        };
        let turn = page.turns.load(Acquire);
        if turn != self.turn {
            // SAFETY: the lock is held, and this snapshot was complete before `turns` named it.
            let snapshot = unsafe { (*page.snapshots[turn as usize % 2].get()).assume_init_ref() };
            let byte_at = |position| page.stash[position as usize % STASH_RING].load(Relaxed);
            engine.resume(snapshot, snapshot.spilled().map(byte_at));
            (self.turn, self.stash_end) = (turn, snapshot.spilled().end);
        }
        if holder_died {
            engine.recover();
        }
    }

    /// The caller holds the lock, or is the only one who has the page.
    fn save(&mut self, engine: &mut Engine) {
        let Some(snapshot) = engine.snapshot() else { return };
        let (page, stash, turn) = (self.page(), snapshot.spilled(), self.turn + 1);
        let first_new = self.stash_end.clamp(stash.start, stash.end);
        let new_bytes = engine.spilled_bytes((first_new - stash.start) as usize);
        for (position, byte) in (first_new..).zip(new_bytes) {
            page.stash[position as usize % STASH_RING].store(byte, Relaxed);
        }
        // SAFETY: nobody else is in the page.
        unsafe { (*page.snapshots[turn as usize % 2].get()).write(snapshot) };
        page.turns.store(turn, Release);
        (self.turn, self.stash_end) = (turn, stash.end);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // SAFETY: every reference into the page borrows from `self`.
        let _ = unsafe { mm::munmap(self.page.as_ptr().cast(), size_of::<Page>()) };
    }
}

/// A connection's lock. For a shared connection it is also this process's turn.
pub(crate) struct Guard<'a>(MutexGuard<'a, Inner>);

impl<'a> From<MutexGuard<'a, Inner>> for Guard<'a> {
    #[inline(always)]
    fn from(mut inner: MutexGuard<'a, Inner>) -> Self {
        if inner.share.is_some() {
            inner.begin_turn();
        }
        Self(inner)
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.share.is_some() {
            self.0.end_turn();
        }
    }
}

impl Deref for Guard<'_> {
    type Target = Inner;

    #[inline(always)]
    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Inner {
        &mut self.0
    }
}

impl Inner {
    #[cold]
    fn begin_turn(&mut self) {
        if let Self { share: Some(share), stage: Stage::Open(engine), .. } = self {
            share.begin_turn(engine);
        }
    }

    #[cold]
    fn end_turn(&mut self) {
        let Self { share: Some(share), stage: Stage::Open(engine), .. } = self else { return };
        engine.write_close_record(self.options.linger == Some(Duration::ZERO));
        share.save(engine);
        // SAFETY: `begin_turn` locked it on this thread.
        unsafe { libc::pthread_mutex_unlock(share.page().lock.get()) };
        let is_awaited = self.waiters > 0 || !self.wakers.is_empty();
        if is_awaited
            && share.page().users.load(Relaxed) > 1
            && let Some(background) = lifecycle::running()
        {
            background.visit_in(share.id, CROWDED_VISIT);
        }
    }
}
