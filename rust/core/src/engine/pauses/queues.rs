//! Works out how long lossless switches need to let some streams through.
//!
//! An *inlet* is the traffic that comes to a link from one particular link before it. Three rules
//! apply:
//!
//! 1. A link serves its inlets equally, since each may keep as many bytes waiting.
//! 2. An inlet backs up if its bytes can arrive sooner than they are served. If they overfill the
//!    buffer, the link that they come from is paused until what is left of them fits.
//! 3. A paused link keeps its packets in order, so all its inlets wait with the one that is held.
//!
//! Take seven streams of 16 MB into one NIC of 50 GB/s, over four links that bring 1, 2, 2 and 2
//! of them. By rule 1 the lone stream gets a quarter of the NIC. By rule 2 its link is paused until
//! 1 MB of it is left, for 1.2 ms. By rule 3 a stream to another NIC that shares this link takes
//! that long too, where it would have taken 0.37 ms.
//!
//! The *culprits* on a paused link are its streams that go on into the inlet that causes the pause.

use rustc_hash::FxHashMap;

use super::ramps::{Ramp, RampSums};
use crate::ragged::Ragged;

/// A pause spreads back by one link in each round, and no network's paths are longer than this.
const MAX_ROUNDS: usize = 16;

pub struct WaitingStream<'a> {
    pub path: &'a [u32],
    /// The bytes that are left to send, including their overheads.
    pub bytes: f64,
    /// The most of those bytes that can wait in the switches.
    pub in_flight: f64,
}

/// Returns, for each stream, the seconds until its last byte has passed all its links.
pub fn drain_times(streams: &[WaitingStream], capacity: &[f64], buffer: f64) -> Vec<f64> {
    let mut queues = SwitchQueues::of(streams, capacity);
    for _ in 0..MAX_ROUNDS {
        if !queues.spread_pauses(buffer) {
            break;
        }
        queues.find_culprits(streams);
    }
    let time_at = |index: u32, bytes: f64| {
        let inlet = &queues.inlets[index as usize];
        let served = queues.served.at(index as usize, bytes);
        // A stream that outlasts the culprits sends its rest once the link is free again.
        let link = &queues.links[inlet.link];
        let rest = if link.cause.is_some() { (bytes - link.largest_culprit).max(0.0) } else { 0.0 };
        let paused = queues.time_while_paused(inlet, served) + rest / link.capacity;
        paused.max(queues.time_in_turn(inlet, served))
    };
    let time = |(inlets, stream): (&[u32], &WaitingStream)| {
        inlets.iter().map(|&inlet| time_at(inlet, stream.bytes)).fold(0.0, f64::max)
    };
    queues.inlets_of.rows().zip(streams).map(time).collect()
}

#[derive(Default)]
struct PausableLink {
    capacity: f64,
    /// The number of its inlets.
    inlets: f64,
    /// The seconds for which it is paused.
    paused: f64,
    /// The inlet further on that causes the pause.
    cause: Option<u32>,
    /// The total bytes of the culprits.
    culprit_bytes: f64,
    /// The bytes of the largest culprit.
    largest_culprit: f64,
}

#[derive(Default)]
struct Inlet {
    /// The link before, or `None` for the streams that start on `link`.
    from: Option<usize>,
    link: usize,
    streams: f64,
    bytes: f64,
    in_flight: f64,
    /// The share of its turns that the inlet can use, given the rates that its streams get on their
    /// other links.
    usable_share: f64,
    /// The seconds in which the links before it could deliver its streams, as a mean weighted by
    /// their bytes.
    arrival: f64,
}

impl Inlet {
    /// Returns the bytes that this inlet sends, as a function of the bytes that another inlet of
    /// its link sends.
    fn in_turn(&self) -> Ramp {
        Ramp { knee: self.bytes / self.usable_share, slope: self.usable_share }
    }
}

struct SwitchQueues {
    links: Vec<PausableLink>,
    inlets: Vec<Inlet>,
    /// By stream: its inlet at each link of its path.
    inlets_of: Ragged<u32>,
    /// By inlet: the bytes that it has sent, as a function of the bytes that one of its streams has
    /// sent.
    served: RampSums,
    /// By link: the bytes that it has sent, as a function of the bytes that one of its inlets has
    /// sent.
    sent: RampSums,
    /// The same function, counting only the culprits' bytes.
    culprits_sent: RampSums,
}

impl SwitchQueues {
    fn of(streams: &[WaitingStream], capacity: &[f64]) -> Self {
        let mut links = Vec::<PausableLink>::new();
        let mut inlets = Vec::<Inlet>::new();
        let mut link_numbers = FxHashMap::default();
        let mut inlet_numbers = FxHashMap::default();
        let mut inlets_of = Ragged::default();
        for stream in streams {
            let mut from = None;
            inlets_of.push(stream.path.iter().map(|&id| {
                let link = *link_numbers.entry(id).or_insert_with(|| {
                    links.push(PausableLink {
                        capacity: capacity[id as usize],
                        ..PausableLink::default()
                    });
                    links.len() - 1
                });
                let number = *inlet_numbers.entry((from, link)).or_insert_with(|| {
                    links[link].inlets += 1.0;
                    inlets.push(Inlet { from, link, ..Inlet::default() });
                    inlets.len() - 1
                });
                inlets[number].streams += 1.0;
                inlets[number].bytes += stream.bytes;
                inlets[number].in_flight += stream.in_flight;
                from = Some(link);
                number as u32
            }));
        }
        set_usable_shares(&links, &mut inlets, &inlets_of);
        let sent = RampSums::of(
            links.len(),
            inlets.iter().map(|inlet| (inlet.link as u32, inlet.in_turn())),
        );
        let culprits_sent = RampSums::of(links.len(), std::iter::empty());
        let sizes = streams.iter().enumerate().flat_map(|(index, stream)| {
            inlets_of[index].iter().map(|&inlet| (inlet, Ramp { knee: stream.bytes, slope: 1.0 }))
        });
        let served = RampSums::of(inlets.len(), sizes);
        let mut queues = Self { links, inlets, inlets_of, served, sent, culprits_sent };
        queues.set_arrivals(streams);
        queues
    }

    fn set_arrivals(&mut self, streams: &[WaitingStream]) {
        for (inlets, stream) in self.inlets_of.rows().zip(streams) {
            let mut upstream_time = 0.0_f64;
            for index in inlets.iter().map(|&index| index as usize) {
                self.inlets[index].arrival +=
                    upstream_time * stream.bytes / self.inlets[index].bytes;
                let served = self.served.at(index, stream.bytes);
                upstream_time = upstream_time.max(self.time_in_turn(&self.inlets[index], served));
            }
        }
    }

    /// Rule 1: returns when this many of an inlet's bytes have passed its link.
    fn time_in_turn(&self, inlet: &Inlet, bytes: f64) -> f64 {
        let others = self.sent.at(inlet.link, bytes) - inlet.in_turn().at(bytes);
        (bytes + others) / self.links[inlet.link].capacity
    }

    /// Rule 3: returns the same time, but at the rate at which the pauses let the culprits through.
    fn time_while_paused(&self, inlet: &Inlet, bytes: f64) -> f64 {
        let link = &self.links[inlet.link];
        match link.cause {
            Some(_) => link.paused * self.culprits_sent.at(inlet.link, bytes) / link.culprit_bytes,
            None => 0.0,
        }
    }

    /// Rule 2: pauses the links that feed backed-up inlets. Returns whether any link is paused for
    /// longer than before.
    fn spread_pauses(&mut self, buffer: f64) -> bool {
        let mut pauses = Vec::new();
        for (number, inlet) in (0..).zip(&self.inlets).filter(|(_, inlet)| inlet.in_flight > buffer)
        {
            let Some(from) = inlet.from else { continue };
            let time =
                |bytes| self.time_in_turn(inlet, bytes).max(self.time_while_paused(inlet, bytes));
            let backlog = inlet.bytes * (1.0 - inlet.arrival / time(inlet.bytes));
            if backlog > buffer {
                pauses.push((from, time(inlet.bytes * (1.0 - buffer / inlet.in_flight)), number));
            }
        }
        let mut has_spread = false;
        for (link, time, cause) in pauses {
            let link = &mut self.links[link];
            if time > (1.0 + 1e-9) * link.paused {
                link.paused = time;
                link.cause = Some(cause);
                has_spread = true;
            }
        }
        has_spread
    }

    fn find_culprits(&mut self, streams: &[WaitingStream]) {
        for link in &mut self.links {
            link.culprit_bytes = 0.0;
            link.largest_culprit = 0.0;
        }
        let mut by_inlet = vec![0.0; self.inlets.len()];
        for (inlets, stream) in self.inlets_of.rows().zip(streams) {
            for (&here, &next) in inlets.iter().zip(inlets.iter().skip(1)) {
                let link = &mut self.links[self.inlets[here as usize].link];
                if link.cause == Some(next) {
                    by_inlet[here as usize] += stream.bytes;
                    link.culprit_bytes += stream.bytes;
                    link.largest_culprit = link.largest_culprit.max(stream.bytes);
                }
            }
        }
        let with_culprits = self.inlets.iter().zip(&by_inlet).filter(|&(_, &bytes)| bytes > 0.0);
        let ramps = with_culprits.map(|(inlet, culprits)| {
            (inlet.link as u32, Ramp { knee: inlet.bytes, slope: culprits / inlet.bytes })
        });
        self.culprits_sent = RampSums::of(self.links.len(), ramps);
    }
}

/// Sets each inlet's `usable_share`. A stream offers an inlet the lowest rate that it gets at any
/// of its other inlets.
fn set_usable_shares(links: &[PausableLink], inlets: &mut [Inlet], inlets_of: &Ragged<u32>) {
    let rate_in_turn = |inlet: &Inlet| links[inlet.link].capacity / links[inlet.link].inlets;
    let mut offered = vec![0.0; inlets.len()];
    for path_inlets in inlets_of.rows() {
        let rate =
            |index: u32| rate_in_turn(&inlets[index as usize]) / inlets[index as usize].streams;
        let mut lowest_rate = f64::INFINITY;
        let mut second_lowest_rate = f64::INFINITY;
        for rate in path_inlets.iter().map(|&index| rate(index)) {
            second_lowest_rate = second_lowest_rate.min(lowest_rate.max(rate));
            lowest_rate = lowest_rate.min(rate);
        }
        for &index in path_inlets {
            offered[index as usize] +=
                if rate(index) == lowest_rate { second_lowest_rate } else { lowest_rate };
        }
    }
    for (inlet, offered) in inlets.iter_mut().zip(offered) {
        inlet.usable_share = (offered / rate_in_turn(inlet)).min(1.0);
    }
}
