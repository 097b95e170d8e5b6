//! How long lossless switches need to let some streams through.
//!
//! An *inlet* is the traffic that comes to a link from one link before it. Three rules apply:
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

use rustc_hash::FxHashMap;

use super::ramps::{Ramp, Ramps};
use crate::ragged::Ragged;

/// A pause spreads one link in each round, and no network's paths are longer than this.
const MAX_ROUNDS: usize = 16;

pub struct Waiting<'a> {
    pub path: &'a [u32],
    /// What is left to send, with its overheads.
    pub bytes: f64,
    /// The most of that which can wait in the switches.
    pub in_flight: f64,
}

/// For each stream, the seconds until its last byte has passed all its links.
pub fn drain_times(streams: &[Waiting], capacity: &[f64], buffer: f64) -> Vec<f64> {
    let mut queues = Queues::of(streams, capacity);
    for _ in 0..MAX_ROUNDS {
        if !queues.spread_pauses(buffer) {
            break;
        }
        queues.find_culprits(streams);
    }
    let time_at = |at: u32, bytes: f64| {
        let (inlet, served) = (&queues.inlets[at as usize], queues.served.at(at as usize, bytes));
        // A stream that outlasts the culprits sends its rest once the link is free again.
        let link = &queues.links[inlet.link];
        let rest = if link.cause.is_some() { (bytes - link.largest_culprit).max(0.0) } else { 0.0 };
        let paused = queues.time_while_paused(inlet, served) + rest / link.capacity;
        paused.max(queues.time_in_turn(inlet, served))
    };
    let time = |(inlets, stream): (&[u32], &Waiting)| {
        inlets.iter().map(|&inlet| time_at(inlet, stream.bytes)).fold(0.0, f64::max)
    };
    queues.inlets_of.rows().zip(streams).map(time).collect()
}

#[derive(Default)]
struct Link {
    capacity: f64,
    inlets: f64,
    /// For how long it is paused, and the inlet further on that causes that.
    paused: f64,
    cause: Option<u32>,
    /// The bytes of the streams that go on into that inlet, and of the largest of them.
    culprit_bytes: f64,
    largest_culprit: f64,
}

#[derive(Default)]
struct Inlet {
    /// None for the streams that start on `link`.
    from: Option<usize>,
    link: usize,
    streams: f64,
    bytes: f64,
    in_flight: f64,
    /// The share of its turns that it can use, given what its streams get on their other links.
    eagerness: f64,
    /// The seconds in which the links before it could bring its streams, weighed by their bytes.
    arrival: f64,
}

impl Inlet {
    /// The bytes that it sends while another inlet of its link sends so many.
    fn in_turn(&self) -> Ramp {
        Ramp { knee: self.bytes / self.eagerness, slope: self.eagerness }
    }
}

struct Queues {
    links: Vec<Link>,
    inlets: Vec<Inlet>,
    /// By stream, one for each link of its path.
    inlets_of: Ragged<u32>,
    /// By inlet: the bytes that it has sent, by those of one of its streams.
    served: Ramps,
    /// By link: the bytes that it has sent, and the culprits' among them, by those of one inlet.
    sent: Ramps,
    culprits_sent: Ramps,
}

impl Queues {
    fn of(streams: &[Waiting], capacity: &[f64]) -> Self {
        let (mut links, mut inlets) = (Vec::<Link>::new(), Vec::<Inlet>::new());
        let (mut link_numbers, mut inlet_numbers) = (FxHashMap::default(), FxHashMap::default());
        let mut inlets_of = Ragged::default();
        for stream in streams {
            let mut from = None;
            inlets_of.push(stream.path.iter().map(|&id| {
                let link = *link_numbers.entry(id).or_insert_with(|| {
                    links.push(Link { capacity: capacity[id as usize], ..Link::default() });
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
        set_eagerness(&links, &mut inlets, &inlets_of);
        let sent =
            Ramps::of(links.len(), inlets.iter().map(|one| (one.link as u32, one.in_turn())));
        let culprits_sent = Ramps::of(links.len(), std::iter::empty());
        let sizes = streams.iter().enumerate().flat_map(|(at, stream)| {
            inlets_of[at].iter().map(|&inlet| (inlet, Ramp { knee: stream.bytes, slope: 1.0 }))
        });
        let served = Ramps::of(inlets.len(), sizes);
        let mut queues = Self { links, inlets, inlets_of, served, sent, culprits_sent };
        queues.set_arrivals(streams);
        queues
    }

    fn set_arrivals(&mut self, streams: &[Waiting]) {
        for (inlets, stream) in self.inlets_of.rows().zip(streams) {
            let mut so_far = 0.0_f64;
            for at in inlets.iter().map(|&at| at as usize) {
                self.inlets[at].arrival += so_far * stream.bytes / self.inlets[at].bytes;
                let served = self.served.at(at, stream.bytes);
                so_far = so_far.max(self.time_in_turn(&self.inlets[at], served));
            }
        }
    }

    /// Rule 1: when so many of an inlet's bytes have passed its link.
    fn time_in_turn(&self, inlet: &Inlet, bytes: f64) -> f64 {
        let others = self.sent.at(inlet.link, bytes) - inlet.in_turn().at(bytes);
        (bytes + others) / self.links[inlet.link].capacity
    }

    /// Rule 3: the same, at the pace at which the pauses let the culprits through.
    fn time_while_paused(&self, inlet: &Inlet, bytes: f64) -> f64 {
        let link = &self.links[inlet.link];
        match link.cause {
            Some(_) => link.paused * self.culprits_sent.at(inlet.link, bytes) / link.culprit_bytes,
            None => 0.0,
        }
    }

    /// Rule 2. Says whether any link is now paused for longer.
    fn spread_pauses(&mut self, buffer: f64) -> bool {
        let mut pauses = Vec::new();
        for (number, inlet) in (0..).zip(&self.inlets).filter(|one| one.1.in_flight > buffer) {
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
                (link.paused, link.cause, has_spread) = (time, Some(cause), true);
            }
        }
        has_spread
    }

    fn find_culprits(&mut self, streams: &[Waiting]) {
        self.links.iter_mut().for_each(|one| (one.culprit_bytes, one.largest_culprit) = (0.0, 0.0));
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
        let with_culprits = self.inlets.iter().zip(&by_inlet).filter(|one| *one.1 > 0.0);
        let ramps = with_culprits.map(|(inlet, culprits)| {
            (inlet.link as u32, Ramp { knee: inlet.bytes, slope: culprits / inlet.bytes })
        });
        self.culprits_sent = Ramps::of(self.links.len(), ramps);
    }
}

fn set_eagerness(links: &[Link], inlets: &mut [Inlet], inlets_of: &Ragged<u32>) {
    let turn = |inlet: &Inlet| links[inlet.link].capacity / links[inlet.link].inlets;
    let mut offered = vec![0.0; inlets.len()];
    for own in inlets_of.rows() {
        let rate = |at: u32| turn(&inlets[at as usize]) / inlets[at as usize].streams;
        let (mut least, mut next) = (f64::INFINITY, f64::INFINITY);
        for rate in own.iter().map(|&at| rate(at)) {
            (least, next) = (least.min(rate), next.min(least.max(rate)));
        }
        for &at in own {
            offered[at as usize] += if rate(at) == least { next } else { least };
        }
    }
    for (inlet, offered) in inlets.iter_mut().zip(offered) {
        inlet.eagerness = (offered / turn(inlet)).min(1.0);
    }
}
