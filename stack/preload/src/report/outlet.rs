//! Where the report's lines go. Writing one never waits.

use std::fs::OpenOptions;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::{env, mem};

use arc_swap::ArcSwap;
use rustix::fs::fstat;
use rustix::io::{Errno, write};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sdp_launch::report::{FILE, TICKET, Ticket};

use crate::{private, process};

pub struct Outlet {
    /// `None` for a file.
    collector: Option<Collector>,
    current: ArcSwap<Descriptor>,
}

/// The socket of `sdp run --report`.
struct Collector {
    address: SocketAddrUnix,
    key: String,
}

/// The program may close it by a call that the library cannot see, and its number be used again.
struct Descriptor {
    fd: mem::ManuallyDrop<OwnedFd>,
    identity: Option<(u64, u64)>,
}

impl Outlet {
    /// The one that the environment names.
    pub fn open() -> Option<Self> {
        let path = env::var_os(FILE)?;
        let collector = Collector::named(path.as_bytes());
        let (collector, fd) = match collector.as_ref().and_then(Collector::connect) {
            Some(socket) => (collector, socket),
            None => (None, OpenOptions::new().append(true).open(path).ok()?.into()),
        };
        Some(Self { collector, current: ArcSwap::from_pointee(Descriptor::new(fd)) })
    }

    pub fn is_collector(&self) -> bool {
        self.collector.is_some()
    }

    pub fn send(&self, line: &[u8]) {
        let current = self.current.load_full();
        if process::is_silent() {
            // A filter may forbid every other call.
            let _ = write(&*current.fd, line);
            return;
        }
        if current.is_open() && write(&*current.fd, line) != Err(Errno::AGAIN) {
            return;
        }
        // The collector reads a full connection to its end, however late.
        let Some(socket) = self.collector.as_ref().and_then(Collector::connect) else { return };
        let _ = write(&socket, line);
        if !process::in_vfork_child() {
            self.current.store(Arc::new(Descriptor::new(socket)));
        }
    }
}

impl Collector {
    fn named(file: &[u8]) -> Option<Self> {
        let ticket = Ticket::from_text(&env::var(TICKET).ok()?)?;
        let address = SocketAddrUnix::new_abstract_name(&ticket.socket_name(file)).ok()?;
        Some(Self { address, key: ticket.key })
    }

    /// Writes to this kind of socket raise no SIGPIPE once the collector has gone.
    fn connect(&self) -> Option<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).ok()?;
        net::connect(&socket, &self.address).ok()?;
        write(&socket, self.key.as_bytes()).ok().map(|_| socket)
    }
}

fn identity(fd: &OwnedFd) -> Option<(u64, u64)> {
    fstat(fd).ok().map(|status| (status.st_dev, status.st_ino))
}

impl Descriptor {
    fn new(fd: OwnedFd) -> Self {
        Self { identity: identity(&fd), fd: mem::ManuallyDrop::new(private::adopt(fd)) }
    }

    fn is_open(&self) -> bool {
        identity(&self.fd) == self.identity
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.is_open() {
            // SAFETY: nothing uses it after this.
            unsafe { mem::ManuallyDrop::drop(&mut self.fd) };
        }
    }
}
