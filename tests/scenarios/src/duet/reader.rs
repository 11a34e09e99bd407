//! An application's reads, and its record of them.

use std::io;
use std::ptr::NonNull;

use sockets_direct::Readiness;
use sockets_direct::engine::Engine;

use super::party::Party;
use super::writer::POISON;
use crate::Dice;

const MOST_POSTED: usize = 10;

#[derive(Default)]
pub struct Reader {
    pub stream: Vec<u8>,
    /// What each peek showed, and how much had been read by then.
    pub peeks: Vec<(usize, Vec<u8>)>,
    pub urgent: Vec<u8>,
    pub experiments: Vec<(u8, Vec<u8>)>,
    loan: Option<Vec<u8>>,
    posted: usize,
    pub ended: bool,
    failed: bool,
    /// After `shutdown_read`, zero is not the end of the stream.
    pub shut: bool,
    /// It read on until the connection was over.
    pub stayed: bool,
}

impl Reader {
    pub fn has_loan(&self) -> bool {
        self.loan.is_some()
    }
}

impl Party {
    /// Whether it expects more, and would be woken for it.
    pub fn is_reading(&self) -> bool {
        !(self.abandoned || self.reader.ended || self.reader.failed || self.reader.shut)
    }

    /// Records the outcome of a call that takes stream bytes.
    fn record_read(&mut self, call: (&'static str, usize), read: io::Result<usize>, bytes: &[u8]) {
        match &read {
            Ok(0) if self.reader.shut => return,
            Ok(0) => self.reader.ended = true,
            &Ok(len) => {
                assert!(!self.reader.ended, "bytes came after the end of the stream");
                assert!(!self.reader.failed, "bytes came after an error");
                self.reader.stream.extend_from_slice(&bytes[..len]);
            }
            Err(error) => self.reader.failed |= error.kind() != io::ErrorKind::WouldBlock,
        }
        self.outcome(call, read);
    }

    pub(super) fn read(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        if self.reader.posted > 0 {
            return self.take_received(engine);
        }
        let mut memory = vec![POISON; dice.length(self.habits.scale)];
        let read = engine.read(&mut memory);
        self.record_read(("read", memory.len()), read, &memory);
    }

    pub(super) fn read_by_loan(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        let len = dice.length(self.habits.scale);
        self.read_blocking(engine, len);
    }

    /// One try of a read that is prepared to wait.
    fn read_blocking(&mut self, engine: &mut Engine, len: usize) {
        if self.reader.posted > 0 {
            return self.take_received(engine);
        } else if self.reader.has_loan() {
            return self.take_sink(engine);
        }
        let mut memory = vec![POISON; len];
        let read = engine.read_or_lend(&mut memory);
        if read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && engine.wants_sink()
        {
            let lent = NonNull::from(&mut self.reader.loan.insert(memory)[..]);
            // SAFETY: the reader keeps the memory until it comes back, and outlives the engine.
            return self.tell("lend_sink", || unsafe { engine.lend_sink(lent) });
        }
        self.record_read(("read_or_lend", len), read, &memory);
    }

    pub(super) fn take_sink(&mut self, engine: &mut Engine) {
        if self.reader.has_loan()
            && let Some(len) = self.outcome(("take_sink", 0), engine.take_sink())
            && let Some(memory) = self.reader.loan.take()
        {
            self.log.assert_unreachable(NonNull::from(&memory[..]));
            self.reader.stream.extend_from_slice(&memory[..len]);
        }
    }

    pub(super) fn peek(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        let mut memory = vec![POISON; dice.length(self.habits.scale)];
        if self.reader.posted == 0
            && let Some(len) = self.outcome(("peek", memory.len()), engine.peek(&mut memory))
        {
            memory.truncate(len);
            self.reader.peeks.push((self.reader.stream.len(), memory));
        }
    }

    pub(super) fn post_receive(&mut self, engine: &mut Engine, dice: &mut Dice<'_>) {
        // Only a buffer that holds any Data message is advertised.
        let len = dice.length(self.habits.scale) + dice.pick(&[1, 1, 1, 0]) * self.habits.scale;
        // It is refused while plain reads are using ZCopy.
        if self.reader.posted < MOST_POSTED
            && engine.allocate(len).and_then(|buffer| engine.post_receive(buffer)).is_ok()
        {
            self.outcome(("post_receive", len), Ok(0));
            self.reader.posted += 1;
        }
    }

    pub(super) fn take_received(&mut self, engine: &mut Engine) {
        if self.reader.posted > 0 {
            let mut bytes = Vec::new();
            let read = engine.take_received().map(|(buffer, len)| {
                self.log.assert_unreachable(buffer.as_ptr());
                self.reader.posted -= 1;
                self.tell("a posted buffer is back", || ());
                bytes.resize(len, POISON);
                buffer.read_at(0, &mut bytes);
                len
            });
            self.record_read(("take_received", 0), read, &bytes);
        }
    }

    pub(super) fn read_urgent(&mut self, engine: &mut Engine, _: &mut Dice<'_>) {
        self.reader.urgent.extend(engine.read_urgent(true));
    }

    pub(super) fn read_experiments(&mut self, engine: &mut Engine) {
        self.reader.experiments.extend(std::iter::from_fn(|| engine.read_experimental().ok()));
    }

    pub(super) fn read_if_ready(&mut self, engine: &mut Engine) {
        self.take_sink(engine);
        let is_over = self.reader.ended || self.reader.failed;
        if !is_over && engine.readiness().contains(Readiness::READ) {
            self.read_blocking(engine, 4 * self.habits.scale);
        }
    }
}
