//! What the background thread does for a connection, and how calls ask for it.
//!
//! While calls keep coming they do the work, and the thread only looks in now and then. Once they
//! stop, it arms the queue pair and takes over. So a busy connection makes no system call for this.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::{Connection, Inner, Stage};
use crate::background::{Cause, Tended, Watch, try_lock};
use crate::engine::Engine;
use crate::publish::{self, Published};
use crate::{Readiness, SdpStream};

/// The pause between visits of medium urgency doubles, up to 40 ms, while each finds calls going on.
/// That is less than a peer's transfer waits for a reader anyway.
const MOST_DOUBLINGS: u32 = 2;

/// How soon a connection needs a visit.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    #[default]
    None,
    /// It has memory to give back, or counts to publish.
    Low,
    /// Its adapter would not tell anyone of a message.
    Medium,
    /// It has something to send.
    High,
}

impl Urgency {
    fn delay(self, doublings: u32) -> Option<Duration> {
        match self {
            Self::None => None,
            Self::Low => Some(Duration::from_millis(250)),
            Self::Medium => Some(Duration::from_millis(10 << doublings)),
            Self::High => Some(Duration::from_millis(2)),
        }
    }

    fn met_by(delay: Option<Duration>, doublings: u32) -> Self {
        let meets = |urgency: &Self| delay.is_some() && delay <= urgency.delay(doublings);
        [Self::High, Self::Medium, Self::Low].into_iter().find(meets).unwrap_or_default()
    }
}

#[derive(Default)]
pub(super) struct Care {
    /// The urgency that the next visit meets.
    promised: Urgency,
    calls_seen: u32,
    /// The visits in a row that have found calls going on, up to [`MOST_DOUBLINGS`].
    doublings: u32,
    /// A ring has been asked for, and not yet answered.
    pub armed: bool,
    /// An open connection's is unwatched only while a visit is near.
    pub doorbell: Option<Watch>,
    /// How many of the application's pollers listen to the doorbell.
    pub claims: u32,
    /// The application has dropped every handle.
    pub released: bool,
    pub published: Published,
}

impl Care {
    /// Whether a call has to ask for a visit, so that its counts are published.
    #[inline(always)]
    pub fn has_unnoticed_counts(&self) -> bool {
        publish::is_on() && self.promised == Urgency::None
    }

    pub fn is_visit_near(&self) -> bool {
        self.promised >= Urgency::Medium
    }

    /// Whether the background thread would hear of the next message.
    #[inline(always)]
    fn is_listening(&self) -> bool {
        self.armed && self.doorbell.is_some()
    }
}

impl Connection {
    /// A queue pair on an adapter is deaf unless it is armed. On `shm` a peer that needs an answer
    /// rings anyway, and a group is polled by its loop.
    #[inline(always)]
    fn must_stay_armed(&self) -> bool {
        self.waiter.get().is_none() && self.group.is_none()
    }

    #[inline(always)]
    fn urgency(&self, engine: &mut Engine, care: &Care) -> Urgency {
        if engine.owes() {
            Urgency::High
        } else if self.must_stay_armed() && !care.is_listening() && !engine.is_over() {
            Urgency::Medium
        } else if engine.tick_needed_within().is_some() || publish::is_on() {
            Urgency::Low
        } else {
            Urgency::None
        }
    }

    #[inline(always)]
    pub(super) fn request_care(&self, inner: &mut Inner) {
        if let Inner { stage: Stage::Open(engine), care, .. } = inner
            && let urgency = self.urgency(engine, care)
            && urgency > care.promised
        {
            self.promise_care(inner, urgency);
        }
    }

    #[cold]
    fn promise_care(&self, inner: &mut Inner, urgency: Urgency) {
        if urgency == Urgency::High && inner.open().is_some_and(|engine| engine.has_staged()) {
            // Accepted bytes must leave when their credits come, not when a timer fires.
            inner.care.calls_seen = inner.calls;
            self.take_over(inner);
        }
        inner.care.promised = urgency;
        self.background.visit_in(self.id, urgency.delay(0).unwrap_or_default());
    }

    /// Call after a change to the engine's timers.
    pub fn visit_now(&self) {
        self.background.visit_in(self.id, Duration::ZERO);
    }

    pub(super) fn arm_doorbell(&self, inner: &mut Inner) {
        if self.must_stay_armed() && inner.care.doorbell.is_none() {
            // If this fails the visits go on, and find the news a little later.
            let _ = self.watch_doorbell(inner, Some(Watch::PatientDoorbell));
        }
        let wants_write = inner.wakers.wanted().contains(Readiness::WRITE);
        let Some(engine) = inner.open() else { return };
        let room = wants_write || engine.wants_room();
        engine.link().arm(room);
        engine.progress();
        if !room && engine.wants_room() {
            engine.link().arm(true);
            engine.progress();
        }
        if wants_write || engine.owes() || engine.protocol().sink.is_cancelling() {
            engine.notify_peer();
        }
        inner.care.armed = true;
    }

    fn take_over(&self, inner: &mut Inner) {
        if inner.care.claims == 0 && inner.alarms.is_empty() {
            // If this fails the doorbell stays in the other set, and is answered a little later.
            let _ = self.watch_doorbell(inner, Some(Watch::Doorbell));
        }
        self.arm_doorbell(inner);
    }

    /// Runs the timers, and makes sure that the next thing to happen will be noticed.
    pub(super) fn look_after(&self, inner: &mut Inner) {
        let is_active = std::mem::replace(&mut inner.care.calls_seen, inner.calls) != inner.calls;
        let (released, is_awaited) = (inner.care.released, !inner.wakers.is_empty());
        let Some(engine) = inner.open() else { return };
        let now = self.background.started.elapsed();
        engine.tick(now);
        let needs_ear = engine.owes() || self.must_stay_armed();
        if !engine.is_over() && (is_awaited || released || (needs_ear && !is_active)) {
            self.take_over(inner);
        }
        self.wake_everyone_if_changed(inner);
        inner.report_progress();
        let Inner { stage: Stage::Open(engine), care, waiters, .. } = inner else { return };
        if released && engine.is_over() {
            return self.retire(inner);
        }
        care.doublings = if is_active { (care.doublings + 1).min(MOST_DOUBLINGS) } else { 0 };
        let mut urgency = self.urgency(engine, care);
        if self.must_stay_armed() && *waiters > 0 && !engine.has_staged() {
            // The waiting call hears every completion, and asks for a visit if it leaves work behind.
            urgency = urgency.min(Urgency::Medium);
        }
        let is_unheard = self.must_stay_armed() && care.doorbell.is_none() && !engine.is_over();
        let look_in =
            urgency.delay(care.doublings).filter(|_| is_unheard || is_active && !released);
        let next = engine.tick(now).into_iter().chain(look_in).min();
        care.promised = Urgency::met_by(next, care.doublings);
        if let Some(delay) = next {
            self.background.visit_in(self.id, delay);
        }
    }

    /// Room for a writer is news that the engine does not see.
    pub(super) fn wake_everyone_if_changed(&self, inner: &mut Inner) {
        self.spread_news(inner);
        if !inner.wakers.is_empty() {
            inner.wake_wakers();
        }
    }

    /// The background thread forgets the connection.
    pub(super) fn retire(&self, inner: &mut Inner) {
        inner.report_end();
        let _ = self.watch_doorbell(inner, None);
        if let Some(lifeline) = inner.open().and_then(|engine| engine.link().cm_event_fd()) {
            self.background.unwatch(lifeline, Watch::Lifeline);
        }
        self.background.remove(self.id);
    }

    /// The last handle is gone. What is still owed is sent in the background.
    pub fn release(&self) {
        let Ok(mut inner) = self.lock() else { return };
        (inner.care.released, inner.care.claims) = (true, 0);
        (inner.wakers, inner.mio) = Default::default();
        if self.leave_to_others(&mut inner) {
            return;
        }
        let resets = inner.options.linger == Some(Duration::ZERO);
        match &mut inner.stage {
            Stage::Open(engine) if resets => engine.abort(),
            Stage::Open(engine) => engine.abandon(),
            Stage::Connecting(_) => {
                return self.give_up(&mut inner, io::ErrorKind::ConnectionAborted.into());
            }
            Stage::Failed(_) => return,
        }
        tracing::debug!(local = ?inner.local, peer = ?inner.peer, "closed");
        self.look_after(&mut inner);
    }

    /// Ends a handshake that its listener no longer wants.
    pub fn refuse(&self) {
        let mut inner = self.enter();
        if let Stage::Connecting(_) = inner.stage {
            self.give_up(&mut inner, io::ErrorKind::ConnectionRefused.into());
        }
    }

    /// True once the process may end without losing what was written.
    pub fn finish_for_exit(&self) -> bool {
        // A thread that is connecting holds the lock, and the exiting one may if it is in a handler.
        let locked = (0..10_000).find_map(|_| {
            try_lock(&self.inner).or_else(|| {
                std::thread::sleep(Duration::from_micros(100));
                None
            })
        });
        let Some(mut inner) = locked else { return true };
        if !self.flushes_at_exit && !inner.care.released {
            return true;
        }
        if let Some(share) = &mut inner.share {
            share.leave();
            return true;
        }
        let resets = inner.options.linger == Some(Duration::ZERO);
        let Some(engine) = inner.open() else { return true };
        if resets && !engine.is_reset() {
            engine.abort();
        }
        engine.tick(self.background.started.elapsed());
        engine.finish_for_exit()
    }
}

impl Tended for Connection {
    fn tend(self: Arc<Self>, cause: Cause) {
        let mut inner = match try_lock(&self.inner) {
            Some(inner) => inner.into(),
            // Waiting would make the holder's unlock a system call, and it is doing the work anyway.
            None if cause == Cause::Timer && fastrand::u8(..8) > 0 => {
                return self
                    .background
                    .visit_in(self.id, Urgency::High.delay(0).unwrap_or_default());
            }
            None => self.enter(),
        };
        if inner.care.released && self.is_shared() {
            return;
        }
        if let Stage::Connecting(_) = inner.stage {
            let acceptor = self.advance_in_background(&mut inner);
            let is_open = inner.open().is_some();
            drop(inner);
            if let Some(acceptor) = acceptor {
                let stream = SdpStream::new(self.clone());
                match acceptor.upgrade() {
                    Some(acceptor) => acceptor.handshake_ended(stream, is_open),
                    None => stream.abort(),
                }
            }
            return;
        }
        if matches!(cause, Cause::Doorbell | Cause::Lifeline) {
            self.drain_doorbell(&mut inner, cause == Cause::Lifeline);
        }
        let Some(engine) = inner.open() else { return };
        if cause == Cause::Doorbell && engine.capabilities().explicit_notification {
            engine.spill_receive_buffers();
        } else {
            engine.progress();
        }
        self.look_after(&mut inner);
    }
}
