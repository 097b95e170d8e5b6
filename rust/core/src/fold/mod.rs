//! Folding: play one flow of each kind over one link of each class.
//!
//! Classes of links and kinds of flows are refined until every link of a class carries the same
//! mix of kinds, and the flows of a kind agree in pattern, size, latency and classes crossed.
//! Max-min sharing then treats the members of a kind alike, so one transfer stands for them all.
//! Its coefficient on a class is its members' summed shares on one link of that class.

mod structure;

use rustc_hash::FxHashMap;

use crate::colour::{self, Classes, Colour, count_distinct, mix, mix_all, of_number};
use crate::fabric::NodeId;
use crate::routing::Walker;
use crate::traffic::{
    Budget, Exchange, Flow, KeepGoing, LowerError, MAX_FLOWS, MAX_USES, Pattern, Routed, Tally,
};
use structure::Structure;

/// Past this many rounds there is too little symmetry to be worth finding.
const MAX_ROUNDS: usize = 256;
/// Listed flows can be played as they are, so many of them get fewer rounds.
const LISTED_WORK: usize = 10_000_000;
const FEWEST_ROUNDS: usize = 8;
/// A round of refinement passes this many bundles for each unit of a `Budget`.
const BUNDLES_A_UNIT: usize = 2;
const MAX_SAMPLED_ROUTES: usize = 50_000_000;

/// An even exchange that is never listed.
pub struct Counted<'a> {
    pub number: u32,
    pub exchange: &'a Exchange,
    pub pattern: &'a Pattern,
}

pub struct Folded {
    pub classes: Classes,
    pub kinds: Routed,
    /// The kind of each listed flow.
    pub kind_of: Vec<u32>,
}

pub fn fold(
    walker: &mut Walker,
    mut links: Vec<Colour>,
    listed: Routed,
    exchanges: &[Counted],
    budget: &mut Budget,
    keep_going: KeepGoing,
) -> Result<Folded, LowerError> {
    let router = walker.relays.router;
    let mut structure = (!exchanges.is_empty()).then(|| Structure::new(router, exchanges));
    // Classes only split, so one round that finds too many senders is enough to give up.
    let mut check = |structure: Option<&Structure>| match structure {
        _ if !keep_going() => Err(LowerError::Interrupted),
        Some(structure) if budget.is_limited() => {
            budget.spend(router.bundles.all.len() / BUNDLES_A_UNIT)?;
            let routes = exchanges.iter().map(|one| senders(one.exchange, structure).1);
            budget.clone().spend(routes.sum::<usize>())
        }
        _ => Ok(()),
    };
    refine(&mut links, &listed, structure.as_mut(), &mut check)?;
    let mut kinds = Kinds::new(&links);
    let each = listed.flows.iter().zip(listed.uses.rows());
    let kind_of = each.map(|(&flow, uses)| kinds.add(flow, uses)).collect::<Result<_, _>>()?;
    if let Some(structure) = &structure {
        for exchange in exchanges {
            count_exchange(exchange, structure, walker, &mut kinds, budget, keep_going)?;
        }
    }
    let (classes, kinds) = kinds.finish();
    Ok(Folded { classes, kinds, kind_of })
}

fn refine(
    links: &mut [Colour],
    listed: &Routed,
    mut structure: Option<&mut Structure>,
    check: &mut dyn FnMut(Option<&Structure>) -> Result<(), LowerError>,
) -> Result<(), LowerError> {
    let mut distinct = (count_distinct(links), 0);
    let affordable = (LISTED_WORK / (1 + listed.uses.values().len())).max(FEWEST_ROUNDS);
    for _ in 0..if structure.is_some() { MAX_ROUNDS } else { affordable.min(MAX_ROUNDS) } {
        let mut carried = vec![0; links.len()];
        for (flow, uses) in listed.flows.iter().zip(listed.uses.rows()) {
            let kind = kind_of(flow, uses, links);
            for &(link, coefficient) in uses {
                colour::add(&mut carried[link as usize], mix(kind, of_number(coefficient)));
            }
        }
        links.iter_mut().zip(carried).for_each(|(link, kinds)| *link = mix(*link, kinds));
        let nodes = structure.as_mut().map_or(0, |structure| structure.refine(links));
        let before = std::mem::replace(&mut distinct, (count_distinct(links), nodes));
        if before == distinct {
            return Ok(());
        }
        check(structure.as_deref())?;
    }
    let nodes = structure.into_iter().flat_map(|structure| &mut structure.nodes);
    (0..).zip(links.iter_mut().chain(nodes)).for_each(|(alone, colour)| *colour = mix(0, alone));
    Ok(())
}

fn kind_of(flow: &Flow, uses: &[(u32, f64)], links: &[Colour]) -> Colour {
    let mut crossed = mix(flow.pattern.into(), flow.size.to_bits());
    for &(link, coefficient) in uses {
        colour::add(&mut crossed, mix(links[link as usize], of_number(coefficient)));
    }
    let latency = [flow.latency.inside, flow.latency.across];
    let seconds = mix_all(latency.map(|seconds| seconds.map_or(u64::MAX, of_number)));
    mix(crossed, seconds ^ u64::from(flow.latency.is_forwarded))
}

/// The classes of an exchange's members, and how many pairs one sender of each has.
fn senders(exchange: &Exchange, structure: &Structure) -> (Classes, usize) {
    let members = exchange.groups.values().iter();
    let senders = Classes::of(members.map(|&gpu| structure.nodes[gpu as usize]));
    let pairs = senders.first.iter().map(|&place| group_of(exchange, place).len()).sum();
    (senders, pairs)
}

fn group_of(exchange: &Exchange, place: u32) -> &[NodeId] {
    &exchange.groups[exchange.groups.offsets().partition_point(|&at| at <= place) - 1]
}

/// Routes from one sender of each class to one of each set of twins, and counts the rest.
fn count_exchange(
    Counted { number, exchange, pattern }: &Counted,
    structure: &Structure,
    walker: &mut Walker,
    kinds: &mut Kinds,
    budget: &mut Budget,
    keep_going: KeepGoing,
) -> Result<(), LowerError> {
    let (senders, routes) = senders(exchange, structure);
    if routes > MAX_SAMPLED_ROUTES {
        return Err(LowerError::TooManyFlows(routes));
    }
    walker.enter(pattern, None);
    for (&place, &count) in senders.first.iter().zip(&senders.size) {
        let (src, group) = (exchange.groups.values()[place as usize], group_of(exchange, place));
        let receivers = structure.receivers(src, group);
        for (&first, &twins) in receivers.first.iter().zip(&receivers.size) {
            let dst = group[first as usize];
            if !structure.router.pairs(src, dst, exchange.border_only) {
                continue;
            }
            walker.start_flow();
            walker.hop(src, dst, 1.0).ok_or(LowerError::NoRoute { src, dst })?;
            budget.spend_on_route(walker.route.uses.len())?;
            let flow = Flow::along(&walker.route, *number, exchange.size);
            let members = f64::from(count) * f64::from(twins);
            kinds.add(Flow { members, ..flow }, &walker.route.uses)?;
        }
        if !keep_going() {
            return Err(LowerError::Interrupted);
        }
    }
    Ok(())
}

struct Kinds<'a> {
    links: &'a [Colour],
    classes: Classes,
    numbers: FxHashMap<Colour, usize>,
    tally: Tally,
    found: Routed,
}

impl<'a> Kinds<'a> {
    fn new(links: &'a [Colour]) -> Self {
        let classes = Classes::of(links.iter().copied());
        let tally = Tally::new(classes.first.len());
        Self { links, classes, numbers: FxHashMap::default(), tally, found: Routed::default() }
    }

    /// Gives the flow's kind.
    fn add(&mut self, flow: Flow, uses: &[(u32, f64)]) -> Result<u32, LowerError> {
        let next = self.found.flows.len();
        let kind = *self.numbers.entry(kind_of(&flow, uses, self.links)).or_insert(next);
        if kind < next {
            self.found.flows[kind].members += flow.members;
            return Ok(kind as u32);
        }
        if next == MAX_FLOWS {
            return Err(LowerError::TooManyFlows(next + 1));
        }
        let class_of = &self.classes.class_of;
        self.tally.add(uses.iter().map(|&(link, share)| (class_of[link as usize], share)));
        self.found.push(flow, self.tally.drain());
        if self.found.uses.values().len() > MAX_USES {
            return Err(LowerError::TooManyUses);
        }
        Ok(kind as u32)
    }

    fn finish(mut self) -> (Classes, Routed) {
        for (kind, flow) in self.found.flows.iter().enumerate() {
            let span = self.found.uses.span(kind);
            for (class, shares) in &mut self.found.uses.values_mut()[span] {
                *shares *= flow.members / f64::from(self.classes.size[*class as usize]);
            }
        }
        (self.classes, self.found)
    }
}
