//! A listener's ports and queues. The background thread makes the connections, so that a connector
//! need not wait for `accept`.
//!
//! A listener that survives `fork` answers connectors in every process that uses it, and leaves
//! them in an accept queue that those processes share. Only `accept` makes a connection of one.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sdp_engine::{Readiness, would_block};
use sdp_fabric::{Kind, ListenOptions, Port, SharedAcceptQueue};

use crate::config::Config;
use crate::connection::{AcceptQueue, Connection, Driver, LOOP_LEASE, Owner};
use crate::notify::{Wakers, Watch};
use crate::runtime::{self, Cause, EventHandler, ForkStage, Handle, Held, diag, lock, try_lock};
use crate::settings::Transport;

/// Connectors that the fabric keeps waiting while the backlog is full.
const FABRIC_BACKLOG: u32 = 4096;

/// Beyond this many unfinished handshakes the oldest is dropped, so silent clients block nobody.
const MAX_HANDSHAKES: usize = 256;

/// A connector on another host takes a round trip to answer. Until the oldest has had this long,
/// further ones wait in their fabric instead.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// Connectors taken in one go, before other sockets get their turn.
const BATCH: usize = 32;

/// How soon to try again after running out of descriptors or memory.
const RETRY: Duration = Duration::from_millis(20);

/// A poll loop looks for the next connector for this long. Each look is a system call.
const NEXT_CONNECTOR_WITHIN: Duration = Duration::from_micros(200);

pub(super) struct Acceptor {
    config: Arc<Config>,
    pub address: SocketAddr,
    handle: Handle,
    this: Weak<Self>,
    queue: Mutex<Queue>,
    arrived: Condvar,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Empty once the listener has been closed.
    ports: Vec<Port>,
    /// Where an inheritable listener's connections wait, instead of in `ready`.
    shared: Option<(Kind, Arc<dyn SharedAcceptQueue>)>,
    /// The shared queue has not been seen empty since its last event.
    may_shared_be_occupied: bool,
    /// Each with the time at which it began.
    handshakes: VecDeque<(Arc<Connection>, Duration)>,
    ready: VecDeque<Owner>,
    /// The backlog was full, so connectors may be waiting in the fabric.
    is_paused: bool,
    /// When the latest connector on `shm` was taken, while another may follow soon.
    latest_connector: Option<Duration>,
    /// A poll loop looks at the `shm` ports, and the background thread does not watch them.
    is_leased: bool,
    pub wakers: Wakers<Waker>,
    /// The waker that gives an edge-triggered poller an edge.
    pub edge: Option<Waker>,
    pub nonblocking: bool,
    pub ttl: u8,
}

impl Queue {
    fn shm_ports(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().filter(|(kind, _)| *kind == Kind::Shm).map(|(_, port)| port.fd())
    }

    pub fn readiness(&mut self) -> Readiness {
        self.may_shared_be_occupied = self.may_shared_be_occupied
            && self.shared.as_ref().is_some_and(|(_, shared)| shared.is_occupied());
        let would_wait =
            self.ready.is_empty() && !self.may_shared_be_occupied && !self.ports.is_empty();
        if would_wait { Readiness::empty() } else { Readiness::READ }
    }
}

impl Acceptor {
    pub fn bind(address: SocketAddr, config: Arc<Config>) -> io::Result<Arc<Self>> {
        let handle = Handle::new()?;
        let mut options = ListenOptions::new(FABRIC_BACKLOG);
        (options.only_v6, options.inheritable) = (config.only_v6, config.inheritable);
        (options.rendezvous, options.tos) = (config.rendezvous.as_deref(), config.tos);
        (options.excluded, options.meet) = (config.excluded, config.meet.as_deref());
        let ports = sdp_fabric::listen(config.transport.kind(), address, &options)?;
        let shared = ports.iter().find_map(|(kind, port)| Some((*kind, port.shared_queue()?)));
        let this = Arc::new_cyclic(|this| Self {
            config,
            address: ports[0].1.local_addr(),
            handle,
            this: this.clone(),
            queue: Mutex::new(Queue { ports, shared, ttl: 64, ..Queue::default() }),
            arrived: Condvar::new(),
        });
        this.handle.insert(this.clone());
        let watched = this.watch(&lock(&this.queue));
        watched.inspect_err(|_| this.close())?;
        tracing::debug!(address = %this.address, "listening");
        Ok(this)
    }

    fn watch(&self, queue: &Queue) -> io::Result<()> {
        for (_, port) in &queue.ports {
            self.handle.watch(port.fd(), Watch::Prompt)?;
            port.next_timeout().inspect(|&delay| self.handle.schedule_in(delay));
        }
        queue.shared.iter().try_for_each(|(_, shared)| self.handle.watch_control(shared.fd()))
    }

    /// A forked child's first call adopts the listener, if it is inheritable.
    pub fn lock(&self) -> io::Result<MutexGuard<'_, Queue>> {
        let queue = lock(&self.queue);
        if self.handle.is_inherited() {
            let this = self.this.upgrade().filter(|_| queue.shared.is_some());
            self.handle.adopt(this.ok_or_else(runtime::inherited)?)?;
            self.watch(&queue)?;
        }
        Ok(queue)
    }

    /// In a child that has never used the listener, this only closes the child's descriptors.
    pub fn close(&self) {
        let mut queue = lock(&self.queue);
        if let Some((_, shared)) = queue.shared.take() {
            self.handle.unwatch(shared.fd(), Watch::Prompt);
        }
        for (_, port) in queue.ports.drain(..) {
            self.handle.unwatch(port.fd(), Watch::Prompt);
        }
        let (handshakes, ready) = (mem::take(&mut queue.handshakes), mem::take(&mut queue.ready));
        self.wake_all(&mut queue);
        drop(queue);
        self.handle.remove();
        handshakes.iter().for_each(|(handshake, _)| handshake.refuse());
        ready.into_iter().for_each(Owner::abort);
        tracing::debug!(address = %self.address, "stopped listening");
    }

    /// For a process that cannot serve an inheritable listener: has all that share it refuse
    /// connectors from now on, and drops those that wait, since perhaps nobody would take them.
    pub fn refuse_connectors(&self) {
        let queue = lock(&self.queue);
        let Some((kind, shared)) = &queue.shared else { return };
        for (_, port) in queue.ports.iter().filter(|(of_port, _)| of_port == kind) {
            let _ = rustix::net::shutdown(port.fd(), rustix::net::Shutdown::Read);
        }
        let queues = self.config.overrides.tuning(*kind).queue_config();
        while let Ok(Some(_)) = shared.take(self.address, &queues) {}
    }

    pub fn accept(&self) -> io::Result<Owner> {
        let mut queue = self.lock()?;
        let connection = loop {
            match self.next_connection(&mut queue)? {
                Some(connection) => break connection,
                None if queue.ports.is_empty() => {
                    return Err(io::Error::from_raw_os_error(libc::EINVAL));
                }
                None if queue.nonblocking => return Err(would_block()),
                None => queue = self.arrived.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        };
        if mem::take(&mut queue.is_paused) {
            self.handle.schedule_in(Duration::ZERO);
        }
        Ok(connection)
    }

    fn next_connection(&self, queue: &mut Queue) -> io::Result<Option<Owner>> {
        let Some((kind, shared)) = queue.shared.as_ref().filter(|_| queue.ready.is_empty()) else {
            return Ok(queue.ready.pop_front());
        };
        let queues = self.config.overrides.tuning(*kind).queue_config();
        let admit = |handshake| {
            Connection::incoming(handshake, *kind, &self.config, self.this.clone())?.admit()
        };
        shared.take(self.address, &queues)?.map(admit).transpose()
    }

    pub fn wake_all(&self, queue: &mut Queue) {
        self.arrived.notify_all();
        queue.wakers.wake(Readiness::READ, Readiness::READ, Waker::wake_by_ref);
        queue.edge.iter().for_each(Waker::wake_by_ref);
    }

    /// While connectors follow each other closely, a poll loop answers them itself.
    pub fn drive_handshakes(&self, driver: Driver) {
        if !self.handle.is_inherited() {
            (0..BATCH).all(|_| self.drive_once(driver));
        }
    }

    /// True if it has answered a connector.
    fn drive_once(&self, driver: Driver) -> bool {
        let mut queue = lock(&self.queue);
        if queue.latest_connector.is_none() {
            return false;
        }
        let is_over = |latest: &mut Duration| runtime::now() - *latest > NEXT_CONNECTOR_WITHIN;
        queue.latest_connector.take_if(|latest| driver == Driver::Background || is_over(latest));
        let is_leased = queue.latest_connector.is_some();
        self.set_leased(&mut queue, is_leased);
        let has_connector = is_leased
            && queue.shm_ports().any(|fd| {
                poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            });
        let newest = queue.handshakes.back().map(|(handshake, _)| handshake.clone());
        drop(queue);
        // The loop keeps only the newest handshake, so that silent connectors cannot slow it.
        let driver = if is_leased && !has_connector { Driver::Loop } else { Driver::Background };
        newest.inspect(|handshake| handshake.drive_handshake(driver));
        has_connector
            && self.handle.work(false).is_some_and(|_working| self.answer_connector(Driver::Loop))
    }

    fn set_leased(&self, queue: &mut Queue, is_leased: bool) {
        if mem::replace(&mut queue.is_leased, is_leased) == is_leased {
            return;
        }
        if is_leased {
            queue.shm_ports().for_each(|fd| self.handle.unwatch(fd, Watch::Prompt));
            self.handle.schedule_in(LOOP_LEASE);
        } else if queue.shm_ports().try_for_each(|fd| self.handle.watch(fd, Watch::Prompt)).is_err()
        {
            // The timer takes connectors too, and tries again.
            self.set_leased(queue, true);
        }
    }

    /// False if there was none.
    fn answer_connector(&self, driver: Driver) -> bool {
        let Some((connection, oldest)) = self.take_connector(driver) else { return false };
        oldest.inspect(|oldest| oldest.refuse());
        connection.answer(driver);
        true
    }

    /// The next connector, and the handshake that has to make way for it.
    fn take_connector(&self, driver: Driver) -> Option<(Arc<Connection>, Option<Arc<Connection>>)> {
        let mut queue = lock(&self.queue);
        queue.is_paused = queue.ready.len() >= self.config.backlog as usize;
        if queue.shared.as_ref().is_some_and(|(_, shared)| !shared.has_room()) {
            // Whichever process makes room, this one would not hear of it.
            self.handle.schedule_in(RETRY);
            queue.is_paused = true;
        }
        if queue.is_paused || queue.ports.is_empty() {
            return None;
        }
        let (now, is_full) = (runtime::now(), queue.handshakes.len() >= MAX_HANDSHAKES);
        let is_crowded = is_full && now < queue.handshakes[0].1 + ANSWER_TIME;
        is_crowded.then(|| self.handle.schedule_in(RETRY));
        // No fabric may starve another.
        queue.ports.rotate_left(1);
        let only_shm = is_crowded || driver == Driver::Loop;
        let mut ports = queue.ports.iter_mut().filter(|(kind, _)| *kind == Kind::Shm || !only_shm);
        let (kind, connection) = ports.find_map(|(kind, port)| {
            let begin =
                |handshake| Connection::incoming(handshake, *kind, &self.config, self.this.clone());
            let next = port.poll_incoming();
            port.next_timeout().inspect(|&delay| self.handle.schedule_in(delay));
            let connection =
                next.and_then(|next| next.map(begin).transpose()).unwrap_or_else(|error| {
                    tracing::warn!(address = %self.address, %error, "cannot take a connection");
                    self.handle.schedule_in(RETRY);
                    None
                });
            Some((*kind, connection?))
        })?;
        if kind == Kind::Shm && queue.shared.is_none() {
            queue.latest_connector = Some(now);
        }
        queue.handshakes.push_back((connection.clone(), now));
        let oldest = if is_full { queue.handshakes.pop_front() } else { None };
        Some((connection, oldest.map(|(oldest, _)| oldest)))
    }
}

impl AcceptQueue for Acceptor {
    fn handshake_ended(&self, connection: Owner, is_open: bool) {
        let mut queue = lock(&self.queue);
        queue.handshakes.retain(|(handshake, _)| !Arc::ptr_eq(handshake, &connection.0));
        if is_open && !queue.ports.is_empty() {
            queue.ready.push_back(connection);
            return self.wake_all(&mut queue);
        }
        drop(queue);
        connection.abort();
    }
}

impl EventHandler for Acceptor {
    fn on_event(self: Arc<Self>, cause: Cause) {
        if cause == Cause::Control {
            let mut queue = lock(&self.queue);
            queue.may_shared_be_occupied = true;
            self.wake_all(&mut queue);
        }
        if cause == Cause::Timer {
            self.set_leased(&mut lock(&self.queue), false);
        }
        if (0..BATCH).all(|_| self.answer_connector(Driver::Background)) {
            self.handle.schedule_in(Duration::ZERO);
        }
    }

    fn describe(&self) -> Option<diag::Socket> {
        if self.config.is_unlisted {
            return None;
        }
        let queue = lock(&self.queue);
        let mut fabrics: Vec<_> = queue.ports.iter().map(|&(kind, _)| kind).collect();
        fabrics.sort_by_key(|&kind| Transport::of(kind) as usize);
        fabrics.dedup();
        Some(diag::Socket {
            transport: Some(fabrics.into_iter().map(Kind::name).collect::<Vec<_>>().join("+")),
            state: "listen".into(),
            local: Some(self.address),
            receive_queue: Some(queue.ready.len() as u64),
            send_queue: Some(self.config.backlog.into()),
            ..diag::Socket::default()
        })
    }

    fn lost_thread(&self) {
        self.refuse_connectors();
    }

    fn hold_for_fork(&self, stage: ForkStage) -> Option<Box<dyn Held + '_>> {
        if stage == ForkStage::Listeners { Some(Box::new(lock(&self.queue))) } else { None }
    }

    /// The child keeps only the ports that it can use.
    fn forked(self: Arc<Self>) {
        // A listener that another thread made during the fork may be locked for good.
        let Some(mut queue) = try_lock(&self.queue) else { return mem::forget(self.clone()) };
        let Queue { ports, shared, may_shared_be_occupied, nonblocking, ttl, .. } =
            mem::take(&mut *queue);
        let keep = |(kind, port): Port| Some((kind, port.keep_after_fork()?));
        let ports: Vec<_> = ports.into_iter().filter_map(keep).collect();
        let shared = shared.filter(|_| !ports.is_empty());
        *queue =
            Queue { ports, shared, may_shared_be_occupied, nonblocking, ttl, ..Queue::default() };
    }
}
