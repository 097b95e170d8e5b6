//! Drops the sends that serve no purpose, and replaces the start times of the others with
//! dependencies.

use rustc_hash::FxHashMap;

use super::clock::TimedSend;
use super::{Chunks, Network, SendHops, SynthesisError};
use crate::ragged::Ragged;

/// A list of sends, in which each send comes after all those that it waits for.
pub struct SendPlan {
    pub hops: SendHops,
    pub chunk: Vec<u32>,
    pub hop: Vec<u32>,
    /// By send: the send that brings its chunk, unless it starts at the chunk's origin.
    pub after_arrived: Ragged<u32>,
    /// By send: the sends whose share of its links it takes over.
    pub after_sent: Ragged<u32>,
    /// The planner's estimate of the total time, which is used to compare plans.
    pub time: f64,
}

/// Turns timed sends into a plan. `sends` must be in the order of their starts.
pub fn plan(
    network: &Network,
    hops: SendHops,
    chunks: &Chunks,
    sends: &[TimedSend],
) -> Result<SendPlan, SynthesisError> {
    let bringers = first_arrivals(&hops, chunks, sends);
    let bringer = |send: &TimedSend| bringers.get(&(send.chunk, hops.all[send.hop as usize].src));
    let mut needed = vec![false; sends.len()];
    for (chunk, wanted) in (0..).zip(chunks.wanted.rows()) {
        for &dst in wanted {
            let missing = SynthesisError::NoRoute { src: chunks.origin[chunk as usize], dst };
            needed[*bringers.get(&(chunk, dst)).ok_or(missing)? as usize] = true;
        }
    }
    for (id, send) in sends.iter().enumerate().rev() {
        if let Some(&before) = bringer(send).filter(|_| needed[id]) {
            needed[before as usize] = true;
        }
    }
    let mut channels: Vec<LinkChannels> =
        network.bandwidth.iter().map(|&rate| LinkChannels::idle(rate)).collect();
    let mut after_arrived = Ragged::default();
    let mut after_sent = Ragged::default();
    let mut renumbered = vec![0; sends.len()];
    let mut kept = Vec::<TimedSend>::new();
    for (id, send) in sends.iter().enumerate().filter(|&(id, _)| needed[id]) {
        renumbered[id] = kept.len() as u32;
        let mut ahead = Vec::new();
        for &link in &hops.links[send.hop as usize] {
            channels[link as usize].take(send, renumbered[id], &mut ahead);
        }
        let brought_by = bringer(send).map(|&before| renumbered[before as usize]);
        let chunk_ready = brought_by.map_or(0.0, |before| kept[before as usize].arrived);
        let start =
            ahead.iter().map(|&before| kept[before as usize].sent).fold(chunk_ready, f64::max);
        let moved_up_by = send.start - start;
        kept.push(TimedSend {
            start,
            sent: send.sent - moved_up_by,
            arrived: send.arrived - moved_up_by,
            ..*send
        });
        after_arrived.push(brought_by);
        after_sent.push(ahead);
    }
    let time = kept.iter().map(|send| send.arrived).fold(0.0, f64::max);
    let (chunk, hop) = kept.iter().map(|send| (send.chunk, send.hop)).unzip();
    Ok(SendPlan { hops, chunk, hop, after_arrived, after_sent, time })
}

/// Returns, for each `(chunk, GPU)`, the send that first brings the chunk to that GPU.
fn first_arrivals(
    hops: &SendHops,
    chunks: &Chunks,
    sends: &[TimedSend],
) -> FxHashMap<(u32, u32), u32> {
    let mut first = FxHashMap::with_capacity_and_hasher(sends.len(), Default::default());
    for (id, send) in (0..).zip(sends) {
        let dst = hops.all[send.hop as usize].dst;
        if dst != chunks.origin[send.chunk as usize] {
            let best = first.entry((send.chunk, dst)).or_insert(id);
            if send.arrived < sends[*best as usize].arrived {
                *best = id;
            }
        }
    }
    first
}

/// A part of a link's bandwidth, with the send that used it last.
struct Channel {
    rate: f64,
    free_at: f64,
    user: Option<u32>,
}

/// A link's bandwidth, split by the sends that used it last.
struct LinkChannels {
    /// Sorted so that the channel that is free first comes last.
    channels: Vec<Channel>,
}

impl LinkChannels {
    fn idle(rate: f64) -> Self {
        Self { channels: vec![Channel { rate, free_at: 0.0, user: None }] }
    }

    /// Gives a send its rate from the channels that are free first, and adds their last users to
    /// `ahead`.
    fn take(&mut self, send: &TimedSend, number: u32, ahead: &mut Vec<u32>) {
        let mut lacking = send.rate;
        let epsilon = send.rate * 1e-6;
        while let Some(channel) = self.channels.last_mut().filter(|_| lacking > epsilon) {
            ahead.extend(channel.user.filter(|user| !ahead.contains(user)));
            let taken = channel.rate.min(lacking);
            channel.rate -= taken;
            lacking -= taken;
            if channel.rate <= epsilon {
                self.channels.pop();
            }
        }
        let place = self.channels.partition_point(|channel| channel.free_at > send.sent);
        self.channels
            .insert(place, Channel { rate: send.rate, free_at: send.sent, user: Some(number) });
    }
}
