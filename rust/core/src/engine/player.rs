//! Follows the dependencies between transfers from event to event, or from step to step while
//! traffic is crowded.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::crowding::CrowdingDetector;
use super::pauses::PauseTracker;
use super::routes::Routes;
use super::sharing::{BeginningFlow, EndedFlow, InterruptCheck, Sharing};
use super::spraying::SprayedLoads;
use super::stepping::Stepper;
use super::transfers::{EngineError, Transfers};
use super::{StepSettings, Timeline, Watcher};
use crate::float_key::FloatKey;
use crate::ragged::Ragged;

/// Events within this relative distance are one event, so that rounding does not split a tie into
/// thousands of events.
const SIMULTANEOUS: f64 = 1e-13;
const WORK_BETWEEN_REPORTS: usize = 1 << 18;

/// A transfer that waits for another.
#[derive(Clone, Copy, Default)]
struct Follower {
    transfer: u32,
    /// Whether it waits until the other has arrived, or only until the other has been sent.
    waits_for_arrival: bool,
}

/// A flow that waits for nothing but its time to begin. It sorts by that time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScheduledFlow {
    pub begins: FloatKey,
    pub flow: u32,
}

pub struct Player<'a> {
    transfers: &'a Transfers,
    routes: &'a Routes,
    /// At any moment, either this or `stepper` has all the flows under way.
    sharing: Sharing<'a>,
    stepper: Option<Stepper<'a>>,
    /// This is `None` unless steps are allowed.
    crowding: Option<CrowdingDetector<'a>>,
    /// When the first step began.
    pub stepped_from: Option<f64>,
    sprayed: Option<SprayedLoads<'a>>,
    pauses: Option<PauseTracker<'a>>,
    followers: Ragged<Follower>,
    /// By transfer: how many others it still waits for.
    waiting: Vec<u32>,
    /// Until a transfer begins, its `began` is the earliest time at which it could, as far as is
    /// known.
    timeline: Timeline,
    /// The flows that depend on no other transfer, with the latest first.
    timetable: Vec<ScheduledFlow>,
    /// The flows whose dependencies have been met during the run.
    released: BinaryHeap<Reverse<ScheduledFlow>>,
    /// The transfers whose last dependency has just been met.
    ready: Vec<u32>,
    /// The flows that begin at the current event.
    beginning: Vec<BeginningFlow>,
    /// The flows that have been sent at the current event.
    ending: Vec<EndedFlow>,
    /// The flows that have been sent, in that order.
    finished: Vec<u32>,
    /// The number of pure delays that are done.
    delays: usize,
    now: f64,
    /// The value of `Sharing::work` at which the watcher is next called.
    next_report: usize,
}

impl<'a> Player<'a> {
    pub fn new(
        transfers: &'a Transfers,
        routes: &'a Routes,
        stepping: Option<StepSettings>,
    ) -> Result<Self, EngineError> {
        let count = transfers.size.len();
        let followers = followers(transfers);
        let waits = |transfer| {
            (transfers.after_sent[transfer].len() + transfers.after_arrived[transfer].len()) as u32
        };
        let waiting: Vec<u32> = (0..count).map(waits).collect();
        check_acyclic(transfers, &followers, &waiting)?;
        let unknown = vec![f64::INFINITY; count];
        // Adding zero turns −0 into 0, which sorts first as a `FloatKey`.
        let began = transfers.start.iter().map(|start| start + 0.0).collect();
        let mut player = Self {
            transfers,
            routes,
            sharing: Sharing::new(routes),
            stepper: None,
            crowding: stepping.map(|stepping| CrowdingDetector::new(transfers, stepping)),
            stepped_from: None,
            sprayed: transfers
                .spraying
                .as_ref()
                .map(|spraying| SprayedLoads::new(transfers, spraying)),
            pauses: transfers.lossless.as_ref().map(PauseTracker::new),
            followers,
            waiting,
            timeline: Timeline {
                began,
                sent: unknown.clone(),
                arrived: unknown,
                error_estimate: None,
            },
            timetable: Vec::new(),
            released: BinaryHeap::new(),
            ready: Vec::new(),
            beginning: Vec::new(),
            ending: Vec::new(),
            finished: Vec::with_capacity(count),
            delays: 0,
            now: 0.0,
            next_report: WORK_BETWEEN_REPORTS,
        };
        for transfer in (0..count).rev().filter(|&transfer| player.waiting[transfer] == 0) {
            if routes.hops(transfer).is_empty() {
                player.ready.push(transfer as u32);
            } else {
                let begins = FloatKey::new(player.timeline.began[transfer]);
                player.timetable.push(ScheduledFlow { begins, flow: transfer as u32 });
            }
        }
        player.timetable.sort_unstable_by_key(|&entry| Reverse(entry));
        player.release_ready();
        Ok(player)
    }

    /// Plays every event up to and including the time `end`.
    pub fn play_until(&mut self, end: f64, watcher: Watcher) -> Result<(), EngineError> {
        loop {
            let done = self.count_done();
            let next = self.next_beginning();
            let mut check_interrupt = || call_watcher(watcher, done);
            if let Some(stepper) = self.stepper.as_mut().filter(|stepper| !stepper.is_idle()) {
                if self.now >= end {
                    return Ok(());
                }
                self.now =
                    stepper.step(self.now, end, next, &mut self.ending, &mut check_interrupt)?;
                let horizon = self.now * (1.0 + SIMULTANEOUS);
                let any_begins = next.is_some_and(|next| next.begins.value() <= horizon);
                if let Some(sprayed) = &mut self.sprayed
                    && (any_begins || !self.ending.is_empty())
                {
                    sprayed.follow_crowds(stepper);
                }
            } else {
                let begins = next.map_or(f64::INFINITY, |next| next.begins.value());
                let now = self.sharing.next_event().min(begins).max(self.now);
                if now > end {
                    return Ok(());
                }
                self.now = now;
                self.sharing.finish(now, self.horizon(), &mut self.ending, &mut check_interrupt)?;
            }
            self.end_flows();
            self.begin_flows(&mut check_interrupt)?;
            while !self.sharing.settle(self.next_report) {
                self.next_report = self.sharing.work + WORK_BETWEEN_REPORTS;
                self.report(watcher)?;
            }
            if let Some(pauses) = self.pauses.as_mut().filter(|pauses| pauses.is_due()) {
                pauses.review(self.now, under_way(&self.sharing, &self.stepper, self.now));
                self.report(watcher)?;
            }
        }
    }

    pub fn report(&self, watcher: Watcher) -> Result<(), EngineError> {
        call_watcher(watcher, self.count_done())
    }

    pub fn into_timeline(self) -> Timeline {
        self.timeline
    }

    pub fn finished(&self) -> &[u32] {
        &self.finished
    }

    /// Returns the transfers that have been sent by a time.
    pub fn done_by(&self, time: f64) -> impl Iterator<Item = usize> {
        (0..self.waiting.len()).filter(move |&transfer| self.timeline.sent[transfer] <= time)
    }

    /// Returns the flows under way, each with the bytes that it has left. `at` must be the time
    /// that has been played to.
    ///
    /// A crowd appears once for each of its flows, with the same share of its size as that flow has
    /// left.
    pub fn under_way(&self, at: f64) -> impl Iterator<Item = (usize, f64)> {
        let flows = under_way(&self.sharing, &self.stepper, at);
        flows.map(|(flow, left)| (flow, left.min(self.transfers.size[flow])))
    }

    /// Adds to `by_link` the bytes that the flows under way have put on each link by the time `at`.
    pub fn add_carried(&self, at: f64, by_link: &mut [f64]) {
        let transfers = self.transfers;
        for (flow, left) in self.sharing.bytes_left(at) {
            transfers.carry(flow, (transfers.size[flow] - left).max(0.0), by_link);
        }
        let Some(stepper) = &self.stepper else { return };
        // A crowd appears once for each of its flows, but must be counted only once.
        let mut previous = None;
        for (flow, _) in stepper.bytes_left() {
            if previous != Some(flow) {
                transfers.carry(flow, transfers.size[flow], by_link);
            }
            previous = Some(flow);
        }
        stepper.loads_left().for_each(|(link, bytes)| by_link[link as usize] -= bytes);
    }

    fn count_done(&self) -> usize {
        let in_crowds = self.stepper.as_ref().map_or(0, |stepper| stepper.ended_in_crowds);
        self.finished.len() + self.delays + in_crowds
    }

    /// Returns the latest time that still counts as now.
    fn horizon(&self) -> f64 {
        self.now * (1.0 + SIMULTANEOUS)
    }

    /// Returns the flow that begins next, as far as is known.
    fn next_beginning(&self) -> Option<ScheduledFlow> {
        let released = self.released.peek().map(|Reverse(next)| next);
        self.timetable.last().into_iter().chain(released).min().copied()
    }

    fn end_flows(&mut self) {
        let mut ending = std::mem::take(&mut self.ending);
        for &EndedFlow { flow, .. } in &ending {
            self.finished.push(flow);
            if let Some(sprayed) = &mut self.sprayed {
                sprayed.end(flow as usize);
            }
            if let Some(pauses) = &mut self.pauses {
                pauses.end(flow as usize);
            }
            if let Some(crowding) = &mut self.crowding {
                crowding.end(flow);
            }
        }
        for ended in ending.drain(..) {
            let flow = ended.flow as usize;
            let began = self.timeline.began[flow];
            let sent = ended.time.max(began);
            let held_until = self.pauses.as_ref().map_or(0.0, |pauses| pauses.held_until[flow]);
            let spray_delay =
                self.sprayed.as_ref().map_or(0.0, |loads| loads.delay(flow, sent - began));
            self.mark_sent(flow, sent.max(held_until), sent + spray_delay);
        }
        self.ending = ending;
        self.release_ready();
    }

    fn begin_flows(&mut self, check_interrupt: InterruptCheck) -> Result<(), EngineError> {
        let transfers = self.transfers;
        let horizon = self.horizon();
        let is_due = |next: &ScheduledFlow| next.begins <= FloatKey::new(horizon);
        let whole = |flow: u32| BeginningFlow { flow, bytes: transfers.size[flow as usize] };
        self.beginning.clear();
        while let Some(next) = self.timetable.pop_if(|next| is_due(next)) {
            self.beginning.push(whole(next.flow));
        }
        while let Some(&Reverse(next)) = self.released.peek()
            && is_due(&next)
        {
            self.released.pop();
            self.beginning.push(whole(next.flow));
        }
        for &BeginningFlow { flow, .. } in &self.beginning {
            if let Some(sprayed) = &mut self.sprayed {
                sprayed.begin(flow as usize);
            }
            if let Some(pauses) = &mut self.pauses {
                pauses.begin(flow as usize);
            }
        }
        self.hand_over(check_interrupt)
    }

    /// Gives the beginning flows to the stepper while traffic is crowded, and otherwise to
    /// `sharing`. The flows under way move along if that choice changes.
    fn hand_over(&mut self, check_interrupt: InterruptCheck) -> Result<(), EngineError> {
        let is_stepping = self.stepper.as_ref().is_some_and(|stepper| !stepper.is_idle());
        let crowding = self.crowding.as_mut();
        let is_crowded =
            crowding.is_some_and(|crowding| crowding.begin(&self.beginning, self.sharing.work));
        let Some(crowding) = self.crowding.as_ref().filter(|_| is_crowded || is_stepping) else {
            return self.sharing.begin(self.now, &self.beginning, check_interrupt);
        };
        if self.sharing.next_event() < f64::INFINITY {
            let flows = self.sharing.bytes_left(self.now);
            self.beginning
                .extend(flows.map(|(flow, bytes)| BeginningFlow { flow: flow as u32, bytes }));
            self.sharing = Sharing::new(self.routes);
            self.next_report = WORK_BETWEEN_REPORTS;
        }
        self.stepped_from.get_or_insert(self.now);
        let new = || Stepper::new(self.transfers, crowding.stepping.coarseness);
        let stepper = self.stepper.get_or_insert_with(new);
        stepper.begin(&mut self.beginning, &self.timeline.began);
        let flows = stepper.hand_back(!self.beginning.is_empty()).unwrap_or_default();
        self.sharing.begin(self.now, &flows, check_interrupt)
    }

    /// Schedules the transfers that are ready. A pure delay needs no event, because all its times
    /// are known once it is ready.
    fn release_ready(&mut self) {
        while let Some(transfer) = self.ready.pop() {
            let began = self.timeline.began[transfer as usize];
            if self.routes.hops(transfer as usize).is_empty() {
                self.delays += 1;
                self.mark_sent(transfer as usize, began, began);
            } else {
                self.released
                    .push(Reverse(ScheduledFlow { begins: FloatKey::new(began), flow: transfer }));
            }
        }
    }

    /// Records a transfer's times, and tells the transfers that wait for it. `dequeued` is when its
    /// last packet has left the switches' queues.
    fn mark_sent(&mut self, transfer: usize, sent: f64, dequeued: f64) {
        let least = self.transfers.least_time.get(transfer);
        let sent = least.map_or(sent, |least| sent.max(self.timeline.began[transfer] + least));
        let arrived = sent.max(dequeued) + self.transfers.latency[transfer];
        self.timeline.sent[transfer] = sent;
        self.timeline.arrived[transfer] = arrived;
        for follower in &self.followers[transfer] {
            let next = follower.transfer as usize;
            let began = &mut self.timeline.began[next];
            *began = began.max(if follower.waits_for_arrival { arrived } else { sent });
            self.waiting[next] -= 1;
            if self.waiting[next] == 0 {
                self.ready.push(follower.transfer);
            }
        }
    }
}

fn under_way(
    sharing: &Sharing,
    stepper: &Option<Stepper>,
    at: f64,
) -> impl Iterator<Item = (usize, f64)> {
    sharing.bytes_left(at).chain(stepper.iter().flat_map(Stepper::bytes_left))
}

fn call_watcher(watcher: Watcher, done: usize) -> Result<(), EngineError> {
    watcher(done).continue_value().ok_or(EngineError::Stopped)
}

/// Returns, for each transfer, the transfers that wait for it.
fn followers(transfers: &Transfers) -> Ragged<Follower> {
    let count = transfers.size.len();
    let kinds = [(&transfers.after_sent, false), (&transfers.after_arrived, true)];
    let pairs = kinds.into_iter().flat_map(|(awaited, waits_for_arrival)| {
        let rows = if awaited.values().is_empty() { 0 } else { count };
        (0..rows).flat_map(move |row| {
            let follower = Follower { transfer: row as u32, waits_for_arrival };
            awaited[row].iter().map(move |&leader| (leader, follower))
        })
    });
    Ragged::grouped(count, pairs)
}

/// Fails if the dependencies have a cycle, and names a transfer on that cycle.
fn check_acyclic(
    transfers: &Transfers,
    followers: &Ragged<Follower>,
    waiting: &[u32],
) -> Result<(), EngineError> {
    let count = waiting.len();
    if (0..count).all(|transfer| transfers.awaited(transfer).all(|other| other < transfer as u32)) {
        return Ok(());
    }
    let mut waiting = waiting.to_vec();
    let mut ready: Vec<usize> = (0..count).filter(|&transfer| waiting[transfer] == 0).collect();
    while let Some(transfer) = ready.pop() {
        for next in followers[transfer].iter().map(|follower| follower.transfer as usize) {
            waiting[next] -= 1;
            if waiting[next] == 0 {
                ready.push(next);
            }
        }
    }
    // Every stuck transfer waits for another stuck one, so walking back from any of them finds a
    // cycle.
    let mut visited = vec![false; count];
    let mut stuck = waiting.iter().position(|&others| others > 0);
    while let Some(flow) = stuck {
        if std::mem::replace(&mut visited[flow], true) {
            return Err(EngineError::Cycle { flow });
        }
        let mut awaited = transfers.awaited(flow).map(|other| other as usize);
        stuck = awaited.find(|&other| waiting[other] > 0);
    }
    Ok(())
}
