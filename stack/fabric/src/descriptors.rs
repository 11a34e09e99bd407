//! The numbers of the stack's own descriptors.
//!
//! A program that does not know of the stack expects the low numbers to be its own.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

static PLACER: OnceLock<fn(OwnedFd) -> OwnedFd> = OnceLock::new();

/// Has `placer` see each lasting descriptor that the stack opens from now on. It may return a
/// duplicate instead. Only the first call counts.
pub fn set_placer(placer: fn(OwnedFd) -> OwnedFd) {
    PLACER.get_or_init(|| placer);
}

/// Gives a new descriptor its lasting number.
pub fn place(fd: OwnedFd) -> OwnedFd {
    match PLACER.get() {
        Some(placer) => placer(fd),
        None => fd,
    }
}
