//! A table of flows under way, and the two passes over its flows that take nearly all the running
//! time.

use wide::{CmpEq, f32x4};

use super::levels::LinkLevels;
use crate::engine::crowd::{FlowTable, MIN_SIZE};
use crate::traffic::LinkUse;

/// A flow whose remainder after a step is at most this share of the step's quota has ended. The
/// remainder is a rounding error.
const ROUNDING: f32 = 1e-6;

/// What some flows take of a leg or a link.
#[derive(Clone, Copy, Default)]
pub struct RateSums {
    /// The sum of their rates.
    pub load: f64,
    /// How many of them have their rate limited here.
    pub limited: f64,
    /// The highest of their rates.
    pub fastest: f64,
}

/// The SIMD lanes in which a leg's `RateSums` are summed, so that one addition updates them all.
/// Rates are in units of size per step.
const LOAD: usize = 0;
const LIMITED: usize = 1;
const FASTEST: usize = 2;

/// Says what the flows of a table are.
#[derive(Clone, Copy, PartialEq)]
pub enum TableSource {
    /// Each flow is a transfer, and has that transfer's number.
    Transfers,
    /// The flows belong to the table with this index in a transfer's crowd, and are numbered from
    /// 0.
    Crowd { transfer: u32, index: usize },
}

/// A leg that still has flows.
#[derive(Clone, Copy)]
struct LiveLeg {
    leg: u16,
    /// The lowest level among its links.
    level: f64,
}

/// A flow that ends within a step.
pub struct EndInStep {
    pub flow: u32,
    /// The share of the step after which it ends.
    pub share: f64,
}

pub struct ActiveTable {
    pub source: TableSource,
    /// The flows that have not ended. Their `size` is what they have left.
    table: FlowTable,
    /// The number of bytes that a size of 1 stands for.
    unit: f64,
    /// By flow: the number by which its source knows it.
    pub numbers: Vec<u32>,
    /// By leg: the most that one flow may send over it in the step.
    quotas: Vec<f32>,
    /// By leg: what its flows take, in the lanes above.
    sums: Vec<f32x4>,
    live: Vec<LiveLeg>,
    /// The size that a rate of 1 sends in the step that `sum_rates` was last called for.
    size_per_rate: f64,
}

/// Calls a version of a pass that is compiled for the table's number of legs, if that is a common
/// one. The version for width 0 handles any number.
macro_rules! by_width {
    ($this:ident.$pass:ident $arguments:tt) => {
        by_width!($this.$pass $arguments, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($this:ident.$pass:ident $arguments:tt, $($width:literal)*) => {
        match $this.table.width {
            $($width => $this.$pass::<$width> $arguments,)*
            _ => $this.$pass::<0> $arguments,
        }
    };
}

impl ActiveTable {
    pub fn new(source: TableSource, table: FlowTable, unit: f64, numbers: Vec<u32>) -> Self {
        let count = table.legs.len();
        let live = (0..count as u16).map(|leg| LiveLeg { leg, level: f64::INFINITY }).collect();
        let quotas = vec![0.0; count];
        let sums = vec![f32x4::ZERO; count];
        Self { source, table, unit, numbers, quotas, sums, live, size_per_rate: 0.0 }
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    /// Returns roughly what a pass over the table costs.
    pub fn work(&self) -> usize {
        self.table.routes.len() + self.live.len()
    }

    /// Returns each link with the summed coefficients of the flows that the table began with. A
    /// link may appear more than once.
    pub fn coefficients(&self) -> impl Iterator<Item = (u32, f64)> {
        self.table.on_links(self.table.totals.iter().map(|total| total.flows))
    }

    /// Returns each link with the sum of coefficient × `value` over the flows that are left. A link
    /// may appear more than once.
    pub fn sum_on_links(&self, value: impl Fn(usize) -> f64) -> impl Iterator<Item = (u32, f64)> {
        let mut by_leg = vec![0.0; self.quotas.len()];
        for (flow, route) in self.table.routes.chunks_exact(self.table.width).enumerate() {
            route.iter().for_each(|&leg| by_leg[usize::from(leg)] += value(flow));
        }
        self.table.on_links(by_leg.into_iter())
    }

    pub fn bytes_left(&self, flow: usize) -> f64 {
        f64::from(self.table.size[flow]) * self.unit
    }

    /// Returns a flow's rate, which is the lowest level on its route.
    pub fn rate(&self, flow: usize, levels: &[f64]) -> f64 {
        let route = &self.table.routes[flow * self.table.width..][..self.table.width];
        route
            .iter()
            .map(|&leg| lowest_level(&self.table.legs[leg.into()], levels))
            .fold(f64::MAX, fast_min)
    }

    /// The first pass: sums what the flows take of each leg in a step of `length` seconds, at these
    /// levels. No flow takes more than it has left, unless `ignores_sizes` is set.
    pub fn sum_rates(&mut self, levels: &[f64], length: f64, ignores_sizes: bool) {
        let mut slowest = f64::INFINITY;
        for LiveLeg { leg, level } in &mut self.live {
            *level = lowest_level(&self.table.legs[usize::from(*leg)], levels);
            slowest = fast_min(slowest, *level);
        }
        // A step in which next to nothing is sent is treated as longer, so that its quotas do not
        // underflow in 32 bits.
        self.size_per_rate = (length / self.unit).max(f64::from(MIN_SIZE) / slowest);
        for &LiveLeg { leg, level } in &self.live {
            let quota = ((level * self.size_per_rate) as f32).min(1.0 / MIN_SIZE);
            self.quotas[usize::from(leg)] = quota;
            self.sums[usize::from(leg)] = f32x4::ZERO;
        }
        by_width!(self.sum_flow_rates(if ignores_sizes { f32::INFINITY } else { 1.0 }));
        self.live.retain(|live| self.sums[usize::from(live.leg)].to_array()[FASTEST] > 0.0);
    }

    /// Each flow takes at most `size_factor` times what it has left.
    fn sum_flow_rates<const WIDTH: usize>(&mut self, size_factor: f32) {
        let width = if WIDTH > 0 { WIDTH } else { self.table.width };
        let quotas = &self.quotas[..];
        let sums = &mut self.sums[..self.quotas.len()];
        let lane_mask = |lane| {
            f32x4::new(std::array::from_fn(|index| {
                f32::from_bits(if index == lane { !0 } else { 0 })
            }))
        };
        let one_limited = f32x4::ONE & lane_mask(LIMITED);
        for (route, left) in self.table.routes.chunks_exact(width).zip(&self.table.size) {
            let route = route.iter().map(|&leg| usize::from(leg));
            let sent = f32x4::splat(
                route.clone().map(|leg| quotas[leg]).fold(left * size_factor, fast_min),
            );
            let load = sent & lane_mask(LOAD);
            let fastest = sent & lane_mask(FASTEST);
            for leg in route {
                let limited = f32x4::splat(quotas[leg]).cmp_eq(sent) & one_limited;
                sums[leg] = (sums[leg] + (load | limited)).fast_max(fastest);
            }
        }
    }

    /// Adds the sums of the last `sum_rates` to the links.
    pub fn add_to(&self, levels: &mut LinkLevels, is_tracked: bool) {
        let per_size = 1.0 / self.size_per_rate;
        for &LiveLeg { leg, level } in &self.live {
            let lanes = self.sums[usize::from(leg)].to_array().map(f64::from);
            let load = lanes[LOAD] * per_size;
            let fastest = lanes[FASTEST] * per_size;
            let sums = RateSums { load, limited: lanes[LIMITED], fastest };
            levels.add(&self.table.legs[usize::from(leg)], level, sums, is_tracked);
        }
    }

    /// The second pass: plays the step that `sum_rates` was last called for, and drops the flows
    /// that end.
    ///
    /// `visit` gets each flow's number, whether the flow ends, and if so, the share of its quota
    /// that it needed.
    pub fn advance(&mut self, visit: impl FnMut(u32, bool, f32)) {
        by_width!(self.advance_flows(visit));
    }

    fn advance_flows<const WIDTH: usize>(&mut self, mut visit: impl FnMut(u32, bool, f32)) {
        let FlowTable { width, routes, size: left, .. } = &mut self.table;
        let width = if WIDTH > 0 { WIDTH } else { *width };
        let mut kept = 0;
        // Whether a flow ends cannot be predicted, so nothing here branches on it. Every flow is
        // copied down, and one that ends is overwritten by the next.
        for flow in 0..left.len() {
            let route = flow * width..(flow + 1) * width;
            let quotas = routes[route.clone()].iter().map(|&leg| self.quotas[usize::from(leg)]);
            let quota = quotas.fold(f32::MAX, fast_min);
            let ends = left[flow] <= quota * (1.0 + ROUNDING);
            visit(self.numbers[flow], ends, fast_min(left[flow] / quota, 1.0));
            left[kept] = left[flow] - quota;
            self.numbers[kept] = self.numbers[flow];
            routes.copy_within(route, kept * width);
            kept += usize::from(!ends);
        }
        left.truncate(kept);
        self.numbers.truncate(kept);
        routes.truncate(kept * width);
    }
}

/// Turns the share of its quota that each ended flow needed into the share of the step after which
/// it ended.
///
/// The second share is larger, because the remaining flows speed up as others end, as flows on one
/// link would. `still_sending` is the number of flows that do not end in the step.
pub fn allow_for_rising_rates(ended: &mut [EndInStep], still_sending: usize) {
    const PARTS: usize = 16;
    if ended.is_empty() || still_sending < ended.len() / 2 {
        return;
    }
    let part_of = |share: f64| ((share * PARTS as f64) as usize).min(PARTS - 1);
    let mut ending = [0.0; PARTS];
    ended.iter().for_each(|end| ending[part_of(end.share)] += 1.0);
    // `sent[part]` is the total that all flows have sent by the start of that part of the quota.
    let mut sent = [0.0; PARTS + 1];
    let mut sending = (still_sending + ended.len()) as f64;
    for part in 0..PARTS {
        sent[part + 1] = sent[part] + sending - ending[part] / 2.0;
        sending -= ending[part];
    }
    for EndInStep { share, .. } in ended {
        let part = part_of(*share);
        let within = *share * PARTS as f64 - part as f64;
        *share = (sent[part] + within * (sent[part + 1] - sent[part])) / sent[PARTS];
    }
}

fn lowest_level(uses: &[LinkUse], levels: &[f64]) -> f64 {
    uses.iter().map(|&(link, _)| levels[link as usize]).fold(f64::INFINITY, fast_min)
}

/// Returns the smaller of two numbers in one instruction, whereas `f64::min` takes several to
/// handle NaN.
#[inline]
fn fast_min<T: PartialOrd>(a: T, b: T) -> T {
    if b < a { b } else { a }
}
