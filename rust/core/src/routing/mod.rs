//! One router for every cluster.
//!
//! A route is up to three segments: inside the sender's domain, through the network, and inside the
//! receiver's domain. [`Relays`] picks the GPUs at which the segments join; each is sprayed over
//! its shortest paths, hashed onto a few of them, or split over planned [`detours`].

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

use crate::fabric::{Fabric, Gpu, Link, NodeId, Zone};
use crate::graph::components;
use crate::ragged::Ragged;
use bundles::{Bundle, BundleId, Bundles};
use hosts::HostLinks;
use reach::Reach;
pub use relays::Relays;
pub use walker::{Owner, Route, Walker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Shares of bundles.
    Spray,
    /// The same shares, spelled out link by link.
    SprayOverLinks,
    /// One path of links for each queue pair.
    Ecmp { seed: u64 },
}

/// The bundles that a search may follow from each node: `[forward, backward]`.
type Steps = [Ragged<BundleId>; 2];

pub struct Router {
    pub fabric: Fabric,
    pub bundles: Bundles,
    inside: Steps,
    climbing: Steps,
    domain_start: Vec<NodeId>,
    /// Per node: equal where the network, as it was built, joins two nodes.
    island: Vec<NodeId>,
    /// Per domain: the island of all its NICs, if they have one.
    common_island: Vec<Option<NodeId>>,
    /// Per node: equal where the links inside a domain still join two nodes.
    joined_inside: Vec<NodeId>,
    /// Per domain: whether a link from one GPU straight to another has failed.
    has_broken_mesh: Vec<bool>,
    /// For routes within a partition, and for those between partitions.
    reach: [OnceLock<Reach>; 2],
    /// Per node: equal where any links that still work join two nodes.
    joined: Vec<NodeId>,
    /// Per GPU: what is left of its NIC.
    nic: Vec<f64>,
    /// Per domain: its best NIC.
    best_nic: Vec<f64>,
    widest_link: f64,
    /// Whether the network has sideways links. Its switches are then all of one tier.
    pub is_flat: bool,
    /// Whether any switch stands above the GPUs.
    pub has_tiers: bool,
    /// Whether the whole fabric is one domain's links, as a plain graph is.
    pub is_one_graph: bool,
    /// Per node: for a switch, its working links to other switches.
    trunks: Vec<u32>,
    hosts: HostLinks,
}

impl Router {
    pub fn new(fabric: Fabric) -> Self {
        let bundles = Bundles::of(&fabric);
        let tier = |node: NodeId| fabric.tier[node as usize];
        let inside = steps(&fabric, &bundles, |bundle, _, _| bundle.zone == Zone::Inside);
        let climbing = steps(&fabric, &bundles, |bundle, near, far| {
            matches!(bundle.zone, Zone::Network | Zone::Border) && tier(far) >= tier(near)
        });
        let network = fabric.links.iter().filter(|link| link.zone == Zone::Network);
        let island = components(fabric.tier.len(), network.map(|link| (link.src, link.dst)));
        let live = bundles.all.iter().filter(|bundle| bundle.zone != Zone::Host);
        let joined = components(fabric.tier.len(), live.map(|bundle| (bundle.from, bundle.to)));
        let live = bundles.all.iter().filter(|bundle| bundle.zone == Zone::Inside);
        let joined_inside = components(fabric.tier.len(), live.map(|one| (one.from, one.to)));
        let (mut domain_start, mut common_island) = (vec![0], Vec::new());
        for domain in fabric.gpus.chunk_by(|a, b| a.domain == b.domain) {
            domain_start.push(domain_start[domain_start.len() - 1] + domain.len() as NodeId);
            let of = |gpu: &Gpu| island[gpu.gateway as usize];
            let first = of(&domain[0]);
            common_island.push(domain.iter().all(|gpu| of(gpu) == first).then_some(first));
        }
        let mut has_broken_mesh = vec![false; common_island.len()];
        for link in fabric.links.iter().filter(|l| l.zone == Zone::Inside && l.bandwidth == 0.0) {
            if let Some(gpu) = fabric.gpus.get(link.src.max(link.dst) as usize) {
                has_broken_mesh[gpu.domain as usize] = true;
            }
        }
        let nic: Vec<f64> = (climbing[0].rows().take(fabric.gpus.len()))
            .map(|ports| ports.iter().map(|&port| bundles.all[port as usize].weight).sum())
            .collect();
        let best_nic = (domain_start.windows(2))
            .map(|ends| nic[ends[0] as usize..ends[1] as usize].iter().copied().fold(0.0, f64::max))
            .collect();
        let widest_link = fabric.links.iter().map(|link| link.nominal).fold(0.0, f64::max);
        let (gpus, mut trunks) = (fabric.gpus.len() as NodeId, vec![0; fabric.tier.len()]);
        for link in fabric.links.iter().filter(|l| l.src.min(l.dst) >= gpus && l.bandwidth > 0.0) {
            trunks[link.src as usize] += 1;
        }
        let hosts = HostLinks::of(&fabric, &bundles);
        Self {
            is_flat: fabric.links.iter().any(|link| fabric.is_sideways(link)),
            has_tiers: fabric.tier.iter().any(|&tier| tier > 0),
            is_one_graph: fabric.links.iter().all(|link| link.zone == Zone::Inside),
            trunks,
            fabric,
            bundles,
            inside,
            climbing,
            domain_start,
            island,
            common_island,
            joined_inside,
            has_broken_mesh,
            reach: Default::default(),
            joined,
            nic,
            best_nic,
            widest_link,
            hosts,
        }
    }

    pub fn is_mixed(&self) -> bool {
        self.fabric.gpus.last().is_some_and(|gpu| gpu.partition > 0)
    }

    /// Whether a zone is the packet network, and not the inside of a domain or of a host.
    pub fn is_network(&self, zone: Zone) -> bool {
        matches!(zone, Zone::Network | Zone::Border) || self.is_one_graph
    }

    /// Whether a link joins two switches that both have others to spray over.
    pub fn is_one_of_many(&self, link: &Link) -> bool {
        self.trunks[link.src as usize] > 1 && self.trunks[link.dst as usize] > 1
    }

    pub fn has_pxn(&self) -> bool {
        self.fabric.gpus.iter().any(|gpu| gpu.pxn)
    }

    /// Whether two GPUs are in different partitions of a mixed cluster.
    pub fn crosses_border(&self, src: NodeId, dst: NodeId) -> bool {
        self.fabric.gpus[src as usize].partition != self.fabric.gpus[dst as usize].partition
    }

    pub fn share_a_host(&self, one: NodeId, other: NodeId) -> bool {
        self.fabric.gpus[one as usize].host == self.fabric.gpus[other as usize].host
    }

    pub fn zone_between(&self, src: NodeId, dst: NodeId) -> Zone {
        if self.crosses_border(src, dst) { Zone::Border } else { Zone::Network }
    }

    /// The GPU whose NIC this one uses for routes in a zone.
    pub fn gateway(&self, gpu: NodeId, zone: Zone) -> NodeId {
        let gpu = &self.fabric.gpus[gpu as usize];
        if zone == Zone::Border { gpu.border_gateway } else { gpu.gateway }
    }

    /// The part of the network, as it was built, that a GPU's NIC is in.
    pub fn island(&self, gpu: NodeId) -> NodeId {
        self.island[self.gateway(gpu, Zone::Network) as usize]
    }

    /// The island of every NIC in a GPU's domain, if they have just one.
    pub fn common_island(&self, gpu: NodeId) -> Option<NodeId> {
        self.common_island[self.fabric.gpus[gpu as usize].domain as usize]
    }

    /// Whether the links inside a domain join two of its GPUs, if any GPU may forward.
    fn joins_inside(&self, one: NodeId, other: NodeId) -> bool {
        self.joined_inside[one as usize] == self.joined_inside[other as usize]
    }

    /// The nodes that a node has a working link to, inside its domain.
    fn neighbours_inside(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.inside[0][node as usize].iter().map(|&id| self.bundle(id).to)
    }

    /// Whether two GPUs of a mesh have lost the link between them.
    fn lost_mesh_link(&self, one: NodeId, other: NodeId) -> bool {
        self.has_broken_mesh[self.fabric.gpus[one as usize].domain as usize]
            && one != other
            && self.neighbours_inside(one).all(|neighbour| neighbour != other)
    }

    pub fn reach(&self, zone: Zone) -> &Reach {
        self.reach[usize::from(zone == Zone::Border)].get_or_init(|| Reach::of(self, zone))
    }

    /// What is left of a GPU's own NIC.
    pub fn nic(&self, gpu: NodeId) -> f64 {
        self.nic[gpu as usize]
    }

    /// The seconds that the links take from a GPU to a neighbour: one of a mesh, or two by a switch.
    pub fn relay_latency(&self, gpu: NodeId) -> f64 {
        self.inside[0][gpu as usize].first().map_or(0.0, |&id| {
            let is_mesh = (self.bundle(id).to as usize) < self.fabric.gpus.len();
            self.bundle(id).latency * if is_mesh { 1.0 } else { 2.0 }
        })
    }

    pub fn bundle(&self, id: BundleId) -> &Bundle {
        &self.bundles.all[id as usize]
    }

    /// Whether an exchange has a flow between two members of a group.
    pub fn pairs(&self, src: NodeId, dst: NodeId, border_only: bool) -> bool {
        if border_only { self.crosses_border(src, dst) } else { src != dst }
    }

    /// The GPUs that share a domain with `gpu`.
    pub fn domain(&self, gpu: NodeId) -> Range<NodeId> {
        let domain = self.fabric.gpus[gpu as usize].domain as usize;
        self.domain_start[domain]..self.domain_start[domain + 1]
    }

    /// The GPU's domain, or only itself if it has no link left that leads there, or `inward`.
    pub fn within_reach(&self, gpu: NodeId, inward: bool) -> Range<NodeId> {
        let stranded = self.inside[usize::from(inward)][gpu as usize].is_empty();
        if stranded { gpu..gpu + 1 } else { self.domain(gpu) }
    }

    pub fn rail(&self, gpu: NodeId) -> u32 {
        gpu - self.domain(gpu).start
    }

    /// The first GPU of a GPU's tray, which is its whole domain unless that has fewer rails.
    pub fn tray(&self, gpu: NodeId) -> NodeId {
        gpu - self.rail(gpu) % self.fabric.gpus[gpu as usize].rails
    }

    /// Whether any domain has several GPUs on a rail.
    pub fn has_trays(&self) -> bool {
        (0..self.fabric.gpus.len() as NodeId).any(|gpu| self.tray(gpu) != self.domain(gpu).start)
    }

    /// Whether a GPU's NIC is dead, or slower than another of its domain.
    pub fn has_weak_nic(&self, gpu: NodeId) -> bool {
        let best = self.best_nic[self.fabric.gpus[gpu as usize].domain as usize];
        self.nic[gpu as usize] <= best * (1.0 - 1e-12)
    }

    /// The rails on which the way between two domains may be cut.
    pub fn broken_rails(&self) -> FxHashSet<u32> {
        let gpus = self.fabric.gpus.len() as NodeId;
        let (mut rails, mut islands) = (FxHashSet::default(), FxHashSet::default());
        for link in self.fabric.links.iter().filter(|link| link.bandwidth == 0.0) {
            if link.src.min(link.dst) >= gpus {
                islands.insert(self.island[link.src as usize]);
            } else if let Some(gpu) = self.fabric.gpus.get(link.src as usize)
                && self.best_nic[gpu.domain as usize] > 0.0
            {
                rails.insert(self.rail(link.src));
            }
        }
        if !self.all_nics_meet() {
            let on_islands = (0..gpus).filter(|&gpu| islands.contains(&self.island[gpu as usize]));
            rails.extend(on_islands.map(|gpu| self.rail(gpu)));
        }
        rails
    }

    /// Whether every working NIC is known to climb to one same class of top switches.
    pub fn all_nics_meet(&self) -> bool {
        let mut tops = vec![0_u64; self.fabric.tier.len()];
        let (top, mut bits) = (self.fabric.tier.iter().max(), (0..64).map(|bit| 1 << bit));
        for node in (0..tops.len()).rev() {
            for &id in &self.climbing[0][node] {
                let parent = self.bundles.all[id as usize].to as usize;
                if Some(&self.fabric.tier[parent]) == top && tops[parent] == 0 {
                    tops[parent] = bits.next().unwrap_or(0);
                }
                tops[node] |= tops[parent];
            }
        }
        let working = tops.iter().zip(&self.nic).filter(|&(_, &nic)| nic > 0.0);
        // The top of a mixed cluster is its border, which no route within a partition may take.
        !self.is_mixed() && working.fold(u64::MAX, |common, (tops, _)| common & tops) != 0
    }

    /// The bundles that a search in a zone may follow.
    fn steps_in(&self, zone: Zone) -> &Steps {
        if zone == Zone::Inside { &self.inside } else { &self.climbing }
    }

    /// The bundles that lead up from a node.
    pub fn uplinks(&self, node: NodeId) -> &[BundleId] {
        &self.climbing[0][node as usize]
    }

    /// The bundles that lead down to a node.
    pub fn downlinks(&self, node: NodeId) -> &[BundleId] {
        &self.climbing[1][node as usize]
    }
}

fn steps(
    fabric: &Fabric,
    bundles: &Bundles,
    follows: impl Fn(&Bundle, NodeId, NodeId) -> bool,
) -> Steps {
    [false, true].map(|backward| {
        let allowed = (0..).zip(&bundles.all).filter_map(|(id, bundle)| {
            let (near, far) = bundle.ends(backward);
            follows(bundle, near, far).then_some((near, id))
        });
        Ragged::grouped(fabric.tier.len(), allowed)
    })
}
