//! Folding: plays one flow of each kind over one link of each class.
//!
//! Classes of links and kinds of flows are refined until every link of a class carries the same mix
//! of kinds, and the flows of a kind agree in pattern, size, latency and the classes that they
//! cross. Max-min sharing then gives all flows of a kind the same rate, so one transfer can stand
//! for them all. Its coefficient on a class is the summed share of those flows on one link of the
//! class.
//!
//! # Example
//!
//! Four GPUs on one switch each send 50 GB to each other GPU. That is 12 flows on 8 directed links.
//! Three NICs run at 60 GB/s and the fourth at 30 GB/s, so there is a class of 6 fast links and a
//! class of 2 slow links. The flows then fall into two kinds, and each coefficient is the number of
//! flows, times the links of the class that each crosses, over the size of the class:
//!
//! | kind                        | flows | on a fast link | on a slow link |
//! |-----------------------------|-------|----------------|----------------|
//! | between two fast NICs       | 6     | 6 × 2 / 6 = 2  | 0              |
//! | from or to the slow NIC     | 6     | 6 × 1 / 6 = 1  | 6 × 1 / 2 = 3  |
//!
//! The engine plays two transfers on two links. The slow link limits the second kind to 30 / 3 = 10
//! GB/s, so it takes 5 s. That leaves (60 − 10) / 2 = 25 GB/s for the first kind, which takes 2 s.
//! Playing all 12 flows gives the same times.

mod structure;

use rustc_hash::FxHashMap;

use crate::colour::{self, Classes, Colour, count_distinct, mix, mix_all, of_number};
use crate::fabric::NodeId;
use crate::routing::RouteWalker;
use crate::traffic::{
    Budget, Exchange, Flow, KeepGoing, LinkUse, LowerError, MAX_FLOWS, MAX_USES, Pattern,
    RoutedFlows, Tally,
};
use structure::StructureColours;

/// If refinement needs more rounds than this, there is too little symmetry to be worth finding.
const MAX_ROUNDS: usize = 256;
/// Listed flows can be played unfolded, so their refinement stops after visiting this many uses. It
/// always gets `MIN_ROUNDS`, however.
const MAX_LISTED_WORK: usize = 10_000_000;
const MIN_ROUNDS: usize = 8;
/// Visiting this many bundles in a round of refinement costs one unit of a `Budget`.
const BUNDLES_PER_UNIT: usize = 2;
const MAX_SAMPLED_ROUTES: usize = 50_000_000;

/// An exchange of equal flows that is folded from the fabric's structure, without listing its
/// flows.
pub struct CountedExchange<'a> {
    /// The pattern number that its flows get.
    pub number: u32,
    pub exchange: &'a Exchange,
    pub pattern: &'a Pattern,
}

pub struct Folded {
    /// The classes of the links.
    pub classes: Classes,
    /// One flow of each kind, with its coefficients on the classes.
    pub kinds: RoutedFlows,
    /// The kind of each listed flow.
    pub kind_of: Vec<u32>,
}

/// Folds the listed flows and the counted exchanges together.
///
/// `link_colours` has the initial colour of each link, and tells apart the links that must never
/// share a class.
pub fn fold(
    walker: &mut RouteWalker,
    mut link_colours: Vec<Colour>,
    listed: RoutedFlows,
    exchanges: &[CountedExchange],
    budget: &mut Budget,
    keep_going: KeepGoing,
) -> Result<Folded, LowerError> {
    let router = walker.relays.router;
    let mut structure = (!exchanges.is_empty()).then(|| StructureColours::new(router, exchanges));
    // Classes only ever split, so if one round finds too many classes of senders, so will the rest.
    let mut check = |structure: Option<&StructureColours>| match structure {
        _ if !keep_going() => Err(LowerError::Interrupted),
        Some(structure) if budget.is_limited() => {
            budget.spend(router.bundles.all.len() / BUNDLES_PER_UNIT)?;
            let routes = exchanges
                .iter()
                .map(|counted| SenderClasses::of(counted.exchange, structure).routes);
            budget.clone().spend(routes.sum::<usize>())
        }
        _ => Ok(()),
    };
    refine(&mut link_colours, &listed, structure.as_mut(), &mut check)?;
    let mut kinds = KindCollector::new(&link_colours);
    let flows = listed.flows.iter().zip(listed.uses.rows());
    let kind_of = flows.map(|(&flow, uses)| kinds.add(flow, uses)).collect::<Result<_, _>>()?;
    if let Some(structure) = &structure {
        for exchange in exchanges {
            count_exchange(exchange, structure, walker, &mut kinds, budget, keep_going)?;
        }
    }
    let (classes, kinds) = kinds.finish();
    Ok(Folded { classes, kinds, kind_of })
}

/// Refines the colours until no class splits any more. If that takes too many rounds, every link
/// and node gets a unique colour, so that nothing is folded wrongly.
fn refine(
    link_colours: &mut [Colour],
    listed: &RoutedFlows,
    mut structure: Option<&mut StructureColours>,
    check: &mut dyn FnMut(Option<&StructureColours>) -> Result<(), LowerError>,
) -> Result<(), LowerError> {
    let mut link_classes = count_distinct(link_colours);
    let mut node_classes = 0;
    let affordable = (MAX_LISTED_WORK / (1 + listed.uses.values().len())).max(MIN_ROUNDS);
    let rounds = if structure.is_some() { MAX_ROUNDS } else { affordable.min(MAX_ROUNDS) };
    for _ in 0..rounds {
        let mut carried = vec![0; link_colours.len()];
        for (flow, uses) in listed.flows.iter().zip(listed.uses.rows()) {
            let kind = flow_colour(flow, uses, link_colours);
            for &(link, coefficient) in uses {
                colour::add(&mut carried[link as usize], mix(kind, of_number(coefficient)));
            }
        }
        link_colours.iter_mut().zip(carried).for_each(|(link, kinds)| *link = mix(*link, kinds));
        let before = (link_classes, node_classes);
        node_classes = structure.as_mut().map_or(0, |structure| structure.refine(link_colours));
        link_classes = count_distinct(link_colours);
        if (link_classes, node_classes) == before {
            return Ok(());
        }
        check(structure.as_deref())?;
    }
    let nodes = structure.into_iter().flat_map(|structure| &mut structure.nodes);
    for (unique, colour) in (0..).zip(link_colours.iter_mut().chain(nodes)) {
        *colour = mix(0, unique);
    }
    Ok(())
}

/// Returns a colour that is equal for flows of one kind.
fn flow_colour(flow: &Flow, uses: &[LinkUse], link_colours: &[Colour]) -> Colour {
    let mut crossed = mix(flow.pattern.into(), flow.size.to_bits());
    for &(link, coefficient) in uses {
        colour::add(&mut crossed, mix(link_colours[link as usize], of_number(coefficient)));
    }
    let latency = [flow.latency.inside, flow.latency.across];
    let seconds = mix_all(latency.map(|seconds| seconds.map_or(u64::MAX, of_number)));
    mix(crossed, seconds ^ u64::from(flow.latency.is_forwarded))
}

/// The members of an exchange, sorted into classes of senders that are alike.
struct SenderClasses {
    classes: Classes,
    /// The number of routes from one sender of each class to all the members of its group.
    routes: usize,
}

impl SenderClasses {
    fn of(exchange: &Exchange, structure: &StructureColours) -> Self {
        let members = exchange.groups.values().iter();
        let classes = Classes::of(members.map(|&gpu| structure.nodes[gpu as usize]));
        let routes = classes.first.iter().map(|&index| group_of(exchange, index).len()).sum();
        Self { classes, routes }
    }
}

/// Returns the group of a member, given its index among the members of all groups.
fn group_of(exchange: &Exchange, index: u32) -> &[NodeId] {
    &exchange.groups[exchange.groups.offsets().partition_point(|&start| start <= index) - 1]
}

/// Routes from one sender of each class to one receiver of each class, and counts the other flows.
fn count_exchange(
    CountedExchange { number, exchange, pattern }: &CountedExchange,
    structure: &StructureColours,
    walker: &mut RouteWalker,
    kinds: &mut KindCollector,
    budget: &mut Budget,
    keep_going: KeepGoing,
) -> Result<(), LowerError> {
    let SenderClasses { classes: senders, routes } = SenderClasses::of(exchange, structure);
    if routes > MAX_SAMPLED_ROUTES {
        return Err(LowerError::TooManyFlows(routes));
    }
    walker.enter(pattern, None);
    for (&index, &sender_count) in senders.first.iter().zip(&senders.size) {
        let src = exchange.groups.values()[index as usize];
        let group = group_of(exchange, index);
        let receivers = structure.receivers(src, group);
        for (&first, &receiver_count) in receivers.first.iter().zip(&receivers.size) {
            let dst = group[first as usize];
            if !structure.router.has_flow(src, dst, exchange.border_only) {
                continue;
            }
            walker.start_flow();
            walker.hop(src, dst, 1.0).ok_or(LowerError::NoRoute { src, dst })?;
            budget.spend_on_route(walker.route.uses.len())?;
            let flow = Flow::along(&walker.route, *number, exchange.size);
            let members = f64::from(sender_count) * f64::from(receiver_count);
            kinds.add(Flow { members, ..flow }, &walker.route.uses)?;
        }
        if !keep_going() {
            return Err(LowerError::Interrupted);
        }
    }
    Ok(())
}

/// Collects flows into kinds, once the colours of the links are final.
struct KindCollector<'a> {
    link_colours: &'a [Colour],
    classes: Classes,
    /// The number of the kind that has each colour.
    numbers: FxHashMap<Colour, usize>,
    tally: Tally,
    kinds: RoutedFlows,
}

impl<'a> KindCollector<'a> {
    fn new(link_colours: &'a [Colour]) -> Self {
        let classes = Classes::of(link_colours.iter().copied());
        let tally = Tally::new(classes.first.len());
        Self {
            link_colours,
            classes,
            numbers: FxHashMap::default(),
            tally,
            kinds: RoutedFlows::default(),
        }
    }

    /// Counts a flow among its kind, and returns the number of that kind.
    fn add(&mut self, flow: Flow, uses: &[LinkUse]) -> Result<u32, LowerError> {
        let next = self.kinds.flows.len();
        let kind = *self.numbers.entry(flow_colour(&flow, uses, self.link_colours)).or_insert(next);
        if kind < next {
            self.kinds.flows[kind].members += flow.members;
            return Ok(kind as u32);
        }
        if next == MAX_FLOWS {
            return Err(LowerError::TooManyFlows(next + 1));
        }
        let class_of = &self.classes.class_of;
        self.tally.add(uses.iter().map(|&(link, share)| (class_of[link as usize], share)));
        self.kinds.push(flow, self.tally.drain());
        if self.kinds.uses.values().len() > MAX_USES {
            return Err(LowerError::TooManyUses);
        }
        Ok(kind as u32)
    }

    /// Turns the shares of one flow on a whole class into the shares of all flows on one link.
    fn finish(mut self) -> (Classes, RoutedFlows) {
        for (kind, flow) in self.kinds.flows.iter().enumerate() {
            let span = self.kinds.uses.span(kind);
            for (class, shares) in &mut self.kinds.uses.values_mut()[span] {
                *shares *= flow.members / f64::from(self.classes.size[*class as usize]);
            }
        }
        (self.classes, self.kinds)
    }
}

#[cfg(test)]
mod tests {
    use crate::engine::{Accuracy, run, unwatched};
    use crate::examples::{GB, all_to_all, exact_options, one_switch, transfers_of};
    use crate::lower::{LowerOptions, lower};

    #[test]
    fn the_example_folds_twelve_flows_into_two_kinds() {
        let router = one_switch(&[60.0 * GB, 60.0 * GB, 60.0 * GB, 30.0 * GB]);
        let patterns = [all_to_all(4, 50.0 * GB)];
        let play = |options: LowerOptions| {
            let lowered = lower(&router, &patterns, &options, &mut || true).unwrap();
            let sent = run(&transfers_of(&lowered), Accuracy::EXACT, &mut unwatched).unwrap().sent;
            (lowered, sent)
        };

        let (folded, sent) = play(exact_options());
        assert_eq!(folded.capacity, [60.0 * GB, 30.0 * GB]);
        assert_eq!(folded.kinds.uses[0], [(0, 2.0)]);
        assert_eq!(folded.kinds.uses[1], [(1, 3.0), (0, 1.0)]);
        assert_eq!(sent, [2.0, 5.0]);

        let (_, mut sent) = play(LowerOptions { fold: false, ..exact_options() });
        sent.sort_by(f64::total_cmp);
        assert_eq!(sent, [[2.0; 6], [5.0; 6]].concat());
    }
}
