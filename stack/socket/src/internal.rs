//! What the preload library and the programs share with this crate. None of it is for others.

use std::io;

pub use sdp_fabric::without_signals;
use sdp_proto::wire::{BSDH_LEN, Bsdh, Mid};

use crate::builder::Builder;
pub use crate::environment::{byte as parse_byte, meeting_directory};
use crate::listener::SdpListener;
pub use crate::poller::{Event, EventSet, Inbox, KernelPacer, Key, Pollable, Polled, Poller};
use crate::runtime::diag;
pub use crate::runtime::fork::Fork;
pub use crate::runtime::parker::Parker;
pub use crate::spin::{BriefSleep, Deadline, ThreadSpin};
use crate::stream::SdpStream;
pub use crate::tcp_table::parse_address as parse_tcp_table_address;
pub use sdp_fabric::{Thread, Waiter, await_removal};

/// The life of the background thread.
pub mod background {
    pub use crate::runtime::background::{Hold, Paused, end_when_idle, pause, report_others};
}

/// Leaves the builder's listeners and streams out of `sdp stat`.
pub fn unlisted(mut builder: Builder) -> Builder {
    builder.is_unlisted = true;
    builder
}

/// With `has_tcp`, `auto` leaves out `roce`: to look for it would delay every connection to a host
/// that has none.
pub fn beside_tcp(mut builder: Builder, has_tcp: bool) -> Builder {
    builder.excluded = has_tcp.then_some(sdp_fabric::Kind::Roce);
    builder
}

/// Gives the builder a program's own type of service, unless the operator has set `SDP_TOS`.
pub fn default_tos(mut builder: Builder, tos: Option<u8>) -> Builder {
    builder.default_tos = tos;
    builder
}

/// The stream's row in `sdp stat`, even if it is [`unlisted`]. It takes the stream's lock.
pub fn diag_row(stream: &SdpStream) -> Option<diag::Socket> {
    let connection = stream.connection();
    // A forked child has to adopt the connection first.
    drop(connection.lock().ok()?);
    connection.diag_row()
}

/// On `shm`, makes an inheritable listener refuse connectors, in every process that shares it.
pub fn refuse_connectors(listener: &SdpListener) {
    listener.refuse_connectors();
}

/// On `shm`, makes writes wait once about this many bytes are unread. The least is 1.25 MiB.
pub fn set_send_window(stream: &SdpStream, window: usize) -> io::Result<()> {
    stream.connection().call(|engine| engine.link().set_send_window(window))
}

/// On `shm`, lets the peer's [`copy_sent`] still find all that is read from now on. The peer gets no more room.
pub fn withhold_room(stream: &SdpStream) -> io::Result<()> {
    stream.connection().call(|engine| engine.withhold_room())
}

/// The last `len` bytes that BCopy has sent, if the fabric still has them all.
pub fn copy_sent(stream: &SdpStream, len: usize) -> Option<Vec<u8>> {
    let (mut bytes, mut is_whole) = (Vec::new(), true);
    let mut collect = |message: &[u8]| {
        if Bsdh::parse(message).is_ok_and(|header| header.mid == Mid::DATA) {
            let payload = &message[BSDH_LEN..];
            is_whole &= bytes.try_reserve(payload.len()).map(|()| bytes.extend(payload)).is_ok();
        }
    };
    stream.connection().call(|engine| engine.link().visit_unread_sends(&mut collect)).ok()?;
    bytes.drain(..bytes.len().checked_sub(len)?);
    is_whole.then_some(bytes)
}

/// A `write` that is compiled into its caller.
#[inline(always)]
pub fn write(stream: &SdpStream, bytes: &[u8]) -> io::Result<usize> {
    stream.connection().write_inline(bytes)
}

/// True if the latest call was a read that is known to have left bytes behind. It takes no lock.
#[inline]
pub fn readable_hint(stream: &SdpStream) -> bool {
    stream.connection().readable_hint()
}

/// On `shm`, leaves a count that the peer can read at any time, even after this process has died.
#[inline]
pub fn set_bytes_consumed(stream: &SdpStream, count: u64) {
    if let Some(waiter) = stream.connection().waiter.get() {
        waiter.set_bytes_consumed(count);
    }
}

/// On `shm`, what reaches the stream's counts, and may outlast the stream.
#[inline]
pub fn waiter(stream: &SdpStream) -> Option<&Waiter> {
    stream.connection().waiter.get()
}

/// The peer's latest count, at first zero. `None` on other fabrics.
pub fn peer_bytes_consumed(stream: &SdpStream) -> Option<u64> {
    stream.connection().waiter.get().map(|waiter| waiter.peer_bytes_consumed())
}

/// On `shm`, a sleep that input would end, if one is due. The caller then polls once more.
pub fn prepare_brief_sleep(stream: &SdpStream) -> Option<BriefSleep> {
    let connection = stream.connection();
    // Owed work needs events that such a sleep does not ask for.
    let is_at_rest = || connection.call(|engine| !engine.owes()).unwrap_or(false);
    BriefSleep::prepare(connection.waiter.get()?, is_at_rest)
}
