//! What a move asks of the kernel's socket.

use std::ffi::c_int;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use sockets_direct::State;

use crate::carrier::Events;
use crate::report::Role;
use crate::{kernel, real};

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;

/// The start of the kernel's `tcp_info`, which only ever grows.
#[derive(Default)]
#[repr(C)]
pub struct Info {
    state: u8,
    _settings: [u32; 10],
    pub last_data_sent: u32,
    _last_ack_sent: u32,
    pub last_data_received: u32,
    _metrics: [u64; 8],
    pub bytes_acked: u64,
    pub bytes_received: u64,
    _segments: [u32; 2],
    pub not_sent: u32,
    _rates_and_times: [u32; 13],
    pub bytes_sent: u64,
    bytes_retransmitted: u64,
}

/// `None` unless the kernel fills in the first `least` bytes.
fn whole_info(fd: BorrowedFd<'_>, least: usize) -> Option<Info> {
    let (mut info, mut len) = (Info::default(), size_of::<Info>() as libc::socklen_t);
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INFO);
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are valid there.
    let status =
        unsafe { real::getsockopt(fd.as_raw_fd(), level, name, (&raw mut info).cast(), &mut len) };
    (status == 0 && len as usize >= least).then_some(info)
}

fn info(fd: BorrowedFd<'_>) -> Option<(u8, u64, u64)> {
    let info = whole_info(fd, std::mem::offset_of!(Info, _segments))?;
    Some((info.state, info.bytes_acked, info.bytes_received))
}

/// The bytes that the kernel has sent, each counted once, and those that it has received.
pub fn sent_and_received(fd: BorrowedFd<'_>) -> io::Result<[u64; 2]> {
    let info = whole_info(fd, size_of::<Info>()).ok_or(Errno::NOPROTOOPT)?;
    Ok([info.bytes_sent - info.bytes_retransmitted, info.bytes_received])
}

/// A counter of the kernel's and a queue's length, as of one moment.
fn steady(fd: BorrowedFd<'_>, queue: libc::Ioctl) -> Option<((u8, u64, u64), u64)> {
    (0..8).find_map(|_| {
        let (before, len) = (info(fd)?, queued(fd, queue)?);
        (info(fd)? == before).then_some((before, len))
    })
}

pub fn is_established(fd: BorrowedFd<'_>) -> bool {
    info(fd).is_some_and(|(state, ..)| state == ESTABLISHED)
}

/// Whether the kernel has ended the connection, as a reset or `ss -K` does.
pub fn is_closed(fd: BorrowedFd<'_>) -> bool {
    info(fd).is_some_and(|(state, ..)| state == CLOSE)
}

/// Whether no more bytes will arrive.
pub fn has_ended(fd: BorrowedFd<'_>) -> bool {
    kernel::poll_now(fd.as_raw_fd(), Events::RDHUP).contains(Events::RDHUP)
}

/// As [`has_ended`], which is also true once this end has shut down reading.
pub fn has_fin_or_reset(fd: BorrowedFd<'_>) -> bool {
    !matches!(info(fd), Some((ESTABLISHED | FIN_WAIT1 | FIN_WAIT2, ..)))
}

/// For a client, whose SYN counts as one byte.
pub fn was_never_established(fd: BorrowedFd<'_>) -> bool {
    matches!(info(fd), Some((SYN_SENT | CLOSE, 0, _)))
}

pub fn state_name(fd: BorrowedFd<'_>) -> State {
    match info(fd).map_or(CLOSE, |(state, ..)| state) {
        ESTABLISHED => State::Established,
        FIN_WAIT1 | FIN_WAIT2 => State::FinWait,
        CLOSE_WAIT => State::CloseWait,
        _ => State::Closed,
    }
}

/// What `state` becomes once this end has shut down, or the peer's FIN has come.
pub fn state_after_fins(state: u8, is_shut: bool, has_fin: bool, has_unsent: bool) -> u8 {
    let state = match state {
        ESTABLISHED if has_fin => CLOSE_WAIT,
        FIN_WAIT2 if has_fin => CLOSE,
        _ => state,
    };
    match state {
        ESTABLISHED if is_shut && has_unsent => FIN_WAIT1,
        ESTABLISHED if is_shut => FIN_WAIT2,
        CLOSE_WAIT if is_shut && has_unsent => LAST_ACK,
        CLOSE_WAIT if is_shut => CLOSE,
        _ => state,
    }
}

/// Whether TCP_INQ is set.
pub fn reports_unread(fd: BorrowedFd<'_>) -> bool {
    let (mut value, mut len): (c_int, _) = (0, size_of::<c_int>() as libc::socklen_t);
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INQ);
    // SAFETY: the option is one int.
    unsafe { real::getsockopt(fd.as_raw_fd(), level, name, (&raw mut value).cast(), &mut len) };
    value != 0
}

/// What `FIONREAD`, `SIOCOUTQ` or `SIOCOUTQNSD` gives.
pub fn queued(fd: BorrowedFd<'_>, request: libc::Ioctl) -> Option<u64> {
    let mut len: c_int = 0;
    // SAFETY: these requests write one int.
    (unsafe { real::ioctl(fd.as_raw_fd(), request, (&raw mut len).cast()) } == 0)
        .then_some(len as u64)
}

/// The bytes that anyone has read from the socket, while more can come.
pub fn bytes_read(fd: BorrowedFd<'_>) -> Option<u64> {
    let ((state, _, received), unread) = steady(fd, libc::FIONREAD)?;
    matches!(state, ESTABLISHED | FIN_WAIT1 | FIN_WAIT2).then(|| received.wrapping_sub(unread))
}

/// The bytes that anyone has written to the socket, while more can go.
pub fn bytes_written(fd: BorrowedFd<'_>, role: Role) -> Option<u64> {
    let ((state, acked, _), unacked) = steady(fd, libc::TIOCOUTQ)?;
    let syn = u64::from(role == Role::Client);
    matches!(state, ESTABLISHED | CLOSE_WAIT).then(|| (acked + unacked).wrapping_sub(syn))
}

pub fn unread(fd: BorrowedFd<'_>) -> u64 {
    io::ioctl_fionread(fd).unwrap_or(0)
}

/// Drops up to `most` of the bytes that have arrived, and gives their count. It takes no error.
pub fn discard(fd: BorrowedFd<'_>, most: usize) -> usize {
    let len = most.min(unread(fd) as usize);
    let flags = libc::MSG_TRUNC | libc::MSG_DONTWAIT;
    // SAFETY: with MSG_TRUNC, TCP writes nothing.
    let drop = || unsafe { real::recv(fd.as_raw_fd(), std::ptr::null_mut(), len, flags) };
    if len == 0 { 0 } else { drop().max(0) as usize }
}

/// Sends what the kernel is holding back in the hope of more.
pub fn push(fd: BorrowedFd<'_>) {
    let before = sockopt::tcp_nodelay(fd).unwrap_or(false);
    let _ = sockopt::set_tcp_nodelay(fd, true).and(sockopt::set_tcp_nodelay(fd, before));
}

/// Both ends see ECONNRESET once, and then the end of the stream.
pub fn reset(fd: BorrowedFd<'_>) {
    let _ = net::connect_unspec(fd);
    let _ = net::shutdown(fd, net::Shutdown::Both);
}

pub fn shut_down(fd: BorrowedFd<'_>, how: Shutdown) -> io::Result<()> {
    let how = match how {
        Shutdown::Read => net::Shutdown::Read,
        Shutdown::Write => net::Shutdown::Write,
        Shutdown::Both => net::Shutdown::Both,
    };
    net::shutdown(fd, how)
}

/// The SO_LINGER that makes the last close of a socket a reset.
pub const RESET_ON_CLOSE: Option<Duration> = Some(Duration::ZERO);

/// Sends what fits now. Only an error other than a full buffer is an error.
pub fn send_some(fd: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    match net::send(fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        outcome => outcome,
    }
}

fn set_send_buffer(fd: BorrowedFd<'_>, size: usize) {
    // The kernel doubles what is set.
    let _ = sockopt::set_socket_send_buffer_size_force(fd, size / 2)
        .or_else(|_| sockopt::set_socket_send_buffer_size(fd, size / 2));
}

/// The largest send buffer that this process may ask for.
fn largest_send_buffer() -> usize {
    let probe =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let size = probe.and_then(|probe| {
        set_send_buffer(probe.as_fd(), 1 << 30);
        sockopt::socket_send_buffer_size(&probe)
    });
    size.unwrap_or(0)
}

/// A send buffer counts a little more than the bytes.
fn space_for(len: usize) -> usize {
    len + len / 4
}

/// Whether [`send_most`] would take so many bytes at once, if the socket were empty.
pub fn could_take(fd: BorrowedFd<'_>, len: usize) -> bool {
    sockopt::socket_send_buffer_size(fd).is_ok_and(|size| size >= space_for(len))
        || largest_send_buffer() >= space_for(len)
}

/// Sets TCP_NOTSENT_LOWAT, and gives what it was.
fn replace_unsent_limit(fd: BorrowedFd<'_>, limit: c_int) -> c_int {
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
    let (mut old, mut len) = (0, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the option is one int.
    unsafe {
        real::getsockopt(fd.as_raw_fd(), level, name, (&raw mut old).cast(), &mut len);
        real::setsockopt(fd.as_raw_fd(), level, name, (&raw const limit).cast(), len);
    }
    old
}

/// As [`send_some`], with the socket's limits raised meanwhile as far as this user may.
pub fn send_most(fd: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    let sent = send_some(fd, bytes)?;
    if sent == bytes.len() {
        return Ok(sent);
    }
    let before = sockopt::socket_send_buffer_size(fd)?;
    let wanted = largest_send_buffer();
    let resize = |size| (wanted > before).then(|| set_send_buffer(fd, size));
    let unsent_limit = replace_unsent_limit(fd, c_int::MAX);
    resize(wanted);
    let more = send_some(fd, &bytes[sent..]);
    resize(before);
    replace_unsent_limit(fd, unsent_limit);
    Ok(sent + more?)
}
