//! Going on without the peer's answer.
//!
//! Going back takes both ends, and a peer may be stopped for any time. So a reader keeps giving its
//! program the drained bytes until it has returned them, and a writer that cannot wait for them
//! takes them from its own memory, and says that they are [resent](super::Signal::Resent).

use super::{Move, Reading, Step};

impl Move {
    /// An end whose driver serves [`Reading::Sdp`] from the drained bytes while going back, and then
    /// calls [`read_drained`](Self::read_drained). The driver also heeds [`must_skip`](Self::must_skip).
    pub fn independent() -> Self {
        Self { is_independent: true, ..Self::default() }
    }

    /// As [`go_back`](Self::go_back), where nobody needs the unread bytes to be in the kernel.
    pub fn stop_using_sdp(&mut self) {
        self.back.require();
        self.outbound.end_data.require();
    }

    /// The program has taken the first `len` of the drained bytes.
    pub fn read_drained(&mut self, len: usize) {
        self.inbound.drained -= len as u32;
    }

    /// The peer's program has read `count` bytes from the data stream. If that is all of a stream
    /// that has ended, nothing can come back, and TCP is free for further bytes or for its FIN.
    pub fn handle_progress(&mut self, count: u64) {
        let outbound = &mut self.outbound;
        outbound.delivered |= outbound.end_data != Step::No && count == outbound.sent;
    }

    /// Whether the peer has yet to return what it has not read.
    pub fn awaits_return(&self) -> bool {
        self.is_going_back() && !self.lost && self.outbound.resend == Step::No
    }

    /// Whether the peer has sent `Back`. One that has only asked may write on until it has the answer.
    pub fn is_peer_going_back(&self) -> bool {
        self.is_peer_going_back
    }

    /// Whether the peer's program has ended its stream, so that a FIN is not that of its death.
    pub fn peer_has_shut_down(&self) -> bool {
        self.inbound.finished || self.inbound.finished_on_tcp
    }

    /// Whether the peer has said that it has closed its socket.
    pub fn peer_has_closed(&self) -> bool {
        self.peer_closed
    }

    /// Whether no byte has been returned or taken back. If the peer's end of the move is gone,
    /// [`take_back`](Self::take_back) before the loss then saves the unread bytes for another process
    /// that has its socket.
    pub fn may_take_back(&self) -> bool {
        self.outbound.resend == Step::No
    }

    /// Stops [waiting](Self::awaits_return), since the driver has the bytes itself. Unless the peer is
    /// gone, it must send `Resent` before the first of them, in the [`Resend`](super::Duty::Resend)
    /// that follows.
    pub fn take_back(&mut self) {
        (self.outbound.took_back, self.outbound.resend) = (true, Step::Due);
    }

    /// Whether the driver must discard from TCP what the program has read of the resent bytes, and
    /// then call [`skipped`](Self::skipped).
    pub fn must_skip(&self) -> bool {
        self.inbound.skip == Step::Due
    }

    /// TCP's next byte is the program's next.
    pub fn skipped(&mut self) {
        self.inbound.skip = Step::Done;
    }

    /// Whether all that was sent is on TCP, no drained byte is unread, and only the peer's answer is
    /// missing.
    pub fn may_withdraw(&self) -> bool {
        self.outbound.resend == Step::Done
            && self.inbound.drained == 0
            && !self.inbound.taken
            && !self.lost
    }

    /// Ends a move that [may be withdrawn from](Self::may_withdraw). The driver has made sure that the
    /// data stream is empty, and that the peer will neither count a further write there as sent nor
    /// send a byte again.
    pub fn withdraw(&mut self) {
        (self.inbound.taken, self.inbound.exhausted) = (true, true);
        self.inbound.returning = Step::Done;
    }

    /// Says whether TCP has bytes for the program. A reset that is due waits until it has none.
    pub fn handle_tcp_input(&mut self, has_any: bool) {
        self.inbound.is_in_tcp = has_any;
    }

    /// One of the streams shows that the peer is gone. No byte is returned to it from now on, and
    /// [`handle_loss`](Self::handle_loss) follows.
    pub fn handle_hang_up(&mut self) {
        self.peer_hung_up = true;
    }

    /// The kernel has ended TCP, so the peer has no more say. Drain what is there, and then call
    /// [`handle_data_end`](Self::handle_data_end).
    pub fn handle_abort(&mut self) {
        self.lost = true;
        self.stop_using_sdp();
    }

    /// Where a read is served while bytes may have to be returned.
    #[cold]
    pub(super) fn reading_drained(&self) -> Reading {
        let inbound = &self.inbound;
        match inbound.switch {
            _ if !self.is_independent || self.was_returned() || inbound.rescue != Step::No => {
                Reading::Wait
            }
            None => Reading::Watchful,
            Some(_) if self.prefix_left() > 0 => Reading::Prefix(self.prefix_left()),
            Some(_) if inbound.drained > 0 => Reading::Sdp,
            Some(_) => Reading::Wait,
        }
    }
}
