//! An engine and its notifier under one lock, and what every call does on its way in and out.

mod background;
mod claim;
mod fork;
mod handshake;
mod polling;
mod port;
mod reporting;
mod share;
mod transfer;
mod wait;

use std::io;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use sdp_engine::{Engine, would_block};
use sdp_fabric::Waiter;

pub(crate) use background::Owner;
pub use claim::EventClaim;
pub(crate) use handshake::{AcceptQueue, Driver, Follower, LOOP_LEASE};
pub use reporting::publish_metrics;
pub(crate) use wait::Wait;

use crate::config::Config;
use crate::group::Group;
use crate::notify::Notifier;
use crate::publish::Published;
use crate::runtime::{Handle, lock};
use crate::settings::RecvPoll;
use crate::spin::{EventLoopSpin, Spinner};

pub(crate) struct Connection {
    inner: Mutex<Inner>,
    /// Changes when something happens that a waiting thread cannot see in the fabric. It is also the
    /// futex of the sleepers that have no descriptor to sleep on.
    version: AtomicU32,
    /// Where in the fabric's memory the next message is expected. It is only a hint.
    next_place: AtomicU32,
    /// The latest call was a read, and left payload behind. It saves a poller the lock.
    readable_hint: AtomicBool,
    /// The handshake has succeeded. Until then, a thread that connects may hold the lock for long.
    is_made: AtomicBool,
    /// Set once the connection is made, if its fabric can be watched without the lock.
    pub waiter: OnceLock<Waiter>,
    /// Claims made through the deprecated `claim_doorbell`. Every waker is taken to be theirs.
    pub unguarded_claims: AtomicU32,
    handle: Handle,
    is_inheritable: bool,
    flushes_at_exit: bool,
    is_unlisted: bool,
    may_get_experiments: bool,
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
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub nonblocking: bool,
    pub read_timeout: Option<Duration>,
    pub write_timeout: Option<Duration>,
    pub linger: Option<Duration>,
    pub recv_poll: RecvPoll,
    pub nodelay: bool,
    pub ttl: u8,
}

impl Options {
    fn resets_on_close(&self) -> bool {
        self.linger == Some(Duration::ZERO)
    }
}

pub(crate) struct Inner {
    /// Kept here so that a guard is two words, and stays in registers.
    this: Weak<Connection>,
    stage: Stage,
    notifier: Notifier<Waker>,
    /// Set once a fork has given the connection to another process too.
    share: Option<Box<share::Share>>,
    pub options: Options,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// Calls since the last one that wrote. Many mean that the peer is streaming.
    reads_in_a_row: u32,
    /// The thread that last wrote by the fast path.
    latest_writer: usize,
    /// The reader's and the writer's.
    spinners: [Spinner; 2],
    event_loop_spin: EventLoopSpin,
    published: Published,
}

impl Stage {
    #[inline(always)]
    fn open(&mut self) -> Option<&mut Engine> {
        if let Self::Open(engine) = self { Some(engine) } else { None }
    }
}

impl Inner {
    /// The engine, or the error that a read or a write gives without one.
    #[inline(always)]
    fn engine(&mut self) -> io::Result<&mut Engine> {
        match &mut self.stage {
            Stage::Open(engine) => Ok(engine),
            Stage::Connecting(_) => Err(would_block()),
            Stage::Failed(error) => Err(error.take().unwrap_or_else(not_connected)),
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

#[cold]
pub(crate) fn not_connected() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOTCONN)
}

impl Connection {
    fn new(
        handle: Handle,
        group: Option<Arc<Group>>,
        config: &Config,
        dial: handshake::Dial,
    ) -> Arc<Self> {
        let inner = |this| Inner {
            this,
            stage: Stage::Connecting(dial),
            notifier: Notifier::new(config.claim_timeout),
            share: None,
            options: Options { recv_poll: config.recv_poll, ttl: 64, ..Options::default() },
            local: None,
            peer: None,
            reads_in_a_row: 0,
            latest_writer: 0,
            spinners: Default::default(),
            event_loop_spin: EventLoopSpin::default(),
            published: Published::default(),
        };
        let this = Arc::new_cyclic(|this| Self {
            inner: Mutex::new(inner(this.clone())),
            version: 0.into(),
            next_place: 0.into(),
            readable_hint: false.into(),
            is_made: false.into(),
            waiter: OnceLock::new(),
            unguarded_claims: 0.into(),
            handle,
            is_inheritable: config.inheritable,
            flushes_at_exit: config.exit_flush,
            is_unlisted: config.is_unlisted,
            may_get_experiments: config.overrides.experimental == Some(true)
                || config.overrides.extension.is_some(),
            is_shared: false.into(),
            group,
        });
        this.handle.insert(this.clone());
        this
    }

    #[inline(always)]
    pub fn lock(&self) -> io::Result<Guard<'_>> {
        if self.handle.is_inherited() { self.adopt_after_fork() } else { Ok(self.enter()) }
    }

    /// As [`lock`](Self::lock), where this process is known to be using the connection.
    #[inline(always)]
    fn enter(&self) -> Guard<'_> {
        self.guard(lock(&self.inner))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, inner: MutexGuard<'a, Inner>) -> Guard<'a> {
        self.readable_hint.store(false, Relaxed);
        let mut guard = Guard(inner);
        if guard.share.is_some() {
            guard.0.begin_turn(self);
        }
        guard
    }

    /// Runs a call that never waits.
    pub fn call<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> io::Result<T> {
        let mut inner = self.lock()?;
        let outcome = inner.stage.open().map(call).ok_or_else(not_connected);
        inner.notify(Notifier::end_call);
        outcome
    }

    /// Call after a change to the engine's timers.
    pub fn tick_now(&self) {
        self.handle.schedule_in(Duration::ZERO);
    }
}

/// A connection's lock. If processes share the connection, it is also this process's turn.
pub(crate) struct Guard<'a>(MutexGuard<'a, Inner>);

impl<'a> Guard<'a> {
    #[inline(always)]
    fn connection(&self) -> &'a Connection {
        // SAFETY: `this` names the connection whose mutex the guard borrows for `'a`.
        unsafe { &*self.this.as_ptr() }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.share.is_some() {
            let connection = self.connection();
            self.0.end_turn(connection);
        }
    }
}

impl Deref for Guard<'_> {
    type Target = Inner;

    #[inline(always)]
    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Inner {
        &mut self.0
    }
}
