//! The peer, the queue pair, the engine and the kernel, as far as waking depends on them.

use std::mem;
use std::time::Duration;

use sdp_engine::Readiness;

use crate::choices::Choices;
use crate::notify::{Identity, Needs, Port, SleepOn, Watch};

/// A fault to plant, which shows that the check can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Defect {
    ArmingIgnoresRoom,
    WatchIsLost,
    ClaimantNeverListens,
}

/// What work that is owed is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owed {
    Credit,
    Room,
}

/// A request to be told of the next message, and perhaps of room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Request {
    #[default]
    None,
    Message,
    MessageOrRoom,
}

impl Request {
    pub fn add(&mut self, room: bool) {
        *self = (*self).max(if room { Self::MessageOrRoom } else { Self::Message });
    }

    /// Ends the request if the event meets it.
    fn fire(&mut self, is_room: bool) -> bool {
        let is_met = *self >= if is_room { Self::MessageOrRoom } else { Self::Message };
        if is_met {
            *self = Self::None;
        }
        is_met
    }
}

/// A user's waker or parker is the user's index.
impl Identity for u8 {
    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub defect: Option<Defect>,
    pub peer_can_always_notify: bool,

    // In the queue pair.
    pub has_data: bool,
    pub has_credit: bool,
    pub has_room: bool,
    pub armed: Request,
    pub fabric_futex: Request,
    /// The peer has taken the request, and has yet to make the descriptor readable.
    pub is_notifying: bool,

    // In the engine.
    pub has_unread: bool,
    pub owed: Option<Owed>,
    has_changed: bool,

    // In the kernel. An edge lasts until it is taken, or the descriptor is drained.
    pub is_readable: bool,
    pub watch: Option<Watch>,
    pub background_has_edge: bool,
    pub listens: [bool; 2],
    pub has_edge: [bool; 2],
    pub sleeps_on_futex: [bool; 2],
    pub is_woken: [bool; 2],
    pub has_timer: bool,
}

impl World {
    /// The peer does one of the things that it can do now, or nothing. False for nothing.
    pub fn peer_acts(&mut self, choices: &mut Choices) -> bool {
        let mut is_room = false;
        if !self.has_data && choices.either() {
            self.has_data = true;
        } else if self.owed == Some(Owed::Credit) && !self.has_credit && choices.either() {
            self.has_credit = true;
        } else if !self.has_room && choices.either() {
            (self.has_room, is_room) = (true, true);
        } else if (self.is_notifying || self.peer_can_always_notify) && choices.either() {
            (self.is_notifying, self.is_readable) = (false, true);
            (self.background_has_edge, self.has_edge) = (self.watch.is_some(), self.listens);
            return true;
        } else {
            return false;
        }
        self.is_notifying |= self.armed.fire(is_room);
        if self.fabric_futex.fire(is_room) {
            self.wake_futexes();
        }
        true
    }

    fn wake_futexes(&mut self) {
        for user in 0..2 {
            self.is_woken[user] |= self.sleeps_on_futex[user];
        }
    }

    pub fn listen(&mut self, user: usize, listens: bool) {
        (self.listens[user], self.has_edge[user]) = (listens, listens && self.is_readable);
    }

    /// Whether a call in this direction would succeed.
    pub fn has_come(&self, direction: Readiness) -> bool {
        if direction == Readiness::READ { self.has_data || self.has_unread } else { self.has_room }
    }

    pub fn can_do_owed_work(&self) -> bool {
        self.owed
            .is_some_and(|owed| if owed == Owed::Room { self.has_room } else { self.has_credit })
    }
}

/// The world during one step.
pub struct Model<'a> {
    pub world: &'a mut World,
    pub choices: &'a mut Choices,
    pub now: Duration,
    /// The peer has not acted during this step yet.
    pub peer_may_act: bool,
    /// Until this step has touched the queue pair, an act of the peer's equals one before the step.
    pub has_begun: bool,
}

impl Model<'_> {
    /// Comes before everything whose outcome the peer can change.
    fn race(&mut self) {
        if mem::replace(&mut self.has_begun, true) && self.peer_may_act {
            self.peer_may_act = !self.world.peer_acts(self.choices);
        }
    }

    pub fn arm_fabric_futex(&mut self, room: bool) {
        self.race();
        self.world.fabric_futex.add(room);
    }

    /// One try of a read or a write. Either may leave work owed.
    pub fn transfer(&mut self, direction: Readiness) -> bool {
        self.poll();
        let world = &mut *self.world;
        let succeeds = match direction {
            Readiness::READ => mem::take(&mut world.has_unread),
            _ => world.has_room,
        };
        if succeeds && direction == Readiness::WRITE {
            world.has_room = self.choices.either();
        }
        if succeeds && world.owed.is_none() {
            let owed = self.choices.one_of(&[None, Some(Owed::Credit), Some(Owed::Room)]);
            world.owed = owed.filter(|&owed| owed == Owed::Credit || !world.has_room);
        }
        succeeds
    }
}

impl Port for Model<'_> {
    type Waker = u8;

    fn needs(&mut self) -> Needs {
        let owed = self.world.owed;
        Needs { owes: owed.is_some(), wants_room: owed == Some(Owed::Room), is_over: false }
    }

    fn readiness(&mut self) -> Readiness {
        self.race();
        let mut ready = Readiness::empty();
        ready.set(Readiness::READ, self.world.has_unread);
        ready.set(Readiness::WRITE, self.world.has_room);
        ready
    }

    fn arrivals(&mut self) -> u64 {
        0
    }

    fn take_changed(&mut self) -> bool {
        mem::take(&mut self.world.has_changed)
    }

    fn poll(&mut self) {
        self.race();
        let world = &mut *self.world;
        world.has_changed |= world.has_data || world.can_do_owed_work();
        if world.can_do_owed_work() {
            (world.owed, world.has_credit) = (None, false);
        }
        world.has_unread |= mem::take(&mut world.has_data);
    }

    fn poll_and_spill(&mut self) {
        self.poll();
    }

    fn arm(&mut self, room: bool) {
        self.race();
        self.world.armed.add(room && self.world.defect != Some(Defect::ArmingIgnoresRoom));
    }

    fn is_still_armed(&mut self) -> bool {
        self.race();
        self.world.peer_can_always_notify && self.world.armed != Request::None
    }

    fn drain(&mut self) {
        self.race();
        let world = &mut *self.world;
        (world.is_readable, world.background_has_edge, world.has_edge) = Default::default();
    }

    fn note_listener(&mut self) {}

    fn notify_peer(&mut self, _: bool) {}

    fn watch(&mut self, _: Option<Watch>, to: Option<Watch>) -> bool {
        let world = &mut *self.world;
        world.watch = to.filter(|_| world.defect != Some(Defect::WatchIsLost));
        world.background_has_edge = world.watch.is_some() && world.is_readable;
        true
    }

    fn schedule(&mut self, _: Duration) {
        self.world.has_timer = true;
    }

    fn now(&mut self) -> Duration {
        self.now
    }

    fn tick(&mut self) -> Option<Duration> {
        None
    }

    fn tick_needed_within(&mut self) -> Option<Duration> {
        None
    }

    fn wake(&mut self, &user: &u8) {
        self.world.is_woken[usize::from(user)] = true;
    }

    fn wake_spinners(&mut self) {}

    fn wake_futex(&mut self, _: SleepOn) {
        self.world.fabric_futex = Request::None;
        self.world.wake_futexes();
    }
}
