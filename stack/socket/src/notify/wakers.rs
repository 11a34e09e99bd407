//! The wakers that wait for one socket.

use super::port::Identity;
use crate::readiness::Readiness;

/// Wanted by wakers that wait for more to arrive. Callers never see it.
pub const ARRIVAL: Readiness = Readiness::from_bits_retain(128);

/// Each waker, with the readiness that it is waiting for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Wakers<W>(Vec<(Readiness, W)>);

impl<W> Default for Wakers<W> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<W: Identity> Wakers<W> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts a waker once for each kind of readiness that it is waiting for.
    pub fn count(&self) -> u32 {
        self.0.iter().map(|(wanted, _)| wanted.bits().count_ones()).sum()
    }

    pub fn want(&self, readiness: Readiness) -> bool {
        self.0.iter().any(|(wanted, _)| wanted.intersects(readiness))
    }

    pub fn add(&mut self, wanted: Readiness, waker: &W) {
        match self.0.iter_mut().find(|(_, known)| known.is_same(waker)) {
            Some((known, _)) => *known |= wanted,
            None => self.0.push((wanted, waker.clone())),
        }
    }

    pub fn remove(&mut self, unwanted: Readiness, waker: &W) {
        self.0.retain_mut(|(wanted, known)| {
            if known.is_same(waker) {
                *wanted -= unwanted;
            }
            !wanted.is_empty()
        });
    }

    /// Gives `wake` each waker that wants any of `ready`. Such a waker stops waiting for `met`.
    pub fn wake(&mut self, ready: Readiness, met: Readiness, mut wake: impl FnMut(&W)) {
        self.0.retain_mut(|(wanted, waker)| {
            if wanted.intersects(ready) {
                wake(waker);
                *wanted -= met;
            }
            !wanted.is_empty()
        });
    }
}
