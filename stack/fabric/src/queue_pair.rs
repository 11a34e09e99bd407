//! What every fabric offers.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use crate::{Access, Block, Fault, PostError, Region, Remote};

/// The longest header of a Send, and the longest [brief](QueuePair::send_brief) message.
pub const HEAD_LEN: usize = 40;

/// A private copy of a message's first bytes. Bytes past the message's end are arbitrary.
pub type Head = [u8; HEAD_LEN];

/// Which fabric a queue pair runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// An RDMA device.
    Verbs,
    /// Shared memory on one host.
    Shm,
    /// The simulator.
    Sim,
}

/// Facts about a queue pair that never change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// The fabric.
    pub kind: Kind,
    /// The RDMA device's name.
    pub device: Option<String>,
    /// The path's MTU in bytes.
    pub mtu: Option<u32>,
    /// The acceptor is busy until the connector's first Send has arrived, as iWARP demands.
    pub connector_sends_first: bool,
}

impl Properties {
    pub(crate) fn of(kind: Kind) -> Self {
        Self { kind, device: None, mtu: None, connector_sends_first: false }
    }
}

/// What an adapter has been charged for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Costs {
    /// Work requests on the send queue.
    pub work_requests: u64,
    /// Those of them whose data was inline.
    pub inline_sends: u64,
    /// Those of them that asked for a completion.
    pub signalled: u64,
    /// Batches posted to the send queue. On `shm`, system calls made to wake the peer.
    pub doorbells: u64,
    /// Memory registrations since the connection was made.
    pub registrations: u64,
    /// Notifications taken.
    pub events: u64,
    /// Regions that are registered now.
    pub live_regions: u64,
}

/// A received message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// Its whole length.
    pub len: usize,
    /// It came by a lane for brief messages, and must be [discarded](QueuePair::discard_newest).
    pub brief: bool,
}

/// Names posted work. Work completes in order, so tickets compare; the default one is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

/// Work on registered memory. Each range lies within its region.
#[derive(Debug)]
pub enum Work<'a> {
    /// A Send of a header (copied at once) and of bytes gathered from the region.
    Send(&'a [u8], &'a Region, Range<usize>),
    /// An RDMA Read from the peer into the region.
    Read(&'a Region, Range<usize>, Remote),
    /// An RDMA Write from the region to the peer.
    Write(&'a Region, Range<usize>, Remote),
    /// An RDMA Write of no bytes, which fails if the peer is unreachable.
    Probe,
}

/// One end of a reliable connection. No call blocks, and none allocates for a Send or a receive.
///
/// Work may be held back until [`flush`](Self::flush). Once the queue pair has stopped, Sends
/// vanish and [`poll_receive`](Self::poll_receive) gives the reason.
pub trait QueuePair: Any + Send {
    /// Facts that never change.
    fn properties(&self) -> Properties;

    /// What the adapter has been charged for so far.
    fn costs(&self) -> Costs;

    /// The longest Send, up to `wanted` bytes, that would be taken now. Zero means busy; any other
    /// answer is `wanted` or above [`HEAD_LEN`].
    fn send_room(&mut self, wanted: usize) -> usize;

    /// Copies `head` and `body` into one Send, for which `send_room` has just found room.
    fn send(&mut self, head: &[u8], body: &[u8]);

    /// Sends up to [`HEAD_LEN`] bytes that the receiver will discard at once. They keep their
    /// place in the order, but get through however much it has kept. False means busy.
    fn send_brief(&mut self, message: &[u8]) -> bool;

    /// Posts work behind every earlier Send. A Read need not be complete before later work starts.
    fn post(&mut self, work: Work<'_>) -> Result<Ticket, PostError>;

    /// The latest ticket whose work is complete. Failed work never completes.
    fn completed(&mut self) -> Ticket;

    /// Hands held-back work and released receive buffers to the adapter.
    fn flush(&mut self);

    /// Takes the next message and copies its first bytes to `head`. It is kept, and occupies its
    /// buffer, until it is discarded or released.
    fn poll_receive(&mut self, head: &mut Head) -> Result<Option<Arrival>, Fault>;

    /// Reposts the buffer of the message that `poll_receive` has just given.
    fn discard_newest(&mut self);

    /// The length of the oldest kept message, which must exist. Call it before copying from or
    /// releasing that message, unless it was the only one kept when it arrived.
    fn open_oldest(&mut self) -> Result<usize, Fault>;

    /// Fills `into` from the oldest kept message, starting at `offset`.
    fn copy_oldest(&mut self, offset: usize, into: &mut [u8]);

    /// Reposts the buffer of the oldest kept message.
    fn release_oldest(&mut self);

    /// Receive buffers that wait for a message. They are really posted before any later Send leaves.
    fn posted(&self) -> u32;

    /// Raises the number of receive buffers to `count`, and the size of each to `size` when it is
    /// next posted. On an error, such as a lack of lockable memory, nothing changes.
    fn grow_receives(&mut self, count: u32, size: u32) -> io::Result<()>;

    /// The longest message that fits every posted buffer, now and later.
    fn receive_size(&self) -> u32;

    /// Allocates memory that [`register`](Self::register) need not pin again.
    fn allocate(&mut self, len: usize) -> io::Result<Block>;

    /// Registers `memory`, which is not empty, for exactly this access.
    ///
    /// # Safety
    /// The memory stays valid for that access, and untouched where the access writes, until the
    /// ticket from [`deregister`](Self::deregister) is complete or [`disconnect`](Self::disconnect)
    /// has returned.
    unsafe fn register(&mut self, memory: NonNull<[u8]>, access: Access) -> io::Result<Region>;

    /// Ends a registration whose posted work is complete. The key is dead once the ticket is.
    /// After `disconnect` the ticket is complete.
    fn deregister(&mut self, region: Region) -> Ticket;

    /// Stops the queue pair and tells the peer. On return every key is dead and the adapter touches
    /// no memory. Sends still on their way may be lost. What had arrived can still be read.
    fn disconnect(&mut self);

    /// Asks for one ring of the doorbell at the next message, ticket or fault, and with `room` also
    /// when a busy fabric has room. Poll once more afterwards: earlier events do not ring.
    fn arm(&mut self, _room: bool) {}

    /// Readable after a ring. `None` where the queue pair has no descriptor of its own.
    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Drains the doorbell.
    fn answer_doorbell(&mut self) {}

    /// Readable when the connection manager has news, where that is not the doorbell's job.
    fn lifeline(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Drains the lifeline.
    fn answer_lifeline(&mut self) {}

    /// Rings the peer's doorbell even if it is not armed, where the fabric can.
    fn nudge(&mut self) {}

    /// Gives back memory that an idle connection does not need. True if there may be more later.
    fn trim(&mut self) -> bool {
        false
    }

    /// The queue pair inside, if this one only observes or disturbs another.
    fn wrapped(&mut self) -> Option<&mut dyn QueuePair> {
        None
    }
}
