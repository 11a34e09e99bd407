//! The reliable-connection queue pair as a trait, and the fabrics that provide one.
//!
//! A fabric offers what an RDMA adapter offers and knows nothing of SDP: connect with private
//! data, ordered Sends into posted receive buffers, RDMA Read and Write under a key, completions,
//! arm-and-sleep, disconnect.

pub mod capture;
pub mod descriptors;
mod fault;
mod handshake;
mod link;
mod memory;
mod queue_pair;
pub mod shm;
pub mod sim;
pub mod verbs;

pub use fault::{Fault, PostError};
pub use handshake::{Established, Handshake, Listener, QueueConfig, Step};
pub use link::Link;
pub use memory::{Access, Block, Region, Remote};
pub use queue_pair::{Arrival, Costs, HEAD_LEN, Head, Kind, Properties, QueuePair, Ticket, Work};
