//! Finds what patterns ask of a flat network, and has detours planned for that.
//!
//! Lowering does not know which patterns will run at once. So the caller sorts them into sets that
//! are planned together, and each is weighed by the bytes that it carries in all.

use std::sync::Arc;

use crate::fabric::NodeId;
use crate::ragged::Ragged;
use crate::routing::detours::{self, Detours};
use crate::routing::{Router, Routing, Walker};
use crate::traffic::{Body, KeepGoing, LowerError, Pattern, Tally};

/// Exchanges with more flows than this keep to their shortest paths.
const MAX_PLANNED_FLOWS: usize = 4_200_000;
/// Detours put a flow on many more links, so they must beat the shortest paths by this factor.
const WORTHWHILE: f64 = 1.03;
/// Several collectives may not run at once after all, and their detours would tie them together.
const WORTHWHILE_IF_MANY: f64 = 1.15;

pub struct DetourRequest {
    /// By pattern: the set that it is planned with, counted from 0.
    pub set: Vec<u32>,
    /// By pattern number.
    pub bytes: Vec<f64>,
}

pub struct Plans {
    /// By pattern. They are empty where the shortest paths are good enough.
    pub detours: Vec<Option<Arc<Detours>>>,
    /// Whether any pattern was too large to plan for.
    pub is_incomplete: bool,
}

impl Plans {
    pub fn none(patterns: usize) -> Self {
        Self { detours: vec![None; patterns], is_incomplete: false }
    }
}

pub fn plan_all(
    router: &Router,
    patterns: &[Pattern],
    request: &DetourRequest,
    keep_going: KeepGoing,
) -> Result<Plans, LowerError> {
    let (mut plans, mut bytes) = (Plans::none(patterns.len()), &request.bytes[..]);
    let mut weighed = Vec::new();
    for pattern in patterns {
        let own;
        (own, bytes) = bytes.split_at(pattern.count_numbers() as usize);
        weighed.push((pattern, own));
    }
    let sets = Ragged::grouped(patterns.len(), request.set.iter().copied().zip(0..patterns.len()));
    for set in sets.rows().filter(|set| !set.is_empty()) {
        let members: Vec<_> = set.iter().map(|&place| weighed[place]).collect();
        let planned = plan_together(router, &members, keep_going)?;
        plans.is_incomplete |= planned.is_none();
        let planned = planned.map(Arc::new);
        set.iter().for_each(|&place| plans.detours[place] = planned.clone());
    }
    Ok(plans)
}

/// Each pattern comes with the bytes of its numbers.
fn plan_together(
    router: &Router,
    patterns: &[(&Pattern, &[f64])],
    keep_going: KeepGoing,
) -> Result<Option<Detours>, LowerError> {
    let exchanges = patterns.iter().filter_map(|(pattern, _)| pattern.exchange());
    if exchanges.map(|exchange| exchange.flows).sum::<usize>() > MAX_PLANNED_FLOWS {
        return Ok(None);
    }
    let mut walker = Walker::new(router, Routing::Spray);
    walker.segments.demands = Some(Default::default());
    // What crosses the bundles that no detour can avoid.
    let (mut elsewhere, mut hops) = (Tally::new(router.bundles.all.len()), 0_usize);
    for &(pattern, bytes) in patterns {
        walker.enter(pattern, None);
        let mut ask = |src: NodeId, dst: NodeId, size: f64| {
            hops += 1;
            if hops.is_multiple_of(1024) && !keep_going() {
                return Err(LowerError::Interrupted);
            }
            walker.hop(src, dst, size).ok_or(LowerError::NoRoute { src, dst })?;
            elsewhere.add(walker.route.uses.drain(..));
            Ok(())
        };
        match &pattern.body {
            Body::Exchange(exchange) => {
                exchange.for_each_flow(router, |src, dst, size| ask(src, dst, size * bytes[0]))?
            }
            Body::Flows { size, hops, apart, .. } => {
                for (flow, hops) in hops.rows().enumerate() {
                    let size = size[flow] * bytes[if *apart { flow } else { 0 }];
                    hops.iter().try_for_each(|hop| ask(hop.src, hop.dst, size * hop.weight))?;
                }
            }
        }
    }
    let busy = elsewhere.drain().map(|(id, load)| load / router.bundle(id).capacity);
    let enough = busy.fold(0.0, f64::max);
    let demands = walker.segments.demands.take().unwrap_or_default().into_values();
    let are_sends = matches!(patterns[0].0.body, Body::Flows { apart: true, .. });
    let worthwhile = if are_sends || patterns.len() == 1 { WORTHWHILE } else { WORTHWHILE_IF_MANY };
    detours::plan(router, demands.collect(), enough, worthwhile, keep_going)
}
