//! The rule `upgrade`: a connection starts on TCP, and moves to SDP once it proves busy.
//!
//! The program's descriptor stays the TCP socket throughout. A busy `Connection` finds its peer by a
//! `Rendezvous`, which yields a `Bypass`: two SDP streams under [`sdp_proto::upgrade::Move`]. Only
//! one process, the driver, ever has the bypass. Whatever the bypass cannot serve, such as `exec` or
//! use from a second process, sends the connection back to TCP. Forked processes agree on that
//! through `ForkSharedState`. The `agent` thread does what must happen while the program is not
//! calling.

mod agent;
mod bypass;
mod carrier;
mod connection;
mod control;
mod diag;
mod fork_state;
mod owner;
mod rendezvous;
mod rescue;
mod tcp;
mod throttle;
mod traffic;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use carrier::Upgrade;
pub use connection::Connection;

use crate::report::Role;
use crate::socket::Socket;
use crate::table::{self, Kind};
use crate::{config, guard, process};

/// How long the end of a process waits for peers to take their part in going back.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Upgrades are off, because the process has set up a way to use sockets that the library cannot see.
static IS_DISABLED: AtomicBool = AtomicBool::new(false);

pub const KERNEL_FEATURE: &str = "it uses something that only the kernel's TCP has";

/// The socket is about to listen or to connect.
pub fn offer(fd: RawFd) {
    diag::set_mark(fd, true);
}

/// The kernel has connected the socket, or has begun to.
pub fn connected(socket: &Arc<Socket>, fd: RawFd, peer: SocketAddr) {
    start(socket, fd, Role::Client, Some(peer));
}

/// The kernel has accepted the socket.
pub fn accepted(socket: &Arc<Socket>, fd: RawFd, _listener: &Socket) {
    start(socket, fd, Role::Server, None);
}

fn start(socket: &Arc<Socket>, fd: RawFd, role: Role, server: Option<SocketAddr>) {
    let connection = Connection::new(socket, fd, role, server);
    socket.set_carrier(Some(Arc::new(Upgrade(connection.clone()))));
    if let Some(reason) = socket.needs_kernel() {
        connection.pin(reason);
    } else if config::get().upgrade_after == 0 {
        connection.move_if_busy(fd);
    }
}

fn connection_of(socket: &Socket) -> Option<Arc<Connection>> {
    socket.carried_by(|upgrade: &Upgrade| Ok(upgrade.0.clone())).ok()
}

/// Puts `fd` on TCP for good, if it is a socket that may move. It returns once that is done.
pub fn pin(fd: RawFd, reason: &'static str) {
    if table::kind(fd) != Kind::Socket {
        return;
    }
    let _ = guard::enter(|| {
        table::with_socket(fd, |socket| {
            socket.notes(|notes| notes.needs_kernel = Some(reason));
            connection_of(socket).inspect(|connection| connection.pin(reason));
            Ok(())
        })
    });
}

fn pin_each(reason: &'static str, is_concerned: impl Fn(RawFd) -> bool) {
    table::socket_descriptors().filter(|fd| is_concerned(*fd)).for_each(|fd| pin(fd, reason));
}

/// Call before a copy of this process is made that the library would not know of.
pub fn before_unseen_fork() {
    pin_each("it was shared without fork", |_| true);
}

/// Keeps every connection of this process on TCP from now on.
pub fn disable_upgrades() {
    IS_DISABLED.store(true, Relaxed);
    pin_each("the program uses io_uring", |_| true);
}

/// The process is about to end, or to become another program. Nothing may depend on it afterwards.
/// Signal handlers call `_exit`, so in the usual case this allocates nothing.
pub fn depart() {
    let _ = guard::enter(|| {
        if !process::in_vfork_child() {
            for (fd, _) in table::known(0..=RawFd::MAX) {
                let connection = table::with_socket(fd, |socket| Ok(connection_of(socket)));
                connection.ok().flatten().inspect(|connection| connection.let_go(false));
            }
            let deadline = Instant::now() + EXIT_TIMEOUT;
            let connections: SmallVec<[_; 256]> = agent::connections();
            connections.iter().for_each(|connection| connection.await_handover(deadline));
        }
        Ok(())
    });
}

/// As [`depart`], where [`stay`] could not follow.
pub fn hand_over() {
    let has_bypass = |fd| {
        let look =
            |socket: &Arc<Socket>| Ok(connection_of(socket).is_some_and(|it| it.has_bypass()));
        guard::enter(|| table::with_socket(fd, look)) == Ok(true)
    };
    if !process::in_vfork_child() {
        pin_each("the program tried to become another", has_bypass);
    }
}

/// Undoes [`depart`], after an `exec` that failed.
pub fn stay() {
    let _ = guard::enter(|| {
        if !process::in_vfork_child() {
            let sockets = table::sockets();
            sockets.iter().filter_map(|socket| connection_of(socket)).for_each(|it| it.rejoin());
        }
        Ok(())
    });
}

/// Destructors of libraries run after the program's own exit handlers, which may still use sockets.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn on_exit() {
        depart();
    }
    on_exit
};

/// Counts the coming child as a holder of each connection. The caller locks them during the fork.
pub fn before_fork(sockets: &[Arc<Socket>]) -> Vec<Arc<Connection>> {
    // The agent may still have connections that the program has closed.
    let mut all: Vec<_> = agent::connections();
    all.extend(sockets.iter().filter_map(|socket| connection_of(socket)));
    all.sort_by_key(Arc::as_ptr);
    all.dedup_by(|a, b| Arc::ptr_eq(a, b));
    let mut pages = fork_state::Pages::default();
    all.iter().for_each(|connection| connection.share(&mut pages));
    all
}

/// In the child, once the stack has let go of the parent's streams.
pub fn after_fork(connections: &[Arc<Connection>]) {
    agent::forget();
    connections.iter().for_each(|connection| connection.forked());
}
