//! The clockwork of a wait: its deadline, how long it spins, and when it asks the kernel.

use std::cell::Cell;
use std::hint;
use std::time::{Duration, Instant};

use sockets_direct::Spinner;

use crate::config;

/// Looks at the sockets between two looks at the clock.
const LOOKS: u32 = 8;

/// The kernel is asked at every call until it has had nothing to say this many times in a row.
const QUIET_AFTER: u32 = 32;

/// After that, its descriptors wait behind busy SDP sockets: this long for each empty answer, up to
/// a limit at which asking takes about a hundredth of the time.
const QUIET_STEP: Duration = Duration::from_micros(1);
const MOST_QUIET_STEPS: u32 = 250;

/// Waits in a row with nothing sent, after which a thread is taken to be receiving a stream.
const STREAMING_AFTER: u32 = 4;

thread_local! {
    static WAITS_SINCE_SEND: Cell<u32> = const { Cell::new(0) };
    static SPINNER: Cell<Option<Spinner>> = const { Cell::new(None) };
    /// The kernel's empty answers in a row, and when it was last asked.
    static KERNEL: Cell<(u32, Option<Instant>)> = const { Cell::new((0, None)) };
}

/// A timeout that starts to run when it is first looked at.
#[derive(Clone, Copy)]
pub struct Deadline {
    timeout: Option<Duration>,
    started: Option<Instant>,
}

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self { timeout, started: None }
    }

    /// Whether the call must not wait at all.
    pub fn is_immediate(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    pub fn is_endless(&self) -> bool {
        self.timeout.is_none()
    }

    pub fn left(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        if timeout.is_zero() {
            return Some(timeout);
        }
        let now = Instant::now();
        Some(timeout.saturating_sub(now - *self.started.get_or_insert(now)))
    }

    /// `None` also if the call has not waited.
    pub fn left_if_started(&mut self) -> Option<Duration> {
        self.started.and_then(|_| self.left())
    }

    pub fn has_passed(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }
}

/// The spinning part of one wait.
#[derive(Default)]
pub struct Spin {
    rounds: u32,
    budget: Option<Deadline>,
    is_over: bool,
    gave_head_start: bool,
}

fn with_spinner<T>(access: impl FnOnce(&mut Spinner) -> T) -> T {
    let mut spinner = SPINNER.get().unwrap_or_default();
    let result = access(&mut spinner);
    SPINNER.set(Some(spinner));
    result
}

impl Spin {
    /// Pauses before the next look. False once it is time to sleep. Now and then it asks `has_passed`.
    #[inline]
    pub fn pause(&mut self, has_passed: impl FnOnce() -> bool) -> bool {
        if self.is_over {
            return false;
        }
        let budget = self.budget.get_or_insert_with(|| {
            Deadline::after(Some(with_spinner(|spinner| spinner.budget(config::get().recv_poll))))
        });
        self.rounds = self.rounds.wrapping_add(1);
        self.is_over = budget.is_immediate();
        if self.rounds == 1 && !self.is_over {
            let waits = WAITS_SINCE_SEND.replace(WAITS_SINCE_SEND.get().saturating_add(1));
            self.gave_head_start = waits >= STREAMING_AFTER;
            if self.gave_head_start {
                with_spinner(|spinner| spinner.give_head_start());
            }
        }
        if self.rounds.is_multiple_of(LOOKS) {
            if budget.has_passed() {
                with_spinner(Spinner::miss);
                self.is_over = true;
            }
            self.is_over |= has_passed();
        }
        hint::spin_loop();
        !self.is_over
    }

    /// The wait has ended well. A next one starts afresh.
    #[inline]
    pub fn succeed(&mut self) {
        if self.budget.is_some() {
            if !self.is_over {
                with_spinner(|spinner| {
                    spinner.hit();
                    spinner.adjust_head_start(self.gave_head_start && self.rounds == 1);
                });
            }
            *self = Self::default();
        }
    }
}

/// This thread is in a conversation, where a head start would only delay the reply.
#[inline]
pub fn note_send() {
    WAITS_SINCE_SEND.set(0);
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
