//! The optional parts of a queue pair. A fabric that lacks one must say so.

use sdp_fabric::{Access, Fault, HEAD_LEN, Peek, Work};

use crate::rig::{A, B, Fabric, Origin, pattern};

pub fn durable_sends_survive_a_disconnect(fabric: &impl Fabric) {
    let mut rig = fabric.pair(4, 256);
    rig.send(A, &pattern(0, 200));
    if !rig.ends[A].properties().capabilities.durable_sends {
        rig.arrival(B);
        rig.ends[A].disconnect();
    } else {
        rig.ends[A].disconnect();
        rig.arrival(B);
    }
    assert_eq!(rig.take_oldest(B), pattern(0, 200));
    assert_eq!(rig.fault(B), Fault::Disconnected);
}

pub fn synchronous_rdma_is_complete_once_posted(fabric: &impl Fabric) {
    let mut rig = fabric.pair(4, 256);
    let (theirs, ours) =
        (rig.memory(B, Origin::Block, &[7; 99]), rig.memory(A, Origin::Heap, &[0; 99]));
    let source = rig.register(B, theirs, Access::RemoteRead);
    let sink = rig.register(A, ours, Access::LocalWrite);
    rig.tell(B);
    let read = || Work::Read(&sink, 0..99, source.remote());
    if rig.ends[A].properties().capabilities.synchronous_rdma {
        let ticket = rig.ends[A].post(read()).unwrap();
        assert!(rig.ends[A].completed() >= ticket);
    } else {
        let ticket = rig.post(A, read);
        rig.complete(A, ticket);
    }
    assert_eq!(ours.bytes(), [7; 99]);
}

pub fn the_fast_path_keeps_the_order(fabric: &impl Fabric) {
    let mut rig = fabric.pair(4, 256);
    let is_offered = rig.ends[A].has_fast_room(100);
    assert_eq!(matches!(rig.ends[B].peek_fast(), Peek::Empty), is_offered);
    if !is_offered {
        return;
    }
    let message = pattern(0, 100);
    rig.send_control(A, b"first");
    rig.ends[A].send_fast(&message[..16], &message[16..]);
    rig.settle(A);
    assert!(matches!(rig.ends[B].peek_fast(), Peek::Declined), "a control message is next");
    assert_eq!(rig.discard(B), b"first");
    let Peek::Message(next) = rig.ends[B].peek_fast() else { panic!("the message is not shown") };
    let mut rest = vec![0; next.len - next.head.len()];
    rig.ends[B].take_fast(next, &mut rest);
    assert_eq!([&next.head[..], &rest].concat(), message);
    assert_eq!((rig.ends[B].posted(), rig.ends[B].poll_receive(&mut [0; HEAD_LEN])), (4, Ok(None)));
    rig.ends[A].disconnect();
    rig.fault(B);
    assert!(matches!(rig.ends[B].peek_fast(), Peek::Declined), "a fault is next");
}

pub fn blocks_are_copied_without_slices(fabric: &impl Fabric) {
    for len in [1, 100, 5000] {
        let (mut rig, bytes) = (fabric.pair(4, 8192), pattern(len, len));
        let (from, into) =
            (rig.memory(A, Origin::Block, &bytes), rig.memory(B, Origin::Block, &vec![0; len]));
        rig.until("room", |rig| (rig.ends[A].send_room(16 + len) == 16 + len).then_some(()));
        // SAFETY: the rig keeps the block.
        unsafe { rig.ends[A].send_raw(&[9; 16], from.0) };
        rig.ends[A].flush();
        assert_eq!(rig.arrival(B).0.len, 16 + len);
        // SAFETY: as above.
        unsafe { rig.ends[B].copy_oldest_raw(16, into.0) };
        assert_eq!(into.bytes(), bytes);
    }
}

#[allow(deprecated)]
pub fn the_released_names_still_work(fabric: &impl Fabric) {
    use std::os::fd::{AsRawFd, BorrowedFd};

    let mut rig = fabric.pair(4, 256);
    rig.until("room", |rig| rig.ends[A].send_brief(b"old").then_some(()));
    let end = &mut rig.ends[A];
    end.flush();
    end.nudge();
    end.answer_doorbell();
    end.answer_lifeline();
    let number = |fd: Option<BorrowedFd<'_>>| fd.map(|fd| fd.as_raw_fd());
    assert_eq!(
        [end.doorbell(), end.lifeline()].map(number),
        [end.event_fd(), end.cm_event_fd()].map(number)
    );
    assert_eq!(rig.discard(B), b"old");
}
