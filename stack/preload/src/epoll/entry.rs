//! One socket in one epoll set.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::event::epoll::EventFlags;
use sockets_direct::internal::{Key, Pollable};

use super::registration::{Registration, State};
use super::{EntryWaker, Place, shadow};
use crate::carrier::Events;
use crate::guard::{Outcome, Stop};
use crate::kernel::{self, borrow};
use crate::shared::Shareable;
use crate::socket::Socket;
use crate::table;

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
    /// The entry stays after a deletion, until the socket closes: programs soon add it again.
    pub registration: Shareable<Registration>,
    /// This process answers for its events.
    is_emulated: bool,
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
            registration: Shareable::Private(Registration::default()),
            is_emulated: false,
            shadowed: None,
            event_fd: None,
            from_kernel: (0, 0),
            reported: EdgeState::default(),
        }
    }

    pub fn is_emulated(&self) -> bool {
        self.is_emulated
    }

    pub fn is_one_shot(&self) -> bool {
        self.registration.request().is_some_and(|request| request.events & ONE_SHOT != 0)
    }

    #[inline]
    pub fn live_request(&self) -> Option<epoll_event> {
        let is_live = self.is_emulated && self.registration.state() == State::Emulated;
        self.registration.request().filter(|_| is_live)
    }

    /// Takes what `epoll_ctl` asks for. If that fails, the old request stays.
    pub fn change(&mut self, place: Place, request: Option<epoll_event>) -> Outcome<()> {
        if self.waker.rerouted.load(SeqCst) {
            let _ = self.route(place, false);
        }
        let before = self.registration.request();
        self.registration.set_request(request);
        self.registration.change_state(State::Spent, State::Emulated);
        (self.reported, self.from_kernel.0) = (EdgeState::default(), 0);
        if request.is_some_and(|request| request.events & EDGE != 0) {
            self.socket.watch_edges();
        }
        self.route(place, true).inspect_err(|_| self.registration.set_request(before))
    }

    /// Brings both kernel sets in line with where the socket's events now come from.
    pub fn route(&mut self, place: Place, is_new_request: bool) -> Outcome<()> {
        // The kernel would not tell whether a one-shot entry is spent, so it gets one only for good.
        // That is so for every entry of a retired table, which is about to forget the set.
        let suits_kernel =
            !self.is_one_shot() || table::is_retired() || place.shared.pin_if_shared(&self.socket);
        let kernel_events = self.socket.kernel_events();
        let registration = &*self.registration;
        let request = registration.request();
        match request.filter(|_| kernel_events.is_all() && suits_kernel) {
            Some(request) if registration.state() == State::Direct && is_new_request => {
                shadow::control(place.fd, EPOLL_CTL_MOD, self.fd, request)?;
            }
            Some(request) if registration.state() == State::Emulated => {
                self.add_to_kernel(place, request, is_new_request)?;
            }
            None if registration.change_state(State::Direct, State::Emulated)
                && self.has_its_descriptor() =>
            {
                let _ = shadow::control(place.fd, EPOLL_CTL_DEL, self.fd, NO_EVENT);
            }
            _ => {}
        }
        self.is_emulated = request.is_some() && registration.state() != State::Direct;
        if kernel_events.is_all() {
            // Any event descriptor has been closed, and its number may come again.
            self.event_fd = None;
        }
        if self.is_emulated && place.shared.shadow.load().is_none() {
            place.shared.shadow(place.fd)?;
        }
        self.ask_shadow(place, kernel_events, is_new_request)
    }

    fn add_to_kernel(&self, place: Place, request: epoll_event, is_new: bool) -> Outcome<()> {
        // First, so that no other process reports a one-shot entry as well.
        if !self.registration.change_state(State::Emulated, State::Direct) {
            return Ok(());
        }
        match shadow::control(place.fd, EPOLL_CTL_ADD, self.fd, request) {
            // A process that has no record of the entry may have added it.
            Err(Stop::Errno(libc::EEXIST)) if !is_new => Ok(()),
            outcome => outcome.inspect_err(|_| {
                self.registration.change_state(State::Direct, State::Emulated);
            }),
        }
    }

    /// Has the shadow watch the kernel's socket for those of `kernel_events` that are requested.
    fn ask_shadow(
        &mut self,
        place: Place,
        kernel_events: Events,
        is_new_request: bool,
    ) -> Outcome<()> {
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
        let state = self.registration.state();
        if let Some(mut request) = self.registration.request()
            && state != State::Direct
            && self.registration.change_state(state, State::Direct)
        {
            request.events &= if state == State::Spent { ONE_SHOT } else { !0 };
            let _ = shadow::control(place.fd, EPOLL_CTL_ADD, self.fd, request);
        }
        self.is_emulated = false;
    }

    /// An entry outlives its descriptor if the socket has another.
    fn has_its_descriptor(&self) -> bool {
        table::with_socket(self.fd, |socket| Ok(Arc::ptr_eq(socket, &self.socket))) == Ok(true)
    }

    /// The events to report now, if any, and whether spinning for them may pay.
    #[inline]
    pub fn look(&mut self, round: u64) -> (Option<EdgeState>, bool) {
        let Some(request) = self.live_request() else {
            return (None, self.registration.request().is_none());
        };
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

    /// Makes the program's event from what [`look`](Self::look) saw, unless another process has
    /// taken or deleted it since.
    #[inline]
    pub fn report(&mut self, place: Place, mut state: EdgeState) -> Option<epoll_event> {
        let request = self.registration.request()?;
        let is_one_shot = request.events & ONE_SHOT != 0;
        if is_one_shot && !self.registration.change_state(State::Emulated, State::Spent) {
            return None;
        }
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
        if is_one_shot {
            let _ = self.ask_shadow(place, Events::empty(), false);
        }
        Some(epoll_event { events: state.events.bits(), u64: request.u64 })
    }

    /// Its registrations in the shadow stay the parent's.
    pub fn forked(&mut self) {
        (self.shadowed, self.event_fd) = (None, None);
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
