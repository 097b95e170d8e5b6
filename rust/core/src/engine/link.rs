//! What one link knows of the flows that cross it.

use super::group::Group;

/// A sum that keeps what rounding would lose, so that adding and taking away leaves no residue.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompensatedSum {
    rounded: f64,
    lost: f64,
}

impl CompensatedSum {
    pub fn add(&mut self, term: f64) {
        let rounded = self.rounded + term;
        let taken = rounded - self.rounded;
        self.lost += (self.rounded - (rounded - taken)) + (term - taken);
        self.rounded = rounded;
    }

    pub fn value(self) -> f64 {
        self.rounded + self.lost
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Crossing {
    pub flow: u32,
    pub coefficient: f64,
}

/// All that a repair reads, in two cache lines.
#[derive(Clone, Debug, Default)]
#[repr(align(128))]
pub struct Link {
    pub capacity: f64,
    /// The flows whose bottleneck this is, and their summed coefficients.
    pub group: Group,
    pub own: CompensatedSum,
    /// The flows under way on the link, whether members or guests...
    pub flows: u32,
    /// ...and their summed coefficients, roughly. It serves only to guess.
    pub total: f64,
    /// The bandwidth that guests take is this plus the excess on the link's monitor.
    pub expected: f64,
    /// A bound on the rounding error in that bandwidth, in units of the machine's precision.
    pub error_bound: f64,
    /// How many repairs there had been when the monitor was last armed.
    pub armed_at: usize,
    pub is_delicate: bool,
}
