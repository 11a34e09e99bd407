//! What lets several processes take turns with one end, after a fork.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Inbox, Outbox, ShmQueuePair};
use crate::Fault;

/// How far one end has come. It means something only to the same end, in a process forked since.
#[derive(Clone, Copy, Debug)]
pub struct Positions {
    outbox: Outbox,
    inbox: Inbox,
    receives: (u32, u32),
    stopped: Option<Fault>,
    broken: bool,
}

impl ShmQueuePair {
    /// What another process needs to go on from here, if no region is registered.
    pub fn positions(&self) -> Positions {
        let Self { outbox, inbox, stopped, broken, .. } = *self;
        Positions {
            outbox,
            inbox,
            receives: (self.receive_count, self.receive_size),
            stopped,
            broken,
        }
    }

    /// Goes on from where another process has left off.
    pub fn resume(&mut self, positions: Positions) {
        (self.outbox, self.inbox) = (positions.outbox, positions.inbox);
        (self.receive_count, self.receive_size) = positions.receives;
        (self.stopped, self.broken) = (positions.stopped, positions.broken);
    }

    /// Whether the peer can see something that a process did after these positions were taken.
    pub fn has_unrecorded_progress(&self) -> bool {
        self.outbox.is_behind(&self.mapping) || self.inbox.is_behind(&self.mapping)
    }

    /// Leaves a number for the peer, in case this end goes away without disconnecting.
    pub fn set_will(&self, will: Option<u64>) {
        let word = &self.mapping.control(self.side).notes.0.will;
        let value = will.map_or(0, |will| will.wrapping_add(1));
        if word.load(Relaxed) != value {
            word.store(value, Release);
        }
    }

    /// The peer's will, unless it has disconnected.
    pub fn peer_will(&self) -> Option<u64> {
        let peer = self.mapping.control(self.side.other());
        peer.notes.0.will.load(Acquire).checked_sub(1).filter(|_| !peer.wake.0.is_closed())
    }
}
