use std::os::fd::OwnedFd;
use std::task::Waker;

use rustix::event::epoll::EventFlags;
use sdp_engine::Readiness;

use crate::connection::{Driver, EventClaim};
use crate::listener::SdpListener;
use crate::stream::SdpStream;

/// Something that a [`PollLoop`](super::PollLoop) can wait for.
#[derive(Debug)]
#[non_exhaustive]
pub enum Source {
    /// Adding it makes it non-blocking.
    Stream(SdpStream),
    /// Adding it makes it non-blocking.
    Listener(SdpListener),
    /// Any non-blocking kernel descriptor, such as a TCP socket.
    Fd(OwnedFd),
}

impl From<SdpStream> for Source {
    fn from(stream: SdpStream) -> Self {
        Self::Stream(stream)
    }
}

impl From<SdpListener> for Source {
    fn from(listener: SdpListener) -> Self {
        Self::Listener(listener)
    }
}

impl From<OwnedFd> for Source {
    fn from(fd: OwnedFd) -> Self {
        Self::Fd(fd)
    }
}

impl Source {
    #[inline]
    pub(super) fn poll_ready(&self, interest: Readiness) -> Readiness {
        match self {
            Self::Stream(stream) => stream.poll_ready(interest),
            Self::Listener(listener) => listener.poll_ready(),
            Self::Fd(_) => Readiness::empty(),
        }
    }

    /// Has `driver` make the source's connections from now on.
    #[inline]
    pub(super) fn drive_handshakes(&self, driver: Driver) {
        match self {
            Self::Stream(stream) => stream.connection().drive_handshake(driver),
            Self::Listener(listener) => listener.drive_handshakes(driver),
            Self::Fd(_) => {}
        }
    }

    #[inline]
    pub(super) fn await_reply(&self) -> bool {
        matches!(self, Self::Stream(stream) if stream.connection().await_reply())
    }

    /// True if it can be left alone until `waker` is woken.
    pub(super) fn arm(
        &self,
        interest: Readiness,
        waker: &Waker,
        claim: Option<&EventClaim>,
    ) -> bool {
        self.drive_handshakes(Driver::Background);
        let ready = match self {
            _ if interest.is_empty() => return true,
            Self::Stream(stream) => {
                claim.map_or_else(|| stream.arm(interest, waker), |it| it.arm(interest, waker))
            }
            Self::Listener(listener) => listener.arm(waker),
            Self::Fd(_) => Readiness::empty(),
        };
        !ready.intersects(interest)
    }

    pub(super) fn disarm(&self, waker: &Waker) {
        match self {
            Self::Stream(stream) => stream.disarm(waker),
            Self::Listener(listener) => listener.disarm(waker),
            Self::Fd(_) => {}
        }
    }
}

const EPOLL_NAMES: [(Readiness, EventFlags); 6] = [
    (Readiness::READ, EventFlags::IN),
    (Readiness::WRITE, EventFlags::OUT),
    (Readiness::URGENT, EventFlags::PRI),
    (Readiness::READ_CLOSED, EventFlags::RDHUP),
    (Readiness::WRITE_CLOSED, EventFlags::HUP),
    (Readiness::ERROR, EventFlags::ERR),
];

pub(super) fn to_epoll(interest: Readiness) -> EventFlags {
    // Hang-ups cannot be masked, but they can be limited to one.
    let base = if interest.is_empty() { EventFlags::ONESHOT } else { EventFlags::empty() };
    EPOLL_NAMES
        .iter()
        .filter(|(ours, _)| interest.contains(*ours))
        .fold(base, |all, (_, theirs)| all | *theirs)
}

pub(super) fn from_epoll(mut flags: EventFlags) -> Readiness {
    if flags.intersects(EventFlags::HUP | EventFlags::ERR) {
        flags |= EventFlags::IN | EventFlags::OUT;
    }
    EPOLL_NAMES
        .iter()
        .filter(|(_, theirs)| flags.contains(*theirs))
        .map(|(ours, _)| *ours)
        .collect()
}
