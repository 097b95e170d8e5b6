//! Finds the tightest cut for data that every rank wants, using maximum flows.
//!
//! If a rank lies outside a set of nodes S, all the data that starts in S must leave S. So no
//! schedule is faster than the maximum of supply(S) / capacity(out of S) over all such sets. That
//! maximum is at most T exactly if all the supply can flow to each rank in turn, with T × bandwidth
//! on each link. Where the supply cannot, the minimum cut is a tighter cut, and T rises to the time
//! that this cut needs (Dinkelbach's method).

use crate::graph::{MaxFlow, Network};

/// Returns the time that the tightest cut needs, which is infinite if a rank is cut off.
///
/// `supply` gives the bytes that start at each node. In this ring of three nodes, the bytes of
/// nodes 0 and 1 can reach node 2 only over the link of 1 byte per second, which takes 2 seconds:
///
/// ```
/// use railsim_core::bounds::cuts::tightest_cut;
/// use railsim_core::graph::{Arc, Network};
///
/// let arcs = (0..3).map(|link| Arc { src: link, dst: (link + 1) % 3, link }).collect();
/// let ring = Network::new(3, 3, arcs, vec![4.0, 1.0, 4.0], vec![0.0; 3]);
/// assert_eq!(tightest_cut(&ring, &[1.0; 3], &[0, 1, 2]), 2.0);
/// ```
pub fn tightest_cut(network: &Network, supply: &[f64], ranks: &[u32]) -> f64 {
    let mut flow = MaxFlow::new(network);
    let mut time = 0.0;
    for &sink in ranks {
        loop {
            let stuck = flow.source_side(supply, sink, time);
            let supplies = supply.iter().zip(&stuck);
            let stuck_bytes: f64 =
                supplies.filter(|(_, is_stuck)| **is_stuck).map(|(bytes, _)| bytes).sum();
            let capacity: f64 = network
                .arcs
                .iter()
                .filter(|arc| stuck[arc.src as usize] && !stuck[arc.dst as usize])
                .fold(0.0, |sum, arc| sum + network.bandwidth[arc.link as usize]);
            if stuck_bytes <= time * capacity * (1.0 + 1e-12) {
                break;
            }
            time = stuck_bytes / capacity;
            if time.is_infinite() {
                return time;
            }
        }
    }
    time
}
