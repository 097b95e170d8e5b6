//! Finds each link's fair level for one step, by correcting all links at once, again and again.
//!
//! A flow's rate is the lowest level on its route. The levels are fair when no link is overfull,
//! and each link that sets a flow's rate is full. What a link still sends too much or too little
//! when the corrections stop is its debt or credit in the next step, so that errors do not add up.

use super::moving::Usage;

/// A link settles its credit at no more than this share of its bandwidth.
const MOST_REPAID: f64 = 0.05;
/// The share of its caution that a link drops while its corrections point one way. Each overshoot
/// makes it slower to do so, or links in a row could swing against each other for ever.
const BOLDNESS: f64 = 0.6;
const CARE_AN_OVERSHOOT: f64 = 0.3;
const LEAST_WEIGHT_IF_OVERFULL: f64 = 0.3;

#[derive(Clone, Copy, Default)]
struct Link {
    usage: Usage,
    /// Whether it carries a watched flow, and whether it sets the rate of one.
    carries_watched: bool,
    holds_watched: bool,
    credit: f64,
    /// The bandwidth that it had to spare at the last correction in this step.
    was_spare: f64,
    /// At 1 a correction expects all its flows to follow, and at 0 only those whose rate it sets.
    caution: f64,
    /// How often its corrections have changed direction in this step.
    overshoots: f64,
}

/// How far the levels were from fair, on the worst link.
#[derive(Clone, Copy, Default)]
pub struct Misfit {
    /// As a share of its bandwidth.
    pub load: f64,
    /// As a share of a watched flow's rate. That is far more if the flow lives on what others leave.
    pub watched_rate: f64,
}

pub struct Levels {
    pub by_link: Vec<f64>,
    capacity: Vec<f64>,
    links: Vec<Link>,
    /// The links that carry anything, and those that did in the pass before.
    busy: Vec<u32>,
    were_busy: Vec<u32>,
}

impl Levels {
    pub fn new(capacity: Vec<f64>) -> Self {
        let (by_link, links) =
            (vec![f64::INFINITY; capacity.len()], vec![Link::default(); capacity.len()]);
        Self { by_link, capacity, links, busy: Vec::new(), were_busy: Vec::new() }
    }

    /// Makes room for new flows with these summed coefficients. They inherit little debt.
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
            (link.usage, link.carries_watched, link.holds_watched) = Default::default();
        }
    }

    /// Adds what the flows of a leg take, if the lowest level on that leg is `level`.
    #[inline]
    pub fn add(&mut self, uses: &[(u32, f64)], level: f64, usage: Usage, is_watched: bool) {
        for &(number, coefficient) in uses {
            let link = &mut self.links[number as usize];
            if link.usage.fastest == 0.0 {
                self.busy.push(number);
            }
            let held = if self.by_link[number as usize] == level { usage.held } else { 0.0 };
            link.usage.load += coefficient * usage.load;
            link.usage.held += coefficient * held;
            link.usage.fastest = link.usage.fastest.max(usage.fastest);
            link.carries_watched |= is_watched;
            link.holds_watched |= is_watched && held > 0.0;
        }
    }

    /// All flows are gone.
    pub fn forget(&mut self) {
        self.start_pass();
        self.forget_idle_links();
    }

    fn forget_idle_links(&mut self) {
        for link in self.were_busy.iter().map(|&link| link as usize) {
            if self.links[link].usage.fastest == 0.0 {
                (self.by_link[link], self.links[link]) = (f64::INFINITY, Link::default());
            }
        }
    }

    /// Ends a pass over a step of this length.
    pub fn correct(&mut self, length: f64) -> Misfit {
        self.forget_idle_links();
        let mut worst = Misfit::default();
        for number in self.busy.iter().map(|&link| link as usize) {
            let (link, level) = (&mut self.links[number], &mut self.by_link[number]);
            let most_repaid = MOST_REPAID * self.capacity[number];
            let room =
                self.capacity[number] + (link.credit / length).clamp(-most_repaid, most_repaid);
            let Usage { load, held, .. } = link.usage;
            let off = if held > 0.0 || load > room { (room - load).abs() } else { 0.0 };
            // A link that holds few of its flows is slow to settle, and matters to those few.
            let weight = (held * *level / load).min(1.0).sqrt();
            let weight = if load > room { weight.max(LEAST_WEIGHT_IF_OVERFULL) } else { weight };
            worst.load = worst.load.max(off / room * weight);
            if link.holds_watched {
                worst.watched_rate = worst.watched_rate.max(off / (held * *level));
            }
            *level = link.next_level(*level, room);
        }
        worst
    }

    /// Books what the last pass sent too little or too much, now that it has been played.
    pub fn end_step(&mut self, length: f64) {
        for number in self.busy.iter().map(|&link| link as usize) {
            let link = &mut self.links[number];
            let unsent = link.credit + (self.capacity[number] - link.usage.load) * length;
            link.credit = if link.usage.held > 0.0 { unsent } else { unsent.min(0.0) };
            (link.was_spare, link.overshoots) = (0.0, 0.0);
        }
    }
}

impl Link {
    /// A bold correction is right if only this link is off. But if many are, as when a tenth of all
    /// flows have ended, then each would hand out the same spare bandwidth to its own few flows.
    fn next_level(&mut self, level: f64, room: f64) -> f64 {
        let Usage { load, held, fastest } = self.usage;
        let spare = room - load;
        // At this level a link whose flows all end within the step also tells when they do. But a
        // watched flow must find its rate, so its links stay bold while they take turns to hold it.
        if held == 0.0 && !self.carries_watched {
            self.was_spare = 0.0;
            return fastest * (room / load);
        }
        let level = if held == 0.0 { fastest } else { level };
        let agreement = std::mem::replace(&mut self.was_spare, spare) * spare;
        self.overshoots += f64::from(agreement < 0.0);
        let boldness = BOLDNESS / (1.0 + CARE_AN_OVERSHOOT * self.overshoots);
        self.caution = if agreement > 0.0 { self.caution * (1.0 - boldness) } else { 1.0 };
        let following = held + self.caution * (load / level - held);
        (level + spare / following).max(level * (room / load).min(1.0) / 2.0)
    }
}
