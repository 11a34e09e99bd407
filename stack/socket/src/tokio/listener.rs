//! The listener.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::{fmt, io};

use sdp_engine::is_would_block;
use tokio::net::ToSocketAddrs;
use tokio::sync::Notify;
use tokio::task::coop;

use super::{SdpStream, Slot, first_success};

/// Those who wait for a connection.
#[derive(Default)]
struct Acceptors {
    futures: Notify,
    poller: Slot,
}

impl Wake for Acceptors {
    fn wake(self: Arc<Self>) {
        self.futures.notify_waiters();
        self.poller.wake_task();
    }
}

/// A port that accepts SDP connections, used as a [`tokio::net::TcpListener`] is.
pub struct SdpListener {
    listener: crate::SdpListener,
    acceptors: Arc<Acceptors>,
}

impl SdpListener {
    /// Listens with the settings of the environment.
    pub async fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::new(
            first_success(addresses, |address| ready(crate::SdpListener::bind(address))).await?,
        )
    }

    /// Takes over a listener, such as one from a [`Builder`](crate::Builder), and makes it
    /// non-blocking.
    pub fn new(listener: crate::SdpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, acceptors: Arc::default() })
    }

    /// The listener inside.
    pub fn get_ref(&self) -> &crate::SdpListener {
        &self.listener
    }

    /// The bound address, with the port that was chosen for port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Takes the next connection. Any number of tasks may wait here.
    pub async fn accept(&self) -> io::Result<(SdpStream, SocketAddr)> {
        coop::consume_budget().await;
        loop {
            let arrival = self.acceptors.futures.notified();
            match self.accept_or_arm() {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => arrival.await,
            }
        }
    }

    /// As [`accept`](Self::accept). Only the task that polled last is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(SdpStream, SocketAddr)>> {
        let budget = std::task::ready!(coop::poll_proceed(cx));
        self.acceptors.poller.set(cx.waker());
        let outcome = std::task::ready!(self.accept_or_arm());
        budget.made_progress();
        Poll::Ready(outcome)
    }

    fn accept_or_arm(&self) -> Poll<io::Result<(SdpStream, SocketAddr)>> {
        loop {
            let outcome = self.listener.accept();
            if !is_would_block(&outcome) {
                let (stream, peer) = outcome?;
                return Poll::Ready(Ok((SdpStream::new(stream)?, peer)));
            }
            if self.listener.arm(&self.acceptors.clone().into()).is_empty() {
                return Poll::Pending;
            }
        }
    }
}

impl fmt::Debug for SdpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.listener.fmt(f)
    }
}
