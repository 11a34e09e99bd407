//! Listening and connecting.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketFlags, UCred};

use super::address::{self, FIRST_UNPRIVILEGED};
use super::greeting::Greeting;
use super::layout::Side;
use super::mapping::Mapping;
use super::{AcceptQueue, ShmQueuePair};
use crate::descriptors::place;
use crate::{Established, Handshake, Listener, QueueConfig, SharedAcceptQueue, Step};

/// Listens on an address of this host. A port has one listener for each IP version, whatever its
/// address. One on an IPv4-mapped address takes IPv4 connectors, and sees them as mapped.
pub fn listen(address: SocketAddr, backlog: u32) -> io::Result<Box<dyn Listener>> {
    listen_into(address, backlog, None)
}

/// As [`listen`]. With a queue, each handshake ends in an error once it has been accepted, and goes
/// on in whichever process takes it from there.
pub fn listen_into(
    address: SocketAddr,
    backlog: u32,
    queue: Option<Arc<AcceptQueue>>,
) -> io::Result<Box<dyn Listener>> {
    address::require_local(address.ip())?;
    let (socket, port) = address::bind(address.ip(), address.port())?;
    net::listen(&socket, backlog.try_into().unwrap_or(i32::MAX))?;
    Ok(Box::new(ShmListener { socket, address: SocketAddr::new(address.ip(), port), queue }))
}

/// Listens under an abstract socket name, and holds no port. `address` is only what both ends show.
pub fn listen_named(
    name: &str,
    address: SocketAddr,
    backlog: u32,
) -> io::Result<Box<dyn Listener>> {
    listen_named_into(name, address, backlog, None)
}

pub(super) fn listen_named_into(
    name: &str,
    address: SocketAddr,
    backlog: u32,
    queue: Option<Arc<AcceptQueue>>,
) -> io::Result<Box<dyn Listener>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None)?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&socket, backlog.try_into().unwrap_or(i32::MAX))?;
    Ok(Box::new(ShmListener { socket: place(socket), address, queue }))
}

/// Starts a connection to a listener on this host. `private_data` is given the local address.
pub fn connect(
    source: Option<IpAddr>,
    to: SocketAddr,
    config: &QueueConfig,
    private_data: impl FnOnce(SocketAddr) -> Vec<u8> + Send + 'static,
) -> io::Result<Box<dyn Handshake>> {
    connect_named(None, source, to, config, private_data)
}

/// As [`connect`]. With a name, the listener is one from [`listen_named`].
pub fn connect_named(
    name: Option<&str>,
    source: Option<IpAddr>,
    mut to: SocketAddr,
    config: &QueueConfig,
    private_data: impl FnOnce(SocketAddr) -> Vec<u8> + Send + 'static,
) -> io::Result<Box<dyn Handshake>> {
    to.set_ip(address::destination(to.ip()));
    address::require_local(to.ip())?;
    let source = source.filter(|source| !source.is_unspecified());
    source.map_or(Ok(()), address::require_local)?;
    if source.is_some_and(|source| source.is_ipv4() != to.is_ipv4()) {
        let reason = "the source and the destination are of different IP versions";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
    }
    let (socket, port) = address::bind(to.ip(), 0)?;
    let local = SocketAddr::new(source.unwrap_or(to.ip()), port);
    let name = match name {
        Some(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
        None => address::name_of(to.ip(), to.port())?,
    };
    let stage = Stage::Dialling { name, private_data: private_data(local), config: config.clone() };
    Ok(Box::new(ShmHandshake { socket: Some(socket), local, peer: to, credentials: None, stage }))
}

impl AcceptQueue {
    /// The next connection of the listener at `bound`. One poll establishes it.
    pub fn take(
        &self,
        bound: SocketAddr,
        config: &QueueConfig,
    ) -> io::Result<Option<Box<dyn Handshake>>> {
        let Some((request, socket, file)) = self.next()? else { return Ok(None) };
        // This is the greeting as the listener would have sent it, so the source is its own.
        let Greeting { source: local, destination: peer, private_data } = request;
        let name = net::getpeername(&socket)?.and_then(|name| SocketAddrUnix::try_from(name).ok());
        let port = name.and_then(|name| address::port_of(peer, &name)).unwrap_or(0);
        let mapping = Mapping::adopt(file)?;
        let mut handshake = ShmHandshake {
            socket: Some(socket),
            local: SocketAddr::new(address::as_seen_by(bound.ip(), local), bound.port()),
            peer: SocketAddr::new(address::as_seen_by(bound.ip(), peer), port),
            credentials: None,
            stage: Stage::Accepted { mapping, private_data, config: config.clone() },
        };
        handshake.check_credentials()?;
        Ok(Some(Box::new(handshake)))
    }
}

/// Who is at the other end of a Unix socket. A peer in another PID namespace has pid 0, which
/// rustix's type cannot hold.
pub fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, into) = (std::os::fd::AsRawFd::as_raw_fd(&socket), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `len` bytes into `peer`.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

struct ShmListener {
    socket: OwnedFd,
    address: SocketAddr,
    queue: Option<Arc<AcceptQueue>>,
}

impl Listener for ShmListener {
    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn poll_incoming(&mut self) -> io::Result<Option<Box<dyn Handshake>>> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (socket, name) = match net::acceptfrom_with(&self.socket, flags) {
            Err(Errno::AGAIN) => return Ok(None),
            accepted => accepted?,
        };
        let name = name.and_then(|name| SocketAddrUnix::try_from(name).ok());
        let port =
            name.as_ref().and_then(|name| address::port_of(self.address.ip(), name)).unwrap_or(0);
        let (local, peer) = (self.address, SocketAddr::new(self.address.ip(), port));
        let (socket, stage) = (Some(place(socket)), Stage::AwaitingRequest(self.queue.clone()));
        Ok(Some(Box::new(ShmHandshake { socket, local, peer, credentials: None, stage })))
    }

    fn shared_queue(&self) -> Option<Arc<dyn SharedAcceptQueue>> {
        Some(self.queue.clone()?)
    }

    fn keep_after_fork(self: Box<Self>) -> Option<Box<dyn Listener>> {
        self.queue.is_some().then_some(self)
    }
}

enum Stage {
    Dialling {
        name: SocketAddrUnix,
        private_data: Vec<u8>,
        config: QueueConfig,
    },
    AwaitingReply {
        mapping: Mapping,
        config: QueueConfig,
    },
    AwaitingRequest(Option<Arc<AcceptQueue>>),
    Requested {
        mapping: Mapping,
        private_data: Vec<u8>,
        onward: Option<(Arc<AcceptQueue>, OwnedFd)>,
    },
    Queued,
    Accepted {
        mapping: Mapping,
        private_data: Vec<u8>,
        config: QueueConfig,
    },
    Over,
}

struct ShmHandshake {
    /// Present until the queue pair takes it.
    socket: Option<OwnedFd>,
    local: SocketAddr,
    peer: SocketAddr,
    credentials: Option<UCred>,
    stage: Stage,
}

fn refused(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionRefused, reason)
}

impl ShmHandshake {
    fn socket(&self) -> &OwnedFd {
        self.socket.as_ref().expect("a handshake is not used after it has ended")
    }

    fn greet(&self, private_data: Vec<u8>, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let (source, destination) = (self.local.ip(), self.peer.ip());
        match (Greeting { source, destination, private_data }).send(self.socket(), file.as_slice())
        {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                Err(Errno::CONNREFUSED.into())
            }
            sent => sent,
        }
    }

    fn check_credentials(&mut self) -> io::Result<()> {
        let peer = peer_credentials(self.socket().as_fd())?;
        if self.peer.port() < FIRST_UNPRIVILEGED && peer.uid != 0 {
            return Err(refused("the peer holds a port below 1024, but is not root"));
        }
        let (uid, gid) = (rustix::fs::Uid::from_raw(peer.uid), rustix::fs::Gid::from_raw(peer.gid));
        self.credentials =
            rustix::process::Pid::from_raw(peer.pid).map(|pid| UCred { pid, uid, gid });
        Ok(())
    }

    fn dial(
        &mut self,
        name: SocketAddrUnix,
        private_data: Vec<u8>,
        config: QueueConfig,
    ) -> io::Result<Step> {
        match net::connect(self.socket(), &name) {
            Err(Errno::AGAIN) => {
                self.stage = Stage::Dialling { name, private_data, config };
                return Ok(Step::Backlogged);
            }
            connected => connected?,
        }
        self.check_credentials()?;
        let (mapping, file) = Mapping::create()?;
        self.greet(private_data, Some(file.as_fd()))?;
        self.stage = Stage::AwaitingReply { mapping, config };
        Ok(Step::Pending)
    }

    fn take_request(&mut self, queue: Option<Arc<AcceptQueue>>) -> io::Result<Step> {
        let received = Greeting::receive(self.socket()).inspect_err(|error| {
            if error.kind() == io::ErrorKind::Unsupported {
                let _ = self.greet(Vec::new(), None);
            }
        });
        let Some((Greeting { source, destination, private_data }, [file, _])) = received? else {
            self.stage = Stage::AwaitingRequest(queue);
            return Ok(Step::Pending);
        };
        let bound = self.local.ip();
        if !address::serves(bound, destination) || source.is_ipv4() != destination.is_ipv4() {
            return Err(refused("the connector asked for another address"));
        }
        address::require_local(source)?;
        if destination != source {
            address::require_local(destination)?;
        }
        self.check_credentials()?;
        self.local.set_ip(address::as_seen_by(bound, destination));
        self.peer.set_ip(address::as_seen_by(bound, source));
        let file = file.ok_or_else(|| refused("the connector's shared memory did not arrive"))?;
        let (mapping, onward) = (Mapping::adopt(&file)?, queue.map(|queue| (queue, file)));
        self.stage = Stage::Requested { mapping, private_data: private_data.clone(), onward };
        Ok(Step::Request(private_data))
    }

    fn establish(
        &mut self,
        mapping: Mapping,
        side: Side,
        config: &QueueConfig,
        private_data: Vec<u8>,
    ) -> io::Result<Step> {
        let socket = self.socket.take().ok_or(io::ErrorKind::NotConnected)?;
        let link = Box::new(ShmQueuePair::new(mapping, side, socket, self.credentials, config));
        Ok(Step::Established(Established {
            link,
            local: self.local,
            peer: self.peer,
            private_data,
        }))
    }
}

impl Handshake for ShmHandshake {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket().as_fd()
    }

    fn fd_becomes_event_fd(&self) -> bool {
        true
    }

    fn poll(&mut self) -> io::Result<Step> {
        match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Dialling { name, private_data, config } => self.dial(name, private_data, config),
            Stage::AwaitingReply { mapping, config } => match Greeting::receive(self.socket())? {
                Some((reply, _)) => {
                    self.establish(mapping, Side::Connector, &config, reply.private_data)
                }
                None => {
                    self.stage = Stage::AwaitingReply { mapping, config };
                    Ok(Step::Pending)
                }
            },
            Stage::AwaitingRequest(queue) => self.take_request(queue),
            Stage::Queued => {
                Err(io::Error::other("the connection waits in the shared accept queue"))
            }
            Stage::Accepted { mapping, private_data, config } => {
                self.establish(mapping, Side::Acceptor, &config, private_data)
            }
            waiting @ (Stage::Requested { .. } | Stage::Over) => {
                self.stage = waiting;
                Ok(Step::Pending)
            }
        }
    }

    fn accept(&mut self, config: &QueueConfig, reply: &[u8]) -> io::Result<()> {
        let Stage::Requested { mapping, private_data, onward } =
            std::mem::replace(&mut self.stage, Stage::Over)
        else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "there is no request to accept",
            ));
        };
        self.greet(reply.to_vec(), None)?;
        if let Some((queue, file)) = onward {
            self.stage = Stage::Queued;
            let (source, destination) = (self.local.ip(), self.peer.ip());
            return queue.put(
                &Greeting { source, destination, private_data },
                self.socket(),
                &file,
            );
        }
        self.stage = Stage::Accepted { mapping, private_data, config: config.clone() };
        Ok(())
    }
}
