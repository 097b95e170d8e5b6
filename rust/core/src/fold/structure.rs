//! Colours GPUs and bundles by everything that the route of an exchange's flow depends on.
//!
//! This lets an exchange be folded without listing its flows. Refining colours along the bundles
//! counts walks, and a route is a walk. A route also depends on whether its ends are in the same
//! group, in the same domain or on the same rail. Each such relation is a *grouping*: it divides
//! the GPUs into cells, and in every round each cell passes the colours of its members to all of
//! them.

use super::CountedExchange;
use crate::colour::{self, Classes, Colour, count_distinct, mix, mix_all, of_number};
use crate::fabric::{NodeId, Relay, Zone};
use crate::graph::components;
use crate::ragged::Ragged;
use crate::routing::Router;
use crate::traffic::Pattern;

/// A division of some GPUs into cells, such as their domains or their hosts.
struct Grouping {
    members: Vec<NodeId>,
    /// The cell of each of `members`.
    cells: Classes,
}

pub struct StructureColours<'a> {
    /// The colour of each node.
    pub nodes: Vec<Colour>,
    pub router: &'a Router,
    groupings: Vec<Grouping>,
    /// By GPU: a colour that is equal where all routes from other domains end over the same
    /// switches.
    approach: Vec<Colour>,
}

impl<'a> StructureColours<'a> {
    pub fn new(router: &'a Router, exchanges: &[CountedExchange]) -> Self {
        let fabric = &router.fabric;
        let nodes = fabric.tier.iter().map(|&tier| mix(0, tier.into())).collect();
        let damaged = fabric.links.iter().any(|link| link.bandwidth != link.nominal);
        let approach = approaches(router, damaged);
        let mut structure = Self { nodes, router, groupings: Vec::new(), approach };
        let all_gpus: Vec<NodeId> = (0..fabric.gpus.len() as NodeId).collect();
        let info = |gpu: NodeId| &fabric.gpus[gpu as usize];
        let mut subtrees = subtrees(router);
        let has_pxn = router.has_pxn();
        if has_pxn {
            // PXN keeps to rails, as if they were separate networks.
            let first_by_rail = subtrees.len();
            subtrees.extend(split_by_rail(router, &subtrees));
            for (gpu, approach) in (0..).zip(&mut structure.approach) {
                *approach = mix(*approach, (gpu - router.tray(gpu)).into());
            }
            for split in &subtrees[first_by_rail..] {
                structure.add_grouping(&all_gpus, |_, gpu| split[gpu as usize].into());
            }
        }
        structure.group_by_subtrees(&all_gpus, &subtrees, |_, gpu| info(gpu).domain.into());
        structure.add_grouping(&all_gpus, |_, gpu| info(gpu).gateway.into());
        if fabric.relay == Relay::Nccl {
            structure.add_grouping(&all_gpus, |_, gpu| info(gpu).host.into());
        }
        if router.has_trays() {
            structure.group_by_subtrees(&all_gpus, &subtrees, |_, gpu| router.tray(gpu).into());
            // A detour lines up two trays, so it depends on their positions in their domains.
            for &gpu in all_gpus.iter().filter(|_| damaged) {
                structure.mark(gpu, router.rail(gpu).into());
            }
        }
        let by_rail = damaged && detours_keep_to_rails(router);
        if by_rail {
            structure.group_by_subtrees(&all_gpus, &subtrees, |_, gpu| router.rail(gpu).into());
        }
        if damaged {
            structure.mark_damage(by_rail);
        }
        structure.mark_forks();
        structure.mark_shared_nics();
        for &CountedExchange { number, exchange, pattern } in exchanges {
            structure.add_rank_groups(number, &exchange.groups, &subtrees);
            let Pattern { communicators, job, .. } = pattern;
            if has_pxn || fabric.relay == Relay::Nccl {
                // The complement keeps this label distinct from that of the exchange's groups.
                structure.add_rank_groups(!number, communicators, &subtrees);
            }
            let in_job = mix(number.into(), 0);
            job.iter().for_each(|&gpu| structure.mark(gpu, in_job));
            match fabric.relay {
                Relay::Job => structure.mark_relays(job),
                Relay::Nccl if !job.is_empty() => {
                    structure.mark_relays(communicators.values());
                    structure.mark_relays(job);
                }
                _ => (),
            }
        }
        structure
    }

    /// Does one round of refinement, and returns the number of classes of nodes.
    pub fn refine(&mut self, bundles: &mut [Colour]) -> usize {
        let mut neighbourhood = vec![0; self.nodes.len()];
        for (bundle, colour) in self.router.bundles.all.iter().zip(bundles) {
            let from = bundle.from as usize;
            let to = bundle.to as usize;
            *colour = mix(mix(*colour, self.nodes[from]), self.nodes[to]);
            colour::add(&mut neighbourhood[from], *colour);
            colour::add(&mut neighbourhood[to], mix(*colour, 0));
        }
        for (number, grouping) in (0..).zip(&self.groupings) {
            let mut cells = vec![0; grouping.cells.first.len()];
            let members = || grouping.members.iter().zip(&grouping.cells.class_of);
            for (&gpu, &cell) in members() {
                colour::add(&mut cells[cell as usize], self.nodes[gpu as usize]);
            }
            cells.iter_mut().for_each(|cell| *cell = mix(number, *cell));
            for (&gpu, &cell) in members() {
                colour::add(&mut neighbourhood[gpu as usize], cells[cell as usize]);
            }
        }
        self.nodes
            .iter_mut()
            .zip(neighbourhood)
            .for_each(|(node, neighbourhood)| *node = mix(*node, neighbourhood));
        count_distinct(&self.nodes)
    }

    /// Sorts `group` into classes of receivers, such that the flows from `src` to a class are of
    /// one kind.
    pub fn receivers(&self, src: NodeId, group: &[NodeId]) -> Classes {
        let home = self.router.domain(src);
        Classes::of(group.iter().map(|&dst| {
            if home.contains(&dst) {
                mix(0, dst.into())
            } else {
                self.nodes[dst as usize] ^ self.approach[dst as usize]
            }
        }))
    }

    /// Mixes a fact about a node into its colour.
    fn mark(&mut self, node: NodeId, mark: Colour) {
        self.nodes[node as usize] = mix(self.nodes[node as usize], mark);
    }

    /// Adds a grouping. `cell` takes an index into `members` and that GPU, and names the GPU's
    /// cell.
    fn add_grouping(&mut self, members: &[NodeId], cell: impl Fn(usize, NodeId) -> Colour) {
        let cells = || members.iter().enumerate().map(|(index, &gpu)| cell(index, gpu));
        // Most groupings put each GPU alone in its cell and can be skipped. That is quick to see if
        // the cells ascend.
        if !cells().is_sorted_by(|a, b| a < b) {
            let cells = Classes::of(cells());
            if cells.first.len() < members.len() {
                self.groupings.push(Grouping { members: members.to_vec(), cells });
            }
        }
    }

    /// Groups by cell, and then by the part of each cell that lies under each subtree of the
    /// network.
    fn group_by_subtrees(
        &mut self,
        members: &[NodeId],
        subtrees: &[Vec<NodeId>],
        cell: impl Fn(usize, NodeId) -> Colour,
    ) {
        self.add_grouping(members, &cell);
        for subtree in subtrees {
            self.add_grouping(members, |index, gpu| {
                cell(index, gpu).rotate_left(32) ^ u64::from(subtree[gpu as usize])
            });
        }
    }

    /// Marks the members of some groups of ranks, and groups them by group, partition and domain.
    fn add_rank_groups(&mut self, label: u32, groups: &Ragged<NodeId>, subtrees: &[Vec<NodeId>]) {
        let members = groups.values();
        let gpus = &self.router.fabric.gpus;
        members.iter().for_each(|&gpu| self.mark(gpu, label.into()));
        if groups.len() > 1 {
            let rows = (0..).zip(groups.rows());
            let group: Vec<u64> =
                rows.flat_map(|(row, ranks)| ranks.iter().map(move |_| row)).collect();
            self.group_by_subtrees(members, subtrees, |index, _| group[index]);
            if self.router.is_mixed() {
                self.add_grouping(members, |index, gpu| {
                    mix(group[index], gpus[gpu as usize].partition.into())
                });
            }
            self.group_by_subtrees(members, subtrees, |index, gpu| {
                mix(group[index], gpus[gpu as usize].domain.into())
            });
        }
    }

    /// A detour depends on which rails two domains have in common, and counting walks does not
    /// reveal that. So two domains are alike only if their damage is the same, rail by rail.
    fn mark_damage(&mut self, by_rail: bool) {
        let router = self.router;
        let fabric = &self.router.fabric;
        let gpus = fabric.gpus.len() as NodeId;
        let mut damage = vec![0; gpus as usize];
        for link in
            fabric.links.iter().filter(|link| link.bandwidth != link.nominal && link.src < gpus)
        {
            let rail = router.rail(link.src).into();
            let peer = if link.dst < gpus { router.rail(link.dst).into() } else { u64::MAX };
            let mark = mix_all([rail, peer, link.zone as u64, of_number(link.bandwidth)]);
            colour::add(&mut damage[router.domain(link.src).start as usize], mark);
            if link.dst < gpus {
                self.mark(link.src, rail);
            }
        }
        for gpu in 0..gpus {
            self.mark(gpu, damage[router.domain(gpu).start as usize]);
        }
        if !fabric.recover {
            self.mark_fallbacks(|gpu| by_rail || damage[router.domain(gpu).start as usize] != 0);
        }
    }

    /// Where only some GPUs may relay, a detour also depends on which rails those GPUs are on.
    fn mark_relays(&mut self, relays: &[NodeId]) {
        let router = self.router;
        let mut rails = vec![0; router.fabric.gpus.len()];
        for &gpu in relays {
            let first = router.domain(gpu).start as usize;
            colour::add(&mut rails[first], mix(0, router.rail(gpu).into()));
        }
        (0..rails.len() as NodeId)
            .for_each(|gpu| self.mark(gpu, rails[router.domain(gpu).start as usize]));
    }

    /// Without recovery, traffic moves from a broken rail to the next rail, or from the last to the
    /// first. So the rails that may receive such traffic are told apart.
    fn mark_fallbacks(&mut self, may_detour: impl Fn(NodeId) -> bool) {
        let router = self.router;
        let fabric = &self.router.fabric;
        let broken = router.broken_rails();
        // If the relay rule bars some GPUs, or domains differ in size, any rail can be the next.
        let any_rail = matches!(fabric.relay, Relay::Job | Relay::Nccl) || router.is_mixed();
        for gpu in 0..fabric.gpus.len() as NodeId {
            let rail = router.rail(gpu);
            let is_fallback = rail == 0 || broken.contains(&rail) || broken.contains(&(rail - 1));
            let rail_matters = may_detour(gpu) && (any_rail || is_fallback);
            // Every GPU gets a mark. Otherwise this mark could be confused with a later one.
            self.mark(gpu, if rail_matters { rail.into() } else { u64::MAX });
        }
    }

    /// To reach another GPU's NIC, traffic takes one particular link of a mesh, and the two rails
    /// say which. So where NICs are shared, all rails are told apart.
    fn mark_shared_nics(&mut self) {
        let gpus = &self.router.fabric.gpus;
        if (0..).zip(gpus).any(|(id, gpu)| gpu.border_gateway != id) {
            for gpu in 0..gpus.len() as NodeId {
                self.mark(gpu, self.router.rail(gpu).into());
            }
        }
    }

    /// Where the network is not a tree, a route depends on which parents two nodes have in common.
    /// So every parent of a node that has several gets a unique colour.
    fn mark_forks(&mut self) {
        let router = self.router;
        for node in 0..self.nodes.len() as NodeId {
            if let uplinks @ [_, _, ..] = router.uplinks(node) {
                for parent in uplinks.iter().map(|&id| router.bundles.all[id as usize].to) {
                    self.nodes[parent as usize] = mix(u64::MAX, parent.into());
                }
            }
        }
    }
}

/// Returns whether a detour may depend on the rails of both its ends.
///
/// Where all NICs meet, a detour changes the NIC at one end only, whatever the rail of the other
/// end. The exceptions are when both ends' domains are damaged, and when a GPU must reach its own
/// domain over the network.
fn detours_keep_to_rails(router: &Router) -> bool {
    let fabric = &router.fabric;
    let mut first_damaged_domain = None;
    !router.all_nics_meet()
        || fabric.links.iter().filter(|link| link.bandwidth != link.nominal).any(|link| {
            fabric.gpus.get(link.src as usize).is_some_and(|gpu| {
                let is_second_domain =
                    *first_damaged_domain.get_or_insert(gpu.domain) != gpu.domain;
                let may_lose_its_domain =
                    link.zone == Zone::Inside && !router.uplinks(link.src).is_empty();
                is_second_domain || may_lose_its_domain
            })
        })
}

/// Colours each GPU by the leaves that its NIC is wired to. Where a detour may take another NIC,
/// the leaves of the GPU's whole domain count.
fn approaches(router: &Router, damaged: bool) -> Vec<Colour> {
    let leaves = |gpu: NodeId| {
        let gpu = &router.fabric.gpus[gpu as usize];
        let ports = router.uplinks(gpu.gateway).iter().chain(router.uplinks(gpu.border_gateway));
        mix_all(ports.map(|&id| router.bundles.all[id as usize].to.into()))
    };
    let mut is_damaged = vec![false; router.fabric.tier.len()];
    for link in router.fabric.links.iter().filter(|link| link.bandwidth != link.nominal) {
        is_damaged[link.src as usize] = true;
        is_damaged[link.dst as usize] = true;
    }
    let detours_anywhere = damaged && !router.all_nics_meet();
    let mut approach = Vec::new();
    while approach.len() < router.fabric.gpus.len() {
        let domain = router.domain(approach.len() as NodeId);
        if detours_anywhere || domain.clone().any(|gpu| is_damaged[gpu as usize]) {
            let wiring = mix_all(domain.clone().map(leaves));
            approach.extend((0..domain.len() as u64).map(|rail| mix(wiring, rail)));
        } else {
            approach.extend(domain.map(leaves));
        }
    }
    approach
}

/// Splits divisions of the GPUs further by rail. Each division gives the cell of every GPU.
fn split_by_rail(router: &Router, divisions: &[Vec<NodeId>]) -> Vec<Vec<NodeId>> {
    let split = |division: &Vec<NodeId>| {
        let rail = |gpu: NodeId| (gpu - router.tray(gpu)).into();
        let cells = (0..).zip(division).map(|(gpu, &cell)| mix(cell.into(), rail(gpu)));
        Classes::of(cells).class_of
    };
    divisions.iter().map(split).collect()
}

/// For each tier and each GPU, returns the subtree that the GPU's NIC is in: its connected
/// component in the network up to that tier.
fn subtrees(router: &Router) -> Vec<Vec<NodeId>> {
    let fabric = &router.fabric;
    let tier = |node: NodeId| fabric.tier[node as usize];
    let up_to = |top: u32| {
        let below = router.bundles.all.iter().filter(|bundle| {
            matches!(bundle.zone, Zone::Network | Zone::Border)
                && tier(bundle.from).max(tier(bundle.to)) <= top
        });
        let component = components(fabric.tier.len(), below.map(|bundle| (bundle.from, bundle.to)));
        fabric.gpus.iter().map(|gpu| component[gpu.gateway as usize]).collect()
    };
    (1..=fabric.tier.iter().copied().max().unwrap_or(0)).map(up_to).collect()
}
