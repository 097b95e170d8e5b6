//! Plays crowded traffic in steps of time, in each of which many flows end.
//!
//! Within a step, each link has a *level*: it lets each of its flows send up to the same number of
//! bytes, and a flow that has fewer bytes left takes only those. On one link that is exact for a
//! step of any length. The error comes from flows whose bottleneck changes within a step, so it
//! shrinks with the steps.
//!
//! One number, the *coarseness*, scales all that is allowed: the share of a task's flows that end
//! in a step, and how far the levels may be from fair. The last few flows of a task decide its
//! finish, so they are *tracked*: a step ends where one of them does.
//!
//! # Example
//!
//! Four flows with 1, 2, 9 and 9 GB left share a link of 10 GB/s, and the step is 1 s long. The
//! link is full at the level x for which min(1, x) + min(2, x) + 2 × min(9, x) = 10, so x is 3.5
//! GB. The two small flows end within the step, and the large ones have 5.5 GB left.
//!
//! Exact play needs two events to get there. All four flows go at 2.5 GB/s until the first ends at
//! 0.4 s, three go at 3.33 GB/s until the second ends at 0.7 s, and two go at 5 GB/s for the
//! remaining 0.3 s. Each large flow has then sent 1 + 1 + 1.5 = 3.5 GB, as in the single step.

mod active_table;
mod active_task;
mod levels;
mod solving;

use super::player::ScheduledFlow;
use super::sharing::{BeginningFlow, EndedFlow, InterruptCheck};
use super::transfers::{EngineError, RANGE, Transfers};
use crate::threads;
use active_table::{ActiveTable, EndInStep, TableSource, allow_for_rising_rates};
use active_task::{ActiveTask, tables_of_crowd, tables_of_flows};
use levels::LinkLevels;

/// A flow that joins a large task may be delayed by this share of a usual step, times the
/// coarseness.
const JOINING_DELAY: f64 = 0.125;
const WORK_WORTH_THREADS: usize = 100_000;

pub struct Stepper<'a> {
    transfers: &'a Transfers,
    coarseness: f64,
    levels: LinkLevels,
    active_tasks: Vec<ActiveTask>,
    /// The number of flows of crowds that have ended.
    pub ended_in_crowds: usize,
}

/// A table, as a pass over the flows sees it.
struct TableInPass<'m> {
    table: &'m mut ActiveTable,
    is_tracked: bool,
}

/// What happened to one table's flows in a step.
struct TableProgress {
    source: TableSource,
    /// The flows that ended, if each is a transfer.
    ended: Vec<EndedFlow>,
    ended_count: usize,
    /// For a table of a crowd: when its last flow ended. It is meaningful only once they all have.
    last_end: f64,
}

impl<'a> Stepper<'a> {
    pub fn new(transfers: &'a Transfers, coarseness: f64) -> Self {
        let levels = LinkLevels::new(
            transfers.capacity.iter().map(|capacity| capacity.min(RANGE)).collect(),
        );
        Self { transfers, coarseness, levels, active_tasks: Vec::new(), ended_in_crowds: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.active_tasks.is_empty()
    }

    /// Adds transfers to the flows under way. `began` says, by transfer, when each one began.
    pub fn begin(&mut self, flows: &mut [BeginningFlow], began: &[f64]) {
        let transfers = self.transfers;
        let key = |&BeginningFlow { flow, .. }: &BeginningFlow| {
            (transfers.task_of(flow), transfers.crowd(flow).is_some())
        };
        flows.sort_by_key(key);
        for alike in flows.chunk_by(|a, b| key(a) == key(b)) {
            let (task, are_crowds) = key(&alike[0]);
            let tables = if are_crowds {
                let crowds = alike
                    .iter()
                    .filter_map(|&BeginningFlow { flow, .. }| Some((flow, transfers.crowd(flow)?)));
                crowds
                    .flat_map(|(transfer, crowd)| tables_of_crowd(transfers, transfer, crowd))
                    .collect()
            } else {
                tables_of_flows(transfers, alike)
            };
            for (link, coefficient) in tables.iter().flat_map(ActiveTable::coefficients) {
                self.levels.admit(link, coefficient);
            }
            let known = self.active_tasks.iter().position(|active| active.task == task);
            let index = known.unwrap_or_else(|| {
                let began = began[alike[0].flow as usize];
                self.active_tasks.push(ActiveTask { task, began, tables: Vec::new(), peak: 0 });
                self.active_tasks.len() - 1
            });
            let active = &mut self.active_tasks[index];
            active.tables.extend(tables);
            active.peak = active.peak.max(active.len());
        }
    }

    /// Removes and returns all the transfers under way if exact sharing should take them over,
    /// which is once no task has many flows.
    ///
    /// It also does so if flows are still `joining` a single task that has thinned out, since those
    /// may be quicker to play exactly. Crowds are never handed back.
    pub fn hand_back(&mut self, joining: bool) -> Option<Vec<BeginningFlow>> {
        let has_no_crowd = |task: &ActiveTask| {
            task.tables.iter().all(|table| table.source == TableSource::Transfers)
        };
        let has_thinned =
            |task: &ActiveTask| self.active_tasks.len() == 1 && task.len() < task.peak / 2;
        let is_small = |task: &ActiveTask| task.is_tracked() || (joining && has_thinned(task));
        if !self.active_tasks.iter().all(|task| is_small(task) && has_no_crowd(task)) {
            return None;
        }
        let flows = self
            .bytes_left()
            .map(|(flow, bytes)| BeginningFlow { flow: flow as u32, bytes })
            .collect();
        self.active_tasks.clear();
        self.levels.forget();
        Some(flows)
    }

    /// Plays one step from `now`, and returns the time at which it ends. That is `end` at the
    /// latest, and no later than the `next` beginning, unless that transfer can wait a little.
    ///
    /// Appends to `ended` the transfers that were sent in the step.
    pub fn step(
        &mut self,
        now: f64,
        end: f64,
        next: Option<ScheduledFlow>,
        ended: &mut Vec<EndedFlow>,
        check_interrupt: InterruptCheck,
    ) -> Result<f64, EngineError> {
        let usual = self.step_limits(now).usual;
        let end = next.map_or(end, |next| {
            let task = self.transfers.task_of(next.flow);
            let joins =
                self.active_tasks.iter().any(|active| active.task == task && !active.is_tracked());
            let delay = if joins { JOINING_DELAY * self.coarseness * usual } else { 0.0 };
            end.min(next.begins.value().max(now + delay))
        });
        let length = self.solve(now, usual.min(end - now), check_interrupt)?;
        self.levels.end_step(length);
        self.advance(now, length, ended);
        if self.is_idle() {
            self.levels.forget();
        }
        Ok(if length < end - now { now + length } else { end })
    }

    /// Returns the transfers under way, each with the bytes that it has left. A crowd appears once
    /// for each of its flows, with the same share of its size as that flow has left.
    pub fn bytes_left(&self) -> impl Iterator<Item = (usize, f64)> {
        self.tables().flat_map(move |table| {
            (0..table.len()).map(move |flow| {
                let number = table.numbers[flow] as usize;
                let left = table.bytes_left(flow);
                match table.source {
                    TableSource::Transfers => (number, left),
                    TableSource::Crowd { transfer, index } => {
                        let crowd = &self.transfers.crowds[&transfer];
                        let size = crowd.tables[index].size[number];
                        (transfer as usize, left * crowd.mean_size / f64::from(size))
                    }
                }
            })
        })
    }

    /// Returns the bytes that the flows under way have yet to put on each link. A link may appear
    /// more than once.
    pub fn loads_left(&self) -> impl Iterator<Item = (u32, f64)> {
        self.tables().flat_map(|table| table.sum_on_links(|flow| table.bytes_left(flow)))
    }

    /// Visits the links of the crowds' flows that are under way. A link may be visited more than
    /// once.
    ///
    /// `visit` gets the crowd's transfer, the link, the flows' summed coefficients on the link, and
    /// the bytes that they put on it from beginning to end.
    pub fn crowd_flows(&self, mut visit: impl FnMut(usize, u32, f64, f64)) {
        for table in self.tables() {
            let TableSource::Crowd { transfer, index } = table.source else { continue };
            let crowd = &self.transfers.crowds[&transfer];
            let sizes = &crowd.tables[index].size;
            let unit = self.transfers.size[transfer as usize] / crowd.mean_size;
            let full_size = |flow: usize| f64::from(sizes[table.numbers[flow] as usize]) * unit;
            let coefficients = table.sum_on_links(|_| 1.0);
            for ((link, coefficient), (_, bytes)) in coefficients.zip(table.sum_on_links(full_size))
            {
                visit(transfer as usize, link, coefficient, bytes);
            }
        }
    }

    fn tables(&self) -> impl Iterator<Item = &ActiveTable> {
        self.active_tasks.iter().flat_map(|task| &task.tables)
    }

    /// Plays the step whose levels have been found, and drops the flows that end in it.
    fn advance(&mut self, now: f64, length: f64, ended: &mut Vec<EndedFlow>) {
        let progress =
            on_each_table(&mut self.active_tasks, |TableInPass { table, is_tracked }| {
                let flows_before = table.len();
                let mut ends = Vec::new();
                let mut last_share = 0.0;
                if table.source == TableSource::Transfers {
                    table.advance(|flow, has_ended, share| {
                        if has_ended {
                            ends.push(EndInStep { flow, share: share.into() });
                        }
                    });
                } else {
                    table.advance(|_, _, share| {
                        last_share = if share > last_share { share } else { last_share };
                    });
                }
                if !is_tracked {
                    allow_for_rising_rates(&mut ends, table.len());
                }
                let with_time =
                    |EndInStep { flow, share }| EndedFlow { flow, time: now + length * share };
                TableProgress {
                    source: table.source,
                    ended: ends.into_iter().map(with_time).collect(),
                    ended_count: flows_before - table.len(),
                    last_end: now + length * f64::from(last_share),
                }
            });
        // Every crowd is listed here at first, and those that still have flows are removed below.
        let mut ended_crowds: Vec<EndedFlow> = Vec::new();
        for table in progress {
            ended.extend(table.ended);
            if let TableSource::Crowd { transfer, .. } = table.source {
                self.ended_in_crowds += table.ended_count;
                match ended_crowds.last_mut().filter(|crowd| crowd.flow == transfer) {
                    Some(crowd) => crowd.time = crowd.time.max(table.last_end),
                    None => ended_crowds.push(EndedFlow { flow: transfer, time: table.last_end }),
                }
            }
        }
        self.active_tasks.iter_mut().for_each(|task| task.tables.retain(|table| table.len() > 0));
        self.active_tasks.retain(|task| !task.tables.is_empty());
        for table in self.tables() {
            if let TableSource::Crowd { transfer, .. } = table.source {
                ended_crowds.retain(|crowd| crowd.flow != transfer);
            }
        }
        ended.extend(ended_crowds);
    }
}

fn all_tables(tasks: &mut [ActiveTask]) -> impl Iterator<Item = TableInPass<'_>> {
    tasks.iter_mut().flat_map(|task| {
        let is_tracked = task.is_tracked();
        task.tables.iter_mut().map(move |table| TableInPass { table, is_tracked })
    })
}

/// Does a pass over each table, on all cores if there is enough work.
fn on_each_table<R: Send>(
    tasks: &mut [ActiveTask],
    pass: impl Fn(TableInPass) -> R + Sync,
) -> Vec<R> {
    let tables: Vec<TableInPass> = all_tables(tasks).collect();
    if tables.iter().map(|entry| entry.table.work()).sum::<usize>() < WORK_WORTH_THREADS {
        return tables.into_iter().map(pass).collect();
    }
    threads::map(tables, pass)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Accuracy, bytes_left, unwatched};
    use crate::examples::GB;

    #[test]
    fn one_step_of_the_example_leaves_what_exact_play_leaves() {
        let mut transfers = Transfers { capacity: vec![10.0 * GB], ..Transfers::default() };
        let mut flows = Vec::new();
        for (flow, bytes) in (0..).zip([1.0 * GB, 2.0 * GB, 9.0 * GB, 9.0 * GB]) {
            transfers.push(bytes, &[(0, 1.0)]);
            flows.push(BeginningFlow { flow, bytes });
        }
        let is_near = |bytes: f64, gigabytes: f64| (bytes / GB - gigabytes).abs() < 1e-4;

        let mut table = tables_of_flows(&transfers, &flows).remove(0);
        let mut levels = LinkLevels::new(transfers.capacity.clone());
        levels.admit(0, 4.0);
        for _pass in 0..30 {
            table.sum_rates(&levels.by_link, 1.0, false);
            levels.start_pass();
            table.add_to(&mut levels, false);
            levels.correct(1.0);
        }
        assert!(is_near(levels.by_link[0], 3.5));
        table.advance(|_, _, _| {});
        assert_eq!(table.numbers, [2, 3]);
        assert!(is_near(table.bytes_left(0), 5.5) && is_near(table.bytes_left(1), 5.5));

        let exact = bytes_left(&transfers, 1.0, Accuracy::EXACT, &mut unwatched).unwrap();
        assert!(
            exact
                .into_iter()
                .zip([0.0, 0.0, 5.5, 5.5])
                .all(|(left, expected)| is_near(left, expected))
        );
    }
}
