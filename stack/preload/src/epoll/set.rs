//! The entries of one epoll set, and the gathering of their events.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use sockets_direct::internal::{Event, Key, Polled, Poller};

use super::entry::Entry;
use super::shadow::{self, remove_marker};
use super::{EntryWaker, Epoll, Place};
use crate::carrier::Events;
use crate::guard::{Outcome, Stop};
use crate::shared::Pages;
use crate::socket::Socket;
use crate::upgrade;
use crate::wait::{BriefSleep, Deadline, kernel_is_due, note_kernel, prepare_brief_sleep};

/// Rounds after which an idle entry is armed. By then, polling it has cost a few wake-ups.
const COOLING_ROUNDS: u64 = 1024;

/// Another process that is waiting usually reads its shadow within this many looks.
const MOST_FOREIGN_EVENTS: u8 = 64;

/// What a round asks of the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ask {
    Nothing,
    /// The program's set, and the shadow if that has events.
    Set,
    /// While the program's own descriptors are quiet, a sleep was most likely ended by a stream. So
    /// the shadow comes first, and the program's set only if that gives no event.
    AfterSleep,
}

pub struct Set {
    /// Its clock counts the calls of `collect`, which are called rounds.
    poller: Poller<Entry>,
    /// The key of each descriptor's entry. It may be out of date.
    keys: Vec<Option<Key>>,
    /// The entries that the library answers for.
    emulated: usize,
    /// The set is itself being polled, which counts as a sleeper that never leaves.
    pub(super) is_exposed: bool,
    /// It has come by a fork, and this process has neither waited on it nor changed it.
    pub(super) is_inherited: bool,
    /// The looks in a row at which a shadow was readable, and this process's own had no event.
    foreign_events: u8,
    /// The epoll sets that are members of this one.
    pub(super) members: Vec<(RawFd, Weak<Epoll>)>,
    /// The sleep that a thread is making on the set's only stream. A change to the set must end it.
    pub(super) brief_sleep: Option<BriefSleep>,
}

impl Default for Set {
    fn default() -> Self {
        let poller = Poller::new(COOLING_ROUNDS);
        Self {
            poller,
            keys: Vec::new(),
            emulated: 0,
            is_exposed: false,
            is_inherited: false,
            foreign_events: 0,
            members: Vec::new(),
            brief_sleep: None,
        }
    }
}

impl Set {
    pub(super) fn is_all_in_kernel(&self) -> bool {
        self.emulated == 0
    }

    pub(super) fn has_busy(&self) -> bool {
        self.busy_count() > 0
    }

    pub(super) fn busy_count(&self) -> usize {
        self.poller.busy_count()
    }

    /// Whether another process leaves its shadow unread, so that no sleep on the set would last.
    pub(super) fn is_kept_readable(&self) -> bool {
        self.foreign_events > MOST_FOREIGN_EVENTS
    }

    pub(super) fn has_one_stream(&self) -> bool {
        self.emulated == 1
    }

    /// For a set with one stream. Only one thread at a time sleeps in this way.
    pub(super) fn begin_brief_sleep(&mut self, deadline: &mut Deadline) -> Option<BriefSleep> {
        let entry = self.poller.only_busy().filter(|_| self.brief_sleep.is_none())?;
        let interest = Events::asked(entry.live_request()?.events);
        self.brief_sleep = prepare_brief_sleep(&entry.socket, interest, deadline);
        self.brief_sleep.clone()
    }

    /// Call before a wait or a change. The other holders of an inherited set may wait for what this
    /// process adds, and the reverse. So the sockets that they share must stay in the kernel's set.
    #[inline]
    pub(super) fn begin_use(&mut self) {
        if self.is_inherited {
            self.is_inherited = false;
            upgrade::share_use();
        }
    }

    /// The key of a socket's entry, and what the program has asked of it.
    fn find(&mut self, socket: &Arc<Socket>, fd: RawFd) -> Option<(Key, Option<epoll_event>)> {
        let key = (*self.keys.get(fd as usize)?)?;
        let entry = self.poller.get_mut(key)?;
        Arc::ptr_eq(&entry.socket, socket).then_some((key, entry.registration.request()))
    }

    /// Changes an entry if it still exists, and makes it busy if the library answers for it.
    fn update(&mut self, key: Key, change: impl FnOnce(&mut Entry) -> Outcome<()>) -> Outcome<()> {
        let Some(entry) = self.poller.get_mut(key) else { return Ok(()) };
        self.emulated -= usize::from(entry.is_emulated());
        let outcome = change(entry);
        if entry.is_emulated() {
            self.emulated += 1;
            self.poller.make_busy(key);
        }
        outcome
    }

    pub(super) fn control(
        &mut self,
        place: Place,
        operation: c_int,
        (socket, fd): (&Arc<Socket>, RawFd),
        request: Option<epoll_event>,
        waker: impl FnOnce(Key) -> EntryWaker,
    ) -> Outcome<()> {
        let (key, old) = self.find(socket, fd).unzip();
        let is_exclusive = |event: epoll_event| event.events & libc::EPOLLEXCLUSIVE as u32 != 0;
        let request = match (operation, old.flatten(), request) {
            (EPOLL_CTL_DEL, Some(_), _) => None,
            (EPOLL_CTL_ADD, None, Some(new)) => Some(new),
            (EPOLL_CTL_ADD, Some(_), Some(_)) => return Err(Stop::Errno(libc::EEXIST)),
            (EPOLL_CTL_MOD, Some(old), Some(new)) if is_exclusive(old) || is_exclusive(new) => {
                return Err(Stop::Errno(libc::EINVAL));
            }
            (EPOLL_CTL_MOD, Some(_), Some(new)) => Some(new),
            // The kernel names the fault, or knows of an entry that another process made.
            _ => return Err(Stop::Kernel),
        };
        // No other process would know of a new entry, and one might move the socket away from it.
        if key.is_none() && place.shared.pin_if_shared(socket) && socket.kernel_events().is_all() {
            return Err(Stop::Kernel);
        }
        let key = key.unwrap_or_else(|| {
            let key = self.poller.next_key();
            self.keys.resize(self.keys.len().max(fd as usize + 1), None);
            self.keys[fd as usize] = Some(key);
            self.poller.insert(Entry::new(socket.clone(), fd, Arc::new(waker(key))));
            key
        });
        self.update(key, |entry| entry.change(place, request))
    }

    pub(super) fn forget(&mut self, key: Key) {
        if let Some(entry) = self.poller.remove(key) {
            self.emulated -= usize::from(entry.is_emulated());
        }
    }

    #[inline]
    pub(super) fn take_woken(&mut self, place: Place) {
        while let Some(key) = place.shared.inbox.pop() {
            let _ = self.update(key, |entry| {
                entry.waker.queued.store(false, SeqCst);
                if entry.waker.rerouted.swap(false, SeqCst) {
                    entry.route(place, false)
                } else {
                    Ok(())
                }
            });
        }
    }

    /// Drains event descriptors, and notes what the kernel says of carried sockets. False if the shadow
    /// had no event.
    pub(super) fn read_shadow(&mut self, place: Place) -> bool {
        let Some(shadow) = place.shared.shadow.load_full() else { return false };
        let mut had_event = false;
        let (mut buffer, round) = ([MaybeUninit::uninit(); 256], self.poller.now);
        for event in shadow.wait(&mut buffer, Some(Duration::ZERO)).into_iter().flatten() {
            had_event = true;
            match event {
                Event::Notified => place.shared.inbox.flag.acknowledge(),
                Event::Descriptor(key, flags) => {
                    let _ = self.update(key, |entry| {
                        entry.from_kernel = (flags.bits(), round);
                        Ok(())
                    });
                }
                Event::Stream(key, hung_up) => {
                    if let Some(carrier) =
                        self.poller.get_mut(key).and_then(|entry| entry.socket.carrier())
                    {
                        carrier.drain_event_fd(hung_up);
                    }
                }
            }
        }
        had_event
    }

    /// One round of gathering events, which never waits.
    pub(super) fn collect(
        &mut self,
        place: Place,
        events: &mut [epoll_event],
        ask: Ask,
    ) -> Outcome<usize> {
        self.poller.now += 1;
        self.take_woken(place);
        if ask == Ask::Nothing {
            return Ok(self.collect_busy(place, events));
        }
        if ask == Ask::AfterSleep && !kernel_is_due() {
            self.read_shadow(place);
            self.take_woken(place);
            if let count @ 1.. = self.collect_busy(place, events) {
                return Ok(count);
            }
        }
        // Each side gets the first turn in every other round, or it could fill the room every time.
        let kernel_first =
            self.poller.now.is_multiple_of(2) || self.poller.busy_count() < events.len();
        if !kernel_first && let count @ 1.. = self.collect_busy(place, events) {
            return Ok(count);
        }
        let reported = shadow::ready(place.fd, events)?;
        let mut count = remove_marker(&mut events[..reported]);
        note_kernel(if ask == Ask::AfterSleep { count } else { reported } > 0);
        let is_foreign = count < reported && !self.read_shadow(place);
        self.foreign_events = if is_foreign { self.foreign_events.saturating_add(1) } else { 0 };
        if count < reported {
            self.take_woken(place);
        }
        count += self.collect_busy(place, &mut events[count..]);
        if count == 0 && reported == events.len() {
            // The shadow took the only place.
            let reported = shadow::ready(place.fd, events)?;
            count = remove_marker(&mut events[..reported]);
        }
        Ok(count)
    }

    #[inline]
    fn collect_busy(&mut self, place: Place, events: &mut [epoll_event]) -> usize {
        let round = self.poller.now;
        self.poller.poll_busy(
            (place, round),
            events.len(),
            #[inline(always)]
            |_, entry, count| match entry.look(round) {
                (Some(state), _) => entry.report(place, state).map_or(Polled::Idle, |event| {
                    events[count] = event;
                    Polled::Ready
                }),
                (None, true) => Polled::Idle,
                (None, false) => Polled::Dormant,
            },
        )
    }

    /// Arms every busy entry. True if one has events instead.
    pub(super) fn arm_all(&mut self, place: Place) -> bool {
        self.take_woken(place);
        self.poller.arm_all((place, self.poller.now));
        self.has_busy()
    }

    pub(super) fn leave_to_kernel(&mut self, place: Place) {
        self.take_woken(place);
        self.poller.iter_mut().for_each(|(_, entry)| entry.leave_to_kernel(place));
        self.emulated = 0;
    }

    /// Each set has pages of its own, so that a child that closes it can no longer change it.
    pub(super) fn share_registrations(&mut self) {
        let pages = &mut Pages::default();
        self.poller.iter_mut().for_each(|(_, entry)| entry.registration.share(pages));
    }

    /// Only the kernel can report a one-shot entry to just one of several processes.
    pub(super) fn share(&mut self, place: Place) {
        place.shared.has_other_holders.store(true, SeqCst);
        if !self.is_inherited {
            let one_shots = self.poller.iter_mut().filter(|(_, entry)| entry.is_one_shot());
            for key in one_shots.map(|(key, _)| key).collect::<Vec<_>>() {
                let _ = self.update(key, |entry| entry.route(place, false));
            }
        }
    }

    /// The child shares the program's set with its parent, to whom the child's shadow would be an event
    /// that never ends. So the child is no sleeper, and makes no shadow, until it uses the set itself.
    pub(super) fn forked(&mut self) {
        (self.is_exposed, self.is_inherited, self.brief_sleep) = (false, true, None);
        for (_, entry) in self.poller.iter_mut() {
            entry.forked();
            entry.waker.rerouted.store(true, SeqCst);
            entry.waker.notify();
        }
    }
}
