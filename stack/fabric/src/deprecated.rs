//! Released names that have been replaced. Each forwards to its replacement.

use std::any::Any;

use crate::shm::{AcceptQueue, ShmQueuePair};
use crate::{Awaited, Dispatch, ForkSharing, Link, Peek, Peeked, Positions, QueuePair, Waiter};

/// The old names in [`QueuePair`]. The defaults of the new names call these, so that an older
/// implementation still works.
macro_rules! deprecated_queue_pair_methods {
    () => {
        /// The old name of [`send_control`](Self::send_control). By default an ordinary Send.
        #[deprecated = "use `send_control`"]
        fn send_brief(&mut self, message: &[u8]) -> bool {
            let fits = self.send_room(message.len()) == message.len();
            if fits {
                self.send(message, &[]);
            }
            fits
        }

        /// The old name of [`event_fd`](Self::event_fd).
        #[deprecated = "use `event_fd`"]
        fn doorbell(&self) -> Option<BorrowedFd<'_>> {
            None
        }

        /// The old name of [`drain_event_fd`](Self::drain_event_fd).
        #[deprecated = "use `drain_event_fd`"]
        fn answer_doorbell(&mut self) {}

        /// The old name of [`cm_event_fd`](Self::cm_event_fd).
        #[deprecated = "use `cm_event_fd`"]
        fn lifeline(&self) -> Option<BorrowedFd<'_>> {
            None
        }

        /// The old name of [`drain_cm_events`](Self::drain_cm_events).
        #[deprecated = "use `drain_cm_events`"]
        fn answer_lifeline(&mut self) {}

        /// The old name of [`notify_peer`](Self::notify_peer).
        #[deprecated = "use `notify_peer`"]
        fn nudge(&mut self) {}
    };
}

/// Serves an older caller, inside an `impl QueuePair` that defines all six new names. With one of
/// them left to its default, the two names would call each other for ever.
macro_rules! forward_deprecated_methods {
    () => {
        fn send_brief(&mut self, message: &[u8]) -> bool {
            self.send_control(message)
        }

        fn doorbell(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
            self.event_fd()
        }

        fn answer_doorbell(&mut self) {
            self.drain_event_fd();
        }

        fn lifeline(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
            self.cm_event_fd()
        }

        fn answer_lifeline(&mut self) {
            self.drain_cm_events();
        }

        fn nudge(&mut self) {
            self.notify_peer();
        }
    };
}

/// The old name of [`AcceptQueue`].
#[deprecated = "use `AcceptQueue`"]
pub type Lobby = AcceptQueue;

/// The old place of [`crate::forget_after_fork`].
#[deprecated = "use `sdp_fabric::forget_after_fork`"]
pub fn forget_after_fork() {
    crate::forget_after_fork();
}

impl Link {
    /// The shared-memory queue pair, if nothing stands in between.
    #[deprecated = "use the methods of `QueuePair`"]
    pub fn unwrapped_shm(&mut self) -> Option<&mut ShmQueuePair> {
        match self.dispatch() {
            Dispatch::Static(shm) => Some(shm),
            Dispatch::Dynamic(_) => None,
        }
    }

    /// The shared-memory queue pair, if this is one or wraps one.
    #[deprecated = "use the methods of `QueuePair`"]
    pub fn shm(&mut self) -> Option<&mut ShmQueuePair> {
        fn innermost(queue_pair: &mut dyn QueuePair) -> Option<&mut ShmQueuePair> {
            if queue_pair.wrapped().is_some() {
                return innermost(queue_pair.wrapped()?);
            }
            (queue_pair as &mut dyn Any).downcast_mut()
        }
        innermost(&mut **self)
    }
}

impl ShmQueuePair {
    /// The old name of [`QueuePair::next_message_hint`].
    #[deprecated = "use `QueuePair::next_message_hint`"]
    pub fn backlog(&self) -> Option<([u8; 2], usize)> {
        self.next_message_hint()
    }

    /// The old name of [`ForkSharing::set_close_record`].
    #[deprecated = "use `ForkSharing::set_close_record`"]
    pub fn set_will(&self, will: Option<u64>) {
        self.set_close_record(will);
    }

    /// The old name of [`ForkSharing::peer_close_record`].
    #[deprecated = "use `ForkSharing::peer_close_record`"]
    pub fn peer_will(&self) -> Option<u64> {
        self.peer_close_record()
    }

    /// The old name of [`QueuePair::set_send_window`].
    #[deprecated = "use `QueuePair::set_send_window`"]
    pub fn set_window(&mut self, window: usize) {
        self.set_send_window(window);
    }

    /// The old name of [`QueuePair::has_fast_room`].
    #[deprecated = "use `QueuePair::has_fast_room`"]
    pub fn has_room(&self, len: usize) -> bool {
        self.has_fast_room(len)
    }

    /// The old name of [`QueuePair::peek_fast`].
    #[deprecated = "use `QueuePair::peek_fast`"]
    pub fn peek(&mut self) -> Result<Peeked, bool> {
        match self.peek_fast() {
            Peek::Message(next) => Ok(next),
            other => Err(matches!(other, Peek::Empty)),
        }
    }

    /// The old name of [`QueuePair::take_fast`].
    #[deprecated = "use `QueuePair::take_fast`"]
    pub fn take_peeked(&mut self, next: Peeked, rest: &mut [u8]) {
        self.take_fast(next, rest);
    }

    /// The old name of [`QueuePair::is_still_armed`].
    #[deprecated = "use `QueuePair::is_still_armed`"]
    pub fn is_armed(&self) -> bool {
        self.is_still_armed()
    }

    /// The old name of [`ForkSharing::save_positions`].
    #[deprecated = "use `ForkSharing::save_positions`"]
    pub fn positions(&self) -> Positions {
        self.save_positions()
    }

    /// The old name of [`ForkSharing::restore_positions`].
    #[deprecated = "use `ForkSharing::restore_positions`"]
    pub fn resume(&mut self, positions: Positions) {
        self.restore_positions(positions);
    }

    /// The old name of [`ForkSharing::has_unsaved_progress`].
    #[deprecated = "use `ForkSharing::has_unsaved_progress`"]
    pub fn has_unrecorded_progress(&self) -> bool {
        self.has_unsaved_progress()
    }
}

impl Waiter {
    /// The old name of [`has_events`](Self::has_events).
    #[deprecated = "use `has_events`"]
    pub fn has_news(&self, awaited: &Awaited) -> bool {
        self.has_events(awaited)
    }

    /// The old name of [`set_bytes_consumed`](Self::set_bytes_consumed).
    #[deprecated = "use `set_bytes_consumed`"]
    pub fn set_tally(&self, tally: u64) {
        self.set_bytes_consumed(tally);
    }

    /// The old name of [`peer_bytes_consumed`](Self::peer_bytes_consumed).
    #[deprecated = "use `peer_bytes_consumed`"]
    pub fn peer_tally(&self) -> u64 {
        self.peer_bytes_consumed()
    }
}

impl crate::verbs::CompletionGroup {
    /// The old name of [`drain_fd`](Self::drain_fd).
    #[deprecated = "use `drain_fd`"]
    pub fn answer(&self) {
        self.drain_fd();
    }
}
