//! Finds what patterns ask of a flat network, and has detours planned for that.
//!
//! A collective is planned as if it ran alone, which is how it is tuned too. Sends are many small
//! patterns, so they are all planned together, each weighed by the bytes that it carries in all.

use std::sync::Arc;

use crate::fabric::NodeId;
use crate::routing::detours::{self, Detours};
use crate::routing::{Router, Routing, Walker};
use crate::traffic::{Body, KeepGoing, LowerError, Pattern, Tally};

/// An exchange with more flows than this keeps to its shortest paths.
const MAX_PLANNED_FLOWS: usize = 4_200_000;

pub struct Plans {
    /// By pattern.
    pub detours: Vec<Option<Arc<Detours>>>,
    /// Whether any pattern was too large to plan for.
    pub is_incomplete: bool,
}

impl Plans {
    pub fn none(patterns: usize) -> Self {
        Self { detours: vec![None; patterns], is_incomplete: false }
    }
}

/// `bytes` has a figure for each pattern number.
pub fn plan_all(
    router: &Router,
    patterns: &[Pattern],
    bytes: &[f64],
    keep_going: KeepGoing,
) -> Result<Plans, LowerError> {
    let mut plans = Plans::none(patterns.len());
    let (mut sends, mut groups, mut first) = (Vec::new(), Vec::new(), 0);
    for (place, pattern) in patterns.iter().enumerate() {
        let numbers = first..first + pattern.count_numbers() as usize;
        first = numbers.end;
        match pattern.body {
            Body::Flows { apart: true, .. } => sends.push((place, &bytes[numbers])),
            _ => groups.push(vec![(place, &[][..])]),
        }
    }
    for group in groups.iter().chain([&sends]).filter(|group| !group.is_empty()) {
        let members: Vec<_> = group.iter().map(|&(at, bytes)| (&patterns[at], bytes)).collect();
        let planned = plan_together(router, &members, keep_going)?;
        plans.is_incomplete |= planned.is_none();
        let planned = planned.filter(|detours| !detours.is_empty()).map(Arc::new);
        group.iter().for_each(|&(place, _)| plans.detours[place] = planned.clone());
    }
    Ok(plans)
}

/// Each pattern comes with the bytes of its flows, if those are apart.
fn plan_together(
    router: &Router,
    patterns: &[(&Pattern, &[f64])],
    keep_going: KeepGoing,
) -> Result<Option<Detours>, LowerError> {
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
            Body::Exchange(exchange) if exchange.flows > MAX_PLANNED_FLOWS => return Ok(None),
            Body::Exchange(exchange) => exchange.for_each_flow(router, 0.0, ask)?,
            Body::Flows { size, hops, .. } => {
                for (flow, hops) in hops.rows().enumerate() {
                    let size = size[flow] * bytes.get(flow).unwrap_or(&1.0);
                    hops.iter().try_for_each(|hop| ask(hop.src, hop.dst, size * hop.weight))?;
                }
            }
        }
    }
    let busy = elsewhere.drain().map(|(id, load)| load / router.bundle(id).capacity);
    let enough = busy.fold(0.0, f64::max);
    let demands = walker.segments.demands.take().unwrap_or_default().into_values();
    detours::plan(router, demands.collect(), enough, keep_going)
}
