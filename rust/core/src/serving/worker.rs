//! One worker's queue, batch and KV cache.
//!
//! Requests are admitted first come, first served, while the cache has room. Each step decodes the
//! running requests, and fills the rest of its tokens with chunks of prompts. If the cache would
//! overflow, the youngest request is preempted: it loses its cache, and recomputes it later.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::{Batch, Pool, PoolUsage, RequestId};

const NOT_DECODING: u64 = u64::MAX;

/// How far each request of a pool has come.
pub struct Progress<'a> {
    pub pool: &'a Pool,
    pub usage: PoolUsage,
    /// By request: the decoding steps that it takes in this pool.
    steps: &'a [u32],
    /// By request: the steps that it took before it was last preempted.
    steps_done: Vec<u32>,
    /// By request, while it decodes: its worker's `clock` when it will have finished.
    last_step: Vec<u64>,
}

impl<'a> Progress<'a> {
    pub fn new(pool: &'a Pool, steps: &'a [u32]) -> Self {
        let steps_done = vec![0; steps.len()];
        let last_step = vec![NOT_DECODING; steps.len()];
        Self { pool, usage: PoolUsage::default(), steps, steps_done, last_step }
    }

    /// Returns the bytes that a request holds after this many decoding steps.
    fn bytes_after(&self, request: RequestId, steps: u32) -> u64 {
        let demands = &self.pool.demands;
        let request = request as usize;
        demands.prompt_bytes[request] + u64::from(steps) * demands.step_bytes[request]
    }

    fn needs(&self, request: RequestId) -> CacheNeeds {
        let bytes = self.bytes_after(request, self.steps_done[request as usize]);
        CacheNeeds {
            bytes,
            future_bytes: self.bytes_after(request, self.steps[request as usize]) - bytes,
        }
    }

    /// Returns the prompt to prefill. After a preemption, it includes the tokens that had been
    /// decoded.
    fn prompt_of(&self, request: RequestId) -> Prompt {
        let demands = &self.pool.demands;
        let index = request as usize;
        let tokens = demands.prompt_tokens[index];
        Prompt {
            request,
            tokens_left: tokens + self.steps_done[index] * self.pool.policy.decode_tokens,
            attention_per_token: demands.prompt_attention[index] / f64::from(tokens),
        }
    }
}

/// The cache that a request needs.
struct CacheNeeds {
    /// The bytes that it holds as soon as it is admitted.
    bytes: u64,
    /// The bytes by which it will then grow.
    future_bytes: u64,
}

/// A prompt that has been admitted, but is not yet wholly in the cache.
struct Prompt {
    request: RequestId,
    tokens_left: u32,
    attention_per_token: f64,
}

#[derive(Default)]
pub struct Worker {
    /// The requests that have not been admitted yet.
    pub waiting: VecDeque<RequestId>,
    /// The requests that may decode from the next step on.
    pub ready: Vec<RequestId>,
    /// The time at which its NICs will have sent all the caches that it has prefilled.
    pub sending_until: f64,
    prompt: Option<Prompt>,
    /// The prompts that the step under way completes.
    completing: Vec<RequestId>,
    /// Whether the step under way decodes.
    is_decoding: bool,
    /// The number of steps in which it has decoded so far.
    clock: u64,
    /// The decoding requests, by their last step. It may hold stale entries.
    by_last_step: BinaryHeap<Reverse<(u64, RequestId)>>,
    /// The decoding requests, from oldest to youngest. It may hold stale entries.
    by_age: Vec<RequestId>,
    admitted: u32,
    decoding: u32,
    /// The seconds of attention that the decoding requests need in one step.
    attention: f64,
    /// The bytes by which the decoding requests grow in one step.
    growth: u64,
    held_bytes: u64,
    /// The bytes by which the admitted requests have yet to grow.
    promised_bytes: u64,
}

impl Worker {
    /// Takes the next waiting request into the cache, if there is room.
    pub fn admit(&mut self, progress: &mut Progress) -> Option<RequestId> {
        let policy = &progress.pool.policy;
        let CacheNeeds { bytes, future_bytes } = progress.needs(*self.waiting.front()?);
        let reserved = (self.promised_bytes + future_bytes) as f64 * policy.reserved_share;
        let needed = self.held_bytes + bytes + self.growth.max(reserved as u64);
        if self.admitted == policy.max_batch || needed > policy.cache_bytes {
            return None;
        }
        self.admitted += 1;
        self.promised_bytes += future_bytes;
        self.hold(bytes, progress);
        self.waiting.pop_front()
    }

    /// Frees the cache of a request that has no steps left to take here.
    pub fn release(&mut self, request: RequestId, progress: &Progress) {
        self.admitted -= 1;
        self.held_bytes -= progress.bytes_after(request, progress.steps[request as usize]);
    }

    /// Forms the next batch. Returns it with the number of steps for which it can stay the same.
    pub fn plan(&mut self, takes_prompts: bool, progress: &mut Progress) -> (Batch, u64) {
        let policy = &progress.pool.policy;
        for index in 0..self.ready.len() {
            self.start_decoding(self.ready[index], progress);
        }
        self.ready.clear();
        let mut has_preempted = false;
        while self.held_bytes + self.growth > policy.cache_bytes {
            self.preempt_youngest(progress);
            has_preempted = true;
        }
        let decode_tokens = self.decoding * policy.decode_tokens;
        let taken = if policy.mixes_prompts { decode_tokens } else { 0 };
        let mut batch = Batch::default();
        // As in vLLM, a step that preempts admits nothing. So it always makes progress with
        // decoding.
        if takes_prompts && !has_preempted {
            batch = self.fill_with_prompts(policy.step_tokens.saturating_sub(taken), progress);
        }
        self.is_decoding = self.decoding > 0 && (policy.mixes_prompts || !batch.has_prompt);
        if self.is_decoding {
            batch.tokens += f64::from(decode_tokens);
            batch.requests += f64::from(self.decoding);
            batch.attention += self.attention;
        }
        (batch, if batch.has_prompt || has_preempted { 1 } else { self.steady_steps(progress) })
    }

    /// Takes this many of the planned steps, and lists in `done` the prompts and the requests that
    /// they complete.
    pub fn advance(&mut self, steps: u64, progress: &mut Progress, done: &mut Completed) {
        done.prompts.append(&mut self.completing);
        if !self.is_decoding {
            return;
        }
        self.clock += steps;
        self.promised_bytes -= steps * self.growth;
        self.hold(steps * self.growth, progress);
        while let Some(&Reverse((last_step, request))) = self.by_last_step.peek() {
            if last_step > self.clock {
                break;
            }
            self.by_last_step.pop();
            if progress.last_step[request as usize] == last_step {
                self.stop_decoding(request, progress);
                done.requests.push(request);
            }
        }
    }

    /// Forms a batch of up to `room` tokens from chunks of prompts.
    fn fill_with_prompts(&mut self, mut room: u32, progress: &mut Progress) -> Batch {
        let mut batch = Batch::default();
        while room > 0 {
            let next = self.prompt.take();
            let Some(mut prompt) =
                next.or_else(|| self.admit(progress).map(|request| progress.prompt_of(request)))
            else {
                break;
            };
            let chunk = prompt.tokens_left.min(room);
            room -= chunk;
            prompt.tokens_left -= chunk;
            batch.tokens += f64::from(chunk);
            batch.attention += f64::from(chunk) * prompt.attention_per_token;
            batch.has_prompt = true;
            if prompt.tokens_left == 0 {
                batch.requests += 1.0;
                self.completing.push(prompt.request);
            } else {
                self.prompt = Some(prompt);
            }
        }
        batch
    }

    /// Returns the number of steps until a request finishes or the cache is full.
    fn steady_steps(&self, progress: &Progress) -> u64 {
        let Some(&Reverse((first_finish, _))) = self.by_last_step.peek() else { return u64::MAX };
        let room = progress.pool.policy.cache_bytes - self.held_bytes;
        (first_finish - self.clock).min(room.checked_div(self.growth).unwrap_or(u64::MAX))
    }

    fn hold(&mut self, bytes: u64, progress: &mut Progress) {
        self.held_bytes += bytes;
        progress.usage.peak_bytes = progress.usage.peak_bytes.max(self.held_bytes);
    }

    fn start_decoding(&mut self, request: RequestId, progress: &mut Progress) {
        let demands = &progress.pool.demands;
        let index = request as usize;
        let last_step = self.clock + u64::from(progress.steps[index] - progress.steps_done[index]);
        progress.last_step[index] = last_step;
        self.by_last_step.push(Reverse((last_step, request)));
        self.by_age.push(request);
        self.decoding += 1;
        self.attention += demands.step_attention[index];
        self.growth += demands.step_bytes[index];
    }

    fn stop_decoding(&mut self, request: RequestId, progress: &mut Progress) {
        let demands = &progress.pool.demands;
        let index = request as usize;
        progress.last_step[index] = NOT_DECODING;
        self.decoding -= 1;
        self.attention -= demands.step_attention[index];
        self.growth -= demands.step_bytes[index];
        if self.decoding == 0 {
            // The sum has gathered rounding errors, and all the entries of both lists are stale.
            self.attention = 0.0;
            self.by_last_step.clear();
            self.by_age.clear();
        }
    }

    fn preempt_youngest(&mut self, progress: &mut Progress) {
        let request = match self.prompt.take() {
            Some(prompt) => prompt.request,
            None => self.stop_youngest(progress),
        };
        let CacheNeeds { bytes, future_bytes } = progress.needs(request);
        self.admitted -= 1;
        self.held_bytes -= bytes;
        self.promised_bytes -= future_bytes;
        self.waiting.push_front(request);
        progress.usage.preemptions += 1;
    }

    fn stop_youngest(&mut self, progress: &mut Progress) -> RequestId {
        let request = std::iter::from_fn(|| self.by_age.pop())
            .find(|&request| progress.last_step[request as usize] != NOT_DECODING)
            .expect("only decoding requests make a cache grow");
        let index = request as usize;
        let steps_left = progress.last_step[index] - self.clock;
        progress.steps_done[index] = progress.steps[index] - steps_left as u32;
        self.stop_decoding(request, progress);
        request
    }
}

/// The prompts and the requests that some steps completed.
#[derive(Default)]
pub struct Completed {
    pub prompts: Vec<RequestId>,
    pub requests: Vec<RequestId>,
}
