//! A queue pair between two processes on one host, with no system call while both are busy.
//!
//! An abstract Unix socket named after the port carries the handshake and a sealed memfd. It then
//! carries notifications, and tells of the peer's death. A Send is copied into a ring in the
//! mapping, which is the peer's receive memory, so it outlives the process that sent it.
//!
//! The peer can write any byte of the mapping at any time. So each end keeps its own positions in
//! private memory, copies a header out before checking it, and never lends the mapping as a slice.

mod accept_queue;
mod address;
mod arena;
mod bulk;
mod fabric;
mod greeting;
mod handshake;
mod inbox;
mod key_slot;
mod keys;
mod layout;
mod local;
mod mapping;
mod meeting;
mod outbox;
mod queue_pair;
mod spares;
mod waiter;
mod wake;

pub use accept_queue::AcceptQueue;
pub(crate) use fabric::ShmFabric;
pub use handshake::{connect, connect_named, listen, listen_into, listen_named, peer_credentials};
pub use layout::TOP_RING;
pub use local::is_local;
pub use queue_pair::{Positions, ShmQueuePair, has_woken_peer};
#[doc(hidden)]
pub use spares::Spares;
pub use waiter::{Awaited, Waiter};
pub use wake::Armed;

pub use crate::Peeked;
#[allow(deprecated)]
pub use crate::deprecated::Lobby;
