//! Lowering: routes patterns of traffic, and folds them into the few transfers that the engine
//! plays.
//!
//! Every pattern is first lowered exactly. If that would exceed the budget of work, the large
//! exchanges are lowered again by a quicker `LoweringMethod`.

mod crowds;
mod detouring;
mod lister;
mod resources;
mod summed;

use rustc_hash::FxHashSet;

use crate::colour::{Classes, mix};
use crate::engine::Crowd;
use crate::fabric::{LinkId, Zone};
use crate::fold::{self, CountedExchange, Folded};
use crate::routing::{Router, Routing};
use crate::traffic::{
    Budget, Exchange, KeepGoing, LowerError, MAX_FLOWS, MAX_USES, Pattern, PatternBody,
    RoutedFlows, Streams,
};
use crowds::UnplacedCrowd;
use detouring::DetourPlans;
pub use detouring::DetourRequest;
use lister::FlowLister;
use resources::{Resources, renumber_densely};

pub struct LowerOptions {
    pub routing: Routing,
    /// If this is given, traffic may also be sprayed off the shortest paths.
    pub detours: Option<DetourRequest>,
    /// Whether the engine will need the streams, because pauses can spread.
    pub lists_streams: bool,
    pub fold: bool,
    /// An exchange with more flows than this is counted from the structure, and never listed.
    pub max_listed: usize,
    /// The work that exchanges may take when they are played exactly. Above it, they are summed or
    /// become crowds.
    pub budget: Option<usize>,
    /// Whether exchanges of equal flows are assumed to meet no other traffic, and so can be summed.
    pub sums_equal_flows: bool,
    /// An exchange with fewer flows than this is quicker to play exactly than as a crowd.
    pub min_crowd: usize,
}

#[derive(Default)]
pub struct Lowered {
    /// One transfer for each kind of flow, over classes of links.
    pub kinds: RoutedFlows,
    /// By class: the bandwidth of one of its resources.
    pub capacity: Vec<f64>,
    /// By class: one of its links.
    pub example: Vec<LinkId>,
    /// By class: the number of parallel links in one of its resources, or 0 if packets have no
    /// other links to choose from.
    pub sprayed_links: Vec<u32>,
    /// The links that carry any traffic.
    pub members: Vec<ClassMember>,
    /// The kinds that stand for many flows of different sizes, each with its crowd.
    pub crowds: Vec<(u32, Crowd)>,
    /// The kinds in which equal flows were summed. Their times are right only if they meet no other
    /// traffic.
    pub summed: Vec<u32>,
    /// Whether the traffic would take too long to play exactly.
    pub is_crowded: bool,
    /// By pattern: whether its split over paths was planned, with or without detours.
    pub is_planned: Vec<bool>,
    /// Whether any pattern keeps to its shortest paths because it was too large to plan detours
    /// for.
    pub lacks_detours: bool,
    /// The streams, if they were asked for. An exchange that is in lockstep, summed or a crowd has
    /// none.
    pub streams: Streams,
}

/// A link, with the class that it was folded into.
pub struct ClassMember {
    pub link: LinkId,
    pub class: u32,
    /// The link's share of what one resource of the class carries. It is less than 1 if the
    /// resource is a bundle of links.
    pub share: f64,
}

/// Routes and folds the patterns.
pub fn lower(
    router: &Router,
    patterns: &[Pattern],
    options: &LowerOptions,
    keep_going: KeepGoing,
) -> Result<Lowered, LowerError> {
    let has_detours = [Zone::Inside, Zone::Network].iter().any(|&zone| router.has_detours(zone));
    let plans = match options.detours.as_ref().filter(|_| has_detours) {
        Some(request) => detouring::plan_all(router, patterns, request, keep_going)?,
        None => DetourPlans::none(patterns.len()),
    };
    let lowering = Lowering { router, patterns, options, plans };
    let exactly = vec![LoweringMethod::Exact; patterns.len()];
    let can_sum = |pattern: &Pattern| summed::is_possible(pattern, options.routing);
    let Some(work) = options.budget.filter(|_| patterns.iter().any(can_sum)) else {
        return lower_with(&lowering, Budget::unlimited(), &exactly, keep_going);
    };
    match lower_with(&lowering, Budget::of(work), &exactly, keep_going) {
        Err(LowerError::OverBudget | LowerError::TooManyFlows(_) | LowerError::TooManyUses) => {
            let share = work / patterns.iter().filter_map(Pattern::exchange).count();
            let methods: Vec<_> =
                (0..patterns.len()).map(|index| lowering.method(index, share)).collect();
            lower_with(&lowering, Budget::unlimited(), &methods, keep_going)
        }
        exact => exact,
    }
}

/// How a pattern reaches the engine.
#[derive(Clone, Copy, PartialEq)]
enum LoweringMethod {
    /// Listed or counted, and then folded.
    Exact,
    /// Like `Exact`, but the engine may play the flows in steps of time.
    Listed,
    /// One transfer with the summed loads of all the flows.
    Summed,
    /// Every flow is routed and packed into a crowd, which the engine plays in steps of time.
    Crowded,
}

/// Routing an exchange on a damaged Clos can take this many times its `min_work`.
const MAX_WORK_FACTOR: usize = 100;

/// The inputs that stay the same from one attempt at lowering to the next.
struct Lowering<'a> {
    router: &'a Router,
    patterns: &'a [Pattern],
    options: &'a LowerOptions,
    plans: DetourPlans,
}

impl Lowering<'_> {
    /// Chooses the method for one pattern, when all the patterns together are over the budget.
    /// `share` is this pattern's part of the budget.
    fn method(&self, index: usize, share: usize) -> LoweringMethod {
        let pattern = &self.patterns[index];
        let options = self.options;
        // Exchanges that fit in the budget together stay exact, however large the others are.
        let is_large =
            |exchange: &&Exchange| exchange.min_work().saturating_mul(MAX_WORK_FACTOR) >= share;
        let Some(exchange) = pattern.exchange().filter(is_large) else {
            return LoweringMethod::Exact;
        };
        let streams = exchange.flows.saturating_mul(pattern.queue_pairs as usize);
        if !summed::is_possible(pattern, options.routing) {
            LoweringMethod::Listed
        } else if self.is_lockstep(index) {
            LoweringMethod::Summed
        } else if options.lists_streams && streams <= MAX_FLOWS {
            LoweringMethod::Listed
        } else if options.sums_equal_flows && exchange.shares.is_none() {
            LoweringMethod::Summed
        } else if (options.min_crowd..=crowds::MAX_FLOWS).contains(&exchange.flows) {
            LoweringMethod::Crowded
        } else {
            LoweringMethod::Listed
        }
    }

    /// Returns whether a pattern's flows advance in lockstep. A split is planned for flows that all
    /// end together, so an exchange with a planned split also counts.
    fn is_lockstep(&self, index: usize) -> bool {
        self.plans.detours[index].is_some()
            || self.patterns[index].exchange().is_some_and(|exchange| exchange.lockstep)
    }
}

fn lower_with(
    lowering @ &Lowering { router, patterns, options, ref plans }: &Lowering,
    mut budget: Budget,
    methods: &[LoweringMethod],
    keep_going: KeepGoing,
) -> Result<Lowered, LowerError> {
    let resources = Resources::new(router, patterns, options.routing);
    let is_clos = router.has_tiers && !router.is_flat;
    let can_count = options.fold && resources.routing == Routing::Spray && is_clos;
    let is_counted = |exchange: &Exchange| {
        can_count && exchange.shares.is_none() && exchange.flows > options.max_listed
    };
    let listed = patterns.iter().zip(methods).filter(|(pattern, method)| {
        matches!(method, LoweringMethod::Exact | LoweringMethod::Listed)
            && !pattern.exchange().is_some_and(is_counted)
    });
    refuse_too_many(listed.map(|(pattern, _)| pattern), budget)?;
    let mut lister = FlowLister::new(&resources, keep_going);
    let mut counted = Vec::new();
    let mut crowds = Vec::new();
    let mut summed = Vec::new();
    let mut number = 0;
    for (index, (pattern, &method)) in patterns.iter().zip(methods).enumerate() {
        lister
            .walker
            .enter(pattern, plans.detours[index].clone().filter(|detours| !detours.is_empty()));
        let is_lockstep = pattern.exchange().is_some_and(|exchange| exchange.lockstep);
        lister.lists_streams = options.lists_streams && !is_lockstep;
        match &pattern.body {
            PatternBody::Flows { size, hops, pins, separate_patterns } => {
                let numbers =
                    (0..).map(|flow| if *separate_patterns { number + flow } else { number });
                lister.list_flows(numbers, size, hops, pins)?;
            }
            PatternBody::Exchange(exchange) if method == LoweringMethod::Summed => {
                let first = lister.routed.flows.len();
                summed::add(number, exchange, resources.routing, &mut lister)?;
                if !lowering.is_lockstep(index) {
                    summed.extend(first..lister.routed.flows.len());
                }
            }
            PatternBody::Exchange(exchange) if method == LoweringMethod::Crowded => {
                let routing = resources.routing;
                crowds.extend(crowds::add(number, pattern, exchange, routing, &mut lister)?);
            }
            PatternBody::Exchange(exchange) if is_counted(exchange) => {
                counted.push(CountedExchange { number, exchange, pattern });
            }
            PatternBody::Exchange(exchange) => {
                lister.list_exchange(number, exchange, &mut budget)?
            }
        }
        number += pattern.count_numbers();
    }
    let FlowLister { mut routed, mut streams, mut walker, keep_going, .. } = lister;
    // Counting an exchange needs the whole fabric, whereas listed flows need only the resources
    // that they use.
    let touched = if counted.is_empty() {
        renumber_densely(&mut routed, resources.count())
    } else {
        (0..resources.count() as u32).collect()
    };
    let Folded { classes, kinds, kind_of } = if options.fold {
        // Links that carry the same total of a crowd still carry different flows, so they must not
        // share a class.
        let unique: FxHashSet<u32> =
            crowds.iter().flat_map(UnplacedCrowd::resources).copied().collect();
        let colour = |&resource: &u32| {
            if unique.contains(&resource) {
                mix(0, resource.into())
            } else {
                resources.colour(resource)
            }
        };
        let colours = touched.iter().map(colour).collect();
        fold::fold(&mut walker, colours, routed, &counted, &mut budget, keep_going)?
    } else {
        let kind_of = (0..routed.flows.len() as u32).collect();
        Folded { classes: Classes::singletons(touched.len()), kinds: routed, kind_of }
    };
    streams.all.iter_mut().for_each(|stream| stream.flow = kind_of[stream.flow as usize]);
    spend_on_playing(patterns, &kinds, &mut budget)?;
    let lowered = resources.finish(&touched, &classes, kinds);
    let with_kind = |crowd: UnplacedCrowd| {
        let kind = kind_of[crowd.flow];
        (kind, crowd.on_classes(&lowered.kinds.uses[kind as usize]))
    };
    Ok(Lowered {
        crowds: crowds.into_iter().map(with_kind).collect(),
        summed: summed.into_iter().map(|flow| kind_of[flow]).collect(),
        is_crowded: methods
            .iter()
            .any(|method| matches!(method, LoweringMethod::Listed | LoweringMethod::Crowded)),
        is_planned: plans.detours.iter().map(Option::is_some).collect(),
        lacks_detours: plans.is_incomplete,
        streams,
        ..lowered
    })
}

/// Fails early if the patterns to be listed are certain to exceed a limit or the budget.
fn refuse_too_many<'p>(
    listed: impl Iterator<Item = &'p Pattern>,
    mut budget: Budget,
) -> Result<(), LowerError> {
    let mut flows = 0;
    let mut hops = 0;
    for pattern in listed {
        match &pattern.body {
            PatternBody::Flows { size, .. } => flows += size.len(),
            PatternBody::Exchange(exchange) => {
                budget.spend(exchange.min_work())?;
                if exchange.lockstep {
                    hops += exchange.flows;
                } else {
                    flows += exchange.flows;
                }
            }
        }
    }
    if flows > MAX_FLOWS {
        return Err(LowerError::TooManyFlows(flows));
    }
    if hops > MAX_USES { Err(LowerError::TooManyUses) } else { Ok(()) }
}

/// Charges the budget for playing the exchanges that are not in lockstep.
fn spend_on_playing(
    patterns: &[Pattern],
    kinds: &RoutedFlows,
    budget: &mut Budget,
) -> Result<(), LowerError> {
    let is_charged =
        |pattern: &Pattern| pattern.exchange().is_some_and(|exchange| !exchange.lockstep);
    let by_number = patterns
        .iter()
        .flat_map(|pattern| (0..pattern.count_numbers()).map(|_| is_charged(pattern)));
    let is_charged: Vec<bool> = by_number.collect();
    let charged =
        (0..kinds.flows.len()).filter(|&kind| is_charged[kinds.flows[kind].pattern as usize]);
    budget.spend(charged.map(|kind| Budget::PLAYING * kinds.uses[kind].len()).sum())
}
