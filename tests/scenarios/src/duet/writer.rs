//! An application's writes, and its record of them.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::LazyLock;

use sockets_direct::engine::Engine;

use super::party::Party;
use super::setup::PATHS;
use crate::Dice;

/// Ordinary bytes are below this, and urgent ones are not.
pub const URGENT: u8 = 0x80;

/// Fills memory that holds no stream bytes.
pub const POISON: u8 = 0xFF;

const MOST_POSTED: usize = 10;

static ORDINARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(0);
    std::iter::repeat_with(|| rng.u8(..URGENT)).take(1 << 19).collect()
});

static URGENT_BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (URGENT..POISON).collect());

#[derive(Default)]
pub struct Writer {
    /// The stream, call by call. A loan's piece is cut to size when the loan ends.
    pub pieces: Vec<&'static [u8]>,
    /// The lent memory, and its piece.
    loan: Option<(Vec<u8>, usize)>,
    posted: VecDeque<NonNull<[u8]>>,
    pub urgent: Vec<u8>,
    pub experiments: Vec<(u8, Vec<u8>)>,
    /// Some loan was cut short, so the peer may have been offered bytes that it never got.
    pub withdrew: bool,
    pub shut: bool,
    /// The stream with the whole of a loan that a failure cut short. The peer may have fetched more
    /// of it than it could report, and buffers that were posted behind it.
    pub unreported: Option<Vec<&'static [u8]>>,
}

impl Writer {
    pub fn has_loan(&self) -> bool {
        self.loan.is_some()
    }

    pub fn is_waiting(&self) -> bool {
        self.has_loan() || !self.posted.is_empty()
    }
}

impl Party {
    /// The bytes for the next call, unless the stream is shut.
    fn fresh_bytes(&self, dice: &mut Dice<'_>) -> Option<&'static [u8]> {
        let start = self.writer.pieces.len() * 7919 % 100_000;
        (!self.writer.shut).then(|| &ORDINARY[start..][..dice.length(self.habits.scale)])
    }

    pub(super) fn write(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        let Some(bytes) = self.fresh_bytes(dice) else { return };
        if let Some(len) = self.outcome(("write", bytes.len()), engine.write(bytes)) {
            assert!(len > 0, "a write took nothing, and did not say that it would block");
            self.writer.pieces.push(&bytes[..len]);
        }
    }

    pub(super) fn lend_source(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        self.take_source(engine);
        let Some(bytes) = self.fresh_bytes(dice).filter(|_| !self.writer.has_loan()) else {
            return;
        };
        let path = match dice.below(6) {
            0..3 => engine.choose_path(bytes.len()),
            3 | 4 => PATHS[0],
            _ => dice.pick(&PATHS),
        };
        let memory = bytes.to_vec();
        // SAFETY: the writer keeps the memory until it comes back, and outlives the engine.
        let lent = unsafe { engine.lend_source(NonNull::from(&memory[..]), path) };
        if self.outcome(("lend_source", bytes.len()), lent.map(|()| path as usize)).is_some() {
            self.writer.loan = Some((memory, self.writer.pieces.len()));
            self.writer.pieces.push(bytes);
        }
    }

    pub fn withdraw_source(&mut self, engine: &mut Engine, _: &mut Dice<'_>) {
        if self.writer.has_loan() {
            self.tell("withdraw_source", || engine.withdraw_source());
        }
    }

    pub(super) fn take_source(&mut self, engine: &mut Engine) {
        if !self.writer.has_loan() {
            return;
        }
        let errors = self.errors.len();
        let sent = self.outcome(("take_source", 0), engine.take_source());
        let is_back = sent.is_some() || self.errors.len() > errors;
        if let Some((mut memory, piece)) = self.writer.loan.take_if(|_| is_back) {
            self.log.assert_unreachable(NonNull::from(&memory[..]));
            self.writer.withdrew |= sent != Some(memory.len());
            std::hint::black_box(&mut memory).fill(POISON);
            let whole = self.writer.pieces[piece];
            if engine.is_over() && sent != Some(whole.len()) && self.writer.unreported.is_none() {
                self.writer.unreported = Some(self.writer.pieces.clone());
            }
            self.writer.pieces[piece] = &whole[..sent.unwrap_or(0)];
        }
    }

    pub(super) fn post_send(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        self.take_sent(engine);
        let has_room = self.writer.posted.len() < MOST_POSTED;
        let Some(bytes) = self.fresh_bytes(dice).filter(|_| has_room) else { return };
        let Ok(mut buffer) = engine.allocate(bytes.len() + dice.below(2)) else { return };
        let bytes = if dice.one_in(32) { &[] } else { bytes };
        buffer.write_at(0, bytes);
        let (memory, posted) = (buffer.as_ptr(), engine.post_send(buffer, bytes.len()));
        if self.outcome(("post_send", bytes.len()), posted.map(|()| 0)).is_some() {
            self.writer.posted.push_back(memory);
            self.writer.pieces.push(bytes);
        }
    }

    pub(super) fn take_sent(&mut self, engine: &mut Engine) {
        while let Some(&oldest) = self.writer.posted.front() {
            let taken = engine.take_sent().map(|mut buffer| {
                assert_eq!(buffer.as_ptr(), oldest, "buffers came back out of order");
                self.log.assert_unreachable(oldest);
                buffer.write_at(0, &vec![POISON; buffer.capacity()]);
                buffer.capacity()
            });
            let errors = self.errors.len();
            if self.outcome(("take_sent", 0), taken).is_none() {
                if self.errors.len() > errors {
                    self.writer.posted.clear();
                }
                return;
            }
            self.writer.posted.pop_front();
        }
    }

    pub(super) fn write_urgent(&mut self, engine: &mut Engine, _: &mut Dice<'_>) {
        let count = self.writer.urgent.len();
        let Some(byte) = URGENT_BYTES.get(count..=count).filter(|_| !self.writer.shut) else {
            return;
        };
        if self.outcome(("write_urgent", 1), engine.write_urgent(byte[0]).map(|()| 1)).is_some() {
            self.writer.urgent.push(byte[0]);
            self.writer.pieces.push(byte);
        }
    }

    pub(super) fn write_experiment(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        let Some(bytes) = self.fresh_bytes(dice) else { return };
        let (mid, payload) = (0x40 + dice.byte() % 0x40, &bytes[..bytes.len() % 48]);
        let outcome = engine.write_experimental(mid, payload).map(|()| 0);
        if self.outcome(("write_experimental", payload.len()), outcome).is_some() {
            self.writer.experiments.push((mid, payload.to_vec()));
        }
    }
}
