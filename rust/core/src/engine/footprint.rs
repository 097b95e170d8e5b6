//! A large group's summed coefficients on each link, so that a change of its rate visits each
//! link once and no member at all.

use super::heap::Heap;
use super::routes::{Hop, Routes};

/// Sums are made afresh when the group has shrunk by this factor or turned over this many times,
/// which bounds their rounding.
const TURNOVER: usize = 8;
const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub link: u32,
    flows: i32,
    pub sum: f64,
}

/// Changes of membership are logged at the end of `loads`, and merged in when next needed.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    loads: Vec<Load>,
    merged: usize,
    /// Changes until the sums are made afresh. Zero: there are none.
    changes_left: usize,
    /// The most members since then.
    most_members: usize,
}

/// Room for merging, shared by all footprints.
pub struct Scratch {
    /// Where in the log each link lies. All `NOWHERE` between merges.
    places: Vec<u32>,
    emptied: Vec<usize>,
}

impl Scratch {
    pub fn new(links: usize) -> Self {
        Self { places: vec![NOWHERE; links], emptied: Vec::new() }
    }
}

impl Footprint {
    /// Notes that a flow has joined (+1) or left (−1).
    pub fn note(&mut self, hops: &[Hop], sign: i32) {
        if self.changes_left > 0 {
            self.changes_left -= 1;
            self.loads.extend(hops.iter().map(|hop| load(hop, sign)));
        }
    }

    /// The loads of `members` on every link but `home`.
    pub fn loads(
        &mut self,
        home: u32,
        members: &Heap,
        routes: &Routes,
        scratch: &mut Scratch,
    ) -> &[Load] {
        self.most_members = self.most_members.max(members.len());
        if self.changes_left == 0 || self.most_members > members.len() * TURNOVER {
            let hops = members.entries().iter().flat_map(|flow| routes.hops(flow.item as usize));
            self.loads.clear();
            hops.for_each(|hop| self.loads.push(load(hop, 1)));
            (self.merged, self.most_members) = (0, members.len());
            self.changes_left = members.len() * TURNOVER;
        }
        if self.loads.len() > self.merged {
            self.merge(home, scratch);
        }
        &self.loads
    }

    /// Adds the logged loads to those already on their links, and drops any left with no flows.
    fn merge(&mut self, home: u32, Scratch { places, emptied }: &mut Scratch) {
        let (merged, log) = self.loads.split_at_mut(self.merged);
        for place in 0..log.len() {
            match places[log[place].link as usize] {
                NOWHERE => places[log[place].link as usize] = place as u32,
                first => {
                    let repeat = log[place].take();
                    log[first as usize].add(repeat);
                }
            }
        }
        for (place, load) in merged.iter_mut().enumerate() {
            if let Some(logged) = log.get_mut(places[load.link as usize] as usize) {
                load.add(logged.take());
                if load.flows == 0 {
                    emptied.push(place);
                }
            }
        }
        for (place, load) in (merged.len()..).zip(log) {
            places[load.link as usize] = NOWHERE;
            if load.flows == 0 || load.link == home {
                emptied.push(place);
            }
        }
        for place in emptied.drain(..).rev() {
            self.loads.swap_remove(place);
        }
        self.merged = self.loads.len();
    }
}

impl Load {
    fn add(&mut self, (flows, sum): (i32, f64)) {
        self.flows += flows;
        self.sum += sum;
    }

    fn take(&mut self) -> (i32, f64) {
        (std::mem::take(&mut self.flows), std::mem::take(&mut self.sum))
    }
}

fn load(hop: &Hop, sign: i32) -> Load {
    Load { link: hop.link, flows: sign, sum: f64::from(sign) * hop.coefficient }
}
