//! Pauses (priority flow control) on a lossless network whose flows keep to fixed paths.
//!
//! A switch that has too many bytes waiting from one link pauses that whole link. So a flow can be
//! held up by congestion that lies nowhere on its own path. Max-min sharing still sets the rates.
//! But whenever flows begin, a *review* works out, in `queues`, how long the switches need to let
//! each flow through, and the flow does not count as sent before then.

mod queues;
mod ramps;

use std::ops::Range;

use crate::ragged::Ragged;
use queues::{WaitingStream, drain_times};

/// A review visits every stream under way, and each stream that begins earns this many visits. When
/// the visits run out, reviews are put off, so that their cost stays in proportion to the run.
const VISITS_PER_STREAM: usize = 4;

/// The streams of some transfers. A stream is the packets of one queue pair, on one path.
#[derive(Clone, Debug, Default)]
pub struct Lossless {
    /// The bytes that a switch holds from one link before it pauses that link.
    pub buffer: f64,
    /// The number of visits that reviews may make on top of those that streams earn.
    pub free_visits: usize,
    /// By link. These are the physical links that `paths` name, and not the links of the transfers.
    pub capacity: Vec<f64>,

    /// By stream: its links, in order from the sender.
    pub paths: Ragged<u32>,
    /// By stream: its bytes for each byte of its transfer.
    pub weight: Vec<f64>,
    /// By stream: its share of what its sender has in flight to its receiver.
    pub part: Vec<f64>,

    /// By transfer: the range of its streams. Transfers of one kind have the same streams.
    pub streams: Vec<Range<usize>>,
    /// By transfer: the share of a link's bandwidth that carries its payload.
    pub efficiency: Vec<f64>,
    /// By transfer: the most bytes that a sender has in flight to one receiver.
    pub in_flight: Vec<f64>,
}

pub struct PauseTracker<'a> {
    lossless: &'a Lossless,
    /// By transfer: the earliest moment at which the switches can have let it through.
    pub held_until: Vec<f64>,
    /// The number of transfers under way that have streams.
    transfers: usize,
    /// The number of streams under way.
    streams: usize,
    visits_left: usize,
    /// Whether any stream has begun since the last review.
    has_newcomers: bool,
}

impl<'a> PauseTracker<'a> {
    pub fn new(lossless: &'a Lossless) -> Self {
        Self {
            lossless,
            held_until: vec![0.0; lossless.streams.len()],
            transfers: 0,
            streams: 0,
            visits_left: lossless.free_visits,
            has_newcomers: false,
        }
    }

    pub fn begin(&mut self, flow: usize) {
        let streams = self.lossless.streams[flow].len();
        if streams > 0 {
            self.transfers += 1;
            self.streams += streams;
            self.visits_left += streams * VISITS_PER_STREAM;
            self.has_newcomers = true;
        }
    }

    pub fn end(&mut self, flow: usize) {
        let streams = self.lossless.streams[flow].len();
        if streams > 0 {
            self.transfers -= 1;
            self.streams -= streams;
        }
    }

    /// Returns whether any flows have begun since the last review, and another review can be
    /// afforded.
    pub fn is_due(&self) -> bool {
        self.has_newcomers && self.transfers >= 2 && self.streams <= self.visits_left
    }

    /// Updates `held_until` for the flows under way, each of which is given with its bytes left.
    pub fn review(&mut self, now: f64, under_way: impl Iterator<Item = (usize, f64)>) {
        self.has_newcomers = false;
        self.visits_left -= self.streams;
        let lossless = self.lossless;
        let mut flow_of_stream = Vec::new();
        let mut waiting = Vec::new();
        for (flow, left) in under_way.filter(|&(_, left)| left > 0.0) {
            for stream in lossless.streams[flow].clone() {
                let payload = left * lossless.weight[stream];
                flow_of_stream.push(flow);
                waiting.push(WaitingStream {
                    path: &lossless.paths[stream],
                    bytes: payload / lossless.efficiency[flow],
                    in_flight: payload.min(lossless.in_flight[flow] * lossless.part[stream]),
                });
            }
        }
        let times = drain_times(&waiting, &lossless.capacity, lossless.buffer);
        for (flow, time) in flow_of_stream.into_iter().zip(times) {
            self.held_until[flow] = self.held_until[flow].max(now + time);
        }
    }
}
