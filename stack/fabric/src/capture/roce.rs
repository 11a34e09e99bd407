//! Cuts transport operations into RoCEv2 frames. The ICRC is left zero; no decoder checks it.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use super::file::put_frame;

pub(super) const MTU: usize = 4096;
const UDP_PORT: u16 = 4791;
const UDP: u8 = 17;
const BTH_LEN: usize = 12;
const ICRC_LEN: usize = 4;

/// The opcodes for the first, middle, last and only packet of an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Opcodes([u8; 4]);

pub(super) const SEND: Opcodes = Opcodes([0x00, 0x01, 0x02, 0x04]);
pub(super) const WRITE: Opcodes = Opcodes([0x06, 0x07, 0x08, 0x0A]);
pub(super) const READ_REQUEST: Opcodes = Opcodes([0x0C; 4]);
pub(super) const READ_RESPONSE: Opcodes = Opcodes([0x0D, 0x0E, 0x0F, 0x10]);
pub(super) const DATAGRAM: Opcodes = Opcodes([0x64; 4]);

/// One end, as frames name it.
#[derive(Clone, Copy)]
pub(super) struct Station {
    pub ip: IpAddr,
    pub port: u16,
    pub queue_pair: u32,
    pub mac: [u8; 6],
}

impl Station {
    pub fn gid(&self) -> Ipv6Addr {
        match self.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        }
    }
}

pub(super) fn packet_count(len: usize) -> u32 {
    len.div_ceil(MTU).max(1) as u32
}

#[derive(Clone, Copy)]
pub(super) struct Operation<'a> {
    pub time: Duration,
    pub from: Station,
    pub to: Station,
    pub opcodes: Opcodes,
    pub first_psn: u32,
    /// What follows the BTH in the first packet.
    pub extension: &'a [u8],
    pub len: usize,
}

impl Operation<'_> {
    /// Adds the frames, cut off where `known`, the start of the payload, ends. Returns how much
    /// longer they would be with all of the payload.
    pub fn put(&self, out: &mut Vec<u8>, known: &[u8], snap_len: usize) -> usize {
        let count = packet_count(self.len) as usize;
        let mut frame = Vec::with_capacity(MTU + 128);
        let mut missing = 0;
        for index in 0..count {
            let (is_first, is_last) = (index == 0, index + 1 == count);
            let opcode = self.opcodes.0
                [if is_last { 2 + usize::from(is_first) } else { usize::from(!is_first) }];
            let is_extended = is_first || (is_last && self.opcodes == READ_RESPONSE);
            let extension = if is_extended { self.extension } else { &[] };
            let (start, end) = (index * MTU, self.len.min((index + 1) * MTU));
            let pad = (end - start).wrapping_neg() % 4;
            let body_len = end - start + pad + ICRC_LEN;

            frame.clear();
            self.put_network_headers(&mut frame, BTH_LEN + extension.len() + body_len);
            frame.extend([opcode, (pad as u8) << 4, 0xFF, 0xFF]);
            frame.extend(self.to.queue_pair.to_be_bytes());
            frame.extend((self.first_psn.wrapping_add(index as u32) & 0xFF_FFFF).to_be_bytes());
            frame.extend(extension);
            let len = frame.len() + body_len;
            frame.extend(&known[start.min(known.len())..end.min(known.len())]);
            if end <= known.len() {
                frame.resize(len, 0);
            }
            frame.truncate(snap_len);
            put_frame(out, self.time, &frame, len);
            missing += len.min(snap_len).next_multiple_of(4) - frame.len().next_multiple_of(4);
        }
        missing
    }

    fn put_network_headers(&self, frame: &mut Vec<u8>, transport_len: usize) {
        let udp_len = transport_len as u16 + 8;
        frame.extend([self.to.mac, self.from.mac].as_flattened());
        if let (IpAddr::V4(from), IpAddr::V4(to)) = (self.from.ip, self.to.ip) {
            let [high, low] = (udp_len + 20).to_be_bytes();
            let mut header = [
                [0x45, 0, high, low],
                [0, 0, 0x40, 0],
                [64, UDP, 0, 0],
                from.octets(),
                to.octets(),
            ];
            let words = header
                .as_flattened()
                .chunks(2)
                .map(|word| u32::from(word[0]) << 8 | u32::from(word[1]));
            let checksum = 0xFFFF - (words.sum::<u32>() % 0xFFFF) as u16;
            header[2][2..].copy_from_slice(&(checksum % 0xFFFF).to_be_bytes());
            frame.extend([0x08, 0x00]);
            frame.extend(header.as_flattened());
        } else {
            let [high, low] = udp_len.to_be_bytes();
            frame.extend([0x86, 0xDD, 0x60, 0, 0, 0, high, low, UDP, 64]);
            frame.extend([self.from.gid().octets(), self.to.gid().octets()].as_flattened());
        }
        // A low source port would make a decoder take the frame for that port's protocol.
        frame.extend(
            [0xC000 | self.from.port, UDP_PORT, udp_len, 0].map(u16::to_be_bytes).as_flattened(),
        );
    }
}
