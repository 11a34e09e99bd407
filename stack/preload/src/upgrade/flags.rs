//! The word of flags that each end of a move keeps on `shm`, and the withdrawal that is settled there.
//!
//! An end withdraws when it stops using SDP without its peer's answer. The peer may be sending at that
//! moment, and either process may be stopped or killed at any step. So neither waits for the other:
//! the end announces the withdrawal, and confirms it by a compare-and-swap that the peer can make fail.

#[cfg(not(loom))]
use std::sync::atomic::{AtomicU64, Ordering, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU64, Ordering, fence};

/// The word's owner can go back without an answer. Version 0.1.0 sets no flag, and reads none.
const INDEPENDENT: u64 = 1;
/// Forked processes have held the owner's socket.
const SHARED: u64 = 1 << 1;
/// The owner is about to withdraw, unless the peer clears this flag.
const WITHDRAWING: u64 = 1 << 2;
const WITHDRAWN: u64 = 1 << 3;
/// The peer sets this. TCP may bring bytes twice, and only the peer's `Resent` tells which.
const AWAITS_RESENT: u64 = 1 << 4;

#[derive(Clone, Copy)]
pub struct Flags<'a> {
    pub own: &'a AtomicU64,
    pub peer: &'a AtomicU64,
}

impl Flags<'_> {
    pub fn announce_independence(self) {
        self.own.fetch_or(INDEPENDENT, Ordering::Relaxed);
    }

    pub fn announce_sharing(self) {
        self.own.fetch_or(SHARED, Ordering::Relaxed);
    }

    /// False again once the peer has withdrawn.
    pub fn is_peer_independent(self) -> bool {
        self.peer.load(Ordering::Relaxed) & (INDEPENDENT | WITHDRAWN) == INDEPENDENT
    }

    /// False again once the peer has withdrawn.
    pub fn is_peer_shared(self) -> bool {
        self.peer.load(Ordering::Relaxed) & (SHARED | WITHDRAWN) == SHARED
    }

    /// Withdraws, unless the data stream `has_input`, or the peer is writing or has forbidden it. After
    /// true, this end has read every byte that the peer counts as sent, and TCP brings none again.
    pub fn try_withdraw(self, has_input: impl FnOnce() -> bool) -> bool {
        let begun = self.own.fetch_or(WITHDRAWING, Ordering::Relaxed) | WITHDRAWING;
        // Either `has_input` finds a write, or its writer finds the flag.
        fence(Ordering::SeqCst);
        let is_clear = begun & AWAITS_RESENT == 0 && !has_input();
        let next = begun & !WITHDRAWING | if is_clear { WITHDRAWN } else { 0 };
        self.own.compare_exchange(begun, next, Ordering::Release, Ordering::Relaxed).is_ok()
            && is_clear
    }

    /// Call after a write to the data stream, which ends in the full fence of `WakeWord::announce`.
    /// False if the peer has withdrawn, and so will read no more than it has.
    #[inline(always)]
    pub fn confirm_write(self) -> bool {
        self.peer.load(Ordering::Relaxed) & (WITHDRAWING | WITHDRAWN) == 0
            || self.peer.fetch_and(!WITHDRAWING, Ordering::Acquire) & WITHDRAWN == 0
    }

    /// Whether the peer has begun to send bytes again that the data stream may still hold.
    #[inline(always)]
    pub fn awaits_resent(self) -> bool {
        self.own.load(Ordering::Relaxed) & AWAITS_RESENT != 0
    }

    /// Call before sending bytes again to a peer that may yet read them from the data stream. False if
    /// it has withdrawn already, and so has read them all.
    pub fn forbid_withdrawal(self) -> bool {
        self.peer.fetch_or(AWAITS_RESENT, Ordering::Relaxed) & WITHDRAWN == 0
    }
}
