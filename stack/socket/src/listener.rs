//! The listener. The background thread makes its connections, so that they need no `accept`.

mod inherit;

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io, mem};

use sdp_fabric::{Kind, ListenOptions, Port, SharedAcceptQueue};

use crate::background::{Cause, Tended, Watch, lock};
use crate::connection::Connection;
use crate::engine::would_block;
use crate::fork::Home;
use crate::mio_source::Registration;
use crate::readiness::Wakers;
use crate::stream::checked_ttl;
use crate::survey::Socket;
use crate::{Builder, Readiness, SdpStream, Transport, lifecycle};

const DEFAULT_BACKLOG: u32 = 128;

/// Connectors that the fabric keeps waiting while the backlog is full.
const FABRIC_BACKLOG: u32 = 4096;

/// Beyond this many unfinished handshakes the oldest is dropped, so silent clients block nobody.
const MAX_HANDSHAKES: usize = 256;

/// Connectors taken in one go, before other sockets get their turn.
const BATCH: usize = 32;

/// How soon to try again after running out of descriptors or memory.
const RETRY: Duration = Duration::from_millis(20);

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

pub(crate) struct Acceptor {
    pub settings: Arc<Builder>,
    address: SocketAddr,
    background: Home,
    pub id: usize,
    this: Weak<Self>,
    queue: Mutex<Queue>,
    arrived: Condvar,
}

pub(crate) struct Queue {
    /// Empty once the listener has been closed.
    ports: Vec<Port>,
    /// Where an inheritable listener's connections wait, instead of in `ready`.
    lobby: Option<(Kind, Arc<dyn SharedAcceptQueue>)>,
    /// The lobby has not been seen empty since it last had news.
    lobby_rang: bool,
    handshakes: VecDeque<Arc<Connection>>,
    ready: VecDeque<SdpStream>,
    /// The backlog was full, so connectors may be waiting in the fabric.
    paused: bool,
    wakers: Wakers,
    /// The waker that stands for a `mio` registration.
    mio: Option<Waker>,
    nonblocking: bool,
    ttl: u8,
}

fn bind_ports(address: SocketAddr, settings: &Builder) -> io::Result<Vec<Port>> {
    let mut options = ListenOptions::new(FABRIC_BACKLOG);
    options.only_v6 = settings.only_v6 == Some(true);
    options.inheritable = settings.inheritable == Some(true);
    options.rendezvous = settings.rendezvous.as_deref();
    sdp_fabric::listen(settings.transport.unwrap_or_default().kind(), address, &options)
}

impl Acceptor {
    fn lock(&self) -> io::Result<MutexGuard<'_, Queue>> {
        if lifecycle::is_current(&self.background) { Ok(lock(&self.queue)) } else { self.take_up() }
    }

    fn close(&self) {
        if self.close_if_dormant() {
            return;
        }
        let Ok(mut queue) = self.lock() else { return };
        if let Some((_, lobby)) = queue.lobby.take() {
            self.background.unwatch(lobby.fd(), Watch::Lifeline);
        }
        for (_, port) in queue.ports.drain(..) {
            self.background.unwatch(port.fd(), Watch::Doorbell);
        }
        let (handshakes, ready) = (mem::take(&mut queue.handshakes), mem::take(&mut queue.ready));
        self.announce(&mut queue);
        drop(queue);
        self.background.remove(self.id);
        handshakes.iter().for_each(|handshake| handshake.refuse());
        ready.iter().for_each(SdpStream::abort);
        tracing::debug!(address = %self.address, "stopped listening");
    }

    fn backlog(&self) -> u32 {
        self.settings.backlog.unwrap_or(DEFAULT_BACKLOG).max(1)
    }

    /// Its line in a survey.
    pub fn describe(&self) -> Socket {
        let queue = lock(&self.queue);
        let mut fabrics: Vec<_> = queue.ports.iter().map(|&(kind, _)| kind).collect();
        fabrics.sort_by_key(|&kind| Transport::of(kind) as usize);
        fabrics.dedup();
        Socket {
            transport: Some(fabrics.into_iter().map(Kind::name).collect::<Vec<_>>().join("+")),
            state: "listen".into(),
            local: Some(self.address),
            receive_queue: Some(queue.ready.len() as u64),
            send_queue: Some(self.backlog().into()),
            ..Socket::default()
        }
    }

    fn announce(&self, queue: &mut Queue) {
        self.arrived.notify_all();
        queue.wakers.wake(Readiness::READ, Readiness::READ);
        if let Some(mio) = &queue.mio {
            mio.wake_by_ref();
        }
    }

    pub fn handshake_ended(&self, stream: SdpStream, is_open: bool) {
        let mut queue = lock(&self.queue);
        queue.handshakes.retain(|handshake| !Arc::ptr_eq(handshake, stream.connection()));
        if is_open && !queue.ports.is_empty() {
            queue.ready.push_back(stream);
            return self.announce(&mut queue);
        }
        drop(queue);
        stream.abort();
    }

    /// The next connector, and the handshake that has to make way for it.
    fn take_connector(self: &Arc<Self>) -> Option<(Arc<Connection>, Option<Arc<Connection>>)> {
        let mut queue = lock(&self.queue);
        queue.paused = queue.ready.len() >= self.backlog() as usize;
        if queue.lobby.as_ref().is_some_and(|(_, lobby)| !lobby.has_room()) {
            // Whichever process makes room, this one would not hear of it.
            self.background.visit_in(self.id, RETRY);
            queue.paused = true;
        }
        if queue.paused || queue.ports.is_empty() {
            return None;
        }
        // Neither fabric may starve the other.
        queue.ports.rotate_left(1);
        let (kind, handshake) =
            queue.ports.iter_mut().find_map(|(kind, port)| match port.poll_incoming() {
                Ok(handshake) => Some((*kind, handshake?)),
                Err(error) => {
                    tracing::warn!(address = %self.address, %error, "cannot take a connection");
                    self.background.visit_in(self.id, RETRY);
                    None
                }
            })?;
        let connection = Connection::incoming(self.background.get(), handshake, kind, self);
        queue.handshakes.push_back(connection.clone());
        let is_crowded = queue.handshakes.len() > MAX_HANDSHAKES;
        Some((connection, if is_crowded { queue.handshakes.pop_front() } else { None }))
    }
}

impl Tended for Acceptor {
    fn tend(self: Arc<Self>, cause: Cause) {
        if cause == Cause::Lifeline {
            self.note_lobby();
        }
        for _ in 0..BATCH {
            let Some((connection, oldest)) = self.take_connector() else { return };
            if let Some(oldest) = oldest {
                oldest.refuse();
            }
            connection.tend(Cause::Lifeline);
        }
        self.background.visit_in(self.id, Duration::ZERO);
    }
}

impl SdpListener {
    pub(crate) fn open(address: SocketAddr, settings: Arc<Builder>) -> io::Result<Self> {
        let background = lifecycle::background()?;
        let ports = bind_ports(address, &settings)?;
        let lobby = ports.iter().find_map(|(kind, port)| Some((*kind, port.shared_queue()?)));
        let (address, id) = (ports[0].1.local_addr(), background.new_id());
        let queue = Mutex::new(Queue {
            ports,
            lobby,
            lobby_rang: false,
            handshakes: VecDeque::new(),
            ready: VecDeque::new(),
            paused: false,
            wakers: Wakers::default(),
            mio: None,
            nonblocking: false,
            ttl: 64,
        });
        let owner = Owner(Arc::new_cyclic(|this| Acceptor {
            this: this.clone(),
            settings,
            address,
            background: Home::new(background),
            id,
            queue,
            arrived: Condvar::new(),
        }));
        background.insert(id, owner.0.clone());
        owner.0.watch(&*owner.0.lock()?)?;
        tracing::debug!(%address, "listening");
        Ok(Self { registration: None, owner: Arc::new(owner) })
    }

    /// Listens with the settings of the environment. A [`Builder`] can set them in code.
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Builder::new().bind(addresses)
    }

    /// The bound address, with the port that was chosen for port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.owner.0.address)
    }

    /// Another handle to the same listener.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { registration: None, owner: self.owner.clone() })
    }

    /// Takes the next connection. It blocks, even if the listener does not.
    pub fn accept(&self) -> io::Result<(SdpStream, SocketAddr)> {
        let acceptor = &self.owner.0;
        let mut queue = acceptor.lock()?;
        let stream = loop {
            match acceptor.next_stream(&mut queue)? {
                Some(stream) => break stream,
                None if queue.ports.is_empty() => {
                    return Err(io::Error::from_raw_os_error(libc::EINVAL));
                }
                None if queue.nonblocking => return Err(would_block()),
                None => {
                    queue = acceptor.arrived.wait(queue).unwrap_or_else(PoisonError::into_inner)
                }
            }
        };
        if mem::take(&mut queue.paused) {
            acceptor.background.visit_in(acceptor.id, Duration::ZERO);
        }
        drop(queue);
        let peer = stream.peer_addr()?;
        Ok((stream, peer))
    }

    /// Calls [`accept`](Self::accept) for ever.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// Only remembered: the fabric chooses the hop limit.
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
    pub fn poll_ready(&self) -> Readiness {
        self.owner.0.lock().map_or(Readiness::READ, |mut queue| queue.readiness())
    }

    /// As [`poll_ready`](Self::poll_ready). If it is not ready, `waker` is woken once when it is.
    pub fn arm(&self, waker: &Waker) -> Readiness {
        let Ok(mut queue) = self.owner.0.lock() else { return Readiness::READ };
        let ready = queue.readiness();
        if ready.is_empty() {
            queue.wakers.add(Readiness::READ, waker);
        }
        ready
    }

    /// Forgets a waker that was given to [`arm`](Self::arm).
    pub fn disarm(&self, waker: &Waker) {
        if let Ok(mut queue) = self.owner.0.lock() {
            queue.wakers.remove(Readiness::all(), waker);
        }
    }

    pub(crate) fn set_mio(&self, waker: Option<Waker>) -> io::Result<()> {
        let mut queue = self.owner.0.lock()?;
        queue.mio = waker;
        if !queue.readiness().is_empty() {
            self.owner.0.announce(&mut queue);
        }
        Ok(())
    }
}

impl Queue {
    fn readiness(&mut self) -> Readiness {
        self.lobby_rang =
            self.lobby_rang && self.lobby.as_ref().is_some_and(|(_, lobby)| lobby.is_occupied());
        if self.ready.is_empty() && !self.lobby_rang && !self.ports.is_empty() {
            Readiness::empty()
        } else {
            Readiness::READ
        }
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
