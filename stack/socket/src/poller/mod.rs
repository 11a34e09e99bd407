//! The core of a poller, under both `PollLoop` and the preload library's epoll.
//!
//! Each source is either *busy*, and polled in user space in every pass, or *armed*, and left alone
//! until its waker puts its key in the [`Inbox`]. A busy source that stays idle is armed, and so is
//! every source before the poller sleeps. The poller sleeps on an [`EventSet`], and while it spins,
//! a [`KernelPacer`] says when to ask that set.

mod event_set;
mod inbox;
mod pacer;

use std::mem;

use slab::Slab;

pub use event_set::{Event, EventSet};
pub use inbox::Inbox;
pub use pacer::KernelPacer;

/// A message is fetched from the peer's cache while this many sources before it are served.
const PREFETCH_AHEAD: usize = 3;

/// A prefetch stalls until its page has been translated, so they are issued in batches once the busy
/// sources have more pages than the TLB holds. Among fewer, a batch would come before the messages.
const PREFETCH_BATCH: usize = 1 << 3;
const BATCHED_FROM: usize = 512;

/// Cooling must outlast a round in which every source has to be woken. Otherwise thousands of active
/// sources that were armed once would be armed again and again, at two system calls a message.
const SOURCES_PER_COOLING: usize = 512;

/// Names a source in its loop. A key is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    index: u32,
    generation: u32,
}

impl Key {
    /// Names no source.
    pub(crate) const NONE: Self = Self { index: u32::MAX >> 2, generation: 0 };
}

/// A source, as a [`Poller`] sees it. `Context` is what its owner needs to arm it.
pub trait Pollable<Context> {
    /// Asks to be woken for the next event. False if there is one already.
    fn arm(&mut self, key: Key, context: Context) -> bool;

    /// The source will be polled soon.
    #[inline]
    fn prefetch(&self) {}
}

/// What polling one source came to.
pub enum Polled {
    /// It had an event.
    Ready,
    /// It had none, but one may come soon.
    Idle,
    /// It had none, and spinning for one would not pay.
    Dormant,
    /// It had its last event, and is to be dropped.
    Finished,
}

struct Slot<T> {
    source: T,
    generation: u32,
    /// When it was last ready, while it is on the busy list.
    busy_since: Option<u64>,
}

/// A set of busy and armed sources.
pub struct Poller<T> {
    slots: Slab<Slot<T>>,
    generation: u32,
    /// In the order of their turns. Keys of removed sources are dropped when their turn comes.
    busy: Vec<Key>,
    /// Where in `busy` the latest pass ran out of room, or zero.
    resume_at: usize,
    cooling: u64,
    /// The owner's clock, in any unit. The owner advances it.
    pub now: u64,
}

#[inline(always)]
fn slot_of<T>(slots: &mut Slab<Slot<T>>, key: Key) -> Option<&mut Slot<T>> {
    slots.get_mut(key.index as usize).filter(|slot| slot.generation == key.generation)
}

impl<T> Poller<T> {
    /// A busy source is armed once it has been idle for `cooling`, in the unit of `now`, and for as
    /// long again for each 512 sources.
    pub fn new(cooling: u64) -> Self {
        Self { slots: Slab::new(), generation: 0, busy: Vec::new(), resume_at: 0, cooling, now: 0 }
    }

    /// The number of sources.
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// The length of the busy list.
    #[inline]
    pub fn busy_count(&self) -> usize {
        self.busy.len()
    }

    /// The busy source, if there is just one.
    pub fn only_busy(&mut self) -> Option<&mut T> {
        let [key] = self.busy[..] else { return None };
        self.get_mut(key)
    }

    /// The key that the next `insert` will give its source.
    pub fn next_key(&self) -> Key {
        Key { index: self.slots.vacant_key() as u32, generation: self.generation.wrapping_add(1) }
    }

    /// Adds a source that is neither busy nor armed yet.
    pub fn insert(&mut self, source: T) {
        self.generation = self.generation.wrapping_add(1);
        self.slots.insert(Slot { source, generation: self.generation, busy_since: None });
    }

    /// Takes a source out.
    pub fn remove(&mut self, key: Key) -> Option<T> {
        slot_of(&mut self.slots, key)?;
        let slot = self.slots.remove(key.index as usize);
        // An owner that never polls must not pile up dead keys.
        if self.busy.len() > 2 * self.slots.len() {
            self.busy.retain(|key| slot_of(&mut self.slots, *key).is_some());
        }
        Some(slot.source)
    }

    /// The source that `key` names, unless it has been removed.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        slot_of(&mut self.slots, key).map(|slot| &mut slot.source)
    }

    /// Every source.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &mut T)> {
        self.slots.iter_mut().map(|(index, slot)| {
            (Key { index: index as u32, generation: slot.generation }, &mut slot.source)
        })
    }

    /// Puts a source on the busy list, or keeps it there for longer.
    pub fn make_busy(&mut self, key: Key) {
        if let Some(slot) = slot_of(&mut self.slots, key)
            && slot.busy_since.replace(self.now).is_none()
        {
            self.busy.push(key);
        }
    }

    /// Polls each busy source once, until `most` have had an event, and returns how many had one.
    /// The next pass begins where this one stopped. `poll` is told the count so far.
    #[inline(always)]
    pub fn poll_busy<Context: Copy>(
        &mut self,
        context: Context,
        most: usize,
        mut poll: impl FnMut(Key, &mut T, usize) -> Polled,
    ) -> usize
    where
        T: Pollable<Context>,
    {
        let mut skipped = mem::take(&mut self.resume_at).min(self.busy.len());
        let (mut count, mut index) = (0, skipped);
        let cooling = self.cooling * (1 + self.slots.len() / SOURCES_PER_COOLING) as u64;
        let batch = if self.busy.len() < BATCHED_FROM { 1 } else { PREFETCH_BATCH };
        loop {
            let Some(&key) = self.busy.get(index) else {
                if skipped == 0 {
                    return count;
                }
                self.busy.rotate_left(skipped);
                index -= mem::take(&mut skipped);
                continue;
            };
            if count == most {
                self.resume_at = index;
                return count;
            }
            if index & (batch - 1) == 0 {
                for &later in self.busy.iter().skip(index + PREFETCH_AHEAD).take(batch) {
                    slot_of(&mut self.slots, later).inspect(|later| later.source.prefetch());
                }
            }
            let stays = match slot_of(&mut self.slots, key) {
                None => false,
                Some(slot) => match poll(key, &mut slot.source, count) {
                    Polled::Ready => {
                        (slot.busy_since, count) = (Some(self.now), count + 1);
                        true
                    }
                    Polled::Finished => {
                        self.slots.remove(key.index as usize);
                        count += 1;
                        false
                    }
                    Polled::Idle
                        if slot.busy_since.is_some_and(|since| self.now - since < cooling) =>
                    {
                        true
                    }
                    Polled::Idle | Polled::Dormant => !slot.arm(key, context),
                },
            };
            if stays {
                index += 1;
            } else {
                self.busy.swap_remove(index);
            }
        }
    }

    /// Arms every busy source, except those that have an event already.
    pub fn arm_all<Context: Copy>(&mut self, context: Context)
    where
        T: Pollable<Context>,
    {
        self.busy.retain(|&key| {
            slot_of(&mut self.slots, key).is_some_and(|slot| !slot.arm(key, context))
        });
    }
}

impl<T> Slot<T> {
    /// True if the source can leave the busy list.
    fn arm<Context>(&mut self, key: Key, context: Context) -> bool
    where
        T: Pollable<Context>,
    {
        let is_armed = self.source.arm(key, context);
        self.busy_since.take_if(|_| is_armed);
        is_armed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it has been armed.
    struct Source(bool);

    impl Pollable<()> for Source {
        fn arm(&mut self, _: Key, (): ()) -> bool {
            self.0 = true;
            true
        }
    }

    fn add_busy(poller: &mut Poller<Source>) -> Key {
        let key = poller.next_key();
        poller.insert(Source(false));
        poller.make_busy(key);
        key
    }

    #[test]
    fn a_pass_that_runs_out_of_room_is_continued_by_the_next() {
        let (mut poller, mut served) = (Poller::new(1), Vec::new());
        let keys = [(); 3].map(|()| add_busy(&mut poller));
        for _ in 0..3 {
            poller.poll_busy((), 2, |key, _, _| {
                served.push(key);
                Polled::Ready
            });
        }
        assert_eq!(served, [keys, keys].concat());
    }

    #[test]
    fn an_idle_source_is_armed_once_it_has_cooled() {
        let mut poller = Poller::new(10);
        let key = add_busy(&mut poller);
        for (now, is_armed) in [(9, false), (10, true)] {
            poller.now = now;
            poller.poll_busy((), 1, |_, _, _| Polled::Idle);
            assert_eq!(poller.get_mut(key).unwrap().0, is_armed);
        }
        assert_eq!(poller.busy_count(), 0);
    }

    #[test]
    fn removed_sources_leave_the_busy_list_without_a_pass() {
        let mut poller = Poller::new(1);
        add_busy(&mut poller);
        for _ in 0..100 {
            let key = add_busy(&mut poller);
            assert!(poller.remove(key).is_some() && poller.get_mut(key).is_none());
        }
        assert!(poller.busy_count() <= 2);
    }
}
