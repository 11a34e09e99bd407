//! What time does to a bypass: a peer that does not answer, a program that does not read, and a
//! close that leaves bytes behind.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use sdp_proto::upgrade::{Reading, Signal, Writing};
use sockets_direct::{Readiness, internal};

use super::bypass::Bypass;
use super::flags::Flags;
use super::fork_state::ForkSharedState;
use super::{Reason, tcp};
use crate::socket::Socket;

/// A peer that takes longer over its part in going back is taken to be stopped.
pub const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

/// With no byte unread at either end, a call has no need of the answer.
const EMPTY_TIMEOUT: Duration = Duration::from_millis(20);

/// Bytes that lie unread for this long may be awaited by a call that the library cannot see.
const UNREAD_TIMEOUT: Duration = Duration::from_millis(750);

/// After a close, the peer has this long to read the rest before it is asked to take that from TCP,
/// where a call that its library cannot see finds it too. After the longer time, the rest is sent
/// there without its answer.
const CLOSE_GRACE: Duration = Duration::from_millis(5);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// A count, and the first scan that found it so.
#[derive(Default)]
pub struct Standstill(Option<(u64, Instant)>);

impl Standstill {
    /// How long `count` has stayed the same. `None` starts again.
    fn measure(&mut self, count: Option<u64>, now: Instant) -> Duration {
        self.0 = count.map(|count| self.0.filter(|(old, _)| *old == count).unwrap_or((count, now)));
        self.0.map_or(Duration::ZERO, |(_, since)| now - since)
    }
}

#[derive(Default)]
pub struct Clocks {
    going_back: Option<Instant>,
    /// With whether any input was unread then.
    closed: Option<(Instant, bool)>,
    ended: Option<Instant>,
    /// When the peer's streams were found gone.
    pub lost: Option<Instant>,
    reading: Standstill,
    peer_reading: Standstill,
}

impl Bypass {
    /// Has the peer start to go back. Until it does, nothing changes, so a stopped peer holds up no
    /// call.
    pub fn ask_to_go_back(&mut self) {
        if !self.state.is_going_back() && !std::mem::replace(&mut self.has_asked, true) {
            self.control.send(Signal::Back, &[]);
        }
    }

    pub fn is_peer_independent(&self) -> bool {
        self.control.flags().is_some_and(Flags::is_peer_independent)
    }

    /// What the peer's program has not read, and its place in the data stream. `None` if the peer has
    /// taken some of that out of the shared ring.
    pub(super) fn copy_unread(&self) -> Option<(u64, Vec<u8>)> {
        let (stream, sent) = (&self.data.stream, self.state.sent());
        let from = internal::peer_bytes_consumed(stream)?.min(sent);
        Some((from, internal::copy_sent(stream, (sent - from) as usize)?))
    }

    /// Whether TCP has ended, and it is too soon to tell if the peer has died with bytes unread.
    pub fn doubts_end(&mut self, shared: &ForkSharedState) -> bool {
        self.advance(shared);
        self.ends.is_on_one_host
            && !self.state.peer_has_shut_down()
            && self.backlog() > 0
            && tcp::has_fin_or_reset(self.tcp())
            && self.clocks.ended.get_or_insert_with(Instant::now).elapsed() < ANSWER_TIMEOUT
    }

    /// Goes on without a peer that has let its time pass, as far as that loses nothing.
    pub(super) fn check_answer(&mut self, shared: &ForkSharedState) {
        if !self.state.is_going_back() || self.awaits_close() {
            return;
        }
        let waited = self.clocks.going_back.get_or_insert_with(Instant::now).elapsed();
        if waited >= ANSWER_TIMEOUT && self.is_peer_independent() {
            self.take_back(shared);
            self.try_withdraw();
        }
        let is_empty = self.ends.is_on_one_host && self.drained.is_empty();
        let timeout = if is_empty { EMPTY_TIMEOUT } else { ANSWER_TIMEOUT };
        if waited >= timeout && self.has_settled_writes() {
            shared.is_released.store(true, SeqCst);
        }
    }

    /// Sends again, from the shared ring, what the peer has not read. A peer that had taken some of
    /// that out of the ring before it stopped has to be waited for.
    fn take_back(&mut self, shared: &ForkSharedState) {
        if !self.state.is_lost()
            && self.state.may_take_back()
            && let Some((mut from, mut bytes)) = self.copy_unread()
        {
            self.state.stop_using_sdp();
            self.do_duties(shared);
            if !bytes.is_empty() && !self.control.flags().is_some_and(Flags::forbid_withdrawal) {
                (from, bytes) = (self.state.sent(), Vec::new());
            }
            self.state.take_back();
            self.returned = Some((bytes, Some(Signal::Resent(from as u32))));
            self.do_duties(shared);
        }
    }

    /// Leaves reading to TCP too, unless the peer has sent bytes that the program has yet to read.
    fn try_withdraw(&mut self) {
        let Some(flags) = self.control.flags().filter(|_| self.state.may_withdraw()) else {
            return;
        };
        if flags.try_withdraw(|| self.state.must_drain() && !self.is_data_stream_empty()) {
            // The peer's FIN comes only when it goes on.
            if self.state.reading() == Reading::Ended {
                let _ = tcp::shut_down(self.tcp(), Shutdown::Read);
            }
            self.state.withdraw();
        }
    }

    /// False also if it has ended, which the next read of it finds.
    fn is_data_stream_empty(&self) -> bool {
        self.data.stream.peek(&mut [0]).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    }

    /// Whether only the clock can tell that [`check_answer`](Self::check_answer) has work to do.
    pub(super) fn awaits_answer(&self) -> bool {
        let is_in_time = |since: Instant| since.elapsed() < 2 * ANSWER_TIMEOUT;
        !self.state.is_lost() && self.clocks.going_back.is_some_and(is_in_time)
    }

    /// The periodic look at a connection. It gives a reason if that should go back.
    pub fn scan(&mut self, socket: Option<&Socket>, now: Instant) -> Option<Reason> {
        if self.state.is_lost() {
            return None;
        }
        let (sent, backlog) = (self.state.sent(), self.backlog());
        let stall = self.clocks.peer_reading.measure(Some(sent - backlog.min(sent)), now);
        if !stall.is_zero() && backlog == 0 {
            (self.large_ring, self.sent_limit) = (None, 0);
        }
        let is_full = self.state.writing() == Writing::Sdp
            && !self.data.stream.poll_ready(Readiness::WRITE).contains(Readiness::WRITE);
        let limit = is_full.then(|| sockopt::tcp_user_timeout(self.tcp()).unwrap_or(0));
        if limit.is_some_and(|limit| limit > 0 && stall.as_millis() > limit.into()) {
            tcp::reset(self.tcp());
            let _ = sockopt::socket_error(self.tcp());
            socket.inspect(|socket| socket.keep_error(libc::ETIMEDOUT));
        }
        if tcp::is_closed(self.tcp()) {
            self.abort();
            return None;
        }
        if self.has_strays() {
            return Some(Reason::Unseen);
        }
        let position = self.read.wrapping_sub(self.state.prefix_left());
        let wait = self.clocks.reading.measure((self.unread() > 0).then_some(position), now);
        (wait >= UNREAD_TIMEOUT).then_some(Reason::Unread)
    }

    /// Whether the peer has written to TCP behind the library's back.
    fn has_strays(&self) -> bool {
        self.state.reading() == Reading::Sdp
            && !self.state.is_going_back()
            && tcp::unread(self.tcp()) > 0
            && self.is_data_stream_empty()
    }

    pub fn closed_with_unread_input(&self) -> bool {
        self.clocks.closed.is_some_and(|(_, had_unread)| had_unread)
    }

    /// Whether writes are held up only by a step of going back that is about to end.
    pub fn holds_writes_briefly(&self) -> bool {
        self.state.writing() == Writing::Wait
            && !self.is_resending()
            && self.clocks.going_back.is_some_and(|since| since.elapsed() < EMPTY_TIMEOUT)
    }

    /// For the last holder on one host, which has closed the socket or is about to end. True once
    /// the peer needs nothing more from this end.
    pub fn may_leave(&mut self, shared: &ForkSharedState, has_closed: bool) -> bool {
        let closed =
            self.clocks.closed.unwrap_or_else(|| (Instant::now(), self.has_unread_input()));
        let waited = self.clocks.closed.insert(closed).0.elapsed();
        let resets = has_closed && self.closed_with_unread_input();
        if self.state.is_going_back() {
            return self.has_settled_writes() || resets;
        }
        let is_abortive = || sockopt::socket_linger(self.tcp()) == Ok(tcp::RESET_ON_CLOSE);
        if self.state.is_lost() || self.backlog() == 0 || is_abortive() {
            return true;
        }
        // A FIN must not overtake the unread bytes, but a reset may.
        let has_input = self.has_unread_input();
        if self.state.writing() != Writing::Shut && (resets || (has_input && !has_closed)) {
            self.replace_linger(tcp::RESET_ON_CLOSE);
            return true;
        }
        if waited < CLOSE_TIMEOUT && !has_input {
            if waited >= CLOSE_GRACE {
                self.ask_to_go_back();
            }
            return false;
        }
        // Input that stays unread in TCP makes the kernel reset, and discard what it has not sent.
        if !self.is_peer_independent() || (!has_closed && tcp::unread(self.tcp()) > 0) {
            return true;
        }
        self.take_back(shared);
        self.is_leaving = self.has_settled_writes();
        if self.is_leaving && has_input {
            // TCP does not linger with input unread.
            self.replace_linger(None);
        }
        self.is_leaving || (waited >= CLOSE_TIMEOUT && !self.state.is_going_back())
    }

    /// Undoes [`may_leave`](Self::may_leave), after an `exec` that failed.
    pub fn stay(&mut self) {
        (self.clocks.closed, self.is_leaving) = (None, false);
        self.restore_linger();
    }
}
