//! The byte that a probe reads on iWARP.
//!
//! Only a Read waits for an iWARP peer's answer, and a busy siw answers a Read of no bytes with
//! the length of its previous work, which ends the connection. So each end appends the place of
//! one readable byte to its private data.

use std::io;
use std::ptr::NonNull;

use super::device::Device;
use super::pinned::Registration;
use super::sys::*;
use crate::Remote;

/// The trailer is this mark, then the key and the address in network byte order.
const MARK: [u8; 4] = *b"prb1";

/// Two bytes that mean nothing: peers may read the one, and their answers land in the other.
pub(super) struct ProbeRegion {
    _regions: [Registration; 2],
    source: Remote,
    pub sink: ibv_sge,
}

impl ProbeRegion {
    pub fn new(device: &Device) -> io::Result<Self> {
        let register = |access| {
            let byte = NonNull::from(vec![0u8].leak());
            // SAFETY: the byte is never freed, and nothing else refers to it.
            let region = unsafe { Registration::new(device, byte, access, true) }?;
            io::Result::Ok((region.address_of(byte.cast()), region))
        };
        let (address, source) = register(IBV_ACCESS_REMOTE_READ)?;
        let (addr, sink) = register(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)?;
        Ok(Self {
            source: Remote { key: source.remote_key, address },
            sink: ibv_sge { addr, length: 1, lkey: sink.local_key },
            _regions: [source, sink],
        })
    }

    pub fn append_to(&self, private_data: &mut Vec<u8>) {
        private_data.extend(MARK);
        private_data.extend(self.source.key.to_be_bytes());
        private_data.extend(self.source.address.to_be_bytes());
    }

    /// Removes the peer's trailer, if it sent one.
    pub fn take_from(private_data: &mut Vec<u8>) -> Option<Remote> {
        let (rest, address) = private_data.split_last_chunk()?;
        let (rest, key) = rest.split_last_chunk()?;
        let len = rest.strip_suffix(&MARK)?.len();
        let remote =
            Remote { key: u32::from_be_bytes(*key), address: u64::from_be_bytes(*address) };
        private_data.truncate(len);
        Some(remote)
    }
}
