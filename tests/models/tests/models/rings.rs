//! The real `Outbox` and `Inbox` of `shm`, at the two ends of one direction.
//!
//! No end announces anything here. So the rings get no help from the fences of the wake word.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::inbox::Inbox;
use crate::layout::{CONTROL_SLOTS, Mark, Side};
use crate::mapping::Mapping;
use crate::outbox::Outbox;
use crate::queue_pair::PEEKED_LEN;
use crate::{HEAD_LEN, Seen, check};

/// Three records of this length fit the smallest ring, and a fourth does not.
const LONG: usize = 1000;
const SHORT: usize = 24;
/// It is more than half of the smallest ring, so the sender moves up at once.
const TOO_LONG: usize = 2100;

/// Every word of it looks like the mark of a later record, as old payload may.
fn message(index: usize, len: usize) -> Vec<u8> {
    let forged = Mark::message(index as u32 + 5, 8, 1).0.to_ne_bytes();
    forged.into_iter().cycle().take(len).collect()
}

struct Sender {
    mapping: Arc<Mapping>,
    outbox: Outbox,
    sent: Vec<Vec<u8>>,
}

impl Sender {
    fn send(&mut self, len: usize) {
        self.send_bytes(message(self.sent.len(), len));
    }

    fn send_bytes(&mut self, message: Vec<u8>) {
        let len = message.len();
        if len >= TOO_LONG || !self.outbox.has_room(len) {
            assert_eq!(self.outbox.make_room(&self.mapping, len), len);
        }
        let (head, body) = message.split_at(16);
        // SAFETY: a slice is valid for reading.
        unsafe { self.outbox.send(&self.mapping, head, body.into()) };
        self.sent.push(message);
    }

    fn send_control(&mut self) -> bool {
        let message = message(self.sent.len(), 16);
        let has_room = self.outbox.send_control(&self.mapping, &message);
        self.sent.extend(has_room.then_some(message));
        has_room
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reads {
    /// As the engine's fast path does, which leaves what it declines to `poll`.
    Peeking,
    Polling,
}

struct Receiver {
    mapping: Arc<Mapping>,
    inbox: Inbox,
    reads: Reads,
    received: Vec<Vec<u8>>,
}

impl Receiver {
    fn take(&mut self) -> bool {
        let message = match self.reads {
            Reads::Peeking => match self.inbox.peek(&self.mapping) {
                Ok(peeked) => {
                    let mut message = peeked.head.to_vec();
                    message.resize(peeked.len, 0);
                    self.inbox.take_peeked(&self.mapping, peeked, &mut message[PEEKED_LEN..]);
                    Some(message)
                }
                Err(true) => None,
                Err(false) => self.poll(),
            },
            Reads::Polling => self.poll(),
        };
        message.map(|message| self.received.push(message)).is_some()
    }

    fn poll(&mut self) -> Option<Vec<u8>> {
        let mut head = [0; HEAD_LEN];
        let arrival = self.inbox.poll(&self.mapping, &mut head).unwrap()?;
        if arrival.brief {
            return Some(head[..arrival.len].to_vec());
        }
        let mut message = vec![0; self.inbox.open_oldest(&self.mapping).unwrap()];
        // SAFETY: a mutable slice is valid for writing.
        unsafe { self.inbox.copy_oldest(&self.mapping, 0, NonNull::from(&mut message[..])) };
        self.inbox.release_oldest(&self.mapping);
        Some(message)
    }

    fn take_all(&mut self) {
        while self.take() {}
        self.inbox.publish_if_empty(&self.mapping);
    }
}

fn ends(reads: Reads) -> (Sender, Receiver) {
    // Its aligned parts are too large for the stack that loom gives a thread by default.
    let maker = thread::Builder::new().stack_size(1 << 15).spawn(|| Arc::new(Mapping::new()));
    let mapping = maker.unwrap().join().unwrap();
    let (outbox, inbox) = (Outbox::new(Side::Connector), Inbox::new(Side::Connector));
    let sender = Sender { mapping: mapping.clone(), outbox, sent: Vec::new() };
    (sender, Receiver { mapping, inbox, reads, received: Vec::new() })
}

/// Runs the two ends at once. Then all that was sent must arrive, whole and in order.
fn race(
    (mut sender, mut receiver): (Sender, Receiver),
    sends: impl FnOnce(&mut Sender) + 'static,
    receives: impl FnOnce(&mut Receiver) + 'static,
) {
    let sender = thread::spawn(move || {
        sends(&mut sender);
        sender
    });
    let receiver = thread::spawn(move || {
        receives(&mut receiver);
        receiver
    });
    let (sender, mut receiver) = (sender.join().unwrap(), receiver.join().unwrap());
    receiver.take_all();
    assert!(receiver.received == sender.sent, "the messages differ");
}

fn check_both_ways(preemptions: usize, model: fn((Sender, Receiver))) {
    for reads in [Reads::Peeking, Reads::Polling] {
        check(preemptions, move || model(ends(reads)));
    }
}

#[test]
fn a_record_is_whole_once_its_mark_shows() {
    check_both_ways(3, |ends| {
        let sends = |sender: &mut Sender| {
            sender.send(100);
            sender.outbox.claim_next(&sender.mapping);
            sender.send(SHORT);
        };
        race(ends, sends, Receiver::take_all);
    });
}

#[test]
fn records_and_control_messages_keep_their_order() {
    check_both_ways(2, |ends| {
        let sends = |sender: &mut Sender| {
            assert!(sender.send_control());
            sender.send(SHORT);
            assert!(sender.send_control());
        };
        race(ends, sends, Receiver::take_all);
    });
}

#[test]
fn a_record_is_overwritten_only_after_it_was_read() {
    static WRAPPED: Seen = Seen::new();
    static GREW: Seen = Seen::new();
    check_both_ways(2, |(mut sender, receiver)| {
        (0..3).for_each(|_| sender.send(LONG));
        let sends = |sender: &mut Sender| {
            sender.send(LONG);
            if sender.outbox.is_grown() { GREW.note() } else { WRAPPED.note() }
        };
        race((sender, receiver), sends, Receiver::take_all);
    });
    assert!(WRAPPED.ever() && GREW.ever());
}

#[test]
fn a_conversation_wraps_early_only_over_records_that_were_read() {
    static WRAPPED: Seen = Seen::new();
    check_both_ways(2, |(mut sender, mut receiver)| {
        // The ring grows at the fourth. The seventh is the last within a conversation's span.
        (0..6).for_each(|_| sender.send(LONG));
        receiver.take_all();
        sender.outbox.note_reply(&sender.mapping);
        let sends = |sender: &mut Sender| {
            sender.send(900);
            sender.outbox.wrap_between_turns(&sender.mapping);
            if sender.outbox.ends_with_new_jump() {
                WRAPPED.note();
            }
            sender.outbox.claim_next(&sender.mapping);
            sender.send(LONG);
        };
        race((sender, receiver), sends, Receiver::take_all);
    });
    assert!(WRAPPED.ever());
}

#[test]
fn old_payload_is_never_taken_for_a_mark() {
    check_both_ways(3, |(mut sender, mut receiver)| {
        // The first message's words look like the mark of the sixth record, which comes to lie on it.
        (0..3).for_each(|_| sender.send(LONG));
        receiver.take_all();
        assert_eq!(sender.outbox.make_room(&sender.mapping, LONG), LONG);
        assert!(!sender.outbox.is_grown());
        race((sender, receiver), |sender| sender.send(SHORT), Receiver::take_all);
    });
}

#[test]
fn a_large_ring_is_freed_only_after_it_was_read() {
    static FREED: Seen = Seen::new();
    check_both_ways(2, |(mut sender, receiver)| {
        sender.send(TOO_LONG);
        assert!(sender.outbox.is_grown());
        sender.outbox.trim(&sender.mapping);
        let sends = |sender: &mut Sender| {
            sender.outbox.trim(&sender.mapping);
            if !sender.outbox.is_grown() {
                FREED.note();
            }
            sender.send(SHORT);
        };
        let receives = |receiver: &mut Receiver| {
            receiver.take_all();
            receiver.take();
        };
        race((sender, receiver), sends, receives);
    });
    assert!(FREED.ever());
}

#[test]
fn payload_at_the_readers_old_place_is_not_taken_for_a_mark() {
    check_both_ways(2, |(mut sender, mut receiver)| {
        sender.send(TOO_LONG);
        receiver.take_all();
        let ((place, number), _) = receiver.inbox.awaited();
        let sends = move |sender: &mut Sender| {
            let forged = Mark::message(number, 8, 1).0;
            sender.outbox.note_reply(&sender.mapping);
            sender.send_bytes(forged.to_ne_bytes().repeat(300));
            assert_eq!(sender.mapping.word(place).load(Relaxed), forged);
        };
        race((sender, receiver), sends, Receiver::take_all);
    });
}

/// A slot is made of atomics, and loom never lets a load see a store that comes later in its run. So
/// a cell stands for the read of the slot, to show that it happened before the next write.
#[test]
fn a_control_slot_is_used_again_only_after_it_was_read() {
    static REUSED: Seen = Seen::new();
    check(2, || {
        let (mut sender, receiver) = ends(Reads::Polling);
        (0..CONTROL_SLOTS).for_each(|_| assert!(sender.send_control()));
        let first_slot = std::rc::Rc::new(UnsafeCell::new(()));
        let same_slot = first_slot.clone();
        let sends = move |sender: &mut Sender| {
            if sender.send_control() {
                first_slot.with_mut(|_| REUSED.note());
            }
        };
        let receives = move |receiver: &mut Receiver| {
            same_slot.with(|_| assert!(receiver.take()));
            (1..CONTROL_SLOTS / 4).for_each(|_| assert!(receiver.take()));
        };
        race((sender, receiver), sends, receives);
    });
    assert!(REUSED.ever());
}

/// As `ShmQueuePair::disconnect` and `poll_after_stop`.
#[test]
fn one_look_after_the_close_finds_the_last_record() {
    static CLOSED: Seen = Seen::new();
    check_both_ways(3, |ends| {
        let sends = |sender: &mut Sender| {
            sender.send(SHORT);
            sender.mapping.control(Side::Connector).wake.0.close();
        };
        let receives = |receiver: &mut Receiver| {
            if receiver.mapping.control(Side::Connector).wake.0.is_closed() {
                assert!(receiver.take());
                CLOSED.note();
            }
        };
        race(ends, sends, receives);
    });
    assert!(CLOSED.ever());
}
