//! Listeners and streams as `mio` sources.
//!
//! A stream's doorbell goes into the `Poll` itself, so that arriving data wakes the application
//! directly. News that came another way, and room to write, arrive through an eventfd. As `mio`
//! allows, an event may claim more than is ready.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::{io, mem};

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{EventfdFlags, eventfd};

use crate::connection::{Connection, EventClaim};
use crate::{Readiness, SdpListener, SdpStream};

/// An eventfd that gives the poller an edge for each wake-up, and none for being registered.
struct Signal {
    fd: OwnedFd,
    interests: Interest,
    /// Its counter is at the limit, which is the only state in which it is not writable.
    is_full: AtomicBool,
}

impl Signal {
    fn new(interests: Interest) -> io::Result<Arc<Self>> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        if interests.is_writable() {
            rustix::io::write(&fd, &(u64::MAX - 1).to_ne_bytes())?;
        }
        Ok(Arc::new(Self { fd, interests, is_full: AtomicBool::new(interests.is_writable()) }))
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// A write wakes those who wait to read it, and a read those who wait to write.
    fn wake_by_ref(self: &Arc<Self>) {
        let empty = || rustix::io::read(&self.fd, &mut [0; 8]);
        if self.is_full.swap(false, Relaxed) {
            let _ = empty();
        }
        let _ = rustix::io::write(&self.fd, &1_u64.to_ne_bytes());
        if !self.interests.is_readable() {
            let _ = empty();
        }
    }
}

pub(crate) struct Registration {
    token: Token,
    signal: Arc<Signal>,
    /// The connection's event descriptor is in the `Poll`.
    claim: Option<EventClaim>,
}

impl Registration {
    fn new(registry: &Registry, token: Token, interests: Interest) -> io::Result<Self> {
        let signal = Signal::new(interests)?;
        registry.register(&mut SourceFd(&signal.fd.as_raw_fd()), token, interests)?;
        Ok(Self { token, signal, claim: None })
    }

    fn waker(&self) -> Waker {
        self.signal.clone().into()
    }

    fn end(self, registry: &Registry) -> io::Result<()> {
        if let Some(claim) = &self.claim {
            claim
                .connection()
                .with_doorbell(|doorbell| registry.deregister(&mut SourceFd(&doorbell)))?;
        }
        registry.deregister(&mut SourceFd(&self.signal.fd.as_raw_fd()))
    }

    /// Signals what is ready now, and asks to hear of the rest.
    fn follow(&mut self, connection: &Arc<Connection>, registry: &Registry) -> io::Result<()> {
        let (token, interests) = (self.token, self.signal.interests);
        let register =
            |doorbell| registry.register(&mut SourceFd(&doorbell), token, Interest::READABLE);
        if interests.is_readable() && self.claim.is_none() {
            self.claim = connection.claim_for_mio(register)?;
        }
        let mut wanted = Readiness::empty();
        wanted.set(Readiness::READ, interests.is_readable());
        wanted.set(Readiness::WRITE, interests.is_writable());
        connection.set_mio(Some((wanted, self.waker())))
    }
}

fn vacant(registration: &Option<Registration>) -> io::Result<()> {
    if registration.is_some() { Err(io::Error::from_raw_os_error(libc::EEXIST)) } else { Ok(()) }
}

fn not_registered() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOENT)
}

/// Registering makes the stream non-blocking.
impl Source for SdpStream {
    fn register(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        vacant(&self.registration)?;
        let mut registration = Registration::new(registry, token, interests)?;
        self.set_nonblocking(true)?;
        registration.follow(self.connection(), registry)?;
        self.registration = Some(registration);
        Ok(())
    }

    fn reregister(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        let connection = self.connection().clone();
        let current = self.registration.as_mut().ok_or_else(not_registered)?;
        // A new signal may give an event, and a program may reregister after each.
        if (current.token, current.signal.interests) != (token, interests) {
            mem::replace(current, Registration::new(registry, token, interests)?).end(registry)?;
        }
        current.follow(&connection, registry)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.registration.take().ok_or_else(not_registered)?.end(registry)?;
        self.connection().set_mio(None)
    }
}

/// Registering makes the listener non-blocking.
impl Source for SdpListener {
    fn register(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        vacant(&self.registration)?;
        let registration = Registration::new(registry, token, Interest::READABLE)?;
        self.set_nonblocking(true)?;
        self.set_mio(Some(registration.waker()))?;
        self.registration = Some(registration);
        Ok(())
    }

    fn reregister(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        self.deregister(registry)?;
        self.register(registry, token, interests)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.registration.take().ok_or_else(not_registered)?.end(registry)?;
        self.set_mio(None)
    }
}
