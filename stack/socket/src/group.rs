//! The completion queues that a poll loop's connections share, and who polls them.
//!
//! A member has no event descriptor of its own. The loop polls the group and reports each member's
//! events. The background thread does so while the loop is away, or a thread sleeps on a member.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sdp_fabric::verbs::CompletionGroup;

use crate::notify::Watch;
use crate::runtime::{self, Cause, EventHandler, Handle, lock};

/// A loop that has neither polled nor slept for this long is away.
const LOOP_TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) struct Group {
    pub queues: CompletionGroup,
    handle: Handle,
    has_members: AtomicBool,
    has_loop_polled: AtomicBool,
    is_loop_asleep: AtomicBool,
    demand: Mutex<Demand>,
}

/// The reasons for the background thread to watch the group.
#[derive(Default)]
struct Demand {
    sleepers: u32,
    is_loop_away: bool,
    is_watched: bool,
}

impl Group {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            handle: Handle::new()?,
            queues: CompletionGroup::new()?,
            has_members: false.into(),
            has_loop_polled: false.into(),
            is_loop_asleep: false.into(),
            demand: Mutex::default(),
        }))
    }

    /// Call for each new member, which then keeps a reference.
    pub fn join(self: &Arc<Self>) {
        if !self.has_members.swap(true, Relaxed) {
            self.handle.insert(self.clone());
            self.handle.schedule_in(LOOP_TIMEOUT);
        }
    }

    /// For the loop: reports each member that has completions, which wakes whoever waits for it.
    #[inline]
    pub fn poll(&self) {
        if self.has_members.load(Relaxed) {
            self.has_loop_polled.store(true, Relaxed);
            self.report_members();
        }
    }

    /// For the loop, before it sleeps on the group's descriptor.
    pub fn arm(&self) {
        if self.has_members.load(Relaxed) {
            self.queues.arm();
            self.poll();
        }
    }

    /// For the loop, when the group's descriptor is readable.
    pub fn drain(&self) {
        self.queues.drain_fd();
        // A thread that sleeps on a member counts on the arming that this event has used up.
        if self.change_demand(|_| ()) {
            self.poll();
        }
    }

    pub fn set_loop_asleep(&self, is_asleep: bool) {
        self.is_loop_asleep.store(is_asleep, Relaxed);
    }

    /// Counts a thread that is going to sleep on a member, until the result is dropped.
    pub fn add_sleeper(&self) -> Sleeper<'_> {
        self.change_demand(|demand| demand.sleepers += 1);
        Sleeper(self)
    }

    fn report_members(&self) {
        self.queues.poll(|member| runtime::report(member as usize));
    }

    /// True if the background thread is needed. The queues are then armed.
    fn change_demand(&self, change: impl FnOnce(&mut Demand)) -> bool {
        let mut demand = lock(&self.demand);
        change(&mut demand);
        let is_needed = demand.sleepers > 0 || demand.is_loop_away;
        if is_needed {
            // If the kernel refuses, the timer polls and tries again.
            demand.is_watched =
                demand.is_watched || self.handle.watch(self.queues.fd(), Watch::Prompt).is_ok();
            self.queues.arm();
        } else if std::mem::take(&mut demand.is_watched) {
            self.handle.unwatch(self.queues.fd(), Watch::Prompt);
        }
        is_needed
    }
}

pub(crate) struct Sleeper<'a>(&'a Group);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.change_demand(|demand| demand.sleepers -= 1);
    }
}

impl EventHandler for Group {
    fn on_event(self: Arc<Self>, cause: Cause) {
        if cause != Cause::Timer {
            self.queues.drain_fd();
            // The loop may be asleep, and count on the arming that this event has used up.
            self.queues.arm();
            return self.report_members();
        }
        // One reference is the table's, and one is this call's.
        let is_unused = Arc::strong_count(&self) <= 2;
        let is_away =
            !self.has_loop_polled.swap(false, Relaxed) && !self.is_loop_asleep.load(Relaxed);
        if self.change_demand(|demand| demand.is_loop_away = is_away && !is_unused) {
            self.report_members();
        }
        if is_unused { self.handle.remove() } else { self.handle.schedule_in(LOOP_TIMEOUT) }
    }
}
