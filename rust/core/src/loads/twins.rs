//! Twins: NICs that are wired to the same switches by equal links, and so have the same paths.

use crate::colour::{Classes, mix, mix_all};
use crate::direction::{FlowEnd, PerEnd};
use crate::fabric::{NodeId, Zone};
use crate::routing::Router;
use crate::routing::bundles::BundleId;

/// The sets of twins. The first GPU of a set stands for all of them as a sender, and the last as a
/// receiver, so traffic between two twins still has two different ends.
pub struct Twins {
    sets: Classes,
    /// By set: its last GPU.
    last: Vec<NodeId>,
}

impl Twins {
    /// Finds the twins. Where GPUs forward, as inside a domain or in a torus, no GPU has a twin.
    pub fn of(router: &Router, zone: Zone) -> Self {
        let fabric = &router.fabric;
        let port = |&id: &BundleId, far: NodeId| {
            let links =
                router.bundles.links[id as usize].iter().map(|&link| &fabric.links[link as usize]);
            let properties =
                links.map(|link| mix(fabric.weight(link).to_bits(), link.latency.to_bits()));
            mix(far.into(), mix_all(properties))
        };
        let wiring = |gpu: NodeId| {
            let up = router.uplinks(gpu).iter().map(|id| port(id, router.bundle(*id).to));
            let down = router.downlinks(gpu).iter().map(|id| port(id, router.bundle(*id).from));
            mix(mix_all(up), mix_all(down))
        };
        let gpus = 0..fabric.gpus.len() as NodeId;
        let forwards = zone == Zone::Inside || !router.has_tiers;
        let sets = if forwards {
            Classes::singletons(gpus.len())
        } else {
            Classes::of(gpus.clone().map(wiring))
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

    /// Moves the loads on the stand-ins' ports to the ports of all the twins, in proportion to what
    /// each twin sends or receives.
    ///
    /// That is exact for a NIC with one port. A NIC with several ports splits its traffic over them
    /// as its twins do on average.
    pub fn distribute(&self, router: &Router, totals: &PerEnd<Vec<f64>>, loads: &mut [f64]) {
        for end in FlowEnd::BOTH {
            let ports = |gpu| match end {
                FlowEnd::Sender => router.uplinks(gpu),
                FlowEnd::Receiver => router.downlinks(gpu),
            };
            let stand_ins = match end {
                FlowEnd::Sender => &self.sets.first,
                FlowEnd::Receiver => &self.last,
            };
            let totals = &totals[end];
            let mut set_totals = vec![0.0; stand_ins.len()];
            let members = || (0..).zip(&self.sets.class_of).map(|(gpu, &set)| (gpu, set as usize));
            members().for_each(|(gpu, set)| set_totals[set] += totals[gpu as usize]);
            let carried = loads.to_vec();
            for (gpu, set) in members().filter(|&(_, set)| set_totals[set] > 0.0) {
                let share = totals[gpu as usize] / set_totals[set];
                for (&port, &stand_in_port) in ports(gpu).iter().zip(ports(stand_ins[set])) {
                    loads[port as usize] = carried[stand_in_port as usize] * share;
                }
            }
        }
    }
}
