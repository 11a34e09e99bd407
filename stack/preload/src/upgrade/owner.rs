//! Proof that a process on this host belongs to the user who has the other end of a connection.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use sockets_direct::SdpStream;

use super::diag;
use crate::real;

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
    inode != 0 && diag::look_up(peer, local).is_ok_and(|it| (it.uid, it.inode) == (uid, inode))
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
