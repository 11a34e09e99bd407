//! Proof that a process on this host belongs to the user who has the other end of a connection.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use sdp_fabric::shm::peer_credentials;
use sockets_direct::SdpStream;

use super::diag;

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
    Some(peer_credentials(stream.claim_event_fd().ok()??.as_fd()).ok()?.uid)
}
