//! What every fabric offers.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use crate::{
    Access, Awaited, Block, Fault, Positions, PostError, Properties, Region, Remote, Waiter,
};

/// The longest header of a Send, and the longest [control message](QueuePair::send_control).
pub const HEAD_LEN: usize = 40;

/// A private copy of a message's first bytes. Bytes past the message's end are arbitrary.
pub type Head = [u8; HEAD_LEN];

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
    /// Packets that `roce` has sent again.
    pub retransmissions: u64,
    /// What the UDP socket under a `roce` queue pair has dropped. Those of one listener share it.
    pub discards: crate::roce::Discards,
}

/// A received message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// Its whole length.
    pub len: usize,
    /// It came by a separate ring for control messages, and must be [discarded](QueuePair::discard_newest).
    pub brief: bool,
}

/// A message that has been looked at, and not yet taken.
#[derive(Clone, Copy, Debug)]
pub struct Peeked {
    /// A private copy of its first bytes.
    pub head: [u8; PEEKED_LEN],
    /// Its whole length.
    pub len: usize,
    /// Where the fabric keeps it: an offset and a size.
    pub(crate) place: (usize, usize),
}

pub(crate) const PEEKED_LEN: usize = 16;

/// What [`QueuePair::peek_fast`] found.
#[derive(Clone, Copy, Debug)]
pub enum Peek {
    /// The next message.
    Message(Peeked),
    /// [`poll_receive`](QueuePair::poll_receive) has nothing to report.
    Empty,
    /// Only `poll_receive` can tell.
    Declined,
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
///
/// A fabric implements the methods that have no default, and those for events if it has
/// descriptors. The rest are optional, and come in groups: timers, send queues that grow, the fast
/// path, waiting without the queue pair, and sharing across `fork`.
pub trait QueuePair: Any + Send {
    /// Facts that never change.
    fn properties(&self) -> Properties;

    /// What the adapter has been charged for so far.
    fn costs(&self) -> Costs;

    /// The shortest time so far in which the peer's adapter has answered, if that is known.
    fn round_trip(&self) -> Option<Duration> {
        None
    }

    /// The longest Send, up to `wanted` bytes, that would be taken now. Zero means busy; any other
    /// answer is `wanted` or above [`HEAD_LEN`].
    fn send_room(&mut self, wanted: usize) -> usize;

    /// Copies `head` and `body` into one Send, for which `send_room` has just found room.
    fn send(&mut self, head: &[u8], body: &[u8]);

    /// As [`send`](Self::send), from memory that the peer may be writing, such as a [`Block`], to
    /// which no reference may exist. The default goes through a temporary copy.
    ///
    /// # Safety
    /// `body` is valid for reading.
    unsafe fn send_raw(&mut self, head: &[u8], body: NonNull<[u8]>) {
        let mut copy = vec![0; body.len()];
        // SAFETY: the caller vouches for `body`, and the copy is new and as long.
        unsafe { body.cast::<u8>().as_ptr().copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()) };
        self.send(head, &copy);
    }

    /// Sends up to [`HEAD_LEN`] bytes that the receiver will discard at once. They keep their
    /// place in the order, but get through however much it has kept. False means busy.
    fn send_control(&mut self, message: &[u8]) -> bool {
        #[allow(deprecated, reason = "an older implementation has only that name")]
        self.send_brief(message)
    }

    /// Posts work behind every earlier Send. A Read need not be complete before later work starts.
    ///
    /// # Panics
    /// If the region is another queue pair's, or is the sink of a Read and is not writable.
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

    /// As [`copy_oldest`](Self::copy_oldest), into memory that the peer may be using. The default
    /// goes through a temporary copy.
    ///
    /// # Safety
    /// `into` is valid for writing.
    unsafe fn copy_oldest_raw(&mut self, offset: usize, into: NonNull<[u8]>) {
        let mut copy = vec![0; into.len()];
        self.copy_oldest(offset, &mut copy);
        // SAFETY: the caller vouches for `into`, and the copy is new and as long.
        unsafe { into.cast::<u8>().as_ptr().copy_from_nonoverlapping(copy.as_ptr(), copy.len()) };
    }

    /// Reposts the buffer of the oldest kept message.
    fn release_oldest(&mut self);

    /// Receive buffers that wait for a message. They are really posted before any later Send leaves.
    fn posted(&self) -> u32;

    /// Raises the number of receive buffers to `count`, and the size of each to `size` when it is
    /// next posted. On an error, such as a lack of lockable memory, nothing changes.
    fn grow_receives(&mut self, count: u32, size: u32) -> io::Result<()>;

    /// Goes back to the number and size of receive buffers that the queue pair was made with. Each
    /// present buffer stays until a message has used it and is released, and until the last is gone
    /// `grow_receives` fails. On an error nothing changes. By default a fabric cannot do this.
    fn shrink_receives(&mut self) -> io::Result<()> {
        self.wrapped().ok_or(io::ErrorKind::Unsupported)?.shrink_receives()
    }

    /// The longest message that fits every posted buffer, now and later.
    fn receive_size(&self) -> u32;

    /// Allocates memory that [`register`](Self::register) need not pin again.
    fn allocate(&mut self, len: usize) -> io::Result<Block>;

    /// Does the same for a block that is from elsewhere, for as long as the block lives. Queue pairs
    /// on one adapter share the registration. By default a fabric has nothing to pin.
    fn pin(&mut self, block: &mut Block) -> io::Result<()> {
        self.wrapped().map_or(Ok(()), |inner| inner.pin(block))
    }

    /// Registers `memory`, which is not empty, for exactly this access.
    ///
    /// # Safety
    /// The memory stays valid for that access, and untouched where the access writes, until the
    /// ticket from [`deregister`](Self::deregister) is complete or [`disconnect`](Self::disconnect)
    /// has returned.
    unsafe fn register(&mut self, memory: NonNull<[u8]>, access: Access) -> io::Result<Region>;

    /// Ends a registration whose posted work is complete. The key is dead once the ticket is.
    /// After `disconnect` the ticket is complete.
    ///
    /// # Panics
    /// If the region is another queue pair's.
    fn deregister(&mut self, region: Region) -> Ticket;

    /// Stops the queue pair and tells the peer. On return every key is dead and the adapter touches
    /// no memory. Sends still on their way may be lost. What had arrived can still be read.
    fn disconnect(&mut self);

    /// Asks for one notification at the next message, ticket or fault, and with `room` also when a
    /// busy fabric has room. Poll once more afterwards: earlier events cause no notification.
    fn arm(&mut self, _room: bool) {}

    /// Whether no notification has come since [`arm`](Self::arm). False where that is unknown.
    fn is_still_armed(&self) -> bool {
        false
    }

    /// Readable after a notification. `None` where the queue pair has no descriptor of its own.
    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        #[allow(deprecated, reason = "an older implementation has only that name")]
        self.doorbell()
    }

    /// Drains [`event_fd`](Self::event_fd).
    fn drain_event_fd(&mut self) {
        #[allow(deprecated, reason = "an older implementation has only that name")]
        self.answer_doorbell();
    }

    /// Readable when the connection manager has events, unless `event_fd` reports those too.
    fn cm_event_fd(&self) -> Option<BorrowedFd<'_>> {
        #[allow(deprecated, reason = "an older implementation has only that name")]
        self.lifeline()
    }

    /// Takes in the connection manager's events, such as the peer's death.
    fn drain_cm_events(&mut self) {
        #[allow(deprecated, reason = "an older implementation has only that name")]
        self.answer_lifeline();
    }

    /// Readable when [`drain_device_events`](crate::drain_device_events) has work. All queue pairs of
    /// a device give the same descriptor, which stays open. Watch it for edges, since a removed
    /// device leaves it readable.
    fn device_event_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Notifies the peer even if it is not armed, on a fabric with
    /// [`explicit_notification`](crate::Capabilities::explicit_notification).
    fn notify_peer(&mut self) {
        #[allow(deprecated, reason = "an older implementation has only that name")]
        self.nudge();
    }

    /// How soon [`on_timeout`](Self::on_timeout) is needed, or `None` while no timer runs. Any other
    /// call may start a timer. It reads no clock, so the time counts from the latest `on_timeout`.
    #[inline(always)]
    fn next_timeout(&mut self) -> Option<Duration> {
        self.wrapped()?.next_timeout()
    }

    /// Runs the timers that are due. `now` counts from any fixed moment. Poll afterwards.
    fn on_timeout(&mut self, now: Duration) {
        if let Some(inner) = self.wrapped() {
            inner.on_timeout(now);
        }
    }

    /// Whether a send queue that fills up would grow, or would never keep a Send waiting for the
    /// peer's application.
    fn can_grow_sends(&mut self) -> bool {
        self.wrapped().is_none_or(|inner| inner.can_grow_sends())
    }

    /// Refuses Sends once about this many bytes are unread, where the fabric can tell.
    fn set_send_window(&mut self, window: usize) {
        if let Some(inner) = self.wrapped() {
            inner.set_send_window(window);
        }
    }

    /// Lets the peer still [visit](Self::visit_unread_sends) the next `len` bytes or so that this end
    /// releases, until a call with zero. More than 256 KiB may hold the peer up.
    #[doc(hidden)]
    fn withhold_room(&mut self, len: u32) {
        if let Some(inner) = self.wrapped() {
            inner.withhold_room(len);
        }
    }

    /// Shows the latest Sends, oldest first and with no gap, as far back as they are still in memory
    /// that this end can read. Most fabrics show none.
    fn visit_unread_sends(&mut self, visit: &mut dyn FnMut(&[u8])) {
        if let Some(inner) = self.wrapped() {
            inner.visit_unread_sends(visit);
        }
    }

    /// Whether [`trim`](Self::trim) is known to have memory to give back.
    fn holds_spare_memory(&mut self) -> bool {
        self.wrapped().is_some_and(|inner| inner.holds_spare_memory())
    }

    /// Gives back memory that an idle connection does not need. True if there may be more later.
    fn trim(&mut self) -> bool {
        false
    }

    /// Whether [`send_fast`](Self::send_fast) can take `len` bytes now. A fabric offers this fast
    /// path if a message costs it less than the general code around the message would.
    fn has_fast_room(&self, _len: usize) -> bool {
        false
    }

    /// Sends and flushes a message for which `has_fast_room` has just found room. True if that may
    /// have started a timer or left spare memory.
    fn send_fast(&mut self, head: &[u8], body: &[u8]) -> bool {
        self.send(head, body);
        self.flush();
        true
    }

    /// The next message, without taking it. Call it only while no message is kept.
    fn peek_fast(&mut self) -> Peek {
        Peek::Declined
    }

    /// Takes and releases the message that `peek_fast` has just given, and fills `rest` with all the
    /// bytes after its head.
    fn take_fast(&mut self, _next: Peeked, _rest: &mut [u8]) {
        unreachable!("a queue pair that gives a message from `peek_fast` implements `take_fast`");
    }

    /// The first two bytes, unchecked, and the length of a waiting message, where a look is cheap.
    fn next_message_hint(&self) -> Option<([u8; 2], usize)> {
        None
    }

    /// A handle for spinning and sleeping without this queue pair. `None` where only polling and
    /// [`event_fd`](Self::event_fd) tell of events.
    fn waiter(&self) -> Option<Waiter> {
        None
    }

    /// What a [`Waiter`] should watch after a poll has found nothing; with `room`, also after a Send
    /// was refused.
    fn awaited(&self, _room: bool) -> Option<Awaited> {
        None
    }

    /// For [`Waiter::prefetch`]: where the next message will be, if it is as long as `len`.
    fn next_place(&self, _len: usize) -> u32 {
        0
    }

    /// Prepares for a Send like the last, while the caller waits for the reply to that one.
    fn expect_to_send(&self) {}

    /// `Some` on a fabric that [survives fork](crate::Capabilities::survives_fork).
    fn fork_sharing(&mut self) -> Option<&mut dyn ForkSharing> {
        self.wrapped()?.fork_sharing()
    }

    /// The queue pair inside, if this one only observes or disturbs another. The defaults for
    /// timers, send queues that grow and sharing pass their calls on to it.
    #[inline(always)]
    fn wrapped(&mut self) -> Option<&mut dyn QueuePair> {
        None
    }

    deprecated_queue_pair_methods!();
}

/// Lets several processes take turns with one end of a connection, after a fork.
pub trait ForkSharing {
    /// What another process needs to go on from here, if no region is registered.
    fn save_positions(&self) -> Positions;

    /// Goes on from where another process has left off.
    fn restore_positions(&mut self, positions: Positions);

    /// Whether the peer can see something that a process did after the positions were saved.
    fn has_unsaved_progress(&self) -> bool;

    /// Leaves a number for the peer, in case this end goes away without disconnecting.
    fn set_close_record(&self, record: Option<u64>);

    /// The peer's close record, unless it has disconnected.
    fn peer_close_record(&self) -> Option<u64>;
}
