//! Any queue pair, with no indirect call where a call costs as much as a message.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use crate::shm::ShmQueuePair;
use crate::{Arrival, Awaited, Fault, Head, QueuePair, Ticket};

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
    (&mut $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[doc = concat!("See [`QueuePair::", stringify!($name), "`].")]
        #[inline(always)]
        pub fn $name(&mut self, $($argument: $type),*) $(-> $output)? {
            match &mut self.0 {
                Inner::Shm(shm) => QueuePair::$name(shm, $($argument),*),
                Inner::Other(other) => other.$name($($argument),*),
            }
        }
    )*};
    (& $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[doc = concat!("See [`QueuePair::", stringify!($name), "`].")]
        #[inline(always)]
        pub fn $name(&self, $($argument: $type),*) $(-> $output)? {
            match &self.0 {
                Inner::Shm(shm) => QueuePair::$name(shm, $($argument),*),
                Inner::Other(other) => other.$name($($argument),*),
            }
        }
    )*};
}

impl Link {
    data_path! { &mut
        fn send_room(wanted: usize) -> usize;
        fn send(head: &[u8], body: &[u8]);
        fn completed() -> Ticket;
        fn flush();
        fn poll_receive(head: &mut Head) -> Result<Option<Arrival>, Fault>;
        fn open_oldest() -> Result<usize, Fault>;
        fn copy_oldest(offset: usize, into: &mut [u8]);
        fn release_oldest();
        fn next_timeout() -> Option<Duration>;
        fn holds_spare_memory() -> bool;
    }

    data_path! { &
        fn posted() -> u32;
        fn awaited(room: bool) -> Option<Awaited>;
        fn next_place(len: usize) -> u32;
        fn expect_to_send();
        fn next_message_hint() -> Option<([u8; 2], usize)>;
    }

    /// For code that makes several calls in a row, and is compiled once for each variant.
    #[doc(hidden)]
    #[inline(always)]
    pub fn dispatch(&mut self) -> Dispatch<'_> {
        match &mut self.0 {
            Inner::Shm(shm) => Dispatch::Static(shm),
            Inner::Other(other) => Dispatch::Dynamic(&mut **other),
        }
    }
}

/// The queue pair of a [`Link`].
pub enum Dispatch<'a> {
    /// Its calls can be inlined.
    Static(&'a mut ShmQueuePair),
    /// Its calls are indirect.
    Dynamic(&'a mut dyn QueuePair),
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
