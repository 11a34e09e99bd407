//! What the death of the process at one end means for a bypass, and for other holders of its socket.

use std::net::Shutdown;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use sdp_proto::upgrade::Reading;
use sockets_direct::internal;

use super::bypass::Bypass;
use super::flags::Flags;
use super::{diag, tcp};

/// A process that dies closes its streams and its TCP socket within this time of each other.
const CLOSING_TIME: Duration = Duration::from_millis(20);

impl Bypass {
    /// Tells the peer that the socket may outlast this process.
    pub fn announce_sharing(&self) {
        self.control.flags().into_iter().for_each(Flags::announce_sharing);
    }

    /// Lets other holders of the peer's socket tell whether bytes have died with both processes.
    #[inline(always)]
    pub(super) fn set_bytes_due(&self, count: u64) {
        internal::waiter(&self.data.stream).inspect(|waiter| waiter.set_bytes_due(count));
    }

    /// Whether another holder would miss bytes, or make the peer miss some, if this process died now.
    pub(super) fn is_fragile(&self) -> bool {
        let is_midway = self.is_resending() || self.state.must_skip();
        let could_peer_go_on = || self.is_peer_independent() && self.backlog() == 0 && !is_midway;
        !self.ends.is_on_one_host
            || self.state.is_lost()
            || (self.state.is_going_back() && !could_peer_go_on())
    }

    /// Whether the peer's streams are gone, and its TCP socket may be about to follow.
    pub(super) fn awaits_close(&self) -> bool {
        self.clocks.lost.is_some() && !self.state.is_lost()
    }

    /// The peer's streams are gone. Call it again for as long as it [awaits](Self::awaits_close).
    pub(super) fn handle_loss(&mut self) {
        let waited = self.clocks.lost.get_or_insert_with(Instant::now).elapsed();
        self.state.handle_hang_up();
        if let Err(breach) = self.look_for_offset() {
            return self.reject(breach);
        }
        let is_shared = self.control.flags().is_some_and(Flags::is_peer_shared);
        let may_resend = is_shared && self.state.may_take_back() && self.backlog() > 0;
        // The process may have taken with it the duty to send a FIN.
        let is_complete = self.has_whole_stream()
            && matches!(self.state.reading(), Reading::Sdp | Reading::Prefix(_) | Reading::Ended)
            && self.has_all_arrived();
        let lacks_fin = is_complete && !tcp::has_fin_or_reset(self.tcp());
        let is_held = !self.state.peer_has_closed()
            && (lacks_fin || (may_resend && self.is_peers_socket_open()));
        if is_held && waited < CLOSING_TIME {
            return;
        }
        if is_held && is_shared && lacks_fin {
            let _ = tcp::shut_down(self.tcp(), Shutdown::Read);
        }
        if is_complete && !self.state.peer_has_closed() && tcp::is_closed(self.tcp()) {
            // After a FIN, a reset would not have reached a reader.
            let _ = sockopt::socket_error(self.tcp());
        }
        if let Some((_, bytes)) = (is_held && may_resend).then(|| self.copy_unread()).flatten() {
            self.state.take_back();
            self.returned = Some((bytes, None));
        }
        self.state.handle_loss(internal::peer_bytes_consumed(&self.data.stream));
    }

    /// A socket that nobody holds has no inode. Only that tells a half-close from a close.
    fn is_peers_socket_open(&self) -> bool {
        let has_inode =
            || diag::look_up(self.ends.peer, self.ends.local).is_ok_and(|it| it.inode != 0);
        !tcp::has_fin_or_reset(self.tcp()) || (self.ends.is_in_one_namespace && has_inode())
    }
}
