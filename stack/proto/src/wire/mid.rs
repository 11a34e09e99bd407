use std::fmt;

/// A message type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Mid(pub u8);

macro_rules! mids {
    ($($constant:ident = $value:literal, $name:literal;)*) => {
        impl Mid {
            $(#[doc = $name] pub const $constant: Self = Self($value);)*

            /// Every type that the protocol defines.
            pub const ALL: &[Self] = &[$(Self::$constant),*];

            /// The protocol's name for this type, if it defines one.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

mids! {
    HELLO = 0x00, "Hello";
    HELLO_ACK = 0x01, "HelloAck";
    DIS_CONN = 0x02, "DisConn";
    ABORT_CONN = 0x03, "AbortConn";
    SEND_SM = 0x04, "SendSm";
    RDMA_WR_COMPL = 0x05, "RdmaWrCompl";
    RDMA_RD_COMPL = 0x06, "RdmaRdCompl";
    MODE_CHANGE = 0x07, "ModeChange";
    SRC_AVAIL_CANCEL = 0x08, "SrcAvailCancel";
    SINK_AVAIL_CANCEL = 0x09, "SinkAvailCancel";
    SINK_CANCEL_ACK = 0x0A, "SinkCancelAck";
    CH_RCV_BUF = 0x0B, "ChRcvBuf";
    CH_RCV_BUF_ACK = 0x0C, "ChRcvBufAck";
    SUSP_COMM = 0x0D, "SuspComm";
    SUSP_COMM_ACK = 0x0E, "SuspCommAck";
    SINK_AVAIL = 0xFD, "SinkAvail";
    SRC_AVAIL = 0xFE, "SrcAvail";
    DATA = 0xFF, "Data";
}

impl Mid {
    /// Whether it lies in 0x40 to 0x7F, the range left for experiments.
    pub fn is_experimental(self) -> bool {
        matches!(self.0, 0x40..=0x7F)
    }

    /// The length of the base and extended headers, which is where payload starts.
    #[inline]
    pub fn header_len(self) -> usize {
        match self {
            Self::SINK_AVAIL => 36,
            Self::SRC_AVAIL => 32,
            Self::SUSP_COMM => 24,
            Self::RDMA_WR_COMPL
            | Self::RDMA_RD_COMPL
            | Self::MODE_CHANGE
            | Self::CH_RCV_BUF
            | Self::CH_RCV_BUF_ACK => 20,
            _ => super::BSDH_LEN,
        }
    }

    /// Whether bytes may follow the headers.
    #[inline]
    pub fn allows_payload(self) -> bool {
        self >= Self::SINK_AVAIL || self.is_experimental()
    }
}

impl fmt::Display for Mid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => write!(f, "{:#04x}", self.0),
        }
    }
}
