//! Keeps the library's own descriptors out of the program's way.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::guard::lock;
use crate::table;

/// The kernel's table reaches as far as the highest descriptor, and every fork copies it.
const HIGHEST_FLOOR: u64 = 4096;

/// Held while the limit is raised.
pub static PLACING: Mutex<()> = Mutex::new(());

/// Moves `fd` to a high number, and protects it from the program until the library closes it.
pub fn adopt(fd: OwnedFd) -> OwnedFd {
    let fd = high_copy(&fd).unwrap_or(fd);
    table::mark_private(fd.as_raw_fd());
    fd
}

/// Above the soft limit, a descriptor costs the program nothing and cannot be hit by its `dup2`.
fn high_copy(fd: &OwnedFd) -> Option<OwnedFd> {
    let _placing = lock(&PLACING);
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current?;
    let raised = Rlimit { current: limit.maximum, ..limit };
    if soft <= HIGHEST_FLOOR && limit != raised && setrlimit(Resource::Nofile, raised).is_ok() {
        let copy = fcntl_dupfd_cloexec(fd, soft as RawFd);
        // Another thread may have set a limit of its own meanwhile.
        if getrlimit(Resource::Nofile) == raised {
            let _ = setrlimit(Resource::Nofile, limit);
        }
        if copy.is_ok() {
            return copy.ok();
        }
    }
    fcntl_dupfd_cloexec(fd, (soft / 2).min(HIGHEST_FLOOR) as RawFd).ok()
}
