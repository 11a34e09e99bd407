//! The ways in which an application waits, each as the calls that it makes on the notifier.

use std::mem;

use sdp_engine::Readiness;

use crate::notify::{Edge, Notifier, Port, Sleep, SleepOn};
use crate::world::{Defect, Model, World};

const DIRECTIONS: [Readiness; 2] = [Readiness::READ, Readiness::WRITE];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    None,
    Spinning(Readiness),
    Asleep(Readiness, Sleep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum User {
    Absent,
    /// Makes blocking calls.
    Thread {
        sleeps_on: SleepOn,
        call: Call,
    },
    /// Arms a waker, as tokio and the poll loop do. With `may_claim` it takes and ends claims.
    Poller {
        may_claim: bool,
        awaits: Readiness,
    },
    /// Calls until a direction is exhausted and then expects an edge, as with `mio`.
    EdgePoller {
        interest: Readiness,
        exhausted: Readiness,
    },
}

impl User {
    pub fn thread(sleeps_on: SleepOn) -> Self {
        Self::Thread { sleeps_on, call: Call::None }
    }

    pub fn poller(may_claim: bool) -> Self {
        Self::Poller { may_claim, awaits: Readiness::empty() }
    }

    pub fn edge_poller() -> Self {
        Self::EdgePoller { interest: Readiness::empty(), exhausted: Readiness::empty() }
    }

    /// What it is waiting for, or `None` if it is bound to run.
    pub fn awaits(self, user: usize, world: &World) -> Option<Readiness> {
        let has_edge = world.has_edge[user] && world.defect != Some(Defect::ClaimantNeverListens);
        match self {
            _ if world.is_woken[user] => None,
            Self::Absent | Self::Thread { call: Call::None, .. } => Some(Readiness::empty()),
            Self::Thread { call: Call::Spinning(_), .. } => None,
            Self::Thread { call: Call::Asleep(direction, sleep), .. } => {
                (sleep.on != SleepOn::EventFd || !world.is_readable).then_some(direction)
            }
            // A poller with no waker waiting, such as a task that is busy elsewhere, need not listen.
            Self::Poller { awaits, .. } => (awaits.is_empty() || !has_edge).then_some(awaits),
            Self::EdgePoller { interest, exhausted } => {
                (exhausted == interest && !has_edge).then_some(exhausted)
            }
        }
    }

    /// Takes one step. `None` if the chosen one is not possible now.
    pub fn step(
        &mut self,
        user: usize,
        notifier: &mut Notifier<u8>,
        model: &mut Model,
    ) -> Option<&'static str> {
        let mut turn = Turn { user, waker: user as u8, notifier, model };
        match self {
            Self::Absent => None,
            Self::Thread { sleeps_on, call } => turn.of_thread(*sleeps_on, call),
            Self::Poller { may_claim, awaits } => turn.of_poller(*may_claim, awaits),
            Self::EdgePoller { interest, exhausted } => turn.of_edge_poller(interest, exhausted),
        }
    }
}

struct Turn<'a, 'b> {
    user: usize,
    waker: u8,
    notifier: &'a mut Notifier<u8>,
    model: &'a mut Model<'b>,
}

impl Turn<'_, '_> {
    fn of_thread(&mut self, on: SleepOn, call: &mut Call) -> Option<&'static str> {
        let parker = (on == SleepOn::EventFd).then_some(self.waker);
        let (step, direction, may_spin) = match mem::replace(call, Call::None) {
            Call::None => ("a thread calls", self.model.choices.one_of(&DIRECTIONS), true),
            Call::Spinning(direction) => {
                self.notifier.end_spin();
                ("a thread ends a spin", direction, true)
            }
            // It may wake at any time, for a timeout or a signal.
            Call::Asleep(direction, sleep) => {
                let world = &mut *self.model.world;
                let saw_event =
                    parker.is_some() && world.is_readable && self.model.choices.either();
                (world.is_woken[self.user], world.sleeps_on_futex[self.user]) = (false, false);
                self.notifier.end_sleep(self.model, sleep, parker.as_ref(), saw_event);
                ("a thread wakes", direction, false)
            }
        };
        let gives_up = self.model.transfer(direction) || self.model.choices.either();
        if !gives_up && may_spin && self.model.choices.either() {
            self.notifier.begin_spin(self.model);
            *call = Call::Spinning(direction);
        } else if !gives_up && let Some(sleep) = self.prepare_sleep(on, direction) {
            let world = &mut *self.model.world;
            world.sleeps_on_futex[self.user] = parker.is_none();
            self.notifier.begin_sleep(self.model, sleep, parker.as_ref());
            *call = Call::Asleep(direction, sleep);
        }
        if *call == Call::None {
            let world = &mut *self.model.world;
            (world.is_woken[self.user], world.sleeps_on_futex[self.user]) = (false, false);
            self.notifier.end_transfer(self.model, direction, true);
        }
        Some(step)
    }

    /// `None` if the last try has succeeded.
    fn prepare_sleep(&mut self, on: SleepOn, direction: Readiness) -> Option<Sleep> {
        let for_room = direction == Readiness::WRITE || self.model.needs().wants_room;
        let sleep = Sleep { on, for_room };
        if on == SleepOn::Fabric {
            self.model.arm_fabric_futex(for_room);
            // A wake-up between the arming and the system call ends the sleep too.
            self.model.world.sleeps_on_futex[self.user] = true;
        }
        self.notifier.prepare_sleep(self.model, sleep);
        (!self.model.transfer(direction)).then_some(sleep)
    }

    fn of_poller(&mut self, may_claim: bool, awaits: &mut Readiness) -> Option<&'static str> {
        let Self { user, waker, notifier, model } = self;
        let world = &mut *model.world;
        if mem::take(&mut world.is_woken[*user]) {
            *awaits = Readiness::empty();
            return Some("a poller notices its waker");
        }
        Some(match model.choices.below(5) {
            0 if awaits.is_empty() => {
                let direction = model.choices.one_of(&DIRECTIONS);
                let succeeded = model.transfer(direction);
                notifier.end_transfer(*model, direction, !succeeded);
                "a poller calls"
            }
            1 if awaits.is_empty() => {
                let interest = model.choices.one_of(&DIRECTIONS);
                let is_claimed = model.world.listens[*user];
                *awaits = interest - notifier.add_waker(*model, interest, waker, is_claimed);
                "a poller arms its waker"
            }
            2 if !awaits.is_empty() => {
                *awaits = Readiness::empty();
                notifier.remove_waker(*model, waker);
                "a poller disarms its waker"
            }
            3 if may_claim && world.listens[*user] => {
                world.listen(*user, false);
                notifier.remove_claim(*model);
                "a poller ends its claim"
            }
            3 if may_claim => {
                world.listen(*user, true);
                notifier.add_claim(*model);
                "a poller claims"
            }
            4 if mem::take(&mut world.has_edge[*user]) => {
                notifier.on_claimed_event(*model);
                "a poller drains"
            }
            _ => return None,
        })
    }

    fn of_edge_poller(
        &mut self,
        interest: &mut Readiness,
        exhausted: &mut Readiness,
    ) -> Option<&'static str> {
        let Self { user, waker, notifier, model } = self;
        let world = &mut *model.world;
        Some(match model.choices.below(4) {
            0 if mem::take(&mut world.is_woken[*user]) => {
                *exhausted = Readiness::empty();
                "an edge poller notices its waker"
            }
            1 if mem::take(&mut world.has_edge[*user]) => {
                *exhausted -= Readiness::READ;
                "an edge poller notices the event descriptor"
            }
            2 if !interest.is_empty() => {
                let direction = model.choices.one_of(&DIRECTIONS);
                let fell_short = !model.transfer(direction) || model.choices.either();
                exhausted.set(direction & *interest, fell_short);
                if direction & *interest == Readiness::READ && model.choices.either() {
                    notifier.end_read_and_spin(*model);
                    return Some("an edge poller reads and spins");
                }
                notifier.end_transfer(*model, direction, fell_short);
                "an edge poller calls"
            }
            3 => {
                let both = Readiness::READ | Readiness::WRITE;
                let new = model.choices.one_of(&[Readiness::READ, Readiness::WRITE, both]);
                (*interest, *exhausted) = (new, new);
                let has_claim = new.contains(Readiness::READ);
                match (world.listens[*user], has_claim) {
                    (false, true) => notifier.add_claim(*model),
                    (true, false) => notifier.remove_claim(*model),
                    _ => {}
                }
                model.world.listen(*user, has_claim);
                notifier.set_edge(*model, Some(Edge { interest: new, waker: *waker, has_claim }));
                "an edge poller registers"
            }
            _ => return None,
        })
    }
}
