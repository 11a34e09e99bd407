//! Harnesses that the seeded tests and the fuzz targets share. Each one takes its choices from
//! [`Dice`], and panics when the stack breaks a promise.

#[cfg(feature = "lab")]
mod corpus;
mod dice;
pub mod duet;
pub mod hostile;
mod observer;
#[cfg(feature = "lab")]
pub mod readers;
mod rig;
pub mod scribble;
mod tally;
pub mod upgrade;
pub mod wire;

#[cfg(feature = "lab")]
pub use corpus::{TARGETS, Target};
pub use dice::Dice;
pub use observer::{Entry, Log};
pub use rig::Rig;
pub use tally::Tally;
