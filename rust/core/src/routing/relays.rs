//! The relay rule: through which NIC a flow leaves its domain, through which NIC it enters the
//! next, and which GPUs it may pass on its way around a dead link of a mesh.
//!
//! Under NCCL's rule, a flow is carried by the library if possible, and otherwise by a framework
//! above the library. The library relays through a rank on the sender's host (PXN), and never on
//! the receiver's side. A framework hands data from one NCCL call to the next, so any GPU of the
//! job can forward for it.
//!
//! # Example
//!
//! Two hosts have three GPUs each, and the three rails do not meet:
//!
//! ```text
//!            rail 0   rail 1   rail 2
//! host A     GPU 0    GPU 1    GPU 2
//! host B     GPU 3    GPU 4    GPU 5
//! ```
//!
//! GPU 0 sends to GPU 4, so the flow must change from rail 0 to rail 1 inside one of the hosts.
//!
//! | rule     | communicator | job     | route     | who forwards                              |
//! |----------|--------------|---------|-----------|-------------------------------------------|
//! | `Domain` | 0, 4         | 0, 4    | 0 → 1 → 4 | GPU 1, although it is not in the job      |
//! | `Job`    | 0, 4         | 0, 1, 4 | 0 → 1 → 4 | GPU 1                                     |
//! | `Job`    | 0, 4         | 0, 3, 4 | 0 → 3 → 4 | GPU 3, since GPU 1 is not in the job      |
//! | `Job`    | 0, 4         | 0, 4    | none      |                                           |
//! | `Nccl`   | 0, 1, 4      | 0, 1, 4 | 0 → 1 → 4 | GPU 1, by PXN                             |
//! | `Nccl`   | 0, 3, 4      | 0, 3, 4 | none      | PXN does not work on the receiver's side  |
//! | `None`   | 0, 1, 4      | 0, 1, 4 | none      |                                           |
//!
//! If the pattern sets `forwards_anywhere`, the second `Nccl` row has the route 0 → 3 → 4, on which
//! a framework forwards.

use super::Router;
use crate::direction::{Direction, FlowEnd, PerEnd};
use crate::fabric::{NodeId, Relay, Zone};
use crate::traffic::Pattern;

const NO_COMMUNICATOR: u32 = u32::MAX;

/// The software that relays a flow. Each is tried only if the previous one finds no route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Forwarder {
    /// NCCL or its like. Under any rule other than `Relay::Nccl`, this is the only forwarder.
    Library,
    /// A framework, under which a GPU with a weak NIC uses only the NICs of its own host, as it
    /// does under the library.
    Framework,
    /// A framework that may use the NIC of any GPU of the job in the domain.
    FrameworkAcrossHosts,
}

pub const FRAMEWORKS: [Forwarder; 2] = [Forwarder::Framework, Forwarder::FrameworkAcrossHosts];

/// The two NICs through which a flow, or a part of it, goes from one domain to another.
#[derive(Clone, Copy)]
pub struct NicPair {
    /// The GPU whose NIC sends.
    pub exit: NodeId,
    /// The GPU whose NIC receives.
    pub entry: NodeId,
    /// The fraction of the flow that takes these NICs.
    pub part: f64,
    pub forwarder: Forwarder,
}

/// The NICs that a flow takes when nothing is broken.
#[derive(Clone, Copy)]
pub struct DefaultNics {
    pub exit: NodeId,
    pub entry: NodeId,
    /// If the relay rule bars the sender from `exit`: the NIC that it prefers in its place.
    pub substitute_exit: Option<NodeId>,
    pub forwarder: Forwarder,
}

/// For each end of a flow: whether the relay rule searched that end's domain for NICs other than
/// the default.
pub type Searched = PerEnd<bool>;

const NEITHER_END: PerEnd<bool> = PerEnd { sender: false, receiver: false };
const SENDER_ONLY: PerEnd<bool> = PerEnd { sender: true, receiver: false };
const RECEIVER_ONLY: PerEnd<bool> = PerEnd { sender: false, receiver: true };
const BOTH_ENDS: PerEnd<bool> = PerEnd { sender: true, receiver: true };

/// Applies the relay rule to the flows of one pattern at a time.
pub struct Relays<'a> {
    pub router: &'a Router,
    /// By GPU: its communicator in the current pattern.
    communicator: Vec<u32>,
    /// By GPU: whether it is in the current pattern's job.
    in_job: Vec<bool>,
    /// The GPUs whose entries in the two columns above are set. Resetting only these keeps a small
    /// pattern cheap on a large cluster.
    members: Vec<NodeId>,
    /// Whether a framework is available to forward what NCCL cannot.
    pub has_framework: bool,
    // These three fields are copied from the current pattern.
    is_exchange: bool,
    forwards_anywhere: bool,
    is_ring_or_tree: bool,
}

impl<'a> Relays<'a> {
    pub fn new(router: &'a Router) -> Self {
        let gpus = router.fabric.gpus.len();
        Self {
            router,
            communicator: vec![NO_COMMUNICATOR; gpus],
            in_job: vec![false; gpus],
            members: Vec::new(),
            has_framework: false,
            is_exchange: false,
            forwards_anywhere: false,
            is_ring_or_tree: false,
        }
    }

    /// Makes a pattern the current one, which decides who may relay for whom.
    pub fn enter(&mut self, pattern: &Pattern) {
        for gpu in self.members.drain(..) {
            self.communicator[gpu as usize] = NO_COMMUNICATOR;
            self.in_job[gpu as usize] = false;
        }
        for (number, ranks) in (0..).zip(pattern.communicators.rows()) {
            ranks.iter().for_each(|&gpu| self.communicator[gpu as usize] = number);
        }
        pattern.job.iter().for_each(|&gpu| self.in_job[gpu as usize] = true);
        self.members.extend(pattern.communicators.values().iter().chain(&pattern.job));
        self.is_exchange = pattern.exchange().is_some();
        self.has_framework = self.router.fabric.relay == Relay::Nccl && !pattern.job.is_empty();
        self.forwards_anywhere = pattern.forwards_anywhere;
        self.is_ring_or_tree = pattern.is_ring_or_tree;
    }

    /// Fills `nic_pairs` with the NICs that a flow between two domains takes. The list is empty if
    /// the flow has no direct route.
    #[inline]
    pub fn choose_nics(&self, src: NodeId, dst: NodeId, nic_pairs: &mut Vec<NicPair>) -> Searched {
        nic_pairs.clear();
        let Some(default_nics @ DefaultNics { exit, entry, substitute_exit, forwarder }) =
            self.default_nics(src, dst)
        else {
            return NEITHER_END;
        };
        let weak = PerEnd {
            sender: self.router.has_weak_nic(exit),
            receiver: self.router.has_weak_nic(entry),
        };
        if substitute_exit.is_none()
            && weak == NEITHER_END
            && self.pair_bandwidth(src, dst, exit, entry) > 0.0
        {
            nic_pairs.push(NicPair { exit, entry, part: 1.0, forwarder });
            return NEITHER_END;
        }
        let mut searched = self.detour(src, dst, default_nics, weak, nic_pairs);
        for framework in FRAMEWORKS {
            if nic_pairs.is_empty() && self.has_framework && framework != forwarder {
                let retry = DefaultNics { forwarder: framework, ..default_nics };
                let also = self.detour(src, dst, retry, weak, nic_pairs);
                searched.sender |= also.sender;
                searched.receiver |= also.receiver;
            }
        }
        searched
    }

    /// Returns the NICs that a flow takes when nothing is broken, or `None` if NCCL has no route
    /// and no framework forwards.
    ///
    /// Where rails do not meet, and under PXN, a flow first crosses its domain onto the receiver's
    /// rail.
    #[inline]
    pub fn default_nics(&self, src: NodeId, dst: NodeId) -> Option<DefaultNics> {
        let router = self.router;
        let zone = self.router.zone_between(src, dst);
        let own_nic = router.gateway(src, zone);
        let entry = router.gateway(dst, zone);
        let same_rail_gpu = router.tray(src) + (entry - router.tray(entry));
        let on_entry_rail =
            if router.domain(src).contains(&same_rail_gpu) { same_rail_gpu } else { own_nic };
        let through = |exit| DefaultNics {
            exit,
            entry,
            substitute_exit: None,
            forwarder: Forwarder::Library,
        };
        if zone == Zone::Border {
            Some(through(own_nic))
        } else if router.component(own_nic) == router.component(entry) {
            Some(through(if self.takes_pxn(src, on_entry_rail) { on_entry_rail } else { own_nic }))
        } else if self.may_relay(src, on_entry_rail, zone) {
            Some(through(on_entry_rail))
        } else if router.fabric.relay != Relay::Nccl {
            Some(DefaultNics { substitute_exit: Some(own_nic), ..through(on_entry_rail) })
        } else if router.nic_bandwidth(on_entry_rail) == 0.0 {
            // A fault is what blocks this route, so the flow may look for a detour.
            Some(through(on_entry_rail))
        } else {
            // If the GPU on the receiver's rail is not in the job, a single flow prefers its own
            // NIC, while the flows of an exchange share all NICs evenly.
            let preferred = if self.is_exchange { on_entry_rail } else { own_nic };
            let substitute_exit = (!self.in_job[on_entry_rail as usize]).then_some(preferred);
            let forwarded = DefaultNics {
                substitute_exit,
                forwarder: Forwarder::Framework,
                ..through(on_entry_rail)
            };
            self.forwards_anywhere.then_some(forwarded)
        }
    }

    /// Returns whether `gpu`, at this end of a flow, may use the NIC of `nic`, a GPU in its domain.
    #[inline]
    pub fn may_use(
        &self,
        gpu: NodeId,
        end: FlowEnd,
        nic: NodeId,
        zone: Zone,
        forwarder: Forwarder,
    ) -> bool {
        let router = self.router;
        let own_nic = self.router.gateway(gpu, zone);
        let is_weak = router.has_weak_nic(own_nic);
        if router.gateway(nic, zone) != nic {
            false
        } else if router.fabric.relay != Relay::Nccl {
            self.may_relay(gpu, nic, zone)
        } else if nic == own_nic || (is_weak && self.may_borrow(gpu, nic)) {
            true
        } else if forwarder != Forwarder::Library {
            let keeps_to_host = forwarder == Forwarder::Framework && is_weak;
            self.in_job[nic as usize] && (!keeps_to_host || router.share_a_host(gpu, nic))
        } else {
            // A ring or a tree needs no relay to enter a host on another rail, because it can start
            // at the rank on that rail. Traffic across a border is not carried by NCCL at all.
            let relays = end == FlowEnd::Sender || self.is_ring_or_tree || zone == Zone::Border;
            relays && self.may_relay(gpu, nic, zone)
        }
    }

    /// Returns whether the library can choose among NICs for a GPU. Where rails do not meet, NCCL
    /// has at most the default route to a receiver.
    pub fn library_has_a_choice(&self, gpu: NodeId, zone: Zone) -> bool {
        let router = self.router;
        router.fabric.relay != Relay::Nccl
            || self.is_ring_or_tree
            || zone == Zone::Border
            || router.common_component(gpu).is_some()
    }

    /// Returns whether a GPU whose NIC is weak may open another NIC of its host, which needs no
    /// rank there. Its peers still aim for its own rail, so this helps only where the rails meet.
    fn may_borrow(&self, gpu: NodeId, nic: NodeId) -> bool {
        self.router.share_a_host(gpu, nic) && self.router.common_component(gpu).is_some()
    }

    /// Returns whether a GPU can reach another GPU of its domain, over GPUs that may forward for
    /// it.
    #[inline]
    pub fn joins_inside(&self, gpu: NodeId, other: NodeId) -> bool {
        self.router.joins_inside(gpu, other)
            && (!self.restricts_detour(gpu, other) || self.has_allowed_detour(gpu, other))
    }

    /// Returns whether traffic between two GPUs of a domain must pass other GPUs, under a rule that
    /// may bar some of them.
    #[inline]
    pub fn restricts_detour(&self, gpu: NodeId, other: NodeId) -> bool {
        self.router.fabric.relay != Relay::Domain && self.router.lost_mesh_link(gpu, other)
    }

    /// Returns the GPUs that the traffic of `gpu` may not pass on its way to or from `other`.
    pub fn barred_between(&self, gpu: NodeId, other: NodeId) -> Vec<NodeId> {
        let is_barred = |&via: &NodeId| via != gpu && via != other && !self.forwards_for(gpu, via);
        self.router.domain(gpu).filter(is_barred).collect()
    }

    /// Searches the domain for a path between two GPUs that passes no barred GPU.
    fn has_allowed_detour(&self, gpu: NodeId, other: NodeId) -> bool {
        let mut excluded = self.barred_between(gpu, other);
        excluded.push(gpu);
        let mut frontier = vec![gpu];
        while let Some(node) = frontier.pop() {
            for next in self.router.neighbours_inside(node) {
                if next == other {
                    return true;
                } else if !excluded.contains(&next) {
                    excluded.push(next);
                    frontier.push(next);
                }
            }
        }
        false
    }

    /// Looks for NICs other than the default ones.
    ///
    /// It first changes only the NIC at the weak end. If that finds nothing, it tries the two NICs
    /// of each rail, and finally every pair of NICs.
    fn detour(
        &self,
        src: NodeId,
        dst: NodeId,
        DefaultNics { exit, entry, substitute_exit, forwarder }: DefaultNics,
        weak: PerEnd<bool>,
        nic_pairs: &mut Vec<NicPair>,
    ) -> Searched {
        let router = self.router;
        let rails_meet = router.crosses_border(src, dst)
            || router.common_component(src) == Some(router.component(entry));
        let exits = router.reachable_in_domain(src, Direction::Forward);
        let entries = router.reachable_in_domain(dst, Direction::Backward);
        let zone = router.zone_between(src, dst);
        let usable = |gpu, end| {
            move |&nic: &NodeId| {
                router.nic_bandwidth(nic) > 0.0 && self.may_use(gpu, end, nic, zone, forwarder)
            }
        };
        let may_send = usable(src, FlowEnd::Sender);
        let may_receive = usable(dst, FlowEnd::Receiver);
        // If one end has no NIC to use, there is no route, whatever the other end's domain offers.
        if weak.sender && !exits.clone().any(|nic| may_send(&nic)) {
            return SENDER_ONLY;
        } else if weak.receiver && !entries.clone().any(|nic| may_receive(&nic)) {
            return RECEIVER_ONLY;
        }
        if rails_meet && weak == SENDER_ONLY {
            let candidates = exits.clone().map(|exit| (exit, entry));
            self.split_flow(src, dst, forwarder, candidates, |pair| pair.exit == exit, nic_pairs);
        } else if rails_meet && weak == RECEIVER_ONLY {
            let candidates = entries.clone().map(|entry| (exit, entry));
            self.split_flow(src, dst, forwarder, candidates, |pair| pair.entry == entry, nic_pairs);
        }
        if !nic_pairs.is_empty() {
            return weak;
        }
        // Pair up the NICs so that the two ends' trays line up, since a GPU may have no relays
        // outside its own tray.
        let src_domain = router.domain(src);
        let dst_domain = router.domain(dst);
        let rotation = (router.tray(dst) - dst_domain.start) + (src_domain.end - router.tray(src));
        let entry_for = |exit: NodeId| {
            dst_domain.start
                + (exit - src_domain.start + rotation) % (src_domain.end - src_domain.start)
        };
        let by_rail = exits.clone().map(|exit| (exit, entry_for(exit)));
        let by_rail = by_rail.filter(|(_, entry)| entries.contains(entry));
        let is_preferred =
            |pair: &NicPair| substitute_exit.map_or(pair.entry == entry, |nic| pair.exit == nic);
        self.split_flow(src, dst, forwarder, by_rail, is_preferred, nic_pairs);
        if nic_pairs.is_empty() && rails_meet {
            // Most GPUs may use only a few NICs, so each end's NICs are filtered before they are
            // paired.
            let exits = exits.filter(may_send);
            let entries = Vec::from_iter(entries.filter(may_receive));
            let all = exits.flat_map(|exit| entries.iter().map(move |&entry| (exit, entry)));
            self.split_flow(src, dst, forwarder, all, |_| false, nic_pairs);
        }
        BOTH_ENDS
    }

    /// Splits a flow over the allowed pairs among the `(exit, entry)` candidates.
    ///
    /// With recovery, the preferred pair keeps what it can carry of an even load, and pairs with
    /// room take the rest. Without recovery, the whole flow takes the first working pair from the
    /// preferred one on.
    fn split_flow(
        &self,
        src: NodeId,
        dst: NodeId,
        forwarder: Forwarder,
        candidates: impl Iterator<Item = (NodeId, NodeId)>,
        is_preferred: impl Fn(&NicPair) -> bool,
        nic_pairs: &mut Vec<NicPair>,
    ) {
        let zone = self.router.zone_between(src, dst);
        let allowed = candidates.filter(|&(exit, entry)| {
            self.may_use(src, FlowEnd::Sender, exit, zone, forwarder)
                && self.may_use(dst, FlowEnd::Receiver, entry, zone, forwarder)
        });
        // Until the pairs are balanced below, each `part` holds the pair's bandwidth.
        nic_pairs.extend(allowed.map(|(exit, entry)| {
            let part = self.pair_bandwidth(src, dst, exit, entry);
            NicPair { exit, entry, part, forwarder }
        }));
        let preferred = nic_pairs.iter().position(is_preferred);
        if self.router.fabric.recover {
            balance(nic_pairs, preferred);
        } else {
            nic_pairs.rotate_left(preferred.unwrap_or(0));
            let first_working = nic_pairs.iter().position(|pair| pair.part > 0.0);
            for (index, pair) in nic_pairs.iter_mut().enumerate() {
                pair.part = if first_working == Some(index) { 1.0 } else { 0.0 };
            }
        }
        nic_pairs.retain(|pair| pair.part > 0.0);
    }

    /// Returns the bandwidth of the slower of two NICs, or zero if the route through them is cut.
    #[inline]
    fn pair_bandwidth(&self, src: NodeId, dst: NodeId, exit: NodeId, entry: NodeId) -> f64 {
        let router = self.router;
        let is_open = self.joins_inside(src, exit)
            && self.joins_inside(dst, entry)
            && router.reach(router.zone_between(src, dst)).joins(exit, entry);
        if is_open { router.nic_bandwidth(exit).min(router.nic_bandwidth(entry)) } else { 0.0 }
    }

    /// Returns whether a GPU sends through `relay` although a spine joins the rails. It does so
    /// only if `relay` is a rank of its own communicator.
    #[inline]
    fn takes_pxn(&self, gpu: NodeId, relay: NodeId) -> bool {
        self.router.fabric.gpus[gpu as usize].pxn
            && self.share_a_communicator(gpu, relay)
            && self.may_relay(gpu, relay, Zone::Network)
            && self.joins_inside(gpu, relay)
    }

    /// Returns whether a GPU may use the NIC of `relay`, because that is its own NIC or `relay`
    /// forwards for it.
    #[inline]
    fn may_relay(&self, gpu: NodeId, relay: NodeId, zone: Zone) -> bool {
        self.forwards_for(gpu, relay) || relay == gpu || relay == self.router.gateway(gpu, zone)
    }

    /// Returns whether the relay rule lets one GPU of a domain forward another's traffic.
    #[inline]
    fn forwards_for(&self, gpu: NodeId, relay: NodeId) -> bool {
        let router = self.router;
        match router.fabric.relay {
            Relay::Domain => true,
            Relay::Job => self.in_job[relay as usize],
            Relay::Nccl => router.share_a_host(gpu, relay) && self.share_a_communicator(gpu, relay),
            Relay::None => false,
        }
    }

    fn share_a_communicator(&self, gpu: NodeId, other: NodeId) -> bool {
        let communicator = self.communicator[gpu as usize];
        communicator != NO_COMMUNICATOR && communicator == self.communicator[other as usize]
    }
}

/// Turns each pair's `part` from a bandwidth into a fraction of the flow.
///
/// The fractions are such that, if every pair is preferred by one equal flow, each pair's total
/// load is in proportion to its bandwidth.
fn balance(nic_pairs: &mut [NicPair], preferred: Option<usize>) {
    let total: f64 = nic_pairs.iter().map(|pair| pair.part).sum();
    if total == 0.0 {
        return;
    }
    let Some(preferred) = preferred else {
        return nic_pairs.iter_mut().for_each(|pair| pair.part /= total);
    };
    let mean = total / nic_pairs.len() as f64;
    let room = |pair: &NicPair| (pair.part - mean).max(0.0);
    let all_room: f64 = nic_pairs.iter().map(room).sum();
    let kept =
        if all_room > total * 1e-12 { (nic_pairs[preferred].part / mean).min(1.0) } else { 1.0 };
    let per_room = if kept < 1.0 { (1.0 - kept) / all_room } else { 0.0 };
    nic_pairs.iter_mut().for_each(|pair| pair.part = room(pair) * per_room);
    nic_pairs[preferred].part += kept;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{GB, add_cable, all_to_all, uncabled};
    use crate::ragged::Ragged;
    use crate::traffic::PatternBody;

    /// Returns the exit, the entry and the forwarder of the example's flow from GPU 0 to GPU 4.
    fn route(
        relay: Relay,
        communicator: &[NodeId],
        job: &[NodeId],
        forwards_anywhere: bool,
    ) -> Option<(NodeId, NodeId, Forwarder)> {
        let first_domain_switch = 6;
        let first_rail_switch = 8;
        let mut fabric = uncabled(2, 3, &[0, 0, 1, 1, 1]);
        fabric.relay = relay;
        for gpu in 0..6 {
            add_cable(&mut fabric, gpu, first_domain_switch + gpu / 3, Zone::Inside, 450.0 * GB);
            add_cable(&mut fabric, gpu, first_rail_switch + gpu % 3, Zone::Network, 50.0 * GB);
        }
        let mut communicators = Ragged::default();
        communicators.push(communicator.iter().copied());
        let body = PatternBody::Flows {
            size: Vec::new(),
            hops: Ragged::default(),
            pins: Ragged::default(),
            separate_patterns: false,
        };
        let pattern = Pattern {
            body,
            communicators,
            job: job.to_vec(),
            forwards_anywhere,
            ..all_to_all(6, GB)
        };

        let router = Router::new(fabric);
        let mut relays = Relays::new(&router);
        relays.enter(&pattern);
        let mut nic_pairs = Vec::new();
        relays.choose_nics(0, 4, &mut nic_pairs);
        assert!(nic_pairs.len() <= 1);
        nic_pairs.first().map(|pair| (pair.exit, pair.entry, pair.forwarder))
    }

    #[test]
    fn each_rule_forwards_as_the_example_says() {
        let through_gpu_1 = Some((1, 4, Forwarder::Library));
        let through_gpu_3 = Some((0, 3, Forwarder::Library));
        assert_eq!(route(Relay::Domain, &[0, 4], &[0, 4], false), through_gpu_1);
        assert_eq!(route(Relay::Job, &[0, 4], &[0, 1, 4], false), through_gpu_1);
        assert_eq!(route(Relay::Job, &[0, 4], &[0, 3, 4], false), through_gpu_3);
        assert_eq!(route(Relay::Job, &[0, 4], &[0, 4], false), None);
        assert_eq!(route(Relay::Nccl, &[0, 1, 4], &[0, 1, 4], false), through_gpu_1);
        assert_eq!(route(Relay::Nccl, &[0, 3, 4], &[0, 3, 4], false), None);
        assert_eq!(route(Relay::None, &[0, 1, 4], &[0, 1, 4], false), None);
        assert_eq!(
            route(Relay::Nccl, &[0, 3, 4], &[0, 3, 4], true),
            Some((0, 3, Forwarder::Framework))
        );
    }
}
