//! Blocking reads and writes, with the loans of the caller's memory that ZCopy needs.

use std::io::{self, IoSlice, IoSliceMut};
use std::ptr::NonNull;

use crate::connection::{Connection, Wait};
use crate::engine::{Engine, Reading, is_would_block, would_block};
use crate::{Path, lifecycle};

/// Slices that add up to no more than this are joined, and go as one message.
const JOINED_LEN: usize = 2048;

/// Takes lent memory away from the adapter if a panic unwinds through the call that lent it.
struct Loan<'a>(&'a Connection);

impl Loan<'_> {
    /// `thread::panicking` would not do: it also holds in a destructor that is merely writing.
    fn during<T>(self, call: impl FnOnce() -> T) -> T {
        let outcome = call();
        std::mem::forget(self);
        outcome
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let _ = self.0.call(Engine::revoke_loans);
    }
}

/// How the part of a call that can only copy ended.
enum Copied {
    Done(usize),
    /// The rest needs the caller's memory.
    NeedsLoan(Path),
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
        let room = into.len();
        loop {
            let copied = self.block_to_fill(
                Wait::Read,
                |copied| matches!(copied, Copied::Done(len) if (1..room).contains(len)),
                #[inline(always)]
                |engine, attempt| {
                    engine.stats_mut().reads += u64::from(!attempt.waited);
                    let outcome = engine.read_as(
                        into,
                        Reading { may_lend: attempt.may_block, just_woke: attempt.expects_one },
                    );
                    if is_would_block(&outcome) && attempt.may_block {
                        if engine.wants_sink() {
                            return Ok(Copied::NeedsLoan(Path::ReadZCopy));
                        }
                        engine.invite_zero_copy(into.len());
                    }
                    outcome.map(Copied::Done)
                },
            )?;
            match copied {
                Copied::Done(len) => return Ok(len),
                Copied::NeedsLoan(_) => {
                    if let len @ 1.. = Loan(self).during(|| self.read_by_loan(into))? {
                        return Ok(len);
                    }
                }
            }
        }
    }

    /// An RDMA Read ends within the transport's retry time, so nothing needs to interrupt this.
    #[inline(never)]
    fn read_by_loan(&self, into: &mut [u8]) -> io::Result<usize> {
        let mut memory = Some(NonNull::from(into));
        self.block(Wait::Loan, |engine, _| {
            if let Some(memory) = memory.take() {
                if !engine.wants_sink() {
                    return Ok(0);
                }
                // SAFETY: `into` stays borrowed until `take_sink` has succeeded: nothing else ends
                // this wait but a panic, and then the `Loan` revokes it.
                unsafe { engine.lend_sink(memory) };
            }
            engine.take_sink()
        })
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
        let mut written = 0;
        let copied = self.block(
            Wait::Write,
            #[inline(always)]
            |engine, attempt| {
                engine.stats_mut().writes += u64::from(!attempt.waited);
                if attempt.may_block && !attempt.waited {
                    let path = engine.choose_path(bytes.len());
                    if path != Path::BCopy {
                        return Ok(Copied::NeedsLoan(path));
                    }
                }
                written += engine.write_part(&bytes[written..], written == 0)?;
                if written < bytes.len() { Err(would_block()) } else { Ok(Copied::Done(written)) }
            },
        );
        match copied {
            Ok(Copied::Done(len)) => Ok(len),
            Ok(Copied::NeedsLoan(path)) => Loan(self).during(|| self.write_by_loan(bytes, path)),
            Err(error) => {
                lifecycle::yield_to_exit();
                if written > 0 { Ok(written) } else { Err(error) }
            }
        }
    }

    #[inline(never)]
    fn write_by_loan(&self, bytes: &[u8], path: Path) -> io::Result<usize> {
        let mut is_lent = false;
        let outcome = self.block(Wait::Write, |engine, _| {
            if !is_lent {
                // SAFETY: `bytes` stays borrowed until `take_source` has given its answer, here or
                // below; a panic makes the `Loan` revoke it.
                unsafe { engine.lend_source(NonNull::from(bytes), path) }?;
            }
            let outcome = engine.take_source();
            is_lent = is_would_block(&outcome);
            outcome
        });
        if !is_lent {
            return outcome;
        }
        // A timeout or a signal. The call cannot return while the peer can still reach the memory.
        self.call(Engine::withdraw_source)?;
        match self.block(Wait::Loan, |engine, _| engine.take_source())? {
            // A timeout shorter than the wait for a reader must not refuse what BCopy would take.
            0 if is_would_block(&outcome) => self.call(|engine| engine.write(bytes))?,
            0 => outcome,
            sent => Ok(sent),
        }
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
