//! The listener, as programs see it.

mod acceptor;

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io};

use acceptor::Acceptor;

use sdp_engine::Readiness;

use crate::config::Config;
use crate::connection::Driver;
use crate::registration::Registration;
use crate::stream::{SdpStream, checked_ttl};

/// A port that accepts SDP connections, used as a [`std::net::TcpListener`] is.
///
/// ```
/// use sockets_direct::{SdpListener, SdpStream};
///
/// let listener = SdpListener::bind("127.0.0.1:0")?;
/// let client = SdpStream::connect(listener.local_addr()?)?;
/// let (_server, address) = listener.accept()?;
/// assert_eq!(address, client.local_addr()?);
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Differences from TCP
///
/// - TCP clients cannot reach it. [`SdpOrTcpListener`](crate::SdpOrTcpListener) takes both kinds.
/// - SDP's ports are apart from TCP's, so `ss` does not list it. `sdp stat` does.
/// - On `shm`, a port has one listener for each IP version, not one for each address, and a port
///   below 1024 needs root.
/// - A non-blocking `accept` may give `WouldBlock` for a moment after the peer's `connect` has returned.
pub struct SdpListener {
    pub(crate) registration: Option<Registration>,
    owner: Arc<Owner>,
}

/// Shared by a listener's clones.
struct Owner(Arc<Acceptor>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl SdpListener {
    pub(crate) fn open(address: SocketAddr, config: Arc<Config>) -> io::Result<Self> {
        Ok(Self { registration: None, owner: Arc::new(Owner(Acceptor::bind(address, config)?)) })
    }

    /// The bound address, with the port that was chosen for port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.owner.0.address)
    }

    /// Another handle to the same listener.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { registration: None, owner: self.owner.clone() })
    }

    /// Waits for the next connection. The new stream is blocking, even if the listener is not.
    ///
    /// # Errors
    /// `WouldBlock` if the listener is non-blocking and no connection waits. `InvalidInput` after
    /// [`shutdown`](Self::shutdown).
    pub fn accept(&self) -> io::Result<(SdpStream, SocketAddr)> {
        let stream = SdpStream::new(self.owner.0.accept()?);
        let peer = stream.peer_addr()?;
        Ok((stream, peer))
    }

    /// Calls [`accept`](Self::accept) for ever.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// Only remembers the value: unlike TCP, the fabric chooses the hop limit.
    ///
    /// # Errors
    /// `InvalidInput` unless the value is from 1 to 255.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.owner.0.lock()?.ttl = checked_ttl(ttl)?;
        Ok(())
    }

    /// See [`set_ttl`](Self::set_ttl).
    pub fn ttl(&self) -> io::Result<u32> {
        Ok(self.owner.0.lock()?.ttl.into())
    }

    /// Always `None`: a failed handshake costs only that connection.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.owner.0.lock().map(|_| None)
    }

    /// Makes `accept` give `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.owner.0.lock()?.nonblocking = nonblocking;
        Ok(())
    }

    /// Frees the port, resets connections that were not accepted, and makes `accept` fail.
    pub fn shutdown(&self) {
        self.owner.0.close();
    }

    /// `READ` if `accept` would not wait.
    #[doc(hidden)]
    pub fn poll_ready(&self) -> Readiness {
        self.owner.0.lock().map_or(Readiness::READ, |mut queue| queue.readiness())
    }

    /// As [`poll_ready`](Self::poll_ready). If it is not ready, `waker` is woken once when it is.
    #[doc(hidden)]
    pub fn arm(&self, waker: &Waker) -> Readiness {
        let Ok(mut queue) = self.owner.0.lock() else { return Readiness::READ };
        let ready = queue.readiness();
        if ready.is_empty() {
            queue.wakers.add(Readiness::READ, waker, false);
        }
        ready
    }

    /// Forgets a waker that was given to [`arm`](Self::arm).
    #[doc(hidden)]
    pub fn disarm(&self, waker: &Waker) {
        if let Ok(mut queue) = self.owner.0.lock() {
            queue.wakers.remove(Readiness::all(), waker);
        }
    }

    pub(crate) fn drive_handshakes(&self, driver: Driver) {
        self.owner.0.drive_handshakes(driver);
    }

    pub(crate) fn refuse_connectors(&self) {
        self.owner.0.refuse_connectors();
    }

    pub(crate) fn set_edge(&self, waker: Option<Waker>) -> io::Result<()> {
        let mut queue = self.owner.0.lock()?;
        queue.edge = waker;
        if !queue.readiness().is_empty() {
            self.owner.0.wake_all(&mut queue);
        }
        Ok(())
    }
}

// As for std's sockets: a panic in a call leaves no state that a later call could trip over.
impl std::panic::UnwindSafe for SdpListener {}
impl std::panic::RefUnwindSafe for SdpListener {}

impl fmt::Debug for SdpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SdpListener").field("addr", &self.owner.0.address).finish()
    }
}

/// The connections of a listener, from [`SdpListener::incoming`].
#[derive(Debug)]
#[must_use = "iterators are lazy"]
pub struct Incoming<'a>(&'a SdpListener);

impl Iterator for Incoming<'_> {
    type Item = io::Result<SdpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

impl std::iter::FusedIterator for Incoming<'_> {}
