//! Listening and connecting.
//!
//! A process that shares a listener may close it or die at any moment of a handshake. So it leaves
//! the request unread in the socket, and reads it only to refuse it or to take the connection. The
//! kernel tells a connector that its request was dropped unread, and that connector dials again.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketFlags, UCred};

use super::address::{self, FIRST_UNPRIVILEGED};
use super::greeting::{Greeting, MOST_DATA_WITH_KEY, Version};
use super::layout::{FULL_FILE_LEN, Side};
use super::local::require_local;
use super::mapping::{Mapping, file_limit_error};
use super::meeting::{self, Addresses, Entry, Key, Verifier};
use super::spares::{Destination, Label, new_key};
use super::{AcceptQueue, ShmQueuePair, Spares};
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
    require_local(address.ip())?;
    let (socket, port) = address::bind(address.ip(), address.port())?;
    net::listen(&socket, backlog.try_into().unwrap_or(i32::MAX))?;
    let address = SocketAddr::new(address.ip(), port);
    Ok(Box::new(ShmListener { socket, address, is_named: false, queue, entry: None }))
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
    let socket = address::socket()?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&socket, backlog.try_into().unwrap_or(i32::MAX))?;
    Ok(Box::new(ShmListener { socket, address, is_named: true, queue, entry: None }))
}

/// Listens for connectors in other network namespaces. Another listener holds the port or the name.
pub(super) fn listen_in_directory(
    directory: &Path,
    name: Option<&str>,
    address: SocketAddr,
    backlog: u32,
    queue: Option<Arc<AcceptQueue>>,
) -> io::Result<Box<dyn Listener>> {
    let key = Key::new(name, address.ip(), address.port());
    let (socket, entry) =
        meeting::publish(directory, &key, backlog.try_into().unwrap_or(i32::MAX))?;
    let (is_named, entry) = (name.is_some(), Some(entry));
    Ok(Box::new(ShmListener { socket, address, is_named, queue, entry }))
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
    require_local(to.ip())?;
    let source = source.filter(|source| !source.is_unspecified());
    source.map_or(Ok(()), require_local)?;
    if source.is_some_and(|source| source.is_ipv4() != to.is_ipv4()) {
        let reason = "the source and the destination are of different IP versions";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
    }
    let is_named = name.is_some();
    let (socket, port) = bind_connector(to.ip(), is_named)?;
    let local = SocketAddr::new(source.unwrap_or(to.ip()), port);
    let name = match name {
        Some(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
        None => address::name_of(to.ip(), to.port())?,
    };
    let (name, private_data) = (Some(name), private_data(local));
    let stage = Stage::Dialling(Dial { name, private_data, config: config.clone() });
    Ok(Box::new(ShmHandshake::new(socket, local, to, is_named, stage)))
}

/// Goes on with a socket whose listener has proved its address. A request that the listener drops
/// unread is an error, because a new socket needs a new proof.
pub(super) fn greet_proven(
    socket: OwnedFd,
    (local, peer): (SocketAddr, SocketAddr),
    proven: Addresses,
    private_data: Vec<u8>,
    config: &QueueConfig,
) -> Box<dyn Handshake> {
    let stage = Stage::Dialling(Dial { name: None, private_data, config: config.clone() });
    let mut handshake = ShmHandshake::new(socket, local, peer, false, stage);
    handshake.proven = Some(proven);
    Box::new(handshake)
}

pub(super) fn bind_connector(ip: IpAddr, is_named: bool) -> io::Result<(OwnedFd, u16)> {
    if is_named { address::bind_for_named(ip) } else { address::bind(ip, 0) }
}

impl AcceptQueue {
    /// The next connection of the listener at `bound`. One poll establishes it.
    pub fn take(
        &self,
        bound: SocketAddr,
        config: &QueueConfig,
    ) -> io::Result<Option<Box<dyn Handshake>>> {
        while let Some((reply, socket)) = self.next()? {
            let (private_data, mapping) = match take_queued_request(&socket) {
                Ok(request) => request,
                Err(error) if is_shortage(&error) => return Err(error),
                // Whatever a connector has done to its request costs only its own connection.
                Err(_) => continue,
            };
            if mapping.control(Side::Acceptor).notes.0.has_answered.load(Relaxed) == 0 {
                // To a connector that has had the reply, a second one is only a notification.
                let _ = reply.send(&socket, None);
            }
            let Greeting { source: local, destination: peer, .. } = reply;
            let name =
                net::getpeername(&socket)?.and_then(|name| SocketAddrUnix::try_from(name).ok());
            let port = name.and_then(|name| address::port_of(peer, &name)).unwrap_or(0);
            let local = SocketAddr::new(address::as_seen_by(bound.ip(), local), bound.port());
            let peer = SocketAddr::new(address::as_seen_by(bound.ip(), peer), port);
            let stage = Stage::Accepted { mapping, private_data, config: config.clone() };
            let mut handshake = ShmHandshake::new(socket, local, peer, false, stage);
            // The process that answered has checked the right to the port.
            handshake.note_credentials()?;
            return Ok(Some(Box::new(handshake)));
        }
        Ok(None)
    }
}

fn take_queued_request(socket: &OwnedFd) -> io::Result<(Vec<u8>, Mapping)> {
    match Greeting::receive(socket)? {
        Some((request, Some(file))) => Ok((request.private_data, Mapping::adopt(file)?)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Whether the error is this process's own lack of descriptors or memory.
fn is_shortage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::OutOfMemory || error.raw_os_error() == Some(libc::EMFILE)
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
    is_named: bool,
    queue: Option<Arc<AcceptQueue>>,
    /// Its file in the meeting directory. It is dropped after the socket.
    entry: Option<Entry>,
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
        let stage = match self.entry {
            Some(_) => Stage::AwaitingProof(Verifier::default(), self.queue.clone()),
            None => Stage::AwaitingRequest(self.queue.clone()),
        };
        Ok(Some(Box::new(ShmHandshake::new(place(socket), local, peer, self.is_named, stage))))
    }

    fn shared_queue(&self) -> Option<Arc<dyn SharedAcceptQueue>> {
        Some(self.queue.clone()?)
    }

    fn keep_after_fork(self: Box<Self>) -> Option<Box<dyn Listener>> {
        self.queue.is_some().then_some(self)
    }
}

/// What a connector needs for each attempt.
struct Dial {
    /// `None` if the socket is connected already.
    name: Option<SocketAddrUnix>,
    private_data: Vec<u8>,
    config: QueueConfig,
}

impl Dial {
    fn spares(&self) -> Option<Arc<Spares>> {
        self.config.spares.upgrade().filter(|_| self.private_data.len() <= MOST_DATA_WITH_KEY)
    }
}

enum Stage {
    Dialling(Dial),
    AwaitingReply(Dial, Mapping),
    AwaitingProof(Verifier, Option<Arc<AcceptQueue>>),
    AwaitingRequest(Option<Arc<AcceptQueue>>),
    // It has no mapping if the connector has named a spare one.
    Requested { mapping: Option<Mapping>, private_data: Vec<u8>, queue: Option<Arc<AcceptQueue>> },
    Queued,
    Accepted { mapping: Mapping, private_data: Vec<u8>, config: QueueConfig },
    Over,
}

struct ShmHandshake {
    /// Present until the queue pair takes it.
    socket: Option<OwnedFd>,
    local: SocketAddr,
    peer: SocketAddr,
    /// The ends meet under a name, so the connector need not hold a port.
    is_named: bool,
    /// The ends have met in a directory, and have proved that these addresses are theirs.
    proven: Option<Addresses>,
    version: Version,
    /// The connector's name for the memory, if it may offer that again.
    key: Option<NonZeroU64>,
    /// The connector has been asked for new memory, and may name no further spare.
    has_lacked_spare: bool,
    credentials: Option<UCred>,
    stage: Stage,
}

fn refused(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionRefused, reason)
}

pub(super) fn is_dropped_unread(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

impl ShmHandshake {
    fn new(
        socket: OwnedFd,
        local: SocketAddr,
        peer: SocketAddr,
        is_named: bool,
        stage: Stage,
    ) -> Self {
        let (socket, version) = (Some(socket), Version::FullArenas);
        Self {
            socket,
            local,
            peer,
            is_named,
            proven: None,
            version,
            key: None,
            has_lacked_spare: false,
            credentials: None,
            stage,
        }
    }

    fn socket(&self) -> &OwnedFd {
        self.socket.as_ref().expect("a handshake is not used after it has ended")
    }

    fn greeting(&self, private_data: &[u8]) -> Greeting {
        let (source, destination) = (self.local.ip(), self.peer.ip());
        let (version, private_data) = (self.version, private_data.to_vec());
        Greeting { version, source, destination, private_data, key: None }
    }

    fn label(&self, side: Side) -> Option<Label> {
        Some(Label { side, peer: self.credentials?, key: self.key? })
    }

    /// Returns the peer's user.
    fn note_credentials(&mut self) -> io::Result<rustix::fs::Uid> {
        let peer = peer_credentials(self.socket().as_fd())?;
        let (uid, gid) = (rustix::fs::Uid::from_raw(peer.uid), rustix::fs::Gid::from_raw(peer.gid));
        self.credentials =
            rustix::process::Pid::from_raw(peer.pid).map(|pid| UCred { pid, uid, gid });
        Ok(uid)
    }

    fn check_credentials(&mut self) -> io::Result<()> {
        let claims_no_port = self.is_named && self.peer.port() == 0;
        // A container's root may be any user here, and the directory says whom to trust.
        let needs_root =
            self.peer.port() < FIRST_UNPRIVILEGED && !claims_no_port && self.proven.is_none();
        if !self.note_credentials()?.is_root() && needs_root {
            return Err(refused("the peer holds a port below 1024, but is not root"));
        }
        Ok(())
    }

    fn dial(&mut self, dial: Dial) -> io::Result<Step> {
        match dial.name.as_ref().map_or(Ok(()), |name| net::connect(self.socket(), name)) {
            Err(Errno::AGAIN) => {
                self.stage = Stage::Dialling(dial);
                return Ok(Step::Backlogged);
            }
            connected => connected?,
        }
        self.check_credentials()?;
        let spares = dial.spares();
        let spare = spares.zip(self.credentials).and_then(|(all, peer)| all.take_to_offer(peer));
        let Some((key, mapping)) = spare else { return self.request_with_new_memory(dial) };
        (self.version, self.key) = (Version::SpareMemory, Some(key));
        self.request(dial, mapping, None)
    }

    fn request_with_new_memory(&mut self, dial: Dial) -> io::Result<Step> {
        let (mapping, file) = Mapping::create()?;
        self.version =
            if mapping.has_full_arenas() { Version::FullArenas } else { Version::ShortArenas };
        self.key = dial.spares().and_then(|_| new_key());
        self.request(dial, mapping, Some(file.as_fd()))
    }

    fn request(
        &mut self,
        dial: Dial,
        mapping: Mapping,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<Step> {
        let request = Greeting { key: self.key, ..self.greeting(&dial.private_data) };
        match request.send(self.socket(), file) {
            Err(error) if is_dropped_unread(&error) => return self.dial_again(dial),
            sent => sent?,
        }
        self.stage = Stage::AwaitingReply(dial, mapping);
        Ok(Step::Pending)
    }

    /// A Unix socket connects only once. The new one keeps the port, unless that is taken meanwhile.
    fn dial_again(&mut self, dial: Dial) -> io::Result<Step> {
        if dial.name.is_none() {
            return Err(Errno::CONNRESET.into());
        }
        self.socket = None;
        let (ip, port) = (self.peer.ip(), self.local.port());
        let kept = (port != 0).then(|| address::bind(ip, port).ok()).flatten();
        let (socket, port) = kept.map_or_else(|| bind_connector(ip, self.is_named), Ok)?;
        self.local.set_port(port);
        (self.socket, self.stage) = (Some(socket), Stage::Dialling(dial));
        Ok(Step::Backlogged)
    }

    fn take_reply(&mut self, dial: Dial, mapping: Mapping) -> io::Result<Step> {
        match Greeting::receive(self.socket()) {
            Ok(Some((reply, _))) if reply.version == self.version => {
                self.establish(mapping, Side::Connector, &dial.config, reply.private_data)
            }
            Ok(Some(_)) if self.version == Version::SpareMemory => {
                self.request_with_new_memory(dial)
            }
            Ok(Some(_)) if self.version == Version::ShortArenas => {
                Err(file_limit_error(FULL_FILE_LEN, "a shm listener of version 0.1.0"))
            }
            Ok(Some(_)) => Err(refused("the listener answered in another shm version")),
            Ok(None) => {
                self.stage = Stage::AwaitingReply(dial, mapping);
                Ok(Step::Pending)
            }
            Err(error) if is_dropped_unread(&error) => self.dial_again(dial),
            Err(error) => Err(error),
        }
    }

    fn take_request(&mut self, queue: Option<Arc<AcceptQueue>>) -> io::Result<Step> {
        let is_shared = queue.is_some();
        let read = if is_shared { Greeting::peek } else { Greeting::receive };
        let outcome = match read(self.socket()) {
            Ok(Some((request, file))) => self.check_request(request, file, queue),
            Ok(None) => {
                self.stage = Stage::AwaitingRequest(queue);
                Ok(Step::Pending)
            }
            Err(error) => {
                if error.kind() == io::ErrorKind::Unsupported {
                    let _ = self.greeting(&[]).send(self.socket(), None);
                }
                Err(error)
            }
        };
        // What this process lacks, another may have.
        if is_shared && outcome.as_ref().is_err_and(|error| !is_shortage(error)) {
            Greeting::discard(self.socket());
        }
        outcome
    }

    fn check_request(
        &mut self,
        Greeting { version, source, destination, private_data, key }: Greeting,
        file: Option<OwnedFd>,
        queue: Option<Arc<AcceptQueue>>,
    ) -> io::Result<Step> {
        let bound = self.local.ip();
        if !address::serves(bound, destination) || source.is_ipv4() != destination.is_ipv4() {
            return Err(refused("the connector asked for another address"));
        }
        match self.proven {
            Some(proven) if proven == (Addresses { source, destination }) => {}
            Some(_) => return Err(refused("the connector has proved other addresses")),
            None if destination == source => require_local(source)?,
            None => require_local(source).and_then(|()| require_local(destination))?,
        }
        self.check_credentials()?;
        self.local.set_ip(address::as_seen_by(bound, destination));
        self.peer.set_ip(address::as_seen_by(bound, source));
        let mapping = match file {
            None if version == Version::SpareMemory && !self.has_lacked_spare => None,
            None => return Err(refused("the connector sent no shared memory")),
            Some(file) => Some(Mapping::adopt(file)?),
        };
        (self.version, self.key) = (version, key);
        self.stage = Stage::Requested { mapping, private_data: private_data.clone(), queue };
        Ok(Step::Request(private_data))
    }

    fn take_offered_spare(&self, spares: &Weak<Spares>) -> Option<Mapping> {
        spares.upgrade()?.take_offered(self.label(Side::Acceptor)?)
    }

    fn ask_for_new_memory(&mut self, queue: Option<Arc<AcceptQueue>>) -> io::Result<()> {
        if queue.is_some() {
            Greeting::discard(self.socket());
        }
        (self.version, self.has_lacked_spare) = (Version::FullArenas, true);
        self.stage = Stage::AwaitingRequest(queue);
        self.greeting(&[]).send(self.socket(), None)
    }

    fn establish(
        &mut self,
        mut mapping: Mapping,
        side: Side,
        config: &QueueConfig,
        private_data: Vec<u8>,
    ) -> io::Result<Step> {
        let socket = self.socket.take().ok_or(io::ErrorKind::NotConnected)?;
        mapping.destination =
            self.label(side).map(|label| Box::new(Destination(config.spares.clone(), label)));
        let link = Box::new(ShmQueuePair::new(mapping, side, socket, self.credentials, config));
        Ok(Step::Established(Established {
            link,
            local: self.local,
            peer: self.peer,
            private_data,
        }))
    }
}

impl Drop for ShmHandshake {
    fn drop(&mut self) {
        if let Stage::Requested { queue: Some(_), .. } = self.stage {
            Greeting::discard(self.socket());
        }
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
            Stage::Dialling(dial) => self.dial(dial),
            Stage::AwaitingReply(dial, mapping) => self.take_reply(dial, mapping),
            Stage::AwaitingProof(mut verifier, queue) => {
                self.proven = verifier.poll(self.socket(), self.local.ip())?;
                self.stage = match self.proven {
                    Some(_) => Stage::AwaitingRequest(queue),
                    None => Stage::AwaitingProof(verifier, queue),
                };
                Ok(Step::Pending)
            }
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
        let Stage::Requested { mapping, private_data, queue } =
            std::mem::replace(&mut self.stage, Stage::Over)
        else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "there is no request to accept",
            ));
        };
        // Another process may take a queued connection, and would not have the spare.
        let spare = || queue.is_none().then(|| self.take_offered_spare(&config.spares)).flatten();
        let Some(mapping) = mapping.or_else(spare) else { return self.ask_for_new_memory(queue) };
        let reply = self.greeting(reply);
        // Queued first, so that no connector is answered and then lost with this process.
        queue.iter().try_for_each(|queue| queue.put(&reply, self.socket()))?;
        match reply.send(self.socket(), None) {
            Err(error) if is_dropped_unread(&error) => return Err(Errno::CONNREFUSED.into()),
            sent => sent?,
        }
        self.stage = if queue.is_some() {
            mapping.control(Side::Acceptor).notes.0.has_answered.store(1, Relaxed);
            Stage::Queued
        } else {
            Stage::Accepted { mapping, private_data, config: config.clone() }
        };
        Ok(())
    }
}
