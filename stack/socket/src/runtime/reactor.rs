//! The background thread's work, which must happen while nobody is calling: handshakes, timers,
//! lingering closes, and whatever a connection owes its peer.

use std::collections::{BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};
use std::{io, mem};

use sdp_fabric::shm::Spares;

use super::sets::{Events, Sets};
use super::{Cause, EventHandler, lock};
use crate::notify::Watch;

/// The time between two batches, while the batched set has work for the thread.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);

/// The time doubles up to this while the application takes every event itself. Each batch preempts
/// some thread, in every process of a server.
const LONGEST_BATCH_INTERVAL: Duration = Duration::from_millis(30);

/// How long the memory of `shm` connections is used again, before all of it is given back.
const SPARES_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Table {
    pub handlers: HashMap<usize, (Arc<dyn EventHandler>, Option<Instant>)>,
    timers: BTreeSet<(Instant, usize)>,
    /// When the thread will wake by itself, while it sleeps.
    asleep_until: Option<Option<Instant>>,
    /// The latest end of its next sleep, apart from the timers.
    wake_by: Option<Instant>,
    /// Open while anything holds the thread.
    pub sets: Option<Arc<Sets>>,
    /// With the time at which they are dropped.
    pub spares: Option<(Arc<Spares>, Instant)>,
}

#[derive(Default)]
pub(super) struct Reactor {
    pub table: Mutex<Table>,
    /// Held while the thread is awake, so that a fork finds no work half done.
    pub working: Mutex<()>,
    /// The application has drained a descriptor of the batched set since the last batch.
    has_listener: AtomicBool,
    /// The thread reads the batched set by the clock, so that its events do not wake it.
    is_batching: AtomicBool,
    /// A connection has needed the batches since the thread last slept.
    has_batched_work: AtomicBool,
}

impl Reactor {
    pub fn sets(&self) -> Option<Arc<Sets>> {
        lock(&self.table).sets.clone()
    }

    /// Drops the descriptors, and the handlers that do not hold the thread.
    pub fn close(&self) {
        let table = mem::take(&mut *lock(&self.table));
        drop(table);
    }

    pub fn insert(&self, id: usize, handler: Arc<dyn EventHandler>) {
        lock(&self.table).handlers.insert(id, (handler, None));
    }

    pub fn remove(&self, id: usize) {
        let mut table = lock(&self.table);
        let removed = table.handlers.remove(&id);
        if let Some((_, Some(due))) = removed {
            table.timers.remove(&(due, id));
        }
        // The handler may be freed next, which takes system calls.
        drop(table);
    }

    pub fn handlers(&self) -> Vec<Arc<dyn EventHandler>> {
        lock(&self.table).handlers.values().map(|(handler, _)| handler.clone()).collect()
    }

    pub fn schedule_in(&self, id: usize, delay: Duration) {
        let Some(due) = Instant::now().checked_add(delay) else { return };
        let mut guard = lock(&self.table);
        let table = &mut *guard;
        let Some((_, timer)) = table.handlers.get_mut(&id) else { return };
        if timer.is_some_and(|earlier| earlier <= due) {
            return;
        }
        if let Some(later) = timer.replace(due) {
            table.timers.remove(&(later, id));
        }
        table.timers.insert((due, id));
        Self::shorten_sleep(guard, due);
    }

    pub fn spares(&self) -> Weak<Spares> {
        let mut table = lock(&self.table);
        let new = || (Arc::default(), Instant::now() + SPARES_LIFETIME);
        let (spares, end) = table.spares.get_or_insert_with(new);
        let (spares, end) = (Arc::downgrade(spares), *end);
        Self::shorten_sleep(table, end);
        spares
    }

    /// Ends the thread's present or next sleep by `due`.
    pub fn wake_by(&self, due: Instant) {
        let mut table = lock(&self.table);
        table.wake_by = Some(due);
        Self::shorten_sleep(table, due);
    }

    fn shorten_sleep(mut table: MutexGuard<'_, Table>, due: Instant) {
        let oversleeps = table.asleep_until.take_if(|until| until.is_none_or(|until| due < until));
        let sets = oversleeps.and_then(|_| table.sets.clone());
        drop(table);
        sets.inspect(|sets| sets.wake());
    }

    /// An event that the application drains first would wake this thread only inside the kernel,
    /// every time. So such a drain starts the batching too.
    pub fn note_listener(&self) {
        if !self.has_listener.load(Relaxed) {
            self.has_listener.store(true, Relaxed);
            if !self.is_batching.load(Relaxed) {
                self.sets().inspect(|sets| sets.wake());
            }
        }
    }

    pub fn note_batched_work(&self) {
        self.has_batched_work.store(true, Relaxed);
    }

    pub fn dispatch(&self, id: usize, cause: Cause) {
        let handler = lock(&self.table).handlers.get(&id).map(|(handler, _)| handler.clone());
        // A user's policy or waker may panic, and the other connections still need this thread.
        if let Some(handler) = handler
            && catch_unwind(AssertUnwindSafe(|| handler.on_event(cause))).is_err()
        {
            tracing::error!(id, "panic while handling a socket's event");
        }
    }

    fn dispatch_all(&self, events: &Events, set: Watch) {
        for (id, is_control) in events.handlers() {
            self.dispatch(id, if is_control { Cause::Control } else { Cause::Readable(set) });
        }
    }

    fn pop_due(&self, now: Instant) -> Option<usize> {
        let mut table = lock(&self.table);
        table.timers.first().filter(|(due, _)| *due <= now)?;
        let (_, id) = table.timers.pop_first()?;
        table.handlers.get_mut(&id)?.1 = None;
        Some(id)
    }

    /// For a new thread. It goes on with the batching that an earlier one may have begun.
    pub fn rounds(&self, sets: Arc<Sets>) -> Rounds<'_> {
        let next_batch = self.is_batching.load(Relaxed).then(Instant::now);
        Rounds { reactor: self, sets, events: Events::new(), next_batch, interval: BATCH_INTERVAL }
    }
}

/// What the thread keeps from one sleep to the next.
pub(super) struct Rounds<'a> {
    reactor: &'a Reactor,
    sets: Arc<Sets>,
    events: Events,
    next_batch: Option<Instant>,
    /// The time that the next batch leaves until the one after it.
    interval: Duration,
}

impl Rounds<'_> {
    /// Sleeps until there is work, and does it.
    pub fn next(&mut self) -> io::Result<()> {
        let reactor = self.reactor;
        let until = {
            let mut table = lock(&reactor.table);
            let timer = table.timers.first().map(|(due, _)| *due);
            let spares_end = table.spares.as_ref().map(|(_, end)| *end);
            let ends = [timer, spares_end, self.next_batch, table.wake_by.take()];
            let until = ends.into_iter().flatten().min();
            *table.asleep_until.insert(until)
        };
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        self.sets.wait(Watch::Prompt, &mut self.events, timeout)?;
        let _working = lock(&reactor.working);
        lock(&reactor.table).asleep_until = None;
        reactor.dispatch_all(&self.events, Watch::Prompt);

        let now = Instant::now();
        let wants_batch = || self.events.has_batch() || reactor.has_listener.load(Relaxed);
        if self.next_batch.map_or_else(wants_batch, |due| due <= now) {
            self.next_batch = self.take_batch().then(|| now + self.interval);
            self.interval = LONGEST_BATCH_INTERVAL.min(2 * self.interval);
        }
        while let Some(id) = reactor.pop_due(now) {
            reactor.dispatch(id, Cause::Timer);
        }
        if reactor.has_batched_work.swap(false, Relaxed) || self.next_batch.is_none() {
            self.interval = BATCH_INTERVAL;
            self.next_batch = self.next_batch.map(|due| due.min(now + BATCH_INTERVAL));
        }
        // They are unmapped once the table is unlocked.
        let _old_spares = lock(&reactor.table).spares.take_if(|(_, end)| *end <= now);
        Ok(())
    }

    /// Starts, continues or ends the batching. True if it goes on.
    fn take_batch(&mut self) -> bool {
        let reactor = self.reactor;
        if self.next_batch.is_none() {
            reactor.is_batching.store(true, Relaxed);
            let _ = self.sets.set_batch_wakes(false);
            return true;
        }
        let _ = self.sets.wait(Watch::Batched, &mut self.events, Some(Duration::ZERO));
        reactor.dispatch_all(&self.events, Watch::Batched);
        if self.events.handlers().any(|(_, has_hung_up)| has_hung_up) {
            reactor.note_batched_work();
        }
        let goes_on = reactor.has_listener.swap(false, Relaxed)
            || !self.events.is_empty()
            || self.sets.set_batch_wakes(true).is_err();
        reactor.is_batching.store(goes_on, Relaxed);
        goes_on
    }
}
