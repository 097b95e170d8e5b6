//! The parts of a route that lie within one zone: sprayed, hashed or split over detours.

mod search;
mod shares;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bundles::BundleId;
use super::detours::{Demand, Detours, Split};
use super::hashing::{Hashing, Share, walk_pair};
use super::{Router, Routing};
use crate::fabric::{NodeId, Zone};
use search::Side;
use shares::Passage;

/// The paths of this many pairs of nodes are kept, which covers the rails of a large domain.
const MAX_KNOWN: usize = 1024;

/// A GPU with something to send, which has already been under way for `latency`.
pub struct Sender {
    pub gpu: NodeId,
    pub share: f64,
    pub latency: f64,
}

/// What routes depend on that differs from pattern to pattern.
#[derive(Clone, Default)]
pub struct Steering {
    pub queue_pairs: u32,
    pub detours: Option<Arc<Detours>>,
}

pub struct Segments<'a> {
    pub steering: Steering,
    /// If it is set, all that could take a detour is added up here and not routed.
    pub demands: Option<FxHashMap<(NodeId, NodeId), Demand>>,
    router: &'a Router,
    routing: Routing,
    sides: [Side; 2],
    nodes: Vec<Passage>,
    /// The bundles of the last search's paths, each after all that lead into it.
    paths: Vec<BundleId>,
    known: FxHashMap<(NodeId, NodeId, Zone), (Vec<Share>, f64)>,
    /// The nodes that the search at hand may not pass.
    barred: Vec<NodeId>,
}

impl<'a> Segments<'a> {
    pub fn new(router: &'a Router, routing: Routing) -> Self {
        let count = router.fabric.tier.len();
        let sides = [(); 2].map(|()| Side::new(count));
        Self {
            steering: Steering::default(),
            demands: None,
            router,
            routing,
            sides,
            nodes: vec![Passage::default(); count],
            paths: Vec::new(),
            known: FxHashMap::default(),
            barred: Vec::new(),
        }
    }

    /// Adds a segment's uses, scaled by `share`, and gives its latency.
    pub fn travel(
        &mut self,
        (from, to): (NodeId, NodeId),
        zone: Zone,
        share: f64,
        uses: &mut Vec<(u32, f64)>,
    ) -> Option<f64> {
        if from == to {
            return Some(0.0);
        }
        let router = self.router;
        if (self.demands.is_some() || self.steering.detours.is_some()) && router.has_detours(zone) {
            return self.travel_by_detours((from, to), zone, share, uses);
        }
        let has_one_link = |&id: &BundleId| router.bundles.links[id as usize].len() == 1;
        let is_hashed = matches!(self.routing, Routing::Ecmp { .. });
        if self.barred.is_empty()
            && self.find_only_path(from, to, zone)
            && (!is_hashed || self.paths.iter().all(has_one_link))
        {
            // The search has listed the way up and the way down by turns.
            let (up, down) = (self.paths.iter().step_by(2), self.paths.iter().skip(1).step_by(2));
            up.chain(down.rev()).for_each(|&id| self.cross(id, share, uses));
            return Some(self.paths.iter().map(|&id| router.bundle(id).latency).sum());
        }
        // GPUs with one port each have the paths of their leaves, which many pairs share.
        let ports = match (router.uplinks(from), router.downlinks(to)) {
            (&[up], &[down]) if zone != Zone::Inside => Some([up, down]),
            _ => None,
        };
        let (start, end) =
            ports.map_or((from, to), |[up, down]| (router.bundle(up).to, router.bundle(down).from));
        let (routing, queue_pairs) = (self.routing, self.steering.queue_pairs);
        let (shares, mut latency) = self.paths_between(start, end, zone)?;
        let Routing::Ecmp { seed } = routing else {
            for &id in ports.iter().flatten() {
                cross(router, routing, id, share, uses);
                latency += router.bundle(id).latency;
            }
            shares.iter().for_each(|&(id, part)| cross(router, routing, id, share * part, uses));
            return Some(latency);
        };
        let ports = ports.map(|ports| ports.map(|id| [(id, 1.0)]));
        let shares_at = |node| match &ports {
            Some([up, _]) if node == from => &up[..],
            Some([_, down]) if node == end => &down[..],
            _ => {
                let place = |node| shares.partition_point(|one| router.bundle(one.0).from < node);
                &shares[place(node)..place(node + 1)]
            }
        };
        let mut so_far = 0.0;
        walk_pair(router, Hashing { seed, queue_pairs }, [from, to], shares_at, |port, part| {
            let id = router.bundles.links.values()[port];
            let link = &router.fabric.links[id as usize];
            uses.push((id, share * part));
            so_far = if link.src == from { link.latency } else { so_far + link.latency };
            latency = latency.max(so_far);
        });
        Some(latency)
    }

    /// As `travel`, by the planned split, or else by the shortest paths.
    fn travel_by_detours(
        &mut self,
        (mut from, mut to): (NodeId, NodeId),
        zone: Zone,
        share: f64,
        uses: &mut Vec<(u32, f64)>,
    ) -> Option<f64> {
        let (router, routing, mut latency) = (self.router, self.routing, 0.0);
        // A GPU's only port leaves no choice, so all the GPUs of a switch share one split.
        let [leaving, entering] = router.steps_in(zone);
        if let &[port] = &leaving[from as usize] {
            self.cross(port, share, uses);
            (from, latency) = (router.bundle(port).to, router.bundle(port).latency);
        }
        if let (&[port], true) = (&entering[to as usize], from != to) {
            self.cross(port, share, uses);
            (to, latency) = (router.bundle(port).from, latency + router.bundle(port).latency);
        }
        if let Some(known) = self.demands.as_mut().and_then(|all| all.get_mut(&(from, to))) {
            known.bytes += share;
            return Some(latency);
        }
        let mut take = |shares: &[Share]| {
            shares.iter().for_each(|&(id, part)| cross(router, routing, id, share * part, uses));
        };
        if let Some(split) = self.steering.detours.as_ref().and_then(|all| all.get(&(from, to))) {
            take(&split.shares);
            return Some(latency + split.latency);
        }
        let is_collecting = self.demands.is_some();
        let (shares, between) = self.paths_between(from, to, zone)?;
        if is_collecting {
            let split = Split { shares: shares.to_vec(), latency: between };
            let demand = Demand { from, to, bytes: share, split };
            self.demands.get_or_insert_default().insert((from, to), demand);
        } else {
            take(shares);
        }
        Some(latency + between)
    }

    /// As `travel` inside a domain, by the shortest paths that pass none of the `barred` GPUs.
    pub fn travel_avoiding(
        &mut self,
        (from, to): (NodeId, NodeId),
        barred: Vec<NodeId>,
        share: f64,
        uses: &mut Vec<(u32, f64)>,
    ) -> Option<f64> {
        self.barred = barred;
        let latency = self.travel((from, to), Zone::Inside, share, uses);
        self.barred.clear();
        // Other GPUs may be barred the next time, so these paths are not kept.
        self.known.remove(&(from, to, Zone::Inside));
        latency
    }

    /// The bundles between two nodes, and their longest latency. Each has its share of a flow if
    /// that is sprayed, and of what leaves its near end if hashed.
    fn paths_between(&mut self, from: NodeId, to: NodeId, zone: Zone) -> Option<(&[Share], f64)> {
        let key = (from, to, zone);
        if !self.known.contains_key(&key) {
            if self.known.len() == MAX_KNOWN {
                self.known.clear();
            }
            let (mut shares, mut latency) = (Vec::new(), 0.0);
            if from != to {
                let depths = self.search(from, to, zone)?;
                self.keep_paths_within(depths);
                self.weigh_paths(to, zone);
                self.nodes[from as usize].share = 1.0;
                match self.routing {
                    Routing::Ecmp { .. } => shares = self.shares(),
                    _ => latency = self.spray(to, |id, share| shares.push((id, share))),
                }
            }
            self.known.insert(key, (shares, latency));
        }
        self.known.get(&key).map(|(shares, latency)| (&shares[..], *latency))
    }

    /// Sprays what many senders have for one GPU, at the cost of one pass over their paths.
    ///
    /// Gives the longest latency, or the sender that has no route.
    pub fn travel_together(
        &mut self,
        senders: &[Sender],
        to: NodeId,
        zone: Zone,
        mut cross: impl FnMut(BundleId, f64),
    ) -> Result<f64, NodeId> {
        if self.steering.detours.is_some() && self.router.has_detours(zone) {
            let (mut uses, mut longest) = (Vec::new(), 0.0_f64);
            for sender in senders {
                let took = self.travel((sender.gpu, to), zone, sender.share, &mut uses);
                longest = longest.max(sender.latency + took.ok_or(sender.gpu)?);
                uses.drain(..).for_each(|(id, share)| cross(id, share));
            }
            return Ok(longest);
        }
        self.search_from_all(senders, to, zone)?;
        self.weigh_paths(to, zone);
        for sender in senders {
            let start = &mut self.nodes[sender.gpu as usize];
            (start.share, start.latency) = (sender.share, sender.latency);
        }
        Ok(self.spray(to, cross))
    }

    pub fn cross(&self, id: BundleId, share: f64, uses: &mut Vec<(u32, f64)>) {
        cross(self.router, self.routing, id, share, uses);
    }
}

/// Adds one bundle to `uses`, or its links where the routing names links.
pub fn cross(
    router: &Router,
    routing: Routing,
    id: BundleId,
    share: f64,
    uses: &mut Vec<(u32, f64)>,
) {
    let Router { fabric, bundles, .. } = router;
    if routing == Routing::Spray {
        return uses.push((id, share));
    }
    let per_weight = share / bundles.all[id as usize].weight;
    let links = bundles.links[id as usize].iter();
    uses.extend(links.map(|&id| (id, per_weight * fabric.weight(&fabric.links[id as usize]))));
}
