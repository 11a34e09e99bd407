//! On `shm`, a receiver can leave what it has released within its sender's reach.

use crate::host::Host;
use crate::rig::{A, B, Fabric, Rig, pattern};

fn pass(rig: &mut Rig, message: &[u8]) {
    rig.send(A, message);
    rig.arrival(B);
    assert_eq!(rig.take_oldest(B), message);
}

fn visible(rig: &mut Rig) -> Vec<Vec<u8>> {
    let mut messages = Vec::new();
    rig.ends[A].visit_unread_sends(&mut |message| messages.push(message.to_vec()));
    messages
}

#[test]
fn the_sender_still_has_256_kib_wherever_the_ring_stands() {
    let mut rig = Host::shm().pair(8, 32 << 10);
    let messages: Vec<_> = (0..8).map(|seed| pattern(seed, 30 << 10)).collect();
    for _ in 0..40 {
        rig.ends[B].withhold_room(256 << 10);
        messages.iter().for_each(|message| pass(&mut rig, message));
        assert!(visible(&mut rig).ends_with(&messages));
        rig.ends[B].withhold_room(0);
        rig.ends[B].flush();
        assert!(visible(&mut rig).is_empty());
    }
}

#[test]
fn a_sender_with_the_least_window_is_never_held_up() {
    let mut rig = Host::shm().pair(8, 255 << 10);
    rig.ends[A].set_send_window(0);
    rig.ends[B].withhold_room(256 << 10);
    let mut random = fastrand::Rng::with_seed(1);
    for seed in 0..300 {
        pass(&mut rig, &pattern(seed, random.usize(100..=255 << 10)));
    }
}
