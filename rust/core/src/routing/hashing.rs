//! ECMP: at each switch, a queue pair's hash picks one of the ports that lead to its receiver.
//!
//! A sender opens its queue pairs on each of its own ports, as NCCL does, so it uses all its
//! planes. A switch picks a port with the probability that is that port's share under spraying. A
//! port's number is the index of its link among the links of all bundles.

use super::Router;
use super::bundles::BundleId;
use crate::colour::mix;
use crate::fabric::NodeId;

/// A bundle with its share of some traffic, as `(bundle, share)`. Under hashing, that is its share
/// of what leaves its near end.
pub type BundleShare = (BundleId, f64);

/// One port, at the same position on every switch of a class.
#[derive(Clone, Copy)]
struct Port {
    /// The port's number on the first switch of the class.
    first: u32,
    /// How much the number grows from one switch of the class to the next.
    stride: u32,
    /// The largest draw that picks this port.
    max_draw: u32,
    share: f64,
    bundle: BundleId,
    /// The ports to choose from at the far end. There are none at the receiver.
    onward: PortSpan,
}

impl Port {
    /// Returns the port's number on the switch with this index in its class.
    #[inline]
    fn number_on(&self, member: u32) -> usize {
        (self.first + member * self.stride) as usize
    }
}

/// The ports of one node, as a range of `PortChoices::ports`.
#[derive(Clone, Copy, Default)]
struct PortSpan {
    start: u32,
    len: u32,
}

/// The number of senders whose queue pairs take each hop together.
const BATCH_SIZE: usize = 32;

/// A sender, as the start of hashed paths.
pub struct HashedSender {
    gpu: NodeId,
    /// The ports of the twin that stood for this GPU in the search.
    ports: PortSpan,
    /// How much higher this GPU's port numbers are than that twin's.
    shift: u32,
    /// The amount that the GPU sends.
    weight: f64,
}

/// A queue pair on its way through the switches.
#[derive(Clone, Copy, Default)]
struct QueuePairWalk {
    draws: Draws,
    /// The ports of the switch that it has reached.
    ports: PortSpan,
    /// The index of that switch in its class.
    member: u32,
    load: f64,
}

/// A port that leads into the receiver.
struct FinalPort {
    /// Its index in `PortChoices::ports`.
    index: usize,
    /// Its index among the links of its bundle.
    offset: u32,
    /// The index of that bundle among the receiver's downlinks.
    downlink: usize,
}

#[derive(Clone, Copy)]
pub struct Hashing {
    pub seed: u64,
    /// The number that a sender opens to each receiver, on each of its ports.
    pub queue_pairs: u32,
}

/// The pseudo-random draws of one queue pair, one for each switch on its path.
#[derive(Clone, Copy, Default)]
struct Draws {
    state: u64,
}

impl Draws {
    fn of(seed: u64, from: NodeId, to: NodeId, port: u32, queue_pair: u32) -> Self {
        let pair = mix(seed, u64::from(from) << 32 | u64::from(to));
        let number = u64::from(port) << 32 | u64::from(queue_pair);
        Self { state: if number == 0 { pair } else { mix(pair, number) } }
    }

    /// Picks a port with the next draw. Ports mostly have equal shares, so the search starts at the
    /// port that equal shares would give.
    #[inline]
    fn pick<'p>(&mut self, ports: &'p [Port]) -> &'p Port {
        // This is a step of Knuth's linear congruential generator.
        self.state =
            self.state.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(0x1405_7B7E_F767_814F);
        let draw = (self.state >> 32) as u32;
        if let [only] = ports {
            return only;
        }
        let mut index = ((u64::from(draw) * ports.len() as u64) >> 32) as usize;
        while ports[index].max_draw < draw {
            index += 1;
        }
        while index > 0 && ports[index - 1].max_draw >= draw {
            index -= 1;
        }
        &ports[index]
    }
}

/// Appends the ports of one node, whose `shares` must be in ascending order of bundles.
fn push_ports(router: &Router, shares: &[BundleShare], ports: &mut Vec<Port>) {
    let Router { fabric, bundles, .. } = router;
    let mut cumulative_share = 0.0;
    for &(id, share) in shares {
        let bundle = router.bundle(id);
        let links = &bundles.links[id as usize];
        let start = bundles.links.offsets()[id as usize];
        let stride = bundle.links_per_node;
        for (first, &link) in (start..start + stride).zip(links) {
            let weight = || fabric.weight(&fabric.links[link as usize]) / bundle.weight_per_node;
            let share = if stride == 1 { share } else { share * weight() };
            cumulative_share += share;
            let max_draw = (cumulative_share * f64::from(u32::MAX) + 0.4) as u32;
            ports.push(Port {
                first,
                stride,
                max_draw,
                share,
                bundle: id,
                onward: PortSpan::default(),
            });
        }
    }
    if let Some(last) = ports.last_mut() {
        last.max_draw = u32::MAX;
    }
}

/// Walks the path of each queue pair between two GPUs.
///
/// Calls `cross` with each port of each path in order, and with that queue pair's share of the
/// traffic. `shares` returns the shares of the bundles that leave a node.
pub fn walk_pair<'s>(
    router: &Router,
    hashing: Hashing,
    from: NodeId,
    to: NodeId,
    shares: impl Fn(NodeId) -> &'s [BundleShare],
    mut cross: impl FnMut(usize, f64),
) {
    let mut sender_ports = Vec::new();
    let mut ports = Vec::new();
    push_ports(router, shares(from), &mut sender_ports);
    for (sender_port, first_port) in (0..).zip(&sender_ports) {
        for queue_pair in 0..hashing.queue_pairs {
            let mut draws = Draws::of(hashing.seed, from, to, sender_port, queue_pair);
            let mut port = *first_port;
            let mut member = 0;
            loop {
                let index = port.number_on(member);
                cross(index, first_port.share / f64::from(hashing.queue_pairs));
                let node = router.bundle(port.bundle).to;
                if node == to {
                    break;
                }
                ports.clear();
                push_ports(router, shares(node), &mut ports);
                port = *draws.pick(&ports);
                member = router.bundles.far_member[index];
            }
        }
    }
}

/// The ports to choose from on all the paths toward one GPU, prepared so that many pairs can walk
/// them.
///
/// The same choices also serve the *twins* of the senders and of the receiver, which are the GPUs
/// that are wired to the same switches.
#[derive(Default)]
pub struct PortChoices {
    ports_of_node: Vec<PortSpan>,
    ports: Vec<Port>,
    final_ports: Vec<FinalPort>,
    to: NodeId,
}

impl PortChoices {
    /// Prepares the choices toward a receiver. `shares` must be in ascending order of bundles.
    pub fn set(&mut self, router: &Router, shares: &[BundleShare], to: NodeId) {
        self.ports_of_node.resize(router.fabric.tier.len(), PortSpan::default());
        self.ports.clear();
        self.final_ports.clear();
        let source = |&(id, _): &BundleShare| router.bundle(id).from;
        for of_one_node in shares.chunk_by(|a, b| source(a) == source(b)) {
            let start = self.ports.len() as u32;
            push_ports(router, of_one_node, &mut self.ports);
            let len = self.ports.len() as u32 - start;
            self.ports_of_node[source(&of_one_node[0]) as usize] = PortSpan { start, len };
        }
        for (index, port) in self.ports.iter_mut().enumerate() {
            let far = router.bundle(port.bundle).to;
            if far != to {
                port.onward = self.ports_of_node[far as usize];
            } else if let Some(downlink) =
                router.downlinks(to).iter().position(|&id| id == port.bundle)
            {
                let start = router.bundles.links.offsets()[port.bundle as usize];
                self.final_ports.push(FinalPort { index, offset: port.first - start, downlink });
            }
        }
        self.to = to;
    }

    /// Makes the paths end at a twin of the receiver.
    pub fn retarget(&mut self, router: &Router, to: NodeId) {
        for &FinalPort { index, offset, downlink } in &self.final_ports {
            let bundle = router.downlinks(to)[downlink];
            self.ports[index].first = router.bundles.links.offsets()[bundle as usize] + offset;
        }
        self.to = to;
    }

    /// Returns the start of the paths from `gpu`. `twin` stood for it in the search, and must not
    /// have a higher number.
    pub fn start(&self, router: &Router, gpu: NodeId, twin: NodeId, weight: f64) -> HashedSender {
        let first_port = |gpu| router.bundles.links.offsets()[router.uplinks(gpu)[0] as usize];
        let shift = if gpu == twin { 0 } else { first_port(gpu) - first_port(twin) };
        HashedSender { gpu, ports: self.ports_of_node[twin as usize], shift, weight }
    }

    /// Adds each sender's weight, times `scale`, to the ports on the paths of its queue pairs.
    ///
    /// A batch of senders takes each hop together, so that their cache misses overlap.
    pub fn walk(
        &self,
        router: &Router,
        hashing: Hashing,
        senders: &[HashedSender],
        scale: f64,
        loads: &mut [f64],
    ) {
        let far_member = &router.bundles.far_member[..];
        let scale = scale / f64::from(hashing.queue_pairs);
        for batch in senders.chunks(BATCH_SIZE) {
            let max_ports = batch.iter().map(|start| start.ports.len).max().unwrap_or(0);
            for number in 0..max_ports * hashing.queue_pairs {
                let sender_port = number % max_ports;
                let queue_pair = number / max_ports;
                let mut walks = [QueuePairWalk::default(); BATCH_SIZE];
                for (walk, start) in walks.iter_mut().zip(batch) {
                    let Some(port) = self.ports_at(start.ports).get(sender_port as usize) else {
                        continue;
                    };
                    let draws =
                        Draws::of(hashing.seed, start.gpu, self.to, sender_port, queue_pair);
                    let index = (port.first + start.shift) as usize;
                    let load = start.weight * port.share * scale;
                    loads[index] += load;
                    *walk = QueuePairWalk {
                        draws,
                        ports: port.onward,
                        member: far_member[index],
                        load,
                    };
                }
                let mut is_under_way = true;
                while is_under_way {
                    is_under_way = false;
                    for walk in &mut walks[..batch.len()] {
                        if walk.ports.len > 0 {
                            let port = walk.draws.pick(self.ports_at(walk.ports));
                            let index = port.number_on(walk.member);
                            loads[index] += walk.load;
                            walk.ports = port.onward;
                            walk.member = far_member[index];
                            is_under_way |= walk.ports.len > 0;
                        }
                    }
                }
            }
        }
    }

    fn ports_at(&self, span: PortSpan) -> &[Port] {
        &self.ports[span.start as usize..][..span.len as usize]
    }
}
