//! A directed graph of GPUs and switches, and the textbook searches on it.

mod components;
mod max_flow;
mod shortest_paths;

use crate::ragged::Ragged;
pub use components::components;
pub use max_flow::MaxFlow;
pub use shortest_paths::Dijkstra;

const MAX_CHANNELS: u32 = 8;

/// A directed edge. Several arcs may stand for one link, which lets a caller forbid some paths over
/// that link.
#[derive(Clone, Copy, Debug)]
pub struct Arc {
    pub src: u32,
    pub dst: u32,
    pub link: u32,
}

pub struct Network {
    /// The number of GPUs, which are the first nodes. They can store and copy data. The other nodes
    /// are switches, which only forward.
    pub gpus: usize,
    pub nodes: usize,
    pub arcs: Vec<Arc>,
    /// By node: the arcs that leave it.
    pub leaving: Ragged<u32>,
    /// By link, in bytes per second.
    pub bandwidth: Vec<f64>,
    /// By link, in seconds.
    pub latency: Vec<f64>,
    /// By link: the highest rate that is planned for one send.
    pub channel: Vec<f64>,
}

impl Network {
    pub fn new(
        gpus: usize,
        nodes: usize,
        arcs: Vec<Arc>,
        bandwidth: Vec<f64>,
        latency: Vec<f64>,
    ) -> Self {
        let leaving = Ragged::grouped(nodes, (0..).zip(&arcs).map(|(id, arc)| (arc.src, id)));
        Self { gpus, nodes, arcs, leaving, channel: bandwidth.clone(), bandwidth, latency }
    }

    /// Splits the links around each connected group of switches into channels of equal bandwidth.
    ///
    /// Sends of unequal rates cannot fill a port together, because fair sharing evens out their
    /// rates. Sends that each take one channel can fill it, and fair sharing gives each at least
    /// its channel.
    pub fn split_into_channels(mut self) -> Self {
        let inner = self.arcs.iter().filter(|arc| !self.is_gpu(arc.src.min(arc.dst)));
        let group = components(self.nodes, inner.map(|arc| (arc.src, arc.dst)));
        let switched = self.arcs.iter().filter(|arc| !self.is_gpu(arc.src.max(arc.dst)));
        let links = switched.map(|arc| (group[arc.src.max(arc.dst) as usize], arc.link));
        for links in Ragged::grouped(self.nodes, links).rows() {
            let rates: Vec<f64> = links.iter().map(|&link| self.bandwidth[link as usize]).collect();
            let width = channel_width(&rates);
            links.iter().for_each(|&link| self.channel[link as usize] = width);
        }
        self
    }

    pub fn is_gpu(&self, node: u32) -> bool {
        (node as usize) < self.gpus
    }

    /// Returns the node that an arc leads to.
    pub fn head(&self, arc: u32) -> u32 {
        self.arcs[arc as usize].dst
    }
}

/// Divides the slowest rate by a small whole number, chosen so that whole channels leave the least
/// of any rate unused. Of two equally good widths, the one with fewer channels wins.
fn channel_width(rates: &[f64]) -> f64 {
    let slowest = rates.iter().copied().fold(f64::INFINITY, f64::min);
    let loss = |channels: u32| {
        let width = slowest / f64::from(channels);
        let unused = rates.iter().map(|rate| 1.0 - (rate / width + 1e-9).floor() * width / rate);
        unused.fold(0.0, f64::max) + 0.005 * f64::from(channels)
    };
    let channels = (1..=MAX_CHANNELS).min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
    slowest / f64::from(channels.unwrap_or(1))
}
