//! Puts unread bytes back into the kernel's socket when their sender is gone.
//!
//! The socket is connected anew, to this process, which plays the sender's part. It stays the same
//! open file, so every process that has it gets the bytes, whether or not it runs the library.

use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketFlags, sockopt};
use sdp_proto::upgrade::{MAX_RETURNED, Rescue, Writing};

use super::bypass::Bypass;
use super::fork_state::ForkSharedState;
use super::tcp;
use crate::guard::lock;
use crate::log::{self, Level};
use crate::{kernel, private};

/// The peer's kernel has all that is still to come, so this is only for a slow link.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The other ends to which threads are still writing.
pub static UNFINISHED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

/// A new other end. A forked child must not keep a copy, or the stream would never end.
struct OtherEnd(Option<TcpStream>);

impl OtherEnd {
    fn new(stream: TcpStream) -> Self {
        lock(&UNFINISHED).push(stream.as_raw_fd());
        Self(Some(stream))
    }

    fn finish(self, rest: &[u8], end: End) {
        let Some(mut stream) = self.0.as_ref() else { return };
        if stream.write_all(rest).is_err() || end == End::Reset {
            return;
        }
        // A reset would discard what has yet to be sent.
        let may_reset = end == End::BrokenPipe
            && stream.shutdown(Shutdown::Write).is_ok()
            && tcp::queued(stream.as_fd(), libc::SIOCOUTQNSD) == Some(0);
        if !may_reset {
            let _ = sockopt::set_socket_linger(stream, None);
        }
    }
}

impl Drop for OtherEnd {
    fn drop(&mut self) {
        let mut unfinished = lock(&UNFINISHED);
        let fd = self.0.take().map(|stream| stream.as_raw_fd());
        unfinished.retain(|known| Some(*known) != fd);
    }
}

/// In a child.
pub fn forked() {
    // SAFETY: the threads that own them are gone.
    lock(&UNFINISHED).drain(..).for_each(|fd| drop(unsafe { OwnedFd::from_raw_fd(fd) }));
}

fn await_input(fd: BorrowedFd<'_>) -> io::Result<()> {
    match poll(&mut [PollFd::new(&fd, PollFlags::IN)], TIMEOUT.try_into().ok().as_ref())? {
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}

/// What is left in TCP, and whether it ends in an error.
fn read_to_end(socket: BorrowedFd<'_>) -> io::Result<(Vec<u8>, bool)> {
    let (mut rest, mut piece) = (Vec::new(), vec![0; 64 << 10]);
    while rest.len() <= MAX_RETURNED as usize {
        match net::recv(socket, &mut piece[..], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Ok((rest, false)),
            Ok((len, _)) => {
                rest.try_reserve(len)?;
                rest.extend(&piece[..len]);
            }
            Err(Errno::AGAIN) => await_input(socket)?,
            Err(_) => return Ok((rest, true)),
        }
    }
    Err(io::ErrorKind::OutOfMemory.into())
}

/// Returns the new other end.
fn reconnect(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let name = || SocketAddr::try_from(net::getsockname(socket)?);
    let mut address = name()?;
    address.set_port(0);
    let listener = TcpListener::bind(address)?;
    net::connect_unspec(socket)?;
    let _ = sockopt::socket_error(socket)?;
    match net::connect(socket, &listener.local_addr()?) {
        Ok(()) | Err(Errno::INPROGRESS) => await_input(listener.as_fd())?,
        Err(errno) => return Err(errno.into()),
    }
    let (other_end, from) = net::acceptfrom_with(&listener, SocketFlags::CLOEXEC)?;
    if from.and_then(|from| SocketAddr::try_from(from).ok()) != Some(name()?) {
        return Err(io::Error::other("a stranger connected first"));
    }
    Ok(private::adopt(other_end))
}

/// How the stream ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Fin,
    /// A FIN and then a reset, which only a writer notices.
    BrokenPipe,
    Reset,
}

impl Bypass {
    pub(super) fn rescue(&mut self, plan: Rescue, shared: &ForkSharedState) {
        // A socket that has been reset already has the error, unless the program has had it.
        let is_known = self.has_reported_reset || tcp::is_closed(self.tcp());
        let is_quiet = plan.resets && (is_known || self.has_whole_stream());
        shared.pin(shared.reason());
        let drained = Vec::from(std::mem::take(&mut self.drained));
        let outcome = read_to_end(self.tcp()).and_then(|(rest, was_reset)| {
            // The kernel's reset may have come after the program was told of it.
            let was_reset = was_reset && (!self.has_reported_reset || self.has_whole_stream());
            // What follows a gap is of no use.
            let whole = plan.join(&rest, &drained);
            // The FIN of a stream that has ended on SDP would have come before any reset.
            let lacks_fin =
                self.has_whole_stream() && self.state.peer_has_finished() && !drained.is_empty();
            let end = match () {
                () if whole.is_none() && (was_reset || !is_known) => End::Reset,
                () if (was_reset && !lacks_fin) || (plan.resets && !is_quiet) => End::Reset,
                () if was_reset || (is_quiet && !is_known) => End::BrokenPipe,
                () if kernel::has_error(self.tcp().as_raw_fd()) => End::BrokenPipe,
                () => End::Fin,
            };
            deliver(self.tcp(), whole.unwrap_or([&rest, &[], &[]]), end)
        });
        if let Err(error) = outcome {
            let peer = self.ends.peer;
            log::write(Level::Warning, format_args!("unread bytes from {peer} are lost: {error}"));
            // Its error may be spent. Without a shutdown, reads then fail with ENOTCONN.
            let _ = net::connect_unspec(self.tcp());
        }
        // The new connection must not take writes that the old one would have refused.
        if is_quiet || is_known || (self.state.writing() == Writing::Shut && !plan.resets) {
            let _ = tcp::shut_down(self.tcp(), Shutdown::Write);
        }
        self.state.rescued();
    }
}

fn deliver(socket: BorrowedFd<'_>, pieces: [&[u8]; 3], end: End) -> io::Result<()> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(pieces.iter().map(|piece| piece.len()).sum())?;
    pieces.iter().for_each(|piece| bytes.extend_from_slice(piece));
    let other_end = TcpStream::from(reconnect(socket)?);
    // Until it has everything, the end of this process must not look like the end of the stream.
    let _ = sockopt::set_socket_linger(&other_end, tcp::RESET_ON_CLOSE);
    let sent = tcp::send_most(other_end.as_fd(), &bytes)?;
    let (is_all_sent, other_end) = (sent == bytes.len(), OtherEnd::new(other_end));
    let finish = move || other_end.finish(&bytes[sent..], end);
    if is_all_sent {
        finish();
        return Ok(());
    }
    sockets_direct::internal::without_signals(|| thread::Builder::new().spawn(finish)).map(drop)
}
