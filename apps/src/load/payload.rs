//! The bytes that a test sends, and their check.

use std::io;

use memmap2::MmapMut;
use sockets_direct::{Buffer, SdpStream};

use crate::plan::Side;

/// A byte stream that never repeats, and differs in the two directions.
#[derive(Clone, Copy)]
struct Pattern(u64);

impl Pattern {
    fn sent_by(side: Side) -> Self {
        Self(if side == Side::Client { 1 } else { 1 << 62 })
    }

    fn word(self, index: u64) -> [u8; 8] {
        let mixed = index.wrapping_add(self.0).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed ^ (mixed >> 29)).to_le_bytes()
    }

    fn fill(self, offset: u64, out: &mut [u8]) {
        let skip = (offset % 8) as usize;
        let (head, rest) = out.split_at_mut(out.len().min(8 - skip));
        head.copy_from_slice(&self.word(offset / 8)[skip..][..head.len()]);
        let (words, tail) = rest.as_chunks_mut::<8>();
        let first = offset / 8 + 1;
        for (word, index) in words.iter_mut().zip(first..) {
            *word = self.word(index);
        }
        tail.copy_from_slice(&self.word(first + words.len() as u64)[..tail.len()]);
    }

    #[inline(never)]
    fn check(self, mut offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut expected = [0; 1024];
        for chunk in bytes.chunks(expected.len()) {
            let expected = &mut expected[..chunk.len()];
            self.fill(offset, expected);
            if chunk != expected {
                let at = chunk.iter().zip(&*expected).take_while(|(got, due)| got == due).count();
                let (position, got, due) = (offset + at as u64, chunk[at], expected[at]);
                let message =
                    format!("byte {position} of the stream is {got:#04x}, not {due:#04x}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            offset += chunk.len() as u64;
        }
        Ok(())
    }
}

/// One thread's page-aligned send and receive buffers.
pub struct Payload {
    outgoing: MmapMut,
    incoming: MmapMut,
    ours: Pattern,
    theirs: Pattern,
    verify: bool,
}

impl Payload {
    pub fn new(side: Side, write_size: usize, read_size: usize, verify: bool) -> io::Result<Self> {
        let peer = if side == Side::Client { Side::Server } else { Side::Client };
        let (ours, theirs) = (Pattern::sent_by(side), Pattern::sent_by(peer));
        // Touched now: untouched pages would all be the zero page, or fault under the clock.
        let mut outgoing = MmapMut::map_anon(write_size)?;
        ours.fill(0, &mut outgoing);
        let mut incoming = MmapMut::map_anon(read_size)?;
        incoming.fill(0xFF);
        Ok(Self { outgoing, incoming, ours, theirs, verify })
    }

    /// The `len` bytes to send at `offset` of the stream.
    #[inline]
    pub fn outgoing(&mut self, offset: u64, len: usize) -> &[u8] {
        let bytes = &mut self.outgoing[..len];
        if self.verify {
            self.ours.fill(offset, bytes);
        }
        bytes
    }

    /// Reads up to `len` bytes, which belong at `offset` of the stream.
    #[inline]
    pub fn read(&mut self, mut from: impl io::Read, offset: u64, len: usize) -> io::Result<usize> {
        let count = from.read(&mut self.incoming[..len])?;
        if self.verify {
            self.theirs.check(offset, &self.incoming[..count])?;
        }
        Ok(count)
    }
}

/// Buffers that the stack allocated, sent in rotation.
pub struct StackBuffers {
    free: Vec<Buffer>,
    in_flight: usize,
    unallocated: usize,
    size: usize,
}

impl StackBuffers {
    pub fn new(depth: usize, size: usize) -> Self {
        Self { free: Vec::with_capacity(depth), in_flight: 0, unallocated: depth, size }
    }

    /// Allocates and fills whatever buffers are still missing.
    pub fn allocate(&mut self, stream: &SdpStream, payload: &mut Payload) -> io::Result<()> {
        while self.unallocated > 0 {
            let mut buffer = stream.allocate(self.size)?;
            buffer.write_at(0, payload.outgoing(0, self.size));
            self.free.push(buffer);
            self.unallocated -= 1;
        }
        Ok(())
    }

    /// Posts `len` bytes as soon as a buffer is free. Only verification rewrites a buffer.
    #[inline]
    pub fn send(
        &mut self,
        stream: &SdpStream,
        payload: &mut Payload,
        offset: u64,
        len: usize,
    ) -> io::Result<()> {
        self.allocate(stream, payload)?;
        let mut buffer = match self.free.pop() {
            Some(buffer) => buffer,
            None => self.take_back(stream)?,
        };
        if payload.verify {
            buffer.write_at(0, payload.outgoing(offset, len));
        }
        stream.post_send(buffer, len)?;
        self.in_flight += 1;
        Ok(())
    }

    /// Takes back every buffer in flight.
    pub fn drain(&mut self, stream: &SdpStream) -> io::Result<()> {
        while self.in_flight > 0 {
            let buffer = self.take_back(stream)?;
            self.free.push(buffer);
        }
        Ok(())
    }

    fn take_back(&mut self, stream: &SdpStream) -> io::Result<Buffer> {
        stream.take_sent().inspect(|_| self.in_flight -= 1)
    }
}

/// Reads through stack buffers that are kept posted. An adapter can fill those while the caller is
/// away, which it cannot do with the buffer of a non-blocking `read`.
pub struct PostedReads<'a>(pub &'a SdpStream);

impl PostedReads<'_> {
    /// Reads must then have room for `size` bytes. False if the memory is not to be had.
    pub fn begin(stream: &SdpStream, size: usize) -> io::Result<bool> {
        let (Ok(first), Ok(second)) = (stream.allocate(size), stream.allocate(size)) else {
            return Ok(false);
        };
        stream.post_receive(first)?;
        stream.post_receive(second).map(|()| true)
    }
}

impl io::Read for PostedReads<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (buffer, count) = self.0.take_received()?;
        buffer.read_at(0, &mut into[..count]);
        if count > 0 {
            self.0.post_receive(buffer)?;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pattern_depends_on_position_and_not_on_how_it_is_cut() {
        let pattern = Pattern::sent_by(Side::Client);
        let mut whole = [0; 3000];
        pattern.fill(0, &mut whole);
        for offset in 0..20 {
            for len in (0..20).chain([2500]) {
                pattern.check(offset as u64, &whole[offset..][..len]).unwrap();
            }
        }
        for shift in [1, 8, 256, 4096, 1 << 20, 1 << 32] {
            assert!(pattern.check(shift, &whole[..16]).is_err(), "{shift}");
        }
        assert!(Pattern::sent_by(Side::Server).check(0, &whole[..16]).is_err());
    }

    #[test]
    fn a_wrong_byte_is_named_by_its_position() {
        let pattern = Pattern::sent_by(Side::Server);
        let mut bytes = [0; 3000];
        pattern.fill(5, &mut bytes);
        bytes[2222] ^= 1;
        let error = pattern.check(5, &bytes).unwrap_err();
        assert!(error.to_string().starts_with("byte 2227 "), "{error}");
    }
}
