//! What other processes, and the end of this one, mean for a connection.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{Connection, POLL_INTERVAL};
use crate::carrier::Events;
use crate::guard::lock;
use crate::kernel::{self, borrow};
use crate::process;
use crate::upgrade::fork_state::Pages;
use crate::upgrade::{agent, diag, tcp};

/// How long a `vfork` child waits for the agent to begin the return to TCP. An agent that has not
/// begun by then does not share the child's memory, and never will.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);

const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Connection {
    /// Call before each use. After a fork, the first one may have to get the connection back.
    #[inline]
    pub fn adopt(&self) {
        if !self.is_adopted() {
            self.become_user();
        }
    }

    #[inline]
    pub fn is_adopted(&self) -> bool {
        !self.needs_adoption.load(SeqCst)
    }

    #[cold]
    fn become_user(&self) {
        lock(&self.state).shared.add_user();
        self.await_tcp(|driver| driver != process::id());
        self.needs_adoption.store(false, SeqCst);
    }

    /// Keeps it on TCP for good. A `vfork` child may call this, so it touches no stream.
    pub fn pin(&self, reason: &'static str) {
        lock(&self.state).pin(reason);
        if let Some(fd) = self.descriptor().filter(|_| !process::in_vfork_child()) {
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
            let Some(driver) = state.shared.driver().filter(|pid| is_in_the_way(*pid)) else {
                return;
            };
            let is_unheard =
                state.bypass.as_ref().is_some_and(|bypass| !bypass.state.is_going_back());
            if is_unheard && began.elapsed() > AGENT_TIMEOUT && process::in_vfork_child() {
                return;
            }
            if driver != process::id() && is_dead(driver) {
                if let Some(fd) = self.descriptor().filter(|_| state.shared.is_fragile.load(SeqCst))
                {
                    tcp::reset(borrow(fd));
                }
                state.shared.is_pinned.store(true, SeqCst);
                return state.shared.stop_driving();
            }
            state.shared.is_recalled.store(true, SeqCst);
            drop(state);
            agent::recall(driver);
            thread::sleep((began.elapsed() / 4).clamp(POLL_INTERVAL, LONGEST_POLL_INTERVAL));
        }
    }

    pub fn share(&self, pages: &mut Pages) {
        let mut state = lock(&self.state);
        if state.has_let_go {
            return;
        }
        if !state.shared.is_shared() {
            if agent::wake_word_of(process::id()).is_none() || !state.shared.share(pages) {
                drop(state);
                return self.pin("there was no memory to share it");
            }
            let is_in_use = state.rendezvous.is_some()
                || state.bypass.is_some()
                || state.in_kernel != [0; 2]
                || self.was_polled.load(Relaxed);
            if is_in_use {
                state.shared.add_user()
            } else {
                self.needs_adoption.store(true, SeqCst)
            }
        }
        state.shared.add_holder();
    }

    pub fn forked(&self) {
        let mut state = lock(&self.state);
        (state.rendezvous, state.bypass, state.in_kernel) = (None, None, [0; 2]);
        (state.activity, state.setbacks) = (0, 0);
        state.throttle.review(|| false);
        self.routing.store(Events::all().bits(), SeqCst);
        self.needs_adoption.store(true, SeqCst);
    }

    /// This process is no longer a holder. With `closes`, it will make no more calls either.
    pub fn let_go(self: &Arc<Self>, closes: bool) {
        self.with(|state| {
            if std::mem::replace(&mut state.has_let_go, true) {
                return;
            }
            if closes {
                state.rendezvous = None;
                state.bypass.iter_mut().for_each(|bypass| bypass.advance(&state.shared));
            }
            let has_others = state.shared.remove_holder();
            if !has_others {
                self.report(state, None);
            }
            let Some(bypass) = &mut state.bypass else { return };
            let is_in_transit = !bypass.ends.is_on_one_host && !bypass.state.is_lost();
            if has_others || is_in_transit || bypass.state.is_going_back() {
                bypass.state.go_back();
                bypass.advance(&state.shared);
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
            thread::sleep(POLL_INTERVAL * 5);
        }
    }

    pub fn rejoin(&self) {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.has_let_go) {
            state.shared.add_holder();
            self.needs_adoption.store(true, SeqCst);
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
