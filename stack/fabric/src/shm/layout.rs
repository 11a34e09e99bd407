//! Where things are in the shared mapping. A change needs a new greeting version, unless it is
//! a new note whose zero is what an older end means.
//!
//! ```text
//! page 0      for each side: wake word, progress as a receiver, keys, control ring
//! then        for each level, for each side: a ring
//! then        for each side: an arena for allocated blocks, mapped only when needed
//! ```
//!
//! The arenas share the rest of the file equally, so its length gives theirs.

#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, AtomicU64};

use super::key_slot::KeySlot;
use super::wake::WakeWord;
use crate::HEAD_LEN;

pub const LINE: usize = 64;
const PAGE: usize = 4096;

/// A sender moves up a level when its ring is full, and back to the first when it is idle or
/// has had a reply. So a quiet connection touches few pages, and a conversation stays in the cache.
pub const RING_SIZES: [usize; 3] = [PAGE, 64 << 10, TOP_RING];
/// The bytes of a direction's largest ring, which bounds what a writer can have in flight. It is
/// larger than a core's own cache: lines that are still in the reader's are slow to write again.
pub const TOP_RING: usize = 4 << 20;
pub const TOP_LEVEL: usize = RING_SIZES.len() - 1;

/// The bytes of a ring that one record may take.
pub const MAX_RECORD: usize = 256 << 10;

pub const CONTROL_SLOTS: usize = 16;
pub const KEY_SLOTS: usize = 16;

/// The control page and the two smallest rings.
pub const FIRST_PAGES: usize = 3 * PAGE;

/// The larger rings start here, so that they can be given back with pages of up to 64 KiB.
const LARGE_RINGS: usize = 64 << 10;
const LARGE_RINGS_LEN: usize = RING_SIZES[1] + RING_SIZES[2];
pub const RINGS_END: usize = LARGE_RINGS + 2 * LARGE_RINGS_LEN;
pub const FULL_FILE_LEN: usize = RINGS_END + 2 * (256 << 20);
/// An arena is a whole number of the largest pages.
const ARENA_STEP: usize = 64 << 10;

/// The longest file of this layout that is no longer than `most`.
pub fn file_len_within(most: u64) -> Option<usize> {
    let arenas = (most.min(FULL_FILE_LEN as u64) as usize).checked_sub(RINGS_END)?;
    Some(RINGS_END + arenas - arenas % (2 * ARENA_STEP))
}

/// One of the two ends, as the owner and only honest writer of its part of the mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Connector = 0,
    Acceptor = 1,
}

impl Side {
    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Connector { Self::Acceptor } else { Self::Connector }
    }

    pub fn ring(self, level: usize) -> usize {
        match level {
            0 => PAGE + self as usize * PAGE,
            1 => self.large_rings().start,
            _ => self.large_rings().start + RING_SIZES[1],
        }
    }

    pub fn large_rings(self) -> std::ops::Range<usize> {
        let start = LARGE_RINGS + self as usize * LARGE_RINGS_LEN;
        start..start + LARGE_RINGS_LEN
    }

    pub fn arena(self, file_len: usize) -> std::ops::Range<usize> {
        let len = (file_len - RINGS_END) / 2;
        let start = RINGS_END + self as usize * len;
        start..start + len
    }
}

/// Keeps its content off the neighbours' cache lines, which are fetched in pairs.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// One side's half of page 0.
#[repr(C, align(2048))]
pub struct Control {
    pub wake: Apart<WakeWord>,
    pub taken: Apart<Taken>,
    pub keys: [KeySlot; KEY_SLOTS],
    pub slots: [ControlSlot; CONTROL_SLOTS],
    pub notes: Apart<Notes>,
}

/// What a process leaves for another to read after it has gone.
#[repr(C)]
pub struct Notes {
    /// Zero for none, and otherwise one more than its value.
    pub close_record: AtomicU64,
    pub bytes_consumed: AtomicU64,
    /// Set by an acceptor that has sent its greeting, for the process that takes the connection.
    pub has_answered: AtomicU32,
    /// Set by an end that has finished with the connection, and keeps its mapping for another.
    pub is_spare: AtomicU32,
    /// The `bytes_consumed` that the other side has to reach, if no byte is to be lost.
    pub bytes_due: AtomicU64,
}

#[cfg(not(loom))]
const _: () = assert!(2 * size_of::<Control>() == PAGE);

/// How far a side has come with what the other sent.
#[repr(C)]
pub struct Taken {
    pub ring: AtomicU64,
    pub control: AtomicU32,
}

/// A control message. These have their own ring, because the data ring may be full of unread data.
#[repr(C, align(64))]
pub struct ControlSlot {
    pub mark: AtomicU64,
    /// The number of the ring record that it comes before.
    pub before: AtomicU32,
    pub message: [AtomicU64; HEAD_LEN / 8],
}

/// The first word of a record or control slot. It is written last, and shares a cache line with
/// the start of the message.
///
/// ```text
/// bits 63-32 number, 31 ready, 30 discarded, 29 jump, 27-24 start / 8, 23-0 length
/// ```
///
/// A jump in the data ring continues at the start of the level that its length names. A jump in the
/// control ring restarts the data ring at level 0.
#[derive(Clone, Copy)]
pub struct Mark(pub u64);

impl Mark {
    const READY: u64 = 1 << 31;
    pub const DISCARDED: u64 = 1 << 30;
    const JUMP: u64 = 1 << 29;

    #[inline(always)]
    pub fn message(number: u32, start: usize, len: usize) -> Self {
        Self(u64::from(number) << 32 | Self::READY | (start as u64 / 8) << 24 | len as u64)
    }

    pub fn jump(number: u32, level: usize) -> Self {
        Self(Self::message(number, 0, level).0 | Self::JUMP)
    }

    #[inline(always)]
    pub fn is_ready_as(self, number: u32) -> bool {
        self.0 >> 31 == u64::from(number) << 1 | 1
    }

    #[inline(always)]
    pub fn is_jump(self) -> bool {
        self.0 & Self::JUMP != 0
    }

    #[inline(always)]
    pub fn start(self) -> usize {
        (self.0 >> 24 & 0xF) as usize * 8
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 & 0xFF_FFFF) as usize
    }
}

/// The ring bytes that a message takes. A whole head can always be copied from it.
#[inline(always)]
pub fn record_len(start: usize, len: usize) -> usize {
    (start + len.max(HEAD_LEN) + LINE - 1) & !(LINE - 1)
}

/// A place in one side's stream of records. Both ends move it by the same rules.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    /// Never decreases. Its low bits are the offset in the ring.
    pub position: u64,
    pub level: usize,
    ring: usize,
    mask: usize,
}

impl Cursor {
    pub fn start(side: Side) -> Self {
        Self { position: 0, level: 0, ring: side.ring(0), mask: RING_SIZES[0] - 1 }
    }

    #[inline(always)]
    pub fn ring_size(&self) -> usize {
        self.mask + 1
    }

    /// The offset in the mapping of the line `ahead` bytes further round the ring.
    #[inline(always)]
    pub fn offset(&self, ahead: usize) -> usize {
        self.ring + ((self.position as usize).wrapping_add(ahead) & self.mask)
    }

    /// The bytes from here to the end of the ring.
    #[inline(always)]
    pub fn left_in_lap(&self) -> usize {
        self.ring_size() - (self.position as usize & self.mask)
    }

    /// The start of the next lap, in the ring of `level`.
    pub fn jumped(&self, side: Side, level: usize) -> Self {
        let lap = if level == self.level { self.ring_size() } else { TOP_RING };
        let position = (self.position + 1).next_multiple_of(lap as u64);
        Self { position, level, ring: side.ring(level), mask: RING_SIZES[level] - 1 }
    }
}
