//! Patterns of traffic between GPUs, and the flows they become once routed.

use thiserror::Error;

use crate::fabric::{LinkId, NodeId, Zone};
use crate::ragged::Ragged;
use crate::routing::{Route, Router};

pub const MAX_FLOWS: usize = 5_000_000;
pub const MAX_USES: usize = 100_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Hop {
    pub src: NodeId,
    pub dst: NodeId,
    /// The bytes of this hop for each byte of its flow.
    pub weight: f64,
}

pub enum Body {
    Flows {
        size: Vec<f64>,
        hops: Ragged<Hop>,
        /// Links that each flow uses whatever the router says, with their weights.
        pins: Ragged<(LinkId, f64)>,
        /// Whether each flow counts as a pattern of its own.
        apart: bool,
    },
    Exchange(Exchange),
}

/// A flow between each two members of each group.
pub struct Exchange {
    pub groups: Ragged<NodeId>,
    pub size: f64,
    /// Each flow's multiple of `size`, by sender and then by receiver, if they differ.
    pub shares: Option<Vec<f64>>,
    /// Whether to leave out the pairs within one partition.
    pub border_only: bool,
    /// Whether the flows advance together, as the hops of one flow.
    pub paced: bool,
    /// How many there are, with any that `border_only` leaves out.
    pub flows: usize,
}

impl Exchange {
    pub fn new(
        groups: Ragged<NodeId>,
        size: f64,
        shares: Option<Vec<f64>>,
        border_only: bool,
        paced: bool,
    ) -> Self {
        let flows = match &shares {
            Some(shares) => groups.len() * shares.iter().filter(|&&share| share > 0.0).count(),
            None => groups.rows().map(|group| group.len() * group.len().saturating_sub(1)).sum(),
        };
        Self { groups, size, shares, border_only, paced, flows }
    }

    /// The size of the flow between two places in a group of `ranks`.
    #[inline]
    pub fn size_between(&self, from: usize, to: usize, ranks: usize) -> f64 {
        self.size * self.share_between(from, to, ranks)
    }

    #[inline]
    pub fn share_between(&self, from: usize, to: usize, ranks: usize) -> f64 {
        self.shares.as_ref().map_or(1.0, |shares| shares[from * ranks + to])
    }

    /// The share of the flow that `for_each_flow` visits first, if they differ.
    pub fn first_share(&self) -> Option<f64> {
        let (shares, ranks) = (self.shares.as_ref()?, self.groups[0].len());
        let by_receiver = (0..ranks).flat_map(|to| shares[to..].iter().step_by(ranks));
        by_receiver.copied().find(|&share| share > 0.0)
    }

    /// Calls `visit` with the ends and the size of each flow.
    pub fn for_each_flow(
        &self,
        router: &Router,
        mut visit: impl FnMut(NodeId, NodeId, f64) -> Result<(), LowerError>,
    ) -> Result<(), LowerError> {
        for group in self.groups.rows() {
            for (to, &dst) in group.iter().enumerate() {
                for (from, &src) in group.iter().enumerate() {
                    let size = self.size_between(from, to, group.len());
                    if size > 0.0 && router.pairs(src, dst, self.border_only) {
                        visit(src, dst, size)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// What listing and playing it takes of a `Budget`, at the least.
    pub fn least_work(&self) -> usize {
        // Unequal flows each end at their own time, and each end changes the others' rates.
        let events = if self.shares.is_some() && !self.paced { self.flows / 32 } else { 0 };
        self.flows.saturating_mul(Budget::ROUTE + events)
    }
}

pub struct Pattern {
    pub body: Body,
    /// The groups of ranks that it runs among. PXN and `Relay::Nccl` relay only within one.
    pub communicators: Ragged<NodeId>,
    /// The GPUs that may relay under `Relay::Job`, and that a framework forwards through under
    /// `Relay::Nccl`.
    pub job: Vec<NodeId>,
    /// Whether that framework forwards wherever NCCL has no route, and not only around faults.
    pub forwards_anywhere: bool,
    /// Whether its hops are those of rings or trees, which can as well run between other ranks.
    pub in_channels: bool,
    /// The host links that a hop between partitions takes at both ends: a bit for each of their kinds.
    pub through_host: u32,
    /// Whether the hops within a partition take them too.
    pub always_through_host: bool,
    /// Under hashing: how many a sender opens to a receiver, on each of its ports.
    pub queue_pairs: u32,
}

impl Pattern {
    pub fn exchange(&self) -> Option<&Exchange> {
        if let Body::Exchange(exchange) = &self.body { Some(exchange) } else { None }
    }

    /// How many pattern numbers it takes.
    pub fn count_numbers(&self) -> u32 {
        if let Body::Flows { size, apart: true, .. } = &self.body { size.len() as u32 } else { 1 }
    }
}

/// Asked now and then; lowering stops when it says `false`.
pub type KeepGoing<'a> = &'a mut dyn FnMut() -> bool;

/// The work that is left for playing exchanges exactly. It counts steps and not seconds, so that
/// every machine gives the same answer. A unit is one route's use of one link.
#[derive(Clone, Copy)]
pub struct Budget(Option<usize>);

impl Budget {
    /// For finding a route, besides its uses.
    pub const ROUTE: usize = 20;
    /// For each use by a transfer that the engine plays.
    pub const PLAYING: usize = 20;

    pub fn of(work: usize) -> Self {
        Self(Some(work))
    }

    pub fn unlimited() -> Self {
        Self(None)
    }

    pub fn is_limited(&self) -> bool {
        self.0.is_some()
    }

    pub fn spend(&mut self, work: usize) -> Result<(), LowerError> {
        if let Some(left) = &mut self.0 {
            *left = left.checked_sub(work).ok_or(LowerError::OverBudget)?;
        }
        Ok(())
    }

    pub fn spend_on_route(&mut self, uses: usize) -> Result<(), LowerError> {
        self.spend(Self::ROUTE + uses)
    }
}

/// The seconds that the links of a flow's slowest hops take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Latency {
    /// Of the hops that stay in a domain, if it has any.
    pub inside: Option<f64>,
    /// Of the hops that leave one.
    pub across: Option<f64>,
    /// Whether a framework forwards any of it, which takes a phase of its own.
    pub is_forwarded: bool,
}

impl Latency {
    pub fn add_hop(&mut self, zone: Zone, seconds: f64) {
        let slowest = if zone == Zone::Inside { &mut self.inside } else { &mut self.across };
        *slowest = Some(slowest.map_or(seconds, |so_far| so_far.max(seconds)));
    }

    pub fn include(&mut self, other: Self) {
        other.inside.into_iter().for_each(|seconds| self.add_hop(Zone::Inside, seconds));
        other.across.into_iter().for_each(|seconds| self.add_hop(Zone::Network, seconds));
        self.is_forwarded |= other.is_forwarded;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub pattern: u32,
    pub size: f64,
    pub latency: Latency,
    /// How many flows it stands for.
    pub members: f64,
}

impl Flow {
    pub fn along(route: &Route, pattern: u32, size: f64) -> Self {
        Self { pattern, size, latency: route.latency, members: 1.0 }
    }
}

/// Flows, and each one's coefficients on links, bundles or classes of them.
#[derive(Default)]
pub struct Routed {
    pub flows: Vec<Flow>,
    pub uses: Ragged<(u32, f64)>,
}

impl Routed {
    pub fn push(&mut self, flow: Flow, uses: impl IntoIterator<Item = (u32, f64)>) {
        self.flows.push(flow);
        self.uses.push(uses);
    }
}

/// The packets of one queue pair. A lossless switch pauses by the order of their links.
#[derive(Clone, Copy)]
pub struct Stream {
    /// A place among the routed flows, or after folding among their kinds.
    pub flow: u32,
    /// Its bytes for each byte of that flow.
    pub weight: f64,
    /// Its share of the traffic between its two GPUs.
    pub part: f64,
}

#[derive(Default)]
pub struct Streams {
    pub all: Vec<Stream>,
    pub paths: Ragged<LinkId>,
}

/// Sums the coefficients of the uses that name the same thing.
pub struct Tally {
    sums: Vec<f64>,
    touched: Vec<u32>,
}

impl Tally {
    pub fn new(things: usize) -> Self {
        Self { sums: vec![0.0; things], touched: Vec::new() }
    }

    #[inline]
    pub fn add(&mut self, uses: impl IntoIterator<Item = (u32, f64)>) {
        for (thing, coefficient) in uses.into_iter().filter(|used| used.1 > 0.0) {
            if self.sums[thing as usize] == 0.0 {
                self.touched.push(thing);
            }
            self.sums[thing as usize] += coefficient;
        }
    }

    pub fn get(&self, thing: u32) -> f64 {
        self.sums[thing as usize]
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (u32, f64)> {
        let sums = &mut self.sums;
        self.touched.drain(..).map(|thing| (thing, std::mem::take(&mut sums[thing as usize])))
    }
}

#[derive(Debug, Error, PartialEq)]
pub enum LowerError {
    #[error("no route from node {src} to node {dst}")]
    NoRoute { src: NodeId, dst: NodeId },
    #[error("{0} flows are too many to play one by one")]
    TooManyFlows(usize),
    #[error("the routes cross links more than {MAX_USES} times")]
    TooManyUses,
    #[error("playing it exactly would take too long")]
    OverBudget,
    #[error("interrupted")]
    Interrupted,
}
