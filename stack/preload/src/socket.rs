//! One of the program's TCP sockets, which its duplicates share.

use std::any::Any;
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use crate::carrier::{Carrier, Direction, Events, Exit};
use crate::config::Use;
use crate::epoll::EntryWaker;
use crate::guard::{Outcome, Stop, lock};
use crate::upgrade::Reason;
use crate::{kernel, table};

pub type SharedCarrier = Arc<dyn Carrier>;

pub struct Socket {
    /// The program opened it with one of SDP's address families.
    pub asked_for_sdp: bool,
    /// A carrier that is there for good, and so can be reached without the lock.
    lasting_carrier: OnceLock<SharedCarrier>,
    /// Its first descriptor, whose place in the table says whether reads have left bytes behind.
    first_fd: AtomicI32,
    nonblocking: AtomicBool,
    /// Another process has it too, and may change O_NONBLOCK.
    shared: AtomicBool,
    /// Calls of threads that a fork has left behind hold it, so it will never be dropped.
    is_leaked: AtomicBool,
    /// A timeout has been set, so a call that waits must ask the kernel for it.
    may_time_out: AtomicBool,
    /// TCP_INQ is set.
    reports_unread: AtomicBool,
    /// Counts the calls after which an edge-triggered poller expects another event.
    exhaustions: AtomicU32,
    edge_watched: AtomicBool,
    /// An error that a call has taken from the connection and could not report, or zero.
    kept_error: AtomicI32,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Any other carrier.
    carrier: Option<SharedCarrier>,
    descriptors: SmallVec<[RawFd; 2]>,
    /// Its entries in epoll sets.
    entry_wakers: SmallVec<[Arc<EntryWaker>; 1]>,
    /// Threads that are asleep on it.
    sleepers: Vec<Waker>,
    notes: Notes,
}

/// What the kernel's socket cannot remember for the library.
#[derive(Clone, Default)]
pub struct Notes {
    /// The rule under which it listens or has connected.
    pub rule: Option<Use>,
    /// That rule lets its connections move with peers on other hosts.
    pub trusts_other_hosts: bool,
    /// Why it does not use SDP.
    pub fallback_reason: Option<Arc<str>>,
    /// Why it may never move from TCP.
    pub needs_kernel: Option<Reason>,
    /// SDP_ZCOPY_THRESH.
    pub zcopy_threshold: Option<c_int>,
    /// SDP_LAST_BIND_ERR, as a positive code.
    pub bind_error: c_int,
}

impl Socket {
    pub fn new(asked_for_sdp: bool, nonblocking: bool) -> Arc<Self> {
        Arc::new(Self {
            asked_for_sdp,
            lasting_carrier: OnceLock::new(),
            first_fd: AtomicI32::new(-1),
            nonblocking: AtomicBool::new(nonblocking),
            shared: AtomicBool::new(false),
            is_leaked: AtomicBool::new(false),
            may_time_out: AtomicBool::new(false),
            reports_unread: AtomicBool::new(false),
            exhaustions: AtomicU32::new(0),
            edge_watched: AtomicBool::new(false),
            kept_error: AtomicI32::new(0),
            state: Mutex::default(),
        })
    }

    /// No other lock is taken while this one is held.
    pub fn mutex(&self) -> &Mutex<State> {
        &self.state
    }

    pub fn notes<T>(&self, access: impl FnOnce(&mut Notes) -> T) -> T {
        access(&mut lock(&self.state).notes)
    }

    /// With none, it is a plain kernel socket.
    pub fn carrier(&self) -> Option<SharedCarrier> {
        let state = lock(&self.state);
        self.lasting_carrier.get().or(state.carrier.as_ref()).cloned()
    }

    #[inline(always)]
    pub fn lasting_carrier(&self) -> Option<&dyn Carrier> {
        self.lasting_carrier.get().map(|carrier| &**carrier)
    }

    /// Gives [`Stop::Kernel`] if there is no carrier.
    #[inline(always)]
    pub fn carried<T>(&self, work: impl FnOnce(&dyn Carrier) -> Outcome<T>) -> Outcome<T> {
        let present;
        let carrier = match self.lasting_carrier.get() {
            Some(carrier) => carrier,
            None => {
                present = self.carrier();
                present.as_ref().ok_or(Stop::Kernel)?
            }
        };
        work(&**carrier)
    }

    /// Gives [`Stop::Kernel`] unless the carrier is a `C`.
    pub fn carried_by<C: Carrier, T>(&self, work: impl FnOnce(&C) -> Outcome<T>) -> Outcome<T> {
        self.carried(|carrier| work((carrier as &dyn Any).downcast_ref().ok_or(Stop::Kernel)?))
    }

    pub fn set_carrier(&self, mut carrier: Option<SharedCarrier>) {
        if let Some(lasting) = carrier.take_if(|carrier| carrier.is_for_good()) {
            let _ = self.lasting_carrier.set(lasting);
        }
        // The old one may take other locks when it is dropped.
        std::mem::swap(&mut lock(&self.state).carrier, &mut carrier);
        drop(carrier);
        self.rerouted();
    }

    pub fn kernel_events(&self) -> Events {
        self.carried(|carrier| Ok(carrier.kernel_events())).unwrap_or(Events::all())
    }

    /// Makes every epoll set and every sleeping thread look again at where its events come from.
    pub fn rerouted(&self) {
        self.note_readable(|| false);
        let state = lock(&self.state);
        if state.entry_wakers.is_empty() && state.sleepers.is_empty() {
            return;
        }
        let (entry_wakers, sleepers) = (state.entry_wakers.clone(), state.sleepers.clone());
        drop(state);
        entry_wakers.iter().for_each(|waker| waker.reroute());
        sleepers.into_iter().for_each(Waker::wake);
    }

    /// Call after each read, so that a poll for input need not ask the carrier while bytes are left.
    #[inline(always)]
    pub fn note_readable(&self, is_readable: impl Fn() -> bool) {
        let (first_fd, is_left) = (self.first_fd.load(Relaxed), is_readable());
        // Another thread may have read the rest meanwhile, and have found nothing to change.
        if table::set_readable_hint(first_fd, self, is_left) && is_left && !is_readable() {
            table::set_readable_hint(first_fd, self, false);
        }
    }

    /// Whether O_NONBLOCK is set.
    #[inline]
    pub fn is_nonblocking(&self, fd: RawFd) -> bool {
        if self.shared.load(Relaxed) {
            return kernel::is_nonblocking(fd);
        }
        self.nonblocking.load(Relaxed)
    }

    pub fn set_nonblocking(&self, nonblocking: bool) {
        self.nonblocking.store(nonblocking, Relaxed);
    }

    /// SO_RCVTIMEO or SO_SNDTIMEO.
    #[inline]
    pub fn timeout(&self, fd: RawFd, direction: Direction) -> Option<Duration> {
        if self.may_time_out.load(Relaxed) { kernel::timeout(fd, direction) } else { None }
    }

    pub fn expect_timeouts(&self) {
        self.may_time_out.store(true, Relaxed);
    }

    #[inline]
    pub fn reports_unread(&self) -> bool {
        self.reports_unread.load(Relaxed)
    }

    pub fn set_reports_unread(&self, reports: bool) {
        self.reports_unread.store(reports, Relaxed);
    }

    /// Takes from its listener what the kernel's socket has not taken.
    pub fn inherit(&self, listener: &Self) {
        self.may_time_out.store(listener.may_time_out.load(Relaxed), Relaxed);
        self.set_reports_unread(listener.reports_unread());
        let mut taken = listener.notes(|notes| notes.clone());
        // An option is handed down, but not what has happened to the listener's descriptor.
        taken.needs_kernel = taken.needs_kernel.filter(|reason| reason.is_option());
        self.notes(|notes| *notes = Notes { fallback_reason: None, bind_error: 0, ..taken });
    }

    /// Saves an error for the next call, since a connection reports each only once.
    pub fn keep_error(&self, code: c_int) {
        self.kept_error.store(code, SeqCst);
    }

    #[inline(always)]
    pub fn has_kept_error(&self) -> bool {
        self.kept_error.load(Relaxed) != 0
    }

    #[inline]
    pub fn take_kept_error(&self) -> Outcome<()> {
        match self.has_kept_error().then(|| self.kept_error.swap(0, SeqCst)) {
            None | Some(0) => Ok(()),
            Some(code) => Err(Stop::Errno(code)),
        }
    }

    pub fn mark_shared(&self) {
        self.note_readable(|| false);
        self.shared.store(true, Relaxed);
    }

    /// In a child. The caller has one reference, each descriptor two, and each epoll entry one.
    pub fn forked(self: &Arc<Self>) {
        let state = lock(&self.state);
        let known = 1 + 2 * state.descriptors.len() + state.entry_wakers.len();
        self.is_leaked.store(Arc::strong_count(self) > known, Relaxed);
        drop(state);
        self.carrier().inspect(|carrier| carrier.forked());
    }

    pub fn exhaustions(&self) -> u32 {
        self.exhaustions.load(SeqCst)
    }

    /// Call when a write has come up short, or after an `accept`.
    pub fn exhausted(&self) {
        if self.edge_watched.load(SeqCst) {
            self.exhaustions.fetch_add(1, SeqCst);
            let entry_wakers = lock(&self.state).entry_wakers.clone();
            entry_wakers.iter().for_each(|waker| waker.notify());
        }
    }

    pub fn watch_edges(&self) {
        self.edge_watched.store(true, SeqCst);
    }

    pub fn add_entry_waker(&self, waker: Arc<EntryWaker>) {
        lock(&self.state).entry_wakers.push(waker);
    }

    pub fn remove_entry_waker(&self, waker: &Arc<EntryWaker>) {
        lock(&self.state).entry_wakers.retain(|known| !Arc::ptr_eq(known, waker));
    }

    pub fn add_sleeper(&self, waker: &Waker) {
        lock(&self.state).sleepers.push(waker.clone());
    }

    pub fn remove_sleeper(&self, waker: &Waker) {
        lock(&self.state).sleepers.retain(|known| !known.will_wake(waker));
    }

    pub fn descriptors(&self) -> SmallVec<[RawFd; 2]> {
        lock(&self.state).descriptors.clone()
    }

    /// Why it may never move from TCP.
    pub fn needs_kernel(&self) -> Option<Reason> {
        let state = lock(&self.state);
        let is_stdio = state.descriptors.iter().any(|fd| *fd <= libc::STDERR_FILENO);
        if is_stdio { Some(Exit::Stdio.reason()) } else { state.notes.needs_kernel }
    }

    /// One of the program's descriptors for it, unless all are closed.
    pub fn descriptor(&self) -> Option<RawFd> {
        lock(&self.state).descriptors.first().copied()
    }

    pub fn add_descriptor(&self, fd: RawFd) {
        let _ = self.first_fd.compare_exchange(-1, fd, Relaxed, Relaxed);
        lock(&self.state).descriptors.push(fd);
    }

    /// As in the kernel, a call that is still running keeps the connection open.
    pub fn remove_descriptor(&self, fd: RawFd) {
        let mut state = lock(&self.state);
        if let Some(index) = state.descriptors.iter().position(|known| *known == fd) {
            state.descriptors.remove(index);
        }
        let other = state.descriptors.first().copied();
        let ended =
            if other.is_none() { std::mem::take(&mut state.entry_wakers) } else { SmallVec::new() };
        drop(state);
        ended.iter().for_each(|waker| waker.end());
        if let Some(carrier) = self.lasting_carrier() {
            carrier.descriptor_closing(fd, other);
            if other.is_none() && self.is_leaked.load(Relaxed) {
                carrier.close();
            }
        }
    }
}
