//! How a loop goes to sleep without missing what another thread leaves for it.
//!
//! The loop says that it sleeps and then looks for work; the other thread leaves work and then
//! looks whether it sleeps. With a full fence on each side, at least one of them sees the other.

#[cfg(not(loom))]
use std::sync::atomic::{AtomicBool, Ordering, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicBool, Ordering, fence};

/// Every write is a swap, because loom does not order a plain store with another thread's swap.
#[derive(Default)]
pub struct Slumber(AtomicBool);

impl Slumber {
    /// Look for work once more afterwards.
    pub fn begin(&self) {
        self.0.swap(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn end(&self) {
        self.0.swap(false, Ordering::Relaxed);
    }

    /// Call after leaving work. True if the caller has to sound the alarm.
    #[must_use]
    pub fn disturb(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.swap(false, Ordering::Relaxed)
    }
}
