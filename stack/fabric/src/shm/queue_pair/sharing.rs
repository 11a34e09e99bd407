//! What lets several processes take turns with one end, after a fork.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Inbox, Outbox, ShmQueuePair};
use crate::{Fault, ForkSharing};

/// How far one end has come. It means something only to the same end, in a process forked since.
#[derive(Clone, Copy, Debug)]
pub struct Positions {
    outbox: Outbox,
    inbox: Inbox,
    receives: (u32, u32),
    stopped: Option<Fault>,
    broken: bool,
}

impl ForkSharing for ShmQueuePair {
    fn save_positions(&self) -> Positions {
        let Self { outbox, inbox, stopped, broken, .. } = *self;
        Positions {
            outbox,
            inbox,
            receives: (self.receive_count, self.receive_size),
            stopped,
            broken,
        }
    }

    fn restore_positions(&mut self, positions: Positions) {
        (self.outbox, self.inbox) = (positions.outbox, positions.inbox);
        (self.receive_count, self.receive_size) = positions.receives;
        (self.stopped, self.broken) = (positions.stopped, positions.broken);
    }

    fn has_unsaved_progress(&self) -> bool {
        self.outbox.is_behind(&self.mapping) || self.inbox.is_behind(&self.mapping)
    }

    fn set_close_record(&self, record: Option<u64>) {
        let word = &self.mapping.control(self.side).notes.0.close_record;
        let value = record.map_or(0, |record| record.wrapping_add(1));
        if word.load(Relaxed) != value {
            word.store(value, Release);
        }
    }

    fn peer_close_record(&self) -> Option<u64> {
        let peer = self.mapping.control(self.side.other());
        peer.notes.0.close_record.load(Acquire).checked_sub(1).filter(|_| !peer.wake.0.is_closed())
    }
}
