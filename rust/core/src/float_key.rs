//! Floats as keys of heaps, sorted sets and hash maps.

/// A float that is not negative, kept as its bits. Such floats sort as their bits do, so comparing
/// two keys is one integer comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FloatKey(u64);

impl FloatKey {
    /// A negative `value`, including −0, would sort after all others.
    #[inline]
    pub fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    #[inline]
    pub fn value(self) -> f64 {
        f64::from_bits(self.0)
    }
}
