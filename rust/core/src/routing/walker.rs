//! Routes flows one by one, from GPU to GPU.

use std::sync::Arc;

use super::detours::Detours;
use super::relays::{Forwarder, NicPair, Relays};
use super::segments::{PatternRouting, Segments};
use super::{Router, Routing};
use crate::direction::{Direction, FlowEnd};
use crate::fabric::{NodeId, Relay, Zone};
use crate::traffic::{Latency, LinkUse, Pattern};

/// The combined route of all the hops of one flow.
#[derive(Default)]
pub struct Route {
    /// Bundles or links, depending on the `Routing`, each with its share. The same one may appear
    /// more than once.
    pub uses: Vec<LinkUse>,
    pub latency: Latency,
}

/// Builds the route of one flow at a time: `enter` a pattern, `start_flow`, and add each `hop`.
pub struct RouteWalker<'a> {
    pub route: Route,
    pub relays: Relays<'a>,
    pub segments: Segments<'a>,
    router: &'a Router,
    nic_pairs: Vec<NicPair>,
    host_link_kinds: u32,
    always_through_host: bool,
}

impl<'a> RouteWalker<'a> {
    pub fn new(router: &'a Router, routing: Routing) -> Self {
        Self {
            route: Route::default(),
            relays: Relays::new(router),
            router,
            segments: Segments::new(router, routing),
            nic_pairs: Vec::new(),
            host_link_kinds: 0,
            always_through_host: false,
        }
    }

    /// Makes a pattern the current one, which decides the host links and who may relay for whom.
    pub fn enter(&mut self, pattern: &Pattern, detours: Option<Arc<Detours>>) {
        self.segments.pattern_routing =
            PatternRouting { queue_pairs: pattern.queue_pairs, detours };
        self.host_link_kinds = pattern.host_link_kinds;
        self.always_through_host = pattern.always_through_host;
        self.relays.enter(pattern);
    }

    pub fn start_flow(&mut self) {
        self.route.uses.clear();
        self.route.latency = Latency::default();
    }

    /// Adds a hop to the route, or returns `None` if its ends are cut off from each other.
    ///
    /// A node number past the last GPU stands for the switch inside the other end's domain.
    pub fn hop(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<()> {
        let gpus = self.router.fabric.gpus.len() as NodeId;
        let (zone, latency) = if dst >= gpus {
            (Zone::Inside, self.reach_switch(src, Direction::Forward, share)?)
        } else if src >= gpus {
            (Zone::Inside, self.reach_switch(dst, Direction::Backward, share)?)
        } else if self.router.working_component[src as usize]
            != self.router.working_component[dst as usize]
        {
            // Trying every detour would take long, only to find that there is none.
            return None;
        } else if self.router.domain(src).contains(&dst)
            && let Some(latency) = self.inside_domain(src, dst, FlowEnd::Sender, share)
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

    /// Records whether a framework forwards a part of the route.
    pub fn note_forwarder(&mut self, forwarder: Forwarder) {
        self.route.latency.is_forwarded |= forwarder != Forwarder::Library;
    }

    /// Adds a segment inside a domain, and returns its latency. `owner` says which end of the
    /// segment the traffic belongs to. The other end may be a GPU that only lends its NIC.
    pub fn inside_domain(
        &mut self,
        from: NodeId,
        to: NodeId,
        owner: FlowEnd,
        share: f64,
    ) -> Option<f64> {
        let (owner_gpu, relay) = owner.owner_and_relay(from, to);
        let uses = &mut self.route.uses;
        if self.relays.restricts_detour(owner_gpu, relay) {
            let barred = self.relays.barred_between(owner_gpu, relay);
            return self.segments.route_avoiding(from, to, barred, share, uses);
        }
        self.segments.route(from, to, Zone::Inside, share, uses)
    }

    /// Adds the host links that a hop takes, if any, and returns their latency.
    fn through_hosts(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<f64> {
        let router = self.router;
        let mut latency = 0.0;
        if self.always_through_host
            || (self.host_link_kinds != 0 && router.crosses_border(src, dst))
        {
            for bundle in router.hosts.between(src, dst, self.host_link_kinds) {
                self.segments.cross(bundle?, share, &mut self.route.uses);
                latency += router.bundles.all[bundle? as usize].latency;
            }
        }
        Some(latency)
    }

    /// Adds the link from a GPU to its domain's switch, or backward, and returns its latency.
    fn reach_switch(&mut self, gpu: NodeId, direction: Direction, share: f64) -> Option<f64> {
        let &port = self.router.inside[direction][gpu as usize].first()?;
        self.segments.cross(port, share, &mut self.route.uses);
        Some(self.router.bundles.all[port as usize].latency)
    }

    /// Adds a hop through the NICs that the relay rule picks, and returns its longest latency.
    fn between_domains(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<f64> {
        self.relays.choose_nics(src, dst, &mut self.nic_pairs);
        let zone = self.router.zone_between(src, dst);
        let mut slowest = None;
        for index in 0..self.nic_pairs.len() {
            let NicPair { exit, entry, part, forwarder } = self.nic_pairs[index];
            self.note_forwarder(forwarder);
            let latency = self.inside_domain(src, exit, FlowEnd::Sender, share * part)?
                + self.segments.route(exit, entry, zone, share * part, &mut self.route.uses)?
                + self.inside_domain(entry, dst, FlowEnd::Receiver, share * part)?;
            slowest = Some(slowest.map_or(latency, |so_far: f64| so_far.max(latency)));
        }
        slowest
    }

    /// Spreads a hop evenly over the GPUs of other domains that are on the rail of either end.
    ///
    /// This is the last resort, for a GPU that is cut off from its own domain, or for two domains
    /// that have no working rail in common.
    fn through_a_third_domain(&mut self, src: NodeId, dst: NodeId, share: f64) -> Option<f64> {
        let router = self.router;
        let reaches_network = |gpu| router.domain(gpu).any(|nic| router.nic_bandwidth(nic) > 0.0);
        if router.fabric.relay != Relay::Domain || !reaches_network(src) || !reaches_network(dst) {
            return None;
        }
        let first_use = self.route.uses.len();
        let mut routes = 0.0;
        let mut latency = 0.0_f64;
        let rails = [router.rail(src), router.rail(dst)];
        let is_candidate = |&via: &NodeId| {
            rails.contains(&router.rail(via))
                && ![src, dst].iter().any(|end| router.domain(via).contains(end))
                && ![src, dst].iter().all(|&end| router.crosses_border(end, via))
        };
        for via in (0..router.fabric.gpus.len() as NodeId).filter(is_candidate) {
            let uses_before = self.route.uses.len();
            if let Some(to_via) = self.between_domains(src, via, share)
                && let Some(from_via) = self.between_domains(via, dst, share)
            {
                routes += 1.0;
                latency = latency.max(to_via + from_via);
            } else {
                self.route.uses.truncate(uses_before);
            }
        }
        self.route.uses[first_use..].iter_mut().for_each(|(_, share)| *share /= routes);
        (routes > 0.0).then_some(latency)
    }
}
