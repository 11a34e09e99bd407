//! The Sockets Direct Protocol (InfiniBand Architecture, Annex A4), with no I/O and no clock.
//!
//! [`wire`] parses and emits messages.

#![forbid(unsafe_code)]

pub mod wire;
