//! Keeps a large group's summed coefficients on each link, so that a change of the group's rate
//! visits each link once and visits no member at all.

use super::heap::Heap;
use super::routes::{LinkHop, Routes};

/// The sums are recomputed when the group has shrunk by this factor, or has had this many changes
/// per member. That bounds their rounding errors.
const TURNOVER: usize = 8;
const NOWHERE: u32 = u32::MAX;

/// What a group's members put on one link, or a logged change of that.
#[derive(Clone, Copy, Debug)]
pub struct GroupLoad {
    pub link: u32,
    /// The number of members that cross the link. It is negative in the log of a member that left.
    flows: i32,
    /// Their summed coefficients.
    pub sum: f64,
}

/// A group's load on each link. Changes of membership are logged at the end of `loads`, and are
/// merged in when the loads are next needed.
#[derive(Clone, Debug, Default)]
pub struct GroupLoads {
    loads: Vec<GroupLoad>,
    /// Where the log starts in `loads`.
    merged: usize,
    /// The number of changes until the sums are recomputed. At zero the sums are stale, and nothing
    /// is logged.
    changes_left: usize,
    /// The most members that the group has had since the sums were recomputed.
    peak_members: usize,
}

/// Buffers for merging, which all groups share.
pub struct MergeScratch {
    /// By link: the index of its first entry in the log. Between merges, all are `NOWHERE`.
    log_index: Vec<u32>,
    /// The indices of the loads to remove.
    emptied: Vec<usize>,
}

impl MergeScratch {
    pub fn new(links: usize) -> Self {
        Self { log_index: vec![NOWHERE; links], emptied: Vec::new() }
    }
}

impl GroupLoads {
    pub fn add_flow(&mut self, hops: &[LinkHop]) {
        self.log_change(hops, 1);
    }

    pub fn remove_flow(&mut self, hops: &[LinkHop]) {
        self.log_change(hops, -1);
    }

    fn log_change(&mut self, hops: &[LinkHop], sign: i32) {
        if self.changes_left > 0 {
            self.changes_left -= 1;
            self.loads.extend(hops.iter().map(|hop| load(hop, sign)));
        }
    }

    /// Returns the loads of `members` on every link except their `bottleneck`.
    pub fn loads(
        &mut self,
        bottleneck: u32,
        members: &Heap,
        routes: &Routes,
        scratch: &mut MergeScratch,
    ) -> &[GroupLoad] {
        self.peak_members = self.peak_members.max(members.len());
        if self.changes_left == 0 || self.peak_members > members.len() * TURNOVER {
            let hops = members.entries().iter().flat_map(|flow| routes.hops(flow.item as usize));
            self.loads.clear();
            hops.for_each(|hop| self.loads.push(load(hop, 1)));
            self.merged = 0;
            self.peak_members = members.len();
            self.changes_left = members.len() * TURNOVER;
        }
        if self.loads.len() > self.merged {
            self.merge(bottleneck, scratch);
        }
        &self.loads
    }

    /// Adds the logged changes to the loads on their links, and drops the loads that have no flows
    /// left.
    fn merge(&mut self, bottleneck: u32, MergeScratch { log_index, emptied }: &mut MergeScratch) {
        let (merged, log) = self.loads.split_at_mut(self.merged);
        for index in 0..log.len() {
            match log_index[log[index].link as usize] {
                NOWHERE => log_index[log[index].link as usize] = index as u32,
                first => {
                    let repeat = log[index].take();
                    log[first as usize].add(repeat);
                }
            }
        }
        for (index, load) in merged.iter_mut().enumerate() {
            if let Some(logged) = log.get_mut(log_index[load.link as usize] as usize) {
                load.add(logged.take());
                if load.flows == 0 {
                    emptied.push(index);
                }
            }
        }
        for (index, load) in (merged.len()..).zip(log) {
            log_index[load.link as usize] = NOWHERE;
            if load.flows == 0 || load.link == bottleneck {
                emptied.push(index);
            }
        }
        for index in emptied.drain(..).rev() {
            self.loads.swap_remove(index);
        }
        self.merged = self.loads.len();
    }
}

impl GroupLoad {
    fn add(&mut self, other: Self) {
        self.flows += other.flows;
        self.sum += other.sum;
    }

    /// Returns the load, and leaves zero in its place.
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self { link: self.link, flows: 0, sum: 0.0 })
    }
}

fn load(hop: &LinkHop, sign: i32) -> GroupLoad {
    GroupLoad { link: hop.link, flows: sign, sum: f64::from(sign) * hop.coefficient }
}
