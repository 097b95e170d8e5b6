//! Follows the dependencies from event to event, or from step to step while traffic is crowded.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::crowding::Crowding;
use super::pauses::Pauses;
use super::routes::Routes;
use super::sharing::{Pause, Sharing};
use super::spraying::SprayedLoads;
use super::stepping::Stepper;
use super::transfers::{EngineError, Transfers};
use super::{Stepping, Timeline, Watcher};
use crate::ragged::Ragged;

/// Events this close, relatively, are one event: rounding must not split a tie into thousands.
const SIMULTANEOUS: f64 = 1e-13;
const WORK_BETWEEN_REPORTS: usize = 1 << 18;

/// A transfer that waits for another, and whether for its arrival too.
#[derive(Clone, Copy, Default)]
struct Follower {
    transfer: u32,
    waits_for_arrival: bool,
}

pub struct Player<'a> {
    transfers: &'a Transfers,
    routes: &'a Routes,
    /// One of these two has all the flows under way.
    sharing: Sharing<'a>,
    stepper: Option<Stepper<'a>>,
    /// It is there only if steps are allowed.
    crowding: Option<Crowding<'a>>,
    /// When the first step began.
    pub stepped_from: Option<f64>,
    sprayed: Option<SprayedLoads<'a>>,
    pauses: Option<Pauses<'a>>,
    followers: Ragged<Follower>,
    /// By transfer: how many others it still waits for.
    waiting: Vec<u32>,
    /// Until a transfer begins, `began` is the earliest that it could, as far as is known.
    timeline: Timeline,
    /// Flows that wait only for their moment, keyed by its bits: those known from the start,
    /// latest first, and those released since.
    timetable: Vec<(u64, u32)>,
    released: BinaryHeap<Reverse<(u64, u32)>>,
    /// Transfers that have just ceased to wait for others.
    ready: Vec<u32>,
    /// The flows that are just beginning, with their bytes, and those just sent, with the moment.
    beginning: Vec<(u32, f64)>,
    ending: Vec<(u32, f64)>,
    /// Flows in the order in which they were sent. Delays are only counted.
    finished: Vec<u32>,
    delays: usize,
    now: f64,
    next_report: usize,
}

impl<'a> Player<'a> {
    pub fn new(
        transfers: &'a Transfers,
        routes: &'a Routes,
        stepping: Option<Stepping>,
    ) -> Result<Self, EngineError> {
        let count = transfers.size.len();
        let followers = followers(transfers);
        let waits = |transfer| {
            (transfers.after_sent[transfer].len() + transfers.after_arrived[transfer].len()) as u32
        };
        let waiting: Vec<u32> = (0..count).map(waits).collect();
        check_acyclic(transfers, &followers, &waiting)?;
        let unknown = vec![f64::INFINITY; count];
        // Adding zero turns −0 into 0, whose bits sort first.
        let began = transfers.start.iter().map(|start| start + 0.0).collect();
        let mut player = Self {
            transfers,
            routes,
            sharing: Sharing::new(routes),
            stepper: None,
            crowding: stepping.map(|stepping| Crowding::new(transfers, stepping)),
            stepped_from: None,
            sprayed: transfers.spraying.as_ref().map(|one| SprayedLoads::new(transfers, one)),
            pauses: transfers.lossless.as_ref().map(Pauses::new),
            followers,
            waiting,
            timeline: Timeline { began, sent: unknown.clone(), arrived: unknown, doubt: None },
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
                player.timetable.push((player.timeline.began[transfer].to_bits(), transfer as u32));
            }
        }
        player.timetable.sort_unstable_by_key(|&entry| Reverse(entry));
        player.release_ready();
        Ok(player)
    }

    /// Plays every event up to `end`, inclusive.
    pub fn play_until(&mut self, end: f64, watcher: Watcher) -> Result<(), EngineError> {
        loop {
            let (done, next) = (self.count_done(), self.next_beginning());
            let mut pause = || tell(watcher, done);
            if let Some(stepper) = self.stepper.as_mut().filter(|stepper| !stepper.is_idle()) {
                if self.now >= end {
                    return Ok(());
                }
                self.now = stepper.step([self.now, end], next, &mut self.ending, &mut pause)?;
                let begins =
                    next.is_some_and(|(_, moment)| moment <= self.now * (1.0 + SIMULTANEOUS));
                if let Some(sprayed) =
                    self.sprayed.as_mut().filter(|_| begins || !self.ending.is_empty())
                {
                    sprayed.follow_crowds(stepper);
                }
            } else {
                let begins = next.map_or(f64::INFINITY, |(_, moment)| moment);
                let now = self.sharing.next_event().min(begins).max(self.now);
                if now > end {
                    return Ok(());
                }
                self.now = now;
                self.sharing.finish(now, self.horizon(), &mut self.ending, &mut pause)?;
            }
            self.end_flows();
            self.begin_flows(&mut pause)?;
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
        tell(watcher, self.count_done())
    }

    pub fn into_timeline(self) -> Timeline {
        self.timeline
    }

    pub fn finished(&self) -> &[u32] {
        &self.finished
    }

    pub fn done_by(&self, time: f64) -> impl Iterator<Item = usize> {
        (0..self.waiting.len()).filter(move |&transfer| self.timeline.sent[transfer] <= time)
    }

    /// The flows under way at the moment played to, with the bytes they have left. A crowd comes
    /// once for each of its flows, with as much of its size as that flow has left.
    pub fn under_way(&self, at: f64) -> impl Iterator<Item = (usize, f64)> {
        let flows = under_way(&self.sharing, &self.stepper, at);
        flows.map(|(flow, left)| (flow, left.min(self.transfers.size[flow])))
    }

    /// Adds to a figure for each link what the flows under way have put on it by that moment.
    pub fn add_carried(&self, at: f64, by_link: &mut [f64]) {
        let (transfers, mut last) = (self.transfers, None);
        for (flow, left) in self.sharing.bytes_left(at) {
            transfers.carry(flow, (transfers.size[flow] - left).max(0.0), by_link);
        }
        let Some(stepper) = &self.stepper else { return };
        for (flow, _) in stepper.bytes_left().filter(|&(flow, _)| last.replace(flow) != Some(flow))
        {
            transfers.carry(flow, transfers.size[flow], by_link);
        }
        stepper.loads_left().for_each(|(link, bytes)| by_link[link as usize] -= bytes);
    }

    fn count_done(&self) -> usize {
        let in_crowds = self.stepper.as_ref().map_or(0, |stepper| stepper.ended_in_crowds);
        self.finished.len() + self.delays + in_crowds
    }

    fn horizon(&self) -> f64 {
        self.now * (1.0 + SIMULTANEOUS)
    }

    /// The flow that begins next, as far as is known, and when.
    fn next_beginning(&self) -> Option<(u32, f64)> {
        let heads =
            self.timetable.last().into_iter().chain(self.released.peek().map(|next| &next.0));
        heads.min().map(|&(bits, flow)| (flow, f64::from_bits(bits)))
    }

    fn end_flows(&mut self) {
        let mut ending = std::mem::take(&mut self.ending);
        for &(flow, _) in &ending {
            self.finished.push(flow);
            self.sprayed.iter_mut().for_each(|sprayed| sprayed.end(flow as usize));
            self.pauses.iter_mut().for_each(|pauses| pauses.end(flow as usize));
            self.crowding.iter_mut().for_each(|crowding| crowding.end(flow));
        }
        for (flow, moment) in ending.drain(..).map(|(flow, moment)| (flow as usize, moment)) {
            let (began, sent) = (self.timeline.began[flow], moment.max(self.timeline.began[flow]));
            let held_until = self.pauses.as_ref().map_or(0.0, |pauses| pauses.held_until[flow]);
            let late = self.sprayed.as_ref().map_or(0.0, |loads| loads.delay(flow, sent - began));
            self.mark_sent(flow, sent.max(held_until), sent + late);
        }
        self.ending = ending;
        self.release_ready();
    }

    fn begin_flows(&mut self, pause: Pause) -> Result<(), EngineError> {
        let (transfers, horizon) = (self.transfers, self.horizon());
        let is_due = |&(bits, _): &(u64, u32)| bits <= horizon.to_bits();
        self.beginning.clear();
        while let Some((_, flow)) = self.timetable.pop_if(|next| is_due(next)) {
            self.beginning.push((flow, transfers.size[flow as usize]));
        }
        while let Some(&Reverse((_, flow))) = self.released.peek().filter(|next| is_due(&next.0)) {
            self.released.pop();
            self.beginning.push((flow, transfers.size[flow as usize]));
        }
        for &(flow, _) in &self.beginning {
            self.sprayed.iter_mut().for_each(|sprayed| sprayed.begin(flow as usize));
            self.pauses.iter_mut().for_each(|pauses| pauses.begin(flow as usize));
        }
        self.hand_over(pause)
    }

    /// Gives the beginning flows to the stepper while traffic is crowded, and else to `sharing`.
    fn hand_over(&mut self, pause: Pause) -> Result<(), EngineError> {
        let is_stepping = self.stepper.as_ref().is_some_and(|stepper| !stepper.is_idle());
        let crowding = self.crowding.as_mut();
        let is_crowded = crowding.is_some_and(|one| one.begin(&self.beginning, self.sharing.work));
        let Some(crowding) = self.crowding.as_ref().filter(|_| is_crowded || is_stepping) else {
            return self.sharing.begin(self.now, &self.beginning, pause);
        };
        if self.sharing.next_event() < f64::INFINITY {
            let flows = self.sharing.bytes_left(self.now);
            self.beginning.extend(flows.map(|(flow, left)| (flow as u32, left)));
            (self.sharing, self.next_report) = (Sharing::new(self.routes), WORK_BETWEEN_REPORTS);
        }
        self.stepped_from.get_or_insert(self.now);
        let new = || Stepper::new(self.transfers, crowding.stepping.coarseness);
        let stepper = self.stepper.get_or_insert_with(new);
        stepper.begin(&mut self.beginning, &self.timeline.began);
        let flows = stepper.hand_back(!self.beginning.is_empty()).unwrap_or_default();
        self.sharing.begin(self.now, &flows, pause)
    }

    /// A delay needs no event: once it is ready, all its times are known.
    fn release_ready(&mut self) {
        while let Some(transfer) = self.ready.pop() {
            let began = self.timeline.began[transfer as usize];
            if self.routes.hops(transfer as usize).is_empty() {
                self.delays += 1;
                self.mark_sent(transfer as usize, began, began);
            } else {
                self.released.push(Reverse((began.to_bits(), transfer)));
            }
        }
    }

    /// Its last packet has left the switches' queues by `dequeued`.
    fn mark_sent(&mut self, transfer: usize, sent: f64, dequeued: f64) {
        let least = self.transfers.least_time.get(transfer);
        let sent = least.map_or(sent, |least| sent.max(self.timeline.began[transfer] + least));
        let arrived = sent.max(dequeued) + self.transfers.latency[transfer];
        (self.timeline.sent[transfer], self.timeline.arrived[transfer]) = (sent, arrived);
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

fn tell(watcher: Watcher, done: usize) -> Result<(), EngineError> {
    watcher(done).continue_value().ok_or(EngineError::Stopped)
}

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
    // Whatever is stuck waits for something else that is stuck, so walking back finds a cycle.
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
