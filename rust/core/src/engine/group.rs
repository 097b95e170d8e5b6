//! A group: the flows that have the same link as their bottleneck. They share a rate, and so one
//! clock.

use super::group_loads::GroupLoads;
use super::heap::{Heap, HeapEntry};
use super::routes::LinkHop;

/// The clock is reset before it grows so large that a joining flow would lose more than five digits
/// of its size.
const MAX_CLOCK_PER_BYTE_LEFT: f64 = 1e5;

/// The clock counts the bytes that each member has sent. A member's key in the heap is the clock
/// reading at which it is done, so a change of rate touches no member.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub members: Heap,
    /// Only a group that has been large keeps its summed loads.
    pub group_loads: Option<Box<GroupLoads>>,
    clock: f64,
    /// The time at which the clock was last advanced.
    read_at: f64,
}

impl Group {
    /// Brings the clock up to `now`. This must be called before the rate changes, and before a flow
    /// joins or leaves.
    pub fn advance(&mut self, rate: f64, now: f64) {
        self.clock += rate * (now - self.read_at);
        self.read_at = now;
    }

    pub fn join(&mut self, flow: u32, hops: &[LinkHop], bytes_left: f64, positions: &mut [u32]) {
        if let Some(group_loads) = &mut self.group_loads {
            group_loads.add_flow(hops);
        }
        if self.members.is_empty() || self.clock > bytes_left * MAX_CLOCK_PER_BYTE_LEFT {
            self.members.lower_all(self.clock);
            self.clock = 0.0;
        }
        self.members.push(HeapEntry { key: self.clock + bytes_left, item: flow }, positions);
    }

    /// Removes a flow, and returns the bytes that it has left.
    pub fn leave(&mut self, flow: u32, hops: &[LinkHop], positions: &mut [u32]) -> f64 {
        if let Some(group_loads) = &mut self.group_loads {
            group_loads.remove_flow(hops);
        }
        (self.members.remove(flow, positions) - self.clock).max(0.0)
    }

    /// Returns the member that will be done first, with the time at which it will be done as its
    /// key.
    pub fn first_done(&self, rate: f64) -> Option<HeapEntry> {
        let first = self.members.least()?;
        Some(HeapEntry { key: self.read_at + (first.key - self.clock) / rate, ..first })
    }

    /// Returns each member with the bytes that it has left at a later time.
    pub fn bytes_left(&self, rate: f64, at: f64) -> impl Iterator<Item = (usize, f64)> {
        let clock = self.clock + rate * (at - self.read_at);
        let members = self.members.entries().iter();
        members.map(move |member| (member.item as usize, (member.key - clock).max(0.0)))
    }
}
