//! Which bytes of the send ring are in use. Records are contiguous, and are freed in order.

/// Records start on a cache line, so that the adapter reads no more lines than it must.
const ALIGNMENT: usize = 64;

#[derive(Debug)]
pub(super) struct SendRing {
    capacity: usize,
    /// Where the next record goes, if it fits before the end.
    offset: usize,
    /// Bytes ever taken, padding included, and how many of them are free again.
    taken: u64,
    freed: u64,
}

impl SendRing {
    pub fn new(capacity: usize) -> Self {
        debug_assert_eq!(capacity % ALIGNMENT, 0);
        Self { capacity, offset: 0, taken: 0, freed: 0 }
    }

    /// Starts afresh in other memory. Marks from before stay harmless.
    pub fn move_to(&mut self, capacity: usize) {
        *self = Self { taken: self.taken, freed: self.taken, ..Self::new(capacity) };
    }

    /// The longest record that fits.
    #[inline]
    pub fn room(&self) -> usize {
        let free = self.capacity - (self.taken - self.freed) as usize;
        let before_end = self.capacity - self.offset;
        free.min(before_end).max(free.saturating_sub(before_end))
    }

    /// The offset of a new record, for which there must be room.
    #[inline]
    pub fn take(&mut self, len: usize) -> usize {
        assert!(len <= self.room(), "a Send for which no room was found");
        let len = len.next_multiple_of(ALIGNMENT);
        if len > self.capacity - self.offset {
            self.taken += (self.capacity - self.offset) as u64;
            self.offset = 0;
        }
        self.taken += len as u64;
        self.offset += len;
        self.offset - len
    }

    /// Stands for every record taken so far. The difference of two marks is the bytes between.
    #[inline]
    pub fn mark(&self) -> u64 {
        self.taken
    }

    #[inline]
    pub fn free_up_to(&mut self, mark: u64) {
        self.freed = self.freed.max(mark);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn records_never_overlap_and_a_half_empty_ring_has_room() {
        const CAPACITY: usize = 4096;
        let mut random = fastrand::Rng::with_seed(1);
        let mut ring = SendRing::new(CAPACITY);
        let mut live = VecDeque::<(std::ops::Range<usize>, u64)>::new();
        for _ in 0..50_000 {
            let len = random.usize(1..=CAPACITY / 2);
            if len <= ring.room() {
                let start = ring.take(len);
                assert!(start + len <= CAPACITY);
                assert!(live.iter().all(|(it, _)| it.end <= start || start + len <= it.start));
                live.push_back((start..start + len, ring.mark()));
            } else {
                let (_, mark) = live.pop_front().expect("an empty ring takes half its capacity");
                ring.free_up_to(mark);
                assert!(ring.mark() - mark > CAPACITY as u64 / 2 || ring.room() >= CAPACITY / 4);
            }
        }
    }

    #[test]
    fn marks_from_before_a_move_free_nothing() {
        let mut ring = SendRing::new(256);
        ring.take(100);
        let old = ring.mark();
        ring.move_to(1024);
        assert_eq!(ring.take(1024), 0);
        ring.free_up_to(old);
        assert_eq!(ring.room(), 0);
    }
}
