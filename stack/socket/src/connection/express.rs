//! Reads and writes that the engine's short paths can serve, with as little around them as can be.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::{Connection, Inner, Stage};
use crate::engine::{Engine, Fast};
use crate::spin::Spinner;

fn this_thread() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| ptr::from_ref(marker).addr())
}

/// A thread that reads right after it wrote is the only one that wants the lock.
#[inline(always)]
fn has_just_written(reads_in_a_row: u32, latest_writer: usize) -> bool {
    reads_in_a_row == 0 && latest_writer == this_thread()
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
        let Some(Fast::Done { has_side_effects, .. }) =
            inner.open().map(|engine| engine.write_fast(bytes))
        else {
            return false;
        };
        (inner.reads_in_a_row, inner.latest_writer) = (0, this_thread());
        inner.calls = inner.calls.wrapping_add(1);
        if has_side_effects || inner.care.has_unnoticed_counts() {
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
        let may_wait = !options.nonblocking && spinner.would_spin(options.recv_poll);
        let outcome = if may_wait && has_just_written(inner.reads_in_a_row, inner.latest_writer) {
            self.take_reply(
                engine,
                spinner,
                #[inline(always)]
                |engine, is_due| engine.read_fast(into, is_due),
            )
        } else {
            engine.read_fast(into, false)
        };
        let Fast::Done { len, has_side_effects } = outcome else { return 0 };
        if options.nonblocking {
            self.next_place.store(engine.link().next_place(len), Relaxed);
            self.has_backlog.store(inner.share.is_none() && engine.readable_hint(), Relaxed);
        }
        inner.reads_in_a_row = inner.reads_in_a_row.saturating_add(1);
        inner.calls = inner.calls.wrapping_add(1);
        if has_side_effects || inner.care.has_unnoticed_counts() {
            self.finish_rare_call(inner);
        }
        len
    }

    /// Spins briefly for the reply to what this thread has just written. True if it can be read.
    #[inline]
    pub fn await_reply(&self) -> bool {
        let Ok(mut guard) = self.lock() else { return false };
        let inner = &mut *guard;
        let is_due =
            inner.is_unwatched() && has_just_written(inner.reads_in_a_row, inner.latest_writer);
        let Inner { stage: Stage::Open(engine), spinners: [spinner, _], .. } = inner else {
            return false;
        };
        is_due
            && matches!(
                self.take_reply(engine, spinner, |engine, _| engine.poll_fast()),
                Fast::Done { .. }
            )
    }

    /// Repeats `look` for a moment, and tells it whether the reply should just have come.
    #[inline(always)]
    fn take_reply(
        &self,
        engine: &mut Engine,
        spinner: &mut Spinner,
        mut look: impl FnMut(&mut Engine, bool) -> Fast,
    ) -> Fast {
        let mut spin = spinner.expect_reply();
        if spin.has_waited() {
            engine.link().expect_to_send();
        }
        let done = loop {
            let awaited = match look(engine, spin.has_waited()) {
                done @ Fast::Done { .. } => break done,
                Fast::Empty => engine.link().awaited(false),
                Fast::Declined => return Fast::Declined,
            };
            let (Some(waiter), Some(awaited)) = (self.waiter.get(), awaited) else {
                return Fast::Empty;
            };
            if !spin.poll(|| waiter.has_events(&awaited)) {
                return Fast::Empty;
            }
        };
        if spin.succeed() {
            engine.stats_mut().poll_hits += 1;
        }
        done
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(Relaxed)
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
