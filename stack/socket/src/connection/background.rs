//! What the background thread does for a connection, up to its end.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sdp_engine::Engine;

use super::{Connection, Driver, Guard, Stage, Wait};
use crate::notify::{Event, Notifier, Watch};
use crate::runtime::{self, Cause, EventHandler, ForkStage, Held, diag, try_lock};

/// How soon a timer that found the connection locked tries again.
const LOCK_RETRY: Duration = Duration::from_millis(2);

/// The application's hold on a connection. Dropping it closes the connection in the background.
pub(crate) struct Owner(pub Arc<Connection>);

impl Owner {
    pub fn abort(self) {
        let _ = self.0.call(Engine::abort);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Self(connection) = self;
        if connection.handle.is_inherited() {
            return;
        }
        let linger = connection.enter().options.linger.filter(|_| !connection.is_shared());
        if linger.is_some_and(|time| !time.is_zero()) && connection.call(Engine::abandon).is_ok() {
            let _ = connection.block(Wait::Close(linger), Engine::poll_handed_over);
        }
        connection.enter().release();
    }
}

impl Guard<'_> {
    fn release(&mut self) {
        let resets = self.options.resets_on_close();
        let is_shared = self.share.is_some();
        self.notifier.release();
        match &mut self.stage {
            // The other processes go on with it.
            _ if is_shared => return self.retire(),
            Stage::Open(engine) if resets => engine.abort(),
            Stage::Open(engine) => engine.abandon(),
            Stage::Connecting(_) => return self.give_up(io::ErrorKind::ConnectionAborted.into()),
            Stage::Failed(_) => return,
        }
        tracing::debug!(local = ?self.local, peer = ?self.peer, "closed");
        self.handle_event(Cause::Reported);
    }

    /// The background thread forgets the connection.
    pub(super) fn retire(&mut self) {
        let handle = &self.connection().handle;
        self.report_end();
        self.notify(Notifier::close);
        if let Some(fd) = self.stage.open().and_then(|engine| engine.link().cm_event_fd()) {
            handle.unwatch(fd, Watch::Prompt);
        }
        handle.remove();
    }

    fn handle_event(&mut self, cause: Cause) {
        let Some(engine) = self.stage.open() else { return };
        let event = match cause {
            Cause::Timer => None,
            Cause::Reported => Some(Event::Reported),
            Cause::Readable(watch) => Some(Event::Readable(watch)),
            Cause::Control => {
                engine.link().drain_cm_events();
                Some(Event::Readable(Watch::Prompt))
            }
        };
        event.inspect(|&event| self.notify(|notifier, port| notifier.on_event(port, event)));
        let has_rescued = event.is_none() && self.notify(Notifier::on_timer);
        if has_rescued {
            self.count(|stats| &mut stats.timer_rescues);
        }
        if has_rescued || self.notifier.needs_batches(event) {
            self.connection().handle.note_batched_work();
        }
        self.report_progress();
        if self.notifier.is_released() && self.stage.open().is_some_and(|engine| engine.is_over()) {
            self.retire();
        }
    }
}

impl EventHandler for Connection {
    fn on_event(self: Arc<Self>, cause: Cause) {
        let mut inner = match try_lock(&self.inner) {
            Some(inner) => self.guard(inner),
            // Waiting would make the holder's unlock a system call. A timer can mostly come later.
            None if cause == Cause::Timer && fastrand::u8(..8) > 0 => {
                return self.handle.schedule_in(LOCK_RETRY);
            }
            None => self.enter(),
        };
        if !matches!(inner.stage, Stage::Connecting(_)) {
            return inner.handle_event(cause);
        }
        // A group's report of early data would let this connector overtake an earlier one.
        // The data waits in the queue pair for the first call.
        if cause != Cause::Reported {
            self.continue_handshake(inner, Driver::Background);
        }
    }

    fn on_device_change(self: Arc<Self>) {
        // A thread that is connecting holds the lock, and will look at the device by itself.
        if self.is_made.load(Relaxed) {
            self.on_event(Cause::Control);
        }
    }

    fn describe(&self) -> Option<diag::Socket> {
        if self.is_unlisted { None } else { self.diag_row() }
    }

    fn hold_for_fork(&self, stage: ForkStage) -> Option<Box<dyn Held + '_>> {
        if stage == ForkStage::Connections { Some(Box::new(self.prepare_fork()?)) } else { None }
    }

    fn forked(self: Arc<Self>) {
        self.forget_parent();
    }

    fn finish_for_exit(&self) -> bool {
        // A thread that is connecting holds the lock, and the exiting one may if it is in a handler.
        let locked = (0..10_000).find_map(|_| {
            try_lock(&self.inner).or_else(|| {
                std::thread::sleep(Duration::from_micros(100));
                None
            })
        });
        let Some(mut inner) = locked else { return true };
        if let Some(share) = &mut inner.share {
            share.set_polling(false);
            return true;
        }
        let is_flushed = self.flushes_at_exit || inner.notifier.is_released();
        let resets = inner.options.resets_on_close();
        let Some(engine) = inner.stage.open().filter(|_| is_flushed) else { return true };
        if resets && !engine.is_reset() {
            engine.abort();
        }
        engine.tick(runtime::now());
        engine.finish_for_exit()
    }
}
