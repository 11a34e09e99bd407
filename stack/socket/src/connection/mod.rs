//! An engine that threads share: its lock, and what every call does on its way in and out.

mod claim;
mod edges;
mod express;
mod handshake;
mod inherit;
mod reporting;
mod share;
mod tending;
mod wait;
mod watch;

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use sdp_fabric::Waiter;

pub use claim::EventClaim;
pub(crate) use share::Guard;
pub(crate) use wait::{Attempt, Wait};

use crate::background::{Watch, lock};
use crate::engine::{Engine, is_would_block, would_block};
use crate::fork::Home;
use crate::group::Group;
use crate::readiness::Wakers;
use crate::runtime::parker::Parker;
use crate::spin::Spinner;
use crate::{Readiness, RecvPoll, lifecycle};

pub(crate) struct Connection {
    inner: Mutex<Inner>,
    /// Changes when something happens that spinning threads cannot see in the fabric.
    version: AtomicU32,
    /// Where the next message was last expected on `shm`. It is only a hint.
    next_place: AtomicU32,
    /// The latest call was a read, and left payload behind. It saves a poller the lock.
    has_backlog: AtomicBool,
    /// The handshake has succeeded.
    made: AtomicBool,
    /// Set on `shm` once the connection is made.
    pub waiter: OnceLock<Waiter>,
    background: Home,
    pub id: usize,
    this: Weak<Self>,
    is_inheritable: bool,
    flushes_at_exit: bool,
    is_shared: AtomicBool,
    group: Option<Arc<Group>>,
}

#[allow(clippy::large_enum_variant, reason = "a box would add a load to every call")]
enum Stage {
    Connecting(handshake::Dial),
    Open(Engine),
    /// With the reason, until a call has reported it.
    Failed(Option<io::Error>),
}

/// What the `set_` methods of a stream set.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub nonblocking: bool,
    pub read_timeout: Option<Duration>,
    pub write_timeout: Option<Duration>,
    pub linger: Option<Duration>,
    pub recv_poll: RecvPoll,
    pub nodelay: bool,
    pub ttl: u8,
}

pub(crate) struct Inner {
    stage: Stage,
    /// Set once a fork has given the connection to another process too.
    share: Option<Box<share::Share>>,
    pub options: Options,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// Lets the background thread see whether the application is active.
    calls: u32,
    /// Calls since the last one that wrote. Many mean that the peer is streaming.
    reads_in_a_row: u32,
    /// The thread that last wrote by the short path.
    latest_writer: usize,
    spinners: [Spinner; 2],
    /// Threads that are spinning or asleep, and those of them that are asleep.
    waiters: u32,
    sleepers: u32,
    /// On `verbs`, a descriptor that wakes each sleeper.
    alarms: Vec<Arc<Parker>>,
    wakers: Wakers,
    /// The count of arrivals that those wakers know of.
    arrivals_seen: u64,
    /// The interest of a `mio` registration, and the waker that stands for it.
    mio: Option<(Readiness, Waker)>,
    care: tending::Care,
}

impl Inner {
    #[inline(always)]
    pub fn engine(&mut self) -> io::Result<&mut Engine> {
        match &mut self.stage {
            Stage::Open(engine) => Ok(engine),
            Stage::Connecting(_) => Err(would_block()),
            Stage::Failed(error) => Err(error.take().unwrap_or_else(not_connected)),
        }
    }

    #[inline(always)]
    pub fn open(&mut self) -> Option<&mut Engine> {
        match &mut self.stage {
            Stage::Open(engine) => Some(engine),
            _ => None,
        }
    }
}

#[cold]
pub(crate) fn not_connected() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOTCONN)
}

impl Connection {
    #[inline(always)]
    pub fn lock(&self) -> io::Result<Guard<'_>> {
        if !lifecycle::is_current(&self.background) {
            return self.take_up();
        }
        Ok(self.enter())
    }

    /// As [`lock`](Self::lock), where this process is known to be using the connection.
    #[inline(always)]
    fn enter(&self) -> Guard<'_> {
        let inner = lock(&self.inner);
        self.has_backlog.store(false, Relaxed);
        inner.into()
    }

    /// Runs a call that never waits.
    pub fn call<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> io::Result<T> {
        let mut inner = self.lock()?;
        let outcome = inner.open().map(call).ok_or_else(not_connected);
        self.finish_call(&mut inner);
        outcome
    }

    /// Repeats `call` until it gives something other than `WouldBlock`, as the options allow.
    #[inline(always)]
    pub fn block<T>(
        &self,
        wait: Wait,
        call: impl FnMut(&mut Engine, Attempt) -> io::Result<T>,
    ) -> io::Result<T> {
        self.block_to_fill(wait, |_| false, call)
    }

    /// As [`block`](Self::block), for a call whose result can tell its caller that nothing is left.
    #[inline(always)]
    pub fn block_to_fill<T>(
        &self,
        wait: Wait,
        is_short: impl FnOnce(&T) -> bool,
        mut call: impl FnMut(&mut Engine, Attempt) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut inner = self.lock()?;
        let attempt = Attempt {
            may_block: !inner.options.nonblocking || wait.is_committed(),
            expects_one: false,
        };
        let mut outcome = inner.engine().and_then(|engine| call(engine, attempt));
        if is_would_block(&outcome) && attempt.may_block {
            (inner, outcome) = self.wait(inner, wait, call);
        }
        inner.reads_in_a_row =
            if wait.is_read() { inner.reads_in_a_row.saturating_add(1) } else { 0 };
        if inner.mio.is_some() {
            let fell_short = is_would_block(&outcome) || outcome.as_ref().is_ok_and(is_short);
            self.rearm_mio(&mut inner, wait.interest(), fell_short);
        }
        self.finish_call(&mut inner);
        outcome
    }

    #[inline(always)]
    fn finish_call(&self, inner: &mut Inner) {
        inner.calls = inner.calls.wrapping_add(1);
        self.request_care(inner);
        self.spread_news(inner);
    }

    /// Call before unlocking: what this thread took from the fabric, others may be waiting for.
    #[inline(always)]
    fn spread_news(&self, inner: &mut Inner) {
        let changed = inner.open().is_some_and(Engine::take_changed);
        if changed && (inner.waiters > 0 || !inner.wakers.is_empty()) {
            self.wake_everyone(inner);
        }
    }

    #[inline(never)]
    fn wake_everyone(&self, inner: &mut Inner) {
        self.wake_threads(inner);
        if !inner.wakers.is_empty() {
            inner.wake_wakers();
        }
    }

    /// Moves the doorbell between the background thread's two sets.
    fn watch_doorbell(&self, inner: &mut Inner, how: Option<Watch>) -> io::Result<()> {
        let Inner { stage: Stage::Open(engine), care, .. } = inner else { return Ok(()) };
        if let Some(doorbell) = engine.link().event_fd()
            && care.doorbell != how
        {
            if let Some(how) = how {
                self.background.watch(self.id, doorbell, how)?;
            }
            if let Some(before) = std::mem::replace(&mut care.doorbell, how) {
                self.background.unwatch(doorbell, before);
            }
        }
        Ok(())
    }
}

impl Inner {
    fn readiness(&mut self) -> Readiness {
        match &mut self.stage {
            Stage::Connecting(_) => Readiness::empty(),
            Stage::Open(engine) => engine.readiness(),
            Stage::Failed(Some(_)) => Readiness::all() - Readiness::URGENT,
            Stage::Failed(None) => Readiness::all() - Readiness::URGENT - Readiness::ERROR,
        }
    }

    pub fn take_error(&mut self) -> Option<io::Error> {
        match &mut self.stage {
            Stage::Connecting(_) => None,
            Stage::Open(engine) => engine.take_error(),
            Stage::Failed(error) => error.take(),
        }
    }
}
