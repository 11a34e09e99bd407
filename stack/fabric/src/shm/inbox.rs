//! The receiving end of a data ring and a control ring. Nothing that it reads is trusted.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::bulk::BULK_FROM;
use super::layout::*;
use super::mapping::Mapping;
use crate::queue_pair::PEEKED_LEN;
use crate::{Arrival, Fault, HEAD_LEN, Head, Peeked};

/// An honest sender's unread records span less, even across a change of level.
const MAX_SPAN: u64 = 4 * TOP_RING as u64;

/// An honest sender jumps only on its way to a record.
const MAX_JUMPS: u32 = 4;

/// The sender hears of room after this share of a ring, so that neither pays for each record.
const REPORTS_PER_LAP: usize = 8;

/// A record that has been checked to lie inside its ring.
#[derive(Clone, Copy, Debug, Default)]
struct Record {
    message: usize,
    len: usize,
    size: usize,
}

impl Record {
    #[inline(always)]
    fn at(cursor: &Cursor, mark: Mark) -> Result<Self, Fault> {
        let size = record_len(mark.start(), mark.len());
        if size >= cursor.left_in_lap() {
            return Err(Fault::Corrupt("a record runs past the end of its ring"));
        }
        Ok(Self { message: cursor.offset(0) + mark.start(), len: mark.len(), size })
    }
}

const EVICTION_BATCH: usize = 8 << 10;

/// After this many bytes without a wait, the reader is taken to be the slower end.
const BEHIND_AFTER: u64 = 64 << 10;
const READ_AHEAD: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Inbox {
    /// The sending side.
    peer: Side,
    next: Cursor,
    number: u32,
    control_taken: u32,
    /// Where the newest message's mark is, unless it came by the control ring.
    newest: Option<usize>,
    kept: u32,
    oldest: Cursor,
    opened: Record,
    published: u64,
    announced: u64,
    announced_level: usize,
    /// How much room may go unreported, beyond what always may.
    withheld: u32,
    /// The offsets of small records that were taken in a row, and not yet evicted.
    run: (usize, usize),
    /// Where the reader last found nothing to take.
    caught_up: u64,
    /// The sender may be waiting for room that has been made.
    pub made_room: bool,
}

impl Inbox {
    pub fn new(peer: Side) -> Self {
        Self {
            peer,
            next: Cursor::start(peer),
            number: 0,
            control_taken: 0,
            newest: None,
            kept: 0,
            oldest: Cursor::start(peer),
            opened: Record::default(),
            published: 0,
            announced: 0,
            announced_level: 0,
            withheld: 0,
            run: (0, 0),
            caught_up: 0,
            made_room: false,
        }
    }

    #[inline(always)]
    pub fn kept(&self) -> u32 {
        self.kept
    }

    /// Whether the sender has been told of room that this does not know of.
    pub fn is_behind(&self, mapping: &Mapping) -> bool {
        let taken = &mapping.control(self.peer.other()).taken.0;
        taken.ring.load(Relaxed) != self.published
            || taken.control.load(Relaxed).wrapping_sub(self.control_taken).cast_signed() > 0
    }

    /// The place and number of the next ring record, and those of the next control slot.
    #[inline(always)]
    pub fn awaited(&self) -> ((usize, u32), (usize, u32)) {
        let slot = self.control_taken as usize % CONTROL_SLOTS;
        ((self.next.offset(0), self.number), (slot, self.control_taken))
    }

    #[inline(always)]
    fn control_slot<'a>(&self, mapping: &'a Mapping) -> Option<(&'a ControlSlot, Mark)> {
        let slot = &mapping.control(self.peer).slots[self.control_taken as usize % CONTROL_SLOTS];
        let mark = Mark(slot.mark.load(Acquire));
        mark.is_ready_as(self.control_taken).then_some((slot, mark))
    }

    #[inline(always)]
    fn ring_mark(&self, mapping: &Mapping) -> Option<Mark> {
        let mark = Mark(mapping.word(self.next.offset(0)).load(Acquire));
        mark.is_ready_as(self.number).then_some(mark)
    }

    #[inline(always)]
    pub fn poll(&mut self, mapping: &Mapping, head: &mut Head) -> Result<Option<Arrival>, Fault> {
        // The control ring is tested before the data ring so as not to touch a page that the sender
        // has freed, and after it because a record must not overtake a control message.
        if self.control_slot(mapping).is_none() {
            let Some(mark) = self.ring_mark(mapping) else { return Ok(None) };
            if !mark.is_jump() && self.control_slot(mapping).is_none() {
                return self.take_record(mapping, mark, head).map(Some);
            }
        }
        self.poll_in_order(mapping, head)
    }

    /// The next record, while none is kept. Otherwise, whether nothing at all has arrived.
    #[inline(always)]
    pub fn peek(&mut self, mapping: &Mapping) -> Result<Peeked, bool> {
        if self.control_slot(mapping).is_some() {
            return Err(false);
        }
        let Some(mut mark) = self.ring_mark(mapping) else {
            self.caught_up = self.next.position;
            return Err(true);
        };
        if self.control_slot(mapping).is_some() {
            return Err(false);
        }
        if mark.is_jump() {
            mark = self.peek_past_jump(mapping, mark)?;
        }
        let record = Record::at(&self.next, mark).map_err(|_| false)?;
        let mut head = [0; PEEKED_LEN];
        mapping.read_head(record.message, &mut head);
        Ok(Peeked { head, len: record.len, place: (record.message, record.size) })
    }

    #[inline(never)]
    fn peek_past_jump(&mut self, mapping: &Mapping, jump: Mark) -> Result<Mark, bool> {
        self.follow(jump).map_err(|_| false)?;
        let mark = self.ring_mark(mapping);
        if self.control_slot(mapping).is_some() || mark.is_some_and(Mark::is_jump) {
            Err(false)
        } else {
            mark.ok_or(true)
        }
    }

    fn follow(&mut self, jump: Mark) -> Result<(), Fault> {
        self.next = self.jumped(&self.next, jump)?;
        self.number = self.number.wrapping_add(1);
        if self.kept == 0 {
            self.oldest = self.next;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn take_peeked(
        &mut self,
        mapping: &Mapping,
        Peeked { len, place: (message, size), .. }: Peeked,
        rest: &mut [u8],
    ) {
        let record = Record { message, len, size };
        debug_assert!(self.kept == 0 && PEEKED_LEN + rest.len() == record.len);
        mapping.read(record.message + PEEKED_LEN, rest);
        if self.next.level > 0 && record.len < BULK_FROM {
            // The first helps this end, and the second helps the sender. Each costs the other end.
            if self.is_the_slower_end() {
                self.read_ahead(mapping, record);
            } else {
                self.evict_behind(mapping, record);
            }
        }
        self.next.position += record.size as u64;
        self.number = self.number.wrapping_add(1);
        self.oldest.position = self.next.position;
        self.report_progress(mapping);
    }

    #[inline(always)]
    fn is_the_slower_end(&self) -> bool {
        self.next.position - self.caught_up >= BEHIND_AFTER
    }

    /// The mark of a waiting record. Close behind the sender there is no look, which would cost both.
    #[inline(always)]
    pub fn waiting_mark(&self, mapping: &Mapping) -> Option<Mark> {
        if self.is_the_slower_end() { self.ring_mark(mapping) } else { None }
    }

    #[inline(always)]
    fn read_ahead(&self, mapping: &Mapping, record: Record) {
        // At the end of a lap this runs past the ring, which a prefetch may do.
        let start = self.next.offset(READ_AHEAD);
        let mut line = start;
        while line < start + record.size {
            mapping.prefetch(line);
            line += LINE;
        }
    }

    /// Evicts in batches, because the next atomic operation waits for it.
    #[inline(always)]
    fn evict_behind(&mut self, mapping: &Mapping, record: Record) {
        let offset = self.next.offset(0);
        if offset != self.run.1 {
            self.run.0 = offset;
        }
        self.run.1 = offset + record.size;
        if self.run.1 - self.run.0 >= EVICTION_BATCH {
            mapping.evict(self.run.0..self.run.1);
            self.run.0 = self.run.1;
        }
    }

    /// This end has sent something. In a conversation, eviction would only delay the reply.
    #[inline(always)]
    pub fn end_run(&mut self) {
        self.caught_up = self.next.position;
        self.run.0 = self.run.1;
    }

    #[inline(never)]
    fn poll_in_order(
        &mut self,
        mapping: &Mapping,
        head: &mut Head,
    ) -> Result<Option<Arrival>, Fault> {
        for _ in 0..=MAX_JUMPS {
            let number = self.number;
            let is_next = |(slot, _): &(&ControlSlot, Mark)| slot.before.load(Relaxed) == number;
            let early = self.control_slot(mapping);
            let record =
                if early.as_ref().is_some_and(is_next) { None } else { self.ring_mark(mapping) };
            match (self.control_slot(mapping).filter(is_next), record) {
                (Some((slot, mark)), _) => {
                    if let Some(arrival) = self.take_control(mapping, slot, mark, head)? {
                        return Ok(Some(arrival));
                    }
                }
                (None, Some(mark)) if mark.is_jump() => self.follow(mark)?,
                (None, Some(mark)) => return self.take_record(mapping, mark, head).map(Some),
                (None, None) if early.is_none() => return Ok(None),
                (None, None) => return Err(Fault::Corrupt("a control message follows no record")),
            }
        }
        Err(Fault::Corrupt("the ring has jumps and no records"))
    }

    fn jumped(&self, cursor: &Cursor, mark: Mark) -> Result<Cursor, Fault> {
        if !(cursor.level..=TOP_LEVEL).contains(&mark.len()) {
            return Err(Fault::Corrupt("a jump names no ring"));
        }
        Ok(cursor.jumped(self.peer, mark.len()))
    }

    #[inline(always)]
    fn take_record(
        &mut self,
        mapping: &Mapping,
        mark: Mark,
        head: &mut Head,
    ) -> Result<Arrival, Fault> {
        let record = Record::at(&self.next, mark)?;
        mapping.read_head(record.message, head);
        if self.kept == 0 {
            self.opened = record;
        } else if self.next.position.wrapping_sub(self.oldest.position) > MAX_SPAN {
            return Err(Fault::Corrupt("the sender overran unread records"));
        }
        self.newest = Some(self.next.offset(0));
        self.next.position += record.size as u64;
        self.number = self.number.wrapping_add(1);
        self.kept += 1;
        Ok(Arrival { len: record.len, brief: false })
    }

    /// `None` if the slot held a restart instead of a message.
    fn take_control(
        &mut self,
        mapping: &Mapping,
        slot: &ControlSlot,
        mark: Mark,
        head: &mut Head,
    ) -> Result<Option<Arrival>, Fault> {
        if mark.len() > HEAD_LEN || (mark.is_jump() && (self.kept > 0 || self.next.level == 0)) {
            return Err(Fault::Corrupt("a control slot makes no sense"));
        }
        for (bytes, word) in head.as_chunks_mut().0.iter_mut().zip(&slot.message) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        self.control_taken = self.control_taken.wrapping_add(1);
        // A full control ring holds several reports' worth, so its sender always gets one.
        if self.control_taken.is_multiple_of(CONTROL_SLOTS as u32 / 4) {
            mapping.control(self.peer.other()).taken.0.control.store(self.control_taken, Release);
            self.made_room = true;
        }
        self.newest = None;
        if mark.is_jump() {
            self.next = self.next.jumped(self.peer, 0);
            self.oldest = self.next;
            return Ok(None);
        }
        Ok(Some(Arrival { len: mark.len(), brief: true }))
    }

    pub fn discard_newest(&mut self, mapping: &Mapping) {
        let Some(mark) = self.newest.take() else { return };
        if self.kept == 1 {
            self.release_oldest(mapping);
        } else {
            // Its space is freed when the records before it are.
            mapping.word(mark).fetch_or(Mark::DISCARDED, Relaxed);
            self.kept -= 1;
        }
    }

    #[inline]
    pub fn open_oldest(&mut self, mapping: &Mapping) -> Result<usize, Fault> {
        while self.oldest.position < self.next.position {
            let mark = Mark(mapping.word(self.oldest.offset(0)).load(Relaxed));
            if mark.is_jump() {
                self.oldest = self.jumped(&self.oldest, mark)?;
                continue;
            }
            self.opened = Record::at(&self.oldest, mark)?;
            if mark.0 & Mark::DISCARDED == 0 {
                return Ok(self.opened.len);
            }
            self.oldest.position += self.opened.size as u64;
        }
        Err(Fault::Corrupt("a record changed after it had arrived"))
    }

    /// # Safety
    /// `into` is valid for writing.
    #[inline(always)]
    pub unsafe fn copy_oldest(&self, mapping: &Mapping, offset: usize, into: NonNull<[u8]>) {
        debug_assert!(offset + into.len() <= self.opened.len);
        // SAFETY: the caller's promise is the same.
        unsafe { mapping.read_raw(self.opened.message + offset, into) };
    }

    #[inline(always)]
    pub fn release_oldest(&mut self, mapping: &Mapping) {
        self.kept -= 1;
        if self.kept == 0 {
            self.oldest = self.next;
        } else {
            self.oldest.position += self.opened.size as u64;
        }
        self.report_progress(mapping);
    }

    #[inline(always)]
    fn report_progress(&mut self, mapping: &Mapping) {
        let unannounced = self.oldest.position.wrapping_sub(self.announced);
        if unannounced >= (self.oldest.ring_size() / REPORTS_PER_LAP) as u64
            && (self.withheld == 0 || self.has_withheld_enough())
        {
            self.publish(mapping);
            (self.announced, self.announced_level) = (self.oldest.position, self.oldest.level);
            // Below the top level a sender grows instead of waiting.
            self.made_room |= self.oldest.level == TOP_LEVEL;
        }
    }

    pub fn withhold_room(&mut self, mapping: &Mapping, len: u32) {
        self.withheld = len;
        self.report_progress(mapping);
    }

    #[cold]
    fn has_withheld_enough(&self) -> bool {
        let Cursor { position, level, .. } = self.oldest;
        let unannounced = match self.announced_level {
            TOP_LEVEL => position.wrapping_sub(self.announced),
            _ => position % TOP_RING as u64,
        };
        level == TOP_LEVEL
            && unannounced >= (TOP_RING / REPORTS_PER_LAP) as u64 + u64::from(self.withheld)
    }

    #[inline(always)]
    fn publish(&mut self, mapping: &Mapping) {
        self.published = self.oldest.position;
        mapping.control(self.peer.other()).taken.0.ring.store(self.published, Release);
    }

    /// Lets the sender see that a large ring is empty, so that it can free it.
    #[inline(always)]
    pub fn publish_if_empty(&mut self, mapping: &Mapping) {
        if self.kept == 0
            && self.oldest.level > 0
            && self.published != self.oldest.position
            && self.withheld == 0
            // A sender that waits for room is reading that line, so each store would be a miss.
            && self.waiting_mark(mapping).is_none()
        {
            self.publish(mapping);
        }
    }
}
