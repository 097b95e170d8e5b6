//! How long one step of a replica takes.

/// Seconds as a function of a count, with straight lines between the points and past the last.
pub struct Curve {
    counts: Vec<f64>,
    seconds: Vec<f64>,
}

impl Curve {
    /// Needs two points or more, with counts that rise.
    pub fn new(counts: Vec<f64>, seconds: Vec<f64>) -> Option<Self> {
        let rises = counts.len() > 1 && counts.is_sorted_by(|a, b| a < b);
        (rises && counts.len() == seconds.len()).then_some(Self { counts, seconds })
    }

    pub fn at(&self, count: f64) -> f64 {
        let above = self.counts.partition_point(|&known| known < count);
        let above = above.clamp(1, self.counts.len() - 1);
        let below = above - 1;
        let along = (count - self.counts[below]) / (self.counts[above] - self.counts[below]);
        self.seconds[below] + along * (self.seconds[above] - self.seconds[below])
    }
}

/// One worker's part of a step.
#[derive(Default, Clone, Copy)]
pub struct Batch {
    pub tokens: f64,
    /// The requests that get a token at its end.
    pub requests: f64,
    /// In seconds.
    pub attention: f64,
    pub has_prompt: bool,
}

/// What the replicas of a pool have in common.
pub struct StepCosts {
    pub workers: usize,
    /// By a worker's tokens: all the matrices but the routed experts and the head.
    pub dense: Curve,
    /// By a worker's requests.
    pub head: Curve,
    /// By the tokens of all workers.
    pub experts: Curve,
    /// Whether each worker sends its own tokens, so that the busiest one sets the traffic's time.
    pub is_paced_by_busiest: bool,
    /// The host's seconds for a step that only decodes, and for one with a prompt in it.
    pub host_decoding: f64,
    pub host_prompt: f64,
    /// The host's further seconds for each request of a worker.
    pub host_request: f64,
}

/// What depends on where a replica stands in the cluster.
pub struct ReplicaCosts {
    /// Of its slowest GPU's compute.
    pub slowdown: f64,
    /// By the tokens of all workers.
    pub decoding_traffic: Curve,
    pub prompt_traffic: Curve,
    /// A worker takes `send_latency` and `send_per_byte` to hand a cache to the other pool.
    pub send_latency: f64,
    pub send_per_byte: f64,
}

/// Seconds, by what they are spent on.
#[derive(Default, Clone, Copy)]
pub struct StepTime {
    pub dense: f64,
    pub attention: f64,
    pub experts: f64,
    pub network: f64,
    /// What the GPUs wait for the host.
    pub host: f64,
}

impl StepTime {
    pub fn total(&self) -> f64 {
        self.dense + self.attention + self.experts + self.network + self.host
    }

    pub(super) fn add(&mut self, step: &Self, times: f64) {
        self.dense += step.dense * times;
        self.attention += step.attention * times;
        self.experts += step.experts * times;
        self.network += step.network * times;
        self.host += step.host * times;
    }
}

impl StepCosts {
    /// The workers meet in every layer, so all wait for the slowest. The host prepares the next
    /// step meanwhile, and the longer of the two counts, with a rounded corner.
    ///
    /// `batches` are those of the workers that have any tokens.
    pub fn time(&self, replica: &ReplicaCosts, batches: impl Iterator<Item = Batch>) -> StepTime {
        let mut time = StepTime::default();
        let (mut all_tokens, mut most_tokens, mut most_requests) = (0.0, 0.0_f64, 0.0_f64);
        let mut has_prompt = false;
        for batch in batches {
            let dense = self.dense.at(batch.tokens) + self.head.at(batch.requests);
            if dense + batch.attention > time.dense + time.attention {
                (time.dense, time.attention) = (dense, batch.attention);
            }
            all_tokens += batch.tokens;
            most_tokens = most_tokens.max(batch.tokens);
            most_requests = most_requests.max(batch.requests);
            has_prompt |= batch.has_prompt;
        }
        time.dense *= replica.slowdown;
        time.attention *= replica.slowdown;
        time.experts = self.experts.at(all_tokens) * replica.slowdown;
        let (traffic, host) = match has_prompt {
            true => (&replica.prompt_traffic, self.host_prompt),
            false => (&replica.decoding_traffic, self.host_decoding),
        };
        let as_if_even = most_tokens * self.workers as f64;
        time.network = traffic.at(if self.is_paced_by_busiest { as_if_even } else { all_tokens });
        let (on_gpus, on_host) = (time.total(), host + most_requests * self.host_request);
        time.host = (on_gpus * on_gpus + on_host * on_host).sqrt() - on_gpus;
        time
    }
}

#[cfg(test)]
mod tests {
    use super::Curve;

    #[test]
    fn a_curve_joins_its_points_and_goes_on_past_the_last() {
        let curve = Curve::new(vec![0.0, 2.0, 4.0], vec![0.0, 10.0, 12.0]).unwrap();
        assert_eq!([0.0, 1.0, 2.0, 3.0, 8.0].map(|x| curve.at(x)), [0.0, 5.0, 10.0, 11.0, 16.0]);
        assert!(Curve::new(vec![1.0, 1.0], vec![0.0, 0.0]).is_none());
    }
}
