//! Follows the dependencies from event to event.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::pauses::Pauses;
use super::routes::Routes;
use super::sharing::Sharing;
use super::spraying::SprayedLoads;
use super::transfers::{EngineError, Transfers};
use super::{Timeline, Watcher};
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
    sharing: Sharing<'a>,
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
    beginning: Vec<u32>,
    /// Flows in the order in which they were sent. Delays are only counted.
    finished: Vec<u32>,
    delays: usize,
    /// Flows whose moment to begin is not known yet.
    unscheduled: usize,
    tolerance: f64,
    now: f64,
    next_report: usize,
}

impl<'a> Player<'a> {
    pub fn new(
        transfers: &'a Transfers,
        routes: &'a Routes,
        tolerance: f64,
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
            sprayed: transfers.spraying.as_ref().map(|one| SprayedLoads::new(transfers, one)),
            pauses: transfers.lossless.as_ref().map(Pauses::new),
            followers,
            waiting,
            timeline: Timeline { began, sent: unknown.clone(), arrived: unknown },
            timetable: Vec::new(),
            released: BinaryHeap::new(),
            ready: Vec::new(),
            beginning: Vec::new(),
            finished: Vec::with_capacity(count),
            delays: 0,
            unscheduled: routes.hops.rows().filter(|hops| !hops.is_empty()).count(),
            tolerance,
            now: 0.0,
            next_report: WORK_BETWEEN_REPORTS,
        };
        for transfer in (0..count).rev().filter(|&transfer| player.waiting[transfer] == 0) {
            if routes.hops[transfer].is_empty() {
                player.ready.push(transfer as u32);
            } else {
                player.timetable.push((player.timeline.began[transfer].to_bits(), transfer as u32));
            }
        }
        player.timetable.sort_unstable_by_key(|&entry| Reverse(entry));
        player.unscheduled -= player.timetable.len();
        player.release_ready();
        Ok(player)
    }

    /// Plays every event up to `end`, inclusive.
    pub fn play_until(&mut self, end: f64, watcher: Watcher) -> Result<(), EngineError> {
        loop {
            let next = self.sharing.next_event().min(self.next_beginning()).max(self.now);
            if next > end {
                return Ok(());
            }
            self.play_event(next, watcher)?;
            while !self.sharing.settle(self.next_report) {
                self.next_report = self.sharing.work + WORK_BETWEEN_REPORTS;
                self.report(watcher)?;
            }
            if let Some(pauses) = &mut self.pauses
                && pauses.review(next, self.sharing.bytes_left(next))
            {
                self.report(watcher)?;
            }
        }
    }

    pub fn report(&self, watcher: Watcher) -> Result<(), EngineError> {
        tell(watcher, self.finished.len() + self.delays)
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

    /// The flows under way at the moment played to, with the bytes they have left.
    pub fn under_way(&self, at: f64) -> impl Iterator<Item = (usize, f64)> {
        self.sharing.bytes_left(at).map(|(flow, left)| (flow, left.min(self.transfers.size[flow])))
    }

    fn next_beginning(&self) -> f64 {
        let time = |&(bits, _): &(u64, u32)| f64::from_bits(bits);
        let released = self.released.peek().map_or(f64::INFINITY, |next| time(&next.0));
        self.timetable.last().map_or(f64::INFINITY, time).min(released)
    }

    fn play_event(&mut self, now: f64, watcher: Watcher) -> Result<(), EngineError> {
        let done = self.finished.len() + self.delays;
        let mut pause = || tell(watcher, done);
        self.now = now;
        let horizon = now * (1.0 + SIMULTANEOUS);
        let earlier = self.finished.len();
        self.sharing.finish(now, horizon, &mut self.finished, &mut pause)?;
        for &flow in &self.finished[earlier..] {
            self.sprayed.iter_mut().for_each(|sprayed| sprayed.end(flow as usize));
            self.pauses.iter_mut().for_each(|pauses| pauses.end(flow as usize));
        }
        for place in earlier..self.finished.len() {
            let flow = self.finished[place] as usize;
            let (began, sent) = (self.timeline.began[flow], now.max(self.timeline.began[flow]));
            let held_until = self.pauses.as_ref().map_or(0.0, |pauses| pauses.held_until[flow]);
            let late = self.sprayed.as_ref().map_or(0.0, |loads| loads.delay(flow, sent - began));
            self.mark_sent(flow, sent.max(held_until), sent + late);
        }
        self.release_ready();
        let is_due = |&(bits, _): &(u64, u32)| bits <= horizon.to_bits();
        while let Some((_, flow)) = self.timetable.pop_if(|next| is_due(next)) {
            self.beginning.push(flow);
        }
        while let Some(&Reverse(next)) = self.released.peek().filter(|next| is_due(&next.0)) {
            self.released.pop();
            self.beginning.push(next.1);
        }
        self.sharing.begin(&self.beginning, &self.transfers.size, &mut pause)?;
        for flow in self.beginning.drain(..) {
            self.sprayed.iter_mut().for_each(|sprayed| sprayed.begin(flow as usize));
            self.pauses.iter_mut().for_each(|pauses| pauses.begin(flow as usize));
        }
        Ok(())
    }

    /// A delay needs no event: once it is ready, all its times are known.
    fn release_ready(&mut self) {
        while let Some(transfer) = self.ready.pop() {
            let began = self.timeline.began[transfer as usize];
            if self.routes.hops[transfer as usize].is_empty() {
                self.delays += 1;
                self.mark_sent(transfer as usize, began, began);
            } else {
                self.unscheduled -= 1;
                self.released.push(Reverse((began.to_bits(), transfer)));
            }
        }
        // Chains that contend are chaotic: a nudge to one finish can grow a millionfold. So no
        // finish is approximated while it could still decide when another flow begins.
        if self.unscheduled == 0 {
            self.sharing.tolerance = self.tolerance;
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
