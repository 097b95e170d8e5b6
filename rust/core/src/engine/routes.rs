//! The hops that can matter to the rates, with their links numbered densely.

use std::cmp::Reverse;

use super::transfers::Transfers;
use crate::ragged::Ragged;

/// Past this ratio between a link's coefficients, running sums could lose the small ones.
const WIDEST_SAFE_SPREAD: f64 = 1e4;
const UNSEEN: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Hop {
    pub flow: u32,
    pub link: u32,
    pub coefficient: f64,
}

pub struct Routes {
    pub capacity: Vec<f64>,
    /// By link: whether its coefficients lie so far apart that its sums must be made afresh.
    pub delicate: Vec<bool>,
    pub transfers: usize,
    hops: Ragged<Hop>,
}

/// Where a transfer's links are, if transfers repeat after so many `rows`.
#[inline]
pub fn row_of(transfer: usize, rows: usize) -> usize {
    if transfer < rows { transfer } else { transfer % rows }
}

impl Routes {
    /// No link comes twice. A pure delay has none.
    #[inline]
    pub fn hops(&self, transfer: usize) -> &[Hop] {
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
        let delicate = delicate_links(capacity.len(), &hops);
        let hops = Ragged::new(hops, offsets).expect("the offsets were counted from the hops");
        Self { capacity, delicate, transfers: transfers.size.len(), hops }
    }
}

/// The hops that take time, with the coefficients of a repeated link added up.
fn merged_hops(transfers: &Transfers) -> Vec<Hop> {
    let mut hops: Vec<Hop> = Vec::with_capacity(transfers.coefficient.len());
    let mut latest = vec![UNSEEN; transfers.capacity.len()];
    for flow in 0..transfers.links.len() {
        let first = hops.len() as u32;
        for (link, coefficient) in transfers.hops(flow) {
            let place = &mut latest[link as usize];
            if !transfers.can_slow(flow, link, coefficient) {
                continue;
            } else if (first..UNSEEN).contains(place) {
                hops[*place as usize].coefficient += coefficient;
            } else {
                *place = hops.len() as u32;
                hops.push(Hop { flow: flow as u32, link, coefficient });
            }
        }
    }
    hops
}

/// If all the users of a link have one other link as their tightest, that one always fills first.
/// This leaves one link of a lone ring, and only the receiver's of an incast.
fn links_that_can_fill(capacity: &[f64], hops: &[Hop]) -> Vec<bool> {
    let mut users = vec![0u32; capacity.len()];
    hops.iter().for_each(|hop| users[hop.link as usize] += 1);
    let looseness = |hop: &Hop| {
        let link = hop.link as usize;
        ((capacity[link] / hop.coefficient).to_bits(), Reverse(users[link]), hop.link)
    };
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

fn delicate_links(links: usize, hops: &[Hop]) -> Vec<bool> {
    let mut ranges = vec![(f64::INFINITY, 0.0_f64); links];
    for hop in hops {
        let (least, most) = &mut ranges[hop.link as usize];
        (*least, *most) = (least.min(hop.coefficient), most.max(hop.coefficient));
    }
    ranges.iter().map(|(least, most)| most / least > WIDEST_SAFE_SPREAD).collect()
}
