//! Finds each link's fair level for one step, by correcting all the links at once in repeated
//! passes.
//!
//! A flow's rate is the lowest level on its route. The levels are fair when no link is overfull,
//! and every link that limits a flow is full. Whatever a link still sends too much or too little
//! when the corrections stop becomes its debt or credit in the next step, so that errors do not add
//! up.

use super::active_table::RateSums;
use crate::traffic::LinkUse;

/// A link settles its credit or debt at no more than this share of its bandwidth.
const MAX_REPAID: f64 = 0.05;
/// The share of its damping that a link drops with each correction that points the same way as the
/// last.
const DAMPING_DECAY: f64 = 0.6;
/// Each overshoot slows that decay by this much. Otherwise links in a row could oscillate against
/// each other for ever.
const SLOWDOWN_PER_OVERSHOOT: f64 = 0.3;
/// The least weight that the error of an overfull link has in a `Residual`.
const MIN_WEIGHT_IF_OVERFULL: f64 = 0.3;

#[derive(Clone, Copy, Default)]
struct SteppedLink {
    sums: RateSums,
    /// Whether it carries a tracked flow.
    carries_tracked: bool,
    /// Whether it limits the rate of a tracked flow.
    limits_tracked: bool,
    /// The bytes that it has sent too few in earlier steps. A debt is negative.
    credit: f64,
    /// The bandwidth that it had to spare at the last correction in this step.
    was_spare: f64,
    /// At 1, a correction assumes that all the link's flows follow its level. At 0, it assumes that
    /// only the flows that the link limits do, which makes the correction larger.
    damping: f64,
    /// How often its corrections have changed direction in this step.
    overshoots: f64,
}

/// How far the levels were from fair on the worst link.
#[derive(Clone, Copy, Default)]
pub struct Residual {
    /// The error as a share of the link's bandwidth.
    pub load: f64,
    /// The error as a share of a tracked flow's rate. That is far larger if the flow gets only what
    /// others leave.
    pub tracked_rate: f64,
}

pub struct LinkLevels {
    /// The level of each link. It is infinite for an idle link.
    pub by_link: Vec<f64>,
    capacity: Vec<f64>,
    links: Vec<SteppedLink>,
    /// The links that carry traffic in this pass.
    busy: Vec<u32>,
    /// The links that carried traffic in the previous pass.
    were_busy: Vec<u32>,
}

impl LinkLevels {
    pub fn new(capacity: Vec<f64>) -> Self {
        let by_link = vec![f64::INFINITY; capacity.len()];
        let links = vec![SteppedLink::default(); capacity.len()];
        Self { by_link, capacity, links, busy: Vec::new(), were_busy: Vec::new() }
    }

    /// Lowers a link's level to make room for new flows with these summed coefficients. Its credit
    /// or debt shrinks in proportion, so the new flows inherit little of it.
    pub fn admit(&mut self, link: u32, coefficient: f64) {
        let level = &mut self.by_link[link as usize];
        let kept = 1.0 / (1.0 + *level * coefficient / self.capacity[link as usize]);
        *level = 1.0 / (1.0 / *level + coefficient / self.capacity[link as usize]);
        self.links[link as usize].credit *= kept;
    }

    pub fn start_pass(&mut self) {
        std::mem::swap(&mut self.busy, &mut self.were_busy);
        self.busy.clear();
        for &link in &self.were_busy {
            let link = &mut self.links[link as usize];
            link.sums = RateSums::default();
            link.carries_tracked = false;
            link.limits_tracked = false;
        }
    }

    /// Adds what the flows of a leg take to the leg's links. `level` is the lowest level among
    /// those links.
    #[inline]
    pub fn add(&mut self, uses: &[LinkUse], level: f64, sums: RateSums, is_tracked: bool) {
        for &(number, coefficient) in uses {
            let link = &mut self.links[number as usize];
            if link.sums.fastest == 0.0 {
                self.busy.push(number);
            }
            let limited = if self.by_link[number as usize] == level { sums.limited } else { 0.0 };
            link.sums.load += coefficient * sums.load;
            link.sums.limited += coefficient * limited;
            link.sums.fastest = link.sums.fastest.max(sums.fastest);
            link.carries_tracked |= is_tracked;
            link.limits_tracked |= is_tracked && limited > 0.0;
        }
    }

    /// Resets every link, once all flows are gone.
    pub fn forget(&mut self) {
        self.start_pass();
        self.forget_idle_links();
    }

    fn forget_idle_links(&mut self) {
        for link in self.were_busy.iter().map(|&link| link as usize) {
            if self.links[link].sums.fastest == 0.0 {
                self.by_link[link] = f64::INFINITY;
                self.links[link] = SteppedLink::default();
            }
        }
    }

    /// Ends a pass by correcting every level. `length` is the length of the step, in seconds.
    pub fn correct(&mut self, length: f64) -> Residual {
        self.forget_idle_links();
        let mut worst = Residual::default();
        for number in self.busy.iter().map(|&link| link as usize) {
            let link = &mut self.links[number];
            let level = &mut self.by_link[number];
            let max_repaid = MAX_REPAID * self.capacity[number];
            let available =
                self.capacity[number] + (link.credit / length).clamp(-max_repaid, max_repaid);
            let RateSums { load, limited, .. } = link.sums;
            let error =
                if limited > 0.0 || load > available { (available - load).abs() } else { 0.0 };
            // A link that limits few of its flows is slow to settle, and matters only to those few,
            // so its error counts less.
            let weight = (limited * *level / load).min(1.0).sqrt();
            let weight = if load > available { weight.max(MIN_WEIGHT_IF_OVERFULL) } else { weight };
            worst.load = worst.load.max(error / available * weight);
            if link.limits_tracked {
                worst.tracked_rate = worst.tracked_rate.max(error / (limited * *level));
            }
            *level = link.next_level(*level, available);
        }
        worst
    }

    /// Records as credit or debt what the last pass sent too little or too much, now that the step
    /// has been played.
    pub fn end_step(&mut self, length: f64) {
        for number in self.busy.iter().map(|&link| link as usize) {
            let link = &mut self.links[number];
            let unsent = link.credit + (self.capacity[number] - link.sums.load) * length;
            link.credit = if link.sums.limited > 0.0 { unsent } else { unsent.min(0.0) };
            link.was_spare = 0.0;
            link.overshoots = 0.0;
        }
    }
}

impl SteppedLink {
    /// Returns the corrected level, given the bandwidth that is `available`.
    ///
    /// An undamped correction is right if only this link is off. But if many are, as when a tenth
    /// of all flows have ended, each would hand out the same spare bandwidth to its own few flows.
    fn next_level(&mut self, level: f64, available: f64) -> f64 {
        let RateSums { load, limited, fastest } = self.sums;
        let spare = available - load;
        // A link that limits no flow gets the level at which it would be full, which also tells
        // when its flows end if they all do so within the step. But a tracked flow must find its
        // exact rate, so its links keep their damping state while they take turns to limit it.
        if limited == 0.0 && !self.carries_tracked {
            self.was_spare = 0.0;
            return fastest * (available / load);
        }
        let level = if limited == 0.0 { fastest } else { level };
        let agreement = std::mem::replace(&mut self.was_spare, spare) * spare;
        if agreement < 0.0 {
            self.overshoots += 1.0;
        }
        let decay = DAMPING_DECAY / (1.0 + SLOWDOWN_PER_OVERSHOOT * self.overshoots);
        self.damping = if agreement > 0.0 { self.damping * (1.0 - decay) } else { 1.0 };
        let following_flows = limited + self.damping * (load / level - limited);
        (level + spare / following_flows).max(level * (available / load).min(1.0) / 2.0)
    }
}
