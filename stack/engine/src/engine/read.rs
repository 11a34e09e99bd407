//! Giving received bytes to the reader.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;

use sdp_fabric::{Fault, Link};
use sdp_proto::wire::Mid;

use super::{Engine, Failure, PROMISED_BUFFERING, would_block};

/// Fewer messages than this cannot fill the sender's queue before the promised bytes are in it.
const MANY_MESSAGES: u32 = 1024;

/// Payload that is still in its receive buffers.
#[derive(Clone, Copy, Default)]
pub(super) struct Unread {
    len: usize,
    messages: u32,
    /// The unread part of the oldest message. It is empty until that message has been opened.
    start: usize,
    end: usize,
    /// The application has said that it will read no more.
    pub shut: bool,
    /// How many of the bytes that are read their sender may still want.
    withheld: u32,
}

impl Unread {
    pub fn in_buffers(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn keep(&mut self, payload: Range<usize>) {
        self.len += payload.len();
        self.messages += 1;
        if self.messages == 1 {
            (self.start, self.end) = (payload.start, payload.end);
        }
    }
}

/// How a read was called.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    /// The caller can lend its buffer and wait, if the next bytes have to be fetched.
    pub may_lend: bool,
    /// The caller has been waiting, so a second message is unlikely. Looking for one would cost a
    /// cache miss on the way to the reply.
    pub just_woke: bool,
}

impl Engine {
    /// Takes what has arrived. Zero is the end of the stream.
    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_as(into, Reading::default())
    }

    /// As [`read`](Self::read), for a caller that will [`lend_sink`](Self::lend_sink) whenever this
    /// gives `WouldBlock` and [`wants_sink`](Self::wants_sink).
    pub fn read_or_lend(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_as(into, Reading { may_lend: true, just_woke: false })
    }

    /// Continues a read into another buffer, if that needs no wait and crosses no urgent mark.
    #[inline(never)]
    #[doc(hidden)]
    pub fn read_more(&mut self, into: &mut [u8]) -> usize {
        self.progress_towards(crate::Readiness::READ);
        if self.at_mark() || self.unread_len() == 0 { 0 } else { self.read(into).unwrap_or(0) }
    }

    #[inline(always)]
    pub(super) fn read_as(&mut self, into: &mut [u8], how: Reading) -> io::Result<usize> {
        if (!self.incoming.is_empty() || self.should_pool(how))
            && let Some(outcome) = self.read_pooled(into, true)
        {
            return outcome;
        }
        let mut filled = 0;
        let mut budget = self.arrival_budget();
        while filled < into.len() {
            if self.state.unread.len > 0 || !self.spilled.is_empty() {
                if filled > 0 && self.state.urgent.is_marked() && self.at_mark() {
                    break;
                }
                let len = self.take_unread(&mut into[filled..]);
                filled += len;
                if how.just_woke && len < 1024 && filled > 0 && self.state.unread.len == 0 {
                    break;
                }
            } else if self.state.protocol.sink.source_offer().is_some()
                && self.state.failure.is_none()
            {
                match self.read_offer(&mut into[filled..], how, filled == 0) {
                    0 if self.wants_sink() => break,
                    len => filled += len,
                }
            } else if self.state.failure.is_none()
                && !self.state.closing.abandoned
                && let (len @ 1.., is_drained) = self.take_fast(&mut into[filled..], how.just_woke)
            {
                filled += len;
                self.state.changed = true;
                if is_drained {
                    break;
                }
            } else if budget > 0 && self.take_arrival() {
                budget -= 1;
            } else {
                break;
            }
        }
        self.transmit();
        if filled > 0 || into.is_empty() { Ok(filled) } else { self.nothing_to_read() }
    }

    #[inline(always)]
    pub(super) fn nothing_to_read(&mut self) -> io::Result<usize> {
        let state = &mut self.state;
        match state.failure {
            _ if state.protocol.sink.is_ended() && !state.closing.cut_short => Ok(0),
            Some(failure) => {
                state.failure_reported = true;
                Err(failure.into())
            }
            None if state.unread.shut && state.protocol.sink.source_offer().is_none() => Ok(0),
            None => Err(would_block()),
        }
    }

    /// Takes from the spill buffer or from one message, and stops at the urgent mark. It takes nothing only
    /// if it skipped the urgent byte or the connection broke.
    #[inline(always)]
    fn take_unread(&mut self, into: &mut [u8]) -> usize {
        if self.state.urgent.is_marked() {
            return self.take_around_mark(into);
        }
        self.take_bytes(into)
    }

    /// As [`take_unread`](Self::take_unread), into memory that the peer may be using.
    ///
    /// # Safety
    /// The memory is valid for writing.
    pub(super) unsafe fn take_unread_raw(&mut self, into: NonNull<[u8]>) -> usize {
        let start = into.cast::<u8>();
        if self.spilled.is_empty() && !self.state.urgent.is_marked() {
            return self.take_from_message_by(into.len(), |link, offset, len| {
                // SAFETY: the caller vouches for the memory, and `len` is within it.
                unsafe { link.copy_oldest_raw(offset, NonNull::slice_from_raw_parts(start, len)) }
            });
        }
        let mut piece = [0; 4096];
        let len = self.take_unread(&mut piece[..into.len().min(4096)]);
        // SAFETY: as above.
        unsafe { start.as_ptr().copy_from_nonoverlapping(piece.as_ptr(), len) };
        len
    }

    #[inline(always)]
    pub(super) fn take_bytes(&mut self, into: &mut [u8]) -> usize {
        if self.spilled.is_empty() { self.take_from_message(into) } else { self.take_spilled(into) }
    }

    #[inline(never)]
    fn take_spilled(&mut self, into: &mut [u8]) -> usize {
        let len = io::Read::read(&mut self.spilled, into).unwrap_or(0);
        if self.spilled.is_empty() {
            self.spilled.shrink_to_fit();
            self.link.withhold_room(self.state.unread.withheld);
        }
        len
    }

    #[inline(always)]
    fn take_from_message(&mut self, into: &mut [u8]) -> usize {
        self.take_from_message_by(
            into.len(),
            #[inline(always)]
            |link, offset, len| link.copy_oldest(offset, &mut into[..len]),
        )
    }

    /// Gives `copy` the offset and the length of up to `most` unread bytes of the oldest message.
    #[inline(always)]
    fn take_from_message_by(
        &mut self,
        most: usize,
        copy: impl FnOnce(&mut Link, usize, usize),
    ) -> usize {
        if self.state.unread.start == self.state.unread.end && !self.open_oldest() {
            return 0;
        }
        let unread = &mut self.state.unread;
        let len = most.min(unread.end - unread.start);
        copy(&mut self.link, unread.start, len);
        unread.start += len;
        unread.len -= len;
        if unread.start == unread.end {
            unread.messages -= 1;
            self.link.release_oldest();
        }
        len
    }

    /// Finds the payload in the oldest message. In shared memory the peer may have changed it meanwhile.
    #[inline]
    fn open_oldest(&mut self) -> bool {
        let Unread { len: unread, messages, .. } = self.state.unread;
        let payload = self.link.open_oldest().and_then(|len| {
            let mut mid = [0];
            self.link.copy_oldest(0, &mut mid[..len.min(1)]);
            let payload = Mid(mid[0]).header_len()..len;
            let adds_up =
                if messages == 1 { payload.len() == unread } else { payload.len() < unread };
            let changed = Fault::Corrupt("a message changed after it had arrived");
            (adds_up && !payload.is_empty()).then_some(payload).ok_or(changed)
        });
        match payload {
            Ok(Range { start, end }) => {
                (self.state.unread.start, self.state.unread.end) = (start, end)
            }
            Err(fault) => self.lose_unread(fault),
        }
        self.state.unread.len > 0
    }

    pub(super) fn forget_unread(&mut self) {
        self.spilled.clear();
        self.forget_messages();
    }

    fn forget_messages(&mut self) {
        self.state.unread = Unread::default();
        self.state.urgent = Default::default();
        // Even a stream that the peer has ended is now cut short.
        self.state.closing.cut_short = true;
    }

    #[cold]
    fn lose_unread(&mut self, fault: Fault) {
        self.forget_messages();
        self.state.failure = None;
        self.fail(Failure::Fabric(fault));
    }

    /// Moves unread bytes out of their receive buffers until the spill buffer has `len`.
    pub(super) fn spill_up_to(&mut self, len: usize) {
        let mut piece = [0; 4096];
        while self.spilled.len() < len && self.state.unread.len > 0 {
            // The bytes are still unread, and their sender may want them back.
            self.link.withhold_room(self.state.unread.withheld.max(PROMISED_BUFFERING as u32));
            let limit = piece.len().min(len - self.spilled.len());
            let taken = self.take_from_message(&mut piece[..limit]);
            self.spilled.extend(&piece[..taken]);
        }
    }

    /// Leaves all further bytes within their sender's reach, as if unread. It so gets no more room.
    #[doc(hidden)]
    pub fn withhold_room(&mut self) {
        self.state.unread.withheld = u32::MAX;
        self.link.withhold_room(u32::MAX);
    }

    /// Frees receive buffers for a peer that may be stalled although little is unread.
    pub fn spill_receive_buffers(&mut self) {
        self.take_arrivals();
        let holds_many = self.state.unread.messages >= (self.state.capacity / 4).min(MANY_MESSAGES);
        if holds_many && self.unread_len() < 2 * PROMISED_BUFFERING {
            self.spill_up_to(PROMISED_BUFFERING);
        }
        self.transmit();
    }

    /// As [`read`](Self::read), but the bytes stay unread. It shows 256 KiB at most.
    pub fn peek(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !self.incoming.is_empty()
            && let Some(outcome) = self.read_pooled(into, false)
        {
            return outcome;
        }
        self.take_arrivals();
        let wanted = self.range_before_mark(into.len().min(PROMISED_BUFFERING));
        self.spill_up_to(wanted.end);
        if self.spilled.len() < wanted.end {
            self.refuse_offer(|fallbacks| &mut fallbacks.unsuitable_read);
        }
        self.transmit();
        let shown = self.spilled.iter().take(wanted.end).skip(wanted.start);
        let len = into.iter_mut().zip(shown).map(|(place, byte)| *place = *byte).count();
        if len > 0 || into.is_empty() { Ok(len) } else { self.nothing_to_read() }
    }

    /// Makes reads give zero, instead of waiting, when nothing is there.
    pub fn shutdown_read(&mut self) {
        self.state.unread.shut = true;
        self.state.changed = true;
    }

    /// Bytes in the spill buffer and the receive buffers.
    #[inline(always)]
    pub(super) fn buffered_len(&self) -> usize {
        self.spilled.len() + self.state.unread.len
    }

    pub(super) fn unread_len(&self) -> usize {
        self.buffered_len() + self.incoming_len()
    }

    pub(super) fn has_unread(&self) -> bool {
        self.unread_len() > 0 || self.state.protocol.sink.source_offer().is_some()
    }

    pub(super) fn is_readable(&self) -> bool {
        let state = &self.state;
        let over = state.failure.is_some() || state.protocol.sink.is_ended() || state.unread.shut;
        match self.incoming.front() {
            Some(oldest) => oldest.is_done() || (over && oldest.is_idle()),
            None => {
                over || self.buffered_len() > self.range_before_mark(1).start
                    || state.protocol.sink.source_offer().is_some()
            }
        }
    }
}
