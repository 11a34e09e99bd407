//! The completion queues that a poll loop's connections share on `verbs`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sdp_fabric::verbs::CompletionGroup;

use crate::background::{Background, Cause, Tended};
use crate::lifecycle;

/// How long members wait for attention if their loop has stopped turning.
const NEGLECT: Duration = Duration::from_millis(20);

pub(crate) struct Group {
    pub queues: CompletionGroup,
    background: &'static Background,
    id: usize,
    joined: AtomicBool,
}

impl Group {
    pub fn new() -> io::Result<Arc<Self>> {
        let background = lifecycle::background()?;
        let (queues, id) = (CompletionGroup::new()?, background.new_id());
        Ok(Arc::new(Self { queues, background, id, joined: AtomicBool::new(false) }))
    }

    /// Call for each new member, which then keeps a reference.
    pub fn join(self: &Arc<Self>) {
        if !self.joined.swap(true, Relaxed) {
            self.background.insert(self.id, self.clone());
            self.background.visit_in(self.id, NEGLECT);
        }
    }

    #[inline]
    pub fn has_members(&self) -> bool {
        self.joined.load(Relaxed)
    }

    /// Moves on each member that has completions, which wakes whoever waits for it.
    pub fn poll(&self) {
        self.queues.poll(|member| self.background.tend(member as usize, Cause::Completions));
    }
}

impl Tended for Group {
    fn tend(self: Arc<Self>, _: Cause) {
        // One reference is the table's, and one is this call's.
        if Arc::strong_count(&self) <= 2 {
            return self.background.remove(self.id);
        }
        self.poll();
        self.background.visit_in(self.id, NEGLECT);
    }
}
