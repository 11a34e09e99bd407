//! The library's own kernel epoll set, inside one of the program's.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLLIN, epoll_event};
use sockets_direct::internal::EventSet;

use crate::guard::{Outcome, Stop, errno};
use crate::real;

/// The data of the shadow's event in the program's set: no address, and no likely count.
const MARKER: u64 = 0xa5d9_53d1_7b0e_c46f;

/// Makes a shadow, and adds it to the program's set `outer`.
pub fn create(outer: RawFd) -> Outcome<EventSet> {
    let shadow = EventSet::new()?;
    let event = epoll_event { events: EPOLLIN as u32, u64: MARKER };
    control(outer, EPOLL_CTL_ADD, shadow.as_fd().as_raw_fd(), event)?;
    Ok(shadow)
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
