//! Blocking reads and writes, with the loans of the caller's memory that ZCopy needs.

use std::io::{self, IoSlice, IoSliceMut};
use std::ptr::NonNull;

use crate::connection::{Connection, Wait};
use crate::engine::{Engine, ReadCall, WriteCall, would_block};
use crate::lifecycle;

/// Slices that add up to no more than this are joined, and go as one message.
const JOINED_LEN: usize = 2048;

/// What the two kinds of call have in common.
trait Call {
    fn poll(&mut self, engine: &mut Engine) -> io::Result<usize>;
    fn interrupt(&mut self, engine: &mut Engine, error: io::Error);
    fn is_lent(&self) -> bool;
    fn is_finished(&self) -> bool;
}

macro_rules! impl_call {
    ($($call:ty),*) => {$(
        impl Call for $call {
            fn poll(&mut self, engine: &mut Engine) -> io::Result<usize> {
                self.poll(engine)
            }

            fn interrupt(&mut self, engine: &mut Engine, error: io::Error) {
                self.interrupt(engine, error);
            }

            fn is_lent(&self) -> bool {
                <$call>::is_lent(self)
            }

            fn is_finished(&self) -> bool {
                <$call>::is_finished(self)
            }
        }
    )*};
}

impl_call!(ReadCall, WriteCall);

/// A call under way. It takes lent memory away from the adapter if a panic unwinds through it.
struct Running<'a, C: Call>(&'a Connection, Option<C>);

impl<C: Call> Running<'_, C> {
    /// The result of a call whose wait has ended in `outcome`.
    #[inline(always)]
    fn finish(&mut self, outcome: io::Result<usize>) -> io::Result<usize> {
        match (outcome, &mut self.1) {
            (Err(error), Some(call)) if !call.is_finished() => {
                self.0.call(|engine| call.interrupt(engine, error))?;
                self.0.block(Wait::Loan, |engine, _| {
                    let outcome = call.poll(engine);
                    if call.is_finished() { Ok(outcome) } else { Err(would_block()) }
                })?
            }
            (outcome, _) => outcome,
        }
    }
}

impl<C: Call> Drop for Running<'_, C> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.1.as_ref().is_some_and(C::is_lent) {
            let _ = self.0.call(Engine::revoke_loans);
        }
    }
}

impl Connection {
    #[inline(never)]
    pub fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        match self.read_express(into) {
            0 => self.read_in_general(into),
            len => Ok(len),
        }
    }

    #[inline(never)]
    fn read_in_general(&self, into: &mut [u8]) -> io::Result<usize> {
        let (memory, mut running) = (NonNull::from(into), Running(self, None));
        let outcome = self.block_to_fill(
            Wait::Read,
            |len| (1..memory.len()).contains(len),
            #[inline(always)]
            |engine, attempt| {
                // SAFETY: `into` stays borrowed until the call is finished or its loan revoked.
                let new = || unsafe { ReadCall::new(memory, attempt.may_block) };
                let call = running.1.get_or_insert_with(new);
                call.expect_one(attempt.expects_one);
                call.poll(engine)
            },
        );
        running.finish(outcome)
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
            let len = self.block_to_fill(Wait::Read, |&len| len < room, read_more)?;
            (total, is_full) = (total + len, len == slice.len());
        }
        Ok(total)
    }

    /// As in TCP, a blocking write returns early only for a timeout, a signal or an error.
    #[inline(never)]
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        if self.write_express(bytes) { Ok(bytes.len()) } else { self.write_in_general(bytes) }
    }

    #[inline(never)]
    fn write_in_general(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut running = Running(self, None);
        let outcome = self.block_to_fill(
            Wait::Write,
            |&len| len < bytes.len(),
            #[inline(always)]
            |engine, attempt| {
                // SAFETY: `bytes` stays borrowed until the call is finished or its loan revoked.
                let new = || unsafe { WriteCall::new(NonNull::from(bytes), attempt.may_block) };
                running.1.get_or_insert_with(new).poll(engine)
            },
        );
        let outcome = running.finish(outcome);
        if !matches!(outcome, Ok(len) if len == bytes.len()) {
            lifecycle::yield_to_exit();
        }
        outcome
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
}
