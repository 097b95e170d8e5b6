//! Tells when traffic has become so crowded that steps are quicker than exact sharing.

use super::accuracy::Stepping;
use super::transfers::Transfers;

/// What steps cost for each flow that joins a crowd under way, in the units of `Sharing::work`
/// and at a coarseness of 1. It grows with the square of their fineness.
const WORK_A_JOINING_FLOW: f64 = 600.0;

pub struct Crowding<'a> {
    pub stepping: Stepping,
    transfers: &'a Transfers,
    /// By task: its transfers under way.
    task_sizes: Vec<u32>,
    /// The flows that have joined a large task since exact sharing had done `work_before`.
    joined: usize,
    work_before: usize,
}

impl<'a> Crowding<'a> {
    pub fn new(transfers: &'a Transfers, stepping: Stepping) -> Self {
        let task_sizes = vec![0; transfers.count_tasks()];
        Self { stepping, transfers, task_sizes, joined: 0, work_before: 0 }
    }

    pub fn end(&mut self, flow: u32) {
        self.task_sizes[self.transfers.task_of(flow) as usize] -= 1;
    }

    /// Whether to take steps, now that these flows begin and exact sharing has done so much work.
    pub fn begin(&mut self, flows: &[(u32, f64)], work: usize) -> bool {
        let (Stepping { coarseness, least_crowd }, mut is_large) = (self.stepping, false);
        for &(flow, _) in flows {
            let size = &mut self.task_sizes[self.transfers.task_of(flow) as usize];
            *size += 1;
            is_large |= *size as usize >= least_crowd;
        }
        if flows.iter().any(|&(flow, _)| self.transfers.crowd(flow).is_some()) {
            return true;
        } else if !is_large || flows.len() >= least_crowd {
            return is_large;
        }
        // Flows that come one by one may well be quick to play exactly, so their cost decides.
        if self.joined == 0 {
            self.work_before = work;
        }
        self.joined = (self.joined + flows.len()) * usize::from(self.joined < least_crowd);
        let spent = work.saturating_sub(self.work_before) as f64;
        spent * coarseness * coarseness > WORK_A_JOINING_FLOW * least_crowd as f64
    }
}
