//! One engine, under arbitrary calls, against a peer that sends whatever it likes.
//!
//! Most nonsense ends a connection at once. So the peer asks a copy of its victim's state machine
//! about each message, and holds back most of those that would be refused.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use sdp_fabric::{Access, Block, HEAD_LEN, Kind, QueuePair, Region, Remote, Work, sim};
use sdp_proto::Role;
use sdp_proto::wire::{Advert, Body, Flags, Header, MAX_HEADER_LEN, MSeq, Mid, Mode, ModeChange};
use sockets_direct::engine::Engine;

use crate::rig::{Report, shm_pair};
use crate::two_ends::party::{Habits, Party};
use crate::two_ends::setup;
use crate::{Choices, Log};

const MEMORY_LEN: usize = 8192;

/// Above what the receive buffers, the spill buffer and the posted buffers hold together.
const MOST_UNREAD: usize = 8 << 20;

/// Takes the lines of a script.
pub type Script<'a> = &'a mut dyn FnMut(fmt::Arguments<'_>);

struct Peer<'a> {
    link: Box<dyn QueuePair>,
    /// Its memory, registered for the victim's Reads and Writes, and for its own.
    regions: Vec<Region>,
    _memory: Option<Block>,
    sent: MSeq,
    received: MSeq,
    /// What it has sent, and the victim may not have taken yet.
    under_way: VecDeque<Header>,
    /// Every buffer that the victim has advertised, the newest last.
    adverts: Vec<Advert>,
    payloads_taken: u32,
    script: Script<'a>,
}

/// Plays one connection. `script` gets the peer's part, as lines for `sdp script`. Returns the
/// messages that the victim accepted.
pub fn play(choices: &mut Choices<'_>, script: Script<'_>) -> u64 {
    let (scale, on_shm) = (choices.pick(&[200, 200, 1500]), choices.one_in(16));
    let kind = if on_shm { Kind::Shm } else { Kind::Sim };
    let tunings = [(); 2].map(|()| setup::builder(choices, scale).tuning(kind).unwrap());
    let world = sim::World::new(0, setup::model(choices));
    let [theirs, ours] = if on_shm {
        shm_pair(&tunings)
    } else {
        world.pair(&tunings[0].queue_config(), &tunings[1].queue_config()).into()
    };
    let [their_tuning, tuning] = tunings;
    let offer = their_tuning.offer();
    script(format_args!("updates off"));
    script(format_args!("hello bufs={} receive_size={}", offer.bufs, offer.receive_size));

    let log = Log::default();
    let _report = Report(log.clone());
    let mut victim = Party::new(1, log.clone(), Habits::draw(choices, scale));
    let role = choices.pick(&[Role::Acceptor, Role::Connector]);
    let mut engine = Engine::new(log.observe(1, ours), role, offer, tuning);
    victim.prepare(&mut engine);
    let mut peer = Peer::new(theirs, script);
    let settle = |engine: &mut Engine| {
        let events = (0..100_000).take_while(|_| world.step()).map(|_| engine.progress()).count();
        assert!(events < 100_000, "the engine never goes quiet, though its peer is silent");
        engine.progress();
    };
    let mut now = Duration::ZERO;
    while !choices.is_spent() {
        match choices.below(32) {
            0..10 => peer.send(&engine, choices, scale),
            10..14 => peer.listen(),
            14..24 => victim.act(&mut engine, choices),
            24..29 => settle(&mut engine),
            29 => (0..choices.below(16)).for_each(|_| _ = world.step()),
            30 => {
                now += Duration::from_millis(choices.pick(&[0, 60, 60, 1100]));
                engine.tick(now);
            }
            _ if choices.one_in(4) => peer.reach_in(choices),
            _ => engine.progress(),
        }
        assert!(engine.queues().0 <= MOST_UNREAD, "the peer made the engine hoard");
    }

    // Whatever the peer has done, and though it now says nothing, every call can return.
    let mut wait = |engine: &mut Engine, seconds| {
        for _ in 0..4 {
            settle(engine);
            now += Duration::from_secs(seconds);
            engine.tick(now);
        }
    };
    victim.interrupt_write(&mut engine, choices);
    wait(&mut engine, 3);
    victim.collect(&mut engine);
    assert!(!victim.is_in_call(), "a silent peer keeps lent memory");
    engine.abandon();
    wait(&mut engine, 61);
    assert!(engine.is_over(), "a silent peer keeps a closed connection");
    assert_eq!(engine.stats().costs.live_regions, 0, "a registration was left");
    engine.stats().messages_received.total()
}

impl<'a> Peer<'a> {
    fn new(mut link: Box<dyn QueuePair>, script: Script<'a>) -> Self {
        let memory = link.allocate(MEMORY_LEN).ok();
        let accesses =
            [Access::RemoteRead, Access::RemoteWrite, Access::LocalRead, Access::LocalWrite];
        let register = |block: &Block| {
            // SAFETY: only the fabric touches the block, which is dropped after the disconnect.
            accesses.map(|access| unsafe { link.register(block.memory(), access) }.unwrap()).into()
        };
        let regions = memory.as_ref().map(register).unwrap_or_default();
        let (sent, received, under_way, adverts, payloads_taken) = Default::default();
        Self {
            link,
            regions,
            _memory: memory,
            sent,
            received,
            under_way,
            adverts,
            payloads_taken,
            script,
        }
    }

    fn listen(&mut self) {
        let mut head = [0; HEAD_LEN];
        while let Ok(Some(arrival)) = self.link.poll_receive(&mut head) {
            let header = Header::parse(&head, arrival.len).expect("the victim sent nonsense");
            assert_eq!(header.mseq, self.received.next(), "the victim skipped a number");
            self.received = header.mseq;
            self.payloads_taken += u32::from(header.payload_len > 0);
            if let Body::SrcAvail(advert) | Body::SinkAvail(advert, _) = header.body {
                self.adverts.push(advert);
            }
            self.link.discard_newest();
            (self.script)(format_args!("# The victim sent {:?}.", header.body));
        }
        self.link.flush();
    }

    /// A count near one that means something.
    fn count(&self, choices: &mut Choices<'_>, scale: usize) -> u32 {
        let latest = self.adverts.last().map_or(0, |advert| advert.len);
        match choices.below(8) {
            0..3 => choices.length(scale) as u32,
            3..6 => latest.wrapping_sub(choices.below(2) as u32),
            6 => choices.pick(&[0, 1, 4096, 1 << 31, u32::MAX]),
            _ => choices.word(),
        }
    }

    fn advert(&self, choices: &mut Choices<'_>, scale: usize, region: usize) -> Advert {
        let Remote { key, address } =
            self.regions.get(region).map(Region::remote).unwrap_or_default();
        match choices.below(32) {
            0..29 => Advert { len: choices.length(scale) as u32, key, address },
            29 => Advert { len: self.count(choices, scale), key, address },
            30 => Advert { len: 64, key: choices.word(), address },
            _ => Advert { len: 64, key, address: u64::MAX - u64::from(choices.byte()) },
        }
    }

    fn body(&self, choices: &mut Choices<'_>, scale: usize) -> Body {
        match choices.below(24) {
            0..5 => Body::Data,
            5..8 => Body::SrcAvail(self.advert(choices, scale, 0)),
            8..11 => {
                let lag = choices.pick(&[0, 0, 0, 1, 2, 3, u32::MAX]);
                Body::SinkAvail(
                    self.advert(choices, scale, 1),
                    self.payloads_taken.wrapping_sub(lag),
                )
            }
            11 | 12 => Body::RdmaRdCompl(self.count(choices, scale)),
            13 | 14 => Body::RdmaWrCompl(self.count(choices, scale)),
            15 | 16 => {
                let mode = choices.pick(&[Mode::Pipelined, Mode::Combined, Mode::Buffered]);
                Body::ModeChange(ModeChange { from_sink: choices.one_in(4), mode })
            }
            17 => Body::SendSm,
            18 => Body::SrcAvailCancel,
            19 => Body::SinkAvailCancel,
            20 => Body::SinkCancelAck,
            21 => Body::ChRcvBuf(self.count(choices, scale)),
            22 => Body::ChRcvBufAck(self.count(choices, scale)),
            _ if choices.one_in(2) => Body::Experimental(Mid(0x40)),
            _ => choices.pick(&[
                Body::DisConn,
                Body::AbortConn,
                Body::SuspComm(1),
                Body::SuspCommAck,
            ]),
        }
    }

    fn send(&mut self, victim: &Engine, choices: &mut Choices<'_>, scale: usize) {
        let body = self.body(choices, scale);
        let has_payload = body.mid().allows_payload() && choices.one_in(2);
        let mut header = Header {
            flags: Flags::from_bits_retain(choices.pick(&[0, 0, 0, 0, 0, 2, 3, 4])),
            bufs: self.link.posted() as u16,
            mseq: self.sent.next(),
            mseq_ack: self.received,
            body,
            payload_len: if has_payload { 1 + choices.below(28) as u32 } else { 0 },
        };
        match choices.below(32) {
            29 => header.bufs = choices.pick(&[0, 1, 2, 3, u16::MAX]),
            30 => header.mseq_ack.0 = header.mseq_ack.0.wrapping_sub(choices.below(4) as u32),
            31 if has_payload => header.payload_len = choices.length(scale) as u32,
            _ => {}
        }
        let mut message = header.emit(&mut [0; MAX_HEADER_LEN]).to_vec();
        message.resize(message.len() + header.payload_len as usize, b'x');
        let is_reckless = choices.one_in(128);
        if is_reckless && choices.one_in(2) {
            let at = choices.below(message.len().min(MAX_HEADER_LEN));
            message[at] = choices.byte();
            message.truncate(message.len() - choices.pick(&[0, 0, 1, 4]));
        }
        if (is_reckless || self.would_pass(victim, &message)) && self.post(&message) {
            self.sent = header.mseq;
            self.under_way.push_back(header);
            (self.script)(format_args!("try force send raw {}", hex::encode(message)));
        }
    }

    fn would_pass(&mut self, victim: &Engine, message: &[u8]) -> bool {
        let mut protocol = *victim.protocol();
        self.under_way.retain(|header| header.mseq.0 > protocol.credits().received().0);
        Header::parse(message, message.len()).is_ok_and(|header| {
            self.under_way
                .iter()
                .chain([&header])
                .all(|next| protocol.handle_received(next).is_ok())
        })
    }

    fn post(&mut self, message: &[u8]) -> bool {
        let has_room = self.link.send_room(message.len()) == message.len();
        if has_room {
            let (head, body) = message.split_at(message.len().min(16));
            self.link.send(head, body);
            self.link.flush();
        }
        has_room
    }

    /// Reads or writes a buffer that was advertised, perhaps long ago.
    fn reach_in(&mut self, choices: &mut Choices<'_>) {
        let advert = self.adverts.iter().rev().nth(choices.pick(&[0, 0, 0, 1, 2]));
        let (Some(advert), [_, _, source, sink]) = (advert, &self.regions[..]) else { return };
        let remote = Remote { key: advert.key, address: advert.address };
        let range = 0..MEMORY_LEN.min(advert.len as usize + usize::from(choices.one_in(8)));
        let work = match choices.below(2) {
            0 => Work::Read(sink, range, remote),
            _ => Work::Write(source, range, remote),
        };
        (self.script)(format_args!("# The peer reached for key {} by RDMA.", advert.key));
        let _ = self.link.post(work);
        self.link.flush();
    }
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        self.link.disconnect();
    }
}
