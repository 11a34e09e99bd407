//! How a queue pair stops.

use sdp_fabric::{Access, Fault, PostError, Work};

use crate::rdma::{RIGHTFUL, expect_denial};
use crate::rig::{A, B, Fabric, Origin, pattern};

pub fn what_arrived_is_read_before_the_fault(fabric: &impl Fabric) {
    for leaver in [A, B] {
        let mut rig = fabric.pair(8, 256);
        for number in 0..3 {
            rig.send(A, &pattern(number, 200));
        }
        rig.arrival(B);
        // A Read's answer proves that the earlier Sends arrived. On iWARP a probe does not.
        let (source, sink) =
            (rig.memory(B, Origin::Block, &[1]), rig.memory(A, Origin::Heap, &[0]));
        let (source, sink) = (
            rig.register(B, source, Access::RemoteRead),
            rig.register(A, sink, Access::LocalWrite),
        );
        rig.tell(B);
        let ticket = rig.post(A, || Work::Read(&sink, 0..1, source.remote()));
        rig.complete(A, ticket);
        rig.ends[leaver].disconnect();
        assert_eq!(rig.fault(A), Fault::Disconnected);
        assert_eq!(rig.take_oldest(B), pattern(0, 200));
        for number in 1..3 {
            assert_eq!(rig.receive(B), pattern(number, 200));
        }
        assert_eq!([rig.fault(B), rig.fault(B)], [Fault::Disconnected; 2]);
    }
}

pub fn a_stopped_queue_pair_takes_no_work(fabric: &impl Fabric) {
    let mut rig = fabric.pair(4, 256);
    let memory = rig.memory(A, Origin::Heap, &[0; 10]);
    let region = rig.register(A, memory, Access::RemoteRead);
    rig.ends[A].disconnect();
    rig.ends[A].disconnect();
    let ticket = rig.ends[A].deregister(region);
    assert!(rig.ends[A].completed() >= ticket);
    if rig.ends[A].send_room(100) == 100 {
        rig.ends[A].send(&[], &[0; 100]);
    }
    rig.ends[A].send_control(b"late");
    rig.ends[A].flush();
    for end in [A, B] {
        assert_eq!(rig.fault(end), Fault::Disconnected);
        assert!(matches!(rig.ends[end].post(Work::Probe), Err(PostError::Stopped)));
    }
}

pub fn disconnect_kills_every_key(fabric: &impl Fabric) {
    for case in RIGHTFUL {
        expect_denial(fabric, case, |rig, region| {
            rig.ends[B].disconnect();
            region.remote()
        });
    }
}

pub fn dropping_an_end_tells_the_peer(fabric: &impl Fabric) {
    for leaver in [A, B] {
        let (mut rig, mut other) = (fabric.pair(4, 256), fabric.pair(4, 256));
        std::mem::swap(&mut rig.ends[leaver], &mut other.ends[leaver]);
        drop(other);
        assert_eq!(rig.fault(leaver ^ 1), Fault::Disconnected);
    }
}
