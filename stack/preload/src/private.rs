//! Keeps the library's own descriptors out of the program's way.
//!
//! Above the soft limit, a descriptor costs the program nothing and cannot be hit by its `dup2`.
//! Where the hard limit leaves no room there, the library has a share of the program's own numbers,
//! which it gives back when the program comes near them.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{fcntl_dupfd_cloexec, fcntl_getfd};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::guard::lock;
use crate::kernel::borrow;
use crate::{limits, table};

/// The kernel's table reaches as far as the highest descriptor, and every fork copies it.
const HIGHEST_FLOOR: u64 = 4096;

/// What the threads and a rendezvous take, however few connections have moved.
const OVERHEAD: usize = 12;

/// Held while the limit is raised.
pub static PLACING: Mutex<()> = Mutex::new(());

/// [`Share::warning`], as of the latest look at the limits.
static WARNING: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// The numbers that the library may take.
struct Share {
    floor: u64,
    len: u64,
    /// A program that has been given this number is running short. `None` above the soft limit.
    warning: Option<RawFd>,
}

impl Share {
    fn under(limit: Rlimit) -> Self {
        let [soft, hard] = [limit.current, limit.maximum]
            .map(|most| most.unwrap_or(u64::MAX).min(RawFd::MAX as u64));
        let len = soft.min(HIGHEST_FLOOR) / 16 + soft.saturating_sub(HIGHEST_FLOOR) / 2;
        let share = if soft <= HIGHEST_FLOOR && hard - soft > len {
            Self { floor: soft, len: hard - soft, warning: None }
        } else {
            let warning = Some((soft - soft / 8) as RawFd);
            Self { floor: (soft - len).min(HIGHEST_FLOOR), len, warning }
        };
        WARNING.store(share.warning.unwrap_or(RawFd::MAX), Relaxed);
        share
    }

    fn now() -> Self {
        let _placing = lock(&PLACING);
        Self::under(limits::get(Resource::Nofile))
    }
}

/// Moves `fd` to a high number, and protects it from the program until the library closes it.
pub fn adopt(fd: OwnedFd) -> OwnedFd {
    let _placing = lock(&PLACING);
    let fd = high_copy(&fd).unwrap_or(fd);
    table::mark_private(fd.as_raw_fd());
    fd
}

fn high_copy(fd: &OwnedFd) -> Option<OwnedFd> {
    let limit = limits::get(Resource::Nofile);
    let Share { floor, warning, .. } = Share::under(limit);
    if warning.is_some() {
        return fcntl_dupfd_cloexec(fd, floor as RawFd).ok();
    }
    let raised = Rlimit { current: limit.maximum, ..limit };
    setrlimit(Resource::Nofile, raised).ok()?;
    let copy = fcntl_dupfd_cloexec(fd, floor as RawFd);
    // Another thread may have set a limit of its own meanwhile.
    if limits::get(Resource::Nofile) == raised {
        let _ = setrlimit(Resource::Nofile, limit);
    }
    copy.ok()
}

/// Whether the share holds `for_moves` descriptors, of which some may be open already.
pub fn has_room_for(for_moves: usize) -> bool {
    (for_moves + OVERHEAD).max(table::private_count() + OVERHEAD / 3) as u64 <= Share::now().len
}

/// Whether there is room for a descriptor that only makes waiting cheaper.
pub fn has_room_to_spare() -> bool {
    (table::private_count() as u64) < Share::now().len / 2
}

/// Whether the library's descriptors are among those that the program could have.
pub fn is_within_limit() -> bool {
    Share::now().warning.is_some()
}

/// A hint, without a system call, that the program is short now that it has been given `fd`.
#[inline]
pub fn is_near_limit(fd: RawFd) -> bool {
    fd >= WARNING.load(Relaxed)
}

/// The kernel gives out the lowest free number, so a few open ones stand for all below them.
pub fn is_program_short() -> bool {
    let is_open = |fd| fcntl_getfd(borrow(fd)).is_ok();
    Share::now().warning.is_some_and(|at| [at, at - at / 4, at / 2].into_iter().all(is_open))
}
