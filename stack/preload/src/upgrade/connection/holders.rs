//! What other processes, and the end of this one, mean for a connection.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{Connection, NAP};
use crate::carrier::Events;
use crate::guard::lock;
use crate::kernel::{self, borrow};
use crate::process;
use crate::upgrade::ledger::Pages;
use crate::upgrade::{agent, diag, tcp};

/// An agent that has not even begun to go back by then is not in this process's memory.
const AGENT_PATIENCE: Duration = Duration::from_secs(5);

const LONGEST_NAP: Duration = Duration::from_millis(10);

impl Connection {
    /// Call before each use. After a fork, the first one may have to get the connection back.
    #[inline]
    pub fn claim(&self) {
        if !self.is_claimed() {
            self.become_user();
        }
    }

    #[inline]
    pub fn is_claimed(&self) -> bool {
        !self.is_unclaimed.load(SeqCst)
    }

    #[cold]
    fn become_user(&self) {
        lock(&self.state).ledger.add_user();
        self.await_tcp(|driver| driver != process::id());
        self.is_unclaimed.store(false, SeqCst);
    }

    /// Keeps it on TCP for good. A `vfork` child may call this, so it touches no stream.
    pub fn pin(&self, reason: &'static str) {
        lock(&self.state).pin(reason);
        if let Some(fd) = self.descriptor().filter(|_| !process::is_borrowed()) {
            diag::set_mark(fd, false);
        }
        self.await_tcp(|_| true);
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.socket.upgrade()?.descriptor()
    }

    #[cold]
    fn await_tcp(&self, is_in_the_way: impl Fn(i32) -> bool) {
        let began = Instant::now();
        loop {
            let state = lock(&self.state);
            let Some(driver) = state.ledger.driver().filter(|pid| is_in_the_way(*pid)) else {
                return;
            };
            let is_unheard =
                state.bypass.as_ref().is_some_and(|bypass| !bypass.state.is_going_back());
            if is_unheard && began.elapsed() > AGENT_PATIENCE && process::is_borrowed() {
                return;
            }
            if driver != process::id() && is_dead(driver) {
                if let Some(fd) = self.descriptor().filter(|_| state.ledger.is_fragile.load(SeqCst))
                {
                    tcp::reset(borrow(fd));
                }
                state.ledger.is_pinned.store(true, SeqCst);
                return state.ledger.stop_driving();
            }
            state.ledger.is_recalled.store(true, SeqCst);
            drop(state);
            agent::recall(driver);
            thread::sleep((began.elapsed() / 4).clamp(NAP, LONGEST_NAP));
        }
    }

    pub fn share(&self, pages: &mut Pages) {
        let mut state = lock(&self.state);
        if state.has_let_go {
            return;
        }
        if !state.ledger.is_shared() {
            if agent::bell_of(process::id()).is_none() || !state.ledger.share(pages) {
                drop(state);
                return self.pin("there was no memory to share it");
            }
            let is_in_use = state.meeting.is_some()
                || state.bypass.is_some()
                || state.in_kernel != [0; 2]
                || self.was_polled.load(Relaxed);
            if is_in_use { state.ledger.add_user() } else { self.is_unclaimed.store(true, SeqCst) }
        }
        state.ledger.add_holder();
    }

    pub fn forked(&self) {
        let mut state = lock(&self.state);
        (state.meeting, state.bypass, state.in_kernel) = (None, None, [0; 2]);
        (state.activity, state.setbacks) = (0, 0);
        state.brake.review(|| false);
        self.routing.store(Events::all().bits(), SeqCst);
        self.is_unclaimed.store(true, SeqCst);
    }

    /// This process is no longer a holder. With `closes`, it will make no more calls either.
    pub fn let_go(self: &Arc<Self>, closes: bool) {
        self.with(|state| {
            if std::mem::replace(&mut state.has_let_go, true) {
                return;
            }
            if closes {
                state.meeting = None;
                state.bypass.iter_mut().for_each(|bypass| bypass.advance(&state.ledger));
            }
            let has_others = state.ledger.remove_holder();
            if !has_others {
                self.report(state, None);
            }
            let Some(bypass) = &mut state.bypass else { return };
            let is_in_transit = !bypass.ends.is_on_one_host && !bypass.state.is_lost();
            if has_others || is_in_transit || bypass.state.is_going_back() {
                bypass.state.go_back();
                bypass.advance(&state.ledger);
            } else if closes {
                bypass.say_goodbye();
                state.bypass = None;
                agent::dismiss(self);
            }
        });
    }

    pub fn await_handover(&self, deadline: Instant) {
        let is_going_back =
            || lock(&self.state).bypass.as_ref().is_some_and(|it| it.state.is_going_back());
        while is_going_back() && Instant::now() < deadline {
            thread::sleep(NAP * 5);
        }
    }

    pub fn rejoin(&self) {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.has_let_go) {
            state.ledger.add_holder();
            self.is_unclaimed.store(true, SeqCst);
        }
    }
}

/// A process that nobody has waited for yet counts too.
fn is_dead(pid: i32) -> bool {
    match Pid::from_raw(pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(process)) => kernel::is_readable(process.as_raw_fd()),
        outcome => matches!(outcome, Some(Err(Errno::SRCH))),
    }
}
