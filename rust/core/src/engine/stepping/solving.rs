//! Finds the length of a step together with its levels, since each depends on the other.

use super::active_task::{ActiveTask, FlowSample, StepLimits};
use super::{Stepper, TableInPass, all_tables, on_each_table};
use crate::engine::sharing::InterruptCheck;
use crate::engine::transfers::EngineError;

/// The `Residual::load` that is acceptable at a coarseness of 1.
const LOAD_RESIDUAL: f64 = 0.05;
/// The `Residual::tracked_rate` that is acceptable at a coarseness of 1.
const TRACKED_RESIDUAL: f64 = 0.05;
/// Levels within this multiple of the acceptable residual already show whether the step is too
/// long.
const ROUGHLY_FAIR: f64 = 3.0;
/// A step's length times the relative change in a tracked flow's rate bounds the error in that
/// flow's finish. At a coarseness of 1, the error may be this share of the time so far.
const TRACKED_ERROR: f64 = 0.1;
/// A tracked flow's rate may also change and change back within a step. So at a coarseness of 1, a
/// step is at most this share of the time from the oldest task's beginning to that flow's end.
const TRACKED_STEP: f64 = 0.5;
/// If a tracked flow's rate was guessed badly, the first step is cut to this share of its length.
const FIRST_STEP: f64 = 0.01;
/// For every this many tracked tasks, a step may run past a tracked flow's end by one more shortest
/// step, up to `MAX_SLACK` of them.
const TASKS_PER_SLACK: usize = 8;
const MAX_SLACK: usize = 32;
/// After this many passes a step may only get shorter, so that its length cannot oscillate.
const PASSES_AT_ANY_LENGTH: usize = 10;
const MAX_PASSES: usize = 80;
const MAX_SHORTENINGS: usize = 12;

impl Stepper<'_> {
    /// Finds fair levels for a step of at most `longest` seconds, and returns the step's length.
    pub(super) fn solve(
        &mut self,
        now: f64,
        mut longest: f64,
        check_interrupt: InterruptCheck,
    ) -> Result<f64, EngineError> {
        let mut rates_before = self.tracked_rates();
        let mut passes = 0;
        let mut shortenings = 0;
        loop {
            let to_finish = self.until_a_tracked_flow_ends(now);
            let lifetime = now - self.began() + to_finish;
            let length = longest.min(to_finish).min(TRACKED_STEP * self.coarseness * lifetime);
            self.sum_rates(length);
            let residual = self.levels.correct(length);
            let unfairness =
                (residual.load / LOAD_RESIDUAL).max(residual.tracked_rate / TRACKED_RESIDUAL);
            check_interrupt()?;
            passes += 1;
            // A longer step ends more flows, which speeds up a tracked flow, which shortens the
            // step again.
            if passes >= PASSES_AT_ANY_LENGTH {
                longest = length;
            }
            if unfairness <= ROUGHLY_FAIR * self.coarseness
                && shortenings < MAX_SHORTENINGS
                && let Some(shorter) = self.shorter_step(now, length, &rates_before)
            {
                longest = shorter;
                passes = 0;
                shortenings += 1;
                // Before the first step the rates are only guesses, so a very short step is used to
                // find them.
                if now == self.began() && !rates_before.is_empty() {
                    longest *= FIRST_STEP;
                    rates_before.clear();
                }
            } else if unfairness <= self.coarseness || passes == MAX_PASSES {
                return Ok(length);
            }
        }
    }

    /// Returns the steps that all the tasks with many flows allow.
    pub(super) fn step_limits(&self, now: f64) -> StepLimits {
        let large = self.active_tasks.iter().filter(|task| !task.is_tracked());
        let limits = large.map(|task| task.step_limits(&self.levels.by_link, now, self.coarseness));
        limits.fold(StepLimits::ANY, StepLimits::and)
    }

    /// Returns the seconds until just after the first tracked flow ends. If there are very many
    /// tracked flows, those that end close together share one step.
    fn until_a_tracked_flow_ends(&self, now: f64) -> f64 {
        let tracked = || self.active_tasks.iter().filter(|task| task.is_tracked());
        let slack_steps = (tracked().count() / TASKS_PER_SLACK).clamp(1, MAX_SLACK) as f64;
        let until_first_end = |task: &ActiveTask| {
            let flows = task.sample(&self.levels.by_link).map(FlowSample::seconds_left);
            let slack = task.shortest_step(now, self.coarseness) * slack_steps;
            flows.fold(f64::INFINITY, f64::min) + slack
        };
        tracked().map(until_first_end).fold(f64::INFINITY, f64::min)
    }

    /// Returns when the oldest task under way began.
    fn began(&self) -> f64 {
        self.active_tasks.iter().map(|task| task.began).fold(f64::INFINITY, f64::min)
    }

    fn tracked_rates(&self) -> Vec<f64> {
        let tracked = self.active_tasks.iter().filter(|task| task.is_tracked());
        tracked.flat_map(|task| task.sample(&self.levels.by_link)).map(|flow| flow.rate).collect()
    }

    /// Returns a shorter length if the levels show that this step is too long.
    fn shorter_step(&self, now: f64, length: f64, rates_before: &[f64]) -> Option<f64> {
        let longest = self.step_limits(now).longest;
        if length > longest {
            return Some(longest / 2.0);
        }
        let rates = self.tracked_rates().into_iter().zip(rates_before);
        let change = rates.map(|(rate, &before)| 1.0 - (rate / before).min(before / rate));
        let allowed = TRACKED_ERROR * self.coarseness * (now + length - self.began());
        let excess = change.fold(0.0, f64::max) * length / allowed;
        // The change in rate also shrinks with the step, so the error goes with the square of the
        // length.
        (excess > 1.0).then(|| length * (0.8 / excess.sqrt()).max(0.25))
    }

    /// Does one pass over all the flows, and sums their rates on the links.
    fn sum_rates(&mut self, length: f64) {
        let levels = &self.levels.by_link;
        on_each_table(&mut self.active_tasks, |TableInPass { table, is_tracked }| {
            // A tracked flow takes all that it can, or else its links would not reveal its rate.
            table.sum_rates(levels, length, is_tracked);
        });
        self.levels.start_pass();
        for TableInPass { table, is_tracked } in all_tables(&mut self.active_tasks) {
            table.add_to(&mut self.levels, is_tracked);
        }
    }
}
