//! Any queue pair, with no indirect call where a call costs as much as a message.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use crate::shm::ShmQueuePair;
use crate::{Arrival, Fault, Head, QueuePair, Ticket};

/// A queue pair. The methods of the data path are repeated here, and inline for `shm`; the others
/// are reached through `Deref`.
pub struct Link(Inner);

#[allow(clippy::large_enum_variant, reason = "a box would add a load to every message")]
enum Inner {
    Shm(ShmQueuePair),
    Other(Box<dyn QueuePair>),
}

impl From<Box<dyn QueuePair>> for Link {
    fn from(queue_pair: Box<dyn QueuePair>) -> Self {
        if !(&*queue_pair as &dyn Any).is::<ShmQueuePair>() {
            return Self(Inner::Other(queue_pair));
        }
        Self(Inner::Shm(*(queue_pair as Box<dyn Any>).downcast().expect("the type was tested")))
    }
}

macro_rules! data_path {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[doc = concat!("See [`QueuePair::", stringify!($name), "`].")]
        #[inline(always)]
        pub fn $name(&mut self, $($argument: $type),*) $(-> $output)? {
            match &mut self.0 {
                Inner::Shm(shm) => shm.$name($($argument),*),
                Inner::Other(other) => other.$name($($argument),*),
            }
        }
    )*};
}

impl Link {
    data_path! {
        fn send_room(wanted: usize) -> usize;
        fn send(head: &[u8], body: &[u8]);
        fn completed() -> Ticket;
        fn flush();
        fn poll_receive(head: &mut Head) -> Result<Option<Arrival>, Fault>;
        fn open_oldest() -> Result<usize, Fault>;
        fn copy_oldest(offset: usize, into: &mut [u8]);
        fn release_oldest();
    }

    /// See [`QueuePair::posted`].
    #[inline(always)]
    pub fn posted(&self) -> u32 {
        match &self.0 {
            Inner::Shm(shm) => shm.posted(),
            Inner::Other(other) => other.posted(),
        }
    }

    /// The shared-memory queue pair, if nothing stands in between.
    #[inline(always)]
    pub fn unwrapped_shm(&mut self) -> Option<&mut ShmQueuePair> {
        match &mut self.0 {
            Inner::Shm(shm) => Some(shm),
            Inner::Other(_) => None,
        }
    }

    /// The shared-memory queue pair, if this is one or wraps one.
    #[inline(always)]
    pub fn shm(&mut self) -> Option<&mut ShmQueuePair> {
        fn innermost(queue_pair: &mut dyn QueuePair) -> Option<&mut ShmQueuePair> {
            if queue_pair.wrapped().is_some() {
                return innermost(queue_pair.wrapped()?);
            }
            (queue_pair as &mut dyn Any).downcast_mut()
        }
        match &mut self.0 {
            Inner::Shm(shm) => Some(shm),
            Inner::Other(other) => innermost(&mut **other),
        }
    }
}

impl Deref for Link {
    type Target = dyn QueuePair;

    fn deref(&self) -> &Self::Target {
        match &self.0 {
            Inner::Shm(shm) => shm,
            Inner::Other(other) => &**other,
        }
    }
}

impl DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match &mut self.0 {
            Inner::Shm(shm) => shm,
            Inner::Other(other) => &mut **other,
        }
    }
}
