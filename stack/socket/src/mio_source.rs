//! Listeners and streams as `mio` sources.
//!
//! A stream's doorbell goes into the `Poll` itself, so that arriving data wakes the application
//! directly. News that came another way, and room to write, arrive through an eventfd. As `mio`
//! allows, an event may claim more than is ready.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{EventfdFlags, eventfd};

use crate::connection::Connection;
use crate::{Readiness, SdpListener, SdpStream};

/// An eventfd that is never read, so each write is an edge.
struct Signal(OwnedFd);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

pub(crate) struct Registration {
    signal: Arc<Signal>,
    claim: Option<Claim>,
}

struct Claim {
    connection: Arc<Connection>,
    doorbell: RawFd,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.connection.release_doorbell();
    }
}

impl Registration {
    fn new(
        current: &Option<Self>,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<Self> {
        if current.is_some() {
            return Err(io::Error::from_raw_os_error(libc::EEXIST));
        }
        let signal = Arc::new(Signal(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        // Writing to an eventfd wakes only those who wait to read it.
        registry.register(
            &mut SourceFd(&signal.0.as_raw_fd()),
            token,
            interests | Interest::READABLE,
        )?;
        Ok(Self { signal, claim: None })
    }

    fn waker(&self) -> Waker {
        self.signal.clone().into()
    }

    fn end(current: &mut Option<Self>, registry: &Registry) -> io::Result<()> {
        let this = current.take().ok_or(io::Error::from_raw_os_error(libc::ENOENT))?;
        if let Some(claim) = &this.claim {
            registry.deregister(&mut SourceFd(&claim.doorbell))?;
        }
        registry.deregister(&mut SourceFd(&this.signal.0.as_raw_fd()))
    }
}

/// Registering makes the stream non-blocking.
impl Source for SdpStream {
    fn register(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        let mut registration = Registration::new(&self.registration, registry, token, interests)?;
        let connection = self.connection().clone();
        let mut wanted = Readiness::empty();
        wanted.set(Readiness::READ, interests.is_readable());
        wanted.set(Readiness::WRITE, interests.is_writable());
        if interests.is_readable()
            && let Some(doorbell) = connection.claim_doorbell()?
        {
            registration.claim = Some(Claim { connection: connection.clone(), doorbell });
            registry.register(&mut SourceFd(&doorbell), token, Interest::READABLE)?;
        }
        self.set_nonblocking(true)?;
        connection.set_mio(Some((wanted, registration.waker())))?;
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
        Registration::end(&mut self.registration, registry)?;
        self.connection().set_mio(None)
    }
}

/// Registering makes the listener non-blocking.
impl Source for SdpListener {
    fn register(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        let registration =
            Registration::new(&self.registration, registry, token, Interest::READABLE)?;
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
        Registration::end(&mut self.registration, registry)?;
        self.set_mio(None)
    }
}
