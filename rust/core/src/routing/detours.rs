//! Routes off the shortest paths, for networks with no up and down.
//!
//! The aim is the split of all demands that leaves the fullest link least full. Each link has a
//! price that grows exponentially with its load. In each round, every demand finds its cheapest
//! path, and moves as much of itself there as lowers the total price. That is the flow deviation
//! method of Fratta, Gerla and Kleinrock (1973). It starts from the shortest paths, and stops once
//! something else, such as a NIC, limits the traffic.

use rustc_hash::FxHashMap;

use super::Router;
use super::hashing::Share;
use crate::fabric::{NodeId, Zone};
use crate::graph::{Arc, Dijkstra, Network};
use crate::traffic::{KeepGoing, LowerError};

/// Prices grow steeper with each round, which aims them ever more at the fullest link alone.
const FIRST_STEEPNESS: f64 = 6.0;
const STEEPEST: f64 = 80.0;
const STEEPENING: f64 = 1.08;
/// At the steepest prices, the search ends when so many rounds have gained less than this share.
const PATIENCE: usize = 25;
const LEAST_GAIN: f64 = 0.002;
const MAX_ROUNDS: usize = 600;
/// It also ends within this factor of a lower bound.
const NEAR: f64 = 1.02;
/// About a second, counted in the links that searches and moves visit.
const WORK: usize = 50_000_000;
const FEWEST_ROUNDS: usize = 4;
const MOST_WORK_A_ROUND: usize = 150_000_000;
/// Even an idle link has a price, so that a detour is no longer than it needs to be.
const IDLE_PRICE: f64 = 1e-4;
const HALVINGS: usize = 12;

/// A flow's shares of bundles, and the mean latency of its paths.
pub struct Split {
    pub shares: Vec<Share>,
    pub latency: f64,
}

pub struct Demand {
    pub from: NodeId,
    pub to: NodeId,
    pub bytes: f64,
    pub split: Split,
}

/// The split between each two nodes.
pub type Detours = FxHashMap<(NodeId, NodeId), Split>;

/// Improves on the demands' splits, until no link needs more than `enough` seconds.
///
/// Gives `None` if the network is too large to search, and no detours unless they beat the
/// first splits by the factor `worthwhile`.
pub fn plan(
    router: &Router,
    mut demands: Vec<Demand>,
    enough: f64,
    worthwhile: f64,
    keep_going: KeepGoing,
) -> Result<Option<Detours>, LowerError> {
    demands.sort_by_key(|demand| (demand.to, demand.from));
    let network = reversed_network(router);
    let mut links = Links::under(&network.bandwidth, &demands);
    let at_first = links.longest();
    if at_first <= enough * worthwhile {
        return Ok(Some(Detours::default()));
    }
    let searches = demands.chunk_by(|a, b| a.to == b.to).count() * network.arcs.len();
    if searches > MOST_WORK_A_ROUND {
        return Ok(None);
    }
    let (mut search, mut work) = (Search::new(router, &network), 0);
    let (mut best, mut idle_rounds) = (at_first, 0);
    for round in 0..MAX_ROUNDS {
        links.reprice((FIRST_STEEPNESS * STEEPENING.powi(round as i32)).min(STEEPEST));
        let mut cheapest = 0.0;
        for same in demands.chunk_by_mut(|a, b| a.to == b.to) {
            if !keep_going() {
                return Err(LowerError::Interrupted);
            }
            work += search.run(router, same, &links.price);
            for demand in same {
                cheapest += demand.bytes * search.dijkstra.distance[demand.from as usize];
                work += links.shift(demand, &search.path_from(demand.from), &network.latency);
            }
        }
        let longest = links.longest();
        let has_gained = longest < best * (1.0 - LEAST_GAIN);
        best = if has_gained { longest } else { best };
        idle_rounds = if has_gained || links.steepness < STEEPEST { 0 } else { idle_rounds + 1 };
        // Under any prices, no split beats what the cheapest paths cost over what all links earn.
        let is_nearly_best = !has_gained && longest <= NEAR * cheapest / links.earnings();
        let is_tired = idle_rounds == PATIENCE || (work > WORK && round + 1 >= FEWEST_ROUNDS);
        if longest <= enough * (1.0 + LEAST_GAIN) || is_nearly_best || is_tired {
            break;
        }
    }
    let is_better = links.longest() * worthwhile < at_first;
    let better = demands.into_iter().filter(|_| is_better);
    Ok(Some(better.map(|demand| ((demand.from, demand.to), demand.split)).collect()))
}

/// Finds the cheapest paths for the demands to one node.
struct Search<'a> {
    network: &'a Network,
    dijkstra: Dijkstra<'a>,
    /// By node: whether paths may pass it.
    forwards: Vec<bool>,
    is_sender: Vec<bool>,
}

impl<'a> Search<'a> {
    /// Switches forward. So do GPUs, where the network has no switches above them.
    fn new(router: &Router, network: &'a Network) -> Self {
        let forwards =
            router.fabric.tier.iter().map(|&tier| tier > 0 || !router.has_tiers).collect();
        let is_sender = vec![false; network.nodes];
        Self { network, dijkstra: Dijkstra::new(network), forwards, is_sender }
    }

    /// Gives the work that it took.
    fn run(&mut self, router: &Router, demands: &[Demand], price: &[f64]) -> usize {
        let (to, mut unreached, mut work) = (demands[0].to, demands.len(), 0);
        demands.iter().for_each(|one| self.is_sender[one.from as usize] = true);
        let cost = |bundle: usize| {
            let from = router.bundles.all[bundle].from as usize;
            if self.forwards[from] || self.is_sender[from] { price[bundle] } else { f64::INFINITY }
        };
        self.dijkstra.start([(to, 0.0)]);
        while let Some(node) = self.dijkstra.nearest().filter(|_| unreached > 0) {
            unreached -= usize::from(self.is_sender[node as usize]);
            if node == to || self.forwards[node as usize] {
                self.dijkstra.expand(node, cost);
                work += self.network.leaving[node as usize].len();
            }
        }
        demands.iter().for_each(|one| self.is_sender[one.from as usize] = false);
        work
    }

    /// The bundles from a sender of the last run.
    fn path_from(&self, sender: NodeId) -> Vec<u32> {
        let mut arcs = Vec::new();
        self.dijkstra.trace(sender, &mut arcs);
        arcs.iter().map(|&arc| self.network.arcs[arc as usize].link).collect()
    }
}

/// The bundles that a detour may take, turned around, so that one search serves all the senders.
fn reversed_network(router: &Router) -> Network {
    let (fabric, bundles) = (&router.fabric, &router.bundles.all);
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
    /// Whether a zone has no up and down, so that a longer path is as legal as a short one.
    pub fn has_detours(&self, zone: Zone) -> bool {
        if self.is_one_graph { zone == Zone::Inside } else { self.is_flat && zone == Zone::Network }
    }
}

/// The loads and the prices of the bundles.
struct Links<'a> {
    capacity: &'a [f64],
    /// The seconds that each needs for its load.
    busy: Vec<f64>,
    /// Of one more byte.
    price: Vec<f64>,
    steepness: f64,
    /// The longest of `busy` when the round began.
    scale: f64,
}

impl<'a> Links<'a> {
    fn under(capacity: &'a [f64], demands: &[Demand]) -> Self {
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

    /// What all the links would earn in a second if they were full.
    fn earnings(&self) -> f64 {
        self.price.iter().zip(self.capacity).map(|(price, capacity)| price * capacity).sum()
    }

    fn reprice(&mut self, steepness: f64) {
        (self.steepness, self.scale) = (steepness, self.longest());
        self.price = (0..self.busy.len()).map(|id| self.price_with(id, 0.0)).collect();
    }

    fn price_with(&self, id: usize, more_bytes: f64) -> f64 {
        let fullness = (self.busy[id] + more_bytes / self.capacity[id]) / self.scale;
        ((self.steepness * (fullness - 1.0)).min(STEEPEST).exp() + IDLE_PRICE) / self.capacity[id]
    }

    /// Moves the best part of a demand onto a path, and gives the work that this took.
    fn shift(&mut self, demand: &mut Demand, path: &[u32], latency: &[f64]) -> usize {
        let shares = &mut demand.split.shares;
        let price = |&(id, share): &Share| share * self.price[id as usize];
        let offered: f64 = path.iter().map(|&id| self.price[id as usize]).sum();
        if offered >= shares.iter().map(price).sum::<f64>() * (1.0 - LEAST_GAIN) {
            return shares.len();
        }
        for &id in path {
            if shares.iter().all(|share| share.0 != id) {
                shares.push((id, 0.0));
            }
        }
        let change = |&(id, share): &Share| f64::from(path.contains(&id)) - share;
        let changes: Vec<f64> = shares.iter().map(change).collect();
        // The total price is convex in the part that moves, so its slope has one zero.
        let slope = |part: f64| -> f64 {
            let each = shares.iter().zip(&changes);
            each.map(|(&(id, _), by)| by * self.price_with(id as usize, part * by * demand.bytes))
                .sum()
        };
        let part = where_it_turns(slope);
        for ((id, share), change) in shares.iter_mut().zip(&changes) {
            let id = *id as usize;
            *share += part * change;
            self.busy[id] += part * change * demand.bytes / self.capacity[id];
            self.price[id] = self.price_with(id, 0.0);
        }
        shares.retain(|share| share.1 > 0.0);
        let seconds: f64 = path.iter().map(|&id| latency[id as usize]).sum();
        demand.split.latency += part * (seconds - demand.split.latency).max(0.0);
        changes.len() * HALVINGS / 2
    }
}

/// The share from 0 to 1 at which a rising slope passes zero, or 1 if it never does.
fn where_it_turns(slope: impl Fn(f64) -> f64) -> f64 {
    if slope(1.0) <= 0.0 {
        return 1.0;
    }
    let (mut falling, mut rising) = (0.0, 1.0);
    for _ in 0..HALVINGS {
        let middle = f64::midpoint(falling, rising);
        if slope(middle) > 0.0 {
            rising = middle;
        } else {
            falling = middle;
        }
    }
    falling
}
