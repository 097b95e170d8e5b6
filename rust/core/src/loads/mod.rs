//! The load that an exchange puts on each link, summed without listing its flows.
//!
//! The loads are those that routing every pair would give. The relay rule picks each pair's NICs,
//! pair by pair or, in `classes`, for many pairs at once. `demand` then takes what the NICs have
//! for one another through the network, and what GPUs have for one another through their domains.

mod classes;
mod demand;
mod twins;

use crate::fabric::{NodeId, Zone};
use crate::routing::relays::Way;
use crate::routing::{Owner, Router, Routing, Walker};
use crate::traffic::{Exchange, KeepGoing, Latency, LowerError, Tally};
use demand::{Demand, End};

/// In a smaller group, sorting the ranks into classes costs more than it saves.
const RANKS_WORTH_CLASSES: usize = 16;
/// The demand inside domains is routed once its rows hold this many figures.
const MAX_INSIDE: usize = 16_000_000;
/// A route through third domains uses links of every domain. This many take about half a minute.
const MAX_DETOUR_USES: usize = 2_000_000_000;

/// What an exchange puts on the fabric.
pub struct Loads {
    /// By bundle or by link, as the routing has it.
    pub uses: Vec<(u32, f64)>,
    /// That of its slowest pair.
    pub latency: Latency,
}

/// Sums an exchange that the walker has entered. Each flow counts as its share.
pub fn sum(
    exchange: &Exchange,
    walker: &mut Walker,
    routing: Routing,
    total: &mut Tally,
    keep_going: KeepGoing,
) -> Result<Loads, LowerError> {
    let router = walker.relays.router;
    walker.start_flow();
    let mut sum = Summing {
        router,
        routing,
        pairs: exchange.flows,
        walker,
        total,
        keep_going,
        demands: [None, None, None],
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

struct Summing<'a, 's> {
    router: &'a Router,
    routing: Routing,
    pairs: usize,
    walker: &'s mut Walker<'a>,
    total: &'s mut Tally,
    keep_going: KeepGoing<'s>,
    /// By zone.
    demands: [Option<Demand<'a>>; 3],
    /// For each GPU, what it gets from each rail of its domain.
    inside: Vec<Vec<f64>>,
    inside_held: usize,
    detour_uses: usize,
}

impl Summing<'_, '_> {
    /// `gpus` ascend, and `size` takes two places among them.
    fn pair_by_pair(
        &mut self,
        gpus: &[NodeId],
        border_only: bool,
        size: impl Fn(usize, usize) -> f64,
    ) -> Result<(), LowerError> {
        let (router, mut ways) = (self.router, Vec::new());
        // For each NIC of the receiver's domain, the NICs that send to it.
        let mut by_entry: Vec<Vec<End>> = Vec::new();
        let partitions = by_partition(router, gpus);
        for (to, &dst) in gpus.iter().enumerate() {
            let (home, mut from) = (router.domain(dst), 0);
            by_entry.resize(home.len(), Vec::new());
            for senders in &partitions {
                let (mut entries, mut latency) = (Vec::new(), 0.0_f64);
                for (place, &src) in senders.iter().enumerate() {
                    let size = size(from + place, to);
                    if size == 0.0 || !router.pairs(src, dst, border_only) {
                        continue;
                    } else if home.contains(&src) {
                        self.within_a_domain(src, dst, size)?;
                        continue;
                    }
                    self.walker.relays.ways(src, dst, &mut ways);
                    if ways.is_empty() {
                        self.by_itself(src, dst, size)?;
                    }
                    for &Way { exit, entry, part, software } in &ways {
                        self.walker.carried_by(software);
                        let before = self.relay(src, exit, Owner::Sender, size * part)?;
                        let after = self.relay(entry, dst, Owner::Receiver, size * part)?;
                        latency = latency.max(before + after);
                        let exits = &mut by_entry[(entry - home.start) as usize];
                        if exits.is_empty() {
                            entries.push(entry);
                        }
                        push_merged(exits, (exit, size * part));
                    }
                }
                for entry in entries {
                    let exits = &mut by_entry[(entry - home.start) as usize];
                    self.send(
                        router.zone_between(senders[0], dst),
                        [exits, &[(entry, 1.0)]],
                        latency,
                    )?;
                    exits.clear();
                }
                from += senders.len();
            }
            self.pause()?;
        }
        Ok(())
    }

    fn class_by_class(&mut self, gpus: &[NodeId], border_only: bool) -> Result<(), LowerError> {
        let router = self.router;
        let domains = gpus.chunk_by(|a, b| router.domain(*a).contains(b));
        for domain in domains.filter(|_| !border_only) {
            for &dst in domain {
                for &src in domain.iter().filter(|&&src| src != dst) {
                    self.within_a_domain(src, dst, 1.0)?;
                }
                self.pause()?;
            }
        }
        let partitions = by_partition(router, gpus);
        for senders in &partitions {
            for receivers in &partitions {
                if !border_only || router.crosses_border(senders[0], receivers[0]) {
                    classes::sum_between_domains(self, [senders, receivers])?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn within_a_domain(&mut self, src: NodeId, dst: NodeId, size: f64) -> Result<(), LowerError> {
        if !self.walker.relays.joins_inside(src, dst) {
            return self.by_itself(src, dst, size);
        }
        self.relay(src, dst, Owner::Sender, size)?;
        Ok(())
    }

    /// Adds what one GPU hands to another of its domain, and gives the latency of that.
    #[inline]
    fn relay(
        &mut self,
        from: NodeId,
        to: NodeId,
        owner: Owner,
        size: f64,
    ) -> Result<f64, LowerError> {
        if from == to {
            return Ok(0.0);
        }
        let (own, other) = owner.and_other(from, to);
        if self.walker.relays.restricts_detour(own, other) {
            // The sums know nothing of the relay rule, so such a pair is routed by itself.
            let latency = self.walker.inside_domain(from, to, owner, size);
            let latency = latency.ok_or(LowerError::NoRoute { src: from, dst: to })?;
            self.walker.route.latency.add_hop(Zone::Inside, latency);
            self.total.add(self.walker.route.uses.drain(..));
            return Ok(latency);
        }
        let (domain, row) = (self.router.domain(to), &mut self.inside[to as usize]);
        if row.is_empty() {
            row.resize(domain.len(), 0.0);
            self.inside_held += domain.len();
        }
        row[(from - domain.start) as usize] += size;
        Ok(self.router.relay_latency(from))
    }

    /// Routes a pair that has no direct way.
    fn by_itself(&mut self, src: NodeId, dst: NodeId, size: f64) -> Result<(), LowerError> {
        self.walker.hop(src, dst, size).ok_or(LowerError::NoRoute { src, dst })?;
        self.detour_uses += self.walker.route.uses.len();
        self.total.add(self.walker.route.uses.drain(..));
        if self.detour_uses > MAX_DETOUR_USES { Err(LowerError::TooManyUses) } else { self.pause() }
    }

    fn send(&mut self, zone: Zone, ends: [&[End]; 2], latency: f64) -> Result<(), LowerError> {
        let steering = &self.walker.segments.steering;
        let new = || Demand::new(self.router, self.routing, steering.clone(), zone, self.pairs);
        self.demands[zone as usize].get_or_insert_with(new).add(ends, latency, self.keep_going)
    }

    /// Between two pieces of work: listens for an interruption, and keeps the memory in bounds.
    fn pause(&mut self) -> Result<(), LowerError> {
        if !(self.keep_going)() {
            return Err(LowerError::Interrupted);
        }
        if self.inside_held > MAX_INSIDE { self.send_inside() } else { Ok(()) }
    }

    fn send_inside(&mut self) -> Result<(), LowerError> {
        for dst in 0..self.inside.len() as NodeId {
            let row = self.router.domain(dst).zip(std::mem::take(&mut self.inside[dst as usize]));
            let senders: Vec<End> = row.filter(|&(_, size)| size > 0.0).collect();
            if !senders.is_empty() {
                self.send(Zone::Inside, [&senders, &[(dst, 1.0)]], 0.0)?;
            }
        }
        self.inside_held = 0;
        Ok(())
    }

    fn finish(mut self) -> Result<Loads, LowerError> {
        self.send_inside()?;
        let mut latency = self.walker.route.latency;
        for (zone, demand) in
            [Zone::Inside, Zone::Network, Zone::Border].into_iter().zip(self.demands)
        {
            if let Some(demand) = demand
                && let Some(seconds) = demand.finish(self.total, self.keep_going)?
            {
                latency.add_hop(zone, seconds);
            }
        }
        // Pairs run side by side, so one that leaves its domain is the last to end.
        latency.inside = latency.inside.filter(|_| latency.across.is_none());
        Ok(Loads { uses: self.total.drain().collect(), latency })
    }
}

fn by_partition<'g>(router: &Router, gpus: &'g [NodeId]) -> Vec<&'g [NodeId]> {
    gpus.chunk_by(|&a, &b| !router.crosses_border(a, b)).collect()
}

#[inline]
fn push_merged(ends: &mut Vec<End>, (gpu, weight): End) {
    match ends.last_mut() {
        Some(last) if last.0 == gpu => last.1 += weight,
        _ => ends.push((gpu, weight)),
    }
}
