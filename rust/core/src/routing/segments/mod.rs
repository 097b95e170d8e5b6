//! Segments: the parts of a route that lie within one zone. A segment is sprayed, hashed or split
//! over detours.

mod search;
mod shares;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bundles::BundleId;
use super::detours::{Detours, PairDemand, Split};
use super::hashing::{BundleShare, Hashing, walk_pair};
use super::{Router, Routing};
use crate::direction::PerDirection;
use crate::fabric::{NodeId, Zone};
use crate::traffic::LinkUse;
use search::HalfSearch;
use shares::NodeTraffic;

/// The cache holds the paths of this many pairs of nodes, which covers the rails of a large domain.
const MAX_CACHED_PAIRS: usize = 1024;

/// A GPU at the start of a segment, with the amount that it sends.
pub struct SegmentSender {
    pub gpu: NodeId,
    pub share: f64,
    /// The latency that the traffic has already had before this segment.
    pub latency: f64,
}

/// The routing settings that differ from pattern to pattern.
#[derive(Clone, Default)]
pub struct PatternRouting {
    pub queue_pairs: u32,
    pub detours: Option<Arc<Detours>>,
}

/// The shortest paths between two nodes.
struct PathShares {
    /// Each bundle with its share: of the whole flow if sprayed, or of what leaves the bundle's
    /// near end if hashed.
    shares: Vec<BundleShare>,
    /// The latency of the slowest path if sprayed. It is zero if hashed.
    latency: f64,
}

/// Routes segments, with buffers that are reused from one to the next.
pub struct Segments<'a> {
    pub pattern_routing: PatternRouting,
    /// While this is set, traffic that could take a detour is added up here and is not routed.
    pub demands: Option<FxHashMap<(NodeId, NodeId), PairDemand>>,
    router: &'a Router,
    routing: Routing,
    halves: PerDirection<HalfSearch>,
    nodes: Vec<NodeTraffic>,
    /// The bundles on the last search's paths, in topological order.
    paths: Vec<BundleId>,
    cache: FxHashMap<(NodeId, NodeId, Zone), PathShares>,
    /// The nodes that the current search may not pass.
    barred: Vec<NodeId>,
}

impl<'a> Segments<'a> {
    pub fn new(router: &'a Router, routing: Routing) -> Self {
        let count = router.fabric.tier.len();
        let halves = PerDirection::from_fn(|_| HalfSearch::new(count));
        Self {
            pattern_routing: PatternRouting::default(),
            demands: None,
            router,
            routing,
            halves,
            nodes: vec![NodeTraffic::default(); count],
            paths: Vec::new(),
            cache: FxHashMap::default(),
            barred: Vec::new(),
        }
    }

    /// Appends a segment's uses, scaled by `share`. Returns its latency, or `None` if it has no
    /// path.
    pub fn route(
        &mut self,
        from: NodeId,
        to: NodeId,
        zone: Zone,
        share: f64,
        uses: &mut Vec<LinkUse>,
    ) -> Option<f64> {
        if from == to {
            return Some(0.0);
        }
        let router = self.router;
        if (self.demands.is_some() || self.pattern_routing.detours.is_some())
            && router.has_detours(zone)
        {
            return self.route_by_detours(from, to, zone, share, uses);
        }
        let has_one_link = |&id: &BundleId| router.bundles.links[id as usize].len() == 1;
        let is_hashed = matches!(self.routing, Routing::Ecmp { .. });
        if self.barred.is_empty()
            && self.find_only_path(from, to, zone)
            && (!is_hashed || self.paths.iter().all(has_one_link))
        {
            // The search has listed the bundles of the way up and of the way down alternately.
            let up = self.paths.iter().step_by(2);
            let down = self.paths.iter().skip(1).step_by(2);
            up.chain(down.rev()).for_each(|&id| self.cross(id, share, uses));
            return Some(self.paths.iter().map(|&id| router.bundle(id).latency).sum());
        }
        // GPUs with one port each use the paths between their leaves, which many pairs share in the
        // cache.
        let ports = match (router.uplinks(from), router.downlinks(to)) {
            (&[up], &[down]) if zone != Zone::Inside => Some([up, down]),
            _ => None,
        };
        let (start, end) =
            ports.map_or((from, to), |[up, down]| (router.bundle(up).to, router.bundle(down).from));
        let routing = self.routing;
        let queue_pairs = self.pattern_routing.queue_pairs;
        let &PathShares { ref shares, mut latency } = self.paths_between(start, end, zone)?;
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
                let first_from =
                    |node| shares.partition_point(|&(id, _)| router.bundle(id).from < node);
                &shares[first_from(node)..first_from(node + 1)]
            }
        };
        let mut path_latency = 0.0;
        walk_pair(router, Hashing { seed, queue_pairs }, from, to, shares_at, |port, part| {
            let id = router.bundles.links.values()[port];
            let link = &router.fabric.links[id as usize];
            uses.push((id, share * part));
            path_latency =
                if link.src == from { link.latency } else { path_latency + link.latency };
            latency = latency.max(path_latency);
        });
        Some(latency)
    }

    /// Like `route`, but follows the planned split if there is one, and otherwise the shortest
    /// paths.
    fn route_by_detours(
        &mut self,
        mut from: NodeId,
        mut to: NodeId,
        zone: Zone,
        share: f64,
        uses: &mut Vec<LinkUse>,
    ) -> Option<f64> {
        let router = self.router;
        let routing = self.routing;
        let mut latency = 0.0;
        // A GPU's only port leaves no choice, so all the GPUs of a switch share one split.
        let PerDirection { forward: leaving, backward: entering } = router.adjacency_in(zone);
        if let &[port] = &leaving[from as usize] {
            self.cross(port, share, uses);
            from = router.bundle(port).to;
            latency = router.bundle(port).latency;
        }
        if from != to
            && let &[port] = &entering[to as usize]
        {
            self.cross(port, share, uses);
            to = router.bundle(port).from;
            latency += router.bundle(port).latency;
        }
        if let Some(demand) = self.demands.as_mut().and_then(|demands| demands.get_mut(&(from, to)))
        {
            demand.bytes += share;
            return Some(latency);
        }
        let mut add_uses = |shares: &[BundleShare]| {
            shares.iter().for_each(|&(id, part)| cross(router, routing, id, share * part, uses));
        };
        if let Some(split) =
            self.pattern_routing.detours.as_ref().and_then(|splits| splits.get(&(from, to)))
        {
            add_uses(&split.shares);
            return Some(latency + split.latency);
        }
        let is_collecting = self.demands.is_some();
        let &PathShares { ref shares, latency: path_latency } =
            self.paths_between(from, to, zone)?;
        if is_collecting {
            let split = Split { shares: shares.to_vec(), latency: path_latency };
            let demand = PairDemand { from, to, bytes: share, split };
            self.demands.get_or_insert_default().insert((from, to), demand);
        } else {
            add_uses(shares);
        }
        Some(latency + path_latency)
    }

    /// Like `route` inside a domain, but over the shortest paths that pass none of the `barred`
    /// GPUs.
    pub fn route_avoiding(
        &mut self,
        from: NodeId,
        to: NodeId,
        barred: Vec<NodeId>,
        share: f64,
        uses: &mut Vec<LinkUse>,
    ) -> Option<f64> {
        self.barred = barred;
        let latency = self.route(from, to, Zone::Inside, share, uses);
        self.barred.clear();
        // Different GPUs may be barred next time, so these paths must not stay in the cache.
        self.cache.remove(&(from, to, Zone::Inside));
        latency
    }

    /// Returns the shortest paths between two nodes, from the cache if possible.
    fn paths_between(&mut self, from: NodeId, to: NodeId, zone: Zone) -> Option<&PathShares> {
        let key = (from, to, zone);
        if !self.cache.contains_key(&key) {
            if self.cache.len() == MAX_CACHED_PAIRS {
                self.cache.clear();
            }
            let mut shares = Vec::new();
            let mut latency = 0.0;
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
            self.cache.insert(key, PathShares { shares, latency });
        }
        self.cache.get(&key)
    }

    /// Sprays the traffic of many senders to one GPU, in one pass over their paths.
    ///
    /// Calls `cross` with each bundle and its load. Returns the longest latency or, as the error, a
    /// sender that has no route.
    pub fn route_many_to_one(
        &mut self,
        senders: &[SegmentSender],
        to: NodeId,
        zone: Zone,
        mut cross: impl FnMut(BundleId, f64),
    ) -> Result<f64, NodeId> {
        if self.pattern_routing.detours.is_some() && self.router.has_detours(zone) {
            let mut uses = Vec::new();
            let mut longest = 0.0_f64;
            for sender in senders {
                let latency = self.route(sender.gpu, to, zone, sender.share, &mut uses);
                longest = longest.max(sender.latency + latency.ok_or(sender.gpu)?);
                uses.drain(..).for_each(|(id, share)| cross(id, share));
            }
            return Ok(longest);
        }
        self.search_from_all(senders, to, zone)?;
        self.weigh_paths(to, zone);
        for sender in senders {
            let start = &mut self.nodes[sender.gpu as usize];
            start.share = sender.share;
            start.latency = sender.latency;
        }
        Ok(self.spray(to, cross))
    }

    pub fn cross(&self, id: BundleId, share: f64, uses: &mut Vec<LinkUse>) {
        cross(self.router, self.routing, id, share, uses);
    }
}

/// Appends one bundle to `uses`, or that bundle's links if routes name single links.
pub fn cross(router: &Router, routing: Routing, id: BundleId, share: f64, uses: &mut Vec<LinkUse>) {
    let Router { fabric, bundles, .. } = router;
    if routing == Routing::Spray {
        return uses.push((id, share));
    }
    let per_weight = share / bundles.all[id as usize].weight;
    let links = bundles.links[id as usize].iter();
    uses.extend(links.map(|&id| (id, per_weight * fabric.weight(&fabric.links[id as usize]))));
}
