//! How short the steps must be: they are halved until that no longer moves any task's finish.

use super::Timeline;
use super::transfers::{EngineError, Transfers};

/// At a smaller tolerance the first steps are shorter.
const USUAL_TOLERANCE: f64 = 0.03;
/// Each halving doubles the time, and chains of transfers that contend may never agree.
const MOST_HALVINGS: usize = 5;

struct Care {
    /// That of the first steps.
    coarseness: f64,
    /// The share of the tolerance by which the last halving may move a finish.
    agreement: f64,
    /// The power of a smaller tolerance with which the first steps shorten.
    power: f64,
}

/// The last finish of a lone task depends little on what each of its flows gets, and halving the
/// steps about halves its error.
const ALONE: Care = Care { coarseness: 0.8, agreement: 0.5, power: 0.5 };
/// Halving removes little of a ring's error, whose bottleneck keeps moving, and two runs with longer
/// steps than these can agree on a finish that is several percent off.
const IN_COMPANY: Care = Care { coarseness: 0.4, agreement: 0.15, power: 1.0 };
/// Whether a link pauses turns on the bytes that its flows have left at one moment.
const WITH_PAUSES: Care = Care { coarseness: 0.2, ..IN_COMPANY };

impl Care {
    fn of(transfers: &Transfers) -> Self {
        let sizes = (0..).zip(&transfers.size).filter(|&(_, &size)| size > 0.0);
        let mut tasks = sizes.map(|(transfer, _)| transfers.task_of(transfer));
        let is_alone = tasks.next().is_none_or(|first| tasks.all(|task| task == first));
        match (is_alone, &transfers.lossless) {
            (true, _) => ALONE,
            (false, None) => IN_COMPANY,
            (false, Some(_)) => WITH_PAUSES,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    /// The relative error allowed in each task's finish. At zero, only crowds are played in steps.
    pub tolerance: f64,
    /// A task with fewer transfers under way is played exactly.
    pub least_crowd: usize,
}

#[derive(Clone, Copy)]
pub struct Stepping {
    pub coarseness: f64,
    pub least_crowd: usize,
}

/// When the first step began, if there was any, and what came of the run.
type Played = Result<(Option<f64>, Timeline), EngineError>;

impl Accuracy {
    pub const EXACT: Self = Self { tolerance: 0.0, least_crowd: usize::MAX };

    /// Plays with ever shorter steps until two runs agree. If none do, it plays exactly if it can.
    pub(super) fn refine(
        self,
        transfers: &Transfers,
        mut play: impl FnMut(Option<Stepping>) -> Played,
    ) -> Result<Timeline, EngineError> {
        let (stepped_from, mut timeline) = play(self.after_halvings(0, transfers))?;
        let Some(origin) = stepped_from else { return Ok(timeline) };
        let allowed = Care::of(transfers).agreement * self.tolerance;
        for halvings in 1..=MOST_HALVINGS {
            let coarser = finishes(transfers, &timeline);
            let (stepped_from, finer) = play(self.after_halvings(halvings, transfers))?;
            timeline = finer;
            if stepped_from.is_none() {
                return Ok(timeline);
            }
            let both = finishes(transfers, &timeline).into_iter().zip(coarser);
            let moved = both.filter(|&(fine, _)| fine > origin);
            let doubt = moved.map(|(fine, coarse)| (coarse - fine).abs() / (fine - origin));
            if *timeline.doubt.insert(doubt.fold(0.0, f64::max)) <= allowed {
                return Ok(timeline);
            }
        }
        Ok(if transfers.crowds.is_empty() { play(None)?.1 } else { timeline })
    }

    /// Steps for a question about one moment, which has no finishes to compare.
    pub(super) fn unchecked(self, transfers: &Transfers) -> Option<Stepping> {
        self.after_halvings(2, transfers)
    }

    fn after_halvings(self, halvings: usize, transfers: &Transfers) -> Option<Stepping> {
        (self.tolerance > 0.0 || !transfers.crowds.is_empty()).then(|| {
            let care = Care::of(transfers);
            let share = (self.tolerance / USUAL_TOLERANCE).clamp(0.01, 1.0).powf(care.power);
            let coarseness = care.coarseness * share / f64::from(1 << halvings);
            Stepping { coarseness, least_crowd: self.least_crowd }
        })
    }
}

/// When the last transfer of each task arrived.
pub(super) fn finishes(transfers: &Transfers, timeline: &Timeline) -> Vec<f64> {
    let mut by_task = vec![0.0_f64; transfers.count_tasks()];
    for (transfer, &arrived) in (0..).zip(&timeline.arrived) {
        let finish = &mut by_task[transfers.task_of(transfer) as usize];
        *finish = finish.max(arrived);
    }
    by_task
}
