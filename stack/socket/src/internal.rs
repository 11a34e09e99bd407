//! What the preload library shares with this crate. None of it is for other programs.

use std::io;

pub use sdp_fabric::without_signals;

pub use crate::poller::{Event, EventSet, Inbox, KernelPacer, Key, Pollable, Polled, Poller};
pub use crate::runtime::parker::Parker;
pub use crate::spin::{Deadline, ThreadSpin};
use crate::stream::SdpStream;

/// On `shm`, makes writes wait once about this many bytes are unread. The least is 1.25 MiB.
pub fn set_send_window(stream: &SdpStream, window: usize) -> io::Result<()> {
    stream.connection().call(|engine| engine.link().set_send_window(window))
}

/// A `write` that is compiled into its caller.
#[inline(always)]
pub fn write(stream: &SdpStream, bytes: &[u8]) -> io::Result<usize> {
    stream.connection().write_inline(bytes)
}

/// True if the latest call was a read that is known to have left bytes behind. It takes no lock.
#[inline]
pub fn readable_hint(stream: &SdpStream) -> bool {
    stream.connection().readable_hint()
}

/// On `shm`, leaves a count that the peer can read at any time, even after this process has died.
#[inline]
pub fn set_bytes_consumed(stream: &SdpStream, count: u64) {
    if let Some(waiter) = stream.connection().waiter.get() {
        waiter.set_bytes_consumed(count);
    }
}

/// The peer's latest count, at first zero. `None` on other fabrics.
pub fn peer_bytes_consumed(stream: &SdpStream) -> Option<u64> {
    stream.connection().waiter.get().map(|waiter| waiter.peer_bytes_consumed())
}
