//! How long to spin before sleeping.
//!
//! A [`Spinner`] remembers how earlier spins ended, and gives each new [`Spin`] its budget. The
//! caller does the polling and the sleeping.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, io};

use crate::settings::RecvPoll;

/// Reads or waits in a row with nothing sent, after which the peer is taken to be streaming.
pub(crate) const STREAMING_AFTER: u32 = 4;

/// Short rounds of polling between two readings of the clock.
const ROUNDS_PER_CLOCK: u32 = 8;

/// Longer than it takes to wake a peer, or two sleeping ends could never get back to spinning.
const ADAPTIVE_BUDGET: Duration = Duration::from_micros(60);

/// A lone miss is an interrupt or a preemption.
const FORGIVEN_MISSES: u32 = 2;

/// With 256 sleeps between tries, spins that always miss add a fraction of a microsecond to each.
const MAX_BACKOFF: u32 = 8;

/// Each poll of a cache line that the peer is about to write costs the peer a cache miss. So in a
/// stream the faster end gives the other a head start, and they work in batches. The head start
/// doubles, up to 4 us, only while messages come faster than that, so a sparse stream is not delayed.
const HEAD_START: Duration = Duration::from_nanos(500);
const MAX_DOUBLINGS: u32 = 3;

/// A poll that comes before the reply takes the cache line from the peer, who must then take it back:
/// three transfers between the caches instead of one. So the first poll is timed to come just after
/// the reply, two times in three. This many steps are some hundreds of nanoseconds.
const MAX_REPLY_DELAY: u32 = 1500;
const REPLY_DELAY_STEP: u32 = 4;

/// Polls for a reply while the connection stays locked: a microsecond or two.
const POLLS_FOR_REPLY: u32 = 64;

/// Decides how long to spin, from how recent spins ended. A peer on the same core cannot answer
/// during a spin, so such spins miss and stop by themselves.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spinner {
    misses: u32,
    sleeps_left: u32,
    /// How often the head start has been doubled.
    doublings: u32,
    /// Idle steps before the first poll for a reply.
    reply_delay: u32,
}

impl Spinner {
    /// The spin of a wait that starts now, and that lasts at most `timeout`.
    #[inline(always)]
    pub fn start(&mut self, setting: RecvPoll, timeout: Option<Duration>) -> Spin {
        let budget = self.budget(setting);
        Spin { budget: timeout.map_or(budget, |timeout| budget.min(timeout)), rounds: 0 }
    }

    #[inline(always)]
    fn budget(&mut self, setting: RecvPoll) -> Duration {
        match setting {
            RecvPoll::Adaptive if self.sleeps_left == 0 => ADAPTIVE_BUDGET,
            RecvPoll::Adaptive => {
                self.sleeps_left -= 1;
                Duration::ZERO
            }
            RecvPoll::Off => Duration::ZERO,
            RecvPoll::For(budget) => budget,
            RecvPoll::Forever => Duration::MAX,
        }
    }

    /// Whether the next budget covers a short spin.
    #[inline(always)]
    pub fn would_spin(&self, setting: RecvPoll) -> bool {
        match setting {
            RecvPoll::Adaptive => self.sleeps_left == 0,
            RecvPoll::Off => false,
            RecvPoll::For(budget) => budget >= Duration::from_micros(2),
            RecvPoll::Forever => true,
        }
    }

    /// A spin has found something. One lucky hit does not undo many misses.
    #[inline(always)]
    pub fn hit(&mut self) {
        self.misses = self.misses.saturating_sub(1);
    }

    /// Pauses until a quick reply should have come, and starts the spin for that reply.
    #[inline(always)]
    pub fn expect_reply(&mut self) -> ReplySpin<'_> {
        (0..self.reply_delay).for_each(|step| _ = hint::black_box(step));
        ReplySpin { has_paused: self.reply_delay > 0, polls: 0, spinner: self }
    }

    /// Pauses before the first poll of a wait, in a stream that flows one way.
    pub fn give_head_start(&self) {
        let start = Instant::now();
        while start.elapsed() < HEAD_START * (1 << self.doublings) {
            hint::spin_loop();
        }
    }

    /// Says whether the first poll after a head start found something.
    #[inline(always)]
    pub fn adjust_head_start(&mut self, was_used: bool) {
        self.doublings = if was_used { (self.doublings + 1).min(MAX_DOUBLINGS) } else { 0 };
    }

    fn miss(&mut self) {
        self.misses = (self.misses + 1).min(FORGIVEN_MISSES + MAX_BACKOFF);
        self.sleeps_left = (1 << self.misses.saturating_sub(FORGIVEN_MISSES)) - 1;
    }
}

/// The spinning part of one wait. The default has no budget.
#[derive(Default)]
pub(crate) struct Spin {
    budget: Duration,
    rounds: u32,
}

impl Spin {
    #[inline(always)]
    pub fn has_budget(&self) -> bool {
        !self.budget.is_zero()
    }

    /// Counts a round that found nothing. True if it is time to read the clock.
    #[inline(always)]
    pub fn count_round(&mut self) -> bool {
        self.rounds = self.rounds.wrapping_add(1);
        self.rounds.is_multiple_of(ROUNDS_PER_CLOCK)
    }

    /// Ends the spin as a miss if `elapsed` has used up its budget, and says whether it did.
    #[inline(always)]
    pub fn expire(&mut self, elapsed: Duration, spinner: &mut Spinner) -> bool {
        let has_expired = elapsed >= self.budget;
        if has_expired {
            spinner.miss();
            self.budget = Duration::ZERO;
        }
        has_expired
    }
}

/// A spin for the reply to a write. It is too short to read the clock.
pub(crate) struct ReplySpin<'a> {
    spinner: &'a mut Spinner,
    has_paused: bool,
    polls: u32,
}

impl ReplySpin<'_> {
    /// Whether the caller has waited, so that a message found now has only just arrived.
    #[inline(always)]
    pub fn has_waited(&self) -> bool {
        self.has_paused || self.polls > 0
    }

    /// Polls until `has_arrived`. False if the reply is too slow for that.
    #[inline(always)]
    pub fn poll(&mut self, has_arrived: impl Fn() -> bool) -> bool {
        loop {
            self.polls += 1;
            if self.polls > POLLS_FOR_REPLY {
                self.spinner.reply_delay -= self.spinner.reply_delay.div_ceil(8);
                return false;
            }
            if has_arrived() {
                return true;
            }
            hint::spin_loop();
        }
    }

    /// The reply has come. True if that counts as a hit.
    #[inline(always)]
    pub fn succeed(self) -> bool {
        let (is_hit, delay) = (self.has_waited(), &mut self.spinner.reply_delay);
        *delay = match self.polls {
            0 => delay.saturating_sub(REPLY_DELAY_STEP),
            _ => (*delay + 2 * REPLY_DELAY_STEP).min(MAX_REPLY_DELAY),
        };
        if is_hit {
            self.spinner.hit();
        }
        is_hit
    }
}

thread_local! {
    static SPINNER: Cell<Spinner> =
        const { Cell::new(Spinner { misses: 0, sleeps_left: 0, doublings: 0, reply_delay: 0 }) };
}

fn with_spinner<T>(access: impl FnOnce(&mut Spinner) -> T) -> T {
    let mut spinner = SPINNER.get();
    let result = access(&mut spinner);
    SPINNER.set(spinner);
    result
}

/// A spin that draws on the thread's history, for a wait that belongs to no single connection.
#[derive(Default)]
pub struct ThreadSpin {
    spin: Option<Spin>,
    stopwatch: Stopwatch,
    gave_head_start: bool,
}

impl ThreadSpin {
    /// Pauses before the next poll. False once it is time to sleep, or `deadline` has passed.
    /// `count_wait` counts this wait, and gives the thread's earlier ones since it last sent.
    #[inline]
    pub fn pause(
        &mut self,
        setting: RecvPoll,
        deadline: &mut Deadline,
        count_wait: impl FnOnce() -> u32,
    ) -> bool {
        let spin = self.spin.get_or_insert_with(|| with_spinner(|it| it.start(setting, None)));
        if !spin.has_budget() {
            return false;
        }
        if spin.rounds == 0 {
            self.gave_head_start = count_wait() >= STREAMING_AFTER;
            if self.gave_head_start {
                SPINNER.get().give_head_start();
            }
        }
        if spin.count_round()
            && !with_spinner(|spinner| spin.expire(self.stopwatch.elapsed(), spinner))
            && deadline.has_passed()
        {
            *spin = Spin::default();
        }
        hint::spin_loop();
        spin.has_budget()
    }

    /// The wait has ended well. The next `pause` starts a new spin.
    #[inline]
    pub fn succeed(&mut self) {
        let Some(spin) = &self.spin else { return };
        if spin.has_budget() {
            with_spinner(|spinner| {
                spinner.hit();
                spinner.adjust_head_start(self.gave_head_start && spin.rounds == 1);
            });
        }
        *self = Self::default();
    }
}

/// The time since it was first read. A short wait never reads it, and so never reads the clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stopwatch(Option<Instant>);

impl Stopwatch {
    pub fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        now - *self.0.get_or_insert(now)
    }
}

/// A timeout that starts to run when it is first read.
#[derive(Clone, Copy)]
pub struct Deadline {
    timeout: Option<Duration>,
    stopwatch: Stopwatch,
}

impl Deadline {
    /// With `None`, it never passes.
    #[inline]
    pub fn after(timeout: Option<Duration>) -> Self {
        Self { timeout, stopwatch: Stopwatch::default() }
    }

    /// Whether the call must not wait at all.
    #[inline]
    pub fn is_immediate(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    /// Whether there is no timeout.
    #[inline]
    pub fn is_endless(&self) -> bool {
        self.timeout.is_none()
    }

    /// The time that is left, if there is a timeout.
    #[inline]
    pub fn left(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        Some(if timeout.is_zero() {
            timeout
        } else {
            timeout.saturating_sub(self.stopwatch.elapsed())
        })
    }

    /// As [`left`](Self::left), but `None` also if the call has not waited.
    pub fn left_if_started(&mut self) -> Option<Duration> {
        self.stopwatch.0.and_then(|_| self.left())
    }

    /// Whether no time is left.
    #[inline]
    pub fn has_passed(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }
}

/// Pins the calling thread to one CPU.
pub fn pin_to_core(cpu: usize) -> io::Result<()> {
    if cpu < libc::CPU_SETSIZE as usize
        && core_affinity::set_for_current(core_affinity::CoreId { id: cpu })
    {
        return Ok(());
    }
    let reason = format!("CPU {cpu} does not exist, or this process may not use it");
    Err(io::Error::new(io::ErrorKind::InvalidInput, reason))
}
