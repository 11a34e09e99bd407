//! The rings, the keys and the event socket, joined into a queue pair.

mod sharing;

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, UCred};

pub use sharing::Positions;

use super::inbox::Inbox;
use super::keys::{Keys, TransferError};
use super::layout::{LINE, Side};
use super::mapping::Mapping;
use super::outbox::Outbox;
use super::waiter::{Awaited, Waiter, wake_all};
use super::wake::{Change, Duties};
use crate::*;

/// A socket holds a few hundred single bytes, so an honest peer never leaves this many.
const NOTIFICATION_FLOOD: usize = 2048;

thread_local! {
    static HAS_WOKEN_PEER: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread has had to wake a peer since it last asked.
#[doc(hidden)]
#[inline]
pub fn has_woken_peer() -> bool {
    HAS_WOKEN_PEER.take()
}

/// One end of a shared-memory connection.
///
/// Dropping it closes this process's handles only; the peer sees a disconnect when no process has
/// them any more.
#[derive(Debug)]
pub struct ShmQueuePair {
    mapping: Arc<Mapping>,
    side: Side,
    outbox: Outbox,
    inbox: Inbox,
    receive_count: u32,
    receive_size: u32,
    /// Why nothing more will be sent. Messages that are in the mapping still arrive.
    stopped: Option<Fault>,
    /// The mapping makes no sense, so nothing more arrives either.
    broken: bool,
    /// The memory of its regions may be gone. Unlike `stopped`, no restored positions undo this.
    has_disconnected: bool,
    socket: OwnedFd,
    keys: Keys,
    costs: Costs,
}

impl ShmQueuePair {
    pub(super) fn new(
        mapping: Mapping,
        side: Side,
        socket: OwnedFd,
        peer: Option<UCred>,
        config: &QueueConfig,
    ) -> Self {
        Self {
            mapping: Arc::new(mapping),
            side,
            outbox: Outbox::new(side),
            inbox: Inbox::new(side.other()),
            receive_count: config.receive_count,
            receive_size: config.receive_size,
            stopped: None,
            broken: false,
            has_disconnected: false,
            socket,
            keys: Keys::new(side, peer),
            costs: Costs::default(),
        }
    }

    /// A handle for waiting without holding this queue pair.
    pub fn waiter(&self) -> Waiter {
        Waiter { mapping: self.mapping.clone(), side: self.side }
    }

    /// What to watch after a poll has found nothing; with `room`, also after a Send was refused.
    #[inline(always)]
    pub fn awaited(&self, room: bool) -> Awaited {
        let (record, control) = self.inbox.awaited();
        Awaited { record, control, room: room.then(|| self.outbox.peer_progress_seen()) }
    }

    /// For [`Waiter::prefetch`]: where the next record will be, if it is as long as `len`.
    #[inline(always)]
    pub fn next_place(&self, len: usize) -> u32 {
        let ((offset, _), _) = self.inbox.awaited();
        (offset + ((len + HEAD_LEN) / LINE).min(7)) as u32
    }

    /// Prepares for a Send like the last, while the caller waits for the reply to that one.
    #[inline(always)]
    pub fn expect_to_send(&self) {
        self.outbox.claim_next(&self.mapping);
    }

    /// Whether a full ring would be left for a larger one, so that no Send has to wait.
    pub fn can_grow(&self) -> bool {
        self.outbox.can_grow()
    }

    /// Whether [`trim`](QueuePair::trim) has memory to give back.
    #[inline(always)]
    pub fn is_grown(&self) -> bool {
        self.outbox.is_grown()
    }

    /// The whole shared memory but the arenas, for tests that play a peer who scribbles on it.
    pub fn raw_mapping(&self) -> NonNull<[u8]> {
        let len = super::layout::RINGS_END;
        NonNull::slice_from_raw_parts(self.mapping.at(0, len), len)
    }

    #[inline(always)]
    fn announce(&mut self, change: Change) {
        if let Some(duties) = self.mapping.control(self.side.other()).wake.0.announce(change) {
            self.perform(duties);
        }
    }

    #[cold]
    fn perform(&mut self, duties: Duties) {
        if duties.closed {
            return self.stop(Fault::Disconnected);
        }
        HAS_WOKEN_PEER.set(true);
        if duties.wake_sleepers {
            self.costs.doorbells += 1;
            wake_all(&self.mapping.control(self.side.other()).wake.0);
        }
        if duties.notify {
            self.notify_peer();
        }
    }

    fn stop(&mut self, fault: Fault) {
        self.stopped.get_or_insert(fault);
        self.outbox.stop();
    }

    /// Ends the connection because of something that the peer did.
    #[cold]
    fn reject(&mut self, fault: Fault) -> Fault {
        self.disconnect();
        (self.stopped, self.broken) = (Some(fault), true);
        fault
    }

    #[inline(always)]
    fn take_arrival(&mut self, head: &mut Head) -> Result<Option<Arrival>, Fault> {
        let posted = self.posted();
        match self.inbox.poll(&self.mapping, head) {
            Ok(Some(_)) if posted == 0 => Err(self.reject(Fault::ReceiverNotReady)),
            Ok(Some(arrival)) if arrival.len > self.receive_size as usize => {
                Err(self.reject(Fault::MessageTooLong))
            }
            Ok(arrival) => Ok(arrival),
            Err(fault) => Err(self.reject(fault)),
        }
    }

    /// The peer's last messages were published before it left, so one more look finds them all.
    #[cold]
    fn poll_after_stop(&mut self, head: &mut Head) -> Result<Option<Arrival>, Fault> {
        self.stop(Fault::Disconnected);
        let arrival = if self.broken { None } else { self.take_arrival(head)? };
        arrival.map(Some).ok_or(self.stopped.unwrap_or(Fault::Disconnected))
    }

    /// True if there may be more to drain.
    fn drain_socket(&mut self) -> bool {
        match net::recv(&self.socket, &mut [0; NOTIFICATION_FLOOD], RecvFlags::DONTWAIT) {
            Ok((1..NOTIFICATION_FLOOD, _)) => return true,
            Ok((NOTIFICATION_FLOOD.., _)) => {
                self.reject(Fault::Corrupt("the event socket was flooded"));
            }
            Err(Errno::AGAIN) => {}
            Ok(_) | Err(_) => self.stop(Fault::Disconnected),
        }
        false
    }

    fn transfer(
        &mut self,
        local: NonNull<[u8]>,
        remote: Remote,
        write: bool,
    ) -> Result<(), PostError> {
        // SAFETY: whoever registered the region vouched for it.
        match unsafe { self.keys.transfer(&self.mapping, local, remote, write) } {
            Ok(()) => Ok(()),
            Err(TransferError::Refused(error)) => Err(PostError::Refused(error)),
            Err(TransferError::Denied) => {
                // A peer that leaves revokes its keys, and has still said why in its last messages.
                if self.mapping.control(self.side.other()).wake.0.is_closed() {
                    self.stop(Fault::Disconnected);
                } else {
                    self.reject(Fault::RemoteAccess);
                }
                Err(PostError::Stopped)
            }
        }
    }
}

impl Drop for ShmQueuePair {
    fn drop(&mut self) {
        if self.is_grown() {
            self.mapping.forbid_reuse();
        }
    }
}

fn part(region: &Region, range: Range<usize>) -> NonNull<[u8]> {
    assert!(range.start <= range.end && range.end <= region.len);
    // SAFETY: just checked to be inside the region.
    NonNull::slice_from_raw_parts(unsafe { region.start.add(range.start) }, range.len())
}

impl QueuePair for ShmQueuePair {
    fn properties(&self) -> Properties {
        Properties::of(Kind::Shm)
    }

    fn costs(&self) -> Costs {
        self.costs
    }

    #[inline(always)]
    fn send_room(&mut self, wanted: usize) -> usize {
        if self.outbox.has_room(wanted) {
            wanted
        } else if self.stopped.is_some() {
            0
        } else {
            self.outbox.make_room(&self.mapping, wanted)
        }
    }

    #[inline(always)]
    fn send(&mut self, head: &[u8], body: &[u8]) {
        // SAFETY: a slice is valid for reading.
        unsafe { self.send_raw(head, body.into()) };
    }

    #[inline(always)]
    unsafe fn send_raw(&mut self, head: &[u8], body: NonNull<[u8]>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.outbox.send(&self.mapping, head, body) };
        self.inbox.end_run();
        self.announce(Change::MESSAGE);
    }

    fn send_control(&mut self, message: &[u8]) -> bool {
        if self.stopped.is_some() {
            return true;
        }
        let sent = self.outbox.send_control(&self.mapping, message);
        if sent {
            self.announce(Change::MESSAGE);
        }
        sent
    }

    fn post(&mut self, work: Work<'_>) -> Result<Ticket, PostError> {
        self.keys.owner.check_work(&work);
        if self.stopped.is_some() || self.has_disconnected {
            return Err(PostError::Stopped);
        }
        match work {
            Work::Send(head, region, range) => {
                let len = head.len() + range.len();
                if self.send_room(len) < len {
                    return Err(PostError::Busy);
                }
                // SAFETY: whoever registered the region vouched for it.
                unsafe { self.send_raw(head, part(region, range)) };
            }
            Work::Read(region, range, remote) => {
                self.transfer(part(region, range), remote, false)?
            }
            Work::Write(region, range, remote) => {
                self.transfer(part(region, range), remote, true)?
            }
            Work::Probe => {}
        }
        Ok(Ticket::default())
    }

    #[inline(always)]
    fn completed(&mut self) -> Ticket {
        Ticket::default()
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.inbox.publish_if_empty(&self.mapping);
        if self.inbox.made_room {
            self.inbox.made_room = false;
            self.announce(Change::ROOM);
        }
    }

    #[inline(always)]
    fn poll_receive(&mut self, head: &mut Head) -> Result<Option<Arrival>, Fault> {
        if self.stopped.is_none() {
            let arrival = self.take_arrival(head)?;
            if arrival.is_some() || !self.mapping.control(self.side.other()).wake.0.is_closed() {
                return Ok(arrival);
            }
        }
        self.poll_after_stop(head)
    }

    fn discard_newest(&mut self) {
        self.inbox.discard_newest(&self.mapping);
    }

    #[inline(always)]
    fn open_oldest(&mut self) -> Result<usize, Fault> {
        self.inbox.open_oldest(&self.mapping).map_err(|fault| self.reject(fault))
    }

    #[inline(always)]
    fn copy_oldest(&mut self, offset: usize, into: &mut [u8]) {
        // SAFETY: a mutable slice is valid for writing.
        unsafe { self.copy_oldest_raw(offset, into.into()) };
    }

    #[inline(always)]
    unsafe fn copy_oldest_raw(&mut self, offset: usize, into: NonNull<[u8]>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.inbox.copy_oldest(&self.mapping, offset, into) };
    }

    #[inline(always)]
    fn release_oldest(&mut self) {
        self.inbox.release_oldest(&self.mapping);
        self.outbox.note_reply(&self.mapping);
    }

    #[inline(always)]
    fn posted(&self) -> u32 {
        self.receive_count.saturating_sub(self.inbox.kept())
    }

    fn grow_receives(&mut self, count: u32, size: u32) -> io::Result<()> {
        self.receive_count = self.receive_count.max(count);
        self.receive_size = self.receive_size.max(size);
        Ok(())
    }

    fn receive_size(&self) -> u32 {
        self.receive_size
    }

    fn allocate(&mut self, len: usize) -> io::Result<Block> {
        self.keys.allocate(&self.mapping, len)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>, access: Access) -> io::Result<Region> {
        let region = self.keys.register(&self.mapping, memory, access)?;
        self.costs.live_regions += 1;
        Ok(region)
    }

    fn deregister(&mut self, region: Region) -> Ticket {
        self.keys.deregister(&self.mapping, region);
        self.costs.live_regions -= 1;
        Ticket::default()
    }

    fn disconnect(&mut self) {
        self.has_disconnected = true;
        self.mapping.control(self.side).wake.0.close();
        if self.costs.live_regions > 0 {
            self.keys.revoke_all(&self.mapping);
        }
        self.stop(Fault::Disconnected);
        self.announce(Change::ANY);
    }

    fn arm(&mut self, room: bool) {
        self.mapping.control(self.side).wake.0.arm_event_fd(room);
    }

    fn is_still_armed(&self) -> bool {
        self.mapping.control(self.side).wake.0.is_event_fd_armed()
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn drain_event_fd(&mut self) {
        self.costs.events += u64::from(self.drain_socket());
    }

    fn cm_event_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The peer's death shows on the event socket, behind its last notifications.
    fn drain_cm_events(&mut self) {
        let _ = self.drain_socket() && self.drain_socket();
    }

    fn notify_peer(&mut self) {
        self.costs.doorbells += 1;
        // A full socket is readable already, and a closed one is noticed by reading it.
        let _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    fn trim(&mut self) -> bool {
        if self.stopped.is_none() {
            if self.outbox.ends_with_new_jump() {
                self.notify_peer();
            }
            self.outbox.trim(&self.mapping);
        }
        self.stopped.is_none() && self.is_grown()
    }

    fn can_grow_sends(&mut self) -> bool {
        self.can_grow()
    }

    /// The least window is 1.25 MiB.
    fn set_send_window(&mut self, window: usize) {
        self.outbox.set_window(window);
    }

    fn withhold_room(&mut self, len: u32) {
        self.inbox.withhold_room(&self.mapping, len);
    }

    fn visit_unread_sends(&mut self, visit: &mut dyn FnMut(&[u8])) {
        self.outbox.visit_unread(&self.mapping, visit);
    }

    #[inline(always)]
    fn holds_spare_memory(&mut self) -> bool {
        self.is_grown()
    }

    /// It does not look at the peer's progress.
    #[inline(always)]
    fn has_fast_room(&self, len: usize) -> bool {
        self.outbox.has_room(len)
    }

    #[inline(always)]
    fn send_fast(&mut self, head: &[u8], body: &[u8]) -> bool {
        self.send(head, body);
        // Wrapping now, while the peer is busy with this message, keeps it off the next one's path.
        self.outbox.wrap_between_turns(&self.mapping);
        let len = head.len() + body.len();
        let needs_room = !self.outbox.has_room(len);
        if needs_room {
            self.send_room(len);
        }
        needs_room
    }

    #[inline(always)]
    fn peek_fast(&mut self) -> Peek {
        if self.stopped.is_some() {
            return Peek::Declined;
        }
        match self.inbox.peek(&self.mapping) {
            Ok(next) if next.len <= self.receive_size as usize => Peek::Message(next),
            Err(true) if !self.mapping.control(self.side.other()).wake.0.is_closed() => Peek::Empty,
            _ => Peek::Declined,
        }
    }

    #[inline(always)]
    fn take_fast(&mut self, next: Peeked, rest: &mut [u8]) {
        self.inbox.take_peeked(&self.mapping, next, rest);
        self.outbox.note_reply(&self.mapping);
    }

    /// It looks only if this end is well behind its peer.
    #[inline(always)]
    fn next_message_hint(&self) -> Option<([u8; 2], usize)> {
        let mark = self.inbox.waiting_mark(&self.mapping).filter(|mark| !mark.is_jump())?;
        let ((offset, _), _) = self.inbox.awaited();
        // The start is not checked yet, so it is kept inside the mark's line.
        let word = self.mapping.word(offset + mark.start() % LINE).load(Relaxed);
        let [first, second, ..] = word.to_ne_bytes();
        Some(([first, second], mark.len()))
    }

    fn waiter(&self) -> Option<Waiter> {
        Some(Self::waiter(self))
    }

    #[inline(always)]
    fn awaited(&self, room: bool) -> Option<Awaited> {
        Some(Self::awaited(self, room))
    }

    #[inline(always)]
    fn next_place(&self, len: usize) -> u32 {
        Self::next_place(self, len)
    }

    #[inline(always)]
    fn expect_to_send(&self) {
        Self::expect_to_send(self);
    }

    fn fork_sharing(&mut self) -> Option<&mut dyn ForkSharing> {
        Some(self)
    }

    forward_deprecated_methods!();
}
