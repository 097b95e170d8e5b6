//! Detects when traffic has become so crowded that steps of time are quicker than exact sharing.

use super::accuracy::StepSettings;
use super::sharing::BeginningFlow;
use super::transfers::Transfers;

/// What steps cost for each flow that joins a large task under way, in the units of `Sharing::work`
/// and at a coarseness of 1. The cost is inversely proportional to the square of the coarseness.
const WORK_PER_JOINING_FLOW: f64 = 600.0;

pub struct CrowdingDetector<'a> {
    pub stepping: StepSettings,
    transfers: &'a Transfers,
    /// By task: the number of its transfers under way.
    task_sizes: Vec<u32>,
    /// The flows that have joined a large task in the current window of measurement.
    joined: usize,
    /// The work that exact sharing had done when that window began.
    work_before: usize,
}

impl<'a> CrowdingDetector<'a> {
    pub fn new(transfers: &'a Transfers, stepping: StepSettings) -> Self {
        let task_sizes = vec![0; transfers.count_tasks()];
        Self { stepping, transfers, task_sizes, joined: 0, work_before: 0 }
    }

    pub fn end(&mut self, flow: u32) {
        self.task_sizes[self.transfers.task_of(flow) as usize] -= 1;
    }

    /// Counts the flows that begin, and returns whether to play in steps. `work` is what exact
    /// sharing has done so far.
    pub fn begin(&mut self, flows: &[BeginningFlow], work: usize) -> bool {
        let StepSettings { coarseness, min_crowd } = self.stepping;
        let mut is_large = false;
        for &BeginningFlow { flow, .. } in flows {
            let size = &mut self.task_sizes[self.transfers.task_of(flow) as usize];
            *size += 1;
            is_large |= *size as usize >= min_crowd;
        }
        if flows.iter().any(|beginning| self.transfers.crowd(beginning.flow).is_some()) {
            return true;
        } else if !is_large || flows.len() >= min_crowd {
            return is_large;
        }
        // Flows that arrive one by one may well be quick to play exactly, so their measured cost
        // decides.
        if self.joined == 0 {
            self.work_before = work;
        }
        self.joined = if self.joined < min_crowd { self.joined + flows.len() } else { 0 };
        let spent = work.saturating_sub(self.work_before) as f64;
        spent * coarseness * coarseness > WORK_PER_JOINING_FLOW * min_crowd as f64
    }
}
