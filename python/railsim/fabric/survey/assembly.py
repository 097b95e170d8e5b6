"""Makes the cluster of a survey, around servers from the catalogue."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.columns import Ints, ints, sum_by_bin
from railsim._base.divisors import divisors
from railsim._base.errors import InputError
from railsim.fabric.cluster import Cluster
from railsim.fabric.faults import damaged
from railsim.fabric.graph import Fabric
from railsim.fabric.partition import Graph, Partition
from railsim.fabric.survey.findings import findings_note
from railsim.fabric.survey.inspection import Inspection
from railsim.fabric.survey.inventory import Inventory
from railsim.fabric.survey.records import NicCable, Survey
from railsim.fabric.survey.repair import rewired
from railsim.fabric.topologies.domains import count_domain_links
from railsim.fabric.topologies.link_tables import Nodes
from railsim.fabric.topologies.tables import refuse_too_many_links, with_domains
from railsim.fabric.topologies.tiers import islands_by_rail, with_tiers
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS


def surveyed_cluster(name: str, survey: Survey, like: Domain) -> Cluster:
    """The fabric as it is wired. Slow and missing links are faults, on links as they should be."""
    inspection = Inspection(survey, like.host_size)
    racks = defaultdict(list)
    for host in survey.hosts:
        racks[host.domain].append(host.name)
    inventory, n_gpus = _inventory(inspection, list(racks.values()), like)
    size = min(like.size, n_gpus // len(racks))
    cables = _nic_cables(inspection, inventory, like.host_size)
    owners = np.unique(ints([gpu for gpu, _ in cables]) % size)
    _check_every_domain_has_nics(inventory, like, owners)
    sent = sum_by_bin(
        ints([gpu for gpu, _ in cables]), np.array([c.bandwidth for _, c in cables]), 0
    )
    speed = float(np.quantile(sent[sent > 0], 0.5, method="higher"))
    domain = hardware.domain(like, size=size, nics=len(owners), nic_bandwidth=speed)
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
    partition = Partition(name, domain, graph=Graph(rails_meet), notes=notes)
    faults = inventory.faults()
    return Cluster(
        name, damaged(fabric, faults, True), (partition,), faults=(*faults,), inventory=inventory
    )


def _inventory(
    inspection: Inspection, racks: list[list[str]], like: Domain
) -> tuple[Inventory, int]:
    """Numbers and counts the GPUs, as if every rack had as many hosts as the largest."""
    per_host, per_rack = like.host_size, max(map(len, racks)) * like.host_size
    if per_rack > max(like.size, per_host):
        raise InputError(
            f"The domain of {max(racks, key=len)[0]} has {per_rack // per_host:,} hosts of "
            f"{per_host} GPUs, and one of {like.name} holds {like.size} GPUs. Give like= a larger "
            f"domain, such as rs.domain({like.name!r}, size={per_rack})."
        )
    if (n_gpus := len(racks) * per_rack) > MAX_GPUS:
        raise InputError(f"That is {n_gpus:,} GPUs, and the limit is {MAX_GPUS:,}.")
    gpus, absent = {}, list[int]()
    for first, hosts in zip(range(0, n_gpus, per_rack), racks, strict=True):
        for place, host in enumerate(hosts):
            gpus[host] = range(first + place * per_host, first + (place + 1) * per_host)
        absent += range(first + len(hosts) * per_host, first + per_rack)
    survey, ports = inspection.survey, inspection.ports
    owners = (
        -(-(slot // ports) * per_host * ports // survey.slots) for slot in range(survey.slots)
    )
    return Inventory(survey, inspection.findings, gpus, tuple(owners), tuple(absent)), n_gpus


def _nic_cables(
    inspection: Inspection, inventory: Inventory, host_size: int
) -> list[tuple[int, NicCable]]:
    """Each cable with its GPU. An absent host's come last, and copy those of the host before it."""
    cables = [
        (inventory.gpus[one.host][inventory.slot_owners[one.slot]], one) for one in inspection.nics
    ]
    by_first_gpu = defaultdict(list)
    for gpu, cable in cables:
        by_first_gpu[gpu - gpu % host_size].append(cable)
    for first in inventory.absent_gpus[::host_size]:
        by_first_gpu[first] = by_first_gpu[first - host_size]
        cables += [(first + inventory.slot_owners[one.slot], one) for one in by_first_gpu[first]]
    return cables


def _check_every_domain_has_nics(inventory: Inventory, like: Domain, owners: Ints) -> None:
    """Only a host of several domains, such as bridged pairs, can fail this."""
    domains = like.host_size // like.size
    if domains > 1 and len(set(inventory.slot_owners)) != domains * len(owners):
        raise InputError(
            f"A host of {like.name} has {domains} domains, which cannot share its "
            f"{inventory.survey.slots} NICs evenly. Give like= a server that is one domain."
        )


def _fabric(
    inspection: Inspection,
    cables: list[tuple[int, NicCable]],
    domain: Domain,
    owners: Ints,
    racks: list[str],
) -> Fabric:
    survey, trunks = inspection.survey, inspection.trunks
    n_gpus = -(-(max(gpu for gpu, _ in cables) + 1) // domain.size) * domain.size
    node = {switch: n_gpus + place for place, switch in enumerate(survey.switches)}
    rows = [(gpu, node[one.switch], one.bandwidth) for gpu, one in cables]
    own = len(inspection.nics)
    rows[own:own] = [(node[one.switch], node[one.peer], one.bandwidth) for one in trunks]
    low, high, bandwidth = zip(*rows, strict=True)
    ends = np.column_stack([low, high])
    nodes = Nodes(ends.ravel(), ends[:, ::-1].ravel(), n_gpus, tuple(node))
    links = pl.DataFrame({"bandwidth": np.repeat(bandwidth, 2)})
    links = links.with_columns(latency=domain.nic_latency, copper=False)
    rails = _rails_of_a_rack(inspection, cables, domain) if inspection.layout.has_rails else None
    fabric = with_domains(links, nodes, domain, owners, {"rails": rails, "relay": None})
    # With an uplink missing on every spine, no spine reaches all leaves, but it is still a Clos.
    fabric = with_tiers(fabric, fabric.is_outside, any_clos=inspection.graph.joins_all_by_climbing)
    names = list(fabric.node_names)
    if len(names) - nodes.n_nodes == len(racks):
        names[nodes.n_nodes :] = [f"domain of {rack}" for rack in racks]
    stated = ints([*survey.switches.values()])
    radix = np.where(stated > 0, stated, fabric.ports_used)
    return replace(fabric, radix=radix, given_names=tuple(names))


def _rails_of_a_rack(
    inspection: Inspection, cables: list[tuple[int, NicCable]], domain: Domain
) -> int | None:
    """The least step between GPUs of a rack that are mostly on the same leaf, if there is one."""
    if domain.nics < domain.size or domain.size <= domain.host_size:
        return None
    leaves = dict(
        sorted((gpu, one.switch) for gpu, one in cables if not one.slot % inspection.ports)
    )
    by_rack = np.array([*leaves.values()]).reshape(-1, domain.size)
    steps = (step for step in divisors(domain.size) if domain.host_size <= step < domain.size)
    return next((n for n in steps if (by_rack[:, n:] == by_rack[:, :-n]).mean() > 0.5), None)


def _check_rails_reach_all_hosts(repaired: Fabric, inventory: Inventory, size: int) -> bool:
    """Refuses hosts that no rail joins. Returns whether the network also joins the rails."""
    islands = islands_by_rail(repaired, size)
    if (apart := np.flatnonzero((islands != islands[0]).all(axis=1))).size:
        first, other = (
            next(host for host, gpus in inventory.gpus.items() if gpu in gpus)
            for gpu in (0, int(apart[0]) * size)
        )
        raise InputError(
            f"No switches join {first} to {other}, so they are not one cluster. Name the hosts of "
            "one fabric in hosts= (--hosts for railsim wiring)."
        )
    # A leaf that is cut off does not make the fabric rail-only.
    return bool(2 * (islands == np.bincount(islands.ravel()).argmax()).sum() > islands.size)
