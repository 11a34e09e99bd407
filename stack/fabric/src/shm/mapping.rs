//! The shared file, and the only code that turns offsets into addresses.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

#[cfg(target_arch = "x86_64")]
use super::layout::LINE;
use super::layout::{Control, FIRST_PAGES, FULL_FILE_LEN, RINGS_END, Side, file_len_within};
use super::spares::Destination;
use crate::process::file_size_limit;

/// A view of the start of a connection's file: at least the control page and the rings.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    file_len: usize,
    /// Without one it is unmapped when it is dropped.
    pub destination: Option<Box<Destination>>,
    is_reusable: AtomicBool,
}

// SAFETY: the memory is only reached through atomics and raw copies, as another process shares it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// The error for a limit on the size of files that is below `needed` by `whom`.
pub fn file_limit_error(needed: usize, whom: &str) -> io::Error {
    let reason = format!(
        "RLIMIT_FSIZE is too low for {whom}: raise it to {} MiB (ulimit -f, or LimitFSIZE in systemd)",
        needed.div_ceil(1 << 20)
    );
    io::Error::new(io::ErrorKind::FileTooLarge, reason)
}

/// "Cannot allocate memory" alone would send the reader looking for free memory.
fn mapping_error(errno: Errno) -> io::Error {
    let (kind, limit) = match errno {
        Errno::NOMEM => (io::ErrorKind::OutOfMemory, "RLIMIT_AS (ulimit -v) or vm.max_map_count"),
        Errno::AGAIN => (io::ErrorKind::OutOfMemory, "RLIMIT_MEMLOCK (ulimit -l)"),
        _ => return errno.into(),
    };
    io::Error::new(kind, format!("cannot map a shm connection's memory: raise {limit}"))
}

impl Mapping {
    /// Makes a file that nobody can resize. It is sparse, so its length costs nothing, but to pass
    /// the process's limit would raise SIGXFSZ. The arenas shrink to fit.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file_len = file_len_within(file_size_limit())
            .ok_or_else(|| file_limit_error(RINGS_END, "a shm connection's memory"))?;
        let file = fs::memfd_create("sdp", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, file_len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, file_len)?, file))
    }

    /// Maps a peer's file, unless touching it could ever raise SIGBUS.
    pub fn adopt(file: impl AsFd) -> io::Result<Self> {
        let sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let ordinary_pages = fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC as fs::FsWord;
        let file_len = fs::fstat(&file)?.st_size as u64;
        if !sealed || !ordinary_pages || file_len_within(file_len) != Some(file_len as usize) {
            let reason = "the peer's shared memory is not a sealed memfd of an agreed size";
            return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
        }
        Self::map(file, file_len as usize)
    }

    /// After `mlockall(MCL_FUTURE)` a new mapping is filled and locked, but one that grows stays as
    /// it is. So this one starts as a single page.
    fn map(file: impl AsFd, file_len: usize) -> io::Result<Self> {
        let (access, page) = (ProtFlags::READ | ProtFlags::WRITE, rustix::param::page_size());
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        let base = unsafe { mm::mmap(ptr::null_mut(), page, access, MapFlags::SHARED, file, 0) };
        let first_page = Self::new(base, page, file_len)?;
        first_page.unlock();
        let start = first_page.base.as_ptr().cast();
        // SAFETY: nothing refers to the page yet, and once it has moved its owner is forgotten.
        let base = unsafe { mm::mremap(start, page, RINGS_END, MremapFlags::MAYMOVE) };
        Self::new(base, RINGS_END, file_len).inspect(|_| std::mem::forget(first_page))
    }

    /// A second view, of the whole file. It needs no descriptor, so none is kept for it.
    pub fn with_arenas(&self) -> io::Result<Self> {
        // A block may outlive its connection.
        self.forbid_reuse();
        self.unlock();
        let start = self.base.as_ptr().cast();
        // SAFETY: an old size of zero leaves this mapping alone and makes another of the same file.
        let base = unsafe { mm::mremap(start, 0, self.file_len, MremapFlags::MAYMOVE) };
        Self::new(base, self.file_len, self.file_len)
    }

    fn new(base: Result<*mut c_void, Errno>, len: usize, file_len: usize) -> io::Result<Self> {
        let base = NonNull::new(base.map_err(mapping_error)?.cast());
        let base = base.ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { base, len, file_len, destination: None, is_reusable: true.into() })
    }

    /// This end has used more of the file than [`clear_first_pages`](Self::clear_first_pages) clears.
    pub fn forbid_reuse(&self) {
        self.is_reusable.store(false, Relaxed);
    }

    pub fn clear_first_pages(&self) {
        // SAFETY: the range is inside the mapping, where any content is valid.
        unsafe { self.at(0, FIRST_PAGES).write_bytes(0, FIRST_PAGES) };
    }

    /// Undoes the program's `mlockall` for this mapping.
    fn unlock(&self) {
        // SAFETY: the range is this mapping, and no byte changes.
        let _ = unsafe { mm::munlock(self.base.as_ptr().cast(), self.len) };
    }

    pub fn has_full_arenas(&self) -> bool {
        self.file_len == FULL_FILE_LEN
    }

    /// Where in the file `side` allocates its blocks.
    pub fn arena(&self, side: Side) -> Range<usize> {
        side.arena(self.file_len)
    }

    /// The address of `len` bytes at `offset`.
    #[inline(always)]
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len));
        // SAFETY: just checked to be inside the mapping.
        unsafe { self.base.add(offset) }
    }

    /// The offset of `memory`, if it lies inside `within`.
    pub fn offset_of(&self, memory: NonNull<[u8]>, within: Range<usize>) -> Option<usize> {
        let offset = memory.addr().get().checked_sub(self.base.addr().get())?;
        (offset >= within.start && offset + memory.len() <= within.end).then_some(offset)
    }

    #[inline(always)]
    pub fn control(&self, side: Side) -> &Control {
        // SAFETY: the first page holds two of them; they are all atomics, valid in any state.
        unsafe { self.base.cast::<Control>().add(side as usize).as_ref() }
    }

    /// The word at `offset`, rounded down to a whole word.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is inside the mapping and aligned, and an atomic is valid in any state.
        unsafe { self.at(offset & !7, 8).cast().as_ref() }
    }

    /// Reads each byte exactly once, so that what is checked is what is used.
    #[inline(always)]
    pub fn read_head<const LEN: usize>(&self, offset: usize, head: &mut [u8; LEN]) {
        let words = self.at(offset & !7, LEN).cast::<u64>();
        for (index, bytes) in head.chunks_exact_mut(8).enumerate() {
            // SAFETY: the word is inside the mapping and aligned.
            bytes.copy_from_slice(&unsafe { words.add(index).read_volatile() }.to_ne_bytes());
        }
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: a mutable slice is valid for writing.
        unsafe { self.read_raw(offset, into.into()) }
    }

    /// # Safety
    /// `into` is valid for writing, and outside the rings.
    #[inline(always)]
    pub unsafe fn read_raw(&self, offset: usize, into: NonNull<[u8]>) {
        let from = self.at(offset, into.len());
        // SAFETY: both ranges are valid and apart. A peer that writes meanwhile changes only which
        // bytes it sent.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), into.cast().as_ptr(), into.len()) }
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: a slice is valid for reading, and none points into the rings.
        unsafe { self.write_raw(offset, from.into()) }
    }

    /// # Safety
    /// `from` is valid for reading, and outside the rings.
    #[inline(always)]
    pub unsafe fn write_raw(&self, offset: usize, from: NonNull<[u8]>) {
        let into = self.at(offset, from.len());
        // SAFETY: both ranges are valid and apart.
        unsafe { ptr::copy_nonoverlapping(from.cast().as_ptr(), into.as_ptr(), from.len()) }
    }

    /// Whole lines go straight to memory.
    ///
    /// # Safety
    /// As for [`write_raw`](Self::write_raw).
    pub unsafe fn write_past_cache(&self, offset: usize, from: NonNull<[u8]>) {
        #[cfg(target_arch = "x86_64")]
        if offset.is_multiple_of(LINE) {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            let (lines, tail) = (from.len() / LINE, from.len() % LINE);
            let into = self.at(offset, from.len()).cast::<__m128i>().as_ptr();
            // SAFETY: the tail and each line are inside both ranges, the stores are aligned, and the
            // fence orders them before whatever publishes them.
            return unsafe {
                let tail_start = from.cast::<u8>().add(lines * LINE);
                self.write_raw(
                    offset + lines * LINE,
                    NonNull::slice_from_raw_parts(tail_start, tail),
                );
                let from = from.cast::<__m128i>().as_ptr();
                for line in 0..lines {
                    let (from, into) = (from.add(4 * line), into.add(4 * line));
                    (0..4).for_each(|part| {
                        _mm_stream_si128(into.add(part), _mm_loadu_si128(from.add(part)))
                    });
                }
                _mm_sfence();
            };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.write_raw(offset, from) };
    }

    /// Drops lines that have been read from every cache, where that helps their writer.
    ///
    /// On AMD processors it is slow to take a line back from a core in another complex, and five
    /// times faster to prefetch it from memory. Others share one cache, and would lose by this.
    #[inline(never)]
    pub fn evict(&self, range: Range<usize>) {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::__cpuid;
            static HELPS: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
                let (vendor, clflushopt) = (__cpuid(0), 1 << 23);
                vendor.ebx.to_le_bytes() == *b"Auth"
                    && vendor.eax >= 7
                    && __cpuid(7).ebx & clflushopt != 0
            });
            for offset in range.clone().step_by(LINE).take_while(|_| *HELPS) {
                let address = self.at(offset, LINE).as_ptr();
                // SAFETY: the processor has the instruction, the line is mapped, and no byte changes.
                unsafe {
                    std::arch::asm!("clflushopt [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
                };
            }
        }
        let _ = range;
    }

    /// Starts fetching a line that is about to be read.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        let address = self.base.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch changes no state and cannot fault.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
        let _ = address;
    }

    /// Starts taking a line away from the peer's cache, so that writing it later need not wait.
    #[inline(always)]
    pub fn prefetch_for_write(&self, offset: usize) {
        let address = self.base.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch changes no state and cannot fault.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        let _ = address;
    }

    /// Returns pages to the system, in both processes. They read as zeros afterwards.
    pub fn discard(&self, range: Range<usize>) -> io::Result<()> {
        let start = self.at(range.start, range.len()).as_ptr().cast();
        // SAFETY: the range is inside the mapping, where any content is valid.
        let remove = || unsafe { mm::madvise(start, range.len(), Advice::LinuxRemove) };
        // It fails on a mapping that `mlockall(MCL_CURRENT)` has locked since it was made.
        Ok(remove().or_else(|_| {
            self.unlock();
            remove()
        })?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(destination) = self.destination.take().filter(|_| *self.is_reusable.get_mut()) {
            return destination.keep(Self { destination: None, is_reusable: true.into(), ..*self });
        }
        // SAFETY: every reference into the mapping borrows from `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
