//! `syscall` and `prctl`, by which a program reaches what the C library has no function for.

use std::ffi::{c_int, c_long, c_uint};
use std::sync::atomic::AtomicU32;

use super::{copies, descriptors, exec, fail, io_uring, passing};
use crate::carrier::Events;
use crate::table::{self, Kind};
use crate::upgrade::{self, Reason};
use crate::{fork, guard, real, sandbox, signals, threads};

const WAIT: c_int = libc::FUTEX_WAIT_BITSET | libc::FUTEX_PRIVATE_FLAG;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    let real = || real::syscall(number, a, b, c, d, e, f);
    match number {
        // Some runtimes close their sockets this way, to avoid a cancellation point.
        libc::SYS_close if descriptors::is_hidden(a as c_int) => return fail(libc::EBADF),
        libc::SYS_close => descriptors::forget(a as c_int),
        libc::SYS_close_range => {
            return descriptors::close_range(a as c_uint, b as c_uint, c as c_int).into();
        }
        // This is how the standard library's locks wait.
        libc::SYS_futex
            if (b as c_int, d) == (WAIT, 0) && guard::is_inside() && signals::is_in_handler() =>
        {
            fork::wait_in_handler(AtomicU32::from_ptr(a as *mut u32), c as u32);
            return 0;
        }
        _ if guard::is_inside() => {}
        libc::SYS_io_uring_setup => return io_uring::setup(a as u32, b as *mut u32, real),
        libc::SYS_io_uring_enter | libc::SYS_io_uring_register => io_uring::note_use(),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => return copies::like_fork(0, real),
        libc::SYS_clone => return copies::like_fork(a as u64, real),
        libc::SYS_clone3 if a != 0 => return copies::like_fork((a as *const u64).read(), real),
        libc::SYS_execve | libc::SYS_execveat => return exec::replace(real),
        libc::SYS_exit_group => upgrade::depart(),
        libc::SYS_seccomp if is_filter(a as c_uint, b, c) => sandbox::prepare(),
        libc::SYS_prctl if a as c_int == libc::PR_SET_SECCOMP => prepare_for_mode(b, c),
        libc::SYS_setuid
        | libc::SYS_setgid
        | libc::SYS_setreuid
        | libc::SYS_setregid
        | libc::SYS_setresuid
        | libc::SYS_setresgid
        | libc::SYS_setgroups
        | libc::SYS_capset
        | libc::SYS_unshare
        | libc::SYS_setns => return threads::without(real),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_preadv2
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
            if !upgrade::pin_for_call(a as c_int, Events::IN) =>
        {
            return fail(libc::EINTR);
        }
        libc::SYS_sendmsg if b != 0 && table::kind(a as c_int) != Kind::Socket => {
            let message = &*(b as *const libc::msghdr);
            return passing::send(a as c_int, message, || real() as isize) as c_long;
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_dup2 => return descriptors::dup2(a as c_int, b as c_int).into(),
        libc::SYS_dup3 => return descriptors::dup3(a as c_int, b as c_int, c as c_int).into(),
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_pwritev2
        | libc::SYS_dup
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg
        | libc::SYS_shutdown => upgrade::pin(a as c_int, Reason::RawCall),
        libc::SYS_sendfile | libc::SYS_splice => {
            let other = if number == libc::SYS_splice { c } else { b };
            [a, other].into_iter().for_each(|fd| upgrade::pin(fd as c_int, Reason::RawCall));
        }
        _ => {}
    }
    real()
}

/// Libraries learn what the kernel supports by calls that must fail.
fn is_filter(operation: c_uint, flags: usize, program: usize) -> bool {
    match operation {
        libc::SECCOMP_SET_MODE_STRICT => flags as c_uint == 0,
        libc::SECCOMP_SET_MODE_FILTER => program != 0,
        _ => false,
    }
}

fn prepare_for_mode(mode: usize, program: usize) {
    if mode == libc::SECCOMP_MODE_STRICT as usize || program != 0 {
        sandbox::prepare();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
    if option == libc::PR_SET_SECCOMP {
        prepare_for_mode(a, b);
    }
    real::prctl(option, a, b, c, d)
}
