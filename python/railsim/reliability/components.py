"""Lists the kinds of part in a cluster's network, and measures what losing a part does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from railsim._base.columns import Ints, ints
from railsim._base.errors import NoRouteError
from railsim.fabric import Cluster, Zone
from railsim.fabric.graph import tier_name
from railsim.training import Step, train_step

_ARGUMENT_OF_FAIL = {"nic": "nics", "link": "links", "switch": "switches"}


@dataclass(frozen=True, eq=False)
class Component:
    """One kind of part in a network, such as its leaf switches or its spine cables."""

    name: str
    category: Literal["nic", "link", "switch"]
    """The row of `data/failures.csv` that has its failure rate."""
    numbers: Ints
    """Every part of this kind, numbered as `Cluster.fail` takes them."""
    example: int
    """The part that is failed to stand for them all."""
    breaks_connections: bool
    """Whether a failure cuts a GPU's only way into the network, so that no switch can reroute."""

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def example_fault(self) -> dict[str, Any]:
        """The arguments of `Cluster.fail` that fail the example."""
        return {_ARGUMENT_OF_FAIL[self.category]: [self.example]}


def network_components(cluster: Cluster, near_gpu: int = 0) -> Iterator[Component]:
    """Yields each kind of part. In a Clos, the examples lie on a path upwards from `near_gpu`."""
    fabric = cluster.fabric
    is_live = (fabric.bandwidth > 0) & (fabric.zone != Zone.HOST)
    if not fabric.is_clos:
        yield from _graph_components(cluster, np.flatnonzero(is_live))
        return
    is_uplink = is_live & fabric.climbs
    nics = np.unique(fabric.src[is_uplink & (fabric.src < fabric.n_gpus)])
    if not len(nics):
        return
    node = int(nics[np.abs(nics - fabric.gateway[near_gpu]).argmin()])
    yield Component("NIC", "nic", nics, node, breaks_connections=True)
    while (uplinks := np.flatnonzero(is_uplink & (fabric.src == node))).size:
        link = int(uplinks[0])
        node_above = int(fabric.dst[link])
        is_only_port_of_nic = node < fabric.n_gpus and len(uplinks) == 1
        cables = np.flatnonzero(is_uplink & (fabric.kind == fabric.kind[link]))
        link_kind = fabric.kind_names[int(fabric.kind[link])].replace("nic", "NIC")
        yield Component(f"{link_kind} cable", "link", cables, link, is_only_port_of_nic)
        if (switch := int(fabric.switch_of[node_above])) >= 0:
            tier = int(fabric.tier[node_above])
            switches = np.flatnonzero(cluster.switches["tier"] == tier)
            switch_kind = link_kind if fabric.zone[link] == Zone.BORDER else tier_name(tier)
            name = f"{switch_kind} switch"
            yield Component(name, "switch", switches, switch, is_only_port_of_nic)
        node = node_above


def _graph_components(cluster: Cluster, live_links: Ints) -> Iterator[Component]:
    """Yields each kind of link, and the switches, of a network that is not a Clos."""
    fabric = cluster.fabric
    # A cable is two links, one in each direction, and is counted once.
    cables = live_links[fabric.reverse[live_links] >= live_links]
    # Only the links between domains count, except in a plain graph, which is a single domain.
    if fabric.is_outside.any():
        cables = cables[fabric.is_outside[cables]]
    for kind in np.unique(fabric.kind[cables]):
        of_kind = cables[fabric.kind[cables] == kind]
        name = f"{fabric.kind_names[kind].replace('nic', 'NIC')} link"
        yield Component(name, "link", of_kind, int(of_kind[0]), breaks_connections=True)
    if n_switches := len(fabric.radix):
        yield Component("switch", "switch", np.arange(n_switches), 0, breaks_connections=True)


def step_slowdown(damaged: Cluster, healthy_step: Step) -> float | None:
    """Returns a step's time on a damaged cluster, divided by its healthy time on the same GPUs.

    It returns None if the damage cuts some of those GPUs off.
    """
    try:
        step = train_step(damaged, healthy_step.model, healthy_step.plan, gpus=healthy_step.gpus)
    except NoRouteError:
        return None
    return step.time / healthy_step.time


def count_domains_hit(healthy: Cluster, damaged: Cluster) -> int:
    """Counts the domains in which a GPU lost a link, but returns at least 1."""
    fabric = damaged.fabric
    nodes_hit = fabric.src[fabric.bandwidth < healthy.fabric.bandwidth]
    gpus_hit = ints(nodes_hit[nodes_hit < fabric.n_gpus])
    return max(len(np.unique(fabric.domain_of[gpus_hit])), 1)
