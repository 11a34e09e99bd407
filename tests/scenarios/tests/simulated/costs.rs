//! What any adapter would be charged for.

use sockets_direct::Builder;

use crate::steady::{BYTES, ready, rig};

/// Streams 1 MiB in writes of `len`, with one read of `piece` for so many of the simulator's events.
/// Returns the credit updates of both ends, and the other messages.
fn stream(builder: &Builder, len: usize, piece: usize, events: usize) -> (u64, u64) {
    let (mut rig, mut buffer) = (rig(builder), vec![0; piece]);
    let (total, mut written, mut read) = (1 << 20, 0, 0);
    for _ in 0..100_000 {
        if written < total {
            written +=
                ready(rig.engines[0].write(&BYTES[written..total.min(written + len)])).unwrap_or(0);
        }
        rig.step(events);
        rig.engines.iter_mut().for_each(|engine| engine.progress());
        read += ready(rig.engines[1].read(&mut buffer)).unwrap_or(0);
        if read == total {
            let stats = rig.engines.each_ref().map(|engine| engine.stats());
            assert_eq!(stats[0].costs.registrations, 0, "BCopy registered memory");
            let updates = stats.iter().map(|stats| stats.credit_updates).sum();
            return (
                updates,
                stats.iter().map(|stats| stats.messages_sent.total()).sum::<u64>() - updates,
            );
        }
    }
    panic!("stalled at {read} bytes");
}

#[test]
fn a_stream_needs_at_most_one_update_for_four_messages() {
    let fixed = Builder::new().buffer_size(4096);
    let readers = [("fast", 64 << 10, 8), ("slow", 500, 1000), ("even", 4080, 1000)];
    for builder in [Builder::new(), fixed.clone(), fixed.buffer_count(64)] {
        for len in [300, 4080, 32768] {
            for (reader, piece, events) in readers {
                let (updates, messages) = stream(&builder, len, piece, events);
                assert!(
                    4 * updates <= messages,
                    "{updates} for {messages}: {len} bytes, {reader} reader"
                );
            }
        }
    }
}

#[test]
fn a_round_trip_of_one_byte_is_one_send_each_way() {
    let mut rig = rig(&Builder::new());
    for turn in 0..2000 {
        assert_eq!(rig.engines[turn % 2].write(&[turn as u8]).unwrap(), 1);
        rig.settle();
        let mut byte = [0];
        assert_eq!((rig.engines[1 - turn % 2].read(&mut byte).unwrap(), byte), (1, [turn as u8]));
    }
    for stats in rig.engines.each_ref().map(|engine| engine.stats()) {
        assert_eq!((stats.credit_updates, stats.costs.registrations), (0, 0));
        assert_eq!((stats.costs.work_requests, stats.costs.doorbells), (1000, 1000));
    }
}
