//! Finds the shortest paths between GPUs within one zone.
//!
//! The search is breadth-first, and grows from both ends until the two halves meet. In the network
//! each half only climbs, so the cost grows with the height of the Clos and not with its width. In
//! a flat network, every link counts as climbing.

use super::{SegmentSender, Segments};
use crate::direction::{Direction, PerDirection};
use crate::fabric::{NodeId, Zone};
use crate::routing::bundles::BundleId;

const UNSEEN: u32 = u32::MAX;

/// The half of a search that grows from one end.
#[derive(Default)]
pub struct HalfSearch {
    /// By node: its distance from that end, or `UNSEEN`.
    depth: Vec<u32>,
    /// The nodes that have been reached, in order of depth.
    pub seen: Vec<NodeId>,
    /// Where the deepest nodes start in `seen`.
    frontier: usize,
    /// The bundles that lead from one depth to the next, in the order in which they were found.
    followed_bundles: Vec<BundleId>,
}

impl HalfSearch {
    pub fn new(nodes: usize) -> Self {
        Self { depth: vec![UNSEEN; nodes], ..Self::default() }
    }

    fn can_grow(&self) -> bool {
        self.frontier < self.seen.len()
    }

    fn restart(&mut self, starts: impl IntoIterator<Item = NodeId>) {
        self.seen.drain(..).for_each(|node| self.depth[node as usize] = UNSEEN);
        self.followed_bundles.clear();
        self.frontier = 0;
        self.seen.extend(starts);
        self.seen.iter().for_each(|&node| self.depth[node as usize] = 0);
    }
}

impl Segments<'_> {
    /// Tries the common cases that need no search: a link of a mesh, or a single way up a tree from
    /// each end. Returns whether it found the path, which is then in `paths`.
    pub(super) fn find_only_path(&mut self, from: NodeId, to: NodeId, zone: Zone) -> bool {
        let router = self.router;
        let bundle = |id: BundleId| &router.bundles.all[id as usize];
        let adjacency = router.adjacency_in(zone);
        self.paths.clear();
        if let Some(&direct) =
            adjacency.forward[from as usize].iter().find(|&&id| bundle(id).to == to)
        {
            self.paths.push(direct);
            return true;
        }
        let mut up = from as usize;
        let mut down = to as usize;
        while let (&[uplink], &[downlink]) = (&adjacency.forward[up], &adjacency.backward[down]) {
            if !bundle(uplink).is_open_to(zone) {
                break;
            }
            self.paths.extend([uplink, downlink]);
            let previous_tier = router.fabric.tier[up];
            up = bundle(uplink).to as usize;
            down = bundle(downlink).from as usize;
            if up == down || router.fabric.tier[up] <= previous_tier {
                return up == down;
            }
        }
        false
    }

    /// Searches from both ends, and returns the depth of each half where the two first meet.
    pub(super) fn search(
        &mut self,
        from: NodeId,
        to: NodeId,
        zone: Zone,
    ) -> Option<PerDirection<u32>> {
        self.halves.forward.restart([from]);
        self.halves.backward.restart([to]);
        let may_still_meet = |halves: &PerDirection<HalfSearch>| {
            if zone == Zone::Inside {
                halves.forward.can_grow() && halves.backward.can_grow()
            } else {
                // In the network, one half may have to climb to where the other has ended.
                halves.forward.can_grow() || halves.backward.can_grow()
            }
        };
        while may_still_meet(&self.halves) {
            for direction in Direction::BOTH {
                self.deepen(direction, zone);
                let half = &self.halves[direction];
                let other = &self.halves[direction.opposite()];
                let frontier = half.seen[half.frontier..].iter().map(|&node| node as usize);
                let nearest = frontier.min_by_key(|&node| other.depth[node]);
                if let Some(node) = nearest.filter(|&node| other.depth[node] != UNSEEN) {
                    return Some(PerDirection::from_fn(|direction| {
                        self.halves[direction].depth[node]
                    }));
                }
            }
        }
        None
    }

    /// Grows one half of the search by one level.
    fn deepen(&mut self, direction: Direction, zone: Zone) {
        let router = self.router;
        let half = &mut self.halves[direction];
        let adjacency = &router.adjacency_in(zone)[direction];
        let frontier = half.frontier..half.seen.len();
        half.frontier = half.seen.len();
        for index in frontier {
            let node = half.seen[index] as usize;
            for &id in &adjacency[node] {
                let bundle = &router.bundles.all[id as usize];
                let (_, far) = bundle.ends(direction);
                if !bundle.is_open_to(zone) || self.barred.contains(&far) {
                    continue;
                }
                if half.depth[far as usize] == UNSEEN {
                    half.depth[far as usize] = half.depth[node] + 1;
                    half.seen.push(far);
                }
                if half.depth[far as usize] > half.depth[node] {
                    half.followed_bundles.push(id);
                }
            }
        }
    }

    /// Lists the shortest paths from all the senders to `to`, or returns a sender that has none.
    ///
    /// It searches back from `to` until it has found every sender or, in the network, has reached
    /// the top.
    pub(super) fn search_from_all(
        &mut self,
        senders: &[SegmentSender],
        to: NodeId,
        zone: Zone,
    ) -> Result<(), NodeId> {
        self.halves.forward.restart(senders.iter().map(|sender| sender.gpu));
        self.halves.backward.restart([to]);
        let mut unseen = senders.len();
        while unseen > 0 && self.halves.backward.can_grow() {
            self.deepen(Direction::Backward, zone);
            let PerDirection { forward, backward } = &self.halves;
            let newest = backward.seen[backward.frontier..].iter();
            unseen -= newest.filter(|&&node| forward.depth[node as usize] != UNSEEN).count();
        }
        self.paths.clear();
        if zone != Zone::Inside {
            self.climb_to_meet(zone);
        }
        let backward = &self.halves.backward;
        self.paths.extend(backward.followed_bundles.iter().rev());
        let stranded = senders.iter().find(|sender| backward.depth[sender.gpu as usize] == UNSEEN);
        stranded.map_or(Ok(()), |sender| Err(sender.gpu))
    }

    /// Lists the senders' shortest paths up to the switches that have a path down to the receiver.
    fn climb_to_meet(&mut self, zone: Zone) {
        let router = self.router;
        let PerDirection { forward, backward } = &mut self.halves;
        let uplinks = |node: NodeId| {
            let all = router.uplinks(node).iter().map(|&id| (id, router.bundle(id)));
            all.filter(|(_, bundle)| bundle.is_open_to(zone)).map(|(id, bundle)| (id, bundle.to))
        };
        while let Some(&node) = forward.seen.get(forward.frontier) {
            forward.frontier += 1;
            for (_, parent) in uplinks(node) {
                if forward.depth[parent as usize] == UNSEEN
                    && backward.depth[parent as usize] == UNSEEN
                {
                    forward.depth[parent as usize] = 0;
                    forward.seen.push(parent);
                }
            }
        }
        forward.seen.sort_by_key(|&node| router.fabric.tier[node as usize]);
        for &node in forward.seen.iter().rev() {
            if backward.depth[node as usize] != UNSEEN {
                // In a network of direct links, the search from the receiver has already found the
                // senders.
                continue;
            }
            let depth = |(_, parent): &(BundleId, NodeId)| backward.depth[*parent as usize];
            let min_depth = uplinks(node).map(|up| depth(&up)).min().unwrap_or(UNSEEN);
            if min_depth != UNSEEN {
                let shortest = uplinks(node).rev().filter(|up| depth(up) == min_depth);
                self.paths.extend(shortest.map(|(id, _)| id));
                backward.depth[node as usize] = min_depth + 1;
                backward.seen.push(node);
            }
        }
        self.paths.reverse();
    }

    /// Lists the bundles that each half followed down to its depth, except for last steps that do
    /// not meet the other half.
    pub(super) fn keep_paths_within(&mut self, depths: PerDirection<u32>) {
        let bundles = &self.router.bundles.all;
        let within = |direction: Direction, id: BundleId| {
            let (_, far) = bundles[id as usize].ends(direction);
            let depth = self.halves[direction].depth[far as usize];
            let meets = self.halves[direction.opposite()].depth[far as usize] != UNSEEN;
            depth < depths[direction] || (depth == depths[direction] && meets)
        };
        let from_sender = self.halves.forward.followed_bundles.iter();
        let to_receiver = self.halves.backward.followed_bundles.iter().rev();
        self.paths.clear();
        self.paths.extend(from_sender.filter(|&&id| within(Direction::Forward, id)));
        self.paths.extend(to_receiver.filter(|&&id| within(Direction::Backward, id)));
    }
}
