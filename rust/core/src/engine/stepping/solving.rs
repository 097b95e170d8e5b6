//! Finds the length of a step together with its levels, since each depends on the other.

use super::party::{Bearable, Party};
use super::{Member, Stepper, members, on_each};
use crate::engine::sharing::Pause;
use crate::engine::transfers::EngineError;

/// What may be left of a `Misfit` at a coarseness of 1.
const LOAD_MISFIT: f64 = 0.05;
const WATCHED_MISFIT: f64 = 0.05;
/// Levels with this multiple of that misfit already show whether the step is too long.
const ROUGHLY_FAIR: f64 = 3.0;
/// A step's length times the change of a watched flow's rate bounds the error in its finish. At a
/// coarseness of 1, that may be this share of the time so far.
const WATCHED_ERROR: f64 = 0.1;
/// Its rate may also change and change back, so a step is at most this share of the time to its end.
const WATCHED_STEP: f64 = 0.5;
/// The share of its length that is left of the first step, if a watched rate was guessed badly.
const FIRST_STEP: f64 = 0.01;
const TASKS_WITH_OWN_STEPS: usize = 8;
const MOST_CROWDING: usize = 32;
/// After so many passes a step may only get shorter, so that it cannot swing to and fro.
const PASSES_AT_ANY_LENGTH: usize = 10;
const MOST_PASSES: usize = 80;
const MOST_SHORTENINGS: usize = 12;

impl Stepper<'_> {
    /// Finds fair levels for a step of at most `longest` seconds, and gives its length.
    pub(super) fn solve(
        &mut self,
        now: f64,
        mut longest: f64,
        pause: Pause,
    ) -> Result<f64, EngineError> {
        let mut rates_before = self.watched_rates();
        let (mut passes, mut shortenings) = (0, 0);
        loop {
            let to_finish = self.until_a_watched_end(now);
            let life = now - self.began() + to_finish;
            let length = longest.min(to_finish).min(WATCHED_STEP * self.coarseness * life);
            self.weigh(length);
            let misfit = self.levels.correct(length);
            let unfair = (misfit.load / LOAD_MISFIT).max(misfit.watched_rate / WATCHED_MISFIT);
            pause()?;
            passes += 1;
            // A longer step ends more flows, which speeds a watched one up, which shortens the step.
            if passes >= PASSES_AT_ANY_LENGTH {
                longest = length;
            }
            if unfair <= ROUGHLY_FAIR * self.coarseness
                && shortenings < MOST_SHORTENINGS
                && let Some(shorter) = self.shorter_step(now, length, &rates_before)
            {
                (longest, passes, shortenings) = (shorter, 0, shortenings + 1);
                // Before the first step rates are only guessed, so a very short one finds them.
                if now == self.began() && !rates_before.is_empty() {
                    longest *= FIRST_STEP;
                    rates_before.clear();
                }
            } else if unfair <= self.coarseness || passes == MOST_PASSES {
                return Ok(length);
            }
        }
    }

    /// The step that all tasks with many flows can bear.
    pub(super) fn bearable(&self, now: f64) -> Bearable {
        let large = self.parties.iter().filter(|party| !party.is_watched());
        let each = large.map(|party| party.bearable(&self.levels.by_link, now, self.coarseness));
        each.fold(Bearable::ANY, Bearable::and)
    }

    /// The seconds until just after the first watched flow ends. Where there are very many, each
    /// cannot have a step of its own, so those that end close together share one.
    fn until_a_watched_end(&self, now: f64) -> f64 {
        let watched = || self.parties.iter().filter(|party| party.is_watched());
        let crowding = (watched().count() / TASKS_WITH_OWN_STEPS).clamp(1, MOST_CROWDING) as f64;
        let needs = |party: &Party| {
            let flows = party.sample(&self.levels.by_link).map(|(left, rate)| left / rate);
            let slack = party.shortest_step(now, self.coarseness) * crowding;
            flows.fold(f64::INFINITY, f64::min) + slack
        };
        watched().map(needs).fold(f64::INFINITY, f64::min)
    }

    /// When the oldest task under way did.
    fn began(&self) -> f64 {
        self.parties.iter().map(|party| party.began).fold(f64::INFINITY, f64::min)
    }

    fn watched_rates(&self) -> Vec<f64> {
        let watched = self.parties.iter().filter(|party| party.is_watched());
        watched.flat_map(|party| party.sample(&self.levels.by_link)).map(|(_, rate)| rate).collect()
    }

    /// A better length, if the levels show that this step is too long.
    fn shorter_step(&self, now: f64, length: f64, rates_before: &[f64]) -> Option<f64> {
        let bearable = self.bearable(now).longest;
        if length > bearable {
            return Some(bearable / 2.0);
        }
        let rates = self.watched_rates().into_iter().zip(rates_before);
        let change = rates.map(|(rate, &before)| 1.0 - (rate / before).min(before / rate));
        let allowed = WATCHED_ERROR * self.coarseness * (now + length - self.began());
        let excess = change.fold(0.0, f64::max) * length / allowed;
        // The change shrinks with the step too.
        (excess > 1.0).then(|| length * (0.8 / excess.sqrt()).max(0.25))
    }

    fn weigh(&mut self, length: f64) {
        let levels = &self.levels.by_link;
        on_each(&mut self.parties, |Member { moving, is_watched, .. }| {
            // A watched flow takes all that it can, or its links would not show its rate.
            moving.weigh(levels, length, is_watched);
        });
        self.levels.start_pass();
        for Member { moving, is_watched, .. } in members(&mut self.parties) {
            moving.add_to(&mut self.levels, is_watched);
        }
    }
}
