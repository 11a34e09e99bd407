//! What a connection has done, counted in plain integers.

use sdp_fabric::Costs;
use sdp_proto::wire::Mid;

/// Stream bytes, by how they really moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathBytes {
    /// Copied into Sends. A receiver counts BZCopy here too, since the wire is the same.
    pub bcopy: u64,
    /// Gathered into Sends from the writer's pages.
    pub bzcopy: u64,
    /// Moved by RDMA Read.
    pub read_zcopy: u64,
    /// Moved by RDMA Write.
    pub write_zcopy: u64,
}

impl PathBytes {
    /// The bytes on all paths.
    pub fn total(&self) -> u64 {
        self.bcopy + self.bzcopy + self.read_zcopy + self.write_zcopy
    }

    /// Each count, with its field's name.
    pub fn by_path(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let Self { bcopy, bzcopy, read_zcopy, write_zcopy } = *self;
        [
            ("bcopy", bcopy),
            ("bzcopy", bzcopy),
            ("read_zcopy", read_zcopy),
            ("write_zcopy", write_zcopy),
        ]
        .into_iter()
    }
}

/// Transfers that were copied after all, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallbacks {
    /// Memory could not be registered or allocated.
    pub registration_failed: u64,
    /// The system would not let this process read the peer's memory.
    pub read_refused: u64,
    /// The read's buffer was too small to be worth RDMA, or could not be lent.
    pub unsuitable_read: u64,
    /// The peer answered an advertisement with SendSm.
    pub peer_declined: u64,
    /// The peer was not reading.
    pub peer_idle: u64,
}

impl Fallbacks {
    /// Each count, with its field's name.
    pub fn by_reason(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        [
            ("registration_failed", self.registration_failed),
            ("read_refused", self.read_refused),
            ("unsuitable_read", self.unsuitable_read),
            ("peer_declined", self.peer_declined),
            ("peer_idle", self.peer_idle),
        ]
        .into_iter()
    }
}

/// Messages, by type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageCounts([u64; 19]);

impl MessageCounts {
    /// The defined MIDs run from 0xFD round to 0x0E. Experimental ones share the last place.
    #[inline(always)]
    fn index(mid: Mid) -> usize {
        usize::from(mid.0.wrapping_add(3)).min(18)
    }

    #[inline(always)]
    pub(crate) fn count(&mut self, mid: Mid) {
        self.0[Self::index(mid)] += 1;
    }

    /// The messages of this type. Data includes credit updates.
    pub fn of(&self, mid: Mid) -> u64 {
        self.0[Self::index(mid)]
    }

    /// The messages of all types.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}

/// A connection's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes handed to the fabric.
    pub sent: PathBytes,
    /// Bytes that have arrived.
    pub received: PathBytes,
    /// Read calls, also those that found nothing.
    pub reads: u64,
    /// Write calls, also those that found no room.
    pub writes: u64,
    /// Messages sent.
    pub messages_sent: MessageCounts,
    /// Messages received.
    pub messages_received: MessageCounts,
    /// Messages sent for their credits alone.
    pub credit_updates: u64,
    /// Times that payload had to wait for credits.
    pub credit_stalls: u64,
    /// Times that payload had to wait for room in the fabric.
    pub fabric_stalls: u64,
    /// Transfers that were copied after all.
    pub fallbacks: Fallbacks,
    /// Keepalive probes sent.
    pub keepalive_probes: u64,
    /// Waits that ended while spinning.
    pub poll_hits: u64,
    /// Spins that ran out.
    pub poll_misses: u64,
    /// Sleeps in blocking calls.
    pub wakeups: u64,
    /// Times that a timer woke a waiter, because an event had gone unhandled for the
    /// `claim_timeout`.
    pub timer_rescues: u64,
    /// What the adapter was charged for.
    pub costs: Costs,
}
