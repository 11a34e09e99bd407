use std::fmt;

/// A message sequence number. Numbers wrap, so they have distances but no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MSeq(pub u32);

impl MSeq {
    /// The number after this one.
    #[inline]
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// The steps forward from `earlier` to this number.
    #[inline]
    pub fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}

impl fmt::Display for MSeq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
