//! Computes how long one step of a replica takes.

/// Seconds as a piecewise linear function of a count. The last segment continues past the last
/// point.
pub struct Curve {
    counts: Vec<f64>,
    seconds: Vec<f64>,
}

impl Curve {
    /// Returns `None` unless there are at least two points, with counts that rise.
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
    /// The number of requests that get a token at the end of the step.
    pub requests: f64,
    /// The seconds of attention.
    pub attention: f64,
    pub has_prompt: bool,
}

/// The costs that all the replicas of a pool have in common.
pub struct StepCosts {
    /// The number of workers in a replica.
    pub workers: usize,
    /// The time of all matrices except the routed experts and the output head, by a worker's
    /// tokens.
    pub dense: Curve,
    /// The time of the output head, by a worker's requests.
    pub head: Curve,
    /// The time of the routed experts, by the tokens of all workers.
    pub experts: Curve,
    /// Whether each worker sends its own tokens, so that the busiest worker sets the time of the
    /// traffic.
    pub waits_for_busiest_worker: bool,
    /// The host's seconds for a step that only decodes.
    pub host_decoding: f64,
    /// The host's seconds for a step that includes a prompt.
    pub host_prompt: f64,
    /// The host's further seconds for each request of a worker.
    pub host_request: f64,
}

/// The costs that depend on where a replica stands in the cluster.
pub struct ReplicaCosts {
    /// The factor by which its slowest GPU's compute is slowed.
    pub slowdown: f64,
    /// The time of the traffic in a step that only decodes, by the tokens of all workers.
    pub decoding_traffic: Curve,
    /// The same for a step that includes a prompt.
    pub prompt_traffic: Curve,
    /// The seconds of latency in sending a cache to the other pool.
    pub send_latency: f64,
    /// The seconds that sending each byte of a cache takes.
    pub send_per_byte: f64,
}

/// Seconds, by what they are spent on.
#[derive(Default, Clone, Copy)]
pub struct StepTime {
    pub dense: f64,
    pub attention: f64,
    pub experts: f64,
    pub network: f64,
    /// The time for which the GPUs wait for the host.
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
    /// Returns the time of a step. `batches` are those of the workers that have any tokens.
    ///
    /// The workers synchronize in every layer, so all of them wait for the slowest. Meanwhile the
    /// host prepares the next step. The step takes √(GPUs² + host²), which is a smooth version of
    /// the longer of the two times.
    pub fn time(&self, replica: &ReplicaCosts, batches: impl Iterator<Item = Batch>) -> StepTime {
        let mut time = StepTime::default();
        let mut all_tokens = 0.0;
        let mut most_tokens = 0.0_f64;
        let mut most_requests = 0.0_f64;
        let mut has_prompt = false;
        for batch in batches {
            let dense = self.dense.at(batch.tokens) + self.head.at(batch.requests);
            if dense + batch.attention > time.dense + time.attention {
                time.dense = dense;
                time.attention = batch.attention;
            }
            all_tokens += batch.tokens;
            most_tokens = most_tokens.max(batch.tokens);
            most_requests = most_requests.max(batch.requests);
            has_prompt |= batch.has_prompt;
        }
        time.dense *= replica.slowdown;
        time.attention *= replica.slowdown;
        time.experts = self.experts.at(all_tokens) * replica.slowdown;
        let (traffic, host) = if has_prompt {
            (&replica.prompt_traffic, self.host_prompt)
        } else {
            (&replica.decoding_traffic, self.host_decoding)
        };
        let as_if_even = most_tokens * self.workers as f64;
        time.network =
            traffic.at(if self.waits_for_busiest_worker { as_if_even } else { all_tokens });
        let on_gpus = time.total();
        let on_host = host + most_requests * self.host_request;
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
