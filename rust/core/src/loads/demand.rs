//! Sums the traffic from many senders to many receivers within one zone, without routing each pair.
//!
//! Demand comes in *blocks*, in which every sender has traffic for every receiver. Paths depend
//! only on the switches that a NIC is wired to, so one search for each receiving leaf serves all
//! the senders. The searches run on all cores.

use std::ops::Range;

use super::twins::Twins;
use crate::direction::{FlowEnd, PerEnd};
use crate::fabric::{NodeId, Zone};
use crate::ragged::Ragged;
use crate::routing::hashing::{Hashing, PortChoices};
use crate::routing::segments::{PatternRouting, SegmentSender, Segments, cross};
use crate::routing::{Router, Routing};
use crate::threads;
use crate::traffic::{KeepGoing, LowerError, Tally};

/// Blocks are routed once they hold this many senders and receivers, which bounds the memory.
const MAX_WAITING: usize = 4_000_000;
/// The work is divided into the same shards on any machine, so that the sums are rounded the same
/// way.
const SHARDS: usize = 16;
const PAIRS_WORTH_THREADS: usize = 500_000;
/// If at least this share of a sum is taken away, the remainder is a rounding error.
const NEARLY_ALL: f64 = 1.0 - 1e-12;

/// Above this many paths, only one queue pair is hashed for each pair of NICs. With q queue pairs,
/// a link's load has the same mean and 1/√q of the standard deviation. So the hashed load's
/// distance from the sprayed load is scaled by 1/√q.
const MAX_HASHED_PATHS: usize = 20_000_000;

/// A sender or a receiver of a block. The amount between two of them is the product of their
/// weights.
#[derive(Clone, Copy, Default)]
pub struct WeightedGpu {
    pub gpu: NodeId,
    pub weight: f64,
}

/// Gives the total weight of some GPUs outside any one domain.
pub struct RemoteWeight {
    total: f64,
    by_domain: Tally,
}

impl RemoteWeight {
    pub fn new(router: &Router) -> Self {
        let domains = router.fabric.gpus.last().map_or(0, |gpu| gpu.domain as usize + 1);
        Self { total: 0.0, by_domain: Tally::new(domains) }
    }

    pub fn set(&mut self, router: &Router, gpus: &[WeightedGpu]) {
        self.by_domain.clear();
        self.total = 0.0;
        for &WeightedGpu { gpu, weight } in gpus {
            self.by_domain.add([(router.fabric.gpus[gpu as usize].domain, weight)]);
            self.total += weight;
        }
    }

    pub fn outside_domain_of(&self, router: &Router, gpu: NodeId) -> f64 {
        subtract(self.total, self.by_domain.get(router.fabric.gpus[gpu as usize].domain))
    }
}

/// Subtracts a part from a sum, and returns exactly zero if only a rounding error is left.
fn subtract(whole: f64, part: f64) -> f64 {
    if part < whole * NEARLY_ALL { whole - part } else { 0.0 }
}

/// A receiver, with the number of its block.
#[derive(Clone, Copy, Default)]
struct BlockReceiver {
    block: u32,
    gpu: NodeId,
    weight: f64,
}

/// The blocks that wait to be routed.
#[derive(Default)]
struct DemandBlocks {
    senders: Ragged<WeightedGpu>,
    /// The same senders, with each set of twins merged into its first member.
    senders_as_twins: Ragged<WeightedGpu>,
    /// By block: the latency that its traffic has outside this zone.
    latency: Vec<f64>,
    receivers: Vec<BlockReceiver>,
    pairs: usize,
}

/// The demand in one zone. In the network, the pairs of a block that lie within one domain are left
/// out.
pub struct ZoneDemand<'a> {
    router: &'a Router,
    routing: Routing,
    pattern_routing: PatternRouting,
    /// The number of queue pairs that each hashed queue pair stands for.
    sampling: u32,
    zone: Zone,
    twins: Twins,
    waiting: DemandBlocks,
    /// By GPU: all that it sends, and all that it receives.
    totals: PerEnd<Vec<f64>>,
    remote_weight: RemoteWeight,
    by_twin: Tally,
    shards: Vec<DemandShard<'a>>,
}

impl<'a> ZoneDemand<'a> {
    /// `pairs` is roughly the number of pairs that will be added.
    pub fn new(
        router: &'a Router,
        routing: Routing,
        mut pattern_routing: PatternRouting,
        zone: Zone,
        pairs: usize,
    ) -> Self {
        let gpus = router.fabric.gpus.len();
        let is_large = pairs * pattern_routing.queue_pairs as usize > MAX_HASHED_PATHS;
        let is_sampled = (is_large && router.has_tiers) || !router.is_network(zone);
        let sampling =
            if is_sampled { std::mem::replace(&mut pattern_routing.queue_pairs, 1) } else { 1 };
        Self {
            router,
            routing,
            pattern_routing,
            sampling,
            zone,
            twins: Twins::of(router, zone),
            waiting: DemandBlocks::default(),
            totals: PerEnd::from_fn(|_| vec![0.0; gpus]),
            remote_weight: RemoteWeight::new(router),
            by_twin: Tally::new(gpus),
            shards: Vec::new(),
        }
    }

    /// Adds a block. Its senders must be in the order of their domains.
    pub fn add(
        &mut self,
        senders: &[WeightedGpu],
        receivers: &[WeightedGpu],
        latency: f64,
        keep_going: KeepGoing,
    ) -> Result<(), LowerError> {
        if self.zone != Zone::Inside {
            let gpus = PerEnd { sender: senders, receiver: receivers };
            for end in FlowEnd::BOTH {
                self.remote_weight.set(self.router, gpus[end.other()]);
                for &WeightedGpu { gpu, weight } in gpus[end] {
                    self.totals[end][gpu as usize] +=
                        weight * self.remote_weight.outside_domain_of(self.router, gpu);
                }
            }
        }
        let blocks = &mut self.waiting;
        let twins = &self.twins;
        let block = blocks.latency.len() as u32;
        self.by_twin.add(senders.iter().map(|sender| (twins.first(sender.gpu), sender.weight)));
        blocks
            .senders_as_twins
            .push(self.by_twin.drain().map(|(gpu, weight)| WeightedGpu { gpu, weight }));
        blocks.senders.push(senders.iter().copied());
        blocks.latency.push(latency);
        blocks.receivers.extend(
            receivers.iter().map(|&WeightedGpu { gpu, weight }| BlockReceiver {
                block,
                gpu,
                weight,
            }),
        );
        blocks.pairs += senders.len() * receivers.len();
        if blocks.senders.values().len() + blocks.receivers.len() > MAX_WAITING {
            self.route(keep_going)
        } else {
            Ok(())
        }
    }

    /// Adds the loads to `total`. Returns the longest latency, or `None` if nothing was sent.
    pub fn finish(
        mut self,
        total: &mut Tally,
        keep_going: KeepGoing,
    ) -> Result<Option<f64>, LowerError> {
        self.route(keep_going)?;
        let latency = self.shards.iter().filter_map(|shard| shard.latency).reduce(f64::max);
        let router = self.router;
        let mut uses = Vec::new();
        let mut sprayed = sum_columns(self.shards.iter().map(|shard| &shard.sprayed));
        if matches!(self.routing, Routing::Ecmp { .. }) {
            let hashed = sum_columns(self.shards.iter().map(|shard| &shard.hashed));
            let gpus = router.fabric.gpus.len();
            let sampling_factor = f64::from(self.sampling).sqrt();
            for (id, load) in (0..).zip(sprayed) {
                let bundle = router.bundle(id);
                let is_trunk = bundle.from.min(bundle.to) as usize >= gpus;
                let hashed_share = if is_trunk { 1.0 / sampling_factor } else { 1.0 };
                let ports = &hashed[router.bundles.links.span(id as usize)];
                let links = router.bundles.links[id as usize].iter().zip(ports);
                uses.extend(links.map(|(&link, hashed)| (link, hashed * hashed_share)));
                if hashed_share < 1.0 {
                    cross(router, self.routing, id, load * (1.0 - hashed_share), &mut uses);
                }
                total.add(uses.drain(..));
            }
        } else if latency.is_some() {
            self.twins.distribute(router, &self.totals, &mut sprayed);
            for (id, load) in (0..).zip(sprayed).filter(|&(_, load)| load > 0.0) {
                cross(router, self.routing, id, load, &mut uses);
            }
            total.add(uses);
        }
        Ok(latency)
    }

    /// Routes the waiting blocks.
    fn route(&mut self, keep_going: KeepGoing) -> Result<(), LowerError> {
        let blocks = std::mem::take(&mut self.waiting);
        let router = self.router;
        let routing = self.routing;
        let zone = self.zone;
        let twins = &self.twins;
        let by_twin = blocks.receivers.iter().map(|&receiver| (twins.last(receiver.gpu), receiver));
        let by_twin = Ragged::grouped(router.fabric.gpus.len(), by_twin);
        let searches: Vec<_> =
            (0..).zip(by_twin.rows()).filter(|(_, receivers)| !receivers.is_empty()).collect();
        let count = if blocks.pairs < PAIRS_WORTH_THREADS { 1 } else { SHARDS };
        while self.shards.len() < count {
            self.shards.push(DemandShard::new(router, routing, self.pattern_routing.clone()));
        }
        let searches_per_shard = searches.len().div_ceil(count).max(1);
        let work = self.shards.iter_mut().zip(searches.chunks(searches_per_shard)).collect();
        let finished = threads::map_while(work, keep_going, |(shard, searches), keep_going| {
            searches.iter().all(|&(to, receivers)| {
                shard.route(&blocks, twins, zone, to, receivers);
                keep_going()
            })
        });
        if finished.contains(&false) {
            return Err(LowerError::Interrupted);
        }
        match self.shards.iter().find_map(|shard| shard.cut_off) {
            Some((src, dst)) => Err(LowerError::NoRoute { src, dst }),
            None => Ok(()),
        }
    }
}

/// Returns the element-wise sum of some equally long columns.
fn sum_columns<'c>(mut columns: impl Iterator<Item = &'c Vec<f64>>) -> Vec<f64> {
    let mut sum = columns.next().cloned().unwrap_or_default();
    columns.for_each(|more| sum.iter_mut().zip(more).for_each(|(load, more)| *load += more));
    sum
}

/// The buffers and the sums of one share of the searches, which one thread works on.
struct DemandShard<'a> {
    router: &'a Router,
    routing: Routing,
    segments: Segments<'a>,
    choices: PortChoices,
    /// By bundle: the load if the traffic is sprayed.
    sprayed: Vec<f64>,
    /// By port: the load if the traffic is hashed. It is empty under spraying.
    hashed: Vec<f64>,
    latency: Option<f64>,
    /// A sender and a receiver that were found to have no route.
    cut_off: Option<(NodeId, NodeId)>,
    // These three are by first twin, and are about the traffic to the current receivers.
    /// The demand of the receivers' blocks.
    gross: Tally,
    /// The part of `gross` that stays within a domain.
    within_domain: Tally,
    /// The longest latency outside this zone.
    outside_latency: Vec<f64>,
}

impl<'a> DemandShard<'a> {
    fn new(router: &'a Router, routing: Routing, pattern_routing: PatternRouting) -> Self {
        let gpus = router.fabric.gpus.len();
        let bundles = &router.bundles;
        let is_hashed = matches!(routing, Routing::Ecmp { .. });
        let mut segments = Segments::new(router, if is_hashed { routing } else { Routing::Spray });
        segments.pattern_routing = pattern_routing;
        Self {
            router,
            routing,
            segments,
            choices: PortChoices::default(),
            sprayed: vec![0.0; bundles.all.len()],
            hashed: vec![0.0; if is_hashed { bundles.links.values().len() } else { 0 }],
            latency: None,
            cut_off: None,
            gross: Tally::new(gpus),
            within_domain: Tally::new(gpus),
            outside_latency: vec![0.0; gpus],
        }
    }

    /// Routes all the traffic to one set of twins, of which `to` is the last.
    fn route(
        &mut self,
        blocks: &DemandBlocks,
        twins: &Twins,
        zone: Zone,
        to: NodeId,
        receivers: &[BlockReceiver],
    ) {
        let senders = self.senders(blocks, twins, zone, receivers);
        if senders.is_empty() {
            return;
        }
        let router = self.router;
        let add = |id, share| self.sprayed[id as usize] += share;
        match self.segments.route_many_to_one(&senders, to, zone, add) {
            Ok(latency) => self.latency = Some(self.latency.unwrap_or(0.0).max(latency)),
            Err(src) => {
                self.cut_off = Some((src, to));
                return;
            }
        }
        let Routing::Ecmp { seed } = self.routing else { return };
        let hashing = Hashing { seed, queue_pairs: self.segments.pattern_routing.queue_pairs };
        self.choices.set(router, &self.segments.shares(), to);
        for same_block in receivers.chunk_by(|a, b| a.block == b.block) {
            let senders = &blocks.senders[same_block[0].block as usize];
            let start = |&WeightedGpu { gpu, weight }: &WeightedGpu| {
                self.choices.start(router, gpu, twins.first(gpu), weight)
            };
            let starts: Vec<_> = senders.iter().map(start).collect();
            for &BlockReceiver { gpu: dst, weight, .. } in same_block {
                self.choices.retarget(router, dst);
                let local = local_senders(router, zone, senders, dst);
                for others in [&starts[..local.start], &starts[local.end..]] {
                    self.choices.walk(router, hashing, others, weight, &mut self.hashed);
                }
            }
        }
    }

    /// Returns what each set of twins sends to these receivers in all.
    fn senders(
        &mut self,
        blocks: &DemandBlocks,
        twins: &Twins,
        zone: Zone,
        receivers: &[BlockReceiver],
    ) -> Vec<SegmentSender> {
        for same_block in receivers.chunk_by(|a, b| a.block == b.block) {
            let block = same_block[0].block as usize;
            let receiving: f64 = same_block.iter().map(|receiver| receiver.weight).sum();
            for &WeightedGpu { gpu: src, weight } in &blocks.senders_as_twins[block] {
                self.gross.add([(src, weight * receiving)]);
                self.outside_latency[src as usize] =
                    self.outside_latency[src as usize].max(blocks.latency[block]);
            }
            for receiver in same_block {
                let senders = &blocks.senders[block];
                let local = &senders[local_senders(self.router, zone, senders, receiver.gpu)];
                let amounts = local
                    .iter()
                    .map(|sender| (twins.first(sender.gpu), sender.weight * receiver.weight));
                self.within_domain.add(amounts);
            }
        }
        let senders = self.gross.drain().map(|(gpu, gross)| SegmentSender {
            gpu,
            share: subtract(gross, self.within_domain.get(gpu)),
            latency: std::mem::take(&mut self.outside_latency[gpu as usize]),
        });
        let senders = senders.filter(|sender| sender.share > 0.0).collect();
        self.within_domain.clear();
        senders
    }
}

/// Returns the range of `senders` that send nothing to `dst` in this zone: those of its domain or,
/// inside a domain, `dst` itself.
fn local_senders(
    router: &Router,
    zone: Zone,
    senders: &[WeightedGpu],
    dst: NodeId,
) -> Range<usize> {
    let local = if zone == Zone::Inside { dst..dst + 1 } else { router.domain(dst) };
    let first_from = |gpu| senders.partition_point(|sender| sender.gpu < gpu);
    first_from(local.start)..first_from(local.end)
}
