//! Routes patterns of traffic, and folds them into the few transfers that the engine plays.

mod bands;
mod detouring;
mod lister;
mod resources;
mod summed;

use crate::colour::Classes;
use crate::fabric::{LinkId, Zone};
use crate::fold::{self, Counted};
use crate::routing::{Router, Routing};
use crate::traffic::{
    Body, Budget, Exchange, KeepGoing, LowerError, MAX_FLOWS, MAX_USES, Pattern, Routed, Streams,
};
pub use detouring::DetourRequest;
use detouring::Plans;
use lister::Lister;
use resources::{Resources, renumber_densely};
use summed::Summed;

pub struct Options {
    pub routing: Routing,
    /// Given to spray off the shortest paths too.
    pub detours: Option<DetourRequest>,
    /// Whether the engine will need the streams, because pauses can spread.
    pub lists_streams: bool,
    pub fold: bool,
    /// An exchange with more flows than this is counted from the structure, and never listed.
    pub most_listed: usize,
    /// The work that exchanges may take flow by flow. Past it, they are summed link by link.
    pub budget: Option<usize>,
}

#[derive(Default)]
pub struct Lowered {
    /// One transfer for each kind of flow, over classes of links.
    pub kinds: Routed,
    pub capacity: Vec<f64>,
    /// One link of each class.
    pub example: Vec<LinkId>,
    /// For each class: how many parallel links one member bundles, or 0 if it is a flow's only way.
    pub sprayed_links: Vec<u32>,
    /// The links that carry anything.
    pub members: Vec<Member>,
    /// Whether any flows that go at their own rates were summed.
    pub is_estimate: bool,
    /// By pattern: whether its split was planned, with detours or without.
    pub is_planned: Vec<bool>,
    /// Whether any pattern keeps to its shortest paths because it was too large to plan detours for.
    pub lacks_detours: bool,
    /// An exchange that is paced or summed has none.
    pub streams: Streams,
}

pub struct Member {
    pub link: LinkId,
    pub class: u32,
    /// Its share of what one resource of that class carries, since a resource may bundle links.
    pub share: f64,
}

pub fn lower(
    router: &Router,
    patterns: &[Pattern],
    options: &Options,
    keep_going: KeepGoing,
) -> Result<Lowered, LowerError> {
    let has_detours = [Zone::Inside, Zone::Network].iter().any(|&zone| router.has_detours(zone));
    let plans = match options.detours.as_ref().filter(|_| has_detours) {
        Some(request) => detouring::plan_all(router, patterns, request, keep_going)?,
        None => Plans::none(patterns.len()),
    };
    let job = Job { router, patterns, options, plans };
    let exchanges = || patterns.iter().filter_map(|pattern| Some((pattern, pattern.exchange()?)));
    let can_sum = |(pattern, _): (&Pattern, _)| summed::is_possible(pattern, options.routing);
    let Some(work) = options.budget.filter(|_| exchanges().any(can_sum)) else {
        return lower_with(&job, Budget::unlimited(), |_| false, keep_going);
    };
    match lower_with(&job, Budget::of(work), |_| false, keep_going) {
        Err(LowerError::OverBudget | LowerError::TooManyFlows(_) | LowerError::TooManyUses) => {
            // Exchanges that fit in the budget together stay exact, however large the others are.
            let share = work / exchanges().count();
            let is_summed = |pattern: &Pattern| {
                summed::is_possible(pattern, options.routing)
                    && pattern.exchange().is_some_and(|one| one.least_work() * SLACK >= share)
            };
            lower_with(&job, Budget::unlimited(), is_summed, keep_going)
        }
        exact => exact,
    }
}

/// A route on a damaged Clos can take this many times the least work.
const SLACK: usize = 100;

/// What stays the same from one attempt to the next.
struct Job<'a> {
    router: &'a Router,
    patterns: &'a [Pattern],
    options: &'a Options,
    plans: Plans,
}

fn lower_with(
    &Job { router, patterns, options, ref plans }: &Job,
    mut budget: Budget,
    is_summed: impl Fn(&Pattern) -> bool,
    keep_going: KeepGoing,
) -> Result<Lowered, LowerError> {
    let mut resources = Resources::new(router, patterns, options.routing);
    let is_clos = router.has_tiers && !router.is_flat;
    let structural = options.fold && resources.routing == Routing::Spray && is_clos;
    let is_counted = |exchange: &Exchange| {
        structural && exchange.shares.is_none() && exchange.flows > options.most_listed
    };
    let is_listed = |one: &&Pattern| !is_summed(one) && !one.exchange().is_some_and(is_counted);
    refuse_too_many(patterns.iter().filter(is_listed), budget)?;
    let mut lister = Lister::new(&resources, keep_going);
    let (mut counted, mut sums, mut number) = (Vec::new(), Vec::new(), 0);
    for (place, pattern) in patterns.iter().enumerate() {
        lister.walker.enter(pattern, plans.detours[place].clone().filter(|all| !all.is_empty()));
        let is_paced = pattern.exchange().is_some_and(|exchange| exchange.paced);
        lister.lists_streams = options.lists_streams && !is_paced && !is_summed(pattern);
        match &pattern.body {
            Body::Flows { size, hops, pins, apart } => {
                let numbers = (0..).map(|flow| number + flow * u32::from(*apart));
                lister.list_flows(numbers, size, hops, pins)?;
            }
            Body::Exchange(exchange) if is_summed(pattern) => {
                sums.push(Summed::of(number, exchange, resources.routing, &mut lister)?);
            }
            Body::Exchange(exchange) if is_counted(exchange) => {
                counted.push(Counted { number, exchange, pattern });
            }
            Body::Exchange(exchange) => lister.list_exchange(number, exchange, 0.0, &mut budget)?,
        }
        number += pattern.count_numbers();
    }
    let Lister { mut routed, mut streams, mut walker, keep_going, .. } = lister;
    bands::add_as_transfers(&sums, &mut routed, &mut resources);
    // Counting needs the whole fabric. Listed flows cost only as much as they touch.
    let touched = match counted.is_empty() {
        true => renumber_densely(&mut routed, resources.count()),
        false => (0..resources.count() as u32).collect(),
    };
    let (classes, kinds) = if options.fold {
        let colours = touched.iter().map(|&resource| resources.colour(resource)).collect();
        let folded = fold::fold(&mut walker, colours, routed, &counted, &mut budget, keep_going)?;
        streams.all.iter_mut().for_each(|one| one.flow = folded.kind_of[one.flow as usize]);
        (folded.classes, folded.kinds)
    } else {
        (Classes::apart(touched.len()), routed)
    };
    spend_on_playing(patterns, &kinds, &mut budget)?;
    let is_estimate = sums.iter().any(|sum| !sum.is_paced);
    let is_planned = plans.detours.iter().map(Option::is_some).collect();
    let lacks_detours = plans.is_incomplete;
    Ok(Lowered {
        is_estimate,
        is_planned,
        lacks_detours,
        streams,
        ..resources.finish(&touched, &classes, kinds)
    })
}

fn refuse_too_many<'p>(
    listed: impl Iterator<Item = &'p Pattern>,
    mut budget: Budget,
) -> Result<(), LowerError> {
    let (mut flows, mut hops) = (0, 0);
    for pattern in listed {
        match &pattern.body {
            Body::Flows { size, .. } => flows += size.len(),
            Body::Exchange(exchange) => {
                budget.spend(exchange.least_work())?;
                *(if exchange.paced { &mut hops } else { &mut flows }) += exchange.flows;
            }
        }
    }
    if flows > MAX_FLOWS {
        return Err(LowerError::TooManyFlows(flows));
    }
    if hops > MAX_USES { Err(LowerError::TooManyUses) } else { Ok(()) }
}

/// Charges for the kinds of the exchanges whose flows each go at their own rate.
fn spend_on_playing(
    patterns: &[Pattern],
    kinds: &Routed,
    budget: &mut Budget,
) -> Result<(), LowerError> {
    let is_free = |pattern: &Pattern| pattern.exchange().is_some_and(|one| !one.paced);
    let by_number = patterns.iter().flat_map(|one| (0..one.count_numbers()).map(|_| is_free(one)));
    let is_free: Vec<bool> = by_number.collect();
    let free = (0..kinds.flows.len()).filter(|&kind| is_free[kinds.flows[kind].pattern as usize]);
    budget.spend(free.map(|kind| Budget::PLAYING * kinds.uses[kind].len()).sum())
}
