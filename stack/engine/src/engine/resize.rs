//! Growing a connection's receive buffers once it has earned them.

use sdp_proto::wire::BSDH_LEN;

use super::Engine;
use super::tuning::FULL_BUFFER;
use crate::Profile;

/// Full messages that a source sends before it asks for larger buffers.
const EARNED_AFTER: u32 = 16;

/// After a refusal it asks again, in case memory has been freed, but seldom.
const ASK_AGAIN_AFTER: u32 = 16 << 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Resize {
    full_messages: u32,
    /// The size that was agreed to. The answer waits until every smaller buffer is used up.
    agreed: Option<u32>,
}

impl Resize {
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.agreed.is_some()
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn count_towards_resize(&mut self, payload_len: usize) {
        let send_size = self.state.protocol.source.send_size();
        if send_size < FULL_BUFFER && 2 * payload_len >= send_size as usize {
            self.ask_for_larger_buffers();
        }
    }

    #[cold]
    fn ask_for_larger_buffers(&mut self) {
        let count = &mut self.state.resize.full_messages;
        *count = (*count + 1) % ASK_AGAIN_AFTER;
        if *count == EARNED_AFTER {
            self.state.protocol.source.request_size(FULL_BUFFER);
            self.send_owed_controls();
        }
    }

    pub(super) fn grow_buffers(&mut self, wanted: u32) {
        let (count, size) = self.buffers();
        let tuning = &self.state.tuning;
        // Data that crosses a SinkAvail must fit its buffer.
        let most = tuning
            .max_buffer_size
            .min(self.shortest_advertised_sink().saturating_add(BSDH_LEN as u32));
        let (most_count, most_size) = (tuning.max_buffer_count, wanted.min(most));
        let mut offers = [1, 2, 4]
            .into_iter()
            .map(|share| ((most_count / share).max(count), (most_size / share).max(size)));
        let grown = offers.find(|&offer| {
            offer == (count, size) || self.link.grow_receives(offer.0, offer.1).is_ok()
        });
        let (count, size) = grown.unwrap_or((count, size));
        self.state.capacity = count;
        self.state.resize.agreed = Some(size);
    }

    pub(super) fn answer_resize(&mut self) {
        if let Some(size) =
            self.state.resize.agreed.take_if(|size| self.link.receive_size() >= *size)
        {
            // The kernel driver reads the answer as a payload size.
            let header =
                if self.state.tuning.profile == Profile::Legacy { BSDH_LEN as u32 } else { 0 };
            self.state.protocol.sink.answer_resize(size - header);
        }
    }

    /// The most payload that one message may bring, now or after a pending answer.
    pub(super) fn largest_payload(&self) -> usize {
        self.link.receive_size().max(self.state.resize.agreed.unwrap_or(0)) as usize - BSDH_LEN
    }
}
