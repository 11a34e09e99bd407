//! The background thread. It does what must happen while nobody is calling: handshakes, timers,
//! lingering closes, and whatever a connection owes its peer.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use sdp_fabric::without_signals;

use super::{Cause, EventHandler, lock};
use crate::notify::Watch;

// Any other token is a handler's id, with one more bit that marks its control descriptor.
const WAKER: Token = Token(0);
const BATCHED_SET: Token = Token(1);
pub(super) const FIRST_ID: usize = 1;

/// The time between two batches, while the batched set has events.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Table {
    pub handlers: HashMap<usize, (Arc<dyn EventHandler>, Option<Instant>)>,
    timers: BTreeSet<(Instant, usize)>,
    /// When the thread will wake by itself, while it sleeps.
    asleep_until: Option<Option<Instant>>,
}

pub(super) struct Reactor {
    prompt: Registry,
    batched: Registry,
    waker: mio::Waker,
    pub table: Mutex<Table>,
    /// Held while the thread is awake, so that a fork finds no work half done.
    pub working: Mutex<()>,
    /// The application has drained a descriptor of the batched set since the last batch.
    has_listener: AtomicBool,
    /// The thread reads the batched set by the clock, so that its events do not wake it.
    is_batching: AtomicBool,
}

impl Reactor {
    pub fn start() -> io::Result<&'static Self> {
        let (prompt, batched) = (Poll::new()?, Poll::new()?);
        prompt.registry().register(
            &mut SourceFd(&batched.as_raw_fd()),
            BATCHED_SET,
            Interest::READABLE,
        )?;
        let this: &'static Self = Box::leak(Box::new(Self {
            waker: mio::Waker::new(prompt.registry(), WAKER)?,
            prompt: prompt.registry().try_clone()?,
            batched: batched.registry().try_clone()?,
            table: Mutex::default(),
            working: Mutex::new(()),
            has_listener: AtomicBool::new(false),
            is_batching: AtomicBool::new(false),
        }));
        let thread = thread::Builder::new().name("sdp-background".into());
        without_signals(|| thread.spawn(move || this.run(prompt, batched)))?;
        Ok(this)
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

    fn registry(&self, how: Watch) -> &Registry {
        if how == Watch::Batched { &self.batched } else { &self.prompt }
    }

    pub fn watch(
        &self,
        id: usize,
        fd: BorrowedFd<'_>,
        how: Watch,
        is_control: bool,
    ) -> io::Result<()> {
        let token = Token(id << 1 | usize::from(is_control));
        self.registry(how).register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)
    }

    pub fn unwatch(&self, fd: BorrowedFd<'_>, how: Watch) {
        let _ = self.registry(how).deregister(&mut SourceFd(&fd.as_raw_fd()));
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
        let oversleeps = table.asleep_until.take_if(|until| until.is_none_or(|until| due < until));
        drop(guard);
        if oversleeps.is_some() {
            let _ = self.waker.wake();
        }
    }

    /// An event that the application drains first would wake this thread only inside the kernel,
    /// every time. So such a drain starts the batching too.
    pub fn note_listener(&self) {
        if !self.has_listener.load(Relaxed) {
            self.has_listener.store(true, Relaxed);
            if !self.is_batching.load(Relaxed) {
                let _ = self.waker.wake();
            }
        }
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
        for event in events.iter().filter(|event| event.token().0 >> 1 >= FIRST_ID) {
            let is_control = event.token().0 & 1 == 1 || event.is_read_closed();
            let cause = if is_control { Cause::Control } else { Cause::Readable(set) };
            self.dispatch(event.token().0 >> 1, cause);
        }
    }

    fn pop_due(&self, now: Instant) -> Option<usize> {
        let mut table = lock(&self.table);
        table.timers.first().filter(|(due, _)| *due <= now)?;
        let (_, id) = table.timers.pop_first()?;
        table.handlers.get_mut(&id)?.1 = None;
        Some(id)
    }

    fn run(&self, mut prompt: Poll, mut batched: Poll) {
        let mut events = Events::with_capacity(256);
        let mut next_batch: Option<Instant> = None;
        loop {
            let until = {
                let mut table = lock(&self.table);
                let until =
                    table.timers.first().map(|(due, _)| *due).into_iter().chain(next_batch).min();
                *table.asleep_until.insert(until)
            };
            let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
            if let Err(error) = prompt.poll(&mut events, timeout)
                && error.kind() != io::ErrorKind::Interrupted
            {
                return tracing::error!(%error, "the background thread has lost its descriptors");
            }
            let _working = lock(&self.working);
            lock(&self.table).asleep_until = None;
            self.dispatch_all(&events, Watch::Prompt);

            let now = Instant::now();
            let has_batch = events.iter().any(|event| event.token() == BATCHED_SET);
            if next_batch.map_or(has_batch || self.has_listener.load(Relaxed), |due| due <= now) {
                next_batch = self
                    .take_batch(&mut batched, &mut events, next_batch.is_some())
                    .then(|| now + BATCH_INTERVAL);
            }
            while let Some(id) = self.pop_due(now) {
                self.dispatch(id, Cause::Timer);
            }
        }
    }

    /// Starts, continues or ends the batching. True if it goes on.
    fn take_batch(&self, batched: &mut Poll, events: &mut Events, was_batching: bool) -> bool {
        let fd = batched.as_raw_fd();
        let mut set = SourceFd(&fd);
        if !was_batching {
            self.is_batching.store(true, Relaxed);
            // An epoll set is never writable. Taking it out would not do: to put it back, the kernel
            // walks all its members, which takes milliseconds with ten thousand.
            let _ = self.prompt.reregister(&mut set, BATCHED_SET, Interest::WRITABLE);
            return true;
        }
        let _ = batched.poll(events, Some(Duration::ZERO));
        self.dispatch_all(events, Watch::Batched);
        let goes_on = self.has_listener.swap(false, Relaxed)
            || !events.is_empty()
            || self.prompt.reregister(&mut set, BATCHED_SET, Interest::READABLE).is_err();
        self.is_batching.store(goes_on, Relaxed);
        goes_on
    }
}
