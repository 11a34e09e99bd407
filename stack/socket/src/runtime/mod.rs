//! What the stack needs of threads and of the process. No other module knows of fork or exit
//! hooks, or of how the background thread waits.

pub mod background;
mod devices;
pub mod diag;
pub mod fork;
pub mod parker;
mod process;
mod reactor;
mod sets;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;
use sdp_fabric::ForkGeneration;
use sdp_fabric::shm::Spares;

use background::Hold;
pub(crate) use fork::inherited;
pub(crate) use process::yield_to_exit;
use reactor::Reactor;
use sets::Sets;

use crate::notify::Watch;

/// Why a handler is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A descriptor that it watches in this way is readable.
    Readable(Watch),
    /// Its control descriptor is readable, or any of its descriptors has hung up.
    Control,
    Timer,
    /// Another handler has seen an event for it.
    Reported,
}

/// The order in which a fork takes the handlers' locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ForkStage {
    Listeners,
    Connections,
}

/// A lock guard of any type.
pub(crate) trait Held {}
impl<T> Held for MutexGuard<'_, T> {}

/// Something that the background thread works for.
pub(crate) trait EventHandler: Any + Send + Sync {
    fn on_event(self: Arc<Self>, cause: Cause);

    /// A device has died, or a port has gone down or come back.
    fn on_device_change(self: Arc<Self>) {}

    /// Its row in `sdp stat`.
    fn describe(&self) -> Option<diag::Socket> {
        None
    }

    /// Takes the lock that keeps other threads out during a fork, if it belongs to this stage.
    fn hold_for_fork(&self, _: ForkStage) -> Option<Box<dyn Held + '_>> {
        None
    }

    /// Runs in a forked child, with that lock released.
    fn forked(self: Arc<Self>) {}

    /// The background thread could not be started again after a pause.
    fn lost_thread(&self) {}

    /// Is called until it gives true, which means that the process may end.
    fn finish_for_exit(&self) -> bool {
        true
    }
}

/// A handler's entry with the background thread. In a forked child it does nothing until
/// [`adopt`](Self::adopt) has been called.
pub(crate) struct Handle {
    id: usize,
    generation: AtomicCell<ForkGeneration>,
    hold: AtomicCell<Option<Box<Hold>>>,
}

impl Handle {
    /// Starts the background thread if need be, and holds it until [`remove`](Self::remove).
    pub fn new() -> io::Result<Self> {
        let (hold, this) = (Hold::new()?, Self::without_hold());
        this.hold.store(Some(Box::new(hold)));
        Ok(this)
    }

    /// For a handler that only serves others. It is dropped when they have let the thread end.
    pub fn without_hold() -> Self {
        // A child goes on counting, because inherited handlers keep their ids.
        static NEXT_ID: AtomicUsize = AtomicUsize::new(sets::FIRST_ID);
        let (id, generation) = (NEXT_ID.fetch_add(1, Relaxed), ForkGeneration::current().into());
        Self { id, generation, hold: AtomicCell::new(None) }
    }

    pub fn id(&self) -> usize {
        self.id
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation.load().is_inherited()
    }

    fn reactor(&self) -> Option<&'static Reactor> {
        process::reactor().filter(|_| !self.is_inherited())
    }

    fn sets(&self) -> io::Result<Arc<Sets>> {
        self.reactor().and_then(Reactor::sets).ok_or_else(inherited)
    }

    /// The background thread keeps `handler` alive until [`remove`](Self::remove).
    pub fn insert(&self, handler: Arc<dyn EventHandler>) {
        self.reactor().inspect(|reactor| reactor.insert(self.id, handler));
    }

    /// Gives an inherited handler to this process's background thread.
    pub fn adopt(&self, handler: Arc<dyn EventHandler>) -> io::Result<()> {
        self.hold.store(Some(Box::new(Hold::new()?)));
        process::background().reactor.insert(self.id, handler);
        self.generation.store(ForkGeneration::current());
        Ok(())
    }

    pub fn remove(&self) {
        self.reactor().inspect(|reactor| reactor.remove(self.id));
        self.hold.store(None);
    }

    /// Watches `fd` for edges.
    pub fn watch(&self, fd: BorrowedFd<'_>, how: Watch) -> io::Result<()> {
        self.sets()?.watch(self.id, fd, how, false)
    }

    /// Watches `fd` promptly, and reports its edges as [`Cause::Control`].
    pub fn watch_control(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.sets()?.watch(self.id, fd, Watch::Prompt, true)
    }

    /// Closing a descriptor is not enough, because a forked child may have a copy.
    pub fn unwatch(&self, fd: BorrowedFd<'_>, how: Watch) {
        self.reactor().and_then(Reactor::sets).inspect(|sets| sets.unwatch(fd, how));
    }

    /// Has the handler's timer fire after `delay`, unless it is already due sooner.
    pub fn schedule_in(&self, delay: Duration) {
        self.reactor().inspect(|reactor| reactor.schedule_in(self.id, delay));
    }

    /// Where a `shm` connection that begins now may find its memory, and leave it.
    pub fn spares(&self) -> Weak<Spares> {
        self.reactor().map(Reactor::spares).unwrap_or_default()
    }

    /// Lets the caller do some of the background thread's work: a fork waits until the result is
    /// dropped. The caller must hold no lock of the stack. `None` for an inherited handler, or if
    /// another thread is at that work and the caller does not wait.
    pub fn work(&self, waits: bool) -> Option<impl Held> {
        let working = &self.reactor()?.working;
        if waits { Some(lock(working)) } else { try_lock(working) }
    }

    /// Says that the handler depends on the batched set being read often.
    pub fn note_batched_work(&self) {
        self.reactor().inspect(|reactor| reactor.note_batched_work());
    }

    /// Says that the application drains descriptors of the batched set itself.
    pub fn note_listener(&self) {
        self.reactor().inspect(|reactor| reactor.note_listener());
    }
}

/// Every handler of one type.
pub(crate) fn handlers<T: EventHandler>() -> Vec<Arc<T>> {
    let all = process::reactor().map(Reactor::handlers).unwrap_or_default().into_iter();
    all.filter_map(|handler| (handler as Arc<dyn Any + Send + Sync>).downcast().ok()).collect()
}

/// Calls the handler with this id, on the calling thread.
pub(crate) fn report(id: usize) {
    process::reactor().inspect(|reactor| reactor.dispatch(id, Cause::Reported));
}

/// The clock of the protocol's timers. A forked child goes on with its parent's.
pub(crate) fn now() -> Duration {
    static EPOCH: OnceLock<Instant> = OnceLock::new();
    EPOCH.get_or_init(Instant::now).elapsed()
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` only if another thread holds the mutex.
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
