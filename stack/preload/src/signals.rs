//! Keeps the program's signal handlers out of the library.
//!
//! A handler may use sockets, or jump away, so it must not run while a lock is held. And one that
//! ran while a call was spinning could not interrupt that call. So each handler is wrapped: inside
//! the library the signal is blocked and queued again, the call notices, and the kernel delivers
//! the signal for real as the call returns.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{mem, ptr};

use libc::{pollfd, sighandler_t, siginfo_t, sigset_t};

use crate::guard::{self, THREAD};
use crate::wait::cancel;
use crate::{process, real};

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

const LAST: c_int = 64;

/// An instruction raises these, so they cannot wait.
const FAULTS: [c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
];

/// A handler as the program gave it.
struct Wrapped {
    handler: AtomicUsize,
    takes_info: AtomicBool,
}

static WRAPPED: [Wrapped; LAST as usize + 1] =
    [const { Wrapped { handler: AtomicUsize::new(0), takes_info: AtomicBool::new(false) } };
        LAST as usize + 1];

/// One thread's signals that wait for it to leave the library, a bit for each.
pub struct Deferred {
    caught: AtomicU64,
    /// Those of them that lack SA_RESTART.
    interrupting: AtomicU64,
    /// Those of them that the program itself had not blocked.
    blocked: AtomicU64,
    /// The mask of a `ppoll` or its like that a signal has ended.
    call_mask: Cell<Option<sigset_t>>,
    /// The timespec of the coming sleep. A signal just before that sleep sets it to zero.
    timeout: [AtomicI64; 2],
}

impl Deferred {
    pub const fn new() -> Self {
        Self {
            caught: AtomicU64::new(0),
            interrupting: AtomicU64::new(0),
            blocked: AtomicU64::new(0),
            call_mask: Cell::new(None),
            timeout: [AtomicI64::new(0), AtomicI64::new(0)],
        }
    }

    #[inline]
    pub fn any(&self) -> bool {
        self.caught.load(Relaxed) != 0
    }

    fn caught_despite(&self, mask: Option<&sigset_t>) -> u64 {
        // SAFETY: a set starts with the kernel's word for signals 1 to 64.
        let masked = mask.map_or(0, |mask| unsafe { *ptr::from_ref(mask).cast::<u64>() });
        self.caught.load(Relaxed) & !masked
    }
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

fn set_of(bits: u64) -> sigset_t {
    // SAFETY: a set is plain data, and all zeros is the empty one.
    unsafe {
        let mut set = mem::zeroed();
        for signal in (1..=LAST).filter(|&signal| bits & bit(signal) != 0) {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn wrapper_address() -> sighandler_t {
    wrapper as Handler as sighandler_t
}

unsafe extern "C-unwind" fn wrapper(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    if guard::is_inside() {
        // SAFETY: the kernel gave both, as the wrapper is installed with SA_SIGINFO.
        return unsafe { defer(signal, info, &mut *context.cast()) };
    }
    let handler = WRAPPED[signal as usize].handler.load(Acquire);
    let was_in_handler = IS_IN_HANDLER.replace(true);
    // SAFETY: it was stored before the wrapper was installed. The kernel too passes three arguments
    // to a handler that takes one.
    cancel::deferred(|| unsafe {
        mem::transmute::<usize, Handler>(handler)(signal, info, context)
    });
    IS_IN_HANDLER.set(was_in_handler);
}

thread_local! {
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// A handler may have interrupted anything, so no thread can be started from it.
pub fn is_in_handler() -> bool {
    IS_IN_HANDLER.get()
}

/// The program jumps, which is taken to leave any handler.
pub fn note_jump() {
    IS_IN_HANDLER.set(false);
}

/// # Safety
/// `info` is what the kernel passed with this signal.
unsafe fn defer(signal: c_int, info: *mut siginfo_t, context: &mut libc::ucontext_t) {
    let errno = guard::errno();
    // SAFETY: the calls are async-signal-safe, and get only live data.
    let (flags, was_blocked) = unsafe {
        // With SA_NODEFER it would come again at once.
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(bit(signal)), ptr::null_mut());
        let mut action: libc::sigaction = mem::zeroed();
        real::sigaction(signal, ptr::null(), &mut action);
        if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = wrapper_address();
            real::sigaction(signal, &action, ptr::null_mut());
        }
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), libc::gettid(), signal, info);
        let was_blocked = libc::sigismember(&context.uc_sigmask, signal) == 1;
        libc::sigaddset(&mut context.uc_sigmask, signal);
        (action.sa_flags, was_blocked)
    };
    THREAD.with(|thread| {
        let (deferred, bit) = (&thread.signals, bit(signal));
        deferred.caught.fetch_or(bit, Relaxed);
        deferred.blocked.fetch_or(if was_blocked { 0 } else { bit }, Relaxed);
        deferred
            .interrupting
            .fetch_or(if flags & libc::SA_RESTART == 0 { bit } else { 0 }, Relaxed);
        deferred.timeout.iter().for_each(|part| part.store(0, Relaxed));
    });
    guard::set_errno(errno);
}

/// Lets the deferred handlers run. The thread has left the library.
#[cold]
pub fn deliver(deferred: &Deferred) {
    let (blocked, call_mask) = (deferred.blocked.swap(0, Relaxed), deferred.call_mask.take());
    let only_by_mask = deferred.caught.swap(0, Relaxed) & !blocked;
    deferred.interrupting.store(0, Relaxed);
    // SAFETY: the sets and the time outlive the calls.
    unsafe {
        if let Some(mask) = call_mask.filter(|_| only_by_mask != 0) {
            real::ppoll(ptr::null_mut(), 0, &mem::zeroed(), &mask);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(blocked), ptr::null_mut());
    }
}

/// What the deferred signals mean for a call that would wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caught {
    Nothing,
    /// Every handler has SA_RESTART.
    Restarting,
    Interrupting,
}

/// Unless this gives `Nothing`, the call must return. `mask` is the one that it was given.
#[inline]
pub fn caught(mask: Option<&sigset_t>) -> Caught {
    THREAD.with(|thread| match thread.signals.caught_despite(mask) {
        0 => Caught::Nothing,
        caught => {
            thread.signals.call_mask.set(mask.copied());
            let interrupts = caught & thread.signals.interrupting.load(Relaxed) != 0;
            if interrupts { Caught::Interrupting } else { Caught::Restarting }
        }
    })
}

/// `ppoll`, which also ends for a signal that was deferred before it began.
pub fn poll_unless_caught(
    fds: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> rustix::io::Result<()> {
    THREAD.with(|thread| {
        let (deferred, timeout) = (&thread.signals, timeout.unwrap_or(Duration::MAX));
        deferred.timeout[0].store(timeout.as_secs().min(i32::MAX as u64) as i64, Relaxed);
        deferred.timeout[1].store(timeout.subsec_nanos().into(), Relaxed);
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        if deferred.caught_despite(mask) != 0 {
            deferred.timeout.iter().for_each(|part| part.store(0, Relaxed));
        }
        let (timeout, mask) = (deferred.timeout.as_ptr(), mask.map_or(ptr::null(), ptr::from_ref));
        // SAFETY: each pointer is live, and `timeout` is laid out as a timespec. The C library's
        // `ppoll` would copy that, and would be a cancellation point.
        let status = unsafe {
            libc::syscall(
                libc::SYS_ppoll,
                fds.as_mut_ptr(),
                fds.len(),
                timeout,
                mask,
                size_of::<u64>(),
            )
        };
        match guard::errno() {
            code if status < 0 && code != libc::EINTR => {
                Err(rustix::io::Errno::from_raw_os_error(code))
            }
            _ => Ok(()),
        }
    })
}

fn record(signal: c_int) -> Option<&'static Wrapped> {
    WRAPPED.get(usize::try_from(signal).ok()?).filter(|_| !FAULTS.contains(&signal))
}

/// `sigaction`, which wraps the new handler and unwraps the old one.
pub fn exchange(signal: c_int, mut new: Option<libc::sigaction>) -> Option<libc::sigaction> {
    let record = record(signal);
    let before = record.map(|old| (old.handler.load(Acquire), old.takes_info.load(Relaxed)));
    if let (Some(record), Some(new)) = (record, &mut new)
        && ![libc::SIG_DFL, libc::SIG_IGN, wrapper_address()].contains(&new.sa_sigaction)
        && !process::is_silent()
        && !process::in_vfork_child()
    {
        record.takes_info.store(new.sa_flags & libc::SA_SIGINFO != 0, Relaxed);
        record.handler.store(new.sa_sigaction, Release);
        (new.sa_sigaction, new.sa_flags) = (wrapper_address(), new.sa_flags | libc::SA_SIGINFO);
    }
    // SAFETY: both structs are plain data that outlive the call.
    let mut old = unsafe {
        let mut old: libc::sigaction = mem::zeroed();
        let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
        (real::sigaction(signal, new, &mut old) == 0).then_some(old)?
    };
    if let Some((handler, takes_info)) = before.filter(|_| old.sa_sigaction == wrapper_address()) {
        old.sa_sigaction = handler;
        old.sa_flags &= if takes_info { !0 } else { !libc::SA_SIGINFO };
    }
    Some(old)
}

/// Wraps what `signal` or one of its like has just installed, and unwraps what that call returned.
pub fn wrap_installed(signal: c_int, replaced: sighandler_t) -> sighandler_t {
    let Some(record) = record(signal).filter(|_| replaced != libc::SIG_ERR) else {
        return replaced;
    };
    let before = record.handler.load(Acquire);
    if !process::is_silent() {
        exchange(signal, exchange(signal, None));
    }
    if replaced == wrapper_address() { before } else { replaced }
}
