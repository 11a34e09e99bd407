//! The program's calls on a connection that has a bypass.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::os::fd::AsRawFd;
use std::task::Waker;

use libc::MSG_PEEK;
use rustix::net::sockopt;
use sdp_proto::upgrade::{Reading, Writing};
use smallvec::SmallVec;
use sockets_direct::{Readiness, internal};

use super::budget::Grant;
use super::bypass::{Bypass, WINDOW};
use super::flags::Flags;
use super::fork_state::ForkSharedState;
use super::{Reason, tcp};
use crate::carrier::{Carrier, Direction, Events};
use crate::guard::{AGAIN, Outcome, Stop};
use crate::kernel;
use crate::socket::Socket;

/// So much may be unread at the peer before the writer needs the large ring.
const SMALL_BACKLOG: u64 = 48 << 10;

/// The kernel's count of TCP's bytes differs from the library's, so someone else uses the socket.
pub struct UnseenTraffic;

impl Bypass {
    /// Lets the peer switch. No read may be under way in the kernel.
    pub fn invite(&mut self, shared: &ForkSharedState) -> Result<(), UnseenTraffic> {
        let position = shared.on_tcp(Direction::In);
        match tcp::bytes_read(self.tcp()) {
            Some(read) if read != position => return Err(UnseenTraffic),
            Some(_) => self.state.invite(position),
            None => return Ok(()),
        }
        self.advance(shared);
        Ok(())
    }

    /// Whether the peer has invited, but TCP could not take a full window behind what it still holds.
    /// Going back, and so an exit, would then wait for the peer to read.
    pub fn awaits_room_in_tcp(&self) -> bool {
        let is_too_much = |len| len > 0 && !tcp::could_take(self.tcp(), len as usize + WINDOW);
        self.state.writing() == Writing::Invited
            && tcp::queued(self.tcp(), libc::SIOCOUTQNSD).is_some_and(is_too_much)
    }

    /// Switches to the data stream. No write may be under way in the kernel.
    pub fn switch(&mut self, shared: &ForkSharedState) -> Result<(), UnseenTraffic> {
        let offset = shared.on_tcp(Direction::Out);
        match tcp::bytes_written(self.tcp(), self.ends.role) {
            Some(written) if written != offset => return Err(UnseenTraffic),
            Some(_) if (&self.data.stream).write_all(&offset.to_le_bytes()).is_ok() => {
                tcp::push(self.tcp());
                self.state.switched();
            }
            _ => {}
        }
        Ok(())
    }

    /// The fast path of `recv`. Like those of `send` and `poll`, it leaves the move's phase as it is,
    /// and gives `None` if the call may have to change it.
    #[inline(always)]
    pub fn recv_fast(
        &mut self,
        socket: &Socket,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Option<Outcome<usize>> {
        let is_fast = self.reads_from_sdp() && flags & libc::MSG_OOB == 0 && !into.is_empty();
        if is_fast && !self.awaits_resent() { self.recv_on_sdp(socket, into, flags) } else { None }
    }

    /// Then a read that the library cannot see would get again what is now read from SDP.
    #[inline(always)]
    fn awaits_resent(&self) -> bool {
        self.control.flags().is_some_and(Flags::awaits_resent)
    }

    #[inline(always)]
    pub fn send_fast(&mut self, socket: &Socket, from: &[IoSlice]) -> Option<Outcome<usize>> {
        if self.state.writing() != Writing::Sdp || self.sent_after(from) > self.sent_limit {
            return None;
        }
        match self.data.send(socket, self.tcp().as_raw_fd(), from, 0) {
            Ok(len) if !self.control.flags().is_none_or(Flags::confirm_write) => {
                self.count_last_write(len)
            }
            Ok(len) => {
                self.state.wrote(len);
                self.set_bytes_due(self.state.sent());
                Some(Ok(len))
            }
            Err(stop) => (stop == AGAIN).then_some(Err(AGAIN)),
        }
    }

    #[inline(always)]
    fn sent_after(&self, from: &[IoSlice]) -> u64 {
        from.iter().fold(self.state.sent(), |sum, slice| sum.saturating_add(slice.len() as u64))
    }

    /// Only what the peer's program read before it withdrew has been sent.
    #[cold]
    fn count_last_write(&mut self, len: usize) -> Option<Outcome<usize>> {
        let read = internal::peer_bytes_consumed(&self.data.stream)?;
        let len = read.saturating_sub(self.state.sent()).min(len as u64) as usize;
        self.state.wrote(len);
        (len > 0).then_some(Ok(len))
    }

    /// Lets a write go ahead, or else leaves the connection to TCP, whose memory the kernel limits.
    fn raise_sent_limit(&mut self, shared: &ForkSharedState, from: &[IoSlice]) {
        let read = internal::peer_bytes_consumed(&self.data.stream);
        self.sent_limit = read.map_or(u64::MAX, |read| read.min(self.state.sent()) + SMALL_BACKLOG);
        if self.sent_after(from) > self.sent_limit {
            // Otherwise going back, and so an exit, would wait for the peer to read.
            let fits_tcp = tcp::could_take(self.tcp(), WINDOW);
            match if fits_tcp {
                self.large_ring.take().map_or_else(Grant::for_large_ring, Ok)
            } else {
                Err(Reason::SendBuffer)
            } {
                Ok(grant) => (self.large_ring, self.sent_limit) = (Some(grant), u64::MAX),
                Err(reason) => {
                    shared.set_reason(reason);
                    self.state.stop_using_sdp();
                    self.advance(shared);
                }
            }
        }
    }

    /// `None` unless only input is asked about, and nothing else is to be said.
    #[inline(always)]
    pub fn poll_fast(&self, interest: Events) -> Option<Events> {
        if interest.intersects(Events::OUT)
            || !self.reads_from_sdp()
            || self.state.peer_has_finished()
        {
            return None;
        }
        match self.data.stream.poll_ready(Readiness::READ) - Readiness::WRITE {
            Readiness::READ => Some(Events::IN),
            ready => ready.is_empty().then(Events::empty),
        }
    }

    #[inline(always)]
    pub fn reads_from_sdp(&self) -> bool {
        !self.state.is_going_back() && self.state.reading() == Reading::Sdp && !self.is_read_shut
    }

    pub fn recv(
        &mut self,
        socket: &Socket,
        shared: &ForkSharedState,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Outcome<usize> {
        if self.awaits_resent() {
            self.advance(shared);
        }
        loop {
            let outcome = match self.state.reading() {
                Reading::Tcp => return Err(Stop::Kernel),
                _ if into.is_empty() => return Ok(0),
                Reading::Sdp if self.state.is_going_back() => {
                    return Ok(self.recv_drained(shared, into, flags));
                }
                Reading::Sdp => self.recv_or_end(socket, into, flags),
                Reading::Watchful => self.recv_watchfully(shared, into, flags),
                Reading::Prefix(left) => Some(self.recv_prefix(socket, shared, left, into, flags)),
                Reading::Ended => return Ok(0),
                Reading::Wait => Some(Err(AGAIN)),
            };
            match outcome {
                Some(Err(AGAIN)) if self.is_read_shut && !self.state.is_going_back() => {
                    return Ok(0);
                }
                Some(outcome) => return outcome,
                None => self.advance(shared),
            }
        }
    }

    /// `None` once the data stream has ended.
    #[inline(always)]
    fn recv_on_sdp(
        &mut self,
        socket: &Socket,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Option<Outcome<usize>> {
        match self.data.recv(socket, self.tcp().as_raw_fd(), into, flags & MSG_PEEK) {
            Ok(len @ 1..) if flags & MSG_PEEK == 0 => {
                self.count_read(len);
                Some(Ok(len))
            }
            outcome @ (Ok(1..) | Err(AGAIN)) => Some(outcome),
            _ => None,
        }
    }

    #[inline(always)]
    fn count_read(&mut self, len: usize) {
        self.read += len as u64;
        internal::set_bytes_consumed(&self.data.stream, self.read);
    }

    fn recv_drained(
        &mut self,
        shared: &ForkSharedState,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> usize {
        let len = (&*self.drained.make_contiguous()).read_vectored(into).unwrap_or(0);
        if flags & MSG_PEEK == 0 {
            self.drained.drain(..len);
            self.state.read_drained(len);
            self.count_read(len);
            self.advance(shared);
        }
        len
    }

    /// As [`recv_on_sdp`](Self::recv_on_sdp), and tells the move of an end.
    fn recv_or_end(
        &mut self,
        socket: &Socket,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Option<Outcome<usize>> {
        let outcome = self.recv_on_sdp(socket, into, flags);
        if outcome.is_none() {
            self.note_end(self.data.stream.peek(&mut [0]));
        }
        outcome
    }

    /// `None` if it is no longer the way to read.
    fn recv_watchfully(
        &mut self,
        shared: &ForkSharedState,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Option<Outcome<usize>> {
        let waiting = match tcp::unread(self.tcp()) {
            0 if kernel::is_readable(self.tcp().as_raw_fd()) => Some(tcp::unread(self.tcp())),
            0 => None,
            waiting => Some(waiting),
        };
        if let Err(breach) = self.look_for_offset() {
            self.reject(breach);
        }
        (self.state.reading() == Reading::Watchful).then(|| match waiting {
            // TCP has ended. Between hosts, that may have overtaken the offset.
            Some(0) if !self.ends.is_on_one_host => Err(AGAIN),
            Some(waiting) => self.recv_on_tcp(shared, waiting.max(1), into, flags),
            None => Err(AGAIN),
        })
    }

    fn recv_prefix(
        &mut self,
        socket: &Socket,
        shared: &ForkSharedState,
        left: u64,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Outcome<usize> {
        let len = match self.recv_on_tcp(shared, left, into, flags)? {
            0 if self.is_read_shut => return Ok(0),
            0 => {
                // TCP has ended before the switch.
                self.cut();
                self.advance(shared);
                return Err(Stop::Kernel);
            }
            len => len,
        };
        if (len as u64) < left {
            return Ok(len);
        }
        // A program that peeks would otherwise never see past the switch.
        let mut rest = limited(into, len, u64::MAX);
        let more = match self.state.is_going_back() {
            _ if rest.is_empty() => None,
            true => Some(Ok(self.recv_drained(shared, &mut rest, flags))),
            false => self.recv_or_end(socket, &mut rest, flags),
        };
        self.advance(shared);
        Ok(len + more.and_then(Result::ok).unwrap_or(0))
    }

    fn recv_on_tcp(
        &mut self,
        shared: &ForkSharedState,
        most: u64,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Outcome<usize> {
        let fd = self.tcp().as_raw_fd();
        let len = match kernel::recv(fd, &mut limited(into, 0, most), flags & MSG_PEEK) {
            // A peer that dies may close its streams first, so a write has reported this reset.
            Err(Stop::Errno(libc::ECONNRESET)) if self.has_reported_reset => 0,
            outcome => outcome?,
        };
        if flags & MSG_PEEK == 0 {
            self.state.read_from_tcp(len);
            shared.count(Direction::In, len);
        }
        Ok(len)
    }

    pub fn send(
        &mut self,
        socket: &Socket,
        shared: &ForkSharedState,
        from: &[IoSlice],
    ) -> Outcome<usize> {
        if self.state.writing() == Writing::Sdp && self.sent_after(from) > self.sent_limit {
            self.raise_sent_limit(shared, from);
        }
        if let Some(outcome) = self.send_fast(socket, from) {
            return outcome;
        }
        if self.state.writing() == Writing::Sdp {
            // The data stream has failed. The control stream says why, now or in a moment.
            self.advance(shared);
        }
        match self.state.writing() {
            Writing::Tcp | Writing::Invited => Err(Stop::Kernel),
            Writing::Shut => Err(Stop::Errno(self.take_error().unwrap_or(libc::EPIPE))),
            Writing::Sdp | Writing::Wait => Err(AGAIN),
        }
    }

    /// The pending error. A reset that waits for the program to read counts already.
    pub fn take_error(&mut self) -> Option<c_int> {
        let was_closed = self.state.is_reset_due() && tcp::is_closed(self.tcp());
        let error = sockopt::socket_error(self.tcp()).ok()?.err().map(|it| it.raw_os_error());
        if !self.state.is_reset_due() {
            return error;
        }
        // A kernel that has seen a reset of its own has reported that one, or does so now.
        let ours = if self.has_whole_stream() { libc::EPIPE } else { libc::ECONNRESET };
        let error = if was_closed { error } else { Some(ours) };
        error.filter(|_| !std::mem::replace(&mut self.has_reported_reset, true))
    }

    /// Whether [`take_error`](Self::take_error) would report the reset that is due.
    #[cold]
    fn is_reset_unreported(&self) -> bool {
        !self.has_reported_reset
            && (!tcp::is_closed(self.tcp()) || kernel::has_error(self.tcp().as_raw_fd()))
    }

    /// What `FIONREAD` gives, unless the kernel alone knows.
    pub fn count_readable(&mut self, shared: &ForkSharedState) -> Option<u64> {
        self.poll(shared, Events::IN);
        match self.state.reading() {
            Reading::Tcp | Reading::Watchful => None,
            Reading::Prefix(left) => match tcp::unread(self.tcp()) {
                arrived if arrived < left => Some(arrived),
                _ => Some(left + self.unread() as u64),
            },
            Reading::Sdp if self.state.is_going_back() => {
                Some(self.unread() as u64 + tcp::unread(self.tcp()))
            }
            Reading::Sdp => Some(self.unread() as u64),
            Reading::Ended | Reading::Wait => Some(0),
        }
    }

    /// The events that are the kernel's to report.
    #[inline]
    pub fn kernel_events(&self) -> Events {
        let input = match self.state.reading() {
            Reading::Tcp | Reading::Watchful => Events::IN | Events::RDHUP,
            Reading::Prefix(_) if self.state.is_lost() => Events::IN | Events::RDHUP,
            Reading::Prefix(_) => Events::IN,
            Reading::Sdp if self.state.is_lost() => Events::RDHUP | Events::ERR | Events::HUP,
            Reading::Sdp | Reading::Ended | Reading::Wait => Events::empty(),
        };
        let is_on_tcp = matches!(self.state.writing(), Writing::Tcp | Writing::Invited);
        input | if is_on_tcp { Events::OUT } else { Events::empty() }
    }

    /// Whether the peer has ended its stream, and TCP has brought its part.
    #[inline]
    pub(super) fn has_all_arrived(&self) -> bool {
        self.state.peer_has_finished()
            && match self.state.reading() {
                Reading::Sdp | Reading::Ended => true,
                Reading::Prefix(left) => tcp::unread(self.tcp()) >= left,
                Reading::Tcp | Reading::Watchful => tcp::has_ended(self.tcp()),
                Reading::Wait => false,
            }
    }

    /// The events that need no look at any stream.
    #[inline]
    pub fn standing_events(&self) -> Events {
        let state = &self.state;
        let is_ending = (self.has_all_arrived() || self.is_read_shut) && !state.is_going_back();
        let is_shut = state.writing() == Writing::Shut;
        let mut events = Events::empty();
        events
            .set(Events::IN, state.reading() == Reading::Ended || (is_ending && self.is_read_shut));
        events.set(Events::RDHUP, is_ending);
        events.set(Events::OUT, is_shut);
        events.set(Events::HUP, is_shut && is_ending);
        if state.is_going_back() && state.reading() == Reading::Sdp {
            events |= Events::IN;
        }
        if state.is_reset_due() {
            events |= Events::HUP | Events::RDHUP;
            events.set(Events::ERR, self.is_reset_unreported());
        }
        events
    }

    /// What the data stream answers for.
    #[inline]
    fn data_interest(&self, interest: Events) -> Readiness {
        let is_input = matches!(self.state.reading(), Reading::Sdp | Reading::Watchful)
            && !self.state.is_going_back();
        let mut wanted = Readiness::empty();
        wanted.set(Readiness::READ, is_input && interest.intersects(Events::IN | Events::RDHUP));
        wanted.set(
            Readiness::WRITE,
            interest.intersects(Events::OUT) && self.state.writing() == Writing::Sdp,
        );
        wanted
    }

    #[inline]
    pub fn poll(&mut self, shared: &ForkSharedState, interest: Events) -> Events {
        let wanted = self.data_interest(interest);
        if wanted.is_empty() {
            return self.standing_events();
        }
        let ready = self.data.stream.poll_ready(wanted);
        let is_offset = ready.contains(Readiness::READ) && self.state.awaits_offset();
        let ready = if is_offset
            || ready.contains(Readiness::READ_CLOSED) && wanted.contains(Readiness::READ)
        {
            self.advance(shared);
            self.data.stream.poll_ready(wanted)
        } else {
            ready
        };
        let mut events = self.standing_events();
        if ready.contains(Readiness::READ) && self.state.reading() == Reading::Sdp {
            events |= Events::IN;
        }
        if ready.contains(Readiness::WRITE) && self.state.writing() == Writing::Sdp {
            events |= Events::OUT;
        }
        events
    }

    /// Any other change reroutes the socket, which wakes everyone.
    pub fn arm_for(&mut self, shared: &ForkSharedState, interest: Events, waker: &Waker) -> Events {
        let wanted = self.data_interest(interest - Events::RDHUP);
        if !wanted.is_empty() {
            self.data.arm_stream(wanted, waker);
        }
        self.poll(shared, interest)
    }
}

/// At most `most` bytes of `slices`, from `skip` on.
fn limited<'a>(
    slices: &'a mut [IoSliceMut],
    mut skip: usize,
    mut most: u64,
) -> SmallVec<[IoSliceMut<'a>; 4]> {
    let mut parts = SmallVec::new();
    for slice in slices {
        let start = skip.min(slice.len());
        let len = ((slice.len() - start) as u64).min(most);
        (skip, most) = (skip - start, most - len);
        if len > 0 {
            parts.push(IoSliceMut::new(&mut slice[start..][..len as usize]));
        }
    }
    parts
}
