//! Readiness for callers that wait on many sockets at once.
//!
//! While any waker is waiting, the queue pair is armed or its doorbell has rung. Whoever answers
//! the doorbell takes in the news, wakes the wakers that it concerns, and arms again for the rest.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::task::Waker;

use super::{Connection, Inner};
use crate::Readiness;
use crate::background::Watch;
use crate::engine::{Engine, Fast};
use crate::readiness::ARRIVAL;

impl Inner {
    pub(super) fn doorbell(&mut self) -> Option<RawFd> {
        Some(self.open()?.link().event_fd()?.as_raw_fd())
    }

    fn arrivals(&mut self) -> u64 {
        self.open().map_or(0, |engine| engine.arrivals())
    }

    pub(super) fn wake_wakers(&mut self) {
        let (mut news, arrivals) = (self.readiness(), self.arrivals());
        news.set(ARRIVAL, std::mem::replace(&mut self.arrivals_seen, arrivals) != arrivals);
        // A `mio` registration goes on waiting for its other direction.
        let met = if self.mio.is_some() { news } else { Readiness::all() | ARRIVAL };
        self.wakers.wake(news, met);
    }
}

impl Connection {
    #[inline]
    pub fn poll_ready(&self, interest: Readiness) -> Readiness {
        let Ok(mut inner) = self.lock() else { return Readiness::all() };
        if interest == Readiness::READ && inner.is_unwatched() {
            match inner.open().map(Engine::poll_fast) {
                Some(Fast::Done { .. }) => return interest,
                Some(Fast::Empty) => return Readiness::empty(),
                _ => {}
            }
        }
        if let Some(engine) = inner.open() {
            engine.progress_towards(interest);
        }
        let ready = inner.readiness();
        self.finish_call(&mut inner);
        ready
    }

    pub fn arm(&self, interest: Readiness, waker: &Waker) -> Readiness {
        let Ok(mut inner) = self.lock() else { return Readiness::all() };
        let ready = self.arm_waker(&mut inner, interest, waker);
        if ready.intersects(interest) {
            inner.wakers.remove(interest, waker);
        }
        self.finish_call(&mut inner);
        ready
    }

    pub fn arrivals(&self, waker: Option<&Waker>) -> u64 {
        let Ok(mut inner) = self.lock() else { return 0 };
        if let Some(waker) = waker {
            inner.wake_wakers();
            self.arm_waker(&mut inner, ARRIVAL, waker);
        } else if let Some(engine) = inner.open() {
            engine.progress();
        }
        self.finish_call(&mut inner);
        inner.arrivals()
    }

    pub(super) fn arm_waker(
        &self,
        inner: &mut Inner,
        interest: Readiness,
        waker: &Waker,
    ) -> Readiness {
        inner.wakers.add(interest, waker);
        if interest.contains(Readiness::WRITE) {
            // Notes a lack of credits, so that arming asks for them.
            inner.readiness();
        }
        self.arm_doorbell(inner);
        inner.readiness()
    }

    pub fn disarm(&self, waker: &Waker) {
        if let Ok(mut inner) = self.lock() {
            inner.wakers.remove(Readiness::all() | ARRIVAL, waker);
        }
    }

    pub fn claim_event_fd(&self) -> io::Result<Option<RawFd>> {
        let mut inner = self.lock()?;
        let doorbell = inner.doorbell();
        if doorbell.is_some() {
            self.watch_doorbell(&mut inner, Some(Watch::PatientDoorbell))?;
            inner.care.claims += 1;
        }
        Ok(doorbell)
    }

    pub fn release_event_fd(&self) {
        let Ok(mut inner) = self.lock() else { return };
        inner.care.claims = inner.care.claims.saturating_sub(1);
        // A claim may outlive its stream, whose close has settled who watches the descriptor.
        if inner.care.claims == 0 && !inner.care.released {
            let _ = self.watch_doorbell(&mut inner, Some(Watch::Doorbell));
        }
    }

    pub fn drain_event_fd(&self, hung_up: bool) {
        let Ok(mut inner) = self.lock() else { return };
        self.background.note_answer();
        self.answer(&mut inner, hung_up);
        if !inner.wakers.is_empty() {
            self.arm_doorbell(&mut inner);
            self.wake_everyone_if_changed(&mut inner);
        }
        self.finish_call(&mut inner);
    }

    fn answer(&self, inner: &mut Inner, hung_up: bool) {
        self.drain_doorbell(inner, hung_up);
        let is_reading = inner.wakers.wanted().contains(Readiness::READ);
        if let Some(engine) = inner.open() {
            // If nobody wants to read, the ring may be from a peer that is stalled.
            if is_reading { engine.progress() } else { engine.spill_receive_buffers() }
        }
        self.wake_everyone_if_changed(inner);
    }

    pub(super) fn drain_doorbell(&self, inner: &mut Inner, with_lifeline: bool) {
        let Some(engine) = inner.open() else { return };
        if with_lifeline {
            engine.link().drain_cm_events();
        }
        engine.link().drain_event_fd();
        inner.care.armed = false;
        // They went to sleep on a ring that is now gone.
        if !inner.alarms.is_empty() {
            self.wake_threads(inner);
        }
    }
}
