//! The fast path, for a fabric on which a message costs less than the general code around it.
//!
//! It serves ordinary Data, with no hooks and nothing else going on. It uses the same state
//! machine and accounting as the general path. When it declines it has changed nothing, so the
//! caller goes on to the general path under the same lock.

use sdp_fabric::{Dispatch, Peek, QueuePair};
use sdp_proto::wire::{BSDH_LEN, Body, Header, Mid};
use sdp_proto::{Receiver, StandardRule};

use super::{Engine, State};
use crate::Path;

/// A longer message may be the first part of a write.
const LONGEST_LONE_REPLY: usize = 8 << 10;

/// What a try of the fast path came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fast {
    /// The call is complete.
    Done {
        /// The bytes that it moved, which are not zero.
        len: usize,
        /// Other threads may have to be woken, or a timer started, as after the general path.
        has_side_effects: bool,
    },
    /// Nothing has arrived to read, and nothing else needs doing.
    Empty,
    /// The general path must serve the call.
    Declined,
}

/// Compiles `$body` once for the queue pair whose calls inline, and once, out of line, for the rest.
macro_rules! with_queue_pair {
    ($link:expr, |$queue_pair:ident| $body:expr) => {
        match $link.dispatch() {
            Dispatch::Static($queue_pair) => $body,
            Dispatch::Dynamic($queue_pair) => out_of_line(|| $body),
        }
    };
}

#[inline(never)]
fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    call()
}

impl Engine {
    /// Nothing is held, owed or replaced.
    #[inline(always)]
    fn allows_fast_path(&self) -> bool {
        let state = &self.state;
        state.failure.is_none()
            && matches!(state.tuning.path, Path::Auto | Path::BCopy)
            && self.hooks.is_none()
            && self.staged.is_empty()
            && self.outgoing.is_empty()
            && self.incoming.is_empty()
            && !(state.protocol.owes_control() || state.owes_update || state.control_refused)
    }

    /// Sends all of `bytes` as one message, or declines.
    #[doc(hidden)]
    #[inline(always)]
    pub fn write_fast(&mut self, bytes: &[u8]) -> Fast {
        let (state, len) = (&self.state, bytes.len());
        let most = state.choice.caller.bzcopy.min(state.choice.caller.zcopy);
        let applies = self.allows_fast_path()
            && state.protocol.source.is_plain()
            && state.protocol.has_payload_credit()
            && !state.sending.shut
            && (1..=most).contains(&len)
            // Longer messages count towards a resize.
            && 2 * len < state.protocol.source.send_size() as usize - BSDH_LEN;
        if !applies {
            return Fast::Declined;
        }
        with_queue_pair!(self.link, |link| self.state.send_fast(link, bytes))
    }

    #[inline(always)]
    fn allows_fast_read(&self) -> bool {
        self.allows_fast_path()
            && self.buffered_len() == 0
            && self.state.protocol.sink.is_plain()
            && !(self.state.unread.shut
                || self.state.resize.is_pending()
                || self.state.sending.is_stalled())
    }

    /// As [`read_fast`](Self::read_fast), but it only says how long the next message's payload is.
    #[inline(always)]
    #[doc(hidden)]
    pub fn poll_fast(&mut self) -> Fast {
        if !self.allows_fast_read() {
            return Fast::Declined;
        }
        with_queue_pair!(self.link, |link| match link.peek_fast() {
            Peek::Message(next) => match Header::parse_plain_data(&next.head, next.len) {
                Some(header) => {
                    Fast::Done { len: header.payload_len as usize, has_side_effects: false }
                }
                None => Fast::Declined,
            },
            Peek::Empty => Fast::Empty,
            Peek::Declined => Fast::Declined,
        })
    }

    /// After [`read_fast`](Self::read_fast), whether the next read will not wait, where that is
    /// cheap to tell. A message that turns out to be bad gives that read an error.
    #[inline(always)]
    #[doc(hidden)]
    pub fn readable_hint(&mut self) -> bool {
        let next = self.link.next_message_hint();
        next.is_some_and(|(start, len)| start == [Mid::DATA.0, 0] && len > BSDH_LEN)
    }

    /// Reads messages that fit `into` whole. With `just_one`, it does not look for a second.
    #[doc(hidden)]
    #[inline(always)]
    pub fn read_fast(&mut self, into: &mut [u8], just_one: bool) -> Fast {
        if !self.allows_fast_read() {
            return Fast::Declined;
        }
        let (mut len, is_drained) = self.take_fast(into, just_one);
        if len == 0 && !is_drained {
            return Fast::Declined;
        }
        if len == 0 {
            self.link.flush();
            return Fast::Empty;
        }
        if !is_drained && len < into.len() {
            len += self.read_more(&mut into[len..]);
        }
        if self.state.protocol.update_due(self.receiver(), false, &StandardRule) {
            self.transmit_all();
        }
        self.link.flush();
        self.state.stats.reads += 1;
        Fast::Done { len, has_side_effects: self.has_changed() }
    }

    /// Copies out ordinary Data messages that fit whole, while nothing is unread. Returns the bytes,
    /// and whether it stopped because no message was left.
    #[inline(always)]
    pub(super) fn take_fast(&mut self, into: &mut [u8], just_one: bool) -> (usize, bool) {
        with_queue_pair!(self.link, |link| self.state.take_fast(link, into, just_one))
    }
}

impl State {
    #[inline(always)]
    fn send_fast(&mut self, link: &mut (impl QueuePair + ?Sized), bytes: &[u8]) -> Fast {
        let len = bytes.len();
        if !link.has_fast_room(BSDH_LEN + len) {
            return Fast::Declined;
        }
        let receiver = Receiver { posted: link.posted(), capacity: self.capacity };
        let header =
            self.protocol.prepare(Body::Data, len as u32, self.flags, receiver, &StandardRule);
        let has_side_effects = link.send_fast(&header.bsdh().to_bytes(), bytes);
        self.record_copy(&header);
        self.stats.writes += 1;
        Fast::Done { len, has_side_effects }
    }

    #[inline(always)]
    fn take_fast(
        &mut self,
        link: &mut (impl QueuePair + ?Sized),
        into: &mut [u8],
        just_one: bool,
    ) -> (usize, bool) {
        let mut filled = 0;
        while filled < into.len() {
            let next = match link.peek_fast() {
                Peek::Message(next) => next,
                Peek::Empty => return (filled, true),
                Peek::Declined => break,
            };
            let Some(header) = Header::parse_plain_data(&next.head, next.len) else { break };
            let Some(place) = into[filled..].get_mut(..header.payload_len as usize) else { break };
            if !self.protocol.handle_plain_data(&header) {
                break;
            }
            link.take_fast(next, place);
            filled += place.len();
            self.stats.messages_received.count(Mid::DATA);
            self.stats.received.bcopy += place.len() as u64;
            if just_one && place.len() < LONGEST_LONE_REPLY {
                return (filled, true);
            }
        }
        (filled, false)
    }
}
