//! Moving a TCP connection to SDP and back, with no I/O and no clock. It is no part of SDP itself.
//!
//! The two ends keep their TCP connection, and add two SDP streams: one for data and one for
//! [`Signal`]s. Each direction moves by itself, and is made of up to three parts:
//!
//! ```text
//! TCP, up to an offset  |  SDP, which starts with that offset  |  TCP again
//! ```
//!
//! So whatever ends the SDP streams, the kernel has the last word: closes and resets are TCP's own.
//! To go back, each end returns what it has not read, and its sender writes that to TCP. If the
//! sender is gone by then, the reader must [rescue](Duty::Rescue) the bytes by itself. An end made
//! by [`Move::independent`] can also go on without a peer that does not answer.

mod independent;
mod signal;

pub use signal::{Breach, MAX_RETURNED, Signal};

/// Where the program's next read is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// On TCP, with no limit.
    Tcp,
    /// On TCP, but the peer may have switched. Count what TCP holds, look for the offset on the data
    /// stream, and if it is not there read no more than that count.
    Watchful,
    /// On TCP, this many bytes at most.
    Prefix(u64),
    /// On the data stream.
    Sdp,
    /// The stream has ended.
    Ended,
    /// Not yet.
    Wait,
}

/// Where the program's next write is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writing {
    /// On TCP.
    Tcp,
    /// On TCP, unless the driver [switches](Move::switched) first.
    Invited,
    /// On the data stream.
    Sdp,
    /// Nowhere: the pipe is broken.
    Shut,
    /// Not yet.
    Wait,
}

/// Something that the driver must do, in the order given. It is exhaustive on purpose: a driver that
/// ignored one would lose bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Queue it on the control stream. The drained bytes follow a `Return`.
    Send(Signal),
    /// End this end's data stream.
    EndData,
    /// Write the bytes that the peer returned to TCP, and call [`Move::resent`] when all have gone.
    Resend,
    /// Shut TCP down for writing.
    EndTcp,
    /// Bytes were lost, so reset TCP.
    Reset,
    /// Read TCP to its end, make the socket deliver that and the drained bytes in the order that
    /// [`Rescue::join`] gives, and call [`Move::rescued`].
    Rescue(Rescue),
}

/// How to put a stream together again without its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rescue {
    prefix: u64,
    was_returned: bool,
    /// The stream ends in a reset.
    pub resets: bool,
}

impl Rescue {
    /// The pieces of the stream, in order. `None` if TCP was cut before the switch.
    pub fn join<'a>(&self, tcp: &'a [u8], drained: &'a [u8]) -> Option<[&'a [u8]; 3]> {
        let (prefix, after) = tcp.split_at_checked(self.prefix.try_into().ok()?)?;
        Some(if self.was_returned {
            [prefix, after, drained.get(after.len()..).unwrap_or_default()]
        } else {
            [prefix, drained, after]
        })
    }
}

/// A duty's way from unnecessary to done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    #[default]
    No,
    Due,
    Begun,
    Done,
}

impl Step {
    fn require(&mut self) {
        *self = (*self).max(Self::Due);
    }

    /// True if it was due.
    fn advance(&mut self, to: Self) -> bool {
        let was_due = *self == Self::Due;
        if was_due {
            *self = to;
        }
        was_due
    }
}

/// The direction from the peer.
#[derive(Clone, Copy, Debug, Default)]
struct Inbound {
    ready: Step,
    /// The bytes that have been read from TCP, known from the invitation on.
    position: u64,
    switch: Option<u64>,
    /// The data stream has given its last byte.
    exhausted: bool,
    finished: bool,
    /// The peer has shut TCP down while going back, so more may come there before the end.
    finished_on_tcp: bool,
    drained: u32,
    returning: Step,
    taken: bool,
    /// The sender has sent bytes again without waiting for them, and some may have been read.
    skip: Step,
    /// TCP has bytes for the program, which a reset would discard.
    is_in_tcp: bool,
    rescue: Step,
}

/// The direction to the peer.
#[derive(Clone, Copy, Debug, Default)]
struct Outbound {
    invited: bool,
    switched: bool,
    sent: u64,
    /// The data stream has ended, and the peer's program has read all of it.
    delivered: bool,
    took_back: bool,
    shut: bool,
    finish: Step,
    end_data: Step,
    resend: Step,
    taken: Step,
    end_tcp: Step,
}

/// One end of a move, from the moment that both SDP streams are up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Move {
    inbound: Inbound,
    outbound: Outbound,
    back: Step,
    is_independent: bool,
    /// Someone who reads only TCP needs the unread bytes.
    needs_kernel: bool,
    is_peer_going_back: bool,
    peer_closed: bool,
    peer_hung_up: bool,
    lost: bool,
    reset: Step,
}

/// What the program does.
impl Move {
    /// Where the next read is served.
    #[inline]
    pub fn reading(&self) -> Reading {
        let Inbound { ready, switch, exhausted, finished, taken, .. } = self.inbound;
        match switch {
            _ if self.inbound.skip == Step::Due => Reading::Wait,
            _ if ready == Step::No || taken || self.inbound.rescue == Step::Done => Reading::Tcp,
            None if exhausted && (self.reset != Step::Due || self.inbound.is_in_tcp) => {
                Reading::Tcp
            }
            _ if self.is_going_back() && !self.has_nothing_to_return() => self.reading_drained(),
            None if exhausted => Reading::Wait,
            None => Reading::Watchful,
            Some(_) if self.prefix_left() > 0 => Reading::Prefix(self.prefix_left()),
            Some(_) if !exhausted => Reading::Sdp,
            Some(_) if self.lost && self.reset != Step::Due => Reading::Tcp,
            Some(_) if finished => Reading::Ended,
            Some(_) => Reading::Wait,
        }
    }

    /// Where the next write is served.
    #[inline]
    pub fn writing(&self) -> Writing {
        let Outbound { invited, switched, shut, resend, delivered, .. } = self.outbound;
        let is_stopped = self.is_going_back() || self.lost;
        match () {
            () if shut || self.reset == Step::Due => Writing::Shut,
            () if !switched && invited && !is_stopped => Writing::Invited,
            () if !switched || resend == Step::Done => Writing::Tcp,
            () if !is_stopped => Writing::Sdp,
            () if (self.lost || delivered) && resend == Step::No => Writing::Tcp,
            () => Writing::Wait,
        }
    }

    /// Whether [`invite`](Self::invite) would still have an effect.
    #[inline]
    pub fn may_invite(&self) -> bool {
        self.inbound.ready == Step::No && !self.is_going_back() && !self.lost
    }

    /// Lets the peer switch. No read is waiting in TCP, of which `position` bytes have been read.
    pub fn invite(&mut self, position: u64) {
        if self.may_invite() {
            (self.inbound.ready, self.inbound.position) = (Step::Due, position);
        }
    }

    /// The program has taken `len` bytes from TCP, while watchful or in the prefix.
    pub fn read_from_tcp(&mut self, len: usize) {
        self.inbound.position += len as u64;
    }

    /// No write is under way on TCP, and its length so far has been put on the data stream.
    pub fn switched(&mut self) {
        self.outbound.switched = true;
    }

    /// The data stream has taken `len` bytes of the program's.
    #[inline]
    pub fn wrote(&mut self, len: usize) {
        self.outbound.sent += len as u64;
    }

    /// The program has ended its stream. TCP stays open for as long as bytes may have to be resent.
    pub fn shut_down(&mut self) {
        let outbound = &mut self.outbound;
        if outbound.switched && self.back == Step::No {
            outbound.finish.require();
        }
        outbound.shut = true;
        outbound.end_data.require();
        outbound.end_tcp.require();
    }

    /// Starts to move both directions back to TCP.
    pub fn go_back(&mut self) {
        self.needs_kernel = true;
        self.stop_using_sdp();
    }
}

/// What the streams bring.
impl Move {
    /// Takes a signal. A `Return` counts once the bytes behind it have all arrived.
    pub fn handle(&mut self, signal: Signal) -> Result<(), Breach> {
        let (inbound, outbound) = (&mut self.inbound, &mut self.outbound);
        match signal {
            Signal::Ready => outbound.invited = true,
            Signal::Finish if self.is_peer_going_back => inbound.finished_on_tcp = true,
            Signal::Finish => inbound.finished = true,
            Signal::Back => {
                self.is_peer_going_back = true;
                self.stop_using_sdp();
            }
            Signal::Resent(_) if self.is_independent && inbound.skip == Step::No => {
                (inbound.taken, inbound.exhausted, inbound.drained) = (true, true, 0);
                (inbound.returning, inbound.skip) = (Step::Done, Step::Due);
                self.stop_using_sdp();
            }
            Signal::Return(len) if u64::from(len) > outbound.sent => {
                return Err(Breach::TooMany(len));
            }
            Signal::Return(_) if outbound.took_back => {}
            Signal::Return(_) if self.back != Step::No && outbound.resend == Step::No => {
                (outbound.resend, outbound.taken) = (Step::Due, Step::Due);
            }
            Signal::Taken if inbound.returning == Step::Done => inbound.taken = true,
            Signal::Bye => self.peer_closed = true,
            Signal::Return(_) | Signal::Taken | Signal::Resent(_) => {
                return Err(Breach::OutOfTurn(signal));
            }
        }
        Ok(())
    }

    /// Whether the next thing on the data stream is the offset of the switch.
    pub fn awaits_offset(&self) -> bool {
        self.inbound.ready != Step::No && self.inbound.switch.is_none() && !self.inbound.exhausted
    }

    /// The data stream has begun with this offset.
    pub fn handle_offset(&mut self, offset: u64) -> Result<(), Breach> {
        if !self.awaits_offset() || offset < self.inbound.position {
            return Err(Breach::BadOffset(offset));
        }
        self.inbound.switch = Some(offset);
        Ok(())
    }

    /// Whether the driver must empty the data stream into a buffer of its own.
    pub fn must_drain(&self) -> bool {
        self.is_going_back() && !self.inbound.exhausted
    }

    /// That buffer has grown by `len` bytes.
    pub fn drained(&mut self, len: usize) -> Result<(), Breach> {
        let total = self.inbound.drained.saturating_add(len.try_into().unwrap_or(u32::MAX));
        self.inbound.drained = total;
        if total > MAX_RETURNED { Err(Breach::TooMany(total)) } else { Ok(()) }
    }

    /// The data stream has no more to give. If it `was_cut`, bytes may have been lost on the way.
    pub fn handle_data_end(&mut self, was_cut: bool) {
        self.inbound.exhausted = true;
        if was_cut && self.inbound.ready != Step::No {
            self.reset.require();
        }
    }

    /// The peer's end of the move is gone. `peer_read` is what its program had read from the data
    /// stream, if that is known.
    pub fn handle_loss(&mut self, peer_read: Option<u64>) {
        let outbound = &mut self.outbound;
        let is_whole = outbound.resend != Step::No || outbound.sent == peer_read.unwrap_or(0);
        if std::mem::replace(&mut self.lost, true) || is_whole {
            return;
        }
        if !self.peer_closed {
            self.reset.require();
        } else if peer_read.is_some() {
            // As in TCP, writing to a closed socket breaks the pipe.
            outbound.shut = true;
            outbound.end_tcp.require();
        }
    }

    /// The peer cannot be trusted with the stream any more.
    pub fn handle_breach(&mut self) {
        self.lost = true;
        (self.inbound.exhausted, self.inbound.drained, self.inbound.switch) = (true, 0, None);
        self.reset.require();
    }

    /// TCP has taken all the returned bytes, or has failed.
    pub fn resent(&mut self) {
        self.outbound.resend = Step::Done;
    }

    /// The socket now delivers everything, or has been reset.
    pub fn rescued(&mut self) {
        (self.inbound.rescue, self.reset) = (Step::Done, Step::No);
    }
}

/// What follows from it.
impl Move {
    /// The next duty, which then counts as begun. Call until it gives `None`.
    pub fn next_duty(&mut self) -> Option<Duty> {
        self.derive_duties();
        let is_drained = self.inbound.drained > 0 && !self.inbound.taken;
        let may_reset =
            !is_drained && !self.must_drain() && !self.awaits_offset() && self.prefix_left() == 0;
        let rescue = Rescue {
            prefix: self.prefix_left(),
            was_returned: self.was_returned(),
            resets: self.reset != Step::No,
        };
        let is_all_on_tcp = self.is_all_on_tcp();
        let Self { inbound, outbound, back, lost, reset, .. } = self;
        if outbound.resend.advance(Step::Begun) {
            return Some(Duty::Resend);
        }
        let signals = [
            (&mut inbound.ready, Signal::Ready),
            (&mut outbound.finish, Signal::Finish),
            (back, Signal::Back),
            (&mut inbound.returning, Signal::Return(inbound.drained)),
        ];
        for (step, signal) in signals {
            if !*lost && step.advance(Step::Done) {
                return Some(Duty::Send(signal));
            }
        }
        if outbound.end_data.advance(Step::Done) {
            Some(Duty::EndData)
        } else if inbound.rescue.advance(Step::Begun) {
            Some(Duty::Rescue(rescue))
        } else if may_reset
            && !(inbound.is_in_tcp && inbound.switch.is_none())
            && reset.advance(Step::Done)
        {
            Some(Duty::Reset)
        } else if is_all_on_tcp && *reset == Step::No && outbound.end_tcp.advance(Step::Done) {
            Some(Duty::EndTcp)
        } else if !*lost && outbound.taken.advance(Step::Done) {
            // After the FIN, since the peer then reads only TCP, and this end may be stopped next.
            Some(Duty::Send(Signal::Taken))
        } else {
            None
        }
    }

    fn derive_duties(&mut self) {
        if self.is_going_back() && self.inbound.exhausted {
            let must_rescue = self.needs_kernel || !self.is_independent || self.was_returned();
            if !self.lost {
                // The program could not read what it had returned to a peer that is stopped or dead.
                let would_resend = self.is_peer_going_back && !self.peer_hung_up;
                if would_resend || self.inbound.drained == 0 || !self.is_independent {
                    self.inbound.returning.require();
                }
            } else if self.inbound.drained > 0 && !self.inbound.taken && must_rescue {
                self.inbound.rescue.require();
            }
        }
        // Nobody may be here to read the prefix first, and the reset cannot be left undone.
        if self.is_going_back() && self.reset == Step::Due && self.has_nothing_to_return() {
            self.inbound.switch = None;
            if self.needs_kernel && self.inbound.is_in_tcp {
                self.inbound.rescue.require();
            }
        }
    }

    /// Whether the connection is plain TCP again, once no duty is left.
    #[inline]
    pub fn is_over(&self) -> bool {
        let Self { inbound, outbound, lost, .. } = self;
        let inbound_is_over = inbound.taken
            || inbound.rescue == Step::Done
            || (*lost && inbound.drained == 0 && (inbound.exhausted || inbound.ready == Step::No));
        let outbound_is_over =
            outbound.resend == Step::Done || (*lost && outbound.resend == Step::No);
        inbound_is_over && outbound_is_over && inbound.skip != Step::Due && self.reset != Step::Due
    }

    /// A value that changes whenever a waiting program may have to look again.
    #[inline]
    pub fn phase(&self) -> impl Copy + Eq + use<> {
        let ending = (self.inbound.finished, self.is_going_back(), self.lost, self.is_over());
        (std::mem::discriminant(&self.reading()), self.writing(), ending)
    }

    /// Whether either end has asked to go back.
    #[inline]
    pub fn is_going_back(&self) -> bool {
        self.back != Step::No
    }

    /// Whether the peer's end of the move is gone.
    #[inline]
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// Whether the peer has said that its stream ends with the data stream.
    #[inline]
    pub fn peer_has_finished(&self) -> bool {
        self.inbound.finished
    }

    /// The bytes still to be read from TCP before the switch.
    #[inline]
    pub fn prefix_left(&self) -> u64 {
        self.inbound.switch.map_or(0, |offset| offset.saturating_sub(self.inbound.position))
    }

    /// Whether every byte written so far has been read by the peer, or given to TCP, or is lost.
    pub fn is_all_on_tcp(&self) -> bool {
        let Outbound { switched, resend, delivered, .. } = self.outbound;
        !switched || resend == Step::Done || ((self.lost || delivered) && resend == Step::No)
    }

    /// Whether TCP is to be reset once the program has read what came before the loss.
    pub fn is_reset_due(&self) -> bool {
        self.reset == Step::Due
    }

    /// The bytes of the program's that the data stream has taken.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.outbound.sent
    }

    fn was_returned(&self) -> bool {
        self.inbound.returning == Step::Done
    }

    #[inline]
    fn has_nothing_to_return(&self) -> bool {
        self.inbound.taken || (self.inbound.exhausted && self.inbound.drained == 0)
    }
}
