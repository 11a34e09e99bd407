//! What follows from the notifier's facts: the arming, the listener, the lease and the wake-ups.

use std::mem;
use std::time::Duration;

use sdp_engine::Readiness;

use super::{
    ARRIVAL, Armed, Edge, Identity, Lease, Needs, Notifier, Port, Sleep, SleepOn, Source, Watch,
};

/// How long a lease lasts at first. Each review preempts a caller on the same core, so the time
/// doubles while calls go on, up to 40 ms. That is less than a peer's transfer waits for a reader.
const LEASE_TIME: Duration = Duration::from_millis(10);

/// The exhaustive check lets the timer fire at any moment, so longer leases would only add states.
const MAX_RENEWALS: u32 = if cfg!(loom) { 0 } else { 2 };

/// How soon to try again after the kernel has refused to watch the event descriptor.
const WATCH_RETRY: Duration = Duration::from_millis(10);

impl<W: Identity> Notifier<W> {
    /// Wakes whoever is due, and makes sure that someone will hear of the next event that matters.
    #[inline(always)]
    pub(super) fn settle(&mut self, port: &mut impl Port<Waker = W>) -> Needs {
        self.settle_for(port, None)
    }

    /// As [`settle`](Self::settle), as if the calling thread had begun the sleep `next`.
    #[inline(never)]
    pub(super) fn settle_for(
        &mut self,
        port: &mut impl Port<Waker = W>,
        next: Option<Sleep>,
    ) -> Needs {
        self.wake_if_changed(port);
        if self.undrained_since.is_some() && !self.has_listener(next) {
            // The background thread has left this event to a listener who is gone.
            self.take_event(port, true);
        }
        let mut needs = port.needs();
        let (mut armed, mut watch) = self.wanted(needs, next);
        while armed > self.armed {
            self.armed = armed;
            port.arm(armed == Armed::ForMessageOrRoom);
            // What came before the arming gives no event.
            port.poll();
            self.wake_if_changed(port);
            self.wake_wakers_for_room(port);
            needs = port.needs();
            (armed, watch) = self.wanted(needs, next);
        }
        if armed != Armed::No {
            port.notify_peer(self.wakers.want(Readiness::WRITE));
        }
        self.set_watch(port, watch);
        self.is_at_rest = !(needs.owes
            || self.is_released
            || self.has_pollers()
            || self.sleeps(next).any(|sleep| sleep.on != SleepOn::Fabric));
        needs
    }

    #[inline(always)]
    pub(super) fn is_still_at_rest(&self, port: &mut impl Port<Waker = W>) -> bool {
        self.is_at_rest && !self.has_pollers() && !port.needs().owes
    }

    /// Settling rules this out. The timer checks, so that a fault here is counted and not hidden.
    pub(super) fn has_unarmed_waiter(&self, needs: Needs) -> bool {
        (self.has_descriptor_sleeper() || !self.wakers.is_empty())
            && self.armed == Armed::No
            && self.wanted(needs, None).0 != Armed::No
    }

    /// How the queue pair must be armed, and how the background thread must watch it.
    fn wanted(&self, needs: Needs, next: Option<Sleep>) -> (Armed, Option<Watch>) {
        if self.source == Source::Elsewhere || needs.is_over {
            return (Armed::No, self.watch);
        }
        let sleeps_on = |on| self.sleeps(next).any(|sleep| sleep.on == on);
        let (is_leased, has_wakers) = (self.lease != Lease::None, !self.wakers.is_empty());
        let must_stay_armed = self.source == Source::WhileArmed;

        // A thread in a call does what is owed. The lease ends if a signal handler holds it up.
        let has_polling_thread =
            self.spinners > 0 || self.sleeps(next).any(|sleep| sleep.for_room || !needs.wants_room);
        let has_unattended_work = needs.owes && !(has_polling_thread && is_leased);
        let needs_background = self.is_released
            || sleeps_on(SleepOn::Futex)
            || (has_wakers && !self.has_claimed_wakers());

        let needs_event = needs_background
            || has_wakers
            || sleeps_on(SleepOn::EventFd)
            || has_unattended_work
            || (must_stay_armed && !is_leased);
        let needs_room = || {
            needs.wants_room
                || self.wakers.want(Readiness::WRITE)
                || self.sleeps(next).any(|sleep| sleep.for_room && sleep.on != SleepOn::Fabric)
        };
        let armed = match needs_event {
            false => Armed::No,
            true if needs_room() => Armed::ForMessageOrRoom,
            true => Armed::ForMessage,
        };

        let is_streaming = self.lease == Lease::Streaming;
        let watch = if needs_background
            || (has_unattended_work && !self.has_listener(next) && !is_streaming)
        {
            Some(Watch::Prompt)
        } else if self.claims > 0 || is_streaming || (sleeps_on(SleepOn::EventFd) && !is_leased) {
            Some(Watch::Batched)
        } else if must_stay_armed && is_leased {
            // In a run of short sleeps, each event should wake one thread.
            None
        } else {
            Some(Watch::Prompt)
        };
        (armed, watch)
    }

    fn sleeps(&self, next: Option<Sleep>) -> impl Iterator<Item = Sleep> {
        self.sleepers.iter().copied().chain(next)
    }

    /// Whether a sleeper depends on the event descriptor, directly or through the background thread.
    pub(super) fn has_descriptor_sleeper(&self) -> bool {
        self.sleepers.iter().any(|sleep| sleep.on != SleepOn::Fabric)
    }

    /// Whether a poller will drain the event descriptor for every waker. An edge-triggered poller
    /// takes each event for "readable", so it serves nobody but its own reader.
    fn has_claimed_wakers(&self) -> bool {
        let serves_all =
            |edge: &Edge<W>| edge.has_claim && self.wakers.is_only(Readiness::READ, &edge.waker);
        self.wakers.has_claimed() || self.edge.as_ref().is_some_and(serves_all)
    }

    /// Whether a thread or a poller of the application is waiting on the event descriptor.
    pub(super) fn has_listener(&self, next: Option<Sleep>) -> bool {
        self.sleeps(next).any(|sleep| sleep.on == SleepOn::EventFd) || self.has_claimed_wakers()
    }

    pub(super) fn set_watch(&mut self, port: &mut impl Port<Waker = W>, watch: Option<Watch>) {
        self.has_watch_failed = watch != self.watch && !port.watch(self.watch, watch);
        if self.has_watch_failed {
            self.set_timer(port, Some(WATCH_RETRY));
        } else {
            self.watch = watch;
        }
    }

    #[inline]
    pub(super) fn set_timer(&mut self, port: &mut impl Port<Waker = W>, delay: Option<Duration>) {
        if let Some(delay) = delay.filter(|&delay| !self.is_timer_due_within(delay)) {
            self.timer = Some(delay);
            port.schedule(delay);
        }
    }

    /// The time that a listener has left to drain an event which the background thread has seen.
    pub(super) fn undrained_left(&self, port: &mut impl Port<Waker = W>) -> Option<Duration> {
        let since = self.undrained_since?;
        Some(self.claim_timeout.saturating_sub(port.now().saturating_sub(since)))
    }

    pub(super) fn lease_left(&self) -> Option<Duration> {
        (self.lease != Lease::None).then(|| LEASE_TIME * (1 << self.renewals))
    }

    /// The application is about to drain an event itself.
    pub(super) fn take_over_event(&mut self, port: &mut impl Port<Waker = W>) {
        if self.watch == Some(Watch::Batched) {
            port.note_listener();
        }
        self.take_lease(port);
    }

    pub(super) fn take_lease(&mut self, port: &mut impl Port<Waker = W>) {
        if self.lease == Lease::None && self.can_use_lease(port.needs()) {
            self.lease = Lease::Polling;
            self.set_timer(port, self.lease_left());
        }
    }

    pub(super) fn review_lease(&mut self, port: &mut impl Port<Waker = W>) {
        let has_called = mem::take(&mut self.has_called);
        self.lease = match mem::take(&mut self.calls_leaving_work) {
            2.. if self.source != Source::Elsewhere => Lease::Streaming,
            _ if has_called && self.can_use_lease(port.needs()) => Lease::Polling,
            _ => Lease::None,
        };
        self.renewals = match self.lease {
            Lease::None => 0,
            _ => self.renewals + u32::from(self.renewals != MAX_RENEWALS),
        };
    }

    /// A lease needs the timer, so a connection has one only where it saves arming.
    fn can_use_lease(&self, needs: Needs) -> bool {
        match self.source {
            Source::Elsewhere => false,
            Source::Always => needs.owes,
            Source::WhileArmed => !needs.is_over,
        }
    }

    /// Drains the event descriptor and acts on the event. With `spills`, the event may be from a
    /// peer that is stalled.
    pub(super) fn take_event(&mut self, port: &mut impl Port<Waker = W>, spills: bool) {
        self.drain(port);
        if spills && self.source == Source::Always {
            port.poll_and_spill();
        } else {
            port.poll();
        }
        self.wake_if_changed(port);
        self.wake_wakers_for_room(port);
    }

    pub(super) fn drain(&mut self, port: &mut impl Port<Waker = W>) {
        port.drain();
        (self.armed, self.undrained_since) = (Armed::No, None);
        // The event may have been for room, which no poll reports and only these sleepers can use.
        if self.has_descriptor_sleeper() {
            self.wake_threads(port);
        }
    }

    /// What one thread has taken from the fabric, others may be waiting for.
    #[inline(always)]
    pub(super) fn wake_if_changed(&mut self, port: &mut impl Port<Waker = W>) {
        if port.take_changed()
            && (self.spinners > 0 || !self.sleepers.is_empty() || !self.wakers.is_empty())
        {
            self.wake_all(port);
        }
    }

    #[inline(never)]
    pub(super) fn wake_all(&mut self, port: &mut impl Port<Waker = W>) {
        self.wake_threads(port);
        if !self.wakers.is_empty() {
            self.wake_wakers(port);
        }
    }

    fn wake_threads(&mut self, port: &mut impl Port<Waker = W>) {
        port.wake_spinners();
        for on in [SleepOn::Fabric, SleepOn::Futex] {
            if self.sleepers.iter().any(|sleep| sleep.on == on) {
                port.wake_futex(on);
            }
        }
        self.parkers.drain(..).for_each(|parker| port.wake(&parker));
    }

    /// Room to send is not among the changes that the engine reports.
    fn wake_wakers_for_room(&mut self, port: &mut impl Port<Waker = W>) {
        if self.wakers.want(Readiness::WRITE) {
            self.wake_wakers(port);
        }
    }

    /// Returns what is ready.
    pub(super) fn wake_wakers(&mut self, port: &mut impl Port<Waker = W>) -> Readiness {
        let (ready, arrivals) = (port.readiness(), port.arrivals());
        let mut due = ready;
        due.set(ARRIVAL, mem::replace(&mut self.arrivals_seen, arrivals) != arrivals);
        // An edge-triggered registration goes on waiting for its other direction.
        let met = if self.edge.is_some() { due } else { Readiness::all() | ARRIVAL };
        self.wakers.wake(due, met, |waker| port.wake(waker));
        ready
    }
}
