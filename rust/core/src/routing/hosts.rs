//! The links between GPUs and their hosts, which some transports between vendors take.

use super::bundles::{BundleId, Bundles};
use crate::direction::{FlowEnd, PerEnd};
use crate::fabric::{Fabric, NodeId, Zone};
use crate::ragged::Ragged;

/// The bit of Python's `HostLink.TCP`. One thread both sends and receives, so both directions load
/// the link up to the host.
const TCP_BIT: u32 = 4;

#[derive(Clone, Copy, Default)]
struct HostLink {
    /// The bit that stands for the link's kind.
    kind_bit: u32,
    /// `None` if the link has failed.
    bundle: Option<BundleId>,
}

#[derive(Default)]
pub struct HostLinks {
    /// By GPU: the host links that it takes as a sender, and those that it takes as a receiver.
    by_gpu: PerEnd<Ragged<HostLink>>,
}

impl HostLinks {
    pub fn of(fabric: &Fabric, bundles: &Bundles) -> Self {
        let links = || fabric.links.iter().enumerate().filter(|(_, link)| link.zone == Zone::Host);
        let Some(first_kind) = links().map(|(_, link)| link.kind).min() else {
            return Self::default();
        };
        let mut bundle_of = vec![None; fabric.links.len()];
        for (id, members) in (0..).zip(bundles.links.rows()) {
            bundle_of[members[0] as usize] = Some(id);
        }
        let gpus = fabric.gpus.len();
        let by_gpu = PerEnd::from_fn(|end| {
            let at_gpus = links().filter_map(|(id, link)| {
                let kind_bit = 1 << (link.kind - first_kind);
                let leads_down = end == FlowEnd::Receiver && kind_bit != TCP_BIT;
                let gpu = if leads_down { link.dst } else { link.src };
                ((gpu as usize) < gpus)
                    .then_some((gpu, HostLink { kind_bit, bundle: bundle_of[id] }))
            });
            Ragged::grouped(gpus, at_gpus)
        });
        Self { by_gpu }
    }

    /// Returns the bundles of the host links that a hop takes at its two ends, with `None` for a
    /// failed link. `kinds` has a bit for each kind to include.
    pub fn between(
        &self,
        src: NodeId,
        dst: NodeId,
        kinds: u32,
    ) -> impl Iterator<Item = Option<BundleId>> {
        let links =
            self.by_gpu.sender[src as usize].iter().chain(&self.by_gpu.receiver[dst as usize]);
        links.filter(move |link| link.kind_bit & kinds != 0).map(|link| link.bundle)
    }
}
