//! Why a connection is over, and how calls report it.

use std::io;

use sdp_fabric::Fault;
use sdp_proto::Violation;

/// Why a connection is over.
#[allow(missing_docs, reason = "each variant's message describes it")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Fabric(#[from] Fault),
    #[error("the peer broke the protocol: {0}")]
    Protocol(Violation),
    #[error("the peer aborted the connection")]
    AbortedByPeer,
    #[error("this end aborted the connection")]
    Aborted,
    #[error("the peer did not answer a SrcAvailCancel in time")]
    CancelUnanswered,
    #[error("the peer took nothing for too long after the close")]
    LingerExpired,
    #[error("another process that had this connection died in the middle of a call")]
    HolderDied,
}

/// Not as a source, which a report of the whole chain would print a second time.
impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        Self::Protocol(violation)
    }
}

impl Failure {
    /// What TCP would call a reset, with nothing more to say.
    pub fn is_plain_reset(self) -> bool {
        matches!(self, Self::Fabric(Fault::Disconnected) | Self::AbortedByPeer)
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            _ if failure.is_plain_reset() => return Self::from_raw_os_error(libc::ECONNRESET),
            Failure::Protocol(_) => io::ErrorKind::InvalidData,
            Failure::Aborted => io::ErrorKind::ConnectionAborted,
            _ => io::ErrorKind::ConnectionReset,
        };
        Self::new(kind, failure)
    }
}

/// The error of a call that would have to wait.
#[inline]
pub fn would_block() -> io::Error {
    io::Error::from_raw_os_error(libc::EAGAIN)
}

/// Whether a call would have had to wait.
#[inline]
pub fn is_would_block<T>(outcome: &io::Result<T>) -> bool {
    matches!(outcome, Err(error) if error.raw_os_error() == Some(libc::EAGAIN))
}

/// The error of a call that breaks the API's rules.
pub fn misuse(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}
