//! Messages in the MID range that is left for experiments. They are not part of the stream.

use std::io;

use sdp_proto::Violation;
use sdp_proto::wire::{BSDH_LEN, Body, Flags, Mid, ParseError};

use super::{Engine, Failure, misuse, would_block};

const MAX_PAYLOAD: usize = 1024;
const MAX_QUEUED: usize = 1024;

/// Reaching a message means copying out the unread bytes before it.
const MAX_UNREAD_BEFORE: usize = 4 << 20;

impl Engine {
    /// Sends a message with a MID from 0x40 to 0x7F and up to 1 KiB of payload. The peer must have
    /// `Builder::experimental` on, or it ends the connection.
    pub fn write_experimental(&mut self, mid: u8, payload: &[u8]) -> io::Result<()> {
        let limit = MAX_PAYLOAD.min(self.state.protocol.source.send_size() as usize - BSDH_LEN);
        if !Mid(mid).is_experimental() || payload.len() > limit {
            return Err(misuse(format!(
                "an experiment needs a MID from 0x40 to 0x7f and at most {limit} bytes"
            )));
        }
        self.progress();
        self.check_writable(true)?;
        let len = BSDH_LEN + payload.len();
        let sent = self.state.protocol.has_payload_credit() && self.link.send_room(len) == len;
        if sent {
            self.send_with_payload(Body::Experimental(Mid(mid)), payload, Flags::empty());
            self.note_unstalled();
        } else {
            self.note_stall(payload.len());
        }
        self.transmit();
        if sent { Ok(()) } else { Err(would_block()) }
    }

    /// The oldest experimental message that has arrived: its MID and its payload.
    pub fn read_experimental(&mut self) -> io::Result<(u8, Vec<u8>)> {
        self.progress();
        match self.experiments.pop_front() {
            Some((mid, payload)) => Ok((mid.0, payload)),
            None => self.nothing_to_read().and(Err(io::ErrorKind::UnexpectedEof.into())),
        }
    }

    pub(super) fn take_experiment(&mut self, mid: Mid, len: usize) -> Result<(), Failure> {
        if !self.state.tuning.experimental {
            return Err(Violation::from(ParseError::UnknownMid(mid.0)).into());
        }
        let mut payload = vec![0; (len - BSDH_LEN).min(MAX_PAYLOAD)];
        if payload.len() < len - BSDH_LEN
            || self.experiments.len() == MAX_QUEUED
            || self.buffered_len() > MAX_UNREAD_BEFORE
        {
            let when = "above 1 KiB, or behind 1024 others or 4 MiB that are unread";
            return Err(Violation::OutOfPlace { mid, when }.into());
        }
        if payload.is_empty() {
            self.link.discard_newest();
        } else {
            self.spill_up_to(usize::MAX);
            if self.link.open_oldest()? != len {
                return Err(
                    sdp_fabric::Fault::Corrupt("a message changed after it had arrived").into()
                );
            }
            self.link.copy_oldest(BSDH_LEN, &mut payload);
            self.link.release_oldest();
        }
        self.experiments.push_back((mid, payload));
        Ok(())
    }
}
