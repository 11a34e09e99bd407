//! The library's own memory. The program's `malloc` may be interrupted, hooked or exhausted.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard};
use std::{mem, ptr};

use dlmalloc::{Allocator, Dlmalloc};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::guard::{self, lock};

/// A block of this size has a mapping to itself, so that freeing it gives the memory back.
const LARGE: usize = 256 << 10;
/// Every mapping is aligned to this.
const SMALLEST_PAGE: usize = 4096;
/// A multiple of every page size.
const GRANULE: usize = 64 << 10;
const RESERVE_LEN: usize = 1 << 20;
/// What a few connections need at once to hand their unread bytes back.
const LARGE_RESERVE_LEN: usize = 12 << 20;

#[global_allocator]
static HEAP: Heap = Heap;

static POOLS: Mutex<Pools> = Mutex::new(Pools {
    ordinary: Dlmalloc::new_with_allocator(Source::Kernel),
    reserve: Dlmalloc::new_with_allocator(Source::Reserve { is_taken: Cell::new(false) }),
    large_reserve: Dlmalloc::new_with_allocator(Source::LargeReserve {
        is_taken: Cell::new(false),
    }),
});

/// Serves when the kernel refuses more. Until then it is untouched, and takes no memory.
static RESERVE: Reserve = Reserve(UnsafeCell::new([0; RESERVE_LEN]));
/// The same for large blocks, once [`reserve_for_large_blocks`] has mapped it.
static LARGE_RESERVE: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static WAS_REFUSED: AtomicBool = AtomicBool::new(false);

#[repr(align(16))]
struct Reserve(UnsafeCell<[u8; RESERVE_LEN]>);

// SAFETY: only its pool hands it out, under the lock.
unsafe impl Sync for Reserve {}

impl Reserve {
    fn contains(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.0.get().addr()) < RESERVE_LEN
    }
}

pub struct Pools {
    ordinary: Dlmalloc<Source>,
    reserve: Dlmalloc<Source>,
    large_reserve: Dlmalloc<Source>,
}

/// Keeps other threads out during a fork. The caller allocates and frees nothing meanwhile.
pub fn hold() -> MutexGuard<'static, Pools> {
    lock(&POOLS)
}

fn programs_function(name: &CStr) -> *mut c_void {
    // SAFETY: the name ends with a NUL.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Has the program's allocator register its fork hooks, which it does when it is first used.
pub fn prime_programs_allocator() {
    // SAFETY: every process has both functions, with these signatures.
    unsafe {
        let malloc: unsafe extern "C" fn(usize) -> *mut u8 =
            mem::transmute(programs_function(c"malloc"));
        let free: unsafe extern "C" fn(*mut u8) = mem::transmute(programs_function(c"free"));
        free(malloc(1));
    }
}

/// Whether `function` was loaded from the same file as the program's `malloc`.
pub fn is_of_programs_allocator(function: *const c_void) -> bool {
    // SAFETY: `dladdr` takes any address, and fills in plain data.
    let file_of = |address| unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(address, &mut found);
        found.dli_fbase
    };
    file_of(function) == file_of(programs_function(c"malloc"))
}

/// True while the kernel refuses memory. The library then lives on its reserve, and should take on
/// nothing new.
pub fn is_short() -> bool {
    WAS_REFUSED.load(Relaxed) && {
        let probe = map(RESERVE_LEN);
        // SAFETY: nothing else knows of the mapping.
        let has_room = !probe.is_null() && unsafe { unmap(probe, RESERVE_LEN) };
        WAS_REFUSED.store(!has_room, Relaxed);
        !has_room
    }
}

/// Makes sure of room for large blocks after the program has used up its address space.
pub fn reserve_for_large_blocks() -> bool {
    let _pools = lock(&POOLS);
    let (len, access) = (LARGE_RESERVE_LEN, MprotectFlags::READ | MprotectFlags::WRITE);
    // SAFETY: the kernel chooses the place, and nothing else knows of the mapping yet.
    let map_unlocked = || unsafe {
        // After `mlockall`, accessible pages would be made resident at once.
        let start =
            mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE)?;
        let _ = mm::munlock(start, len);
        mm::mprotect(start, len, access).inspect_err(|_| _ = mm::munmap(start, len))?;
        LARGE_RESERVE.store(start.cast(), Relaxed);
        rustix::io::Result::Ok(())
    };
    !LARGE_RESERVE.load(Relaxed).is_null() || map_unlocked().is_ok()
}

fn is_in_large_reserve(block: *mut u8) -> bool {
    let start = LARGE_RESERVE.load(Relaxed);
    !start.is_null() && block.addr().wrapping_sub(start.addr()) < LARGE_RESERVE_LEN
}

fn is_in_a_reserve(block: *mut u8) -> bool {
    RESERVE.contains(block) || is_in_large_reserve(block)
}

/// Null if the kernel refuses.
fn map(len: usize) -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the place.
    let mapped = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
    mapped.inspect_err(|_| WAS_REFUSED.store(true, Relaxed)).unwrap_or(ptr::null_mut()).cast()
}

/// # Safety
/// The range came from [`map`], and is no longer used.
unsafe fn unmap(start: *mut u8, len: usize) -> bool {
    // SAFETY: the caller answers for that.
    unsafe { mm::munmap(start.cast(), len) }.is_ok()
}

enum Source {
    Kernel,
    Reserve { is_taken: Cell<bool> },
    LargeReserve { is_taken: Cell<bool> },
}

// SAFETY: each range is fresh, zeroed, and handed out once.
unsafe impl Allocator for Source {
    fn alloc(&self, len: usize) -> (*mut u8, usize, u32) {
        match self {
            Self::Kernel => (map(len), len, 0),
            Self::Reserve { is_taken } if len <= RESERVE_LEN && !is_taken.replace(true) => {
                (RESERVE.0.get().cast(), RESERVE_LEN, 0)
            }
            Self::LargeReserve { is_taken }
                if len <= LARGE_RESERVE_LEN
                    && !LARGE_RESERVE.load(Relaxed).is_null()
                    && !is_taken.replace(true) =>
            {
                (LARGE_RESERVE.load(Relaxed), LARGE_RESERVE_LEN, 0)
            }
            _ => (ptr::null_mut(), 0, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, len: usize, kept: usize) -> bool {
        self.free(start.wrapping_add(kept), len - kept)
    }

    fn free(&self, start: *mut u8, len: usize) -> bool {
        // SAFETY: the pool gives back only what it has got from `alloc`, and has emptied.
        matches!(self, Self::Kernel) && unsafe { unmap(start, len) }
    }

    fn can_release_part(&self, _: u32) -> bool {
        matches!(self, Self::Kernel)
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        GRANULE
    }
}

/// A signal handler that came while the lock is held could need it, so this is inside the library.
fn with_pools(work: impl FnOnce(&mut Pools)) {
    guard::within(|| work(&mut lock(&POOLS)));
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= SMALLEST_PAGE
}

struct Heap;

// SAFETY: a block's address and layout tell which source it came from.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        let mut block = if is_large(layout) { map(size) } else { ptr::null_mut() };
        if block.is_null() {
            // SAFETY: the layout is valid.
            with_pools(|pools| unsafe {
                let pool =
                    if is_large(layout) { &mut pools.large_reserve } else { &mut pools.ordinary };
                block = pool.malloc(size, align);
                if block.is_null() {
                    block = pools.reserve.malloc(size, align);
                }
            });
        }
        block
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same, and the block has that size.
        unsafe {
            let block = self.alloc(layout);
            if is_in_a_reserve(block) || !(is_large(layout) || block.is_null()) {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let (size, align) = (layout.size(), layout.align());
        // SAFETY: the block goes back to where it came from.
        unsafe {
            if RESERVE.contains(block) {
                with_pools(|pools| pools.reserve.free(block, size, align));
            } else if is_in_large_reserve(block) {
                with_pools(|pools| pools.large_reserve.free(block, size, align));
            } else if is_large(layout) {
                unmap(block, size);
            } else {
                with_pools(|pools| pools.ordinary.free(block, size, align));
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller gives a valid size and a live block, which is freed only once copied.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            if is_large(old)
                && is_large(new)
                && !is_in_a_reserve(block)
                && let Ok(moved) = mm::mremap(block.cast(), old.size(), size, MremapFlags::MAYMOVE)
            {
                return moved.cast();
            }
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(old.size()));
                self.dealloc(block, old);
            }
            moved
        }
    }
}
