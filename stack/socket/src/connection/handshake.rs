//! Hello and HelloAck, at both ends.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use sdp_engine::{Engine, Failure, Tuning};
use sdp_fabric::capture::Recorder;
use sdp_fabric::roce::Impairment;
use sdp_fabric::{ConnectOptions, Established, Fabric, Handshake, Kind, QueueConfig, Step, shm};
use sdp_proto::wire::Hello;
use sdp_proto::{Offer, Role, Violation};

use super::{Connection, Guard, Owner, Stage};
use crate::capture;
use crate::config::Config;
use crate::group::Group;
use crate::notify::{Event, Watch};
use crate::runtime::Handle;

/// How long a connector may take over its part.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG_RETRY: Duration = Duration::from_millis(10);

/// How long the background thread leaves a handshake or a port to a poll loop, which may be held up.
pub(crate) const LOOP_LEASE: Duration = Duration::from_millis(5);

/// Who notices that a handshake can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    /// The background thread, which watches its descriptor.
    Background,
    /// A poll loop, which tries it in every pass. That saves two wake-ups.
    Loop,
}

/// Where a listener's connection goes when its handshake is over.
pub(crate) trait AcceptQueue: Send + Sync {
    fn handshake_ended(&self, connection: Owner, is_open: bool);
}

pub(super) struct Dial {
    handshake: Box<dyn Handshake>,
    pub kind: Kind,
    tuning: Tuning,
    queues: QueueConfig,
    recorder: Option<Recorder>,
    /// Present at the accepting end.
    listener: Option<Weak<dyn AcceptQueue>>,
    deadline: Option<Instant>,
    /// What `auto` needs to dial again, if the peer is not in the meeting directory.
    fallback: Option<(SocketAddr, Arc<Config>)>,
    /// `None` during a step, and while only the timer can tell when to go on.
    driver: Option<Driver>,
    /// For the pollers with an early claim, which must follow a descriptor that is replaced.
    pub followers: Vec<Follower>,
}

/// Has a poller watch this descriptor, unless it does already.
pub(crate) type Follower = Box<dyn Fn(RawFd) -> io::Result<()> + Send>;

/// How to wait for a handshake's next step.
struct Pause {
    longest: Duration,
    is_backlogged: bool,
}

fn refusal(violation: Violation) -> io::Error {
    Failure::from(violation).into()
}

/// Gives each connection of the process a seed of its own, or all would lose the same packets.
/// Connectors and acceptors count apart, since their order among each other is a race.
fn reseed(impairment: Impairment, is_acceptor: bool) -> Impairment {
    static COUNTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    let count = COUNTS[usize::from(is_acceptor)].fetch_add(1, Relaxed);
    impairment.with_seed(impairment.seed() ^ count.reverse_bits())
}

fn usual_fabric(to: SocketAddr, config: &Config) -> io::Result<&'static dyn Fabric> {
    sdp_fabric::fabric_between(config.transport.kind(), config.excluded, config.source, to.ip())
}

/// The usual fabric, if the meeting has failed only because the peer was not there.
fn fabric_after_meeting(
    error: io::Error,
    to: SocketAddr,
    config: &Config,
) -> io::Result<&'static dyn Fabric> {
    use io::ErrorKind::{ConnectionRefused, HostUnreachable};
    let is_absent = matches!(error.kind(), ConnectionRefused | HostUnreachable);
    is_absent.then(|| usual_fabric(to, config).ok()).flatten().ok_or(error)
}

/// Starts to connect. `local` gets the local address once that is known.
fn start(
    fabric: &dyn Fabric,
    (to, config): (SocketAddr, &Config),
    (tuning, queues): (&Tuning, &QueueConfig),
    local: Arc<OnceLock<SocketAddr>>,
) -> io::Result<Box<dyn Handshake>> {
    let offer = tuning.offer();
    let hello = move |address| {
        offer.hello_bytes(*local.get_or_init(|| address))[..Hello::SHORT_LEN].to_vec()
    };
    let mut options = ConnectOptions::new(queues);
    (options.source, options.rendezvous) = (config.source, config.rendezvous.as_deref());
    options.meet = config.meet.as_deref();
    fabric.connect(to, &options, Box::new(hello))
}

fn queue_config(
    tuning: &Tuning,
    config: &Config,
    handle: &Handle,
    is_acceptor: bool,
) -> QueueConfig {
    let mut queues = tuning.queue_config();
    (queues.tos, queues.retry_time) = (config.tos, config.retry_time);
    queues.impairment = config.impairment.map(|it| reseed(it, is_acceptor));
    queues.tag = handle.id() as u64;
    queues
}

impl Connection {
    /// Makes a connection around the handshake that `start` gives.
    fn begin(
        (kind, config): (Kind, &Config),
        listener: Option<Weak<dyn AcceptQueue>>,
        timeout: Duration,
        start: impl FnOnce(&Tuning, &QueueConfig) -> io::Result<Box<dyn Handshake>>,
    ) -> io::Result<Arc<Self>> {
        let (handle, tuning) = (Handle::new()?, config.overrides.tuning(kind));
        let group = handle.id().checked_rem(config.groups.len()).map(|turn| &config.groups[turn]);
        let group = group.filter(|_| kind.capabilities().completion_groups).cloned();
        group.iter().for_each(Group::join);
        let mut queues = queue_config(&tuning, config, &handle, listener.is_some());
        queues.group = group.as_ref().map(|group| group.queues.clone());
        // Under the preload library, spares would take addresses that are the program's.
        if kind == Kind::Shm && !config.inheritable && config.rendezvous.is_none() {
            queues.spares = handle.spares();
        }
        let dial = Dial {
            handshake: start(&tuning, &queues)?,
            kind,
            tuning,
            queues,
            recorder: config.recorder.clone(),
            listener,
            deadline: Instant::now().checked_add(timeout),
            fallback: None,
            driver: None,
            followers: Vec::new(),
        };
        Ok(Self::new(handle, group, config, dial))
    }

    fn dial(to: SocketAddr, config: &Arc<Config>, timeout: Duration) -> io::Result<Owner> {
        let dial_on = |fabric: &dyn Fabric| {
            let local = Arc::new(OnceLock::new());
            let this = Self::begin((fabric.kind(), config), None, timeout, |tuning, queues| {
                start(fabric, (to, config), (tuning, queues), local.clone())
            })?;
            this.enter().local = local.get().copied();
            Ok(Owner(this))
        };
        let is_auto = config.transport.kind().is_none();
        if config.meet.is_none() || !is_auto || shm::is_local(to.ip())? {
            return dial_on(usual_fabric(to, config)?);
        }
        let owner = match dial_on(sdp_fabric::fabric_for(Some(Kind::Shm), to.ip())?) {
            Ok(owner) => owner,
            Err(error) => return dial_on(fabric_after_meeting(error, to, config)?),
        };
        if let Stage::Connecting(dial) = &mut owner.0.enter().stage {
            dial.fallback = Some((to, config.clone()));
        }
        Ok(owner)
    }

    pub fn connect(to: SocketAddr, config: &Arc<Config>, timeout: Duration) -> io::Result<Owner> {
        let owner = Self::dial(to, config, timeout)?;
        // Nobody else has the connection yet, so its lock can be held while waiting.
        let mut inner = owner.0.enter();
        while let Some(pause) = inner.advance()
            && let Stage::Connecting(dial) = &inner.stage
        {
            if pause.is_backlogged {
                thread::sleep(pause.longest);
            } else {
                let (fd, timeout) = (dial.handshake.fd(), pause.longest.try_into().ok());
                let _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref());
            }
        }
        let outcome = inner.engine().map(drop);
        drop(inner);
        outcome.map(|()| owner)
    }

    pub fn connect_in_background(
        to: SocketAddr,
        config: &Arc<Config>,
        timeout: Duration,
    ) -> io::Result<Owner> {
        let owner = Self::dial(to, config, timeout)?;
        let mut inner = owner.0.enter();
        inner.options.nonblocking = true;
        inner.advance_for(Driver::Background);
        drop(inner);
        Ok(owner)
    }

    /// Makes a connection for a connector that a listener has taken. Its first event answers.
    pub fn incoming(
        handshake: Box<dyn Handshake>,
        kind: Kind,
        config: &Config,
        listener: Weak<dyn AcceptQueue>,
    ) -> io::Result<Arc<Self>> {
        Self::begin((kind, config), Some(listener), ACCEPT_TIMEOUT, |_, _| Ok(handshake))
    }

    /// Ends a handshake that was taken from a shared accept queue.
    pub fn admit(self: Arc<Self>) -> io::Result<Owner> {
        let owner = Owner(self);
        let mut inner = owner.0.enter();
        inner.advance();
        let outcome = inner.engine().map(drop);
        drop(inner);
        outcome.map(|()| owner)
    }

    /// Has `driver` go on with an unfinished handshake that somebody is waiting for.
    #[inline]
    pub fn drive_handshake(self: &Arc<Self>, driver: Driver) {
        if !self.is_made.load(Relaxed) {
            self.drive_unfinished_handshake(driver);
        }
    }

    #[cold]
    fn drive_unfinished_handshake(self: &Arc<Self>, driver: Driver) {
        let may_pass = |inner: &Guard| match &inner.stage {
            Stage::Connecting(dial) => dial.may_pass_to(driver),
            _ => false,
        };
        // A loop tries again in its next pass, but one that is about to sleep has none.
        if self.lock().is_ok_and(|inner| may_pass(&inner))
            && let Some(_working) = self.handle.work(driver == Driver::Background)
            && let Some(inner) = Some(self.enter()).filter(may_pass)
        {
            self.continue_handshake(inner, driver);
        }
    }

    /// Answers a connector that a listener has just taken.
    pub fn answer(self: &Arc<Self>, driver: Driver) {
        self.continue_handshake(self.enter(), driver);
    }

    pub(super) fn continue_handshake(self: &Arc<Self>, mut inner: Guard<'_>, driver: Driver) {
        let listener = inner.advance_for(driver);
        let is_open = inner.stage.open().is_some();
        drop(inner);
        match listener.map(|listener| listener.upgrade()) {
            Some(Some(listener)) => listener.handshake_ended(Owner(self.clone()), is_open),
            Some(None) => Owner(self.clone()).abort(),
            None => {}
        }
    }

    /// Ends a handshake that its listener no longer wants.
    pub fn refuse(&self) {
        let mut inner = self.enter();
        if let Stage::Connecting(_) = inner.stage {
            inner.give_up(io::ErrorKind::ConnectionRefused.into());
        }
    }
}

impl Guard<'_> {
    /// Returns the listener, if the handshake was for one and has just ended.
    fn advance_for(&mut self, driver: Driver) -> Option<Weak<dyn AcceptQueue>> {
        let Stage::Connecting(Dial { listener, .. }) = &self.stage else { return None };
        let (listener, handle) = (listener.clone(), &self.connection().handle);
        if let Some(pause) = self.advance()
            && let Stage::Connecting(dial) = &mut self.stage
        {
            handle.schedule_in(pause.longest);
            // A socket that is not connected yet reports a hang-up, again and again.
            if pause.is_backlogged {
                return None;
            }
            if driver == Driver::Loop && dial.suits_loop() {
                dial.driver = Some(Driver::Loop);
                handle.schedule_in(LOOP_LEASE);
                return None;
            }
            dial.driver = Some(Driver::Background);
            let fd = dial.handshake.fd();
            let follow = |()| dial.followers.iter().try_for_each(|follow| follow(fd.as_raw_fd()));
            let error = handle.watch_control(fd).and_then(follow).err()?;
            self.give_up(error);
        }
        listener
    }

    /// Goes as far as it can. `None` once the handshake is over.
    fn advance(&mut self) -> Option<Pause> {
        let handle = &self.connection().handle;
        let Stage::Connecting(dial) = &mut self.stage else { return None };
        let outcome = match dial.step(handle) {
            Ok(Ok(established)) => self.establish(established),
            Ok(Err(pause)) => return Some(pause),
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            self.give_up(error);
        }
        None
    }

    pub(super) fn give_up(&mut self, error: io::Error) {
        self.report_failed_handshake(&error);
        let handle = &self.connection().handle;
        if let Stage::Connecting(dial) = &mut self.stage {
            dial.unwatch(handle);
        }
        self.retire();
        self.stage = Stage::Failed(Some(error));
        self.notify(|notifier, port| notifier.on_event(port, Event::Reported));
    }

    fn establish(&mut self, established: Established) -> io::Result<()> {
        let Established { local, peer, ref private_data, .. } = established;
        let Stage::Connecting(dial) = mem::replace(&mut self.stage, Stage::Failed(None)) else {
            return Ok(());
        };
        let (role, offer) = match dial.listener {
            Some(_) => (Role::Acceptor, Offer::from_hello(private_data)),
            None => (Role::Connector, Offer::from_hello_ack(private_data)),
        };
        let (link, annotator) =
            capture::tap(dial.recorder.as_ref(), established, role, dial.tuning.offer());
        let mut engine = Engine::new(link, role, offer.map_err(refusal)?, dial.tuning);
        if let Some(mut annotator) = annotator {
            engine.observe(move |sample| annotator.write(&sample.to_bytes()));
        }
        if let Some(waiter) = engine.link().waiter() {
            self.connection().waiter.get_or_init(|| waiter);
        }
        let watch = |fd| self.connection().handle.watch_device(fd);
        let has_device = engine.link().device_event_fd().map(watch).transpose()?.is_some();
        if let Some(fd) = engine.link().cm_event_fd() {
            self.connection().handle.watch_control(fd)?;
        }
        tracing::debug!(%local, %peer, ?role, "connected");
        (self.stage, self.local, self.peer) = (Stage::Open(engine), Some(local), Some(peer));
        self.connection().is_made.store(true, Relaxed);
        if let Some(engine) = self.stage.open().filter(|_| has_device) {
            // Nobody has told the handshake of the device's events.
            engine.link().drain_cm_events();
        }
        self.open_notifier();
        self.report_progress();
        Ok(())
    }
}

impl Dial {
    /// The handshake's descriptor, if it will be the event descriptor. It is given only while the
    /// background thread watches it, because until it is connected it would report a hang-up.
    pub(super) fn future_event_fd(&self) -> Option<RawFd> {
        (self.handshake.fd_becomes_event_fd() && self.driver == Some(Driver::Background))
            .then(|| self.handshake.fd().as_raw_fd())
    }

    /// Only a peer on this host answers within a spin.
    fn suits_loop(&self) -> bool {
        self.kind == Kind::Shm && self.handshake.fd_becomes_event_fd()
    }

    fn may_pass_to(&self, driver: Driver) -> bool {
        self.driver == Some(Driver::Loop)
            || (driver == Driver::Loop && self.driver.is_some() && self.suits_loop())
    }

    fn unwatch(&mut self, handle: &Handle) {
        if self.driver.take() == Some(Driver::Background) {
            handle.unwatch(self.handshake.fd(), Watch::Prompt);
        }
    }

    /// Starts again on another fabric if `auto` allows that, or else gives the error.
    fn fall_back(&mut self, error: io::Error, handle: &Handle) -> io::Result<()> {
        let Some((to, config)) = self.fallback.take() else { return Err(error) };
        let fabric = fabric_after_meeting(error, to, &config)?;
        (self.kind, self.tuning) = (fabric.kind(), config.overrides.tuning(fabric.kind()));
        self.queues = queue_config(&self.tuning, &config, handle, false);
        self.handshake =
            start(fabric, (to, &config), (&self.tuning, &self.queues), Arc::default())?;
        Ok(())
    }

    fn step(&mut self, handle: &Handle) -> io::Result<Result<Established, Pause>> {
        // Any step may hand the descriptor to the queue pair, or close it.
        self.unwatch(handle);
        let is_backlogged = loop {
            let step = match self.handshake.poll() {
                Ok(step) => step,
                Err(error) => {
                    self.fall_back(error, handle)?;
                    continue;
                }
            };
            if self.handshake.has_legacy_peer() {
                self.tuning = self.tuning.clone().for_legacy_peer();
            }
            match step {
                Step::Established(established) => return Ok(Ok(established)),
                Step::Pending => break false,
                Step::Backlogged => break true,
                Step::Request(hello) => {
                    Offer::from_hello(&hello)
                        .map_err(refusal)
                        .inspect_err(|error| tracing::warn!(%error, "connection refused"))?;
                    let hello_ack = self.tuning.offer().hello_ack_bytes();
                    self.handshake.accept(&self.queues, &hello_ack)?;
                    // On `shm` the answer ends the handshake. Elsewhere, polling now could let
                    // this connector overtake an earlier one whose event still waits in epoll.
                    if self.kind != Kind::Shm {
                        break false;
                    }
                }
            }
        };
        let left = self
            .deadline
            .map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        if left.is_zero() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "connection timed out"));
        }
        let longest = if is_backlogged { left.min(BACKLOG_RETRY) } else { left };
        Ok(Err(Pause { longest, is_backlogged }))
    }
}
