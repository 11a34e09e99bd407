//! The thread that answers peers while the program is busy elsewhere. It runs only while a
//! connection is moving or has moved, so a process whose connections are all short never has it.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use crossbeam_queue::SegQueue;
use rustix::thread::futex;
use sockets_direct::internal::background::Hold;

use super::fork_state::WakeWord;
use super::{Connection, budget};
use crate::guard::lock;
use crate::shared::Shared;
use crate::threads::{self, Thread};
use crate::wait::cancel;
use crate::{epoll, process};

/// For work that no waker announces, such as room in TCP.
const RETRY: Duration = Duration::from_millis(2);

/// The interval of the periodic scan of all connections, and how much each connection adds to it.
const SCAN_INTERVAL: Duration = Duration::from_millis(400);
const SCAN_INTERVAL_PER_CONNECTION: Duration = Duration::from_millis(1);

/// What a connection needs from the agent next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// Only what its waker asks for, and the periodic scan.
    Watching,
    Retry,
}

#[derive(Default)]
struct Agent {
    woken: SegQueue<Arc<Connection>>,
    must_scan: AtomicBool,
    must_route: AtomicBool,
    work: Mutex<Work>,
    /// The latest thread, which may have ended. It is locked while the next one is started.
    thread: Mutex<Option<Thread>>,
}

#[derive(Default)]
struct Work {
    connections: HashMap<usize, Arc<Connection>>,
    is_running: bool,
    pauses: usize,
}

static AGENT: AtomicPtr<Agent> = AtomicPtr::new(ptr::null_mut());
static WAKE_WORDS: OnceLock<Option<Shared<[WakeWord; 512]>>> = OnceLock::new();

/// The first call must come before a fork that shares a connection.
pub fn wake_word_of(pid: i32) -> Option<&'static WakeWord> {
    // SAFETY: a `WakeWord` is made of atomics.
    let words = WAKE_WORDS.get_or_init(|| unsafe { Shared::zeroed() }).as_ref()?;
    Some(&words[pid as usize % words.len()])
}

fn notify(pid: i32) {
    if let Some(Some(words)) = WAKE_WORDS.get() {
        let notifications = &words[pid as usize % words.len()].notifications;
        notifications.fetch_add(1, SeqCst);
        let _ = futex::wake(notifications, futex::Flags::empty(), i32::MAX as u32);
    }
}

/// Has the agent of `pid` check which of its connections have been recalled to TCP. It needs no
/// descriptor.
pub fn recall(pid: i32) {
    if let Some(word) = wake_word_of(pid) {
        word.recalls.fetch_add(1, SeqCst);
        notify(pid);
    }
}

fn existing() -> Option<&'static Agent> {
    // SAFETY: it is null, or leaked.
    unsafe { AGENT.load(SeqCst).as_ref() }
}

fn get() -> &'static Agent {
    existing().unwrap_or_else(|| {
        let new = Box::into_raw(Box::default());
        let known = AGENT.compare_exchange(ptr::null_mut(), new, SeqCst, SeqCst).err();
        // SAFETY: both are leaked.
        unsafe { &*known.unwrap_or(new) }
    })
}

/// Has the agent service a connection, which the caller has locked. Call [`serve`] next.
pub fn adopt(connection: &Arc<Connection>) {
    lock(&get().work).connections.insert(Arc::as_ptr(connection).addr(), connection.clone());
}

/// Wakes the agent for an adopted connection. False if there can be no agent. Hold no lock: a new
/// thread waits for the program's `malloc`, and a signal handler that has interrupted that may be
/// waiting for the lock.
pub fn serve(connection: &Arc<Connection>) -> bool {
    start().then(|| wake(connection.clone())).is_some()
}

/// True if the thread runs.
fn start() -> bool {
    let agent = get();
    let mut thread = lock(&agent.thread);
    let Work { is_running, pauses, .. } = *lock(&agent.work);
    let Some(word) = wake_word_of(process::id()).filter(|_| !is_running && pauses == 0) else {
        return is_running && pauses == 0;
    };
    cancel::held_off(|| thread.take().into_iter().for_each(Thread::join));
    // To start the background thread itself, the agent would call the program's `malloc`.
    let hold = cancel::held_off(Hold::new);
    let run = move || {
        agent.run(word);
        drop(hold);
    };
    *thread = threads::spawn("sdp-upgrade", run).ok();
    lock(&agent.work).is_running = thread.is_some();
    thread.is_some()
}

/// The reverse of [`adopt`]. Call with the connection locked.
pub fn dismiss(connection: &Connection) {
    if let Some(agent) = existing() {
        lock(&agent.work).connections.remove(&ptr::from_ref(connection).addr());
    }
}

pub fn wake(connection: Arc<Connection>) {
    if let Some(agent) = existing() {
        agent.woken.push(connection);
        notify(process::id());
    }
}

/// Brings the next scan forward.
pub fn scan_now() {
    if existing().is_some_and(|agent| !agent.must_scan.swap(true, SeqCst)) {
        notify(process::id());
    }
}

/// Has the agent [route the epoll sets](epoll::try_route_all) at the end of its round.
pub fn route_epoll_sets_soon() {
    existing().inspect(|agent| agent.must_route.store(true, SeqCst));
}

pub fn connections() -> Vec<Arc<Connection>> {
    existing()
        .map_or_else(Vec::new, |agent| lock(&agent.work).connections.values().cloned().collect())
}

/// In a child, where the thread is gone.
pub fn forget() {
    AGENT.store(ptr::null_mut(), SeqCst);
}

/// Ends the thread until [`resume`].
pub fn pause() {
    lock(&get().work).pauses += 1;
    let thread = lock(&get().thread).take();
    notify(process::id());
    thread.into_iter().for_each(Thread::join);
}

/// The calling thread starts the new one, which so has its credentials.
pub fn resume() {
    let agent = get();
    let mut work = lock(&agent.work);
    work.pauses = work.pauses.saturating_sub(1);
    if !work.connections.is_empty() {
        drop(work);
        agent.must_scan.store(true, SeqCst);
        start();
    }
}

impl Agent {
    /// The number of connections, or `None` if the thread is to end.
    fn workload(&self, may_idle: bool) -> Option<u32> {
        let mut work = lock(&self.work);
        work.is_running = work.pauses == 0 && (may_idle || !work.connections.is_empty());
        work.is_running.then_some(work.connections.len() as u32)
    }

    fn run(&self, word: &WakeWord) {
        // The starter has finished once its lock is free.
        drop(lock(&self.thread));
        let (mut recalls_seen, mut next_scan) = (0, Instant::now() + SCAN_INTERVAL);
        let mut due: Vec<Arc<Connection>> = Vec::new();
        loop {
            let (seen, recalls) = (word.notifications.load(SeqCst), word.recalls.load(SeqCst));
            let now = Instant::now();
            let is_scan = self.must_scan.swap(false, SeqCst) || now >= next_scan;
            let Some(count) = self.workload(!is_scan) else { return };
            if is_scan {
                next_scan = now + SCAN_INTERVAL + SCAN_INTERVAL_PER_CONNECTION * count;
                due = connections();
                let shortage = budget::shortage();
                due.iter().for_each(|connection| connection.scan(now, shortage));
            } else if mem::replace(&mut recalls_seen, recalls) != recalls {
                due.extend(connections().into_iter().filter(|connection| connection.is_recalled()));
            }
            due.extend((0..self.woken.len()).map_while(|_| self.woken.pop()));
            due.sort_by_key(Arc::as_ptr);
            due.dedup_by(|a, b| Arc::ptr_eq(a, b));
            due.retain(|connection| connection.service() == Need::Retry);
            let is_routed = !self.must_route.swap(false, SeqCst) || epoll::try_route_all();
            self.must_route.fetch_or(!is_routed, SeqCst);
            let timeout = if due.is_empty() && is_routed { next_scan - now } else { RETRY };
            let timeout = futex::Timespec::try_from(timeout).ok();
            let _ = futex::wait(&word.notifications, futex::Flags::empty(), seen, timeout.as_ref());
        }
    }
}
