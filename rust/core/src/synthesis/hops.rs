//! The hops that a send may take. A hop leads from a GPU, through any number of switches, to a GPU.

use rustc_hash::FxHashMap;

use super::{Random, SynthesisError, check_interrupt};
use crate::graph::{Arc, Dijkstra, Network};
use crate::ragged::Ragged;
use crate::traffic::KeepGoing;

/// Further paths through the switches are sought only while there are no more hops than this.
const ENOUGH_HOPS: usize = 60_000;
/// The most searches that are made from each port.
const MAX_SEARCHES: usize = 8;

#[derive(Clone, Copy)]
pub struct SendHop {
    pub src: u32,
    pub dst: u32,
    pub rate: f64,
    pub latency: f64,
}

impl SendHop {
    pub fn time(&self, size: f64) -> f64 {
        size / self.rate + self.latency
    }
}

#[derive(Default)]
pub struct SendHops {
    pub all: Vec<SendHop>,
    /// By hop: its arcs, in order.
    pub arcs: Ragged<u32>,
    /// By hop: the links of those arcs.
    pub links: Ragged<u32>,
    /// The number of the hop along each path of arcs.
    known: FxHashMap<Vec<u32>, u32>,
}

impl SendHops {
    /// Returns the number of the hop along these arcs, which is added if it is new.
    pub fn number(&mut self, network: &Network, path: &[u32]) -> u32 {
        if let Some(&known) = self.known.get(path) {
            return known;
        }
        let links = path.iter().map(|&arc| network.arcs[arc as usize].link);
        let rates = links.clone().map(|link| network.channel[link as usize]);
        self.all.push(SendHop {
            src: network.arcs[path[0] as usize].src,
            dst: network.head(path[path.len() - 1]),
            rate: rates.fold(f64::INFINITY, f64::min),
            latency: links.clone().map(|link| network.latency[link as usize]).sum(),
        });
        self.arcs.push(path.iter().copied());
        self.links.push(links);
        self.known.insert(path.to_vec(), self.all.len() as u32 - 1);
        self.all.len() as u32 - 1
    }

    /// Finds a few short paths from each port of each GPU to each port that it can reach through
    /// switches.
    pub fn between_neighbours(
        network: &Network,
        seed: u64,
        keep_going: KeepGoing,
    ) -> Result<Self, SynthesisError> {
        let mut hops = Self::default();
        let mut search = Dijkstra::new(network);
        let mut random = Random::seeded(seed);
        let ports = (0..).zip(&network.arcs).filter(|(_, arc)| network.is_gpu(arc.src));
        for round in 0..MAX_SEARCHES {
            for (port, _) in ports.clone() {
                check_interrupt(keep_going)?;
                // The noise picks among equal paths. The second search looks for the quickest path,
                // and the others for the widest.
                let noise = random.next();
                let cost = |link: usize| {
                    let base_cost = match round {
                        1 => network.latency[link] + 1.0 / network.bandwidth[link],
                        _ => 1.0 / network.bandwidth[link],
                    };
                    base_cost
                        * (1.0 + 0.1 * Random { state: noise.wrapping_add(link as u64) }.share())
                };
                hops.add_from(network, port, &mut search, cost);
            }
            if hops.all.len() > ENOUGH_HOPS {
                break;
            }
        }
        Ok(hops)
    }

    /// Adds the cheapest hop from one port to each port that it reaches.
    fn add_from(
        &mut self,
        network: &Network,
        port: u32,
        search: &mut Dijkstra,
        cost: impl Fn(usize) -> f64,
    ) {
        let Arc { src, dst, .. } = network.arcs[port as usize];
        if network.is_gpu(dst) {
            self.number(network, &[port]);
            return;
        }
        search.start([(dst, 0.0)]);
        while let Some(switch) = search.nearest() {
            if network.is_gpu(switch) {
                continue;
            }
            search.expand(switch, &cost);
            let mut path = vec![port];
            search.trace(switch, &mut path);
            for &exit in &network.leaving[switch as usize] {
                if network.is_gpu(network.head(exit)) && network.head(exit) != src {
                    path.push(exit);
                    self.number(network, &path);
                    path.pop();
                }
            }
        }
    }

    /// Returns the hops over each link.
    pub fn by_link(&self, links: usize) -> Ragged<u32> {
        let rows = (0..self.all.len() as u32).map(|hop| (hop, &self.links[hop as usize]));
        Ragged::grouped(links, rows.flat_map(|(hop, row)| row.iter().map(move |&link| (link, hop))))
    }
}
