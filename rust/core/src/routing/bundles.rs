//! Bundles: sets of links that always carry equal shares of sprayed traffic, and so count as one.
//!
//! Switches that have the same links to the same classes of nodes form a class, and the links from
//! one class to another form a bundle. A healthy Clos thus becomes a tree. A fault splits only the
//! classes whose members it makes different.

use crate::colour::{self, Classes, Colour, mix, mix_all};
use crate::direction::Direction;
use crate::fabric::{Fabric, LinkId, NodeId, Zone};
use crate::float_key::FloatKey;
use crate::ragged::Ragged;

pub type BundleId = u32;

/// The links from one class of nodes to another. Each class is named by its first member.
#[derive(Clone, Copy, Debug)]
pub struct Bundle {
    pub from: NodeId,
    pub to: NodeId,
    pub zone: Zone,
    /// The sum of its links' weights.
    pub weight: f64,
    /// The part of `weight` that leaves each member of `from`.
    pub weight_per_node: f64,
    /// The number of links that leave each member of `from`.
    pub links_per_node: u32,
    /// The total rate at which the first of its links is full.
    pub capacity: f64,
    /// The highest latency among its links.
    pub latency: f64,
    pub min_latency: f64,
}

impl Bundle {
    /// Returns whether a route in `zone` may take the bundle. Only routes between partitions may
    /// take the border.
    pub fn is_open_to(&self, zone: Zone) -> bool {
        self.zone != Zone::Border || zone == Zone::Border
    }

    /// Returns the near end and the far end, as a search in this direction meets them.
    pub fn ends(&self, direction: Direction) -> (NodeId, NodeId) {
        match direction {
            Direction::Forward => (self.from, self.to),
            Direction::Backward => (self.to, self.from),
        }
    }
}

pub struct Bundles {
    pub all: Vec<Bundle>,
    /// The working links of each bundle, sorted by source and then by weight.
    pub links: Ragged<LinkId>,
    /// Parallel to the values of `links`: the index of each link's destination within its class.
    pub far_member: Vec<u32>,
}

/// A link that leaves a class of nodes. Sorting by these fields brings each bundle's links
/// together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OutgoingLink {
    /// The first member of the destination's class.
    to: NodeId,
    lane: Lane,
    src: NodeId,
    weight: FloatKey,
    id: LinkId,
}

/// Tells apart the bundles between the same two classes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Zone(Zone),
    /// A host's links stand for different resources even between the same two nodes, so each is a
    /// separate bundle.
    HostLink(LinkId),
}

impl Bundles {
    pub fn of(fabric: &Fabric) -> Self {
        let SwitchClasses { leader, index_in_class, class_size } = SwitchClasses::of(fabric);
        let live = (0..).zip(&fabric.links).filter(|(_, link)| link.bandwidth > 0.0);
        let by_source =
            Ragged::grouped(leader.len(), live.map(|(id, link)| (leader[link.src as usize], id)));
        // Reserved memory that is never written costs nothing, whereas growing the vector would
        // copy it.
        let all = Vec::with_capacity(fabric.links.len());
        let mut bundles = Self { all, links: Ragged::default(), far_member: Vec::new() };
        let mut row = Vec::new();
        for (from, outgoing) in (0..).zip(by_source.rows()) {
            row.clear();
            row.extend(outgoing.iter().map(|&id| {
                let link = &fabric.links[id as usize];
                let lane = if link.zone == Zone::Host {
                    Lane::HostLink(id)
                } else {
                    Lane::Zone(link.zone)
                };
                let weight = FloatKey::new(fabric.weight(link));
                OutgoingLink { to: leader[link.dst as usize], lane, src: link.src, weight, id }
            }));
            row.sort_unstable();
            for parallel in row.chunk_by(|a, b| a.to == b.to && a.lane == b.lane) {
                bundles.links.push(parallel.iter().map(|link| link.id));
                let links = &bundles.links[bundles.all.len()];
                let to = parallel[0].to;
                bundles.all.push(bundle(fabric, from, to, class_size[from as usize], links));
            }
        }
        let far_ends = bundles.links.values().iter().map(|&id| fabric.links[id as usize].dst);
        bundles.far_member = far_ends.map(|node| index_in_class[node as usize]).collect();
        bundles
    }
}

/// Sums up some links as a bundle. `class_size` is the number of nodes in the class of `from`.
fn bundle(fabric: &Fabric, from: NodeId, to: NodeId, class_size: u32, ids: &[LinkId]) -> Bundle {
    let links = || ids.iter().map(|&id| &fabric.links[id as usize]);
    let weight: f64 = links().map(|link| fabric.weight(link)).sum();
    let health = links().map(|link| link.bandwidth / fabric.weight(link)).fold(1.0, f64::min);
    Bundle {
        from,
        to,
        zone: fabric.links[ids[0] as usize].zone,
        weight,
        weight_per_node: weight / f64::from(class_size),
        links_per_node: ids.len() as u32 / class_size,
        capacity: weight * health,
        latency: links().map(|link| link.latency).fold(0.0, f64::max),
        min_latency: links().map(|link| link.latency).fold(f64::INFINITY, f64::min),
    }
}

/// The classes of equivalent switches. Every other node is alone in its class.
struct SwitchClasses {
    /// By node: the first member of its class.
    leader: Vec<NodeId>,
    /// By node: its index within its class.
    index_in_class: Vec<u32>,
    /// By node: the number of nodes in its class.
    class_size: Vec<u32>,
}

impl SwitchClasses {
    fn of(fabric: &Fabric) -> Self {
        let nodes = fabric.tier.len();
        // With sideways links, a path may lead from one switch to an equivalent one, so no switches
        // are merged.
        let is_flat = fabric.links.iter().any(|link| fabric.is_sideways(link));
        let switches: Vec<usize> =
            (0..nodes).filter(|&node| fabric.tier[node] > 0 && !is_flat).collect();
        let mut colours: Vec<Colour> = (0..nodes as u64).map(|node| mix(0, node)).collect();
        switches.iter().for_each(|&node| colours[node] = mix(1, fabric.tier[node].into()));
        let wires: Vec<_> = (fabric.links.iter())
            .filter(|link| link.bandwidth > 0.0 && link.zone != Zone::Inside)
            .map(|link| {
                let properties = [link.nominal, link.bandwidth, link.latency].map(f64::to_bits);
                (link.src, link.dst, mix(link.zone as u64, mix_all(properties)))
            })
            .collect();
        let mut classes = Classes::of(switches.iter().map(|&node| colours[node]));
        loop {
            let mut neighbourhood = vec![0; nodes];
            for &(src, dst, wire) in &wires {
                let src = src as usize;
                let dst = dst as usize;
                colour::add(&mut neighbourhood[src], mix(wire, colours[dst]));
                colour::add(&mut neighbourhood[dst], mix(!wire, colours[src]));
            }
            switches
                .iter()
                .for_each(|&node| colours[node] = mix(colours[node], neighbourhood[node]));
            let refined = Classes::of(switches.iter().map(|&node| colours[node]));
            if refined.first.len() == classes.first.len() {
                break;
            }
            classes = refined;
        }
        let mut leader = (0..nodes as NodeId).collect::<Vec<_>>();
        let mut class_size = vec![1; nodes];
        let mut index_in_class = vec![0; nodes];
        let mut numbered = vec![0; classes.first.len()];
        for (&node, &class) in switches.iter().zip(&classes.class_of) {
            leader[node] = switches[classes.first[class as usize] as usize] as NodeId;
            class_size[node] = classes.size[class as usize];
            index_in_class[node] = numbered[class as usize];
            numbered[class as usize] += 1;
        }
        Self { leader, index_in_class, class_size }
    }
}
