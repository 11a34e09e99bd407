//! Notices a lost link on iWARP, where Sends complete unacknowledged and TCP retries for minutes.
//!
//! While work is unconfirmed a timer ticks. A tick with no word from the peer sends a probe, and
//! too many ticks without progress end the connection. An idle connection has no timer running.

use std::os::fd::BorrowedFd;
use std::{io, mem};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::fork::Descriptor;

const TICK_SECONDS: i64 = 1;
const SILENT_TICKS: u32 = 6;

pub(super) enum Verdict {
    Wait,
    /// Send a probe, and call [`Watchdog::probed`] if there was room for it.
    Probe,
    Lost,
}

pub(super) struct Watchdog {
    /// An epoll set of the timer and the connection manager's channel.
    lifeline: Descriptor,
    timer: Descriptor,
    running: bool,
    /// The count of requests, up to and including the last probe.
    probe: u64,
    completed: u64,
    received: u64,
    silent_ticks: u32,
}

impl Watchdog {
    pub fn new(channel: BorrowedFd<'_>) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Descriptor::owned(time::timerfd_create(TimerfdClockId::Monotonic, flags)?);
        let lifeline = Descriptor::owned(epoll::create(CreateFlags::CLOEXEC)?);
        for source in [channel, timer.get()] {
            epoll::add(lifeline.get(), source, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self {
            lifeline,
            timer,
            running: false,
            probe: 0,
            completed: 0,
            received: 0,
            silent_ticks: 0,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.lifeline.get()
    }

    #[inline]
    pub fn run(&mut self, running: bool) {
        if mem::replace(&mut self.running, running) != running {
            let period = Timespec { tv_sec: if running { TICK_SECONDS } else { 0 }, tv_nsec: 0 };
            let setting = Itimerspec { it_interval: period, it_value: period };
            time::timerfd_settime(self.timer.get(), TimerfdTimerFlags::empty(), &setting)
                .expect("a timer takes a valid period");
            self.silent_ticks = 0;
        }
    }

    /// Drains the timer. Ticks that this process slept through count as one.
    pub fn ticked(&self) -> bool {
        rustix::io::read(self.timer.get(), &mut [0; 8]).is_ok()
    }

    /// Judges a tick by the counts of requests queued and completed, and of messages received.
    pub fn judge(&mut self, (queued, completed): (u64, u64), received: u64) -> Verdict {
        let heard = mem::replace(&mut self.received, received) != received;
        let moved = mem::replace(&mut self.completed, completed) != completed;
        self.silent_ticks = if heard || moved { 0 } else { self.silent_ticks + 1 };
        let answered = completed >= self.probe;
        if answered && queued == self.probe {
            self.run(false);
            Verdict::Wait
        } else if self.silent_ticks >= SILENT_TICKS {
            Verdict::Lost
        } else if answered && !heard {
            Verdict::Probe
        } else {
            Verdict::Wait
        }
    }

    pub fn probed(&mut self, queued: u64) {
        self.probe = queued;
    }
}
