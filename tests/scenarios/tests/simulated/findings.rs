//! The shortest way to each bug that the seeded runs and the fuzzers have shown.

use std::ptr::NonNull;
use std::time::Duration;

use sdp_fabric::sim::Model;
use sdp_scenarios::Rig;
use sockets_direct::{Builder, Mid, Path};

use crate::steady::{BYTES, ready, rig, transfer};

fn lend(rig: &mut Rig, side: usize, path: Path) {
    // SAFETY: the bytes are static.
    unsafe { rig.engines[side].lend_source(NonNull::from(&BYTES[..5000]), path) }.unwrap();
}

#[test]
fn a_transfer_that_waits_for_its_reader_does_not_ask_for_credits() {
    let mut rig = rig(&Builder::new().buffer_count(3));
    lend(&mut rig, 1, Path::WriteZCopy);
    rig.settle();
    assert!(rig.engines[1].stats().credit_updates < 4);
}

#[test]
fn a_lone_urgent_byte_does_not_hold_up_the_stream() {
    let mut rig = rig(&Builder::new().buffer_count(3));
    rig.engines[0].write_urgent(b'!').unwrap();
    rig.engines[0].write(b"more").unwrap();
    rig.settle();
    assert_eq!(rig.engines[0].queues(), (0, 0));
    assert_eq!(rig.engines[1].read_urgent(true).unwrap(), b'!');
}

#[test]
fn ending_keys_does_not_keep_a_busy_fabric_busy() {
    let (mut model, builder) = (Model::default(), Builder::new().path(Path::WriteZCopy));
    model.send_queue_depth = 1;
    let mut rig = Rig::simulated(0, model, [&builder; 2]);
    (0..4).for_each(|_| transfer(&mut rig, 5000, 5000));
    assert!(rig.engines[1].stats().costs.work_requests < 50);
}

#[test]
fn a_cancel_is_timed_from_its_own_start() {
    let mut rig = rig(&Builder::new());
    // In Pipelined mode a SrcAvail moves no byte, so two cancels look alike to the timer.
    lend(&mut rig, 0, Path::WriteZCopy);
    for path in [Path::ReadZCopy, Path::ReadZCopy] {
        rig.engines[0].withdraw_source();
        rig.settle();
        rig.engines[0].take_source().unwrap();
        lend(&mut rig, 0, path);
        rig.engines[0].withdraw_source();
        let now = Duration::from_secs(rig.engines[0].stats().messages_sent.total() * 10);
        rig.engines[0].tick(now);
        assert_eq!(ready(rig.engines[0].take_source()), None);
        assert!(!rig.engines[0].is_over());
    }
}

#[test]
fn polling_for_readiness_does_not_keep_three_buffers_talking() {
    let mut rig = Rig::shared([&Builder::new().buffer_count(3); 2], true);
    transfer(&mut rig, 1, 1);
    let is_talking = |_: &u32| {
        rig.engines.iter_mut().for_each(|engine| _ = engine.readiness());
        rig.settle()
    };
    assert!((0..100).take_while(is_talking).count() < 5);
}

#[test]
fn a_violation_is_named_once() {
    let mut rig = rig(&Builder::new());
    rig.engines[0].write_experimental(0x40, b"unwelcome").unwrap();
    rig.settle();
    let error = rig.engines[1].read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains("0x40"), "{error}");
    assert!(std::error::Error::source(&error).is_none());
}

#[test]
fn spilling_for_a_peer_that_has_room_copies_nothing_to_the_heap() {
    let buffers_kept = |writes: usize, len: usize| {
        let mut rig = Rig::shared([&Builder::new(); 2], false);
        let [writer, reader] = &mut rig.engines;
        let all = writer.protocol().credits().own();
        (0..writes).for_each(|_| assert_eq!(writer.write(&BYTES[..len]).unwrap(), len));
        reader.spill_receive_buffers();
        reader.write(b"?").unwrap();
        writer.progress();
        all - writer.protocol().credits().own()
    };
    assert_eq!((buffers_kept(2, 32 << 10), buffers_kept(2000, 1)), (2, 0));
}

#[test]
fn the_two_directions_do_not_keep_a_fabric_busy_for_each_other() {
    let (mut model, builder) = (Model::default(), Builder::new().path(Path::WriteZCopy));
    model.send_queue_depth = 1;
    let mut rig = Rig::simulated(0, model, [&builder; 2]);
    // This leaves both directions in Pipelined mode.
    for side in [0, 1] {
        lend(&mut rig, side, Path::WriteZCopy);
        rig.settle();
        rig.engines[side].withdraw_source();
        rig.engines[side].take_source().unwrap();
    }
    // The queue is full when a SrcAvail and a SinkAvail both become due.
    rig.engines[0].write(b"!").unwrap();
    lend(&mut rig, 0, Path::ReadZCopy);
    let buffer = rig.engines[0].allocate(1 << 16).unwrap();
    rig.engines[0].post_receive(buffer).unwrap();
    for events in 0.. {
        assert!(events < 100, "the engine never goes quiet");
        if !rig.step(1) {
            break;
        }
        rig.engines[0].progress();
    }
    let sent = rig.engines[0].stats().messages_sent;
    assert_eq!([Mid::SRC_AVAIL, Mid::SINK_AVAIL].map(|mid| sent.of(mid)), [1, 1]);
}
