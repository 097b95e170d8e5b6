//! Routes each flow of a large exchange, on all cores, and packs them into crowds.
//!
//! The flows of one crowd have one latency, so that one transfer can stand for them.

use rustc_hash::FxHashMap;

use super::lister::Lister;
use crate::colour::Classes;
use crate::engine::crowd::{Crowd, Flock, Gathering};
use crate::fabric::NodeId;
use crate::routing::relays::{Software, Way};
use crate::routing::{Owner, Router, Routing, Walker};
use crate::threads;
use crate::traffic::{Exchange, Flow, KeepGoing, Latency, LowerError, Pattern, Tally};

pub const MAX_FLOWS: usize = 8192 * 8192;
/// What an exchange's flows and routes may take in memory. Playing them takes as much again.
const MAX_BYTES: usize = 2_500_000_000;
const FLOWS_A_SHARD: usize = 1 << 16;
const MOST_SHARDS: usize = 16;
/// A sprayed route over more links has shares that few others have too.
const MOST_SINGLE_LINKS: usize = 8;

/// A crowd whose legs still name resources, and the place of its transfer among the routed flows.
pub struct Unplaced {
    pub flow: usize,
    crowd: Crowd,
    /// In the order of that flow's uses.
    resources: Vec<u32>,
}

impl Unplaced {
    pub fn resources(&self) -> &[u32] {
        &self.resources
    }

    /// `uses` are those of its transfer, in the same order, but now on classes of links.
    pub fn on_classes(self, uses: &[(u32, f64)]) -> Crowd {
        let Self { mut crowd, resources, .. } = self;
        let mut order: Vec<usize> = (0..uses.len()).collect();
        order.sort_unstable_by_key(|&place| uses[place].0);
        let rank: FxHashMap<u32, u32> = order.iter().map(|&at| resources[at]).zip(0..).collect();
        for flock in &mut crowd.flocks {
            flock.legs.values_mut().iter_mut().for_each(|(link, _)| *link = rank[link]);
        }
        crowd.coefficient = order.iter().map(|&place| uses[place].1).collect();
        crowd
    }
}

/// Adds a transfer for each crowd to the lister's flows.
pub fn add(
    number: u32,
    (pattern, exchange): (&Pattern, &Exchange),
    routing: Routing,
    lister: &mut Lister,
) -> Result<Vec<Unplaced>, LowerError> {
    let router = lister.walker.relays.router;
    let senders: Vec<(&[NodeId], usize)> = exchange
        .groups
        .rows()
        .flat_map(|all| (0..all.len()).map(move |from| (all, from)))
        .collect();
    let count = (exchange.flows / FLOWS_A_SHARD).clamp(1, MOST_SHARDS);
    let shards = senders.chunks(senders.len().div_ceil(count)).collect();
    let routed = threads::map_while(shards, lister.keep_going, |senders, keep_going| {
        let shard = Shard::new(router, pattern, routing);
        shard.route(exchange, senders, MAX_BYTES / count, keep_going)
    });
    let mut flocks = Vec::new();
    for shard in routed {
        flocks.extend(shard?);
    }
    let sorts = Classes::of(flocks.iter().map(|one| sort_of(one.latency)));
    let mut by_sort: Vec<Vec<Weighed>> = sorts.first.iter().map(|_| Vec::new()).collect();
    flocks.into_iter().zip(sorts.class_of).for_each(|(one, sort)| by_sort[sort as usize].push(one));
    Ok(by_sort.into_iter().map(|flocks| add_crowd(number, flocks, lister)).collect())
}

fn add_crowd(number: u32, flocks: Vec<Weighed>, lister: &mut Lister) -> Unplaced {
    let (mut crowd, mut latency, mut bytes) = (Crowd::default(), Latency::default(), 0.0);
    for weighed in flocks {
        lister.tally.add(weighed.loads);
        latency.include(weighed.latency);
        bytes += weighed.bytes;
        crowd.flocks.push(weighed.flock);
    }
    let size = bytes / crowd.count_flows() as f64;
    crowd.mean_size = size;
    let uses: Vec<_> = lister.tally.drain().map(|(link, bytes)| (link, bytes / size)).collect();
    let (flow, resources) = (lister.routed.flows.len(), uses.iter().map(|used| used.0).collect());
    lister.routed.push(Flow { pattern: number, size, latency, members: 1.0 }, uses);
    Unplaced { flow, crowd, resources }
}

/// Equal for latencies within 0.4% of each other.
fn sort_of(latency: Latency) -> u64 {
    let rounded = |seconds: Option<f64>| seconds.map_or(0, |seconds| 1 + (seconds.to_bits() >> 44));
    rounded(latency.inside) << 32 | rounded(latency.across)
}

struct Weighed {
    flock: Flock,
    latency: Latency,
    bytes: f64,
    loads: Vec<(u32, f64)>,
}

/// The three legs of a way between domains.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stretch {
    /// From a GPU through a NIC of its domain to that NIC's leaf.
    Departure,
    /// From one leaf to another.
    Trunk,
    Arrival,
}

/// A stretch, its ends, and the bits of its share of a flow.
type Key = (Stretch, [NodeId; 2], u64);
/// Its number, and its latency.
type Leg = (u32, f64);

/// One way between two GPUs, and the bundles by which it enters and leaves the network.
struct Passage {
    pair: [NodeId; 2],
    way: Way,
    ports: [u32; 2],
}

/// What one thread works with.
struct Shard<'a> {
    router: &'a Router,
    routing: Routing,
    walker: Walker<'a>,
    gathering: Gathering<u64>,
    known: FxHashMap<Key, Leg>,
    /// By GPU and stretch: the leg that was taken last. The next sender mostly takes it too.
    recent: Vec<[Option<(Key, Leg)>; 3]>,
    /// The ways and the legs of the flow at hand.
    ways: Vec<Way>,
    route: Vec<u32>,
}

impl<'a> Shard<'a> {
    fn new(router: &'a Router, pattern: &Pattern, routing: Routing) -> Self {
        let mut walker = Walker::new(router, routing);
        walker.enter(pattern, None);
        let (gathering, known, ways, route) = Default::default();
        let recent = vec![[None; 3]; router.fabric.gpus.len()];
        Self { router, routing, walker, gathering, known, recent, ways, route }
    }

    /// Each sender is a group and a place in it.
    fn route(
        mut self,
        exchange: &Exchange,
        senders: &[(&[NodeId], usize)],
        most_bytes: usize,
        keep_going: KeepGoing,
    ) -> Result<Vec<Weighed>, LowerError> {
        let mut tally = Tally::new(self.router.fabric.links.len());
        let (mut latencies, mut held) = (Vec::<Latency>::new(), 0);
        for (done, &(group, from)) in senders.iter().enumerate() {
            for (to, &dst) in group.iter().enumerate() {
                let (src, size) = (group[from], exchange.size_between(from, to, group.len()));
                if size == 0.0 || !self.router.pairs(src, dst, exchange.border_only) {
                    continue;
                }
                let latency = self.by_shared_legs(src, dst);
                let latency = latency.or_else(|| self.by_itself(src, dst, &mut tally));
                let latency = latency.ok_or(LowerError::NoRoute { src, dst })?;
                let flock = self.gathering.add_flow(sort_of(latency), size, &self.route);
                match latencies.get_mut(flock) {
                    Some(longest) if *longest == latency => {}
                    Some(longest) => longest.include(latency),
                    None => latencies.push(latency),
                }
                held += size_of::<f32>() + self.route.len() * size_of::<u16>();
            }
            // Shared legs are found early, so the first senders get more than their share of room.
            let allowed = most_bytes / 4 + most_bytes / 4 * 3 * (done + 1) / senders.len();
            if held + self.gathering.count_uses() * size_of::<(u32, f64)>() > allowed {
                return Err(LowerError::TooManyUses);
            } else if !keep_going() {
                return Err(LowerError::Interrupted);
            }
        }
        let flocks = self.gathering.into_flocks().into_iter().zip(latencies);
        let weigh = |(flock, latency): (Flock, Latency)| {
            tally.add(flock.on_links(flock.totals.iter().map(|total| total.size)));
            let (bytes, loads) = (
                flock.totals.iter().map(|total| total.size).sum::<f64>() / flock.width as f64,
                tally.drain().collect(),
            );
            Weighed { flock, latency, bytes, loads }
        };
        Ok(flocks.map(weigh).collect())
    }

    /// The route that `Walker::hop` gives, if it is sprayed between NICs of one port each.
    #[inline]
    fn by_shared_legs(&mut self, src: NodeId, dst: NodeId) -> Option<Latency> {
        let router = self.router;
        if self.routing != Routing::Spray || router.domain(src).contains(&dst) {
            return None;
        }
        self.route.clear();
        self.walker.relays.ways(src, dst, &mut self.ways);
        let (mut across, mut is_forwarded) = (None, false);
        for place in 0..self.ways.len() {
            let way @ Way { exit, entry, software, .. } = self.ways[place];
            let (&[up], &[down]) = (router.uplinks(exit), router.downlinks(entry)) else {
                return None;
            };
            let leaves = [router.bundle(up).to, router.bundle(down).from];
            let whole = Passage { pair: [src, dst], way, ports: [up, down] };
            let seconds = self.take(Stretch::Departure, [src, exit], exit, &whole)?
                + self.take(Stretch::Trunk, leaves, dst, &whole)?
                + self.take(Stretch::Arrival, [entry, dst], dst, &whole)?;
            across = Some(across.map_or(seconds, |slowest: f64| slowest.max(seconds)));
            is_forwarded |= software != Software::Library;
        }
        across.map(|_| Latency { inside: None, across, is_forwarded })
    }

    /// Adds a leg to the route, and gives its latency. It is remembered at the GPU `near`.
    #[inline(always)]
    fn take(
        &mut self,
        stretch: Stretch,
        ends: [NodeId; 2],
        near: NodeId,
        whole: &Passage,
    ) -> Option<f64> {
        let (key, place) =
            ((stretch, ends, whole.way.part.to_bits()), (near as usize, stretch as usize));
        let (leg, seconds) = match self.recent[place.0][place.1] {
            Some((last, leg)) if last == key => leg,
            _ => {
                let leg = self.known.get(&key).copied().or_else(|| self.find_leg(key, whole))?;
                self.recent[place.0][place.1] = Some((key, leg));
                leg
            }
        };
        self.route.push(leg);
        Some(seconds)
    }

    #[cold]
    fn find_leg(&mut self, key @ (stretch, ..): Key, whole: &Passage) -> Option<Leg> {
        let &Passage { pair: [src, dst], way: Way { exit, entry, part, .. }, ports } = whole;
        let [up, down] = ports;
        let (router, walker) = (self.router, &mut self.walker);
        let [leaving, entering] = ports.map(|port| router.bundle(port).latency);
        walker.start_flow();
        let latency = match stretch {
            Stretch::Departure => {
                walker.route.uses.push((up, part));
                walker.inside_domain(src, exit, Owner::Sender, part)? + leaving
            }
            Stretch::Arrival => {
                walker.route.uses.push((down, part));
                walker.inside_domain(entry, dst, Owner::Receiver, part)? + entering
            }
            Stretch::Trunk if up == down => return None,
            Stretch::Trunk => {
                let (zone, uses) = (router.zone_between(src, dst), &mut walker.route.uses);
                let whole = walker.segments.travel((exit, entry), zone, part, uses)?;
                uses.retain(|(bundle, _)| !ports.contains(bundle));
                whole - leaving - entering
            }
        };
        let leg = (self.gathering.add_leg(walker.route.uses.drain(..)), latency);
        Some(*self.known.entry(key).or_insert(leg))
    }

    fn by_itself(&mut self, src: NodeId, dst: NodeId, tally: &mut Tally) -> Option<Latency> {
        self.route.clear();
        self.walker.start_flow();
        self.walker.hop(src, dst, 1.0)?;
        let uses = &mut self.walker.route.uses;
        tally.add(uses.drain(..));
        uses.extend(tally.drain());
        if uses.len() <= MOST_SINGLE_LINKS || matches!(self.routing, Routing::Ecmp { .. }) {
            self.gathering.add_links(uses, &mut self.route);
        } else {
            self.route.push(self.gathering.add_leg(uses.drain(..)));
        }
        Some(self.walker.route.latency)
    }
}
