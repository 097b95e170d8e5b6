//! Sums what many senders have for many receivers within one zone, without a route for each pair.
//!
//! Demand comes in blocks, in which each sender has something for each receiver. Paths depend only
//! on the switches that a NIC is wired to, so one search for each receiving leaf serves all the
//! senders. The searches run on all cores.

use std::ops::Range;

use super::twins::Twins;
use crate::fabric::{NodeId, Zone};
use crate::ragged::Ragged;
use crate::routing::hashing::{Choices, Hashing};
use crate::routing::segments::{Segments, Sender, Steering, cross};
use crate::routing::{Router, Routing};
use crate::threads;
use crate::traffic::{KeepGoing, LowerError, Tally};

/// Blocks are routed once they hold this many ends, which bounds the memory.
const MAX_WAITING: usize = 4_000_000;
/// The work is cut the same way on any machine, so that its sums are too.
const SHARDS: usize = 16;
const PAIRS_WORTH_THREADS: usize = 500_000;
/// What is left of a sum after this much of it is taken away is a rounding error.
const ALL_OF_IT: f64 = 1.0 - 1e-12;

/// Past this many paths, one queue pair is hashed for each pair of NICs. With q of them, a link's
/// load has the same mean and 1/√q of the deviation, so it is drawn in toward its sprayed load.
const MAX_HASHED_PATHS: usize = 20_000_000;

/// A GPU, and its weight. A pair of a block sends the product of its weights.
pub type End = (NodeId, f64);

/// The weight of a list of ends, less that in any one domain.
pub struct Elsewhere {
    total: f64,
    by_domain: Tally,
}

impl Elsewhere {
    pub fn new(router: &Router) -> Self {
        let domains = router.fabric.gpus.last().map_or(0, |gpu| gpu.domain as usize + 1);
        Self { total: 0.0, by_domain: Tally::new(domains) }
    }

    pub fn set(&mut self, router: &Router, ends: impl Iterator<Item = End>) {
        self.by_domain.drain().for_each(drop);
        self.total = 0.0;
        for (gpu, weight) in ends {
            self.by_domain.add([(router.fabric.gpus[gpu as usize].domain, weight)]);
            self.total += weight;
        }
    }

    pub fn than(&self, router: &Router, gpu: NodeId) -> f64 {
        less(self.total, self.by_domain.get(router.fabric.gpus[gpu as usize].domain))
    }
}

fn less(whole: f64, part: f64) -> f64 {
    if part < whole * ALL_OF_IT { whole - part } else { 0.0 }
}

#[derive(Default)]
struct Blocks {
    senders: Ragged<End>,
    /// The same, with each set of twins as its first.
    senders_as_twins: Ragged<End>,
    /// What each block's traffic takes outside this zone.
    latency: Vec<f64>,
    /// Each with the number of its block.
    receivers: Vec<(u32, End)>,
    pairs: usize,
}

/// Pairs within one domain are left out of a block, except in the zone inside domains.
pub struct Demand<'a> {
    router: &'a Router,
    routing: Routing,
    steering: Steering,
    /// How many queue pairs each hashed one stands for.
    sampling: u32,
    zone: Zone,
    twins: Twins,
    waiting: Blocks,
    /// Per GPU: all that it sends, and all that it receives.
    totals: [Vec<f64>; 2],
    elsewhere: Elsewhere,
    by_twin: Tally,
    shards: Vec<Shard<'a>>,
}

impl<'a> Demand<'a> {
    /// It will be given about so many `pairs`.
    pub fn new(
        router: &'a Router,
        routing: Routing,
        mut steering: Steering,
        zone: Zone,
        pairs: usize,
    ) -> Self {
        let gpus = router.fabric.gpus.len();
        let is_large = pairs * steering.queue_pairs as usize > MAX_HASHED_PATHS;
        let is_sampled = (is_large && router.has_tiers) || !router.is_network(zone);
        let sampling = if is_sampled { std::mem::replace(&mut steering.queue_pairs, 1) } else { 1 };
        Self {
            router,
            routing,
            steering,
            sampling,
            zone,
            twins: Twins::of(router, zone),
            waiting: Blocks::default(),
            totals: [vec![0.0; gpus], vec![0.0; gpus]],
            elsewhere: Elsewhere::new(router),
            by_twin: Tally::new(gpus),
            shards: Vec::new(),
        }
    }

    /// Adds a block. Its senders come in the order of their domains.
    pub fn add(
        &mut self,
        ends @ [senders, receivers]: [&[End]; 2],
        latency: f64,
        keep_going: KeepGoing,
    ) -> Result<(), LowerError> {
        for side in (0..2).filter(|_| self.zone != Zone::Inside) {
            self.elsewhere.set(self.router, ends[1 - side].iter().copied());
            for &(gpu, weight) in ends[side] {
                self.totals[side][gpu as usize] += weight * self.elsewhere.than(self.router, gpu);
            }
        }
        let (blocks, twins) = (&mut self.waiting, &self.twins);
        let number = blocks.latency.len() as u32;
        self.by_twin.add(senders.iter().map(|&(gpu, weight)| (twins.first(gpu), weight)));
        blocks.senders_as_twins.push(self.by_twin.drain());
        blocks.senders.push(senders.iter().copied());
        blocks.latency.push(latency);
        blocks.receivers.extend(receivers.iter().map(|&end| (number, end)));
        blocks.pairs += senders.len() * receivers.len();
        match blocks.senders.values().len() + blocks.receivers.len() > MAX_WAITING {
            true => self.route(keep_going),
            false => Ok(()),
        }
    }

    /// Adds the loads to `total`, and gives the longest latency if anything was sent.
    pub fn finish(
        mut self,
        total: &mut Tally,
        keep_going: KeepGoing,
    ) -> Result<Option<f64>, LowerError> {
        self.route(keep_going)?;
        let latency = self.shards.iter().filter_map(|shard| shard.latency).reduce(f64::max);
        let (router, mut uses) = (self.router, Vec::new());
        let mut sprayed = summed(self.shards.iter().map(|shard| &shard.sprayed));
        if matches!(self.routing, Routing::Ecmp { .. }) {
            let hashed = summed(self.shards.iter().map(|shard| &shard.hashed));
            let (gpus, deviation) = (router.fabric.gpus.len(), f64::from(self.sampling).sqrt());
            for (id, load) in (0..).zip(sprayed) {
                let bundle = router.bundle(id);
                let is_trunk = bundle.from.min(bundle.to) as usize >= gpus;
                let kept = if is_trunk { 1.0 / deviation } else { 1.0 };
                let ports = &hashed[router.bundles.links.span(id as usize)];
                let links = router.bundles.links[id as usize].iter().zip(ports);
                uses.extend(links.map(|(&link, hashed)| (link, hashed * kept)));
                if kept < 1.0 {
                    cross(router, self.routing, id, load * (1.0 - kept), &mut uses);
                }
                total.add(uses.drain(..));
            }
        } else if latency.is_some() {
            self.twins.share_out(router, &self.totals, &mut sprayed);
            for (id, load) in (0..).zip(sprayed).filter(|&(_, load)| load > 0.0) {
                cross(router, self.routing, id, load, &mut uses);
            }
            total.add(uses);
        }
        Ok(latency)
    }

    fn route(&mut self, keep_going: KeepGoing) -> Result<(), LowerError> {
        let blocks = std::mem::take(&mut self.waiting);
        let (router, routing, zone, twins) = (self.router, self.routing, self.zone, &self.twins);
        let by_twin = blocks.receivers.iter().map(|&one| (twins.last(one.1.0), one));
        let by_twin = Ragged::grouped(router.fabric.gpus.len(), by_twin);
        let ends: Vec<_> = (0..).zip(by_twin.rows()).filter(|(_, all)| !all.is_empty()).collect();
        let count = if blocks.pairs < PAIRS_WORTH_THREADS { 1 } else { SHARDS };
        while self.shards.len() < count {
            self.shards.push(Shard::new(router, routing, self.steering.clone()));
        }
        let parts = self.shards.iter_mut().zip(ends.chunks(ends.len().div_ceil(count).max(1)));
        let finished =
            threads::map_while(parts.collect(), keep_going, |(shard, ends), keep_going| {
                ends.iter().all(|&(to, receivers)| {
                    shard.route(&blocks, twins, zone, to, receivers);
                    keep_going()
                })
            });
        match self.shards.iter().find_map(|shard| shard.cut_off) {
            _ if finished.contains(&false) => Err(LowerError::Interrupted),
            Some((src, dst)) => Err(LowerError::NoRoute { src, dst }),
            None => Ok(()),
        }
    }
}

/// The sum of some equally long columns.
fn summed<'c>(mut columns: impl Iterator<Item = &'c Vec<f64>>) -> Vec<f64> {
    let mut sum = columns.next().cloned().unwrap_or_default();
    columns.for_each(|more| sum.iter_mut().zip(more).for_each(|(load, more)| *load += more));
    sum
}

/// What one thread works with.
struct Shard<'a> {
    router: &'a Router,
    routing: Routing,
    segments: Segments<'a>,
    choices: Choices,
    /// The loads by bundle.
    sprayed: Vec<f64>,
    /// The loads by port, under hashing.
    hashed: Vec<f64>,
    latency: Option<f64>,
    cut_off: Option<(NodeId, NodeId)>,
    /// By first twin, toward the receivers at hand: the demand of their blocks, the part of that
    /// which stays in a domain, and its latency outside the zone.
    gross: Tally,
    at_home: Tally,
    before: Vec<f64>,
}

impl<'a> Shard<'a> {
    fn new(router: &'a Router, routing: Routing, steering: Steering) -> Self {
        let (gpus, bundles) = (router.fabric.gpus.len(), &router.bundles);
        let is_hashed = matches!(routing, Routing::Ecmp { .. });
        let mut segments = Segments::new(router, if is_hashed { routing } else { Routing::Spray });
        segments.steering = steering;
        Self {
            router,
            routing,
            segments,
            choices: Choices::default(),
            sprayed: vec![0.0; bundles.all.len()],
            hashed: vec![0.0; if is_hashed { bundles.links.values().len() } else { 0 }],
            latency: None,
            cut_off: None,
            gross: Tally::new(gpus),
            at_home: Tally::new(gpus),
            before: vec![0.0; gpus],
        }
    }

    /// Routes all that goes to some twins, of which `to` is the last.
    fn route(
        &mut self,
        blocks: &Blocks,
        twins: &Twins,
        zone: Zone,
        to: NodeId,
        ends: &[(u32, End)],
    ) {
        let senders = self.senders(blocks, twins, zone, ends);
        if senders.is_empty() {
            return;
        }
        let (router, add) = (self.router, |id, share| self.sprayed[id as usize] += share);
        match self.segments.travel_together(&senders, to, zone, add) {
            Ok(latency) => self.latency = Some(self.latency.unwrap_or(0.0).max(latency)),
            Err(src) => return self.cut_off = Some((src, to)),
        }
        let Routing::Ecmp { seed } = self.routing else { return };
        let hashing = Hashing { seed, queue_pairs: self.segments.steering.queue_pairs };
        self.choices.set(router, &self.segments.shares(), to);
        for same in ends.chunk_by(|a, b| a.0 == b.0) {
            let senders = &blocks.senders[same[0].0 as usize];
            let start =
                |&(src, weight): &End| (self.choices.start(router, src, twins.first(src)), weight);
            let starts: Vec<_> = senders.iter().map(start).collect();
            for &(_, (dst, weight)) in same {
                self.choices.aim(router, dst);
                let home = at_home(router, zone, senders, dst);
                for others in [&starts[..home.start], &starts[home.end..]] {
                    self.choices.walk(router, hashing, others, weight, &mut self.hashed);
                }
            }
        }
    }

    fn senders(
        &mut self,
        blocks: &Blocks,
        twins: &Twins,
        zone: Zone,
        ends: &[(u32, End)],
    ) -> Vec<Sender> {
        for same in ends.chunk_by(|a, b| a.0 == b.0) {
            let (block, weight) = (same[0].0 as usize, same.iter().map(|one| one.1.1).sum::<f64>());
            for &(src, share) in &blocks.senders_as_twins[block] {
                self.gross.add([(src, share * weight)]);
                self.before[src as usize] = self.before[src as usize].max(blocks.latency[block]);
            }
            for &(_, (dst, weight)) in same {
                let senders = &blocks.senders[block];
                let home = &senders[at_home(self.router, zone, senders, dst)];
                self.at_home
                    .add(home.iter().map(|&(src, share)| (twins.first(src), share * weight)));
            }
        }
        let senders = self.gross.drain().map(|(gpu, gross)| Sender {
            gpu,
            share: less(gross, self.at_home.get(gpu)),
            latency: std::mem::take(&mut self.before[gpu as usize]),
        });
        let senders = senders.filter(|sender| sender.share > 0.0).collect();
        self.at_home.drain().for_each(drop);
        senders
    }
}

/// The places of the senders that a receiver gets nothing from.
fn at_home(router: &Router, zone: Zone, senders: &[End], dst: NodeId) -> Range<usize> {
    let home = if zone == Zone::Inside { dst..dst + 1 } else { router.domain(dst) };
    let place = |gpu| senders.partition_point(|end| end.0 < gpu);
    place(home.start)..place(home.end)
}
