//! What moves may take of the process's descriptors, address space and memory.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::process::Resource;

use super::Reason;
use crate::{heap, limits, private, switch};

/// A copy of the TCP socket, and one for each stream.
const DESCRIPTORS_PER_MOVE: usize = 3;
/// The mappings of the two streams.
const ADDRESS_SPACE_PER_MOVE: u64 = 17 << 20;
/// Moves take at most one part in this many of the address space that the program has left.
const ADDRESS_SPACE_PARTS: u64 = 16;
/// Each is 4 MiB, and a writer whose peer has more than 64 KiB unread comes to use all of it.
const MOST_LARGE_RINGS: usize = 128;

static MOVES: AtomicUsize = AtomicUsize::new(0);
static LARGE_RINGS: AtomicUsize = AtomicUsize::new(0);

/// One unit of a budget, which dropping gives back.
pub struct Grant(&'static AtomicUsize);

impl Grant {
    /// `check` gets the number of grants that there would be.
    fn take(
        count: &'static AtomicUsize,
        check: impl FnOnce(usize) -> Result<(), Reason>,
    ) -> Result<Self, Reason> {
        let (before, grant) = (count.fetch_add(1, Relaxed), Self(count));
        check(before + 1).map(|()| grant)
    }

    pub fn for_move() -> Result<Self, Reason> {
        Self::take(&MOVES, |moves| match shortage() {
            Some(reason) => Err(reason),
            None if !private::has_room_for(moves * DESCRIPTORS_PER_MOVE) => {
                Err(Reason::Descriptors)
            }
            None if !address_space_allows(moves, ADDRESS_SPACE_PARTS) => Err(Reason::AddressSpace),
            None if !heap::reserve_for_large_blocks() => Err(Reason::Memory),
            None => Ok(()),
        })
    }

    pub fn for_large_ring() -> Result<Self, Reason> {
        let check = |rings| if rings > MOST_LARGE_RINGS { Err(Reason::LargeRings) } else { Ok(()) };
        Self::take(&LARGE_RINGS, check)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub fn has_moves() -> bool {
    MOVES.load(Relaxed) > 0
}

/// Why every connection must go back to TCP now.
pub fn shortage() -> Option<Reason> {
    if limits::read(Resource::As).is_none() {
        Some(Reason::RefusedCall)
    } else if switch::is_off() {
        Some(Reason::SwitchedOff)
    } else if heap::is_short() {
        Some(Reason::Memory)
    } else if private::is_program_short() {
        Some(Reason::Descriptors)
    } else {
        // Well past the share, or connections would move and go back in turn.
        let is_within = address_space_allows(MOVES.load(Relaxed), ADDRESS_SPACE_PARTS / 2);
        (!is_within).then_some(Reason::AddressSpace)
    }
}

fn address_space_allows(moves: usize, parts: u64) -> bool {
    let Some(limit) = limits::get(Resource::As).current else { return true };
    let left = limit.saturating_sub(address_space_in_use().unwrap_or(limit));
    moves as u64 * ADDRESS_SPACE_PER_MOVE * (parts - 1) <= left
}

fn address_space_in_use() -> Option<u64> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let (file, mut text) = (rustix::fs::open("/proc/self/statm", flags, Mode::empty()), [0; 128]);
    let len = rustix::io::read(file.ok()?, &mut text).ok()?;
    let pages: u64 = str::from_utf8(&text[..len]).ok()?.split(' ').next()?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
