//! Two state machines, and the messages between them, moved by hand.

use std::collections::VecDeque;

use sdp_proto::wire::{Advert, Body, Flags, Header, Mode};
use sdp_proto::{Connection, Event, Offer, Receipt, Receiver, Role, StandardRule, Violation};

/// The end whose stream is under test.
pub const SOURCE: usize = 0;
pub const SINK: usize = 1;

const RECEIVER: Receiver = Receiver { posted: 16, capacity: 16 };

pub fn advert(len: u32) -> Advert {
    Advert { len, key: 7, address: 0x1000 }
}

pub struct Talk {
    pub ends: [Connection; 2],
    /// What is on its way from each end.
    wires: [VecDeque<Header>; 2],
}

impl Talk {
    /// Each end has 16 buffers of 4 KiB, and holds two advertisements.
    pub fn new(mode: Mode) -> Self {
        let mut offer = Offer::new(16, 4096);
        offer.max_adverts = 2;
        let ends =
            [Role::Connector, Role::Acceptor].map(|role| Connection::new(role, offer, offer));
        let mut talk = Self { ends, wires: Default::default() };
        talk.ends[SOURCE].source.change_mode(mode);
        talk.send_due(SOURCE);
        talk.deliver(SOURCE);
        talk
    }

    pub fn header(&self, from: usize, body: Body, payload_len: u32) -> Header {
        self.ends[from].prepare(body, payload_len, Flags::empty(), RECEIVER, &StandardRule)
    }

    pub fn send(&mut self, from: usize, body: Body, payload_len: u32) {
        let header = self.header(from, body, payload_len);
        self.ends[from].handle_sent(&header);
        self.wires[from].push_back(header);
    }

    pub fn send_sink_avail(&mut self, len: u32) {
        assert!(self.ends[SINK].may_send_sink_avail());
        self.send(SINK, self.ends[SINK].sink_avail(advert(len)), 0);
    }

    /// Sends the control messages that are due, and returns them.
    pub fn send_due(&mut self, from: usize) -> Vec<Body> {
        let next =
            || self.ends[from].poll_control(RECEIVER).inspect(|&body| self.send(from, body, 0));
        std::iter::from_fn(next).collect()
    }

    pub fn deliver_receipts(&mut self, from: usize) -> Vec<Receipt> {
        let receiver = &mut self.ends[1 - from];
        self.wires[from]
            .drain(..)
            .map(|header| receiver.handle_received(&header).unwrap())
            .collect()
    }

    /// Delivers everything that `from` has sent, and returns what it meant.
    pub fn deliver(&mut self, from: usize) -> Vec<Event> {
        self.deliver_receipts(from).iter().map(|receipt| receipt.event).collect()
    }

    /// Gives the other end a message that `from` would never send. Its numbers are right.
    pub fn forge(&mut self, from: usize, body: Body, payload_len: u32) -> Result<Event, Violation> {
        let mut header = self.header(from, body, payload_len);
        header.mseq = self.ends[1 - from].credits().received().next();
        self.ends[1 - from].handle_received(&header).map(|receipt| receipt.event)
    }
}
