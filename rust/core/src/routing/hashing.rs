//! ECMP: at each switch, a queue pair's hash picks one of the ports that lead to its receiver.
//!
//! A sender opens its queue pairs on each of its own ports, as NCCL does, so it uses all its planes.
//! A switch's port is picked in proportion to the share that spraying would give it. Ports are
//! named by their places among the links of all bundles.

use super::Router;
use super::bundles::BundleId;
use crate::colour::mix;
use crate::fabric::NodeId;

/// A bundle, and its share of what leaves its near end.
pub type Share = (BundleId, f64);

/// The same port of every switch in a class.
#[derive(Clone, Copy)]
struct Port {
    /// Its name on the first switch, and how far on it is on each next one.
    first: u32,
    stride: u32,
    /// The largest draw that picks it.
    most: u32,
    share: f64,
    bundle: BundleId,
    /// Where the ports of its far end start in `Choices::ports`, and how many they are.
    onward: (u32, u32),
}

const BATCH: usize = 32;

/// A sender's first choice, and how far its own ports lie beyond those that the choice names.
pub struct Start {
    gpu: NodeId,
    ports: (u32, u32),
    shift: u32,
}

#[derive(Clone, Copy)]
pub struct Hashing {
    pub seed: u64,
    /// On each port of a sender, to each receiver.
    pub queue_pairs: u32,
}

/// The draws of one queue pair, one for each switch on its way.
#[derive(Clone, Copy)]
struct Draws(u64);

impl Draws {
    fn of(seed: u64, [from, to]: [NodeId; 2], port: u32, queue_pair: u32) -> Self {
        let pair = mix(seed, u64::from(from) << 32 | u64::from(to));
        let number = u64::from(port) << 32 | u64::from(queue_pair);
        Self(if number == 0 { pair } else { mix(pair, number) })
    }

    /// Ports mostly have equal shares, so the search starts where those would put the draw.
    #[inline]
    fn pick<'p>(&mut self, ports: &'p [Port]) -> &'p Port {
        // This is a step of Knuth's linear congruential generator.
        self.0 = self.0.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(0x1405_7B7E_F767_814F);
        let draw = (self.0 >> 32) as u32;
        if let [only] = ports {
            return only;
        }
        let mut at = ((u64::from(draw) * ports.len() as u64) >> 32) as usize;
        while ports[at].most < draw {
            at += 1;
        }
        while at > 0 && ports[at - 1].most >= draw {
            at -= 1;
        }
        &ports[at]
    }
}

/// Adds the ports of one node, whose `shares` come in ascending order of bundles.
fn push_ports(router: &Router, shares: &[Share], ports: &mut Vec<Port>) {
    let (Router { fabric, bundles, .. }, mut so_far) = (router, 0.0);
    for &(id, share) in shares {
        let (bundle, links) = (router.bundle(id), &bundles.links[id as usize]);
        let (start, stride) = (bundles.links.offsets()[id as usize], bundle.links_per_node);
        for (first, &link) in (start..start + stride).zip(links) {
            let weight = || fabric.weight(&fabric.links[link as usize]) / bundle.weight_per_node;
            let share = if stride == 1 { share } else { share * weight() };
            so_far += share;
            let most = (so_far * f64::from(u32::MAX) + 0.4) as u32;
            ports.push(Port { first, stride, most, share, bundle: id, onward: (0, 0) });
        }
    }
    if let Some(last) = ports.last_mut() {
        last.most = u32::MAX;
    }
}

/// Calls `cross` with each port on the path of each queue pair between two GPUs, in order, and with
/// that queue pair's share of their traffic. `shares` gives those of a node.
pub fn walk_pair<'s>(
    router: &Router,
    hashing: Hashing,
    ends @ [from, to]: [NodeId; 2],
    shares: impl Fn(NodeId) -> &'s [Share],
    mut cross: impl FnMut(usize, f64),
) {
    let (mut own_ports, mut ports) = (Vec::new(), Vec::new());
    push_ports(router, shares(from), &mut own_ports);
    for (nth, own) in (0..).zip(&own_ports) {
        for queue_pair in 0..hashing.queue_pairs {
            let mut draws = Draws::of(hashing.seed, ends, nth, queue_pair);
            let (mut port, mut member) = (*own, 0);
            loop {
                let at = (port.first + member * port.stride) as usize;
                cross(at, own.share / f64::from(hashing.queue_pairs));
                let node = router.bundle(port.bundle).to;
                if node == to {
                    break;
                }
                ports.clear();
                push_ports(router, shares(node), &mut ports);
                (port, member) = (*draws.pick(&ports), router.bundles.far_member[at]);
            }
        }
    }
}

/// The choices on all the paths toward one GPU, for many pairs to walk.
///
/// They serve the twins of their ends too: the GPUs that are wired to the same switches.
#[derive(Default)]
pub struct Choices {
    /// Per node: where its ports start in `ports`, and how many it has.
    of_node: Vec<(u32, u32)>,
    ports: Vec<Port>,
    /// The ports into the receiver: each one's place in `ports`, in its bundle, and that bundle's
    /// among the receiver's.
    last: Vec<(usize, u32, usize)>,
    to: NodeId,
}

impl Choices {
    /// `shares` come in ascending order of bundles.
    pub fn set(&mut self, router: &Router, shares: &[Share], to: NodeId) {
        self.of_node.resize(router.fabric.tier.len(), (0, 0));
        self.ports.clear();
        self.last.clear();
        for own in shares.chunk_by(|a, b| router.bundle(a.0).from == router.bundle(b.0).from) {
            let (from, first) = (router.bundle(own[0].0).from, self.ports.len());
            push_ports(router, own, &mut self.ports);
            self.of_node[from as usize] = (first as u32, (self.ports.len() - first) as u32);
        }
        for (at, port) in self.ports.iter_mut().enumerate() {
            let far = router.bundle(port.bundle).to;
            if far != to {
                port.onward = self.of_node[far as usize];
            } else if let Some(nth) = router.downlinks(to).iter().position(|&id| id == port.bundle)
            {
                let start = router.bundles.links.offsets()[port.bundle as usize];
                self.last.push((at, port.first - start, nth));
            }
        }
        self.to = to;
    }

    /// Makes the paths end at a twin of the receiver.
    pub fn aim(&mut self, router: &Router, to: NodeId) {
        for &(at, place, nth) in &self.last {
            let bundle = router.downlinks(to)[nth];
            self.ports[at].first = router.bundles.links.offsets()[bundle as usize] + place;
        }
        self.to = to;
    }

    /// Where the paths from a GPU start. An earlier `twin` stood for it in the search.
    pub fn start(&self, router: &Router, gpu: NodeId, twin: NodeId) -> Start {
        let first_port = |gpu| router.bundles.links.offsets()[router.uplinks(gpu)[0] as usize];
        let shift = if gpu == twin { 0 } else { first_port(gpu) - first_port(twin) };
        Start { gpu, ports: self.of_node[twin as usize], shift }
    }

    /// Adds each sender's weight, times `scale`, to the ports on the paths of its queue pairs.
    ///
    /// A batch of senders takes each hop together, so that none waits for the memory of another.
    pub fn walk(
        &self,
        router: &Router,
        hashing: Hashing,
        senders: &[(Start, f64)],
        scale: f64,
        loads: &mut [f64],
    ) {
        let far_member = &router.bundles.far_member[..];
        let scale = scale / f64::from(hashing.queue_pairs);
        for batch in senders.chunks(BATCH) {
            let most_ports = batch.iter().map(|(start, _)| start.ports.1).max().unwrap_or(0);
            for number in 0..most_ports * hashing.queue_pairs {
                let (nth, queue_pair) = (number % most_ports, number / most_ports);
                let mut walks = [(Draws(0), (0, 0), 0, 0.0); BATCH];
                for (walk, (start, weight)) in walks.iter_mut().zip(batch) {
                    let Some(port) = self.ports_at(start.ports).get(nth as usize) else { continue };
                    let draws = Draws::of(hashing.seed, [start.gpu, self.to], nth, queue_pair);
                    let (at, load) = ((port.first + start.shift) as usize, weight * port.share);
                    loads[at] += load * scale;
                    *walk = (draws, port.onward, far_member[at], load * scale);
                }
                let mut is_under_way = true;
                while std::mem::take(&mut is_under_way) {
                    for (draws, onward, member, load) in &mut walks[..batch.len()] {
                        if onward.1 > 0 {
                            let port = draws.pick(self.ports_at(*onward));
                            let at = (port.first + *member * port.stride) as usize;
                            loads[at] += *load;
                            (*onward, *member) = (port.onward, far_member[at]);
                            is_under_way |= onward.1 > 0;
                        }
                    }
                }
            }
        }
    }

    fn ports_at(&self, (first, count): (u32, u32)) -> &[Port] {
        &self.ports[first as usize..][..count as usize]
    }
}
