//! Making the scripted peer's connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use sdp_fabric::{
    ConnectOptions, Established, Handshake, ListenOptions, Listener, QueueConfig, Step,
};
use sdp_proto::Offer;
use sdp_proto::wire::{Hello, Mid};
use sockets_direct::Transport;

use super::layout::{self, fields_of};
use super::parse::{Draft, Terms};

const BUFS: u16 = 16;
const RECEIVE_SIZE: u32 = 32784;
/// Whatever a script announces, its buffers fit an ordinary user's lockable memory.
const MAX_RECEIVE_BYTES: u32 = 4 << 20;

/// Where a script finds its endpoint.
pub struct Venue(Place);

enum Place {
    Connect { address: SocketAddr, transport: Transport },
    Listen(Vec<Box<dyn Listener>>),
}

pub(super) struct Connected {
    pub established: Established,
    pub is_connector: bool,
    /// The Bufs of the script's own greeting.
    pub bufs: u16,
}

/// Sleeps until one of `fds` is readable. False once the deadline has passed.
pub(super) fn wait(fds: &[BorrowedFd<'_>], deadline: Instant) -> bool {
    let left = deadline.saturating_duration_since(Instant::now());
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    // An error, such as a signal, only makes the caller look again.
    let _ = poll(&mut fds, left.try_into().ok().as_ref());
    !left.is_zero()
}

impl Venue {
    /// The script is the connector.
    pub fn connect(address: SocketAddr, transport: Transport) -> Self {
        Self(Place::Connect { address, transport })
    }

    /// The script is the acceptor. It waits for each connector for as long as it takes.
    pub fn listen(address: SocketAddr, transport: Transport) -> io::Result<Self> {
        let ports = sdp_fabric::listen(transport.kind(), address, &ListenOptions::new(8))?;
        Ok(Self(Place::Listen(ports.into_iter().map(|(_, listener)| listener).collect())))
    }

    /// The address that it connects to, or listens on.
    pub fn address(&self) -> SocketAddr {
        match &self.0 {
            Place::Connect { address, .. } => *address,
            Place::Listen(listeners) => listeners[0].local_addr(),
        }
    }

    pub(super) fn establish(&mut self, draft: &Draft, timeout: Duration) -> io::Result<Connected> {
        let is_connector = matches!(self.0, Place::Connect { .. });
        let mid = if is_connector { Mid::HELLO } else { Mid::HELLO_ACK };
        let sample = greeting(mid, draft, self.address());
        let (queues, bufs) = (queues_for(mid, &sample), layout::BUFS.get(&sample) as u16);
        let handshake = match &mut self.0 {
            &mut Place::Connect { address, transport } => {
                let draft = draft.clone();
                let hello = Box::new(move |local| greeting(mid, &draft, local));
                let fabric = sdp_fabric::fabric_for(transport.kind(), address.ip())?;
                fabric.connect(address, &ConnectOptions::new(&queues), hello)?
            }
            Place::Listen(listeners) => next_connector(listeners)?,
        };
        let established = finish(handshake, Some((&queues, &sample)), timeout)?;
        Ok(Connected { established, is_connector, bufs })
    }

    pub(super) fn refuse(&mut self, timeout: Duration) -> io::Result<()> {
        let Place::Listen(listeners) = &mut self.0 else {
            return Err(io::Error::other("only a script that listens can refuse"));
        };
        match finish(next_connector(listeners)?, None, timeout) {
            Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => Err(error),
            _ => Ok(()),
        }
    }
}

fn next_connector(listeners: &mut [Box<dyn Listener>]) -> io::Result<Box<dyn Handshake>> {
    loop {
        if let Some(outcome) =
            listeners.iter_mut().find_map(|listener| listener.poll_incoming().transpose())
        {
            return outcome;
        }
        let fds: Vec<_> = listeners.iter().map(|listener| listener.fd()).collect();
        wait(&fds, Instant::now() + Duration::from_secs(3600));
    }
}

fn finish(
    mut handshake: Box<dyn Handshake>,
    answer: Option<(&QueueConfig, &[u8])>,
    timeout: Duration,
) -> io::Result<Established> {
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        match handshake.poll()? {
            Step::Established(established) => return Ok(established),
            Step::Request(_) => {
                let (queues, reply) = answer.ok_or(io::ErrorKind::ConnectionRefused)?;
                handshake.accept(queues, reply)?;
            }
            Step::Backlogged => std::thread::sleep(Duration::from_millis(5)),
            Step::Pending => drop(wait(&[handshake.fd()], deadline)),
        }
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {timeout:?}")))
}

fn greeting(mid: Mid, draft: &Draft, local: SocketAddr) -> Vec<u8> {
    let offer = Offer::new(BUFS, RECEIVE_SIZE);
    let build = |terms: &Terms| {
        let mut bytes = match mid {
            Mid::HELLO => offer.hello(local).to_bytes()[..Hello::SHORT_LEN].to_vec(),
            _ => offer.hello_ack().to_bytes().to_vec(),
        };
        terms.apply(mid, &mut bytes);
        bytes
    };
    match draft {
        Draft::Raw(bytes) => bytes.clone(),
        Draft::Terms(terms) => build(terms),
    }
}

fn queues_for(mid: Mid, greeting: &[u8]) -> QueueConfig {
    let size_field = fields_of(mid).into_iter().find(|field| field.name == "receive_size");
    let size =
        size_field.map_or(0, |field| field.get(greeting) as u32).clamp(64, MAX_RECEIVE_BYTES / 4);
    let count = (layout::BUFS.get(greeting) as u32).clamp(4, 1024).min(MAX_RECEIVE_BYTES / size);
    QueueConfig::new(count, size)
}
