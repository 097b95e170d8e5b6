//! Splits traffic over the paths that a search has found.
//!
//! A backward pass gives each bundle an *attraction*, which grows with the bandwidth of the paths
//! from there to the receiver. A forward pass then splits what reaches each node in proportion to
//! the attractions of the bundles that leave it.

use super::Segments;
use crate::fabric::{NodeId, Zone};
use crate::routing::Routing;
use crate::routing::bundles::{Bundle, BundleId};
use crate::routing::hashing::BundleShare;

/// The state of one node on the paths.
#[derive(Clone, Copy, Default)]
pub struct NodeTraffic {
    /// The summed attraction of the bundles that leave the node.
    attraction: f64,
    /// The same sum as the nodes upstream see it, which may not know the links' speeds.
    upstream_attraction: f64,
    /// The traffic that reaches the node.
    pub share: f64,
    /// The longest latency with which any traffic reaches the node.
    pub latency: f64,
}

impl Segments<'_> {
    /// The backward pass, which sets the attractions.
    pub(super) fn weigh_paths(&mut self, to: NodeId, zone: Zone) {
        let bundles = &self.router.bundles.all;
        for &node in self.halves.forward.seen.iter().chain(&self.halves.backward.seen) {
            self.nodes[node as usize] = NodeTraffic::default();
        }
        let at_the_end = if zone == Zone::Inside { f64::INFINITY } else { 1.0 };
        self.nodes[to as usize].upstream_attraction = at_the_end;
        for &id in self.paths.iter().rev() {
            let bundle = &bundles[id as usize];
            let attraction = self.attraction(bundle);
            let upstream = self.upstream_attraction(bundle);
            self.nodes[bundle.from as usize].attraction += attraction;
            self.nodes[bundle.from as usize].upstream_attraction += upstream;
        }
    }

    /// Returns a bundle's attraction for the switch at its near end, which always knows its speed.
    fn attraction(&self, bundle: &Bundle) -> f64 {
        let link_speed = bundle.weight_per_node / f64::from(bundle.links_per_node);
        self.upstream_attraction(bundle) * if self.hides_speed(bundle) { link_speed } else { 1.0 }
    }

    /// Returns a bundle's attraction as the nodes upstream see it.
    ///
    /// In a Clos, a path's attraction is the product of its links' bandwidths, so that a fault on
    /// any tier turns away a proportional share of the traffic. Inside a domain or a plain graph,
    /// it is the least of those bandwidths.
    fn upstream_attraction(&self, bundle: &Bundle) -> f64 {
        let beyond = self.nodes[bundle.to as usize].upstream_attraction;
        let width = if self.hides_speed(bundle) {
            f64::from(bundle.links_per_node)
        } else {
            bundle.weight_per_node / self.router.max_link_bandwidth
        };
        if bundle.zone == Zone::Inside { width.min(beyond) } else { width * beyond }
    }

    /// Returns whether the nodes upstream are unaware of a bundle's speed. Adaptive routing sees
    /// only its own switch's queues. Its routing table says which links further on are alive, but
    /// not how fast they are.
    fn hides_speed(&self, bundle: &Bundle) -> bool {
        let is_sprayed = !matches!(self.routing, Routing::Ecmp { .. });
        is_sprayed && self.router.fabric.adapts_locally && self.router.is_network(bundle.zone)
    }

    /// The forward pass: sprays the traffic that is at the paths' starts, and returns the longest
    /// latency.
    pub(super) fn spray(&mut self, to: NodeId, mut cross: impl FnMut(BundleId, f64)) -> f64 {
        for &id in &self.paths {
            let bundle = self.router.bundle(id);
            let here = self.nodes[bundle.from as usize];
            let attraction = self.attraction(bundle);
            if attraction > 0.0 && here.share > 0.0 {
                let taken = here.share * (attraction / here.attraction);
                let next = &mut self.nodes[bundle.to as usize];
                next.share += taken;
                next.latency = next.latency.max(here.latency + bundle.latency);
                cross(id, taken);
            }
        }
        self.nodes[to as usize].latency
    }

    /// Returns each bundle of the last search's paths, in ascending order, with its share of what
    /// leaves its near end.
    pub fn shares(&self) -> Vec<BundleShare> {
        let mut shares: Vec<BundleShare> = (self.paths.iter())
            .map(|&id| (id, self.router.bundle(id)))
            .map(|(id, bundle)| {
                (id, self.attraction(bundle) / self.nodes[bundle.from as usize].attraction)
            })
            .filter(|&(_, share)| share > 0.0)
            .collect();
        shares.sort_by_key(|&(id, _)| id);
        shares
    }
}
