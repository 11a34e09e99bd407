//! A listener and a stream for the tokio runtime, behind the `tokio` feature.
//!
//! They are used as [`tokio::net`]'s are, and need a runtime with its I/O driver enabled. Dropping
//! any of their futures loses nothing: no byte or connection is taken until the future is ready.
//!
//! ```
//! use sockets_direct::tokio::{SdpListener, SdpStream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
//! let listener = SdpListener::bind("127.0.0.1:0").await?;
//! let mut client = SdpStream::connect(listener.local_addr()?).await?;
//! let (mut server, _) = listener.accept().await?;
//!
//! client.write_u32(7).await?;
//! assert_eq!(server.read_u32().await?, 7);
//! # Ok::<(), std::io::Error>(())
//! # })?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod driver;
mod listener;
mod split;
mod stream;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

pub use listener::SdpListener;
use sdp_engine::misuse;
pub use split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
pub use stream::SdpStream;
use tokio::net::{ToSocketAddrs, lookup_host};

use crate::runtime::lock;

/// The task that last had to wait for one thing. A socket is given the slot's waker and not the
/// task's, so cancelled tasks do not pile up there.
#[derive(Default)]
struct Slot(Mutex<Option<Waker>>);

impl Slot {
    fn set(&self, task: &Waker) {
        lock(&self.0).get_or_insert_with(|| task.clone()).clone_from(task);
    }

    fn take(&self) -> Option<Waker> {
        lock(&self.0).take()
    }

    fn wake_task(&self) {
        if let Some(task) = self.take() {
            task.wake();
        }
    }
}

impl Wake for Slot {
    fn wake(self: Arc<Self>) {
        self.wake_task();
    }
}

async fn first_success<T, F: Future<Output = io::Result<T>>>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> F,
) -> io::Result<T> {
    let mut outcome = Err(misuse("could not resolve to any addresses"));
    for address in lookup_host(addresses).await? {
        outcome = attempt(address).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
