//! The process's resource limits, which an inherited seccomp filter may hide.

use rustix::process::{Resource, Rlimit};

use crate::real;

/// `None` if the kernel refuses. rustix takes that to be impossible, and would give garbage.
pub fn read(resource: Resource) -> Option<Rlimit> {
    let mut pair = [0_u64; 2];
    let into = (&raw mut pair).expose_provenance();
    // SAFETY: the kernel writes the soft and the hard limit, and nothing else.
    let status = unsafe { real::syscall(libc::SYS_prlimit64, 0, resource as usize, 0, into, 0, 0) };
    let [current, maximum] = pair.map(|limit| Some(limit).filter(|limit| *limit != u64::MAX));
    (status == 0).then_some(Rlimit { current, maximum })
}

/// A limit that cannot be read counts as zero, so that the library takes nothing.
pub fn get(resource: Resource) -> Rlimit {
    read(resource).unwrap_or(Rlimit { current: Some(0), maximum: Some(0) })
}
