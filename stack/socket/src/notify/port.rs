//! Everything that the notifier can learn of its connection, or have done for it.

use std::time::Duration;

use sdp_engine::Readiness;

use super::SleepOn;

/// How the background thread watches a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watch {
    /// The thread wakes for each event.
    Prompt,
    /// The thread collects these events in batches, so that a busy application is seldom preempted.
    Batched,
}

/// What a connection needs from its fabric, whether or not a caller is waiting.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// Something must still be sent or finished, even if no call comes.
    pub owes: bool,
    /// What is owed waits for room in the fabric, and not only for a message.
    pub wants_room: bool,
    /// The queue pair is disconnected, so it will have no more events.
    pub is_over: bool,
}

/// A waker, as far as the notifier has to know it.
pub trait Identity: Clone {
    fn is_same(&self, other: &Self) -> bool;
}

impl Identity for std::task::Waker {
    fn is_same(&self, other: &Self) -> bool {
        self.will_wake(other)
    }
}

/// A real connection implements this with system calls, and the exhaustive check with a model.
pub trait Port {
    type Waker: Identity;

    fn needs(&mut self) -> Needs;

    fn readiness(&mut self) -> Readiness;

    /// A count that grows whenever there is more to read.
    fn arrivals(&mut self) -> u64;

    /// Whether the engine has seen anything, since this was last asked, that a waiter may want.
    fn take_changed(&mut self) -> bool;

    /// Takes in what has arrived, and sends what is due.
    fn poll(&mut self);

    /// As [`poll`](Self::poll), and frees receive buffers for a peer that may be stalled.
    fn poll_and_spill(&mut self);

    /// Asks for one event at the next message, and with `room` also when there is room to send.
    fn arm(&mut self, room: bool);

    /// False if the event that [`arm`](Self::arm) asked for may have come.
    fn is_still_armed(&mut self) -> bool;

    /// Empties the event descriptor.
    fn drain(&mut self);

    /// Tells the background thread that the application drains descriptors of its batched set.
    fn note_listener(&mut self);

    /// Notifies an idle peer if this end is waiting for something that only the peer can do.
    fn notify_peer(&mut self, has_writer: bool);

    /// Changes how the background thread watches the event descriptor. False if that failed.
    fn watch(&mut self, from: Option<Watch>, to: Option<Watch>) -> bool;

    /// Has the timer fire after `delay`, unless it is already due sooner.
    fn schedule(&mut self, delay: Duration);

    /// The time since any fixed moment.
    fn now(&mut self) -> Duration;

    /// Runs the protocol's timers, and returns how soon they must run again.
    fn tick(&mut self) -> Option<Duration>;

    /// How soon the protocol's timers must run because of the call that has just ended.
    fn tick_needed_within(&mut self) -> Option<Duration>;

    fn wake(&mut self, waker: &Self::Waker);

    fn wake_spinners(&mut self);

    /// Wakes all who sleep on this futex. It follows [`wake_spinners`](Self::wake_spinners).
    fn wake_futex(&mut self, on: SleepOn);
}
