//! Messages as lists of named fields. Dumps print these names, and scripts use them.

use std::fmt;

use sdp_proto::wire::{Advert, Body, Bsdh, Header, Hello, HelloAck};

/// The value of a field.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// A count.
    Number(u64),
    /// A key, a mask or an identifier, which reads best in hexadecimal.
    Bits(u32),
    /// The same, but too wide for a JSON number.
    WideBits(u64),
    /// A name or a network address.
    Text(String),
}

/// Named values, in the order of the wire.
pub type Fields = Vec<(&'static str, Value)>;

impl Value {
    pub(crate) fn number(value: impl Into<u64>) -> Self {
        Self::Number(value.into())
    }

    pub(crate) fn bits(value: impl Into<u32>) -> Self {
        Self::Bits(value.into())
    }

    pub(crate) fn text(value: impl ToString) -> Self {
        Self::Text(value.to_string())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Bits(bits) => write!(f, "{bits:#x}"),
            Self::WideBits(bits) => write!(f, "{bits:#x}"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

impl serde::Serialize for Value {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Number(number) => serializer.serialize_u64(number),
            Self::Bits(bits) => serializer.serialize_u32(bits),
            _ => serializer.collect_str(self),
        }
    }
}

/// `name=value`, with spaces between.
pub(crate) fn spell(fields: &[(&'static str, Value)]) -> String {
    let spell_one = |(name, value): &(_, Value)| format!("{name}={value}");
    fields.iter().map(spell_one).collect::<Vec<_>>().join(" ")
}

pub(crate) fn of_bsdh(bsdh: &Bsdh) -> Fields {
    vec![
        ("mid", Value::bits(bsdh.mid.0)),
        ("flags", Value::bits(bsdh.flags.bits())),
        ("bufs", Value::number(bsdh.bufs)),
        ("len", Value::number(bsdh.len)),
        ("mseq", Value::number(bsdh.mseq.0)),
        ("mseq_ack", Value::number(bsdh.mseq_ack.0)),
    ]
}

fn of_advert(Advert { len, key, address }: Advert) -> Fields {
    vec![
        ("size", Value::number(len)),
        ("key", Value::bits(key)),
        ("address", Value::WideBits(address)),
    ]
}

/// What follows the base header.
pub(crate) fn of_body(header: &Header) -> Fields {
    let mut fields = match header.body {
        Body::RdmaWrCompl(size)
        | Body::RdmaRdCompl(size)
        | Body::ChRcvBuf(size)
        | Body::ChRcvBufAck(size) => {
            vec![("size", Value::number(size))]
        }
        Body::ModeChange(change) => vec![
            ("from_sink", Value::number(change.from_sink)),
            ("mode", Value::text(format_args!("{:?}", change.mode))),
        ],
        Body::SuspComm(service) => vec![("service_id", Value::WideBits(service))],
        Body::SrcAvail(advert) => of_advert(advert),
        Body::SinkAvail(advert, non_discards) => {
            [of_advert(advert), vec![("non_discards", Value::number(non_discards))]].concat()
        }
        _ => Vec::new(),
    };
    if header.body.mid().allows_payload() {
        fields.push(("payload", Value::number(header.payload_len)));
    }
    fields
}

pub(crate) fn of_hello(hello: &Hello) -> Fields {
    let mut fields = vec![
        ("version", Value::bits(hello.version)),
        ("ip_version", Value::number(hello.ip_version)),
        ("capabilities", Value::bits(hello.capabilities)),
        ("max_adverts", Value::number(hello.max_adverts)),
        ("desired_size", Value::number(hello.desired_remote_size)),
        ("receive_size", Value::number(hello.receive_size)),
        ("port", Value::number(hello.port)),
    ];
    if let Some(ends) = hello.endpoints {
        fields.extend([
            ("connector", Value::text(ends.connector)),
            ("listener", Value::text(ends.listener)),
        ]);
    }
    fields
}

pub(crate) fn of_hello_ack(ack: &HelloAck) -> Fields {
    vec![
        ("version", Value::bits(ack.version)),
        ("capabilities", Value::bits(ack.capabilities)),
        ("max_adverts", Value::number(ack.max_adverts)),
        ("receive_size", Value::number(ack.receive_size)),
    ]
}
