//! The real notifier, in every state that it can reach beside a model of everything around it.
//!
//! Two users of one connection, its peer, the background thread and the timer act in every order,
//! and the peer also acts in the middle of each step. Wherever nothing is left to run but the
//! timer, no user may be waiting for something that has come, and nothing owed may be left undone.

mod choices;
#[allow(dead_code, unused_imports, reason = "the check needs only part of it")]
#[path = "../../../../stack/socket/src/notify/mod.rs"]
mod notify;
mod system;
mod users;
mod world;

use std::collections::VecDeque;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashSet};

use choices::Choices;
use notify::{SleepOn, Source};
use system::System;
use users::User;
use world::Defect;

/// The number of states, or the shortest way to one in which a wake-up is lost.
fn explore(start: System) -> Result<usize, String> {
    let mut seen = FxHashSet::default();
    // For each state, the index of the one before it and the step between them.
    let mut ways = vec![(0, "start")];
    let mut unexplored = VecDeque::from([(0, start)]);
    while let Some((index, state)) = unexplored.pop_front() {
        if let Some(loss) = state.loss() {
            let back = std::iter::successors(Some(index), |&at| (at > 0).then(|| ways[at].0));
            let mut steps: Vec<_> = back.map(|at| ways[at].1).collect();
            steps.reverse();
            return Err(format!("{loss}, after {steps:#?}\n{state:?}"));
        }
        let mut choices = Choices::default();
        loop {
            if let Some((step, next)) = state.step(&mut choices)
                && seen.insert(FxBuildHasher.hash_one(&next))
            {
                unexplored.push_back((ways.len(), next));
                ways.push((index, step));
            }
            if !choices.advance() {
                break;
            }
        }
    }
    Ok(ways.len())
}

fn check(source: Source, users: [User; 2]) {
    match explore(System::new(source, users, None)) {
        Ok(states) => println!("{states} states for {source:?} with {users:?}"),
        Err(loss) => panic!("{loss}"),
    }
}

fn users(source: Source) -> Vec<User> {
    let sleeps: &[_] = match source {
        Source::Always => &[SleepOn::Fabric],
        _ => &[SleepOn::EventFd, SleepOn::Futex],
    };
    let pollers = [User::poller(false), User::poller(true), User::edge_poller()];
    sleeps.iter().map(|&on| User::thread(on)).chain(pollers).collect()
}

fn check_pairs(source: Source) {
    let users = users(source);
    for (index, &first) in users.iter().enumerate() {
        // A stream has one edge-triggered registration at most.
        let others = &users[index + usize::from(first == User::edge_poller())..];
        others.iter().for_each(|&second| check(source, [first, second]));
    }
}

#[test]
fn one_user_never_needs_the_timer() {
    for source in [Source::Always, Source::WhileArmed] {
        users(source).into_iter().for_each(|user| check(source, [user, User::Absent]));
    }
}

#[test]
#[ignore = "needs two minutes"]
fn larger_bounds_two_users_never_need_the_timer_where_the_peer_can_always_notify() {
    check_pairs(Source::Always);
}

#[test]
#[ignore = "needs two minutes"]
fn larger_bounds_two_users_never_need_the_timer_where_only_arming_gives_events() {
    check_pairs(Source::WhileArmed);
}

#[test]
fn a_defect_around_the_notifier_is_found() {
    let users = [User::thread(SleepOn::EventFd), User::poller(true)];
    for defect in [Defect::ArmingIgnoresRoom, Defect::WatchIsLost, Defect::ClaimantNeverListens] {
        let loss = explore(System::new(Source::WhileArmed, users, Some(defect))).unwrap_err();
        assert!(loss.starts_with("a waiter is not woken"), "{defect:?}: {loss}");
    }
}

#[test]
fn the_timer_rescues_a_claimant_that_does_not_listen_and_counts_that() {
    let mut system = System::new(Source::Always, [User::poller(true); 2], None);
    assert_eq!(system.rescue_of_an_absent_claimant(), [false, true]);
}
