//! Fast schedule synthesis.
//!
//! Data is cut into chunks. A send takes one chunk over one hop: from a GPU, through switches that
//! neither store nor copy, to a GPU. There are two greedy planners. `flood` picks each send as
//! links fall idle. `trees` routes all the chunks first, and `listing` then orders the sends.
//! `queues` prunes the plan of either one, and turns its times into dependencies for the engine.
//! `packing` is separate: it plans trees for pipelined data, whose sends need no order.
//!
//! ```
//! use railsim_core::graph::{Arc, Network};
//! use railsim_core::ragged::Ragged;
//! use railsim_core::synthesis::{Chunks, GreedyParams, Strategy, synthesize};
//!
//! // A broadcast in two chunks along a line of three GPUs.
//! let arcs = vec![Arc { src: 0, dst: 1, link: 0 }, Arc { src: 1, dst: 2, link: 1 }];
//! let network = Network::new(3, 3, arcs, vec![1.0; 2], vec![0.0; 2]);
//! let wanted = Ragged::new(vec![1, 2, 1, 2], vec![0, 2, 4]).unwrap();
//! let chunks = Chunks { origin: vec![0; 2], size: vec![1.0; 2], turn: vec![0.0, 0.5], wanted };
//! let params = GreedyParams::default();
//! let plan = synthesize(&network, &chunks, Strategy::Flood, &params, &mut || true);
//! assert_eq!(plan.unwrap().time, 3.0);
//! ```

mod clock;
mod depths;
mod flood;
mod hops;
mod listing;
pub mod packing;
mod queues;
mod trees;

use thiserror::Error;

use crate::colour::mix;
use crate::graph::Network;
use crate::ragged::Ragged;
use crate::traffic::KeepGoing;
pub use hops::SendHops;
pub use queues::SendPlan;

/// The pieces of data to move. Each column is by chunk.
pub struct Chunks {
    /// The GPU that holds the chunk at the start.
    pub origin: Vec<u32>,
    pub size: Vec<f64>,
    /// How far through its shard each chunk lies, from 0 to 1.
    pub turn: Vec<f64>,
    /// The GPUs that must get each chunk.
    pub wanted: Ragged<u32>,
}

/// A send whose hop has been chosen. In a list, it must come after the send that brings its chunk.
#[derive(Clone, Copy)]
pub struct RoutedSend {
    pub chunk: u32,
    pub hop: u32,
    pub not_before: f64,
}

pub enum Strategy {
    /// For chunks that every rank wants.
    Flood,
    /// For any chunks. Each chunk is routed `passes` times.
    Trees { passes: usize },
    /// Only orders the sends that a solver has chosen.
    Given { hops: SendHops, sends: Vec<RoutedSend> },
}

/// The planners' settings. No single choice of them is best for all graphs and sizes.
pub struct GreedyParams {
    pub seed: u64,
    /// A send waits until this share of its hop's rate is free.
    pub min_share: f64,
    /// For `flood`: whether a chunk's rarity is judged first among the receiver's neighbours.
    pub local_rarity: bool,
    /// For `trees`: how much a quick path counts against an even load.
    pub latency_weight: f64,
    /// For `listing`: at 1 the chunks of a shard go in order, and at 0 the chunk with the longest
    /// way to go is first.
    pub shard_order_weight: f64,
}

impl Default for GreedyParams {
    fn default() -> Self {
        Self {
            seed: 0,
            min_share: 0.5,
            local_rarity: true,
            latency_weight: 1.0,
            shard_order_weight: 0.0,
        }
    }
}

#[derive(Debug, Error, PartialEq)]
pub enum SynthesisError {
    #[error("no route from node {src} to node {dst}")]
    NoRoute { src: u32, dst: u32 },
    #[error("stopped")]
    Stopped,
}

/// Plans the sends that bring every chunk to the GPUs that want it.
pub fn synthesize(
    network: &Network,
    chunks: &Chunks,
    strategy: Strategy,
    params: &GreedyParams,
    keep_going: KeepGoing,
) -> Result<SendPlan, SynthesisError> {
    let (hops, routed) = match strategy {
        Strategy::Flood => {
            let hops = SendHops::between_neighbours(network, params.seed, keep_going)?;
            let sends = flood::flood(network, &hops, chunks, params, keep_going)?;
            return queues::plan(network, hops, chunks, &sends);
        }
        Strategy::Trees { passes } => trees::route(network, chunks, passes, params, keep_going)?,
        Strategy::Given { hops, sends } => (hops, sends),
    };
    let sends = listing::order(network, &hops, chunks, &routed, params, keep_going)?;
    queues::plan(network, hops, chunks, &sends)
}

/// A small pseudo-random generator that gives the same numbers on every machine.
struct Random {
    state: u64,
}

impl Random {
    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_add(1);
        mix(self.state, 0x5eed)
    }

    fn seeded(seed: u64) -> Self {
        Self { state: mix(seed, 1) }
    }

    /// Returns a uniform number from 0 up to 1.
    fn share(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// A set of small numbers that is quick to fill and to empty.
struct DirtySet {
    marked: Vec<bool>,
    list: Vec<u32>,
}

impl DirtySet {
    fn new(count: usize) -> Self {
        Self { marked: vec![false; count], list: Vec::new() }
    }

    fn mark(&mut self, number: u32) {
        if !std::mem::replace(&mut self.marked[number as usize], true) {
            self.list.push(number);
        }
    }

    fn take(&mut self) -> Vec<u32> {
        self.list.iter().for_each(|&number| self.marked[number as usize] = false);
        std::mem::take(&mut self.list)
    }
}

fn check_interrupt(keep_going: KeepGoing) -> Result<(), SynthesisError> {
    keep_going().then_some(()).ok_or(SynthesisError::Stopped)
}
