//! The program's epoll sets.
//!
//! What the kernel alone answers for is registered in the program's own set, as it asked. Carried
//! sockets are kept here instead: the busy ones are *hot*, and looked at in every call, while the
//! others are armed. Their doorbells and their kernel sides are in a `Shadow` set, which is itself
//! a member of the program's, so that one sleep covers everything.

mod entry;
mod set;
mod shadow;

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Wake;

use arc_swap::ArcSwapOption;
use crossbeam_queue::SegQueue;
use libc::{epoll_event, pollfd, sigset_t};

pub use set::Set;
use shadow::Shadow;
pub use shadow::remove_marker;

use crate::guard::{Outcome, Stop, lock};
use crate::socket::Socket;
use crate::wait::{Deadline, Sleep, ThreadSpin, check_interruptions, kernel_is_due};
use crate::{config, table};

#[derive(Default)]
pub struct Epoll {
    set: Mutex<Set>,
    inbox: Arc<Inbox>,
}

/// The part of a set that wakers reach. They run under a stream's lock, so it has none.
#[derive(Default)]
struct Inbox {
    woken: SegQueue<Arc<Watch>>,
    shadow: ArcSwapOption<Shadow>,
    /// Threads that are in the kernel, waiting on the program's set.
    sleepers: AtomicU32,
    /// The set is itself being polled, so the kernel must always know whether it is ready.
    exposed: AtomicBool,
}

impl Inbox {
    fn is_observed(&self) -> bool {
        self.sleepers.load(SeqCst) > 0 || self.exposed.load(SeqCst)
    }

    /// The shadow, which the first call makes. `fd` is the program's set.
    fn shadow(&self, fd: RawFd) -> Outcome<Arc<Shadow>> {
        if let Some(shadow) = self.shadow.load_full() {
            return Ok(shadow);
        }
        let new = Arc::new(Shadow::new(fd)?);
        let known = self.shadow.compare_and_swap(&None::<Arc<Shadow>>, Some(new.clone()));
        Ok(known.clone().unwrap_or(new))
    }

    fn ring(&self) {
        if let Some(shadow) = &*self.shadow.load() {
            shadow.bell.notify();
        }
    }
}

/// How a socket reaches one of its entries.
pub struct Watch {
    epoll: Weak<Epoll>,
    inbox: Arc<Inbox>,
    key: usize,
    queued: AtomicBool,
    rerouted: AtomicBool,
}

impl Watch {
    /// Makes the entry hot.
    pub fn notify(self: &Arc<Self>) {
        if !self.queued.swap(true, SeqCst) {
            self.inbox.woken.push(self.clone());
            fence(SeqCst);
            if self.inbox.is_observed() {
                self.inbox.ring();
            }
        }
    }

    /// The socket's events now come from elsewhere.
    pub fn reroute(self: &Arc<Self>) {
        self.rerouted.store(true, SeqCst);
        self.notify();
        // Until now the set may have needed no shadow, and so has no bell.
        if self.inbox.is_observed()
            && self.inbox.shadow.load().is_none()
            && let Some(fd) = self.epoll.upgrade().and_then(|epoll| epoll.descriptor())
            && let Ok(shadow) = self.inbox.shadow(fd)
        {
            shadow.bell.notify();
        }
    }

    /// The socket has been closed.
    pub fn end(self: &Arc<Self>) {
        if let Some(epoll) = self.epoll.upgrade() {
            lock(&epoll.set).forget(self);
        }
    }
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}

/// A set, and the descriptor by which the running call knows it.
#[derive(Clone, Copy)]
struct Place<'a> {
    inbox: &'a Inbox,
    fd: RawFd,
}

impl Epoll {
    pub fn mutex(&self) -> &Mutex<Set> {
        &self.set
    }

    fn place(&self, fd: RawFd) -> Place<'_> {
        Place { inbox: &self.inbox, fd }
    }

    fn descriptor(self: &Arc<Self>) -> Option<RawFd> {
        let is_this = |fd| table::with_epoll(fd, |epoll| Ok(Arc::ptr_eq(epoll, self))) == Ok(true);
        table::known(0..=RawFd::MAX).map(|(fd, _)| fd).find(|fd| is_this(*fd))
    }

    /// `epoll_ctl` for a socket of the table.
    pub fn control(
        self: &Arc<Self>,
        own_fd: RawFd,
        operation: c_int,
        (socket, fd): (&Arc<Socket>, RawFd),
        request: Option<epoll_event>,
    ) -> Outcome<()> {
        let mut set = lock(&self.set);
        let watch = |key| Watch {
            epoll: Arc::downgrade(self),
            inbox: self.inbox.clone(),
            key,
            queued: AtomicBool::new(false),
            rerouted: AtomicBool::new(false),
        };
        let outcome = set.control(self.place(own_fd), operation, (socket, fd), request, watch);
        self.leave(set, own_fd);
        outcome
    }

    /// Whoever is asleep on the set relies on its entries being armed.
    fn leave(&self, mut set: MutexGuard<Set>, fd: RawFd) {
        if self.inbox.is_observed() && set.cool_all(self.place(fd)) {
            self.inbox.ring();
        }
    }

    /// Makes the program's set readable exactly if it has events, from now on.
    pub fn expose(&self, fd: RawFd) -> Outcome<()> {
        self.settle_members();
        let mut set = lock(&self.set);
        set.read_shadow(self.place(fd));
        self.inbox.exposed.store(true, SeqCst);
        self.leave(set, fd);
        Ok(())
    }

    /// Notes that the kernel has added the set `member` to this one.
    pub fn add_member(&self, member: &Arc<Self>, member_fd: RawFd) -> Outcome<()> {
        let mut set = lock(&self.set);
        set.members.retain(|(fd, known)| *fd != member_fd && known.strong_count() > 0);
        set.members.push((member_fd, Arc::downgrade(member)));
        drop(set);
        member.expose(member_fd)
    }

    pub fn remove_member(&self, member_fd: RawFd) {
        lock(&self.set).members.retain(|(fd, _)| *fd != member_fd);
    }

    /// A member's events may have been consumed since its bell was rung.
    fn settle_members(&self) {
        let members = lock(&self.set).members.clone();
        for (fd, member) in members {
            let _ = table::with_epoll(fd, |epoll| {
                if Arc::as_ptr(epoll) == member.as_ptr() { epoll.expose(fd) } else { Ok(()) }
            });
        }
    }

    /// `epoll_wait`. With `may_pass`, it gives [`Stop::Kernel`] if the kernel can answer alone; the
    /// caller then asks it, and calls [`passed`](Self::passed).
    pub fn wait(
        &self,
        fd: RawFd,
        events: &mut [epoll_event],
        deadline: &mut Deadline,
        mask: Option<&sigset_t>,
        may_pass: bool,
    ) -> Outcome<usize> {
        let (place, inbox) = (self.place(fd), &*self.inbox);
        let mut set = lock(&self.set);
        if !set.members.is_empty() {
            drop(set);
            self.settle_members();
            set = lock(&self.set);
        }
        set.take_woken(place);
        if may_pass && set.is_all_in_kernel() {
            inbox.sleepers.fetch_add(1, SeqCst);
            if inbox.woken.is_empty() {
                deadline.left();
                return Err(Stop::Kernel);
            }
            self.passed();
        }
        let (mut spin, mut must_ask) =
            (ThreadSpin::default(), deadline.is_immediate() && !set.has_hot());
        let outcome = loop {
            let asks = std::mem::take(&mut must_ask) || !set.has_hot() || kernel_is_due();
            match set.collect(place, events, asks) {
                Ok(0) => {}
                outcome => {
                    spin.succeed();
                    break outcome;
                }
            }
            if let Err(stop) = check_interruptions(mask) {
                break Err(stop);
            }
            if set.has_hot() && !deadline.is_immediate() {
                drop(set);
                let goes_on = spin.pause(config::get().recv_poll, deadline);
                set = lock(&self.set);
                if goes_on {
                    continue;
                }
            }
            must_ask = true;
            if deadline.has_passed() {
                if asks {
                    break Ok(0);
                }
            } else if !set.cool_all(place) {
                let sleep = Sleep::prepare();
                inbox.sleepers.fetch_add(1, SeqCst);
                drop(set);
                let nap =
                    if inbox.woken.is_empty() { deadline.left() } else { Some(Default::default()) };
                let slept = sleep.poll(
                    &mut [pollfd { fd, events: libc::POLLIN, revents: 0 }; 2],
                    nap,
                    mask,
                );
                self.passed();
                set = lock(&self.set);
                if let Err(stop) = slept {
                    break Err(stop);
                }
            }
        };
        self.leave(set, fd);
        outcome
    }

    /// A thread is back from the kernel.
    pub fn passed(&self) {
        let _ = self.inbox.sleepers.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    /// The shadow stays the parent's. The child makes its own when it uses the set.
    pub fn forked(&self) {
        self.inbox.sleepers.store(0, SeqCst);
        self.inbox.shadow.store(None);
        lock(&self.set).forked();
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        lock(&self.set).clear();
        // Each of these holds the inbox.
        while self.inbox.woken.pop().is_some() {}
        self.inbox.shadow.store(None);
    }
}
