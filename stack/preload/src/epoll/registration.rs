//! What the kernel would know of an epoll entry. Forked processes share it, as they share the set.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};

use libc::epoll_event;

use crate::shared::{Atomics, Pages, Shareable};

const IS_REQUESTED: u64 = 1 << u32::BITS;

/// Who reports an entry's next event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The library does, and the entry is not in the program's own set.
    Emulated,
    /// Nobody does: it is one-shot, and the library has reported it.
    Spent,
    /// The kernel does, from the program's own set.
    Direct,
}

#[derive(Default)]
pub struct Registration {
    events: AtomicU64,
    data: AtomicU64,
    state: AtomicU8,
}

// SAFETY: each field is an atomic.
unsafe impl Atomics for Registration {}

impl Registration {
    /// `None` once the program has deleted the entry.
    #[inline]
    pub fn request(&self) -> Option<epoll_event> {
        let events = self.events.load(SeqCst);
        (events != 0).then(|| epoll_event { events: events as u32, u64: self.data.load(SeqCst) })
    }

    #[inline]
    pub fn state(&self) -> State {
        match self.state.load(SeqCst) {
            0 => State::Emulated,
            1 => State::Spent,
            _ => State::Direct,
        }
    }

    /// False if the state is not `old`, as when another process has come first.
    pub fn change_state(&self, old: State, new: State) -> bool {
        self.state() == old
            && self.state.compare_exchange(old as u8, new as u8, SeqCst, SeqCst).is_ok()
    }

    pub fn set_request(&self, request: Option<epoll_event>) {
        request.inspect(|request| self.data.store(request.u64, SeqCst));
        self.events.store(request.map_or(0, |it| u64::from(it.events) | IS_REQUESTED), SeqCst);
    }
}

impl Shareable<Registration> {
    /// Without memory for that, each process goes on with a copy of its own.
    pub fn share(&mut self, pages: &mut Pages<Registration>) {
        self.move_to(pages, |old, new| {
            new.set_request(old.request());
            new.state.store(old.state() as u8, SeqCst);
        });
    }
}
