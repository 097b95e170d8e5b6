//! Gives each chunk a path or a tree, so that the busiest link has as little to do as possible.
//!
//! If load_e is the time for which link e is busy, the routes minimize the soft maximum ln(Σ
//! exp(sharpness × load_e)) / sharpness, plus `latency_weight` times the mean time that a chunk is
//! under way. Each pass takes every chunk off the links and routes it again, under a sharper
//! maximum.

use super::{
    Chunks, GreedyParams, Network, Random, RoutedSend, SendHops, SynthesisError, check_interrupt,
};
use crate::graph::Dijkstra;
use crate::traffic::KeepGoing;

/// The sharpness in the first and in the last pass, in units of one over the busiest link's load.
const FIRST_SHARPNESS: f64 = 4.0;
const LAST_SHARPNESS: f64 = 150.0;
const MAX_EXPONENT: f64 = 200.0;

pub fn route(
    network: &Network,
    chunks: &Chunks,
    passes: usize,
    params: &GreedyParams,
    keep_going: KeepGoing,
) -> Result<(SendHops, Vec<RoutedSend>), SynthesisError> {
    let mut balancer = Balancer::new(network, chunks, params.latency_weight);
    let mut random = Random::seeded(params.seed);
    let mut order: Vec<usize> = (0..chunks.origin.len()).collect();
    let mut trees = vec![Vec::new(); order.len()];
    for pass in 0..passes {
        let progress = pass as f64 / (passes - 1).max(1) as f64;
        balancer.sharpen(FIRST_SHARPNESS * (LAST_SHARPNESS / FIRST_SHARPNESS).powf(progress));
        order.sort_by_cached_key(|_| random.next());
        for &chunk in &order {
            check_interrupt(keep_going)?;
            balancer.carry(&trees[chunk], -chunks.size[chunk]);
            balancer.grow(chunk, &mut trees[chunk])?;
        }
    }
    let mut hops = SendHops::default();
    let mut sends = Vec::new();
    for (chunk, tree) in (0..).zip(&trees) {
        for path in tree.split_inclusive(|&arc| network.is_gpu(network.head(arc))) {
            sends.push(RoutedSend { chunk, hop: hops.number(network, path), not_before: 0.0 });
        }
    }
    Ok((hops, sends))
}

struct Balancer<'a> {
    network: &'a Network,
    chunks: &'a Chunks,
    search: Dijkstra<'a>,
    /// The size of the largest chunk.
    largest: f64,
    /// The cost of one second under way, relative to one second of the busiest link.
    latency_weight: f64,
    sharpness: f64,
    /// The soft maximum when the pass began.
    soft_maximum: f64,
    /// By link: the seconds for which it is busy.
    load: Vec<f64>,
    /// By link: what one more byte adds to the soft maximum.
    price: Vec<f64>,
    /// By node: whether it still waits for the current chunk.
    awaited: Vec<bool>,
}

impl<'a> Balancer<'a> {
    fn new(network: &'a Network, chunks: &'a Chunks, latency_weight: f64) -> Self {
        Self {
            network,
            chunks,
            search: Dijkstra::new(network),
            largest: chunks.size.iter().copied().fold(0.0, f64::max),
            latency_weight: latency_weight / chunks.wanted.values().len() as f64,
            sharpness: 0.0,
            soft_maximum: 0.0,
            load: vec![0.0; network.bandwidth.len()],
            price: vec![0.0; network.bandwidth.len()],
            awaited: vec![false; network.nodes],
        }
    }

    fn sharpen(&mut self, sharpness: f64) {
        let mut busiest = self.load.iter().copied().fold(0.0, f64::max);
        if busiest == 0.0 {
            // Nothing is routed yet, so assume that each delivery takes two links and that the load
            // is even.
            let deliveries = self.chunks.wanted.values().len() as f64;
            busiest = 2.0 * deliveries * self.largest / self.network.bandwidth.iter().sum::<f64>();
        }
        self.sharpness = sharpness / busiest;
        let terms = self.load.iter().map(|load| (self.sharpness * (load - busiest)).exp());
        self.soft_maximum = busiest + terms.sum::<f64>().max(1.0).ln() / self.sharpness;
        (0..self.load.len()).for_each(|link| self.reprice(link));
    }

    fn reprice(&mut self, link: usize) {
        let exponent = |time: f64| (self.sharpness * time).min(MAX_EXPONENT);
        let step = exponent(self.largest / self.network.bandwidth[link]).exp_m1();
        let weight = exponent(self.load[link] - self.soft_maximum).exp();
        self.price[link] = weight * step / (self.sharpness * self.largest);
    }

    /// Adds bytes to the links of some arcs. Negative bytes take a chunk off them.
    fn carry(&mut self, arcs: &[u32], bytes: f64) {
        for &arc in arcs {
            let link = self.network.arcs[arc as usize].link as usize;
            self.load[link] += bytes / self.network.bandwidth[link];
            self.reprice(link);
        }
    }

    /// Grows a chunk's tree. It joins the cheapest GPU that still waits for the chunk to those that
    /// have it, until no such GPU is left.
    fn grow(&mut self, chunk: usize, tree: &mut Vec<u32>) -> Result<(), SynthesisError> {
        let network = self.network;
        let size = self.chunks.size[chunk];
        let origin = self.chunks.origin[chunk];
        let wanted = &self.chunks.wanted[chunk];
        let time = |link: usize| network.latency[link] + size / network.bandwidth[link];
        wanted.iter().for_each(|&gpu| self.awaited[gpu as usize] = true);
        let mut holders = vec![(origin, 0.0)];
        tree.clear();
        for &gpu in wanted {
            while self.awaited[gpu as usize] {
                self.search.start(holders.iter().copied());
                let found = loop {
                    let node = self
                        .search
                        .nearest()
                        .ok_or(SynthesisError::NoRoute { src: origin, dst: gpu })?;
                    if std::mem::take(&mut self.awaited[node as usize]) {
                        break node;
                    }
                    let price = &self.price;
                    let latency_weight = self.latency_weight;
                    self.search
                        .expand(node, |link| size * price[link] + latency_weight * time(link));
                };
                let first = tree.len();
                self.search.trace(found, tree);
                let fork = network.arcs[tree[first] as usize].src;
                let mut delay = self.search.distance[fork as usize];
                for arc in tree[first..].iter().map(|&arc| network.arcs[arc as usize]) {
                    delay += self.latency_weight * time(arc.link as usize);
                    holders.extend(network.is_gpu(arc.dst).then_some((arc.dst, delay)));
                }
                self.carry(&tree[first..], size);
            }
        }
        Ok(())
    }
}
