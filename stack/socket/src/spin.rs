//! How long to spin before sleeping.

use std::io;
use std::time::Duration;

use crate::RecvPoll;

/// Longer than it takes to wake a peer, or two sleeping ends could never get back to spinning.
const ADAPTIVE_BUDGET: Duration = Duration::from_micros(60);

/// A lone miss is an interrupt or a preemption.
const FORGIVEN_MISSES: u32 = 2;

/// With 256 sleeps between tries, spins that always miss add a fraction of a microsecond to each.
const MAX_BACKOFF: u32 = 8;

/// Decides from how recent spins ended. A peer on the same core never answers during a spin, so
/// that case needs no test of its own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spinner {
    misses: u32,
    sleeps_left: u32,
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

    /// One lucky hit does not undo many misses.
    #[inline(always)]
    pub fn hit(&mut self) {
        self.misses = self.misses.saturating_sub(1);
    }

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
