//! What the preload library shares with this crate. None of it is for other programs.

pub use crate::background::without_signals;
pub use crate::runtime::parker::{EventFd, Parker, note_fork};
pub use crate::spin::{Deadline, ThreadSpin};
