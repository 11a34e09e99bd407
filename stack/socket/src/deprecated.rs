//! Released names that have been replaced.

use std::io;
use std::os::fd::BorrowedFd;

use crate::stream::SdpStream;

impl SdpStream {
    /// As [`claim_event_fd`](Self::claim_event_fd), but the caller must end the claim.
    #[deprecated = "use `claim_event_fd`"]
    pub fn claim_doorbell(&self) -> io::Result<Option<BorrowedFd<'_>>> {
        // SAFETY: the queue pair, and so its event descriptor, lives as long as the connection.
        Ok(self.connection().claim_event_fd()?.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }))
    }

    /// Ends one claim that `claim_doorbell` made.
    #[deprecated = "drop the `EventClaim` that `claim_event_fd` returns"]
    pub fn release_doorbell(&self) {
        self.connection().release_event_fd();
    }

    /// As [`EventClaim::drain`](crate::EventClaim::drain).
    #[deprecated = "use `EventClaim::drain`"]
    pub fn answer_doorbell(&self, hung_up: bool) {
        self.connection().drain_event_fd(hung_up);
    }
}
