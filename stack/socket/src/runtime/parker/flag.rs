//! How a thread goes to sleep without missing work that another thread leaves for it.
//!
//! The sleeper sets the flag and then looks for work. The other thread leaves work and then looks
//! at the flag. With a full fence on each side, at least one of them sees the other.

#[cfg(not(loom))]
use std::sync::atomic::{AtomicBool, Ordering, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicBool, Ordering, fence};

/// Every write is a swap, because loom does not order a plain store with another thread's swap.
#[derive(Default)]
pub struct ParkFlag(AtomicBool);

impl ParkFlag {
    /// Announces a sleep. The caller must look for work once more before it sleeps.
    pub fn park(&self) {
        self.0.swap(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Ends the sleep. True if another thread has unparked the sleeper meanwhile.
    pub fn resume(&self) -> bool {
        !self.0.swap(false, Ordering::Relaxed)
    }

    /// Call after leaving work. True if the caller has to wake the sleeper.
    #[must_use]
    pub fn unpark(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.swap(false, Ordering::Relaxed)
    }
}
