//! Waiting on a queue pair without holding it, so that other threads can use it meanwhile.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex;

use super::layout::{Control, LINE, Mark, Side};
use super::mapping::Mapping;
use super::wake::{Armed, Change, WakeWord};

/// Where the next event would show, as of the moment that this was taken.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    pub(super) record: (usize, u32),
    pub(super) control: (usize, u32),
    /// How far the peer was known to have come, if the queue pair has been busy since.
    pub(super) room: Option<(u64, u32)>,
}

impl Awaited {
    /// Whether room to send counts as an event.
    #[inline(always)]
    pub fn includes_room(&self) -> bool {
        self.room.is_some()
    }
}

/// Spins and sleeps for one end of a connection.
#[derive(Clone, Debug)]
pub struct Waiter {
    pub(super) mapping: Arc<Mapping>,
    pub(super) side: Side,
}

impl Waiter {
    /// Whether polling is likely to find something now.
    #[inline(always)]
    pub fn has_events(&self, awaited: &Awaited) -> bool {
        let peer = self.mapping.control(self.side.other());
        let taken = &peer.taken.0;

        Mark(self.mapping.word(awaited.record.0).load(Relaxed)).is_ready_as(awaited.record.1)
            || Mark(peer.slots[awaited.control.0].mark.load(Relaxed)).is_ready_as(awaited.control.1)
            || peer.wake.0.is_closed()
            || awaited
                .room
                .is_some_and(|seen| seen != (taken.ring.load(Relaxed), taken.control.load(Relaxed)))
    }

    /// Leaves a count that the peer can read at any time, even after this process has died.
    #[inline]
    pub fn set_bytes_consumed(&self, bytes_consumed: u64) {
        self.mapping.control(self.side).notes.0.bytes_consumed.store(bytes_consumed, Relaxed);
    }

    /// The peer's latest count of bytes consumed, at first zero.
    pub fn peer_bytes_consumed(&self) -> u64 {
        self.mapping.control(self.side.other()).notes.0.bytes_consumed.load(Relaxed)
    }

    /// The words that hold this end's count of bytes consumed and the peer's, for a stream that
    /// needs no such count and uses them otherwise.
    #[doc(hidden)]
    #[inline(always)]
    pub fn consumed_words(&self) -> [&AtomicU64; 2] {
        let word = |side| &self.mapping.control(side).notes.0.bytes_consumed;
        [word(self.side), word(self.side.other())]
    }

    /// Leaves the count that the peer's bytes consumed have to reach.
    #[doc(hidden)]
    #[inline]
    pub fn set_bytes_due(&self, count: u64) {
        self.mapping.control(self.side).notes.0.bytes_due.store(count, Relaxed);
    }

    /// Whether this end has consumed all that the peer says is due. Both processes may have died.
    #[doc(hidden)]
    pub fn has_consumed_all(&self) -> bool {
        let notes = |side| &self.mapping.control(side).notes.0;
        notes(self.side.other()).bytes_due.load(Relaxed)
            <= notes(self.side).bytes_consumed.load(Relaxed)
    }

    /// Starts fetching the lines of a record that is expected at `place`. A reply touches two more
    /// pages, whose translations are slow to fetch one by one among thousands of connections.
    #[inline(always)]
    pub fn prefetch(&self, place: u32) {
        let (offset, lines) = (place as usize & !(LINE - 1), place as usize % LINE);
        self.mapping.prefetch(self.side.other() as usize * size_of::<Control>());
        self.mapping.prefetch(self.side.ring(0));
        (0..=lines).for_each(|line| self.mapping.prefetch(offset + line * LINE));
    }

    fn word(&self) -> &WakeWord {
        &self.mapping.control(self.side).wake.0
    }

    /// Asks to be woken by a message, and with `room` also by room. Poll once more, then sleep.
    pub fn arm(&self, room: bool) -> Armed {
        self.word().arm_sleep(room)
    }

    /// Sleeps until a wake-up or the timeout. As in `recv`, a signal gives `Interrupted`, unless its
    /// handler has SA_RESTART and there is no timeout.
    pub fn sleep(&self, armed: Armed, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| futex::Timespec::try_from(timeout).ok());
        match futex::wait(&self.word().0, futex::Flags::empty(), armed.0, timeout.as_ref()) {
            Err(Errno::INTR) => Err(io::ErrorKind::Interrupted.into()),
            _ => Ok(()),
        }
    }

    /// Wakes this end's own sleepers.
    pub fn wake(&self) {
        // Unconditional, because the peer may have cleared their bits.
        let _ = self.word().announce(Change::LOCAL);
        wake_all(self.word());
    }
}

pub(super) fn wake_all(word: &WakeWord) {
    // It can fail only for an address that is not mapped.
    let _ = futex::wake(&word.0, futex::Flags::empty(), i32::MAX as u32);
}
