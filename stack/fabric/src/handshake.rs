//! Making a connection, without blocking.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::QueuePair;
use crate::verbs::CompletionGroup;
use crate::wire::cm::Change;

/// The queues that one end asks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueConfig {
    /// Receive buffers to post before the connection is made.
    pub receive_count: u32,
    /// Bytes in each of them.
    pub receive_size: u32,
    /// The most that [`QueuePair::grow_receives`] will be asked for.
    pub max_receive_count: u32,
    /// The group whose completion queues and descriptor the queue pair shares, on a fabric with
    /// [`completion_groups`](crate::Capabilities::completion_groups).
    pub group: Option<CompletionGroup>,
    /// The name by which that group reports the queue pair.
    pub tag: u64,
    /// The type of service of this end's packets, on a fabric that crosses a network.
    pub tos: Option<u8>,
    /// How long to go on without an answer from the peer, on a fabric that crosses a network.
    pub retry_time: Option<Duration>,
    /// The user can merge a shorter Send with later ones, so a fabric may refuse it for a moment.
    pub mergeable_below: usize,
    /// On `roce`, what happens to this end's packets.
    pub impairment: Option<crate::roce::Impairment>,
    /// What a tester wants wrong in this end's REQ or REP. Only `roce` writes those itself.
    #[doc(hidden)]
    pub cm_changes: Vec<Change>,
    /// On `shm`, where the connection may find its memory, and leave it.
    #[doc(hidden)]
    pub spares: Weak<crate::shm::Spares>,
}

impl QueueConfig {
    /// `count` receive buffers of `size` bytes, with no room to grow in number.
    pub fn new(count: u32, size: u32) -> Self {
        Self {
            receive_count: count,
            receive_size: size,
            max_receive_count: count,
            group: None,
            tag: 0,
            tos: None,
            retry_time: None,
            mergeable_below: usize::MAX,
            impairment: None,
            cm_changes: Vec::new(),
            spares: Weak::new(),
        }
    }
}

/// A bound port.
pub trait Listener: Send {
    /// The bound address, with the port that was chosen for port 0.
    fn local_addr(&self) -> SocketAddr;

    /// Readable when a connector is waiting.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Takes the next connector. An error, such as a lack of descriptors, spares the listener.
    fn poll_incoming(&mut self) -> io::Result<Option<Box<dyn Handshake>>>;

    /// How soon to poll again even if the descriptor stays silent, as while a device is missing.
    fn next_timeout(&self) -> Option<Duration> {
        None
    }

    /// Where this listener's connections wait, if it is inheritable. Each of its handshakes then
    /// ends in an error once it has been accepted, and goes on in the process that takes it from
    /// the queue. Listeners that were made by one call have the same queue.
    fn shared_queue(&self) -> Option<Arc<dyn SharedAcceptQueue>> {
        None
    }

    /// In a forked child: the listener, if the child can use it. Otherwise the child's copy is
    /// given up in a way that leaves the parent's alone.
    fn keep_after_fork(self: Box<Self>) -> Option<Box<dyn Listener>> {
        std::mem::forget(self);
        None
    }
}

/// Accepted connections that wait for any of the processes that share a listener.
pub trait SharedAcceptQueue: Send + Sync {
    /// Readable while a connection is waiting.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Whether a connection is waiting.
    fn is_occupied(&self) -> bool;

    /// Whether to answer more connectors.
    fn has_room(&self) -> bool;

    /// The next connection of the listener at `bound`. One poll establishes it.
    fn take(
        &self,
        bound: SocketAddr,
        config: &QueueConfig,
    ) -> io::Result<Option<Box<dyn Handshake>>>;
}

/// A connection in the making, at either end. Dropping it refuses or abandons the connection.
pub trait Handshake: Send {
    /// Readable when [`poll`](Self::poll) can go on. It is the same descriptor throughout, except
    /// that a poll which gives [`Step::Backlogged`] may have replaced it.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Whether that descriptor goes on to be the queue pair's [`event_fd`](QueuePair::event_fd).
    fn fd_becomes_event_fd(&self) -> bool {
        false
    }

    /// Goes as far as it can. Must not be called again after an error or `Established`.
    fn poll(&mut self) -> io::Result<Step>;

    /// Answers [`Step::Request`]: posts the receives, then sends `private_data` (196 bytes at most).
    fn accept(&mut self, config: &QueueConfig, private_data: &[u8]) -> io::Result<()>;

    /// Whether the peer is the kernel's SDP driver, which is known once it has sent private data.
    fn has_legacy_peer(&self) -> bool {
        false
    }
}

/// How far a handshake has come.
pub enum Step {
    /// Poll again when the descriptor is readable.
    Pending,
    /// The listener has not taken the request, as when its backlog is full. Poll again in a while;
    /// the descriptor will not tell.
    Backlogged,
    /// A connector sent this private data (56 bytes at most, perhaps padded with zeros).
    Request(Vec<u8>),
    /// The queue pair is ready.
    Established(Established),
}

/// A finished handshake.
pub struct Established {
    /// The queue pair.
    pub link: Box<dyn QueuePair>,
    /// This end's address.
    pub local: SocketAddr,
    /// The other end's address.
    pub peer: SocketAddr,
    /// What the other end sent in the handshake, perhaps padded with zeros.
    pub private_data: Vec<u8>,
}
