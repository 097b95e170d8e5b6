"""Common causes of a slow run, each as the clusters on which to simulate it."""

from dataclasses import dataclass

import polars as pl

from railsim import hardware
from railsim.calibration.measurements import MeasuredRun, healthy_cluster
from railsim.fabric import Cluster, fat_tree
from railsim.hardware import Domain
from railsim.hardware.hosts import pcie_rate

# What a host reaches over sockets: NVIDIA/nccl issue 450 and pytorch/gloo issue 248.
TCP_BANDWIDTHS = (1e9, 6e9)
# Staged through host memory, one flow keeps 0.7 of its rate (openucx/ucx issue 6206). Assumed
# at worst: two NICs share a PCIe uplink as fast as one, and every byte crosses it twice.
STAGED_SHARES = (0.25, 0.7)
# Assumed: the same sharing of a PCIe 4 link. At best a GPU has the whole of its own link.
LEAST_PCIE_BANDWIDTH = 6e9
OVERSUBSCRIPTIONS = (2, 4)
ECMP_SEEDS = 3
_MAX_HASHED_RANKS = 128
_MAX_SPLITS = 6

# The causes that a log can state or deny.
TCP = "TCP instead of RDMA"
ONE_NIC = "one NIC a node in use"
FEW_NICS = "too few NICs in use"
NO_GPUDIRECT = "no GPUDirect"
NIC_DOWN = "a NIC down"
PCIE = "PCIe instead of the domain's links"
SHARED_PCIE = "GPUs that share PCIe links or talk through the CPUs"
SPLIT = "hosts in separate NVLink domains, at their NICs' rate"


@dataclass(frozen=True, eq=False)
class Cause:
    """A possible fault. Its clusters and seeds span its forms, from mild to severe."""

    name: str
    check: str
    clusters: tuple[Cluster, ...]
    routing: str | None = "spray"
    """None is that of the clusters' technology."""
    seeds: int = 1


def causes_of(domain: Domain, run: MeasuredRun) -> list[Cause]:
    """Those that could touch a run. A cause with distinct forms has an entry for each."""
    domains, hosts = run.count_domains(domain), run.count_hosts(domain)
    causes = [*_between_hosts(domain, domains, hosts), *_inside_a_host(domain, domains)]
    if domains == 1 or hosts == 1:
        return causes
    # So many flows even each other out.
    collide = run.op != "all_to_all" or run.ranks <= _MAX_HASHED_RANKS
    in_the_spine = [one for one in _in_the_spine(domain, domains) if collide or one.seeds == 1]
    return [*_at_the_nics(domain, domains), *in_the_spine, *causes]


def hosts_in(domain: Domain) -> int:
    return -(-domain.size // domain.host_size)


def few_nics(domain: Domain, domains: int, nics_a_host: int) -> Cause:
    nics = max(nics_a_host * domain.size // domain.host_size, 1)
    return Cause(
        ONE_NIC if nics_a_host == 1 else FEW_NICS,
        "Check NCCL_IB_HCA, and that the container sees every NIC. If the hosts are built so, "
        f"say --nics {nics}.",
        (_changed(domain, domains, nics=min(nics, domain.nics)),),
    )


def _changed(domain: Domain, domains: int, **changes: object) -> Cluster:
    return healthy_cluster(hardware.domain(domain, **changes), domains)


def _at_the_nics(domain: Domain, domains: int) -> list[Cause]:
    healthy, rate = healthy_cluster(domain, domains), domain.nic_bandwidth
    hosts = min(hosts_in(domain), domain.nics)
    # Not in the first domain: the root of a tree has NIC time to spare.
    nic = domain.size
    causes = [
        Cause(
            TCP,
            "With NCCL_DEBUG=INFO, the network should be IB, not Socket.",
            tuple(_changed(domain, domains, nics=hosts, nic_bandwidth=b) for b in TCP_BANDWIDTHS),
        ),
        few_nics(domain, domains, 1),
        Cause(
            NO_GPUDIRECT,
            "With NCCL_DEBUG=INFO, channels should say GDRDMA. Check nvidia-peermem and PCIe ACS.",
            tuple(_changed(domain, domains, nic_bandwidth=rate * s) for s in STAGED_SHARES),
        ),
        Cause(
            "a NIC at half speed",
            "Compare the ports' rates in ibstat, and their PCIe widths in lspci.",
            (healthy.degrade(nics={nic: 0.5}, recover=False),),
        ),
    ]
    if domain.nics > 1:
        down = healthy.fail(nics=[nic], recover=False)
        causes.append(Cause(NIC_DOWN, "Every port should be Active in ibstat.", (down,)))
    return causes


def _in_the_spine(domain: Domain, domains: int) -> list[Cause]:
    # Each domain has a leaf of its own, so that all its traffic climbs. Two would share a switch.
    apart = fat_tree(domain, gpus=max(domains, 3) * domain.size, radix=max(2 * domain.nics, 4))
    uplinks = apart.links.filter(pl.col("kind") == "spine")["link"]
    thinned = (apart.degrade(links=dict.fromkeys(uplinks, 1 / by)) for by in OVERSUBSCRIPTIONS)
    return [
        Cause(
            "an oversubscribed spine",
            "Nodes under one leaf would be fast, and the others slow on every run.",
            tuple(thinned),
        ),
        Cause(
            "ECMP collisions",
            "The rate would vary between runs, and rise with NCCL_IB_QPS_PER_CONNECTION.",
            (apart,),
            routing="ecmp",
            seeds=ECMP_SEEDS,
        ),
    ]


def _between_hosts(domain: Domain, domains: int, hosts: int) -> list[Cause]:
    """Hosts that should share a domain may be in other racks, or have their NVLink off."""
    usual = -(-hosts // domains)
    if hosts_in(domain) == 1:
        return []
    even = [hosts // count for count in range(domains + 1, hosts) if hosts % count == 0]
    shares = {1, *even[:_MAX_SPLITS], -(-hosts // (domains + 1))}
    causes = []
    for share in sorted((one for one in shares if one < usual), reverse=True):
        size, count = share * domain.host_size, -(-hosts // share)
        nics = max(domain.nics * size // domain.size, 1)
        check = (
            f"These would be {count} domains of {size} GPUs. Compare the hosts' CliqueId in "
            f"nvidia-smi -q. If they are in other racks, say --domain-size {size}."
        )
        causes.append(Cause(SPLIT, check, (_changed(domain, count, size=size, nics=nics),)))
    return causes


def _inside_a_host(domain: Domain, domains: int) -> list[Cause]:
    # The measured rate of PCIe is what is left after the library's own losses.
    whole = pcie_rate(domain.gpu) / domain.library.efficiency_inside
    has_only_pcie, is_bridged = domain.hb_bandwidth < 1.1 * whole, domain.size < domain.host_size
    causes = []
    if has_only_pcie or (is_bridged and domains > 1 and domain.meshed):
        link = "hb_bandwidth" if has_only_pcie else "nic_bandwidth"
        rates = (LEAST_PCIE_BANDWIDTH / 2, getattr(domain, link) * STAGED_SHARES[1])
        check = (
            "Many PCIe servers are built so, and then this is normal: nvidia-smi topo -m shows "
            "PHB, NODE or SYS. Otherwise check PCIe ACS and NCCL_P2P_DISABLE."
        )
        shared = (_changed(domain, domains, **{link: rate}) for rate in rates)
        causes.append(Cause(SHARED_PCIE, check, tuple(shared)))
    if has_only_pcie:
        return causes
    healthy = healthy_cluster(domain, domains)
    own = healthy.links.filter((pl.col("src") == "gpu0") & (pl.col("kind") == "domain"))["link"]
    over_pcie = (
        _changed(domain, domains, hb_bandwidth=bandwidth, meshed=False, switch_reduces=False)
        for bandwidth in (LEAST_PCIE_BANDWIDTH, whole)
    )
    return [
        *causes,
        Cause(
            PCIE, "Check NCCL_P2P_DISABLE, and the links in nvidia-smi topo -m.", tuple(over_pcie)
        ),
        Cause(
            "a GPU with half its links inside the domain",
            "Compare the GPUs in nvidia-smi nvlink --status.",
            (healthy.degrade(links=dict.fromkeys(own, 0.5)),),
        ),
    ]
