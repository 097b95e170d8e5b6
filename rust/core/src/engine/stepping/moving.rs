//! A flock under way, and the two passes over its flows that take nearly all the time.

use wide::{CmpEq, f32x4};

use super::levels::Levels;
use crate::engine::crowd::{Flock, LEAST_SIZE};

/// A flow that has only this share of a step's quota left over has ended, but for rounding.
const ROUNDING: f32 = 1e-6;

/// What some flows take of a leg or a link.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The sum of their rates.
    pub load: f64,
    /// How many of them have their rate set here.
    pub held: f64,
    pub fastest: f64,
}

/// The lanes in which a leg's `Usage` is summed, in sizes a step.
const LOAD: usize = 0;
const HELD: usize = 1;
const FASTEST: usize = 2;

pub struct Moving {
    /// The flows that have not ended. Their `size` is what they have left.
    flock: Flock,
    /// The bytes in a size of 1.
    unit: f64,
    /// By flow: the number by which its owner knows it.
    pub numbers: Vec<u32>,
    /// By leg: the most that a flow may send over it in the step, and what its flows take.
    quotas: Vec<f32>,
    sums: Vec<f32x4>,
    /// The legs that still have flows, each with the lowest of its links' levels.
    live: Vec<(u16, f64)>,
    /// What a rate of 1 sends in the step that was weighed last.
    size_per_rate: f64,
}

/// Calls a pass that is compiled for the flock's width, if that is one of the usual.
macro_rules! by_width {
    ($moving:ident.$pass:ident $arguments:tt) => {
        by_width!($moving.$pass $arguments, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($moving:ident.$pass:ident $arguments:tt, $($width:literal)*) => {
        match $moving.flock.width {
            $($width => $moving.$pass::<$width> $arguments,)*
            _ => $moving.$pass::<0> $arguments,
        }
    };
}

impl Moving {
    pub fn new(flock: Flock, unit: f64, numbers: Vec<u32>) -> Self {
        let count = flock.legs.len();
        let live = (0..count as u16).map(|leg| (leg, f64::INFINITY)).collect();
        let (quotas, sums) = (vec![0.0; count], vec![f32x4::ZERO; count]);
        Self { flock, unit, numbers, quotas, sums, live, size_per_rate: 0.0 }
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    /// About what a pass costs.
    pub fn work(&self) -> usize {
        self.flock.routes.len() + self.live.len()
    }

    /// Each link, with the summed coefficients of the flows that began on it. A link may repeat.
    pub fn coefficients(&self) -> impl Iterator<Item = (u32, f64)> {
        self.flock.on_links(self.flock.totals.iter().map(|total| total.flows))
    }

    /// The same for a figure of each flow that is left.
    pub fn sum_on_links(&self, figure: impl Fn(usize) -> f64) -> impl Iterator<Item = (u32, f64)> {
        let mut by_leg = vec![0.0; self.quotas.len()];
        for (flow, route) in self.flock.routes.chunks_exact(self.flock.width).enumerate() {
            route.iter().for_each(|&leg| by_leg[usize::from(leg)] += figure(flow));
        }
        self.flock.on_links(by_leg.into_iter())
    }

    pub fn bytes_left(&self, flow: usize) -> f64 {
        f64::from(self.flock.size[flow]) * self.unit
    }

    pub fn rate(&self, flow: usize, levels: &[f64]) -> f64 {
        let route = &self.flock.routes[flow * self.flock.width..][..self.flock.width];
        route.iter().map(|&leg| lowest(&self.flock.legs[leg.into()], levels)).fold(f64::MAX, least)
    }

    /// Sums up what the flows take of each leg in a step, at these levels. None takes more than
    /// it has left, unless they are `greedy`.
    pub fn weigh(&mut self, levels: &[f64], length: f64, are_greedy: bool) {
        let mut slowest = f64::INFINITY;
        for (leg, level) in &mut self.live {
            *level = lowest(&self.flock.legs[usize::from(*leg)], levels);
            slowest = least(slowest, *level);
        }
        // A step in which next to nothing is sent is lengthened until its quotas can be held.
        self.size_per_rate = (length / self.unit).max(f64::from(LEAST_SIZE) / slowest);
        for &(leg, level) in &self.live {
            let quota = ((level * self.size_per_rate) as f32).min(1.0 / LEAST_SIZE);
            (self.quotas[usize::from(leg)], self.sums[usize::from(leg)]) = (quota, f32x4::ZERO);
        }
        by_width!(self.weigh_flows(if are_greedy { f32::INFINITY } else { 1.0 }));
        self.live.retain(|&(leg, _)| self.sums[usize::from(leg)].to_array()[FASTEST] > 0.0);
    }

    fn weigh_flows<const WIDTH: usize>(&mut self, greed: f32) {
        let width = if WIDTH > 0 { WIDTH } else { self.flock.width };
        let (quotas, sums) = (&self.quotas[..], &mut self.sums[..self.quotas.len()]);
        let only = |lane| {
            f32x4::new(std::array::from_fn(|at| f32::from_bits(if at == lane { !0 } else { 0 })))
        };
        let one_held = f32x4::ONE & only(HELD);
        for (route, left) in self.flock.routes.chunks_exact(width).zip(&self.flock.size) {
            let route = route.iter().map(|&leg| usize::from(leg));
            let sent = f32x4::splat(route.clone().map(|leg| quotas[leg]).fold(left * greed, least));
            let (load, fastest) = (sent & only(LOAD), sent & only(FASTEST));
            for leg in route {
                let held = f32x4::splat(quotas[leg]).cmp_eq(sent) & one_held;
                sums[leg] = (sums[leg] + (load | held)).fast_max(fastest);
            }
        }
    }

    /// Hands the sums of the last weighing on to the links.
    pub fn add_to(&self, levels: &mut Levels, is_watched: bool) {
        let per_size = 1.0 / self.size_per_rate;
        for &(leg, level) in &self.live {
            let sums = self.sums[usize::from(leg)].to_array().map(f64::from);
            let (load, fastest) = (sums[LOAD] * per_size, sums[FASTEST] * per_size);
            let usage = Usage { load, held: sums[HELD], fastest };
            levels.add(&self.flock.legs[usize::from(leg)], level, usage, is_watched);
        }
    }

    /// Plays the step that was weighed last. Tells `visit` each flow's number, whether it ends, and
    /// if so after what share of the step.
    pub fn advance(&mut self, visit: impl FnMut(u32, bool, f32)) {
        by_width!(self.advance_flows(visit));
    }

    fn advance_flows<const WIDTH: usize>(&mut self, mut visit: impl FnMut(u32, bool, f32)) {
        let Flock { width, routes, size: left, .. } = &mut self.flock;
        let (width, mut kept) = (if WIDTH > 0 { WIDTH } else { *width }, 0);
        // Whether a flow ends cannot be predicted, so nothing here branches on it.
        for flow in 0..left.len() {
            let route = flow * width..(flow + 1) * width;
            let quotas = routes[route.clone()].iter().map(|&leg| self.quotas[usize::from(leg)]);
            let quota = quotas.fold(f32::MAX, least);
            let ends = left[flow] <= quota * (1.0 + ROUNDING);
            visit(self.numbers[flow], ends, least(left[flow] / quota, 1.0));
            (left[kept], self.numbers[kept]) = (left[flow] - quota, self.numbers[flow]);
            routes.copy_within(route, kept * width);
            kept += usize::from(!ends);
        }
        left.truncate(kept);
        self.numbers.truncate(kept);
        routes.truncate(kept * width);
    }
}

/// Turns the share of its quota that each ended flow needed into its share of the step. That is
/// more, since all go faster as some end, as flows on one link would.
pub fn allow_for_rising_rates(ended: &mut [(u32, f64)], going_on: usize) {
    const PARTS: usize = 16;
    if ended.is_empty() || going_on < ended.len() / 2 {
        return;
    }
    let part_of = |share: f64| ((share * PARTS as f64) as usize).min(PARTS - 1);
    let mut ending = [0.0; PARTS];
    ended.iter().for_each(|&(_, share)| ending[part_of(share)] += 1.0);
    let (mut sent, mut sending) = ([0.0; PARTS + 1], (going_on + ended.len()) as f64);
    for part in 0..PARTS {
        sent[part + 1] = sent[part] + sending - ending[part] / 2.0;
        sending -= ending[part];
    }
    for (_, share) in ended {
        let part = part_of(*share);
        let within = *share * PARTS as f64 - part as f64;
        *share = (sent[part] + within * (sent[part + 1] - sent[part])) / sent[PARTS];
    }
}

fn lowest(uses: &[(u32, f64)], levels: &[f64]) -> f64 {
    uses.iter().map(|&(link, _)| levels[link as usize]).fold(f64::INFINITY, least)
}

/// One instruction, where `min` takes several to look for NaN.
#[inline]
fn least<T: PartialOrd>(one: T, other: T) -> T {
    if other < one { other } else { one }
}
