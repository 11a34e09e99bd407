//! Harnesses that the seeded tests and the fuzz targets share. Each one takes its choices from
//! [`Dice`], and panics when the stack breaks a promise.

mod dice;
pub mod duet;
mod observer;
mod rig;
mod tally;

pub use dice::Dice;
pub use observer::{Entry, Log};
pub use rig::Rig;
pub use tally::Tally;
