//! The flows of one task that are under way, and how long a step they allow.

use super::active_table::{ActiveTable, TableSource};
use crate::engine::crowd::{Crowd, FlowTable, FlowTableBuilder};
use crate::engine::sharing::BeginningFlow;
use crate::engine::transfers::{RANGE, Transfers};
use crate::threads;
use crate::traffic::LinkUse;

/// If a task has no more flows than this, they are *tracked*: a step ends where one of them does.
const MAX_TRACKED: usize = 8;
/// The length of a step is chosen from a sample of this many of a task's flows.
const SAMPLE_SIZE: usize = 256;
const FLOWS_PER_TABLE: usize = 1 << 16;
/// Steps get cheaper as flows end. So the share of flows that may end in one step falls with this
/// power of the share that is left.
const REFINEMENT: f64 = 0.1;
/// A task with fewer flows than this is as cheap as the tail of a task this large, and so gets the
/// same steps.
const MIN_PEAK: usize = 50_000;
/// The largest share of a task's flows that a usual step ends.
const MAX_ENDING_SHARE: f64 = 0.8;

/// No step needs to be shorter than this share of a task's age, at a coarseness of 1.
const SHORTEST_STEP: f64 = 0.002;
/// In a step no longer than this share of a task's age, at a coarseness of 1, most of the task's
/// flows may end together.
const LAST_STEP: f64 = 0.1;

/// One flow's state at the present levels.
pub struct FlowSample {
    pub bytes_left: f64,
    pub rate: f64,
}

impl FlowSample {
    pub fn seconds_left(self) -> f64 {
        self.bytes_left / self.rate
    }
}

pub struct ActiveTask {
    pub task: u32,
    pub began: f64,
    pub tables: Vec<ActiveTable>,
    /// The most flows that it has had under way at once.
    pub peak: usize,
}

/// The lengths of step that a task allows, in seconds.
pub struct StepLimits {
    /// The length to try first.
    pub usual: f64,
    /// In a step longer than this, so many flows end that they no longer reveal the levels of their
    /// links.
    pub longest: f64,
}

impl StepLimits {
    pub const ANY: Self = Self { usual: f64::INFINITY, longest: f64::INFINITY };

    /// Returns the stricter of each limit.
    pub fn and(self, other: Self) -> Self {
        Self { usual: self.usual.min(other.usual), longest: self.longest.min(other.longest) }
    }
}

impl ActiveTask {
    pub fn len(&self) -> usize {
        self.tables.iter().map(ActiveTable::len).sum()
    }

    pub fn is_tracked(&self) -> bool {
        self.len() <= MAX_TRACKED
    }

    /// Returns all the flows, or an even sample of them if there are many.
    pub fn sample(&self, levels: &[f64]) -> impl Iterator<Item = FlowSample> {
        let count = self.len();
        let samples = count.min(SAMPLE_SIZE);
        let mut tables = self.tables.iter();
        // `first` is the index, among all the task's flows, of the current table's first flow.
        let mut table = tables.next();
        let mut first = 0;
        (0..samples).filter_map(move |part| {
            // Pick a random flow from each part, because a fixed stride could meet only the flows
            // of one rail.
            let start = part * count / samples;
            let end = (part + 1) * count / samples;
            let index = start + crate::colour::mix(0, part as u64) as usize % (end - start);
            while index >= first + table?.len() {
                first += table?.len();
                table = tables.next();
            }
            let flow = index - first;
            Some(FlowSample {
                bytes_left: table?.bytes_left(flow),
                rate: table?.rate(flow, levels),
            })
        })
    }

    pub fn shortest_step(&self, now: f64, coarseness: f64) -> f64 {
        SHORTEST_STEP * (coarseness * (now - self.began))
    }

    /// Returns the steps that the task allows. A usual step ends about the share `coarseness` of a
    /// large task's flows.
    pub fn step_limits(&self, levels: &[f64], now: f64, coarseness: f64) -> StepLimits {
        let mut seconds_left: Vec<f64> =
            self.sample(levels).map(FlowSample::seconds_left).collect();
        seconds_left.sort_unstable_by(f64::total_cmp);
        let count = seconds_left.len() as f64;
        let scale = coarseness * (now - self.began);
        let ending_share = coarseness.min(MAX_ENDING_SHARE)
            * (self.len() as f64 / self.peak.max(MIN_PEAK) as f64).powf(REFINEMENT);
        let quantile = |share: f64| seconds_left[(share * count) as usize];
        let until_some_end = quantile(ending_share);
        let until_most_end = quantile((1.0 + ending_share) / 2.0);
        // The flows that end leave their bandwidth to the rest, so the step is shorter than
        // `until_some_end`.
        let usual =
            seconds_left.iter().map(|seconds| seconds.min(until_some_end)).sum::<f64>() / count;
        let longest = until_most_end.max(2.0 * LAST_STEP * scale);
        StepLimits {
            usual: usual.min(longest / 2.0).max(self.shortest_step(now, coarseness)),
            longest,
        }
    }
}

/// Builds the tables for some transfers that are one flow each.
pub fn tables_of_flows(transfers: &Transfers, flows: &[BeginningFlow]) -> Vec<ActiveTable> {
    let build = |flows: &[BeginningFlow]| {
        let mut builder = FlowTableBuilder::default();
        let mut numbers = Vec::<Vec<u32>>::new();
        let unit = flows.iter().map(|flow| flow.bytes).fold(1.0 / RANGE, f64::max);
        let mut uses = Vec::new();
        let mut route = Vec::new();
        for &BeginningFlow { flow, bytes } in flows {
            let takes_time = |&(link, coefficient): &LinkUse| {
                transfers.can_slow(flow as usize, link, coefficient)
            };
            uses.clear();
            uses.extend(transfers.hops(flow as usize).filter(takes_time));
            route.clear();
            builder.add_links(&uses, &mut route);
            let table = builder.add_flow((), bytes / unit, &route);
            numbers.resize_with(numbers.len().max(table + 1), Vec::new);
            numbers[table].push(flow);
        }
        let tables = builder.into_tables().into_iter().zip(numbers);
        tables
            .map(|(table, numbers)| ActiveTable::new(TableSource::Transfers, table, unit, numbers))
            .collect()
    };
    let built: Vec<Vec<_>> = threads::map(flows.chunks(FLOWS_PER_TABLE).collect(), build);
    built.into_iter().flatten().collect()
}

/// Copies the tables of a transfer's crowd, onto that transfer's links and scaled to its size.
pub fn tables_of_crowd(transfers: &Transfers, transfer: u32, crowd: &Crowd) -> Vec<ActiveTable> {
    let mut hops: Vec<LinkUse> = transfers.hops(transfer as usize).collect();
    hops.sort_unstable_by_key(|&(link, _)| link);
    let scale = transfers.size[transfer as usize] / crowd.mean_size;
    let activate = |(index, table): (usize, &FlowTable)| {
        let mut table = table.clone();
        for (link, coefficient) in table.legs.values_mut() {
            let rank = *link as usize;
            let (transfer_link, transfer_coefficient) = hops[rank];
            *link = transfer_link;
            *coefficient = *coefficient * transfer_coefficient / crowd.coefficient[rank];
        }
        let numbers = (0..table.size.len() as u32).collect();
        ActiveTable::new(TableSource::Crowd { transfer, index }, table, scale, numbers)
    };
    threads::map(crowd.tables.iter().enumerate().collect(), activate)
}
