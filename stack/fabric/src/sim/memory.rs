//! One adapter's table of registered memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use crate::memory::Owner;
use crate::{Access, Region, Remote};

/// Registered bytes. Whoever registered them keeps them valid while the adapter may use them.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub key: u32,
    start: NonNull<u8>,
    pub len: usize,
}

// SAFETY: a span only names memory, which `QueuePair::register` hands over for the duration.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    /// The span's registration is live.
    pub unsafe fn append_to(self, bytes: &mut Vec<u8>) {
        // SAFETY: live registered memory is valid, by the contract of `register`.
        bytes.extend_from_slice(unsafe {
            NonNull::slice_from_raw_parts(self.start, self.len).as_ref()
        });
    }

    /// # Safety
    /// The span's registration is live, and allows writing.
    pub unsafe fn fill_from(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: as above, and `bytes` is the simulator's own buffer.
        unsafe { self.start.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), self.len) };
    }

    fn part(self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            key: self.key,
            // SAFETY: the offset was just checked to lie within the span.
            start: unsafe { self.start.add(range.start) },
            len: range.len(),
        })
    }
}

#[derive(Default)]
pub(super) struct Memory {
    regions: BTreeMap<u32, (Span, Access)>,
    /// Keys are never used twice, so a stale one is always caught.
    last_key: u32,
    /// Deregistered keys whose tickets are not complete.
    pub dying_keys: usize,
    /// Each block's length, by its address.
    blocks: BTreeMap<usize, usize>,
    disconnected: bool,
}

impl Memory {
    pub fn register(&mut self, memory: NonNull<[u8]>, access: Access, owner: Owner) -> Region {
        self.last_key += 1;
        let span = Span { key: self.last_key, start: memory.cast(), len: memory.len() };
        self.regions.insert(span.key, (span, access));
        let remote = Remote { key: span.key, address: address_of(span.key) };
        Region { id: 0, start: span.start, len: span.len, remote, access, owner }
    }

    /// Returns whether the region had a key that a peer could use.
    pub fn deregister(&mut self, region: &Region) -> bool {
        self.regions.remove(&region.remote.key).is_some_and(|(_, access)| is_remote(access))
    }

    /// The bytes that this end's own work names.
    pub fn local(&self, region: &Region, range: Range<usize>, wanted: Access) -> Span {
        let (span, access) = self.regions[&region.remote.key];
        assert_eq!(access, wanted, "sim: work on a region that was registered for another access");
        span.part(range.clone())
            .unwrap_or_else(|| panic!("sim: work on {range:?} of a region of {} bytes", span.len))
    }

    /// The bytes that the peer names, if the key allows it.
    pub fn remote(&self, remote: Remote, len: usize, wanted: Access) -> Option<Span> {
        let &(span, _) = self.regions.get(&remote.key).filter(|(_, access)| *access == wanted)?;
        let start = usize::try_from(remote.address.checked_sub(address_of(remote.key))?).ok()?;
        span.part(start..start.checked_add(len)?)
    }

    pub fn add_block(&mut self, memory: NonNull<[u8]>) {
        self.blocks.insert(memory.addr().get(), memory.len());
    }

    /// Returns whether the block was still registered.
    pub fn remove_block(&mut self, memory: NonNull<[u8]>) -> bool {
        let start = memory.addr().get();
        self.blocks.remove(&start);
        let is_inside =
            |span: &Span| (start..start + memory.len()).contains(&span.start.addr().get());
        !self.disconnected && self.regions.values().any(|(span, _)| is_inside(span))
    }

    pub fn is_in_block(&self, memory: NonNull<[u8]>) -> bool {
        let start = memory.addr().get();
        let block = self.blocks.range(..=start).next_back();
        block.is_some_and(|(block, len)| start + memory.len() <= block + len)
    }

    pub fn disconnect(&mut self) {
        self.disconnected = true;
    }

    pub fn live_keys(&self) -> usize {
        if self.disconnected {
            return 0;
        }
        self.dying_keys + self.regions.values().filter(|(_, access)| is_remote(*access)).count()
    }

    pub fn live_regions(&self) -> usize {
        self.regions.len()
    }

    pub fn live_blocks(&self) -> usize {
        self.blocks.len()
    }
}

fn is_remote(access: Access) -> bool {
    matches!(access, Access::RemoteRead | Access::RemoteWrite)
}

/// Real addresses differ from run to run, and would show in messages.
fn address_of(key: u32) -> u64 {
    u64::from(key) << 32 | 0x1000
}
