//! The wakers that wait for one socket.

use sdp_engine::Readiness;

use super::port::Identity;

/// Wanted by wakers that wait for more to arrive. Callers never see it.
pub const ARRIVAL: Readiness = Readiness::from_bits_retain(128);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Entry<W> {
    waker: W,
    wanted: Readiness,
    /// Its poller listens to the event descriptor for as long as this waker waits.
    is_claimed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Wakers<W>(Vec<Entry<W>>);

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
        self.0.iter().map(|entry| entry.wanted.bits().count_ones()).sum()
    }

    pub fn want(&self, readiness: Readiness) -> bool {
        self.0.iter().any(|entry| entry.wanted.intersects(readiness))
    }

    pub fn waits_for(&self, readiness: Readiness, waker: &W) -> bool {
        self.0.iter().any(|entry| entry.wanted.intersects(readiness) && entry.waker.is_same(waker))
    }

    pub fn has_claimed(&self) -> bool {
        self.0.iter().any(|entry| entry.is_claimed)
    }

    /// Whether `waker` is the only one, and waits for nothing but `wanted`.
    pub fn is_only(&self, wanted: Readiness, waker: &W) -> bool {
        matches!(&self.0[..], [only] if only.wanted == wanted && only.waker.is_same(waker))
    }

    pub fn add(&mut self, wanted: Readiness, waker: &W, is_claimed: bool) {
        match self.0.iter_mut().find(|entry| entry.waker.is_same(waker)) {
            Some(entry) => (entry.wanted, entry.is_claimed) = (entry.wanted | wanted, is_claimed),
            None => self.0.push(Entry { waker: waker.clone(), wanted, is_claimed }),
        }
    }

    pub fn remove(&mut self, unwanted: Readiness, waker: &W) {
        self.0.retain_mut(|entry| {
            if entry.waker.is_same(waker) {
                entry.wanted -= unwanted;
            }
            !entry.wanted.is_empty()
        });
    }

    /// Leaves every waker to the background thread.
    pub fn unclaim(&mut self) {
        self.0.iter_mut().for_each(|entry| entry.is_claimed = false);
    }

    /// Gives `wake` each waker that wants any of `ready`. Such a waker stops waiting for `met`.
    pub fn wake(&mut self, ready: Readiness, met: Readiness, mut wake: impl FnMut(&W)) {
        self.0.retain_mut(|entry| {
            if entry.wanted.intersects(ready) {
                wake(&entry.waker);
                entry.wanted -= met;
            }
            !entry.wanted.is_empty()
        });
    }
}
