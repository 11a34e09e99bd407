//! Who is waiting for a connection, and who wakes them.
//!
//! The [`Notifier`] owns all of that state, and does no I/O: it acts through a [`Port`]. Each of
//! its methods records one fact and then calls `settle`, which derives from the facts whether the
//! queue pair must be armed and who listens to its event descriptor. `tests/models` runs this code
//! in every reachable state, and checks that whenever anyone waits or anything is owed, the event
//! that they need wakes someone, with the timer switched off.

mod port;
mod rules;
mod wakers;

use std::mem;
use std::time::Duration;

use sdp_engine::Readiness;

pub use port::{Identity, Needs, Port, Watch};
pub use wakers::{ARRIVAL, Wakers};

/// The longest that a stream stays unarmed for a poller that has stopped reading it.
const EDGE_SPIN_TIME: Duration = Duration::from_millis(40);

/// Where a connection's events show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Source {
    /// Nowhere of its own: it is connecting, or it shares a completion group's descriptor. Whoever
    /// sees its events reports them through [`Notifier::on_event`].
    #[default]
    Elsewhere,
    /// On its event descriptor, where a peer that needs help can cause one at any time.
    Always,
    /// On its event descriptor, but only while the queue pair is armed.
    WhileArmed,
}

/// What a blocking call sleeps on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SleepOn {
    /// The fabric's futex, which the peer wakes. The sleeper arms it.
    Fabric,
    /// The event descriptor, and the thread's parker.
    EventFd,
    /// The connection's own futex, which only this process can wake.
    Futex,
}

/// One sleep of a blocking call. Every message ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sleep {
    pub on: SleepOn,
    /// Room to send ends it too.
    pub for_room: bool,
}

/// An edge-triggered poller, such as `mio`'s.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Edge<W> {
    pub interest: Readiness,
    /// Gives the poller an edge.
    pub waker: W,
    /// The event descriptor is in the poller too, where each event shows as "readable".
    pub has_claim: bool,
}

/// How an event has reached a thread that is not waiting for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The event descriptor is readable, in the background thread's set of this kind.
    Readable(Watch),
    /// A completion group, the connection manager or another process has reported it.
    Reported,
}

/// Which event the queue pair has been asked for, and nobody has drained yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Armed {
    #[default]
    No,
    ForMessage,
    ForMessageOrRoom,
}

/// How far the background thread leaves a connection to the application's calls, which poll the
/// fabric anyway. A lease ends when the timer finds that no call has been made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Lease {
    #[default]
    None,
    /// The queue pair is armed only for someone who waits, or for something that is owed.
    Polling,
    /// Also, call after call leaves work owed, so the thread takes its events in batches.
    Streaming,
}

/// The wake-up state of one connection. Every method is called under the connection's lock.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Notifier<W> {
    source: Source,
    armed: Armed,
    watch: Option<Watch>,
    /// The kernel has refused the watch that is wanted.
    has_watch_failed: bool,
    /// The application has dropped every handle.
    is_released: bool,
    /// At the latest settling nothing was owed, and nobody waited except on the fabric's futex, which
    /// the peer wakes by itself. While that lasts, a call has nothing to settle.
    is_at_rest: bool,

    spinners: u32,
    sleepers: Vec<Sleep>,
    /// The parkers of those sleepers that are on the event descriptor, until they are woken.
    parkers: Vec<W>,
    wakers: Wakers<W>,
    arrivals_seen: u64,
    edge: Option<Edge<W>>,
    /// Its poller spins: each call gives it an edge, and no arrival does.
    is_edge_spinning: bool,
    /// The application's pollers that listen to the event descriptor.
    claims: u32,
    /// How long an event is left to a listener in the application.
    claim_timeout: Duration,
    /// When the background thread saw an event that such a listener has yet to drain.
    undrained_since: Option<Duration>,

    lease: Lease,
    /// The times in a row that the lease has been renewed, up to a limit.
    renewals: u32,
    /// A call has ended since the lease was last reviewed.
    has_called: bool,
    /// How many of those calls have left work owed, up to two.
    calls_leaving_work: u8,
    /// The timer fires within this time.
    timer: Option<Duration>,
}

/// The application's calls.
impl<W: Identity> Notifier<W> {
    pub fn new(claim_timeout: Duration) -> Self {
        Self {
            source: Source::default(),
            armed: Armed::default(),
            watch: None,
            has_watch_failed: false,
            is_released: false,
            is_at_rest: false,
            spinners: 0,
            sleepers: Vec::new(),
            parkers: Vec::new(),
            wakers: Wakers::default(),
            arrivals_seen: 0,
            edge: None,
            is_edge_spinning: false,
            claims: 0,
            claim_timeout,
            undrained_since: None,
            lease: Lease::default(),
            renewals: 0,
            has_called: false,
            calls_leaving_work: 0,
            timer: None,
        }
    }

    /// The connection has been made, or taken over after a fork.
    pub fn open(&mut self, port: &mut impl Port<Waker = W>, source: Source) {
        self.source = source;
        self.wake_all(port);
        self.run_timers(port);
    }

    /// The background thread is done with the connection.
    pub fn close(&mut self, port: &mut impl Port<Waker = W>) {
        self.source = Source::Elsewhere;
        self.set_watch(port, None);
    }

    /// The application has dropped its last handle.
    pub fn release(&mut self) {
        (self.is_released, self.claims) = (true, 0);
        (self.wakers, self.edge, self.is_edge_spinning) = Default::default();
    }

    /// Forgets the threads, the pollers and the background thread of the parent process.
    pub fn forked(&mut self) {
        *self = Self::new(self.claim_timeout);
    }

    /// Another process has used the queue pair, and may have drained the event that was asked for.
    pub fn resumed(&mut self, port: &mut impl Port<Waker = W>) {
        self.armed = Armed::No;
        // The peer wakes the sleepers of every process. They share one futex, so if each turn woke
        // them too, two processes would wake each other for ever.
        port.take_changed();
        port.wake_spinners();
        if !self.wakers.is_empty() {
            self.wake_wakers(port);
        }
        self.settle(port);
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// After `event`, or the timer: whether the background thread's batches do more than stand by.
    pub fn needs_batches(&self, event: Option<Event>) -> bool {
        self.lease == Lease::Streaming
            || (event == Some(Event::Readable(Watch::Batched)) && self.undrained_since.is_none())
    }

    /// Whether a poller has to be told of what a call does.
    #[inline(always)]
    pub fn has_pollers(&self) -> bool {
        self.edge.is_some() | !self.wakers.is_empty()
    }

    #[inline(always)]
    pub fn is_timer_due_within(&self, delay: Duration) -> bool {
        self.timer.is_some_and(|timer| timer <= delay)
    }

    /// Ends a call that has changed nothing for anyone else.
    #[inline(always)]
    pub fn end_quiet_call(&mut self) {
        self.has_called = true;
    }

    #[inline(always)]
    pub fn end_call(&mut self, port: &mut impl Port<Waker = W>) {
        self.has_called = true;
        if self.is_still_at_rest(port) {
            self.wake_if_changed(port);
        } else if self.settle(port).owes {
            self.calls_leaving_work = (self.calls_leaving_work + 1).min(2);
        }
        if self.is_edge_spinning {
            self.repeat_edge(port);
        }
        let delay = port.tick_needed_within();
        self.set_timer(port, delay);
    }

    /// Ends a read or a write. An edge-triggered poller expects an edge when a direction that was
    /// exhausted becomes ready, and a caller who `fell_short` takes `direction` to be exhausted.
    #[inline(always)]
    pub fn end_transfer(
        &mut self,
        port: &mut impl Port<Waker = W>,
        direction: Readiness,
        fell_short: bool,
    ) {
        if self.edge.is_some() {
            self.is_edge_spinning &= direction != Readiness::READ;
            self.await_edge(port, direction, fell_short);
        }
        self.end_call(port);
    }

    /// Whether an edge-triggered poller waits for input.
    #[inline(always)]
    pub fn has_edge_for_reading(&self) -> bool {
        self.edge.as_ref().is_some_and(|edge| edge.interest.contains(Readiness::READ))
    }

    #[inline(always)]
    pub fn is_edge_spinning(&self) -> bool {
        self.is_edge_spinning
    }

    /// Ends a read whose edge-triggered poller is to read again instead of sleeping. The stream is
    /// not armed, which saves each end a system call for every message.
    ///
    /// A program may ignore an edge while it knows that the peer is waiting for it. So every later
    /// call gives another, and the timer arms the stream in the end.
    pub fn end_read_and_spin(&mut self, port: &mut impl Port<Waker = W>) {
        if let Some(edge) = &self.edge {
            self.wakers.remove(Readiness::READ, &edge.waker);
            self.is_edge_spinning = true;
            self.drain_for_edge(port);
        }
        self.end_call(port);
    }

    #[inline(always)]
    pub fn begin_spin(&mut self, port: &mut impl Port<Waker = W>) {
        self.wake_if_changed(port);
        self.spinners += 1;
    }

    /// The call goes on, under the same lock, to another spin, to a sleep or to its end.
    #[inline(always)]
    pub fn end_spin(&mut self) {
        self.spinners -= 1;
    }

    /// Makes sure that the next event would end a sleep. The caller then tries its call once more,
    /// and either ends the call or goes on to [`begin_sleep`](Self::begin_sleep).
    #[inline]
    pub fn prepare_sleep(&mut self, port: &mut impl Port<Waker = W>, sleep: Sleep) {
        if sleep.on != SleepOn::Fabric || !self.is_still_at_rest(port) {
            self.take_lease(port);
            self.settle_for(port, Some(sleep));
        }
    }

    /// `parker` is for a sleep on the event descriptor.
    pub fn begin_sleep(
        &mut self,
        port: &mut impl Port<Waker = W>,
        sleep: Sleep,
        parker: Option<&W>,
    ) {
        self.wake_if_changed(port);
        self.sleepers.push(sleep);
        if sleep.on != SleepOn::Fabric || !self.is_still_at_rest(port) {
            self.parkers.extend(parker.cloned());
            self.settle(port);
        }
    }

    /// The call goes on, under the same lock, to another sleep or to its end.
    pub fn end_sleep(
        &mut self,
        port: &mut impl Port<Waker = W>,
        sleep: Sleep,
        parker: Option<&W>,
        saw_event: bool,
    ) {
        if let Some(index) = self.sleepers.iter().position(|known| *known == sleep) {
            self.sleepers.remove(index);
        }
        if let Some(parker) = parker {
            self.parkers.retain(|known| !known.is_same(parker));
        }
        if saw_event {
            self.take_over_event(port);
            self.drain(port);
        }
    }
}

/// The application's pollers.
impl<W: Identity> Notifier<W> {
    /// What is ready now. If none of `interest` is, `waker` is woken once when some of it is.
    /// With `is_claimed`, the caller listens to the event descriptor until then.
    pub fn add_waker(
        &mut self,
        port: &mut impl Port<Waker = W>,
        interest: Readiness,
        waker: &W,
        is_claimed: bool,
    ) -> Readiness {
        port.poll();
        let ready = self.wake_wakers(port);
        if !ready.intersects(interest) {
            self.wakers.add(interest, waker, is_claimed);
        }
        self.end_call(port);
        ready
    }

    pub fn remove_waker(&mut self, port: &mut impl Port<Waker = W>, waker: &W) {
        self.wakers.remove(Readiness::all() | ARRIVAL, waker);
        self.settle(port);
    }

    /// Starts, changes or ends an edge-triggered registration. What is ready now gives an edge.
    pub fn set_edge(&mut self, port: &mut impl Port<Waker = W>, edge: Option<Edge<W>>) {
        self.is_edge_spinning = false;
        if let Some(Edge { waker, .. }) = mem::replace(&mut self.edge, edge) {
            self.wakers.remove(Readiness::all(), &waker);
        }
        if let Some(edge) = &self.edge {
            self.wakers.add(edge.interest, &edge.waker, false);
            self.drain_for_edge(port);
            port.poll();
            self.wake_wakers(port);
        }
        self.end_call(port);
    }

    /// The event descriptor is in one more of the application's pollers.
    pub fn add_claim(&mut self, port: &mut impl Port<Waker = W>) {
        self.claims += 1;
        self.settle(port);
    }

    pub fn remove_claim(&mut self, port: &mut impl Port<Waker = W>) {
        self.claims = self.claims.saturating_sub(1);
        self.wakers.unclaim();
        self.settle(port);
    }

    /// A poller that has a claim has found the event descriptor readable.
    pub fn on_claimed_event(&mut self, port: &mut impl Port<Waker = W>) {
        self.take_over_event(port);
        // A reader is about to free the receive buffers.
        let spills = !self.wakers.want(Readiness::READ);
        self.take_event(port, spills);
        self.end_call(port);
    }

    #[inline(never)]
    fn await_edge(&mut self, port: &mut impl Port<Waker = W>, direction: Readiness, is_due: bool) {
        let Some(Edge { waker, .. }) =
            self.edge.clone().filter(|it| it.interest.contains(direction))
        else {
            return;
        };
        if !port.readiness().intersects(direction) {
            self.wakers.add(direction, &waker, false);
            self.drain_for_edge(port);
        } else if is_due || self.wakers.waits_for(direction, &waker) {
            // The caller need not be the poller's thread, which may still be waiting for this edge.
            self.wakers.remove(direction, &waker);
            port.wake(&waker);
        }
    }

    #[inline(never)]
    fn repeat_edge(&mut self, port: &mut impl Port<Waker = W>) {
        self.edge.iter().for_each(|edge| port.wake(&edge.waker));
        self.set_timer(port, Some(EDGE_SPIN_TIME));
    }

    /// An edge-triggered poller never says that it has seen an event, so its calls drain for it.
    fn drain_for_edge(&mut self, port: &mut impl Port<Waker = W>) {
        if self.armed != Armed::No && !port.is_still_armed() {
            self.take_over_event(port);
            self.drain(port);
        }
    }
}

/// The background thread.
impl<W: Identity> Notifier<W> {
    pub fn on_event(&mut self, port: &mut impl Port<Waker = W>, event: Event) {
        match event {
            Event::Readable(Watch::Batched) if self.has_listener(None) => {
                self.undrained_since.get_or_insert_with(|| port.now());
                return self.set_timer(port, Some(self.claim_timeout));
            }
            Event::Readable(_) => self.take_event(port, true),
            Event::Reported => {
                port.poll();
                self.wake_all(port);
            }
        }
        self.review_lease(port);
        self.run_timers(port);
    }

    /// True if the timer has rescued a waiter, whom an event should have woken before.
    #[must_use]
    pub fn on_timer(&mut self, port: &mut impl Port<Waker = W>) -> bool {
        self.timer = None;
        let is_overdue = self.undrained_left(port) == Some(Duration::ZERO);
        let mut has_rescued = false;
        if is_overdue || self.has_watch_failed || self.has_unarmed_waiter(port.needs()) {
            let waiting = self.wakers.count();
            self.take_event(port, true);
            has_rescued = self.has_descriptor_sleeper() || self.wakers.count() < waiting;
        } else if port.needs().owes {
            // A timer must not give up on an answer that is waiting for the next batch.
            port.poll();
        }
        if mem::take(&mut self.is_edge_spinning) {
            self.await_edge(port, Readiness::READ, true);
        }
        self.review_lease(port);
        self.run_timers(port);
        has_rescued
    }

    fn run_timers(&mut self, port: &mut impl Port<Waker = W>) {
        // Settling polls the fabric, which may start a timer; and a timer may leave work owed.
        self.settle(port);
        let tick = port.tick();
        self.settle(port);
        for delay in [tick, self.lease_left(), self.undrained_left(port)] {
            self.set_timer(port, delay);
        }
    }
}
