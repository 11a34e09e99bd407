//! The border between the program and the library.
//!
//! The stack itself calls the C library, so a thread notes when it is inside, and its calls then go
//! straight through. No panic gets out, and no signal handler or cancellation gets in.

use std::cell::Cell;
use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use crate::log::{self, Level};
use crate::signals::{self, Deferred};
use crate::wait::cancel;

/// Why the library has no result for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It fails with this code.
    Errno(c_int),
    /// It is for the kernel.
    Kernel,
    /// It starts again, once a signal handler or a cancellation has had its chance.
    Restart,
}

pub type Outcome<T> = Result<T, Stop>;

pub const AGAIN: Stop = Stop::Errno(libc::EAGAIN);

impl From<rustix::io::Errno> for Stop {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Errno(errno.raw_os_error())
    }
}

impl From<io::Error> for Stop {
    #[inline]
    fn from(error: io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or_else(|| explain(&error)))
    }
}

/// A code cannot say all that the stack knows, so the rest is logged.
#[cold]
pub fn explain(error: &io::Error) -> c_int {
    if error.raw_os_error().is_none() {
        log::write(Level::Error, error);
    }
    errno_of(error)
}

pub fn errno_of(error: &io::Error) -> c_int {
    error.raw_os_error().unwrap_or(match error.kind() {
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::AddrNotAvailable => libc::EADDRNOTAVAIL,
        ErrorKind::ConnectionAborted => libc::ECONNABORTED,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::ConnectionReset | ErrorKind::InvalidData => libc::ECONNRESET,
        ErrorKind::FileTooLarge => libc::EFBIG,
        ErrorKind::HostUnreachable => libc::EHOSTUNREACH,
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::NetworkUnreachable | ErrorKind::NotFound => libc::ENETUNREACH,
        ErrorKind::NotADirectory => libc::ENOTDIR,
        ErrorKind::NotConnected => libc::ENOTCONN,
        ErrorKind::OutOfMemory => libc::ENOMEM,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::Unsupported => libc::EOPNOTSUPP,
        _ => libc::EIO,
    })
}

/// What a thread shares with its own signal handlers.
pub struct Thread {
    inside: AtomicBool,
    pub signals: Deferred,
}

thread_local! {
    pub static THREAD: Thread =
        const { Thread { inside: AtomicBool::new(false), signals: Deferred::new() } };
}

impl Thread {
    #[inline]
    pub fn is_inside(&self) -> bool {
        self.inside.load(Relaxed)
    }

    #[inline]
    pub fn set_inside(&self, inside: bool) {
        compiler_fence(SeqCst);
        self.inside.store(inside, Relaxed);
        compiler_fence(SeqCst);
    }
}

#[inline]
pub fn is_inside() -> bool {
    THREAD.with(Thread::is_inside)
}

#[inline]
pub fn errno() -> c_int {
    // SAFETY: every thread has an errno.
    unsafe { *libc::__errno_location() }
}

#[inline]
pub fn set_errno(code: c_int) {
    // SAFETY: every thread has an errno.
    unsafe { *libc::__errno_location() = code };
}

/// Runs `work` inside the library, or gives [`Stop::Kernel`] if this thread is inside already.
/// Signal handlers run as it returns, and may never come back: hold nothing that needs a drop.
#[inline(always)]
pub fn enter<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    // SAFETY: it needs no drop, so it lasts as long as this thread, which alone gets the reference.
    let thread = unsafe { &*THREAD.with(std::ptr::from_ref) };
    if thread.is_inside() {
        return Err(Stop::Kernel);
    }
    let suspension = cancel::suspend(|| thread.set_inside(true));
    // SAFETY: every thread has an errno, and a `Cell` allows for the C library's writes to it.
    let errno = unsafe { &*libc::__errno_location().cast::<Cell<c_int>>() };
    let code = errno.get();
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Stop::Errno(libc::EIO)));
    cancel::resume(suspension, || thread.set_inside(false));
    if thread.signals.any() {
        signals::deliver(&thread.signals);
    }
    errno.set(code);
    outcome
}

/// Runs `work` inside the library, whether or not this thread is inside already.
pub fn within(work: impl FnOnce()) {
    if is_inside() {
        return work();
    }
    let _ = enter(|| {
        work();
        Ok(())
    });
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
