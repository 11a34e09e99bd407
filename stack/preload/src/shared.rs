//! Memory that forked children share.

use std::ops::Deref;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

pub struct Shared<T>(NonNull<T>);

// SAFETY: it gives only shared references to `T`.
unsafe impl<T: Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// # Safety
    /// `T` is made of atomics.
    pub unsafe fn zeroed() -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping aliases nothing.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), size_of::<T>(), access, MapFlags::SHARED)
        };
        NonNull::new(start.ok()?.cast()).map(Self)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it is mapped until `self` is dropped, and atomics are valid in any state.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: every reference into it borrows from `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
