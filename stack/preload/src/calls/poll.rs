//! `poll` and its variants.

use std::ffi::c_int;
use std::slice;
use std::time::Duration;

use libc::{nfds_t, pollfd, sigset_t, timespec};

use super::{__chk_fail, attempt};
use crate::guard::{Outcome, Stop};
use crate::wait::poll::{self as waiting, Call};
use crate::wait::{Deadline, cancel};
use crate::{real, table};

pub fn milliseconds(timeout: c_int) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

/// Gives [`Stop::Kernel`] for a bad time, so that the kernel names the fault.
pub unsafe fn duration(time: *const timespec) -> Outcome<Option<Duration>> {
    match time.as_ref() {
        None => Ok(None),
        Some(&timespec { tv_sec: seconds @ 0.., tv_nsec: nanos @ 0..1_000_000_000 }) => {
            Ok(Some(Duration::new(seconds as u64, nanos as u32)))
        }
        Some(_) => Err(Stop::Kernel),
    }
}

unsafe fn poll_with(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Option<c_int> {
    if fds.is_null() || count > c_int::MAX as nfds_t {
        return None;
    }
    let fds = slice::from_raw_parts_mut(fds, count as usize);
    if !fds.iter().any(|entry| table::is_tracked(entry.fd)) {
        return None;
    }
    cancel::point();
    let (mut deadline, mut call) = (Deadline::after(timeout), Call::Fresh);
    attempt(|| Ok(waiting::poll(fds, &mut deadline, mask.as_ref(), &mut call)? as c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    poll_with(fds, count, milliseconds(timeout), std::ptr::null())
        .unwrap_or_else(|| real::poll(fds, count, timeout))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let ours = duration(timeout).ok().and_then(|timeout| poll_with(fds, count, timeout, mask));
    ours.unwrap_or_else(|| real::ppoll(fds, count, timeout, mask))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __poll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    room: usize,
) -> c_int {
    if count as usize > room / size_of::<pollfd>() {
        __chk_fail()
    } else {
        poll(fds, count, timeout)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __ppoll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    if count as usize > room / size_of::<pollfd>() {
        __chk_fail()
    } else {
        ppoll(fds, count, timeout, mask)
    }
}
