//! Memory that the stack allocates and registers once.

use std::fmt;
use std::ptr::{self, NonNull};

use sdp_fabric::Block;

/// A buffer for `post_send` and
/// `post_receive` on the stream that allocated it.
///
/// On `shm` the peer maps it, and can read or write it at any time. So the safe methods copy, and
/// it should hold nothing that is not meant for that peer.
pub struct Buffer(pub(crate) Block);

impl Buffer {
    /// Its length in bytes.
    pub fn capacity(&self) -> usize {
        self.0.memory().len()
    }

    /// Its memory. A slice made from this is sound only while no peer writes to it: on `shm`, that
    /// means trusting the peer.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.0.memory()
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        let capacity = self.capacity();
        let fits = offset <= capacity && len <= capacity - offset;
        assert!(fits, "{len} bytes at {offset} are outside a buffer of {capacity}");
        self.as_ptr().cast::<u8>().as_ptr().wrapping_add(offset)
    }

    /// Copies `bytes` into it.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and no safe slice points into a block.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len())
        }
    }

    /// Fills `bytes` from it.
    ///
    /// # Panics
    /// If that would read past its end.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `at` checks the range, and no safe slice points into a block.
        unsafe {
            ptr::copy_nonoverlapping(self.at(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len())
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("capacity", &self.capacity()).finish()
    }
}
