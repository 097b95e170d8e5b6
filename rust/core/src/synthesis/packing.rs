//! Packs spanning trees of the ranks, so that the busiest link has as little to do as it can.
//!
//! A hop leads from one rank to another over links that the router chose. Trees are grown one after
//! another by Prim's rule. With load_e the time for which link e is busy so far, a hop costs what
//! it adds to Σ exp(sharpness × load_e), so that each tree avoids what the earlier ones filled. The
//! cost also grows with the depth of the hop's sender, which keeps the trees shallow.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use super::depths::Depth;
use super::depths::{Branch, ShortestPaths};
use crate::colour::{Classes, mix};
use crate::ragged::Ragged;

/// Over the time by which a tree has lengthened the busiest link, on average.
const SHARPNESS: f64 = 0.1;
/// By the last tree the sharpness has grown by this factor, so that late trees level the loads.
const SHARPENING: f64 = 3.0;
/// A hop that lies one level deeper costs e to this power times as much. Trees that all have one
/// root need their depth more, since only detours can use the links that lead toward it.
const DEPTH_PENALTY: f64 = 0.12;
const DEPTH_PENALTY_WITH_ONE_ROOT: f64 = 0.07;
/// Roots that lie apart keep the load even, so one moves only if that saves this many times as much.
const WORTH_A_MOVE: f64 = 3.0;
const MAX_EXPONENT: f64 = 200.0;

pub struct HopTable {
    pub ranks: usize,
    pub src: Vec<u32>,
    pub dst: Vec<u32>,
    pub leaves_a_domain: Vec<bool>,
    pub links: Ragged<u32>,
    /// For each of the values of `links`: how long a byte keeps it busy.
    pub seconds: Vec<f64>,
}

pub struct Tree {
    pub root: u32,
    pub bytes: f64,
    /// Whether data flows toward the root, as a sum does.
    pub inward: bool,
}

#[derive(Default)]
pub struct Packing {
    /// For each tree, each rank's parent. A root is its own.
    pub parents: Vec<u32>,
    /// For each tree, the hops from each rank to the root.
    pub levels: Vec<u32>,
    /// The seconds of the busiest link, once each tree is in.
    pub busiest: Vec<f64>,
    /// For each tree, the most hops on any of its paths, and the most that leave a domain.
    pub depths: Vec<Depth>,
}

/// The depth of the deepest of these trees, if each took shortest paths. No bandwidth changes it.
///
/// Gives nothing if the hops do not join all the ranks.
pub fn least_depth(hops: &HopTable, trees: &[Tree]) -> Option<Depth> {
    let mut paths = ShortestPaths::new(hops);
    let deeper =
        |so_far: Depth, tree: &Tree| Some(so_far.max(paths.depth(tree.root, tree.inward)?));
    trees.iter().try_fold(Depth::default(), deeper)
}

/// Gives nothing if the hops do not join all the ranks. A `limit` is at least the `least_depth`.
///
/// With `roots_move`, a sum may gather at another root, and the tree after it spreads from there.
pub fn pack(
    hops: &HopTable,
    trees: &[Tree],
    limit: Option<Depth>,
    roots_move: bool,
) -> Option<Packing> {
    let (mut packer, mut packing) = (Packer::new(hops, limit), Packing::default());
    // Until a tree is in, the quickest hop stands for what one takes.
    let slowest_link = |hop| hops.seconds[hops.links.span(hop)].iter().copied().fold(0.0, f64::max);
    let mut per_byte = (0..hops.src.len()).map(slowest_link).fold(f64::INFINITY, f64::min);
    let (mut bytes, mut root) = (0.0, 0);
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
        for (parent, depth) in packer.grow(tree, root, penalty)? {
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
    // Per link.
    load: Vec<f64>,
    /// exp(sharpness × load), up to a factor common to all.
    price: Vec<f64>,
    /// The distinct values among the hops' `seconds`, and for each use of a link, its place there.
    distinct_seconds: Vec<f64>,
    sort_of_use: Vec<u32>,
    /// For each distinct value: by how much the tree at hand multiplies the price of such a link.
    growth: Vec<f64>,
}

impl<'a> Packer<'a> {
    fn new(hops: &'a HopTable, limit: Option<Depth>) -> Self {
        let links = hops.links.values().iter().map(|&link| link as usize + 1).max().unwrap_or(0);
        let sorts = Classes::of(hops.seconds.iter().map(|seconds| mix(seconds.to_bits(), 0)));
        Self {
            hops,
            paths: ShortestPaths::new(hops),
            limit,
            load: vec![0.0; links],
            price: vec![0.0; links],
            distinct_seconds: sorts.first.iter().map(|&at| hops.seconds[at as usize]).collect(),
            sort_of_use: sorts.class_of,
            growth: Vec::new(),
        }
    }

    fn busiest(&self) -> f64 {
        self.load.iter().copied().fold(0.0, f64::max)
    }

    /// Prices the links for a tree that carries so many bytes.
    fn set_prices(&mut self, sharpness: f64, bytes: f64) {
        let busiest = self.busiest();
        for (price, load) in self.price.iter_mut().zip(&self.load) {
            *price = (sharpness * (load - busiest)).max(-MAX_EXPONENT).exp();
        }
        let exponents = self.distinct_seconds.iter().map(|seconds| sharpness * seconds * bytes);
        self.growth = exponents.map(|exponent| exponent.min(MAX_EXPONENT).exp()).collect();
    }

    fn cost(&self, hop: u32) -> f64 {
        let (links, hop) = (&self.hops.links, hop as usize);
        let uses = links[hop].iter().zip(&self.sort_of_use[links.span(hop)]);
        uses.map(|(&link, &sort)| self.price[link as usize] * (self.growth[sort as usize] - 1.0))
            .sum()
    }

    /// A root sends no sum and receives no result, so the best is that for which those cost most.
    fn best_root(&mut self, usual: u32) -> u32 {
        let cheapest = |branches: &[Branch]| {
            branches.iter().map(|branch| self.cost(branch.hop)).fold(f64::INFINITY, f64::min)
        };
        let [leaving, entering] = &self.paths.branches;
        let spared = |rank: usize| {
            let saved = cheapest(&leaving[rank]) + cheapest(&entering[rank]);
            saved * if rank == usual as usize { WORTH_A_MOVE } else { 1.0 }
        };
        let ranks = (0..).zip((0..self.hops.ranks).map(spared));
        let best = ranks.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(usual, |best| best.0);
        let Some(limit) = self.limit else { return best };
        let mut fits = |inward| self.paths.depth(best, inward).is_some_and(|d| d.is_within(limit));
        if fits(true) && fits(false) { best } else { usual }
    }

    /// Each rank's parent and depth in the next tree.
    fn grow(&mut self, tree: &Tree, root: u32, penalty_a_level: f64) -> Option<Vec<(u32, Depth)>> {
        let allowed = match self.limit {
            Some(limit) => Some(self.paths.allowed_depths(root, tree.inward, limit)?),
            None => None,
        };
        let (hops, branches) = (self.hops, &self.paths.branches[usize::from(tree.inward)]);
        let (near, far) = if tree.inward { (&hops.dst, &hops.src) } else { (&hops.src, &hops.dst) };
        let mut placed: Vec<Option<(u32, Depth)>> = vec![None; hops.ranks];
        let mut penalty = vec![1.0; hops.ranks];
        // Floats that are not negative sort as their bits do.
        let cost = |packer: &Self, penalty: &[f64], hop: u32| {
            (packer.cost(hop) * penalty[near[hop as usize] as usize]).to_bits()
        };
        let (mut queue, mut newest) = (BinaryHeap::new(), root as usize);
        placed[newest] = Some((root, Depth::default()));
        for _ in 1..hops.ranks {
            let (_, depth) = placed[newest]?;
            let is_open = |branch: &&Branch| {
                let (to, below) = (branch.to as usize, depth.one_deeper(branch.leaves_a_domain));
                placed[to].is_none() && allowed.as_ref().is_none_or(|all| below.is_within(all[to]))
            };
            let open = branches[newest].iter().filter(is_open);
            queue.extend(open.map(|one| Reverse((cost(self, &penalty, one.hop), one.hop))));
            // Prices only rise, so a hop whose cost still holds is the cheapest.
            let hop = loop {
                let Reverse((known, hop)) = queue.pop()?;
                if placed[far[hop as usize] as usize].is_none() {
                    match cost(self, &penalty, hop) {
                        now if now > known => queue.push(Reverse((now, hop))),
                        _ => break hop as usize,
                    }
                }
            };
            for (&link, place) in hops.links[hop].iter().zip(hops.links.span(hop)) {
                self.load[link as usize] += hops.seconds[place] * tree.bytes;
                self.price[link as usize] *= self.growth[self.sort_of_use[place] as usize];
            }
            let parent = near[hop];
            newest = far[hop] as usize;
            let (_, above) = placed[parent as usize]?;
            placed[newest] = Some((parent, above.one_deeper(hops.leaves_a_domain[hop])));
            penalty[newest] = penalty[parent as usize] * penalty_a_level;
        }
        placed.into_iter().collect()
    }
}
