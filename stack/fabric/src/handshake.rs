//! Making a connection, without blocking.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use crate::QueuePair;
use crate::verbs::CompletionGroup;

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
    /// On `verbs`, the group whose completion queues and descriptor the queue pair shares.
    pub group: Option<CompletionGroup>,
    /// The name by which that group reports the queue pair.
    pub tag: u64,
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
}

/// A connection in the making, at either end. Dropping it refuses or abandons the connection.
pub trait Handshake: Send {
    /// Readable when [`poll`](Self::poll) has news. It is the same descriptor throughout.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Goes as far as it can. Must not be called again after an error or `Established`.
    fn poll(&mut self) -> io::Result<Step>;

    /// Answers [`Step::Request`]: posts the receives, then sends `private_data` (196 bytes at most).
    fn accept(&mut self, config: &QueueConfig, private_data: &[u8]) -> io::Result<()>;
}

/// How far a handshake has come.
pub enum Step {
    /// Poll again when the descriptor is readable.
    Pending,
    /// The listener's backlog is full. Poll again in a while; the descriptor will not tell.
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
