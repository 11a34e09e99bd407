//! Waiting: spin while that pays, then arm, look once more, and sleep in the kernel.

pub mod alarm;
mod blocked;
pub mod cancel;
mod pace;
pub mod poll;

pub use blocked::Blocked;
pub use pace::{Deadline, Spin, kernel_is_due, note_kernel, note_send};

use crate::guard::{Outcome, Stop};
use crate::signals::{self, Caught};

/// Ends a `poll` or its like for a signal, whatever SA_RESTART says, or for a cancellation.
#[inline]
pub fn check_interruptions(mask: Option<&libc::sigset_t>) -> Outcome<()> {
    match signals::caught(mask) {
        Caught::Nothing => cancel::check(),
        _ => Err(Stop::Errno(libc::EINTR)),
    }
}
