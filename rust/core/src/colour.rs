//! Colours, for finding items that are alike by colour refinement.
//!
//! A colour is a 64-bit hash of all that is known about an item, so items with equal colours count
//! as alike. The colour of a multiset is the sum of its members' colours, which does not depend on
//! their order.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ragged::Ragged;

pub type Colour = u64;

/// Combines two colours with the finalizer of SplitMix64. Their order matters.
pub fn mix(a: Colour, b: Colour) -> Colour {
    let mut z = a.wrapping_mul(0xD6E8_FEB8_6659_FD93).rotate_left(29) ^ b;
    z = z.wrapping_add(0x9E37_79B9_7F4A_7C15);
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Combines a sequence of colours. Their order matters.
pub fn mix_all(colours: impl IntoIterator<Item = Colour>) -> Colour {
    colours.into_iter().fold(1, mix)
}

/// Adds a member to the colour of a multiset.
pub fn add(multiset: &mut Colour, member: Colour) {
    *multiset = multiset.wrapping_add(member);
}

/// Returns the colour of a float, rounded to 42 bits so that sums taken in different orders agree.
pub fn of_number(number: f64) -> Colour {
    number.to_bits().wrapping_add(1 << 9) >> 10
}

pub fn count_distinct(colours: &[Colour]) -> usize {
    let mut seen = FxHashSet::default();
    for run in colours.chunk_by(PartialEq::eq) {
        seen.insert(run[0]);
    }
    seen.len()
}

/// Items sorted into classes, which are numbered in order of their first members.
#[derive(Default)]
pub struct Classes {
    /// By item: its class.
    pub class_of: Vec<u32>,
    /// By class: its first item.
    pub first: Vec<u32>,
    /// By class: how many items it has.
    pub size: Vec<u32>,
}

impl Classes {
    /// Puts items of equal colour in one class.
    pub fn of(colours: impl IntoIterator<Item = Colour>) -> Self {
        let mut classes = Self::default();
        let mut numbers = FxHashMap::default();
        let mut last = None;
        for (item, colour) in (0..).zip(colours) {
            // Consecutive items mostly have the same colour, which saves a look-up.
            let class = match last {
                Some((previous, class)) if previous == colour => class,
                _ => *numbers.entry(colour).or_insert_with(|| {
                    classes.first.push(item);
                    classes.size.push(0);
                    classes.first.len() as u32 - 1
                }),
            };
            last = Some((colour, class));
            classes.class_of.push(class);
            classes.size[class as usize] += 1;
        }
        classes
    }

    /// Puts each item in a separate class.
    pub fn singletons(items: usize) -> Self {
        let identity: Vec<u32> = (0..items as u32).collect();
        Self { class_of: identity.clone(), first: identity, size: vec![1; items] }
    }

    /// Returns the items of each class.
    pub fn members(&self) -> Ragged<u32> {
        Ragged::grouped(self.first.len(), self.class_of.iter().copied().zip(0..u32::MAX))
    }
}
