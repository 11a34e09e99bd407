//! The client. It trusts no process to answer, or to stop answering.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix};
use sdp_fabric::shm::peer_credentials;

use super::{END, PREFIX, Process, Socket, may_see, new_socket, own_uid};

/// Processes that are asked together, so that stopped ones share one wait.
const AT_ONCE: usize = 128;
/// How long a process may take over one page, and over all.
const PAGE_TIMEOUT: Duration = Duration::from_secs(2);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_PAGE: usize = 64 << 10;
/// The most that one process's answer may take in memory: several hundred thousand sockets.
const LONGEST_ANSWER: usize = 256 << 20;

/// The processes that the caller may see, by id: those in `pids`, or all if that is empty.
pub fn processes(pids: &[u32]) -> io::Result<Vec<Process>> {
    let table = fs::read("/proc/net/unix").map_err(|error| {
        io::Error::new(error.kind(), format!("cannot read /proc/net/unix: {error}"))
    })?;
    let table = String::from_utf8_lossy(&table);
    let is_wanted = |pid| pids.is_empty() || pids.contains(&pid);
    let servers: BTreeSet<_> = (table.lines().filter_map(Server::in_row))
        .filter(|server| may_see(own_uid(), server.uid) && is_wanted(server.pid))
        .collect();
    let mut processes = Vec::new();
    for servers in Vec::from_iter(servers).chunks(AT_ONCE) {
        let answers: io::Result<Vec<_>> = servers.iter().map(Server::connect).collect();
        let asked = Instant::now();
        for (mut process, socket) in answers?.into_iter().flatten() {
            process.is_complete = socket.is_some_and(|socket| {
                receive_answer(&socket, asked, &mut process.sockets).is_some()
            });
            process.sockets.sort_by_key(|socket| (socket.local, socket.peer));
            processes.push(process);
        }
    }
    Ok(processes)
}

/// A socket's name, with what it claims.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Server<'a> {
    pid: u32,
    uid: u32,
    name: &'a str,
}

impl<'a> Server<'a> {
    fn in_row(row: &'a str) -> Option<Self> {
        let name = row.split_whitespace().nth(7)?.strip_prefix('@')?;
        let mut numbers = name.strip_prefix(PREFIX)?.split('/').map(|part| part.parse().ok());
        Some(Self { uid: numbers.next()??, pid: numbers.next()??, name })
    }

    /// Asks for the first page. There is no socket if the process has let its queue fill up.
    fn connect(&self) -> io::Result<Option<(Process, Option<OwnedFd>)>> {
        let socket = new_socket()?;
        let address = SocketAddrUnix::new_abstract_name(self.name.as_bytes());
        let (pid, uid, socket) = match address.and_then(|address| net::connect(&socket, &address)) {
            Ok(()) => {
                let peer = peer_credentials(socket.as_fd())?;
                (peer.pid as u32, peer.uid, Some(socket))
            }
            Err(Errno::AGAIN) => (self.pid, self.uid, None),
            Err(_) => return Ok(None),
        };
        if !may_see(own_uid(), uid) {
            return Ok(None);
        }
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let program = String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(b"?")).into();
        let process = Process { pid, uid, program, sockets: Vec::new(), is_complete: false };
        Ok(Some((process, socket.filter(|socket| ask(socket).is_some()))))
    }
}

fn ask(socket: &OwnedFd) -> Option<usize> {
    net::send(socket, b"\n", SendFlags::NOSIGNAL).ok()
}

/// `None` unless the answer came to its end.
fn receive_answer(socket: &OwnedFd, mut asked: Instant, sockets: &mut Vec<Socket>) -> Option<()> {
    let (start, mut page, mut received) = (Instant::now(), vec![0; LONGEST_PAGE], 0);
    while start.elapsed() < TOTAL_TIMEOUT && received < LONGEST_ANSWER {
        let left = PAGE_TIMEOUT.saturating_sub(asked.elapsed()).try_into().ok();
        if poll(&mut [PollFd::new(socket, PollFlags::IN)], left.as_ref()) == Err(Errno::INTR) {
            continue;
        }
        let (len @ 1.., _) = net::recv(socket, &mut page[..], RecvFlags::DONTWAIT).ok()? else {
            return None;
        };
        for line in String::from_utf8_lossy(&page[..len]).lines() {
            if line == END {
                return Some(());
            }
            received += line.len() + size_of::<Socket>();
            sockets.push(Socket::from_line(line));
        }
        asked = ask(socket).map(|_| Instant::now())?;
    }
    None
}
