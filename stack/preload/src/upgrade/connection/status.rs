//! What a connection tells `--report`, the log and `sdp stat`.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use sockets_direct::internal::{self, background::Hold};
use sockets_direct::{Transport, diag};

use super::{Connection, State};
use crate::carrier::Direction;
use crate::guard::lock;
use crate::kernel::{self, borrow};
use crate::report::{self, Role, Route};
use crate::upgrade::ends::Ends;
use crate::upgrade::{Reason, tcp};

/// `sdp stat` is answered under locks that come after a connection's, so it can only try that one.
const LOCK_TIMEOUT: Duration = Duration::from_millis(5);

impl State {
    fn fabric(&self) -> Transport {
        if self.shared.is_on_one_host.load(SeqCst) { Transport::Shm } else { Transport::Verbs }
    }

    /// The bytes that SDP has carried, in each direction.
    pub(in crate::upgrade) fn count_on_sdp(&mut self) -> [u64; 2] {
        self.counters.update(self.bypass.as_ref().map_or([0; 2], |bypass| bypass.carried()))
    }
}

impl Connection {
    pub(in crate::upgrade) fn note_start(&self, fd: RawFd) {
        if report::is_wanted() {
            let is_in_doubt = self.role == Role::Client && tcp::was_never_established(borrow(fd));
            let reason = if is_in_doubt { Reason::NoByte } else { Reason::NeverBusy };
            self.note_so_far(&lock(&self.state), reason);
        }
    }

    /// Records what would be true if the process were killed now.
    #[cold]
    pub(super) fn note_so_far(&self, state: &State, reason: Reason) {
        state.shared.set_reason(reason);
        if let Some(server) = self.server {
            report::note_latest(&self.id, self.role, server, Route::SoFar(reason.text()));
        }
    }

    pub(super) fn note_move(&self, state: &mut State, ends: Ends) {
        let shared = &state.shared;
        shared.set_reason(Reason::PeerWentBack);
        shared.is_on_one_host.store(ends.is_on_one_host, SeqCst);
        shared.has_moved.store(true, SeqCst);
        shared.has_gone_back.store(false, SeqCst);
        (state.has_peer_left, state.listing) = (false, Hold::new().ok());
        self.report(state);
    }

    /// Takes back [`note_move`](Self::note_move), since SDP has carried nothing and TCP goes on.
    pub(super) fn note_refusal(&self, state: &mut State) {
        state.shared.has_moved.store(false, SeqCst);
        state.shared.set_reason(Reason::PeerRefused);
        state.has_peer_left = false;
        self.report(state);
    }

    #[inline]
    pub(super) fn note_return(&self, state: &State) {
        let shared = &state.shared;
        if shared.has_moved.load(SeqCst) && !shared.has_gone_back.load(SeqCst) {
            shared.has_gone_back.store(true, SeqCst);
            self.report(state);
        }
    }

    /// The last descriptor is about to be closed.
    pub(in crate::upgrade) fn note_closing(&self, fd: RawFd) {
        if self.role == Role::Client && report::is_wanted() {
            let state = lock(&self.state);
            if state.carried() == 0 && tcp::was_never_established(borrow(fd)) {
                state.shared.set_reason(Reason::NeverConnected);
            } else if state.shared.reason() == Reason::NoByte {
                state.shared.set_reason(Reason::NeverBusy);
            }
        }
    }

    /// Records the route as it is now, in place of what was recorded before.
    #[cold]
    pub(super) fn report(&self, state: &State) {
        let Some(server) = self.server.filter(|_| report::is_wanted()) else { return };
        let (fabric, reason) = (state.fabric().to_string(), state.shared.reason().text());
        let went_back = state.shared.has_gone_back.load(SeqCst).then_some(reason);
        let route = match state.shared.has_moved.load(SeqCst) {
            true => Route::Moved { fabric: &fabric, went_back },
            false => Route::Tcp(reason),
        };
        report::note_latest(&self.id, self.role, server, route);
    }

    /// Its row in `sdp stat`. `None` for a connection that is only inherited.
    pub(in crate::upgrade) fn describe(&self, fd: RawFd) -> Option<diag::Socket> {
        let (local, peer) = (kernel::local_addr(fd).ok()?, kernel::peer_addr(fd)?);
        let mut row = diag::Socket::on_tcp(local, peer, "it is in a long call");
        let began = Instant::now();
        let mut state = loop {
            match self.state.try_lock() {
                _ if !self.is_adopted() => return None,
                Ok(state) => break state,
                Err(_) if began.elapsed() < LOCK_TIMEOUT => std::thread::yield_now(),
                Err(_) => {
                    row.transport.take_if(|_| self.has_bypass());
                    return Some(row);
                }
            }
        };
        row.state = tcp::state_name(borrow(fd)).to_string();
        let has_only_ended = state.has_peer_left && !state.shared.has_gone_back.load(SeqCst);
        row.reason =
            Some(if has_only_ended { Reason::PeerLeft } else { state.shared.reason() }.to_string());
        row.receive_queue = Some(tcp::unread(borrow(fd)));
        row.send_queue = tcp::queued(borrow(fd), libc::TIOCOUTQ);
        if let Some(bypass) = &state.bypass {
            let stream = internal::diag_row(&bypass.data.stream).unwrap_or_default();
            (row.transport, row.device) = (Some(state.fabric().to_string()), stream.device);
            (row.credits, row.peer_credits) = (stream.credits, stream.peer_credits);
            row.receive_queue = row.receive_queue.map(|len| len + bypass.unread() as u64);
            row.send_queue = row.send_queue.map(|len| len + bypass.unsent());
            let is_leaving = bypass.has_asked || bypass.state.is_going_back();
            row.reason = row.reason.filter(|_| is_leaving).map(|why| format!("going back: {why}"));
        }
        [row.received.bcopy, row.sent.bcopy] = state.count_on_sdp();
        row.received_on_tcp = state.shared.on_tcp(Direction::In);
        row.sent_on_tcp = state.shared.on_tcp(Direction::Out);
        Some(row)
    }
}
