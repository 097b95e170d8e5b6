//! Follows each request through a deployment that batches continuously.
//!
//! A *pool* is a set of identical replicas. A *replica* holds one copy of the model and runs one
//! step at a time. Each of its *workers* computes attention for its own requests from its own KV
//! cache. A replica has one worker under tensor parallelism, and one for each GPU under
//! data-parallel attention.
//!
//! This module knows nothing about models or networks. The caller states what each request asks of
//! a pool, and what a step costs. A step's time depends only on which requests are in it, so a run
//! of identical steps is one event, and the work grows with the number of requests and not with
//! their tokens.

mod replica;
mod scheduler;
mod steps;
mod worker;

pub use scheduler::serve;
pub use steps::{Batch, Curve, ReplicaCosts, StepCosts, StepTime};

/// A request's index in order of arrival.
type RequestId = u32;

/// The requests to serve. Each column is by request.
pub struct Requests {
    /// The arrival times, in ascending order. A closed loop ignores them.
    pub arrival: Vec<f64>,
    /// The seconds from a request's arrival until a replica sees it.
    pub intake: Vec<f64>,
    /// The number of decoding steps that follow the first token.
    pub steps: Vec<u32>,
    /// In a closed loop: the number of clients. Each sends a request as soon as its last one has
    /// finished.
    pub clients: Option<usize>,
}

/// What each request asks of a worker of one pool. Each column is by request, and bytes are those
/// on one GPU.
pub struct RequestDemands {
    pub prompt_tokens: Vec<u32>,
    /// The seconds of attention over the whole prompt.
    pub prompt_attention: Vec<f64>,
    /// The seconds of attention in each decoding step.
    pub step_attention: Vec<f64>,
    /// The size of the prompt's KV cache.
    pub prompt_bytes: Vec<u64>,
    /// The bytes that each decoding step adds to the KV cache.
    pub step_bytes: Vec<u64>,
}

/// How a worker fills its steps.
pub struct Policy {
    /// The most tokens in one step.
    pub step_tokens: u32,
    /// The most requests that are admitted at once.
    pub max_batch: u32,
    /// The size of a worker's KV cache. Every request must fit in it on its own.
    pub cache_bytes: u64,
    /// The tokens that a decoding request puts into a step, which is more than one under
    /// speculative decoding.
    pub decode_tokens: u32,
    /// Whether a worker decodes in the steps in which it also works on prompts.
    pub mixes_prompts: bool,
    /// The share of its requests' future growth that a worker keeps free in its cache when it
    /// admits another request.
    pub reserved_share: f64,
}

pub struct Pool {
    pub demands: RequestDemands,
    pub policy: Policy,
    pub costs: StepCosts,
    pub replicas: Vec<ReplicaCosts>,
}

/// What a pool did, summed over its replicas.
#[derive(Default, Clone, Copy)]
pub struct PoolUsage {
    pub time: StepTime,
    /// The most that any worker's cache held.
    pub peak_bytes: u64,
    pub preemptions: u64,
}

/// By request: the times of its life, and the replica that decoded it.
pub struct ServingOutcome {
    pub arrival: Vec<f64>,
    pub first_token: Vec<f64>,
    pub finish: Vec<f64>,
    pub replica: Vec<u32>,
    /// The usage of the decoding pool, followed by that of the prefill pool if there is one.
    pub usage: Vec<PoolUsage>,
}
