//! Drives a [`Move`]: feeds it what the streams bring, and does its duties.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::Duration;

use rustix::net::sockopt;
use sdp_proto::upgrade::{Breach, Duty, Move, Reading, Signal};
use sockets_direct::{Readiness, SdpStream, internal};

use super::agent::Need;
use super::control::{Arrival, Control};
use super::fork_state::ForkSharedState;
use super::rendezvous::Ends;
use super::{rescue, tcp};
use crate::carrier::Direction;
use crate::link::Link;
use crate::log::{self, Level};

/// More signals than a whole move has. A peer that floods cannot keep one call busy.
const SIGNALS_PER_TURN: usize = 16;

/// What is unread must fit into TCP at once when going back. On loopback it takes 2.5 MiB by default.
const WINDOW: usize = 3 << 19;

/// Returned bytes that TCP has yet to take.
struct Resend {
    bytes: Vec<u8>,
    sent: usize,
    /// The program's SO_LINGER, for which zero stands in until they have all gone.
    linger: Option<Duration>,
}

pub struct Bypass {
    pub state: Move,
    pub ends: Ends,
    // Dropped in this order: the peer must find the streams gone before TCP ends.
    control: Control,
    pub data: Link,
    /// A copy of the program's descriptor, which it may close at any time.
    tcp: OwnedFd,
    /// The bytes that the program has read from the data stream.
    pub read: u64,
    pub is_read_shut: bool,
    drained: Vec<u8>,
    returned: Vec<u8>,
    unsent: Option<Resend>,
}

impl Bypass {
    pub fn new(tcp: OwnedFd, ends: Ends, [control, data]: [SdpStream; 2]) -> Self {
        // It fails only for a stream that is lost, which the next read reports.
        let _ = internal::set_send_window(&data, WINDOW);
        Self {
            state: Move::default(),
            ends,
            control: Control::new(control),
            data: Link::plain(data),
            tcp,
            read: 0,
            is_read_shut: false,
            drained: Vec::new(),
            returned: Vec::new(),
            unsent: None,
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
        if self.state.is_going_back() || self.state.is_lost() {
            shared.is_fragile.store(true, SeqCst);
        }
        if let Err(breach) = taken.and_then(|()| self.take_data()) {
            self.reject(breach);
        }
        self.control.flush();
        self.resend(shared);
        while let Some(duty) = self.state.next_duty() {
            self.perform(duty, shared);
        }
    }

    pub fn reject(&mut self, breach: Breach) {
        log::write(
            Level::Error,
            format_args!("resetting the connection to {}: {breach}", self.ends.peer),
        );
        self.state.handle_breach();
    }

    fn take_signals(&mut self) -> Result<(), Breach> {
        for _ in 0..SIGNALS_PER_TURN {
            match if self.state.is_lost() { None } else { self.control.receive()? } {
                Some(Arrival::Signal(signal, bytes)) => {
                    self.state.handle(signal)?;
                    self.returned.extend(bytes);
                }
                Some(Arrival::End) => {
                    self.state.handle_loss(internal::peer_bytes_consumed(&self.data.stream))
                }
                None => break,
            }
        }
        Ok(())
    }

    /// Takes from the data stream what is not for the program: the offset, the end, and all of it
    /// when going back.
    fn take_data(&mut self) -> Result<(), Breach> {
        self.look_for_offset()?;
        let stream = &self.data.stream;
        if self.state.must_drain() && !self.state.awaits_offset() {
            let (before, most) = (self.drained.len(), sdp_proto::upgrade::MAX_RETURNED + 1);
            let outcome = stream.take(most.into()).read_to_end(&mut self.drained);
            self.state.drained(self.drained.len() - before)?;
            self.note_end(outcome.map(|_| 0));
        } else if self.state.reading() == Reading::Sdp
            && stream.poll_ready(Readiness::READ).contains(Readiness::READ_CLOSED)
        {
            self.note_end(stream.peek(&mut [0]));
        }
        Ok(())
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
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                let has_left = self.ends.is_on_one_host && error.raw_os_error().is_some();
                self.state.handle_data_end(!has_left);
            }
            _ => {}
        }
    }

    fn perform(&mut self, duty: Duty, shared: &ForkSharedState) {
        match duty {
            Duty::Send(signal @ Signal::Return(_)) => self.control.send(signal, &self.drained),
            Duty::Send(signal) => self.control.send(signal, &[]),
            Duty::EndData => drop(self.data.stream.shutdown(Shutdown::Write)),
            Duty::EndTcp => drop(tcp::shut_down(self.tcp(), Shutdown::Write)),
            Duty::Reset => tcp::reset(self.tcp()),
            Duty::Resend if self.returned.is_empty() => self.state.resent(),
            Duty::Resend => {
                let (bytes, linger) =
                    (std::mem::take(&mut self.returned), sockopt::socket_linger(self.tcp()));
                tcp::reset_on_close(self.tcp());
                let sent = tcp::send_most(self.tcp(), &bytes).unwrap_or(0);
                self.unsent = Some(Resend { bytes, sent, linger: linger.unwrap_or(None) });
                self.resend(shared);
            }
            Duty::Rescue(plan) => {
                shared.is_pinned.store(true, SeqCst);
                if let Err(error) = rescue::run(self.tcp(), plan, &self.drained) {
                    let peer = self.ends.peer;
                    log::write(
                        Level::Warning,
                        format_args!("unread bytes from {peer} are lost: {error}"),
                    );
                    tcp::reset(self.tcp());
                }
                self.state.rescued();
            }
        }
    }

    fn resend(&mut self, shared: &ForkSharedState) {
        let (Some(unsent), socket) = (&mut self.unsent, self.tcp.as_fd()) else { return };
        if unsent.sent < unsent.bytes.len() {
            match tcp::send_some(socket, &unsent.bytes[unsent.sent..]) {
                Ok(len) if unsent.sent + len < unsent.bytes.len() => return unsent.sent += len,
                Ok(_) => {}
                // The peer has closed, and the error that the program should see is now spent.
                Err(_) => drop(tcp::shut_down(socket, Shutdown::Write)),
            }
        }
        let _ = sockopt::set_socket_linger(socket, unsent.linger);
        shared.count(Direction::Out, unsent.bytes.len());
        tcp::push(socket);
        self.unsent = None;
        self.state.resent();
    }

    pub fn is_over(&self) -> bool {
        self.state.is_over() && self.control.is_flushed()
    }

    /// Has `waker` woken when [`advance`](Self::advance) has more to do.
    pub fn arm(&self, waker: &Waker) -> Need {
        let (state, stream) = (&self.state, &self.data.stream);
        let mut is_due = !state.is_lost() && self.control.arm(waker);
        if state.must_drain() || (state.is_lost() && state.awaits_offset()) {
            is_due |= stream.arm(Readiness::READ, waker).contains(Readiness::READ);
        } else if state.is_lost() {
            stream.arm(Readiness::READ_CLOSED, waker);
        }
        if is_due {
            waker.wake_by_ref();
        }
        if self.unsent.is_some() { Need::Retry } else { Need::Watching }
    }

    /// Whether the peer has written to TCP behind the library's back.
    pub fn has_strays(&self) -> bool {
        self.state.reading() == Reading::Sdp
            && !self.state.is_lost()
            && tcp::unread(self.tcp()) > 0
            && !self.data.stream.poll_ready(Readiness::READ).contains(Readiness::READ)
    }

    /// Bytes in the data stream that the program has yet to read.
    pub fn unread(&self) -> usize {
        self.data.stream.info().map_or(0, |info| info.receive_queue)
    }

    /// For the last holder on one host, whose written bytes need nothing more from it. As in TCP,
    /// leaving bytes unread resets.
    pub fn say_goodbye(&mut self) {
        if self.unread() > 0 {
            tcp::reset_on_close(self.tcp());
        }
        self.control.send(Signal::Bye, &[]);
    }
}
