//! Twins are NICs that are wired to the same switches alike, and so have the same paths.

use crate::colour::{Classes, mix, mix_all};
use crate::fabric::{NodeId, Zone};
use crate::routing::Router;
use crate::routing::bundles::BundleId;

/// The first of a set sends for all, and the last receives for all. So traffic between two of them
/// still has two ends.
pub struct Twins {
    sets: Classes,
    last: Vec<NodeId>,
}

impl Twins {
    /// Where GPUs forward, as inside a domain or in a torus, none has a twin.
    pub fn of(router: &Router, zone: Zone) -> Self {
        let fabric = &router.fabric;
        let port = |&id: &BundleId, far: NodeId| {
            let links =
                router.bundles.links[id as usize].iter().map(|&at| &fabric.links[at as usize]);
            let figures =
                links.map(|link| mix(fabric.weight(link).to_bits(), link.latency.to_bits()));
            mix(far.into(), mix_all(figures))
        };
        let wiring = |gpu: NodeId| {
            let up = router.uplinks(gpu).iter().map(|id| port(id, router.bundle(*id).to));
            let down = router.downlinks(gpu).iter().map(|id| port(id, router.bundle(*id).from));
            mix(mix_all(up), mix_all(down))
        };
        let gpus = 0..fabric.gpus.len() as NodeId;
        let forwards = zone == Zone::Inside || !router.has_tiers;
        let sets = match forwards {
            true => Classes::apart(gpus.len()),
            false => Classes::of(gpus.clone().map(wiring)),
        };
        let mut last = sets.first.clone();
        gpus.zip(&sets.class_of).for_each(|(gpu, &set)| last[set as usize] = gpu);
        Self { sets, last }
    }

    pub fn first(&self, gpu: NodeId) -> NodeId {
        self.sets.first[self.sets.class_of[gpu as usize] as usize]
    }

    pub fn last(&self, gpu: NodeId) -> NodeId {
        self.last[self.sets.class_of[gpu as usize] as usize]
    }

    /// Hands the loads on the stand-ins' ports to all the twins, by what each sends and receives.
    ///
    /// That is exact for a NIC with one port. One with several splits its traffic over them as its
    /// twins do on average.
    pub fn share_out(&self, router: &Router, totals: &[Vec<f64>; 2], loads: &mut [f64]) {
        let sides =
            [(Router::uplinks as fn(_, _) -> _, &self.sets.first), (Router::downlinks, &self.last)];
        for ((ports, stand_ins), totals) in sides.into_iter().zip(totals) {
            let mut of_sets = vec![0.0; stand_ins.len()];
            let members = || (0..).zip(&self.sets.class_of).map(|(gpu, &set)| (gpu, set as usize));
            members().for_each(|(gpu, set)| of_sets[set] += totals[gpu as usize]);
            let carried = loads.to_vec();
            for (gpu, set) in members().filter(|&(_, set)| of_sets[set] > 0.0) {
                let share = totals[gpu as usize] / of_sets[set];
                let (own, theirs): (&[BundleId], _) =
                    (ports(router, gpu), ports(router, stand_ins[set]));
                for (&own, &theirs) in own.iter().zip(theirs) {
                    loads[own as usize] = carried[theirs as usize] * share;
                }
            }
        }
    }
}
