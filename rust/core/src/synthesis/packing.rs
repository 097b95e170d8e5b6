//! Packs spanning trees of the ranks, so that the busiest link has as little to do as possible.
//!
//! A hop leads from one rank to another, over links that the router chose. Trees are grown one
//! after another by Prim's algorithm. If load_e is the time for which link e is busy so far, a hop
//! costs what it adds to Σ exp(sharpness × load_e), so each tree avoids the links that earlier
//! trees have filled. The cost also grows with the depth of the rank that the hop grows from, which
//! keeps the trees shallow.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use super::depths::Depth;
use super::depths::{Branch, ShortestPaths};
use crate::colour::{Classes, mix};
use crate::direction::{Direction, PerDirection};
use crate::float_key::FloatKey;
use crate::ragged::Ragged;

/// The sharpness for the first tree, in units of one over the mean time that a tree adds to the
/// busiest link.
const SHARPNESS: f64 = 0.1;
/// By the last tree the sharpness has grown by this factor, so that late trees level the loads.
const SHARPENING: f64 = 3.0;
/// A hop that lies one level deeper costs exp(`DEPTH_PENALTY`) times as much.
const DEPTH_PENALTY: f64 = 0.12;
/// Trees that all have the same root need more depth, since only detours can use the links that
/// lead toward that root.
const DEPTH_PENALTY_WITH_ONE_ROOT: f64 = 0.07;
/// Spreading the roots keeps the load even, so a root moves only if the new root saves this many
/// times as much as the usual one.
const MIN_GAIN_TO_MOVE_ROOT: f64 = 3.0;
const MAX_EXPONENT: f64 = 200.0;

/// The hops that trees may use. Each column except `seconds` is by hop.
pub struct HopTable {
    pub ranks: usize,
    pub src: Vec<u32>,
    pub dst: Vec<u32>,
    pub leaves_a_domain: Vec<bool>,
    pub links: Ragged<u32>,
    /// Parallel to the values of `links`: the seconds for which one byte keeps the link busy.
    pub seconds: Vec<f64>,
}

/// A tree to be packed.
pub struct Tree {
    pub root: u32,
    pub bytes: f64,
    /// Whether data flows toward the root, as a sum does.
    pub inward: bool,
}

impl Tree {
    /// Returns whether the tree grows from its root along the hops or against them.
    fn direction(&self) -> Direction {
        if self.inward { Direction::Backward } else { Direction::Forward }
    }
}

/// A rank's position in a tree.
#[derive(Clone, Copy)]
struct TreeNode {
    parent: u32,
    depth: Depth,
}

#[derive(Default)]
pub struct Packing {
    /// The parent of each rank, for one tree after another. A root is its own parent.
    pub parents: Vec<u32>,
    /// The number of hops from each rank to the root, for one tree after another.
    pub levels: Vec<u32>,
    /// By tree: the seconds of the busiest link once that tree has been added.
    pub busiest: Vec<f64>,
    /// By tree: the most hops on any of its paths, and the most hops that leave a domain.
    pub depths: Vec<Depth>,
}

/// Returns the depth of the deepest of these trees if each took shortest paths. It does not depend
/// on any bandwidth.
///
/// Returns `None` if the hops do not connect all the ranks.
pub fn least_depth(hops: &HopTable, trees: &[Tree]) -> Option<Depth> {
    let mut paths = ShortestPaths::new(hops);
    let deeper =
        |so_far: Depth, tree: &Tree| Some(so_far.max(paths.depth(tree.root, tree.direction())?));
    trees.iter().try_fold(Depth::default(), deeper)
}

/// Grows the trees in order, or returns `None` if the hops do not connect all the ranks. A `limit`
/// must be at least the `least_depth`.
///
/// With `roots_move`, an inward tree may gather its sum at another root, and the next tree then
/// spreads the result from there.
pub fn pack(
    hops: &HopTable,
    trees: &[Tree],
    limit: Option<Depth>,
    roots_move: bool,
) -> Option<Packing> {
    let mut packer = Packer::new(hops, limit);
    let mut packing = Packing::default();
    // Until the first tree has been added, the quickest hop is the estimate of a tree's seconds per
    // byte.
    let slowest_link = |hop| hops.seconds[hops.links.span(hop)].iter().copied().fold(0.0, f64::max);
    let mut per_byte = (0..hops.src.len()).map(slowest_link).fold(f64::INFINITY, f64::min);
    let mut bytes = 0.0;
    let mut root = 0;
    let has_one_root = trees.iter().all(|tree| tree.root == trees[0].root);
    let penalty = if has_one_root { DEPTH_PENALTY_WITH_ONE_ROOT } else { DEPTH_PENALTY }.exp();
    for (number, tree) in trees.iter().enumerate() {
        let progress = number as f64 / trees.len() as f64;
        let sharpness = SHARPNESS * SHARPENING.powf(progress);
        packer.set_prices(sharpness / (per_byte * tree.bytes), tree.bytes);
        if !roots_move {
            root = tree.root;
        } else if tree.inward {
            root = packer.best_root(tree.root);
        }
        let mut deepest = Depth::default();
        for TreeNode { parent, depth } in packer.grow(tree, root, penalty)? {
            packing.parents.push(parent);
            packing.levels.push(depth.hops);
            deepest = deepest.max(depth);
        }
        packing.depths.push(deepest);
        packing.busiest.push(packer.busiest());
        bytes += tree.bytes;
        per_byte = packer.busiest() / bytes;
    }
    Some(packing)
}

struct Packer<'a> {
    hops: &'a HopTable,
    paths: ShortestPaths,
    limit: Option<Depth>,
    /// By link: the seconds for which it is busy.
    load: Vec<f64>,
    /// By link: exp(sharpness × load), up to a factor that all links have in common.
    price: Vec<f64>,
    /// The distinct values among the hops' `seconds`. Few values are distinct, so this saves most
    /// calls of `exp`.
    distinct_seconds: Vec<f64>,
    /// For each of the hops' `seconds`: its index in `distinct_seconds`.
    distinct_index: Vec<u32>,
    /// For each distinct value: the factor by which the current tree multiplies the price of such a
    /// link.
    growth: Vec<f64>,
}

impl<'a> Packer<'a> {
    fn new(hops: &'a HopTable, limit: Option<Depth>) -> Self {
        let links = hops.links.values().iter().map(|&link| link as usize + 1).max().unwrap_or(0);
        let distinct = Classes::of(hops.seconds.iter().map(|seconds| mix(seconds.to_bits(), 0)));
        Self {
            hops,
            paths: ShortestPaths::new(hops),
            limit,
            load: vec![0.0; links],
            price: vec![0.0; links],
            distinct_seconds: distinct
                .first
                .iter()
                .map(|&index| hops.seconds[index as usize])
                .collect(),
            distinct_index: distinct.class_of,
            growth: Vec::new(),
        }
    }

    fn busiest(&self) -> f64 {
        self.load.iter().copied().fold(0.0, f64::max)
    }

    /// Prices the links for a tree that carries this many bytes.
    fn set_prices(&mut self, sharpness: f64, bytes: f64) {
        let busiest = self.busiest();
        for (price, load) in self.price.iter_mut().zip(&self.load) {
            *price = (sharpness * (load - busiest)).max(-MAX_EXPONENT).exp();
        }
        let exponents = self.distinct_seconds.iter().map(|seconds| sharpness * seconds * bytes);
        self.growth = exponents.map(|exponent| exponent.min(MAX_EXPONENT).exp()).collect();
    }

    fn cost(&self, hop: u32) -> f64 {
        let links = &self.hops.links;
        let hop = hop as usize;
        let uses = links[hop].iter().zip(&self.distinct_index[links.span(hop)]);
        uses.map(|(&link, &index)| self.price[link as usize] * (self.growth[index as usize] - 1.0))
            .sum()
    }

    /// Returns the best root for a sum. A root sends no partial sum and receives no result, so the
    /// best root is the rank for which those two hops would cost the most.
    fn best_root(&mut self, usual: u32) -> u32 {
        let cheapest = |branches: &[Branch]| {
            branches.iter().map(|branch| self.cost(branch.hop)).fold(f64::INFINITY, f64::min)
        };
        let PerDirection { forward: leaving, backward: entering } = &self.paths.branches;
        let spared = |rank: usize| {
            let saved = cheapest(&leaving[rank]) + cheapest(&entering[rank]);
            saved * if rank == usual as usize { MIN_GAIN_TO_MOVE_ROOT } else { 1.0 }
        };
        let ranks = (0..).zip((0..self.hops.ranks).map(spared));
        let best = ranks.max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(usual, |(rank, _)| rank);
        let Some(limit) = self.limit else { return best };
        let mut fits = |direction| {
            self.paths.depth(best, direction).is_some_and(|depth| depth.is_within(limit))
        };
        if fits(Direction::Backward) && fits(Direction::Forward) { best } else { usual }
    }

    /// Grows the next tree, adds its load, and returns each rank's position in it.
    fn grow(&mut self, tree: &Tree, root: u32, penalty_per_level: f64) -> Option<Vec<TreeNode>> {
        let allowed = match self.limit {
            Some(limit) => Some(self.paths.allowed_depths(root, tree.direction(), limit)?),
            None => None,
        };
        let hops = self.hops;
        let branches = &self.paths.branches[tree.direction()];
        let (near, far) = if tree.inward { (&hops.dst, &hops.src) } else { (&hops.src, &hops.dst) };
        let mut placed: Vec<Option<TreeNode>> = vec![None; hops.ranks];
        let mut penalty = vec![1.0; hops.ranks];
        let cost = |packer: &Self, penalty: &[f64], hop: u32| {
            FloatKey::new(packer.cost(hop) * penalty[near[hop as usize] as usize])
        };
        let mut queue = BinaryHeap::new();
        let mut newest = root as usize;
        placed[newest] = Some(TreeNode { parent: root, depth: Depth::default() });
        for _ in 1..hops.ranks {
            let depth = placed[newest]?.depth;
            let is_open = |branch: &&Branch| {
                let to = branch.to as usize;
                let below = depth.one_deeper(branch.leaves_a_domain);
                placed[to].is_none()
                    && allowed.as_ref().is_none_or(|allowed| below.is_within(allowed[to]))
            };
            let open = branches[newest].iter().filter(is_open);
            queue
                .extend(open.map(|branch| Reverse((cost(self, &penalty, branch.hop), branch.hop))));
            // Prices only rise, so the first hop whose queued cost is still up to date is the
            // cheapest.
            let hop = loop {
                let Reverse((queued, hop)) = queue.pop()?;
                if placed[far[hop as usize] as usize].is_none() {
                    match cost(self, &penalty, hop) {
                        current if current > queued => queue.push(Reverse((current, hop))),
                        _ => break hop as usize,
                    }
                }
            };
            for (&link, index) in hops.links[hop].iter().zip(hops.links.span(hop)) {
                self.load[link as usize] += hops.seconds[index] * tree.bytes;
                self.price[link as usize] *= self.growth[self.distinct_index[index] as usize];
            }
            let parent = near[hop];
            newest = far[hop] as usize;
            let depth = placed[parent as usize]?.depth.one_deeper(hops.leaves_a_domain[hop]);
            placed[newest] = Some(TreeNode { parent, depth });
            penalty[newest] = penalty[parent as usize] * penalty_per_level;
        }
        placed.into_iter().collect()
    }
}
