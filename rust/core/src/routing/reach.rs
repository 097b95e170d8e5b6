//! Tells without a search which NICs the network still connects.
//!
//! A route climbs and then descends, so two NICs are connected exactly if both can climb to a
//! common top switch. In a flat network, all the nodes that sideways links connect count as one top
//! switch.

use std::collections::BTreeSet;

use super::Router;
use crate::colour::{Classes, mix_all};
use crate::fabric::{NodeId, Zone};
use crate::graph::components;
use crate::ragged::Ragged;

/// With more distinct sets of top switches than this, comparing every two sets costs more than it
/// saves.
const MAX_COMPARED: usize = 4096;

pub struct Reachability {
    /// By GPU: its row of `tops`.
    row: Vec<u32>,
    /// Each row is a bit set of the top switches that a NIC can reach.
    tops: Ragged<u64>,
    /// By row: a class, which is equal for rows that intersect the same rows.
    class: Vec<u32>,
}

impl Reachability {
    pub fn of(router: &Router, zone: Zone) -> Self {
        if router.is_flat {
            return Self::of_flat(router);
        }
        let tier = &router.fabric.tier;
        let gpus = router.fabric.gpus.len();
        let parents = |node: usize| {
            let up = router.uplinks(node as NodeId).iter().map(|&id| router.bundle(id));
            up.filter(move |bundle| bundle.is_open_to(zone)).map(|bundle| bundle.to as usize)
        };
        let mut is_parent = vec![false; tier.len()];
        (0..tier.len()).flat_map(parents).for_each(|node| is_parent[node] = true);
        let mut switches: Vec<usize> = (gpus..tier.len()).filter(|&node| is_parent[node]).collect();
        switches.sort_by_key(|&node| std::cmp::Reverse(tier[node]));
        let words =
            switches.iter().filter(|&&node| parents(node).count() == 0).count().div_ceil(64);
        let tops_above = |node: usize, tops_by_node: &[Vec<u64>]| {
            let mut bits = vec![0; words];
            for parent in parents(node) {
                bits.iter_mut()
                    .zip(&tops_by_node[parent])
                    .for_each(|(word, parents)| *word |= parents);
            }
            bits
        };
        let mut tops_by_node = vec![Vec::new(); tier.len()];
        let mut top_count = 0;
        for node in switches {
            tops_by_node[node] = tops_above(node, &tops_by_node);
            if parents(node).count() == 0 {
                set_bit(&mut tops_by_node[node], top_count);
                top_count += 1;
            }
        }
        let leaves =
            Classes::of((0..gpus).map(|gpu| mix_all(parents(gpu).map(|node| node as u64))));
        let mut tops = Ragged::default();
        leaves.first.iter().for_each(|&gpu| tops.push(tops_above(gpu as usize, &tops_by_node)));
        Self::with_classes(leaves.class_of, tops)
    }

    fn of_flat(router: &Router) -> Self {
        let fabric = &router.fabric;
        let sideways =
            fabric.links.iter().filter(|link| link.bandwidth > 0.0 && fabric.is_sideways(link));
        let component = components(fabric.tier.len(), sideways.map(|link| (link.src, link.dst)));
        let components_of = |gpu: NodeId| -> BTreeSet<NodeId> {
            router.uplinks(gpu).iter().map(|&id| component[router.bundle(id).to as usize]).collect()
        };
        let gpus = 0..fabric.gpus.len() as NodeId;
        let rows =
            Classes::of(gpus.map(|gpu| mix_all(components_of(gpu).into_iter().map(u64::from))));
        let all_components: BTreeSet<NodeId> =
            rows.first.iter().flat_map(|&gpu| components_of(gpu)).collect();
        let all_components: Vec<NodeId> = all_components.into_iter().collect();
        let mut tops = Ragged::default();
        for &gpu in &rows.first {
            let mut bits = vec![0; all_components.len().div_ceil(64)];
            for reached in components_of(gpu) {
                set_bit(&mut bits, all_components.partition_point(|&other| other < reached));
            }
            tops.push(bits);
        }
        Self::with_classes(rows.class_of, tops)
    }

    /// Compares the rows with each other, to sort them into classes.
    fn with_classes(row: Vec<u32>, tops: Ragged<u64>) -> Self {
        let numbered = || (0_u64..).zip(tops.rows());
        let colour = |(number, row): (u64, &[u64])| {
            if tops.len() > MAX_COMPARED {
                return number;
            }
            let intersecting = numbered().filter(|(_, other)| intersect(row, other));
            mix_all(intersecting.map(|(number, _)| number))
        };
        let class = Classes::of(numbered().map(colour)).class_of;
        Self { row, tops, class }
    }

    /// Returns whether the network connects the NICs of two GPUs.
    pub fn joins(&self, from: NodeId, to: NodeId) -> bool {
        let tops = |gpu: NodeId| &self.tops[self.row[gpu as usize] as usize];
        intersect(tops(from), tops(to))
    }

    /// Returns a number that is equal for NICs that are connected to the same NICs.
    pub fn class(&self, gpu: NodeId) -> u32 {
        self.class[self.row[gpu as usize] as usize]
    }
}

fn set_bit(words: &mut [u64], bit: usize) {
    words[bit / 64] |= 1 << (bit % 64);
}

fn intersect(words: &[u64], other_words: &[u64]) -> bool {
    words.iter().zip(other_words).any(|(a, b)| a & b != 0)
}
