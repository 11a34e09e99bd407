//! Hello and HelloAck, at both ends.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use sdp_fabric::capture::Recorder;
use sdp_fabric::{ConnectOptions, Established, Handshake, Kind, QueueConfig, Step};
use sdp_proto::wire::Hello;
use sdp_proto::{Offer, Role, Violation};

use super::{Connection, Inner, Options, Stage};
use crate::background::{Background, Watch, lock};
use crate::engine::{Engine, Failure, Tuning};
use crate::fork::Home;
use crate::group::Group;
use crate::listener::Acceptor;
use crate::{Builder, SdpStream, capture, lifecycle};

/// How long a connector may take over its part.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG_RETRY: Duration = Duration::from_millis(10);

pub(super) struct Dial {
    handshake: Box<dyn Handshake>,
    pub kind: Kind,
    tuning: Tuning,
    recorder: Option<Recorder>,
    /// Where the connection goes once it is made, at the accepting end.
    acceptor: Option<Weak<Acceptor>>,
    deadline: Option<Instant>,
    /// The background thread is driving it.
    watched: bool,
}

fn queue_config(tuning: &Tuning, group: Option<&Arc<Group>>, id: usize) -> QueueConfig {
    let mut config = tuning.queue_config();
    config.group = group.map(|group| group.queues.clone());
    config.tag = id as u64;
    config
}

fn group_for(settings: &Builder, kind: Kind, id: usize) -> Option<Arc<Group>> {
    let group = settings.groups.get(id.checked_rem(settings.groups.len())?)?;
    kind.capabilities().completion_groups.then(|| {
        group.join();
        group.clone()
    })
}

fn refusal(violation: Violation) -> io::Error {
    Failure::from(violation).into()
}

impl Connection {
    fn new(
        background: &'static Background,
        id: usize,
        group: Option<Arc<Group>>,
        settings: &Builder,
        dial: Dial,
    ) -> Arc<Self> {
        let options = Options {
            nonblocking: false,
            read_timeout: None,
            write_timeout: None,
            linger: None,
            recv_poll: settings.recv_poll.unwrap_or_default(),
            nodelay: false,
            ttl: 64,
        };
        let inner = Mutex::new(Inner {
            stage: Stage::Connecting(dial),
            share: None,
            options,
            local: None,
            peer: None,
            calls: 0,
            reads_in_a_row: 0,
            latest_writer: 0,
            spinners: Default::default(),
            waiters: 0,
            sleepers: 0,
            alarms: Vec::new(),
            wakers: Default::default(),
            arrivals_seen: 0,
            mio: None,
            care: Default::default(),
        });
        let this = Arc::new_cyclic(|this| Self {
            inner,
            this: this.clone(),
            is_inheritable: settings.inheritable == Some(true),
            flushes_at_exit: settings.exit_flush != Some(false),
            is_shared: false.into(),
            version: AtomicU32::new(0),
            has_backlog: AtomicBool::new(false),
            next_place: AtomicU32::new(0),
            made: AtomicBool::new(false),
            waiter: OnceLock::new(),
            background: Home::new(background),
            id,
            group,
        });
        background.insert(id, this.clone());
        this
    }

    fn dial(to: SocketAddr, settings: &Builder, timeout: Duration) -> io::Result<SdpStream> {
        let fabric =
            sdp_fabric::fabric_for(settings.transport.unwrap_or_default().kind(), to.ip())?;
        let kind = fabric.kind();
        let background = lifecycle::background()?;
        let (id, tuning) = (background.new_id(), settings.resolved_tuning(kind));
        let group = group_for(settings, kind, id);
        let (config, offer) = (queue_config(&tuning, group.as_ref(), id), tuning.offer());
        let local = Arc::new(OnceLock::new());
        let hello = {
            let local = local.clone();
            move |address| {
                offer.hello(*local.get_or_init(|| address)).to_bytes()[..Hello::SHORT_LEN].to_vec()
            }
        };
        let mut options = ConnectOptions::new(&config);
        (options.source, options.rendezvous) = (settings.source, settings.rendezvous.as_deref());
        let handshake = fabric.connect(to, &options, Box::new(hello))?;
        let deadline = Instant::now().checked_add(timeout);
        let recorder = settings.recorder.clone();
        let dial =
            Dial { handshake, kind, tuning, recorder, acceptor: None, deadline, watched: false };
        let this = Self::new(background, id, group, settings, dial);
        lock(&this.inner).local = local.get().copied();
        Ok(SdpStream::new(this))
    }

    pub fn connect(to: SocketAddr, settings: &Builder, timeout: Duration) -> io::Result<SdpStream> {
        let stream = Self::dial(to, settings, timeout)?;
        let this = stream.connection();
        // Nobody else has the connection yet, so its lock can be held while waiting.
        let mut inner = this.lock()?;
        while let Some(wait) = this.advance(&mut inner)
            && let Stage::Connecting(dial) = &inner.stage
        {
            if wait.is_backlogged {
                thread::sleep(wait.longest);
            } else {
                let fd = dial.handshake.fd();
                let _ = poll(
                    &mut [PollFd::new(&fd, PollFlags::IN)],
                    wait.longest.try_into().ok().as_ref(),
                );
            }
        }
        let outcome = inner.engine().map(drop);
        drop(inner);
        outcome.map(|()| stream)
    }

    pub fn connect_in_background(
        to: SocketAddr,
        settings: &Builder,
        timeout: Duration,
    ) -> io::Result<SdpStream> {
        let stream = Self::dial(to, settings, timeout)?;
        let mut inner = stream.connection().lock()?;
        inner.options.nonblocking = true;
        stream.connection().advance_in_background(&mut inner);
        drop(inner);
        Ok(stream)
    }

    /// Makes a connection for a connector that a listener has taken. Tending it answers.
    pub fn incoming(
        background: &'static Background,
        handshake: Box<dyn Handshake>,
        kind: Kind,
        acceptor: &Arc<Acceptor>,
    ) -> Arc<Self> {
        let (id, settings) = (background.new_id(), &acceptor.settings);
        let (tuning, deadline) =
            (settings.resolved_tuning(kind), Instant::now().checked_add(ACCEPT_TIMEOUT));
        let dial = Dial {
            handshake,
            kind,
            tuning,
            recorder: settings.recorder.clone(),
            acceptor: Some(Arc::downgrade(acceptor)),
            deadline,
            watched: false,
        };
        Self::new(background, id, group_for(settings, kind, id), settings, dial)
    }

    /// Ends a handshake that was taken from a lobby.
    pub fn admit(self: Arc<Self>) -> io::Result<SdpStream> {
        let stream = SdpStream::new(self.clone());
        let mut inner = self.enter();
        self.advance(&mut inner);
        let outcome = inner.engine().map(drop);
        drop(inner);
        outcome.map(|()| stream)
    }

    /// Returns the listener, if the handshake was for one and has just ended.
    pub(super) fn advance_in_background(&self, inner: &mut Inner) -> Option<Weak<Acceptor>> {
        let Stage::Connecting(Dial { acceptor, .. }) = &inner.stage else { return None };
        let acceptor = acceptor.clone();
        if let Some(wait) = self.advance(inner)
            && let Stage::Connecting(dial) = &mut inner.stage
        {
            self.background.visit_in(self.id, wait.longest);
            // A socket that is not connected yet reports a hang-up, again and again.
            if wait.is_backlogged {
                return None;
            }
            dial.watched = true;
            let error =
                self.background.watch(self.id, dial.handshake.fd(), Watch::Lifeline).err()?;
            self.give_up(inner, error);
        }
        acceptor
    }

    /// Goes as far as it can. `None` once the handshake is over.
    fn advance(&self, inner: &mut Inner) -> Option<Pause> {
        let Stage::Connecting(dial) = &mut inner.stage else { return None };
        let outcome = match dial.step(self) {
            Ok(Ok(established)) => self.open(inner, established),
            Ok(Err(pause)) => return Some(pause),
            Err(error) => Err(error),
        };
        match outcome {
            Ok(()) => self.wake_everyone(inner),
            Err(error) => self.give_up(inner, error),
        }
        None
    }

    pub(super) fn give_up(&self, inner: &mut Inner, error: io::Error) {
        inner.report_failed_handshake(&error);
        if let Stage::Connecting(dial) = &mut inner.stage {
            dial.unwatch(&self.background);
        }
        self.retire(inner);
        inner.stage = Stage::Failed(Some(error));
        self.wake_everyone(inner);
    }

    fn open(&self, inner: &mut Inner, established: Established) -> io::Result<()> {
        let Established { local, peer, ref private_data, .. } = established;
        let Stage::Connecting(dial) = mem::replace(&mut inner.stage, Stage::Failed(None)) else {
            return Ok(());
        };
        let (role, offer) = match dial.acceptor {
            Some(_) => (Role::Acceptor, Offer::from_hello(private_data)),
            None => (Role::Connector, Offer::from_hello_ack(private_data)),
        };
        let link = capture::tap(dial.recorder.as_ref(), established, role, dial.tuning.offer());
        let mut engine = Engine::new(link, role, offer.map_err(refusal)?, dial.tuning);
        if let Some(waiter) = engine.link().waiter() {
            self.waiter.get_or_init(|| waiter);
        }
        if let Some(lifeline) = engine.link().cm_event_fd() {
            self.background.watch(self.id, lifeline, Watch::Lifeline)?;
        }
        tracing::debug!(%local, %peer, ?role, "connected");
        (inner.stage, inner.local, inner.peer) = (Stage::Open(engine), Some(local), Some(peer));
        self.made.store(true, Relaxed);
        self.watch_doorbell(inner, Some(Watch::Doorbell))?;
        self.look_after(inner);
        Ok(())
    }
}

/// How to wait for a handshake's next step.
struct Pause {
    longest: Duration,
    is_backlogged: bool,
}

impl Dial {
    /// On `shm` the handshake's socket becomes the doorbell. Until it is connected it would report
    /// a hang-up.
    pub(super) fn future_doorbell(&self) -> Option<RawFd> {
        (self.handshake.fd_becomes_event_fd() && self.watched)
            .then(|| self.handshake.fd().as_raw_fd())
    }

    fn unwatch(&mut self, background: &Background) {
        if mem::take(&mut self.watched) {
            background.unwatch(self.handshake.fd(), Watch::Lifeline);
        }
    }

    fn step(&mut self, connection: &Connection) -> io::Result<Result<Established, Pause>> {
        // Any step may hand the descriptor to the queue pair, or close it.
        self.unwatch(&connection.background);
        let is_backlogged = loop {
            match self.handshake.poll()? {
                Step::Established(established) => return Ok(Ok(established)),
                Step::Pending => break false,
                Step::Backlogged => break true,
                Step::Request(hello) => {
                    Offer::from_hello(&hello)
                        .map_err(refusal)
                        .inspect_err(|error| tracing::warn!(%error, "connection refused"))?;
                    let config =
                        queue_config(&self.tuning, connection.group.as_ref(), connection.id);
                    self.handshake.accept(&config, &self.tuning.offer().hello_ack().to_bytes())?;
                }
            }
        };
        let left = self
            .deadline
            .map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        if left.is_zero() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "connection timed out"));
        }
        Ok(Err(Pause {
            longest: if is_backlogged { left.min(BACKLOG_RETRY) } else { left },
            is_backlogged,
        }))
    }
}
