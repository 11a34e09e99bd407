//! The wire format. Integers are big-endian and nothing is padded.
//!
//! Parsing never panics, and needs only a message's first [`MAX_HEADER_LEN`] bytes, so a caller can
//! check a private copy of them while the payload stays where it arrived.

mod error;
mod hello;
mod message;
mod mid;
mod mseq;

pub use error::ParseError;
pub use hello::{Endpoints, Hello, HelloAck, VERSION};
pub use message::{Advert, BSDH_LEN, Body, Bsdh, Flags, Header, MAX_HEADER_LEN, Mode, ModeChange};
pub use mid::Mid;
pub use mseq::MSeq;

/// The `N` bytes at `offset`, which the caller has checked to be there.
#[inline(always)]
fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    let mut value = [0; N];
    value.copy_from_slice(&bytes[offset..offset + N]);
    value
}

#[inline(always)]
fn put<const N: usize>(bytes: &mut [u8], offset: usize, value: [u8; N]) {
    bytes[offset..offset + N].copy_from_slice(&value);
}
