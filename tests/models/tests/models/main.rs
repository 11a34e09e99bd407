//! The stack's own lock-free code, with models of the kernel and of shared memory around it.
//!
//! Loom lets a load see any store that the language allows, so it finds what a processor with a weak
//! memory order could do. It reports a lost wake-up as a deadlock.

mod kernel;
mod keys;
mod mailbox;
mod mapping;
mod rings;
mod wake_ups;
mod withdrawals;

#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/fabric/src/shm/inbox.rs"]
mod inbox;
#[path = "../../../../stack/fabric/src/shm/key_slot.rs"]
mod key_slot;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/fabric/src/shm/layout.rs"]
mod layout;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/preload/src/upgrade/flags.rs"]
mod move_flags;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/fabric/src/shm/outbox.rs"]
mod outbox;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/socket/src/runtime/parker/flag.rs"]
mod park_flag;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/fabric/src/shm/wake.rs"]
mod wake;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

// What those files import from the rest of their crate.
use mapping as bulk;
use queue_pair::Peeked;
use sdp_fabric::{Arrival, Fault, HEAD_LEN, Head};

/// The fabric's own `Peeked` can be made only in its crate.
mod queue_pair {
    pub const PEEKED_LEN: usize = 16;

    pub struct Peeked {
        pub head: [u8; PEEKED_LEN],
        pub len: usize,
        pub place: (usize, usize),
    }
}

/// Checks every interleaving with up to this many preemptions, or as many as `LOOM_MAX_PREEMPTIONS`
/// says.
fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

/// Whether some interleaving reached a case, so that a model cannot pass by missing it.
struct Seen(AtomicBool);

impl Seen {
    const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    fn note(&self) {
        self.0.store(true, Relaxed);
    }

    fn ever(&self) -> bool {
        self.0.load(Relaxed)
    }
}
