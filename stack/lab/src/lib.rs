//! Tools for experiments with the Sockets Direct Protocol.
//!
//! - [`dump`] decodes and audits captures.

pub mod dump;
mod fields;
mod svg;
