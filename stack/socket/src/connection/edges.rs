//! The edges that a `mio` registration expects.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Waker;

use super::{Connection, EventClaim, Inner, Stage};
use crate::Readiness;
use crate::background::Watch;

impl Inner {
    fn present_or_future_doorbell(&mut self) -> Option<RawFd> {
        match &self.stage {
            Stage::Connecting(dial) => dial.future_doorbell(),
            _ => self.doorbell(),
        }
    }
}

impl Connection {
    /// Runs `action` if there is a doorbell. A failing handshake cannot close it meanwhile.
    pub fn with_doorbell(&self, action: impl FnOnce(RawFd) -> io::Result<()>) -> io::Result<()> {
        let mut inner = self.lock()?;
        inner.present_or_future_doorbell().map_or(Ok(()), action)
    }

    /// Has `register` listen to the doorbell, if there is one. Returns the claim that this makes.
    pub fn claim_for_mio(
        self: &Arc<Self>,
        register: impl FnOnce(RawFd) -> io::Result<()>,
    ) -> io::Result<Option<EventClaim>> {
        let mut inner = self.lock()?;
        let Some(doorbell) = inner.present_or_future_doorbell() else { return Ok(None) };
        register(doorbell)?;
        inner.care.claims += 1;
        Ok(Some(EventClaim::new(self.clone(), doorbell)))
    }

    /// Starts, changes or ends a registration. What is ready now is signalled.
    pub fn set_mio(&self, registration: Option<(Readiness, Waker)>) -> io::Result<()> {
        let mut inner = self.lock()?;
        if let Some((_, before)) = inner.mio.take() {
            inner.wakers.remove(Readiness::all(), &before);
        }
        inner.mio = registration.clone();
        if let Some((interest, waker)) = &registration {
            self.await_edge(&mut inner, *interest, waker);
        }
        self.finish_call(&mut inner);
        Ok(())
    }

    /// The poller expects an event when a direction that a call has exhausted becomes ready again.
    /// A caller who `fell_short` takes it to be exhausted, so if it is ready the event is due now.
    #[inline(never)]
    pub(super) fn rearm_mio(&self, inner: &mut Inner, direction: Readiness, fell_short: bool) {
        let Some((interest, waker)) = inner.mio.clone() else { return };
        if !interest.contains(direction) {
            return;
        }
        inner.wakers.remove(direction, &waker);
        if inner.readiness().intersects(direction) {
            if fell_short {
                waker.wake();
            }
            return;
        }
        let has_rung = !inner.open().is_some_and(|engine| engine.link().is_still_armed());
        if inner.care.armed && has_rung {
            self.background.note_answer();
            self.drain_doorbell(inner, false);
        }
        self.await_edge(inner, direction, &waker);
    }

    fn await_edge(&self, inner: &mut Inner, interest: Readiness, waker: &Waker) {
        self.arm_waker(inner, interest, waker);
        self.wake_everyone_if_changed(inner);
        // If either fails the doorbell stays in the other set, and is still answered.
        if inner.wakers.wanted().contains(Readiness::WRITE) {
            // A ring shows as "readable". Only the background thread can turn it into "writable".
            let _ = self.watch_doorbell(inner, Some(Watch::Doorbell));
        } else if inner.care.claims > 0 {
            let _ = self.watch_doorbell(inner, Some(Watch::PatientDoorbell));
        }
    }
}
