//! Signals, and the bytes that follow a `Return`, on a stream that never blocks.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::task::Waker;

use sdp_proto::upgrade::{Breach, Signal};
use sockets_direct::{Readiness, SdpStream, internal};

use super::flags::Flags;

pub enum Arrival {
    Signal(Signal, Vec<u8>),
    /// The stream has ended.
    End,
}

pub struct Control {
    stream: SdpStream,
    unsent: VecDeque<u8>,
    /// The start of the next signal.
    partial: Vec<u8>,
}

impl Control {
    pub fn new(stream: SdpStream) -> Self {
        Self { stream, unsent: VecDeque::new(), partial: Vec::new() }
    }

    /// `None` unless the stream is on `shm`.
    #[inline(always)]
    pub fn flags(&self) -> Option<Flags<'_>> {
        let [own, peer] = internal::waiter(&self.stream)?.consumed_words();
        Some(Flags { own, peer })
    }

    pub fn send(&mut self, signal: Signal, mut bytes: &[u8]) {
        self.unsent.extend(signal.to_bytes());
        self.flush();
        // On `shm` all of them go at once, and so need no memory for a copy.
        while self.is_flushed()
            && !bytes.is_empty()
            && let Ok(len @ 1..) = (&self.stream).write(bytes)
        {
            bytes = &bytes[len..];
        }
        self.unsent.extend(bytes);
        self.flush();
    }

    /// A stream that fails is noticed by reading it.
    pub fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match (&self.stream).write(self.unsent.as_slices().0) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.unsent.clear(),
            }
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn receive(&mut self) -> Result<Option<Arrival>, Breach> {
        loop {
            let signal = self.partial.first_chunk().copied().map(Signal::parse).transpose()?;
            let len =
                Signal::LEN + if let Some(Signal::Return(len)) = signal { len as usize } else { 0 };
            let missing = len - self.partial.len();
            if let Some(signal) = signal.filter(|_| missing == 0) {
                self.partial.drain(..Signal::LEN);
                return Ok(Some(Arrival::Signal(signal, std::mem::take(&mut self.partial))));
            }
            // Memory comes free as other connections finish going back.
            if self.partial.try_reserve_exact(missing).is_err() {
                return Ok(None);
            }
            match (&self.stream).take(missing as u64).read_to_end(&mut self.partial) {
                Ok(len) if len == missing => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                _ => return Ok(Some(Arrival::End)),
            }
        }
    }

    /// True if there is something to do already.
    pub fn arm(&self, waker: &Waker) -> bool {
        let wanted =
            if self.is_flushed() { Readiness::READ } else { Readiness::READ | Readiness::WRITE };
        self.stream.arm(wanted, waker).intersects(wanted)
    }
}
