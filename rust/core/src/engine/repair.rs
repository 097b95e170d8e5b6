//! Makes one dirty link fair again.
//!
//! A repair finds the link's fair level, gives its group that rate and takes in every faster
//! guest, which may make further links dirty. In any order this ends: no repair sets a level below the
//! lowest true one, so the link that has that level is soon right for good, and then the next.

use std::hint::black_box;

use super::group::Group;
use super::level::{Guest, fair_level};
use super::link::{CompensatedSum, Crossing, Link};
use super::sharing::Sharing;

/// Rates this close, relatively, are the same rate.
const TIE: f64 = 1e-13;
/// A monitor is made afresh when its error bound passes this multiple of the bandwidth left to members.
const MAX_ERROR_BOUND: f64 = 2e4;
/// So many terms can be added plainly before their rounding counts.
const SHORT_SUM: usize = 64;
/// Smaller groups are walked member by member.
const FEWEST_FOR_A_FOOTPRINT: usize = 8;

impl Sharing<'_> {
    pub(super) fn repair(&mut self, link: usize) {
        self.repairs += 1;
        self.work += 16;
        let tie = self.tie();
        self.guests.clear();
        let level = match self.gauged_level(link) {
            Some(level) if self.monitors.by_link[link].fastest <= level * (1.0 + tie) => level,
            _ => self.survey(link, tie),
        };
        let rate = self.monitors.rates[link];
        if self.links[link].group.members.is_empty() && self.guests.is_empty() {
            self.monitors.rates[link] = 0.0;
        } else if (level - rate).abs() > tie * rate {
            self.set_rate(link, level);
        }
        if !self.guests.is_empty() {
            self.take_in_guests(link as u32, level.max(self.monitors.rates[link]) * (1.0 + tie));
        }
        self.arm(link, tie);
    }

    /// Should rounding ever make links dirty each other in a circle, ties widen until it stops.
    fn tie(&self) -> f64 {
        let (repairs, patience) = (self.repairs - self.fair_at, 256 * self.links.len());
        if repairs < patience {
            TIE
        } else {
            (TIE * 2.0_f64.powi((repairs / patience) as i32)).min(0.5)
        }
    }

    /// The level that fills the link if no guest is slowed, where the monitor can be trusted.
    fn gauged_level(&mut self, link: usize) -> Option<f64> {
        let (taken, fastest) = (self.taken(link), self.monitors.by_link[link].fastest);
        let link = &mut self.links[link];
        let spare = link.capacity - taken;
        // No sum that the monitor has held since it was armed was much larger than this.
        link.error_bound += link.total * fastest;
        if link.expected == 0.0 {
            // It held all that guests take, and any repair may have added to it.
            link.error_bound += taken.abs() * (self.repairs - link.armed_at) as f64;
        }
        if link.is_delicate {
            None
        } else if link.group.members.is_empty() {
            let has_room = spare >= -TIE * link.capacity;
            (has_room && link.error_bound < MAX_ERROR_BOUND * link.capacity)
                .then_some(f64::INFINITY)
        } else {
            (link.error_bound < MAX_ERROR_BOUND * spare).then(|| spare / link.own.value())
        }
    }

    /// The link's fair level, from its flows. Leaves in `guests` those that are too fast, and
    /// sets the monitor afresh.
    fn survey(&mut self, link: usize, tie: f64) -> f64 {
        let floor = if self.links[link].is_delicate {
            self.links[link].own = self.members_load(link);
            0.0
        } else {
            self.likely_floor(link)
        };
        self.survey_above(link, floor, tie)
    }

    /// Guests no faster than `floor` are only summed. If it proves too high, all are looked at.
    fn survey_above(&mut self, link: usize, floor: f64, tie: f64) -> f64 {
        let (mut taken, mut fastest) = self.sift_guests(link, floor);
        let Link { capacity, own, expected, error_bound, .. } = &mut self.links[link];
        let level = fair_level(*capacity - taken.value(), own.value(), tie, &mut self.guests);
        if level < fastest {
            return self.survey_above(link, 0.0, tie);
        }
        self.guests.retain(|guest| {
            taken.add(guest.coefficient * guest.rate);
            let is_too_fast = guest.rate > level * (1.0 + tie);
            fastest = if is_too_fast { fastest } else { fastest.max(guest.rate) };
            is_too_fast
        });
        let monitor = &mut self.monitors.by_link[link];
        (*expected, monitor.excess, monitor.fastest) = (taken.value(), 0.0, fastest);
        // The guests that are too fast are about to be subtracted again, and may dwarf the rest.
        *error_bound = *expected;
        level
    }

    /// The level is no lower than an even share, nor than what the guests leave.
    fn likely_floor(&self, link: usize) -> f64 {
        let Link { capacity, own, total, .. } = self.links[link];
        let left =
            if own.value() > 0.0 { (capacity - self.taken(link)) / own.value() } else { 0.0 };
        (capacity / total).max(left).max(0.0) * (1.0 - 1e-9)
    }

    fn members_load(&self, link: usize) -> CompensatedSum {
        let mut load = CompensatedSum::default();
        let is_member = |crossing: &&Crossing| self.home[crossing.flow as usize] as usize == link;
        self.crossings[link].iter().filter(is_member).for_each(|own| load.add(own.coefficient));
        load
    }

    /// Lists the guests faster than `floor`. Returns what the others take, and their top rate.
    fn sift_guests(&mut self, link: usize, floor: f64) -> (CompensatedSum, f64) {
        let (rates, crossings) = (&mut self.monitors.rates[..], &self.crossings[link]);
        self.work += crossings.len();
        self.guests.clear();
        // At a rate of zero the members drop out of the sums, with no branch to mispredict.
        let members_rate = std::mem::take(&mut rates[link]);
        let (mut taken, mut fastest) = (CompensatedSum::default(), 0.0);
        let home = &self.home[..];
        for batch in crossings.chunks(SHORT_SUM) {
            let mut sum = 0.0;
            for &Crossing { flow, coefficient } in batch {
                let rate = rates[home[flow as usize] as usize];
                if rate > floor {
                    self.guests.push(Guest { flow, rate, coefficient });
                } else {
                    sum += coefficient * rate;
                    fastest = if rate > fastest { rate } else { fastest };
                }
            }
            taken.add(sum);
        }
        rates[link] = members_rate;
        (taken, fastest)
    }

    /// Changes the rate of a link's group, and tells every link on which its members are guests.
    fn set_rate(&mut self, link: usize, rate: f64) {
        let old = std::mem::replace(&mut self.monitors.rates[link], rate);
        self.links[link].group.advance(old, self.now);
        let Group { members, footprint, .. } = &mut self.links[link].group;
        let change = rate - old;
        if members.len() >= FEWEST_FOR_A_FOOTPRINT {
            let footprint = footprint.get_or_insert_default();
            let loads = footprint.loads(link as u32, members, self.routes, &mut self.scratch);
            self.monitors.record_loads(loads, change, rate);
            self.work += loads.len();
            return;
        }
        // Undoing what the members' own link records is quicker than leaving it out.
        let before = self.monitors.by_link[link];
        for member in members.entries() {
            let hops = self.routes.hops(member.item as usize);
            let changes = hops.iter().map(|hop| (hop.link, hop.coefficient * change));
            self.monitors.record_all(changes, rate);
            self.work += hops.len();
        }
        self.monitors.by_link[link] = before;
    }

    fn take_in_guests(&mut self, link: u32, too_fast: f64) {
        // Reading all their routes first lets the cache misses overlap.
        let first_link = |guest: &Guest| self.routes.hops(guest.flow as usize)[0].link;
        black_box(self.guests.iter().map(first_link).max());
        for place in 0..self.guests.len() {
            let Guest { flow, rate, .. } = self.guests[place];
            if rate > too_fast {
                self.take_in(flow, link);
            } else {
                self.monitors.record(link, 0.0, rate);
            }
        }
    }

    /// Makes a guest of `link` its member.
    fn take_in(&mut self, flow: u32, link: u32) {
        let from = self.home[flow as usize];
        let (old, rate) = (self.monitors.rates[from as usize], self.monitors.rates[link as usize]);
        let bytes_left = self.leave(flow);
        self.join(flow, link, bytes_left);
        for hop in self.routes.hops(flow as usize) {
            if hop.link == link {
                self.links[link as usize].own.add(hop.coefficient);
                self.monitors.record(link, -hop.coefficient * old, 0.0);
            } else if hop.link == from {
                self.links[from as usize].own.add(-hop.coefficient);
                self.monitors.record(from, hop.coefficient * rate, rate);
            } else {
                self.monitors.record(hop.link, hop.coefficient * (rate - old), rate);
            }
        }
    }

    /// Sets the bounds within which whatever guests do leaves the link as good as fair.
    pub(super) fn arm(&mut self, link: usize, tie: f64) {
        let (taken, rate) = (self.taken(link), self.monitors.rates[link]);
        let (monitor, link) = (&mut self.monitors.by_link[link], &mut self.links[link]);
        let used = link.own.value() * rate;
        link.expected = if rate > 0.0 { link.capacity - used } else { 0.0 };
        (monitor.excess, link.armed_at) = (taken - link.expected, self.repairs);
        if link.is_delicate {
            // No excess is within a negative leeway: every change marks it dirty.
            monitor.arm(-1.0, 0.0);
        } else if rate > 0.0 {
            monitor.arm(used * tie, rate * (1.0 + tie));
        } else {
            monitor.arm(link.capacity * (1.0 + TIE), f64::INFINITY);
        }
    }
}
