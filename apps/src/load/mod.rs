//! The timed work of both ends, on threads of its own.

mod blocking;
mod clock;
mod connection;
mod payload;
mod polled;

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

pub use self::clock::Latencies;
use self::polled::Engine;
use crate::counts::Counts;
use crate::plan::{Group, Plan, Side, Test};
use crate::resources::cpu_seconds;
use crate::socket::{Listener, Network, Stream};

/// The longest that a thread waits before it looks at its orders again.
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Send,
    Receive,
    Request,
    Respond,
    /// Stays open and silent until the test is over.
    Rest,
}

impl Role {
    fn of(test: Test, side: Side, group: Group) -> Self {
        let (client, server) = match (group, test) {
            (Group::Idle, _) => (Self::Rest, Self::Receive),
            (Group::Load, _) | (_, Test::Stream) => (Self::Send, Self::Receive),
            (_, Test::Maerts) => (Self::Receive, Self::Send),
            (_, Test::Rr | Test::Crr) => (Self::Request, Self::Respond),
        };
        if side == Side::Client { client } else { server }
    }
}

#[cold]
fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer broke off the exchange")
}

#[derive(Clone, Copy)]
pub struct Moment {
    pub time: Instant,
    pub cpu_seconds: f64,
}

/// Joins a worker to its supervisor, which keeps the time so that the inner loops need no clock.
/// It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
pub struct Meter {
    progress: AtomicU64,
    stopped: AtomicBool,
    cancelled: AtomicBool,
    began: OnceLock<Moment>,
}

impl Meter {
    fn begin(&self) {
        self.began.get_or_init(|| Moment { time: Instant::now(), cpu_seconds: cpu_seconds() });
    }

    #[inline]
    fn report(&self, progress: u64) {
        self.progress.store(progress, Ordering::Relaxed);
    }

    #[inline]
    pub fn stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    /// Asks the worker to finish what is under way and begin nothing new.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    pub fn began(&self) -> Option<Moment> {
        self.began.get().copied()
    }

    /// Bytes of a stream, or transactions, so far.
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }
}

/// What one worker did.
#[derive(Default)]
pub struct Totals {
    /// Of the measured connections.
    pub counts: Counts,
    pub latencies: Latencies,
    /// The bytes that each lasting, measured connection of a loop moved.
    pub shares: Vec<u64>,
    pub load_bytes: u64,
    /// When the last measured connection finished.
    pub ended: Option<Instant>,
}

/// One end's connections, gathered before the test starts.
pub struct Crew {
    plan: Arc<Plan>,
    side: Side,
    single: Option<Stream>,
    engines: Vec<Engine>,
    added: usize,
}

impl Crew {
    /// `loops` says over how many poll loops the connections are spread, if the plan needs any.
    pub fn new(plan: &Plan, side: Side, loops: usize) -> io::Result<Self> {
        // The first clock of a process calibrates itself, for up to 0.2 seconds.
        clock::Clock::start();
        let plan = Arc::new(plan.clone());
        let loops = if plan.is_polled(side) { loops } else { 0 };
        let engines =
            (0..loops).map(|_| Engine::new(plan.clone(), side)).collect::<io::Result<_>>()?;
        Ok(Self { plan, side, single: None, engines, added: 0 })
    }

    /// The network on which to make this end's connections.
    pub fn network(&self) -> Network {
        let network = Network::new(&self.plan.settings, self.plan.end(self.side).options);
        if self.engines.is_empty() {
            return network;
        }
        let remotes: Vec<_> = self.engines.iter().map(Engine::remote).collect();
        network.with_builder(|builder| builder.poll_loop(&remotes))
    }

    pub fn add(&mut self, stream: Stream, group: Group, index: usize) -> io::Result<()> {
        let loops = self.engines.len();
        if loops == 0 {
            self.single = Some(stream);
            return Ok(());
        }
        self.added += 1;
        self.engines[(self.added - 1) % loops].add(stream, group, index)
    }

    /// Has the client make a connection to `address` for each transaction.
    pub fn dial(&mut self, network: &Network, address: std::net::SocketAddr) {
        for engine in &mut self.engines {
            engine.dial(network.clone(), address);
        }
    }

    /// Has the server's first loop take a connection from `listener` for each transaction.
    pub fn answer(&mut self, listener: Listener) -> io::Result<()> {
        self.engines.first_mut().map_or(Ok(()), |engine| engine.answer(listener))
    }

    /// Starts the threads, each pinned to the next of `cpus`.
    pub fn start(self, cpus: &[usize]) -> io::Result<Vec<Worker>> {
        let single = self.single.map(|stream| Work::Single(Arc::new(stream)));
        let loops = self.engines.into_iter().map(|engine| Work::Loop(Box::new(engine)));
        let start = |(index, work)| {
            Worker::start(work, self.plan.clone(), self.side, cpus.get(index).copied())
        };
        single.into_iter().chain(loops).enumerate().map(start).collect()
    }
}

enum Work {
    Single(Arc<Stream>),
    Loop(Box<Engine>),
}

impl Work {
    fn run(
        &mut self,
        plan: &Plan,
        side: Side,
        cpu: Option<usize>,
        meter: &Meter,
    ) -> Result<Totals> {
        if let Some(cpu) = cpu {
            sockets_direct::pin_to_core(cpu).with_context(|| format!("cannot pin to CPU {cpu}"))?;
        }
        if plan.rate.is_some() && !plan.test.is_stream() {
            // The kernel's usual slack would show as 50 us of latency.
            rustix::thread::set_current_timer_slack(NonZeroU64::new(1))?;
        }
        let outcome = match self {
            Self::Single(stream) => blocking::run(stream, plan, side, meter),
            Self::Loop(engine) => engine.run(meter),
        };
        outcome.context("a data connection failed")
    }

    fn abort(&mut self) {
        match self {
            Self::Single(stream) => stream.link().abort(),
            Self::Loop(engine) => engine.abort(),
        }
    }
}

/// A thread at work. Its connections stay open until this is dropped, which resets them if the
/// work is not done.
pub struct Worker {
    pub meter: Arc<Meter>,
    outcome: Receiver<Result<Totals>>,
    done: bool,
    single: Option<Arc<Stream>>,
    thread: Option<JoinHandle<Work>>,
}

impl Worker {
    fn start(mut work: Work, plan: Arc<Plan>, side: Side, cpu: Option<usize>) -> io::Result<Self> {
        let single = if let Work::Single(stream) = &work { Some(stream.clone()) } else { None };
        let meter = Arc::new(Meter::default());
        let (sender, outcome) = mpsc::channel();
        let thread = thread::Builder::new().name("sdp-load".into()).spawn({
            let meter = meter.clone();
            move || {
                let outcome = work.run(&plan, side, cpu, &meter);
                let failed = outcome.is_err();
                // The reason is ready before the peer notices the reset and asks for it.
                let _ = sender.send(outcome);
                if failed {
                    work.abort();
                }
                work
            }
        })?;
        Ok(Self { meter, outcome, done: false, single, thread: Some(thread) })
    }

    /// Waits until it has its buffers and is at work, or has failed.
    pub fn await_beginning(&self) {
        let running = || self.thread.as_ref().is_some_and(|thread| !thread.is_finished());
        while self.meter.began().is_none() && running() {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// `None` if it is still at work after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Totals>> {
        match self.outcome.recv_timeout(timeout) {
            Ok(outcome) => {
                self.done = true;
                outcome.map(Some)
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!("a load thread ended without a result"),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.done {
            self.meter.cancelled.store(true, Ordering::Relaxed);
            self.meter.stop();
            if let Some(stream) = &self.single {
                stream.link().abort();
            }
        }
        drop(self.thread.take().map(JoinHandle::join));
    }
}
