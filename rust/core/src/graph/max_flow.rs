//! Maximum flows and minimum cuts.

use super::Network;
use crate::ragged::Ragged;

/// Dinic's maximum flow, with buffers that are reused from one sink to the next.
///
/// Each arc becomes two consecutive edges of the residual graph: the arc itself, and its reverse.
pub struct MaxFlow<'a> {
    network: &'a Network,
    /// By node: the edges that leave it.
    leaving: Ragged<u32>,
    /// By edge: the node that it leads to.
    head: Vec<u32>,
    /// By edge: the capacity that is left.
    residual: Vec<f64>,
    /// By node: its distance to the sink in the residual graph.
    level: Vec<u32>,
    /// By node: the first of its edges that is not yet blocked in this phase.
    next_edge: Vec<usize>,
    /// Any smaller amount of flow is a rounding error.
    epsilon: f64,
}

const UNREACHED: u32 = u32::MAX;

fn reverse(edge: usize) -> usize {
    edge ^ 1
}

impl<'a> MaxFlow<'a> {
    pub fn new(network: &'a Network) -> Self {
        let head: Vec<u32> = network.arcs.iter().flat_map(|arc| [arc.dst, arc.src]).collect();
        let tails = (0..head.len()).map(|edge| (head[reverse(edge)], edge as u32));
        let leaving = Ragged::grouped(network.nodes, tails);
        let level = vec![UNREACHED; network.nodes];
        let next_edge = vec![0; network.nodes];
        Self { network, leaving, head, residual: Vec::new(), level, next_edge, epsilon: 0.0 }
    }

    /// Sends as much of each node's `supply` to the sink as the links can carry in `time`. Returns,
    /// for each node, whether it is on the source's side of the minimum cut.
    pub fn source_side(&mut self, supply: &[f64], sink: u32, time: f64) -> Vec<bool> {
        let rates = self.network.arcs.iter().map(|arc| self.network.bandwidth[arc.link as usize]);
        self.residual = rates.flat_map(|rate| [rate * time, 0.0]).collect();
        self.epsilon = 1e-14 * supply.iter().sum::<f64>();
        let mut supply_left = supply.to_vec();
        loop {
            let reached = self.set_levels_from(sink);
            let mut moved = false;
            for node in reached.into_iter().map(|node| node as usize) {
                if supply_left[node] > self.epsilon {
                    let pushed = self.push(node, supply_left[node]);
                    supply_left[node] -= pushed;
                    moved |= pushed > 0.0;
                }
            }
            if !moved {
                return self.level.iter().map(|&level| level == UNREACHED).collect();
            }
        }
    }

    /// Starts a phase with a breadth-first search, and returns the nodes that can reach the sink.
    fn set_levels_from(&mut self, sink: u32) -> Vec<u32> {
        self.level.fill(UNREACHED);
        self.next_edge.fill(0);
        self.level[sink as usize] = 0;
        let mut reached = vec![sink];
        let mut next_to_visit = 0;
        while let Some(&node) = reached.get(next_to_visit) {
            next_to_visit += 1;
            for &edge in &self.leaving[node as usize] {
                let neighbour = self.head[edge as usize];
                if self.level[neighbour as usize] == UNREACHED
                    && self.residual[reverse(edge as usize)] > self.epsilon
                {
                    self.level[neighbour as usize] = self.level[node as usize] + 1;
                    reached.push(neighbour);
                }
            }
        }
        reached
    }

    /// Pushes up to `limit` from a node toward the sink, and returns how much arrived.
    fn push(&mut self, node: usize, limit: f64) -> f64 {
        if self.level[node] == 0 {
            return limit;
        }
        let mut pushed = 0.0;
        while let Some(&edge) = self.leaving[node].get(self.next_edge[node]) {
            let edge = edge as usize;
            let next = self.head[edge] as usize;
            if self.level[next] < self.level[node] && self.residual[edge] > self.epsilon {
                let pushed_on_edge = self.push(next, self.residual[edge].min(limit - pushed));
                self.residual[edge] -= pushed_on_edge;
                self.residual[reverse(edge)] += pushed_on_edge;
                pushed += pushed_on_edge;
                if limit - pushed <= self.epsilon {
                    break;
                }
            }
            self.next_edge[node] += 1;
        }
        pushed
    }
}
