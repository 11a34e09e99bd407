//! What the preload library shares with this crate. None of it is for other programs.

pub use crate::poller::{Event, EventSet, Inbox, KernelPacer, Key, Pollable, Polled, Poller};
pub use crate::runtime::parker::{Parker, note_fork};
pub use crate::spin::{Deadline, ThreadSpin};
pub use sdp_fabric::without_signals;
