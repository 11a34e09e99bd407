//! How long to spin before sleeping.

use std::io;
use std::time::{Duration, Instant};

use crate::RecvPoll;

/// Longer than it takes to wake a peer, or two sleeping ends could never get back to spinning.
const ADAPTIVE_BUDGET: Duration = Duration::from_micros(60);

/// A lone miss is an interrupt or a preemption.
const FORGIVEN_MISSES: u32 = 2;

/// With 256 sleeps between tries, spins that always miss add a fraction of a microsecond to each.
const MAX_BACKOFF: u32 = 8;

/// Each look at a line that the peer is about to write costs the peer a cache miss. So in a stream
/// the faster end gives the other a head start, and they work in batches. It doubles, up to 4 us,
/// only while messages come faster than that, so a sparse stream is not delayed.
const HEAD_START: Duration = Duration::from_nanos(500);
const MAX_DOUBLINGS: u32 = 3;

/// A look that comes before the reply takes its line from the peer, who must then take it back: three
/// transfers between the caches instead of one. So the first look is timed to come just after the
/// reply, two times in three. This many steps are some hundreds of nanoseconds.
const MAX_REPLY_DELAY: u32 = 1500;
const REPLY_DELAY_STEP: u32 = 4;

/// Decides how long to spin, from how recent spins ended. A peer on the same core never answers
/// during a spin, so that case needs no test of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spinner {
    misses: u32,
    sleeps_left: u32,
    /// How often the head start has been doubled.
    doublings: u32,
    /// Idle steps before the first look for a reply.
    reply_delay: u32,
}

impl Spinner {
    /// The budget for a wait that starts now.
    #[inline(always)]
    pub fn budget(&mut self, setting: RecvPoll) -> Duration {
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
    pub(crate) fn would_spin(&self, setting: RecvPoll) -> bool {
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

    /// Waits until a quick reply should have come. False if replies have not been quick.
    #[inline(always)]
    pub(crate) fn wait_for_reply(&self) -> bool {
        (0..self.reply_delay).for_each(|step| _ = std::hint::black_box(step));
        self.reply_delay > 0
    }

    #[inline(always)]
    pub(crate) fn reply_came(&mut self, by_first_look: bool) {
        self.reply_delay = match by_first_look {
            true => self.reply_delay.saturating_sub(REPLY_DELAY_STEP),
            false => (self.reply_delay + 2 * REPLY_DELAY_STEP).min(MAX_REPLY_DELAY),
        };
    }

    pub(crate) fn reply_is_slow(&mut self) {
        self.reply_delay -= self.reply_delay.div_ceil(8);
    }

    /// Pauses before the first look of a wait, in a stream that flows one way.
    pub fn give_head_start(&self) {
        let start = Instant::now();
        while start.elapsed() < HEAD_START * (1 << self.doublings) {
            std::hint::spin_loop();
        }
    }

    /// Says whether the first look after a head start found something.
    #[inline(always)]
    pub fn adjust_head_start(&mut self, was_used: bool) {
        self.doublings = if was_used { (self.doublings + 1).min(MAX_DOUBLINGS) } else { 0 };
    }

    /// A spin has run out.
    pub fn miss(&mut self) {
        self.misses = (self.misses + 1).min(FORGIVEN_MISSES + MAX_BACKOFF);
        self.sleeps_left = (1 << self.misses.saturating_sub(FORGIVEN_MISSES)) - 1;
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
