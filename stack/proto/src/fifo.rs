use std::ops::{Deref, DerefMut};

use crate::MAX_ADVERTS;

/// A short queue with no pointers. Equal contents compare equal, so states can be hashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fifo<T> {
    len: usize,
    items: [T; MAX_ADVERTS],
}

impl<T: Copy + Default> Fifo<T> {
    /// The caller has checked that there is room.
    pub fn push(&mut self, item: T) {
        self.items[self.len] = item;
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        let oldest = *self.first()?;
        self.items[0] = T::default();
        self.items.rotate_left(1);
        self.len -= 1;
        Some(oldest)
    }

    /// Empties the queue, and returns how long it was.
    pub fn clear(&mut self) -> usize {
        std::mem::take(self).len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.len]
    }
}

impl<T> DerefMut for Fifo<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.len]
    }
}
