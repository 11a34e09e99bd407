//! How the lines of `sdp run --report` reach it.
//!
//! A process connects to an abstract `SOCK_SEQPACKET` socket, which it can do as any user and under
//! any root directory. Its first message is the key, and each further one is a line. A process in
//! another network namespace appends to the file instead.

/// The variable that names the file.
pub const FILE: &str = "SDP_REPORT";
/// The variable that holds a [`Ticket`].
pub const TICKET: &str = "SDP_REPORT_TICKET";

/// The first of the two fields of a line from a process that has installed a seccomp filter. The
/// second is its program.
pub const SILENT: &str = "silent";

/// What a process needs to send lines.
pub struct Ticket {
    /// Everybody can see it, in the socket's name.
    pub label: String,
    /// Only the program's environment has it.
    pub key: String,
}

impl Ticket {
    /// The value of [`TICKET`].
    pub fn to_text(&self) -> String {
        format!("{}/{}", self.label, self.key)
    }

    /// The inverse of [`Self::to_text`].
    pub fn from_text(text: &str) -> Option<Self> {
        let (label, key) = text.split_once('/')?;
        Some(Self { label: label.into(), key: key.into() })
    }

    /// The socket's name. It includes the file's, so a process that names another file uses that.
    pub fn socket_name(&self, file: &[u8]) -> Vec<u8> {
        [b"sdp/report/", self.label.as_bytes(), file].concat()
    }
}
