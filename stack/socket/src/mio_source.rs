//! Listeners and streams as `mio` sources.

use std::{io, mem};

use mio::event::Source;
use mio::{Interest, Registry, Token};

use crate::listener::SdpListener;
use crate::registration::Registration;
use crate::stream::SdpStream;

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
        if !current.is_for(token, interests) {
            mem::replace(current, Registration::new(registry, token, interests)?).end(registry)?;
        }
        current.follow(&connection, registry)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.registration.take().ok_or_else(not_registered)?.end(registry)?;
        self.connection().set_edge(None)
    }
}

/// Registering makes the listener non-blocking.
impl Source for SdpListener {
    fn register(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        vacant(&self.registration)?;
        let registration = Registration::new(registry, token, Interest::READABLE)?;
        self.set_nonblocking(true)?;
        self.set_edge(Some(registration.waker()))?;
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
        self.set_edge(None)
    }
}
