//! How threads go to sleep on an eventfd without missing work that another thread leaves for them.
//!
//! A sleeper counts itself and then looks for work. The other thread leaves work and then looks at
//! the count. With a full fence on each side, at least one of them sees the other.

#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, Ordering, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, Ordering, fence};

/// The eventfd is readable or about to be, so further work needs no system call.
const NOTIFIED: u32 = 1;
const SLEEPER: u32 = 2;

/// Counts the sleepers, and remembers whether they have been notified.
#[derive(Default)]
pub struct ParkFlag(AtomicU32);

impl ParkFlag {
    /// Announces a sleep. The caller must look for work once more before it sleeps.
    pub fn park(&self) {
        self.0.fetch_add(SLEEPER, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Ends one sleep.
    pub fn resume(&self) {
        self.update(|state| state.checked_sub(SLEEPER));
    }

    /// Call after leaving work. True if the caller has to write to the eventfd.
    #[must_use]
    pub fn unpark(&self) -> bool {
        fence(Ordering::SeqCst);
        self.update(|state| (state >= SLEEPER && state & NOTIFIED == 0).then_some(state | NOTIFIED))
    }

    /// Call after consuming the eventfd's event, and then look for work.
    pub fn acknowledge(&self) {
        self.0.fetch_and(!NOTIFIED, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether any thread is between `park` and `resume`.
    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.0.load(Ordering::SeqCst) >= SLEEPER
    }

    /// Whether an `unpark` has yet to be acknowledged.
    pub fn is_notified(&self) -> bool {
        self.0.load(Ordering::SeqCst) & NOTIFIED != 0
    }

    /// Forgets every sleeper, as a forked child must.
    pub fn reset(&self) {
        self.0.store(0, Ordering::SeqCst);
    }

    fn update(&self, change: impl FnMut(u32) -> Option<u32>) -> bool {
        self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, change).is_ok()
    }
}
