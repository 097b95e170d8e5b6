//! Finds the demands that patterns put on a flat network, and has detours planned for them.
//!
//! Lowering does not know which patterns will run at the same time. So the caller sorts the
//! patterns into sets that are planned together, and each pattern is weighted by the total bytes
//! that it carries.

use std::sync::Arc;

use crate::fabric::NodeId;
use crate::ragged::Ragged;
use crate::routing::detours::{self, Detours};
use crate::routing::{RouteWalker, Router, Routing};
use crate::traffic::{KeepGoing, LowerError, Pattern, PatternBody, Tally};

/// Exchanges with more flows than this keep to their shortest paths.
const MAX_PLANNED_FLOWS: usize = 4_200_000;
/// Detours put a flow on many more links, so they must beat the shortest paths by this factor.
const MIN_SPEEDUP: f64 = 1.03;
/// The factor for a set of several collectives. They may not run at the same time after all, and
/// their detours would make them share links.
const MIN_SPEEDUP_IF_MANY: f64 = 1.15;

pub struct DetourRequest {
    /// By pattern: the set that it is planned with, counted from 0.
    pub set: Vec<u32>,
    /// By pattern number: the total bytes that it carries.
    pub bytes: Vec<f64>,
}

pub struct DetourPlans {
    /// By pattern: its detours, or `None` if none were planned. The map is empty if the shortest
    /// paths are good enough.
    pub detours: Vec<Option<Arc<Detours>>>,
    /// Whether any pattern was too large to plan for.
    pub is_incomplete: bool,
}

impl DetourPlans {
    pub fn none(patterns: usize) -> Self {
        Self { detours: vec![None; patterns], is_incomplete: false }
    }
}

/// A pattern, with the total bytes of each of its pattern numbers.
#[derive(Clone, Copy)]
struct WeightedPattern<'p> {
    pattern: &'p Pattern,
    bytes: &'p [f64],
}

pub fn plan_all(
    router: &Router,
    patterns: &[Pattern],
    request: &DetourRequest,
    keep_going: KeepGoing,
) -> Result<DetourPlans, LowerError> {
    let mut plans = DetourPlans::none(patterns.len());
    let mut remaining = &request.bytes[..];
    let mut weighted = Vec::new();
    for pattern in patterns {
        let (bytes, rest) = remaining.split_at(pattern.count_numbers() as usize);
        weighted.push(WeightedPattern { pattern, bytes });
        remaining = rest;
    }
    let sets = Ragged::grouped(patterns.len(), request.set.iter().copied().zip(0..patterns.len()));
    for set in sets.rows().filter(|set| !set.is_empty()) {
        let members: Vec<_> = set.iter().map(|&index| weighted[index]).collect();
        let planned = plan_together(router, &members, keep_going)?;
        plans.is_incomplete |= planned.is_none();
        let planned = planned.map(Arc::new);
        set.iter().for_each(|&index| plans.detours[index] = planned.clone());
    }
    Ok(plans)
}

/// Plans the detours of one set of patterns, or returns `None` if the set is too large.
fn plan_together(
    router: &Router,
    patterns: &[WeightedPattern],
    keep_going: KeepGoing,
) -> Result<Option<Detours>, LowerError> {
    let exchanges = patterns.iter().filter_map(|weighted| weighted.pattern.exchange());
    if exchanges.map(|exchange| exchange.flows).sum::<usize>() > MAX_PLANNED_FLOWS {
        return Ok(None);
    }
    let mut walker = RouteWalker::new(router, Routing::Spray);
    walker.segments.demands = Some(Default::default());
    // The load on the bundles that no detour can avoid.
    let mut unavoidable = Tally::new(router.bundles.all.len());
    let mut hops = 0_usize;
    for &WeightedPattern { pattern, bytes } in patterns {
        walker.enter(pattern, None);
        let mut add_hop = |src: NodeId, dst: NodeId, size: f64| {
            hops += 1;
            if hops.is_multiple_of(1024) && !keep_going() {
                return Err(LowerError::Interrupted);
            }
            walker.hop(src, dst, size).ok_or(LowerError::NoRoute { src, dst })?;
            unavoidable.add(walker.route.uses.drain(..));
            Ok(())
        };
        match &pattern.body {
            PatternBody::Exchange(exchange) => exchange
                .for_each_flow(router, |src, dst, size| add_hop(src, dst, size * bytes[0]))?,
            PatternBody::Flows { size, hops, separate_patterns, .. } => {
                for (flow, hops) in hops.rows().enumerate() {
                    let size = size[flow] * bytes[if *separate_patterns { flow } else { 0 }];
                    hops.iter().try_for_each(|hop| add_hop(hop.src, hop.dst, size * hop.weight))?;
                }
            }
        }
    }
    let busy = unavoidable.drain().map(|(id, load)| load / router.bundle(id).capacity);
    let target_seconds = busy.fold(0.0, f64::max);
    let demands = walker.segments.demands.take().unwrap_or_default().into_values();
    let are_sends =
        matches!(patterns[0].pattern.body, PatternBody::Flows { separate_patterns: true, .. });
    let min_speedup =
        if are_sends || patterns.len() == 1 { MIN_SPEEDUP } else { MIN_SPEEDUP_IF_MANY };
    detours::plan(router, demands.collect(), target_seconds, min_speedup, keep_going)
}
