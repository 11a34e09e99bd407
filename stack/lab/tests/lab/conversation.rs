//! Writes captures of made-up conversations, through the recorder on a simulated link.

use std::net::SocketAddr;

use sdp_fabric::capture::{Exchange, Limits, Recorder};
use sdp_fabric::sim::{Model, World};
use sdp_fabric::{HEAD_LEN, QueueConfig, QueuePair};
use sdp_lab::dump::{self, Kind, Record, Summary};
use sdp_proto::Offer;
use sdp_proto::wire::{Body, Flags, Header, MAX_HEADER_LEN, MSeq};
use tempfile::NamedTempFile;

pub const A: usize = 0;
pub const B: usize = 1;
pub const SIZE: u32 = 32784;
pub const IPV4: [&str; 2] = ["192.0.2.1:40000", "192.0.2.2:5001"];
pub const IPV6: [&str; 2] = ["[2001:db8::1]:40000", "[2001:db8::2]:5001"];

/// A records. Both ends announce 16 buffers and have heard everything, unless a test says otherwise.
pub struct Conversation {
    pub file: NamedTempFile,
    pub world: World,
    pub ends: [Box<dyn QueuePair>; 2],
    sent: [u32; 2],
}

pub fn record(
    recorder: &Recorder,
    link: Box<dyn QueuePair>,
    is_connector: bool,
    addresses: [&str; 2],
) -> Box<dyn QueuePair> {
    let [connector, acceptor] = addresses.map(|address| address.parse::<SocketAddr>().unwrap());
    let mut offer = Offer::new(16, SIZE);
    offer.max_adverts = 2;
    let (request, reply) =
        (&offer.hello(connector).to_bytes()[..32], &offer.hello_ack().to_bytes());
    recorder.record(link, &Exchange { is_connector, connector, acceptor, request, reply })
}

impl Conversation {
    pub fn new() -> Self {
        Self::with(IPV4, Limits::default())
    }

    pub fn with(addresses: [&str; 2], limits: Limits) -> Self {
        let (file, world) = (NamedTempFile::new().unwrap(), World::new(0, Model::default()));
        let clock = world.clone();
        let recorder =
            Recorder::create(file.path(), limits).unwrap().with_clock(move || clock.now());
        let queues = QueueConfig::new(16, 2 * SIZE);
        let (a, b) = world.pair(&queues, &queues);
        Self { ends: [record(&recorder, a, true, addresses), b], file, world, sent: [0; 2] }
    }

    pub fn say(&mut self, from: usize, body: Body, payload_len: u32) -> &mut Self {
        self.say_with(from, body, payload_len, |_| {})
    }

    pub fn say_with(
        &mut self,
        from: usize,
        body: Body,
        payload_len: u32,
        change: impl FnOnce(&mut Header),
    ) -> &mut Self {
        let message = self.next_message(from, body, payload_len, change);
        self.say_bytes(from, &message)
    }

    pub fn next_message(
        &mut self,
        from: usize,
        body: Body,
        payload_len: u32,
        change: impl FnOnce(&mut Header),
    ) -> Vec<u8> {
        self.sent[from] += 1;
        let (mseq, mseq_ack) = (MSeq(self.sent[from]), MSeq(self.sent[from ^ 1]));
        let mut header =
            Header { flags: Flags::empty(), bufs: 16, mseq, mseq_ack, body, payload_len };
        change(&mut header);
        let mut message = header.emit(&mut [0; MAX_HEADER_LEN]).to_vec();
        message.extend((0..payload_len).map(|offset| (offset % 251 + mseq.0) as u8));
        message
    }

    /// The message arrives, and stays kept.
    pub fn deliver(&mut self, from: usize, message: &[u8]) {
        self.ends[from].send(&[], message);
        self.ends[from].flush();
        while self.world.step() {}
        self.ends[from ^ 1].poll_receive(&mut [0; HEAD_LEN]).unwrap().unwrap();
    }

    /// Reads the oldest kept message as a socket would: its payload only, in parts.
    pub fn read(&mut self, at: usize) {
        let end = &mut self.ends[at];
        let len = end.open_oldest().unwrap();
        for offset in (16..len).step_by(3000) {
            end.copy_oldest(offset, &mut vec![0; 3000.min(len - offset)]);
        }
        end.release_oldest();
        end.flush();
    }

    pub fn say_bytes(&mut self, from: usize, message: &[u8]) -> &mut Self {
        self.deliver(from, message);
        self.read(from ^ 1);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        std::fs::read(self.file.path()).unwrap()
    }
}

pub fn dump(file: &[u8]) -> (Vec<Record>, Summary) {
    let mut records = Vec::new();
    let summary = dump::read(file, |record| {
        records.push(record);
        Ok(())
    });
    (records, summary.unwrap())
}

pub fn names(records: &[Record], kind: Kind) -> Vec<&str> {
    records.iter().filter(|record| record.kind == kind).map(|record| &*record.name).collect()
}

/// The frames of a pcapng file, with their lengths on the wire.
pub fn frames(file: &[u8]) -> Vec<(Vec<u8>, u32)> {
    let mut reader = pcap_file::pcapng::PcapNgReader::new(file).unwrap();
    let mut frames = Vec::new();
    while let Some(block) = reader.next_block() {
        if let pcap_file::pcapng::Block::EnhancedPacket(packet) = block.unwrap().0 {
            frames.push((packet.data.to_vec(), packet.original_len));
        }
    }
    frames
}
