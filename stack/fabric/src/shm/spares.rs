//! The memory of ended connections, kept for the next one between the same two processes.
//!
//! To make, map and free a file takes half the time of a short connection. So a connector gives its
//! file a key, both ends keep their mappings, and a later greeting sends only that key. Each end
//! finds a key in its own list, under the peer that the kernel names. So neither ever shares a file
//! with a process that did not have it, whatever the peer claims.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use rustix::net::UCred;
use rustix::rand::{GetRandomFlags, getrandom};

use super::layout::Side;
use super::mapping::Mapping;

/// Each takes 8 MiB of addresses, and 12 KiB of memory unless the peer has used more of the file.
const MOST_SPARES: usize = 32;

/// Mappings that wait for another connection. They are unmapped when this is dropped, which must
/// happen before a fork: a child could otherwise read its parent's later connections.
#[derive(Debug, Default)]
pub struct Spares(Mutex<VecDeque<(Label, Mapping)>>);

/// Which file a mapping is of, and who else has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// This end's.
    pub side: Side,
    pub peer: UCred,
    pub key: NonZeroU64,
}

/// Where a mapping goes when its connection has ended.
#[derive(Debug)]
pub struct Destination(pub Weak<Spares>, pub Label);

/// Two files with one key would be mistaken for each other, and a program can seed `fastrand`.
pub fn new_key() -> Option<NonZeroU64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::NONBLOCK).ok()?;
    NonZeroU64::new(u64::from_ne_bytes(bytes))
}

fn is_spare_at_acceptor(mapping: &Mapping) -> bool {
    mapping.control(Side::Acceptor).notes.0.is_spare.load(Acquire) != 0
}

impl Destination {
    pub fn keep(self, mapping: Mapping) {
        let Self(spares, label) = self;
        let Some(spares) = spares.upgrade() else { return };
        let mut list = spares.lock();
        let _oldest = (list.len() == MOST_SPARES).then(|| list.pop_front());
        mapping.control(label.side).notes.0.is_spare.store(1, Release);
        list.push_back((label, mapping));
        drop(list);
    }
}

impl Spares {
    fn lock(&self) -> MutexGuard<'_, VecDeque<(Label, Mapping)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, suits: impl Fn(&Label, &Mapping) -> bool) -> Option<(Label, Mapping)> {
        let mut list = self.lock();
        let index = list.iter().rposition(|(label, mapping)| suits(label, mapping))?;
        list.remove(index)
    }

    /// For a connector: a mapping that `peer` has finished with too, and its key. It is as new.
    pub(super) fn take_to_offer(&self, peer: UCred) -> Option<(NonZeroU64, Mapping)> {
        let (label, mapping) = self.take(|label, mapping| {
            (label.side, label.peer) == (Side::Connector, peer) && is_spare_at_acceptor(mapping)
        })?;
        mapping.clear_first_pages();
        Some((label.key, mapping))
    }

    /// For an acceptor: the mapping that a connector has named, and has cleared.
    pub(super) fn take_offered(&self, offered: Label) -> Option<Mapping> {
        let (_, mapping) =
            self.take(|label, mapping| *label == offered && !is_spare_at_acceptor(mapping))?;
        Some(mapping)
    }
}
