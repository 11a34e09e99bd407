//! How often a poller that has work in user space spends a system call on its other descriptors.

use std::time::{Duration, Instant};

/// The interval of [`KernelPacer::STEADY`].
const STEADY_INTERVAL: Duration = Duration::from_micros(20);

/// [`KernelPacer::ADAPTIVE`] asks every time until the kernel has had no events this often in a row.
const QUIET_AFTER: u32 = 32;

/// After that it waits this long for each empty answer, up to a limit at which asking takes about a
/// hundredth of the time.
const QUIET_STEP: Duration = Duration::from_micros(1);
const MOST_QUIET_STEPS: u32 = 250;

/// Says when to ask the kernel again.
#[derive(Clone, Copy)]
pub struct KernelPacer {
    /// The kernel's empty answers in a row, if the interval follows them.
    empty_answers: Option<u32>,
    /// `None` if that is at once.
    due: Option<Instant>,
}

impl KernelPacer {
    /// For a loop that serves mostly streams, and wants a bound on the delay of the idle ones.
    pub const STEADY: Self = Self { empty_answers: None, due: None };

    /// For an unknown program, whose kernel descriptors may be as busy as its streams.
    pub const ADAPTIVE: Self = Self { empty_answers: Some(0), due: None };

    /// Whether fairness needs a system call now.
    #[inline]
    pub fn is_due(&self, now: impl FnOnce() -> Instant) -> bool {
        self.due.is_none_or(|due| now() >= due)
    }

    /// Whether the kernel has had no event for so long that it is asked as rarely as ever.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.empty_answers == Some(MOST_QUIET_STEPS)
    }

    /// The kernel has just answered.
    #[inline]
    pub fn note_answer(&mut self, had_events: bool, now: impl FnOnce() -> Instant) {
        let interval = self.empty_answers.as_mut().map_or(Some(STEADY_INTERVAL), |empty| {
            *empty = if had_events { 0 } else { MOST_QUIET_STEPS.min(*empty + 1) };
            (*empty >= QUIET_AFTER).then(|| QUIET_STEP * *empty)
        });
        self.due = interval.map(|interval| now() + interval);
    }
}
