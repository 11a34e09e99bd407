//! One socket in one epoll set.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::event::epoll::EventFlags;
use sockets_direct::internal::{Key, Pollable};

use super::{EntryWaker, Place, shadow};
use crate::carrier::Events;
use crate::guard::{Outcome, Stop};
use crate::kernel::{self, borrow};
use crate::socket::Socket;
use crate::{table, upgrade};

const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
const NO_EVENT: epoll_event = epoll_event { events: 0, u64: 0 };

/// What an edge-triggered entry is compared with: the state when it was last reported.
#[derive(Clone, Copy, Default)]
pub struct EdgeState {
    events: Events,
    arrivals: u64,
    exhaustions: u32,
}

pub struct Entry {
    pub socket: Arc<Socket>,
    fd: RawFd,
    pub waker: Arc<EntryWaker>,
    /// `None` once it is deleted. It stays until the socket closes: programs soon add it again.
    pub request: Option<epoll_event>,
    /// It is one-shot, and has been reported.
    spent: bool,
    /// It is in the program's own set, and the library has no part in its events.
    direct: bool,
    /// It has come by a fork, and has not been left to the kernel since.
    is_inherited: bool,
    /// It is one-shot, and another process may wait for it, or arm it again.
    is_shared_one_shot: bool,
    /// How often the socket had been deleted from any set when the entry was last changed.
    deletions: u32,
    /// What the shadow asks of its kernel side, if anything.
    shadowed: Option<u32>,
    event_fd: Option<RawFd>,
    /// What the shadow has said of its kernel side, and in which round.
    pub from_kernel: (u32, u64),
    reported: EdgeState,
}

impl Entry {
    pub fn new(socket: Arc<Socket>, fd: RawFd, waker: Arc<EntryWaker>) -> Self {
        socket.add_entry_waker(waker.clone());
        Self {
            socket,
            fd,
            waker,
            request: None,
            spent: false,
            direct: false,
            is_inherited: false,
            is_shared_one_shot: false,
            deletions: 0,
            shadowed: None,
            event_fd: None,
            from_kernel: (0, 0),
            reported: EdgeState::default(),
        }
    }

    /// Whether the library answers for its events.
    pub fn is_emulated(&self) -> bool {
        self.request.is_some() && !self.direct
    }

    pub fn is_one_shot(&self) -> bool {
        self.request.is_some_and(|request| request.events & ONE_SHOT != 0)
    }

    pub fn live_request(&self) -> Option<epoll_event> {
        self.request.filter(|_| !self.spent && !self.direct)
    }

    /// Takes what `epoll_ctl` asks for. If that fails, the old request stays.
    pub fn change(&mut self, place: Place, request: Option<epoll_event>) -> Outcome<()> {
        if self.waker.rerouted.load(SeqCst) {
            let _ = self.route(place, false);
        }
        if self.is_shared_one_shot && !self.direct {
            // The other process may have armed it in the kernel.
            let _ = shadow::control(place.fd, EPOLL_CTL_DEL, self.fd, NO_EVENT);
        }
        self.is_inherited = false;
        self.deletions = self.count_deletions(request.is_none().into()).unwrap_or(0);
        let before = std::mem::replace(&mut self.request, request);
        (self.spent, self.reported, self.from_kernel.0) = (false, EdgeState::default(), 0);
        if request.is_some_and(|request| request.events & EDGE != 0) {
            self.socket.watch_edges();
        }
        self.route(place, true).inspect_err(|_| self.request = before)
    }

    /// Brings both kernel sets in line with where the socket's events now come from.
    pub fn route(&mut self, place: Place, is_new_request: bool) -> Outcome<()> {
        // The kernel would not tell whether a one-shot entry is spent, so it gets one only for good.
        self.is_shared_one_shot = self.is_one_shot()
            && place.shared.has_other_holders.load(SeqCst)
            && upgrade::pin_if_shared(&self.socket);
        let kernel_events = self.socket.kernel_events();
        let mut is_missing = !self.direct;
        if kernel_events.is_all() && std::mem::take(&mut self.is_inherited) {
            let is_deleted = self.is_deleted();
            is_missing = is_deleted.map_or(is_missing, |is_deleted| !is_deleted);
            self.spent |= !self.direct && !is_missing && self.is_one_shot();
        }
        let suits_kernel = !self.is_one_shot() || (self.is_shared_one_shot && !self.spent);
        let direct = self.request.filter(|_| kernel_events.is_all() && suits_kernel);
        match (self.direct, direct) {
            (is_in_set, Some(request)) if is_new_request => {
                let operation = if is_in_set { EPOLL_CTL_MOD } else { EPOLL_CTL_ADD };
                shadow::control(place.fd, operation, self.fd, request)?;
            }
            // A fork shares the set, so another process's library may have put the socket in or taken it out.
            (_, Some(request)) if is_missing => {
                match shadow::control(place.fd, EPOLL_CTL_ADD, self.fd, request) {
                    Err(Stop::Errno(libc::EEXIST)) => {}
                    outcome => outcome?,
                }
            }
            (true, None) if self.has_its_descriptor() => {
                let _ = shadow::control(place.fd, EPOLL_CTL_DEL, self.fd, NO_EVENT);
            }
            _ => {}
        }
        self.direct = direct.is_some();
        if kernel_events.is_all() {
            // Any event descriptor has been closed, and its number may come again.
            self.event_fd = None;
        }
        if self.is_emulated() && place.shared.shadow.load().is_none() {
            place.shared.shadow(place.fd)?;
        }
        let wanted = self.live_request().and_then(|request| {
            let is_asked = Events::asked(request.events).intersects(kernel_events);
            is_asked.then_some(request.events & (kernel_events.bits() | EDGE))
        });
        if wanted != self.shadowed || wanted.is_some_and(|new| is_new_request && new & EDGE != 0) {
            let (shadow, fd, key) =
                (place.shared.shadow(place.fd)?, borrow(self.fd), self.waker.key);
            match (self.shadowed, wanted.map(EventFlags::from_bits_retain)) {
                (None, Some(interest)) => shadow.add(fd, key, interest)?,
                (Some(_), Some(interest)) => shadow.modify(fd, key, interest)?,
                (_, None) => shadow.delete(fd),
            }
        }
        self.shadowed = wanted;
        Ok(())
    }

    /// Gives the kernel a one-shot entry too. One that is spent asks for nothing.
    pub fn leave_to_kernel(&mut self, place: Place) {
        if let Some(mut request) = self.request.filter(|_| !self.direct) {
            request.events &= if self.spent { ONE_SHOT } else { !0 };
            let _ = shadow::control(place.fd, EPOLL_CTL_ADD, self.fd, request);
            self.direct = true;
        }
    }

    /// Whether the program, in any process, has deleted or spent an entry of the socket since this
    /// one was last changed here. `None` if that is not counted.
    fn is_deleted(&self) -> Option<bool> {
        Some(!self.has_its_descriptor() || self.count_deletions(0)? != self.deletions)
    }

    fn count_deletions(&self, more: u32) -> Option<u32> {
        self.socket.carried(|carrier| Ok(carrier.count_epoll_deletions(more))).ok()?
    }

    /// An entry outlives its descriptor if the socket has another.
    fn has_its_descriptor(&self) -> bool {
        table::with_socket(self.fd, |socket| Ok(Arc::ptr_eq(socket, &self.socket))) == Ok(true)
    }

    /// The events to report now, if any, and whether spinning for them may pay.
    #[inline]
    pub fn look(&mut self, round: u64) -> (Option<EdgeState>, bool) {
        let Some(request) = self.live_request() else { return (None, self.request.is_none()) };
        let (interest, is_edge) = (Events::asked(request.events), request.events & EDGE != 0);
        // A level that the kernel reported in an earlier round may be gone.
        let is_current = is_edge || self.from_kernel.1 == round;
        self.from_kernel.0 *= u32::from(is_current);
        let from_kernel = Events::from_bits_truncate(self.from_kernel.0);
        let (mut now, mut spins) = (EdgeState::default(), false);
        if is_edge {
            now.exhaustions = self.socket.exhaustions();
        }
        let _ = self.socket.carried(|carrier| {
            now.events = carrier.poll(&self.socket, interest) & interest;
            if is_edge && now.events.intersects(Events::IN) {
                now.arrivals = carrier.arrivals(None);
                now.events = carrier.poll(&self.socket, interest) & interest;
            }
            spins = carrier.rewards_spinning();
            Ok(())
        });
        let old = &mut self.reported;
        old.events &= now.events;
        let is_new = !from_kernel.is_empty()
            || now.events != old.events
            || (now.events.intersects(Events::IN) && now.arrivals != old.arrivals)
            || (now.events.intersects(Events::OUT) && now.exhaustions != old.exhaustions);
        now.events |= from_kernel;
        (is_new.then_some(now), spins)
    }

    /// Makes the program's event from what [`look`](Self::look) saw.
    #[inline]
    pub fn report(&mut self, place: Place, mut state: EdgeState) -> epoll_event {
        let request = self.request.unwrap_or(NO_EVENT);
        // One event tells of all that is ready, although the shadow may not have been read.
        if let Some(asked) =
            self.shadowed.filter(|asked| asked & EDGE == 0 && self.from_kernel.0 == 0)
        {
            state.events |= kernel::poll_now(self.fd, Events::from_bits_truncate(asked));
        }
        self.from_kernel.0 = 0;
        if request.events & EDGE != 0 {
            self.reported = state;
        }
        if request.events & ONE_SHOT != 0 {
            self.spent = true;
            if self.is_shared_one_shot {
                self.count_deletions(1);
            }
            let _ = self.route(place, false);
        }
        epoll_event { events: state.events.bits(), u64: request.u64 }
    }

    /// Its registrations in the shadow stay the parent's.
    pub fn forked(&mut self) {
        (self.shadowed, self.event_fd, self.is_inherited) = (None, None, true);
    }
}

impl Pollable<(Place<'_>, u64)> for Entry {
    fn arm(&mut self, key: Key, (place, round): (Place, u64)) -> bool {
        let Some(request) = self.live_request() else { return true };
        if self.look(round).0.is_some() {
            return false;
        }
        let Some(carrier) = self.socket.carrier() else { return true };
        let event_fd = carrier.event_fd();
        if event_fd != self.event_fd
            && let Ok(shadow) = place.shared.shadow(place.fd)
        {
            self.event_fd.inspect(|old| shadow.delete(borrow(*old)));
            // If this fails, the background thread drains the descriptor a little later.
            self.event_fd = event_fd.filter(|fd| shadow.add_stream(borrow(*fd), key).is_ok());
        }
        let waker = Waker::from(self.waker.clone());
        let unreported = Events::asked(request.events) - self.reported.events;
        let ready = carrier.arm(&self.socket, unreported, &waker);
        if self.reported.events.intersects(Events::IN) {
            carrier.arrivals(Some(&waker));
        }
        !ready.intersects(unreported) && self.look(round).0.is_none()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.socket.remove_entry_waker(&self.waker);
        if let Some(carrier) = self.socket.carrier() {
            carrier.disarm(&self.waker.clone().into());
        }
        for fd in self.event_fd.into_iter().chain(self.shadowed.map(|_| self.fd)) {
            if let Some(shadow) = &*self.waker.shared.shadow.load() {
                shadow.delete(borrow(fd));
            }
        }
    }
}
