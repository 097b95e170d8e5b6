//! Patterns of traffic between GPUs, and the flows they become once routed.

use thiserror::Error;

use crate::fabric::{LinkId, NodeId, Zone};
use crate::ragged::Ragged;
use crate::routing::{Route, Router};

/// The most flows that are listed one by one.
pub const MAX_FLOWS: usize = 5_000_000;
/// The most uses of links that all listed flows may have together.
pub const MAX_USES: usize = 100_000_000;

/// One entry of a route, as `(link, coefficient)`: at rate r, the flow takes coefficient × r of the
/// link. Depending on the stage of lowering, the number names a link, a bundle of links or a class
/// of links.
pub type LinkUse = (u32, f64);

/// A part of a flow that goes from one GPU to another. A pipelined ring is one flow with many hops.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hop {
    pub src: NodeId,
    pub dst: NodeId,
    /// The bytes of this hop for each byte of its flow.
    pub weight: f64,
}

pub enum PatternBody {
    /// Flows that are listed one by one.
    Flows {
        size: Vec<f64>,
        hops: Ragged<Hop>,
        /// The links that each flow is pinned to, with their weights. These bypass the router.
        pins: Ragged<(LinkId, f64)>,
        /// Whether each flow counts as a separate pattern, with its own pattern number.
        separate_patterns: bool,
    },
    Exchange(Exchange),
}

/// An all-to-all: within each group, a flow from every member to every other member.
pub struct Exchange {
    pub groups: Ragged<NodeId>,
    pub size: f64,
    /// If the flows differ in size: a matrix of multiples of `size`, with a row for each sender.
    pub shares: Option<Vec<f64>>,
    /// Whether to leave out the pairs within one partition.
    pub border_only: bool,
    /// Whether the flows advance in lockstep, as the hops of one flow do.
    pub lockstep: bool,
    /// The number of flows, including any that `border_only` leaves out.
    pub flows: usize,
}

impl Exchange {
    pub fn new(
        groups: Ragged<NodeId>,
        size: f64,
        shares: Option<Vec<f64>>,
        border_only: bool,
        lockstep: bool,
    ) -> Self {
        let flows = match &shares {
            Some(shares) => groups.len() * shares.iter().filter(|&&share| share > 0.0).count(),
            None => groups.rows().map(|group| group.len() * group.len().saturating_sub(1)).sum(),
        };
        Self { groups, size, shares, border_only, lockstep, flows }
    }

    /// Returns the size of the flow between two ranks of a group that has `ranks` members.
    #[inline]
    pub fn size_between(&self, from: usize, to: usize, ranks: usize) -> f64 {
        self.size * self.share_between(from, to, ranks)
    }

    #[inline]
    pub fn share_between(&self, from: usize, to: usize, ranks: usize) -> f64 {
        self.shares.as_ref().map_or(1.0, |shares| shares[from * ranks + to])
    }

    /// Returns the share of the flow that `for_each_flow` visits first, or `None` if all flows are
    /// equal.
    pub fn first_share(&self) -> Option<f64> {
        let shares = self.shares.as_ref()?;
        let ranks = self.groups[0].len();
        let by_receiver = (0..ranks).flat_map(|to| shares[to..].iter().step_by(ranks));
        by_receiver.copied().find(|&share| share > 0.0)
    }

    /// Calls `visit` with the sender, the receiver and the size of each flow.
    pub fn for_each_flow(
        &self,
        router: &Router,
        mut visit: impl FnMut(NodeId, NodeId, f64) -> Result<(), LowerError>,
    ) -> Result<(), LowerError> {
        for group in self.groups.rows() {
            for (to, &dst) in group.iter().enumerate() {
                for (from, &src) in group.iter().enumerate() {
                    let size = self.size_between(from, to, group.len());
                    if size > 0.0 && router.has_flow(src, dst, self.border_only) {
                        visit(src, dst, size)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the least work that listing and playing the exchange takes, in the units of a
    /// `Budget`.
    pub fn min_work(&self) -> usize {
        // Unequal flows each end at a different time, and each end changes the rates of the others.
        let events = if self.shares.is_some() && !self.lockstep { self.flows / 32 } else { 0 };
        self.flows.saturating_mul(Budget::ROUTE + events)
    }
}

/// Traffic between ranks, with all that its routes depend on.
pub struct Pattern {
    pub body: PatternBody,
    /// The groups of ranks that the pattern runs among. PXN and `Relay::Nccl` relay only within one
    /// communicator.
    pub communicators: Ragged<NodeId>,
    /// The GPUs that may relay under `Relay::Job`, and that a framework forwards through under
    /// `Relay::Nccl`.
    pub job: Vec<NodeId>,
    /// Whether that framework forwards wherever NCCL has no route, and not only around faults.
    pub forwards_anywhere: bool,
    /// Whether the hops belong to rings or trees. These can enter a host at any rank, so they need
    /// no relay on the receiver's side.
    pub is_ring_or_tree: bool,
    /// The kinds of host link that a hop between partitions takes at both ends, with one bit for
    /// each kind.
    pub host_link_kinds: u32,
    /// Whether the hops within a partition also take those host links.
    pub always_through_host: bool,
    /// Under hashing: the number of queue pairs that a sender opens to a receiver on each of its
    /// ports.
    pub queue_pairs: u32,
}

impl Pattern {
    pub fn exchange(&self) -> Option<&Exchange> {
        if let PatternBody::Exchange(exchange) = &self.body { Some(exchange) } else { None }
    }

    /// Returns how many consecutive pattern numbers its flows get.
    pub fn count_numbers(&self) -> u32 {
        if let PatternBody::Flows { size, separate_patterns: true, .. } = &self.body {
            size.len() as u32
        } else {
            1
        }
    }
}

/// A callback that long work polls now and then. The work stops when it returns `false`.
pub type KeepGoing<'a> = &'a mut dyn FnMut() -> bool;

/// The work that is left for playing exchanges exactly.
///
/// It counts operations and not seconds, so that every machine gives the same answer. One unit is
/// one route's use of one link.
#[derive(Clone, Copy)]
pub struct Budget {
    /// `None` if there is no limit.
    left: Option<usize>,
}

impl Budget {
    /// The cost of finding a route, on top of its uses.
    pub const ROUTE: usize = 20;
    /// The cost of each use by a transfer that the engine plays.
    pub const PLAYING: usize = 20;

    pub fn of(work: usize) -> Self {
        Self { left: Some(work) }
    }

    pub fn unlimited() -> Self {
        Self { left: None }
    }

    pub fn is_limited(&self) -> bool {
        self.left.is_some()
    }

    pub fn spend(&mut self, work: usize) -> Result<(), LowerError> {
        if let Some(left) = &mut self.left {
            *left = left.checked_sub(work).ok_or(LowerError::OverBudget)?;
        }
        Ok(())
    }

    pub fn spend_on_route(&mut self, uses: usize) -> Result<(), LowerError> {
        self.spend(Self::ROUTE + uses)
    }
}

/// The latency of a flow's slowest hops, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Latency {
    /// The latency of the slowest hop that stays in a domain, if there is such a hop.
    pub inside: Option<f64>,
    /// The latency of the slowest hop that leaves a domain, if there is such a hop.
    pub across: Option<f64>,
    /// Whether a framework forwards any part of the flow, which takes an extra phase.
    pub is_forwarded: bool,
}

impl Latency {
    pub fn add_hop(&mut self, zone: Zone, seconds: f64) {
        let slowest = if zone == Zone::Inside { &mut self.inside } else { &mut self.across };
        *slowest = Some(slowest.map_or(seconds, |so_far| so_far.max(seconds)));
    }

    pub fn include(&mut self, other: Self) {
        if let Some(seconds) = other.inside {
            self.add_hop(Zone::Inside, seconds);
        }
        if let Some(seconds) = other.across {
            self.add_hop(Zone::Network, seconds);
        }
        self.is_forwarded |= other.is_forwarded;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub pattern: u32,
    pub size: f64,
    pub latency: Latency,
    /// The number of flows that this flow stands for after folding.
    pub members: f64,
}

impl Flow {
    pub fn along(route: &Route, pattern: u32, size: f64) -> Self {
        Self { pattern, size, latency: route.latency, members: 1.0 }
    }
}

/// Flows with their routes. Each flow has one row of `uses`.
#[derive(Default)]
pub struct RoutedFlows {
    pub flows: Vec<Flow>,
    pub uses: Ragged<LinkUse>,
}

impl RoutedFlows {
    pub fn push(&mut self, flow: Flow, uses: impl IntoIterator<Item = LinkUse>) {
        self.flows.push(flow);
        self.uses.push(uses);
    }
}

/// The packets of one queue pair. A lossless switch's pauses spread back along their path, so the
/// order of the links matters.
#[derive(Clone, Copy)]
pub struct Stream {
    /// The index of its flow among the routed flows or, after folding, among their kinds.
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

/// Sums values by index. Draining the sums costs only as much as the indices that were used.
pub struct Tally {
    sums: Vec<f64>,
    /// The indices whose sums are not zero, in order of first use.
    touched: Vec<u32>,
}

impl Tally {
    pub fn new(len: usize) -> Self {
        Self { sums: vec![0.0; len], touched: Vec::new() }
    }

    #[inline]
    pub fn add(&mut self, uses: impl IntoIterator<Item = LinkUse>) {
        for (index, coefficient) in uses.into_iter().filter(|&(_, coefficient)| coefficient > 0.0) {
            if self.sums[index as usize] == 0.0 {
                self.touched.push(index);
            }
            self.sums[index as usize] += coefficient;
        }
    }

    pub fn clear(&mut self) {
        self.drain().for_each(drop);
    }

    pub fn get(&self, index: u32) -> f64 {
        self.sums[index as usize]
    }

    /// Yields each index that has a sum, with that sum, and resets it to zero.
    pub fn drain(&mut self) -> impl Iterator<Item = (u32, f64)> {
        let sums = &mut self.sums;
        self.touched.drain(..).map(|index| (index, std::mem::take(&mut sums[index as usize])))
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
    #[error("playing the exchanges exactly would take too long")]
    OverBudget,
    #[error("interrupted")]
    Interrupted,
}
