//! The driver that joins the protocol to a queue pair. It never waits and reads no clock.
//!
//! [`SdpStream`](crate::SdpStream) is an [`Engine`] with a lock and ways to wait. Use an engine
//! directly to run the real stack on the simulated fabric:
//!
//! ```
//! use sdp_fabric::{Kind, sim};
//! use sdp_proto::Role;
//! use sockets_direct::{Builder, engine::Engine};
//!
//! let tuning = Builder::new().tuning(Kind::Sim)?;
//! let world = sim::World::new(1, sim::Model::default());
//! let (a, b) = world.pair(&tuning.queue_config(), &tuning.queue_config());
//! let mut client = Engine::new(a, Role::Connector, tuning.offer(), tuning.clone());
//! let mut server = Engine::new(b, Role::Acceptor, tuning.offer(), tuning);
//!
//! client.write(b"hello")?;
//! while world.step() {}
//! let mut buffer = [0; 16];
//! assert_eq!(server.read(&mut buffer)?, 5);
//! # Ok::<(), std::io::Error>(())
//! ```

mod arrivals;
mod calls;
mod close;
mod deprecated;
mod experimental;
mod failure;
mod fast_path;
mod incoming;
mod outgoing;
mod read;
mod resize;
mod snapshot;
mod timers;
mod transmit;
mod tuning;
mod urgent;
mod write;

use std::collections::VecDeque;
use std::sync::Arc;

use sdp_fabric::{Capabilities, Link, QueuePair};
use sdp_proto::wire::{Flags, MSeq, Mid};
use sdp_proto::{Connection, Offer, Role};

pub use calls::{ReadCall, WriteCall};
pub(crate) use close::Outcome;
pub(crate) use failure::{Failure, is_would_block, misuse, would_block};
#[doc(hidden)]
pub use fast_path::Fast;
use read::Reading;
pub(crate) use snapshot::Snapshot;
pub(crate) use tuning::PlainTuning;
pub use tuning::Tuning;

use crate::policy::{CreditPolicy, PathPolicy};
use crate::{Readiness, Stats};

/// What one direction holds for a peer that is not reading, at least.
pub(crate) const PROMISED_BUFFERING: usize = 256 << 10;

/// One end of a connection. Calls that would have to wait give `WouldBlock`.
///
/// Its owner calls [`progress`](Self::progress) when the fabric has events, and
/// [`tick`](Self::tick) as time passes.
pub struct Engine {
    link: Link,
    state: State,
    /// Accepted bytes that wait for credits or room, where they merge into full messages.
    staged: VecDeque<u8>,
    /// Unread bytes that were moved out of their receive buffers. They precede those still there.
    spilled: VecDeque<u8>,
    outgoing: VecDeque<outgoing::Outgoing>,
    incoming: VecDeque<incoming::Incoming>,
    experiments: VecDeque<(Mid, Vec<u8>)>,
    credit_policy: Option<Arc<dyn CreditPolicy>>,
    path_policy: Option<Arc<dyn PathPolicy>>,
}

/// Everything about a connection that has no pointers, so that another process can adopt it.
#[derive(Clone, Copy)]
pub(crate) struct State {
    protocol: Connection,
    tuning: PlainTuning,
    capabilities: Capabilities,
    /// Receive buffers, posted or not.
    capacity: u32,
    failure: Option<Failure>,
    failure_reported: bool,
    /// Something happened that may concern a waiting thread.
    changed: bool,
    /// Flags for every message.
    flags: Flags,
    /// A message without payload is to go, even if no credits are due.
    owes_update: bool,
    /// The fabric refused a message without payload.
    control_refused: bool,
    latest_payload: Option<MSeq>,
    sending: write::Sending,
    unread: read::Unread,
    urgent: urgent::Urgent,
    zero_copy: outgoing::ZeroCopy,
    pooling: incoming::Pooling,
    resize: resize::Resize,
    closing: close::Closing,
    timers: timers::Timers,
    stats: Stats,
}

impl Engine {
    /// Takes over a queue pair that was made with `tuning`, after a handshake that gave `peer`.
    pub fn new(link: Box<dyn QueuePair>, role: Role, peer: Offer, tuning: Tuning) -> Self {
        let properties = link.properties();
        let state = State {
            protocol: Connection::new(role, tuning.offer(), peer),
            tuning: tuning.plain,
            capabilities: properties.capabilities,
            capacity: tuning.plain.buffer_count,
            failure: None,
            failure_reported: false,
            changed: false,
            flags: Flags::empty(),
            owes_update: properties.connector_sends_first && role == Role::Connector,
            control_refused: false,
            latest_payload: None,
            sending: Default::default(),
            unread: Default::default(),
            urgent: Default::default(),
            zero_copy: Default::default(),
            pooling: Default::default(),
            resize: Default::default(),
            closing: Default::default(),
            timers: Default::default(),
            stats: Stats::default(),
        };
        let mut engine = Self {
            link: link.into(),
            state,
            staged: VecDeque::new(),
            spilled: VecDeque::new(),
            outgoing: VecDeque::new(),
            incoming: VecDeque::new(),
            experiments: VecDeque::new(),
            credit_policy: tuning.credit_policy,
            path_policy: tuning.path_policy,
        };
        engine.transmit();
        engine
    }

    /// Takes in what has arrived, and sends what is due.
    pub fn progress(&mut self) {
        self.take_arrivals();
        self.transmit();
    }

    /// As [`progress`](Self::progress), but a reader leaves a long queue to its reads.
    #[inline]
    pub(crate) fn progress_towards(&mut self, interest: Readiness) {
        if interest != Readiness::READ || !self.incoming.is_empty() || self.owes() {
            return self.progress();
        }
        for _ in 0..self.arrival_budget() {
            if self.is_readable() || !self.take_arrival() {
                break;
            }
        }
        self.transmit();
    }

    /// What would not block now, as of the latest [`progress`](Self::progress).
    pub fn readiness(&mut self) -> Readiness {
        let mut ready = Readiness::empty();
        ready.set(Readiness::READ, self.is_readable());
        ready.set(Readiness::WRITE, self.is_writable());
        ready.set(Readiness::URGENT, self.state.urgent.is_waiting());
        ready.set(Readiness::READ_CLOSED, self.has_reading_ended());
        ready.set(Readiness::WRITE_CLOSED, self.state.sending.shut || self.is_reset());
        ready.set(Readiness::ERROR, self.is_reset() && !self.state.failure_reported);
        ready
    }

    /// The protocol's state.
    pub fn protocol(&self) -> &Connection {
        &self.state.protocol
    }

    /// Shifts the sequence numbers, as [`Connection::renumber`] does, while no message is under way.
    #[doc(hidden)]
    pub fn renumber(&mut self, sent: u32, received: u32) {
        self.state.protocol.renumber(sent, received);
        if let Some(MSeq(latest)) = &mut self.state.latest_payload {
            *latest = latest.wrapping_add(sent);
        }
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        Stats { costs: self.link.costs(), ..self.state.stats }
    }

    /// Bytes that have arrived and are unread, and bytes that were accepted and are unsent.
    pub fn queues(&self) -> (usize, usize) {
        (self.unread_len(), self.staged.len() + self.unsent_loan_len())
    }

    /// Grows whenever there is more to read, be it the end of the stream.
    pub(crate) fn arrivals(&self) -> u64 {
        let (stats, ended) = (&self.state.stats, self.has_reading_ended());
        stats.received.total() + stats.messages_received.of(Mid::SRC_AVAIL) + u64::from(ended)
    }

    /// Whether nothing more will arrive, though some may still be unread.
    pub(crate) fn has_reading_ended(&self) -> bool {
        let State { protocol, failure, unread, .. } = &self.state;
        failure.is_some() || protocol.sink.is_ended() || unread.shut
    }

    /// Whether something must still be sent or finished, even if no call comes.
    #[inline]
    pub fn owes(&self) -> bool {
        let state = &self.state;
        let unsent =
            !self.staged.is_empty() | state.protocol.owes_control() | state.control_refused;
        let transferring = !self.outgoing.is_empty() && self.has_unfinished_outgoing();
        (state.failure.is_none() && (unsent || transferring))
            || self.saves_credit()
            || state.closing.is_leaving()
    }

    #[inline(always)]
    pub(crate) fn capabilities(&self) -> Capabilities {
        self.state.capabilities
    }

    #[inline(always)]
    pub(crate) fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    #[inline(always)]
    pub(crate) fn stats_mut(&mut self) -> &mut Stats {
        &mut self.state.stats
    }

    pub(crate) fn tuning(&self) -> &PlainTuning {
        &self.state.tuning
    }

    pub(crate) fn tuning_mut(&mut self) -> &mut PlainTuning {
        &mut self.state.tuning
    }

    /// The number and the size of the receive buffers now.
    pub(crate) fn buffers(&self) -> (u32, u32) {
        (self.state.capacity, self.link.receive_size())
    }

    #[inline(always)]
    pub(crate) fn has_changed(&self) -> bool {
        self.state.changed | self.state.control_refused
    }

    /// Whether anything happened since the last call that may concern a waiting thread.
    #[inline(always)]
    pub(crate) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.state.changed)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // The adapter must be finished with the buffers before they are freed.
        if !(self.outgoing.is_empty() && self.incoming.is_empty()) {
            self.fail(Failure::Aborted);
        }
    }
}
