"""Builds a cluster from a survey, with servers or racks from the catalogue."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.columns import Ints, ints, sum_by_bin
from railsim._base.divisors import ceil_div, divisors
from railsim._base.errors import InputError
from railsim.fabric.cluster import Cluster
from railsim.fabric.faults import damaged
from railsim.fabric.graph import Fabric
from railsim.fabric.partition import GraphDescription, Partition
from railsim.fabric.survey.findings import findings_note
from railsim.fabric.survey.inspection import Inspection
from railsim.fabric.survey.inventory import Inventory
from railsim.fabric.survey.records import NicCable, Survey
from railsim.fabric.survey.repair import rewired
from railsim.fabric.topologies.domains import count_domain_links
from railsim.fabric.topologies.link_tables import NumberedNodes
from railsim.fabric.topologies.tables import refuse_too_many_links, with_domains
from railsim.fabric.topologies.tiers import components_by_rail, with_tiers
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS


class _GpuCable(NamedTuple):
    """A NIC's cable, with the number of the GPU that it serves."""

    gpu: int
    cable: NicCable


def surveyed_cluster(name: str, survey: Survey, like: Domain) -> Cluster:
    """Builds the cluster of a survey, as it is wired.

    Every link is first given the speed that it should have. Slow and missing links then become
    faults, so that they can be repaired.
    """
    inspection = Inspection(survey, like.host_size)
    racks = defaultdict(list)
    for host in survey.hosts:
        racks[host.domain].append(host.name)
    inventory, n_gpus = _inventory(inspection, list(racks.values()), like)
    size = min(like.size, n_gpus // len(racks))
    cables = _nic_cables(inspection, inventory, like.host_size)
    gpu_of_cable = ints([gpu for gpu, _ in cables])
    owners = np.unique(gpu_of_cable % size)
    _check_every_domain_has_nics(inventory, like, owners)
    nic_speeds = sum_by_bin(gpu_of_cable, np.array([cable.bandwidth for _, cable in cables]), 0)
    median_speed = float(np.quantile(nic_speeds[nic_speeds > 0], 0.5, method="higher"))
    domain = hardware.domain(like, size=size, nics=len(owners), nic_bandwidth=median_speed)
    refuse_too_many_links(
        2 * (len(cables) + len(survey.trunks)) + count_domain_links(domain, n_gpus)
    )
    fabric = _fabric(inspection, cables, domain, owners, list(racks))
    rails_meet = _check_rails_reach_all_hosts(rewired(fabric, inventory.findings), inventory, size)
    has_pxn = rails_meet and inspection.layout.has_rails and fabric.is_clos
    fabric = replace(fabric, pxn=np.full(n_gpus, has_pxn))
    notes = (*findings_note(inventory.findings), *survey.notes)
    if absent := len(inventory.absent_gpus):
        notes += (
            f"Some racks have fewer hosts than the largest. The {absent:,} GPUs that they lack "
            f"count as failed, which leaves {n_gpus - absent:,}.",
        )
    partition = Partition(name, domain, graph=GraphDescription(rails_meet), notes=notes)
    faults = inventory.faults()
    return Cluster(
        name, damaged(fabric, faults, True), (partition,), faults=(*faults,), inventory=inventory
    )


def _inventory(
    inspection: Inspection, racks: list[list[str]], like: Domain
) -> tuple[Inventory, int]:
    """Numbers the GPUs as if every rack had as many hosts as the largest.

    Returns:
        The inventory, and the number of GPUs including the absent ones.
    """
    per_host = like.host_size
    per_rack = max(map(len, racks)) * per_host
    if per_rack > max(like.size, per_host):
        raise InputError(
            f"The domain of {max(racks, key=len)[0]} has {per_rack // per_host:,} hosts of "
            f"{per_host} GPUs, but a {like.name} domain holds {like.size} GPUs. Give like= a "
            f"larger domain, such as rs.domain({like.name!r}, size={per_rack})."
        )
    if (n_gpus := len(racks) * per_rack) > MAX_GPUS:
        raise InputError(f"The fabric has {n_gpus:,} GPUs, and the limit is {MAX_GPUS:,}.")
    gpus = {}
    absent: list[int] = []
    for first, hosts in zip(range(0, n_gpus, per_rack), racks, strict=True):
        for place, host in enumerate(hosts):
            gpus[host] = range(first + place * per_host, first + (place + 1) * per_host)
        absent += range(first + len(hosts) * per_host, first + per_rack)
    survey = inspection.survey
    ports = inspection.ports
    # A host's NICs are spread evenly over its GPUs, and `slot // ports` is a slot's NIC.
    owners = (
        ceil_div(slot // ports * per_host * ports, survey.slots) for slot in range(survey.slots)
    )
    return Inventory(survey, inspection.findings, gpus, tuple(owners), tuple(absent)), n_gpus


def _nic_cables(inspection: Inspection, inventory: Inventory, host_size: int) -> list[_GpuCable]:
    """Pairs each NIC's cable with its GPU.

    The cables of absent hosts come last. Each absent host copies the cables of the host before it.
    """
    cables = [
        _GpuCable(inventory.gpus[cable.host][inventory.slot_owners[cable.slot]], cable)
        for cable in inspection.nics
    ]
    by_first_gpu = defaultdict(list)
    for gpu, cable in cables:
        by_first_gpu[gpu - gpu % host_size].append(cable)
    for first_gpu in inventory.absent_gpus[::host_size]:
        by_first_gpu[first_gpu] = by_first_gpu[first_gpu - host_size]
        cables += [
            _GpuCable(first_gpu + inventory.slot_owners[cable.slot], cable)
            for cable in by_first_gpu[first_gpu]
        ]
    return cables


def _check_every_domain_has_nics(inventory: Inventory, like: Domain, owners: Ints) -> None:
    """Refuses a host of several domains, such as bridged pairs, that share its NICs unevenly."""
    domains = like.host_size // like.size
    if domains > 1 and len(set(inventory.slot_owners)) != domains * len(owners):
        raise InputError(
            f"A host of {like.name} has {domains} domains, which cannot share its "
            f"{inventory.survey.slots} NICs evenly. Give like= a server that is one domain."
        )


def _fabric(
    inspection: Inspection,
    cables: list[_GpuCable],
    domain: Domain,
    owners: Ints,
    racks: list[str],
) -> Fabric:
    """Lists the survey's nodes and links, each link at the speed that it should have."""
    survey = inspection.survey
    n_gpus = ceil_div(max(gpu for gpu, _ in cables) + 1, domain.size) * domain.size
    node = {switch: n_gpus + place for place, switch in enumerate(survey.switches)}
    nic_rows = [(gpu, node[cable.switch], cable.bandwidth) for gpu, cable in cables]
    trunk_rows = [
        (node[trunk.switch], node[trunk.peer], trunk.bandwidth) for trunk in inspection.trunks
    ]
    # The absent hosts' cables go after the trunks, where they shift no row that `Inspection` uses.
    n_present = len(inspection.nics)
    rows = [*nic_rows[:n_present], *trunk_rows, *nic_rows[n_present:]]
    low, high, bandwidth = zip(*rows, strict=True)
    ends = np.column_stack([low, high])
    nodes = NumberedNodes(ends.ravel(), ends[:, ::-1].ravel(), n_gpus, tuple(node))
    links = pl.DataFrame({"bandwidth": np.repeat(bandwidth, 2)})
    links = links.with_columns(latency=domain.nic_latency, copper=False)
    rails = _rails_of_a_rack(inspection, cables, domain) if inspection.layout.has_rails else None
    fabric = with_domains(links, nodes, domain, owners, rails=rails)
    # With an uplink missing on every spine, no spine reaches all leaves, but it is still a Clos.
    fabric = with_tiers(fabric, fabric.is_outside, any_clos=inspection.graph.joins_all_by_climbing)
    names = list(fabric.node_names)
    if len(names) - nodes.n_nodes == len(racks):
        names[nodes.n_nodes :] = [f"domain of {rack}" for rack in racks]
    stated = ints([*survey.switches.values()])
    radix = np.where(stated > 0, stated, fabric.ports_used)
    return replace(fabric, radix=radix, given_names=tuple(names))


def _rails_of_a_rack(inspection: Inspection, cables: list[_GpuCable], domain: Domain) -> int | None:
    """Returns how many rails a rack is wired as, or None if each NIC has its own rail.

    The count is the smallest distance at which two GPUs of a rack are mostly on the same leaf.
    """
    if domain.nics < domain.size or domain.size <= domain.host_size:
        return None
    leaves = dict(
        sorted((gpu, cable.switch) for gpu, cable in cables if not cable.slot % inspection.ports)
    )
    by_rack = np.array([*leaves.values()]).reshape(-1, domain.size)
    steps = (step for step in divisors(domain.size) if domain.host_size <= step < domain.size)
    for step in steps:
        if (by_rack[:, step:] == by_rack[:, :-step]).mean() > 0.5:
            return step
    return None


def _check_rails_reach_all_hosts(repaired: Fabric, inventory: Inventory, size: int) -> bool:
    """Refuses hosts that no rail joins. Returns whether the network also joins the rails."""
    components = components_by_rail(repaired, size)
    if (cut_off := np.flatnonzero((components != components[0]).all(axis=1))).size:
        first, other = (
            next(host for host, gpus in inventory.gpus.items() if gpu in gpus)
            for gpu in (0, int(cut_off[0]) * size)
        )
        raise InputError(
            f"No switches join {first} to {other}, so they are not one cluster. Name the hosts of "
            "one fabric in hosts= (--hosts for railsim wiring)."
        )
    # One leaf that is cut off does not make the fabric rail-only, so a majority of NICs decides.
    return bool(
        2 * (components == np.bincount(components.ravel()).argmax()).sum() > components.size
    )
