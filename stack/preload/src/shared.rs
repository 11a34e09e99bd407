//! Memory that forked children share.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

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

/// # Safety
/// The type is made of atomics.
pub unsafe trait Atomics {}

const VALUES_PER_PAGE: usize = 64;

type Page<T> = Shared<[T; VALUES_PER_PAGE]>;

/// Hands out shared memory during one fork.
#[derive(Default)]
pub struct Pages<T>(Option<(Arc<Page<T>>, usize)>);

impl<T: Atomics> Pages<T> {
    fn next(&mut self) -> Option<(Arc<Page<T>>, usize)> {
        self.0 = match self.0.take() {
            Some((page, index)) if index + 1 < VALUES_PER_PAGE => Some((page, index + 1)),
            // SAFETY: the trait says so.
            _ => unsafe { Page::zeroed() }.map(|page| (Arc::new(page), 0)),
        };
        self.0.clone()
    }
}

/// A value that goes into shared memory only at a fork, since most are never shared.
pub enum Shareable<T> {
    Private(T),
    Shared(Arc<Page<T>>, usize),
}

impl<T: Atomics> Shareable<T> {
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(..))
    }

    /// Makes it shared, unless it is. `copy` fills the new value, which is all zeros, from the old.
    /// False if there is no memory.
    pub fn move_to(&mut self, pages: &mut Pages<T>, copy: impl FnOnce(&T, &T)) -> bool {
        if let Self::Private(old) = self
            && let Some((page, index)) = pages.next()
        {
            copy(old, &page[index]);
            *self = Self::Shared(page, index);
        }
        self.is_shared()
    }
}

impl<T> Deref for Shareable<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Self::Private(value) => value,
            Self::Shared(page, index) => &page[*index],
        }
    }
}
