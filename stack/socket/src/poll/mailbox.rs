//! How other threads reach a loop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use crossbeam_queue::SegQueue;

use super::{Key, Source};
use crate::group::Group;
use crate::runtime::parker::{EventFd, ParkFlag};

pub(super) struct Mailbox {
    /// Sources whose wakers have been woken.
    pub woken: SegQueue<Key>,
    /// Another thread wants `turn` to return.
    pub interrupted: AtomicBool,
    pub slumber: ParkFlag,
    pub alarm: EventFd,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            woken: SegQueue::new(),
            interrupted: AtomicBool::new(false),
            slumber: ParkFlag::default(),
            alarm: EventFd::new()?,
        })
    }

    /// Call after leaving something.
    fn rouse(&self) {
        if self.slumber.unpark() {
            self.alarm.notify();
        }
    }
}

pub(super) struct SourceWaker {
    pub mailbox: Arc<Mailbox>,
    pub key: Key,
}

impl Wake for SourceWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.mailbox.woken.push(self.key);
        self.mailbox.rouse();
    }
}

/// A handle to a [`PollLoop`](super::PollLoop) for other threads.
pub struct Remote<T> {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) additions: Arc<SegQueue<(Source, T)>>,
    pub(super) group: Arc<Group>,
}

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        Self {
            mailbox: self.mailbox.clone(),
            additions: self.additions.clone(),
            group: self.group.clone(),
        }
    }
}

impl<T> Remote<T> {
    /// Has the loop [`add`](super::PollLoop::add) a source in its next turn. If that fails, the
    /// source is dropped.
    pub fn add(&self, source: impl Into<Source>, value: T) {
        self.additions.push((source.into(), value));
        self.mailbox.rouse();
    }

    /// Makes the loop's current or next turn return.
    pub fn interrupt(&self) {
        self.mailbox.interrupted.store(true, Relaxed);
        self.mailbox.rouse();
    }

    pub(crate) fn group(&self) -> Arc<Group> {
        self.group.clone()
    }
}
