//! `poll` and `select`.

use std::ffi::{c_int, c_ulong};
use std::slice;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI};
use libc::{fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};

use super::{__chk_fail, attempt};
use crate::guard::{Outcome, Stop};
use crate::wait::poll::{self as waiting, PollFds};
use crate::wait::{Deadline, cancel};
use crate::{real, table};

const WORD_BITS: usize = c_ulong::BITS as usize;

/// For each of `select`'s sets: what it asks for, and what counts as ready.
const SETS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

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
    let (mut deadline, mut has_begun) = (Deadline::after(timeout), false);
    attempt(|| Ok(waiting::poll(fds, &mut deadline, mask.as_ref(), &mut has_begun)? as c_int))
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

#[inline(always)]
fn is_ready_in(set: usize, entry: &pollfd) -> bool {
    let (asks, counts) = SETS[set];
    (entry.events & asks != 0) & (entry.revents & counts != 0)
}

/// The three sets of a `select`. Each may be null, and may be longer than an `fd_set`.
#[derive(Clone, Copy)]
struct Sets {
    sets: [*mut c_ulong; 3],
    count: usize,
}

impl Sets {
    fn new(count: c_int, sets: [*mut fd_set; 3]) -> Self {
        Self { sets: sets.map(<*mut _>::cast), count: count.max(0) as usize }
    }

    fn words(self) -> std::ops::Range<usize> {
        0..self.count.div_ceil(WORD_BITS)
    }

    /// Gives each member of the sets to `test`, until that holds for one.
    #[inline(always)]
    unsafe fn any_entry(self, mut test: impl FnMut(pollfd) -> bool) -> bool {
        for index in self.words() {
            let words = self.sets.map(|set| if set.is_null() { 0 } else { *set.add(index) });
            let mut left = words[0] | words[1] | words[2];
            while let bit @ ..WORD_BITS = left.trailing_zeros() as usize
                && let fd = index * WORD_BITS + bit
                && fd < self.count
            {
                left &= left - 1;
                let asked = |set: usize| (words[set] >> bit & 1) as i16 * SETS[set].0;
                let events = asked(0) | asked(1) | asked(2);
                if test(pollfd { fd: fd as c_int, events, revents: 0 }) {
                    return true;
                }
            }
        }
        false
    }

    /// `fds` is in ascending order.
    #[inline(always)]
    unsafe fn store(self, mut fds: &[pollfd]) -> c_int {
        let mut count = 0;
        for index in self.words() {
            let mut words: [c_ulong; 3] = [0; 3];
            while let [entry, rest @ ..] = fds
                && entry.fd as usize / WORD_BITS == index
            {
                for (set, word) in words.iter_mut().enumerate() {
                    let is_ready = is_ready_in(set, entry);
                    *word |= c_ulong::from(is_ready) << (entry.fd as usize % WORD_BITS);
                    count += c_int::from(is_ready);
                }
                fds = rest;
            }
            // A program may give one set twice. As in the kernel, the later use prevails.
            for set in (0..SETS.len()).filter(|set| !self.sets[*set].is_null()) {
                *self.sets[set].add(index) = words[set];
            }
        }
        count
    }

    unsafe fn select(self, deadline: &mut Deadline, mask: *const sigset_t) -> Option<c_int> {
        if !self.any_entry(|entry| table::is_tracked(entry.fd)) {
            return None;
        }
        cancel::point();
        let mut has_begun = false;
        attempt(|| {
            let mut fds = PollFds::new();
            self.any_entry(|entry| {
                fds.push(entry);
                false
            });
            while waiting::poll(&mut fds, deadline, mask.as_ref(), &mut has_begun)? > 0 {
                if fds.iter().any(|entry| entry.revents & POLLNVAL != 0) {
                    return Err(Stop::Errno(libc::EBADF));
                }
                if fds.iter().any(|entry| (0..SETS.len()).any(|set| is_ready_in(set, entry))) {
                    break;
                }
                // A hang-up, which `poll` reports unasked, and which would end every wait.
                fds.retain(|entry| entry.revents == 0);
            }
            Ok(self.store(&fds))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    urgent: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    let real = || real::select(count, read, write, urgent, timeout);
    let mut deadline = Deadline::after(match timeout.as_ref() {
        None => None,
        Some(&timeval { tv_sec: seconds @ 0.., tv_usec: micros @ 0.. }) => {
            Some(Duration::from_secs(seconds as u64) + Duration::from_micros(micros as u64))
        }
        Some(_) => return real(),
    });
    let Some(ready) =
        Sets::new(count, [read, write, urgent]).select(&mut deadline, std::ptr::null())
    else {
        return real();
    };
    if let Some(left) = deadline.left_if_started() {
        *timeout = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() };
    }
    ready
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    urgent: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let sets = Sets::new(count, [read, write, urgent]);
    let ours =
        duration(timeout).ok().and_then(|timeout| sets.select(&mut Deadline::after(timeout), mask));
    ours.unwrap_or_else(|| real::pselect(count, read, write, urgent, timeout, mask))
}
