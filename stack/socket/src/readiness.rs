//! What a socket is ready for, and who is waiting to hear of it.

use std::task::Waker;

bitflags::bitflags! {
    /// Calls that would not block, and conditions that a caller may be waiting for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Readiness: u8 {
        /// `read` or `accept`; with posted buffers, `take_received`.
        const READ = 1;
        /// `write`; with posted buffers, `take_sent`. Also the end of a non-blocking connect.
        const WRITE = 2;
        /// There is an urgent byte.
        const URGENT = 4;
        /// Nothing more will arrive, though some may still be unread.
        const READ_CLOSED = 8;
        /// Nothing more can be written.
        const WRITE_CLOSED = 16;
        /// There is an error that no call has reported.
        const ERROR = 32;
    }
}

/// Wanted by wakers that wait for more to arrive. Callers never see it.
pub(crate) const ARRIVAL: Readiness = Readiness::from_bits_retain(128);

/// Each is woken once, when something that it wants is ready.
#[derive(Default)]
pub(crate) struct Wakers(Vec<(Readiness, Waker)>);

impl Wakers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn wanted(&self) -> Readiness {
        self.0.iter().map(|(wanted, _)| *wanted).collect()
    }

    pub fn add(&mut self, wanted: Readiness, waker: &Waker) {
        match self.0.iter_mut().find(|(_, known)| known.will_wake(waker)) {
            Some((known, _)) => *known |= wanted,
            None => self.0.push((wanted, waker.clone())),
        }
    }

    pub fn remove(&mut self, unwanted: Readiness, waker: &Waker) {
        self.0.retain_mut(|(wanted, known)| {
            if known.will_wake(waker) {
                *wanted -= unwanted;
            }
            !wanted.is_empty()
        });
    }

    /// Those that are woken no longer want `met`. While any want is left, the peer has to ring.
    pub fn wake(&mut self, ready: Readiness, met: Readiness) {
        self.0.retain_mut(|(wanted, waker)| {
            if wanted.intersects(ready) {
                waker.wake_by_ref();
                *wanted -= met;
            }
            !wanted.is_empty()
        });
    }
}
