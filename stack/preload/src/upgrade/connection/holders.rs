//! What other processes, and the end of this one, mean for a connection.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sockets_direct::internal;

use super::{Connection, POLL_INTERVAL, State};
use crate::carrier::{Direction, Events};
use crate::guard::{Outcome, Stop, lock};
use crate::kernel::{self, borrow};
use crate::log::{self, Level};
use crate::shared::Pages;
use crate::upgrade::fork_state::ForkSharedState;
use crate::upgrade::patience::ANSWER_TIMEOUT;
use crate::upgrade::{Reason, agent, diag, tcp, threshold};
use crate::{process, signals, threads};

/// How long a `vfork` child waits for the agent to begin the return to TCP. An agent that has not
/// begun by then does not share the child's memory, and never will.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The longest wait for a peer without whom bytes would be lost. The connection is reset after it.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// By then the driver has gone on without a peer that does not answer, as far as it can.
const SHORT_WAIT: Duration = ANSWER_TIMEOUT.saturating_add(Duration::from_millis(200));

const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How far another process, the driver, has come in giving the connection back to TCP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handover {
    Pending,
    /// TCP takes writes, and only unread bytes have yet to come.
    OfReadsOnly,
    Done,
}

/// What a call needs of the return to TCP, if the peer does not answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// TCP takes writes in their order. The agent does the rest when the peer goes on.
    Writable,
    /// The bypass has ended, since no agent may be there later.
    Complete,
}

pub fn sleep_since(began: Instant) {
    thread::sleep((began.elapsed() / 4).clamp(POLL_INTERVAL, LONGEST_POLL_INTERVAL));
}

impl Connection {
    /// Call before each use. After a fork, the first one may have to get the connection back.
    #[inline]
    pub fn adopt(self: &Arc<Self>) {
        if !self.is_adopted() {
            self.become_user(None);
        }
    }

    /// As [`adopt`](Self::adopt), for one read or write.
    #[inline]
    pub fn adopt_for(self: &Arc<Self>, direction: Direction) {
        if !self.is_adopted() {
            self.become_user(Some(direction));
        }
    }

    #[inline]
    pub fn is_adopted(&self) -> bool {
        !self.needs_adoption.load(SeqCst)
    }

    /// If that takes long, calls find the socket not ready until the agent has seen it through.
    /// Where no agent can be had, only a write goes ahead before the end.
    #[cold]
    fn become_user(self: &Arc<Self>, direction: Option<Direction>) {
        lock(&self.state).shared.add_user();
        let began = Instant::now();
        loop {
            let mut state = lock(&self.state);
            state.handover = self.recall(&state);
            let may_write = state.handover == Handover::OfReadsOnly;
            let is_overdue = may_write || began.elapsed() > SHORT_WAIT;
            let mut is_adopted = state.handover == Handover::Done;
            if !is_adopted && is_overdue && !signals::is_in_handler() {
                agent::adopt(self);
                drop(state);
                is_adopted = agent::serve(self);
                state = lock(&self.state);
                if !is_adopted {
                    agent::dismiss(self);
                }
            }
            if is_adopted || (may_write && direction == Some(Direction::Out)) {
                let before = self.routing.load(SeqCst);
                self.settle(&mut state);
                drop(state);
                self.needs_adoption.fetch_and(!is_adopted, SeqCst);
                if Events::from_bits_truncate(before ^ self.routing.load(SeqCst)) != Events::empty()
                {
                    self.reroute();
                }
                return;
            }
            drop(state);
            sleep_since(began);
        }
    }

    pub(super) fn check_handover(&self, state: &mut State) -> Handover {
        if state.handover != Handover::Done {
            state.handover = if state.has_let_go { Handover::Done } else { self.recall(state) };
        }
        state.handover
    }

    /// Asks another process that has the bypass to end it.
    fn recall(&self, state: &State) -> Handover {
        let shared = &state.shared;
        let Some(driver) = shared.driver().filter(|pid| *pid != process::id()) else {
            return Handover::Done;
        };
        shared.set_reason(Reason::SeveralUsers);
        if is_dead(driver) {
            // A peer that lives sends the unread bytes again before its FIN.
            let is_cut = |fd: &RawFd| {
                shared.is_fragile.load(SeqCst)
                    || (tcp::has_fin_or_reset(borrow(*fd))
                        && state.has_all_from_sdp() == Some(false))
            };
            match self.descriptor().filter(is_cut) {
                Some(fd) => tcp::reset(borrow(fd)),
                None => shared.is_end_in_doubt.store(true, SeqCst),
            }
            shared.pin(Reason::DriverDied);
            shared.stop_driving();
            return Handover::Done;
        }
        if !shared.is_recalled.swap(true, SeqCst) {
            agent::recall(driver);
        }
        if shared.is_released.load(SeqCst) { Handover::OfReadsOnly } else { Handover::Pending }
    }

    /// Counts every holder as a user, and recalls the connection without waiting for it.
    pub fn share_use(&self) {
        let shared = &lock(&self.state).shared;
        if shared.has_others() {
            shared.add_all_as_users();
            if let Some(driver) = shared.driver() {
                shared.set_reason(Reason::SeveralUsers);
                shared.is_recalled.store(true, SeqCst);
                agent::recall(driver);
            }
        }
    }

    pub fn is_shared_or_pinned(&self) -> bool {
        let shared = &lock(&self.state).shared;
        shared.has_others() || shared.is_pinned.load(SeqCst)
    }

    /// As [`begin_pinning`](Self::begin_pinning), unless it is pinned already.
    pub fn ensure_pinning(&self, reason: Reason) {
        if !lock(&self.state).shared.is_pinned.load(SeqCst) {
            self.begin_pinning(reason);
        }
    }

    /// Keeps it on TCP for good. A `vfork` child may call this, so it touches no stream.
    pub fn pin(&self, reason: Reason, until: Until) {
        self.begin_pinning(reason);
        self.await_tcp(until);
    }

    /// The part of [`pin`](Self::pin) that does not wait.
    pub fn begin_pinning(&self, reason: Reason) {
        let state = lock(&self.state);
        state.shared.pin(reason);
        state.shared.driver().into_iter().for_each(agent::recall);
        if !process::in_vfork_child() {
            self.descriptor().inspect(|fd| diag::set_mark(*fd, false));
            self.report(&state);
        }
    }

    /// It takes no reference to the socket, whose last one would close the connection under its lock.
    fn descriptor(&self) -> Option<RawFd> {
        Some(self.fd.load(SeqCst)).filter(|fd| *fd >= 0)
    }

    /// One of the program's descriptors for the socket, or `None` once it has closed them all.
    pub fn set_descriptor(&self, fd: Option<RawFd>) {
        self.fd.store(fd.unwrap_or(-1), SeqCst);
    }

    /// Waits for the return to TCP that has been asked for.
    #[cold]
    pub fn await_tcp(&self, until: Until) {
        let began = Instant::now();
        loop {
            let state = lock(&self.state);
            // A stopped peer may have died since, and a read would find its FIN before its bytes.
            let has_died = |fd| began.elapsed() < SHORT_WAIT && tcp::has_fin_or_reset(borrow(fd));
            let is_released =
                state.shared.is_released.load(SeqCst) && !self.descriptor().is_some_and(has_died);
            let is_done = state.bypass.is_none() && self.recall(&state) == Handover::Done;
            let is_unheard =
                state.bypass.as_ref().is_some_and(|bypass| !bypass.state.is_going_back());
            if is_done
                || (is_released && (until == Until::Writable || state.bypass.is_none()))
                || (is_unheard && began.elapsed() > AGENT_TIMEOUT && process::in_vfork_child())
                || self.gives_up(&state, began)
            {
                return;
            }
            drop(state);
            sleep_since(began);
        }
    }

    /// Only the driver gives up. While that is stopped, other holders wait for it.
    fn gives_up(&self, state: &State, began: Instant) -> bool {
        let Some(bypass) = state.bypass.as_ref().filter(|_| began.elapsed() > LONGEST_WAIT) else {
            return false;
        };
        let message = "resetting a connection that has not got back to TCP in a minute";
        log::write(Level::Error, message);
        tcp::reset(bypass.tcp());
        true
    }

    /// A peer that dies with bytes unread in SDP sends a FIN, and its streams end a moment later.
    /// On TCP that would have been a reset.
    #[cold]
    pub fn confirm_end(self: &Arc<Self>, fd: RawFd) -> Outcome<()> {
        let began = Instant::now();
        let decide = |state: &mut State| {
            if let Some(bypass) = &mut state.bypass {
                if bypass.doubts_end(&state.shared) {
                    return None;
                }
                if bypass.state.is_reset_due() && !bypass.has_whole_stream() {
                    return Some(bypass.take_error());
                }
            }
            if state.shared.is_end_in_doubt.load(SeqCst)
                && tcp::has_fin_or_reset(borrow(fd))
                && state.has_all_from_sdp() != Some(true)
            {
                state.shared.is_end_in_doubt.store(false, SeqCst);
                return Some(Some(libc::ECONNRESET));
            }
            let error =
                state.shared.was_reset.load(SeqCst).then(|| sockopt::socket_error(borrow(fd)));
            Some(error.and_then(|error| error.ok()?.err()).map(|errno| errno.raw_os_error()))
        };
        loop {
            match self.with(decide) {
                Some(error) => return error.map_or(Ok(()), |code| Err(Stop::Errno(code))),
                None => sleep_since(began),
            }
        }
    }

    /// Has it go back for a while. Nobody needs its unread bytes to be in the kernel.
    pub fn begin_suspending(self: &Arc<Self>, reason: Reason) {
        self.with(|state| {
            state.listing.take_if(|_| reason != Reason::ProcessChange);
            if state.rendezvous.take().is_some() || state.bypass.is_some() {
                state.shared.set_reason(reason);
            }
            if let Some(bypass) = &mut state.bypass {
                bypass.state.stop_using_sdp();
                bypass.advance(&state.shared);
            }
        });
    }

    pub fn await_suspension(&self, began: Instant) {
        let is_underway =
            || lock(&self.state).bypass.as_ref().is_some_and(|it| !it.state.is_lost());
        while is_underway() && began.elapsed() < SHORT_WAIT {
            sleep_since(began);
        }
    }

    pub fn share(&self, pages: &mut Pages<ForkSharedState>) {
        let mut state = lock(&self.state);
        if state.has_let_go {
            return;
        }
        if !state.shared.is_shared() {
            if agent::wake_word_of(process::id()).is_none() || !state.shared.share(pages) {
                drop(state);
                return self.pin(Reason::Memory, Until::Complete);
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
        state.bypass.iter().for_each(|bypass| bypass.announce_sharing());
    }

    pub fn forked(&self) {
        let mut state = lock(&self.state);
        if let Some(bypass) = &state.bypass {
            let waiter = internal::waiter(&bypass.data.stream);
            state.inherited = waiter.map(|waiter| (waiter.clone(), bypass.number));
        }
        (state.rendezvous, state.bypass, state.in_kernel) = (None, None, [0; 2]);
        (state.activity, state.setbacks) = (0, 0);
        (state.handover, state.listing) = (Handover::Done, None);
        state.throttle.review(|| false);
        self.routing.store(Events::all().bits(), SeqCst);
        self.needs_adoption.store(true, SeqCst);
    }

    /// This process is no longer a holder. With `closes`, it will make no more calls either.
    pub fn let_go(self: &Arc<Self>, closes: bool) {
        let linger = self.with(|state| {
            if std::mem::replace(&mut state.has_let_go, true) {
                return None;
            }
            if closes {
                if state.rendezvous.is_some() || state.shared.has_moved.load(SeqCst) {
                    threshold::note_end(state.carried(), state.count_on_sdp().iter().sum());
                }
                (state.rendezvous, state.listing) = (None, None);
                state.bypass.iter_mut().for_each(|bypass| bypass.advance(&state.shared));
            }
            let has_others = state.shared.remove_holder();
            if !has_others {
                self.report(state);
            }
            let bypass = state.bypass.as_mut()?;
            state.must_hand_on = has_others
                || state.shared.has_unseen_holders.load(SeqCst)
                || (!bypass.ends.is_on_one_host && !bypass.state.is_lost());
            if state.must_hand_on {
                state.shared.set_reason(Reason::SeveralUsers);
                state.shared.is_recalled.store(true, SeqCst);
                bypass.advance(&state.shared);
            }
            state.is_closing = closes && !state.must_hand_on;
            self.continue_closing(state);
            let bypass = state.bypass.as_mut()?;
            if state.is_closing {
                bypass.shut_down(&state.shared);
                agent::wake(self.clone());
            }
            sockopt::socket_linger(bypass.tcp())
                .ok()?
                .filter(|_| closes && !has_others && !threads::is_ours())
        });
        let began = Instant::now();
        // If no other holder is left after all, the peer must find the socket closed.
        let is_handing_on = || {
            let state = lock(&self.state);
            state.must_hand_on
                && !state.shared.is_released.load(SeqCst)
                && state.bypass.as_ref().is_some_and(|bypass| bypass.is_peer_independent())
        };
        while closes && !threads::is_ours() && is_handing_on() && began.elapsed() < SHORT_WAIT {
            sleep_since(began);
        }
        // The kernel's `close` lingers only if it is the last.
        while linger.is_some_and(|linger| began.elapsed() < linger) && self.has_bypass() {
            sleep_since(began);
        }
    }

    pub(super) fn continue_closing(&self, state: &mut State) {
        if let Some(bypass) = state.bypass.as_mut().filter(|_| state.is_closing)
            && bypass.may_leave(&state.shared, true)
        {
            bypass.say_goodbye();
            state.bypass = None;
            agent::dismiss(self);
        }
    }

    /// After [`let_go`](Self::let_go), whether the process may end or become another program.
    pub fn may_depart(self: &Arc<Self>, began: Instant) -> bool {
        self.with(|state| {
            // It may have a file in the meeting directory.
            state.rendezvous = None;
            let Some(bypass) = &mut state.bypass else { return true };
            bypass.advance(&state.shared);
            (!state.must_hand_on && bypass.may_leave(&state.shared, false))
                || self.gives_up(state, began)
        })
    }

    pub fn rejoin(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.has_let_go) {
            state.shared.add_holder();
            self.needs_adoption.store(true, SeqCst);
            if let Some(bypass) = &mut state.bypass {
                bypass.stay();
                agent::wake(self.clone());
            }
        }
    }
}

impl State {
    /// Whether a driver that has died had read, or given back, all that its peer wrote to SDP. Only
    /// a process that was forked during that move can tell.
    fn has_all_from_sdp(&self) -> Option<bool> {
        let (waiter, number) = self.inherited.as_ref()?;
        (*number == self.shared.moves.load(SeqCst)).then(|| waiter.has_consumed_all())
    }
}

/// A process that nobody has waited for yet counts too.
fn is_dead(pid: i32) -> bool {
    match Pid::from_raw(pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(process)) => kernel::is_readable(process.as_raw_fd()),
        outcome => matches!(outcome, Some(Err(Errno::SRCH))),
    }
}
