//! Reduces the transfers' routes to the hops that can affect the rates, and numbers their links
//! densely.

use std::cmp::Reverse;

use super::transfers::Transfers;
use crate::float_key::FloatKey;
use crate::ragged::Ragged;

/// If a link's coefficients differ by more than this ratio, its running sums could lose the small
/// ones.
const WIDEST_SAFE_SPREAD: f64 = 1e4;
const UNSEEN: u32 = u32::MAX;

/// One flow's use of one link.
#[derive(Clone, Copy, Debug)]
pub struct LinkHop {
    pub flow: u32,
    pub link: u32,
    pub coefficient: f64,
}

pub struct Routes {
    pub capacity: Vec<f64>,
    /// By link: whether its coefficients lie so far apart that its sums must be recomputed at every
    /// repair.
    pub ill_conditioned: Vec<bool>,
    /// The number of transfers.
    pub transfers: usize,
    hops: Ragged<LinkHop>,
}

/// Returns the row that holds a transfer's links, if the transfers repeat after every `rows` of
/// them.
#[inline]
pub fn row_of(transfer: usize, rows: usize) -> usize {
    if transfer < rows { transfer } else { transfer % rows }
}

impl Routes {
    /// Returns a transfer's hops, in which no link appears twice. A pure delay has none.
    #[inline]
    pub fn hops(&self, transfer: usize) -> &[LinkHop] {
        &self.hops[row_of(transfer, self.hops.len())]
    }

    pub fn of(transfers: &Transfers) -> Self {
        let mut hops = merged_hops(transfers);
        let matters = links_that_can_fill(&transfers.capacity, &hops);
        let mut numbers = vec![UNSEEN; transfers.capacity.len()];
        let mut capacity = Vec::new();
        let mut offsets = vec![0; transfers.links.len() + 1];
        hops.retain(|hop| matters[hop.link as usize]);
        for hop in &mut hops {
            let number = &mut numbers[hop.link as usize];
            if *number == UNSEEN {
                *number = capacity.len() as u32;
                capacity.push(transfers.capacity[hop.link as usize]);
            }
            hop.link = *number;
            offsets[hop.flow as usize + 1] += 1;
        }
        (1..offsets.len()).for_each(|row| offsets[row] += offsets[row - 1]);
        let ill_conditioned = ill_conditioned_links(capacity.len(), &hops);
        let hops = Ragged::new(hops, offsets).expect("the offsets were counted from the hops");
        Self { capacity, ill_conditioned, transfers: transfers.size.len(), hops }
    }
}

/// Returns the hops that take time, with the coefficients of a repeated link added up.
fn merged_hops(transfers: &Transfers) -> Vec<LinkHop> {
    let mut hops: Vec<LinkHop> = Vec::with_capacity(transfers.coefficient.len());
    // By link: the index in `hops` of the latest hop over it.
    let mut latest = vec![UNSEEN; transfers.capacity.len()];
    for flow in 0..transfers.links.len() {
        let first = hops.len() as u32;
        for (link, coefficient) in transfers.hops(flow) {
            let index = &mut latest[link as usize];
            if !transfers.can_slow(flow, link, coefficient) {
                continue;
            } else if (first..UNSEEN).contains(index) {
                hops[*index as usize].coefficient += coefficient;
            } else {
                *index = hops.len() as u32;
                hops.push(LinkHop { flow: flow as u32, link, coefficient });
            }
        }
    }
    hops
}

/// Returns, for each link, whether it can be a bottleneck.
///
/// If all the users of a link have the same other link as their tightest, that other link always
/// fills first. This leaves only one link of a lone ring, and only the receiver's link of an
/// incast.
fn links_that_can_fill(capacity: &[f64], hops: &[LinkHop]) -> Vec<bool> {
    let mut users = vec![0u32; capacity.len()];
    hops.iter().for_each(|hop| users[hop.link as usize] += 1);
    let looseness = |hop: &LinkHop| {
        let link = hop.link as usize;
        (FloatKey::new(capacity[link] / hop.coefficient), Reverse(users[link]), hop.link)
    };
    // By link: the tightest link of its latest user.
    let mut tighter = vec![UNSEEN; capacity.len()];
    let mut can_fill = vec![false; capacity.len()];
    for route in hops.chunk_by(|a, b| a.flow == b.flow) {
        let (.., tightest) = route.iter().map(looseness).min().expect("a chunk is never empty");
        can_fill[tightest as usize] = true;
        for link in route.iter().map(|hop| hop.link as usize) {
            can_fill[link] |= tighter[link] != UNSEEN && tighter[link] != tightest;
            tighter[link] = tightest;
        }
    }
    can_fill
}

fn ill_conditioned_links(links: usize, hops: &[LinkHop]) -> Vec<bool> {
    let mut ranges = vec![(f64::INFINITY, 0.0_f64); links];
    for hop in hops {
        let (least, most) = &mut ranges[hop.link as usize];
        *least = least.min(hop.coefficient);
        *most = most.max(hop.coefficient);
    }
    ranges.iter().map(|(least, most)| most / least > WIDEST_SAFE_SPREAD).collect()
}
