//! Ways to copy the process. Only `fork` and those that build on it run the hooks by themselves.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::IntoRawFd;

use libc::pid_t;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{descriptors, fail};
use crate::real::{self, CloneStart};
use crate::upgrade::{self, Reason};
use crate::{fork, guard, process, threads};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fork() -> pid_t {
    fork::until_intact(|| real::fork(), || ())
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn forkpty(
    master: *mut c_int,
    name: *mut c_char,
    settings: *const c_void,
    size: *const c_void,
) -> pid_t {
    fork::until_intact(|| real::forkpty(master, name, settings, size), || _ = real::close(*master))
}

/// The C library's own would end the parent even after a broken fork.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn daemon(keeps_directory: c_int, keeps_stdio: c_int) -> c_int {
    upgrade::hand_over(Reason::Daemon);
    match fork() {
        ..0 => return -1,
        0 => {}
        1.. => {
            upgrade::depart();
            real::_exit(0)
        }
    }
    let detach = || {
        rustix::process::setsid()?;
        if keeps_directory == 0 {
            let _ = rustix::process::chdir(c"/");
        }
        if keeps_stdio == 0 {
            // A seccomp filter expects the C library's system calls.
            let null = fs::openat(fs::CWD, c"/dev/null", OFlags::RDWR, Mode::empty())?;
            let status = fs::statat(&null, c"", AtFlags::EMPTY_PATH)?;
            if !FileType::from_raw_mode(status.st_mode).is_char_device() {
                return Err(Errno::NODEV);
            }
            let null = null.into_raw_fd();
            (0..=libc::STDERR_FILENO).for_each(|fd| _ = descriptors::dup2(null, fd));
            if null > libc::STDERR_FILENO {
                real::close(null);
            }
        }
        Ok(0)
    };
    detach().unwrap_or_else(|errno: Errno| fail(errno.raw_os_error()))
}

/// Readies the process for a `clone` with these flags. True if the child is as after a fork, in
/// which case each process must call [`finish`].
fn begin(flags: u64) -> bool {
    let has = |flag: c_int| flags & u64::from(flag as u32) != 0;
    if has(libc::CLONE_THREAD) || guard::is_inside() || process::is_silent() {
        return false;
    }
    // A child that shares the memory and is waited for is as after `vfork`.
    if has(libc::CLONE_VM) && has(libc::CLONE_VFORK) {
        return false;
    }
    // The C library is not ready for a thread in the child, so no move may begin there.
    upgrade::pin_each(Reason::Cloned, |_| true);
    let is_fork = !has(libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS | libc::CLONE_VFORK);
    if is_fork {
        guard::within(threads::await_starts);
        fork::prepare(None);
    }
    is_fork
}

fn finish(is_child: bool) {
    let errno = guard::errno();
    if is_child {
        fork::in_child();
        upgrade::ban(Reason::Cloned);
    } else {
        fork::in_parent();
    }
    guard::set_errno(errno);
}

/// For a `copy` that returns in both processes, with zero in the child.
pub fn like_fork<T: Default + PartialEq>(flags: u64, copy: impl FnOnce() -> T) -> T {
    let is_fork = begin(flags);
    let pid = copy();
    if is_fork {
        finish(pid == T::default());
    }
    pid
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _Fork() -> pid_t {
    like_fork(0, || real::_Fork())
}

unsafe extern "C" fn start_child(task: *mut c_void) -> c_int {
    let (start, argument) = *task.cast::<(CloneStart, *mut c_void)>();
    finish(true);
    let status = start.map_or(0, |start| start(argument));
    // The return ends only this thread, and one that a native socket started would keep the process.
    if !process::is_silent() {
        threads::end();
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn clone(
    start: CloneStart,
    stack: *mut c_void,
    flags: c_int,
    argument: *mut c_void,
    parent_tid: usize,
    tls: usize,
    child_tid: usize,
) -> c_int {
    if start.is_none() || !begin(u64::from(flags as u32)) {
        return real::clone(start, stack, flags, argument, parent_tid, tls, child_tid);
    }
    // The child has a copy of this frame.
    let mut task = (start, argument);
    let task = (&raw mut task).cast();
    let pid = real::clone(Some(start_child), stack, flags, task, parent_tid, tls, child_tid);
    finish(false);
    pid
}
