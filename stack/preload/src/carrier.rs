//! What moves a socket's bytes when the kernel does not, or not alone.

use std::any::Any;
use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::task::Waker;
use std::time::Duration;

use sockets_direct::diag;
use sockets_direct::internal::BriefSleep;

use crate::guard::{Outcome, Stop};
use crate::socket::Socket;
use crate::upgrade::Reason;

bitflags::bitflags! {
    /// The events of `poll`, which `epoll` shares.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Events: u32 {
        const IN = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
        const OUT = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
        const PRI = libc::EPOLLPRI as u32;
        const RDHUP = libc::EPOLLRDHUP as u32;
        const ERR = libc::EPOLLERR as u32;
        const HUP = libc::EPOLLHUP as u32;
    }
}

impl Events {
    /// What is reported to a program that asks for `bits`.
    #[inline]
    pub fn asked(bits: u32) -> Self {
        Self::from_bits_truncate(bits) | Self::ERR | Self::HUP
    }

    /// Whether this asks for input, and for nothing else that could be left out.
    #[inline]
    pub fn is_only_input(self) -> bool {
        self.intersects(Self::IN) && !self.intersects(Self::OUT | Self::PRI | Self::RDHUP)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

impl Direction {
    pub fn events(self) -> Events {
        if self == Self::In { Events::IN } else { Events::OUT }
    }
}

/// A number that `ioctl` or `getsockopt` asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Query {
    Unread,
    /// With the request, which is `SIOCOUTQ` or `SIOCOUTQNSD`.
    Unsent(libc::Ioctl),
    AtMark,
    /// The pending error, which asking clears.
    Error,
    IsListening,
    SegmentSize,
}

/// A way for a descriptor to go where the library cannot see its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Stdio,
    Passing,
    Program,
}

impl Exit {
    pub fn reason(self) -> Reason {
        match self {
            Self::Stdio => Reason::Stdio,
            Self::Passing => Reason::Passed,
            Self::Program => Reason::Inherited,
        }
    }
}

/// All methods are called inside the library. None waits for data or for room: `EAGAIN` makes the
/// caller wait for readiness and try again. [`Stop::Kernel`] leaves a call to the kernel's socket.
///
/// The carrier of the rule `upgrade` does wait for two other things, under whatever table slot or
/// epoll set its caller holds:
/// - `passed` and `send` wait a few milliseconds for a peer that is about to move to SDP, and `recv`
///   and `confirm_end` for one that is ending.
/// - `leave`, an urgent `send`, and a process's first call after a fork (even `kernel_events`) wait
///   until the connection is back on TCP, or for about half a second if the peer does not answer.
pub trait Carrier: Any + Send + Sync {
    /// Whether no other carrier can follow it.
    fn is_for_good(&self) -> bool {
        false
    }

    /// Whether it leaves every call and every event to the kernel from now on.
    fn is_inert(&self) -> bool {
        false
    }

    /// Of `flags`, MSG_PEEK and MSG_OOB are for the carrier. No slice is empty.
    fn recv(&self, _: &Socket, _fd: RawFd, _: &mut [IoSliceMut], _flags: c_int) -> Outcome<usize> {
        Err(Stop::Kernel)
    }

    /// Of `flags`, MSG_OOB is for the carrier. No slice is empty.
    fn send(&self, _: &Socket, _fd: RawFd, _: &[IoSlice], _flags: c_int) -> Outcome<usize> {
        Err(Stop::Kernel)
    }

    /// `recv` for one buffer and no flags. It is compiled for each carrier, and so is cheaper to
    /// call.
    fn read(&self, socket: &Socket, fd: RawFd, into: &mut [u8]) -> Outcome<usize> {
        self.recv(socket, fd, &mut [IoSliceMut::new(into)], 0)
    }

    /// Likewise, `send` for one buffer that is not urgent.
    fn write(&self, socket: &Socket, fd: RawFd, from: &[u8], flags: c_int) -> Outcome<usize> {
        self.send(socket, fd, &[IoSlice::new(from)], flags & !libc::MSG_OOB)
    }

    /// How soon a write that found no room must be tried again, even if there is none.
    fn write_patience(&self) -> Option<Duration> {
        None
    }

    /// Whether it would keep a part of so long a write from the kernel.
    fn splits(&self, _fd: RawFd, _len: usize) -> bool {
        false
    }

    /// Follows each `recv` or `send` that was left to the kernel, with the stream bytes it moved.
    fn passed(&self, _: &Socket, _: Direction, _count: usize) {}

    /// The kernel has given a read the end of the stream. An error is what it should have given.
    fn confirm_end(&self, _fd: RawFd) -> Outcome<()> {
        Ok(())
    }

    /// The events to ask the kernel's socket for. If it is asked at all, its ERR and HUP count too.
    /// After a change, call [`Socket::rerouted`].
    fn kernel_events(&self) -> Events {
        Events::empty()
    }

    /// The other events, without a system call. It may give more than `interest`.
    fn poll(&self, socket: &Socket, interest: Events) -> Events;

    /// As [`poll`](Self::poll). If none of `interest` is ready, `waker` is woken when some may be.
    fn arm(&self, socket: &Socket, interest: Events, waker: &Waker) -> Events;

    fn disarm(&self, waker: &Waker);

    /// Whether events may come soon enough for spinning to pay.
    fn rewards_spinning(&self) -> bool {
        false
    }

    /// A sleep that input would end, if one is possible and due.
    fn prepare_brief_sleep(&self) -> Option<BriefSleep> {
        None
    }

    /// A descriptor that becomes readable when armed wakers may be due. After a change, call
    /// [`Socket::rerouted`].
    fn event_fd(&self) -> Option<RawFd> {
        None
    }

    fn drain_event_fd(&self, _hung_up: bool) {}

    /// A count that changes whenever an edge-triggered poller should hear of input again. `waker`
    /// is woken at its next change.
    fn arrivals(&self, _waker: Option<&Waker>) -> u64 {
        0
    }

    fn shutdown(&self, _: &Socket, _fd: RawFd, _: Shutdown) -> Outcome<()> {
        Err(Stop::Kernel)
    }

    fn query(&self, _: &Socket, _: Query) -> Outcome<c_int> {
        Err(Stop::Kernel)
    }

    /// Corrects as much of the kernel's `tcp_info` as the program has asked for, which is not none.
    fn amend_tcp_info(&self, _: &Socket, _info: &mut [u8]) {}

    fn local_addr(&self, _: &Socket) -> Outcome<SocketAddr> {
        Err(Stop::Kernel)
    }

    fn peer_addr(&self, _: &Socket) -> Outcome<SocketAddr> {
        Err(Stop::Kernel)
    }

    /// The program has set an option that a stream has too. The kernel's socket has its value.
    fn options_changed(&self, _: &Socket, _fd: RawFd) {}

    /// An error means that the descriptor would not work there.
    fn leave(&self, _: &Socket, fd: RawFd, exit: Exit) -> Outcome<()> {
        let reason = format!(
            "descriptor {fd} is a native SDP socket, which fails where {}; the rule upgrade allows that",
            exit.reason()
        );
        Err(std::io::Error::new(std::io::ErrorKind::Unsupported, reason).into())
    }

    /// `fd` is about to be closed, or has been replaced. `other` is one that still stands for it.
    fn descriptor_closing(&self, _fd: RawFd, _other: Option<RawFd>) {}

    /// Its row in `sdp stat`, unless the stack lists it.
    fn describe(&self, _fd: RawFd) -> Option<diag::Socket> {
        None
    }

    /// Called in a forked child.
    fn forked(&self) {}

    /// Does what its drop would, which will not come.
    fn close(&self) {}
}
