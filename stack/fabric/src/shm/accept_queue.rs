//! Where answered connectors wait until any of the processes that share a listener takes them.
//!
//! It is a socket pair, so the kernel keeps them for as long as one of those processes lives.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::greeting::Greeting;
use crate::descriptors::place;
use crate::{Handshake, QueueConfig, SharedAcceptQueue};

/// A queue of connections that survives `fork`.
#[derive(Debug)]
pub struct AcceptQueue {
    entrance: OwnedFd,
    exit: OwnedFd,
}

fn is_ready(fd: &OwnedFd, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(fd, events)], Some(&Timespec::default())) == Ok(1)
}

impl AcceptQueue {
    /// An empty one.
    pub fn new() -> io::Result<Arc<Self>> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (entrance, exit) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        // The system's limit applies instead, if it is lower.
        net::sockopt::set_socket_send_buffer_size(&entrance, 1 << 20)?;
        Ok(Arc::new(Self { entrance: place(entrance), exit: place(exit) }))
    }

    /// Readable while a connection is waiting.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.exit.as_fd()
    }

    /// Whether a connection is waiting.
    pub fn is_occupied(&self) -> bool {
        is_ready(&self.exit, PollFlags::IN)
    }

    /// Whether to answer more connectors. Three quarters are kept for those being answered.
    pub fn has_room(&self) -> bool {
        is_ready(&self.entrance, PollFlags::OUT)
    }

    pub(super) fn put(
        &self,
        request: &Greeting,
        socket: &OwnedFd,
        file: &OwnedFd,
    ) -> io::Result<()> {
        request.send(&self.entrance, &[socket.as_fd(), file.as_fd()])
    }

    /// The connector's greeting, its socket and its shared memory.
    pub(super) fn next(&self) -> io::Result<Option<(Greeting, OwnedFd, OwnedFd)>> {
        // Descriptors that find no free number would be lost with the message.
        drop((self.exit.try_clone()?, self.exit.try_clone()?));
        match Greeting::receive(&self.exit)? {
            None => Ok(None),
            Some((request, [Some(socket), Some(file)])) => Ok(Some((request, place(socket), file))),
            Some(_) => Err(rustix::io::Errno::MFILE.into()),
        }
    }
}

impl SharedAcceptQueue for AcceptQueue {
    fn fd(&self) -> BorrowedFd<'_> {
        Self::fd(self)
    }

    fn is_occupied(&self) -> bool {
        Self::is_occupied(self)
    }

    fn has_room(&self) -> bool {
        Self::has_room(self)
    }

    fn take(
        &self,
        bound: SocketAddr,
        config: &QueueConfig,
    ) -> io::Result<Option<Box<dyn Handshake>>> {
        Self::take(self, bound, config)
    }
}
