//! The sending end of a data ring and a control ring.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::fence;

#[cfg(loom)]
use loom::sync::atomic::fence;

use super::bulk::{BULK_FROM, BulkCopier};
use super::layout::*;
use super::mapping::Mapping;
use crate::HEAD_LEN;

/// From this length a body starts on its own cache line, which makes both copies faster.
const ALIGNED_FROM: usize = 1024;

/// How far ahead lines are claimed for writing: in the small ring, and in the larger ones.
const REPLY_PREFETCH: usize = 384;
const STREAM_PREFETCH: usize = 4096;

/// The part of the next record that is claimed while a reply is awaited.
const MOST_CLAIMED: usize = 8 << 10;

/// The part of a large ring that a conversation uses before it tries to begin again at the start.
/// The model under loom has only a page of each ring.
const CONVERSATION_SPAN: u64 = if cfg!(loom) { 4 << 10 } else { 16 << 10 };

/// Long messages are up to twice as fast round the whole top ring as in lines that the reader has
/// just had. After this many bytes, that has been worth the ring's page faults.
const WHOLE_TOP_RING_AFTER: u64 = 4 * TOP_RING as u64;

/// The most that goes before a message in its record.
const MAX_START: usize = LINE;

#[derive(Clone, Copy, Debug)]
pub struct Outbox {
    side: Side,
    next: Cursor,
    number: u32,
    /// Records may be written up to here. The line at which they end must stay free for a mark.
    limit: u64,
    /// Where each level's ring was entered, up to the present one. A level that was skipped has the
    /// next one's.
    entered: [u64; RING_SIZES.len()],
    /// The most of a ring that may be unread.
    window: usize,
    control_sent: u32,
    /// The peer's progress, when last read.
    taken: (u64, u32),
    position_at_last_trim: u64,
    /// A reply restarts the rings if the next record would end beyond this.
    restart_beyond: u64,
    /// The bytes that the top ring has carried between restarts, since the last trim.
    carried_on_top: u64,
    /// The large rings may have pages.
    is_grown: bool,
    latest_size: usize,
    /// The number of the record that followed the peer's latest payload.
    number_after_reply: u32,
    bulk: BulkCopier,
}

#[inline(always)]
fn space_for(len: usize) -> usize {
    record_len(if len >= ALIGNED_FROM { MAX_START } else { 8 }, len) + LINE
}

impl Outbox {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            next: Cursor::start(side),
            number: 0,
            limit: RING_SIZES[0] as u64,
            entered: [0; RING_SIZES.len()],
            window: TOP_RING,
            control_sent: 0,
            taken: (0, 0),
            position_at_last_trim: 0,
            restart_beyond: u64::MAX,
            carried_on_top: 0,
            is_grown: false,
            latest_size: 0,
            number_after_reply: 0,
            bulk: BulkCopier::default(),
        }
    }

    pub fn is_grown(&self) -> bool {
        self.is_grown
    }

    pub fn can_grow(&self) -> bool {
        self.next.level < TOP_LEVEL
    }

    pub fn peer_progress_seen(&self) -> (u64, u32) {
        self.taken
    }

    /// Whether the mapping holds a message that this does not know of.
    pub fn is_behind(&self, mapping: &Mapping) -> bool {
        let slot = &mapping.control(self.side).slots[self.control_sent as usize % CONTROL_SLOTS];
        Mark(mapping.word(self.next.offset(0)).load(Relaxed)).is_ready_as(self.number)
            || Mark(slot.mark.load(Relaxed)).is_ready_as(self.control_sent)
    }

    /// The peer reports room in steps, and a window must hold one and the longest records.
    pub fn set_window(&mut self, window: usize) {
        self.window = window.max(TOP_RING / 4 + MAX_RECORD);
        // The next caller works out its room anew.
        self.limit = 0;
    }

    /// Nothing more will be sent.
    pub fn stop(&mut self) {
        (self.limit, self.restart_beyond) = (0, u64::MAX);
    }

    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        len <= MAX_RECORD && self.next.position + space_for(len) as u64 <= self.limit
    }

    fn refresh(&mut self, mapping: &Mapping) {
        let taken = &mapping.control(self.side.other()).taken.0;
        self.taken = (taken.ring.load(Acquire), taken.control.load(Acquire));
    }

    fn free_end(&self) -> u64 {
        self.taken.0.clamp(self.entered[self.next.level], self.next.position)
            + self.next.ring_size().min(self.window) as u64
    }

    /// Looks at the peer's progress, and wraps or grows. Returns the length that now fits, or zero.
    pub fn make_room(&mut self, mapping: &Mapping, wanted: usize) -> usize {
        let len = wanted.min(MAX_RECORD);
        let space = space_for(len);
        self.refresh(mapping);
        let lap_end = self.next.position + self.next.left_in_lap() as u64;
        let suits = |level: usize| space <= RING_SIZES[level] / 2;
        let level = self.next.level;
        if suits(level) && self.next.position + space as u64 <= lap_end.min(self.free_end()) {
        } else if suits(level) && lap_end + space as u64 <= self.free_end() {
            self.jump(mapping, level);
        } else if let Some(larger) = (level + 1..=TOP_LEVEL).find(|&level| suits(level)) {
            self.jump(mapping, larger);
            let stays = larger == TOP_LEVEL && self.carried_on_top >= WHOLE_TOP_RING_AFTER;
            self.restart_beyond =
                if stays { u64::MAX } else { self.next.position + CONVERSATION_SPAN };
            self.is_grown = true;
        } else {
            return 0;
        }
        self.limit = self.free_end().min(self.next.position + self.next.left_in_lap() as u64);
        len
    }

    fn jump(&mut self, mapping: &Mapping, level: usize) {
        let target = self.next.jumped(self.side, level);
        self.entered[self.next.level + 1..level + 1].fill(target.position);
        self.publish(mapping, Mark::jump(self.number, level), target);
    }

    /// Marks the record at the cursor as ready, and moves on to `following`.
    #[inline(always)]
    fn publish(&mut self, mapping: &Mapping, mark: Mark, following: Cursor) {
        let here = self.next.offset(0);
        (self.next, self.number) = (following, self.number.wrapping_add(1));
        self.unmark_next(mapping);
        mapping.word(here).store(mark.0, Release);
    }

    /// Old payload could look like the next mark. Testing is cheaper than always clearing, which
    /// would take the line from the peer's cache twice.
    #[inline(always)]
    fn unmark_next(&self, mapping: &Mapping) {
        let word = mapping.word(self.next.offset(0));
        if Mark(word.load(Relaxed)).is_ready_as(self.number) {
            word.store(0, Relaxed);
        }
    }

    /// There is room for the message.
    ///
    /// # Safety
    /// `body` is valid for reading.
    #[inline(always)]
    pub unsafe fn send(&mut self, mapping: &Mapping, head: &[u8], body: NonNull<[u8]>) {
        let len = head.len() + body.len();
        let start = if len >= ALIGNED_FROM { (MAX_START - head.len()) & !7 } else { 8 };
        let (offset, size) = (self.next.offset(0) + start, record_len(start, len));
        // The peer may be polling the first line, so that is written last, in one burst.
        // SAFETY: the caller vouches for `body`.
        unsafe {
            if body.len() >= BULK_FROM {
                self.bulk.copy(mapping, offset + head.len(), body);
            } else {
                mapping.write_raw(offset + head.len(), body);
            }
        }
        mapping.write(offset, head);
        self.latest_size = size;
        let mut following = self.next;
        following.position += size as u64;
        self.publish(mapping, Mark::message(self.number, start, len), following);
        let distance = if self.next.level > 0 { STREAM_PREFETCH } else { REPLY_PREFETCH };
        if size <= distance.min(BULK_FROM) {
            let mut ahead = distance - size;
            while ahead < distance {
                ahead += LINE;
                mapping.prefetch_for_write(self.next.offset(ahead));
            }
        }
    }

    /// Takes the lines for another record like the last from the peer's cache. A prefetch will not
    /// do, since it leaves alone a line that both caches have.
    #[inline(always)]
    pub fn claim_next(&self, mapping: &Mapping) {
        let mut ahead = 0;
        while ahead < self.latest_size.min(MOST_CLAIMED)
            && self.next.position + (ahead as u64) < self.limit
        {
            mapping.word(self.next.offset(ahead)).store(0, Relaxed);
            ahead += LINE;
        }
    }

    fn control_slot<'a>(&mut self, mapping: &'a Mapping) -> Option<&'a ControlSlot> {
        let is_full =
            |this: &Self| this.control_sent.wrapping_sub(this.taken.1) as usize >= CONTROL_SLOTS;
        if is_full(self) {
            self.refresh(mapping);
        }
        let slot = &mapping.control(self.side).slots[self.control_sent as usize % CONTROL_SLOTS];
        (!is_full(self)).then_some(slot)
    }

    fn publish_control(&mut self, slot: &ControlSlot, mark: Mark) {
        slot.before.store(self.number, Relaxed);
        slot.mark.store(mark.0, Release);
        self.control_sent = self.control_sent.wrapping_add(1);
    }

    pub fn send_control(&mut self, mapping: &Mapping, message: &[u8]) -> bool {
        let Some(slot) = self.control_slot(mapping) else { return false };
        let mut padded = [0; HEAD_LEN];
        padded[..message.len()].copy_from_slice(message);
        for (word, bytes) in slot.message.iter().zip(padded.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        self.publish_control(slot, Mark::message(self.control_sent, 0, message.len()));
        true
    }

    /// Shows each message whose room the peer has not given back, oldest first. The peer may have
    /// changed any of it, and so may get any bytes shown, but no more than the rings hold.
    pub fn visit_unread(&mut self, mapping: &Mapping, visit: &mut dyn FnMut(&[u8])) {
        self.refresh(mapping);
        let start = self.taken.0.clamp(self.entered[0], self.next.position);
        let level = self.entered[1..self.next.level + 1].iter().filter(|at| **at <= start).count();
        let mut cursor = Cursor::start(self.side).jumped(self.side, level);
        cursor.position = start.next_multiple_of(LINE as u64);
        let mut message = Vec::new();
        while cursor.position < self.next.position {
            let mark = Mark(mapping.word(cursor.offset(0)).load(Relaxed));
            let size = record_len(mark.start(), mark.len());
            if mark.is_jump() && (cursor.level..=self.next.level).contains(&mark.len()) {
                cursor = cursor.jumped(self.side, mark.len());
            } else if mark.is_jump() || size >= cursor.left_in_lap() || mark.len() > MAX_RECORD {
                return;
            } else {
                message.resize(mark.len(), 0);
                mapping.read(cursor.offset(0) + mark.start(), &mut message);
                visit(&message);
                cursor.position += size as u64;
            }
        }
    }

    /// The peer has sent payload. In a conversation it has then read all of ours, so the next
    /// messages can use the same pages again, and the rest of the large rings is never touched.
    #[inline(always)]
    pub fn note_reply(&mut self, mapping: &Mapping) {
        if self.is_at_end_of_span() {
            self.restart(mapping);
        }
        self.number_after_reply = self.number;
    }

    #[inline(always)]
    fn is_at_end_of_span(&self) -> bool {
        self.next.position + self.latest_size as u64 > self.restart_beyond
    }

    /// Call after a Send. Where the ends take turns with single records, it begins the ring's next lap
    /// while the peer is busy. A restart would delay the next record, whose lines are not claimed.
    #[inline(always)]
    pub fn wrap_between_turns(&mut self, mapping: &Mapping) {
        if self.is_at_end_of_span() && self.number == self.number_after_reply.wrapping_add(1) {
            self.wrap_early(mapping);
        }
    }

    #[inline(never)]
    fn wrap_early(&mut self, mapping: &Mapping) {
        self.refresh(mapping);
        let lap_end = self.next.position + self.next.left_in_lap() as u64;
        if self.next.level < TOP_LEVEL
            && lap_end + (self.latest_size + LINE) as u64 <= self.free_end()
        {
            self.jump(mapping, self.next.level);
            (self.limit, self.restart_beyond) = (self.free_end(), lap_end + CONVERSATION_SPAN);
        }
    }

    /// Returns to the small ring, if the peer has taken everything. True if it is there.
    #[inline(never)]
    fn restart(&mut self, mapping: &Mapping) -> bool {
        if self.next.level == 0 {
            return true;
        }
        self.refresh(mapping);
        let is_empty = self.taken.0 == self.next.position;
        let Some(slot) = self.control_slot(mapping).filter(|_| is_empty) else {
            let later = self.next.position + self.latest_size as u64 + CONVERSATION_SPAN;
            self.restart_beyond = self.restart_beyond.max(later);
            return false;
        };
        if self.next.level == TOP_LEVEL {
            self.carried_on_top += self.next.position - self.entered[TOP_LEVEL];
        }
        self.next = self.next.jumped(self.side, 0);
        (self.entered[0], self.restart_beyond) = (self.next.position, u64::MAX);
        self.limit = self.free_end();
        self.unmark_next(mapping);
        self.publish_control(slot, Mark::jump(self.control_sent, 0));
        // The peer still polls its place in the large ring, where later payload could look like a
        // mark. It must see the slot by then, even if that payload goes past the cache.
        fence(SeqCst);
        true
    }

    /// Whether the ring has begun a new lap since the last [`trim`](Self::trim), and has no record in
    /// it. An idle reader does not follow that jump by itself, and so the ring never looks empty.
    pub fn ends_with_new_jump(&self) -> bool {
        self.next.level > 0
            && self.next.left_in_lap() == self.next.ring_size()
            && self.next.position != self.position_at_last_trim
    }

    /// Returns to the small ring and frees the large ones, if the peer has taken everything and
    /// nothing was sent since the last call. Only their writer frees them, so nothing races.
    pub fn trim(&mut self, mapping: &Mapping) {
        let idle_since = std::mem::replace(&mut self.position_at_last_trim, self.next.position);
        if self.is_grown && idle_since == self.next.position && self.restart(mapping) {
            (self.is_grown, self.carried_on_top) = (false, 0);
            // If this fails, the pages merely stay.
            let _ = mapping.discard(self.side.large_rings());
        }
    }
}
