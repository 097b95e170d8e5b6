//! The state that exact sharing keeps for each link.

use super::group::Group;

/// A sum that also keeps what rounding would lose, so that adding a term and subtracting it again
/// leaves no residue.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompensatedSum {
    rounded: f64,
    lost: f64,
}

impl CompensatedSum {
    pub fn add(&mut self, term: f64) {
        let rounded = self.rounded + term;
        let absorbed = rounded - self.rounded;
        self.lost += (self.rounded - (rounded - absorbed)) + (term - absorbed);
        self.rounded = rounded;
    }

    pub fn value(self) -> f64 {
        self.rounded + self.lost
    }
}

/// A flow that crosses a link.
#[derive(Clone, Copy, Debug)]
pub struct Crossing {
    pub flow: u32,
    pub coefficient: f64,
}

/// All that a repair reads about a link. It fits in two cache lines.
#[derive(Clone, Debug, Default)]
#[repr(align(128))]
pub struct LinkState {
    pub capacity: f64,
    /// The flows whose bottleneck is this link.
    pub group: Group,
    /// The summed coefficients of those members.
    pub member_load: CompensatedSum,
    /// The number of flows under way on the link, whether members or guests.
    pub flows: u32,
    /// The approximate sum of their coefficients, which is used only for guesses and error bounds.
    pub total_load: f64,
    /// The bandwidth that guests take is this plus the excess on the link's monitor.
    pub expected_guest_load: f64,
    /// A bound on the rounding error in that bandwidth, in units of the machine's precision.
    pub error_bound: f64,
    /// How many repairs there had been when the monitor was last armed.
    pub armed_at: usize,
    /// Whether the link's coefficients lie so far apart that its running sums cannot be trusted.
    pub is_ill_conditioned: bool,
}
