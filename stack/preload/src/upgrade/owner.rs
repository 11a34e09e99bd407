//! Proof that a process on this host belongs to the user who has the other end of a connection.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use sockets_direct::SdpStream;

use crate::real;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_LEN: u32 = 72;
/// Where the reply has the owner, which the inode follows.
const UID_AT: usize = 80;
/// What the kernel shows for every user who has no name in this user namespace.
const OVERFLOW_UID: u32 = 65534;

/// Whether `stream` leads to the owner of the TCP socket from `peer` to `local`, which has `inode`.
pub fn is_at_other_end(
    stream: &SdpStream,
    local: SocketAddr,
    peer: SocketAddr,
    inode: u32,
) -> bool {
    let Some(uid) = user_of(stream).filter(|uid| *uid != OVERFLOW_UID || every_user_has_a_name())
    else {
        return false;
    };
    // A socket that nobody holds any more has no inode, and shows as root's.
    inode != 0 && look_up(peer, local).is_ok_and(|found| found == (uid, inode))
}

fn every_user_has_a_name() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    map.split_whitespace().eq(["0", "0", "4294967295"])
}

fn user_of(stream: &SdpStream) -> Option<u32> {
    let socket = stream.claim_doorbell().ok()??.as_raw_fd();
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes.
    let status = unsafe {
        real::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    stream.release_doorbell();
    (status == 0).then_some(peer.uid)
}

/// The owner and the inode of the socket at `from` that is connected to `to`.
fn look_up(from: SocketAddr, to: SocketAddr) -> io::Result<(u32, u32)> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let request = [
        &REQUEST_LEN.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        // Every state.
        &[0xFF; 4],
        &ports,
        &octets(from),
        &octets(to),
        // Any interface, and any cookie.
        &[0; 4],
        &[0xFF; 8],
    ];
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 512];
    let (len, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    // With no such connection the kernel describes a listener, whose remote port is zero.
    if len < UID_AT + 8
        || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes()
        || reply[20..24] != ports
    {
        return Err(io::ErrorKind::NotFound.into());
    }
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|index| reply[at + index]));
    Ok((word(UID_AT), word(UID_AT + 4)))
}
