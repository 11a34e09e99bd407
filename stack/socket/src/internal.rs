//! What the preload library shares with this crate. None of it is for other programs.

pub use crate::background::without_signals;
pub use crate::poller::{Event, EventSet, Inbox, KernelPacer, Key, Pollable, Polled, Poller};
pub use crate::runtime::parker::{Parker, note_fork};
pub use crate::spin::{Deadline, ThreadSpin};
