//! Spreads chunks that every rank wants.
//!
//! Whenever a hop is free, it takes the rarest chunk that its sender holds and its receiver lacks.
//! The receiver that is furthest behind chooses first.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::clock::{SendClock, SendEvent, TimedSend};
use super::{
    Chunks, DirtySet, GreedyParams, Network, Random, SendHops, SynthesisError, check_interrupt,
};
use crate::float_key::FloatKey;
use crate::ragged::Ragged;
use crate::traffic::KeepGoing;

/// The rarest chunk is sought among about this many candidates.
const SAMPLE_SIZE: usize = 384;
/// Of the chunks under way to a GPU, only this many of the latest may be overtaken by a second
/// copy.
const MAX_STRAGGLERS: usize = 32;

pub fn flood(
    network: &Network,
    hops: &SendHops,
    chunks: &Chunks,
    params: &GreedyParams,
    keep_going: KeepGoing,
) -> Result<Vec<TimedSend>, SynthesisError> {
    let neighbours = Neighbours::new(network, hops);
    let mut flood = Flood::new(network, hops, &neighbours, chunks, params);
    let mut happened = Vec::new();
    loop {
        let mut receivers = flood.dirty.take();
        receivers.sort_by_cached_key(|&gpu| {
            (Reverse(FloatKey::new(flood.behind(gpu))), flood.random.next())
        });
        receivers.into_iter().for_each(|gpu| flood.fill_ports(gpu as usize));
        check_interrupt(keep_going)?;
        flood.clock.advance(&mut happened);
        if happened.is_empty() {
            return Ok(flood.clock.sends);
        }
        happened.iter().for_each(|&event| flood.handle(event));
    }
}

/// Two GPUs with a hop between them.
#[derive(Clone, Copy)]
struct GpuPair {
    src: u32,
    dst: u32,
    /// The rate between them if all pairs shared all links evenly.
    closeness: f32,
}

/// Look-up tables about the hops between GPUs.
struct Neighbours {
    pairs: Vec<GpuPair>,
    pair_of_hop: Vec<u32>,
    /// By GPU: the pairs in which it sends.
    pairs_from: Ragged<u32>,
    /// By GPU: the pairs in which it receives.
    pairs_into: Ragged<u32>,
    /// By GPU: the links that end at it, with the fastest first.
    ports: Ragged<u32>,
    hops_by_link: Ragged<u32>,
    /// By link: the GPUs that hops over it lead to.
    receivers_by_link: Ragged<u32>,
}

impl Neighbours {
    fn new(network: &Network, hops: &SendHops) -> Self {
        let hops_by_link = hops.by_link(network.bandwidth.len());
        let mut pairs = Vec::new();
        let mut numbers = FxHashMap::default();
        let mut pair_of_hop = Vec::new();
        let mut ports = Vec::new();
        for (hop, links) in hops.all.iter().zip(hops.links.rows()) {
            let number = *numbers.entry((hop.src, hop.dst)).or_insert_with(|| {
                pairs.push(GpuPair { src: hop.src, dst: hop.dst, closeness: 0.0 });
                pairs.len() as u32 - 1
            });
            let share = |&link: &u32| {
                network.bandwidth[link as usize] / hops_by_link[link as usize].len() as f64
            };
            let least = links.iter().map(share).fold(f64::INFINITY, f64::min);
            pairs[number as usize].closeness += least as f32;
            pair_of_hop.push(number);
            ports.push((hop.dst, links[links.len() - 1]));
        }
        ports.sort_by_key(|&(gpu, link)| {
            (gpu, Reverse(FloatKey::new(network.bandwidth[link as usize])), link)
        });
        ports.dedup();
        let mut receivers_by_link = Ragged::default();
        for row in hops_by_link.rows() {
            let receivers = row.iter().map(|&hop| hops.all[hop as usize].dst);
            receivers_by_link.push(receivers.collect::<BTreeSet<_>>());
        }
        let numbered = (0..).zip(&pairs);
        Self {
            pairs_from: Ragged::grouped(
                network.gpus,
                numbered.clone().map(|(id, pair)| (pair.src, id)),
            ),
            pairs_into: Ragged::grouped(network.gpus, numbered.map(|(id, pair)| (pair.dst, id))),
            ports: Ragged::grouped(network.gpus, ports.into_iter()),
            pairs,
            pair_of_hop,
            hops_by_link,
            receivers_by_link,
        }
    }
}

/// A chunk that is under way to a GPU. It sorts by its time of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct IncomingChunk {
    arrives: FloatKey,
    chunk: u32,
}

/// A hop on which a send could start now, with the rate that it would get.
struct FreeHop {
    hop: u32,
    rate: f64,
}

/// A chunk that could be sent next. The smallest is the rarest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rarity {
    /// The rounded `supply` of the chunk among the receiver's neighbours.
    nearby: u32,
    copies: u32,
    tie_break: u32,
    chunk: u32,
}

/// A bit set of chunks for each GPU.
struct ChunkSets {
    words: Vec<Vec<u64>>,
}

impl ChunkSets {
    fn empty(gpus: usize, chunks: usize) -> Self {
        Self { words: vec![vec![0; chunks.div_ceil(64)]; gpus] }
    }

    fn has(&self, gpu: u32, chunk: u32) -> bool {
        self.words[gpu as usize][chunk as usize / 64] >> (chunk % 64) & 1 == 1
    }

    fn add(&mut self, gpu: u32, chunk: u32) {
        self.words[gpu as usize][chunk as usize / 64] |= 1 << (chunk % 64);
    }
}

struct Flood<'a> {
    hops: &'a SendHops,
    neighbours: &'a Neighbours,
    chunks: &'a Chunks,
    local_rarity: bool,
    clock: SendClock<'a>,
    random: Random,
    /// The receivers for which something has changed.
    dirty: DirtySet,
    held: ChunkSets,
    /// The chunks that each GPU holds or that are under way to it.
    promised: ChunkSets,
    /// By pair: how many chunks the sender holds that are not promised to the receiver.
    useful: Vec<u32>,
    /// By chunk: how many GPUs it is promised to.
    copies: Vec<u32>,
    /// By GPU and chunk: the summed closeness of the GPU's neighbours to which the chunk is
    /// promised.
    supply: Vec<Vec<f32>>,
    /// By GPU: how many chunks are not promised to it yet.
    lacking: Vec<u32>,
    /// By GPU: the seconds that a byte takes to enter over all its ports, or zero if the GPU only
    /// relays.
    seconds_per_byte: Vec<f64>,
    /// By GPU: how many sends it has started.
    sends_made: Vec<u32>,
    /// By GPU: the chunks that are on their way to it.
    under_way: Vec<BTreeSet<IncomingChunk>>,
}

impl<'a> Flood<'a> {
    fn new(
        network: &'a Network,
        hops: &'a SendHops,
        neighbours: &'a Neighbours,
        chunks: &'a Chunks,
        params: &GreedyParams,
    ) -> Self {
        let gpus = network.gpus;
        let count = chunks.origin.len();
        let mut seconds_per_byte = vec![0.0; gpus];
        chunks.wanted.values().iter().for_each(|&gpu| seconds_per_byte[gpu as usize] = 1.0);
        for (seconds_per_byte, ports) in seconds_per_byte.iter_mut().zip(neighbours.ports.rows()) {
            *seconds_per_byte /=
                ports.iter().map(|&link| network.bandwidth[link as usize]).sum::<f64>();
        }
        let mut flood = Self {
            hops,
            neighbours,
            chunks,
            local_rarity: params.local_rarity,
            clock: SendClock::new(network, hops, params.min_share),
            random: Random::seeded(params.seed),
            dirty: DirtySet::new(gpus),
            held: ChunkSets::empty(gpus, count),
            promised: ChunkSets::empty(gpus, count),
            useful: vec![0; neighbours.pairs.len()],
            copies: vec![0; count],
            supply: vec![vec![0.0; count]; gpus],
            lacking: vec![count as u32; gpus],
            seconds_per_byte,
            sends_made: vec![0; gpus],
            under_way: vec![BTreeSet::new(); gpus],
        };
        for (chunk, &origin) in (0..).zip(&chunks.origin) {
            flood.promise(origin, chunk);
            flood.deliver(origin, chunk);
        }
        flood
    }

    /// Returns how far behind a GPU is, which is in proportion to the time that its missing chunks
    /// need.
    fn behind(&self, gpu: u32) -> f64 {
        f64::from(self.lacking[gpu as usize]) * self.seconds_per_byte[gpu as usize]
    }

    fn handle(&mut self, event: SendEvent) {
        match event {
            SendEvent::Sent(id) => {
                for &link in &self.hops.links[self.clock.sends[id as usize].hop as usize] {
                    let receivers = &self.neighbours.receivers_by_link[link as usize];
                    receivers.iter().for_each(|&gpu| self.dirty.mark(gpu));
                }
            }
            SendEvent::Arrived(id) => {
                let TimedSend { chunk, hop, arrived, .. } = self.clock.sends[id as usize];
                let gpu = self.hops.all[hop as usize].dst;
                if self.under_way[gpu as usize]
                    .remove(&IncomingChunk { arrives: FloatKey::new(arrived), chunk })
                {
                    self.deliver(gpu, chunk);
                }
            }
            SendEvent::Alarm(_) => {}
        }
    }

    /// Records that a GPU will get a chunk.
    fn promise(&mut self, gpu: u32, chunk: u32) {
        self.promised.add(gpu, chunk);
        self.copies[chunk as usize] += 1;
        self.lacking[gpu as usize] -= 1;
        for &id in &self.neighbours.pairs_into[gpu as usize] {
            if self.held.has(self.neighbours.pairs[id as usize].src, chunk) {
                self.useful[id as usize] -= 1;
            }
        }
        if self.local_rarity {
            for &id in &self.neighbours.pairs_from[gpu as usize] {
                let pair = self.neighbours.pairs[id as usize];
                self.supply[pair.dst as usize][chunk as usize] += pair.closeness;
            }
        }
    }

    /// Records that a chunk has arrived at a GPU.
    fn deliver(&mut self, gpu: u32, chunk: u32) {
        self.held.add(gpu, chunk);
        for &id in &self.neighbours.pairs_from[gpu as usize] {
            let dst = self.neighbours.pairs[id as usize].dst;
            if !self.promised.has(dst, chunk) {
                self.useful[id as usize] += 1;
            }
            if !self.held.has(dst, chunk) {
                self.dirty.mark(dst);
            }
        }
    }

    /// Starts sends on a GPU's free ports. The port with the fewest chunks to choose from goes
    /// first.
    fn fill_ports(&mut self, gpu: usize) {
        let neighbours = self.neighbours;
        let mut open: Vec<(u32, u32)> = (neighbours.ports[gpu].iter())
            .filter_map(|&port| Some((self.useful_on(self.best_hop(port)?.hop), port)))
            .collect();
        open.sort_by_key(|&(useful, _)| useful);
        for (_, port) in open {
            while let Some(FreeHop { hop, rate }) = self.best_hop(port) {
                let chunk = self.rarest(hop);
                self.promise(gpu as u32, chunk);
                self.send(chunk, hop, rate);
            }
        }
        neighbours.ports[gpu].iter().for_each(|&port| self.overtake(gpu, port));
    }

    fn useful_on(&self, hop: u32) -> u32 {
        self.useful[self.neighbours.pair_of_hop[hop as usize] as usize]
    }

    /// Returns the free hop into a port whose sender has the most to give. Ties go to the shortest
    /// hop, and then to the sender that has been least busy.
    fn best_hop(&self, port: u32) -> Option<FreeHop> {
        if self.clock.is_full(port) {
            return None;
        }
        let hops = self.neighbours.hops_by_link[port as usize].iter().copied();
        hops.filter(|&hop| self.useful_on(hop) > 0)
            .filter_map(|hop| Some(FreeHop { hop, rate: self.clock.free_rate(hop)? }))
            .min_by_key(|&FreeHop { hop, rate }| {
                let busy = self.sends_made[self.hops.all[hop as usize].src as usize];
                let gain = f64::from(self.useful_on(hop)) * rate;
                (Reverse(FloatKey::new(gain)), self.hops.links[hop as usize].len(), busy)
            })
    }

    /// Returns the rarest chunk that a hop's sender holds and its receiver lacks. There must be
    /// such a chunk.
    fn rarest(&mut self, hop: u32) -> u32 {
        let hop = self.hops.all[hop as usize];
        let held = &self.held.words[hop.src as usize];
        let promised = &self.promised.words[hop.dst as usize];
        let supply = &self.supply[hop.dst as usize];
        let salt = self.random.next();
        let first = (salt >> 32) as usize % held.len();
        let mut best = Rarity { nearby: u32::MAX, copies: u32::MAX, tie_break: 0, chunk: 0 };
        let mut seen = 0;
        for word in (first..held.len()).chain(0..first) {
            let mut bits = held[word] & !promised[word];
            seen += bits.count_ones() as usize;
            while bits != 0 {
                let chunk = word as u32 * 64 + bits.trailing_zeros();
                bits &= bits - 1;
                // The lowest bits of a sum depend only on the order in which it was added up, so
                // they are rounded away.
                let nearby = (supply[chunk as usize].to_bits() + 128) >> 8;
                let tie_break = (chunk ^ salt as u32).wrapping_mul(0x9e37_79b1);
                best = best.min(Rarity {
                    nearby,
                    copies: self.copies[chunk as usize],
                    tie_break,
                    chunk,
                });
            }
            if seen >= SAMPLE_SIZE {
                break;
            }
        }
        best.chunk
    }

    /// Lets a port that has nothing new to bring fetch a chunk that a slower hop would bring later.
    fn overtake(&mut self, gpu: usize, port: u32) {
        for &hop in &self.neighbours.hops_by_link[port as usize] {
            if self.clock.is_full(port) || self.under_way[gpu].is_empty() {
                return;
            }
            let Some(rate) = self.clock.free_rate(hop) else { continue };
            let candidate = self.hops.all[hop as usize];
            let is_later = |incoming: &&IncomingChunk| {
                let size = self.chunks.size[incoming.chunk as usize];
                let would_arrive = self.clock.now + size / rate + candidate.latency;
                incoming.arrives.value() > would_arrive * (1.0 + 1e-9)
            };
            let mut late =
                self.under_way[gpu].iter().rev().take(MAX_STRAGGLERS).take_while(is_later);
            if let Some(&slow) = late.find(|incoming| self.held.has(candidate.src, incoming.chunk))
            {
                self.under_way[gpu].remove(&slow);
                self.send(slow.chunk, hop, rate);
            }
        }
    }

    fn send(&mut self, chunk: u32, hop: u32, rate: f64) {
        let send = self.clock.start(chunk, self.chunks.size[chunk as usize], hop, rate);
        let hop = self.hops.all[hop as usize];
        self.under_way[hop.dst as usize]
            .insert(IncomingChunk { arrives: FloatKey::new(send.arrived), chunk });
        self.sends_made[hop.src as usize] += 1;
    }
}
