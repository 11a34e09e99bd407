//! Management datagrams: the connection manager's in full, others by name.

use sdp_proto::wire::{Bsdh, Hello, Mid};

use super::{Kind, Record, integer, word};
use crate::fields::Value;

const HEADER_LEN: usize = 24;
const LEN: usize = 256;
const CM_CLASS: u8 = 0x07;
const OMNI_PATH: u8 = 0x80;

const SDP_PORT_SPACE: u64 = 0x0001;
/// The port spaces in which Linux puts a header of its own before the private data.
const IP_PORT_SPACES: [u64; 3] = [0x0106, 0x0111, 0x013F];
const IP_HEADER_LEN: usize = 36;

pub(super) struct Request<'a> {
    pub queue_pair: u32,
    pub mtu: Option<usize>,
    /// The connector's and the listener's.
    pub ports: [Option<u16>; 2],
    /// The private data, if the connection is SDP.
    pub hello: Option<&'a [u8]>,
}

pub(super) enum Purpose<'a> {
    Request(Request<'a>),
    Reply { queue_pair: u32, private_data: &'a [u8] },
    End,
    Other,
}

/// A datagram of the connection manager.
pub(super) struct Cm<'a> {
    pub attribute: u32,
    pub local_id: u32,
    pub remote_id: u32,
    pub purpose: Purpose<'a>,
}

/// `len` is the datagram's length on the wire. `None` if too little of it was captured.
pub(super) fn decode(mad: &[u8], len: usize) -> Option<(Record, Option<Cm<'_>>)> {
    let &[base_version, class, class_version, method, ..] = mad.first_chunk::<HEADER_LEN>()?;
    let attribute = word(mad, 16, 2)?;
    let cm_names = ["REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP"];
    let cm_name = attribute.checked_sub(0x10).and_then(|index| cm_names.get(index as usize));
    if let (1, CM_CLASS, Some(name)) = (base_version, class, cm_name) {
        return decode_cm(name, attribute, mad.get(HEADER_LEN..LEN)?)
            .map(|(record, cm)| (record, Some(cm)));
    }
    let family = match base_version {
        1 => "InfiniBand",
        OMNI_PATH => "Omni-Path",
        _ => "unknown",
    };
    let fields = vec![
        ("base_version", Value::bits(base_version)),
        ("class", Value::bits(class)),
        ("class_version", Value::bits(class_version)),
        ("method", Value::bits(method)),
        ("attribute", Value::bits(attribute)),
        ("size", Value::number(len as u64)),
    ];
    Some((Record::new(Kind::Mad, format!("{family} MAD, {}", class_name(class)), fields), None))
}

fn class_name(class: u8) -> &'static str {
    match class {
        0x01 => "subnet management",
        0x81 => "subnet management (directed route)",
        0x03 => "subnet administration",
        0x04 => "performance management",
        0x05 => "baseboard management",
        0x06 => "device management",
        CM_CLASS => "communication management",
        0x08 => "SNMP tunnel",
        0x21 => "congestion control",
        0x09..=0x0F | 0x30..=0x4F => "vendor class",
        _ => "unknown class",
    }
}

fn decode_cm<'a>(name: &str, attribute: u32, body: &'a [u8]) -> Option<(Record, Cm<'a>)> {
    let (local_id, remote_id) = (word(body, 0, 4)?, word(body, 4, 4)?);
    let mut fields =
        vec![("local_id", Value::bits(local_id)), ("remote_id", Value::bits(remote_id))];
    let purpose = match name {
        "REQ" => {
            let (service, queue_pair) = (integer(body, 8, 8)?, word(body, 32, 3)?);
            let mtu =
                Some(body[50] >> 4).filter(|code| (1..=7).contains(code)).map(|code| 128 << code);
            fields.pop();
            fields.extend([
                ("service_id", Value::WideBits(service)),
                ("queue_pair", Value::bits(queue_pair)),
                ("psn", Value::number(word(body, 44, 3)?)),
                ("mtu", Value::number(mtu.unwrap_or(0) as u64)),
                ("retries", Value::number(body[47] & 7)),
                ("rnr_retries", Value::number(body[50] & 7)),
            ]);
            let (ports, hello) = find_hello(service, &body[140..]);
            Purpose::Request(Request { queue_pair, mtu, ports, hello })
        }
        "REP" => {
            let queue_pair = word(body, 12, 3)?;
            fields.extend([
                ("queue_pair", Value::bits(queue_pair)),
                ("psn", Value::number(word(body, 20, 3)?)),
                ("rnr_retries", Value::number(body[27] >> 5)),
            ]);
            Purpose::Reply { queue_pair, private_data: &body[36..] }
        }
        "REJ" => {
            let reason = word(body, 10, 2)?;
            let meaning = match reason {
                4 => "timeout",
                8 => "no-listener",
                10 => "stale-connection",
                28 => "refused",
                _ => "other",
            };
            fields.extend([("reason", Value::number(reason)), ("meaning", Value::text(meaning))]);
            Purpose::End
        }
        "DREQ" => {
            fields.push(("remote_queue_pair", Value::bits(word(body, 8, 3)?)));
            Purpose::End
        }
        _ => Purpose::Other,
    };
    Some((Record::new(Kind::Cm, name, fields), Cm { attribute, local_id, remote_id, purpose }))
}

fn find_hello(service: u64, private_data: &[u8]) -> ([Option<u16>; 2], Option<&[u8]>) {
    let ports =
        |offset| [word(private_data, offset, 2).map(|port| port as u16), Some(service as u16)];
    match service >> 16 {
        SDP_PORT_SPACE => (ports(28), Some(private_data)),
        space if IP_PORT_SPACES.contains(&space) => {
            // Other protocols share these port spaces.
            let is_hello = |bsdh: Bsdh| bsdh.mid == Mid::HELLO && bsdh.len as usize == Hello::LEN;
            let behind = &private_data[IP_HEADER_LEN..];
            (ports(2), Bsdh::parse(behind).is_ok_and(is_hello).then_some(behind))
        }
        _ => ([None; 2], None),
    }
}
