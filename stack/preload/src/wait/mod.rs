//! Waiting: spin while that pays, then arm, look once more, and sleep in the kernel.

mod blocked;
pub mod cancel;
pub mod poll;

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use libc::{pollfd, sigset_t};
use rustix::io::Errno;
use rustix::process::Resource;
use sockets_direct::internal::{KernelPacer, Parker};

pub use blocked::Blocked;
pub use sockets_direct::internal::{BriefSleep, Deadline, ThreadSpin};

use crate::carrier::Events;
use crate::guard::{Outcome, Stop};
use crate::signals::{self, Caught};
use crate::socket::Socket;
use crate::{config, limits, private, process};

/// Ends a `poll` or its like for a signal, whatever SA_RESTART says, or for a cancellation.
/// Once the library has fallen silent, the call starts again in the kernel.
#[inline]
pub fn check_interruptions(mask: Option<&sigset_t>) -> Outcome<()> {
    match signals::caught(mask) {
        Caught::Nothing if process::is_silent() => Err(Stop::Kernel),
        Caught::Nothing => cancel::check(),
        _ => Err(Stop::Errno(libc::EINTR)),
    }
}

/// The longest sleep without a parker, where only a move that begins could bring a wake-up.
const UNPARKED_TIMEOUT: Duration = Duration::from_millis(100);

/// One sleep in the kernel, which a waker, a signal or a cancellation can end.
pub struct Sleep {
    parker: Option<Arc<Parker>>,
    longest: Option<Duration>,
}

impl Sleep {
    /// A wake-up from now on ends the sleep, even if it comes before [`poll`](Self::poll). Where
    /// descriptors are scarce, a thread gets its parker only if it `expects_waker`.
    pub fn prepare(expects_waker: impl FnOnce() -> bool) -> Self {
        if !cancel::has_parker() && !private::has_room_to_spare() && !expects_waker() {
            return Self { parker: None, longest: Some(UNPARKED_TIMEOUT) };
        }
        let parker = Parker::current().inspect(cancel::register).inspect(|parker| parker.park());
        Self { longest: parker.is_none().then_some(Parker::FALLBACK_TIMEOUT), parker }
    }

    pub fn waker(&self) -> Waker {
        self.parker.clone().map_or_else(|| Waker::noop().clone(), Waker::from)
    }

    /// Sleeps on `fds`, whose first place is for the thread's parker.
    pub fn poll(
        self,
        fds: &mut [pollfd],
        timeout: Option<Duration>,
        mask: Option<&sigset_t>,
    ) -> Outcome<()> {
        let fd = self.parker.as_ref().map_or(-1, |parker| parker.as_fd().as_raw_fd());
        fds[0] = pollfd { fd, events: libc::POLLIN, revents: 0 };
        let timeout = timeout.into_iter().chain(self.longest).min();
        let outcome = check_interruptions(mask).and_then(|()| poll_any_number(fds, timeout, mask));
        if let Some(parker) = self.parker {
            parker.resume(fds[0].revents != 0);
        }
        outcome
    }
}

/// The kernel takes no more entries than the soft limit on descriptors, and with the library's own
/// there may be more. Those are polled in parts, with a short sleep on the first.
fn poll_any_number(
    fds: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Outcome<()> {
    const PARTIAL_TIMEOUT: Duration = Duration::from_millis(2);
    match signals::poll_unless_caught(fds, timeout, mask) {
        Err(Errno::INVAL) => {}
        outcome => return Ok(outcome?),
    }
    let limit = limits::get(Resource::Nofile).current.unwrap_or(u64::MAX).max(1) as usize;
    let mut timeout = timeout.map_or(PARTIAL_TIMEOUT, |timeout| timeout.min(PARTIAL_TIMEOUT));
    for (index, part) in fds.chunks_mut(limit).enumerate().rev() {
        let wait = if index == 0 { timeout } else { Duration::ZERO };
        signals::poll_unless_caught(part, Some(wait), mask)?;
        if part.iter().any(|entry| entry.revents != 0) {
            timeout = Duration::ZERO;
        }
    }
    Ok(())
}

thread_local! {
    static WAITS_SINCE_SEND: Cell<u32> = const { Cell::new(0) };
    static PACER: Cell<KernelPacer> = const { Cell::new(KernelPacer::ADAPTIVE) };
}

/// Pauses before the next poll of so many `streams`. False once it is time to sleep.
#[inline]
pub fn pause(spin: &mut ThreadSpin, streams: usize, deadline: &mut Deadline) -> bool {
    let count_wait = || WAITS_SINCE_SEND.replace(WAITS_SINCE_SEND.get().saturating_add(1));
    spin.pause(config::get().recv_poll, streams, deadline, count_wait)
}

/// For a wait whose only stream is `socket`: a sleep on that alone, if that is worth making.
pub fn prepare_brief_sleep(
    socket: &Socket,
    interest: Events,
    deadline: &mut Deadline,
) -> Option<BriefSleep> {
    // Before a seccomp filter is installed, only threads with a parker get time to leave.
    if !interest.is_only_input() || !cancel::has_parker() || deadline.has_passed() {
        return None;
    }
    let sleep = socket.carried(|carrier| {
        let is_idle = |_: &_| !carrier.poll(socket, interest).intersects(interest);
        Ok(carrier.prepare_brief_sleep().filter(is_idle))
    });
    sleep.ok()?.filter(|_| signals::caught(None) == Caught::Nothing)
}

/// Whether a brief sleep is unlikely to hide an event of the kernel's descriptors.
pub fn kernel_is_quiet() -> bool {
    PACER.get().is_quiet()
}

/// This thread awaits a reply rather than a stream, so its next spin gives the peer no head start.
#[inline]
pub fn note_send() {
    WAITS_SINCE_SEND.set(0);
}

/// Whether fairness needs a system call now, although user space may have enough to report.
#[inline]
pub fn kernel_is_due() -> bool {
    PACER.get().is_due(Instant::now)
}

/// The kernel has been asked.
pub fn note_kernel(had_events: bool) {
    let mut pacer = PACER.get();
    pacer.note_answer(had_events, Instant::now);
    PACER.set(pacer);
}
