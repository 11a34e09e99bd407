//! The library's own kernel epoll set, inside one of the program's.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLLIN, epoll_event};
use rustix::event::epoll;
use sockets_direct::internal::EventFd;

use crate::guard::{Outcome, Stop, errno};
use crate::{private, real};

/// The data of the shadow's event in the program's set: no address, and no likely count.
const MARKER: u64 = 0xa5d9_53d1_7b0e_c46f;

/// What an event of the shadow is about.
#[derive(Clone, Copy)]
pub enum Source {
    Bell,
    /// The kernel's side of the entry with this key.
    Socket(usize),
    Doorbell(usize),
}

impl Source {
    fn to_data(self) -> u64 {
        match self {
            Self::Bell => u64::MAX,
            Self::Socket(key) => (key as u64) << 1,
            Self::Doorbell(key) => (key as u64) << 1 | 1,
        }
    }

    pub fn of(event: &epoll_event) -> Self {
        let data = event.u64;
        match data {
            u64::MAX => Self::Bell,
            data if data & 1 == 0 => Self::Socket((data >> 1) as usize),
            data => Self::Doorbell((data >> 1) as usize),
        }
    }
}

pub struct Shadow {
    set: OwnedFd,
    /// Rung for news that came in user space.
    pub bell: EventFd,
}

impl Shadow {
    pub fn new(outer: RawFd) -> Outcome<Self> {
        let set = private::adopt(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let this = Self { set, bell: EventFd::new()? };
        this.control(EPOLL_CTL_ADD, this.bell.as_fd().as_raw_fd(), EPOLLIN as u32, Source::Bell)?;
        let event = epoll_event { events: EPOLLIN as u32, u64: MARKER };
        control(outer, EPOLL_CTL_ADD, this.set.as_raw_fd(), event)?;
        Ok(this)
    }

    pub fn control(&self, operation: c_int, fd: RawFd, events: u32, source: Source) -> Outcome<()> {
        control(self.set.as_raw_fd(), operation, fd, epoll_event { events, u64: source.to_data() })
    }

    pub fn ready<'a>(&self, events: &'a mut [epoll_event]) -> &'a [epoll_event] {
        let count = ready(self.set.as_raw_fd(), events).unwrap_or(0);
        &events[..count]
    }
}

/// The kernel's `epoll_ctl`.
pub fn control(set: RawFd, operation: c_int, fd: RawFd, mut event: epoll_event) -> Outcome<()> {
    // SAFETY: the event outlives the call.
    let status = unsafe { real::epoll_ctl(set, operation, fd, &mut event) };
    if status == 0 { Ok(()) } else { Err(Stop::Errno(errno())) }
}

/// The kernel's `epoll_wait`, with no wait. The C library's would be a cancellation point.
pub fn ready(set: RawFd, events: &mut [epoll_event]) -> Outcome<usize> {
    let (set, into) = (set as usize, events.as_mut_ptr() as usize);
    // SAFETY: the kernel writes at most that many events.
    let count = unsafe { real::syscall(libc::SYS_epoll_pwait, set, into, events.len(), 0, 0, 0) };
    usize::try_from(count).map_err(|_| Stop::Errno(errno()))
}

/// Takes the shadow's event out of what the program's set has reported. Returns how many are left.
pub fn remove_marker(events: &mut [epoll_event]) -> usize {
    let mut kept = 0;
    for index in 0..events.len() {
        events[kept] = events[index];
        kept += usize::from(events[index].u64 != MARKER);
    }
    kept
}
