//! The one message that each end sends on the socket. The connector's carries the memfd.
//!
//! ```text
//! 0 "SDPshm"  6 version  7 length of the private data  8 source  24 destination  40 private data
//! ```
//!
//! Addresses are IPv6, or IPv4 mapped to it. An acceptor that speaks another version answers with
//! a greeting of its own, so that the connector can say so.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const MAGIC: &[u8; 6] = b"SDPshm";
/// Covers this format and the layout of the mapping.
const VERSION: u8 = 1;
const PRIVATE_DATA: usize = 40;
const LEN: usize = PRIVATE_DATA + 196;

pub struct Greeting {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub private_data: Vec<u8>,
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Greeting {
    pub fn send(&self, socket: &OwnedFd, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let len = self.private_data.len();
        if len > LEN - PRIVATE_DATA {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "too much private data"));
        }
        let (source, destination) = (octets(self.source), octets(self.destination));
        let mut bytes =
            [MAGIC, &[VERSION, len as u8][..], &source, &destination, &self.private_data].concat();
        bytes.resize(LEN, 0);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// `None` if it has not come yet. A closed socket gives `ConnectionRefused`.
    pub fn receive(socket: &OwnedFd) -> io::Result<Option<(Self, [Option<OwnedFd>; 2])>> {
        let mut bytes = [0; LEN];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(&mut bytes)];
        let len = match net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::CONNRESET) => 0,
            received => received?.bytes,
        };
        let files = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => Some([files.next(), files.next()]),
            _ => None,
        });
        Ok(Some((Self::parse(&bytes, len)?, files.unwrap_or_default())))
    }

    fn parse(bytes: &[u8; LEN], len: usize) -> io::Result<Self> {
        let invalid = |reason: &str| io::Error::new(io::ErrorKind::InvalidData, reason);
        if len == 0 {
            return Err(Errno::CONNREFUSED.into());
        }
        if !bytes.starts_with(MAGIC) {
            return Err(invalid("the peer does not speak the shm handshake"));
        }
        if bytes[6] != VERSION {
            let reason =
                format!("the peer speaks shm version {}, and this end {VERSION}", bytes[6]);
            return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        }
        let private_data = bytes[PRIVATE_DATA..].get(..bytes[7].into()).filter(|_| len == LEN);
        let private_data =
            private_data.ok_or_else(|| invalid("the shm greeting has a wrong length"))?;
        let address = |at: usize| {
            Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| bytes[at + i])).to_canonical()
        };
        Ok(Self {
            source: address(8),
            destination: address(24),
            private_data: private_data.to_vec(),
        })
    }
}
