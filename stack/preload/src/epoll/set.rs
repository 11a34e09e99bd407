//! The entries of one epoll set, and the gathering of their events.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use slab::Slab;

use super::entry::{Entry, NO_EVENT};
use super::shadow::{self, Source, remove_marker};
use super::{Epoll, Place, Watch};
use crate::guard::{Outcome, Stop};
use crate::socket::Socket;
use crate::wait::note_kernel;

/// By then, looking has cost a few times what a doorbell would have.
const LOOKS_BEFORE_COOLING: u32 = 1024;

#[derive(Default)]
pub struct Set {
    entries: Slab<Entry>,
    /// The key of each descriptor's entry. It may be out of date.
    keys: Vec<usize>,
    /// The hot entries, in the order of their turns.
    hot: VecDeque<usize>,
    attended: usize,
    /// Counts the calls of `collect`.
    round: u64,
    /// The epoll sets that are members of this one.
    pub(super) members: Vec<(RawFd, Weak<Epoll>)>,
}

impl Set {
    pub(super) fn is_all_in_kernel(&self) -> bool {
        self.attended == 0
    }

    pub(super) fn has_hot(&self) -> bool {
        !self.hot.is_empty()
    }

    fn find(&self, socket: &Arc<Socket>, fd: RawFd) -> Option<usize> {
        let key = *self.keys.get(fd as usize)?;
        let entry = self.entries.get(key)?;
        (entry.fd == fd && Arc::ptr_eq(&entry.socket, socket)).then_some(key)
    }

    /// Changes an entry, and keeps the count and the hot list true.
    fn update(
        &mut self,
        key: usize,
        change: impl FnOnce(&mut Entry) -> Outcome<()>,
    ) -> Outcome<()> {
        let entry = &mut self.entries[key];
        self.attended -= usize::from(entry.is_attended());
        let outcome = change(entry);
        self.attended += usize::from(entry.is_attended());
        entry.idle_looks = 0;
        if entry.is_attended() && !std::mem::replace(&mut entry.hot, true) {
            self.hot.push_back(key);
        }
        outcome
    }

    pub(super) fn control(
        &mut self,
        place: Place,
        operation: c_int,
        (socket, fd): (&Arc<Socket>, RawFd),
        request: Option<epoll_event>,
        watch: impl FnOnce(usize) -> Watch,
    ) -> Outcome<()> {
        let key = self.find(socket, fd);
        let old = key.and_then(|key| self.entries[key].request);
        let is_exclusive = |event: epoll_event| event.events & libc::EPOLLEXCLUSIVE as u32 != 0;
        let request = match (operation, old, request) {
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
        let key = key.unwrap_or_else(|| {
            let key = self.entries.vacant_key();
            self.keys.resize(self.keys.len().max(fd as usize + 1), usize::MAX);
            self.keys[fd as usize] = key;
            self.entries.insert(Entry::new(socket.clone(), fd, Arc::new(watch(key))))
        });
        self.update(key, |entry| entry.change(place, request))
    }

    fn is_current(&self, watch: &Arc<Watch>) -> bool {
        self.entries.get(watch.key).is_some_and(|entry| Arc::ptr_eq(&entry.watch, watch))
    }

    pub(super) fn forget(&mut self, watch: &Arc<Watch>) {
        if self.is_current(watch) {
            let entry = self.entries.remove(watch.key);
            self.attended -= usize::from(entry.is_attended());
            if entry.hot {
                self.hot.retain(|key| *key != watch.key);
            }
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    #[inline]
    pub(super) fn take_woken(&mut self, place: Place) {
        while !place.inbox.woken.is_empty()
            && let Some(watch) = place.inbox.woken.pop()
        {
            watch.queued.store(false, SeqCst);
            if self.is_current(&watch) {
                let rerouted = watch.rerouted.swap(false, SeqCst);
                let _ = self.update(watch.key, |entry| {
                    if rerouted { entry.route(place, false) } else { Ok(()) }
                });
            }
        }
    }

    /// Answers doorbells, and notes what the kernel says of carried sockets.
    pub(super) fn read_shadow(&mut self, place: Place) {
        let Some(shadow) = place.inbox.shadow.load_full() else { return };
        for event in shadow.ready(&mut [NO_EVENT; 256]) {
            match Source::of(event) {
                Source::Bell => shadow.bell.drain(),
                Source::Socket(key) if self.entries.contains(key) => {
                    let round = self.round;
                    let _ = self.update(key, |entry| {
                        entry.from_kernel = (event.events, round);
                        Ok(())
                    });
                }
                Source::Doorbell(key) if self.entries.contains(key) => {
                    if let Some(carrier) = self.entries[key].socket.carrier() {
                        carrier.answer_doorbell(event.events & !(libc::EPOLLIN as u32) != 0);
                    }
                }
                _ => {}
            }
        }
    }

    /// One round of gathering events, which never waits.
    pub(super) fn collect(
        &mut self,
        place: Place,
        events: &mut [epoll_event],
        asks_kernel: bool,
    ) -> Outcome<usize> {
        self.round += 1;
        self.take_woken(place);
        if !asks_kernel {
            return Ok(self.collect_hot(place, events));
        }
        // Each side gets the first turn in every other round, or it could fill the room every time.
        let kernel_first = self.round.is_multiple_of(2) || self.hot.len() < events.len();
        if !kernel_first && let count @ 1.. = self.collect_hot(place, events) {
            return Ok(count);
        }
        let reported = shadow::ready(place.fd, events)?;
        note_kernel(reported > 0);
        let mut count = remove_marker(&mut events[..reported]);
        if count < reported {
            self.read_shadow(place);
            self.take_woken(place);
        }
        count += self.collect_hot(place, &mut events[count..]);
        if count == 0 && reported == events.len() {
            // The shadow took the only place.
            let reported = shadow::ready(place.fd, events)?;
            count = remove_marker(&mut events[..reported]);
        }
        Ok(count)
    }

    #[inline]
    fn collect_hot(&mut self, place: Place, events: &mut [epoll_event]) -> usize {
        let mut count = 0;
        for _ in 0..self.hot.len() {
            let Some(place_for_event) = events.get_mut(count) else { break };
            let Some(key) = self.hot.pop_front() else { break };
            let entry = &mut self.entries[key];
            match entry.look(self.round) {
                (Some(sighting), _) => {
                    *place_for_event = entry.report(place, sighting);
                    count += 1;
                }
                (None, true) if entry.idle_looks < LOOKS_BEFORE_COOLING => entry.idle_looks += 1,
                (None, _) => entry.hot = !entry.arm(place, self.round),
            }
            if entry.hot {
                self.hot.push_back(key);
            }
        }
        count
    }

    /// Arms every hot entry. True if one has events instead.
    pub(super) fn cool_all(&mut self, place: Place) -> bool {
        self.take_woken(place);
        let Self { hot, entries, round, .. } = self;
        hot.retain(|key| {
            let entry = &mut entries[*key];
            entry.hot = !entry.arm(place, *round);
            entry.hot
        });
        !hot.is_empty()
    }

    pub(super) fn forked(&mut self) {
        for (_, entry) in &mut self.entries {
            entry.forked();
            entry.watch.rerouted.store(true, SeqCst);
            entry.watch.notify();
        }
    }
}
