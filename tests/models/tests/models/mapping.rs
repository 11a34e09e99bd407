//! Stands in for the `shm` mapping, with the start of the connector's two smaller rings.
//!
//! Loom fails a copy to or from a line unless every conflicting access to that line happened before.

use std::array::from_fn;
use std::ops::Range;
use std::ptr::NonNull;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, Ordering};

use crate::layout::*;

/// How much of each ring exists.
const MODELLED: usize = RING_SIZES[0];

/// Only the first word of a line can be a mark, and so only that is ever polled.
pub struct Line {
    first_word: AtomicU64,
    bytes: UnsafeCell<[u8; LINE]>,
}

// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Line {}

impl Line {
    pub fn load(&self, order: Ordering) -> u64 {
        self.first_word.load(order)
    }

    pub fn store(&self, word: u64, order: Ordering) {
        self.change(|bytes| bytes[..8].copy_from_slice(&word.to_ne_bytes()));
        self.first_word.store(word, order);
    }

    pub fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.change(|_| ());
        self.first_word.fetch_or(bits, order)
    }

    fn change(&self, change: impl FnOnce(&mut [u8; LINE])) {
        // SAFETY: loom runs one thread at a time, and `change` calls nothing that would switch.
        self.bytes.with_mut(|bytes| change(unsafe { &mut *bytes }));
    }

    fn content(&self) -> [u8; LINE] {
        // SAFETY: as above.
        self.bytes.with(|bytes| unsafe { *bytes })
    }
}

pub struct Mapping {
    controls: [Control; 2],
    rings: [Vec<Line>; 2],
}

fn control() -> Control {
    Control {
        wake: Apart(Default::default()),
        taken: Apart(Taken { ring: 0.into(), control: 0.into() }),
        keys: Default::default(),
        slots: from_fn(|_| ControlSlot {
            mark: 0.into(),
            before: 0.into(),
            message: Default::default(),
        }),
        notes: Apart(Notes {
            close_record: 0.into(),
            bytes_consumed: 0.into(),
            has_answered: 0.into(),
            is_spare: 0.into(),
            bytes_due: 0.into(),
        }),
    }
}

/// Each line's part of `len` bytes at `offset`: where it starts, and which of the bytes it holds.
fn pieces(offset: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (offset / LINE..(offset + len).div_ceil(LINE)).filter(move |_| len > 0).map(move |line| {
        let (start, end) = (offset.max(line * LINE), (offset + len).min((line + 1) * LINE));
        (start, start - offset..end - offset)
    })
}

impl Mapping {
    pub fn new() -> Self {
        let line = |_| Line { first_word: 0.into(), bytes: UnsafeCell::new([0; LINE]) };
        let rings = from_fn(|_| (0..MODELLED / LINE).map(line).collect());
        Self { controls: from_fn(|_| control()), rings }
    }

    fn line(&self, offset: usize) -> &Line {
        let level = usize::from(offset >= Side::Connector.ring(1));
        &self.rings[level][(offset - Side::Connector.ring(level)) / LINE]
    }

    pub fn control(&self, side: Side) -> &Control {
        &self.controls[side as usize]
    }

    pub fn word(&self, offset: usize) -> &Line {
        assert!(offset.is_multiple_of(LINE));
        self.line(offset)
    }

    pub fn read_head<const LEN: usize>(&self, offset: usize, head: &mut [u8; LEN]) {
        self.read(offset, head);
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        for (start, part) in pieces(offset, into.len()) {
            let content = self.line(start).content();
            into[part.clone()].copy_from_slice(&content[start % LINE..][..part.len()]);
        }
    }

    /// # Safety
    /// `into` is valid for writing.
    pub unsafe fn read_raw(&self, offset: usize, mut into: NonNull<[u8]>) {
        // SAFETY: the caller's promise is the same.
        self.read(offset, unsafe { into.as_mut() });
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        for (start, part) in pieces(offset, from.len()) {
            let (line, from) = (self.line(start), &from[part]);
            line.change(|bytes| bytes[start % LINE..][..from.len()].copy_from_slice(from));
            if start % LINE < 8 {
                let word = *line.content().first_chunk().unwrap();
                line.first_word.store(u64::from_ne_bytes(word), Ordering::Relaxed);
            }
        }
    }

    /// # Safety
    /// `from` is valid for reading.
    pub unsafe fn write_raw(&self, offset: usize, from: NonNull<[u8]>) {
        // SAFETY: the caller's promise is the same.
        self.write(offset, unsafe { from.as_ref() });
    }

    pub fn discard(&self, range: Range<usize>) -> std::io::Result<()> {
        self.write(range.start, &[0; MODELLED]);
        Ok(())
    }

    pub fn evict(&self, _: Range<usize>) {}

    pub fn prefetch(&self, _: usize) {}

    pub fn prefetch_for_write(&self, _: usize) {}
}

pub const BULK_FROM: usize = 2048;

/// The real one chooses by the clock how to copy, and loom must be able to repeat a run.
#[derive(Clone, Copy, Debug, Default)]
pub struct BulkCopier {}

impl BulkCopier {
    /// # Safety
    /// `from` is valid for reading.
    pub unsafe fn copy(&mut self, mapping: &Mapping, offset: usize, from: NonNull<[u8]>) {
        // SAFETY: the caller's promise is the same.
        unsafe { mapping.write_raw(offset, from) }
    }
}
