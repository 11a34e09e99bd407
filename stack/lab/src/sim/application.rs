//! A program that makes blocking calls, taken apart into turns that never wait.

use std::io::{self, ErrorKind};
use std::ptr::NonNull;

use sockets_direct::Path;
use sockets_direct::engine::Engine;

use super::{MAX_SIZE, Workload};

/// Of the stream's pattern. A prime shows any shift.
const PERIOD: usize = 251;

pub(super) struct Application {
    /// Declared first, so that it lets go of the buffers before they are freed.
    pub engine: Engine,
    workload: Workload,
    is_connector: bool,
    size: usize,
    pattern: Vec<u8>,
    inbox: Vec<u8>,
    /// What the latest call copied from or to these buffers.
    pub copied: usize,
    written: u64,
    read: u64,
    /// The engine has one of the buffers, and the call that lent it has not returned.
    is_lending: bool,
    /// The write under way has chosen to copy.
    is_copying: bool,
}

impl Application {
    pub fn new(engine: Engine, workload: Workload, is_connector: bool) -> io::Result<Self> {
        let (Workload::Stream { size, .. }
        | Workload::RoundTrips { size, .. }
        | Workload::Idle { size, .. }
        | Workload::Unread { size, .. }) = workload;
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("the size is {size}, but must be from 1 to {MAX_SIZE}"),
            ));
        }
        let pattern = (0..PERIOD as u8).collect::<Vec<_>>().repeat(size / PERIOD + 2);
        let inbox = vec![0; size];
        Ok(Self {
            engine,
            workload,
            is_connector,
            size,
            pattern,
            inbox,
            copied: 0,
            written: 0,
            read: 0,
            is_lending: false,
            is_copying: false,
        })
    }

    pub fn bytes_read(&self) -> u64 {
        self.read
    }

    pub fn is_done(&self) -> bool {
        let total = |count: u64| count.saturating_mul(self.size as u64);
        match self.workload {
            Workload::Stream { count, .. } => self.written + self.read == total(count),
            Workload::RoundTrips { count, .. } => self.written.min(self.read) == total(count),
            Workload::Idle { .. } => self.written + self.read == total(1),
            Workload::Unread { .. } => false,
        }
    }

    /// Makes one call. False if it has to wait.
    pub fn take_turn(&mut self) -> io::Result<bool> {
        let size = self.size as u64;
        self.copied = 0;
        let outcome = match self.workload {
            _ if self.is_done() => Err(ErrorKind::WouldBlock.into()),
            Workload::Unread { .. } => self.copy(),
            Workload::Stream { .. } | Workload::Idle { .. } if self.is_connector => self.write(),
            Workload::RoundTrips { .. }
                if self.written / size < self.read / size + u64::from(self.is_connector) =>
            {
                self.write()
            }
            _ => self.receive(),
        };
        match outcome {
            // The stack's own thread does this for a program that makes no call.
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.is_done() => {
                self.engine.progress()
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome.map(|()| true),
        }
        Ok(false)
    }

    /// Where in the pattern the rest of the present write lies.
    fn unwritten(&self) -> std::ops::Range<usize> {
        let start = (self.written % PERIOD as u64) as usize;
        start..start + self.size - (self.written % self.size as u64) as usize
    }

    fn copy(&mut self) -> io::Result<()> {
        let range = self.unwritten();
        self.is_copying = true;
        let len = self.engine.write(&self.pattern[range.clone()])?;
        (self.written, self.copied) = (self.written + len as u64, len);
        self.is_copying = len < range.len();
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        if !self.is_lending {
            let range = self.unwritten();
            let path =
                if self.is_copying { Path::BCopy } else { self.engine.choose_path(range.len()) };
            if path == Path::BCopy {
                return self.copy();
            }
            // SAFETY: the pattern never changes, and outlives the engine.
            unsafe { self.engine.lend_source(NonNull::from(&self.pattern[range]), path) }?;
            self.is_lending = true;
        }
        self.written += self.engine.take_source()? as u64;
        self.is_lending = false;
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        let len = if self.is_lending {
            let len = self.engine.take_sink()?;
            self.is_lending = false;
            len
        } else {
            match self.engine.read_or_lend(&mut self.inbox) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && self.engine.wants_sink() => {
                    // SAFETY: the inbox is not touched while it is lent, and outlives the engine.
                    unsafe { self.engine.lend_sink(NonNull::from(&mut self.inbox[..])) };
                    self.is_lending = true;
                    return Ok(());
                }
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                outcome => outcome.inspect(|&len| self.copied = len)?,
            }
        };
        if self.inbox[..len] != self.pattern[(self.read % PERIOD as u64) as usize..][..len] {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                format!("wrong bytes arrived after offset {}", self.read),
            ));
        }
        self.read += len as u64;
        Ok(())
    }
}
