//! How the two ends of a busy connection find each other, without a byte on the connection itself.
//!
//! In one network namespace, whoever is busy first listens under a name made of the connection's
//! addresses. Between namespaces, the TCP server listens under that name in the meeting directory,
//! where `shm` proves both addresses. Between hosts, the TCP client listens on `verbs` at its own
//! address and port. The other end dials twice. On each stream it sends a hello, which the listener
//! answers once it has checked both:
//!
//! ```text
//! 0 "SDPmove"  7 version  8 which stream  9 in one namespace the TCP socket's inode, else the two ports
//! ```
//!
//! In a directory, a [`Comparison`] follows.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::task::Waker;
use std::time::{Duration, Instant};

use sockets_direct::{Builder, Path, Readiness, SdpListener, SdpStream, Transport, internal};

use super::budget::Grant;
use super::comparison::{Comparison, Verdict};
use super::ends::Ends;
use super::{Reason, owner};
use crate::config;
use crate::report::Role;

const GREETING: &[u8; 8] = b"SDPmove\x01";
const HELLO_LEN: usize = 13;

/// What the streams of a named rendezvous show as their address. It holds no port.
const NOMINAL: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, u16::MAX);

/// How long to wait for the peer to become busy too.
const LIFETIME: Duration = Duration::from_secs(30);
const FIRST_REDIAL: Duration = Duration::from_millis(4);

/// Beyond this many unchecked streams the oldest is dropped, so silent strangers block nobody.
const MAX_CANDIDATES: usize = 8;

/// One of the two streams, until its hello has been checked.
struct Candidate {
    stream: SdpStream,
    /// What it is for, once known: 0 for control and 1 for data.
    purpose: Option<u8>,
    is_greeted: bool,
    is_checked: bool,
}

pub struct Rendezvous {
    pub tcp: OwnedFd,
    pub ends: Ends,
    pub grant: Grant,
    /// What stands in the way so far.
    pub obstacle: Reason,
    builder: Builder,
    listener: Option<SdpListener>,
    candidates: Vec<Candidate>,
    /// With the control stream and the data stream, once both have been checked.
    comparison: Option<(Comparison, [SdpStream; 2])>,
    began: Instant,
    next_try: Instant,
}

pub enum Progress {
    /// The waker will be woken.
    Waiting,
    /// It must be polled again soon.
    Retrying,
    /// The control stream and the data stream.
    Done([SdpStream; 2]),
}

impl Rendezvous {
    pub fn new(tcp: OwnedFd, ends: Ends, grant: Grant) -> Self {
        let builder = config::builder().path(Path::BCopy).exit_flush(false);
        let (client, server) = ends.client_and_server();
        let builder = if ends.is_on_one_host {
            let source = if ends.is_in_one_namespace { NOMINAL.0.into() } else { ends.local.ip() };
            // An abstract name has room for two IPv6 addresses only in their shortest form.
            builder
                .transport(Transport::Shm)
                .source(source)
                .rendezvous(format!("sdp/{client}{server}"))
        } else {
            internal::default_tos(builder, crate::kernel::tos(tcp.as_raw_fd(), ends.local))
                .transport(Transport::Verbs)
                .source(ends.local.ip())
        };
        let began = Instant::now();
        let builder = internal::unlisted(builder);
        let obstacle = if ends.meets_in_directory() { Reason::NotMet } else { Reason::NoOffer };
        let (listener, candidates) = (None, Vec::new());
        Self {
            tcp,
            ends,
            grant,
            obstacle,
            builder,
            listener,
            candidates,
            comparison: None,
            began,
            next_try: began,
        }
    }

    /// Whether the peer is known to be here, so that the rendezvous will soon be over.
    pub fn is_imminent(&self) -> bool {
        self.ends.is_on_one_host && (!self.candidates.is_empty() || self.comparison.is_some())
    }

    /// Whether the program's writes must wait for a moment.
    pub fn holds_writes(&self) -> bool {
        self.comparison.as_ref().is_some_and(|(comparison, _)| comparison.holds_writes())
    }

    pub fn poll(&mut self, waker: &Waker) -> Result<Progress, Reason> {
        let now = Instant::now();
        if now - self.began > LIFETIME {
            return Err(self.obstacle);
        }
        if let Some((comparison, streams)) = self.comparison.take() {
            return self.compare(comparison, streams, waker);
        }
        let forbidden =
            if self.ends.is_on_one_host { Reason::RefusedCall } else { Reason::NoDevice };
        self.advance(now, waker).map_err(|error| match Reason::of_error(&error, forbidden) {
            Reason::Failed if error.kind() == ErrorKind::NotADirectory => Reason::NoDirectory,
            Reason::Failed if !self.ends.is_on_one_host => Reason::NoDevice,
            Reason::Failed if error.raw_os_error() == Some(libc::ENOSYS) => Reason::RefusedCall,
            Reason::Failed if error.kind() == ErrorKind::Unsupported => Reason::NoUnixSockets,
            reason => reason,
        })
    }

    fn compare(
        &mut self,
        mut comparison: Comparison,
        streams: [SdpStream; 2],
        waker: &Waker,
    ) -> Result<Progress, Reason> {
        let part = if self.listener.is_some() { Comparison::answer } else { Comparison::ask };
        let progress = match part(&mut comparison, &streams[0], self.tcp.as_fd(), waker) {
            Ok(Verdict::Waiting) => Progress::Waiting,
            Ok(Verdict::Retrying) => Progress::Retrying,
            Ok(Verdict::Equal) => return Ok(Progress::Done(streams)),
            Ok(Verdict::Different) => return Err(Reason::CountsDiffer),
            Err(error) => return Err(Reason::of_error(&error, Reason::Failed)),
        };
        self.comparison = Some((comparison, streams));
        Ok(progress)
    }

    fn advance(&mut self, now: Instant, waker: &Waker) -> io::Result<Progress> {
        if self.listener.is_none() && self.candidates.is_empty() {
            if now < self.next_try {
                let is_soon = now - self.began < Duration::from_secs(1);
                return Ok(if is_soon { Progress::Retrying } else { Progress::Waiting });
            }
            self.next_try = now + FIRST_REDIAL + (now - self.began) / 2;
            self.open()?;
        }
        self.accept_candidates(waker)?;
        let count = self.candidates.len();
        for mut candidate in std::mem::take(&mut self.candidates) {
            let Err(error) = self.check(&mut candidate, waker) else {
                self.candidates.push(candidate);
                continue;
            };
            match error.kind() {
                _ if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => {
                    return Err(error);
                }
                ErrorKind::PermissionDenied if self.ends.is_in_one_namespace => {
                    self.obstacle = Reason::OtherUser;
                }
                ErrorKind::HostUnreachable if self.ends.meets_in_directory() => {
                    self.obstacle = Reason::Unproven;
                }
                ErrorKind::FileTooLarge => return Err(error),
                _ => {}
            }
        }
        if self.listener.is_none() && self.candidates.len() < count.max(1) {
            self.candidates.clear();
            return Ok(Progress::Retrying);
        }
        self.conclude(waker)
    }

    fn open(&mut self) -> io::Result<()> {
        let Ends { role, is_on_one_host, is_in_one_namespace, .. } = self.ends;
        let (client, server) = self.ends.client_and_server();
        let (address, may_listen) = match (is_in_one_namespace, is_on_one_host) {
            (true, _) => (NOMINAL.into(), true),
            (false, true) => (SocketAddr::new(server.ip(), NOMINAL.1), role == Role::Server),
            (false, false) => (client, role == Role::Client),
        };
        if may_listen {
            match self.builder.bind(address) {
                Err(error) if is_in_one_namespace && error.kind() == ErrorKind::AddrInUse => {}
                listener => return self.listener.insert(listener?).set_nonblocking(true),
            }
        }
        for purpose in [Some(0), Some(1)] {
            let stream = match self.builder.connect_nonblocking(address) {
                Err(error) if is_on_one_host && error.kind() == ErrorKind::ConnectionRefused => {
                    self.candidates.clear();
                    break;
                }
                stream => stream?,
            };
            self.candidates.push(Candidate {
                stream,
                purpose,
                is_greeted: false,
                is_checked: false,
            });
        }
        Ok(())
    }

    fn accept_candidates(&mut self, waker: &Waker) -> io::Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        for _ in 0..MAX_CANDIDATES {
            if listener.arm(waker).is_empty() {
                return Ok(());
            }
            let stream = listener.accept()?.0;
            stream.set_nonblocking(true)?;
            self.candidates.push(Candidate {
                stream,
                purpose: None,
                is_greeted: false,
                is_checked: false,
            });
            if self.candidates.len() > MAX_CANDIDATES {
                self.candidates.remove(0);
            }
        }
        waker.wake_by_ref();
        Ok(())
    }

    fn greet(&self, candidate: &mut Candidate) -> io::Result<()> {
        let identity = match self.ends.is_in_one_namespace {
            true => rustix::fs::fstat(self.tcp.as_fd())?.st_ino as u32,
            false => self.ends.ports(),
        };
        let hello =
            [GREETING, &[candidate.purpose.unwrap_or(0)][..], &identity.to_le_bytes()].concat();
        candidate.is_greeted = true;
        (&candidate.stream).write_all(&hello)
    }

    /// An error means that the stream is of no use.
    fn check(&self, candidate: &mut Candidate, waker: &Waker) -> io::Result<()> {
        if self.listener.is_none() && !candidate.is_greeted {
            if !candidate.stream.arm(Readiness::WRITE, waker).contains(Readiness::WRITE) {
                return Ok(());
            }
            self.greet(candidate)?;
        }
        if candidate.is_checked
            || !candidate.stream.arm(Readiness::READ, waker).contains(Readiness::READ)
        {
            return Ok(());
        }
        let mut hello = [0; HELLO_LEN];
        (&candidate.stream).read_exact(&mut hello)?;
        let [greeting @ .., purpose, a, b, c, d] = hello;
        let (identity, Ends { local, peer, .. }) = (u32::from_le_bytes([a, b, c, d]), self.ends);
        let is_the_peer = match self.ends.is_in_one_namespace {
            true => owner::is_at_other_end(&candidate.stream, local, peer, identity),
            false => {
                identity == self.ends.ports()
                    && candidate.stream.peer_addr()?.ip().to_canonical() == peer.ip()
            }
        };
        candidate.is_checked = is_the_peer
            && greeting == *GREETING
            && *candidate.purpose.get_or_insert(purpose) == purpose;
        if candidate.is_checked { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
    }

    fn conclude(&mut self, waker: &Waker) -> io::Result<Progress> {
        let find = |candidates: &[Candidate], purpose| {
            candidates
                .iter()
                .rposition(|candidate| candidate.is_checked && candidate.purpose == Some(purpose))
        };
        let (Some(control), Some(data)) = (find(&self.candidates, 0), find(&self.candidates, 1))
        else {
            return Ok(Progress::Waiting);
        };
        let mut candidates = std::mem::take(&mut self.candidates);
        for index in [control, data] {
            if !candidates[index].is_greeted {
                self.greet(&mut candidates[index])?;
            }
        }
        let streams =
            [candidates[control].stream.try_clone()?, candidates[data].stream.try_clone()?];
        if !self.ends.meets_in_directory() {
            return Ok(Progress::Done(streams));
        }
        self.comparison = Some((Comparison::new(), streams));
        waker.wake_by_ref();
        Ok(Progress::Waiting)
    }
}
