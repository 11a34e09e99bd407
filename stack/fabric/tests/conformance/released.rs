//! A queue pair that was written against the released trait, with its old method names.

#![allow(deprecated)]

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use sdp_fabric::*;

use crate::host::{Host, is_readable};
use crate::rig::{Fabric as _, Rig};

struct Wrapper(Box<dyn QueuePair>);

macro_rules! pass_on {
    ($(fn $name:ident(&$($mutable:ident)? ; $($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        fn $name(&$($mutable)? self, $($argument: $type),*) $(-> $output)? {
            self.0.$name($($argument),*)
        }
    )*};
}

impl QueuePair for Wrapper {
    pass_on! {
        fn properties(&;) -> Properties;
        fn costs(&;) -> Costs;
        fn send_room(&mut; wanted: usize) -> usize;
        fn send(&mut; head: &[u8], body: &[u8]);
        fn send_brief(&mut; message: &[u8]) -> bool;
        fn post(&mut; work: Work<'_>) -> Result<Ticket, PostError>;
        fn completed(&mut;) -> Ticket;
        fn flush(&mut;);
        fn poll_receive(&mut; head: &mut Head) -> Result<Option<Arrival>, Fault>;
        fn discard_newest(&mut;);
        fn open_oldest(&mut;) -> Result<usize, Fault>;
        fn copy_oldest(&mut; offset: usize, into: &mut [u8]);
        fn release_oldest(&mut;);
        fn posted(&;) -> u32;
        fn grow_receives(&mut; count: u32, size: u32) -> io::Result<()>;
        fn receive_size(&;) -> u32;
        fn allocate(&mut; len: usize) -> io::Result<Block>;
        fn deregister(&mut; region: Region) -> Ticket;
        fn disconnect(&mut;);
        fn doorbell(&;) -> Option<BorrowedFd<'_>>;
        fn answer_doorbell(&mut;);
        fn nudge(&mut;);
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>, access: Access) -> io::Result<Region> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.register(memory, access) }
    }

    fn wrapped(&mut self) -> Option<&mut dyn QueuePair> {
        Some(&mut *self.0)
    }
}

#[test]
fn the_new_names_reach_an_older_implementation() {
    let Rig { ends, .. } = Host::shm().pair(4, 256);
    let [mut a, mut b] = ends.map(Wrapper);
    assert!(a.properties().capabilities.durable_sends && a.fork_sharing().is_some());
    assert!(a.send_control(b"old"));
    assert_eq!(b.poll_receive(&mut [0; HEAD_LEN]), Ok(Some(Arrival { len: 3, brief: true })));

    let is_notified = |end: &Wrapper| is_readable(&[end.event_fd().unwrap()], Default::default());
    a.notify_peer();
    assert!(is_notified(&b));
    b.drain_event_fd();
    assert!(!is_notified(&b));
}
