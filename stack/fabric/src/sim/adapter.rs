//! The state of one simulated adapter.

use std::collections::VecDeque;
use std::time::Duration;

use super::Cpu;
use super::memory::{Memory, Span};
use super::receives::Receives;
use crate::{Costs, Fault, QueueConfig, Remote, Ticket};

/// What the send queue is asked to do.
pub(super) enum Request {
    Send { copied: Vec<u8>, gathered: Option<Span>, is_control: bool },
    Read(Span, Remote),
    Write(Span, Remote),
    Probe,
    Invalidate,
}

/// A request that has not completed.
pub(super) struct Unfinished {
    pub number: u64,
    has_ticket: bool,
    copied_len: usize,
    /// The key of the local region that it uses.
    pub key: Option<u32>,
    pub is_invalidation: bool,
    done: bool,
}

/// Something that waits for the wire. Each has the number of the request that it serves.
pub(super) enum Outbound {
    Request(u64, Request),
    ReadResponse(u64, Span, Remote),
}

pub(super) struct Adapter {
    pub receives: Receives,
    pub memory: Memory,
    pub cpu: Cpu,
    pub costs: Costs,
    pub fault: Option<Fault>,
    pub awaits_first_send: bool,
    pub last_posted: u64,
    pub last_flushed: u64,
    /// Requests that no doorbell has handed to the adapter yet.
    pub held: VecDeque<(u64, Request)>,
    pub unfinished: VecDeque<Unfinished>,
    pub copied_bytes: usize,
    pub completed: Ticket,
    pub outbound: VecDeque<Outbound>,
    pub is_transmitting: bool,
    /// When the last thing sent reaches the peer. Nothing overtakes it.
    pub last_arrival: Duration,
    /// For the host's retry timer: the oldest request under way, when a tick first saw it, and how
    /// long it had been waiting at the latest tick.
    pub retrying: Option<(u64, Duration, Duration)>,
}

impl Adapter {
    pub fn new(config: &QueueConfig, awaits_first_send: bool) -> Self {
        Self {
            receives: Receives::new(config),
            memory: Memory::default(),
            cpu: Cpu::default(),
            costs: Costs::default(),
            fault: None,
            awaits_first_send,
            last_posted: 0,
            last_flushed: 0,
            held: VecDeque::new(),
            unfinished: VecDeque::new(),
            copied_bytes: 0,
            completed: Ticket::default(),
            outbound: VecDeque::new(),
            is_transmitting: false,
            last_arrival: Duration::ZERO,
            retrying: None,
        }
    }

    pub fn post(&mut self, request: Request) -> Ticket {
        let (has_ticket, copied_len, span) = match &request {
            Request::Send { copied, gathered, .. } => (gathered.is_some(), copied.len(), *gathered),
            Request::Read(span, _) | Request::Write(span, _) => (true, 0, Some(*span)),
            Request::Probe | Request::Invalidate => (true, 0, None),
        };
        let is_invalidation = matches!(request, Request::Invalidate);
        self.last_posted += 1;
        self.copied_bytes += copied_len;
        self.memory.dying_keys += usize::from(is_invalidation);
        self.costs.work_requests += 1;
        self.costs.signalled += u64::from(has_ticket);
        let (number, key) = (self.last_posted, span.map(|span| span.key));
        self.unfinished.push_back(Unfinished {
            number,
            has_ticket,
            copied_len,
            key,
            is_invalidation,
            done: false,
        });
        self.held.push_back((number, request));
        Ticket(number)
    }

    /// The oldest request that the adapter has been given and has not completed.
    pub fn oldest_under_way(&self) -> Option<u64> {
        self.unfinished
            .front()
            .map(|work| work.number)
            .filter(|&number| number <= self.last_flushed)
    }

    /// Marks a request as done. It completes once all earlier ones have.
    pub fn finish(&mut self, number: u64) {
        let oldest = self.unfinished[0].number;
        self.unfinished[(number - oldest) as usize].done = true;
        while let Some(work) = self.unfinished.front().filter(|work| work.done) {
            self.copied_bytes -= work.copied_len;
            self.memory.dying_keys -= usize::from(work.is_invalidation);
            if work.has_ticket {
                self.completed = Ticket(work.number);
            }
            self.unfinished.pop_front();
        }
    }

    /// Returns false if it had stopped already.
    pub fn stop(&mut self, fault: Fault) -> bool {
        if self.fault.is_some() {
            return false;
        }
        self.fault = Some(fault);
        self.held.clear();
        self.unfinished.clear();
        self.outbound.clear();
        self.copied_bytes = 0;
        true
    }
}
