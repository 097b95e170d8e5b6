//! The graph computations behind lower bounds: cuts, and the paths of least latency.

pub mod cuts;
pub mod lengths;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::colour::Classes;
use crate::direction::Direction;
use crate::fabric::{Fabric, Link, NodeId, Zone};
use crate::float_key::FloatKey;
use crate::graph::components;
use crate::ragged::Ragged;
use crate::routing::Router;

/// A division of the nodes into sides, with a cut around each side.
pub struct CutLevel {
    /// By GPU: the side that it is on.
    pub side: Vec<u32>,
    /// By side: the bandwidth of the links that leave it.
    pub bandwidth_out: Vec<f64>,
    /// By side: the bandwidth of the links that enter it.
    pub bandwidth_in: Vec<f64>,
}

/// A link between two different sides.
struct CutLink {
    src: u32,
    dst: u32,
    level: u32,
    bandwidth: f64,
}

/// Returns ever coarser divisions of the fabric, one for each level.
///
/// `levels` gives the level of each link. In the first division each node is a side. Each later
/// division merges the sides that the links of the previous level join.
pub fn nested_cuts(fabric: &Fabric, levels: &[u32]) -> Vec<CutLevel> {
    let routed = fabric.links.iter().zip(levels).filter(|(link, _)| link.zone != Zone::Host);
    let cut_link = |(link, &level): (&Link, &u32)| CutLink {
        src: link.src,
        dst: link.dst,
        level,
        bandwidth: link.bandwidth,
    };
    let mut links: Vec<CutLink> = routed.map(cut_link).collect();
    let mut side: Vec<u32> = (0..fabric.gpus.len() as u32).collect();
    let mut sides = fabric.tier.len();
    let mut divisions = Vec::new();
    for level in 0..=levels.iter().copied().max().unwrap_or(0) {
        let mut bandwidth_out = vec![0.0; sides];
        let mut bandwidth_in = vec![0.0; sides];
        for link in &links {
            bandwidth_out[link.src as usize] += link.bandwidth;
            bandwidth_in[link.dst as usize] += link.bandwidth;
        }
        divisions.push(CutLevel { side: side.clone(), bandwidth_out, bandwidth_in });
        let joining =
            links.iter().filter(|link| link.level == level).map(|link| (link.src, link.dst));
        let joined = Classes::of(components(sides, joining).into_iter().map(u64::from));
        let renumber = |side: &mut u32| *side = joined.class_of[*side as usize];
        side.iter_mut().for_each(renumber);
        links.retain_mut(|CutLink { src, dst, .. }| {
            renumber(src);
            renumber(dst);
            src != dst
        });
        sides = joined.first.len();
    }
    divisions
}

/// Returns the least latency between `gpu` and every GPU, if any node may forward.
///
/// The paths lead from `gpu` if the direction is forward, and to `gpu` if it is backward.
pub fn least_latencies(router: &Router, gpu: NodeId, direction: Direction) -> Vec<f64> {
    let nodes = router.fabric.tier.len();
    let steps = router.bundles.all.iter().map(|bundle| {
        let (near, far) = bundle.ends(direction);
        (near, (far, bundle.min_latency))
    });
    let steps = Ragged::grouped(nodes, steps);
    let mut least = vec![f64::INFINITY; nodes];
    least[gpu as usize] = 0.0;
    let mut queue = BinaryHeap::from([Reverse((FloatKey::new(0.0), gpu))]);
    while let Some(Reverse((_, node))) = queue.pop() {
        for &(next, latency) in &steps[node as usize] {
            let reached = least[node as usize] + latency;
            if reached < least[next as usize] {
                least[next as usize] = reached;
                queue.push(Reverse((FloatKey::new(reached), next)));
            }
        }
    }
    least.truncate(router.fabric.gpus.len());
    least
}
