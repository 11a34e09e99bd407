//! One TCP connection's way from plain to moved and back, in one process.

mod holders;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::fcntl_dupfd_cloexec;
use sdp_proto::upgrade::{Reading, Writing};

use super::agent::{self, Need};
use super::bypass::Bypass;
use super::fork_state::Place;
use super::rendezvous::{Ends, Progress, Rendezvous};
use super::throttle::{PIECE, TcpThrottle};
use super::{IS_DISABLED, tcp};
use crate::carrier::{Direction, Events};
use crate::guard::lock;
use crate::kernel::{self, borrow};
use crate::report::{self, Role, Route};
use crate::socket::Socket;
use crate::{config, private};

/// A call that moves this much counts as one more call.
const BYTES_PER_CALL: usize = 5 << 10;

/// How long a call waits for a rendezvous that the peer is known to have joined. Moving at once is
/// for tests, which wait longer, and also wait for a peer that may never come.
const RENDEZVOUS_TIMEOUT: Duration = Duration::from_millis(10);

const POLL_INTERVAL: Duration = Duration::from_micros(100);

const UNSEEN: &str = "some of its traffic does not go through the C library";

/// Flags beside the kernel's events in [`Connection::routing`].
const SPINS: u32 = 1 << 16;
const HAS_BYPASS: u32 = 1 << 17;

pub struct Connection {
    state: Mutex<State>,
    socket: Weak<Socket>,
    role: Role,
    /// For the report.
    server: Option<SocketAddr>,
    routing: AtomicU32,
    /// The connection has been shared by a fork, and this process is not yet recorded as a user.
    needs_adoption: AtomicBool,
    was_polled: AtomicBool,
}

pub struct State {
    pub(super) shared: Place,
    rendezvous: Option<Box<Rendezvous>>,
    pub(super) bypass: Option<Box<Bypass>>,
    pub(super) throttle: TcpThrottle,
    /// The calls that are under way in the kernel, in each direction.
    pub(super) in_kernel: [u32; 2],
    /// The calls since the connection began, or since the last setback.
    activity: usize,
    /// Moves that failed or ended. Each doubles the activity that the next try needs.
    setbacks: u32,
    has_let_go: bool,
    is_reported: bool,
    fallback_reason: Cow<'static, str>,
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
                shared: Place::Private(Default::default()),
                rendezvous: None,
                bypass: None,
                throttle: TcpThrottle::default(),
                in_kernel: [0; 2],
                activity: 0,
                setbacks: 0,
                has_let_go: false,
                is_reported: false,
                fallback_reason: "it was never busy".into(),
            }),
            socket: Arc::downgrade(socket),
            role,
            server: server.or_else(|| report::is_wanted().then(|| kernel::local_addr(fd).ok())?),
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

    /// Never waits. `None` for a connection that is only inherited, since examining it counts as use.
    pub(super) fn fallback_reason(&self) -> Option<String> {
        let fallback_reason = self.state.try_lock().map(|state| state.fallback_reason.to_string());
        self.is_adopted().then(|| fallback_reason.unwrap_or("it is in a call".into()))
    }

    pub(super) fn reroute(&self) {
        self.socket.upgrade().inspect(|socket| socket.rerouted());
    }

    #[cold]
    fn settle(self: &Arc<Self>, state: &mut State) {
        if state.bypass.take_if(|bypass| bypass.is_over()).is_some() {
            state.shared.stop_driving();
            state.set_back();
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
            None => Events::all().bits(),
        };
        let is_stopped = state.throttle.is_stopped();
        if is_stopped {
            agent::wake(self.clone());
        }
        self.routing.store(routing & if is_stopped { !Events::OUT.bits() } else { !0 }, SeqCst);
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
            state.throttle =
                Ends::of(fd, self.role).map_or(TcpThrottle::Untried, TcpThrottle::towards);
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
            state.shared.count(direction, count);
            state.activity = state.activity.saturating_add(count.min(1) + count / BYTES_PER_CALL);
            state.invite();
            state.is_due()
        });
        if is_busy && let Some(fd) = socket.descriptor() {
            self.move_if_busy(fd);
        }
    }

    #[cold]
    pub(super) fn move_if_busy(self: &Arc<Self>, fd: RawFd) {
        if !self.with(|state| state.is_due() && self.begin_rendezvous(state, fd)) {
            return;
        }
        self.service(false);
        let began = Instant::now();
        let is_worth_waiting = || {
            let is_imminent = lock(&self.state).rendezvous.as_ref().map(|it| it.is_imminent());
            let timeout = match (is_imminent, config::get().upgrade_after) {
                (Some(true), 0) => 50 * RENDEZVOUS_TIMEOUT,
                (Some(true), _) | (Some(false), 0) => RENDEZVOUS_TIMEOUT,
                _ => Duration::ZERO,
            };
            began.elapsed() < timeout
        };
        while is_worth_waiting() {
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// True if a rendezvous on this host has begun.
    fn begin_rendezvous(self: &Arc<Self>, state: &mut State, fd: RawFd) -> bool {
        state.activity = 0;
        if !state.shared.may_drive()
            || IS_DISABLED.load(Relaxed)
            || !tcp::is_established(borrow(fd))
        {
            if state.shared.has_others() && !state.shared.is_pinned.load(SeqCst) {
                state.fallback_reason = "several processes use it".into();
            }
            return false;
        }
        let copy = fcntl_dupfd_cloexec(borrow(fd), 3).map(private::adopt).ok();
        let Some((ends, copy)) = copy.and_then(|copy| Some((Ends::of(fd, self.role)?, copy)))
        else {
            state.set_back();
            return false;
        };
        if !ends.is_allowed() {
            state.pin("its peer is on another host, and nothing allows verbs");
        } else if agent::adopt(self) {
            state.fallback_reason = "its peer did not offer to move".into();
            state.rendezvous = Some(Box::new(Rendezvous::new(copy, ends)));
        }
        state.rendezvous.is_some() && ends.is_on_one_host
    }

    pub(super) fn is_recalled(&self) -> bool {
        lock(&self.state).shared.is_recalled.load(SeqCst)
    }

    /// Does the agent's work for this connection.
    pub(super) fn service(self: &Arc<Self>, is_scan: bool) -> Need {
        let waker = Waker::from(self.clone());
        self.with(|state| {
            let need = self.advance_rendezvous(state, &waker);
            if is_scan && state.bypass.as_ref().is_some_and(|bypass| bypass.has_strays()) {
                state.pin(UNSEEN);
            }
            state.invite();
            let need = state.bypass.as_mut().map_or(need, |bypass| {
                bypass.advance(&state.shared);
                if bypass.is_over() { Need::Nothing } else { bypass.arm(&waker) }
            });
            if need == Need::Nothing {
                self.settle(state);
                agent::dismiss(self);
            } else if state.throttle.is_stopped() {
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
        let need = match rendezvous.poll(waker) {
            Ok(Progress::Waiting) => Need::Watching,
            Ok(Progress::Retrying) => Need::Retry,
            Ok(Progress::Done(streams))
                if tcp::is_established(rendezvous.tcp.as_fd()) && state.shared.start_driving() =>
            {
                self.report(state, Some(Route::Sdp(&streams[1])));
                state.shared.is_fragile.store(!rendezvous.ends.is_on_one_host, SeqCst);
                state.bypass =
                    Some(Box::new(Bypass::new(rendezvous.tcp, rendezvous.ends, streams)));
                return Need::Watching;
            }
            outcome => {
                state.fallback_reason =
                    outcome.err().map_or("it was ending".into(), |it| it.to_string().into());
                state.set_back();
                return Need::Nothing;
            }
        };
        state.rendezvous = Some(rendezvous);
        need
    }

    fn report(&self, state: &mut State, route: Option<Route>) {
        if let Some(server) = self.server.filter(|_| !state.is_reported) {
            report::note(self.role, server, route.unwrap_or(Route::Tcp(&state.fallback_reason)));
        }
        state.is_reported = true;
    }
}

impl State {
    /// Changes whenever a waiting program may have to look again.
    #[inline]
    fn phase(&self) -> impl Copy + Eq + use<> {
        (self.bypass.as_ref().map(|bypass| bypass.state.phase()), self.throttle.is_stopped())
    }

    #[inline]
    fn review_throttle(&mut self) {
        self.throttle.review(|| match &self.bypass {
            Some(bypass) => bypass.state.writing() == Writing::Tcp && !bypass.state.is_going_back(),
            None => self.rendezvous.is_some(),
        });
    }

    fn carried(&self) -> u64 {
        self.shared.on_tcp(Direction::In) + self.shared.on_tcp(Direction::Out)
    }

    #[inline]
    fn needs_no_write_limit(&self, len: usize) -> bool {
        self.throttle == TcpThrottle::Off
            || self.carried().saturating_add(len as u64) <= PIECE
            || len == 0
    }

    fn is_due(&self) -> bool {
        self.activity >= config::get().upgrade_after << self.setbacks
            && self.rendezvous.is_none()
            && self.bypass.is_none()
            && !self.has_let_go
            && !self.shared.is_pinned.load(Relaxed)
    }

    fn set_back(&mut self) {
        (self.activity, self.setbacks) = (0, (self.setbacks + 1).min(16));
    }

    fn pin(&mut self, reason: &'static str) {
        if !self.shared.is_pinned.swap(true, SeqCst) {
            self.fallback_reason = reason.into();
        }
        self.shared.is_recalled.store(true, SeqCst);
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
        self.pin(UNSEEN);
        if let Some(bypass) = &mut self.bypass {
            bypass.advance(&self.shared);
        }
    }
}
