//! Sorts groups of ranks by shape, which is all that a collective algorithm may know about where
//! the ranks sit.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use crate::colour::{Classes, Colour, mix, mix_all};
use crate::fabric::NodeId;
use crate::routing::Router;

/// For each domain, host and NIC: where the current group first uses it. Positions are among the
/// GPUs of all groups, counted from 1, so entries that earlier groups left behind need no clearing.
struct FirstPositions {
    by_domain: Vec<u32>,
    by_host: Vec<u32>,
    by_gateway: Vec<u32>,
    by_border_gateway: Vec<u32>,
}

/// Returns the shape of each group of `width` consecutive `gpus`, numbered in order of first
/// appearance.
///
/// Two groups have the same shape if their ranks share domains, hosts and NICs in the same way,
/// come in the same order of rails, lie in the same partitions, and are cabled directly to the same
/// ranks. A schedule for one group then suits the other.
pub fn shapes(router: &Router, gpus: &[NodeId], width: usize) -> Vec<u32> {
    let gpu_table = &router.fabric.gpus;
    let unseen = || vec![0; gpu_table.len()];
    let mut first = FirstPositions {
        by_domain: unseen(),
        by_host: unseen(),
        by_gateway: unseen(),
        by_border_gateway: unseen(),
    };
    // By GPU: its latest position in `gpus`, counted from 1. Only a flat network cables GPUs
    // directly.
    let mut positions = vec![0_u32; if router.is_flat { gpu_table.len() } else { 0 }];
    let mut rails = Vec::new();
    let mut sorted_rails = Vec::new();
    // `group_start` is the number of GPUs in all earlier groups.
    let shape = |(group_start, group): (u32, &[NodeId])| -> Colour {
        rails.clear();
        rails.extend(group.iter().map(|&gpu| router.rail(gpu)));
        sorted_rails.clone_from(&rails);
        sorted_rails.sort_unstable();
        sorted_rails.dedup();
        if router.is_flat {
            (group_start + 1..)
                .zip(group)
                .for_each(|(position, &gpu)| positions[gpu as usize] = position);
        }
        mix_all((group_start + 1..).zip(group).zip(&rails).map(|((position, &gpu), rail)| {
            let mut hasher = FxHasher::default();
            let ends = router.uplinks(gpu).iter().map(|&id| router.bundle(id).to as usize);
            let cabled_ranks =
                ends.filter_map(|end| positions.get(end)?.checked_sub(group_start + 1));
            // The ranks are summed, so that the order of the ports does not matter.
            cabled_ranks
                .fold(0_u64, |sum, rank| sum.wrapping_add(mix(rank.into(), 1)))
                .hash(&mut hasher);
            let gpu = &gpu_table[gpu as usize];
            (gpu.partition, sorted_rails.partition_point(|other| other < rail)).hash(&mut hasher);
            for first in [
                &mut first.by_domain[gpu.domain as usize],
                &mut first.by_host[gpu.host as usize],
                &mut first.by_gateway[gpu.gateway as usize],
                &mut first.by_border_gateway[gpu.border_gateway as usize],
            ] {
                if *first <= group_start {
                    *first = position;
                }
                (*first - group_start).hash(&mut hasher);
            }
            hasher.finish()
        }))
    };
    Classes::of((0..).step_by(width).zip(gpus.chunks_exact(width)).map(shape)).class_of
}
