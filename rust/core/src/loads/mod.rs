//! Sums the load that an exchange puts on each link, without listing its flows.
//!
//! The loads are the same as routing every pair would give. The relay rule picks each pair's NICs,
//! either pair by pair or, in `classes`, for many pairs at once. `demand` then routes the traffic
//! between NICs through the network, and the traffic between GPUs through their domains.
//!
//! # Example
//!
//! GPUs 0 and 1 are on one leaf, GPUs 2 and 3 are on another, and a spine joins the leaves. Each
//! GPU sends 10 GB to each other GPU.
//!
//! The two GPUs of a leaf have the same paths, so two searches, one toward each leaf, serve all 12
//! flows. The search toward the second leaf finds that the first leaf has 2 × 2 = 4 flows for it,
//! and adds 4 to the links up to the spine and down from it. Each NIC carries 3 flows in each
//! direction.
//!
//! The exchange becomes one transfer of 10 GB, with the coefficient 3 on the NICs' links and 4 on
//! the spine's links. With NICs of 60 GB/s and spine links of 40 GB/s, it takes the larger of 3 ×
//! 10 / 60 = 0.5 s and 4 × 10 / 40 = 1 s. The last of the 12 flows ends at the same time if they
//! are all played.
//!
//! Summing is exact only for flows in lockstep, or for equal flows that meet no other traffic. Any
//! other large exchange becomes a crowd (see `engine::crowd`), and is played in steps of time (see
//! `engine::stepping`).

mod blocks;
mod classes;
mod demand;
mod twins;

use crate::direction::{FlowEnd, PerEnd};
use crate::fabric::{NodeId, Zone};
use crate::routing::relays::NicPair;
use crate::routing::{RouteWalker, Router, Routing};
use crate::traffic::{Exchange, KeepGoing, Latency, LinkUse, LowerError, Tally};
use demand::{WeightedGpu, ZoneDemand};

/// In a smaller group, sorting the ranks into classes costs more than it saves.
const RANKS_WORTH_CLASSES: usize = 16;
/// The demand inside domains is routed once its rows hold this many numbers, which bounds the
/// memory.
const MAX_INSIDE: usize = 16_000_000;
/// A route through third domains uses links of every domain. Summing this many such uses takes
/// about half a minute.
const MAX_DETOUR_USES: usize = 2_000_000_000;

/// What an exchange puts on the fabric.
pub struct SummedLoads {
    /// The load on each bundle or link, depending on the `Routing`.
    pub uses: Vec<LinkUse>,
    /// The latency of the slowest pair.
    pub latency: Latency,
}

/// Sums the loads of an exchange, whose pattern the walker must have entered. Loads are in
/// multiples of the exchange's `size`.
pub fn sum(
    exchange: &Exchange,
    walker: &mut RouteWalker,
    routing: Routing,
    total: &mut Tally,
    keep_going: KeepGoing,
) -> Result<SummedLoads, LowerError> {
    let router = walker.relays.router;
    walker.start_flow();
    let mut sum = LoadSummer {
        router,
        routing,
        pairs: exchange.flows,
        walker,
        total,
        keep_going,
        demands: ZoneDemands::default(),
        inside: vec![Vec::new(); router.fabric.gpus.len()],
        inside_held: 0,
        detour_uses: 0,
    };
    for group in exchange.groups.rows() {
        let mut ranks: Vec<usize> = (0..group.len()).collect();
        ranks.sort_by_key(|&rank| group[rank]);
        let gpus: Vec<NodeId> = ranks.iter().map(|&rank| group[rank]).collect();
        if exchange.shares.is_some() || gpus.len() < RANKS_WORTH_CLASSES {
            let share =
                |from: usize, to: usize| exchange.share_between(ranks[from], ranks[to], gpus.len());
            sum.pair_by_pair(&gpus, exchange.border_only, share)?;
        } else {
            sum.class_by_class(&gpus, exchange.border_only)?;
        }
    }
    sum.finish()
}

/// The demand in each zone. Each is created when its first block is added.
#[derive(Default)]
struct ZoneDemands<'a> {
    inside: Option<ZoneDemand<'a>>,
    network: Option<ZoneDemand<'a>>,
    border: Option<ZoneDemand<'a>>,
}

impl<'a> ZoneDemands<'a> {
    fn of(&mut self, zone: Zone) -> &mut Option<ZoneDemand<'a>> {
        match zone {
            Zone::Inside => &mut self.inside,
            Zone::Network => &mut self.network,
            Zone::Border => &mut self.border,
            Zone::Host => unreachable!("traffic through the hosts is never summed"),
        }
    }
}

struct LoadSummer<'a, 's> {
    router: &'a Router,
    routing: Routing,
    pairs: usize,
    walker: &'s mut RouteWalker<'a>,
    total: &'s mut Tally,
    keep_going: KeepGoing<'s>,
    demands: ZoneDemands<'a>,
    /// By GPU: what it receives from the GPU on each rail of its domain. Rows are allocated on
    /// first use.
    inside: Vec<Vec<f64>>,
    /// The total length of those rows.
    inside_held: usize,
    /// The uses of all the flows that were routed individually.
    detour_uses: usize,
}

impl LoadSummer<'_, '_> {
    /// Applies the relay rule to each pair. `gpus` must ascend, and `size` takes two indices into
    /// them.
    fn pair_by_pair(
        &mut self,
        gpus: &[NodeId],
        border_only: bool,
        size: impl Fn(usize, usize) -> f64,
    ) -> Result<(), LowerError> {
        let router = self.router;
        let mut nic_pairs = Vec::new();
        // For each NIC of the receiver's domain: the NICs that send to it.
        let mut by_entry: Vec<Vec<WeightedGpu>> = Vec::new();
        let partitions = by_partition(router, gpus);
        for (to, &dst) in gpus.iter().enumerate() {
            let dst_domain = router.domain(dst);
            let mut from = 0;
            by_entry.resize(dst_domain.len(), Vec::new());
            for senders in &partitions {
                let mut entries = Vec::new();
                let mut latency = 0.0_f64;
                for (index, &src) in senders.iter().enumerate() {
                    let size = size(from + index, to);
                    if size == 0.0 || !router.has_flow(src, dst, border_only) {
                        continue;
                    } else if dst_domain.contains(&src) {
                        self.within_a_domain(src, dst, size)?;
                        continue;
                    }
                    self.walker.relays.choose_nics(src, dst, &mut nic_pairs);
                    if nic_pairs.is_empty() {
                        self.route_individually(src, dst, size)?;
                    }
                    for &NicPair { exit, entry, part, forwarder } in &nic_pairs {
                        self.walker.note_forwarder(forwarder);
                        let to_exit =
                            self.add_inside_domain(src, exit, FlowEnd::Sender, size * part)?;
                        let from_entry =
                            self.add_inside_domain(entry, dst, FlowEnd::Receiver, size * part)?;
                        latency = latency.max(to_exit + from_entry);
                        let exits = &mut by_entry[(entry - dst_domain.start) as usize];
                        if exits.is_empty() {
                            entries.push(entry);
                        }
                        push_merged(exits, WeightedGpu { gpu: exit, weight: size * part });
                    }
                }
                for entry in entries {
                    let exits = &mut by_entry[(entry - dst_domain.start) as usize];
                    let zone = router.zone_between(senders[0], dst);
                    let receiver = WeightedGpu { gpu: entry, weight: 1.0 };
                    self.add_to_zone(zone, exits, &[receiver], latency)?;
                    exits.clear();
                }
                from += senders.len();
            }
            self.check_in()?;
        }
        Ok(())
    }

    /// Sums a group whose flows are all equal. `gpus` must ascend.
    fn class_by_class(&mut self, gpus: &[NodeId], border_only: bool) -> Result<(), LowerError> {
        let router = self.router;
        let domains = gpus.chunk_by(|a, b| router.domain(*a).contains(b));
        for domain in domains.filter(|_| !border_only) {
            for &dst in domain {
                for &src in domain.iter().filter(|&&src| src != dst) {
                    self.within_a_domain(src, dst, 1.0)?;
                }
                self.check_in()?;
            }
        }
        let partitions = by_partition(router, gpus);
        for senders in &partitions {
            for receivers in &partitions {
                if !border_only || router.crosses_border(senders[0], receivers[0]) {
                    let ends = PerEnd { sender: *senders, receiver: *receivers };
                    classes::sum_between_domains(self, ends)?;
                }
            }
        }
        Ok(())
    }

    /// Adds a flow whose two ends are in the same domain.
    #[inline]
    fn within_a_domain(&mut self, src: NodeId, dst: NodeId, size: f64) -> Result<(), LowerError> {
        if !self.walker.relays.joins_inside(src, dst) {
            return self.route_individually(src, dst, size);
        }
        self.add_inside_domain(src, dst, FlowEnd::Sender, size)?;
        Ok(())
    }

    /// Adds a segment between two GPUs of a domain, and returns its latency.
    #[inline]
    fn add_inside_domain(
        &mut self,
        from: NodeId,
        to: NodeId,
        owner: FlowEnd,
        size: f64,
    ) -> Result<f64, LowerError> {
        if from == to {
            return Ok(0.0);
        }
        let (owner_gpu, relay) = owner.owner_and_relay(from, to);
        if self.walker.relays.restricts_detour(owner_gpu, relay) {
            // `ZoneDemand` does not know the relay rule, so such a segment is routed individually.
            let latency = self.walker.inside_domain(from, to, owner, size);
            let latency = latency.ok_or(LowerError::NoRoute { src: from, dst: to })?;
            self.walker.route.latency.add_hop(Zone::Inside, latency);
            self.total.add(self.walker.route.uses.drain(..));
            return Ok(latency);
        }
        let domain = self.router.domain(to);
        let row = &mut self.inside[to as usize];
        if row.is_empty() {
            row.resize(domain.len(), 0.0);
            self.inside_held += domain.len();
        }
        row[(from - domain.start) as usize] += size;
        Ok(self.router.relay_latency(from))
    }

    /// Routes a flow that has no direct route.
    fn route_individually(
        &mut self,
        src: NodeId,
        dst: NodeId,
        size: f64,
    ) -> Result<(), LowerError> {
        self.walker.hop(src, dst, size).ok_or(LowerError::NoRoute { src, dst })?;
        self.detour_uses += self.walker.route.uses.len();
        self.total.add(self.walker.route.uses.drain(..));
        if self.detour_uses > MAX_DETOUR_USES {
            Err(LowerError::TooManyUses)
        } else {
            self.check_in()
        }
    }

    /// Adds a block to a zone's demand. `latency` is what its traffic has outside that zone.
    fn add_to_zone(
        &mut self,
        zone: Zone,
        senders: &[WeightedGpu],
        receivers: &[WeightedGpu],
        latency: f64,
    ) -> Result<(), LowerError> {
        let pattern_routing = &self.walker.segments.pattern_routing;
        let new = || {
            ZoneDemand::new(self.router, self.routing, pattern_routing.clone(), zone, self.pairs)
        };
        let demand = self.demands.of(zone).get_or_insert_with(new);
        demand.add(senders, receivers, latency, self.keep_going)
    }

    /// Called between two pieces of work, to notice an interruption and to keep the memory in
    /// bounds.
    fn check_in(&mut self) -> Result<(), LowerError> {
        if !(self.keep_going)() {
            return Err(LowerError::Interrupted);
        }
        if self.inside_held > MAX_INSIDE { self.flush_inside() } else { Ok(()) }
    }

    /// Turns the rows of `inside` into blocks, and frees them.
    fn flush_inside(&mut self) -> Result<(), LowerError> {
        for dst in 0..self.inside.len() as NodeId {
            let row = self.router.domain(dst).zip(std::mem::take(&mut self.inside[dst as usize]));
            let senders: Vec<WeightedGpu> = row
                .filter(|&(_, weight)| weight > 0.0)
                .map(|(gpu, weight)| WeightedGpu { gpu, weight })
                .collect();
            if !senders.is_empty() {
                let receiver = WeightedGpu { gpu: dst, weight: 1.0 };
                self.add_to_zone(Zone::Inside, &senders, &[receiver], 0.0)?;
            }
        }
        self.inside_held = 0;
        Ok(())
    }

    fn finish(mut self) -> Result<SummedLoads, LowerError> {
        self.flush_inside()?;
        let mut latency = self.walker.route.latency;
        for zone in [Zone::Inside, Zone::Network, Zone::Border] {
            if let Some(demand) = self.demands.of(zone).take()
                && let Some(seconds) = demand.finish(self.total, self.keep_going)?
            {
                latency.add_hop(zone, seconds);
            }
        }
        // The flows run side by side, so one that leaves its domain is the last to end.
        if latency.across.is_some() {
            latency.inside = None;
        }
        Ok(SummedLoads { uses: self.total.drain().collect(), latency })
    }
}

fn by_partition<'g>(router: &Router, gpus: &'g [NodeId]) -> Vec<&'g [NodeId]> {
    gpus.chunk_by(|&a, &b| !router.crosses_border(a, b)).collect()
}

/// Appends a GPU to a list, or adds to the last entry if that is the same GPU.
#[inline]
fn push_merged(list: &mut Vec<WeightedGpu>, entry: WeightedGpu) {
    match list.last_mut() {
        Some(last) if last.gpu == entry.gpu => last.weight += entry.weight,
        _ => list.push(entry),
    }
}

#[cfg(test)]
mod tests {
    use crate::engine::{Accuracy, run, unwatched};
    use crate::examples::{GB, add_cable, all_to_all, exact_options, transfers_of, uncabled};
    use crate::fabric::Zone;
    use crate::lower::{LowerOptions, lower};
    use crate::routing::Router;

    #[test]
    fn the_example_sums_twelve_flows_into_one_transfer() {
        let leaves = [4, 5];
        let spine = 6;
        let mut fabric = uncabled(4, 1, &[1, 1, 2]);
        for gpu in 0..4 {
            add_cable(&mut fabric, gpu, leaves[gpu as usize / 2], Zone::Network, 60.0 * GB);
        }
        for leaf in leaves {
            add_cable(&mut fabric, leaf, spine, Zone::Network, 40.0 * GB);
        }
        let router = Router::new(fabric);
        let patterns = [all_to_all(4, 10.0 * GB)];
        let play = |options: LowerOptions| {
            let lowered = lower(&router, &patterns, &options, &mut || true).unwrap();
            let sent = run(&transfers_of(&lowered), Accuracy::EXACT, &mut unwatched).unwrap().sent;
            (lowered, sent.into_iter().fold(0.0, f64::max))
        };

        let (summed, time) =
            play(LowerOptions { budget: Some(0), sums_equal_flows: true, ..exact_options() });
        assert_eq!(summed.summed, [0]);
        assert_eq!(summed.capacity, [60.0 * GB, 40.0 * GB]);
        assert_eq!(summed.kinds.uses[0], [(0, 3.0), (1, 4.0)]);
        assert_eq!(time, 1.0);

        let (listed, time) = play(LowerOptions { fold: false, ..exact_options() });
        assert_eq!(listed.kinds.flows.len(), 12);
        assert_eq!(time, 1.0);
    }
}
