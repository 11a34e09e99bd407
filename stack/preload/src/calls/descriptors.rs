//! Duplicating and closing descriptors.

use std::ffi::{c_int, c_uint};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use super::opening::with_room;
use super::{after, fail, leave};
use crate::carrier::Exit;
use crate::log::{self, Level};
use crate::table::{self, Entry, Kind};
use crate::upgrade::Reason;
use crate::{guard, private, process, real, upgrade};

/// Changes the table for the program, except in a `vfork` child, where the table is the parent's.
pub fn update_table(work: impl FnOnce()) {
    if process::is_silent() {
        return;
    }
    let _ = guard::enter(|| {
        if !process::in_vfork_child() {
            work();
        }
        Ok(())
    });
}

/// Records a descriptor that the kernel has just given to the program.
pub fn track(fd: c_int, entry: impl FnOnce() -> Option<Entry>) {
    update_table(|| match entry() {
        Some(entry) => table::insert(fd, entry),
        None => table::remove(fd),
    });
}

pub fn forget(fd: c_int) {
    if table::is_tracked(fd) {
        update_table(|| table::remove(fd));
    }
}

/// Moves a descriptor out of the program's way, if the stack has just made it.
pub unsafe fn place_if_ours(fd: c_int) -> c_int {
    // An allocator's fork hooks run while the forking thread is inside.
    if fd >= 0 && guard::is_inside() && !crate::fork::is_under_way() {
        private::adopt(OwnedFd::from_raw_fd(fd)).into_raw_fd()
    } else {
        fd
    }
}

fn duplicated(old: c_int, new: c_int) -> c_int {
    if new >= 0 && new != old && (table::is_tracked(old) || table::is_tracked(new)) {
        if table::kind(old) == Kind::Socket && process::in_vfork_child() {
            // The table misses the copies of a `vfork` child.
            leave(old, Exit::Program);
        } else if new <= libc::STDERR_FILENO {
            upgrade::pin(old, Exit::Stdio.reason());
        }
        track(new, || table::get(old));
    }
    new
}

/// To the program, the library's descriptors are not open.
pub fn is_hidden(fd: c_int) -> bool {
    table::kind(fd) == Kind::Private
        && !guard::is_inside()
        && !process::is_silent()
        && !process::in_vfork_child()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    if guard::is_inside() {
        if table::kind(fd) == Kind::Private {
            table::remove(fd);
        }
        return real::close(fd);
    }
    if is_hidden(fd) {
        return fail(libc::EBADF);
    }
    forget(fd);
    real::close(fd)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let close = |first: c_uint, last: c_uint| {
        real::syscall(libc::SYS_close_range, first as usize, last as usize, flags as usize, 0, 0, 0)
            as c_int
    };
    let closes = flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0;
    if first > last
        || first > c_int::MAX as c_uint
        || !closes
        || process::is_silent()
        || process::in_vfork_child()
    {
        return close(first, last);
    }
    let range = first as c_int..=last.min(c_int::MAX as c_uint) as c_int;
    // Asked first, so that nothing is forgotten on a kernel that lacks the call.
    if close(c_uint::MAX, c_uint::MAX) != 0 {
        return -1;
    }
    table::known(range.clone()).for_each(|(fd, _)| forget(fd));
    let mut next = first;
    for (fd, _) in table::known(range).filter(|(_, kind)| *kind == Kind::Private) {
        if next < fd as c_uint {
            close(next, fd as c_uint - 1);
        }
        next = fd as c_uint + 1;
    }
    if next <= last { close(next, last) } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closefrom(first: c_int) {
    if close_range(first.max(0) as c_uint, c_uint::MAX, 0) != 0 {
        for fd in first.max(0)..libc::getdtablesize() {
            close(fd);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup(fd: c_int) -> c_int {
    duplicated(fd, with_room(|| real::dup(fd)))
}

fn duplicate_onto(fd: c_int, new: c_int, real: impl FnOnce() -> c_int) -> c_int {
    if is_hidden(new) {
        guard::within(|| {
            log::write(Level::Error, format_args!("descriptor {new} is in use by SDP"))
        });
        return fail(libc::EBUSY);
    }
    duplicated(fd, real())
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup2(fd: c_int, new: c_int) -> c_int {
    duplicate_onto(fd, new, || real::dup2(fd, new))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int {
    duplicate_onto(fd, new, || real::dup3(fd, new, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
    let real = || real::fcntl(fd, command, argument);
    let result = match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => with_room(real),
        _ => real(),
    };
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC if table::kind(fd) == Kind::Private => {
            return place_if_ours(result);
        }
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => return duplicated(fd, result),
        libc::F_SETFL if result == 0 => {
            if argument as c_int & libc::O_ASYNC != 0 {
                upgrade::pin(fd, Reason::Async);
            }
            after(fd, |socket| socket.set_nonblocking(argument as c_int & libc::O_NONBLOCK != 0));
        }
        _ => {}
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
    fcntl(fd, command, argument)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn eventfd(initial: c_uint, flags: c_int) -> c_int {
    place_if_ours(with_room(|| real::eventfd(initial, flags)))
}
