//! Orders routed sends by list scheduling: whenever links are free, the most urgent send whose
//! chunk has arrived starts.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::clock::{SendClock, SendEvent, TimedSend};
use super::{
    Chunks, DirtySet, GreedyParams, Network, Random, RoutedSend, SendHops, SynthesisError,
    check_interrupt,
};
use crate::float_key::FloatKey;
use crate::ragged::Ragged;
use crate::traffic::KeepGoing;

pub fn order(
    network: &Network,
    hops: &SendHops,
    chunks: &Chunks,
    routed: &[RoutedSend],
    params: &GreedyParams,
    keep_going: KeepGoing,
) -> Result<Vec<TimedSend>, SynthesisError> {
    let mut orderer = Orderer::new(network, hops, chunks, routed, params);
    let mut happened = Vec::new();
    loop {
        orderer.start_ready_sends();
        check_interrupt(keep_going)?;
        orderer.clock.advance(&mut happened);
        if happened.is_empty() {
            return Ok(orderer.clock.sends);
        }
        happened.iter().for_each(|&event| orderer.handle(event));
    }
}

/// A routed send that could start. The most urgent is the greatest.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ReadySend {
    urgency: FloatKey,
    id: u32,
}

struct Orderer<'a> {
    network: &'a Network,
    hops: &'a SendHops,
    chunks: &'a Chunks,
    routed: &'a [RoutedSend],
    clock: SendClock<'a>,
    random: Random,
    hops_by_link: Ragged<u32>,
    /// By link: the seconds of work that it has left.
    work: Vec<f64>,
    /// By routed send: the sends that pass its chunk on.
    onward: Ragged<u32>,
    /// By routed send: its urgency, which is never negative.
    urgency: Vec<f64>,
    /// For each of the clock's sends: its index among the routed sends.
    started: Vec<u32>,
    /// By hop: the sends that could start on it.
    ready: Vec<BinaryHeap<ReadySend>>,
    /// The hops for which something has changed.
    dirty: DirtySet,
}

impl<'a> Orderer<'a> {
    fn new(
        network: &'a Network,
        hops: &'a SendHops,
        chunks: &'a Chunks,
        routed: &'a [RoutedSend],
        params: &GreedyParams,
    ) -> Self {
        let mut bringers = FxHashMap::default();
        let mut follows = Vec::new();
        let mut first = Vec::new();
        for (id, send) in (0..).zip(routed) {
            let hop = hops.all[send.hop as usize];
            match bringers.get(&(send.chunk, hop.src)) {
                Some(&bringer) => follows.push((bringer, id)),
                None => first.push(id),
            }
            bringers.insert((send.chunk, hop.dst), id);
        }
        let mut orderer = Self {
            network,
            hops,
            chunks,
            routed,
            clock: SendClock::new(network, hops, params.min_share),
            random: Random::seeded(params.seed),
            hops_by_link: hops.by_link(network.bandwidth.len()),
            work: vec![0.0; network.bandwidth.len()],
            onward: Ragged::grouped(routed.len(), follows.into_iter()),
            urgency: vec![0.0; routed.len()],
            started: Vec::new(),
            ready: vec![BinaryHeap::new(); hops.all.len()],
            dirty: DirtySet::new(hops.all.len()),
        };
        routed.iter().for_each(|&send| orderer.count_work(send, 1.0));
        orderer.set_urgencies(params.shard_order_weight);
        first.into_iter().for_each(|id| orderer.make_ready(id));
        orderer
    }

    /// Adds a send to the work of its links if `sign` is 1, or removes it if `sign` is −1.
    fn count_work(&mut self, send: RoutedSend, sign: f64) {
        for &link in &self.hops.links[send.hop as usize] {
            let size = self.chunks.size[send.chunk as usize];
            self.work[link as usize] += sign * size / self.network.bandwidth[link as usize];
        }
    }

    /// Sets the urgencies. A send is urgent if its chunk has far to go afterwards, or comes early
    /// in its shard.
    fn set_urgencies(&mut self, shard_order_weight: f64) {
        for (id, send) in self.routed.iter().enumerate().rev() {
            let after = self.onward[id].iter().map(|&next| self.urgency[next as usize]);
            let duration =
                self.hops.all[send.hop as usize].time(self.chunks.size[send.chunk as usize]);
            self.urgency[id] = duration + after.fold(0.0, f64::max);
        }
        let span = self.work.iter().copied().fold(0.0, f64::max);
        for (urgency, send) in self.urgency.iter_mut().zip(self.routed) {
            *urgency += shard_order_weight * span * (1.0 - self.chunks.turn[send.chunk as usize]);
            *urgency *= 1.0 + 1e-9 * self.random.share();
        }
    }

    fn make_ready(&mut self, id: u32) {
        let send = self.routed[id as usize];
        if send.not_before * (1.0 - 1e-9) > self.clock.now {
            return self.clock.schedule(send.not_before, SendEvent::Alarm(id));
        }
        let urgency = FloatKey::new(self.urgency[id as usize]);
        self.ready[send.hop as usize].push(ReadySend { urgency, id });
        self.dirty.mark(send.hop);
    }

    fn handle(&mut self, event: SendEvent) {
        match event {
            SendEvent::Alarm(id) => self.make_ready(id),
            SendEvent::Arrived(id) => {
                for index in self.onward.span(self.started[id as usize] as usize) {
                    self.make_ready(self.onward.values()[index]);
                }
            }
            SendEvent::Sent(id) => {
                for &link in &self.hops.links[self.clock.sends[id as usize].hop as usize] {
                    let waiting = self.hops_by_link[link as usize].iter();
                    (waiting.filter(|&&hop| !self.ready[hop as usize].is_empty()))
                        .for_each(|&hop| self.dirty.mark(hop));
                }
            }
        }
    }

    fn start_ready_sends(&mut self) {
        let mut hops = self.dirty.take();
        while !hops.is_empty() {
            let waits = |hop: u32| !self.ready[hop as usize].is_empty();
            hops.retain(|&hop| waits(hop) && self.clock.free_rate(hop).is_some());
            self.start_one_each(&mut hops);
        }
    }

    /// Starts at most one send on each hop. Where hops compete for a switch's ports, those over the
    /// links with the most work left go first.
    fn start_one_each(&mut self, hops: &mut [u32]) {
        hops.sort_by_cached_key(|&hop| {
            let work = self.hops.links[hop as usize].iter().map(|&link| self.work[link as usize]);
            let busiest = work.clone().fold(0.0, f64::max);
            let total = work.fold(0.0, |total, seconds| total + seconds);
            let urgency = self.ready[hop as usize].peek().map_or(0.0, |send| send.urgency.value());
            Reverse(FloatKey::new(urgency + busiest + 0.01 * f64::max(total, 0.0)))
        });
        for &mut hop in hops {
            let Some(rate) = self.clock.free_rate(hop) else { continue };
            let Some(ReadySend { id, .. }) = self.ready[hop as usize].pop() else { continue };
            let send = self.routed[id as usize];
            self.clock.start(send.chunk, self.chunks.size[send.chunk as usize], hop, rate);
            self.count_work(send, -1.0);
            self.started.push(id);
        }
    }
}
