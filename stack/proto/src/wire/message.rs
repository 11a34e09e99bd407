//! The messages that travel as Sends.

use super::{MSeq, Mid, ParseError, field, put};

/// The length of the base header.
pub const BSDH_LEN: usize = 16;

/// The length of the longest base and extended header together.
pub const MAX_HEADER_LEN: usize = 36;

bitflags::bitflags! {
    /// The base header's flags.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Flags: u8 {
        /// The last payload byte is urgent.
        const OOB_PRES = 0x01;
        /// Urgent data is on its way.
        const OOB_PEND = 0x02;
        /// The sender, as a sink, prefers Pipelined mode.
        const REQ_PIPE = 0x04;
    }
}

/// The base header, unchecked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bsdh {
    /// The message type.
    pub mid: Mid,
    /// The flags, with any undefined bits.
    pub flags: Flags,
    /// Receive buffers that the sender has posted.
    pub bufs: u16,
    /// The whole message's length.
    pub len: u32,
    /// This message's number.
    pub mseq: MSeq,
    /// The number of the latest message that the sender has received.
    pub mseq_ack: MSeq,
}

impl Bsdh {
    /// Reads the first 16 bytes.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        require("the BSDH", BSDH_LEN, bytes.len())?;
        Ok(Self {
            mid: Mid(bytes[0]),
            flags: Flags::from_bits_retain(bytes[1]),
            bufs: u16::from_be_bytes(field(bytes, 2)),
            len: u32::from_be_bytes(field(bytes, 4)),
            mseq: MSeq(u32::from_be_bytes(field(bytes, 8))),
            mseq_ack: MSeq(u32::from_be_bytes(field(bytes, 12))),
        })
    }

    /// Its bytes on the wire.
    #[inline(always)]
    pub fn to_bytes(&self) -> [u8; BSDH_LEN] {
        let mut bytes = [0; BSDH_LEN];
        put(&mut bytes, 0, [self.mid.0, self.flags.bits()]);
        put(&mut bytes, 2, self.bufs.to_be_bytes());
        put(&mut bytes, 4, self.len.to_be_bytes());
        put(&mut bytes, 8, self.mseq.0.to_be_bytes());
        put(&mut bytes, 12, self.mseq_ack.0.to_be_bytes());
        bytes
    }
}

#[inline(always)]
pub(super) fn require(part: &'static str, needed: usize, present: usize) -> Result<(), ParseError> {
    if present < needed {
        return Err(ParseError::Truncated { part, needed, present });
    }
    Ok(())
}

/// A buffer offered for RDMA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Advert {
    /// Its length. In a SrcAvail this includes the inline bytes.
    pub len: u32,
    /// Its R_Key.
    pub key: u32,
    /// Its address under that key.
    pub address: u64,
}

/// The flow-control mode of one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Data messages only.
    Buffered = 0,
    /// Also one SrcAvail at a time, with inline bytes.
    #[default]
    Combined = 1,
    /// Also several SrcAvails or SinkAvails at a time.
    Pipelined = 2,
}

/// The extended header of ModeChange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModeChange {
    /// The S bit: the sink sent this, and it changes the sending half of the peer that gets it.
    pub from_sink: bool,
    /// The new mode.
    pub mode: Mode,
}

impl ModeChange {
    fn parse(byte: u8) -> Result<Self, ParseError> {
        let (from_sink, mode) = match byte {
            0x00 => (false, Mode::Buffered),
            0x10 => (false, Mode::Combined),
            0x20 => (false, Mode::Pipelined),
            0x90 => (true, Mode::Combined),
            _ => {
                let rule = "only 0x00, 0x10, 0x20 and 0x90 name a change";
                return Err(ParseError::BadField {
                    field: "the mode byte",
                    value: byte.into(),
                    rule,
                });
            }
        };
        Ok(Self { from_sink, mode })
    }
}

/// A message's type, with its extended header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Body {
    /// Stream bytes, or a credit update if there are none.
    Data,
    /// The end of the sender's stream.
    DisConn,
    /// An abort after the sender's own DisConn.
    AbortConn,
    /// The sink will not read the rest of a SrcAvail.
    SendSm,
    /// The source wrote this many bytes into the oldest SinkAvail.
    RdmaWrCompl(u32),
    /// The sink read this many more bytes of the oldest SrcAvail.
    RdmaRdCompl(u32),
    /// A direction changes mode.
    ModeChange(ModeChange),
    /// Withdraws every open SrcAvail.
    SrcAvailCancel,
    /// Withdraws every open SinkAvail.
    SinkAvailCancel,
    /// The source dropped SinkAvails because of a cancel.
    SinkCancelAck,
    /// Asks for receive buffers of this size.
    ChRcvBuf(u32),
    /// The receive buffers now have this size.
    ChRcvBufAck(u32),
    /// Asks the peer to connect again, to this service ID.
    SuspComm(u64),
    /// Answers SuspComm.
    SuspCommAck,
    /// A buffer to write into, and the sink's NonDiscards count.
    SinkAvail(Advert, u32),
    /// A buffer to read from.
    SrcAvail(Advert),
    /// A message in the experimental range. Its payload is not part of the stream.
    Experimental(Mid),
}

impl Body {
    /// The message type.
    #[inline(always)]
    pub fn mid(&self) -> Mid {
        match *self {
            Self::Data => Mid::DATA,
            Self::DisConn => Mid::DIS_CONN,
            Self::AbortConn => Mid::ABORT_CONN,
            Self::SendSm => Mid::SEND_SM,
            Self::RdmaWrCompl(_) => Mid::RDMA_WR_COMPL,
            Self::RdmaRdCompl(_) => Mid::RDMA_RD_COMPL,
            Self::ModeChange(_) => Mid::MODE_CHANGE,
            Self::SrcAvailCancel => Mid::SRC_AVAIL_CANCEL,
            Self::SinkAvailCancel => Mid::SINK_AVAIL_CANCEL,
            Self::SinkCancelAck => Mid::SINK_CANCEL_ACK,
            Self::ChRcvBuf(_) => Mid::CH_RCV_BUF,
            Self::ChRcvBufAck(_) => Mid::CH_RCV_BUF_ACK,
            Self::SuspComm(_) => Mid::SUSP_COMM,
            Self::SuspCommAck => Mid::SUSP_COMM_ACK,
            Self::SinkAvail(..) => Mid::SINK_AVAIL,
            Self::SrcAvail(_) => Mid::SRC_AVAIL,
            Self::Experimental(mid) => mid,
        }
    }

    /// Reads the extended header of a message of `len` bytes, which starts with `bytes`.
    fn parse(mid: Mid, bytes: &[u8], len: u32) -> Result<Self, ParseError> {
        let header_len = mid.header_len();
        require(mid.name().unwrap_or("the header"), header_len, bytes.len().min(len as usize))?;
        let word = |offset| u32::from_be_bytes(field(bytes, offset));
        let long = |offset| u64::from_be_bytes(field(bytes, offset));
        let advert = || Advert { len: word(16), key: word(20), address: long(24) };
        let body = match mid {
            Mid::DATA => Self::Data,
            Mid::DIS_CONN => Self::DisConn,
            Mid::ABORT_CONN => Self::AbortConn,
            Mid::SEND_SM => Self::SendSm,
            Mid::RDMA_WR_COMPL => Self::RdmaWrCompl(word(16)),
            Mid::RDMA_RD_COMPL => Self::RdmaRdCompl(word(16)),
            Mid::MODE_CHANGE => Self::ModeChange(ModeChange::parse(bytes[16])?),
            Mid::SRC_AVAIL_CANCEL => Self::SrcAvailCancel,
            Mid::SINK_AVAIL_CANCEL => Self::SinkAvailCancel,
            Mid::SINK_CANCEL_ACK => Self::SinkCancelAck,
            Mid::CH_RCV_BUF => Self::ChRcvBuf(word(16)),
            Mid::CH_RCV_BUF_ACK => Self::ChRcvBufAck(word(16)),
            Mid::SUSP_COMM => Self::SuspComm(long(16)),
            Mid::SUSP_COMM_ACK => Self::SuspCommAck,
            Mid::SINK_AVAIL => Self::SinkAvail(advert(), word(32)),
            Mid::SRC_AVAIL => Self::SrcAvail(advert()),
            Mid::HELLO | Mid::HELLO_ACK => return Err(ParseError::HandshakeMid(mid)),
            _ if mid.is_experimental() => Self::Experimental(mid),
            _ => return Err(ParseError::UnknownMid(mid.0)),
        };
        if !mid.allows_payload() && len as usize != header_len {
            return Err(ParseError::WrongLen { mid, len, expected: header_len });
        }
        Ok(body)
    }
}

/// Everything in a message but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Header {
    /// The flags.
    pub flags: Flags,
    /// Receive buffers that the sender has posted.
    pub bufs: u16,
    /// This message's number.
    pub mseq: MSeq,
    /// The number of the latest message that the sender has received.
    pub mseq_ack: MSeq,
    /// The type and the extended header.
    pub body: Body,
    /// The bytes that follow the headers.
    pub payload_len: u32,
}

impl Header {
    /// Parses a message of `len` bytes, of which `bytes` has at least the headers.
    #[inline(always)]
    pub fn parse(bytes: &[u8], len: usize) -> Result<Self, ParseError> {
        require("the BSDH", BSDH_LEN, len)?;
        let bsdh = Bsdh::parse(bytes)?;
        if bsdh.len as usize != len {
            return Err(ParseError::LenMismatch { len: bsdh.len, actual: len });
        }
        let (body, header_len) = match bsdh.mid {
            Mid::DATA => (Body::Data, BSDH_LEN),
            mid => (Body::parse(mid, bytes, bsdh.len)?, mid.header_len()),
        };
        let payload_len = bsdh.len - header_len as u32;
        if !Flags::OOB_PEND.union(Flags::REQ_PIPE).contains(bsdh.flags) {
            check_flags(bsdh.flags, bsdh.mid == Mid::DATA && payload_len > 0)?;
        }
        let Bsdh { flags, bufs, mseq, mseq_ack, .. } = bsdh;
        Ok(Self { flags, bufs, mseq, mseq_ack, body, payload_len })
    }

    /// As [`parse`](Self::parse), for the usual message only: Data with payload and no flags.
    #[inline(always)]
    pub fn parse_plain_data(bytes: &[u8; BSDH_LEN], len: usize) -> Option<Self> {
        let Bsdh { mid, flags, bufs, len: stated, mseq, mseq_ack } = Bsdh::parse(bytes).ok()?;
        let is_plain =
            mid == Mid::DATA && flags.is_empty() && stated as usize == len && len > BSDH_LEN;
        let payload_len = stated.wrapping_sub(BSDH_LEN as u32);
        is_plain.then_some(Self { flags, bufs, mseq, mseq_ack, body: Body::Data, payload_len })
    }

    /// The base header.
    #[inline(always)]
    pub fn bsdh(&self) -> Bsdh {
        let Self { flags, bufs, mseq, mseq_ack, .. } = *self;
        let mid = self.body.mid();
        let len = self.payload_len.wrapping_add(mid.header_len() as u32);
        Bsdh { mid, flags, bufs, len, mseq, mseq_ack }
    }

    /// Writes the headers into `out`, and returns the part that they fill.
    #[inline(always)]
    pub fn emit<'a>(&self, out: &'a mut [u8; MAX_HEADER_LEN]) -> &'a [u8] {
        let bsdh = self.bsdh();
        put(out, 0, bsdh.to_bytes());
        let put_advert = |out: &mut [u8], advert: Advert| {
            put(out, 16, advert.len.to_be_bytes());
            put(out, 20, advert.key.to_be_bytes());
            put(out, 24, advert.address.to_be_bytes());
        };
        match self.body {
            Body::RdmaWrCompl(word)
            | Body::RdmaRdCompl(word)
            | Body::ChRcvBuf(word)
            | Body::ChRcvBufAck(word) => put(out, 16, word.to_be_bytes()),
            Body::ModeChange(ModeChange { from_sink, mode }) => {
                put(out, 16, [u8::from(from_sink) << 7 | (mode as u8) << 4, 0, 0, 0]);
            }
            Body::SuspComm(service) => put(out, 16, service.to_be_bytes()),
            Body::SrcAvail(advert) => put_advert(out, advert),
            Body::SinkAvail(advert, non_discards) => {
                put_advert(out, advert);
                put(out, 32, non_discards.to_be_bytes());
            }
            _ => {}
        }
        &out[..bsdh.mid.header_len()]
    }
}

#[cold]
fn check_flags(flags: Flags, is_data_with_payload: bool) -> Result<(), ParseError> {
    let rule = if !Flags::all().contains(flags) {
        "only the bits of 0x07 are defined"
    } else if !is_data_with_payload {
        "OOB_PRES needs a Data message with payload"
    } else {
        return Ok(());
    };
    Err(ParseError::BadField { field: "Flags", value: flags.bits().into(), rule })
}
