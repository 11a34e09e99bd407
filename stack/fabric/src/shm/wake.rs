//! How an end that stops polling gets woken.
//!
//! The waiter sets a bit and then looks for work; the sender publishes work and then looks at the
//! bits. With a full fence on each side, at least one of them sees the other.

#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, Ordering, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, Ordering, fence};

const SLEEP_FOR_MESSAGE: u32 = 1;
const SLEEP_FOR_ROOM: u32 = 2;
const NOTIFY_FOR_MESSAGE: u32 = 4;
const NOTIFY_FOR_ROOM: u32 = 8;
const CLOSED: u32 = 16;
/// The upper bits count wake-ups. Otherwise a second sleeper could restore the value that a first
/// is about to sleep on.
const GENERATION: u32 = 256;

const SLEEP: u32 = SLEEP_FOR_MESSAGE | SLEEP_FOR_ROOM;
const NOTIFY: u32 = NOTIFY_FOR_MESSAGE | NOTIFY_FOR_ROOM;

/// What has happened, as the set of waiters that it concerns.
#[derive(Clone, Copy)]
pub struct Change(u32);

impl Change {
    pub const MESSAGE: Self = Self(SLEEP_FOR_MESSAGE | NOTIFY_FOR_MESSAGE);
    pub const ROOM: Self = Self(SLEEP_FOR_ROOM | NOTIFY_FOR_ROOM);
    pub const ANY: Self = Self(SLEEP | NOTIFY);
    /// Something in the waiters' own process.
    pub const LOCAL: Self = Self(SLEEP);
}

/// The value that a thread sleeps on. Any wake-up after it was taken ends that sleep.
#[derive(Clone, Copy, Debug)]
pub struct Armed(pub(super) u32);

/// What the caller of [`WakeWord::announce`] has to do.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Duties {
    pub wake_sleepers: bool,
    pub notify: bool,
    /// The word's owner has disconnected.
    pub closed: bool,
}

/// One end's futex, and its requests to be woken.
#[derive(Default)]
#[repr(transparent)]
pub struct WakeWord(pub(super) AtomicU32);

impl WakeWord {
    pub fn arm_sleep(&self, room: bool) -> Armed {
        self.arm(SLEEP_FOR_MESSAGE | if room { SLEEP_FOR_ROOM } else { 0 })
    }

    pub fn arm_event_fd(&self, room: bool) {
        self.arm(NOTIFY_FOR_MESSAGE | if room { NOTIFY_FOR_ROOM } else { 0 });
    }

    fn arm(&self, bits: u32) -> Armed {
        let value = self.0.fetch_or(bits, Ordering::SeqCst) | bits;
        fence(Ordering::SeqCst);
        Armed(value)
    }

    pub fn is_event_fd_armed(&self) -> bool {
        self.0.load(Ordering::Relaxed) & NOTIFY != 0
    }

    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Ordering::Release);
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.0.load(Ordering::Acquire) & CLOSED != 0
    }

    /// Call after publishing. `None`, the usual answer between busy ends, means nothing to do. The
    /// preload library relies on the fence too, when it reads its peer's flags after a write.
    #[inline(always)]
    pub fn announce(&self, change: Change) -> Option<Duties> {
        fence(Ordering::SeqCst);
        let value = self.0.load(Ordering::Relaxed);
        (value & (change.0 | CLOSED) != 0).then(|| self.disarm(value, change))
    }

    #[cold]
    fn disarm(&self, value: u32, Change(concerned): Change) -> Duties {
        let closed = value & CLOSED != 0;
        // A futex wake reaches every sleeper, and a notification every poller of the event
        // socket, whichever event each waits for.
        let group = |bits: u32| if value & concerned & bits != 0 { bits } else { 0 };
        let cleared = group(SLEEP) | group(NOTIFY);
        let taken = self.0.fetch_and(!cleared, Ordering::SeqCst) & cleared;
        // Last, so that whoever has lost their bits holds an older generation.
        if cleared & SLEEP != 0 {
            self.0.fetch_add(GENERATION, Ordering::SeqCst);
        }
        Duties { wake_sleepers: cleared & SLEEP != 0, notify: taken & NOTIFY != 0, closed }
    }
}
