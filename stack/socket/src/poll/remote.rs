//! How other threads reach a loop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use crossbeam_queue::SegQueue;

use super::Source;
use crate::group::Group;
use crate::poller::{EventSet, Inbox, Key};

/// What a loop shares with its wakers and its remotes.
pub(super) struct Shared {
    pub inbox: Inbox,
    pub events: EventSet,
    /// Another thread wants `turn` to return.
    pub interrupted: AtomicBool,
}

impl Shared {
    /// Call after leaving work for the loop.
    fn unpark(&self) {
        if self.inbox.flag.unpark() {
            self.events.notify();
        }
    }
}

pub(super) struct SourceWaker {
    pub shared: Arc<Shared>,
    pub key: Key,
}

impl Wake for SourceWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.shared.inbox.push(self.key) {
            self.shared.events.notify();
        }
    }
}

/// A handle to a [`PollLoop`](super::PollLoop) for other threads.
pub struct Remote<T> {
    pub(super) shared: Arc<Shared>,
    pub(super) additions: Arc<SegQueue<(Source, T)>>,
    pub(super) group: Arc<Group>,
}

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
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
        self.shared.unpark();
    }

    /// Makes the loop's current or next turn return.
    pub fn interrupt(&self) {
        self.shared.interrupted.store(true, Relaxed);
        self.shared.unpark();
    }

    pub(crate) fn group(&self) -> Arc<Group> {
        self.group.clone()
    }
}
