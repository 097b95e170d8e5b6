//! The small fabrics and patterns that the worked examples in the modules' docs are tested on.

use crate::engine::Transfers;
use crate::fabric::{Fabric, Gpu, Link, NodeId, Relay, Zone};
use crate::lower::{LowerOptions, Lowered};
use crate::ragged::Ragged;
use crate::routing::{Router, Routing};
use crate::traffic::{Exchange, Pattern, PatternBody};

pub const GB: f64 = 1e9;

/// Returns a fabric without cables, in which each domain is one host. `switch_tiers` has the tier
/// of each switch.
pub fn uncabled(domains: u32, rails: u32, switch_tiers: &[u32]) -> Fabric {
    let gpu = |id: NodeId| Gpu {
        domain: id / rails,
        host: id / rails,
        partition: 0,
        rails,
        gateway: id,
        border_gateway: id,
        pxn: false,
    };
    let gpus: Vec<Gpu> = (0..domains * rails).map(gpu).collect();
    let tier = [&vec![0; gpus.len()], switch_tiers].concat();
    Fabric {
        gpus,
        tier,
        links: Vec::new(),
        relay: Relay::Domain,
        recover: true,
        adapts_locally: false,
    }
}

/// Adds a link in each direction between two nodes.
pub fn add_cable(fabric: &mut Fabric, a: NodeId, b: NodeId, zone: Zone, bandwidth: f64) {
    for (src, dst) in [(a, b), (b, a)] {
        fabric.links.push(Link {
            src,
            dst,
            nominal: bandwidth,
            bandwidth,
            latency: 0.0,
            zone,
            kind: 0,
        });
    }
}

/// Returns a router for GPUs that each have a NIC on one shared switch.
pub fn one_switch(nic_bandwidths: &[f64]) -> Router {
    let gpus = nic_bandwidths.len() as u32;
    let switch = gpus;
    let mut fabric = uncabled(gpus, 1, &[1]);
    for (gpu, &bandwidth) in (0..).zip(nic_bandwidths) {
        add_cable(&mut fabric, gpu, switch, Zone::Network, bandwidth);
    }
    Router::new(fabric)
}

/// Returns an exchange among the first `gpus` GPUs, with `size` bytes in each flow.
pub fn all_to_all(gpus: u32, size: f64) -> Pattern {
    let mut groups = Ragged::default();
    groups.push(0..gpus);
    Pattern {
        body: PatternBody::Exchange(Exchange::new(groups.clone(), size, None, false, false)),
        communicators: groups,
        job: Vec::new(),
        forwards_anywhere: false,
        is_ring_or_tree: false,
        host_link_kinds: 0,
        always_through_host: false,
        queue_pairs: 1,
    }
}

/// Returns options under which every flow is listed and then folded.
pub fn exact_options() -> LowerOptions {
    LowerOptions {
        routing: Routing::Spray,
        detours: None,
        lists_streams: false,
        fold: true,
        max_listed: usize::MAX,
        budget: None,
        sums_equal_flows: false,
        min_crowd: usize::MAX,
    }
}

/// Returns one transfer for each kind of flow. All of them start at once.
pub fn transfers_of(lowered: &Lowered) -> Transfers {
    let mut transfers = Transfers { capacity: lowered.capacity.clone(), ..Transfers::default() };
    for (flow, uses) in lowered.kinds.flows.iter().zip(lowered.kinds.uses.rows()) {
        transfers.push(flow.size, uses);
    }
    transfers
}
