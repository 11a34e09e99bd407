//! The thread that answers peers while the program is busy elsewhere. It starts with the first
//! rendezvous, so a process whose connections are all short never has it.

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
use super::fork_state::{Shared, WakeWord};
use crate::guard::lock;
use crate::process;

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
    connections: Mutex<HashMap<usize, Arc<Connection>>>,
}

static AGENT: AtomicPtr<Agent> = AtomicPtr::new(ptr::null_mut());
static WAKE_WORDS: OnceLock<Option<Shared<[WakeWord; 512]>>> = OnceLock::new();

/// The first call must come before a fork that shares a connection.
pub fn wake_word_of(pid: i32) -> Option<&'static WakeWord> {
    // SAFETY: a `WakeWord` is made of atomics.
    let words = WAKE_WORDS.get_or_init(|| unsafe { Shared::zeroed() }).as_ref()?;
    Some(&words[pid as usize % words.len()])
}

fn notify(word: &WakeWord) {
    word.notifications.fetch_add(1, SeqCst);
    let _ = futex::wake(&word.notifications, futex::Flags::empty(), i32::MAX as u32);
}

/// Has the agent of `pid` check which of its connections have been recalled to TCP. It needs no
/// descriptor.
pub fn recall(pid: i32) {
    if let Some(word) = wake_word_of(pid) {
        word.recalls.fetch_add(1, SeqCst);
        notify(word);
    }
}

fn running() -> Option<&'static Agent> {
    // SAFETY: it is null, or leaked.
    unsafe { AGENT.load(SeqCst).as_ref() }
}

fn start() -> Option<&'static Agent> {
    let word = wake_word_of(process::id())?;
    let agent: &'static Agent = Box::leak(Box::default());
    let new = ptr::from_ref(agent).cast_mut();
    if AGENT.compare_exchange(ptr::null_mut(), new, SeqCst, SeqCst).is_ok() {
        let thread = thread::Builder::new().name("sdp-upgrade".into());
        if without_signals(|| thread.spawn(|| agent.run(word))).is_err() {
            forget();
        }
    }
    running()
}

/// Has the agent service a connection, which the caller has locked. False if there can be no agent.
pub fn adopt(connection: &Arc<Connection>) -> bool {
    let Some(agent) = running().or_else(start) else { return false };
    lock(&agent.connections).insert(Arc::as_ptr(connection).addr(), connection.clone());
    wake(connection.clone());
    true
}

/// The reverse of [`adopt`]. Call with the connection locked.
pub fn dismiss(connection: &Connection) {
    if let Some(agent) = running() {
        lock(&agent.connections).remove(&ptr::from_ref(connection).addr());
    }
}

pub fn wake(connection: Arc<Connection>) {
    if let Some((agent, word)) = running().zip(wake_word_of(process::id())) {
        agent.woken.push(connection);
        notify(word);
    }
}

pub fn connections<C: Default + FromIterator<Arc<Connection>>>() -> C {
    running().map_or_else(C::default, |agent| lock(&agent.connections).values().cloned().collect())
}

/// In a child, where the thread is gone.
pub fn forget() {
    AGENT.store(ptr::null_mut(), SeqCst);
}

impl Agent {
    fn run(&self, word: &WakeWord) {
        let (mut recalls_seen, mut next_scan) = (0, Instant::now() + SCAN_INTERVAL);
        let mut due: Vec<Arc<Connection>> = Vec::new();
        loop {
            let (seen, recalls) = (word.notifications.load(SeqCst), word.recalls.load(SeqCst));
            let (now, count) = (Instant::now(), lock(&self.connections).len() as u32);
            let is_scan = now >= next_scan;
            if is_scan {
                next_scan = now + SCAN_INTERVAL + SCAN_INTERVAL_PER_CONNECTION * count;
                due = connections();
            } else if mem::replace(&mut recalls_seen, recalls) != recalls {
                due.extend(
                    connections::<Vec<_>>()
                        .into_iter()
                        .filter(|connection| connection.is_recalled()),
                );
            }
            due.extend((0..self.woken.len()).map_while(|_| self.woken.pop()));
            due.sort_by_key(Arc::as_ptr);
            due.dedup_by(|a, b| Arc::ptr_eq(a, b));
            due.retain(|connection| connection.service(is_scan) == Need::Retry);
            let timeout = match due.is_empty() {
                true => (count > 0).then(|| next_scan - now),
                false => Some(RETRY),
            };
            let timeout = timeout.and_then(|timeout| futex::Timespec::try_from(timeout).ok());
            let _ = futex::wait(&word.notifications, futex::Flags::empty(), seen, timeout.as_ref());
        }
    }
}
