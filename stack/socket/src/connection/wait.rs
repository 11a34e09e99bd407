//! How a blocking call waits: spin, then arm, try once more, and sleep.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{hint, io, mem, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::futex;
use sdp_engine::{Engine, Readiness, Stats, is_would_block, would_block};
use sdp_fabric::{Armed, Waiter};

use super::{Connection, Guard, Inner};
use crate::notify::{Notifier, Port, Sleep, SleepOn};
use crate::runtime::{self, parker::Parker};
use crate::settings::RecvPoll;
use crate::spin::{STREAMING_AFTER, Spin, Stopwatch};

/// Polls of the fabric's memory between two readings of the clock.
const POLLS: u32 = 128;

/// While the peer copies this much by RDMA, spinning would only double the CPU time.
const WORTH_SLEEPING: usize = 1 << 20;

/// A spin that has lasted this long runs the timers and notifies the peer, as a sleep does.
const LONG_SPIN: Duration = Duration::from_micros(200);

/// What a call is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    Read,
    Write,
    /// For lent memory to come back. No option, timeout or signal ends this.
    Loan,
    /// For the peer to confirm a close, at most this long.
    Close(Option<Duration>),
}

impl Wait {
    #[inline(always)]
    fn is_read(self) -> bool {
        matches!(self, Self::Read)
    }

    #[inline(always)]
    fn is_committed(self) -> bool {
        matches!(self, Self::Loan | Self::Close(Some(_)))
    }
}

/// What one sleep is on, with all that it needs once the connection is unlocked.
enum Sleeper<'a> {
    Fabric(&'a Waiter, Armed),
    EventFd(RawFd, Arc<Parker>),
    Futex,
}

impl Connection {
    /// Repeats `call` until it gives something other than `WouldBlock`, as the options allow.
    pub fn block<T>(
        &self,
        wait: Wait,
        mut call: impl FnMut(&mut Engine) -> io::Result<T>,
    ) -> io::Result<T> {
        self.lock()?.block(wait, |_| false, |engine, _| call(engine))
    }
}

impl Inner {
    /// Whether an event loop should poll for input again, rather than sleep.
    pub fn event_loop_spins(&mut self) -> bool {
        let is_open = self
            .stage
            .open()
            .is_some_and(|engine| !engine.readiness().contains(Readiness::READ_CLOSED));
        let may_spin = is_open && self.options.recv_poll != RecvPoll::Off;
        may_spin && self.event_loop_spin.goes_on(&mut self.spinners[0])
    }

    #[inline(always)]
    pub(super) fn note_read(&mut self) {
        self.event_loop_spin.succeed(&mut self.spinners[0]);
    }
}

impl Guard<'_> {
    /// As [`Connection::block`]. `is_short` says whether a result tells the caller that nothing is
    /// left, and `call` is told whether it has just seen a reply arrive.
    #[inline(always)]
    pub fn block<T>(
        mut self,
        wait: Wait,
        is_short: impl FnOnce(&T) -> bool,
        mut call: impl FnMut(&mut Engine, bool) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut outcome = self.engine().and_then(|engine| call(engine, false));
        if is_would_block(&outcome) && (!self.options.nonblocking || wait.is_committed()) {
            (self, outcome) = self.wait(wait, call);
        }
        self.reads_in_a_row =
            if wait.is_read() { self.reads_in_a_row.saturating_add(1) } else { 0 };
        let direction = if wait.is_read() { Readiness::READ } else { Readiness::WRITE };
        let fell_short = is_would_block(&outcome) || outcome.as_ref().is_ok_and(is_short);
        let is_polled = wait.is_read() && self.options.nonblocking;
        if is_polled && !is_would_block(&outcome) {
            self.note_read();
        }
        if is_polled && self.notifier.has_edge_for_reading() && self.event_loop_spins() {
            self.notify(Notifier::end_read_and_spin);
        } else {
            self.notify(|notifier, port| notifier.end_transfer(port, direction, fell_short));
        }
        outcome
    }

    #[inline(always)]
    fn wait<T>(
        mut self,
        wait: Wait,
        mut call: impl FnMut(&mut Engine, bool) -> io::Result<T>,
    ) -> (Self, io::Result<T>) {
        let timeout = match wait {
            Wait::Read => self.options.read_timeout,
            Wait::Write | Wait::Close(None) => self.options.write_timeout,
            Wait::Loan => None,
            Wait::Close(limit) => limit,
        };
        let (side, setting) = (usize::from(!wait.is_read()), self.options.recv_poll);
        let is_peer_copying = !wait.is_read()
            && setting == RecvPoll::Adaptive
            && self.stage.open().is_some_and(|engine| engine.advertised_len() > WORTH_SLEEPING);
        let mut spin =
            if is_peer_copying { Spin::default() } else { self.spinners[side].start(setting, 1) };
        let mut stopwatch = Stopwatch::default();
        while spin.has_budget() {
            let saw_event;
            (self, saw_event) = self.spin(wait, if spin.is_yield_due() { 1 } else { POLLS });
            let expects_one = self.reads_in_a_row < STREAMING_AFTER;
            let outcome = self.engine().and_then(|engine| call(engine, expects_one));
            if !is_would_block(&outcome) {
                spin.succeed(&mut self.spinners[side]);
                self.count(|stats| &mut stats.poll_hits);
                return (self, outcome);
            }
            if spin.count_round() || !saw_event {
                let now = Instant::now();
                let elapsed = stopwatch.elapsed_at(now);
                if elapsed > LONG_SPIN {
                    self.prepare_to_stall(wait);
                }
                if timeout.is_some_and(|timeout| elapsed >= timeout) {
                    break;
                }
                // It may yield, to a thread that wants the lock.
                let mut spinner = self.spinners[side];
                self.notify(Notifier::begin_spin);
                let is_miss;
                (self, is_miss) = self.spin_unlocked(|| spin.expire(now, &mut spinner));
                self.spinners[side] = spinner;
                if is_miss {
                    self.count(|stats| &mut stats.poll_misses);
                }
            }
        }
        self.sleep_until_done(wait, timeout, stopwatch, &mut |engine| call(engine, false))
    }

    /// Runs `pause` with the lock released, and ends the spin that the notifier has been told of.
    #[inline(always)]
    fn spin_unlocked<T>(self, pause: impl FnOnce() -> T) -> (Self, T) {
        let connection = self.connection();
        drop(self);
        let outcome = pause();
        let mut this = connection.enter();
        this.notifier.end_spin();
        (this, outcome)
    }

    /// Watches the fabric for a moment with the lock released. True if it showed something.
    #[inline(always)]
    fn spin(mut self, wait: Wait, polls: u32) -> (Self, bool) {
        self.notify(Notifier::begin_spin);
        let awaited = self.stage.open().and_then(|engine| {
            let room =
                engine.wants_room() || (wait == Wait::Write && engine.is_stalled_by_fabric());
            engine.link().awaited(room)
        });
        let is_streaming = match wait {
            Wait::Read => self.reads_in_a_row >= STREAMING_AFTER,
            _ => awaited.is_some_and(|awaited| awaited.includes_room()),
        };
        let (connection, side) = (self.connection(), usize::from(!wait.is_read()));
        let (version, spinner) = (connection.version.load(Relaxed), self.spinners[side]);
        let (mut this, misses) = self.spin_unlocked(|| match (connection.waiter.get(), &awaited) {
            (Some(waiter), Some(awaited)) => {
                if is_streaming && polls > 1 {
                    spinner.give_head_start();
                }
                (0..polls).position(|_| {
                    hint::spin_loop();
                    waiter.has_events(awaited) || connection.version.load(Relaxed) != version
                })
            }
            // An adapter's queue can be polled only under the lock. The pause lets others take it.
            _ => {
                (0..4).for_each(|_| hint::spin_loop());
                Some(1)
            }
        });
        this.spinners[side].adjust_head_start(is_streaming && misses == Some(0));
        (this, misses.is_some())
    }

    /// Runs the timers that the call depends on, and notifies a peer whose help it needs. Returns
    /// how soon this has to be done again.
    #[inline(never)]
    fn prepare_to_stall(&mut self, wait: Wait) -> Option<Duration> {
        let next_tick = self.stage.open()?.tick_transfers(runtime::now);
        self.notify(|_, port| port.notify_peer(!wait.is_read()));
        next_tick
    }

    #[inline(never)]
    fn sleep_until_done<T>(
        mut self,
        wait: Wait,
        timeout: Option<Duration>,
        mut stopwatch: Stopwatch,
        call: &mut dyn FnMut(&mut Engine) -> io::Result<T>,
    ) -> (Self, io::Result<T>) {
        let mut retry = |inner: &mut Inner| {
            Some(inner.engine().and_then(&mut *call)).filter(|outcome| !is_would_block(outcome))
        };
        let wants_room = |inner: &mut Inner| {
            !wait.is_read() || inner.stage.open().is_some_and(|engine| engine.wants_room())
        };
        let connection = self.connection();
        loop {
            let for_room = wants_room(&mut self);
            let _in_group = connection.group.as_ref().map(|group| group.add_sleeper());
            let (sleeper, on) = if let Some(waiter) = connection.waiter.get() {
                (Sleeper::Fabric(waiter, waiter.arm(for_room)), SleepOn::Fabric)
            } else if let Some(fd) = self.event_fd()
                && let Some(parker) = Parker::current()
            {
                (Sleeper::EventFd(fd, parker), SleepOn::EventFd)
            } else {
                (Sleeper::Futex, SleepOn::Futex)
            };
            let sleep = Sleep { on, for_room };
            self.notify(|notifier, port| notifier.prepare_sleep(port, sleep));
            let next_tick = self.prepare_to_stall(wait);
            if let Some(outcome) = retry(&mut self) {
                return (self, outcome);
            }
            let left = timeout.map(|timeout| timeout.saturating_sub(stopwatch.elapsed()));
            if left == Some(Duration::ZERO) {
                return (self, Err(would_block()));
            }
            if wants_room(&mut self) && !for_room {
                continue;
            }
            // That last try may have moved on, and stalled anew.
            let limit = [left, next_tick, self.prepare_to_stall(wait)].into_iter().flatten().min();
            self.count(|stats| &mut stats.wakeups);
            let is_interrupted;
            (self, is_interrupted) = self.sleep(sleeper, sleep, limit);
            if let Some(outcome) = retry(&mut self) {
                return (self, outcome);
            }
            // The kernel applies SA_RESTART only to a futex wait with no timeout.
            let has_kernel_decided = on != SleepOn::EventFd && limit.is_none();
            if is_interrupted
                && !wait.is_committed()
                && (has_kernel_decided || timeout.is_some() || !every_handler_restarts())
            {
                return (self, Err(Errno::INTR.into()));
            }
        }
    }

    /// Sleeps once, with the lock released. True if a signal ended the sleep.
    fn sleep(mut self, sleeper: Sleeper, sleep: Sleep, limit: Option<Duration>) -> (Self, bool) {
        let connection = self.connection();
        let waker = if let Sleeper::EventFd(_, parker) = &sleeper {
            parker.park();
            Some(Waker::from(parker.clone()))
        } else {
            None
        };
        let version = connection.version.load(Relaxed);
        self.notify(|notifier, port| notifier.begin_sleep(port, sleep, waker.as_ref()));
        drop(self);

        let timespec = limit.and_then(|limit| limit.try_into().ok());
        let (is_interrupted, saw_event) = match sleeper {
            Sleeper::Fabric(waiter, armed) => (waiter.sleep(armed, limit).is_err(), false),
            Sleeper::EventFd(fd, parker) => {
                // SAFETY: the queue pair, and so its event descriptor, lives as long as the connection.
                let fd = unsafe { BorrowedFd::borrow_raw(fd) };
                let mut fds =
                    [PollFd::new(&fd, PollFlags::IN), PollFd::new(&parker, PollFlags::IN)];
                let polled = poll(&mut fds, timespec.as_ref());
                parker.resume(!fds[1].revents().is_empty());
                (polled == Err(Errno::INTR), !fds[0].revents().is_empty())
            }
            Sleeper::Futex => {
                let flags = futex::Flags::PRIVATE;
                let waited = futex::wait(&connection.version, flags, version, timespec.as_ref());
                (waited == Err(Errno::INTR), false)
            }
        };
        let mut this = connection.enter();
        this.notify(|notifier, port| notifier.end_sleep(port, sleep, waker.as_ref(), saw_event));
        (this, is_interrupted)
    }

    #[inline(always)]
    pub(super) fn count(&mut self, counter: impl FnOnce(&mut Stats) -> &mut u64) {
        if let Some(engine) = self.stage.open() {
            *counter(engine.stats_mut()) += 1;
        }
    }
}

/// Whether whichever handler has just run asked for SA_RESTART.
fn every_handler_restarts() -> bool {
    let faults =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP];
    (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)).all(|signal| {
        // SAFETY: the struct is plain data, and the call only fills it in.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        };
        matches!(action.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN)
            || action.sa_flags & libc::SA_RESTART != 0
    })
}
