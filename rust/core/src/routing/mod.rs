//! The router, which serves every kind of cluster.
//!
//! A route has up to three segments: inside the sender's domain, through the network, and inside
//! the receiver's domain. [`Relays`] picks the GPUs at which the segments join. Each segment is
//! then sprayed over its shortest paths, hashed onto a few of them, or split over planned
//! [`detours`].

pub mod bundles;
pub mod detours;
pub mod hashing;
mod hosts;
mod reach;
pub mod relays;
pub mod segments;
mod walker;

use std::ops::Range;
use std::sync::OnceLock;

use rustc_hash::FxHashSet;

use crate::direction::{Direction, PerDirection};
use crate::fabric::{Fabric, Gpu, Link, NodeId, Zone};
use crate::graph::components;
use crate::ragged::Ragged;
use bundles::{Bundle, BundleId, Bundles};
use hosts::HostLinks;
use reach::Reachability;
pub use relays::Relays;
pub use walker::{Route, RouteWalker};

/// How traffic is spread over the shortest paths, and what the resulting routes are made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Sprayed over all paths. Routes name bundles.
    Spray,
    /// Sprayed in the same shares, but routes name single links.
    SprayOverLinks,
    /// Hashed onto one path for each queue pair. Routes name single links.
    Ecmp { seed: u64 },
}

/// The bundles that a search may follow from each node, in each direction.
type Adjacency = PerDirection<Ragged<BundleId>>;

/// A fabric, with the tables that routing looks things up in.
pub struct Router {
    pub fabric: Fabric,
    pub bundles: Bundles,
    /// The bundles inside domains.
    inside: Adjacency,
    /// The bundles of the network that lead up or sideways from the node where a search stands.
    climbing: Adjacency,
    /// The first GPU of each domain, followed by the number of GPUs.
    domain_start: Vec<NodeId>,
    /// By node: its connected component in the network as it was built, ignoring faults. In a
    /// rail-only network, each rail is a separate component.
    component: Vec<NodeId>,
    /// By domain: the component of its NICs, if they are all in the same one.
    common_component: Vec<Option<NodeId>>,
    /// By node: its connected component over the working links inside domains.
    inside_component: Vec<NodeId>,
    /// By domain: whether a direct link between two of its GPUs has failed.
    has_broken_mesh: Vec<bool>,
    /// Which NICs can reach each other within a partition. It is computed on first use.
    network_reach: OnceLock<Reachability>,
    /// The same for routes between partitions.
    border_reach: OnceLock<Reachability>,
    /// By node: its connected component over all working links, except those to hosts.
    working_component: Vec<NodeId>,
    /// By GPU: the bandwidth that routing assumes its NIC has.
    nic_bandwidth: Vec<f64>,
    /// By domain: the highest bandwidth among its NICs.
    best_nic: Vec<f64>,
    /// The highest nominal bandwidth of any link.
    max_link_bandwidth: f64,
    /// Whether the network has sideways links. Its switches are then all of one tier.
    pub is_flat: bool,
    /// Whether any switch stands above the GPUs.
    pub has_tiers: bool,
    /// Whether the whole fabric consists of one domain's links, as a plain graph does.
    pub is_one_graph: bool,
    /// By node: for a switch, the number of its working links to other switches.
    trunk_counts: Vec<u32>,
    hosts: HostLinks,
}

impl Router {
    pub fn new(fabric: Fabric) -> Self {
        let bundles = Bundles::of(&fabric);
        let tier = |node: NodeId| fabric.tier[node as usize];
        let inside = adjacency(&fabric, &bundles, |bundle, _, _| bundle.zone == Zone::Inside);
        let climbing = adjacency(&fabric, &bundles, |bundle, near, far| {
            matches!(bundle.zone, Zone::Network | Zone::Border) && tier(far) >= tier(near)
        });
        let network = fabric.links.iter().filter(|link| link.zone == Zone::Network);
        let component = components(fabric.tier.len(), network.map(|link| (link.src, link.dst)));
        let live = bundles.all.iter().filter(|bundle| bundle.zone != Zone::Host);
        let working_component =
            components(fabric.tier.len(), live.map(|bundle| (bundle.from, bundle.to)));
        let live = bundles.all.iter().filter(|bundle| bundle.zone == Zone::Inside);
        let inside_component =
            components(fabric.tier.len(), live.map(|bundle| (bundle.from, bundle.to)));
        let mut domain_start = vec![0];
        let mut common_component = Vec::new();
        for domain in fabric.gpus.chunk_by(|a, b| a.domain == b.domain) {
            domain_start.push(domain_start[domain_start.len() - 1] + domain.len() as NodeId);
            let component_of = |gpu: &Gpu| component[gpu.gateway as usize];
            let first = component_of(&domain[0]);
            common_component
                .push(domain.iter().all(|gpu| component_of(gpu) == first).then_some(first));
        }
        let mut has_broken_mesh = vec![false; common_component.len()];
        for link in
            fabric.links.iter().filter(|link| link.zone == Zone::Inside && link.bandwidth == 0.0)
        {
            if let Some(gpu) = fabric.gpus.get(link.src.max(link.dst) as usize) {
                has_broken_mesh[gpu.domain as usize] = true;
            }
        }
        let nic_bandwidth: Vec<f64> = (climbing.forward.rows().take(fabric.gpus.len()))
            .map(|ports| ports.iter().map(|&port| bundles.all[port as usize].weight).sum())
            .collect();
        let best_nic = (domain_start.windows(2))
            .map(|ends| &nic_bandwidth[ends[0] as usize..ends[1] as usize])
            .map(|nics| nics.iter().copied().fold(0.0, f64::max))
            .collect();
        let max_link_bandwidth = fabric.links.iter().map(|link| link.nominal).fold(0.0, f64::max);
        let gpus = fabric.gpus.len() as NodeId;
        let mut trunk_counts = vec![0; fabric.tier.len()];
        let is_trunk = |link: &&Link| link.src.min(link.dst) >= gpus && link.bandwidth > 0.0;
        for link in fabric.links.iter().filter(is_trunk) {
            trunk_counts[link.src as usize] += 1;
        }
        let hosts = HostLinks::of(&fabric, &bundles);
        Self {
            is_flat: fabric.links.iter().any(|link| fabric.is_sideways(link)),
            has_tiers: fabric.tier.iter().any(|&tier| tier > 0),
            is_one_graph: fabric.links.iter().all(|link| link.zone == Zone::Inside),
            trunk_counts,
            fabric,
            bundles,
            inside,
            climbing,
            domain_start,
            component,
            common_component,
            inside_component,
            has_broken_mesh,
            network_reach: OnceLock::new(),
            border_reach: OnceLock::new(),
            working_component,
            nic_bandwidth,
            best_nic,
            max_link_bandwidth,
            hosts,
        }
    }

    /// Returns whether the cluster has more than one partition.
    pub fn is_mixed(&self) -> bool {
        self.fabric.gpus.last().is_some_and(|gpu| gpu.partition > 0)
    }

    /// Returns whether a zone is the packet network, as opposed to the inside of a domain or a
    /// host.
    pub fn is_network(&self, zone: Zone) -> bool {
        matches!(zone, Zone::Network | Zone::Border) || self.is_one_graph
    }

    /// Returns whether a link joins two switches that both have other links to spray over.
    pub fn is_sprayed_trunk(&self, link: &Link) -> bool {
        self.trunk_counts[link.src as usize] > 1 && self.trunk_counts[link.dst as usize] > 1
    }

    pub fn has_pxn(&self) -> bool {
        self.fabric.gpus.iter().any(|gpu| gpu.pxn)
    }

    /// Returns whether two GPUs are in different partitions of a mixed cluster.
    pub fn crosses_border(&self, src: NodeId, dst: NodeId) -> bool {
        self.fabric.gpus[src as usize].partition != self.fabric.gpus[dst as usize].partition
    }

    pub fn share_a_host(&self, gpu: NodeId, other: NodeId) -> bool {
        self.fabric.gpus[gpu as usize].host == self.fabric.gpus[other as usize].host
    }

    /// Returns the zone of the network segment of a route between two GPUs.
    pub fn zone_between(&self, src: NodeId, dst: NodeId) -> Zone {
        if self.crosses_border(src, dst) { Zone::Border } else { Zone::Network }
    }

    /// Returns the GPU whose NIC `gpu` uses for routes in a zone.
    pub fn gateway(&self, gpu: NodeId, zone: Zone) -> NodeId {
        let gpu = &self.fabric.gpus[gpu as usize];
        if zone == Zone::Border { gpu.border_gateway } else { gpu.gateway }
    }

    /// Returns the connected component of the network, as it was built, that a GPU's NIC is in.
    pub fn component(&self, gpu: NodeId) -> NodeId {
        self.component[self.gateway(gpu, Zone::Network) as usize]
    }

    /// Returns the component of the NICs in a GPU's domain, if they are all in the same one. That
    /// is so where the rails meet at a spine.
    pub fn common_component(&self, gpu: NodeId) -> Option<NodeId> {
        self.common_component[self.fabric.gpus[gpu as usize].domain as usize]
    }

    /// Returns whether the links inside a domain join two of its GPUs, if any GPU may forward.
    fn joins_inside(&self, gpu: NodeId, other: NodeId) -> bool {
        self.inside_component[gpu as usize] == self.inside_component[other as usize]
    }

    /// Returns the nodes to which a node has a working link inside its domain.
    fn neighbours_inside(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.inside.forward[node as usize].iter().map(|&id| self.bundle(id).to)
    }

    /// Returns whether two GPUs of a mesh have lost the link between them.
    fn lost_mesh_link(&self, gpu: NodeId, other: NodeId) -> bool {
        self.has_broken_mesh[self.fabric.gpus[gpu as usize].domain as usize]
            && gpu != other
            && self.neighbours_inside(gpu).all(|neighbour| neighbour != other)
    }

    pub fn reach(&self, zone: Zone) -> &Reachability {
        let reach = if zone == Zone::Border { &self.border_reach } else { &self.network_reach };
        reach.get_or_init(|| Reachability::of(self, zone))
    }

    /// Returns the bandwidth that routing assumes a GPU's own NIC has. It is zero if the NIC is
    /// dead.
    pub fn nic_bandwidth(&self, gpu: NodeId) -> f64 {
        self.nic_bandwidth[gpu as usize]
    }

    /// Returns the latency from a GPU to a neighbour in its domain: one link in a mesh, or two
    /// links through a switch.
    pub fn relay_latency(&self, gpu: NodeId) -> f64 {
        self.inside.forward[gpu as usize].first().map_or(0.0, |&id| {
            let is_mesh = (self.bundle(id).to as usize) < self.fabric.gpus.len();
            self.bundle(id).latency * if is_mesh { 1.0 } else { 2.0 }
        })
    }

    pub fn bundle(&self, id: BundleId) -> &Bundle {
        &self.bundles.all[id as usize]
    }

    /// Returns whether an exchange has a flow between two members of a group.
    pub fn has_flow(&self, src: NodeId, dst: NodeId, border_only: bool) -> bool {
        if border_only { self.crosses_border(src, dst) } else { src != dst }
    }

    /// Returns the GPUs of the domain that `gpu` is in.
    pub fn domain(&self, gpu: NodeId) -> Range<NodeId> {
        let domain = self.fabric.gpus[gpu as usize].domain as usize;
        self.domain_start[domain]..self.domain_start[domain + 1]
    }

    /// Returns the GPU's domain, or only the GPU itself if it has lost all its links inside the
    /// domain in this direction.
    pub fn reachable_in_domain(&self, gpu: NodeId, direction: Direction) -> Range<NodeId> {
        let stranded = self.inside[direction][gpu as usize].is_empty();
        if stranded { gpu..gpu + 1 } else { self.domain(gpu) }
    }

    /// Returns a GPU's position in its domain.
    pub fn rail(&self, gpu: NodeId) -> u32 {
        gpu - self.domain(gpu).start
    }

    /// Returns the first GPU of a GPU's tray. A tray is the whole domain, unless the domain has
    /// fewer rails than GPUs.
    pub fn tray(&self, gpu: NodeId) -> NodeId {
        gpu - self.rail(gpu) % self.fabric.gpus[gpu as usize].rails
    }

    /// Returns whether any domain has several GPUs on one rail.
    pub fn has_trays(&self) -> bool {
        (0..self.fabric.gpus.len() as NodeId).any(|gpu| self.tray(gpu) != self.domain(gpu).start)
    }

    /// Returns whether a GPU's NIC is dead, or slower than another NIC of its domain.
    pub fn has_weak_nic(&self, gpu: NodeId) -> bool {
        let best = self.best_nic[self.fabric.gpus[gpu as usize].domain as usize];
        self.nic_bandwidth[gpu as usize] <= best * (1.0 - 1e-12)
    }

    /// Returns the rails on which the path between two domains may be cut.
    pub fn broken_rails(&self) -> FxHashSet<u32> {
        let gpus = self.fabric.gpus.len() as NodeId;
        let mut rails = FxHashSet::default();
        let mut cut_components = FxHashSet::default();
        for link in self.fabric.links.iter().filter(|link| link.bandwidth == 0.0) {
            if link.src.min(link.dst) >= gpus {
                cut_components.insert(self.component[link.src as usize]);
            } else if let Some(gpu) = self.fabric.gpus.get(link.src as usize)
                && self.best_nic[gpu.domain as usize] > 0.0
            {
                rails.insert(self.rail(link.src));
            }
        }
        if !self.all_nics_meet() {
            let in_cut_components =
                (0..gpus).filter(|&gpu| cut_components.contains(&self.component[gpu as usize]));
            rails.extend(in_cut_components.map(|gpu| self.rail(gpu)));
        }
        rails
    }

    /// Returns whether every working NIC is known to reach one common class of top switches. Only
    /// the first 64 such classes are considered.
    pub fn all_nics_meet(&self) -> bool {
        // By node: a bit for each class of top switches that it can climb to.
        let mut tops = vec![0_u64; self.fabric.tier.len()];
        let top = self.fabric.tier.iter().max();
        let mut bits = (0..64).map(|bit| 1 << bit);
        for node in (0..tops.len()).rev() {
            for &id in &self.climbing.forward[node] {
                let parent = self.bundles.all[id as usize].to as usize;
                if Some(&self.fabric.tier[parent]) == top && tops[parent] == 0 {
                    tops[parent] = bits.next().unwrap_or(0);
                }
                tops[node] |= tops[parent];
            }
        }
        let working = tops.iter().zip(&self.nic_bandwidth).filter(|&(_, &nic)| nic > 0.0);
        // The top of a mixed cluster is its border, which no route within a partition may take.
        !self.is_mixed() && working.fold(u64::MAX, |common, (tops, _)| common & tops) != 0
    }

    /// Returns the bundles that a search in a zone may follow.
    fn adjacency_in(&self, zone: Zone) -> &Adjacency {
        if zone == Zone::Inside { &self.inside } else { &self.climbing }
    }

    /// Returns the bundles that lead up, or sideways, from a node.
    pub fn uplinks(&self, node: NodeId) -> &[BundleId] {
        &self.climbing.forward[node as usize]
    }

    /// Returns the bundles that lead down, or sideways, to a node.
    pub fn downlinks(&self, node: NodeId) -> &[BundleId] {
        &self.climbing.backward[node as usize]
    }
}

/// Lists the bundles that `follows` accepts. It is given each bundle with its near and far end.
fn adjacency(
    fabric: &Fabric,
    bundles: &Bundles,
    follows: impl Fn(&Bundle, NodeId, NodeId) -> bool,
) -> Adjacency {
    PerDirection::from_fn(|direction| {
        let allowed = (0..).zip(&bundles.all).filter_map(|(id, bundle)| {
            let (near, far) = bundle.ends(direction);
            follows(bundle, near, far).then_some((near, id))
        });
        Ragged::grouped(fabric.tier.len(), allowed)
    })
}
