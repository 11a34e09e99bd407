//! The notifier, its users and its world together: their steps, and what counts as a loss.

use std::mem;
use std::time::Duration;

use sdp_engine::Readiness;

use crate::choices::Choices;
use crate::notify::{Event, Notifier, Source};
use crate::users::User;
use crate::world::{Defect, Model, World};

const CLAIM_TIMEOUT: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct System {
    notifier: Notifier<u8>,
    users: [User; 2],
    world: World,
}

/// The world for a step that the peer does not disturb.
fn undisturbed<'a>(world: &'a mut World, choices: &'a mut Choices) -> Model<'a> {
    Model { world, choices, now: Duration::ZERO, peer_may_act: false, has_begun: false }
}

impl System {
    pub fn new(source: Source, users: [User; 2], defect: Option<Defect>) -> Self {
        let (mut notifier, mut world) = (Notifier::new(CLAIM_TIMEOUT), World::default());
        (world.defect, world.peer_can_always_notify) = (defect, source == Source::Always);
        notifier.open(&mut undisturbed(&mut world, &mut Choices::default()), source);
        Self { notifier, users, world }
    }

    /// The step that `choices` select, and the state after it. `None` if it is not possible now.
    pub fn step(&self, choices: &mut Choices) -> Option<(&'static str, Self)> {
        let mut next = self.clone();
        let Self { notifier, users, world } = &mut next;
        let mut model = Model { peer_may_act: true, ..undisturbed(world, choices) };
        let step = match model.choices.below(5) {
            user @ (0 | 1) => users[user].step(user, notifier, &mut model)?,
            2 => model.world.peer_acts(model.choices).then_some("the peer acts")?,
            3 if mem::take(&mut model.world.background_has_edge) => {
                let watch = model.world.watch?;
                notifier.on_event(&mut model, Event::Readable(watch));
                "the background thread sees an event"
            }
            4 if mem::take(&mut model.world.has_timer) => {
                model.now = model.choices.one_of(&[Duration::ZERO, CLAIM_TIMEOUT]);
                let has_rescued = notifier.on_timer(&mut model);
                assert!(!has_rescued || model.now == CLAIM_TIMEOUT, "an early rescue in {self:#?}");
                "the timer fires"
            }
            _ => return None,
        };
        Some((step, next))
    }

    /// What is wrong, if only the timer is left to run and someone still has reason to.
    pub fn loss(&self) -> Option<&'static str> {
        let world = &self.world;
        let awaited = self.users[0].awaits(0, world)? | self.users[1].awaits(1, world)?;
        if world.is_notifying || world.background_has_edge {
            None
        } else if awaited.iter().any(|direction| world.has_come(direction)) {
            Some("a waiter is not woken")
        } else if world.can_do_owed_work() {
            Some("owed work is not done")
        } else if world.has_data && !world.peer_can_always_notify && !world.has_timer {
            // Only a lease may leave a message unseen, and the timer must end that lease.
            Some("a message will never be seen")
        } else {
            None
        }
    }

    /// A claimant waits for a message and never drains. Returns whether the timer reports a rescue
    /// before the claim timeout, and at it.
    pub fn rescue_of_an_absent_claimant(&mut self) -> [bool; 2] {
        let (notifier, choices) = (&mut self.notifier, &mut Choices::default());
        let mut model = undisturbed(&mut self.world, choices);
        notifier.add_claim(&mut model);
        notifier.add_waker(&mut model, Readiness::READ, &0, true);
        (model.world.has_data, model.world.is_readable) = (true, true);
        let watch = model.world.watch.unwrap();
        notifier.on_event(&mut model, Event::Readable(watch));
        [CLAIM_TIMEOUT / 2, CLAIM_TIMEOUT].map(|now| {
            model.now = now;
            assert!(mem::take(&mut model.world.has_timer));
            let has_rescued = notifier.on_timer(&mut model);
            assert_eq!(model.world.is_woken[0], has_rescued);
            has_rescued
        })
    }
}
