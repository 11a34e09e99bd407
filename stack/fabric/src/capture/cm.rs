//! The connection manager's datagrams, as a kernel with an SDP port space would send them.

use std::net::IpAddr;
use std::time::Duration;

use super::roce::{DATAGRAM, Operation, Station};

const MAD_HEADER_LEN: usize = 24;
const MAD_LEN: usize = 256;
/// The service IDs by which Wireshark knows a connection for SDP.
const PORT_SPACE: u64 = 0x1_0000;

/// A datagram. Each end's communication ID is its queue pair's number.
pub(super) struct Datagram {
    from: Station,
    to: Station,
    mad: [u8; MAD_LEN],
}

impl Datagram {
    fn new(attribute: u16, from: Station, to: Station) -> Self {
        let mut mad = [0; MAD_LEN];
        // Base version, class, class version, and the Send method.
        mad[..4].copy_from_slice(&[1, 0x07, 2, 0x03]);
        let transaction = u64::from(from.queue_pair.min(to.queue_pair));
        mad[8..16].copy_from_slice(&transaction.to_be_bytes());
        mad[16..18].copy_from_slice(&attribute.to_be_bytes());
        Self { from, to, mad }
            .with(0, &from.queue_pair.to_be_bytes())
            .with(4, &to.queue_pair.to_be_bytes())
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        let room = &mut self.mad[MAD_HEADER_LEN + offset..];
        let len = bytes.len().min(room.len());
        room[..len].copy_from_slice(&bytes[..len]);
        self
    }

    pub fn request(from: Station, to: Station, private_data: &[u8]) -> Self {
        let address = |end: Station| match end.ip {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let (default_partition, mtu_4096, permissive_lids) = ([0xFF; 2], [0x50], [0xFF; 4]);
        Self::new(0x10, from, to)
            .with(4, &[0; 4])
            .with(8, &(PORT_SPACE + u64::from(to.port)).to_be_bytes())
            .with(32, &from.queue_pair.to_be_bytes()[1..])
            .with(48, &default_partition)
            .with(50, &mtu_4096)
            .with(52, &permissive_lids)
            .with(56, &from.gid().octets())
            .with(72, &to.gid().octets())
            .with(140, private_data)
            // In this port space the connection manager writes the addresses into the private data.
            .with(140 + 32, &address(from))
            .with(140 + 48, &address(to))
    }

    pub fn reply(from: Station, to: Station, private_data: &[u8]) -> Self {
        Self::new(0x13, from, to)
            .with(12, &from.queue_pair.to_be_bytes()[1..])
            .with(36, private_data)
    }

    pub fn ready_to_use(from: Station, to: Station) -> Self {
        Self::new(0x14, from, to)
    }

    pub fn disconnect_request(from: Station, to: Station) -> Self {
        Self::new(0x15, from, to).with(8, &to.queue_pair.to_be_bytes()[1..])
    }

    pub fn disconnect_reply(from: Station, to: Station) -> Self {
        Self::new(0x16, from, to)
    }

    pub fn put(&self, out: &mut Vec<u8>, time: Duration) {
        const KEY_AND_SOURCE: [u8; 8] = [0x80, 0x01, 0, 0, 0, 0, 0, 1];
        let (from, to) = (self.from, Station { queue_pair: 1, ..self.to });
        let operation = Operation {
            time,
            from,
            to,
            opcodes: DATAGRAM,
            first_psn: 0,
            extension: &KEY_AND_SOURCE,
            len: MAD_LEN,
        };
        operation.put(out, &self.mad, usize::MAX);
    }
}
