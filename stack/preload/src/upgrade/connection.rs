//! One TCP connection's way from plain to moved and back, in one process.

mod holders;
mod passing;
mod status;

use std::net::SocketAddr;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::fcntl_dupfd_cloexec;
use sdp_proto::upgrade::{Reading, Writing};
use sockets_direct::internal::{Waiter, background::Hold};

use super::agent::{self, Need};
use super::budget::Grant;
use super::bypass::Bypass;
use super::counters::Counters;
use super::ends::Ends;
use super::fork_state::ForkSharedState;
use super::rendezvous::{Progress, Rendezvous};
use super::throttle::{PIECE, SHORT_STREAM, TcpThrottle};
use super::{Reason, diag, tcp, threshold};
use crate::carrier::{Direction, Events};
use crate::guard::lock;
use crate::kernel::{self, borrow};
use crate::report::{self, Role};
use crate::shared::Shareable;
use crate::socket::Socket;
use crate::{config, private, signals};
pub use holders::{Handover, Until, sleep_since};
pub use passing::take_role;

/// A call that moves this much counts as one more call.
const BYTES_PER_CALL: usize = 5 << 10;

/// How long a call waits for a rendezvous that the peer is known to have joined. Moving at once is
/// for tests, which wait longer, and also wait for a peer that may never come.
const RENDEZVOUS_TIMEOUT: Duration = Duration::from_millis(10);

const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Each setback doubles the activity that the next try needs, up to this many times.
const MOST_SETBACKS: u32 = 6;

/// Flags beside the kernel's events in [`Connection::routing`].
const SPINS: u32 = 1 << 16;
const HAS_BYPASS: u32 = 1 << 17;
const IS_PLAIN_FOR_GOOD: u32 = 1 << 18;

pub struct Connection {
    state: Mutex<State>,
    socket: Weak<Socket>,
    fd: AtomicI32,
    role: Role,
    trusts_other_hosts: bool,
    /// For the report.
    server: Option<SocketAddr>,
    id: report::Id,
    routing: AtomicU32,
    /// The connection has been shared by a fork, and this process is not yet recorded as a user.
    needs_adoption: AtomicBool,
    was_polled: AtomicBool,
}

pub struct State {
    pub(super) shared: Shareable<ForkSharedState>,
    rendezvous: Option<Box<Rendezvous>>,
    pub(super) bypass: Option<Box<Bypass>>,
    pub(super) throttle: TcpThrottle,
    /// The calls that are under way in the kernel, in each direction.
    pub(super) in_kernel: [u32; 2],
    /// The calls since the connection began, or since the last setback.
    activity: usize,
    /// Moves that failed or ended.
    setbacks: u32,
    pub(super) handover: Handover,
    /// In a forked child, the counts of the parent's data stream, and the number of that move.
    inherited: Option<(Waiter, u32)>,
    has_let_go: bool,
    /// It has let go, and others need the connection to be back on TCP.
    must_hand_on: bool,
    /// The last holder has closed it, and the bypass stays only for the peer's sake.
    is_closing: bool,
    /// The bypass ended with the peer's stream, so what TCP carries now is only the end.
    has_peer_left: bool,
    pub(super) counters: Counters,
    /// Keeps a connection that has moved in `sdp stat`.
    listing: Option<Hold>,
}

impl Wake for Connection {
    fn wake(self: Arc<Self>) {
        agent::wake(self);
    }
}

impl Connection {
    pub(super) fn new(
        socket: &Arc<Socket>,
        fd: RawFd,
        role: Role,
        server: Option<SocketAddr>,
    ) -> Arc<Self> {
        let plain = Events::all().bits();
        Arc::new(Self {
            state: Mutex::new(State {
                shared: Shareable::Private(Default::default()),
                rendezvous: None,
                bypass: None,
                throttle: TcpThrottle::default(),
                in_kernel: [0; 2],
                activity: 0,
                setbacks: 0,
                handover: Handover::Done,
                inherited: None,
                has_let_go: false,
                must_hand_on: false,
                is_closing: false,
                has_peer_left: false,
                counters: Counters::default(),
                listing: None,
            }),
            socket: Arc::downgrade(socket),
            fd: AtomicI32::new(fd),
            role,
            trusts_other_hosts: socket.notes(|notes| notes.trusts_other_hosts),
            server: server.or_else(|| report::is_wanted().then(|| kernel::local_addr(fd).ok())?),
            id: report::Id::default(),
            routing: AtomicU32::new(plain),
            needs_adoption: AtomicBool::new(false),
            was_polled: AtomicBool::new(false),
        })
    }

    pub fn mutex(&self) -> &Mutex<State> {
        &self.state
    }

    /// Runs `work` under the lock, and then tells pollers of what has changed.
    #[inline]
    pub(super) fn with<T>(self: &Arc<Self>, work: impl FnOnce(&mut State) -> T) -> T {
        self.with_locked(lock(&self.state), work)
    }

    /// As [`with`](Self::with), for a caller that has taken the lock.
    #[inline]
    pub(super) fn with_locked<T>(
        self: &Arc<Self>,
        mut state: MutexGuard<State>,
        work: impl FnOnce(&mut State) -> T,
    ) -> T {
        let before = state.phase();
        let outcome = work(&mut state);
        state.review_throttle();
        if state.phase() != before {
            self.settle(&mut state);
            drop(state);
            self.reroute();
        }
        outcome
    }

    /// Lets pollers leave a connection that has been pinned to the kernel alone.
    pub(super) fn review_routing(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if state.bypass.is_none() && !crate::process::in_vfork_child() {
            state.rendezvous = None;
            state.review_throttle();
            self.settle(&mut state);
            drop(state);
            self.reroute();
        }
    }

    pub(super) fn reroute(&self) {
        self.socket.upgrade().inspect(|socket| socket.rerouted());
    }

    #[cold]
    fn settle(self: &Arc<Self>, state: &mut State) {
        if state.bypass.as_ref().is_some_and(|bypass| bypass.is_over()) {
            self.end_bypass(state);
        }
        let routing = match &state.bypass {
            Some(bypass) => {
                let (events, reading) = (bypass.kernel_events(), bypass.state.reading());
                let spins = reading == Reading::Sdp || !events.intersects(Events::OUT);
                if bypass.state.is_going_back() || bypass.state.is_lost() {
                    agent::wake(self.clone());
                }
                events.bits() | HAS_BYPASS | if spins { SPINS } else { 0 }
            }
            None => match state.handover {
                Handover::Pending => 0,
                Handover::OfReadsOnly => Events::OUT.bits(),
                Handover::Done if state.shared.is_pinned.load(SeqCst) => {
                    Events::all().bits() | IS_PLAIN_FOR_GOOD
                }
                Handover::Done => Events::all().bits(),
            },
        };
        let is_stopped = state.throttle.is_stopped();
        if is_stopped {
            agent::wake(self.clone());
        }
        self.routing.store(routing & if is_stopped { !Events::OUT.bits() } else { !0 }, SeqCst);
    }

    fn end_bypass(&self, state: &mut State) {
        let Some(bypass) = state.bypass.take() else { return };
        state.counters.retire([bypass.read, bypass.carried()[Direction::Out as usize]]);
        state.has_peer_left = bypass.state.peer_has_finished() || !bypass.state.is_going_back();
        // The end that dials has the last word, and says no by closing the streams.
        let was_refused = state.has_peer_left
            && state.count_on_sdp() == [0; 2]
            && tcp::is_established(bypass.tcp());
        drop(bypass);
        if was_refused {
            self.note_refusal(state);
        }
        state.shared.stop_driving();
        state.set_back();
        // Otherwise TCP's first byte will show that it has gone back, and not merely ended.
        if !matches!(state.shared.reason(), Reason::PeerWentBack | Reason::SeveralUsers) {
            self.note_return(state);
        }
    }

    #[inline]
    pub(super) fn is_plain_for_good(&self) -> bool {
        self.routing.load(SeqCst) & IS_PLAIN_FOR_GOOD != 0
    }

    #[inline]
    pub(super) fn kernel_events(&self) -> Events {
        if !self.was_polled.load(Relaxed) {
            self.was_polled.store(true, Relaxed);
        }
        Events::from_bits_truncate(self.routing.load(SeqCst))
    }

    #[inline]
    pub(super) fn has_bypass(&self) -> bool {
        self.routing.load(SeqCst) & HAS_BYPASS != 0
    }

    #[inline]
    pub(super) fn rewards_spinning(&self) -> bool {
        self.routing.load(Relaxed) & SPINS != 0
    }

    /// How much of a write of `len` bytes TCP may have now, unless it may have all.
    pub(super) fn write_limit(&self, state: &mut State, fd: RawFd, len: usize) -> Option<usize> {
        if state.needs_no_write_limit(len) {
            return None;
        }
        let carried = state.carried();
        if state.setbacks > 0 || !state.shared.may_drive() {
            state.throttle = TcpThrottle::Off;
        } else if state.throttle == TcpThrottle::Untried {
            state.throttle = Ends::of(fd, self.role, self.trusts_other_hosts)
                .map_or(TcpThrottle::Untried, TcpThrottle::towards);
        }
        if state.throttle.allowance(carried) == 0 {
            state.throttle.stop();
            state.review_throttle();
        }
        usize::try_from(state.throttle.allowance(carried)).ok().filter(|most| *most < len)
    }

    /// The kernel has finished a call that was left to it.
    pub(super) fn passed(self: &Arc<Self>, socket: &Socket, direction: Direction, count: usize) {
        let is_busy = self.with(|state| {
            let under_way = &mut state.in_kernel[direction as usize];
            *under_way = under_way.saturating_sub(1);
            if count > 0 && state.shared.reason() == Reason::NoByte {
                self.note_so_far(state, Reason::NeverBusy);
            }
            state.shared.count(direction, count);
            state.activity = state.activity.saturating_add(count.min(1) + count / BYTES_PER_CALL);
            if count > 0 && state.bypass.is_none() && !state.has_peer_left {
                self.note_return(state);
            }
            state.invite();
            state.is_due()
        });
        if is_busy && let Some(fd) = socket.descriptor() {
            self.move_if_busy(fd);
        }
    }

    #[cold]
    pub(super) fn move_if_busy(self: &Arc<Self>, fd: RawFd) {
        let begin = |state: &mut State| state.is_due().then(|| self.begin_rendezvous(state, fd));
        let Some(ends) = self.with(begin).flatten() else { return };
        if !agent::serve(self) {
            return self.with(|state| {
                if state.rendezvous.take().is_some() {
                    agent::dismiss(self);
                    self.note_obstacle(state, fd, Reason::NoThread);
                }
            });
        }
        if !ends.is_on_one_host {
            return;
        }
        self.service();
        let began = Instant::now();
        let is_worth_waiting = || {
            let is_imminent = lock(&self.state).rendezvous.as_ref().map(|it| it.is_imminent());
            let timeout = match (is_imminent, config::get().upgrade_after) {
                (Some(true), Some(0)) => 50 * RENDEZVOUS_TIMEOUT,
                (Some(true), _) | (Some(false), Some(0)) => RENDEZVOUS_TIMEOUT,
                _ => Duration::ZERO,
            };
            began.elapsed() < timeout
        };
        while is_worth_waiting() {
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Gives its ends, if it has begun.
    fn begin_rendezvous(self: &Arc<Self>, state: &mut State, fd: RawFd) -> Option<Ends> {
        state.activity = 0;
        let reason = match self.open_rendezvous(state, fd) {
            Ok(rendezvous) => state.rendezvous.insert(Box::new(rendezvous)).obstacle,
            Err(reason) => reason,
        };
        self.note_obstacle(state, fd, reason);
        state.rendezvous.as_ref().map(|rendezvous| rendezvous.ends)
    }

    fn note_obstacle(&self, state: &mut State, fd: RawFd, reason: Reason) {
        match reason {
            Reason::OtherHost | Reason::IoUring | Reason::Filter => state.shared.pin(reason),
            Reason::NoOffer | Reason::NotMet | Reason::SenderHolds => {}
            Reason::SwitchedOff | Reason::SeveralUsers | Reason::InHandler => {}
            _ => state.set_back(),
        }
        // A peer that sees the mark would hold its descriptors for a move that cannot come.
        let is_unable =
            matches!(reason, Reason::Descriptors | Reason::AddressSpace | Reason::Memory)
                || matches!(reason, Reason::NoThread | Reason::NoNetlink | Reason::RefusedCall);
        diag::set_mark(fd, !is_unable && !state.shared.is_pinned.load(SeqCst));
        if reason != Reason::Ending || !state.shared.has_moved.load(SeqCst) {
            state.shared.set_reason(reason);
        }
        self.report(state);
    }

    fn open_rendezvous(self: &Arc<Self>, state: &State, fd: RawFd) -> Result<Rendezvous, Reason> {
        super::check_process()?;
        if signals::is_in_handler() {
            return Err(Reason::InHandler);
        }
        if !state.shared.may_drive() {
            return Err(Reason::SeveralUsers);
        }
        if !state.is_free_of_sender(fd) {
            return Err(Reason::SenderHolds);
        }
        let ends = Ends::of(fd, self.role, self.trusts_other_hosts)
            .filter(|_| tcp::is_established(borrow(fd)));
        let ends = ends.ok_or(Reason::Ending)?.preferring_verbs();
        let grant = Grant::for_move()?;
        ends.check_peer()?;
        let copy = fcntl_dupfd_cloexec(borrow(fd), 3).map_err(|_| Reason::Descriptors)?;
        agent::adopt(self);
        Ok(Rendezvous::new(private::adopt(copy), ends, grant))
    }

    pub(super) fn has_ever_moved(&self) -> bool {
        lock(&self.state).shared.moves.load(SeqCst) > 0
    }

    pub(super) fn is_recalled(&self) -> bool {
        lock(&self.state).shared.is_recalled.load(SeqCst)
    }

    /// The agent's periodic look. With a `shortage`, the connection must give back what it has.
    pub(super) fn scan(self: &Arc<Self>, now: Instant, shortage: Option<Reason>) {
        // Its last reference closes the connection, so it is dropped after the lock.
        let socket = self.socket.upgrade();
        self.with(|state| {
            if let Some(reason) = shortage {
                state.rendezvous.take().inspect(|_| state.shared.set_reason(reason));
                state.listing.take_if(|_| reason != Reason::SwitchedOff);
            }
            let Some(bypass) = &mut state.bypass else { return };
            bypass.advance(&state.shared);
            state.counters.update(bypass.carried());
            match bypass.scan(socket.as_deref(), now).or(shortage) {
                Some(Reason::Unseen) => state.shared.pin(Reason::Unseen),
                Some(_) if bypass.state.is_going_back() => {}
                // With its peer gone, it is over once the unread bytes are out of the streams.
                Some(_) if bypass.state.is_lost() => bypass.state.stop_using_sdp(),
                Some(reason) => {
                    state.shared.set_reason(reason);
                    bypass.ask_to_go_back();
                }
                None => {}
            }
        });
    }

    /// Does the agent's work for this connection.
    pub(super) fn service(self: &Arc<Self>) -> Need {
        let waker = Waker::from(self.clone());
        self.with(|state| {
            if self.check_handover(state) != Handover::Done {
                return Need::Retry;
            }
            let need = self.advance_rendezvous(state, &waker);
            state.invite();
            state.bypass.iter_mut().for_each(|bypass| bypass.advance(&state.shared));
            self.continue_closing(state);
            let need = match &state.bypass {
                Some(bypass) if bypass.is_over() => Need::Nothing,
                Some(bypass) => bypass.arm(&waker),
                None => need,
            };
            if need == Need::Nothing {
                self.settle(state);
                agent::dismiss(self);
                if state.shared.has_others() || state.shared.is_pinned.load(SeqCst) {
                    agent::route_epoll_sets_soon();
                }
            } else if state.throttle.is_stopped() || state.is_closing {
                return Need::Retry;
            }
            need
        })
    }

    fn advance_rendezvous(&self, state: &mut State, waker: &Waker) -> Need {
        let Some(mut rendezvous) =
            state.rendezvous.take().filter(|_| !state.has_let_go && state.shared.may_drive())
        else {
            return Need::Nothing;
        };
        let (need, reason) = match rendezvous.poll(waker) {
            Ok(Progress::Waiting) => (Need::Watching, rendezvous.obstacle),
            Ok(Progress::Retrying) => (Need::Retry, rendezvous.obstacle),
            Ok(Progress::Done(_)) if !tcp::is_established(rendezvous.tcp.as_fd()) => {
                (Need::Nothing, Reason::Ending)
            }
            Ok(Progress::Done(streams)) if state.shared.start_driving() => {
                state.shared.is_fragile.store(!rendezvous.ends.is_on_one_host, SeqCst);
                self.note_move(state, rendezvous.ends);
                let bypass = Bypass::new(*rendezvous, streams, state.shared.moves.load(SeqCst));
                let bypass = state.bypass.insert(Box::new(bypass));
                if state.shared.has_others() {
                    bypass.announce_sharing();
                }
                return Need::Watching;
            }
            Ok(Progress::Done(_)) => (Need::Nothing, Reason::SeveralUsers),
            Err(reason) => (Need::Nothing, reason),
        };
        state.shared.set_reason(reason);
        // Each comparison holds up the program's writes.
        if reason == Reason::CountsDiffer && state.setbacks == MOST_SETBACKS {
            state.shared.pin(reason);
        }
        self.report(state);
        if need == Need::Nothing {
            state.set_back();
        } else {
            state.rendezvous = Some(rendezvous);
        }
        need
    }
}

impl State {
    /// Changes whenever a waiting program may have to look again.
    #[inline]
    fn phase(&self) -> impl Copy + Eq + use<> {
        let bypass = self.bypass.as_ref().map(|bypass| bypass.state.phase());
        (bypass, self.throttle.is_stopped(), self.handover)
    }

    #[inline]
    fn review_throttle(&mut self) {
        self.throttle.review(|| match &self.bypass {
            Some(bypass) if bypass.state.writing() == Writing::Tcp => !bypass.state.is_going_back(),
            Some(bypass) => bypass.awaits_room_in_tcp(),
            None => self.rendezvous.is_some(),
        });
    }

    pub(super) fn holds_writes_briefly(&self) -> bool {
        self.bypass.as_ref().is_some_and(|bypass| bypass.holds_writes_briefly())
            || self.rendezvous.as_ref().is_some_and(|rendezvous| rendezvous.holds_writes())
    }

    fn carried(&self) -> u64 {
        self.shared.on_tcp(Direction::In) + self.shared.on_tcp(Direction::Out)
    }

    #[inline]
    fn needs_no_write_limit(&self, len: usize) -> bool {
        self.throttle == TcpThrottle::Off
            || self.carried().saturating_add(len as u64) <= PIECE
            || self.shared.on_tcp(Direction::Out).saturating_add(len as u64) <= SHORT_STREAM
            || len == 0
    }

    fn is_due(&self) -> bool {
        let carried = self.shared.on_tcp(Direction::In).max(self.shared.on_tcp(Direction::Out));
        self.activity >= threshold::calls(carried) << self.setbacks
            && self.rendezvous.is_none()
            && self.bypass.is_none()
            && !self.has_let_go
            && self.handover == Handover::Done
            && !self.shared.is_pinned.load(Relaxed)
    }

    fn set_back(&mut self) {
        (self.activity, self.setbacks) = (0, (self.setbacks + 1).min(MOST_SETBACKS));
    }

    /// Lets the peer switch, as soon as no read could sleep through that.
    #[inline]
    pub(super) fn invite(&mut self) {
        if let Some(bypass) = &mut self.bypass
            && self.in_kernel[Direction::In as usize] == 0
            && bypass.state.may_invite()
            && bypass.invite(&self.shared).is_err()
        {
            self.retreat();
        }
    }

    #[cold]
    pub(super) fn retreat(&mut self) {
        self.shared.pin(Reason::Unseen);
        if let Some(bypass) = &mut self.bypass {
            bypass.advance(&self.shared);
        }
    }
}
