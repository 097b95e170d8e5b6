//! Chooses how short the steps of time must be. They are halved until that no longer moves any
//! task's finish.

use super::Timeline;
use super::transfers::{EngineError, Transfers};

/// The tolerance that the first steps are tuned for. Under a smaller tolerance, they are shorter.
const USUAL_TOLERANCE: f64 = 0.03;
/// Each halving doubles the running time, and for chains of transfers that contend, two runs may
/// never agree.
const MAX_HALVINGS: usize = 5;

/// How long the first steps are, and when two runs count as agreeing.
struct RefinementPolicy {
    /// The coarseness of the first steps at the usual tolerance.
    coarseness: f64,
    /// The share of the tolerance by which the last halving may move a finish.
    agreement: f64,
    /// Below the usual tolerance, the first steps shrink with this power of the tolerance.
    power: f64,
}

/// For a single task. Its last finish depends little on the rate of each flow, and halving the
/// steps about halves its error.
const ONE_TASK: RefinementPolicy = RefinementPolicy { coarseness: 0.8, agreement: 0.5, power: 0.5 };
/// For several tasks. Halving removes little of a ring's error, because its bottleneck keeps
/// moving. With longer steps than these, two runs can agree on a finish that is several percent
/// off.
const SEVERAL_TASKS: RefinementPolicy =
    RefinementPolicy { coarseness: 0.4, agreement: 0.15, power: 1.0 };
/// For several tasks on a lossless network. Whether a link is paused depends on the bytes that its
/// flows have left at one moment.
const WITH_PAUSES: RefinementPolicy = RefinementPolicy { coarseness: 0.2, ..SEVERAL_TASKS };

impl RefinementPolicy {
    fn of(transfers: &Transfers) -> Self {
        let sizes = (0..).zip(&transfers.size).filter(|&(_, &size)| size > 0.0);
        let mut tasks = sizes.map(|(transfer, _)| transfers.task_of(transfer));
        let is_alone = tasks.next().is_none_or(|first| tasks.all(|task| task == first));
        match (is_alone, &transfers.lossless) {
            (true, _) => ONE_TASK,
            (false, None) => SEVERAL_TASKS,
            (false, Some(_)) => WITH_PAUSES,
        }
    }
}

/// How closely a run must match exact play.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    /// The relative error allowed in each task's finish. At zero, only crowds are played in steps.
    pub tolerance: f64,
    /// A task with fewer transfers under way than this is played exactly.
    pub min_crowd: usize,
}

/// The settings of one run in steps of time.
#[derive(Clone, Copy)]
pub struct StepSettings {
    /// Scales the length of the steps and the error allowed in each. See `stepping`.
    pub coarseness: f64,
    pub min_crowd: usize,
}

/// The result of one run.
pub(super) struct PlayedRun {
    /// When the first step of time began, or `None` if the whole run was exact.
    pub stepped_from: Option<f64>,
    pub timeline: Timeline,
}

impl Accuracy {
    pub const EXACT: Self = Self { tolerance: 0.0, min_crowd: usize::MAX };

    /// Plays with ever shorter steps until two runs agree. If none do, it plays exactly, unless
    /// there are crowds, which cannot be played exactly.
    pub(super) fn refine(
        self,
        transfers: &Transfers,
        mut play: impl FnMut(Option<StepSettings>) -> Result<PlayedRun, EngineError>,
    ) -> Result<Timeline, EngineError> {
        let PlayedRun { stepped_from, mut timeline } = play(self.after_halvings(0, transfers))?;
        let Some(origin) = stepped_from else { return Ok(timeline) };
        let allowed = RefinementPolicy::of(transfers).agreement * self.tolerance;
        for halvings in 1..=MAX_HALVINGS {
            let coarser = finishes(transfers, &timeline);
            let finer = play(self.after_halvings(halvings, transfers))?;
            timeline = finer.timeline;
            if finer.stepped_from.is_none() {
                return Ok(timeline);
            }
            let finish_pairs = finishes(transfers, &timeline).into_iter().zip(coarser);
            let stepped = finish_pairs.filter(|&(fine, _)| fine > origin);
            let changes = stepped.map(|(fine, coarse)| (coarse - fine).abs() / (fine - origin));
            let largest_change = changes.fold(0.0, f64::max);
            timeline.error_estimate = Some(largest_change);
            if largest_change <= allowed {
                return Ok(timeline);
            }
        }
        Ok(if transfers.crowds.is_empty() { play(None)?.timeline } else { timeline })
    }

    /// Returns fixed, fairly short steps. They are for questions about one moment, which have no
    /// finishes to compare between runs.
    pub(super) fn unchecked(self, transfers: &Transfers) -> Option<StepSettings> {
        self.after_halvings(2, transfers)
    }

    fn after_halvings(self, halvings: usize, transfers: &Transfers) -> Option<StepSettings> {
        (self.tolerance > 0.0 || !transfers.crowds.is_empty()).then(|| {
            let policy = RefinementPolicy::of(transfers);
            let share = (self.tolerance / USUAL_TOLERANCE).clamp(0.01, 1.0).powf(policy.power);
            let coarseness = policy.coarseness * share / f64::from(1 << halvings);
            StepSettings { coarseness, min_crowd: self.min_crowd }
        })
    }
}

/// Returns when the last transfer of each task arrived.
pub(super) fn finishes(transfers: &Transfers, timeline: &Timeline) -> Vec<f64> {
    let mut by_task = vec![0.0_f64; transfers.count_tasks()];
    for (transfer, &arrived) in (0..).zip(&timeline.arrived) {
        let finish = &mut by_task[transfers.task_of(transfer) as usize];
        *finish = finish.max(arrived);
    }
    by_task
}
