//! The engine, the fabric and the background thread, as the notifier uses them.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use rustix::thread::futex;
use sdp_engine::{Engine, Readiness};

use super::{Connection, Guard, Inner, Stage};
use crate::notify::{Needs, Notifier, Port, SleepOn, Source, Watch};
use crate::{publish, runtime};

pub(super) struct ConnectionPort<'a> {
    connection: &'a Connection,
    stage: &'a mut Stage,
}

impl Inner {
    #[inline(always)]
    pub(super) fn notify_for<'a, T>(
        &'a mut self,
        connection: &'a Connection,
        event: impl FnOnce(&mut Notifier<Waker>, &mut ConnectionPort<'a>) -> T,
    ) -> T {
        event(&mut self.notifier, &mut ConnectionPort { connection, stage: &mut self.stage })
    }
}

impl Guard<'_> {
    /// Tells the notifier of an event, and lets it act.
    #[inline(always)]
    pub(super) fn notify<'a, T>(
        &'a mut self,
        event: impl FnOnce(&mut Notifier<Waker>, &mut ConnectionPort<'a>) -> T,
    ) -> T {
        let connection = self.connection();
        self.0.notify_for(connection, event)
    }

    /// Has the notifier take charge of an open connection.
    pub(super) fn open_notifier(&mut self) {
        let Some(engine) = self.stage.open() else { return };
        let source = match engine.link().event_fd().is_some() {
            false => Source::Elsewhere,
            true if engine.capabilities().explicit_notification => Source::Always,
            true => Source::WhileArmed,
        };
        self.notify(|notifier, port| notifier.open(port, source));
    }
}

impl ConnectionPort<'_> {
    /// A connection that is not open does nothing, and gives the default.
    #[inline(always)]
    fn engine<T: Default>(&mut self, call: impl FnOnce(&mut Engine) -> T) -> T {
        self.stage.open().map(call).unwrap_or_default()
    }
}

impl Port for ConnectionPort<'_> {
    type Waker = Waker;

    #[inline(always)]
    fn needs(&mut self) -> Needs {
        self.engine(|engine| Needs {
            owes: engine.owes(),
            wants_room: engine.wants_room(),
            is_over: engine.is_over(),
        })
    }

    fn readiness(&mut self) -> Readiness {
        match self.stage {
            Stage::Connecting(_) => Readiness::empty(),
            Stage::Open(engine) => engine.readiness(),
            Stage::Failed(Some(_)) => Readiness::all() - Readiness::URGENT,
            Stage::Failed(None) => Readiness::all() - Readiness::URGENT - Readiness::ERROR,
        }
    }

    fn arrivals(&mut self) -> u64 {
        self.engine(|engine| engine.arrivals())
    }

    #[inline(always)]
    fn take_changed(&mut self) -> bool {
        self.engine(Engine::take_changed)
    }

    fn poll(&mut self) {
        self.engine(Engine::progress);
    }

    fn poll_and_spill(&mut self) {
        self.engine(Engine::spill_receive_buffers);
    }

    fn arm(&mut self, room: bool) {
        self.engine(|engine| engine.link().arm(room));
    }

    fn is_still_armed(&mut self) -> bool {
        self.engine(|engine| engine.link().is_still_armed())
    }

    fn drain(&mut self) {
        self.engine(|engine| engine.link().drain_event_fd());
    }

    fn note_listener(&mut self) {
        self.connection.handle.note_listener();
    }

    fn notify_peer(&mut self, has_writer: bool) {
        self.engine(|engine| {
            if has_writer || engine.owes() || engine.protocol().sink.is_cancelling() {
                engine.notify_peer();
            }
        });
    }

    fn watch(&mut self, from: Option<Watch>, to: Option<Watch>) -> bool {
        let handle = &self.connection.handle;
        let Some(fd) = self.stage.open().and_then(|engine| engine.link().event_fd()) else {
            return true;
        };
        let is_watched = to.is_none_or(|to| handle.watch(fd, to).is_ok());
        if let Some(from) = from.filter(|_| is_watched) {
            handle.unwatch(fd, from);
        }
        is_watched
    }

    fn schedule(&mut self, delay: Duration) {
        self.connection.handle.schedule_in(delay);
    }

    fn now(&mut self) -> Duration {
        runtime::now()
    }

    fn tick(&mut self) -> Option<Duration> {
        self.engine(|engine| engine.tick(runtime::now()))
    }

    #[inline(always)]
    fn tick_needed_within(&mut self) -> Option<Duration> {
        let needed = self.stage.open()?.tick_needed_within();
        if publish::is_on() { needed.into_iter().chain([publish::INTERVAL]).min() } else { needed }
    }

    fn wake(&mut self, waker: &Waker) {
        waker.wake_by_ref();
    }

    fn wake_spinners(&mut self) {
        self.connection.version.fetch_add(1, Relaxed);
    }

    fn wake_futex(&mut self, on: SleepOn) {
        match self.connection.waiter.get() {
            Some(waiter) if on == SleepOn::Fabric => waiter.wake(),
            _ => _ = futex::wake(&self.connection.version, futex::Flags::PRIVATE, i32::MAX as u32),
        }
    }
}
