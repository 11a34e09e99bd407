//! How long to spin before sleeping.
//!
//! A [`Spinner`] remembers how earlier spins ended, and gives each new [`Spin`] its budget. The
//! caller does the polling and the sleeping.

mod brief_sleep;
mod deadline;
mod quota;
mod tries;
mod yields;

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, io, mem};

use crate::settings::RecvPoll;
pub use brief_sleep::BriefSleep;
pub use deadline::Deadline;
pub(crate) use deadline::Stopwatch;
use tries::Tries;
use yields::Yields;

/// Reads or waits in a row with nothing sent, after which the peer is taken to be streaming.
pub(crate) const STREAMING_AFTER: u32 = 4;

/// Short rounds of polling between two readings of the clock.
const ROUNDS_PER_CLOCK: u32 = 8;

/// Longer than it takes to wake a peer, or two sleeping ends could never get back to spinning.
const ADAPTIVE_BUDGET: Duration = Duration::from_micros(60);

/// A sleep costs about this much more for each further stream, to arm it and to drain its event.
const BUDGET_PER_STREAM: Duration = Duration::from_micros(1);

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

/// Decides how long to spin, from how recent spins ended.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spinner {
    /// With 256 waits between tries, spins that always miss add a fraction of a microsecond to each.
    spins: Tries<1, 8>,
    yields: yields::History,
    /// How often the head start has been doubled.
    doublings: u32,
    /// Idle steps before the first poll for a reply.
    reply_delay: u32,
}

impl Spinner {
    const NEW: Self =
        Self { spins: Tries::NEW, yields: yields::History::NEW, doublings: 0, reply_delay: 0 };

    /// The spin of a wait that starts now, and that would have to arm `streams` to sleep.
    #[inline(always)]
    pub fn start(&mut self, setting: RecvPoll, streams: usize) -> Spin {
        let budget = match setting {
            RecvPoll::Adaptive => return self.start_adaptive(streams.saturating_sub(1)),
            RecvPoll::Off => Duration::ZERO,
            RecvPoll::For(budget) => budget,
            RecvPoll::Forever => Duration::MAX,
        };
        Spin { budget, is_try: true, ..Spin::default() }
    }

    #[inline]
    fn start_adaptive(&mut self, more_streams: usize) -> Spin {
        if !quota::may_spin() {
            return Spin::default();
        }
        let is_try = self.spins.take();
        let for_one_stream = if is_try { ADAPTIVE_BUDGET } else { Duration::from_nanos(1) };
        Spin {
            budget: for_one_stream + BUDGET_PER_STREAM * more_streams as u32,
            is_adaptive: true,
            is_try,
            yields: self.yields.plan(is_try, more_streams),
            ..Spin::default()
        }
    }

    /// Whether the next budget covers a short spin.
    #[inline(always)]
    pub fn would_spin(&self, setting: RecvPoll) -> bool {
        match setting {
            RecvPoll::Adaptive => self.spins.is_due() && !self.yields.shares_core,
            RecvPoll::Off => false,
            RecvPoll::For(budget) => budget >= Duration::from_micros(2),
            RecvPoll::Forever => true,
        }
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
}

/// The spinning part of one wait. The default has no budget.
#[derive(Default)]
pub(crate) struct Spin {
    budget: Duration,
    rounds: u32,
    /// The first reading of the clock, and the latest.
    clock: Option<(Instant, Instant)>,
    /// It stops for a CPU quota.
    is_adaptive: bool,
    /// Its outcome is still to be counted as a hit or a miss.
    is_try: bool,
    yields: Yields,
}

impl Spin {
    #[inline(always)]
    pub fn has_budget(&self) -> bool {
        !self.budget.is_zero()
    }

    /// Whether polling is a waste until other threads have had the core.
    #[inline(always)]
    pub fn is_yield_due(&self) -> bool {
        self.yields.next.is_zero()
    }

    /// Counts a round that found nothing. True if it is time to read the clock.
    #[inline(always)]
    pub fn count_round(&mut self) -> bool {
        self.rounds = self.rounds.wrapping_add(1);
        self.rounds.is_multiple_of(ROUNDS_PER_CLOCK) || self.is_yield_due()
    }

    /// Lets other threads run if that is due, and ends the spin if it is time to sleep. The time that
    /// others take is no part of the budget. True if the spin has just become a miss.
    #[inline]
    pub fn expire(&mut self, now: Instant, spinner: &mut Spinner) -> bool {
        let elapsed = self.note_time(now);
        let is_spent = elapsed >= self.budget;
        let is_miss = is_spent && mem::take(&mut self.is_try);
        if is_miss {
            spinner.spins.miss();
        }
        if is_spent || elapsed >= self.yields.next {
            if let Some(away) = self.yields.make(now, elapsed, &mut spinner.yields) {
                self.budget += away;
            } else if is_spent || self.yields.are_used_up() {
                spinner.yields.note_end(&self.yields, false);
                self.budget = Duration::ZERO;
            }
        }
        is_miss
    }

    /// The spin has found something.
    #[inline(always)]
    pub fn succeed(&mut self, spinner: &mut Spinner) {
        spinner.yields.note_end(&self.yields, true);
        if self.is_try && !self.yields.has_handed_over {
            spinner.spins.hit();
        }
        if self.clock.is_some() {
            self.note_time(Instant::now());
        }
    }

    /// Returns the time since the first reading of the clock.
    fn note_time(&mut self, now: Instant) -> Duration {
        let (first, latest) = self.clock.get_or_insert((now, now));
        if self.is_adaptive {
            quota::note_gap(now - *latest, now);
        }
        *latest = now;
        now - *first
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
            self.spinner.spins.hit();
        }
        is_hit
    }
}

thread_local! {
    static SPINNER: Cell<Spinner> = const { Cell::new(Spinner::NEW) };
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
    gave_head_start: bool,
}

impl ThreadSpin {
    /// Pauses before the next poll. False once it is time to sleep, or `deadline` has passed.
    /// `count_wait` counts this wait, and gives the thread's earlier ones since it last sent.
    #[inline]
    pub fn pause(
        &mut self,
        setting: RecvPoll,
        streams: usize,
        deadline: &mut Deadline,
        count_wait: impl FnOnce() -> u32,
    ) -> bool {
        let spin = self.spin.get_or_insert_with(|| with_spinner(|it| it.start(setting, streams)));
        if !spin.has_budget() {
            return false;
        }
        if spin.rounds == 0 {
            self.gave_head_start = count_wait() >= STREAMING_AFTER;
            if self.gave_head_start {
                SPINNER.get().give_head_start();
            }
        }
        if spin.count_round() {
            with_spinner(|spinner| spin.expire(Instant::now(), spinner));
            if deadline.has_passed() {
                *spin = Spin::default();
            }
        }
        hint::spin_loop();
        spin.has_budget()
    }

    /// The wait has ended well. The next `pause` starts a new spin.
    #[inline]
    pub fn succeed(&mut self) {
        let Some(spin) = &mut self.spin else { return };
        if spin.has_budget() {
            with_spinner(|spinner| {
                spin.succeed(spinner);
                spinner.adjust_head_start(self.gave_head_start && spin.rounds == 1);
            });
        }
        *self = Self::default();
    }
}

/// The spin of a reader that returns to its event loop between two polls, as on tokio and mio. It is
/// always adaptive, so that an idle stream takes no CPU time.
#[derive(Default)]
pub(crate) struct EventLoopSpin(Option<Spin>);

impl EventLoopSpin {
    /// A poll has left nothing to read. False once the stream has to be armed.
    pub fn goes_on(&mut self, spinner: &mut Spinner) -> bool {
        // The thread has other work, which a yield for each stream would hold up.
        let start = || match spinner.start_adaptive(0) {
            spin if spin.is_try => Spin { yields: Yields::NONE, ..spin },
            _ => Spin::default(),
        };
        let spin = self.0.get_or_insert_with(start);
        // The budget runs from the first reading of the clock. So a loop with many streams makes
        // several rounds before it arms any, however long a round takes.
        if spin.has_budget() && spin.count_round() {
            spin.expire(Instant::now(), spinner);
        }
        spin.has_budget()
    }

    #[inline]
    pub fn succeed(&mut self, spinner: &mut Spinner) {
        if let Some(mut spin) = self.0.take().filter(Spin::has_budget) {
            spin.succeed(spinner);
        }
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
