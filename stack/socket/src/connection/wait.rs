//! How a blocking call waits: spin, then arm, look once more, and sleep.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;
use std::time::Duration;
use std::{hint, io, mem, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use sdp_fabric::Awaited;
use smallvec::SmallVec;

use super::{Connection, Guard, Inner};
use crate::background::Watch;
use crate::engine::{Engine, is_would_block, would_block};
use crate::runtime::parker::Parker;
use crate::spin::{STREAMING_AFTER, Spin, Stopwatch};
use crate::{Readiness, RecvPoll};

/// Looks at the fabric between two looks at the clock.
const LOOKS: u32 = 128;

/// While the peer copies this much by RDMA, spinning would only double the CPU time.
const WORTH_SLEEPING: usize = 1 << 20;

/// A member of a completion group has no descriptor to sleep on, so it polls this often.
const GROUP_NAP: Duration = Duration::from_millis(1);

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
    pub(super) fn is_read(self) -> bool {
        matches!(self, Self::Read)
    }

    #[inline(always)]
    pub(super) fn is_committed(self) -> bool {
        matches!(self, Self::Loan | Self::Close(Some(_)))
    }

    pub(super) fn interest(self) -> Readiness {
        if self.is_read() { Readiness::READ } else { Readiness::WRITE }
    }
}

/// The circumstances of one try of a call.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    pub may_block: bool,
    /// The call has just seen a message arrive, in a conversation.
    pub expects_one: bool,
}

const RETRY: Attempt = Attempt { may_block: true, expects_one: false };

impl Connection {
    #[inline(always)]
    pub(super) fn wait<'a, T>(
        &'a self,
        mut inner: Guard<'a>,
        wait: Wait,
        mut call: impl FnMut(&mut Engine, Attempt) -> io::Result<T>,
    ) -> (Guard<'a>, io::Result<T>) {
        let timeout = match wait {
            Wait::Read => inner.options.read_timeout,
            Wait::Write | Wait::Close(None) => inner.options.write_timeout,
            Wait::Loan => None,
            Wait::Close(limit) => limit,
        };
        let (side, setting) = (usize::from(!wait.is_read()), inner.options.recv_poll);
        let peer_is_copying = !wait.is_read()
            && setting == RecvPoll::Adaptive
            && inner.open().is_some_and(|engine| engine.advertised_len() > WORTH_SLEEPING);
        let mut spin = if peer_is_copying {
            Spin::default()
        } else {
            inner.spinners[side].start(setting, timeout)
        };
        let mut stopwatch = Stopwatch::default();
        while spin.has_budget() {
            let saw_news;
            (inner, saw_news) = self.spin(inner, wait);
            let retry = Attempt { expects_one: inner.reads_in_a_row < STREAMING_AFTER, ..RETRY };
            let outcome = inner.engine().and_then(|engine| call(engine, retry));
            if !is_would_block(&outcome) {
                inner.spinners[side].hit();
                inner.count(|stats| &mut stats.poll_hits);
                return (inner, outcome);
            }
            if (spin.count_round() || !saw_news)
                && spin.expire(
                    self.time_spin(&mut inner, wait, &mut stopwatch),
                    &mut inner.spinners[side],
                )
            {
                inner.count(|stats| &mut stats.poll_misses);
            }
        }
        self.sleep_until_done(inner, wait, timeout, stopwatch, &mut call)
    }

    /// Watches the fabric for a moment with the lock released. True if it showed something.
    #[inline(always)]
    fn spin<'a>(&'a self, mut inner: Guard<'a>, wait: Wait) -> (Guard<'a>, bool) {
        self.spread_news(&mut inner);
        let awaited: Option<Awaited> = inner.open().and_then(|engine| {
            let room =
                engine.wants_room() || (wait == Wait::Write && engine.is_stalled_by_fabric());
            engine.link().awaited(room)
        });
        let is_streaming = match wait {
            Wait::Read => inner.reads_in_a_row >= STREAMING_AFTER,
            _ => awaited.is_some_and(|awaited| awaited.includes_room()),
        };
        let side = usize::from(!wait.is_read());
        let (version, spinner) = (self.version.load(Relaxed), inner.spinners[side]);
        inner.waiters += 1;
        drop(inner);
        let misses = match (self.waiter.get(), &awaited) {
            (Some(waiter), Some(awaited)) => {
                if is_streaming {
                    spinner.give_head_start();
                }
                (0..LOOKS).position(|_| {
                    hint::spin_loop();
                    waiter.has_events(awaited) || self.version.load(Relaxed) != version
                })
            }
            // An adapter's queue can be polled only under the lock. The pause lets others take it.
            _ => {
                (0..4).for_each(|_| hint::spin_loop());
                Some(1)
            }
        };
        let mut inner = self.enter();
        inner.waiters -= 1;
        inner.spinners[side].adjust_head_start(is_streaming && misses == Some(0));
        (inner, misses.is_some())
    }

    #[inline(never)]
    fn time_spin(&self, inner: &mut Inner, wait: Wait, stopwatch: &mut Stopwatch) -> Duration {
        let elapsed = stopwatch.elapsed();
        // A long spin has the duties of a sleep.
        if elapsed > Duration::from_micros(200) {
            self.prepare_to_stall(inner, wait);
        }
        elapsed
    }

    /// Returns how soon this has to be done again.
    fn prepare_to_stall(&self, inner: &mut Inner, wait: Wait) -> Option<Duration> {
        let engine = inner.open()?;
        let next_tick = engine.tick_transfers(self.background.started.elapsed());
        if !wait.is_read() || engine.owes() || engine.protocol().sink.is_cancelling() {
            engine.notify_peer();
        }
        next_tick
    }

    #[inline(never)]
    fn sleep_until_done<'a, T>(
        &'a self,
        mut inner: Guard<'a>,
        wait: Wait,
        timeout: Option<Duration>,
        mut stopwatch: Stopwatch,
        call: &mut dyn FnMut(&mut Engine, Attempt) -> io::Result<T>,
    ) -> (Guard<'a>, io::Result<T>) {
        let mut attempt = |inner: &mut Inner| {
            Some(inner.engine().and_then(|engine| call(engine, RETRY)))
                .filter(|outcome| !is_would_block(outcome))
        };
        loop {
            let wants_room = |inner: &mut Inner| {
                !wait.is_read() || inner.open().is_some_and(|engine| engine.wants_room())
            };
            let room = wants_room(&mut inner);
            let waiter = self.waiter.get().map(|waiter| (waiter, waiter.arm(room)));
            if waiter.is_none() {
                self.arm_for_sleep(&mut inner, room);
            }
            let next_tick = self.prepare_to_stall(&mut inner, wait);
            if let Some(outcome) = attempt(&mut inner) {
                return (inner, outcome);
            }
            let left = timeout.map(|timeout| timeout.saturating_sub(stopwatch.elapsed()));
            if left == Some(Duration::ZERO) {
                return (inner, Err(would_block()));
            }
            if wants_room(&mut inner) && !room {
                continue;
            }
            // That last try may have moved on, and stalled anew.
            let next_tick =
                self.prepare_to_stall(&mut inner, wait).into_iter().chain(next_tick).min();
            let nap = left.into_iter().chain(next_tick).min();
            self.spread_news(&mut inner);
            inner.count(|stats| &mut stats.wakeups);
            (inner.waiters, inner.sleepers) = (inner.waiters + 1, inner.sleepers + 1);
            let slept;
            (inner, slept) = match waiter {
                Some((waiter, armed)) => {
                    drop(inner);
                    let slept = waiter.sleep(armed, nap);
                    (self.enter(), slept)
                }
                None => self.sleep_on_descriptors(inner, nap),
            };
            (inner.waiters, inner.sleepers) = (inner.waiters - 1, inner.sleepers - 1);
            if let Some(outcome) = attempt(&mut inner) {
                return (inner, outcome);
            }
            // The kernel restarts only a futex wait with no timeout by itself.
            let kernel_decided = waiter.is_some() && nap.is_none();
            if let Err(interrupted) = slept
                && !wait.is_committed()
                && (kernel_decided || timeout.is_some() || !every_handler_restarts())
            {
                return (inner, Err(interrupted));
            }
        }
    }

    fn arm_for_sleep(&self, inner: &mut Inner, room: bool) {
        // In a run of short sleeps the doorbell is this thread's alone. A visit ends that.
        let is_alone =
            inner.care.is_visit_near() && inner.care.claims == 0 && inner.wakers.is_empty();
        // If this fails the background thread is woken too, and passes the news on.
        let _ = self.watch_doorbell(inner, (!is_alone).then_some(Watch::PatientDoorbell));
        if let Some(engine) = inner.open() {
            engine.link().arm(room);
            inner.care.armed = true;
        }
    }

    fn sleep_on_descriptors<'a>(
        &'a self,
        mut inner: Guard<'a>,
        nap: Option<Duration>,
    ) -> (Guard<'a>, io::Result<()>) {
        let alarm = Parker::current().inspect(|parker| parker.park());
        let doorbell = inner.doorbell();
        let is_deaf = alarm.is_none() || (doorbell.is_none() && inner.open().is_some());
        let nap = nap.into_iter().chain(is_deaf.then_some(GROUP_NAP)).min();
        inner.alarms.extend(alarm.clone());
        drop(inner);

        // SAFETY: the queue pair, and so its doorbell, lives as long as the connection.
        let doorbell = doorbell.map(|fd| unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) });
        let fds = doorbell.iter().map(|fd| PollFd::new(fd, PollFlags::IN));
        let mut fds: SmallVec<[_; 2]> =
            fds.chain(alarm.iter().map(|fd| PollFd::new(fd, PollFlags::IN))).collect();
        let polled = poll(&mut fds, nap.and_then(|nap| nap.try_into().ok()).as_ref());
        let rang = doorbell.is_some() && !fds[0].revents().is_empty();

        let mut inner = self.enter();
        if let Some(alarm) = &alarm {
            inner.alarms.retain(|known| !Arc::ptr_eq(known, alarm));
            alarm.resume(fds.last().is_some_and(|fd| !fd.revents().is_empty()));
        }
        if rang {
            if inner.care.doorbell.is_some() {
                self.background.note_answer();
            }
            self.drain_doorbell(&mut inner, false);
            if !inner.wakers.is_empty() {
                self.arm_doorbell(&mut inner);
            }
        }
        (inner, if polled == Err(Errno::INTR) { Err(Errno::INTR.into()) } else { Ok(()) })
    }

    pub(super) fn wake_threads(&self, inner: &mut Inner) {
        self.version.fetch_add(1, Relaxed);
        if inner.sleepers > 0
            && let Some(waiter) = self.waiter.get()
        {
            waiter.wake();
        }
        inner.alarms.drain(..).for_each(Wake::wake);
    }
}

impl Inner {
    #[inline(always)]
    fn count(&mut self, counter: impl FnOnce(&mut crate::Stats) -> &mut u64) {
        if let Some(engine) = self.open() {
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
