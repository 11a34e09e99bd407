//! On `shm`, a connection may get the memory of an earlier one, and nothing else of it.

use std::any::Any;
use std::sync::Arc;

use sdp_fabric::shm::{ShmQueuePair, Spares};
use sdp_fabric::{HEAD_LEN, QueueConfig};

use crate::host::{Handshakes, Host};
use crate::rig::{A, B, Rig, pattern};

/// No ring uses this byte of the file, and nobody clears it.
const UNUSED: usize = 60 << 10;

fn connect(spares: &[Arc<Spares>; 2]) -> Rig {
    let [connector, acceptor] = spares.each_ref().map(|spares| {
        let mut queues = QueueConfig::new(8, 32_784);
        queues.spares = Arc::downgrade(spares);
        queues
    });
    let mut listener = Host::shm().listen(0, 1).unwrap();
    let dial = Host::shm().connect(listener.local_addr(), &connector, |_| b"hello".into());
    let mut ends = Handshakes::new(Some(&mut *listener), vec![dial.unwrap()]);
    let answer = |request: &[u8]| (request == b"hello").then(|| b"welcome".into());
    ends.run_until(&acceptor, answer, |ends| !ends.connected.is_empty());
    ends.run_until(&acceptor, answer, |ends| !ends.accepted.is_empty());
    let connected = ends.connected.remove(0).unwrap();
    assert_eq!(connected.private_data, b"welcome");
    let mut rig = Rig::new([connected.link, ends.accepted.remove(0).link], None);
    for end in [A, B] {
        assert!(rig.ends[end].poll_receive(&mut [0; HEAD_LEN]).unwrap().is_none());
    }
    rig.tell(A);
    rig.tell(B);
    rig
}

/// Counts the connections that have asked so far and have had this one's file.
fn count_use(rig: &Rig) -> u8 {
    let link: &dyn Any = &*rig.ends[A];
    let mapping = link.downcast_ref::<ShmQueuePair>().unwrap().raw_mapping();
    // SAFETY: the byte is mapped while the rig lives, and nothing else touches it.
    let count = unsafe { mapping.cast::<u8>().add(UNUSED).as_mut() };
    *count += 1;
    *count
}

#[test]
fn used_memory_shows_no_unread_message_and_no_disconnect() {
    let spares = Default::default();
    for round in 1..=10 {
        let mut rig = connect(&spares);
        assert_eq!(count_use(&rig), round);
        for end in [A, B] {
            rig.send(end, &pattern(end, 30 * usize::from(round)));
            rig.send_control(end, &pattern(end, 16));
        }
        rig.ends[usize::from(round % 2)].disconnect();
    }
}

#[test]
fn memory_is_used_again_only_once_both_ends_have_finished_with_it() {
    for end in [A, B] {
        let spares = Default::default();
        let first = connect(&spares);
        count_use(&first);
        let waiter = first.ends[end].waiter();
        drop(first);
        let second = connect(&spares);
        assert_eq!(count_use(&second), 1);
        drop(waiter);
        assert_eq!(count_use(&connect(&spares)), 2);
    }
}

#[test]
fn an_end_that_has_lost_its_spares_gets_new_memory() {
    for end in [A, B] {
        let mut spares = Default::default();
        count_use(&connect(&spares));
        spares[end] = Arc::default();
        assert_eq!([(); 2].map(|()| count_use(&connect(&spares))), [1, 2]);
    }
}

#[test]
fn memory_with_a_block_or_a_large_ring_is_not_used_again() {
    for (end, has_block) in [(A, true), (B, true), (A, false), (B, false)] {
        let spares = Default::default();
        let mut rig = connect(&spares);
        count_use(&rig);
        if has_block {
            rig.ends[end].allocate(1).unwrap();
        } else {
            rig.send(end, &pattern(0, 10_000));
        }
        drop(rig);
        assert_eq!(count_use(&connect(&spares)), 1);
    }
}
