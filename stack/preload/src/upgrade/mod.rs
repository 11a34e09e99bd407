//! The rule `upgrade`: a connection starts on TCP, and moves to SDP once it proves busy.
//!
//! The program's descriptor stays the TCP socket throughout. A busy `Connection` finds its peer by a
//! `Rendezvous`, which yields a `Bypass`: two SDP streams under [`sdp_proto::upgrade::Move`]. Only
//! one process, the driver, ever has the bypass. Whatever the bypass cannot serve, such as `exec` or
//! use from a second process, sends the connection back to TCP. Forked processes agree on that
//! through `ForkSharedState`. The `agent` thread does what must happen while the program is not
//! calling.

mod agent;
mod budget;
mod bypass;
mod carrier;
mod comparison;
mod connection;
mod control;
mod counters;
mod death;
mod diag;
mod ends;
mod flags;
mod fork_state;
mod label;
mod owner;
mod patience;
mod reason;
mod rendezvous;
mod rescue;
mod tcp;
mod threshold;
mod throttle;
mod traffic;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::time::Instant;

use rustix::net::{ipproto, sockopt};

use carrier::Upgrade;
pub use connection::Connection;
use connection::{Until, sleep_since};
pub use reason::Reason;
pub use rescue::UNFINISHED as UNFINISHED_RESCUES;

use crate::carrier::Events;
use crate::config::Use;
use crate::report::{self, Role};
use crate::shared::Pages;
use crate::signals::{self, Caught};
use crate::socket::Socket;
use crate::table::{self, Entry, Kind};
use crate::{config, epoll, guard, kernel, private, process};

/// The reason why no connection of this process may ever move, or zero.
static BAN: AtomicU8 = AtomicU8::new(0);
static SUSPENSIONS: AtomicUsize = AtomicUsize::new(0);

fn check_process() -> Result<(), Reason> {
    match BAN.load(SeqCst) {
        0 if SUSPENSIONS.load(SeqCst) > 0 => Err(Reason::ProcessChange),
        0 => Ok(()),
        reason => Err(Reason::from_number(reason)),
    }
}

/// The socket is about to listen or to connect.
pub fn offer(fd: RawFd) {
    diag::set_mark(fd, true);
}

/// The kernel has connected the socket, or has begun to.
pub fn connected(socket: &Arc<Socket>, fd: RawFd, peer: SocketAddr) {
    start(socket, fd, Connection::new(socket, fd, Role::Client, Some(peer)));
}

/// The kernel has accepted the socket.
pub fn accepted(socket: &Arc<Socket>, fd: RawFd) {
    start(socket, fd, Connection::new(socket, fd, Role::Server, None));
}

/// The socket has been pinned, and is about to be sent on the Unix socket `channel`.
pub fn passing(socket: &Socket, fd: RawFd, channel: RawFd) {
    if !process::is_silent() && !process::in_vfork_child() {
        connection_of(socket).inspect(|connection| connection.label_for_receiver(fd, channel));
    }
}

/// `fd` has come on the Unix socket `channel`. If its sender has not used it, it may yet move. After
/// a peek it may not, since the same socket will come again.
pub fn received(fd: RawFd, channel: RawFd, is_peek: bool) -> Option<()> {
    let tcp = kernel::borrow(fd);
    sockopt::socket_protocol(tcp).ok()?.filter(|protocol| *protocol == ipproto::TCP)?;
    let channel = label::inode(channel)?;
    let role = connection::take_role(fd, channel).filter(|_| !is_peek)?;
    let peer = kernel::peer_addr(fd)?;
    let server = if role == Role::Client { peer } else { kernel::local_addr(fd).ok()? };
    let socket = adopted_socket(fd, role, server)?;
    table::insert(fd, Entry::Socket(socket.clone()));
    report::join_diag_if_watched();
    let connection = Connection::new(&socket, fd, role, Some(server));
    connection.note_sender(channel);
    start(&socket, fd, connection);
    Some(())
}

/// The record of a TCP socket that another program has opened, if the rule for it is `upgrade`.
pub fn adopted_socket(fd: RawFd, role: Role, server: SocketAddr) -> Option<Arc<Socket>> {
    (config::choose(role, server) == Use::Upgrade).then(|| {
        offer(fd);
        let socket = Socket::new(false, false);
        socket.mark_shared();
        socket.expect_timeouts();
        socket.set_reports_unread(tcp::reports_unread(kernel::borrow(fd)));
        let trusts = config::trusts_other_hosts(role, server);
        socket.notes(|notes| (notes.rule, notes.trusts_other_hosts) = (Some(Use::Upgrade), trusts));
        socket
    })
}

fn start(socket: &Arc<Socket>, fd: RawFd, connection: Arc<Connection>) {
    let changing = table::exclude_fork();
    socket.set_carrier(Some(Arc::new(Upgrade(connection.clone()))));
    drop(changing);
    connection.note_start(fd);
    let ban = check_process().err().filter(|reason| *reason != Reason::ProcessChange);
    if let Some(reason) = socket.needs_kernel().or(ban) {
        connection.pin(reason, Until::Writable);
    } else if config::get().upgrade_after == Some(0) {
        connection.move_if_busy(fd);
    }
}

pub fn connection_of(socket: &Socket) -> Option<Arc<Connection>> {
    socket.carried_by(|upgrade: &Upgrade| Ok(upgrade.0.clone())).ok()
}

/// Those of the program's descriptors, and those that it has closed and the agent still has.
fn all_connections(sockets: &[Arc<Socket>]) -> Vec<Arc<Connection>> {
    let mut all = agent::connections();
    all.extend(sockets.iter().filter_map(|socket| connection_of(socket)));
    all.sort_by_key(Arc::as_ptr);
    all.dedup_by(|a, b| Arc::ptr_eq(a, b));
    all
}

/// Puts `fd` on TCP for good, if it is a socket that may move.
pub fn pin(fd: RawFd, reason: Reason) {
    if table::kind(fd) == Kind::Socket && !guard::is_inside() {
        pin_all([fd].into_iter(), reason, Until::Writable);
    }
}

/// As [`pin`], before a call for `events` that the kernel makes. False if a signal has come
/// meanwhile that would have interrupted that call.
pub fn pin_for_call(fd: RawFd, events: Events) -> bool {
    let is_interrupted = || {
        pin_all([fd].into_iter(), Reason::RawCall, Until::Writable);
        let would_wait = || !kernel::is_nonblocking(fd) && kernel::poll_now(fd, events).is_empty();
        Ok(signals::caught(None) == Caught::Interrupting && would_wait())
    };
    table::kind(fd) != Kind::Socket || guard::enter(is_interrupted) != Ok(true)
}

/// As [`pin`] for each socket that is concerned. Peers that do not answer share one wait.
pub fn pin_each(reason: Reason, is_concerned: impl Fn(RawFd) -> bool) {
    if guard::is_inside() {
        return;
    }
    pin_all(table::socket_descriptors().filter(|fd| is_concerned(*fd)), reason, Until::Writable);
}

fn pin_all(fds: impl Iterator<Item = RawFd>, reason: Reason, until: Until) {
    let begin = |socket: Arc<Socket>| {
        socket.notes(|notes| {
            // An option has to reach the sockets that a listener accepts.
            notes.needs_kernel =
                notes.needs_kernel.filter(|_| !reason.is_option()).or(Some(reason));
        });
        connection_of(&socket).inspect(|connection| connection.begin_pinning(reason))
    };
    guard::within(|| {
        let connections: Vec<_> = fds.filter_map(table::socket).filter_map(begin).collect();
        for connection in &connections {
            connection.await_tcp(until);
            connection.review_routing();
        }
        if connections.iter().any(|it| it.has_ever_moved()) && !process::in_vfork_child() {
            route_epoll_sets();
        }
    });
}

/// For a process that may be gone before its agent has done this.
fn route_epoll_sets() {
    let began = Instant::now();
    while !epoll::try_route_all() && began.elapsed() < patience::ANSWER_TIMEOUT {
        sleep_since(began);
    }
}

/// Keeps each connection on TCP for as long as a forked process holds it too.
#[cold]
pub fn share_use() {
    table::sockets()
        .iter()
        .filter_map(|socket| connection_of(socket))
        .for_each(|it| it.share_use());
}

/// Keeps a socket on TCP for good if a forked process holds it too, and does not wait for its
/// return. True if it stays on TCP, for this or another reason, and this process has no bypass for it.
pub fn pin_if_shared(socket: &Socket) -> bool {
    let connection = connection_of(socket);
    let stays = socket.needs_kernel().is_some()
        || match &connection {
            Some(connection) => connection.is_shared_or_pinned(),
            None => socket.carrier().is_none() && socket.notes(|notes| notes.rule.is_some()),
        };
    if stays {
        socket.notes(|notes| *notes.needs_kernel.get_or_insert(Reason::SharedEpoll));
        connection.iter().for_each(|connection| connection.ensure_pinning(Reason::SharedEpoll));
    }
    stays && !connection.is_some_and(|connection| connection.has_bypass())
}

/// Keeps every connection of this process on TCP from now on.
pub fn ban(reason: Reason) {
    if process::is_silent() {
        return;
    }
    if !process::in_vfork_child() {
        BAN.store(reason as u8, SeqCst);
    }
    let until = if reason == Reason::Filter { Until::Complete } else { Until::Writable };
    pin_all(table::socket_descriptors(), reason, until);
    if until == Until::Complete {
        // Those that the program has closed need the agent too.
        guard::within(|| agent::connections().iter().for_each(|it| it.await_tcp(until)));
    }
}

/// While it exists, no connection moves and there is no agent.
pub struct Suspended(());

/// Returns every connection to TCP, as far as its peer answers. Call it inside the library.
pub fn suspend() -> Suspended {
    SUSPENSIONS.fetch_add(1, SeqCst);
    return_all(Reason::ProcessChange);
    agent::pause();
    Suspended(())
}

impl Drop for Suspended {
    fn drop(&mut self) {
        agent::resume();
        SUSPENSIONS.fetch_sub(1, SeqCst);
    }
}

fn return_all(reason: Reason) {
    let (began, connections) = (Instant::now(), agent::connections());
    connections.iter().for_each(|connection| connection.begin_suspending(reason));
    connections.iter().for_each(|connection| connection.await_suspension(began));
}

/// The program has been given `fd`, which may show that it is running short.
#[inline]
pub fn note_descriptor(fd: RawFd) {
    if private::is_near_limit(fd) && budget::has_moves() {
        agent::scan_now();
    }
}

/// The program has no descriptor left. True if some may have been freed.
pub fn give_back_descriptors() -> bool {
    let give_back = || {
        let has_any = !process::in_vfork_child() && private::is_within_limit();
        has_any.then(|| return_all(Reason::Descriptors)).ok_or(guard::Stop::Kernel)
    };
    budget::has_moves() && guard::enter(give_back).is_ok()
}

/// The process is about to end, or to become another program. Nothing may depend on it afterwards.
pub fn depart() {
    if process::is_silent() {
        return;
    }
    let _ = guard::enter(|| {
        if !process::in_vfork_child() {
            for fd in table::socket_descriptors() {
                if let Some(connection) = table::socket(fd).as_deref().and_then(connection_of) {
                    connection.note_closing(fd);
                    connection.let_go(false);
                }
            }
            let (began, all) = (Instant::now(), agent::connections());
            let mut awaited = all.clone();
            while {
                awaited.retain(|connection| !connection.may_depart(began));
                !awaited.is_empty()
            } {
                sleep_since(began);
            }
            if !all.is_empty() {
                all.iter().for_each(|connection| connection.reroute());
                route_epoll_sets();
            }
        }
        Ok(())
    });
}

/// As [`depart`], where [`stay`] could not follow.
pub fn hand_over(reason: Reason) {
    let has_bypass = |fd: &RawFd| {
        table::socket(*fd).as_deref().and_then(connection_of).is_some_and(|it| it.has_bypass())
    };
    if !process::is_silent() && !process::in_vfork_child() {
        let moved = table::socket_descriptors().filter(has_bypass);
        pin_all(moved, reason, Until::Complete);
    }
}

/// Undoes [`depart`], after an `exec` that failed.
pub fn stay() {
    if process::is_silent() {
        return;
    }
    let _ = guard::enter(|| {
        if !process::in_vfork_child() {
            let sockets = table::sockets();
            sockets.iter().filter_map(|socket| connection_of(socket)).for_each(|it| it.rejoin());
        }
        Ok(())
    });
}

/// Counts the coming child as a holder of each connection. The caller locks them during the fork.
pub fn before_fork(sockets: &[Arc<Socket>]) -> Vec<Arc<Connection>> {
    let all = all_connections(sockets);
    let mut pages = Pages::default();
    all.iter().for_each(|connection| connection.share(&mut pages));
    all
}

/// In the child, once the stack has let go of the parent's streams.
pub fn after_fork(connections: &[Arc<Connection>]) {
    agent::forget();
    rescue::forked();
    SUSPENSIONS.store(0, SeqCst);
    connections.iter().for_each(|connection| connection.forked());
}
