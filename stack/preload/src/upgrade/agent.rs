//! The thread that answers peers while the program is busy elsewhere. It starts with the first
//! meeting, so a process whose connections are all short never has it.

use std::collections::HashMap;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use crossbeam_queue::SegQueue;
use rustix::thread::futex;
use sockets_direct::internal::without_signals;

use super::Connection;
use super::ledger::{Bell, Shared};
use crate::guard::lock;
use crate::process;

/// For work that no waker announces, such as room in TCP.
const RETRY: Duration = Duration::from_millis(2);

/// How often every connection is looked at, and how much each adds to that.
const PATROL: Duration = Duration::from_millis(400);
const PATROL_PER_CONNECTION: Duration = Duration::from_millis(1);

/// What a connection needs from the agent next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// Only what its waker asks for, and the patrol.
    Watching,
    Retry,
}

#[derive(Default)]
struct Agent {
    woken: SegQueue<Arc<Connection>>,
    charges: Mutex<HashMap<usize, Arc<Connection>>>,
}

static AGENT: AtomicPtr<Agent> = AtomicPtr::new(ptr::null_mut());
static BELLS: OnceLock<Option<Shared<[Bell; 512]>>> = OnceLock::new();

/// The first call must come before a fork that shares a connection.
pub fn bell_of(pid: i32) -> Option<&'static Bell> {
    // SAFETY: a bell is made of atomics.
    let bells = BELLS.get_or_init(|| unsafe { Shared::zeroed() }).as_ref()?;
    Some(&bells[pid as usize % bells.len()])
}

fn ring(bell: &Bell) {
    bell.rings.fetch_add(1, SeqCst);
    let _ = futex::wake(&bell.rings, futex::Flags::empty(), i32::MAX as u32);
}

/// Has the agent of `pid` look at the ledgers of its connections. It needs no descriptor.
pub fn recall(pid: i32) {
    if let Some(bell) = bell_of(pid) {
        bell.recalls.fetch_add(1, SeqCst);
        ring(bell);
    }
}

fn running() -> Option<&'static Agent> {
    // SAFETY: it is null, or leaked.
    unsafe { AGENT.load(SeqCst).as_ref() }
}

fn start() -> Option<&'static Agent> {
    let bell = bell_of(process::id())?;
    let agent: &'static Agent = Box::leak(Box::default());
    let new = ptr::from_ref(agent).cast_mut();
    if AGENT.compare_exchange(ptr::null_mut(), new, SeqCst, SeqCst).is_ok() {
        let thread = thread::Builder::new().name("sdp-upgrade".into());
        if without_signals(|| thread.spawn(|| agent.run(bell))).is_err() {
            forget();
        }
    }
    running()
}

/// Puts a connection in the agent's care. Call with it locked. False if there can be no agent.
pub fn adopt(connection: &Arc<Connection>) -> bool {
    let Some(agent) = running().or_else(start) else { return false };
    lock(&agent.charges).insert(Arc::as_ptr(connection).addr(), connection.clone());
    wake(connection.clone());
    true
}

/// The reverse of [`adopt`]. Call with the connection locked.
pub fn dismiss(connection: &Connection) {
    if let Some(agent) = running() {
        lock(&agent.charges).remove(&ptr::from_ref(connection).addr());
    }
}

pub fn wake(connection: Arc<Connection>) {
    if let Some((agent, bell)) = running().zip(bell_of(process::id())) {
        agent.woken.push(connection);
        ring(bell);
    }
}

pub fn charges<C: Default + FromIterator<Arc<Connection>>>() -> C {
    running().map_or_else(C::default, |agent| lock(&agent.charges).values().cloned().collect())
}

/// In a child, where the thread is gone.
pub fn forget() {
    AGENT.store(ptr::null_mut(), SeqCst);
}

impl Agent {
    fn run(&self, bell: &Bell) {
        let (mut recalls_seen, mut next_patrol) = (0, Instant::now() + PATROL);
        let mut due: Vec<Arc<Connection>> = Vec::new();
        loop {
            let (rings, recalls) = (bell.rings.load(SeqCst), bell.recalls.load(SeqCst));
            let (now, count) = (Instant::now(), lock(&self.charges).len() as u32);
            let is_patrol = now >= next_patrol;
            if is_patrol {
                next_patrol = now + PATROL + PATROL_PER_CONNECTION * count;
                due = charges();
            } else if mem::replace(&mut recalls_seen, recalls) != recalls {
                due.extend(
                    charges::<Vec<_>>().into_iter().filter(|connection| connection.is_recalled()),
                );
            }
            due.extend((0..self.woken.len()).map_while(|_| self.woken.pop()));
            due.sort_by_key(Arc::as_ptr);
            due.dedup_by(|a, b| Arc::ptr_eq(a, b));
            due.retain(|connection| connection.tend(is_patrol) == Need::Retry);
            let nap = match due.is_empty() {
                true => (count > 0).then(|| next_patrol - now),
                false => Some(RETRY),
            };
            let nap = nap.and_then(|nap| futex::Timespec::try_from(nap).ok());
            let _ = futex::wait(&bell.rings, futex::Flags::empty(), rings, nap.as_ref());
        }
    }
}
