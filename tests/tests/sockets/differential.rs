//! Seeded sequences of calls, made on kernel TCP and on SDP. `Run::is_accepted` and `Run::choose`
//! hold the differences that docs/sockets.md lists.

use std::io::ErrorKind::{self, *};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use rustix::net::{RecvFlags, SendFlags, sockopt};
use sdp_tests::*;
use sockets_direct::{Builder, SdpStream, State};

const SEEDS: u64 = 400;
/// Few enough that no call is held back by either stack's buffers.
const CALLS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Write(usize),
    WriteVectored(usize, usize),
    Read(usize),
    ReadVectored(usize, usize),
    Peek(usize),
    Shutdown(Shutdown),
    TakeError,
    ReplaceByClone,
    SendUrgent,
    RecvUrgent,
    AtMark,
    SetInline(bool),
    Drop,
}

/// The bytes that a call wrote or gave.
type Outcome = Result<Vec<u8>, ErrorKind>;

/// What `std` does not have.
trait Extras {
    fn send_urgent(&self, byte: u8) -> io::Result<()>;
    fn recv_urgent(&self) -> io::Result<u8>;
    fn at_mark(&self) -> io::Result<bool>;
    fn set_urgent_inline(&self, inline: bool) -> io::Result<()>;
}

impl Extras for TcpStream {
    fn send_urgent(&self, byte: u8) -> io::Result<()> {
        Ok(rustix::net::send(self, &[byte], SendFlags::OOB | SendFlags::NOSIGNAL).map(drop)?)
    }

    fn recv_urgent(&self) -> io::Result<u8> {
        let mut byte = [0];
        rustix::net::recv(self, &mut byte, RecvFlags::OOB)?;
        Ok(byte[0])
    }

    fn at_mark(&self) -> io::Result<bool> {
        unsafe extern "C" {
            safe fn sockatmark(fd: i32) -> i32;
        }
        Ok(sockatmark(self.as_raw_fd()) == 1)
    }

    fn set_urgent_inline(&self, inline: bool) -> io::Result<()> {
        Ok(sockopt::set_socket_oobinline(self, inline)?)
    }
}

/// One body for both types of stream.
macro_rules! make {
    ($call:expr, $slot:expr, $position:expr) => {{
        let mut stream = $slot.as_ref().unwrap();
        let (mut bytes, nothing) = (pattern($position, 8000), |()| 0);
        let len = match $call {
            Call::Write(len) => stream.write(&bytes[..len]),
            Call::WriteVectored(first, second) => {
                let (first, second) = bytes[..first + second].split_at(first);
                stream.write_vectored(&[IoSlice::new(first), IoSlice::new(second)])
            }
            Call::Read(len) => stream.read(&mut bytes[..len]),
            Call::ReadVectored(first, second) => {
                let (first, second) = bytes[..first + second].split_at_mut(first);
                stream.read_vectored(&mut [IoSliceMut::new(first), IoSliceMut::new(second)])
            }
            Call::Peek(len) => stream.peek(&mut bytes[..len]),
            Call::Shutdown(how) => stream.shutdown(how).map(nothing),
            Call::TakeError => stream.take_error().unwrap().map_or(Ok(0), Err),
            Call::ReplaceByClone => {
                stream.try_clone().map(|clone| $slot = Some(clone)).map(nothing)
            }
            Call::SendUrgent => stream.send_urgent(bytes[0]).map(|()| 1),
            Call::RecvUrgent => stream.recv_urgent().map(|byte| bytes[0] = byte).map(|()| 1),
            Call::AtMark => stream.at_mark().map(usize::from),
            Call::SetInline(inline) => stream.set_urgent_inline(inline).map(nothing),
            Call::Drop => Ok($slot.take().map_or(0, |_| 0)),
        };
        len.map(|len| bytes[..len].to_vec()).map_err(|error| error.kind())
    }};
}

/// One end in both stacks, and what must reach it before the next call.
#[derive(Default)]
struct End {
    tcp: Option<TcpStream>,
    sdp: Option<SdpStream>,
    due_bytes: usize,
    due_end: bool,
    due_reset: bool,
    shut_read: bool,
}

/// The state, and the bytes received, from TCP_INFO.
fn tcp_progress(stream: &TcpStream) -> (u8, u64) {
    let (mut info, mut len) = ([0_u8; 136], 136);
    let (fd, into) = (stream.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes.
    assert_eq!(unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, into, &mut len) }, 0);
    (info[0], u64::from_ne_bytes(info[128..].try_into().unwrap()))
}

impl End {
    fn has_settled(&self) -> bool {
        const TCP_CLOSE: u8 = 7;
        let (Some(tcp), Some(sdp)) = (&self.tcp, &self.sdp) else { return true };
        let ((tcp_state, tcp_bytes), state) = (tcp_progress(tcp), sdp.info().unwrap().state);
        // TCP counts the FIN as a byte.
        tcp_bytes == (self.due_bytes + usize::from(self.due_end)) as u64
            && sdp.stats().received.total() == self.due_bytes as u64
            && !(self.due_end && matches!(state, State::Established | State::FinWait))
            && (!self.due_reset || (tcp_state == TCP_CLOSE && state == State::Reset))
    }

    fn has_unread(&self) -> bool {
        let tcp = self.tcp.as_ref().unwrap();
        Extras::set_urgent_inline(tcp, true).unwrap();
        rustix::io::ioctl_fionread(tcp).unwrap() > 0
    }
}

struct Run {
    ends: [End; 2],
    random: fastrand::Rng,
    uses_urgent: bool,
    history: Vec<(usize, Call)>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (a, b) = pair_with(&Builder::new().buffer_count(128).buffer_size(8192));
        let ends = [(client, a), (listener.accept().unwrap().0, b)].map(|(tcp, sdp)| {
            tcp.set_nonblocking(true).and(tcp.set_nodelay(true)).unwrap();
            sdp.set_nonblocking(true).unwrap();
            End { tcp: Some(tcp), sdp: Some(sdp), ..End::default() }
        });
        let random = fastrand::Rng::with_seed(seed);
        Self { ends, random, uses_urgent: seed.is_multiple_of(2), history: Vec::new() }
    }

    fn choose(&mut self, side: usize) -> Option<Call> {
        let (own, peer, random) = (&self.ends[side], &self.ends[1 - side], &mut self.random);
        own.tcp.as_ref()?;
        let [len, more] = [(); 2].map(|()| {
            let most = random.choice([2, 40, 1500]).unwrap();
            random.usize(1..=most)
        });
        let call = match random.u8(..if self.uses_urgent { 60 } else { 40 }) {
            0..10 => Call::Write(len),
            10..13 => Call::WriteVectored(len - 1, more),
            13..23 => Call::Read(len),
            23..27 => Call::ReadVectored(len - 1, more),
            27..32 => Call::Peek(len),
            32..34 => {
                Call::Shutdown(random.choice([Shutdown::Read, Shutdown::Write, Shutdown::Both])?)
            }
            34..37 => Call::TakeError,
            37..39 => Call::ReplaceByClone,
            39 => Call::Drop,
            40..47 => Call::SendUrgent,
            47..52 => Call::RecvUrgent,
            52..58 => Call::AtMark,
            _ => Call::SetInline(random.bool()),
        };
        // TCP resets when bytes reach an end that has shut both directions down. To a closed peer it
        // takes one more write, and SDP need not.
        let is_write = matches!(call, Call::Write(_) | Call::WriteVectored(..) | Call::SendUrgent);
        let nobody_reads = peer.tcp.is_none() || (peer.shut_read && own.due_end);
        let fails_anyway = own.due_reset || peer.due_end;
        (!is_write || !nobody_reads || fails_anyway).then_some(call)
    }

    fn is_accepted(&self, side: usize, call: Call, tcp: &Outcome, sdp: &Outcome) -> bool {
        let (own, peer) = (&self.ends[side], &self.ends[1 - side]);
        let both_ended = own.due_end && peer.due_end;
        match (call, tcp.as_deref(), sdp) {
            // A stream that was cut off goes on saying so.
            (
                Call::Read(_) | Call::ReadVectored(..) | Call::Peek(_),
                Ok([]),
                Err(ConnectionReset),
            ) => own.due_reset && !own.due_end,
            // TCP has forgotten a connection once both ends have ended their streams.
            (Call::Shutdown(_), Err(NotConnected), Ok(_)) => both_ended,
            (Call::TakeError, Ok([]), Err(BrokenPipe)) => both_ended && peer.tcp.is_none(),
            // An urgent byte outlives a reset.
            (Call::RecvUrgent, Err(NotConnected), _) => own.due_reset,
            _ => false,
        }
    }

    /// Returns TCP's outcome.
    fn step(&mut self, side: usize, call: Call) -> Outcome {
        self.history.push((side, call));
        let [own, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let resets = call == Call::Drop && own.has_unread();
        let tcp: Outcome = make!(call, own.tcp, peer.due_bytes);
        let mut sdp: Outcome = Err(WouldBlock);
        // An urgent byte is not buffered, so it waits while `roce` merges small writes.
        eventually(|| {
            sdp = make!(call, own.sdp, peer.due_bytes);
            call != Call::SendUrgent || sdp != Err(WouldBlock)
        });
        match (call, &tcp) {
            (Call::Write(_) | Call::WriteVectored(..) | Call::SendUrgent, Ok(bytes)) => {
                peer.due_bytes += bytes.len();
            }
            (Call::Shutdown(how), Ok(_)) => {
                own.shut_read |= how != Shutdown::Write;
                peer.due_end |= how != Shutdown::Read;
            }
            (Call::Drop, _) if resets => peer.due_reset = !(own.due_end && peer.due_end),
            (Call::Drop, _) => peer.due_end = true,
            _ => {}
        }
        let summary = |outcome: &Outcome| outcome.as_ref().map(Vec::len).map_err(|kind| *kind);
        let is_same = tcp == sdp || self.is_accepted(side, call, &tcp, &sdp);
        assert!(
            is_same,
            "TCP {:?}, SDP {:?} after {:?}",
            summary(&tcp),
            summary(&sdp),
            self.history
        );
        eventually(|| self.ends.iter().all(End::has_settled));
        tcp
    }
}

#[test]
fn generated_calls_have_the_outcomes_that_they_have_on_tcp() {
    let mut errors = Vec::new();
    // Setting up a connection on an emulated device is slow.
    for seed in 0..if on_verbs() { SEEDS / 4 } else { SEEDS } {
        println!("seed {seed}");
        let mut run = Run::new(seed);
        for _ in 0..CALLS {
            let side = run.random.usize(..2);
            errors.extend(run.choose(side).and_then(|call| run.step(side, call).err()));
        }
    }
    for kind in [WouldBlock, BrokenPipe, ConnectionReset, NotConnected, InvalidInput] {
        assert!(errors.contains(&kind), "no sequence led to {kind}");
    }
}
