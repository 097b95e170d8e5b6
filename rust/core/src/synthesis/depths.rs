//! Works out how deep each rank may lie in a spanning tree, so that the whole tree stays within a
//! limit.
//!
//! A tree that is grown greedily could use up the limit before it has reached every rank. So each
//! rank keeps room below itself for its descendants in one fixed tree of shortest paths. Whatever
//! was chosen earlier, a rank that is still outside the tree can then join by its shortest path.

use rustc_hash::FxHashMap;

use super::packing::HopTable;
use crate::direction::{Direction, PerDirection};
use crate::ragged::Ragged;

/// The hops between a rank and the root of its tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    pub hops: u32,
    /// How many of those hops leave a domain.
    pub across: u32,
}

impl Depth {
    pub fn one_deeper(self, leaves_a_domain: bool) -> Self {
        Self { hops: self.hops + 1, across: self.across + u32::from(leaves_a_domain) }
    }

    pub fn is_within(self, limit: Self) -> bool {
        self.hops <= limit.hops && self.across <= limit.across
    }

    /// Returns `None` if either count would be negative.
    fn checked_sub(self, other: Self) -> Option<Self> {
        let hops = self.hops.checked_sub(other.hops)?;
        let across = self.across.checked_sub(other.across)?;
        Some(Self { hops, across })
    }

    pub fn max(self, other: Self) -> Self {
        Self { hops: self.hops.max(other.hops), across: self.across.max(other.across) }
    }
}

/// A hop by which a tree can grow from one rank to the rank `to`.
#[derive(Clone, Copy, Default)]
pub struct Branch {
    pub hop: u32,
    pub to: u32,
    pub leaves_a_domain: bool,
}

pub struct ShortestPaths {
    /// By rank. A tree that spreads data grows forward, by the hops that leave a rank. A tree that
    /// sums grows backward, by the hops that enter it.
    pub branches: PerDirection<Ragged<Branch>>,
    /// The results of `room_needed`, by root and direction.
    known: FxHashMap<(u32, Direction), Option<Vec<Depth>>>,
}

impl ShortestPaths {
    pub fn new(hops: &HopTable) -> Self {
        let branches = |near: &[u32], far: &[u32]| {
            let numbered = (0..).zip(far).zip(&hops.leaves_a_domain);
            let branches =
                numbered.map(|((hop, &to), &leaves_a_domain)| Branch { hop, to, leaves_a_domain });
            Ragged::grouped(hops.ranks, near.iter().copied().zip(branches))
        };
        let branches = PerDirection {
            forward: branches(&hops.src, &hops.dst),
            backward: branches(&hops.dst, &hops.src),
        };
        Self { branches, known: FxHashMap::default() }
    }

    /// Returns the depth of a tree of shortest paths, or `None` if no tree reaches every rank.
    pub fn depth(&mut self, root: u32, direction: Direction) -> Option<Depth> {
        Some(self.room(root, direction)?[root as usize])
    }

    /// Returns how deep each rank may lie, or `None` if no tree from this root stays within the
    /// limit.
    pub fn allowed_depths(
        &mut self,
        root: u32,
        direction: Direction,
        limit: Depth,
    ) -> Option<Vec<Depth>> {
        self.room(root, direction)?.iter().map(|&room| limit.checked_sub(room)).collect()
    }

    fn room(&mut self, root: u32, direction: Direction) -> Option<&[Depth]> {
        let branches = &self.branches[direction];
        self.known
            .entry((root, direction))
            .or_insert_with(|| room_needed(branches, root))
            .as_deref()
    }
}

/// Returns, for each rank, how far its subtree reaches below it in a tree of shortest paths from
/// `root`.
///
/// Returns `None` if the branches do not reach every rank.
fn room_needed(branches: &Ragged<Branch>, root: u32) -> Option<Vec<Depth>> {
    let ranks = branches.len();
    let mut depth: Vec<Option<Depth>> = vec![None; ranks];
    // By rank: its parent, and whether the hop from there leaves a domain.
    let mut parent = vec![(root, false); ranks];
    let mut order = vec![root];
    depth[root as usize] = Some(Depth::default());
    for index in 0..ranks {
        let rank = *order.get(index)?;
        let rank_depth = depth[rank as usize]?;
        for branch in &branches[rank as usize] {
            let to = branch.to as usize;
            let offered = rank_depth.one_deeper(branch.leaves_a_domain);
            match depth[to] {
                None => order.push(branch.to),
                Some(known) if offered.hops == known.hops && offered.across < known.across => (),
                Some(_) => continue,
            }
            depth[to] = Some(offered);
            parent[to] = (rank, branch.leaves_a_domain);
        }
    }
    let mut room = vec![Depth::default(); ranks];
    for &rank in order[1..].iter().rev() {
        let (parent_rank, leaves_a_domain) = parent[rank as usize];
        let needed = room[rank as usize].one_deeper(leaves_a_domain);
        room[parent_rank as usize] = room[parent_rank as usize].max(needed);
    }
    Some(room)
}
