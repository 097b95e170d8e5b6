//! Routes patterns of traffic, and folds them into the few transfers that the engine plays.

mod crowds;
mod detouring;
mod lister;
mod resources;
mod summed;

use rustc_hash::FxHashSet;

use crate::colour::{Classes, mix};
use crate::engine::Crowd;
use crate::fabric::{LinkId, Zone};
use crate::fold::{self, Counted, Folded};
use crate::routing::{Router, Routing};
use crate::traffic::{
    Body, Budget, Exchange, KeepGoing, LowerError, MAX_FLOWS, MAX_USES, Pattern, Routed, Streams,
};
use crowds::Unplaced;
pub use detouring::DetourRequest;
use detouring::Plans;
use lister::Lister;
use resources::{Resources, renumber_densely};

pub struct Options {
    pub routing: Routing,
    /// Given to spray off the shortest paths too.
    pub detours: Option<DetourRequest>,
    /// Whether the engine will need the streams, because pauses can spread.
    pub lists_streams: bool,
    pub fold: bool,
    /// An exchange with more flows than this is counted from the structure, and never listed.
    pub most_listed: usize,
    /// The work that exchanges may take when played exactly. Past it, they are summed or crowds.
    pub budget: Option<usize>,
    /// Whether exchanges of equal flows are taken to meet no other traffic, and so can be summed.
    pub sums_equal_flows: bool,
    /// Fewer flows are quicker to play exactly than as a crowd.
    pub least_crowd: usize,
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
    /// The kinds that stand for many flows of their own sizes.
    pub crowds: Vec<(u32, Crowd)>,
    /// The kinds in which equal flows were summed. They are right only where they run alone.
    pub summed: Vec<u32>,
    /// Whether it would take too long to play exactly.
    pub is_crowded: bool,
    /// By pattern: whether its split was planned, with detours or without.
    pub is_planned: Vec<bool>,
    /// Whether any pattern keeps to its shortest paths because it was too large to plan detours for.
    pub lacks_detours: bool,
    /// An exchange that is paced, summed or a crowd has none.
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
    let exactly = vec![Manner::Exact; patterns.len()];
    let can_sum = |pattern: &Pattern| summed::is_possible(pattern, options.routing);
    let Some(work) = options.budget.filter(|_| patterns.iter().any(can_sum)) else {
        return lower_with(&job, Budget::unlimited(), &exactly, keep_going);
    };
    match lower_with(&job, Budget::of(work), &exactly, keep_going) {
        Err(LowerError::OverBudget | LowerError::TooManyFlows(_) | LowerError::TooManyUses) => {
            let share = work / patterns.iter().filter_map(Pattern::exchange).count();
            let manners: Vec<_> = (0..patterns.len()).map(|at| job.manner(at, share)).collect();
            lower_with(&job, Budget::unlimited(), &manners, keep_going)
        }
        exact => exact,
    }
}

/// How a pattern reaches the engine.
#[derive(Clone, Copy, PartialEq)]
enum Manner {
    /// Listed or counted, and then folded.
    Exact,
    /// The same, but the engine may play its flows in steps.
    Listed,
    Summed,
    Crowded,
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

impl Job<'_> {
    /// For a pattern among others that together are over the budget, of which it has a `share`.
    fn manner(&self, place: usize, share: usize) -> Manner {
        let (pattern, options) = (&self.patterns[place], self.options);
        // Exchanges that fit in the budget together stay exact, however large the others are.
        let is_large = |one: &&Exchange| one.least_work().saturating_mul(SLACK) >= share;
        let Some(exchange) = pattern.exchange().filter(is_large) else { return Manner::Exact };
        let streams = exchange.flows.saturating_mul(pattern.queue_pairs as usize);
        if !summed::is_possible(pattern, options.routing) {
            Manner::Listed
        } else if self.is_paced(place) {
            Manner::Summed
        } else if options.lists_streams && streams <= MAX_FLOWS {
            Manner::Listed
        } else if options.sums_equal_flows && exchange.shares.is_none() {
            Manner::Summed
        } else if (options.least_crowd..=crowds::MAX_FLOWS).contains(&exchange.flows) {
            Manner::Crowded
        } else {
            Manner::Listed
        }
    }

    /// A split is planned for flows that all end together, so an exchange that has one is paced too.
    fn is_paced(&self, place: usize) -> bool {
        self.plans.detours[place].is_some()
            || self.patterns[place].exchange().is_some_and(|exchange| exchange.paced)
    }
}

fn lower_with(
    job @ &Job { router, patterns, options, ref plans }: &Job,
    mut budget: Budget,
    manners: &[Manner],
    keep_going: KeepGoing,
) -> Result<Lowered, LowerError> {
    let resources = Resources::new(router, patterns, options.routing);
    let is_clos = router.has_tiers && !router.is_flat;
    let structural = options.fold && resources.routing == Routing::Spray && is_clos;
    let is_counted = |exchange: &Exchange| {
        structural && exchange.shares.is_none() && exchange.flows > options.most_listed
    };
    let listed = patterns.iter().zip(manners).filter(|(pattern, manner)| {
        matches!(manner, Manner::Exact | Manner::Listed)
            && !pattern.exchange().is_some_and(is_counted)
    });
    refuse_too_many(listed.map(|(pattern, _)| pattern), budget)?;
    let mut lister = Lister::new(&resources, keep_going);
    let (mut counted, mut crowds, mut summed, mut number) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for (place, (pattern, &manner)) in patterns.iter().zip(manners).enumerate() {
        lister.walker.enter(pattern, plans.detours[place].clone().filter(|all| !all.is_empty()));
        let is_paced = pattern.exchange().is_some_and(|exchange| exchange.paced);
        lister.lists_streams = options.lists_streams && !is_paced;
        match &pattern.body {
            Body::Flows { size, hops, pins, apart } => {
                let numbers = (0..).map(|flow| number + flow * u32::from(*apart));
                lister.list_flows(numbers, size, hops, pins)?;
            }
            Body::Exchange(exchange) if manner == Manner::Summed => {
                let first = lister.routed.flows.len();
                summed::add(number, exchange, resources.routing, &mut lister)?;
                summed.extend((first..lister.routed.flows.len()).filter(|_| !job.is_paced(place)));
            }
            Body::Exchange(exchange) if manner == Manner::Crowded => {
                let both = (pattern, exchange);
                crowds.extend(crowds::add(number, both, resources.routing, &mut lister)?);
            }
            Body::Exchange(exchange) if is_counted(exchange) => {
                counted.push(Counted { number, exchange, pattern });
            }
            Body::Exchange(exchange) => lister.list_exchange(number, exchange, &mut budget)?,
        }
        number += pattern.count_numbers();
    }
    let Lister { mut routed, mut streams, mut walker, keep_going, .. } = lister;
    // Counting needs the whole fabric. Listed flows cost only as much as they touch.
    let touched = match counted.is_empty() {
        true => renumber_densely(&mut routed, resources.count()),
        false => (0..resources.count() as u32).collect(),
    };
    let Folded { classes, kinds, kind_of } = if options.fold {
        // Links that carry the same sum of a crowd still carry different flows.
        let apart: FxHashSet<u32> = crowds.iter().flat_map(Unplaced::resources).copied().collect();
        let colour = |&resource: &u32| match apart.contains(&resource) {
            true => mix(0, resource.into()),
            false => resources.colour(resource),
        };
        let colours = touched.iter().map(colour).collect();
        fold::fold(&mut walker, colours, routed, &counted, &mut budget, keep_going)?
    } else {
        let kind_of = (0..routed.flows.len() as u32).collect();
        Folded { classes: Classes::apart(touched.len()), kinds: routed, kind_of }
    };
    streams.all.iter_mut().for_each(|one| one.flow = kind_of[one.flow as usize]);
    spend_on_playing(patterns, &kinds, &mut budget)?;
    let lowered = resources.finish(&touched, &classes, kinds);
    let place = |crowd: Unplaced| {
        let kind = kind_of[crowd.flow];
        (kind, crowd.on_classes(&lowered.kinds.uses[kind as usize]))
    };
    Ok(Lowered {
        crowds: crowds.into_iter().map(place).collect(),
        summed: summed.into_iter().map(|flow| kind_of[flow]).collect(),
        is_crowded: manners.iter().any(|one| matches!(one, Manner::Listed | Manner::Crowded)),
        is_planned: plans.detours.iter().map(Option::is_some).collect(),
        lacks_detours: plans.is_incomplete,
        streams,
        ..lowered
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
