//! The rule `upgrade`: a connection starts on TCP.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::kernel;
use crate::report::{self, Role, Route};
use crate::socket::Socket;

const STAYED: Route = Route::Tcp("it has not moved");

/// The kernel has connected the socket, or has begun to.
pub fn connected(_: &Arc<Socket>, _fd: RawFd, peer: SocketAddr) {
    report::note(Role::Client, peer, STAYED);
}

/// The kernel has accepted the socket.
pub fn accepted(_: &Arc<Socket>, fd: RawFd, _listener: &Socket) {
    if report::is_wanted()
        && let Ok(local) = kernel::local_addr(fd)
    {
        report::note(Role::Server, local, STAYED);
    }
}
