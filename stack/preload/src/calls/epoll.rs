//! The `epoll` calls.

use std::cell::Cell;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice};

use libc::{epoll_event, sigset_t, timespec};

use super::opening::with_room;
use super::poll::{duration, milliseconds};
use super::{attempt, descriptors, fail, on_socket};
use crate::epoll::{Epoll, remove_marker};
use crate::table::{self, Entry, Kind};
use crate::wait::{Deadline, cancel};
use crate::{guard, process, real};

unsafe fn created(fd: c_int) -> c_int {
    if fd >= 0 {
        descriptors::track(fd, || Some(Entry::Epoll(Arc::default())));
    }
    descriptors::place_if_ours(fd)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create(size: c_int) -> c_int {
    created(with_room(|| real::epoll_create(size)))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create1(flags: c_int) -> c_int {
    created(with_room(|| real::epoll_create1(flags)))
}

/// A set may have been made where the library could not see it: before `exec`, or by a raw call.
fn adopt(set: c_int) {
    let is_epoll = |to: PathBuf| to.as_os_str() == "anon_inode:[eventpoll]";
    if table::kind(set) == Kind::Unknown
        && std::fs::read_link(format!("/proc/self/fd/{set}")).is_ok_and(is_epoll)
    {
        table::insert(set, Entry::Epoll(Arc::default()));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    let ours = on_socket(fd, |socket| {
        adopt(set);
        let request =
            (operation != libc::EPOLL_CTL_DEL && !event.is_null()).then(|| event.read_unaligned());
        table::with_epoll(set, |epoll| epoll.control(set, operation, (socket, fd), request))
            .map(|()| 0)
    });
    let status = ours.unwrap_or_else(|| real::epoll_ctl(set, operation, fd, event));
    if status == 0 && table::kind(fd) == Kind::Epoll {
        let _ = guard::enter(|| {
            table::with_epoll(set, |outer| {
                if operation == libc::EPOLL_CTL_DEL {
                    outer.remove_member(fd);
                    return Ok(());
                }
                table::with_epoll(fd, |member| outer.add_member(member, fd))
            })
        });
    }
    status
}

thread_local! {
    /// The set on which this thread waits in the kernel, and which counts it as a sleeper.
    static SET_IN_KERNEL: Cell<Option<c_int>> = const { Cell::new(None) };
    static AT_THREAD_END: EndsWait = const { EndsWait };
}

/// A thread that is cancelled never returns from its wait.
struct EndsWait;

impl Drop for EndsWait {
    fn drop(&mut self) {
        end_wait_in_kernel();
    }
}

pub fn end_wait_in_kernel() {
    if let Some(set) = SET_IN_KERNEL.take() {
        guard::within(|| {
            let _ = table::with_epoll(set, |epoll| {
                epoll.passed();
                Ok(())
            });
        });
    }
}

unsafe fn wait(
    set: c_int,
    (events, room): (*mut epoll_event, c_int),
    timeout: Option<Duration>,
    mask: *const sigset_t,
    real: impl Fn() -> c_int,
) -> c_int {
    if events.is_null() || room <= 0 || guard::is_inside() {
        return real();
    }
    // Where the library cannot wait itself, the program has to call again.
    let last_resort = || without_marker(events, real()).unwrap_or_else(|| fail(libc::EINTR));
    if process::is_silent() {
        return last_resort();
    }
    let mut deadline = Deadline::after(timeout);
    let is_known = table::kind(set) == Kind::Epoll;
    if !is_known {
        deadline.left();
        // A set that this process has not made may hold the shadow of the one that has.
        match without_marker(events, real()) {
            Some(count) => return count,
            None => descriptors::update_table(|| adopt(set)),
        }
    }
    cancel::point();
    let mut ours = |may_pass| {
        attempt(|| {
            let events = slice::from_raw_parts_mut(events, room as usize);
            let wait = |epoll: &Arc<Epoll>| {
                epoll.wait(set, events, &mut deadline, mask.as_ref(), may_pass)
            };
            Ok(table::with_epoll(set, wait)? as c_int)
        })
    };
    if !is_known {
        return ours(false).unwrap_or_else(last_resort);
    }
    if let Some(count) = ours(true) {
        return count;
    }
    let _ = AT_THREAD_END.try_with(|_| ());
    let interrupted = SET_IN_KERNEL.replace(Some(set));
    let reported = real();
    end_wait_in_kernel();
    SET_IN_KERNEL.set(interrupted);
    // Another thread may have given the library a part in the set.
    without_marker(events, reported).or_else(|| ours(false)).unwrap_or_else(last_resort)
}

/// The kernel's result as the program may see it. `None` if only shadows had events.
unsafe fn without_marker(events: *mut epoll_event, reported: c_int) -> Option<c_int> {
    if reported <= 0 {
        return Some(reported);
    }
    let count = remove_marker(slice::from_raw_parts_mut(events, reported as usize));
    (count > 0).then_some(count as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_wait(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: c_int,
) -> c_int {
    wait(set, (events, room), milliseconds(timeout), ptr::null(), || {
        real::epoll_wait(set, events, room, timeout)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_pwait(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    wait(set, (events, room), milliseconds(timeout), mask, || {
        real::epoll_pwait(set, events, room, timeout, mask)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_pwait2(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    let real = || real::epoll_pwait2(set, events, room, timeout, mask);
    match duration(timeout) {
        Ok(timeout) => wait(set, (events, room), timeout, mask, real),
        Err(_) => real(),
    }
}
