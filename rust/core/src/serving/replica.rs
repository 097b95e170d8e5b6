//! A replica and its workers, which take their steps together.

use super::worker::{Completed, Progress, Worker};
use super::{Batch, StepTime};

/// A run of identical steps.
#[derive(Clone, Copy)]
struct StepRun {
    began: f64,
    step: StepTime,
    steps: u64,
}

impl StepRun {
    fn end(&self) -> f64 {
        self.began + self.steps as f64 * self.step.total()
    }
}

pub struct Replica {
    pub workers: Vec<Worker>,
    /// The replica's index in its pool.
    number: usize,
    batches: Vec<Batch>,
    run: Option<StepRun>,
}

impl Replica {
    pub fn new(number: usize, workers: usize) -> Self {
        let workers = (0..workers).map(|_| Worker::default()).collect();
        Self { workers, number, batches: Vec::new(), run: None }
    }

    /// Returns the time at which the replica next forms its batches, or `None` if it is idle.
    pub fn busy_until(&self) -> Option<f64> {
        self.run.as_ref().map(StepRun::end)
    }

    /// Gives an idle replica a run of no steps, so that it forms batches now. Returns whether it
    /// was idle.
    pub fn wake(&mut self, now: f64) -> bool {
        let was_idle = self.run.is_none();
        self.run.get_or_insert(StepRun { began: now, step: StepTime::default(), steps: 0 });
        was_idle
    }

    /// Shortens the current run so that it ends with the step under way. Returns the new end, or
    /// `None` if it does not change.
    pub fn cut_short(&mut self, now: f64) -> Option<f64> {
        let run = self.run.as_mut().filter(|run| run.steps > 1)?;
        let begun = (((now - run.began) / run.step.total()).ceil() as u64).max(1);
        (begun < run.steps).then(|| {
            run.steps = begun;
            run.end()
        })
    }

    /// Ends the current run, and lists in `done` what it completed.
    pub fn advance(&mut self, progress: &mut Progress, done: &mut Completed) {
        let Some(run) = self.run.take().filter(|run| run.steps > 0) else { return };
        progress.usage.time.add(&run.step, run.steps as f64);
        for worker in &mut self.workers {
            worker.advance(run.steps, progress, done);
        }
    }

    /// Starts the next run and returns its end, or returns `None` if there is nothing to do.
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
        self.run = (!self.batches.is_empty()).then(|| {
            let step = pool.costs.time(&pool.replicas[self.number], self.batches.iter().copied());
            StepRun { began: now, step, steps }
        });
        self.busy_until()
    }
}
