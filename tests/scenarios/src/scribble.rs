//! A peer on shared memory that writes anywhere in the mapping.

use std::any::Any;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::time::Duration;

use sdp_fabric::shm::{self, ShmQueuePair};
use sdp_fabric::{Kind, QueuePair, Step};
use sdp_proto::wire::{BSDH_LEN, Bsdh, Flags, Hello, MSeq, Mid};
use sockets_direct::Builder;

use crate::rig::shm_pair;
use crate::two_ends::party::{Habits, Party};
use crate::two_ends::setup;
use crate::{Choices, Log, Rig};

/// Where positions, keys, control rings and the first records of each ring are, and for how many lines.
const SOFT_SPOTS: [(usize, usize); 8] = [
    (0, 32),
    (2048, 32),
    (4096, 8),
    (8192, 8),
    (4096, 128),
    (64 << 10, 64),
    (128 << 10, 64),
    (1152 << 10, 64),
];

fn mapping_of(link: &dyn QueuePair) -> NonNull<[u8]> {
    (link as &dyn Any).downcast_ref::<ShmQueuePair>().unwrap().raw_mapping()
}

/// Changes one word of a connection's mapping, mostly where it matters.
///
/// # Safety
/// `mapping` is the `raw_mapping` of a queue pair that is alive.
unsafe fn deface(mapping: NonNull<[u8]>, choices: &mut Choices<'_>) {
    let (start, lines) =
        if choices.one_in(16) { (0, mapping.len() / 64) } else { choices.pick(&SOFT_SPOTS) };
    assert!(start + 64 * lines <= mapping.len());
    // SAFETY: every word is inside the mapping, whose users expect it to change under them.
    unsafe {
        let line = |index: usize| mapping.cast::<u64>().add(start / 8 + 8 * index);
        // The newest record is the one that has not been looked at.
        let newest = (0..lines.min(64)).rev().find(|&index| line(index).read_volatile() != 0);
        let [target, other] = [(); 2].map(|()| {
            let index =
                newest.filter(|_| choices.one_in(2)).unwrap_or_else(|| choices.below(lines));
            line(index).add(choices.pick(&[0, 0, 0, 0, 1, 2, 3, 4]))
        });
        let old = target.read_volatile();
        target.write_volatile(match choices.below(6) {
            0 | 1 => old ^ 1 << choices.below(64),
            2 => old ^ u64::from(choices.byte()) << (8 * choices.below(8)),
            3 => old.wrapping_add(64 * u64::from(choices.byte())),
            4 => other.read_volatile(),
            _ => choices.pick(&[0, u64::MAX, 1 << 63, 1 << 31]),
        });
    }
}

/// Plays one connection. Bytes may be wrong, but every call returns, and no memory is held on to.
/// True if an end noticed.
pub fn play(choices: &mut Choices<'_>) -> bool {
    let (scale, log) = (setup::scale(choices), Log::default());
    let mut parties =
        [0, 1].map(|side| Party::new(side, log.clone(), Habits::draw(choices, scale)));
    let tunings = [(); 2].map(|()| setup::builder(choices, scale).tuning(Kind::Shm).unwrap());
    let links = shm_pair(&tunings);
    let mapping = mapping_of(&*links[0]);
    let mut rig = Rig::new(links, tunings, None, log);
    parties.iter().zip(&mut rig.engines).for_each(|(party, engine)| party.prepare(engine));
    let mut now = Duration::ZERO;
    while !choices.is_spent() {
        let side = choices.below(2);
        let engine = &mut rig.engines[side];
        match choices.below(16) {
            0..12 => parties[side].act(engine, choices),
            12 | 13 => engine.progress(),
            14 => {
                now += Duration::from_millis(choices.pick(&[5, 600]));
                engine.tick(now);
            }
            // SAFETY: the rig keeps the queue pair.
            _ => (0..=choices.below(6)).for_each(|_| unsafe { deface(mapping, choices) }),
        }
    }
    let mut noticed = false;
    for (party, engine) in parties.iter_mut().zip(&mut rig.engines) {
        party.catch_up(engine);
        noticed |= engine.poll_closed().is_err_and(|error| error.to_string().contains("the peer"));
        engine.abort();
        party.collect(engine);
        assert!(engine.is_over() && !party.is_in_call(), "an abort did not end everything");
        assert_eq!(engine.stats().costs.live_regions, 0, "a registration was left");
    }
    noticed
}

/// A client of a real listener on `shm`, with the means to misbehave.
pub struct Intruder {
    link: Box<dyn QueuePair>,
    sent: MSeq,
}

impl Intruder {
    /// Makes an honest handshake.
    pub fn dial(to: SocketAddr) -> Self {
        let tuning = Builder::new().tuning(Kind::Shm).unwrap();
        let offer = tuning.offer();
        let hello = move |local| offer.hello(local).to_bytes()[..Hello::SHORT_LEN].to_vec();
        let mut handshake = shm::connect(None, to, &tuning.queue_config(), hello).unwrap();
        for _ in 0..60_000 {
            if let Step::Established(established) = handshake.poll().unwrap() {
                return Self { link: established.link, sent: MSeq(0) };
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        panic!("the listener does not answer");
    }

    /// Sends Data if there is room, whatever the credits are.
    pub fn write(&mut self, bytes: &[u8]) {
        let len = BSDH_LEN + bytes.len();
        if self.link.send_room(len) == len {
            self.sent = self.sent.next();
            let (mid, flags, mseq) = (Mid::DATA, Flags::empty(), self.sent);
            let bsdh = Bsdh { mid, flags, bufs: 1000, len: len as u32, mseq, mseq_ack: MSeq(0) };
            self.link.send(&bsdh.to_bytes(), bytes);
        }
    }

    /// Notifies the peer.
    pub fn notify(&mut self) {
        self.link.notify_peer();
    }

    /// Changes a word of the mapping, and now and then makes the peer look.
    pub fn scribble(&mut self, choices: &mut Choices<'_>) {
        // SAFETY: the queue pair is alive.
        unsafe { deface(mapping_of(&*self.link), choices) };
        if choices.one_in(8) {
            self.write(b" ");
            self.notify();
        }
    }
}
