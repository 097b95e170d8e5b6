//! A lower bound for data that goes from one rank to one other, where cuts can be far too loose.
//!
//! Give each link any length. A byte travels at least the distance between its sender and its
//! receiver, and in time T the links can supply T × Σ bandwidth × length of travel. So T ≥ Σ bytes
//! × distance / Σ bandwidth × length. The best lengths solve the dual of the multi-commodity flow
//! problem, and a cut is the special case of lengths 0 and 1. The method of multiplicative weights
//! approaches the best lengths (Garg and Könemann).

use crate::graph::{Dijkstra, Network};

/// Shortest paths change abruptly with the lengths, and a moving average of the lengths is
/// steadier. So the last of every this many rounds tries the average.
const ROUNDS_PER_AVERAGE: usize = 8;

/// A traffic matrix: `bytes[src × ranks.len() + dst]` go from `ranks[src]` to `ranks[dst]`.
pub struct PairBytes<'a> {
    pub ranks: &'a [u32],
    pub bytes: &'a [f64],
}

/// Returns the lower bound, in seconds, that these link lengths prove.
pub fn bound_from_lengths(network: &Network, demand: &PairBytes, length: &[f64]) -> f64 {
    route_on_shortest_paths(network, demand, length).bound
}

/// Searches for link lengths that prove a high bound, starting from equal lengths.
pub fn find_lengths(network: &Network, demand: &PairBytes, rounds: usize) -> Vec<f64> {
    let mut length = vec![1.0; network.bandwidth.len()];
    let mut average = vec![0.0; length.len()];
    let mut best_length = length.clone();
    let mut best_bound = 0.0;
    for round in 0..rounds {
        let tries_average = (round + 1).is_multiple_of(ROUNDS_PER_AVERAGE);
        let tried = if tries_average { &average } else { &length };
        let LengthTrial { bound, busy } = route_on_shortest_paths(network, demand, tried);
        if bound > best_bound {
            best_bound = bound;
            best_length = tried.clone();
        }
        let busiest = busy.iter().copied().fold(0.0, f64::max);
        if !bound.is_finite() || busiest <= best_bound * (1.0 + 1e-9) {
            break;
        }
        if !tries_average {
            let step = 0.7 * 0.03f64.powf(round as f64 / rounds as f64);
            let raise = |busy: f64| (step * (busy / best_bound - 1.0).min(3.0)).exp();
            length.iter_mut().zip(busy).for_each(|(length, busy)| *length *= raise(busy));
            let longest = length.iter().copied().fold(0.0, f64::max);
            length.iter_mut().for_each(|length| *length = (*length / longest).max(1e-12));
            for (average, length) in average.iter_mut().zip(&length) {
                *average += 0.15 * (length - *average);
            }
        }
    }
    best_length
}

/// What one choice of link lengths gives.
struct LengthTrial {
    /// The lower bound that the lengths prove, in seconds.
    bound: f64,
    /// By link: the seconds for which it is busy if all bytes take the shortest paths.
    busy: Vec<f64>,
}

fn route_on_shortest_paths(network: &Network, demand: &PairBytes, length: &[f64]) -> LengthTrial {
    let mut search = Dijkstra::new(network);
    let mut order = Vec::new();
    let mut needed = 0.0;
    let mut busy = vec![0.0; length.len()];
    let mut through = vec![0.0; network.nodes];
    for (&src, row) in demand.ranks.iter().zip(demand.bytes.chunks(demand.ranks.len())) {
        search.start([(src, 0.0)]);
        while let Some(node) = search.nearest() {
            search.expand(node, |link| length[link]);
            order.push(node);
        }
        through.fill(0.0);
        for (&dst, &bytes) in demand.ranks.iter().zip(row).filter(|(_, bytes)| **bytes > 0.0) {
            needed += bytes * search.distance[dst as usize];
            through[dst as usize] = bytes;
        }
        for arc in order.drain(..).rev().filter_map(|node| search.last_arc(node)) {
            let arc = network.arcs[arc as usize];
            let bytes = through[arc.dst as usize];
            through[arc.src as usize] += bytes;
            busy[arc.link as usize] += bytes / network.bandwidth[arc.link as usize];
        }
    }
    let links = network.bandwidth.iter().zip(length);
    let supplied: f64 = links.map(|(bandwidth, length)| bandwidth * length).sum();
    LengthTrial { bound: needed / supplied, busy }
}
