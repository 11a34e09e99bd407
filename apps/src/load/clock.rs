//! Time for the inner loops: a cheap clock, a latency histogram, and a schedule for pacing.

use std::time::Duration;

use hdrhistogram::Histogram;

use super::{Meter, TICK};

/// Nanoseconds since its creation, from the CPU's cycle counter where that is reliable.
pub struct Clock {
    source: quanta::Clock,
    origin: u64,
}

impl Clock {
    pub fn start() -> Self {
        let source = quanta::Clock::new();
        Self { origin: source.raw(), source }
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.source.delta_as_nanos(self.origin, self.source.raw())
    }
}

/// Round trips in nanoseconds, to three digits.
#[derive(Clone)]
pub struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        // Sized in advance, so that recording never allocates.
        let longest = crate::plan::MAX_DURATION.as_nanos() as u64;
        Self(Histogram::new_with_max(longest, 3).expect("these bounds are valid"))
    }
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, began: u64, ended: u64) {
        self.0.saturating_record(ended.saturating_sub(began));
    }
}

/// The times at which paced messages are meant to leave. Falling behind does not move them.
pub struct Schedule {
    origin: u64,
    interval: f64,
    released: u64,
}

impl Schedule {
    /// Below this many nanoseconds, a sleep would last several intervals.
    const SHORTEST_SLEEP: f64 = 50_000.0;

    pub fn new(clock: &Clock, seconds_between: f64) -> Self {
        Self { origin: clock.now(), interval: seconds_between * 1e9, released: 0 }
    }

    #[inline]
    pub fn due(&self) -> u64 {
        self.due_of(self.released)
    }

    #[inline]
    pub fn due_of(&self, index: u64) -> u64 {
        self.origin + (index as f64 * self.interval) as u64
    }

    pub fn released(&self) -> u64 {
        self.released
    }

    #[inline]
    pub fn advance(&mut self) {
        self.released += 1;
    }

    /// How long to sleep for the next message. A `punctual` caller spins at high rates, since
    /// oversleeping would count as latency; others catch up in batches.
    pub fn pause(&self, now: u64, punctual: bool) -> Duration {
        if punctual && self.interval < Self::SHORTEST_SLEEP {
            return Duration::ZERO;
        }
        Duration::from_nanos(self.due().saturating_sub(now)).min(TICK)
    }

    /// Waits for the next message to fall due, or for the test to stop. Returns the time.
    pub fn wait(&self, clock: &Clock, meter: &Meter, punctual: bool) -> u64 {
        loop {
            let now = clock.now();
            if now >= self.due() || meter.stopped() {
                return now;
            }
            std::thread::sleep(self.pause(now, punctual));
        }
    }
}
