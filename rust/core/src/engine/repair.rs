//! Makes one dirty link fair again.
//!
//! A repair finds the link's fair level, gives its group that rate, and takes every faster guest
//! into the group. That may make further links dirty. The repairs end in whatever order they are
//! made: no repair sets a level below the lowest true level, so the link with that level is soon
//! right for good, and then the link with the next lowest.

use std::hint::black_box;

use super::group::Group;
use super::level::{Guest, fair_level};
use super::link::{CompensatedSum, Crossing, LinkState};
use super::sharing::Sharing;

/// Rates within this relative distance count as equal.
const TIE: f64 = 1e-13;
/// A monitor's sum is recomputed when its error bound exceeds this multiple of the bandwidth left
/// to members.
const MAX_ERROR_BOUND: f64 = 2e4;
/// This many terms can be added without compensation before their rounding matters.
const SHORT_SUM: usize = 64;
/// A group with fewer members than this keeps no summed loads, and is visited member by member.
const MIN_MEMBERS_FOR_LOADS: usize = 8;

impl Sharing<'_> {
    pub(super) fn repair(&mut self, link: usize) {
        self.repairs += 1;
        self.work += 16;
        let tie = self.tie();
        self.guests.clear();
        let level = match self.monitored_level(link) {
            Some(level) if self.monitors.by_link[link].fastest <= level * (1.0 + tie) => level,
            _ => self.recompute_level(link, tie),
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

    /// Returns the relative distance within which rates count as equal. If rounding ever makes
    /// links dirty each other in a circle, the distance grows until they stop.
    fn tie(&self) -> f64 {
        let repairs = self.repairs - self.fair_at;
        let patience = 256 * self.links.len();
        if repairs < patience {
            TIE
        } else {
            (TIE * 2.0_f64.powi((repairs / patience) as i32)).min(0.5)
        }
    }

    /// Returns the level that fills the link if no guest is slowed, or `None` if the monitor's
    /// running sum cannot be trusted.
    fn monitored_level(&mut self, link: usize) -> Option<f64> {
        let guest_load = self.guest_load(link);
        let fastest = self.monitors.by_link[link].fastest;
        let link = &mut self.links[link];
        let spare = link.capacity - guest_load;
        // No sum that the monitor has held since it was armed was much larger than this.
        link.error_bound += link.total_load * fastest;
        if link.expected_guest_load == 0.0 {
            // The monitor held the whole load of the guests, and any repair may have added an error
            // to it.
            link.error_bound += guest_load.abs() * (self.repairs - link.armed_at) as f64;
        }
        if link.is_ill_conditioned {
            None
        } else if link.group.members.is_empty() {
            let has_room = spare >= -TIE * link.capacity;
            (has_room && link.error_bound < MAX_ERROR_BOUND * link.capacity)
                .then_some(f64::INFINITY)
        } else {
            (link.error_bound < MAX_ERROR_BOUND * spare).then(|| spare / link.member_load.value())
        }
    }

    /// Computes the link's fair level from its flows, and resets the monitor. Leaves in `guests`
    /// the guests that are too fast.
    fn recompute_level(&mut self, link: usize, tie: f64) -> f64 {
        let floor = if self.links[link].is_ill_conditioned {
            self.links[link].member_load = self.recompute_member_load(link);
            0.0
        } else {
            self.likely_floor(link)
        };
        self.recompute_level_above(link, floor, tie)
    }

    /// Like `recompute_level`, but guests no faster than `floor` are only summed. If `floor` proves
    /// too high, it starts again with all the guests.
    fn recompute_level_above(&mut self, link: usize, floor: f64, tie: f64) -> f64 {
        let (mut guest_load, mut fastest) = self.list_fast_guests(link, floor);
        let LinkState { capacity, member_load, expected_guest_load, error_bound, .. } =
            &mut self.links[link];
        let level =
            fair_level(*capacity - guest_load.value(), member_load.value(), tie, &mut self.guests);
        if level < fastest {
            return self.recompute_level_above(link, 0.0, tie);
        }
        self.guests.retain(|guest| {
            guest_load.add(guest.coefficient * guest.rate);
            let is_too_fast = guest.rate > level * (1.0 + tie);
            fastest = if is_too_fast { fastest } else { fastest.max(guest.rate) };
            is_too_fast
        });
        let monitor = &mut self.monitors.by_link[link];
        *expected_guest_load = guest_load.value();
        monitor.excess = 0.0;
        monitor.fastest = fastest;
        // The guests that are too fast are about to be subtracted again, and they may dwarf the
        // rest.
        *error_bound = *expected_guest_load;
        level
    }

    /// Returns a likely lower bound on the level, which is no lower than an even share, nor than
    /// what the guests leave.
    fn likely_floor(&self, link: usize) -> f64 {
        let LinkState { capacity, member_load, total_load, .. } = self.links[link];
        let left = if member_load.value() > 0.0 {
            (capacity - self.guest_load(link)) / member_load.value()
        } else {
            0.0
        };
        (capacity / total_load).max(left).max(0.0) * (1.0 - 1e-9)
    }

    /// Recomputes the summed coefficients of a link's members.
    fn recompute_member_load(&self, link: usize) -> CompensatedSum {
        let mut load = CompensatedSum::default();
        let is_member =
            |crossing: &&Crossing| self.bottleneck[crossing.flow as usize] as usize == link;
        self.crossings[link]
            .iter()
            .filter(is_member)
            .for_each(|member| load.add(member.coefficient));
        load
    }

    /// Lists in `guests` the guests faster than `floor`. Returns the bandwidth that the other
    /// guests take, and the highest of their rates.
    fn list_fast_guests(&mut self, link: usize, floor: f64) -> (CompensatedSum, f64) {
        let rates = &mut self.monitors.rates[..];
        let crossings = &self.crossings[link];
        self.work += crossings.len();
        self.guests.clear();
        // At a rate of zero the members drop out of the sums, with no branch to mispredict.
        let members_rate = std::mem::take(&mut rates[link]);
        let mut guest_load = CompensatedSum::default();
        let mut fastest = 0.0;
        let bottleneck = &self.bottleneck[..];
        for batch in crossings.chunks(SHORT_SUM) {
            let mut sum = 0.0;
            for &Crossing { flow, coefficient } in batch {
                let rate = rates[bottleneck[flow as usize] as usize];
                if rate > floor {
                    self.guests.push(Guest { flow, rate, coefficient });
                } else {
                    sum += coefficient * rate;
                    fastest = if rate > fastest { rate } else { fastest };
                }
            }
            guest_load.add(sum);
        }
        rates[link] = members_rate;
        (guest_load, fastest)
    }

    /// Changes the rate of a link's group, and tells every link on which its members are guests.
    fn set_rate(&mut self, link: usize, rate: f64) {
        let old_rate = std::mem::replace(&mut self.monitors.rates[link], rate);
        self.links[link].group.advance(old_rate, self.now);
        let Group { members, group_loads, .. } = &mut self.links[link].group;
        let change = rate - old_rate;
        if members.len() >= MIN_MEMBERS_FOR_LOADS {
            let group_loads = group_loads.get_or_insert_default();
            let loads = group_loads.loads(link as u32, members, self.routes, &mut self.scratch);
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

    /// Makes members of the listed guests that are faster than `too_fast`.
    fn take_in_guests(&mut self, link: u32, too_fast: f64) {
        // Reading all their routes first lets the cache misses overlap.
        let first_link = |guest: &Guest| self.routes.hops(guest.flow as usize)[0].link;
        black_box(self.guests.iter().map(first_link).max());
        for index in 0..self.guests.len() {
            let Guest { flow, rate, .. } = self.guests[index];
            if rate > too_fast {
                self.take_in(flow, link);
            } else {
                self.monitors.record(link, 0.0, rate);
            }
        }
    }

    /// Makes a guest of `link` a member of its group.
    fn take_in(&mut self, flow: u32, link: u32) {
        let from = self.bottleneck[flow as usize];
        let old_rate = self.monitors.rates[from as usize];
        let rate = self.monitors.rates[link as usize];
        let bytes_left = self.leave(flow);
        self.join(flow, link, bytes_left);
        for hop in self.routes.hops(flow as usize) {
            if hop.link == link {
                self.links[link as usize].member_load.add(hop.coefficient);
                self.monitors.record(link, -hop.coefficient * old_rate, 0.0);
            } else if hop.link == from {
                self.links[from as usize].member_load.add(-hop.coefficient);
                self.monitors.record(from, hop.coefficient * rate, rate);
            } else {
                self.monitors.record(hop.link, hop.coefficient * (rate - old_rate), rate);
            }
        }
    }

    /// Sets the monitor's bounds, within which any change by guests leaves the link as good as
    /// fair.
    pub(super) fn arm(&mut self, link: usize, tie: f64) {
        let guest_load = self.guest_load(link);
        let rate = self.monitors.rates[link];
        let monitor = &mut self.monitors.by_link[link];
        let link = &mut self.links[link];
        let used = link.member_load.value() * rate;
        link.expected_guest_load = if rate > 0.0 { link.capacity - used } else { 0.0 };
        monitor.excess = guest_load - link.expected_guest_load;
        link.armed_at = self.repairs;
        if link.is_ill_conditioned {
            // No excess is within a negative leeway, so every change marks the link dirty.
            monitor.arm(-1.0, 0.0);
        } else if rate > 0.0 {
            monitor.arm(used * tie, rate * (1.0 + tie));
        } else {
            monitor.arm(link.capacity * (1.0 + TIE), f64::INFINITY);
        }
    }
}
