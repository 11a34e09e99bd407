//! What the library's own code, with Rust's standard library in it, gets when it calls C.
//!
//! A program or another preloaded library may replace any function: a coroutine runtime turns a
//! sleep into a switch of stacks, and libfaketime stops the clock. So these names are defined here,
//! hidden from all others, and the linker binds every call in this library to them.

use std::alloc::{self, Layout};
use std::ffi::{c_char, c_int};
use std::ptr;

use crate::real::Address;
use crate::threads::{ending, set_stack_size};

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// Rust itself would export a function that has a C name.
macro_rules! define_hidden {
    ($($name:ident = $function:path;)*) => {$(
        std::arch::global_asm!(
            concat!(".pushsection .text.hidden.", stringify!($name), ",\"ax\",%progbits"),
            ".balign 4",
            concat!(".globl ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            concat!(".type ", stringify!($name), ",%function"),
            concat!(stringify!($name), ":"),
            jump!(),
            ".popsection",
            sym $function,
        );
    )*};
}

/// Takes and gives integers, of which Linux's 64-bit ABIs pass the first six in registers.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;

macro_rules! from_the_c_library {
    ($($plain:ident)*; $($point:ident)*) => {
        from_the_c_library!($($plain false)* $($point true)*);
    };
    ($($name:ident $is_point:literal)*) => {
        $(mod $name {
            use super::{Address, Function};

            pub static ADDRESS: Address = Address::new(concat!(stringify!($name), "\0"));

            pub unsafe extern "C-unwind" fn call(
                a: usize, b: usize, c: usize, d: usize, e: usize, f: usize,
            ) -> usize {
                // SAFETY: the caller has met that function's contract.
                let call = || unsafe { std::mem::transmute::<usize, Function>(ADDRESS.own())(a, b, c, d, e, f) };
                if $is_point { crate::wait::cancel::held_off(call) } else { call() }
            }
        })*

        define_hidden!($($name = $name::call;)*);

        /// Looks all of them up now, since that cannot be done in a signal handler.
        pub fn find_all() {
            REALPATH.find();
            $($name::ADDRESS.find();)*
        }
    };
}

from_the_c_library! {
    clock_gettime sched_yield
    lseek64 ftruncate64 flock readlink statx
    mmap64 munmap mprotect process_vm_readv
    getpid gettid getuid geteuid
    pthread_mutex_lock pthread_mutex_trylock pthread_mutex_unlock pthread_sigmask sigpending;
    // These are cancellation points.
    clock_nanosleep nanosleep pread64 pwrite64 getrandom
}

// The standard library takes a thread's records from `malloc`, whatever the global allocator is.
define_hidden! {
    malloc = allocate;
    calloc = allocate_zeroed;
    posix_memalign = allocate_aligned;
    realloc = reallocate;
    free = release;
    realpath = resolve_path;
    __cxa_thread_atexit_impl = ending::add_destructor;
    pthread_attr_setstacksize = set_stack_size;
}

/// What `malloc` promises. It is also room for the [`Layout`] that lies before each block.
const ALIGNMENT: usize = 16;
const _: () = assert!(size_of::<Layout>() <= ALIGNMENT);

fn new_block(len: usize, alignment: usize) -> Option<*mut u8> {
    let offset = alignment.max(ALIGNMENT);
    let layout = Layout::from_size_align(len.checked_add(offset)?, offset).ok()?;
    // SAFETY: the size is not zero, and the first `offset` bytes have room for the layout.
    unsafe {
        let block = ptr::NonNull::new(alloc::alloc(layout))?.add(offset);
        block.cast::<Layout>().sub(1).write(layout);
        Some(block.as_ptr())
    }
}

/// # Safety
/// The block came from [`new_block`].
unsafe fn layout_of(block: *mut u8) -> Layout {
    // SAFETY: that function has put it there.
    unsafe { block.cast::<Layout>().sub(1).read() }
}

extern "C" fn allocate(len: usize) -> *mut u8 {
    new_block(len, ALIGNMENT).unwrap_or(ptr::null_mut())
}

extern "C" fn allocate_zeroed(count: usize, size: usize) -> *mut u8 {
    let len = count.saturating_mul(size);
    // SAFETY: the block has that length.
    let clear = |block: &*mut u8| unsafe { block.write_bytes(0, len) };
    new_block(len, ALIGNMENT).inspect(clear).unwrap_or(ptr::null_mut())
}

extern "C" fn allocate_aligned(into: &mut *mut u8, alignment: usize, len: usize) -> c_int {
    let Some(block) = new_block(len, alignment) else { return libc::ENOMEM };
    *into = block;
    0
}

unsafe extern "C" fn reallocate(old: *mut u8, len: usize) -> *mut u8 {
    let new = allocate(len);
    if !new.is_null() && !old.is_null() {
        // SAFETY: the old block is live, and both hold that many bytes.
        unsafe {
            let layout = layout_of(old);
            new.copy_from_nonoverlapping(old, len.min(layout.size() - layout.align()));
            release(old);
        }
    }
    new
}

unsafe extern "C" fn release(block: *mut u8) {
    if !block.is_null() {
        // SAFETY: every block that this library frees came from `new_block`.
        unsafe {
            let layout = layout_of(block);
            alloc::dealloc(block.sub(layout.align()), layout);
        }
    }
}

static REALPATH: Address = Address::new("realpath\0");

/// Without a buffer, the C library's would give a block of its own, which [`release`] cannot free.
unsafe extern "C" fn resolve_path(path: *const c_char, buffer: *mut u8) -> *mut u8 {
    type Realpath = unsafe extern "C" fn(*const c_char, *mut u8) -> *mut u8;
    let into = if buffer.is_null() { allocate(libc::PATH_MAX as usize) } else { buffer };
    if into.is_null() {
        crate::guard::set_errno(libc::ENOMEM);
        return into;
    }
    // SAFETY: that is its signature, and the buffer has the length that it expects.
    unsafe {
        let resolved = std::mem::transmute::<usize, Realpath>(REALPATH.own())(path, into);
        if resolved.is_null() && buffer.is_null() {
            release(into);
        }
        resolved
    }
}
