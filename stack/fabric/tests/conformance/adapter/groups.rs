//! Completion queues that many queue pairs share.

use std::collections::BTreeSet;
use std::time::Duration;

use sdp_fabric::HEAD_LEN;
use sdp_fabric::verbs::CompletionGroup;

use super::starting_queues;
use crate::host::{Handshakes, Host, is_readable};
use crate::rig::{A, B, Rig, TIMEOUT, pattern};

/// Connections whose B ends are members, tagged with their index.
fn members(group: &CompletionGroup, count: u64) -> Vec<Rig> {
    let host = Host::verbs();
    let mut listener = host.listen(0, 8).unwrap();
    let join = |tag| {
        let mut queues = starting_queues();
        (queues.group, queues.tag) = (Some(group.clone()), tag);
        let connector =
            host.connect(listener.local_addr(), &starting_queues(), |_| vec![1]).unwrap();
        let ends =
            Handshakes::new(Some(&mut *listener), vec![connector]).one(&queues, |_| Some(vec![2]));
        Rig::new(ends.map(|end| end.link), None)
    };
    (0..count).map(join).collect()
}

fn ready(group: &CompletionGroup) -> Vec<u64> {
    let mut tags = Vec::new();
    group.poll(|tag| tags.push(tag));
    tags
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_burst_is_one_event_and_names_its_members() {
    let group = CompletionGroup::new().unwrap();
    let mut rigs = members(&group, 4);
    assert!(rigs[0].ends[B].event_fd().is_none());
    for (round, busy) in [(1, [3, 1]), (2, [0, 3])] {
        rigs[2].ends[B].arm(false);
        assert!(ready(&group).is_empty() && !is_readable(&[group.fd()], Duration::from_millis(10)));
        for index in busy {
            (0..5).for_each(|seed| rigs[index].send(A, &pattern(seed + index, 300)));
            rigs[index].settle(A);
        }
        assert!(is_readable(&[group.fd()], TIMEOUT));
        group.drain_fd();
        assert!(!is_readable(&[group.fd()], Duration::ZERO));
        assert_eq!((ready(&group), group.events()), (busy.map(|it| it as u64).into(), round));
        for index in busy {
            (0..5).for_each(|seed| assert_eq!(rigs[index].receive(B), pattern(seed + index, 300)));
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn completions_that_another_thread_polled_reach_their_owner() {
    let group = CompletionGroup::new().unwrap();
    std::thread::scope(|scope| {
        for Rig { ends, .. } in members(&group, 3) {
            scope.spawn(move || {
                let mut rig = Rig::new(ends, None);
                for seed in 0..200 {
                    rig.send(A, &pattern(seed, 50));
                    let message = rig.receive(B);
                    rig.send(B, &message);
                    assert_eq!(rig.receive(A), pattern(seed, 50));
                }
            });
        }
    });
    assert!(ready(&group).is_empty(), "members that have left were reported");
}

#[test]
#[ignore = "needs an RDMA device"]
fn more_members_than_one_queue_holds_lose_nothing() {
    let group = CompletionGroup::new().unwrap();
    let mut rigs = members(&group, 20);
    for rig in &mut rigs {
        (0..16).for_each(|seed| rig.send(A, &pattern(seed, 100)));
        rig.settle(A);
    }
    // These leave with their completions unread, and newcomers take their places.
    rigs.truncate(18);
    let mut newcomers = members(&group, 2);
    assert_eq!(BTreeSet::from_iter(ready(&group)), (0..18).collect());
    for rig in &mut rigs {
        (0..16).for_each(|seed| assert_eq!(rig.receive(B), pattern(seed, 100)));
    }
    for rig in &mut newcomers {
        assert_eq!(rig.ends[B].poll_receive(&mut [0; HEAD_LEN]), Ok(None));
        rig.tell(A);
    }
}
