//! The kernel's epoll set on which a poller sleeps.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use sdp_fabric::descriptors::place;

use super::Key;
use crate::runtime::parker::EventFd;

/// The data of the set's own eventfd. Other data are a key, and one bit for an event descriptor.
const NOTIFICATION: u64 = u64::MAX;

/// What an [`EventSet`] reports.
pub enum Event {
    /// Some thread has called [`EventSet::notify`].
    Notified,
    /// A stream's event descriptor has to be drained. The flag says whether it has hung up.
    Stream(Key, bool),
    /// Any other descriptor is ready.
    Descriptor(Key, EventFlags),
}

/// Holds the event descriptors of armed streams, other descriptors, and an eventfd for wakers.
pub struct EventSet {
    epoll: OwnedFd,
    event_fd: EventFd,
}

fn data(key: Key, is_stream: bool) -> EventData {
    EventData::new_u64(
        u64::from(key.generation) << 32 | u64::from(key.index << 1 | u32::from(is_stream)),
    )
}

impl EventSet {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        let (epoll, event_fd) =
            (place(epoll::create(epoll::CreateFlags::CLOEXEC)?), EventFd::new()?);
        // Edge-triggered, so that it never has to be read.
        epoll::add(
            &epoll,
            &event_fd,
            EventData::new_u64(NOTIFICATION),
            EventFlags::IN | EventFlags::ET,
        )?;
        Ok(Self { epoll, event_fd })
    }

    /// Makes the set readable until a `wait` has reported [`Event::Notified`].
    pub fn notify(&self) {
        self.event_fd.notify();
    }

    /// Adds a stream's event descriptor.
    pub fn add_stream(&self, fd: impl AsFd, key: Key) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, data(key, true), EventFlags::IN | EventFlags::ET)?)
    }

    /// Adds any other descriptor.
    pub fn add(&self, fd: impl AsFd, key: Key, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, data(key, false), interest)?)
    }

    /// Changes what `add` asked for.
    pub fn modify(&self, fd: impl AsFd, key: Key, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, data(key, false), interest)?)
    }

    /// Takes a descriptor out. Closing it would not be enough if a child has a copy.
    pub fn delete(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Waits up to `timeout` for events, which it keeps in `buffer`.
    pub fn wait<'a>(
        &self,
        buffer: &'a mut [MaybeUninit<epoll::Event>; 256],
        timeout: Option<Duration>,
    ) -> io::Result<impl ExactSizeIterator<Item = Event> + use<'a>> {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let (events, _) = epoll::wait(&self.epoll, buffer, timeout.as_ref())?;
        Ok(events.iter().map(|event| {
            let (data, flags) = (event.data.u64(), event.flags);
            let key = Key { index: data as u32 >> 1, generation: (data >> 32) as u32 };
            match data {
                NOTIFICATION => Event::Notified,
                _ if data & 1 == 1 => {
                    Event::Stream(key, flags.intersects(EventFlags::HUP | EventFlags::ERR))
                }
                _ => Event::Descriptor(key, flags),
            }
        }))
    }
}

impl AsFd for EventSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
