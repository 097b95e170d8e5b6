//! A replica's workers, which take their steps together.

use super::worker::{Completed, Progress, Worker};
use super::{Batch, StepTime};

/// A run of like steps.
#[derive(Clone, Copy)]
struct Stretch {
    began: f64,
    step: StepTime,
    steps: u64,
}

impl Stretch {
    fn end(&self) -> f64 {
        self.began + self.steps as f64 * self.step.total()
    }
}

pub struct Replica {
    pub workers: Vec<Worker>,
    /// Its place in its pool.
    number: usize,
    batches: Vec<Batch>,
    stretch: Option<Stretch>,
}

impl Replica {
    pub fn new(number: usize, workers: usize) -> Self {
        let workers = (0..workers).map(|_| Worker::default()).collect();
        Self { workers, number, batches: Vec::new(), stretch: None }
    }

    /// The moment at which it next forms its batches, unless it is idle.
    pub fn busy_until(&self) -> Option<f64> {
        self.stretch.as_ref().map(Stretch::end)
    }

    /// Gives an idle replica a stretch of no steps, and says whether it was idle.
    pub fn wake(&mut self, now: f64) -> bool {
        let was_idle = self.stretch.is_none();
        self.stretch.get_or_insert(Stretch { began: now, step: StepTime::default(), steps: 0 });
        was_idle
    }

    /// Ends its stretch with the step under way. Gives that moment, if it is a new one.
    pub fn cut_short(&mut self, now: f64) -> Option<f64> {
        let stretch = self.stretch.as_mut().filter(|stretch| stretch.steps > 1)?;
        let begun = (((now - stretch.began) / stretch.step.total()).ceil() as u64).max(1);
        (begun < stretch.steps).then(|| {
            stretch.steps = begun;
            stretch.end()
        })
    }

    /// Ends the stretch under way.
    pub fn advance(&mut self, progress: &mut Progress, done: &mut Completed) {
        let Some(stretch) = self.stretch.take().filter(|stretch| stretch.steps > 0) else { return };
        progress.usage.time.add(&stretch.step, stretch.steps as f64);
        for worker in &mut self.workers {
            worker.advance(stretch.steps, progress, done);
        }
    }

    /// Starts the next stretch, if there is anything to do, and gives its end.
    pub fn begin(&mut self, now: f64, takes_prompts: bool, progress: &mut Progress) -> Option<f64> {
        let mut steps = u64::MAX;
        self.batches.clear();
        for worker in &mut self.workers {
            let (batch, steady_steps) = worker.plan(takes_prompts, progress);
            steps = steps.min(steady_steps);
            if batch.tokens > 0.0 {
                self.batches.push(batch);
            }
        }
        let pool = progress.pool;
        self.stretch = (!self.batches.is_empty()).then(|| {
            let step = pool.costs.time(&pool.replicas[self.number], self.batches.iter().copied());
            Stretch { began: now, step, steps }
        });
        self.busy_until()
    }
}
