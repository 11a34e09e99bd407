//! What the kernel would know of an epoll entry. Forked processes share it, as they share the set.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::epoll_event;

use crate::shared::{Atomics, Pages, Shareable};

const IS_REQUESTED: u64 = 1 << u32::BITS;

#[derive(Default)]
pub struct Registration {
    events: AtomicU64,
    data: AtomicU64,
    /// It is one-shot, and has been reported.
    pub is_spent: AtomicBool,
    /// It is in the program's own set, and the library has no part in its events.
    pub is_direct: AtomicBool,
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
            new.is_spent.store(old.is_spent.load(SeqCst), SeqCst);
            new.is_direct.store(old.is_direct.load(SeqCst), SeqCst);
        });
    }
}
