//! The flows of one task that are under way, and how long a step they can bear.

use super::moving::Moving;
use crate::engine::crowd::{Crowd, Flock, Gathering};
use crate::engine::transfers::{RANGE, Transfers};
use crate::threads;

/// So few flows of a task are *watched*: a step ends where one of them does.
const FEW: usize = 8;
const SAMPLE: usize = 256;
const FLOWS_A_FLOCK: usize = 1 << 16;
/// Steps get cheaper as flows end, so the share that may end in one falls with this power of them.
const REFINEMENT: f64 = 0.1;
/// A smaller task is as cheap as the end of one this large, and gets the same steps.
const LEAST_PEAK: usize = 50_000;
const MOST_ENDING: f64 = 0.8;

/// These are shares of a task's age at a coarseness of 1. No step need be shorter than the first.
/// In a step as short as the second, most of the task's flows may end together.
const SHORTEST_STEP: f64 = 0.002;
const LAST_STEP: f64 = 0.1;

/// Whose flows a flock holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// Each flow is the transfer of its number.
    Itself,
    /// The flows of this flock of this transfer's crowd, numbered from 0.
    Crowd { transfer: u32, flock: usize },
}

pub struct Party {
    pub task: u32,
    pub began: f64,
    pub flocks: Vec<(Owner, Moving)>,
    /// The most flows that it has had.
    pub peak: usize,
}

/// The seconds that a task could bear in one step.
pub struct Bearable {
    pub usual: f64,
    /// In a longer step so many flows end that they no longer show the levels of their links.
    pub longest: f64,
}

impl Bearable {
    pub const ANY: Self = Self { usual: f64::INFINITY, longest: f64::INFINITY };

    pub fn and(self, other: Self) -> Self {
        Self { usual: self.usual.min(other.usual), longest: self.longest.min(other.longest) }
    }
}

impl Party {
    pub fn len(&self) -> usize {
        self.flocks.iter().map(|(_, moving)| moving.len()).sum()
    }

    pub fn is_watched(&self) -> bool {
        self.len() <= FEW
    }

    /// The bytes left and the rate of each flow, or of an even sample of them.
    pub fn sample(&self, levels: &[f64]) -> impl Iterator<Item = (f64, f64)> {
        let count = self.len();
        let (taken, mut flocks) = (count.min(SAMPLE), self.flocks.iter().map(|(_, moving)| moving));
        let (mut moving, mut first) = (flocks.next(), 0);
        (0..taken).filter_map(move |part| {
            // A fixed stride could meet only the flows of one rail.
            let (start, end) = (part * count / taken, (part + 1) * count / taken);
            let place = start + crate::colour::mix(0, part as u64) as usize % (end - start);
            while place >= first + moving?.len() {
                (first, moving) = (first + moving?.len(), flocks.next());
            }
            Some((moving?.bytes_left(place - first), moving?.rate(place - first, levels)))
        })
    }

    pub fn shortest_step(&self, now: f64, coarseness: f64) -> f64 {
        SHORTEST_STEP * (coarseness * (now - self.began))
    }

    /// A usual step ends about the share `coarseness` of a large task's flows.
    pub fn bearable(&self, levels: &[f64], now: f64, coarseness: f64) -> Bearable {
        let mut needs: Vec<f64> = self.sample(levels).map(|(left, rate)| left / rate).collect();
        needs.sort_unstable_by(f64::total_cmp);
        let (count, scale) = (needs.len() as f64, coarseness * (now - self.began));
        let ending = coarseness.min(MOST_ENDING)
            * (self.len() as f64 / self.peak.max(LEAST_PEAK) as f64).powf(REFINEMENT);
        let [some, most] =
            [ending, (1.0 + ending) / 2.0].map(|part| needs[(part * count) as usize]);
        // Those that end leave their bandwidth to the rest.
        let usual = needs.iter().map(|own| own.min(some)).sum::<f64>() / count;
        let longest = most.max(2.0 * LAST_STEP * scale);
        Bearable {
            usual: usual.min(longest / 2.0).max(self.shortest_step(now, coarseness)),
            longest,
        }
    }
}

/// The flocks of some transfers that are one flow each, given with their bytes left.
pub fn flocks_of_flows(transfers: &Transfers, flows: &[(u32, f64)]) -> Vec<(Owner, Moving)> {
    let gather = |flows: &[(u32, f64)]| {
        let (mut gathering, mut numbers) = (Gathering::default(), Vec::<Vec<u32>>::new());
        let unit = flows.iter().map(|&(_, left)| left).fold(1.0 / RANGE, f64::max);
        let (mut uses, mut route) = (Vec::new(), Vec::new());
        for &(flow, left) in flows {
            let takes_time = |hop: &(u32, f64)| transfers.can_slow(flow as usize, hop.0, hop.1);
            uses.clear();
            uses.extend(transfers.hops(flow as usize).filter(takes_time));
            route.clear();
            gathering.add_links(&uses, &mut route);
            let flock = gathering.add_flow((), left / unit, &route);
            numbers.resize_with(numbers.len().max(flock + 1), Vec::new);
            numbers[flock].push(flow);
        }
        let flocks = gathering.into_flocks().into_iter().zip(numbers);
        flocks.map(|(flock, numbers)| (Owner::Itself, Moving::new(flock, unit, numbers))).collect()
    };
    let gathered: Vec<Vec<_>> = threads::map(flows.chunks(FLOWS_A_FLOCK).collect(), gather);
    gathered.into_iter().flatten().collect()
}

/// The flocks of a transfer's crowd, on that transfer's links and at its size.
pub fn flocks_of_crowd(
    transfers: &Transfers,
    transfer: u32,
    crowd: &Crowd,
) -> Vec<(Owner, Moving)> {
    let mut hops: Vec<(u32, f64)> = transfers.hops(transfer as usize).collect();
    hops.sort_unstable_by_key(|&(link, _)| link);
    let scale = transfers.size[transfer as usize] / crowd.mean_size;
    let place = |(number, flock): (usize, &Flock)| {
        let mut flock = flock.clone();
        for (link, coefficient) in flock.legs.values_mut() {
            let (own, summed) = hops[*link as usize];
            (*link, *coefficient) =
                (own, *coefficient * summed / crowd.coefficient[*link as usize]);
        }
        let numbers = (0..flock.size.len() as u32).collect();
        (Owner::Crowd { transfer, flock: number }, Moving::new(flock, scale, numbers))
    };
    threads::map(crowd.flocks.iter().enumerate().collect(), place)
}
