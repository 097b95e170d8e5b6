//! Turns pairs of classes of GPUs into blocks of demand, by applying the relay rule to one flow of
//! each pair.

use rustc_hash::FxHashMap;

use super::classes::{BlockEntry, EndClasses};
use super::demand::{RemoteWeight, WeightedGpu};
use super::{LoadSummer, push_merged};
use crate::direction::{FlowEnd, PerEnd};
use crate::fabric::{NodeId, Zone};
use crate::routing::relays::{NicPair, Searched};
use crate::traffic::LowerError;

/// A class of senders and a class of receivers.
type ClassPair = PerEnd<u32>;

/// What GPUs send or receive through the NICs of other GPUs. It is summed by cell, and added to the
/// traffic inside the domains at the end.
#[derive(Default)]
struct RelayedTraffic<'g> {
    cells: Vec<RelayedCell<'g>>,
    /// The index in `cells` of each cell, by its first GPU and its number of GPUs.
    numbers: FxHashMap<(NodeId, usize), usize>,
}

struct RelayedCell<'g> {
    gpus: &'g [NodeId],
    /// By rail: what each of the GPUs sends or receives through that rail's NIC.
    by_rail: Vec<f64>,
}

impl<'g> RelayedTraffic<'g> {
    /// Returns the index of a cell, which is added if it is new.
    fn number(&mut self, gpus: &'g [NodeId]) -> usize {
        *self.numbers.entry((gpus[0], gpus.len())).or_insert_with(|| {
            self.cells.push(RelayedCell { gpus, by_rail: Vec::new() });
            self.cells.len() - 1
        })
    }
}

/// The entries of the smaller classes that a larger class exchanges with, filed by the NICs that
/// the larger class takes toward them.
#[derive(Default)]
struct Partners {
    on_default_nics: Vec<BlockEntry>,
    by_rail: Vec<Vec<BlockEntry>>,
}

impl Partners {
    /// Returns the partners on a rail, or on the default NICs for `None`.
    fn on(&mut self, rail: Option<u32>) -> &mut Vec<BlockEntry> {
        let Some(rail) = rail.map(|rail| rail as usize) else { return &mut self.on_default_nics };
        if self.by_rail.len() <= rail {
            self.by_rail.resize_with(rail + 1, Vec::new);
        }
        &mut self.by_rail[rail]
    }
}

/// Turns pairs of classes into blocks of demand.
pub(super) struct BlockMaker<'a, 's, 'b, 'g> {
    pub sum: &'b mut LoadSummer<'a, 's>,
    zone: Zone,
    remote_weight: RemoteWeight,
    relayed: PerEnd<RelayedTraffic<'g>>,
    nic_pairs: Vec<NicPair>,
}

impl<'a, 's, 'b, 'g> BlockMaker<'a, 's, 'b, 'g> {
    pub fn new(sum: &'b mut LoadSummer<'a, 's>, zone: Zone) -> Self {
        let remote_weight = RemoteWeight::new(sum.router);
        Self { sum, zone, remote_weight, relayed: PerEnd::default(), nic_pairs: Vec::new() }
    }

    /// Adds the flows between all the senders and all the receivers.
    ///
    /// Each pair of classes is filed under the larger of the two. That class then forms one block
    /// for each rail that it uses, however many smaller classes it exchanges with there.
    pub fn add_all(&mut self, sides: &PerEnd<EndClasses<'g>>) -> Result<(), LowerError> {
        let mut pairs = Vec::new();
        for sender in 0..sides.sender.fine_classes.len() as u32 {
            for receiver in 0..sides.receiver.fine_classes.len() as u32 {
                self.split(sides, ClassPair { sender, receiver }, &mut pairs);
            }
        }
        let larger = |pair: &ClassPair| {
            let cells = PerEnd::from_fn(|end| sides[end].classes[pair[end] as usize].len());
            let end =
                if cells.receiver >= cells.sender { FlowEnd::Receiver } else { FlowEnd::Sender };
            (end, pair[end])
        };
        pairs.sort_by_cached_key(larger);
        let router = self.sum.router;
        let mut partners = Partners::default();
        for same_class in pairs.chunk_by(|a, b| larger(a) == larger(b)) {
            let (end, class) = larger(&same_class[0]);
            let other = end.other();
            let mut rails_used = Vec::new();
            for &pair in same_class {
                let Some(searched) = self.choose_nics(sides, pair) else { continue };
                if self.nic_pairs.is_empty() {
                    self.add_one_by_one(sides, pair)?;
                }
                for nic_pair in &self.nic_pairs {
                    self.sum.walker.note_forwarder(nic_pair.forwarder);
                    let nics = PerEnd { sender: nic_pair.exit, receiver: nic_pair.entry };
                    let rail = PerEnd::from_fn(|end| searched[end].then(|| router.rail(nics[end])));
                    let entries = partners.on(rail[end]);
                    if entries.is_empty() {
                        rails_used.push(rail[end]);
                    }
                    let relays = &self.sum.walker.relays;
                    entries.extend(sides[other].entries(
                        relays,
                        pair[other],
                        rail[other],
                        nic_pair.part,
                    ));
                }
            }
            for rail in rails_used {
                let of_larger: Vec<_> =
                    sides[end].entries(&self.sum.walker.relays, class, rail, 1.0).collect();
                let of_partners = partners.on(rail);
                let block =
                    PerEnd::from_fn(
                        |side| if side == end { &of_larger[..] } else { &of_partners[..] },
                    );
                self.add_block(sides, block)?;
                of_partners.clear();
            }
            self.sum.check_in()?;
        }
        Ok(())
    }

    /// Splits a pair of classes until all its flows take the same rails, and appends the resulting
    /// pairs to `found`.
    fn split(&mut self, sides: &PerEnd<EndClasses>, pair: ClassPair, found: &mut Vec<ClassPair>) {
        let is_coarse = PerEnd::from_fn(|end| sides[end].is_coarse(pair[end]));
        let searched = if is_coarse.sender || is_coarse.receiver {
            self.choose_nics(sides, pair).unwrap_or_default()
        } else {
            Searched::default()
        };
        let Some(end) = FlowEnd::BOTH.into_iter().find(|&end| is_coarse[end] && searched[end])
        else {
            return found.push(pair);
        };
        for &fine_class in &sides[end].fine_classes[pair[end] as usize] {
            let mut finer = pair;
            finer[end] = fine_class;
            self.split(sides, finer, found);
        }
    }

    /// Applies the relay rule to one flow between two classes, which fills `nic_pairs`. Returns
    /// `None` if all their flows stay within a domain.
    fn choose_nics(&mut self, sides: &PerEnd<EndClasses>, pair: ClassPair) -> Option<Searched> {
        let gpus = |end: FlowEnd| sides[end].cells_of(pair[end]).map(|cell| cell.gpus[0]);
        let first = PerEnd::from_fn(|end| gpus(end).next());
        let last = PerEnd::from_fn(|end| gpus(end).next_back());
        // The GPUs ascend, so if any flow leaves its domain, one of these two does.
        let farthest = [(first.sender?, last.receiver?), (last.sender?, first.receiver?)];
        let (src, dst) =
            farthest.into_iter().find(|(src, dst)| !self.sum.router.domain(*src).contains(dst))?;
        Some(self.sum.walker.relays.choose_nics(src, dst, &mut self.nic_pairs))
    }

    /// Routes each flow between two classes individually, for classes that have no direct route.
    fn add_one_by_one(
        &mut self,
        sides: &PerEnd<EndClasses>,
        pair: ClassPair,
    ) -> Result<(), LowerError> {
        let gpus = |end: FlowEnd| sides[end].cells_of(pair[end]).flat_map(|cell| cell.gpus);
        for &src in gpus(FlowEnd::Sender) {
            let home = self.sum.router.domain(src);
            for &dst in gpus(FlowEnd::Receiver).filter(|dst| !home.contains(dst)) {
                self.sum.route_individually(src, dst, 1.0)?;
            }
        }
        Ok(())
    }

    /// Adds a block, in which every sending entry has traffic for every receiving entry of another
    /// domain.
    fn add_block(
        &mut self,
        sides: &PerEnd<EndClasses<'g>>,
        entries: PerEnd<&[BlockEntry]>,
    ) -> Result<(), LowerError> {
        let router = self.sum.router;
        let nics = PerEnd::from_fn(|end| {
            let weighted_nic = |entry: &BlockEntry| {
                let gpus = sides[end].cells[entry.cell as usize].gpus.len();
                WeightedGpu { gpu: entry.nic, weight: entry.weight * gpus as f64 }
            };
            let mut unmerged: Vec<WeightedGpu> = entries[end].iter().map(weighted_nic).collect();
            unmerged.sort_by_key(|nic| nic.gpu);
            let mut merged = Vec::with_capacity(unmerged.len());
            unmerged.into_iter().for_each(|nic| push_merged(&mut merged, nic));
            merged
        });
        let mut latency = PerEnd::<f64>::default();
        for end in FlowEnd::BOTH {
            self.remote_weight.set(router, &nics[end.other()]);
            for &BlockEntry { cell, nic, weight } in entries[end] {
                let cell = &sides[end].cells[cell as usize];
                if cell.gpus != [nic] {
                    let relayed = &mut self.relayed[end];
                    let number = *cell.number.get_or_init(|| relayed.number(cell.gpus));
                    let domain = router.domain(nic);
                    let by_rail = &mut relayed.cells[number].by_rail;
                    by_rail.resize(domain.len(), 0.0);
                    by_rail[(nic - domain.start) as usize] +=
                        weight * self.remote_weight.outside_domain_of(router, nic);
                    latency[end] = latency[end].max(router.relay_latency(nic));
                }
            }
        }
        self.sum.add_to_zone(
            self.zone,
            &nics.sender,
            &nics.receiver,
            latency.sender + latency.receiver,
        )
    }

    /// Adds the traffic between GPUs and the NICs that relay for them.
    pub fn add_relayed_traffic(self) -> Result<(), LowerError> {
        for end in FlowEnd::BOTH {
            for RelayedCell { gpus, by_rail } in &self.relayed[end].cells {
                let nics = self.sum.router.domain(gpus[0]).zip(by_rail);
                for (nic, &size) in nics.filter(|&(_, &size)| size > 0.0) {
                    for &gpu in *gpus {
                        match end {
                            FlowEnd::Sender => self.sum.add_inside_domain(gpu, nic, end, size)?,
                            FlowEnd::Receiver => self.sum.add_inside_domain(nic, gpu, end, size)?,
                        };
                    }
                }
                self.sum.check_in()?;
            }
        }
        Ok(())
    }
}
