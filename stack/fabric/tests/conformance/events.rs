//! Arming and sleeping.

use std::time::Duration;

use sdp_fabric::{Fault, HEAD_LEN, QueuePair, Work};

use crate::host::{Host, is_readable};
use crate::rig::{A, B, Fabric, Rig, TIMEOUT};

fn is_notified(end: &dyn QueuePair, limit: Duration) -> bool {
    let fds: Vec<_> = end.event_fd().into_iter().chain(end.cm_event_fd()).collect();
    is_readable(&fds, limit)
}

/// Waits as a blocking caller does: arm, look once more, sleep.
#[track_caller]
fn sleep_until<T>(
    end: &mut dyn QueuePair,
    room: bool,
    mut check: impl FnMut(&mut dyn QueuePair) -> Option<T>,
) -> T {
    loop {
        end.arm(room);
        if let Some(value) = check(end) {
            return value;
        }
        assert!(is_notified(end, TIMEOUT), "no notification came");
        end.drain_event_fd();
        end.drain_cm_events();
    }
}

fn arm_idle(rig: &mut Rig, at: usize) {
    rig.ends[at].drain_event_fd();
    rig.ends[at].arm(false);
    assert_eq!(rig.ends[at].poll_receive(&mut [0; HEAD_LEN]), Ok(None));
}

pub fn a_message_notifies_an_armed_end(host: &Host) {
    let mut rig = host.pair(8, 256);
    for is_control in [false, true, false] {
        arm_idle(&mut rig, B);
        assert!(!is_notified(&*rig.ends[B], Duration::from_millis(10)));
        let sender = &mut rig.ends[A];
        if is_control {
            assert!(sender.send_control(b"ping"));
        } else {
            assert_eq!(sender.send_room(4), 4);
            sender.send(b"ping", &[]);
        }
        sender.flush();
        assert!(is_notified(&*rig.ends[B], TIMEOUT));
        rig.ends[B].drain_event_fd();
        assert!(!is_notified(&*rig.ends[B], Duration::ZERO));
        assert_eq!(rig.discard(B), b"ping");
    }
}

pub fn a_ticket_notifies_an_armed_end(host: &Host) {
    let mut rig = host.pair(4, 256);
    let mut tickets = Vec::new();
    for _ in 0..20 {
        let ticket = rig.post(A, || Work::Probe);
        sleep_until(&mut *rig.ends[A], false, |end| (end.completed() >= ticket).then_some(()));
        tickets.push(ticket);
    }
    assert!(tickets.is_sorted());
}

pub fn room_notifies_an_end_that_asked(host: &Host) {
    const COUNT: usize = 200;
    const SIZE: usize = 32768;
    let Rig { ends: [mut sender, mut receiver], .. } = host.pair(COUNT as u32, SIZE as u32);
    let reader = std::thread::spawn(move || {
        // Late, so that the sender runs out of room first.
        std::thread::sleep(Duration::from_millis(50));
        let mut total = 0;
        for _ in 0..COUNT {
            total += sleep_until(&mut *receiver, false, |end| {
                end.poll_receive(&mut [0; HEAD_LEN]).unwrap()
            })
            .len;
            receiver.release_oldest();
            receiver.flush();
        }
        total
    });
    let (message, mut total) = (vec![0; SIZE], 0);
    for _ in 0..COUNT {
        let room = sleep_until(&mut *sender, true, |end| {
            Some(end.send_room(SIZE)).filter(|&room| room > 0)
        });
        sender.send(&[], &message[..room]);
        sender.flush();
        total += room;
    }
    assert_eq!(reader.join().unwrap(), total);
}

pub fn a_disconnect_wakes_a_sleeper(host: &Host) {
    for (leaver, sleeper) in [(A, B), (B, A)] {
        let mut rig = host.pair(4, 256);
        arm_idle(&mut rig, sleeper);
        rig.ends[leaver].disconnect();
        assert!(is_notified(&*rig.ends[sleeper], TIMEOUT));
        let fault = sleep_until(&mut *rig.ends[sleeper], false, |end| {
            end.poll_receive(&mut [0; HEAD_LEN]).err()
        });
        assert_eq!(fault, Fault::Disconnected);
    }
}

pub fn an_explicit_notification_needs_no_arming(host: &Host) {
    let mut rig = host.pair(4, 256);
    let is_offered = rig.ends[A].properties().capabilities.explicit_notification;
    rig.ends[B].drain_event_fd();
    rig.ends[A].notify_peer();
    assert_eq!(is_notified(&*rig.ends[B], Duration::ZERO), is_offered);
}
