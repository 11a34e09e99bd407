//! What is particular to the simulator. The conformance suite has what all fabrics share.

use std::ptr::NonNull;
use std::time::Duration;

use super::{Counts, Model, World};
use crate::{Access, Fault, HEAD_LEN, QueueConfig, QueuePair, Region, Work};

fn connect(seed: u64, model: Model) -> (World, Box<dyn QueuePair>, Box<dyn QueuePair>) {
    let (world, queues) = (World::new(seed, model), QueueConfig::new(16, 8192));
    let (connector, acceptor) = world.pair(&queues, &queues);
    (world, connector, acceptor)
}

fn register(link: &mut dyn QueuePair, memory: NonNull<[u8]>, access: Access) -> Region {
    // SAFETY: each test keeps its memory until it has stopped stepping the world.
    unsafe { link.register(memory, access) }.unwrap()
}

fn has_message(link: &mut dyn QueuePair) -> bool {
    matches!(link.poll_receive(&mut [0; HEAD_LEN]), Ok(Some(_)))
}

#[test]
fn a_send_takes_copy_and_wire_time_and_delay() {
    let (world, mut a, mut b) = connect(0, Model { bandwidth: 8_000_000_000, ..Model::default() });
    a.send(&[], &[0; 5000]);
    assert_eq!(world.next_event(), None, "work waits for the flush");
    a.flush();
    while !has_message(&mut *b) {
        assert!(world.step());
    }
    assert_eq!(world.cpu(0).used, Duration::from_nanos(500 + 50));
    assert_eq!(world.now(), Duration::from_nanos(550 + 5000 + 2 * 82 + 1000));
}

#[test]
fn gathered_bytes_are_read_when_they_leave() {
    let (world, mut a, mut b) = connect(0, Model::default());
    let mut byte = [1];
    let memory = NonNull::from(&mut byte[..]);
    let region = register(&mut *a, memory, Access::LocalRead);
    a.post(Work::Send(&[], &region, 0..1)).unwrap();
    a.flush();
    // SAFETY: the byte is alive, and the world is not stepping.
    unsafe { memory.cast::<u8>().write(2) };
    while world.step() {}
    let mut head = [0; HEAD_LEN];
    b.poll_receive(&mut head).unwrap();
    assert_eq!(head[0], 2);
}

#[test]
fn a_send_can_overtake_the_serving_of_a_read() {
    let overtaken = (0..32).filter(|&seed| {
        let (world, mut a, mut b) =
            connect(seed, Model { jitter: Duration::from_micros(5), ..Model::default() });
        let (mut source, mut sink) = ([7; 8], [0; 8]);
        let source = register(&mut *b, NonNull::from(&mut source[..]), Access::RemoteRead);
        let sink = register(&mut *a, NonNull::from(&mut sink[..]), Access::LocalWrite);
        a.post(Work::Read(&sink, 0..8, source.remote())).unwrap();
        a.send_control(b"done");
        a.flush();
        while !has_message(&mut *b) {
            assert!(world.step());
        }
        b.deregister(source);
        while world.step() {}
        a.poll_receive(&mut [0; HEAD_LEN]) == Err(Fault::RemoteAccess)
    });
    assert!((1..32).contains(&overtaken.count()));
}

#[test]
fn disconnect_loses_sends_by_the_seed() {
    let arrives = |seed| {
        let (world, mut a, mut b) = connect(seed, Model::default());
        a.send_control(b"last");
        a.flush();
        world.step();
        a.disconnect();
        while world.step() {}
        has_message(&mut *b)
    };
    let outcomes: Vec<bool> = (0..32).map(arrives).collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
    assert_eq!(outcomes, (0..32).map(arrives).collect::<Vec<_>>());
}

#[test]
fn only_an_end_with_work_notices_a_cut_link() {
    let (world, mut a, mut b) = connect(0, Model::default());
    world.cut_link();
    a.post(Work::Probe).unwrap();
    a.flush();
    while world.step() {}
    assert_eq!(a.poll_receive(&mut [0; HEAD_LEN]), Err(Fault::RetriesExhausted));
    assert_eq!(b.poll_receive(&mut [0; HEAD_LEN]), Ok(None));
    assert!(world.now() >= Model::default().retry_time);
}

#[test]
fn a_key_counts_until_its_ticket_is_complete() {
    let (world, mut a, _b) = connect(0, Model::default());
    let block = a.allocate(64).unwrap();
    let region = register(&mut *a, block.memory(), Access::RemoteWrite);
    assert_eq!(world.counts(), Counts { keys: 1, regions: 1, blocks: 1, work: 0 });
    let ticket = a.deregister(region);
    assert!(a.completed() < ticket);
    assert_eq!(world.counts(), Counts { keys: 1, regions: 0, blocks: 1, work: 1 });
    a.flush();
    while world.step() {}
    drop(block);
    assert_eq!((a.completed(), world.counts()), (ticket, Counts::default()));
}

#[test]
#[should_panic = "deregistered under unfinished work"]
fn a_region_in_use_cannot_be_deregistered() {
    let (_world, mut a, _b) = connect(0, Model::default());
    let block = a.allocate(8).unwrap();
    let region = register(&mut *a, block.memory(), Access::LocalRead);
    a.post(Work::Send(&[], &region, 0..8)).unwrap();
    a.deregister(region);
}
