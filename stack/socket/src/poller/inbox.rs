//! The part of a poller that wakers reach. They run under a stream's lock, so it takes no lock.

use crossbeam_queue::SegQueue;

use super::Key;
use crate::runtime::parker::ParkFlag;

/// The keys of woken sources, and the threads that sleep until there is one.
#[derive(Default)]
pub struct Inbox {
    woken: SegQueue<Key>,
    /// A sleeper parks here, and then checks [`is_empty`](Self::is_empty) once more.
    pub flag: ParkFlag,
}

impl Inbox {
    /// Leaves a key. True if the caller has to [`notify`](super::EventSet::notify) the sleepers.
    #[must_use]
    pub fn push(&self, key: Key) -> bool {
        self.woken.push(key);
        self.flag.unpark()
    }

    /// Whether no key is waiting.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.woken.is_empty()
    }

    /// The oldest key. Finding none costs no fence.
    #[inline]
    pub fn pop(&self) -> Option<Key> {
        if self.is_empty() { None } else { self.woken.pop() }
    }
}
