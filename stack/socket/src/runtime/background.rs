//! When the background thread runs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{io, mem};

use sdp_fabric::roce::{PausedThread, pause_thread};
use sdp_fabric::{ForkGeneration, Thread};

use super::reactor::Reactor;
use super::sets::Sets;
use super::{diag, lock, process};

/// How long the thread outlasts the last hold, so that a series of short connections needs only one.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

static ENDS_WHEN_IDLE: AtomicBool = AtomicBool::new(false);
pub(super) static OTHER_SOCKETS: OnceLock<fn() -> Vec<diag::Socket>> = OnceLock::new();

/// As [`diag::also_report`], but it neither starts the thread nor keeps it.
pub fn report_others(list: fn() -> Vec<diag::Socket>) {
    OTHER_SOCKETS.get_or_init(|| list);
}

/// From now on the thread ends, and closes its descriptors, when nothing has needed it for a while.
pub fn end_when_idle() {
    ENDS_WHEN_IDLE.store(true, Relaxed);
}

/// One process's background thread, and the reasons to have it.
#[derive(Default)]
pub(super) struct Background {
    pub reactor: Reactor,
    life: Mutex<Life>,
    /// Held while a pause waits for the thread, so that a second pause waits too.
    pausing: Mutex<()>,
}

#[derive(Default)]
struct Life {
    holds: usize,
    is_kept: bool,
    pauses: usize,
    is_running: bool,
    /// The latest thread, which may have ended.
    thread: Option<Thread>,
    ends_at: Option<Instant>,
}

impl Life {
    fn is_needed(&self) -> bool {
        self.holds > 0 || self.is_kept
    }
}

impl Background {
    /// Opens the descriptors, and starts the thread unless it is paused.
    fn start(&'static self, life: &mut Life) -> io::Result<()> {
        if life.is_running {
            return Ok(());
        }
        let sets = self.reactor.sets().map_or_else(|| Sets::open().map(Arc::new), Ok)?;
        if life.pauses == 0 {
            life.thread.take().into_iter().for_each(Thread::join);
            let sets = sets.clone();
            life.thread = Some(Thread::spawn("sdp-background", move || self.run(sets))?);
            life.is_running = true;
        }
        lock(&self.reactor.table).sets = Some(sets);
        if life.is_running
            && let Err(error) = diag::serve()
        {
            tracing::warn!(%error, "this process will not show in sdp stat");
        }
        Ok(())
    }

    fn run(&self, sets: Arc<Sets>) {
        // The starter has finished once its lock is free.
        drop(lock(&self.life));
        let mut rounds = self.reactor.rounds(sets);
        loop {
            let working = lock(&self.reactor.working);
            let mut life = lock(&self.life);
            let is_idle = life.ends_at.is_some_and(|end| end <= Instant::now());
            if is_idle || life.pauses > 0 {
                life.is_running = false;
                drop(rounds);
                return self.tidy(&mut life);
            }
            life.ends_at.inspect(|&end| self.reactor.wake_by(end));
            drop((life, working));
            if let Err(error) = rounds.next() {
                return tracing::error!(%error, "the background thread has lost its descriptors");
            }
        }
    }

    /// Closes what a thread that is not running has no more use for.
    fn tidy(&self, life: &mut Life) {
        life.ends_at = None;
        diag::stop_serving();
        if !life.is_needed() {
            self.reactor.close();
        }
    }

    fn release(&self) {
        let mut life = lock(&self.life);
        life.holds -= 1;
        if life.is_needed() || !ENDS_WHEN_IDLE.load(Relaxed) {
            return;
        }
        if life.is_running {
            let end = *life.ends_at.insert(Instant::now() + IDLE_TIMEOUT);
            self.reactor.wake_by(end);
        } else {
            self.tidy(&mut life);
        }
    }
}

/// Keeps the background thread. In a forked child it does nothing.
pub struct Hold(&'static Background, ForkGeneration);

impl Hold {
    /// Starts the thread if need be. A failure leaves nothing behind.
    pub fn new() -> io::Result<Self> {
        let background = process::background();
        let mut life = lock(&background.life);
        background.start(&mut life)?;
        life.holds += 1;
        life.ends_at = None;
        Ok(Self(background, ForkGeneration::current()))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            self.0.release();
        }
    }
}

/// Starts the thread, and keeps it for as long as this process lives.
pub(super) fn keep() -> io::Result<()> {
    let hold = Hold::new()?;
    lock(&hold.0.life).is_kept = true;
    Ok(())
}

/// While this lasts there is no background thread. Dropping it starts one, if one is needed, which
/// has the caller's credentials and namespaces.
#[must_use]
pub struct Paused {
    background: &'static Background,
    origin: ForkGeneration,
    _roce: PausedThread,
}

/// Ends the thread, and keeps all that it works for. The caller must hold no lock of the stack.
pub fn pause() -> Paused {
    let background = process::background();
    let _pausing = lock(&background.pausing);
    let mut life = lock(&background.life);
    life.pauses += 1;
    let thread = life.thread.take();
    drop(life);
    background.reactor.sets().inspect(|sets| sets.wake());
    thread.into_iter().for_each(Thread::join);
    Paused { background, origin: ForkGeneration::current(), _roce: pause_thread() }
}

impl Paused {
    /// Gives up all that the thread worked for, so that not even `exit` makes a system call for it.
    pub fn abandon(self) {
        process::abandon_background();
        mem::forget(self);
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        let background = self.background;
        if self.origin.is_inherited() {
            return;
        }
        let mut life = lock(&background.life);
        life.pauses -= 1;
        if life.is_needed()
            && let Err(error) = background.start(&mut life)
        {
            tracing::error!(%error, "SDP sockets progress only during calls");
            drop(life);
            background.reactor.handlers().iter().for_each(|handler| handler.lost_thread());
        }
    }
}

/// In a forked child: lets go of what the parent's thread had.
pub(super) fn disown(parent: &Background) {
    let mut table = lock(&parent.reactor.table);
    let (handlers, sets) = (mem::take(&mut table.handlers), table.sets.take());
    drop(table);
    // A socket that the child drops must really close, so the parent's table lets go of it.
    handlers.values().for_each(|(handler, _)| handler.clone().forked());
    if let Some(sets) = sets {
        // SAFETY: the other references are on the stacks of threads that a child does not have, and
        // this one is never released.
        drop(unsafe { Arc::into_raw(sets).read() });
    }
}
