//! An engine's state outside the engine, so that several processes can take turns with it.

use std::ops::Range;

use sdp_fabric::Fault;
use sdp_fabric::shm::Positions;

use super::{Engine, Failure, State};
use crate::Path;

/// Everything but the stashed bytes. It has no pointers that a fork would invalidate.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    state: State,
    positions: Positions,
    stash_len: usize,
}

impl Snapshot {
    /// Where the stash lies among all the bytes that were ever received by copy.
    pub fn stash(&self) -> Range<u64> {
        let end = self.state.stats.received.bcopy - self.state.unread.in_buffers() as u64;
        end - self.stash_len as u64..end
    }
}

impl Engine {
    /// Turns ZCopy off. False if something is in this process's memory that others would need.
    pub(crate) fn prepare_to_share(&mut self) -> bool {
        let is_plain =
            self.outgoing.is_empty() && self.incoming.is_empty() && self.experiments.is_empty();
        if is_plain {
            let tuning = &mut self.state.tuning;
            (tuning.path, tuning.bzcopy_threshold) = (Path::BCopy, usize::MAX);
            tuning.set_zcopy_threshold(None);
            tuning.experimental = false;
        }
        is_plain
    }

    /// `None` on any fabric but `shm`.
    pub(crate) fn snapshot(&mut self) -> Option<Snapshot> {
        let positions = self.link.shm()?.positions();
        Some(Snapshot { state: self.state, positions, stash_len: self.stash.len() })
    }

    /// The stash, without its first `skip` bytes.
    pub(crate) fn stashed(&self, skip: usize) -> impl Iterator<Item = u8> {
        self.stash.range(skip..).copied()
    }

    /// Continues from where another process has left off.
    pub(crate) fn resume(&mut self, snapshot: &Snapshot, stash: impl Iterator<Item = u8>) {
        self.state = State { changed: true, ..snapshot.state };
        self.stash = stash.collect();
        if let Some(shm) = self.link.shm() {
            shm.resume(snapshot.positions);
        }
    }

    /// A process has died in the middle of a call. If the peer saw part of it, there is no way on.
    pub(crate) fn recover(&mut self) {
        if self.link.shm().is_some_and(|shm| shm.has_unrecorded_progress()) {
            self.fail(Failure::HolderDied);
        }
    }

    /// Tells the peer what it should make of it if every process that has this end went away now.
    pub(crate) fn write_will(&mut self, resets: bool) {
        let read = self.state.stats.received.total() - self.unread_len() as u64;
        if let Some(shm) = self.link.shm() {
            shm.set_will((!resets).then_some(read));
        }
    }

    /// As in TCP, a shared peer that is gone has ended its stream, if it had read everything.
    #[cold]
    pub(super) fn note_fault(&mut self, fault: Fault) -> Failure {
        let sent = self.state.stats.sent.total();
        let will = self.link.shm().and_then(|shm| shm.peer_will());
        if fault == Fault::Disconnected && will == Some(sent) {
            self.state.protocol.sink.end();
            self.state.latest_payload = None;
        }
        fault.into()
    }
}
