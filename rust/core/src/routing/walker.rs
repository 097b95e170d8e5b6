//! Routes flows one by one, from GPU to GPU.

use std::sync::Arc;

use super::detours::Detours;
use super::relays::{Relays, Software, Way};
use super::segments::{Segments, Steering};
use super::{Router, Routing};
use crate::fabric::{NodeId, Relay, Zone};
use crate::traffic::{Latency, Pattern};

/// What the hops of one flow add up to.
#[derive(Default)]
pub struct Route {
    /// Bundles or links, as the routing has it, each with its share. One may repeat.
    pub uses: Vec<(u32, f64)>,
    pub latency: Latency,
}

/// The end of a segment whose traffic it is. The other end may be a GPU that only lends its NIC.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Sender,
    Receiver,
}

impl Owner {
    /// The owner's GPU, and then the other end's.
    pub fn and_other(self, from: NodeId, to: NodeId) -> (NodeId, NodeId) {
        match self {
            Self::Sender => (from, to),
            Self::Receiver => (to, from),
        }
    }
}

pub struct Walker<'a> {
    pub route: Route,
    pub relays: Relays<'a>,
    pub segments: Segments<'a>,
    router: &'a Router,
    ways: Vec<Way>,
    through_host: u32,
    always_through_host: bool,
}

impl<'a> Walker<'a> {
    pub fn new(router: &'a Router, routing: Routing) -> Self {
        Self {
            route: Route::default(),
            relays: Relays::new(router),
            router,
            segments: Segments::new(router, routing),
            ways: Vec::new(),
            through_host: 0,
            always_through_host: false,
        }
    }

    /// Takes from a pattern what its routes depend on: its host path, and who may relay for whom.
    pub fn enter(&mut self, pattern: &Pattern, detours: Option<Arc<Detours>>) {
        self.segments.steering = Steering { queue_pairs: pattern.queue_pairs, detours };
        self.through_host = pattern.through_host;
        self.always_through_host = pattern.always_through_host;
        self.relays.enter(pattern);
    }

    pub fn start_flow(&mut self) {
        self.route.uses.clear();
        self.route.latency = Latency::default();
    }

    /// Adds a hop to the route, or gives `None` if the ends are cut off from each other.
    ///
    /// A number past the last GPU stands for the switch of the other end's domain.
    pub fn hop(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<()> {
        let gpus = self.router.fabric.gpus.len() as NodeId;
        let (zone, latency) = if src.max(dst) >= gpus {
            (Zone::Inside, self.reach_switch(src.min(dst), src > dst, share)?)
        } else if self.router.joined[src as usize] != self.router.joined[dst as usize] {
            // Trying every detour would take long to find the same.
            return None;
        } else if self.router.domain(src).contains(&dst)
            && let Some(latency) = self.inside_domain(src, dst, Owner::Sender, share)
        {
            // A hop through the hosts pays for their network stack even within a domain.
            let zone = if self.always_through_host { Zone::Network } else { Zone::Inside };
            (zone, latency + self.through_hosts(src, dst, share)?)
        } else {
            let direct = self.between_domains(src, dst, share);
            let latency = direct.or_else(|| self.through_a_third_domain(src, dst, share))?;
            (Zone::Network, latency + self.through_hosts(src, dst, share)?)
        };
        self.route.latency.add_hop(zone, latency);
        Some(())
    }

    /// Notes on the route who relays a part of it.
    pub fn carried_by(&mut self, software: Software) {
        self.route.latency.is_forwarded |= software != Software::Library;
    }

    /// Adds a segment inside a domain, and gives its latency.
    pub fn inside_domain(
        &mut self,
        from: NodeId,
        to: NodeId,
        owner: Owner,
        share: f64,
    ) -> Option<f64> {
        let ((own, other), uses) = (owner.and_other(from, to), &mut self.route.uses);
        if self.relays.restricts_detour(own, other) {
            let barred = self.relays.barred_between(own, other);
            return self.segments.travel_avoiding((from, to), barred, share, uses);
        }
        self.segments.travel((from, to), Zone::Inside, share, uses)
    }

    fn through_hosts(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<f64> {
        let (router, mut latency) = (self.router, 0.0);
        if self.always_through_host || (self.through_host != 0 && router.crosses_border(src, dst)) {
            for bundle in router.hosts.between(src, dst, self.through_host) {
                self.segments.cross(bundle?, share, &mut self.route.uses);
                latency += router.bundles.all[bundle? as usize].latency;
            }
        }
        Some(latency)
    }

    fn reach_switch(&mut self, gpu: NodeId, inward: bool, share: f64) -> Option<f64> {
        let &port = self.router.inside[usize::from(inward)][gpu as usize].first()?;
        self.segments.cross(port, share, &mut self.route.uses);
        Some(self.router.bundles.all[port as usize].latency)
    }

    fn between_domains(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<f64> {
        self.relays.ways(src, dst, &mut self.ways);
        let (zone, mut slowest) = (self.router.zone_between(src, dst), None);
        for place in 0..self.ways.len() {
            let Way { exit, entry, part, software } = self.ways[place];
            self.carried_by(software);
            let latency = self.inside_domain(src, exit, Owner::Sender, share * part)?
                + self.segments.travel((exit, entry), zone, share * part, &mut self.route.uses)?
                + self.inside_domain(entry, dst, Owner::Receiver, share * part)?;
            slowest = Some(slowest.map_or(latency, |so_far: f64| so_far.max(latency)));
        }
        slowest
    }

    /// The last resort, for a GPU that has lost its own domain or two domains with no rail in
    /// common: evenly through the GPUs of other domains on the rail of either end.
    fn through_a_third_domain(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<f64> {
        let router = self.router;
        let reaches_network = |gpu| router.domain(gpu).any(|nic| router.nic(nic) > 0.0);
        if router.fabric.relay != Relay::Domain || !reaches_network(src) || !reaches_network(dst) {
            return None;
        }
        let (first, mut ways, mut latency) = (self.route.uses.len(), 0.0, 0.0_f64);
        let rails = [router.rail(src), router.rail(dst)];
        for via in (0..router.fabric.gpus.len() as NodeId).filter(|&via| {
            rails.contains(&router.rail(via))
                && ![src, dst].iter().any(|end| router.domain(via).contains(end))
                && ![src, dst].iter().all(|&end| router.crosses_border(end, via))
        }) {
            let before = self.route.uses.len();
            let there = self.between_domains(src, via, share);
            match there.and_then(|there| Some(there + self.between_domains(via, dst, share)?)) {
                Some(taken) => (ways, latency) = (ways + 1.0, latency.max(taken)),
                None => self.route.uses.truncate(before),
            }
        }
        self.route.uses[first..].iter_mut().for_each(|used| used.1 /= ways);
        (ways > 0.0).then_some(latency)
    }
}
