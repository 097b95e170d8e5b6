//! Routes each flow of a large exchange, on all cores, and packs the flows into crowds.
//!
//! The flows of one crowd have nearly the same latency, so that one transfer can stand for them.

use rustc_hash::FxHashMap;

use super::lister::FlowLister;
use crate::colour::Classes;
use crate::direction::FlowEnd;
use crate::engine::crowd::{Crowd, FlowTable, FlowTableBuilder};
use crate::fabric::NodeId;
use crate::float_key::FloatKey;
use crate::routing::bundles::BundleId;
use crate::routing::relays::{Forwarder, NicPair};
use crate::routing::{RouteWalker, Router, Routing};
use crate::threads;
use crate::traffic::{Exchange, Flow, KeepGoing, Latency, LinkUse, LowerError, Pattern, Tally};

/// The largest exchange that is played as crowds.
pub const MAX_FLOWS: usize = 8192 * 8192;
/// The memory that an exchange's flows and routes may take. Playing them takes as much again.
const MAX_BYTES: usize = 2_500_000_000;
const FLOWS_PER_SHARD: usize = 1 << 16;
const MAX_SHARDS: usize = 16;
/// A sprayed route over more links than this is stored as one leg, because few other routes would
/// have the same shares of those links.
const MAX_SINGLE_LINKS: usize = 8;

/// A crowd whose legs still name resources, because folding has not yet sorted those into classes.
pub struct UnplacedCrowd {
    /// The index of the crowd's transfer among the routed flows.
    pub flow: usize,
    crowd: Crowd,
    /// The resources that the transfer uses, in the order of its uses.
    resources: Vec<u32>,
}

impl UnplacedCrowd {
    pub fn resources(&self) -> &[u32] {
        &self.resources
    }

    /// Renumbers the legs' links as the engine expects. `uses` are the transfer's uses in their
    /// original order, but on classes of links.
    pub fn on_classes(self, uses: &[LinkUse]) -> Crowd {
        let Self { mut crowd, resources, .. } = self;
        let mut order: Vec<usize> = (0..uses.len()).collect();
        order.sort_unstable_by_key(|&index| {
            let (class, _) = uses[index];
            class
        });
        let rank: FxHashMap<u32, u32> =
            order.iter().map(|&index| resources[index]).zip(0..).collect();
        for table in &mut crowd.tables {
            table.legs.values_mut().iter_mut().for_each(|(link, _)| *link = rank[link]);
        }
        crowd.coefficient =
            order.iter().map(|&index| uses[index]).map(|(_, coefficient)| coefficient).collect();
        crowd
    }
}

/// A sender of an exchange.
#[derive(Clone, Copy)]
struct GroupRank<'g> {
    group: &'g [NodeId],
    rank: usize,
}

/// Routes an exchange into crowds, and adds a transfer for each crowd to the lister's flows.
pub fn add(
    number: u32,
    pattern: &Pattern,
    exchange: &Exchange,
    routing: Routing,
    lister: &mut FlowLister,
) -> Result<Vec<UnplacedCrowd>, LowerError> {
    let router = lister.walker.relays.router;
    let groups = exchange.groups.rows();
    let senders: Vec<GroupRank> = groups
        .flat_map(|group| (0..group.len()).map(move |rank| GroupRank { group, rank }))
        .collect();
    let count = (exchange.flows / FLOWS_PER_SHARD).clamp(1, MAX_SHARDS);
    let shards = senders.chunks(senders.len().div_ceil(count)).collect();
    let routed = threads::map_while(shards, lister.keep_going, |senders, keep_going| {
        let shard = CrowdShard::new(router, pattern, routing);
        shard.route(exchange, senders, MAX_BYTES / count, keep_going)
    });
    let mut tables = Vec::new();
    for shard in routed {
        tables.extend(shard?);
    }
    let bins = Classes::of(tables.iter().map(|routed| latency_bin(routed.latency)));
    let mut by_bin: Vec<Vec<RoutedTable>> = bins.first.iter().map(|_| Vec::new()).collect();
    for (routed, bin) in tables.into_iter().zip(bins.class_of) {
        by_bin[bin as usize].push(routed);
    }
    Ok(by_bin.into_iter().map(|tables| add_crowd(number, tables, lister)).collect())
}

fn add_crowd(number: u32, tables: Vec<RoutedTable>, lister: &mut FlowLister) -> UnplacedCrowd {
    let mut crowd = Crowd::default();
    let mut latency = Latency::default();
    let mut bytes = 0.0;
    for routed in tables {
        lister.tally.add(routed.loads);
        latency.include(routed.latency);
        bytes += routed.bytes;
        crowd.tables.push(routed.table);
    }
    let size = bytes / crowd.count_flows() as f64;
    crowd.mean_size = size;
    let uses: Vec<_> = lister.tally.drain().map(|(link, bytes)| (link, bytes / size)).collect();
    let flow = lister.routed.flows.len();
    let resources = uses.iter().map(|&(resource, _)| resource).collect();
    lister.routed.push(Flow { pattern: number, size, latency, members: 1.0 }, uses);
    UnplacedCrowd { flow, crowd, resources }
}

/// Returns the bin of a latency. The latencies in one bin are within 0.4% of each other.
fn latency_bin(latency: Latency) -> u64 {
    // Dropping 44 bits of a float leaves 8 bits of its mantissa. Zero is kept for no latency at
    // all.
    let rounded = |seconds: Option<f64>| seconds.map_or(0, |seconds| 1 + (seconds.to_bits() >> 44));
    rounded(latency.inside) << 32 | rounded(latency.across)
}

/// A table of flows, with their longest latency and their totals.
struct RoutedTable {
    table: FlowTable,
    latency: Latency,
    bytes: f64,
    /// The bytes on each resource.
    loads: Vec<LinkUse>,
}

/// The three legs of a route between domains.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LegKind {
    /// From a GPU through a NIC of its domain to that NIC's leaf.
    Departure,
    /// From one leaf to another.
    Trunk,
    /// From a leaf through a NIC to a GPU of that NIC's domain.
    Arrival,
}

/// What makes two legs the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct LegKey {
    kind: LegKind,
    from: NodeId,
    to: NodeId,
    /// The fraction of a flow that takes the leg.
    part: FloatKey,
}

#[derive(Clone, Copy)]
struct Leg {
    number: u32,
    latency: f64,
}

/// The leg of each kind that was taken last near one GPU.
#[derive(Clone, Copy, Default)]
struct RecentLegs {
    departure: Option<(LegKey, Leg)>,
    trunk: Option<(LegKey, Leg)>,
    arrival: Option<(LegKey, Leg)>,
}

impl RecentLegs {
    #[inline(always)]
    fn of(&mut self, kind: LegKind) -> &mut Option<(LegKey, Leg)> {
        match kind {
            LegKind::Departure => &mut self.departure,
            LegKind::Trunk => &mut self.trunk,
            LegKind::Arrival => &mut self.arrival,
        }
    }
}

/// A flow's route through one pair of NICs.
struct NicRoute {
    src: NodeId,
    dst: NodeId,
    nic_pair: NicPair,
    /// The bundle from the sending NIC up to its leaf.
    up: BundleId,
    /// The bundle from a leaf down to the receiving NIC.
    down: BundleId,
}

/// Routes the flows of some of the senders, on one thread.
struct CrowdShard<'a> {
    router: &'a Router,
    routing: Routing,
    walker: RouteWalker<'a>,
    builder: FlowTableBuilder<u64>,
    known_legs: FxHashMap<LegKey, Leg>,
    /// By GPU: a cache in front of `known_legs`. The next flow mostly takes the same legs as the
    /// last.
    recent: Vec<RecentLegs>,
    /// The NICs of the current flow.
    nic_pairs: Vec<NicPair>,
    /// The legs of the current flow.
    route: Vec<u32>,
}

impl<'a> CrowdShard<'a> {
    fn new(router: &'a Router, pattern: &Pattern, routing: Routing) -> Self {
        let mut walker = RouteWalker::new(router, routing);
        walker.enter(pattern, None);
        Self {
            router,
            routing,
            walker,
            builder: FlowTableBuilder::default(),
            known_legs: FxHashMap::default(),
            recent: vec![RecentLegs::default(); router.fabric.gpus.len()],
            nic_pairs: Vec::new(),
            route: Vec::new(),
        }
    }

    /// Routes all the flows of these senders, or fails if they need more than `max_bytes` of
    /// memory.
    fn route(
        mut self,
        exchange: &Exchange,
        senders: &[GroupRank],
        max_bytes: usize,
        keep_going: KeepGoing,
    ) -> Result<Vec<RoutedTable>, LowerError> {
        let mut tally = Tally::new(self.router.fabric.links.len());
        let mut latencies = Vec::<Latency>::new();
        let mut route_bytes = 0;
        for (done, &GroupRank { group, rank: from }) in senders.iter().enumerate() {
            for (to, &dst) in group.iter().enumerate() {
                let src = group[from];
                let size = exchange.size_between(from, to, group.len());
                if size == 0.0 || !self.router.has_flow(src, dst, exchange.border_only) {
                    continue;
                }
                let latency = self.route_by_shared_legs(src, dst);
                let latency = latency.or_else(|| self.route_individually(src, dst, &mut tally));
                let latency = latency.ok_or(LowerError::NoRoute { src, dst })?;
                let table = self.builder.add_flow(latency_bin(latency), size, &self.route);
                match latencies.get_mut(table) {
                    Some(longest) if *longest == latency => {}
                    Some(longest) => longest.include(latency),
                    None => latencies.push(latency),
                }
                route_bytes += size_of::<f32>() + self.route.len() * size_of::<u16>();
            }
            // Shared legs are found early, so a quarter of the memory is available from the start.
            // The rest is released sender by sender.
            let allowed = max_bytes / 4 + max_bytes / 4 * 3 * (done + 1) / senders.len();
            if route_bytes + self.builder.count_uses() * size_of::<LinkUse>() > allowed {
                return Err(LowerError::TooManyUses);
            } else if !keep_going() {
                return Err(LowerError::Interrupted);
            }
        }
        let tables = self.builder.into_tables().into_iter().zip(latencies);
        let with_totals = |(table, latency): (FlowTable, Latency)| {
            tally.add(table.on_links(table.totals.iter().map(|total| total.size)));
            let bytes =
                table.totals.iter().map(|total| total.size).sum::<f64>() / table.width as f64;
            let loads = tally.drain().collect();
            RoutedTable { table, latency, bytes, loads }
        };
        Ok(tables.map(with_totals).collect())
    }

    /// Builds the route that `RouteWalker::hop` would give from shared legs, and returns its
    /// latency. Returns `None` unless the flow is sprayed between NICs of one port each.
    #[inline]
    fn route_by_shared_legs(&mut self, src: NodeId, dst: NodeId) -> Option<Latency> {
        let router = self.router;
        if self.routing != Routing::Spray || router.domain(src).contains(&dst) {
            return None;
        }
        self.route.clear();
        self.walker.relays.choose_nics(src, dst, &mut self.nic_pairs);
        let mut across = None;
        let mut is_forwarded = false;
        for index in 0..self.nic_pairs.len() {
            let nic_pair @ NicPair { exit, entry, forwarder, .. } = self.nic_pairs[index];
            let (&[up], &[down]) = (router.uplinks(exit), router.downlinks(entry)) else {
                return None;
            };
            let first_leaf = router.bundle(up).to;
            let last_leaf = router.bundle(down).from;
            let nic_route = NicRoute { src, dst, nic_pair, up, down };
            let seconds = self.take_leg(LegKind::Departure, src, exit, &nic_route)?
                + self.take_leg(LegKind::Trunk, first_leaf, last_leaf, &nic_route)?
                + self.take_leg(LegKind::Arrival, entry, dst, &nic_route)?;
            across = Some(across.map_or(seconds, |slowest: f64| slowest.max(seconds)));
            is_forwarded |= forwarder != Forwarder::Library;
        }
        across.map(|_| Latency { inside: None, across, is_forwarded })
    }

    /// Adds a leg to the current route, and returns its latency.
    #[inline(always)]
    fn take_leg(
        &mut self,
        kind: LegKind,
        from: NodeId,
        to: NodeId,
        nic_route: &NicRoute,
    ) -> Option<f64> {
        let key = LegKey { kind, from, to, part: FloatKey::new(nic_route.nic_pair.part) };
        let NicRoute { nic_pair, dst, .. } = nic_route;
        // The leg is cached at the GPU whose next flow is likeliest to take it too.
        let near = if kind == LegKind::Departure { nic_pair.exit as usize } else { *dst as usize };
        let leg = match *self.recent[near].of(kind) {
            Some((last, leg)) if last == key => leg,
            _ => {
                let leg =
                    self.known_legs.get(&key).copied().or_else(|| self.find_leg(key, nic_route))?;
                *self.recent[near].of(kind) = Some((key, leg));
                leg
            }
        };
        self.route.push(leg.number);
        Some(leg.latency)
    }

    /// Routes a leg that no earlier flow has taken.
    #[cold]
    fn find_leg(&mut self, key: LegKey, nic_route: &NicRoute) -> Option<Leg> {
        let &NicRoute { src, dst, nic_pair: NicPair { exit, entry, part, .. }, up, down } =
            nic_route;
        let router = self.router;
        let walker = &mut self.walker;
        let leaving = router.bundle(up).latency;
        let entering = router.bundle(down).latency;
        walker.start_flow();
        let latency = match key.kind {
            LegKind::Departure => {
                walker.route.uses.push((up, part));
                walker.inside_domain(src, exit, FlowEnd::Sender, part)? + leaving
            }
            LegKind::Arrival => {
                walker.route.uses.push((down, part));
                walker.inside_domain(entry, dst, FlowEnd::Receiver, part)? + entering
            }
            LegKind::Trunk if up == down => return None,
            LegKind::Trunk => {
                let zone = router.zone_between(src, dst);
                let uses = &mut walker.route.uses;
                let nic_to_nic = walker.segments.route(exit, entry, zone, part, uses)?;
                uses.retain(|&(bundle, _)| bundle != up && bundle != down);
                nic_to_nic - leaving - entering
            }
        };
        let leg = Leg { number: self.builder.add_leg(walker.route.uses.drain(..)), latency };
        Some(*self.known_legs.entry(key).or_insert(leg))
    }

    /// Builds any flow's route with the walker, and returns its latency.
    fn route_individually(
        &mut self,
        src: NodeId,
        dst: NodeId,
        tally: &mut Tally,
    ) -> Option<Latency> {
        self.route.clear();
        self.walker.start_flow();
        self.walker.hop(src, dst, 1.0)?;
        let uses = &mut self.walker.route.uses;
        tally.add(uses.drain(..));
        uses.extend(tally.drain());
        if uses.len() <= MAX_SINGLE_LINKS || matches!(self.routing, Routing::Ecmp { .. }) {
            self.builder.add_links(uses, &mut self.route);
        } else {
            self.route.push(self.builder.add_leg(uses.drain(..)));
        }
        Some(self.walker.route.latency)
    }
}
