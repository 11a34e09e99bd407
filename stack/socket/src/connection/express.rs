//! Reads and writes that the engine's short paths can serve, with as little around them as can be.

use std::sync::atomic::Ordering::Relaxed;
use std::{hint, ptr};

use super::{Connection, Inner, Stage};
use crate::engine::Express;

/// Looks that a thread takes for its reply before it lets go of the lock: a microsecond or two.
const LOOKS_FOR_REPLY: u32 = 64;

fn this_thread() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| ptr::from_ref(marker).addr())
}

impl Inner {
    /// Nobody has to be told of what a call does.
    #[inline(always)]
    pub(super) fn is_unwatched(&self) -> bool {
        self.mio.is_none() & self.wakers.is_empty()
    }
}

impl Connection {
    #[inline(always)]
    pub fn write_express(&self, bytes: &[u8]) -> bool {
        let Ok(mut guard) = self.lock() else { return false };
        let inner = &mut *guard;
        let Some(needs_care) = inner.open().and_then(|engine| engine.write_express(bytes)) else {
            return false;
        };
        (inner.reads_in_a_row, inner.latest_writer) = (0, this_thread());
        inner.calls = inner.calls.wrapping_add(1);
        if needs_care || inner.care.has_unnoticed_counts() {
            self.finish_rare_call(inner);
        }
        true
    }

    /// Zero if the general path must take over.
    #[inline(always)]
    pub fn read_express(&self, into: &mut [u8]) -> usize {
        let Ok(mut guard) = self.lock() else { return 0 };
        let inner = &mut *guard;
        if !inner.is_unwatched() {
            return 0;
        }
        let Inner { stage: Stage::Open(engine), options, spinners: [spinner, _], .. } = inner
        else {
            return 0;
        };
        // A thread that reads right after it wrote is the only one that wants the lock.
        let awaits_reply = inner.reads_in_a_row == 0
            && inner.latest_writer == this_thread()
            && !options.nonblocking
            && spinner.would_spin(options.recv_poll);
        let is_in_step = awaits_reply && spinner.wait_for_reply();
        if is_in_step && let Some(shm) = engine.link().unwrapped_shm() {
            shm.expect_to_send();
        }
        let mut looks = 0;
        let len = loop {
            let awaited = match engine.read_express(into, is_in_step || looks > 0) {
                Express::Read(len) => break len,
                Express::Empty(awaited) => awaited,
                Express::Declined => return 0,
            };
            let Some(waiter) = self.waiter.get().filter(|_| awaits_reply) else { return 0 };
            while {
                looks += 1;
                if looks > LOOKS_FOR_REPLY {
                    spinner.reply_is_slow();
                    return 0;
                }
                !waiter.has_news(&awaited)
            } {
                hint::spin_loop();
            }
        };
        if awaits_reply {
            spinner.reply_came(looks == 0);
        }
        if is_in_step || looks > 0 {
            spinner.hit();
            engine.stats_mut().poll_hits += 1;
        }
        if options.nonblocking
            && let Some(shm) = engine.link().unwrapped_shm()
        {
            self.next_place.store(shm.next_place(len), Relaxed);
        }
        engine.stats_mut().reads += 1;
        let has_news = engine.has_changed();
        inner.reads_in_a_row = inner.reads_in_a_row.saturating_add(1);
        inner.calls = inner.calls.wrapping_add(1);
        if has_news || inner.care.has_unnoticed_counts() {
            self.finish_rare_call(inner);
        }
        len
    }

    /// Lets a poller overlap the cache misses of many connections.
    #[inline(always)]
    pub fn prefetch(&self) {
        if let Some(waiter) = self.waiter.get() {
            waiter.prefetch(self.next_place.load(Relaxed));
        }
    }

    #[inline(never)]
    fn finish_rare_call(&self, inner: &mut Inner) {
        self.finish_call(inner);
    }
}
