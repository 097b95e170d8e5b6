//! Shares traffic out over the paths that a search has found.

use super::Segments;
use crate::fabric::{NodeId, Zone};
use crate::routing::Routing;
use crate::routing::bundles::{Bundle, BundleId};
use crate::routing::hashing::Share;

#[derive(Clone, Copy, Default)]
pub struct Passage {
    /// How much traffic the paths from here to the end attract.
    pull: f64,
    /// The same, as the nodes before this one see it.
    pull_from_afar: f64,
    pub share: f64,
    pub latency: f64,
}

impl Segments<'_> {
    pub(super) fn weigh_paths(&mut self, to: NodeId, zone: Zone) {
        let bundles = &self.router.bundles.all;
        for &node in self.sides.iter().flat_map(|side| &side.seen) {
            self.nodes[node as usize] = Passage::default();
        }
        let at_the_end = if zone == Zone::Inside { f64::INFINITY } else { 1.0 };
        self.nodes[to as usize].pull_from_afar = at_the_end;
        for &id in self.paths.iter().rev() {
            let bundle = &bundles[id as usize];
            let (pull, from_afar) = (self.pull(bundle), self.pull_from_afar(bundle));
            self.nodes[bundle.from as usize].pull += pull;
            self.nodes[bundle.from as usize].pull_from_afar += from_afar;
        }
    }

    /// What a bundle attracts of the traffic at its own near end, which always knows its speed.
    fn pull(&self, bundle: &Bundle) -> f64 {
        let link_speed = bundle.weight_per_node / f64::from(bundle.links_per_node);
        self.pull_from_afar(bundle) * if self.hides_speed(bundle) { link_speed } else { 1.0 }
    }

    /// In a Clos, a path attracts the product of its links' bandwidths, so that a fault on any
    /// tier turns away its own share of the traffic. In any other graph, their least.
    fn pull_from_afar(&self, bundle: &Bundle) -> f64 {
        let beyond = self.nodes[bundle.to as usize].pull_from_afar;
        let width = match self.hides_speed(bundle) {
            true => f64::from(bundle.links_per_node),
            false => bundle.weight_per_node / self.router.widest_link,
        };
        if bundle.zone == Zone::Inside { width.min(beyond) } else { width * beyond }
    }

    /// Adaptive routing sees only its own switch's queues. Of the links further on, it knows from
    /// its routing table which are alive, and no more.
    fn hides_speed(&self, bundle: &Bundle) -> bool {
        let is_sprayed = !matches!(self.routing, Routing::Ecmp { .. });
        is_sprayed && self.router.fabric.adapts_locally && self.router.is_network(bundle.zone)
    }

    /// Sprays the shares that are already at the paths' starts, and gives the longest latency.
    pub(super) fn spray(&mut self, to: NodeId, mut cross: impl FnMut(BundleId, f64)) -> f64 {
        for &id in &self.paths {
            let bundle = self.router.bundle(id);
            let (here, pull) = (self.nodes[bundle.from as usize], self.pull(bundle));
            if pull > 0.0 && here.share > 0.0 {
                let taken = here.share * (pull / here.pull);
                let next = &mut self.nodes[bundle.to as usize];
                next.share += taken;
                next.latency = next.latency.max(here.latency + bundle.latency);
                cross(id, taken);
            }
        }
        self.nodes[to as usize].latency
    }

    /// The shares of what leaves each node on the paths that were found last, by bundle.
    pub fn shares(&self) -> Vec<Share> {
        let mut shares: Vec<Share> = (self.paths.iter())
            .map(|&id| (id, self.router.bundle(id)))
            .map(|(id, bundle)| (id, self.pull(bundle) / self.nodes[bundle.from as usize].pull))
            .filter(|&(_, share)| share > 0.0)
            .collect();
        shares.sort_by_key(|&(id, _)| id);
        shares
    }
}
