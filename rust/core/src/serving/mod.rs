//! Follows each request through a deployment that batches continuously.
//!
//! A *pool* is a set of like replicas. A *replica* holds one copy of the model and runs one step at
//! a time. Its *workers* each attend to their own requests from their own KV cache: there is one
//! under tensor parallelism, and one for each GPU under data-parallel attention.
//!
//! This module knows no model and no network. The caller states what each request asks of a pool,
//! and what a step costs. A step's time depends only on which requests are in it, so a run of like
//! steps is one event, and the work grows with the requests and not with their tokens.

mod replica;
mod scheduler;
mod steps;
mod worker;

pub use scheduler::serve;
pub use steps::{Batch, Curve, ReplicaCosts, StepCosts, StepTime};

/// A request, by its place in order of arrival.
type RequestId = u32;

pub struct Requests {
    /// In rising order. A closed loop ignores it.
    pub arrival: Vec<f64>,
    /// The seconds from its arrival until a replica sees it.
    pub intake: Vec<f64>,
    /// The steps of decoding that follow its first token.
    pub steps: Vec<u32>,
    /// In a closed loop, the clients that each send a request once their last has finished.
    pub clients: Option<usize>,
}

/// What each request asks of a worker of one pool. Bytes are those on one GPU.
pub struct Demands {
    pub prompt_tokens: Vec<u32>,
    /// The seconds of attention over its whole prompt.
    pub prompt_attention: Vec<f64>,
    /// The seconds of attention in each of its steps of decoding.
    pub step_attention: Vec<f64>,
    pub prompt_bytes: Vec<u64>,
    /// What each step of decoding adds to its cache.
    pub step_bytes: Vec<u64>,
}

/// How a worker fills its steps.
pub struct Policy {
    pub step_tokens: u32,
    pub max_batch: u32,
    /// Every request must fit in it alone.
    pub cache_bytes: u64,
    /// The tokens that a decoding request puts into a step: more than one under speculation.
    pub decode_tokens: u32,
    /// Whether a worker decodes in the steps in which it also works on prompts.
    pub mixes_prompts: bool,
    /// The share of its requests' future growth that a worker keeps free when it admits another.
    pub reserved_share: f64,
}

pub struct Pool {
    pub demands: Demands,
    pub policy: Policy,
    pub costs: StepCosts,
    pub replicas: Vec<ReplicaCosts>,
}

/// What a pool did, summed over its replicas.
#[derive(Default, Clone, Copy)]
pub struct Usage {
    pub time: StepTime,
    /// The most that any worker's cache held.
    pub peak_bytes: u64,
    pub preemptions: u64,
}

/// The moments of each request's life, and the replica that decoded it.
pub struct Outcome {
    pub arrival: Vec<f64>,
    pub first_token: Vec<f64>,
    pub finish: Vec<f64>,
    pub replica: Vec<u32>,
    /// Of the pool that decodes, and then of any that prefills for it.
    pub usage: Vec<Usage>,
}
