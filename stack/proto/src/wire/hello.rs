//! The two messages that travel as the connection manager's private data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::message::require;
use super::{BSDH_LEN, Bsdh, Flags, MSeq, Mid, ParseError, field, put};

/// The protocol version that this stack sends: 2.2.
pub const VERSION: u8 = 0x22;

/// The addresses in a whole Hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoints {
    /// The connector's address.
    pub connector: IpAddr,
    /// The listener's address.
    pub listener: IpAddr,
}

/// The connector's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The acceptor's first credits.
    pub bufs: u16,
    /// Major version in the high nibble, minor in the low.
    pub version: u8,
    /// 4 or 6.
    pub ip_version: u8,
    /// The Cap nibble.
    pub capabilities: u8,
    /// ZCopy advertisements that the connector can hold at once.
    pub max_adverts: u8,
    /// The buffer size that it wishes of the acceptor.
    pub desired_remote_size: u32,
    /// Its own receive buffer size, BSDH included.
    pub receive_size: u32,
    /// Its port.
    pub port: u16,
    /// Absent where only the first [`SHORT_LEN`](Self::SHORT_LEN) bytes were sent.
    pub endpoints: Option<Endpoints>,
}

impl Hello {
    /// The whole message's length.
    pub const LEN: usize = 92;
    /// What is sent where the connection manager carries the addresses itself.
    pub const SHORT_LEN: usize = 32;

    /// Parses a whole or a short Hello. Padding may follow.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let bufs = parse_bsdh(bytes, Mid::HELLO, Self::LEN)?;
        require("Hello", Self::SHORT_LEN, bytes.len())?;
        let ip_version = bytes[17] >> 4;
        if !matches!(ip_version, 4 | 6) {
            let (field, rule) = ("the IP version", "it must be 4 or 6");
            return Err(ParseError::BadField { field, value: ip_version.into(), rule });
        }
        let address = |offset| match ip_version {
            4 => IpAddr::from(Ipv4Addr::from(field::<4>(bytes, offset + 12))),
            _ => IpAddr::from(Ipv6Addr::from(field::<16>(bytes, offset))),
        };
        let has_addresses =
            bytes.get(32..64).is_some_and(|both| both.iter().any(|&byte| byte != 0));
        Ok(Self {
            bufs,
            version: bytes[16],
            ip_version,
            capabilities: bytes[17] & 0x0F,
            max_adverts: bytes[19],
            desired_remote_size: u32::from_be_bytes(field(bytes, 20)),
            receive_size: u32::from_be_bytes(field(bytes, 24)),
            port: u16::from_be_bytes(field(bytes, 28)),
            endpoints: has_addresses
                .then(|| Endpoints { connector: address(32), listener: address(48) }),
        })
    }

    /// The whole message.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = emit_bsdh(Mid::HELLO, self.bufs);
        let ip_and_cap = self.ip_version << 4 | self.capabilities & 0x0F;
        put(&mut bytes, 16, [self.version, ip_and_cap, 0, self.max_adverts]);
        put(&mut bytes, 20, self.desired_remote_size.to_be_bytes());
        put(&mut bytes, 24, self.receive_size.to_be_bytes());
        put(&mut bytes, 28, self.port.to_be_bytes());
        if let Some(Endpoints { connector, listener }) = self.endpoints {
            for (offset, address) in [(32, connector), (48, listener)] {
                match address {
                    IpAddr::V4(address) => put(&mut bytes, offset + 12, address.octets()),
                    IpAddr::V6(address) => put(&mut bytes, offset, address.octets()),
                }
            }
        }
        bytes
    }
}

/// The acceptor's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HelloAck {
    /// The connector's first credits.
    pub bufs: u16,
    /// Major version in the high nibble, minor in the low.
    pub version: u8,
    /// The Cap nibble.
    pub capabilities: u8,
    /// ZCopy advertisements that the acceptor can hold at once.
    pub max_adverts: u16,
    /// Its receive buffer size, BSDH included.
    pub receive_size: u32,
}

impl HelloAck {
    /// The message's length.
    pub const LEN: usize = 196;

    /// Parses a HelloAck. Its reserved tail may be missing, and padding may follow.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let bufs = parse_bsdh(bytes, Mid::HELLO_ACK, Self::LEN)?;
        require("HelloAck", 24, bytes.len())?;
        Ok(Self {
            bufs,
            version: bytes[16],
            capabilities: bytes[17] & 0x0F,
            max_adverts: u16::from_be_bytes(field(bytes, 18)),
            receive_size: u32::from_be_bytes(field(bytes, 20)),
        })
    }

    /// The whole message.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = emit_bsdh(Mid::HELLO_ACK, self.bufs);
        put(&mut bytes, 16, [self.version, self.capabilities & 0x0F]);
        put(&mut bytes, 18, self.max_adverts.to_be_bytes());
        put(&mut bytes, 20, self.receive_size.to_be_bytes());
        bytes
    }
}

/// Checks a handshake message's base header, and returns its Bufs.
fn parse_bsdh(bytes: &[u8], mid: Mid, len: usize) -> Result<u16, ParseError> {
    let bsdh = Bsdh::parse(bytes)?;
    if bsdh.mid != mid {
        return Err(ParseError::WrongMid { found: bsdh.mid, expected: mid });
    }
    if bsdh.len as usize != len {
        return Err(ParseError::WrongLen { mid, len: bsdh.len, expected: len });
    }
    let zeros =
        [("Flags", bsdh.flags.bits().into()), ("MSeq", bsdh.mseq.0), ("MSeqAck", bsdh.mseq_ack.0)];
    match zeros.into_iter().find(|&(_, value)| value != 0) {
        Some((field, value)) => {
            Err(ParseError::BadField { field, value, rule: "it must be 0 in the handshake" })
        }
        None => Ok(bsdh.bufs),
    }
}

fn emit_bsdh<const LEN: usize>(mid: Mid, bufs: u16) -> [u8; LEN] {
    let (mseq, mseq_ack) = (MSeq(0), MSeq(0));
    let bsdh = Bsdh { mid, flags: Flags::empty(), bufs, len: LEN as u32, mseq, mseq_ack };
    let mut bytes = [0; LEN];
    bytes[..BSDH_LEN].copy_from_slice(&bsdh.to_bytes());
    bytes
}
