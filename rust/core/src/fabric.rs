//! A cluster as a table of nodes and a table of directed links.
//!
//! GPUs are the first nodes, numbered domain by domain. The other nodes are switches and hosts.

pub type NodeId = u32;
pub type LinkId = u32;

/// The part of the fabric that a link belongs to, which decides the routes that may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Zone {
    /// Inside a domain: NVLink or its like.
    Inside,
    /// The packet network between domains.
    Network,
    /// The part of the network that only routes between the partitions of a mixed cluster may use.
    Border,
    /// Between a GPU and its host, for traffic that is staged there on its way to another
    /// partition.
    Host,
}

/// Which GPUs of a domain may forward for another: between rails, or around a dead link of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relay {
    /// Any GPU of the domain.
    Domain,
    /// Any GPU of the domain that belongs to the same job.
    Job,
    /// A GPU on the same host that is in the same communicator.
    Nccl,
    /// No GPU forwards for another.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub domain: u32,
    pub host: u32,
    /// The vendor's part of a mixed cluster that the GPU is in. It is 0 in any other cluster.
    pub partition: u32,
    /// The number of rails that its domain is wired to. That many consecutive GPUs form a *tray*,
    /// which has one GPU on each rail.
    pub rails: u32,
    /// The GPU whose NIC this GPU uses. That is the GPU itself unless NICs are shared.
    pub gateway: NodeId,
    /// The GPU whose NIC this GPU uses to reach another partition.
    pub border_gateway: NodeId,
    /// Whether it relays onto the receiver's rail even where a spine joins the rails (NCCL's PXN).
    pub pxn: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub src: NodeId,
    pub dst: NodeId,
    /// The bandwidth when healthy, in bytes per second.
    pub nominal: f64,
    /// The present bandwidth, which is zero if the link has failed.
    pub bandwidth: f64,
    pub latency: f64,
    pub zone: Zone,
    /// An index into the names of link kinds that Python keeps.
    pub kind: u32,
}

#[derive(Clone, Debug)]
pub struct Fabric {
    pub gpus: Vec<Gpu>,
    /// By node: 0 inside a domain, 1 for leaf switches, and so on up.
    pub tier: Vec<u32>,
    pub links: Vec<Link>,
    pub relay: Relay,
    /// Whether traffic is rebalanced by the bandwidth that a slowed part has left. If not, traffic
    /// only avoids dead parts.
    pub recover: bool,
    /// Whether a switch sprays by the speeds of its own ports alone. If not, the senders get
    /// feedback from the whole path. Dead links are known everywhere in either case.
    pub adapts_locally: bool,
}

impl Fabric {
    /// Whether a link of the network joins two nodes of one tier, as in a dragonfly or a torus.
    pub fn is_sideways(&self, link: &Link) -> bool {
        link.zone == Zone::Network && self.tier[link.src as usize] == self.tier[link.dst as usize]
    }

    /// Returns the bandwidth that routing assumes a link has when it splits traffic.
    pub fn weight(&self, link: &Link) -> f64 {
        if self.recover || link.bandwidth == 0.0 { link.bandwidth } else { link.nominal }
    }
}
