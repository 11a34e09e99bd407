//! Drives a [`Move`]: feeds it what the streams bring, and does its duties.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::Duration;

use rustix::net::sockopt;
use sdp_proto::upgrade::{Breach, Duty, MAX_RETURNED, Move, Reading, Signal, Writing};
use sockets_direct::{Readiness, SdpStream, internal};

use super::agent::Need;
use super::budget::Grant;
use super::control::{Arrival, Control};
use super::ends::Ends;
use super::flags::Flags;
use super::fork_state::ForkSharedState;
use super::patience::Clocks;
use super::rendezvous::Rendezvous;
use super::tcp;
use crate::carrier::Direction;
use crate::kernel;
use crate::link::Link;
use crate::log::{self, Level};

/// More signals than a whole move has. A peer that floods cannot keep one call busy.
const SIGNALS_PER_TURN: usize = 16;

/// What is unread must fit into TCP at once when going back. On loopback it takes 2.5 MiB by default.
pub const WINDOW: usize = 3 << 19;

/// What is drained for the program before the peer has answered. A peek shows no more.
const EARLY_DRAIN: usize = 256 << 10;

/// What a TCP peer takes before its program reads, by default.
const TCP_RECEIVE_BUFFER: u64 = 128 << 10;

/// Returned bytes that TCP has yet to take.
struct Resend {
    bytes: Vec<u8>,
    sent: usize,
}

pub struct Bypass {
    pub state: Move,
    pub ends: Ends,
    /// Which of its connection's moves it is.
    pub number: u32,
    // Dropped in this order: the peer must find the streams gone before TCP ends.
    pub control: Control,
    pub data: Link,
    /// A copy of the program's descriptor, which it may close at any time.
    tcp: OwnedFd,
    /// The bytes that the program has read from the data stream.
    pub read: u64,
    pub is_read_shut: bool,
    pub has_asked: bool,
    /// A write has failed with the error of the reset that is due.
    pub has_reported_reset: bool,
    is_rejected: bool,
    /// Lets more than the small rings' worth be unread at the peer.
    pub large_ring: Option<Grant>,
    /// Until so many bytes have been sent, writes need not look at that.
    pub sent_limit: u64,
    pub clocks: Clocks,
    pub drained: VecDeque<u8>,
    /// The bytes to send again, and the signal that must go first if the peer has not asked.
    pub returned: Option<(Vec<u8>, Option<Signal>)>,
    /// What the program has read of bytes that were sent again.
    duplicates: usize,
    /// How many of the sent bytes came back.
    resent: u64,
    unsent: Option<Resend>,
    /// The program's SO_LINGER, while the library's stands in for it.
    linger: Option<Option<Duration>>,
    /// The process is about to end, and has taken its bytes back.
    pub is_leaving: bool,
    _grant: Grant,
}

impl Bypass {
    pub fn new(rendezvous: Rendezvous, [control, data]: [SdpStream; 2], number: u32) -> Self {
        let Rendezvous { tcp, ends, grant, .. } = rendezvous;
        let control = Control::new(control);
        control.flags().into_iter().for_each(Flags::announce_independence);
        // It fails only for a stream that is lost, which the next read reports.
        let _ = internal::set_send_window(&data, WINDOW);
        Self {
            state: Move::independent(),
            ends,
            number,
            control,
            data: Link::plain(data),
            tcp,
            read: 0,
            is_read_shut: false,
            has_asked: false,
            has_reported_reset: false,
            is_rejected: false,
            large_ring: None,
            sent_limit: 0,
            clocks: Clocks::default(),
            drained: VecDeque::new(),
            returned: None,
            duplicates: 0,
            resent: 0,
            unsent: None,
            linger: None,
            is_leaving: false,
            _grant: grant,
        }
    }

    pub fn tcp(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }

    /// Does everything that can be done now.
    #[cold]
    pub fn advance(&mut self, shared: &ForkSharedState) {
        let taken = self.take_signals();
        if shared.is_recalled.load(SeqCst) {
            self.state.go_back();
        }
        shared.is_fragile.store(self.is_fragile(), SeqCst);
        if let Err(breach) = taken.and_then(|()| self.take_data()) {
            self.reject(breach);
        }
        if let Some(count) = internal::peer_bytes_consumed(&self.data.stream) {
            self.state.handle_progress(count);
        }
        self.check_answer(shared);
        self.control.flush();
        self.resend(shared);
        self.skip_duplicates(shared);
        if self.state.is_reset_due() {
            let is_coming = self.has_whole_stream() && !tcp::has_ended(self.tcp());
            let has_input = is_coming || tcp::unread(self.tcp()) > 0;
            self.state.handle_tcp_input(has_input && self.ends.is_on_one_host && !self.is_rejected);
        }
        self.do_duties(shared);
        shared.is_fragile.store(self.is_fragile(), SeqCst);
        if self.state.is_over() {
            self.restore_linger();
        }
    }

    pub fn do_duties(&mut self, shared: &ForkSharedState) {
        while let Some(duty) = self.state.next_duty() {
            self.perform(duty, shared);
        }
    }

    /// The program has ended its stream.
    pub fn shut_down(&mut self, shared: &ForkSharedState) {
        // Where the stream ends on TCP, this tells the FIN from that of a process that has died.
        if self.state.is_all_on_tcp() && !self.state.is_going_back() && self.is_peer_independent() {
            self.control.send(Signal::Finish, &[]);
        }
        self.state.shut_down();
        self.advance(shared);
    }

    /// The kernel has ended TCP. What has arrived is still read, and then the kernel says why.
    pub fn abort(&mut self) {
        self.state.handle_abort();
        if let Err(breach) = self.take_data() {
            self.reject(breach);
        }
        self.state.handle_data_end(false);
    }

    pub fn reject(&mut self, breach: Breach) {
        log::write(
            Level::Error,
            format_args!("resetting the connection to {}: {breach}", self.ends.peer),
        );
        self.cut();
    }

    /// Drops what has come by SDP, and resets TCP unless that has happened.
    pub fn cut(&mut self) {
        self.state.handle_breach();
        self.drained.clear();
        self.is_rejected = true;
    }

    fn take_signals(&mut self) -> Result<(), Breach> {
        for _ in 0..SIGNALS_PER_TURN {
            match if self.state.is_lost() { None } else { self.control.receive()? } {
                Some(Arrival::Signal(signal, bytes)) => {
                    let awaits_return = self.state.awaits_return();
                    self.state.handle(signal)?;
                    match signal {
                        Signal::Return(_) if awaits_return => self.returned = Some((bytes, None)),
                        Signal::Resent(from) => self.count_duplicates(from)?,
                        _ => {}
                    }
                }
                Some(Arrival::End) => {
                    self.handle_loss();
                    break;
                }
                None => break,
            }
        }
        Ok(())
    }

    fn count_duplicates(&mut self, from: u32) -> Result<(), Breach> {
        let len = (self.read as u32).wrapping_sub(from);
        if len > MAX_RETURNED || u64::from(len) > self.read {
            return Err(Breach::TooMany(len));
        }
        (self.duplicates, self.drained) = (len as usize, VecDeque::new());
        Ok(())
    }

    fn skip_duplicates(&mut self, shared: &ForkSharedState) {
        if !self.state.must_skip() {
            return;
        }
        // Looked at first, since bytes may come between the two.
        let has_ended = tcp::has_ended(self.tcp());
        let len = tcp::discard(self.tcp(), self.duplicates);
        shared.count(Direction::In, len);
        self.duplicates -= len;
        if self.duplicates == 0 || has_ended || self.is_rejected {
            self.state.skipped();
        }
    }

    /// Takes from the data stream what is not for the program: the offset, the end, and all of it
    /// when going back.
    fn take_data(&mut self) -> Result<(), Breach> {
        self.look_for_offset()?;
        let stream = &self.data.stream;
        if self.state.must_drain() && !self.state.awaits_offset() {
            // If this process is stopped before it has returned them, the peer takes them back.
            let _ = internal::withhold_room(stream);
            let (before, most) = (self.drained.len(), self.room_to_drain());
            let mut drained = Vec::from(std::mem::take(&mut self.drained));
            let outcome = stream.take(most as u64).read_to_end(&mut drained);
            self.drained = drained.into();
            self.state.drained(self.drained.len() - before)?;
            self.note_end(outcome.map(|len| usize::from(len == most)));
        } else if self.state.reading() == Reading::Sdp
            && !self.state.is_going_back()
            && stream.poll_ready(Readiness::READ).contains(Readiness::READ_CLOSED)
        {
            self.note_end(stream.peek(&mut [0]));
        }
        Ok(())
    }

    /// Draining makes room, so a peer that is still writing would be kept from waiting for it.
    fn room_to_drain(&self) -> usize {
        // Returned bytes would come again to a closed socket, whose reset discards what it has to send.
        if self.is_leaving {
            return 0;
        }
        let is_bounded = self.state.is_peer_going_back() || self.state.is_lost();
        let most = if is_bounded { MAX_RETURNED as usize + 1 } else { EARLY_DRAIN };
        most.saturating_sub(self.drained.len())
    }

    pub fn look_for_offset(&mut self) -> Result<(), Breach> {
        let mut offset = [0; 8];
        if self.state.awaits_offset() {
            match (&self.data.stream).read(&mut offset) {
                Ok(8) => self.state.handle_offset(u64::from_le_bytes(offset))?,
                Ok(1..) => return Err(Breach::BadOffset(0)),
                outcome => self.note_end(outcome),
            }
        }
        Ok(())
    }

    /// Takes the outcome of a read of the data stream. What was put in shared memory always arrives.
    pub fn note_end(&mut self, outcome: io::Result<usize>) {
        match outcome {
            Ok(0) => self.state.handle_data_end(false),
            // Without memory for them, the bytes stay in the stream until the next try.
            Err(error)
                if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::OutOfMemory) =>
            {
                let has_left = self.ends.is_on_one_host && error.raw_os_error().is_some();
                if has_left {
                    self.state.handle_hang_up();
                }
                self.state.handle_data_end(!has_left);
            }
            _ => {}
        }
    }

    fn perform(&mut self, duty: Duty, shared: &ForkSharedState) {
        match duty {
            Duty::Send(signal @ Signal::Return(_)) => {
                self.control.send(signal, self.drained.make_contiguous())
            }
            Duty::Send(signal) => self.control.send(signal, &[]),
            Duty::EndData => drop(self.data.stream.shutdown(Shutdown::Write)),
            Duty::EndTcp => {
                if self.state.is_going_back() && self.is_peer_independent() && !self.state.is_lost()
                {
                    self.control.send(Signal::Finish, &[]);
                }
                let _ = tcp::shut_down(self.tcp(), Shutdown::Write);
            }
            // Only the kernel knows whether its own reset has overtaken the FIN.
            Duty::Reset if self.has_whole_stream() && tcp::is_closed(self.tcp()) => {}
            Duty::Reset => {
                shared.was_reset.store(true, SeqCst);
                tcp::reset(self.tcp());
                self.set_bytes_due(0);
                if self.has_reported_reset || self.has_whole_stream() {
                    let _ = sockopt::socket_error(self.tcp());
                }
            }
            Duty::Resend => self.begin_resending(shared),
            Duty::Rescue(plan) => self.rescue(plan, shared),
        }
    }

    fn begin_resending(&mut self, shared: &ForkSharedState) {
        let (bytes, announcement) = self.returned.take().unwrap_or_default();
        if !bytes.is_empty() {
            self.replace_linger(tcp::RESET_ON_CLOSE);
        }
        if let Some(signal) = announcement {
            self.control.send(signal, &[]);
        }
        if bytes.is_empty() {
            return self.state.resent();
        }
        self.resent = bytes.len() as u64;
        let sent = match kernel::has_error(self.tcp().as_raw_fd()) {
            true => 0,
            false => tcp::send_most(self.tcp(), &bytes).unwrap_or(0),
        };
        self.unsent = Some(Resend { bytes, sent });
        self.resend(shared);
    }

    fn resend(&mut self, shared: &ForkSharedState) {
        let (Some(unsent), socket) = (&mut self.unsent, self.tcp.as_fd()) else { return };
        // A send would take the error that the program should see.
        if unsent.sent < unsent.bytes.len() && !kernel::has_error(socket.as_raw_fd()) {
            match tcp::send_some(socket, &unsent.bytes[unsent.sent..]) {
                Ok(len) if unsent.sent + len < unsent.bytes.len() => return unsent.sent += len,
                Ok(_) => {}
                // The error came just now and is spent, so the stream must not seem to end well.
                Err(_) => tcp::reset(socket),
            }
        }
        shared.count(Direction::Out, unsent.bytes.len());
        tcp::push(socket);
        self.unsent = None;
        self.restore_linger();
        self.set_bytes_due(0);
        self.state.resent();
    }

    pub fn replace_linger(&mut self, linger: Option<Duration>) {
        self.linger.get_or_insert(sockopt::socket_linger(self.tcp.as_fd()).unwrap_or(None));
        let _ = sockopt::set_socket_linger(self.tcp(), linger);
    }

    pub fn restore_linger(&mut self) {
        if let Some(linger) = self.linger.take_if(|_| self.unsent.is_none()) {
            let _ = sockopt::set_socket_linger(self.tcp(), linger);
        }
    }

    pub fn is_over(&self) -> bool {
        self.state.is_over() && self.control.is_flushed()
    }

    /// Has `waker` woken when [`advance`](Self::advance) has more to do.
    pub fn arm(&self, waker: &Waker) -> Need {
        let (state, stream) = (&self.state, &self.data.stream);
        let mut is_due = !state.is_lost() && !self.awaits_close() && self.control.arm(waker);
        if (state.must_drain() && self.room_to_drain() > 0)
            || (state.is_lost() && state.awaits_offset())
        {
            is_due |= stream.arm(Readiness::READ, waker).contains(Readiness::READ);
        } else if state.is_lost() {
            stream.arm(Readiness::READ_CLOSED, waker);
        }
        if is_due {
            waker.wake_by_ref();
        }
        if self.is_resending() || self.awaits_answer() || self.awaits_close() || state.must_skip() {
            Need::Retry
        } else {
            Need::Watching
        }
    }

    /// Whether the peer had ended its stream, so that, as in TCP, a reset only breaks the pipe.
    pub fn has_whole_stream(&self) -> bool {
        self.state.peer_has_shut_down() && self.ends.is_on_one_host && !self.is_rejected
    }

    /// Whether returned bytes are waiting for room in TCP.
    pub fn is_resending(&self) -> bool {
        self.unsent.is_some()
    }

    /// Whether anyone may write to TCP, now that the data stream takes no more.
    pub fn has_settled_writes(&self) -> bool {
        self.state.is_going_back() && self.state.is_all_on_tcp()
    }

    /// Written bytes that the peer's program has not read, as far as the fabric tells.
    pub fn backlog(&self) -> u64 {
        match internal::peer_bytes_consumed(&self.data.stream) {
            _ if self.state.is_all_on_tcp() => 0,
            Some(count) => self.state.sent().saturating_sub(count),
            None => self.data.stream.info().map_or(0, |info| info.send_queue as u64),
        }
    }

    /// The part of the backlog that would not have left a TCP socket.
    pub fn unsent(&self) -> u64 {
        let held_by_peer = if self.ends.is_on_one_host { TCP_RECEIVE_BUFFER } else { 0 };
        match &self.unsent {
            Some(unsent) => (unsent.bytes.len() - unsent.sent) as u64,
            None => self.backlog().saturating_sub(held_by_peer),
        }
    }

    /// The state that TCP would be in, given its `actual` one, if it had carried the ends of the streams.
    pub fn tcp_state(&self, actual: u8) -> u8 {
        let is_shut = self.state.writing() == Writing::Shut && !self.state.is_reset_due();
        tcp::state_after_fins(actual, is_shut, self.has_all_arrived(), self.unsent() > 0)
    }

    /// The bytes that SDP has carried, in each direction.
    pub fn carried(&self) -> [u64; 2] {
        [self.read + self.unread() as u64, self.state.sent() - self.resent]
    }

    /// Bytes in the data stream that the program has yet to read.
    pub fn unread(&self) -> usize {
        match self.state.reading() {
            Reading::Tcp | Reading::Wait => 0,
            _ => self.drained.len() + self.data.stream.info().map_or(0, |info| info.receive_queue),
        }
    }

    /// Whether a TCP socket would have bytes in its receive queue.
    pub fn has_unread_input(&self) -> bool {
        self.unread() > 0
            || !self.drained.is_empty()
            || tcp::unread(self.tcp()) > self.duplicates as u64
    }

    /// For the last holder on one host, whose written bytes need nothing more from it. As in TCP,
    /// leaving bytes unread resets.
    pub fn say_goodbye(&mut self) {
        // Now, so that the peer's writer finds the error when it finds the streams gone.
        if self.closed_with_unread_input() {
            // The FIN of an earlier half-close is still due, and decides the error that the peer gets.
            let is_shut = self.state.writing() == Writing::Shut && !self.state.is_reset_due();
            if is_shut && !self.state.is_going_back() {
                let _ = tcp::shut_down(self.tcp(), Shutdown::Write);
            }
            // A reset would discard bytes that the peer's program could have read from SDP.
            let is_delivering = is_shut
                && self.resent > 0
                && !self.is_resending()
                && tcp::queued(self.tcp(), libc::SIOCOUTQNSD).is_some_and(|len| len > 0);
            if is_delivering {
                // Or the kernel would reset.
                tcp::discard(self.tcp(), usize::MAX);
            } else {
                tcp::reset(self.tcp());
            }
        } else if self.has_unread_input() {
            // It came after the close, so the FIN goes first.
            let _ = tcp::shut_down(self.tcp(), Shutdown::Write);
        }
        self.control.send(Signal::Bye, &[]);
    }
}
