//! Listening and connecting through the connection manager.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{mem, thread};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::cm::{Channel, Event, Id, ReadDepths};
use super::link::Link;
use super::probe_region::ProbeRegion;
use super::sys::*;
use crate::{Established, Handshake, Listener, QueueConfig, QueuePair, Remote, Step};

/// The connection manager picks a port without asking TCP, whose ports iWARP shares.
const PORT_ATTEMPTS: u32 = 32;

/// Where TCP delays a connector, a full backlog here refuses it, so a burst must fit.
const LEAST_BACKLOG: u32 = 1024;

/// Listens on the address of an RDMA port, or with a wildcard on all of them.
pub fn listen(address: SocketAddr, backlog: u32) -> io::Result<Box<dyn Listener>> {
    open_port(address, backlog, false)
}

/// As [`listen`], but the IPv6 wildcard takes no IPv4 connectors.
pub fn listen_only_v6(address: SocketAddr, backlog: u32) -> io::Result<Box<dyn Listener>> {
    open_port(address, backlog, true)
}

fn open_port(address: SocketAddr, backlog: u32, only_v6: bool) -> io::Result<Box<dyn Listener>> {
    let channel = Channel::new()?;
    let address = canonical(address);
    // The kernel would take a loopback address for the wildcard, and let other hosts in.
    if address.ip().is_loopback() {
        return Err(not_on_a_port(address.ip()));
    }
    let backlog = backlog.max(LEAST_BACKLOG).try_into().unwrap_or(i32::MAX);
    let mut attempts = if address.port() == 0 { PORT_ATTEMPTS } else { 1 };
    loop {
        let id = Id::new(channel.clone())?;
        if only_v6 {
            id.set_only_v6()?;
        }
        attempts -= 1;
        match id.listen(address, backlog) {
            Ok(()) => {
                let mut local = address;
                local.set_port(id.local_addr()?.port());
                return Ok(Box::new(Port { id, local }));
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse && attempts > 0 => {}
            Err(error) => return Err(explain_bind(error, address.ip())),
        }
    }
}

/// Starts to connect, from `source` and so through its adapter, or else as the route says.
/// `private_data` is given the local address once that is known, and returns 56 bytes at most.
pub fn connect(
    source: Option<IpAddr>,
    to: SocketAddr,
    config: &QueueConfig,
    private_data: impl FnOnce(SocketAddr) -> Vec<u8> + Send + 'static,
) -> io::Result<Box<dyn Handshake>> {
    let channel = Channel::new()?;
    let to = canonical(to);
    let source = source.map(|ip| ip.to_canonical()).filter(|ip| !ip.is_unspecified());
    let off_port = |ip: &IpAddr| ip.is_loopback() || ip.is_unspecified();
    if let Some(ip) = source.into_iter().chain([to.ip()]).find(off_port) {
        return Err(not_on_a_port(ip));
    }
    if let Some(source) = source.filter(|source| source.is_ipv4() != to.is_ipv4()) {
        let message = format!("the source {source} and the destination {to} differ in IP version");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    // Starting from the destination keeps its scope, which a link-local source needs.
    let from = source.map(|source| {
        let mut from = to;
        from.set_ip(source);
        from.set_port(0);
        from
    });
    let private_data = Box::new(private_data);
    let plan = Plan { from, to, config: config.clone(), private_data, attempts: PORT_ATTEMPTS };
    let state = State::Resolving(plan.resolve(&channel)?, plan);
    Ok(Box::new(Attempt { state, channel, peer: to }))
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

fn not_on_a_port(ip: IpAddr) -> io::Error {
    let message = format!("{ip} is not the address of an RDMA port: `sdp info` lists those");
    io::Error::new(ErrorKind::AddrNotAvailable, message)
}

fn explain_bind(error: io::Error, ip: IpAddr) -> io::Error {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENOENT) => not_on_a_port(ip),
        _ => error,
    }
}

/// Explains an event that ends a handshake.
fn failure(event: &Event, peer: SocketAddr) -> io::Error {
    let errno = -event.status;
    let (kind, cause) = match event.kind {
        RDMA_CM_EVENT_REJECTED => return refused(peer),
        RDMA_CM_EVENT_ADDR_ERROR if matches!(errno, libc::ENODEV | libc::EADDRNOTAVAIL) => (
            ErrorKind::AddrNotAvailable,
            "the route to it does not leave by an RDMA port: `sdp info` lists those",
        ),
        RDMA_CM_EVENT_ADDR_ERROR if errno == libc::ENETUNREACH => {
            (ErrorKind::NetworkUnreachable, "there is no route to it")
        }
        RDMA_CM_EVENT_ADDR_ERROR => (ErrorKind::HostUnreachable, "its address does not resolve"),
        RDMA_CM_EVENT_ROUTE_ERROR => {
            (ErrorKind::HostUnreachable, "there is no path to it: check the subnet manager")
        }
        RDMA_CM_EVENT_UNREACHABLE => {
            (ErrorKind::TimedOut, "it does not answer: check that its address is on an RDMA port")
        }
        RDMA_CM_EVENT_DEVICE_REMOVAL => (ErrorKind::NetworkDown, "the RDMA device was removed"),
        _ => (ErrorKind::ConnectionAborted, "the handshake broke off"),
    };
    io::Error::new(kind, format!("no RDMA connection with {peer}: {cause}"))
}

fn refused(peer: SocketAddr) -> io::Error {
    let message = format!("{peer} refused the RDMA connection: check that a server listens there");
    io::Error::new(ErrorKind::ConnectionRefused, message)
}

struct Port {
    id: Id,
    local: SocketAddr,
}

impl Listener for Port {
    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.id.channel().fd()
    }

    fn poll_incoming(&mut self) -> io::Result<Option<Box<dyn Handshake>>> {
        while let Some(event) = self.id.channel().next_event()? {
            if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
                let message = format!("the RDMA device of {} was removed", self.local);
                return Err(io::Error::new(ErrorKind::NetworkDown, message));
            }
            let Some(mut id) = event.request else { continue };
            let adopt = |id: &mut Id| {
                id.migrate()?;
                let greeting = Greeting::new(id, event.private_data, event.read_depths)?;
                io::Result::Ok((id.peer_addr()?, greeting))
            };
            let (peer, request) = adopt(&mut id).inspect_err(|_| id.reject())?;
            let channel = id.channel().clone();
            let state = State::Requested { id, request, reported: false };
            return Ok(Some(Box::new(Attempt { state, channel, peer })));
        }
        Ok(None)
    }
}

/// What a connector needs until it has a route.
struct Plan {
    from: Option<SocketAddr>,
    to: SocketAddr,
    config: QueueConfig,
    private_data: Box<dyn FnOnce(SocketAddr) -> Vec<u8> + Send>,
    attempts: u32,
}

impl Plan {
    fn resolve(&self, channel: &Arc<Channel>) -> io::Result<Id> {
        let id = Id::new(channel.clone())?;
        id.resolve_addr(self.from, self.to)
            .map_err(|error| explain_bind(error, self.from.unwrap_or(self.to).ip()))?;
        Ok(id)
    }

    /// Goes on to the route, or starts again for another port.
    fn route(mut self, id: Id) -> io::Result<State> {
        if id.device()?.iwarp && self.attempts > 0 && tcp_holds(id.local_addr()?) {
            self.attempts -= 1;
            return Ok(State::Resolving(self.resolve(id.channel())?, self));
        }
        id.resolve_route()?;
        Ok(State::Resolving(id, self))
    }

    fn connect(self, id: Id) -> io::Result<State> {
        let private_data = (self.private_data)(id.local_addr()?);
        let link = Link::new(id, &self.config, false)?;
        link.id().connect(&private_data).map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => refused(self.to),
            _ => error,
        })?;
        Ok(State::Waiting { link, request: None })
    }
}

/// Whether TCP uses the port, if only for a connection in TIME-WAIT.
fn tcp_holds(address: SocketAddr) -> bool {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        .and_then(|socket| rustix::net::bind(socket, &address))
        == Err(Errno::ADDRINUSE)
}

/// What the other end said in the handshake.
struct Greeting {
    private_data: Vec<u8>,
    reads: ReadDepths,
    probe_region: Option<Remote>,
}

impl Greeting {
    fn new(id: &Id, mut private_data: Vec<u8>, reads: ReadDepths) -> io::Result<Self> {
        let probe_region =
            if id.device()?.iwarp { ProbeRegion::take_from(&mut private_data) } else { None };
        Ok(Self { private_data, reads, probe_region })
    }
}

enum State {
    Resolving(Id, Plan),
    Requested { id: Id, request: Greeting, reported: bool },
    Waiting { link: Box<Link>, request: Option<Greeting> },
    Over,
}

struct Attempt {
    state: State,
    channel: Arc<Channel>,
    peer: SocketAddr,
}

impl Handshake for Attempt {
    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    fn poll(&mut self) -> io::Result<Step> {
        if let State::Requested { request, reported: reported @ false, .. } = &mut self.state {
            *reported = true;
            return Ok(Step::Request(request.private_data.clone()));
        }
        while let Some(event) = self.channel.next_event()? {
            self.state = match (mem::replace(&mut self.state, State::Over), event.kind) {
                (State::Resolving(id, plan), RDMA_CM_EVENT_ADDR_RESOLVED) => plan.route(id)?,
                (State::Resolving(id, plan), RDMA_CM_EVENT_ROUTE_RESOLVED) => plan.connect(id)?,
                (State::Waiting { mut link, request }, RDMA_CM_EVENT_ESTABLISHED) => {
                    let reply = || Greeting::new(link.id(), event.private_data, event.read_depths);
                    let greeting = request.map_or_else(reply, Ok)?;
                    link.establish(greeting.probe_region)?;
                    return Ok(Step::Established(Established {
                        local: link.id().local_addr()?,
                        peer: self.peer,
                        private_data: greeting.private_data,
                        link,
                    }));
                }
                (state, RDMA_CM_EVENT_ADDR_CHANGE) => state,
                _ => return Err(failure(&event, self.peer)),
            };
        }
        Ok(Step::Pending)
    }

    fn accept(&mut self, config: &QueueConfig, private_data: &[u8]) -> io::Result<()> {
        self.channel.check_owner()?;
        match mem::replace(&mut self.state, State::Over) {
            State::Requested { id, request, .. } => {
                // On an error the identifier is destroyed, which refuses the connector.
                let link = Link::new(id, config, true)?;
                link.id().accept(private_data, request.reads)?;
                self.state = State::Waiting { link, request: Some(request) };
                Ok(())
            }
            other => {
                self.state = other;
                Err(io::Error::new(ErrorKind::InvalidInput, "there is no request to accept"))
            }
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        match mem::replace(&mut self.state, State::Over) {
            State::Requested { id, .. } => id.reject(),
            // iWARP cannot abandon a connect: ending it waits for the reply or for its timeout.
            State::Waiting { link, request: None }
                if self.channel.check_owner().is_ok()
                    && link.properties().connector_sends_first =>
            {
                drop_in_background(link);
            }
            _ => {}
        }
    }
}

fn drop_in_background(value: impl Send + 'static) {
    let thread = thread::Builder::new().name("sdp-abandon".into());
    let _ = crate::without_signals(|| thread.spawn(|| drop(value)));
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};
    use std::{mem, ptr};

    fn blocks_sigterm() -> bool {
        // SAFETY: the set is plain data, and the calls only fill it in and read it.
        unsafe {
            let mut mask = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
            libc::sigismember(&mask, libc::SIGTERM) == 1
        }
    }

    struct ReportsMask(Sender<bool>);

    impl Drop for ReportsMask {
        fn drop(&mut self) {
            self.0.send(blocks_sigterm()).unwrap();
        }
    }

    #[test]
    fn the_thread_that_ends_an_abandoned_connect_takes_no_signals() {
        let (sender, masks) = channel();
        super::drop_in_background(ReportsMask(sender));
        assert_eq!((masks.recv().unwrap(), blocks_sigterm()), (true, false));
    }
}
