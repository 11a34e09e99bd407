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
use sockets_direct::internal::Parker;

pub use blocked::Blocked;
pub use sockets_direct::internal::{Deadline, ThreadSpin};

use crate::guard::{Outcome, Stop};
use crate::signals::{self, Caught};

/// Ends a `poll` or its like for a signal, whatever SA_RESTART says, or for a cancellation.
#[inline]
pub fn check_interruptions(mask: Option<&sigset_t>) -> Outcome<()> {
    match signals::caught(mask) {
        Caught::Nothing => cancel::check(),
        _ => Err(Stop::Errno(libc::EINTR)),
    }
}

/// One sleep in the kernel, which a waker, a signal or a cancellation can end.
pub struct Sleep(Option<Arc<Parker>>);

impl Sleep {
    /// A wake-up from now on ends the sleep, even if it comes before [`poll`](Self::poll).
    pub fn prepare() -> Self {
        Self(Parker::current().inspect(cancel::register).inspect(|parker| parker.park()))
    }

    pub fn waker(&self) -> Waker {
        self.0.clone().map_or_else(|| Waker::noop().clone(), Waker::from)
    }

    /// Sleeps on `fds`, whose first place is for the thread's parker.
    pub fn poll(
        self,
        fds: &mut [pollfd],
        timeout: Option<Duration>,
        mask: Option<&sigset_t>,
    ) -> Outcome<()> {
        let fd = self.0.as_ref().map_or(-1, |parker| parker.as_fd().as_raw_fd());
        fds[0] = pollfd { fd, events: libc::POLLIN, revents: 0 };
        let timeout = timeout.into_iter().chain((fd < 0).then_some(Parker::FALLBACK_TIMEOUT)).min();
        let outcome = check_interruptions(mask)
            .and_then(|()| Ok(signals::poll_unless_caught(fds, timeout, mask)?));
        if let Some(parker) = self.0 {
            parker.resume(fds[0].revents != 0);
        }
        outcome
    }
}

/// The kernel is asked at every call until it has had nothing to say this many times in a row.
const QUIET_AFTER: u32 = 32;

/// After that, its descriptors wait behind busy SDP sockets: this long for each empty answer, up to
/// a limit at which asking takes about a hundredth of the time.
const QUIET_STEP: Duration = Duration::from_micros(1);
const MOST_QUIET_STEPS: u32 = 250;

thread_local! {
    /// The kernel's empty answers in a row, and when it was last asked.
    static KERNEL: Cell<(u32, Option<Instant>)> = const { Cell::new((0, None)) };
}

/// Whether fairness needs a system call now, although user space may have enough to report.
#[inline]
pub fn kernel_is_due() -> bool {
    let (empty_answers, asked) = KERNEL.get();
    empty_answers < QUIET_AFTER
        || asked.is_none_or(|asked| asked.elapsed() >= QUIET_STEP * empty_answers)
}

/// The kernel has been asked.
pub fn note_kernel(had_news: bool) {
    let empty_answers = if had_news { 0 } else { MOST_QUIET_STEPS.min(KERNEL.get().0 + 1) };
    KERNEL.set((empty_answers, (empty_answers >= QUIET_AFTER).then(Instant::now)));
}
