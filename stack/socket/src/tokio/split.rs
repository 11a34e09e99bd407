//! A stream's two directions, as separate values.

use std::net::Shutdown;
use std::sync::Arc;

use super::SdpStream;

/// The reading half from [`SdpStream::split`].
#[derive(Debug)]
pub struct ReadHalf<'a>(pub(super) &'a SdpStream);

/// The writing half from [`SdpStream::split`].
#[derive(Debug)]
pub struct WriteHalf<'a>(pub(super) &'a SdpStream);

/// The reading half from [`SdpStream::into_split`].
#[derive(Debug)]
pub struct OwnedReadHalf(pub(super) Arc<SdpStream>);

/// The writing half from [`SdpStream::into_split`]. Dropping it ends this end's stream.
#[derive(Debug)]
pub struct OwnedWriteHalf(pub(super) Arc<SdpStream>);

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        // It fails only if the connection is already over.
        let _ = self.0.get_ref().shutdown(Shutdown::Write);
    }
}

macro_rules! whole_stream {
    ($($type:ty),*) => {$(
        impl AsRef<SdpStream> for $type {
            fn as_ref(&self) -> &SdpStream {
                &self.0
            }
        }
    )*};
}

whole_stream!(ReadHalf<'_>, WriteHalf<'_>, OwnedReadHalf, OwnedWriteHalf);
