//! Applies the relay rule to an exchange of equal flows once for each pair of classes of GPUs.
//!
//! Most pairs of GPUs take their default NICs, which the rule picks from a few facts about each
//! end. GPUs that agree in those facts form a *coarse* class. Only where the rule goes on to search
//! a domain for other NICs is a coarse class split into *fine* classes, whose GPUs also agree in
//! all that such a search sees. So the work grows with the number of faults, and not with the
//! number of pairs.

use std::cell::OnceCell;
use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::FxBuildHasher;

use super::LoadSummer;
use super::blocks::BlockMaker;
use crate::colour::{Classes, Colour, mix, mix_all};
use crate::direction::{Direction, FlowEnd, PerEnd};
use crate::fabric::{NodeId, Zone};
use crate::ragged::Ragged;
use crate::routing::Relays;
use crate::routing::relays::{FRAMEWORKS, Forwarder};
use crate::traffic::LowerError;

/// How the relay rule treats a GPU's use of its default NIC.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum NicAccess {
    /// There is no default route at all.
    NoRoute,
    Default {
        /// If the GPU is barred from the default NIC: the rail of the NIC that it prefers in its
        /// place.
        substitute_rail: Option<u32>,
        needs_framework: bool,
    },
}

impl NicAccess {
    const DIRECT: Self = Self::Default { substitute_rail: None, needs_framework: false };
}

/// A sender or a receiver, with its default NIC.
#[derive(Clone, Copy)]
struct GpuWithNic {
    /// Its index among the GPUs of its end.
    index: usize,
    nic: NodeId,
    access: NicAccess,
}

/// Consecutive GPUs of one domain that the relay rule cannot tell apart.
pub struct Cell<'g> {
    pub gpus: &'g [NodeId],
    /// The NIC that they take by default.
    nic: NodeId,
    coarse: Colour,
    fine: Colour,
    /// The cell's index in `RelayedTraffic::cells`. Most cells never relay, and so never get one.
    pub number: OnceCell<usize>,
}

/// The senders or the receivers, sorted into classes.
pub struct EndClasses<'g> {
    pub cells: Vec<Cell<'g>>,
    /// The cells of each class. The coarse classes come first, and then the fine ones.
    pub classes: Ragged<u32>,
    /// The fine classes that each coarse class splits into.
    pub fine_classes: Ragged<u32>,
}

/// A cell's entry in a block: the NIC that it takes, and the weight of each of its GPUs.
#[derive(Clone, Copy)]
pub struct BlockEntry {
    pub cell: u32,
    pub nic: NodeId,
    pub weight: f64,
}

/// Sums the flows between GPUs of different domains. The GPUs of each end must be in ascending
/// order, and in one partition.
pub(super) fn sum_between_domains(
    sum: &mut LoadSummer,
    gpus: PerEnd<&[NodeId]>,
) -> Result<(), LowerError> {
    let router = sum.router;
    let zone = router.zone_between(gpus.sender[0], gpus.receiver[0]);
    let views = PerEnd::from_fn(|end| views(&sum.walker.relays, gpus[end], end, zone));
    let mut blocks = BlockMaker::new(sum, zone);
    for receivers in by_default_exits(&blocks.sum.walker.relays, gpus, zone).rows() {
        let relays = &blocks.sum.walker.relays;
        let example = gpus.receiver[receivers[0] as usize];
        let exits = gpus.sender.iter().enumerate().map(|(index, &gpu)| {
            let Some(default_nics) = relays.default_nics(gpu, example) else {
                return GpuWithNic { index, nic: gpu, access: NicAccess::NoRoute };
            };
            let access = NicAccess::Default {
                substitute_rail: default_nics.substitute_exit.map(|nic| router.rail(nic)),
                needs_framework: default_nics.forwarder != Forwarder::Library,
            };
            GpuWithNic { index, nic: default_nics.exit, access }
        });
        let entries = receivers.iter().map(|&index| {
            let nic = router.gateway(gpus.receiver[index as usize], zone);
            GpuWithNic { index: index as usize, nic, access: NicAccess::DIRECT }
        });
        let sides = PerEnd {
            sender: EndClasses::of(relays, zone, gpus.sender, &views.sender, exits),
            receiver: EndClasses::of(relays, zone, gpus.receiver, &views.receiver, entries),
        };
        blocks.add_all(&sides)?;
    }
    blocks.add_relayed_traffic()
}

/// Sorts the indices of the receivers into sets, such that each sender has the same default NIC
/// toward all the receivers of a set.
fn by_default_exits(
    relays: &Relays,
    PerEnd { sender: senders, receiver: receivers }: PerEnd<&[NodeId]>,
    zone: Zone,
) -> Ragged<u32> {
    let router = relays.router;
    let first = receivers[0];
    let ignores_rails = |&gpu: &NodeId| {
        !router.fabric.gpus[gpu as usize].pxn
            && router.common_component(gpu) == Some(router.component(first))
    };
    let keeps_to_rails =
        zone != Zone::Border && !senders.iter().chain(receivers).all(ignores_rails);
    let nics = receivers.iter().map(|&gpu| router.gateway(gpu, zone));
    let keys = Classes::of(nics.map(|nic| {
        if keeps_to_rails {
            mix((nic - router.tray(nic)).into(), router.component(nic).into())
        } else {
            0
        }
    }));
    keys.members()
}

/// Colours each GPU by all that a search of its domain sees: the NICs, and which of them the GPU
/// can use.
fn views(relays: &Relays, gpus: &[NodeId], end: FlowEnd, zone: Zone) -> Vec<Colour> {
    let router = relays.router;
    let mut views = Vec::new();
    for members in gpus.chunk_by(|a, b| router.domain(*a).contains(b)) {
        let domain = router.domain(members[0]);
        let nic_colour =
            |nic| mix(router.nic_bandwidth(nic).to_bits(), router.reach(zone).class(nic).into());
        let nics = mix_all(domain.clone().map(nic_colour));
        views.extend(members.iter().map(|&gpu| {
            let asks_library = relays.library_has_a_choice(gpu, zone);
            let mut hasher = FxBuildHasher.build_hasher();
            for nic in domain.clone() {
                let may_use = |forwarder| relays.may_use(gpu, end, nic, zone, forwarder);
                let by_library = asks_library && may_use(Forwarder::Library);
                let [on_host, across_hosts] =
                    FRAMEWORKS.map(|framework| relays.has_framework && may_use(framework));
                let flags = [across_hosts, on_host, by_library, relays.joins_inside(gpu, nic)];
                // This runs for every two GPUs of a domain, so the flags are hashed as one byte.
                hasher.write_u8(flags.iter().fold(0, |bits, &flag| bits << 1 | u8::from(flag)));
            }
            Direction::BOTH
                .map(|direction| router.reachable_in_domain(gpu, direction).len())
                .hash(&mut hasher);
            mix(nics, hasher.finish())
        }));
    }
    views
}

impl<'g> EndClasses<'g> {
    /// Sorts the `chosen` GPUs into cells and classes. Their indices refer to `gpus` and `views`.
    fn of(
        relays: &Relays,
        zone: Zone,
        gpus: &'g [NodeId],
        views: &[Colour],
        chosen: impl Iterator<Item = GpuWithNic>,
    ) -> Self {
        let router = relays.router;
        let chosen: Vec<GpuWithNic> = chosen.collect();
        let alike = chosen.chunk_by(|a, b| {
            a.index + 1 == b.index
                && a.nic == b.nic
                && a.access == b.access
                && views[a.index] == views[b.index]
        });
        let cell = |run: &[GpuWithNic]| {
            let GpuWithNic { index, nic, access } = run[0];
            let gpu = gpus[index];
            let gpus = &gpus[index..index + run.len()];
            // A weak NIC always starts a search, so its speed need not split the coarse classes.
            let speed = if router.has_weak_nic(nic) {
                u64::MAX
            } else {
                router.nic_bandwidth(nic).to_bits()
            };
            let reaches_nic = relays.joins_inside(gpu, nic);
            let facts = (
                access,
                speed,
                reaches_nic,
                router.reach(zone).class(nic),
                router.common_component(gpu),
            );
            let coarse = mix(0, FxBuildHasher.hash_one(facts));
            let fine = mix_all([coarse, views[index], router.rail(nic).into()]);
            Cell { gpus, nic, coarse, fine, number: OnceCell::new() }
        };
        let cells: Vec<Cell> = alike.map(cell).collect();
        let coarse = Classes::of(cells.iter().map(|cell| cell.coarse));
        let fine = Classes::of(cells.iter().map(|cell| cell.fine));
        let count = coarse.first.len();
        let coarse_of_fine = fine.first.iter().map(|&cell| coarse.class_of[cell as usize]);
        let fine_classes = Ragged::grouped(count, coarse_of_fine.zip(count as u32..u32::MAX));
        let mut classes = coarse.members();
        fine.members().rows().for_each(|cells| classes.push(cells.iter().copied()));
        Self { cells, classes, fine_classes }
    }

    pub fn cells_of(&self, class: u32) -> impl DoubleEndedIterator<Item = &Cell<'g>> {
        self.classes[class as usize].iter().map(|&cell| &self.cells[cell as usize])
    }

    pub fn is_coarse(&self, class: u32) -> bool {
        (class as usize) < self.fine_classes.len()
    }

    /// Returns an entry for each cell of a class. The cells take the NICs of `rail` if it is given,
    /// and otherwise their default NICs.
    pub fn entries(
        &self,
        relays: &Relays,
        class: u32,
        rail: Option<u32>,
        weight: f64,
    ) -> impl Iterator<Item = BlockEntry> {
        self.classes[class as usize].iter().map(move |&cell| {
            let default_nic = self.cells[cell as usize].nic;
            let nic =
                rail.map_or(default_nic, |rail| relays.router.domain(default_nic).start + rail);
            BlockEntry { cell, nic, weight }
        })
    }
}
