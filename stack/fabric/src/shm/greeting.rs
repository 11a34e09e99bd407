//! The one message that each end sends on the socket. The connector's carries the memfd.
//!
//! ```text
//! 0 "SDPshm"  6 version  7 length of the private data  8 source  24 destination  40 private data
//! 228 the key of the memory, or zero, unless the private data reaches that far
//! ```
//!
//! Addresses are IPv6, or IPv4 mapped to it. An acceptor that speaks another version answers with
//! a greeting of its own, so that the connector can say so. Version 2 differs only in that the
//! memfd may be shorter, and is used only then.
//!
//! A request of version 3 has no memfd: its key names the [spare](super::spares) memory of an earlier
//! connection. An acceptor that lacks that answers in version 1, and then awaits another request.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU64;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const MAGIC: &[u8; 6] = b"SDPshm";
const PRIVATE_DATA: usize = 40;
const LEN: usize = PRIVATE_DATA + 196;
const KEY: usize = LEN - 8;

/// The most private data that leaves room for a key.
pub const MOST_DATA_WITH_KEY: usize = KEY - PRIVATE_DATA;

/// Covers this format and the layout of the mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    FullArenas = 1,
    ShortArenas = 2,
    SpareMemory = 3,
}

pub struct Greeting {
    pub version: Version,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub private_data: Vec<u8>,
    pub key: Option<NonZeroU64>,
}

pub fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Greeting {
    pub fn send(&self, socket: &OwnedFd, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let len = self.private_data.len();
        if len > LEN - PRIVATE_DATA {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "too much private data"));
        }
        let (source, destination) = (octets(self.source), octets(self.destination));
        let mut bytes = [
            MAGIC,
            &[self.version as u8, len as u8][..],
            &source,
            &destination,
            &self.private_data,
        ]
        .concat();
        bytes.resize(LEN, 0);
        self.key.inspect(|key| bytes[KEY..].copy_from_slice(&key.get().to_le_bytes()));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// `None` if it has not come yet. A closed socket gives `ConnectionRefused`, or
    /// `ConnectionReset` if the peer has left this end's greeting unread.
    pub fn receive(socket: &OwnedFd) -> io::Result<Option<(Self, Option<OwnedFd>)>> {
        Self::read(socket, RecvFlags::empty())
    }

    /// As [`receive`](Self::receive), but the greeting and its descriptor stay in the socket.
    pub fn peek(socket: &OwnedFd) -> io::Result<Option<(Self, Option<OwnedFd>)>> {
        Self::read(socket, RecvFlags::PEEK)
    }

    pub fn discard(socket: &OwnedFd) {
        let _ = net::recv(socket, &mut [0; LEN], RecvFlags::empty());
    }

    fn read(socket: &OwnedFd, flags: RecvFlags) -> io::Result<Option<(Self, Option<OwnedFd>)>> {
        let mut bytes = [0; LEN];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(&mut bytes)];
        let received =
            match net::recvmsg(socket, into, &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::AGAIN) => return Ok(None),
                received => received?,
            };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        if file.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        Ok(Some((Self::parse(&bytes, received.bytes)?, file)))
    }

    fn parse(bytes: &[u8; LEN], len: usize) -> io::Result<Self> {
        let invalid = |reason: &str| io::Error::new(io::ErrorKind::InvalidData, reason);
        if len == 0 {
            return Err(Errno::CONNREFUSED.into());
        }
        if !bytes.starts_with(MAGIC) {
            return Err(invalid("the peer does not speak the shm handshake"));
        }
        let version = match bytes[6] {
            1 => Version::FullArenas,
            2 => Version::ShortArenas,
            3 => Version::SpareMemory,
            other => {
                let reason = format!("the peer speaks shm version {other}, and this end 1 to 3");
                return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
            }
        };
        let private_data = bytes[PRIVATE_DATA..].get(..bytes[7].into()).filter(|_| len == LEN);
        let private_data =
            private_data.ok_or_else(|| invalid("the shm greeting has a wrong length"))?;
        let address = |at: usize| {
            Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| bytes[at + i])).to_canonical()
        };
        let key = NonZeroU64::new(u64::from_le_bytes(std::array::from_fn(|i| bytes[KEY + i])));
        Ok(Self {
            version,
            key: key.filter(|_| private_data.len() <= MOST_DATA_WITH_KEY),
            source: address(8),
            destination: address(24),
            private_data: private_data.to_vec(),
        })
    }
}
