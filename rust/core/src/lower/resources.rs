//! What routes are made of, and the classes of those that the engine is given.

use rustc_hash::FxHashMap;

use super::{Lowered, Member};
use crate::colour::{Classes, Colour, mix_all, of_number};
use crate::fabric::LinkId;
use crate::routing::bundles::BundleId;
use crate::routing::{Router, Routing};
use crate::traffic::{Body, Pattern, Routed};

/// What routes are made of: bundles, or single links where traffic tells them apart.
pub struct Resources<'a> {
    pub router: &'a Router,
    pub routing: Routing,
    /// The bundle of each link that some flow is pinned to.
    pinned: FxHashMap<LinkId, BundleId>,
}

impl<'a> Resources<'a> {
    pub fn new(router: &'a Router, patterns: &[Pattern], routing: Routing) -> Self {
        let pins = patterns.iter().flat_map(|pattern| match &pattern.body {
            Body::Flows { pins, .. } => pins.values(),
            Body::Exchange(_) => &[],
        });
        let mut pinned: FxHashMap<LinkId, BundleId> = pins.map(|pin| (pin.0, 0)).collect();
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

    pub fn of_pin(&self, link: LinkId) -> u32 {
        if self.routing == Routing::Spray { self.pinned[&link] } else { link }
    }

    /// The capacity of a resource, and one of its links.
    pub fn describe(&self, resource: u32) -> (f64, LinkId) {
        let (Router { fabric, bundles, .. }, at) = (self.router, resource as usize);
        match self.routing {
            Routing::Spray => (bundles.all[at].capacity, bundles.links[at][0]),
            _ => (fabric.links[at].bandwidth, resource),
        }
    }

    fn count_links(&self, resource: u32) -> u32 {
        match self.routing {
            Routing::Spray => self.router.bundles.links[resource as usize].len() as u32,
            _ => 1,
        }
    }

    /// How many parallel links a resource bundles, or 0 if packets have no others to choose from.
    fn sprayed_links(&self, resource: u32) -> u32 {
        let link = &self.router.fabric.links[self.describe(resource).1 as usize];
        if self.router.is_one_of_many(link) { self.count_links(resource) } else { 0 }
    }

    /// Resources differ from the start in all that a protocol or a report may look at.
    pub fn colour(&self, resource: u32) -> Colour {
        let (fabric, (capacity, link)) = (&self.router.fabric, self.describe(resource));
        let link = &fabric.links[link as usize];
        let gpu = fabric.gpus.get(link.src.min(link.dst) as usize);
        let partition = gpu.map_or(0, |gpu| gpu.partition);
        let links = 2 * self.count_links(resource) + u32::from(self.router.is_one_of_many(link));
        let label = [partition, link.kind, link.zone as u32, links].map(u64::from);
        mix_all([of_number(capacity), of_number(link.latency), mix_all(label)])
    }

    /// Keeps only the classes that carry something. `classes` sorts the `touched` resources.
    pub fn finish(self, touched: &[u32], classes: &Classes, mut kinds: Routed) -> Lowered {
        let Router { fabric, bundles, .. } = self.router;
        let kept = renumber_densely(&mut kinds, classes.first.len());
        let first = kept.iter().map(|&class| touched[classes.first[class as usize] as usize]);
        let sprayed_links = first.clone().map(|resource| self.sprayed_links(resource)).collect();
        let (capacity, example) = first.map(|resource| self.describe(resource)).unzip();
        let mut number = vec![None; classes.first.len()];
        (0..).zip(&kept).for_each(|(new, &class)| number[class as usize] = Some(new));
        let mut members = Vec::new();
        for (&resource, &class) in touched.iter().zip(&classes.class_of) {
            let Some(class) = number[class as usize] else { continue };
            if self.routing != Routing::Spray {
                members.push(Member { link: resource, class, share: 1.0 });
                continue;
            }
            let weight = bundles.all[resource as usize].weight;
            members.extend(bundles.links[resource as usize].iter().map(|&link| Member {
                link,
                class,
                share: fabric.weight(&fabric.links[link as usize]) / weight,
            }));
        }
        Lowered { kinds, capacity, example, sprayed_links, members, ..Lowered::default() }
    }
}

/// Numbers what the flows use from zero, in order of first use, and gives the old numbers.
pub fn renumber_densely(routed: &mut Routed, count: usize) -> Vec<u32> {
    let (mut new, mut old) = (vec![None; count], Vec::new());
    for used in routed.uses.values_mut() {
        used.0 = *new[used.0 as usize].get_or_insert_with(|| {
            old.push(used.0);
            old.len() as u32 - 1
        });
    }
    old
}
