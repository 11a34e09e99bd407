//! An end of a moved connection withdraws while its peer writes, or sends unread bytes again.

use std::sync::Arc;

use loom::sync::atomic::Ordering::{Relaxed, SeqCst};
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use crate::move_flags::Flags;
use crate::{Seen, check};

/// One direction of the data stream, as counts of bytes.
#[derive(Default)]
struct Direction {
    readers_flags: AtomicU64,
    writers_flags: AtomicU64,
    in_ring: AtomicU64,
    consumed: AtomicU64,
}

impl Direction {
    fn reader(&self) -> Flags<'_> {
        Flags { own: &self.readers_flags, peer: &self.writers_flags }
    }

    fn writer(&self) -> Flags<'_> {
        Flags { own: &self.writers_flags, peer: &self.readers_flags }
    }

    /// Gives the count of bytes read, if the withdrawal succeeds.
    fn read_and_withdraw(&self) -> Option<u64> {
        let read = self.in_ring.load(Relaxed);
        self.consumed.store(read, Relaxed);
        self.reader().try_withdraw(|| self.in_ring.load(Relaxed) > read).then_some(read)
    }

    /// Writes up to two bytes, and gives the count of those that are sent.
    fn write(&self) -> u64 {
        for count in 1..=2 {
            self.in_ring.store(count, Relaxed);
            fence(SeqCst);
            if !self.writer().confirm_write() {
                return self.consumed.load(Relaxed);
            }
        }
        2
    }
}

#[test]
fn an_end_that_withdraws_has_read_just_what_counts_as_sent() {
    static CUT_SHORT: Seen = Seen::new();
    static CALLED_OFF: Seen = Seen::new();
    check(4, || {
        let direction = Arc::new(Direction::default());
        let writer = direction.clone();
        let writing = thread::spawn(move || writer.write());
        let reading = thread::spawn(move || (0..2).find_map(|_| direction.read_and_withdraw()));
        let (sent, read) = (writing.join().unwrap(), reading.join().unwrap());
        assert_eq!(sent, read.unwrap_or(2));
        match read {
            Some(0 | 1) => CUT_SHORT.note(),
            Some(_) => {}
            None => CALLED_OFF.note(),
        }
    });
    assert!(CUT_SHORT.ever() && CALLED_OFF.ever());
}

#[test]
fn nothing_is_sent_again_to_an_end_that_withdraws() {
    static WITHDREW: Seen = Seen::new();
    static RESENT: Seen = Seen::new();
    check(4, || {
        let direction = Arc::new(Direction::default());
        let (sent, writer) = (direction.write(), direction.clone());
        let resending = thread::spawn(move || {
            let unread = sent - writer.consumed.load(Relaxed);
            if unread > 0 && writer.writer().forbid_withdrawal() { unread } else { 0 }
        });
        let has_withdrawn = direction.read_and_withdraw().is_some();
        let resent = resending.join().unwrap();
        if has_withdrawn {
            assert_eq!(resent, 0);
            WITHDREW.note();
        } else if resent > 0 {
            RESENT.note();
        }
    });
    assert!(WITHDREW.ever() && RESENT.ever());
}
