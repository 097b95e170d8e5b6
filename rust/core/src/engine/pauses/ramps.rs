//! Sums of ramps, which rise steadily up to a knee and then stay level.

use crate::ragged::Ragged;

#[derive(Clone, Copy, Default)]
pub struct Ramp {
    pub knee: f64,
    pub slope: f64,
}

impl Ramp {
    pub fn at(self, x: f64) -> f64 {
        self.slope * x.min(self.knee)
    }
}

/// For each of some owners, the sum of its ramps. A value costs one binary search.
pub struct Ramps {
    /// By owner, in order of their knees.
    ramps: Ragged<Ramp>,
    /// Parallel to the ramps: the full height of each and of its owner's earlier ones.
    height: Vec<f64>,
    /// Parallel to the ramps: the slope of each and of its owner's later ones.
    slope: Vec<f64>,
}

impl Ramps {
    pub fn of(owners: usize, ramps: impl Iterator<Item = (u32, Ramp)> + Clone) -> Self {
        let mut ramps = Ragged::grouped(owners, ramps);
        let (mut height, mut slope) = (Vec::new(), vec![0.0; ramps.values().len()]);
        for owner in 0..owners {
            let span = ramps.span(owner);
            let own = &mut ramps.values_mut()[span.clone()];
            own.sort_unstable_by(|a, b| a.knee.total_cmp(&b.knee));
            let (mut earlier, mut later) = (0.0, 0.0);
            for ramp in own.iter() {
                earlier += ramp.at(ramp.knee);
                height.push(earlier);
            }
            for (ramp, slope) in own.iter().zip(&mut slope[span]).rev() {
                later += ramp.slope;
                *slope = later;
            }
        }
        Self { ramps, height, slope }
    }

    pub fn at(&self, owner: usize, x: f64) -> f64 {
        let span = self.ramps.span(owner);
        let rising = span.start + self.ramps[owner].partition_point(|ramp| ramp.knee <= x);
        let level = if rising > span.start { self.height[rising - 1] } else { 0.0 };
        level + if rising < span.end { self.slope[rising] * x } else { 0.0 }
    }
}
