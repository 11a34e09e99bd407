//! Reads and writes. Each tries the engine's fast path, and goes on under the same lock if that
//! declines.

use std::io::{self, IoSlice, IoSliceMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use sdp_engine::{Engine, Fast, ReadCall, Readiness, WriteCall, is_would_block, would_block};

use super::{Connection, Guard, Inner, Stage, Wait};
use crate::notify::Notifier;
use crate::spin::Spinner;
use crate::{publish, runtime};

/// Slices that add up to no more than this are joined, and go as one message.
const JOINED_LEN: usize = 2048;

fn this_thread() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| ptr::from_ref(marker).addr())
}

impl Inner {
    /// A thread that reads right after it wrote is the only one that wants the lock, so it may keep
    /// the lock while it spins for the reply.
    #[inline(always)]
    fn has_just_written(&self) -> bool {
        self.reads_in_a_row == 0 && self.latest_writer == this_thread()
    }

    #[inline(never)]
    fn end_rare_call(&mut self, connection: &Connection) {
        self.notify_for(connection, Notifier::end_call);
    }
}

/// Takes lent memory away from the adapter if a panic unwinds through the call that lent it.
struct Running<'a, C> {
    connection: &'a Connection,
    call: C,
    is_lent: fn(&C) -> bool,
}

impl<C> Drop for Running<'_, C> {
    #[inline(always)]
    fn drop(&mut self) {
        if (self.is_lent)(&self.call) {
            let _ = self.connection.call(Engine::revoke_loans);
        }
    }
}

impl Connection {
    #[inline(never)]
    pub fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        let mut inner = self.lock()?;
        match inner.read_fast(into) {
            Some(len) => Ok(len),
            None => inner.read_in_general(into),
        }
    }

    /// As in TCP, a blocking write returns early only for a timeout, a signal or an error.
    #[inline(never)]
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.write_inline(bytes)
    }

    #[inline(always)]
    pub fn write_inline(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut inner = self.lock()?;
        let Some(Fast::Done { len, has_side_effects }) =
            inner.stage.open().map(|engine| engine.write_fast(bytes))
        else {
            return inner.write_in_general(bytes);
        };
        (inner.reads_in_a_row, inner.latest_writer) = (0, this_thread());
        inner.end_fast_call(has_side_effects);
        Ok(len)
    }

    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        let short = 1..into.len();
        self.lock()?.block(Wait::Read, |len| short.contains(len), |engine, _| engine.peek(into))
    }

    pub fn read_experimental(&self) -> io::Result<(u8, Vec<u8>)> {
        let mut inner = self.lock()?;
        if !inner.options.nonblocking {
            return inner.block(Wait::Read, |_| false, |engine, _| engine.read_experimental());
        }
        let outcome = inner.engine().and_then(Engine::read_experimental);
        let fell_short = is_would_block(&outcome);
        inner.notify(|it, port| it.end_transfer(port, Readiness::EXPERIMENTAL, fell_short));
        outcome
    }

    pub fn read_vectored(&self, slices: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut slices = slices.iter_mut().filter(|slice| !slice.is_empty());
        let Some(first) = slices.next() else { return self.read(&mut []) };
        let mut total = self.read(first)?;
        let mut is_full = total == first.len();
        while is_full && let Some(slice) = slices.next() {
            // An error lasts, so the next call reports it.
            let room = slice.len();
            let read_more = |engine: &mut Engine, _| Ok(engine.read_more(slice));
            let len = self.lock()?.block(Wait::Read, |&len| len < room, read_more)?;
            (total, is_full) = (total + len, len == slice.len());
        }
        Ok(total)
    }

    pub fn write_vectored(&self, mut slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut joined = [0; JOINED_LEN];
        let mut total = 0;
        loop {
            let mut len = 0;
            while let [first, rest @ ..] = slices
                && let Some(place) = joined.get_mut(len..len + first.len())
            {
                place.copy_from_slice(first);
                (len, slices) = (len + first.len(), rest);
            }
            let large = if len == 0 { slices.split_off_first() } else { None };
            let piece = large.map_or(&joined[..len], |large| large);
            match self.write(piece) {
                Ok(len) if len == piece.len() && !slices.is_empty() => total += len,
                Ok(len) => return Ok(total + len),
                Err(_) if total > 0 => return Ok(total),
                Err(error) => return Err(error),
            }
        }
    }

    /// Spins briefly for the reply to what this thread has just written. True if it can be read.
    #[inline]
    pub fn await_reply(&self) -> bool {
        let Ok(mut inner) = self.lock() else { return false };
        let is_due = !inner.notifier.has_pollers() && inner.has_just_written();
        let Inner { stage: Stage::Open(engine), spinners: [spinner, _], .. } = &mut *inner else {
            return false;
        };
        let poll = |engine: &mut Engine, _| engine.poll_fast();
        is_due && matches!(self.take_reply(engine, spinner, poll), Fast::Done { .. })
    }

    /// Repeats `poll` for a moment, and tells it whether the reply should just have come.
    #[inline(always)]
    fn take_reply(
        &self,
        engine: &mut Engine,
        spinner: &mut Spinner,
        mut poll: impl FnMut(&mut Engine, bool) -> Fast,
    ) -> Fast {
        let mut spin = spinner.expect_reply();
        if spin.has_waited() {
            engine.link().expect_to_send();
        }
        let done = loop {
            let awaited = match poll(engine, spin.has_waited()) {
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
}

impl Guard<'_> {
    #[inline(always)]
    fn read_fast(&mut self, into: &mut [u8]) -> Option<usize> {
        let (connection, inner) = (self.connection(), &mut *self.0);
        if inner.notifier.has_pollers() {
            return None;
        }
        let awaits_reply = !inner.options.nonblocking
            && inner.spinners[0].would_spin(inner.options.recv_poll)
            && inner.has_just_written();
        let engine = inner.stage.open()?;
        let outcome = if awaits_reply {
            connection.take_reply(
                engine,
                &mut inner.spinners[0],
                #[inline(always)]
                |engine, is_due| engine.read_fast(into, is_due),
            )
        } else {
            engine.read_fast(into, false)
        };
        let Fast::Done { len, has_side_effects } = outcome else { return None };
        if inner.options.nonblocking {
            connection.next_place.store(engine.link().next_place(len), Relaxed);
            connection
                .readable_hint
                .store(inner.share.is_none() && engine.readable_hint(), Relaxed);
            inner.note_read();
        }
        inner.reads_in_a_row = inner.reads_in_a_row.saturating_add(1);
        self.end_fast_call(has_side_effects);
        Some(len)
    }

    #[inline(always)]
    fn end_fast_call(&mut self, has_side_effects: bool) {
        let has_unpublished_counts =
            publish::is_on() && !self.notifier.is_timer_due_within(publish::INTERVAL);
        if has_side_effects || has_unpublished_counts || self.notifier.is_edge_spinning() {
            let connection = self.connection();
            self.0.end_rare_call(connection);
        } else {
            self.notifier.end_quiet_call();
        }
    }

    #[inline(never)]
    fn read_in_general(self, into: &mut [u8]) -> io::Result<usize> {
        let (connection, short) = (self.connection(), 1..into.len());
        // SAFETY: `into` stays borrowed until it is not lent, which `Running` makes sure of.
        let call = unsafe { ReadCall::new(NonNull::from(into), !self.options.nonblocking) };
        let Running { call, .. } = &mut Running { connection, call, is_lent: ReadCall::is_lent };
        let outcome = self.block(
            Wait::Read,
            |len| short.contains(len),
            #[inline(always)]
            |engine, expects_one| {
                call.expect_one(expects_one);
                call.poll(engine)
            },
        );
        match outcome {
            // A timeout or a signal. The call cannot return while the peer can reach its memory.
            Err(error) if call.is_lent() => {
                connection.call(|engine| call.interrupt(engine, error))?;
                connection.block(Wait::Loan, |engine| {
                    Some(call.poll(engine)).filter(|_| call.is_finished()).ok_or_else(would_block)
                })?
            }
            outcome => outcome,
        }
    }

    #[inline(never)]
    fn write_in_general(self, bytes: &[u8]) -> io::Result<usize> {
        let connection = self.connection();
        // SAFETY: `bytes` stays borrowed until it is not lent, which `Running` makes sure of.
        let call = unsafe { WriteCall::new(NonNull::from(bytes), !self.options.nonblocking) };
        let Running { call, .. } = &mut Running { connection, call, is_lent: WriteCall::is_lent };
        let outcome = self.block(
            Wait::Write,
            |&len| len < bytes.len(),
            #[inline(always)]
            |engine, _| call.poll(engine),
        );
        if !matches!(outcome, Ok(len) if len == bytes.len()) && connection.flushes_at_exit {
            runtime::yield_to_exit();
        }
        match outcome {
            // A timeout or a signal. The call cannot return while the peer can reach its memory.
            Err(error) if call.is_lent() => {
                connection.call(|engine| call.interrupt(engine, error))?;
                connection.block(Wait::Loan, |engine| {
                    Some(call.poll(engine)).filter(|_| call.is_finished()).ok_or_else(would_block)
                })?
            }
            Err(_) if call.copied() > 0 => Ok(call.copied()),
            outcome => outcome,
        }
    }
}
