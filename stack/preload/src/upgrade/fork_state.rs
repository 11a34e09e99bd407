//! What all the processes that hold one connection must agree on.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use super::Reason;
use crate::carrier::Direction;
use crate::process;
use crate::shared::{Atomics, Pages, Shareable};

const NOBODY: i32 = 0;
const SEVERAL: i32 = -1;

/// All zeros is a connection that one process holds.
#[derive(Default)]
pub struct ForkSharedState {
    /// The processes that hold it, less one. One that dies unseen stays counted, which is safe.
    others: AtomicI32,
    /// The only holder that has used it since it was shared, [`NOBODY`] or [`SEVERAL`].
    user: AtomicI32,
    /// The process that has the bypass, or [`NOBODY`].
    driver: AtomicI32,
    /// The bytes that have been taken from TCP, and given to it.
    on_tcp: [AtomicU64; 2],
    /// For a socket that is passed unused: its own inode, and that of the receiving Unix socket.
    pub inode: AtomicU32,
    pub passed_to: AtomicU32,
    /// The inode of the Unix socket on which it came, until its sender is known to have closed it.
    pub received_on: AtomicU32,
    pub is_pinned: AtomicBool,
    /// More than one event has pinned it.
    pub is_pinned_again: AtomicBool,
    /// Processes that are not counted may hold it.
    pub has_unseen_holders: AtomicBool,
    /// Someone is waiting for the driver to go back to TCP.
    pub is_recalled: AtomicBool,
    /// The peer has not answered the recall, but TCP takes writes already.
    pub is_released: AtomicBool,
    /// Why it is on TCP, or will be when the bypass ends.
    reason: AtomicU8,
    /// It has moved, to `shm` if its ends are on one host.
    pub has_moved: AtomicBool,
    pub is_on_one_host: AtomicBool,
    /// TCP has carried it again since then.
    pub has_gone_back: AtomicBool,
    /// The bypass has reset TCP, after the kernel may have told a reader of a clean end.
    pub was_reset: AtomicBool,
    /// The driver has died, and a FIN may hide that the peer has died too, with bytes to send again.
    pub is_end_in_doubt: AtomicBool,
    /// How many bypasses it has had.
    pub moves: AtomicU32,
    /// If the driver died now, the peer could not tell whether bytes were lost.
    pub is_fragile: AtomicBool,
}

// SAFETY: each field is made of atomics.
unsafe impl Atomics for ForkSharedState {}

impl ForkSharedState {
    pub fn on_tcp(&self, direction: Direction) -> u64 {
        self.on_tcp[direction as usize].load(SeqCst)
    }

    pub fn count(&self, direction: Direction, len: usize) {
        self.on_tcp[direction as usize].fetch_add(len as u64, SeqCst);
    }

    pub fn reason(&self) -> Reason {
        Reason::from_number(self.reason.load(SeqCst))
    }

    /// What has pinned it stays the reason.
    pub fn set_reason(&self, reason: Reason) {
        if !self.is_pinned.load(SeqCst) {
            self.replace_reason(reason);
        }
    }

    pub fn replace_reason(&self, reason: Reason) {
        self.reason.store(reason as u8, SeqCst);
    }

    /// Keeps it on TCP for good, and recalls it if it has moved.
    pub fn pin(&self, reason: Reason) {
        self.set_reason(reason);
        self.is_pinned_again.fetch_or(self.is_pinned.swap(true, SeqCst), SeqCst);
        self.has_unseen_holders.fetch_or(reason.may_share(), SeqCst);
        self.is_recalled.store(true, SeqCst);
    }

    pub fn add_holder(&self) {
        self.others.fetch_add(1, SeqCst);
    }

    /// True if others are left.
    pub fn remove_holder(&self) -> bool {
        let _ = self.user.compare_exchange(process::id(), NOBODY, SeqCst, SeqCst);
        self.others.fetch_sub(1, SeqCst) > 0
    }

    pub fn has_others(&self) -> bool {
        self.others.load(SeqCst) > 0
    }

    /// This process is about to use the connection. No other can become its driver from now on.
    pub fn add_user(&self) {
        let me = process::id();
        let _ = self.user.fetch_update(SeqCst, SeqCst, |user| {
            Some(if user == NOBODY || user == me { me } else { SEVERAL })
        });
    }

    pub fn add_all_as_users(&self) {
        self.user.store(SEVERAL, SeqCst);
    }

    pub fn may_drive(&self) -> bool {
        if !self.has_others() {
            self.user.store(process::id(), SeqCst);
        }
        self.user.load(SeqCst) == process::id() && !self.is_pinned.load(SeqCst)
    }

    /// Either this sees a new user or pin, or their process sees this driver.
    pub fn start_driving(&self) -> bool {
        self.is_recalled.store(false, SeqCst);
        self.is_released.store(false, SeqCst);
        self.moves.fetch_add(1, SeqCst);
        let is_driver = self.driver.compare_exchange(NOBODY, process::id(), SeqCst, SeqCst).is_ok();
        if is_driver && !self.may_drive() {
            self.stop_driving();
            return false;
        }
        is_driver
    }

    pub fn stop_driving(&self) {
        self.driver.store(NOBODY, SeqCst);
    }

    fn flags(&self) -> [&AtomicBool; 10] {
        [
            &self.is_pinned,
            &self.is_pinned_again,
            &self.is_recalled,
            &self.is_released,
            &self.is_fragile,
            &self.has_moved,
            &self.is_on_one_host,
            &self.has_gone_back,
            &self.was_reset,
            &self.has_unseen_holders,
        ]
    }

    fn inodes(&self) -> [&AtomicU32; 3] {
        [&self.inode, &self.passed_to, &self.received_on]
    }

    pub fn driver(&self) -> Option<i32> {
        Some(self.driver.load(SeqCst)).filter(|pid| *pid != NOBODY)
    }
}

impl Shareable<ForkSharedState> {
    /// Moves the state to where a child will see it, with no user. False if there is no memory.
    pub fn share(&mut self, pages: &mut Pages<ForkSharedState>) -> bool {
        self.move_to(pages, |old, new| {
            new.driver.store(old.driver.load(SeqCst), SeqCst);
            new.moves.store(old.moves.load(SeqCst), SeqCst);
            new.reason.store(old.reason.load(SeqCst), SeqCst);
            for (new, old) in new.flags().into_iter().zip(old.flags()) {
                new.store(old.load(SeqCst), SeqCst);
            }
            for (new, old) in new.inodes().into_iter().zip(old.inodes()) {
                new.store(old.load(SeqCst), SeqCst);
            }
            for direction in [Direction::In, Direction::Out] {
                new.count(direction, old.on_tcp(direction) as usize);
            }
        })
    }
}

/// The futex on which one process's agent sleeps. Processes may share one, and then wake each other
/// needlessly.
pub struct WakeWord {
    pub notifications: AtomicU32,
    /// Counts the notifications that asked for a return to TCP.
    pub recalls: AtomicU32,
}
