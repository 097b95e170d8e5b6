"""The common causes of a slow run. Each cause comes with faulty clusters that simulate it."""

from dataclasses import dataclass

import polars as pl

from railsim import hardware
from railsim._base.choices import RoutingName
from railsim._base.divisors import ceil_div
from railsim.calibration.measurements import MeasuredRun, healthy_cluster
from railsim.fabric import Cluster, fat_tree
from railsim.hardware import Domain
from railsim.hardware.hosts import pcie_rate

# The range of rates that a host reaches over sockets, from NVIDIA/nccl issue 450 and pytorch/gloo
# issue 248.
_TCP_BANDWIDTHS = (1e9, 6e9)
# A single flow that is staged through host memory keeps 0.7 of its rate (openucx/ucx issue 6206).
_BEST_STAGED_SHARE = 0.7
# We assume that at worst two NICs share a PCIe uplink that is only as fast as one NIC, and that
# every byte crosses the uplink twice.
_WORST_STAGED_SHARE = 0.25
# We assume that a PCIe 4 link is at worst shared in the same way. At best a GPU has a whole link.
_WORST_PCIE_BANDWIDTH = 6e9
_OVERSUBSCRIPTIONS = (2, 4)
_ECMP_SEEDS = 3
# A larger all-to-all has so many flows that hashing spreads them evenly.
_MAX_COLLIDING_RANKS = 128
_MAX_EVEN_SPLITS = 6

# These are the causes that a log can confirm or rule out.
TCP = "TCP instead of RDMA"
ONE_NIC = "one NIC a node in use"
FEW_NICS = "too few NICs in use"
NO_GPUDIRECT = "no GPUDirect"
NIC_DOWN = "a NIC down"
PCIE = "PCIe instead of the domain's links"
SHARED_PCIE = "GPUs that share PCIe links or talk through the CPUs"
SPLIT_DOMAIN = "hosts in separate NVLink domains, at their NICs' rate"


@dataclass(frozen=True, eq=False)
class Cause:
    """A fault that could make a run slow."""

    name: str
    check: str
    """Tells the user how to confirm the fault."""
    clusters: tuple[Cluster, ...]
    """Clusters that have the fault, in its mildest and its most severe form."""
    routing: RoutingName | None = "spray"
    """None stands for the routing of the clusters' technology."""
    seeds: int = 1
    """The number of hash seeds with which each cluster is simulated."""


def causes_of(domain: Domain, run: MeasuredRun) -> list[Cause]:
    """Lists the causes that could affect a run.

    A cause has several entries if its forms need different advice, as the splits of a rack do.
    """
    n_domains = run.count_domains(domain)
    n_hosts = run.count_hosts(domain)
    in_domains = [
        *_split_domain_causes(domain, n_domains, n_hosts),
        *_causes_inside_a_host(domain, n_domains),
    ]
    if n_domains == 1 or n_hosts == 1:
        return in_domains
    can_collide = run.op != "all_to_all" or run.ranks <= _MAX_COLLIDING_RANKS
    return [
        *_nic_causes(domain, n_domains),
        *_spine_causes(domain, n_domains, can_collide),
        *in_domains,
    ]


def few_nics_cause(domain: Domain, n_domains: int, nics_per_host: int) -> Cause:
    """Returns the cause in which NCCL uses only so many of each host's NICs."""
    nics = max(nics_per_host * domain.size // domain.host_size, 1)
    return Cause(
        ONE_NIC if nics_per_host == 1 else FEW_NICS,
        "Check NCCL_IB_HCA, and check that the container sees every NIC. If the hosts really have "
        f"no more NICs, pass --nics {nics}.",
        (_cluster_with(domain, n_domains, nics=min(nics, domain.nics)),),
    )


def _hosts_per_domain(domain: Domain) -> int:
    return ceil_div(domain.size, domain.host_size)


def _cluster_with(domain: Domain, n_domains: int, **changes: object) -> Cluster:
    """Builds a cluster with no failed parts, from the domain with some of its fields changed."""
    return healthy_cluster(hardware.domain(domain, **changes), n_domains)


def _nic_causes(domain: Domain, n_domains: int) -> list[Cause]:
    healthy = healthy_cluster(domain, n_domains)
    tcp_links = min(_hosts_per_domain(domain), domain.nics)
    over_tcp = tuple(
        _cluster_with(domain, n_domains, nics=tcp_links, nic_bandwidth=bandwidth)
        for bandwidth in _TCP_BANDWIDTHS
    )
    staged = tuple(
        _cluster_with(domain, n_domains, nic_bandwidth=domain.nic_bandwidth * share)
        for share in (_WORST_STAGED_SHARE, _BEST_STAGED_SHARE)
    )
    # The faulty NIC is in the second domain. The first domain holds the root of a tree, whose NICs
    # have time to spare and would hide the fault.
    faulty_nic = domain.size
    causes = [
        Cause(
            TCP, "Run with NCCL_DEBUG=INFO, and check that the network is IB, not Socket.", over_tcp
        ),
        few_nics_cause(domain, n_domains, nics_per_host=1),
        Cause(
            NO_GPUDIRECT,
            "Run with NCCL_DEBUG=INFO, and check that the channels say GDRDMA. If they do not, "
            "check nvidia-peermem and PCIe ACS.",
            staged,
        ),
        Cause(
            "a NIC at half speed",
            "Compare the ports' rates in ibstat, and their PCIe widths in lspci.",
            (healthy.degrade(nics={faulty_nic: 0.5}, recover=False),),
        ),
    ]
    if domain.nics > 1:
        nic_down = healthy.fail(nics=[faulty_nic], recover=False)
        causes.append(Cause(NIC_DOWN, "Check that every port is Active in ibstat.", (nic_down,)))
    return causes


def _spine_causes(domain: Domain, n_domains: int, can_collide: bool) -> list[Cause]:
    # Each domain gets a separate leaf, so that all traffic between domains crosses the spine. The
    # tree has at least three domains, because two would fit on a single switch.
    tree = fat_tree(domain, gpus=max(n_domains, 3) * domain.size, radix=max(2 * domain.nics, 4))
    uplinks = tree.links.filter(pl.col("kind") == "spine")["link"]
    oversubscribed = Cause(
        "an oversubscribed spine",
        "Check whether hosts under the same leaf are fast, and other hosts are slow on every run.",
        tuple(
            tree.degrade(links=dict.fromkeys(uplinks, 1 / ratio)) for ratio in _OVERSUBSCRIPTIONS
        ),
    )
    if not can_collide:
        return [oversubscribed]
    collisions = Cause(
        "ECMP collisions",
        "Check whether the rate varies between runs, and rises with NCCL_IB_QPS_PER_CONNECTION.",
        (tree,),
        routing="ecmp",
        seeds=_ECMP_SEEDS,
    )
    return [oversubscribed, collisions]


def _split_domain_causes(domain: Domain, n_domains: int, n_hosts: int) -> list[Cause]:
    """Lists the ways in which the run's hosts may be split among more domains than expected.

    Hosts that should share an NVLink domain may be in different racks, or have NVLink turned off.
    """
    if _hosts_per_domain(domain) == 1:
        return []
    # Each of these is a number of hosts in one domain.
    expected = ceil_div(n_hosts, n_domains)
    with_one_more_domain = ceil_div(n_hosts, n_domains + 1)
    even_splits = [
        n_hosts // count for count in range(n_domains + 1, n_hosts) if n_hosts % count == 0
    ]
    splits = {1, *even_splits[:_MAX_EVEN_SPLITS], with_one_more_domain}
    causes = []
    for hosts_together in sorted((split for split in splits if split < expected), reverse=True):
        size = hosts_together * domain.host_size
        count = ceil_div(n_hosts, hosts_together)
        nics = max(domain.nics * size // domain.size, 1)
        check = (
            f"The hosts would form {count} domains of {size} GPUs. Compare their CliqueId in "
            f"nvidia-smi -q. If they really are in different racks, pass --domain-size {size}."
        )
        cluster = _cluster_with(domain, count, size=size, nics=nics)
        causes.append(Cause(SPLIT_DOMAIN, check, (cluster,)))
    return causes


def _causes_inside_a_host(domain: Domain, n_domains: int) -> list[Cause]:
    # `pcie_rate` is a measured rate, so it already includes the library's losses. Dividing by the
    # library's efficiency keeps the simulation from counting them twice.
    pcie_bandwidth = pcie_rate(domain.gpu) / domain.library.efficiency_inside
    if domain.hb_bandwidth < 1.1 * pcie_bandwidth:
        # The server has no faster link than PCIe.
        return [_shared_pcie_cause(domain, n_domains, "hb_bandwidth")]
    causes = []
    has_bridged_pairs = domain.size < domain.host_size and domain.meshed
    if has_bridged_pairs and n_domains > 1:
        # A bridged pair is a domain, and a GPU's PCIe link counts as its NIC.
        causes.append(_shared_pcie_cause(domain, n_domains, "nic_bandwidth"))
    over_pcie = tuple(
        _cluster_with(domain, n_domains, hb_bandwidth=bandwidth, meshed=False, switch_reduces=False)
        for bandwidth in (_WORST_PCIE_BANDWIDTH, pcie_bandwidth)
    )
    healthy = healthy_cluster(domain, n_domains)
    links_of_one_gpu = healthy.links.filter(src="gpu0", kind="domain")["link"]
    return [
        *causes,
        Cause(PCIE, "Check NCCL_P2P_DISABLE, and the links in nvidia-smi topo -m.", over_pcie),
        Cause(
            "a GPU with half its links inside the domain",
            "Compare the GPUs in nvidia-smi nvlink --status.",
            (healthy.degrade(links=dict.fromkeys(links_of_one_gpu, 0.5)),),
        ),
    ]


def _shared_pcie_cause(domain: Domain, n_domains: int, pcie_field: str) -> Cause:
    """`pcie_field` names the field of the domain that holds the bandwidth of a GPU's PCIe link."""
    bandwidths = (_WORST_PCIE_BANDWIDTH / 2, getattr(domain, pcie_field) * _BEST_STAGED_SHARE)
    return Cause(
        SHARED_PCIE,
        "If nvidia-smi topo -m shows PHB, NODE or SYS, the server is built that way, as many PCIe "
        "servers are, and the rate is normal. Otherwise check PCIe ACS and NCCL_P2P_DISABLE.",
        tuple(_cluster_with(domain, n_domains, **{pcie_field: rate}) for rate in bandwidths),
    )
