//! Dijkstra's search, with buffers that are reused from one search to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Network;
use crate::float_key::FloatKey;

const NONE: u32 = u32::MAX;

/// A search that the caller drives: `start` it, then take each `nearest` node and `expand` it.
pub struct Dijkstra<'a> {
    network: &'a Network,
    pub distance: Vec<f64>,
    /// By node: the arc by which the shortest path arrives, or `NONE` for a start.
    last_arc: Vec<u32>,
    /// The nodes whose distances the next search must reset.
    seen: Vec<u32>,
    queue: BinaryHeap<Reverse<(FloatKey, u32)>>,
}

impl<'a> Dijkstra<'a> {
    pub fn new(network: &'a Network) -> Self {
        let distance = vec![f64::INFINITY; network.nodes];
        let last_arc = vec![NONE; network.nodes];
        Self { network, distance, last_arc, seen: Vec::new(), queue: BinaryHeap::new() }
    }

    /// Starts a new search from some nodes, each with an initial distance. No path will lead into
    /// any of these nodes.
    pub fn start(&mut self, starts: impl IntoIterator<Item = (u32, f64)>) {
        self.seen.drain(..).for_each(|node| self.distance[node as usize] = f64::INFINITY);
        self.queue.clear();
        starts.into_iter().for_each(|(node, distance)| self.reach(node, distance, NONE));
    }

    /// Returns the nearest node that has not been returned yet.
    pub fn nearest(&mut self) -> Option<u32> {
        std::iter::from_fn(|| self.queue.pop())
            .find(|&Reverse((key, node))| key == FloatKey::new(self.distance[node as usize]))
            .map(|Reverse((_, node))| node)
    }

    /// Relaxes the arcs that leave a node. `cost` gives the length of a link.
    pub fn expand(&mut self, node: u32, cost: impl Fn(usize) -> f64) {
        let network = self.network;
        let here = self.distance[node as usize];
        for &id in &network.leaving[node as usize] {
            let arc = network.arcs[id as usize];
            let offered = here + cost(arc.link as usize);
            let known = self.distance[arc.dst as usize];
            if offered < known && (known.is_infinite() || self.last_arc(arc.dst).is_some()) {
                self.reach(arc.dst, offered, id);
            }
        }
    }

    pub fn last_arc(&self, node: u32) -> Option<u32> {
        Some(self.last_arc[node as usize]).filter(|&arc| arc != NONE)
    }

    /// Appends the arcs that lead from a start to `node`.
    pub fn trace(&self, mut node: u32, arcs: &mut Vec<u32>) {
        let first = arcs.len();
        while let Some(arc) = self.last_arc(node) {
            arcs.push(arc);
            node = self.network.arcs[arc as usize].src;
        }
        arcs[first..].reverse();
    }

    fn reach(&mut self, node: u32, distance: f64, arc: u32) {
        if self.distance[node as usize].is_infinite() {
            self.seen.push(node);
        }
        self.distance[node as usize] = distance;
        self.last_arc[node as usize] = arc;
        self.queue.push(Reverse((FloatKey::new(distance), node)));
    }
}
