//! The program's epoll sets.
//!
//! What the kernel alone answers for is registered in the program's own set, as it asked. Carried
//! sockets are kept in a `Poller` instead. Their event descriptors and their kernel sides are in a
//! shadow set, which is itself a member of the program's, so that one sleep covers everything.

mod entry;
mod registration;
mod set;
mod shadow;

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Wake;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use libc::{epoll_event, pollfd, sigset_t};
use sockets_direct::internal::{EventSet, Inbox, Key};

use set::Ask;
pub use set::Set;
pub use shadow::remove_marker;

use crate::guard::{self, AGAIN, Outcome, Stop, lock, try_lock};
use crate::socket::Socket;
use crate::table::{self, Kind};
use crate::upgrade;
use crate::wait::{
    BriefSleep, Deadline, Sleep, ThreadSpin, check_interruptions, kernel_is_due, kernel_is_quiet,
    pause,
};

/// How often a wait looks at a set that another process's shadow keeps readable.
const KEPT_READABLE_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Epoll {
    set: Mutex<Set>,
    shared: Arc<Shared>,
}

/// The part of a set that wakers reach. They run under a stream's lock, so they cannot take the set's.
#[derive(Default)]
struct Shared {
    /// Its sleepers are the threads that wait in the kernel on the program's set.
    inbox: Inbox,
    shadow: ArcSwapOption<EventSet>,
    /// Held to make the shadow, and to touch it without the set's lock. A reference that a child
    /// inherited would keep the shadow in the program's set, as an event that never ends.
    shadow_access: Mutex<()>,
    /// Another process or program may have the program's set too.
    has_other_holders: AtomicBool,
}

impl Shared {
    /// The shadow, which the first call makes. `fd` is the program's set, whose lock the caller has.
    fn shadow(&self, fd: RawFd) -> Outcome<Arc<EventSet>> {
        loop {
            match self.shadow.load_full() {
                Some(shadow) => return Ok(shadow),
                None => self.make_shadow(fd)?,
            }
        }
    }

    /// Keeps a socket on TCP for good if others hold both it and the set. True once it is there.
    fn pin_if_shared(&self, socket: &Socket) -> bool {
        self.has_other_holders.load(SeqCst) && upgrade::pin_if_shared(socket)
    }

    fn has_shadow(&self) -> bool {
        let _access = lock(&self.shadow_access);
        self.shadow.load().is_some()
    }

    fn make_shadow(&self, fd: RawFd) -> Outcome<()> {
        let _access = lock(&self.shadow_access);
        if self.shadow.load().is_none() {
            let new = Arc::new(shadow::create(fd)?);
            // First, since a thread that the notification wakes must find the shadow to read it.
            self.shadow.store(Some(new.clone()));
            // An earlier waker found no shadow to notify.
            if self.inbox.flag.is_notified() {
                new.notify();
            }
        }
        Ok(())
    }

    fn notify(&self) {
        let _access = lock(&self.shadow_access);
        if let Some(shadow) = &*self.shadow.load() {
            shadow.notify();
        }
    }
}

/// How a socket reaches one of its entries.
pub struct EntryWaker {
    epoll: Weak<Epoll>,
    shared: Arc<Shared>,
    key: Key,
    queued: AtomicBool,
    rerouted: AtomicBool,
}

impl EntryWaker {
    /// Makes the entry busy.
    pub fn notify(&self) {
        if !self.queued.swap(true, SeqCst) && self.shared.inbox.push(self.key) {
            self.shared.notify();
        }
    }

    /// The socket's events now come from elsewhere.
    pub fn reroute(&self) {
        self.rerouted.store(true, SeqCst);
        self.notify();
        // Until now the set may have needed no shadow, so its sleepers could not be notified.
        if self.shared.inbox.flag.has_sleepers()
            && !self.shared.has_shadow()
            && let Some(fd) = self.epoll.upgrade().and_then(|epoll| epoll.descriptor())
            && self.shared.make_shadow(fd).is_ok()
        {
            self.shared.notify();
        }
    }

    /// The socket has been closed.
    pub fn end(&self) {
        if let Some(epoll) = self.epoll.upgrade() {
            lock(&epoll.set).forget(self.key);
        }
    }
}

impl Wake for EntryWaker {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}

fn descriptors() -> impl Iterator<Item = RawFd> {
    table::known(0..=RawFd::MAX).filter(|(_, kind)| *kind == Kind::Epoll).map(|(fd, _)| fd)
}

/// Puts the sockets that have gone back to TCP into the program's sets now, and not at the next call on
/// each, since another process or program may wait there. False if a lock was in the way.
pub fn try_route_all() -> bool {
    // No descriptor can be closed meanwhile.
    let Some(_changing) = table::try_exclude_fork() else { return false };
    let route = |fd, epoll: &Arc<Epoll>| {
        let mut set = try_lock(&epoll.set).ok_or(AGAIN)?;
        // Routing would make this process a user of each socket in a set that it has only inherited.
        if !set.is_inherited {
            // Unread events in the shadow would keep the set readable for other processes.
            set.read_shadow(epoll.place(fd));
            set.take_woken(epoll.place(fd));
            epoll.leave(set, fd);
        }
        Ok(())
    };
    descriptors().filter(|fd| table::with_epoll(*fd, |it| route(*fd, it)) == Err(AGAIN)).count()
        == 0
}

/// Call once the child counts as a holder of the sockets, and while no descriptor can be closed.
pub fn before_fork() {
    for fd in descriptors() {
        let _ = table::with_epoll(fd, |epoll| {
            let mut set = lock(&epoll.set);
            set.share_registrations();
            set.share(epoll.place(fd));
            Ok(())
        });
    }
}

/// Notes that `fd`, if it is a set, will be given to another program in spite of FD_CLOEXEC.
pub fn note_passing(fd: RawFd) {
    let _ = guard::enter(|| {
        table::with_epoll(fd, |epoll| {
            epoll.shared.has_other_holders.store(true, SeqCst);
            Ok(())
        })
    });
}

/// Call before another program starts, once the sockets that it gets have been pinned.
pub fn before_spawn(is_inherited: impl Fn(RawFd) -> bool) {
    let _ = guard::enter(|| {
        // No descriptor can be closed meanwhile.
        let _changing = table::exclude_fork();
        for fd in descriptors() {
            let _ = table::with_epoll(fd, |epoll| {
                if epoll.shared.has_other_holders.load(SeqCst) || is_inherited(fd) {
                    lock(&epoll.set).share(epoll.place(fd));
                }
                Ok(())
            });
        }
        Ok(())
    });
}

/// A set, and the descriptor by which the running call knows it.
#[derive(Clone, Copy)]
struct Place<'a> {
    shared: &'a Shared,
    fd: RawFd,
}

impl Epoll {
    pub fn mutex(&self) -> &Mutex<Set> {
        &self.set
    }

    pub fn shadow_mutex(&self) -> &Mutex<()> {
        &self.shared.shadow_access
    }

    fn place(&self, fd: RawFd) -> Place<'_> {
        Place { shared: &self.shared, fd }
    }

    fn descriptor(self: &Arc<Self>) -> Option<RawFd> {
        let is_this = |fd| table::with_epoll(fd, |epoll| Ok(Arc::ptr_eq(epoll, self))) == Ok(true);
        descriptors().find(|fd| is_this(*fd))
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
        set.begin_use();
        let waker = |key| EntryWaker {
            epoll: Arc::downgrade(self),
            shared: self.shared.clone(),
            key,
            queued: AtomicBool::new(false),
            rerouted: AtomicBool::new(false),
        };
        let outcome = set.control(self.place(own_fd), operation, (socket, fd), request, waker);
        set.brief_sleep.clone().into_iter().for_each(BriefSleep::wake);
        self.leave(set, own_fd);
        outcome
    }

    /// Whoever is asleep on the set relies on its entries being armed.
    fn leave(&self, mut set: MutexGuard<Set>, fd: RawFd) {
        if self.shared.inbox.flag.has_sleepers() && set.arm_all(self.place(fd)) {
            self.shared.notify();
        }
    }

    /// Makes the program's set readable exactly if it has events, from now on.
    pub fn expose(&self, fd: RawFd) -> Outcome<()> {
        self.settle_members();
        let mut set = lock(&self.set);
        set.begin_use();
        set.read_shadow(self.place(fd));
        if !std::mem::replace(&mut set.is_exposed, true) {
            self.shared.inbox.flag.park();
        }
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

    /// A member's events may have been consumed since its shadow was notified.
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
        let (place, inbox) = (self.place(fd), &self.shared.inbox);
        let mut set = lock(&self.set);
        if !set.members.is_empty() {
            drop(set);
            self.settle_members();
            set = lock(&self.set);
        }
        set.begin_use();
        set.take_woken(place);
        if may_pass && set.is_all_in_kernel() {
            inbox.flag.park();
            if inbox.is_empty() {
                deadline.left();
                return Err(Stop::Kernel);
            }
            self.passed();
        }
        let (mut spin, mut may_sleep_briefly) = (ThreadSpin::default(), mask.is_none());
        let mut next = (deadline.is_immediate() && !set.has_busy()).then_some(Ask::Set);
        let outcome = loop {
            let paced = || if kernel_is_due() { Ask::Set } else { Ask::Nothing };
            let ask = next.take().unwrap_or_else(paced);
            match set.collect(place, events, ask) {
                Ok(0) => {}
                outcome => {
                    spin.succeed();
                    break outcome;
                }
            }
            if let Err(stop) = check_interruptions(mask) {
                break Err(stop);
            }
            if set.has_busy() && !deadline.is_immediate() {
                let streams = set.busy_count();
                drop(set);
                let goes_on = pause(&mut spin, streams, deadline);
                set = lock(&self.set);
                if goes_on {
                    continue;
                }
                may_sleep_briefly &= set.has_one_stream() && kernel_is_quiet();
                if may_sleep_briefly && ask == Ask::Nothing {
                    next = Some(Ask::Set);
                    continue;
                }
                if std::mem::take(&mut may_sleep_briefly)
                    && let Some(sleep) = set.begin_brief_sleep(deadline)
                {
                    drop(set);
                    sleep.sleep(deadline.left());
                    set = lock(&self.set);
                    set.brief_sleep = None;
                    continue;
                }
            }
            next = Some(Ask::Set);
            if deadline.has_passed() {
                if ask != Ask::Nothing {
                    break Ok(0);
                }
            } else if !set.arm_all(place) {
                let sleep = Sleep::prepare(|| false);
                let interval = set.is_kept_readable().then_some(KEPT_READABLE_INTERVAL);
                let fd = if interval.is_some() { -1 } else { fd };
                inbox.flag.park();
                drop(set);
                let timeout = if inbox.is_empty() { deadline.left() } else { Some(Duration::ZERO) };
                let slept = sleep.poll(
                    &mut [pollfd { fd, events: libc::POLLIN, revents: 0 }; 2],
                    timeout.into_iter().chain(interval).min(),
                    mask,
                );
                self.passed();
                set = lock(&self.set);
                if let Err(stop) = slept {
                    break Err(stop);
                }
                next = Some(Ask::AfterSleep);
            }
        };
        self.leave(set, fd);
        outcome
    }

    /// Puts every entry into the program's own set, once no socket has a part outside the kernel.
    pub fn leave_to_kernel(&self, fd: RawFd) -> Outcome<()> {
        lock(&self.set).leave_to_kernel(self.place(fd));
        Ok(())
    }

    /// A thread is back from the kernel.
    pub fn passed(&self) {
        self.shared.inbox.flag.resume();
    }

    /// The shadow stays the parent's. The child makes its own when it uses the set.
    pub fn forked(&self) {
        self.shared.inbox.flag.reset();
        self.shared.shadow.store(None);
        lock(&self.set).forked();
    }
}
