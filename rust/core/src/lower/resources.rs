//! Resources: the bundles or links that routes are made of, and the classes of them that the engine
//! is given.

use rustc_hash::FxHashMap;

use super::{ClassMember, Lowered};
use crate::colour::{Classes, Colour, mix_all, of_number};
use crate::fabric::LinkId;
use crate::routing::bundles::BundleId;
use crate::routing::{Router, Routing};
use crate::traffic::{Pattern, PatternBody, RoutedFlows};

/// The resources are bundles under spraying. They are single links under hashing, and where a flow
/// is pinned to one link of a bundle.
pub struct Resources<'a> {
    pub router: &'a Router,
    pub routing: Routing,
    /// The bundle of each link that some flow is pinned to.
    pinned: FxHashMap<LinkId, BundleId>,
}

impl<'a> Resources<'a> {
    pub fn new(router: &'a Router, patterns: &[Pattern], routing: Routing) -> Self {
        let pins = patterns.iter().flat_map(|pattern| match &pattern.body {
            PatternBody::Flows { pins, .. } => pins.values(),
            PatternBody::Exchange(_) => &[],
        });
        let mut pinned: FxHashMap<LinkId, BundleId> = pins.map(|&(link, _)| (link, 0)).collect();
        let mut splits_a_bundle = false;
        if !pinned.is_empty() {
            for (id, links) in (0..).zip(router.bundles.links.rows()) {
                for link in links {
                    if let Some(bundle) = pinned.get_mut(link) {
                        *bundle = id;
                        splits_a_bundle |= links.len() > 1;
                    }
                }
            }
        }
        let routing = match routing {
            Routing::Spray if splits_a_bundle => Routing::SprayOverLinks,
            other => other,
        };
        Self { router, routing, pinned }
    }

    pub fn count(&self) -> usize {
        match self.routing {
            Routing::Spray => self.router.bundles.all.len(),
            _ => self.router.fabric.links.len(),
        }
    }

    /// Returns the resource of a pinned link.
    pub fn of_pin(&self, link: LinkId) -> u32 {
        if self.routing == Routing::Spray { self.pinned[&link] } else { link }
    }

    fn capacity(&self, resource: u32) -> f64 {
        match self.routing {
            Routing::Spray => self.router.bundle(resource).capacity,
            _ => self.router.fabric.links[resource as usize].bandwidth,
        }
    }

    fn first_link(&self, resource: u32) -> LinkId {
        match self.routing {
            Routing::Spray => self.router.bundles.links[resource as usize][0],
            _ => resource,
        }
    }

    fn count_links(&self, resource: u32) -> u32 {
        match self.routing {
            Routing::Spray => self.router.bundles.links[resource as usize].len() as u32,
            _ => 1,
        }
    }

    /// Returns how many parallel links a resource has, or 0 if packets have no other links to
    /// choose from.
    fn sprayed_links(&self, resource: u32) -> u32 {
        let link = &self.router.fabric.links[self.first_link(resource) as usize];
        if self.router.is_sprayed_trunk(link) { self.count_links(resource) } else { 0 }
    }

    /// Returns a resource's initial colour for folding. It covers all that a protocol or a report
    /// may look at.
    pub fn colour(&self, resource: u32) -> Colour {
        let fabric = &self.router.fabric;
        let capacity = self.capacity(resource);
        let link = &fabric.links[self.first_link(resource) as usize];
        let gpu = fabric.gpus.get(link.src.min(link.dst) as usize);
        let partition = gpu.map_or(0, |gpu| gpu.partition);
        let label = [
            partition,
            link.kind,
            link.zone as u32,
            self.count_links(resource),
            self.sprayed_links(resource),
        ]
        .map(u64::from);
        mix_all([of_number(capacity), of_number(link.latency), mix_all(label)])
    }

    /// Describes the classes for the engine, keeping only those that carry traffic. The items of
    /// `classes` are the `touched` resources.
    pub fn finish(self, touched: &[u32], classes: &Classes, mut kinds: RoutedFlows) -> Lowered {
        let Router { fabric, bundles, .. } = self.router;
        let kept = renumber_densely(&mut kinds, classes.first.len());
        let first = kept.iter().map(|&class| touched[classes.first[class as usize] as usize]);
        let sprayed_links = first.clone().map(|resource| self.sprayed_links(resource)).collect();
        let capacity = first.clone().map(|resource| self.capacity(resource)).collect();
        let example = first.map(|resource| self.first_link(resource)).collect();
        let mut number = vec![None; classes.first.len()];
        (0..).zip(&kept).for_each(|(new, &class)| number[class as usize] = Some(new));
        let mut members = Vec::new();
        for (&resource, &class) in touched.iter().zip(&classes.class_of) {
            let Some(class) = number[class as usize] else { continue };
            if self.routing != Routing::Spray {
                members.push(ClassMember { link: resource, class, share: 1.0 });
                continue;
            }
            let weight = bundles.all[resource as usize].weight;
            members.extend(bundles.links[resource as usize].iter().map(|&link| ClassMember {
                link,
                class,
                share: fabric.weight(&fabric.links[link as usize]) / weight,
            }));
        }
        Lowered { kinds, capacity, example, sprayed_links, members, ..Lowered::default() }
    }
}

/// Renumbers the links that the flows use from zero, in order of first use. Returns the old number
/// of each.
pub fn renumber_densely(routed: &mut RoutedFlows, count: usize) -> Vec<u32> {
    let mut new = vec![None; count];
    let mut old = Vec::new();
    for (link, _) in routed.uses.values_mut() {
        *link = *new[*link as usize].get_or_insert_with(|| {
            old.push(*link);
            old.len() as u32 - 1
        });
    }
    old
}
