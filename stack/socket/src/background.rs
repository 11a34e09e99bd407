//! The one thread a process that does what must happen while nobody is calling: handshakes,
//! timers, lingering closes, and whatever a connection owes its peer.

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::{Duration, Instant};
use std::{io, thread};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use sdp_fabric::without_signals;

const WAKER: Token = Token(0);
const PATIENT_SET: Token = Token(1);
const FIRST_ID: usize = 1;

/// How long a doorbell that the application listens to may go unanswered.
const PATIENCE: Duration = Duration::from_millis(5);

// A child keeps both, because inherited sockets depend on them.
static NEXT_ID: AtomicUsize = AtomicUsize::new(FIRST_ID);
static EPOCH: OnceLock<Instant> = OnceLock::new();

/// Why something is being tended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// One of its descriptors is readable.
    Doorbell,
    /// Its lifeline is readable, or its doorbell has hung up.
    Lifeline,
    Timer,
    /// Its completion group has reported it.
    Completions,
}

pub(crate) trait Tended: Any + Send + Sync {
    fn tend(self: Arc<Self>, cause: Cause);
}

/// How a descriptor is watched. All are edge-triggered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watch {
    Doorbell,
    /// The application listens too, and should be the one that wakes. This thread looks only now and
    /// then, and finds just the rings that nobody has answered.
    PatientDoorbell,
    Lifeline,
}

#[derive(Default)]
pub(crate) struct Table {
    entries: HashMap<usize, (Arc<dyn Tended>, Option<Instant>)>,
    timers: BTreeSet<(Instant, usize)>,
    /// When the thread will wake by itself, while it sleeps.
    asleep_until: Option<Option<Instant>>,
}

pub(crate) struct Background {
    prompt: Registry,
    patient: Registry,
    waker: mio::Waker,
    table: Mutex<Table>,
    /// Held while the thread is awake, so that a fork finds no work half done.
    pub working: Mutex<()>,
    /// It hears of other processes that share its connections.
    pub knows_kin: AtomicBool,
    /// The application has answered a patient doorbell since the thread last looked.
    answered: AtomicBool,
    /// The thread looks at the patient set by the clock, so that each ring does not wake it too.
    sampling: AtomicBool,
    pub started: Instant,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` only if another holds it. The error for a poisoned mutex has a guard inside.
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

impl Background {
    pub fn start() -> io::Result<&'static Self> {
        let (prompt, patient) = (Poll::new()?, Poll::new()?);
        prompt.registry().register(
            &mut SourceFd(&patient.as_raw_fd()),
            PATIENT_SET,
            Interest::READABLE,
        )?;
        let this: &'static Self = Box::leak(Box::new(Self {
            waker: mio::Waker::new(prompt.registry(), WAKER)?,
            prompt: prompt.registry().try_clone()?,
            patient: patient.registry().try_clone()?,
            table: Mutex::default(),
            working: Mutex::new(()),
            knows_kin: AtomicBool::new(false),
            answered: AtomicBool::new(false),
            sampling: AtomicBool::new(false),
            started: *EPOCH.get_or_init(Instant::now),
        }));
        let thread = thread::Builder::new().name("sdp-background".into());
        without_signals(|| thread.spawn(move || this.run(prompt, patient)))?;
        Ok(this)
    }

    pub fn new_id(&self) -> usize {
        NEXT_ID.fetch_add(1, Relaxed)
    }

    pub fn insert(&self, id: usize, entry: Arc<dyn Tended>) {
        lock(&self.table).entries.insert(id, (entry, None));
    }

    pub fn remove(&self, id: usize) {
        let mut table = lock(&self.table);
        let removed = table.entries.remove(&id);
        if let Some((_, Some(due))) = removed {
            table.timers.remove(&(due, id));
        }
        // The entry may be freed here, which takes system calls.
        drop(table);
    }

    pub fn hold_for_fork(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// Every entry of one type.
    pub fn all<T: Tended>(&self) -> Vec<Arc<T>> {
        let table = lock(&self.table);
        let entries =
            table.entries.values().map(|(entry, _)| entry.clone() as Arc<dyn Any + Send + Sync>);
        entries.filter_map(|entry| entry.downcast().ok()).collect()
    }

    fn registry(&self, how: Watch) -> &Registry {
        if how == Watch::PatientDoorbell { &self.patient } else { &self.prompt }
    }

    pub fn watch(&self, id: usize, fd: BorrowedFd<'_>, how: Watch) -> io::Result<()> {
        let token = Token(id << 1 | usize::from(how == Watch::Lifeline));
        self.registry(how).register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)
    }

    /// Closing a descriptor is not enough, because a forked child may have a copy.
    pub fn unwatch(&self, fd: BorrowedFd<'_>, how: Watch) {
        let _ = self.registry(how).deregister(&mut SourceFd(&fd.as_raw_fd()));
    }

    /// Tends the entry after `delay`, unless it is already due sooner.
    pub fn visit_in(&self, id: usize, delay: Duration) {
        let Some(due) = Instant::now().checked_add(delay) else { return };
        let mut guard = lock(&self.table);
        let table = &mut *guard;
        let Some((_, timer)) = table.entries.get_mut(&id) else { return };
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

    /// Says that the application is answering its own doorbells.
    pub fn note_answer(&self) {
        if !self.answered.load(Relaxed) {
            self.answered.store(true, Relaxed);
            if !self.sampling.load(Relaxed) {
                let _ = self.waker.wake();
            }
        }
    }

    pub fn tend(&self, id: usize, cause: Cause) {
        let entry = lock(&self.table).entries.get(&id).map(|(entry, _)| entry.clone());
        // A user's policy or waker may panic, and the other connections still need this thread.
        if let Some(entry) = entry
            && catch_unwind(AssertUnwindSafe(|| entry.tend(cause))).is_err()
        {
            tracing::error!(id, "panic while tending a socket");
        }
    }

    fn dispatch(&self, events: &Events) {
        for event in events.iter().filter(|event| event.token().0 >> 1 >= FIRST_ID) {
            let is_lifeline = event.token().0 & 1 == 1 || event.is_read_closed();
            self.tend(
                event.token().0 >> 1,
                if is_lifeline { Cause::Lifeline } else { Cause::Doorbell },
            );
        }
    }

    fn pop_due(&self, now: Instant) -> Option<usize> {
        let mut table = lock(&self.table);
        table.timers.first().filter(|(due, _)| *due <= now)?;
        let (_, id) = table.timers.pop_first()?;
        table.entries.get_mut(&id)?.1 = None;
        Some(id)
    }

    fn run(&self, mut prompt: Poll, mut patient: Poll) {
        let mut events = Events::with_capacity(256);
        let mut next_sample: Option<Instant> = None;
        loop {
            let until = {
                let mut table = lock(&self.table);
                let until =
                    table.timers.first().map(|(due, _)| *due).into_iter().chain(next_sample).min();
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
            self.dispatch(&events);

            let now = Instant::now();
            let rang = events.iter().any(|event| event.token() == PATIENT_SET);
            if next_sample.map_or(rang || self.answered.load(Relaxed), |due| due <= now) {
                next_sample = self
                    .sample(&mut patient, &mut events, next_sample.is_some())
                    .then(|| now + PATIENCE);
            }
            while let Some(id) = self.pop_due(now) {
                self.tend(id, Cause::Timer);
            }
        }
    }

    /// Starts, continues or ends sampling of the patient set. True if it goes on.
    fn sample(&self, patient: &mut Poll, events: &mut Events, was_sampling: bool) -> bool {
        let fd = patient.as_raw_fd();
        let mut set = SourceFd(&fd);
        if !was_sampling {
            self.sampling.store(true, Relaxed);
            // An epoll set is never writable. Taking it out would not do: to put it back, the kernel
            // walks all its members, which takes milliseconds with ten thousand.
            let _ = self.prompt.reregister(&mut set, PATIENT_SET, Interest::WRITABLE);
            return true;
        }
        let _ = patient.poll(events, Some(Duration::ZERO));
        self.dispatch(events);
        let goes_on = self.answered.swap(false, Relaxed)
            || !events.is_empty()
            || self.prompt.reregister(&mut set, PATIENT_SET, Interest::READABLE).is_err();
        self.sampling.store(goes_on, Relaxed);
        goes_on
    }
}
