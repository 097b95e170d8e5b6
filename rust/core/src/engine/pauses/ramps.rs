//! Sums of ramps. A ramp is a function that rises steadily from zero up to a knee, and then stays
//! level.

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

/// Several functions that are each a sum of ramps. Evaluating one costs a single binary search.
pub struct RampSums {
    /// The ramps of each sum, in order of their knees.
    ramps: Ragged<Ramp>,
    /// Parallel to the ramps: the full height of each ramp and of all earlier ramps in its sum.
    height: Vec<f64>,
    /// Parallel to the ramps: the slope of each ramp and of all later ramps in its sum.
    slope: Vec<f64>,
}

impl RampSums {
    /// Builds `sums` functions from ramps that are each given with the index of their sum.
    pub fn of(sums: usize, ramps: impl Iterator<Item = (u32, Ramp)> + Clone) -> Self {
        let mut ramps = Ragged::grouped(sums, ramps);
        let mut height = Vec::new();
        let mut slope = vec![0.0; ramps.values().len()];
        for sum in 0..sums {
            let span = ramps.span(sum);
            let row = &mut ramps.values_mut()[span.clone()];
            row.sort_unstable_by(|a, b| a.knee.total_cmp(&b.knee));
            let mut earlier = 0.0;
            let mut later = 0.0;
            for ramp in row.iter() {
                earlier += ramp.at(ramp.knee);
                height.push(earlier);
            }
            for (ramp, slope) in row.iter().zip(&mut slope[span]).rev() {
                later += ramp.slope;
                *slope = later;
            }
        }
        Self { ramps, height, slope }
    }

    /// Evaluates one of the sums at `x`.
    pub fn at(&self, sum: usize, x: f64) -> f64 {
        let span = self.ramps.span(sum);
        let rising = span.start + self.ramps[sum].partition_point(|ramp| ramp.knee <= x);
        let level = if rising > span.start { self.height[rising - 1] } else { 0.0 };
        level + if rising < span.end { self.slope[rising] * x } else { 0.0 }
    }
}
