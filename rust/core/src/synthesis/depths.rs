//! How deep each rank may lie in a spanning tree, so that the whole tree keeps within a limit.
//!
//! A tree that is grown greedily could spend the limit before it has reached every rank. So each
//! rank keeps room below it for its descendants in one tree of shortest paths. Whatever was chosen
//! before, a rank that is still outside can then join by its shortest path.

use rustc_hash::FxHashMap;

use super::packing::HopTable;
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

    fn less(self, other: Self) -> Option<Self> {
        let (hops, across) =
            (self.hops.checked_sub(other.hops)?, self.across.checked_sub(other.across)?);
        Some(Self { hops, across })
    }

    pub fn max(self, other: Self) -> Self {
        Self { hops: self.hops.max(other.hops), across: self.across.max(other.across) }
    }
}

/// A hop by which a tree can grow from the rank that it is listed for.
#[derive(Clone, Copy, Default)]
pub struct Branch {
    pub hop: u32,
    pub to: u32,
    pub leaves_a_domain: bool,
}

pub struct ShortestPaths {
    /// For a tree that spreads, the hops that leave each rank; for one that sums, those that enter.
    pub branches: [Ragged<Branch>; 2],
    /// What `room_needed` gave, by root and direction.
    known: FxHashMap<(u32, bool), Option<Vec<Depth>>>,
}

impl ShortestPaths {
    pub fn new(hops: &HopTable) -> Self {
        let branches = |near: &[u32], far: &[u32]| {
            let all = (0..).zip(far).zip(&hops.leaves_a_domain);
            let all = all.map(|((hop, &to), &leaves_a_domain)| Branch { hop, to, leaves_a_domain });
            Ragged::grouped(hops.ranks, near.iter().copied().zip(all))
        };
        let branches = [branches(&hops.src, &hops.dst), branches(&hops.dst, &hops.src)];
        Self { branches, known: FxHashMap::default() }
    }

    /// The depth of a tree of shortest paths, if there is one.
    pub fn depth(&mut self, root: u32, inward: bool) -> Option<Depth> {
        Some(self.room(root, inward)?[root as usize])
    }

    /// How deep each rank may lie, if any tree from this root keeps within the limit.
    pub fn allowed_depths(&mut self, root: u32, inward: bool, limit: Depth) -> Option<Vec<Depth>> {
        self.room(root, inward)?.iter().map(|&room| limit.less(room)).collect()
    }

    fn room(&mut self, root: u32, inward: bool) -> Option<&[Depth]> {
        let branches = &self.branches[usize::from(inward)];
        self.known.entry((root, inward)).or_insert_with(|| room_needed(branches, root)).as_deref()
    }
}

/// For each rank, how far its subtree reaches below it in a tree of shortest paths from `root`.
///
/// Gives nothing if the branches do not reach every rank.
fn room_needed(branches: &Ragged<Branch>, root: u32) -> Option<Vec<Depth>> {
    let ranks = branches.len();
    let mut depth: Vec<Option<Depth>> = vec![None; ranks];
    let mut parent = vec![(root, false); ranks];
    let mut order = vec![root];
    depth[root as usize] = Some(Depth::default());
    for place in 0..ranks {
        let rank = *order.get(place)?;
        let own = depth[rank as usize]?;
        for branch in &branches[rank as usize] {
            let (to, offered) = (branch.to as usize, own.one_deeper(branch.leaves_a_domain));
            match depth[to] {
                None => order.push(branch.to),
                Some(known) if offered.hops == known.hops && offered.across < known.across => (),
                Some(_) => continue,
            }
            (depth[to], parent[to]) = (Some(offered), (rank, branch.leaves_a_domain));
        }
    }
    let mut room = vec![Depth::default(); ranks];
    for &rank in order[1..].iter().rev() {
        let (above, leaves_a_domain) = parent[rank as usize];
        let needed = room[rank as usize].one_deeper(leaves_a_domain);
        room[above as usize] = room[above as usize].max(needed);
    }
    Some(room)
}
