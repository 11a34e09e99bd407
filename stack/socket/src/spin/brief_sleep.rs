//! A step between a poller's spin and its sleep, for a wait on one `shm` stream.
//!
//! To sleep among descriptors takes a byte on the event socket, and two more system calls to find
//! and drain it. The stream's futex takes one call at each end. But nothing else can end that sleep,
//! so it has a limit, and is tried less and less often unless such sleeps are short.

use std::cell::Cell;
use std::time::{Duration, Instant};

use sdp_fabric::{Armed, Waiter};

use super::tries::Tries;

/// It is longer than the kernel's tick. A shorter one would reprogram the timer hardware for each
/// sleep, which in a virtual machine costs more than half of what the futex saves.
const LIMIT: Duration = Duration::from_millis(5);

/// A longer sleep counts as a miss, since it has hidden other events for that long.
const SHORT: Duration = Duration::from_millis(1);

thread_local! {
    static TRIES: Cell<Tries<4, 12>> = const { Cell::new(Tries::NEW) };
}

fn with_tries<T>(access: impl FnOnce(&mut Tries<4, 12>) -> T) -> T {
    let mut tries = TRIES.get();
    let result = access(&mut tries);
    TRIES.set(tries);
    result
}

/// A sleep that the peer's next message ends.
#[derive(Clone)]
pub struct BriefSleep(Waiter, Armed);

impl BriefSleep {
    /// Asks the peer for a wake-up, if such a sleep is due.
    pub(crate) fn prepare(waiter: &Waiter, is_at_rest: impl FnOnce() -> bool) -> Option<Self> {
        (with_tries(Tries::take) && is_at_rest()).then(|| Self(waiter.clone(), waiter.arm(false)))
    }

    /// Ends the sleep of this one's clone, even if that has yet to begin.
    pub fn wake(self) {
        self.0.wake();
    }

    /// A signal ends it too.
    pub fn sleep(self, timeout: Option<Duration>) {
        let start = Instant::now();
        let _ = self.0.sleep(self.1, Some(timeout.map_or(LIMIT, |timeout| timeout.min(LIMIT))));
        with_tries(if start.elapsed() < SHORT { Tries::hit } else { Tries::miss });
    }
}
