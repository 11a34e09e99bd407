//! The common case on `shm`, where a message costs less than the general code around it.
//!
//! Plain Data, with default policies and nothing else going on, takes these short paths. They use
//! the same state machine, and change nothing when they decline.

use sdp_fabric::QueuePair;
use sdp_fabric::shm::Awaited;
use sdp_proto::wire::{BSDH_LEN, Body, Header, Mid};
use sdp_proto::{Receiver, StandardRule};

use super::Engine;
use super::write::TINY;
use crate::Path;

/// What a look for payload came to.
pub(crate) enum Express {
    Found(usize),
    /// Nothing has arrived, and nothing else needs doing.
    Empty(Awaited),
    Declined,
}

impl Express {
    #[inline(always)]
    pub fn found(self) -> Option<usize> {
        if let Self::Found(len) = self { Some(len) } else { None }
    }
}

impl Engine {
    /// Nothing is held, owed or replaced.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        let state = &self.state;
        state.failure.is_none()
            && matches!(state.tuning.path, Path::Auto | Path::BCopy)
            && self.credit_policy.is_none()
            && self.outgoing.is_empty()
            && self.incoming.is_empty()
            && !(state.protocol.owes_control() || state.owes_update || state.control_refused)
    }

    /// Sends `bytes` as one message. `Some(true)` if the ring has changed, so that the connection
    /// may need looking after.
    #[inline(always)]
    pub(crate) fn write_express(&mut self, bytes: &[u8]) -> Option<bool> {
        let (state, len) = (&self.state, bytes.len());
        let most = state.tuning.bzcopy_threshold.min(state.tuning.zcopy_threshold);
        let is_plain = self.is_plain()
            && self.path_policy.is_none()
            && state.protocol.source.is_plain()
            && state.protocol.has_payload_credit()
            && !state.sending.shut
            && (1..=most).contains(&len)
            // Longer messages count towards a resize.
            && 2 * len < state.protocol.source.send_size() as usize - BSDH_LEN;
        let shm =
            self.link.unwrapped_shm().filter(|shm| is_plain && shm.has_room(BSDH_LEN + len))?;
        let state = &mut self.state;
        let receiver = Receiver { posted: shm.posted(), capacity: state.capacity };
        let header =
            state.protocol.prepare(Body::Data, len as u32, state.flags, receiver, &StandardRule);
        shm.send(&header.bsdh().to_bytes(), bytes);
        state.protocol.handle_sent(&header);
        state.latest_payload = Some(header.mseq);
        state.stats.messages_sent.count(Mid::DATA);
        state.stats.writes += 1;
        state.stats.sent.bcopy += len as u64;
        state.sending.sent_tiny |= len < TINY;
        // Wrapping now, while the peer is busy with this message, keeps it off the next one's path.
        let needs_room = !shm.has_room(BSDH_LEN + len);
        if needs_room {
            shm.send_room(BSDH_LEN + len);
        }
        self.note_unstalled();
        Some(needs_room)
    }

    #[inline(always)]
    fn reads_plainly(&self) -> bool {
        self.is_plain()
            && self.buffered_len() == 0
            && self.state.protocol.sink.is_plain()
            && !(self.state.unread.shut
                || self.state.resize.is_pending()
                || self.state.sending.is_stalled())
    }

    /// Whether a read would find something, if a look at the ring can tell.
    #[inline(always)]
    pub(crate) fn poll_express(&mut self) -> Express {
        let reads_plainly = self.reads_plainly();
        let Some(shm) = self.link.unwrapped_shm().filter(|_| reads_plainly) else {
            return Express::Declined;
        };
        match shm.peek() {
            Ok(next) => Header::parse_plain_data(&next.head, next.len)
                .map_or(Express::Declined, |header| Express::Found(header.payload_len as usize)),
            Err(true) => Express::Empty(shm.awaited(false)),
            Err(false) => Express::Declined,
        }
    }

    /// After [`read_express`](Self::read_express), whether the next read will not wait, where that
    /// is cheap to tell. A message that turns out to be bad gives that read an error.
    #[inline(always)]
    pub(crate) fn has_backlog(&mut self) -> bool {
        let next = self.link.unwrapped_shm().and_then(|shm| shm.backlog());
        next.is_some_and(|(start, len)| start == [Mid::DATA.0, 0] && len > BSDH_LEN)
    }

    /// With `just_one`, it does not look for a second message.
    #[inline(always)]
    pub(crate) fn read_express(&mut self, into: &mut [u8], just_one: bool) -> Express {
        if !self.reads_plainly() {
            return Express::Declined;
        }
        let (mut filled, is_drained) = self.take_plain(into, just_one);
        if filled == 0 {
            return match self.link.unwrapped_shm() {
                Some(shm) if is_drained => {
                    shm.flush();
                    Express::Empty(shm.awaited(false))
                }
                _ => Express::Declined,
            };
        }
        if !is_drained && filled < into.len() {
            filled += self.read_more(&mut into[filled..]);
        }
        if self.state.protocol.update_due(self.receiver(), false, &StandardRule) {
            self.transmit_all();
        }
        self.link.flush();
        Express::Found(filled)
    }

    /// Copies out plain Data messages that fit whole, while nothing is unread. Returns the bytes,
    /// and whether it stopped because no message was left.
    #[inline(always)]
    pub(super) fn take_plain(&mut self, into: &mut [u8], just_one: bool) -> (usize, bool) {
        let Some(shm) = self.link.unwrapped_shm() else { return (0, false) };
        let (state, mut filled) = (&mut self.state, 0);
        while filled < into.len() {
            let next = match shm.peek() {
                Ok(next) => next,
                Err(is_drained) => return (filled, is_drained),
            };
            let Some(header) = Header::parse_plain_data(&next.head, next.len) else { break };
            let Some(place) = into[filled..].get_mut(..header.payload_len as usize) else { break };
            if !state.protocol.handle_plain_data(&header) {
                break;
            }
            shm.take_peeked(next, place);
            filled += place.len();
            state.stats.messages_received.count(Mid::DATA);
            state.stats.received.bcopy += place.len() as u64;
            if just_one && place.len() < 1024 {
                return (filled, true);
            }
        }
        (filled, false)
    }
}
