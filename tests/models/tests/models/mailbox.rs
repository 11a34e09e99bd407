use std::sync::Arc;

use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;

use crate::check;
use crate::kernel::EventFd;
use crate::park_flag::ParkFlag;

#[derive(Default)]
struct Mailbox {
    /// Stands for the queues and the interrupt flag, with no more ordering than the weakest has.
    letters: AtomicU32,
    flag: ParkFlag,
    event_fd: EventFd,
}

/// When a sleeper acknowledges a notification.
#[derive(Clone, Copy, PartialEq)]
enum Acknowledge {
    /// As a parker and the preload library's epoll do.
    AfterDraining,
    /// As a `PollLoop` does.
    BeforeParking,
}

fn all_letters_are_seen(senders: u32, letters_each: u32, preemptions: usize) {
    for when in [Acknowledge::AfterDraining, Acknowledge::BeforeParking] {
        check_sleeper(senders, letters_each, preemptions, when);
    }
}

fn check_sleeper(senders: u32, letters_each: u32, preemptions: usize, when: Acknowledge) {
    check(preemptions, move || {
        let mailbox = Arc::new(Mailbox::default());
        for _ in 0..senders {
            let mailbox = mailbox.clone();
            thread::spawn(move || {
                for _ in 0..letters_each {
                    mailbox.letters.fetch_add(1, Relaxed);
                    if mailbox.flag.unpark() {
                        mailbox.event_fd.notify();
                    }
                }
            });
        }
        let mut seen = 0;
        while seen < senders * letters_each {
            if when == Acknowledge::BeforeParking {
                mailbox.flag.acknowledge();
            }
            mailbox.flag.park();
            let letters = mailbox.letters.load(Relaxed);
            if letters == seen {
                mailbox.event_fd.await_and_drain();
                if when == Acknowledge::AfterDraining {
                    mailbox.flag.acknowledge();
                }
            }
            mailbox.flag.resume();
            seen = letters;
        }
    });
}

#[test]
fn a_loop_sees_each_letter_of_one_sender() {
    all_letters_are_seen(1, 2, 5);
}

#[test]
fn a_loop_sees_the_letters_of_two_senders() {
    all_letters_are_seen(2, 1, 3);
}
