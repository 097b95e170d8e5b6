//! The shortest paths between two GPUs within one zone, and a flow's shares of them.
//!
//! The search grows from both ends until they meet. In the network it only climbs, so it costs as
//! much as the Clos is high, however wide that is. A flat network's links all count as climbing.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bundles::{Bundle, BundleId};
use super::detours::{Demand, Detours, Split};
use super::hashing::{Hashing, Share, walk_pair};
use super::{Router, Routing};
use crate::fabric::{NodeId, Zone};

/// The paths of this many pairs of nodes are kept, which covers the rails of a large domain.
const MAX_KNOWN: usize = 1024;
const UNSEEN: u32 = u32::MAX;

#[derive(Default)]
struct Side {
    depth: Vec<u32>,
    seen: Vec<NodeId>,
    /// Where the deepest nodes start in `seen`.
    frontier: usize,
    followed: Vec<BundleId>,
}

impl Side {
    fn restart(&mut self, starts: impl IntoIterator<Item = NodeId>) {
        self.seen.drain(..).for_each(|node| self.depth[node as usize] = UNSEEN);
        self.followed.clear();
        self.frontier = 0;
        self.seen.extend(starts);
        self.seen.iter().for_each(|&node| self.depth[node as usize] = 0);
    }
}

/// A GPU with something to send, which has already been under way for `latency`.
pub struct Sender {
    pub gpu: NodeId,
    pub share: f64,
    pub latency: f64,
}

#[derive(Clone, Copy, Default)]
struct Passage {
    /// How much traffic the paths from here to the end attract.
    pull: f64,
    /// The same, as the nodes before this one see it.
    pull_from_afar: f64,
    share: f64,
    latency: f64,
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
        let sides = [(); 2].map(|()| Side { depth: vec![UNSEEN; count], ..Side::default() });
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
        let planned = self.steering.detours.as_ref().and_then(|all| all.get(&(from, to)));
        let split = match planned {
            Some(split) => split.clone(),
            None => {
                let (shares, latency) = self.paths_between(from, to, zone)?;
                Split { shares: shares.to_vec(), latency }
            }
        };
        latency += split.latency;
        if let Some(demands) = &mut self.demands {
            demands.insert((from, to), Demand { from, to, bytes: share, split });
        } else {
            split.shares.iter().for_each(|&(id, by)| cross(router, routing, id, share * by, uses));
        }
        Some(latency)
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

    /// The usual case needs no search: a link of a mesh, or one way up a tree from either end.
    fn find_only_path(&mut self, from: NodeId, to: NodeId, zone: Zone) -> bool {
        let router = self.router;
        let bundle = |id: BundleId| &router.bundles.all[id as usize];
        let steps = router.steps_in(zone);
        self.paths.clear();
        if let Some(&direct) = steps[0][from as usize].iter().find(|&&id| bundle(id).to == to) {
            self.paths.push(direct);
            return true;
        }
        let (mut up, mut down) = (from as usize, to as usize);
        while let (&[rise], &[fall]) = (&steps[0][up], &steps[1][down]) {
            if !bundle(rise).is_open_to(zone) {
                break;
            }
            self.paths.extend([rise, fall]);
            let below = router.fabric.tier[up];
            (up, down) = (bundle(rise).to as usize, bundle(fall).from as usize);
            if up == down || router.fabric.tier[up] <= below {
                return up == down;
            }
        }
        false
    }

    /// The depths, from each end, at which the two sides first meet.
    fn search(&mut self, from: NodeId, to: NodeId, zone: Zone) -> Option<[u32; 2]> {
        self.sides[0].restart([from]);
        self.sides[1].restart([to]);
        // In the network, one side may have to climb to where the other has ended.
        let sides_needed = if zone == Zone::Inside { 2 } else { 1 };
        let can_grow = |side: &&Side| side.frontier < side.seen.len();
        while self.sides.iter().filter(can_grow).count() >= sides_needed {
            for near in 0..2 {
                self.deepen(near, zone);
                let (side, other) = (&self.sides[near], &self.sides[1 - near]);
                let frontier = side.seen[side.frontier..].iter().map(|&node| node as usize);
                let nearest = frontier.min_by_key(|&node| other.depth[node]);
                if let Some(node) = nearest.filter(|&node| other.depth[node] != UNSEEN) {
                    return Some([self.sides[0].depth[node], self.sides[1].depth[node]]);
                }
            }
        }
        None
    }

    fn deepen(&mut self, near: usize, zone: Zone) {
        let (router, side) = (self.router, &mut self.sides[near]);
        let steps = router.steps_in(zone);
        let frontier = side.frontier..side.seen.len();
        side.frontier = side.seen.len();
        for place in frontier {
            let node = side.seen[place] as usize;
            for &id in &steps[near][node] {
                let bundle = &router.bundles.all[id as usize];
                let far = bundle.ends(near == 1).1;
                if !bundle.is_open_to(zone) || self.barred.contains(&far) {
                    continue;
                }
                if side.depth[far as usize] == UNSEEN {
                    side.depth[far as usize] = side.depth[node] + 1;
                    side.seen.push(far);
                }
                if side.depth[far as usize] > side.depth[node] {
                    side.followed.push(id);
                }
            }
        }
    }

    /// Searches back from `to` as far as any sender, or in the network as high as it goes.
    fn search_from_all(
        &mut self,
        senders: &[Sender],
        to: NodeId,
        zone: Zone,
    ) -> Result<(), NodeId> {
        self.sides[0].restart(senders.iter().map(|sender| sender.gpu));
        self.sides[1].restart([to]);
        let mut unseen = senders.len();
        while unseen > 0 && self.sides[1].frontier < self.sides[1].seen.len() {
            self.deepen(1, zone);
            let [near, far] = &self.sides;
            let newest = far.seen[far.frontier..].iter();
            unseen -= newest.filter(|&&node| near.depth[node as usize] != UNSEEN).count();
        }
        self.paths.clear();
        if zone != Zone::Inside {
            self.climb_to_meet(zone);
        }
        let far = &self.sides[1];
        self.paths.extend(far.followed.iter().rev());
        let stranded = senders.iter().find(|sender| far.depth[sender.gpu as usize] == UNSEEN);
        stranded.map_or(Ok(()), |sender| Err(sender.gpu))
    }

    /// Lists the senders' shortest ways up to the switches that have a way down to the receiver.
    fn climb_to_meet(&mut self, zone: Zone) {
        let (router, [near, far]) = (self.router, &mut self.sides);
        let uplinks = |node: NodeId| {
            let all = router.uplinks(node).iter().map(|&id| (id, router.bundle(id)));
            all.filter(|(_, bundle)| bundle.is_open_to(zone)).map(|(id, bundle)| (id, bundle.to))
        };
        while let Some(&node) = near.seen.get(near.frontier) {
            near.frontier += 1;
            for (_, parent) in uplinks(node) {
                if near.depth[parent as usize] == UNSEEN && far.depth[parent as usize] == UNSEEN {
                    near.depth[parent as usize] = 0;
                    near.seen.push(parent);
                }
            }
        }
        near.seen.sort_by_key(|&node| router.fabric.tier[node as usize]);
        // In a network of direct links, the search from the receiver has found the senders itself.
        for &node in near.seen.iter().rev() {
            if far.depth[node as usize] != UNSEEN {
                continue;
            }
            let depth = |(_, parent): &(BundleId, NodeId)| far.depth[*parent as usize];
            let least = uplinks(node).map(|up| depth(&up)).min().unwrap_or(UNSEEN);
            if least != UNSEEN {
                self.paths
                    .extend(uplinks(node).rev().filter(|up| depth(up) == least).map(|up| up.0));
                far.depth[node as usize] = least + 1;
                far.seen.push(node);
            }
        }
        self.paths.reverse();
    }

    fn keep_paths_within(&mut self, depths: [u32; 2]) {
        let bundles = &self.router.bundles.all;
        let within = |near: usize, id: BundleId| {
            let far = bundles[id as usize].ends(near == 1).1;
            self.sides[near].depth[far as usize] <= depths[near]
        };
        self.paths.clear();
        self.paths.extend(self.sides[0].followed.iter().filter(|&&id| within(0, id)));
        self.paths.extend(self.sides[1].followed.iter().rev().filter(|&&id| within(1, id)));
    }

    fn weigh_paths(&mut self, to: NodeId, zone: Zone) {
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
    fn spray(&mut self, to: NodeId, mut cross: impl FnMut(BundleId, f64)) -> f64 {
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
