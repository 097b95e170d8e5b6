//! The planners' own simple model of time, in which each send keeps the rate that it starts with.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Network, SendHops};
use crate::float_key::FloatKey;

/// Events within this relative distance in time happen together.
const SIMULTANEOUS: f64 = 1e-10;

#[derive(Clone, Copy)]
pub struct TimedSend {
    pub chunk: u32,
    pub hop: u32,
    pub rate: f64,
    pub start: f64,
    pub sent: f64,
    pub arrived: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SendEvent {
    /// The send with this index has sent its last byte, which frees its links.
    Sent(u32),
    /// The send with this index has arrived.
    Arrived(u32),
    /// A timer that the planner set has run out. The planner decides what the number means.
    Alarm(u32),
}

pub struct SendClock<'a> {
    network: &'a Network,
    hops: &'a SendHops,
    min_share: f64,
    pub now: f64,
    pub sends: Vec<TimedSend>,
    /// By link: the bandwidth that no send is using.
    spare: Vec<f64>,
    /// By link: the number of sends under way.
    users: Vec<u32>,
    events: BinaryHeap<Reverse<(FloatKey, SendEvent)>>,
}

impl<'a> SendClock<'a> {
    pub fn new(network: &'a Network, hops: &'a SendHops, min_share: f64) -> Self {
        let spare = network.bandwidth.clone();
        let users = vec![0; network.bandwidth.len()];
        let sends = Vec::new();
        let events = BinaryHeap::new();
        Self { network, hops, min_share, now: 0.0, sends, spare, users, events }
    }

    pub fn is_full(&self, link: u32) -> bool {
        self.spare[link as usize] <= self.network.bandwidth[link as usize] * 1e-9
    }

    /// Returns the rate that a send would get on this hop now, or `None` if that is too low to
    /// start.
    pub fn free_rate(&self, hop: u32) -> Option<f64> {
        let full = self.hops.all[hop as usize].rate;
        let least = full * self.min_share * (1.0 - 1e-9);
        self.hops.links[hop as usize].iter().try_fold(full, |rate, &link| {
            Some(rate.min(self.spare[link as usize])).filter(|&rate| rate >= least)
        })
    }

    /// Starts a send now, and schedules its events.
    pub fn start(&mut self, chunk: u32, size: f64, hop: u32, rate: f64) -> TimedSend {
        for &link in &self.hops.links[hop as usize] {
            self.spare[link as usize] -= rate;
            self.users[link as usize] += 1;
        }
        let id = self.sends.len() as u32;
        let sent = self.now + size / rate;
        let arrived = sent + self.hops.all[hop as usize].latency;
        self.schedule(sent, SendEvent::Sent(id));
        self.schedule(arrived, SendEvent::Arrived(id));
        let send = TimedSend { chunk, hop, rate, start: self.now, sent, arrived };
        self.sends.push(send);
        send
    }

    pub fn schedule(&mut self, time: f64, event: SendEvent) {
        self.events.push(Reverse((FloatKey::new(time), event)));
    }

    /// Moves on to the next events, lists them in `happened`, and frees the links of the sends that
    /// end. The list is empty once no events are left.
    pub fn advance(&mut self, happened: &mut Vec<SendEvent>) {
        happened.clear();
        let mut until = f64::INFINITY;
        while let Some(&Reverse((time, event))) = self.events.peek() {
            if time.value() > until {
                break;
            }
            self.events.pop();
            self.now = time.value();
            until = until.min(self.now * (1.0 + SIMULTANEOUS));
            if let SendEvent::Sent(id) = event {
                self.release(self.sends[id as usize]);
            }
            happened.push(event);
        }
    }

    fn release(&mut self, send: TimedSend) {
        for &link in &self.hops.links[send.hop as usize] {
            let link = link as usize;
            self.users[link] -= 1;
            // An idle link is reset exactly, which discards its rounding errors.
            self.spare[link] = match self.users[link] {
                0 => self.network.bandwidth[link],
                _ => self.spare[link] + send.rate,
            };
        }
    }
}
