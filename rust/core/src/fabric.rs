//! One table of nodes and one of directed links. GPUs are the first nodes, domain by domain.

pub type NodeId = u32;
pub type LinkId = u32;

/// Which routes may use a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zone {
    Inside,
    Network,
    /// As `Network`, but only between the partitions of a mixed cluster.
    Border,
    /// Between a GPU and its host, for traffic that is staged there on its way to another partition.
    Host,
}

/// Which GPUs of a domain may forward for another: between rails, or around a dead link of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relay {
    Domain,
    /// Any GPU of the domain that belongs to the same job.
    Job,
    /// A GPU on the same host that is in the same communicator.
    Nccl,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub domain: u32,
    pub host: u32,
    pub partition: u32,
    /// How many rails its domain is wired as. So many GPUs in a row make a tray, with one on each.
    pub rails: u32,
    /// The GPU whose NIC this one uses.
    pub gateway: NodeId,
    /// The GPU whose NIC it uses to reach another partition.
    pub border_gateway: NodeId,
    /// Whether it relays onto the receiver's rail even where a spine joins the rails (NCCL's PXN).
    pub pxn: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub src: NodeId,
    pub dst: NodeId,
    pub nominal: f64,
    /// Zero once it has failed.
    pub bandwidth: f64,
    pub latency: f64,
    pub zone: Zone,
    pub kind: u32,
}

#[derive(Clone, Debug)]
pub struct Fabric {
    pub gpus: Vec<Gpu>,
    /// Per node: 0 inside a domain, 1 for leaves, and so on up.
    pub tier: Vec<u32>,
    pub links: Vec<Link>,
    pub relay: Relay,
    /// Whether traffic follows what is left of a slowed part, or only avoids dead ones.
    pub recover: bool,
    /// Whether a switch sprays by the speeds of its own ports alone. If not, the senders get
    /// feedback from the whole path. Dead links are known everywhere either way.
    pub adapts_locally: bool,
}

impl Fabric {
    /// Whether a link of the network joins two nodes of one tier, as in a dragonfly or a torus.
    pub fn is_sideways(&self, link: &Link) -> bool {
        link.zone == Zone::Network && self.tier[link.src as usize] == self.tier[link.dst as usize]
    }

    /// The bandwidth that spraying believes a link has.
    pub fn weight(&self, link: &Link) -> f64 {
        if self.recover || link.bandwidth == 0.0 { link.bandwidth } else { link.nominal }
    }
}
