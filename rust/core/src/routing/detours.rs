//! Non-minimal routing, for networks that have no up and down.
//!
//! The aim is to split all demands over paths so that the fullest link is as empty as possible.
//! Each link has a price that grows exponentially with its load. In each round, every demand finds
//! its cheapest path, and moves as much of its traffic there as lowers the total price. This is the
//! flow deviation method of Fratta, Gerla and Kleinrock (1973). The search starts from the shortest
//! paths, and stops once something else, such as a NIC, limits the traffic.

use rustc_hash::FxHashMap;

use super::Router;
use super::hashing::BundleShare;
use crate::fabric::{NodeId, Zone};
use crate::graph::{Arc, Dijkstra, Network};
use crate::traffic::{KeepGoing, LowerError};

/// Prices grow steeper with each round, so that they depend more and more on the fullest link
/// alone.
const FIRST_STEEPNESS: f64 = 6.0;
const MAX_STEEPNESS: f64 = 80.0;
const STEEPENING: f64 = 1.08;
/// At the steepest prices, the search ends once `PATIENCE` rounds have together gained less than
/// the share `MIN_GAIN`.
const PATIENCE: usize = 25;
const MIN_GAIN: f64 = 0.002;
const MAX_ROUNDS: usize = 600;
/// The search also ends once it is within this factor of a lower bound.
const NEARLY_OPTIMAL: f64 = 1.02;
/// After `MIN_ROUNDS`, the search ends once it has visited this many links, which takes about a
/// second.
const MAX_WORK: usize = 50_000_000;
const MIN_ROUNDS: usize = 4;
/// If a single round would visit more links than this, no detours are planned.
const MAX_WORK_PER_ROUND: usize = 150_000_000;
/// Even an idle link has a price, so that a detour is no longer than it needs to be.
const IDLE_PRICE: f64 = 1e-4;
/// The steps of the bisection that decides how much of a demand to move.
const BISECTION_STEPS: usize = 12;

/// How a flow is spread over bundles, and the mean latency of its paths.
pub struct Split {
    pub shares: Vec<BundleShare>,
    pub latency: f64,
}

/// The bytes that go from one node to another, and how they are spread at present.
pub struct PairDemand {
    pub from: NodeId,
    pub to: NodeId,
    pub bytes: f64,
    pub split: Split,
}

/// The planned split for each `(from, to)` pair of nodes.
pub type Detours = FxHashMap<(NodeId, NodeId), Split>;

/// Improves the splits of the demands, until no link needs more than `target_seconds`.
///
/// Returns `None` if the network is too large to search. Returns no detours unless they beat the
/// initial splits by the factor `min_speedup`.
pub fn plan(
    router: &Router,
    mut demands: Vec<PairDemand>,
    target_seconds: f64,
    min_speedup: f64,
    keep_going: KeepGoing,
) -> Result<Option<Detours>, LowerError> {
    demands.sort_by_key(|demand| (demand.to, demand.from));
    let network = reversed_network(router);
    let mut links = PricedLinks::loaded_with(&network.bandwidth, &demands);
    let initial_seconds = links.longest();
    if initial_seconds <= target_seconds * min_speedup {
        return Ok(Some(Detours::default()));
    }
    let work_per_round = demands.chunk_by(|a, b| a.to == b.to).count() * network.arcs.len();
    if work_per_round > MAX_WORK_PER_ROUND {
        return Ok(None);
    }
    let mut search = CheapestPaths::new(router, &network);
    let mut work = 0;
    let mut best = initial_seconds;
    let mut idle_rounds = 0;
    for round in 0..MAX_ROUNDS {
        links.reprice((FIRST_STEEPNESS * STEEPENING.powi(round as i32)).min(MAX_STEEPNESS));
        let mut cheapest_cost = 0.0;
        for to_one_node in demands.chunk_by_mut(|a, b| a.to == b.to) {
            if !keep_going() {
                return Err(LowerError::Interrupted);
            }
            work += search.run(router, to_one_node, &links.price);
            for demand in to_one_node {
                cheapest_cost += demand.bytes * search.dijkstra.distance[demand.from as usize];
                work += links.shift(demand, &search.path_from(demand.from), &network.latency);
            }
        }
        let longest = links.longest();
        let has_gained = longest < best * (1.0 - MIN_GAIN);
        best = if has_gained { longest } else { best };
        idle_rounds =
            if has_gained || links.steepness < MAX_STEEPNESS { 0 } else { idle_rounds + 1 };
        // Under any prices, a lower bound is the cost of the cheapest paths over what all links
        // earn in a second.
        let is_nearly_best =
            !has_gained && longest <= NEARLY_OPTIMAL * cheapest_cost / links.earnings();
        let gives_up = idle_rounds == PATIENCE || (work > MAX_WORK && round + 1 >= MIN_ROUNDS);
        if longest <= target_seconds * (1.0 + MIN_GAIN) || is_nearly_best || gives_up {
            break;
        }
    }
    if links.longest() * min_speedup < initial_seconds {
        let splits = demands.into_iter().map(|demand| ((demand.from, demand.to), demand.split));
        Ok(Some(splits.collect()))
    } else {
        Ok(Some(Detours::default()))
    }
}

/// Finds the cheapest paths for the demands to one node.
struct CheapestPaths<'a> {
    network: &'a Network,
    dijkstra: Dijkstra<'a>,
    /// By node: whether paths may pass through it.
    forwards: Vec<bool>,
    is_sender: Vec<bool>,
}

impl<'a> CheapestPaths<'a> {
    /// Switches always forward. GPUs forward too if the network has no switches above them.
    fn new(router: &Router, network: &'a Network) -> Self {
        let forwards =
            router.fabric.tier.iter().map(|&tier| tier > 0 || !router.has_tiers).collect();
        let is_sender = vec![false; network.nodes];
        Self { network, dijkstra: Dijkstra::new(network), forwards, is_sender }
    }

    /// Searches back from the demands' common receiver, and returns the number of links visited.
    fn run(&mut self, router: &Router, demands: &[PairDemand], price: &[f64]) -> usize {
        let to = demands[0].to;
        let mut unreached = demands.len();
        let mut work = 0;
        demands.iter().for_each(|demand| self.is_sender[demand.from as usize] = true);
        let cost = |bundle: usize| {
            let from = router.bundles.all[bundle].from as usize;
            if self.forwards[from] || self.is_sender[from] { price[bundle] } else { f64::INFINITY }
        };
        self.dijkstra.start([(to, 0.0)]);
        while let Some(node) = self.dijkstra.nearest().filter(|_| unreached > 0) {
            if self.is_sender[node as usize] {
                unreached -= 1;
            }
            if node == to || self.forwards[node as usize] {
                self.dijkstra.expand(node, cost);
                work += self.network.leaving[node as usize].len();
            }
        }
        demands.iter().for_each(|demand| self.is_sender[demand.from as usize] = false);
        work
    }

    /// Returns the bundles of the cheapest path from a sender of the last run.
    fn path_from(&self, sender: NodeId) -> Vec<u32> {
        let mut arcs = Vec::new();
        self.dijkstra.trace(sender, &mut arcs);
        arcs.iter().map(|&arc| self.network.arcs[arc as usize].link).collect()
    }
}

/// Returns the bundles that a detour may take, reversed so that one search serves all the senders.
fn reversed_network(router: &Router) -> Network {
    let fabric = &router.fabric;
    let bundles = &router.bundles.all;
    let open = (0..).zip(bundles).filter(|(_, bundle)| router.has_detours(bundle.zone));
    Network::new(
        fabric.gpus.len(),
        fabric.tier.len(),
        open.map(|(link, bundle)| Arc { src: bundle.to, dst: bundle.from, link }).collect(),
        bundles.iter().map(|bundle| bundle.capacity).collect(),
        bundles.iter().map(|bundle| bundle.latency).collect(),
    )
}

impl Router {
    /// Returns whether a zone has no up and down, so that a longer path is as legal as a short one.
    pub fn has_detours(&self, zone: Zone) -> bool {
        if self.is_one_graph { zone == Zone::Inside } else { self.is_flat && zone == Zone::Network }
    }
}

/// The loads and the prices of the bundles.
struct PricedLinks<'a> {
    capacity: &'a [f64],
    /// By bundle: the seconds that it needs to carry its load.
    busy: Vec<f64>,
    /// By bundle: the price of one more byte.
    price: Vec<f64>,
    steepness: f64,
    /// The largest value of `busy` when the round began.
    scale: f64,
}

impl<'a> PricedLinks<'a> {
    fn loaded_with(capacity: &'a [f64], demands: &[PairDemand]) -> Self {
        let mut busy = vec![0.0; capacity.len()];
        for demand in demands {
            for &(id, share) in &demand.split.shares {
                busy[id as usize] += demand.bytes * share / capacity[id as usize];
            }
        }
        Self { capacity, busy, price: Vec::new(), steepness: 0.0, scale: 1.0 }
    }

    fn longest(&self) -> f64 {
        self.busy.iter().copied().fold(0.0, f64::max)
    }

    /// Returns what all the links would earn in a second if they were full.
    fn earnings(&self) -> f64 {
        self.price.iter().zip(self.capacity).map(|(price, capacity)| price * capacity).sum()
    }

    fn reprice(&mut self, steepness: f64) {
        self.steepness = steepness;
        self.scale = self.longest();
        self.price = (0..self.busy.len()).map(|id| self.price_with(id, 0.0)).collect();
    }

    fn price_with(&self, id: usize, more_bytes: f64) -> f64 {
        let fullness = (self.busy[id] + more_bytes / self.capacity[id]) / self.scale;
        ((self.steepness * (fullness - 1.0)).min(MAX_STEEPNESS).exp() + IDLE_PRICE)
            / self.capacity[id]
    }

    /// Moves the best fraction of a demand onto a path, and returns the work that this took.
    fn shift(&mut self, demand: &mut PairDemand, path: &[u32], latency: &[f64]) -> usize {
        let shares = &mut demand.split.shares;
        let price = |&(id, share): &BundleShare| share * self.price[id as usize];
        let path_price: f64 = path.iter().map(|&id| self.price[id as usize]).sum();
        if path_price >= shares.iter().map(price).sum::<f64>() * (1.0 - MIN_GAIN) {
            return shares.len();
        }
        for &id in path {
            if shares.iter().all(|&(used, _)| used != id) {
                shares.push((id, 0.0));
            }
        }
        let change = |&(id, share): &BundleShare| {
            let share_on_path = if path.contains(&id) { 1.0 } else { 0.0 };
            share_on_path - share
        };
        let changes: Vec<f64> = shares.iter().map(change).collect();
        // The total price is convex in the fraction that moves, so its slope has one zero.
        let slope = |fraction: f64| -> f64 {
            let terms = shares.iter().zip(&changes).map(|(&(id, _), change)| {
                change * self.price_with(id as usize, fraction * change * demand.bytes)
            });
            terms.sum()
        };
        let fraction = find_zero(slope);
        for ((id, share), change) in shares.iter_mut().zip(&changes) {
            let id = *id as usize;
            *share += fraction * change;
            self.busy[id] += fraction * change * demand.bytes / self.capacity[id];
            self.price[id] = self.price_with(id, 0.0);
        }
        shares.retain(|&(_, share)| share > 0.0);
        let seconds: f64 = path.iter().map(|&id| latency[id as usize]).sum();
        demand.split.latency += fraction * (seconds - demand.split.latency).max(0.0);
        changes.len() * BISECTION_STEPS / 2
    }
}

/// Returns the point from 0 to 1 at which a rising slope passes zero, or 1 if it never does.
fn find_zero(slope: impl Fn(f64) -> f64) -> f64 {
    if slope(1.0) <= 0.0 {
        return 1.0;
    }
    let mut falling = 0.0;
    let mut rising = 1.0;
    for _ in 0..BISECTION_STEPS {
        let middle = f64::midpoint(falling, rising);
        if slope(middle) > 0.0 {
            rising = middle;
        } else {
            falling = middle;
        }
    }
    falling
}
