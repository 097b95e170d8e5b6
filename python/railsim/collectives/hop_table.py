"""The hops between ranks that an algorithm for any graph chooses among, and what each loads."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, ints
from railsim.engine.lowering import lower
from railsim.engine.settings import Settings
from railsim.fabric import Cluster, Fabric
from railsim.schedules.traffic import Flows, Hops

# All pairs of up to 128 ranks on switches, and a sample of those of more.
_HOPS_BY_SWITCHES = 16_384
_FEWEST_STRIDES = 8
_NEAREST_IN_A_DOMAIN = 8
# The bytes a second of a DGX H100, inside its domain and through a NIC.
_STANDARD_INSIDE, _STANDARD_NIC = 450e9, 50e9


class HopTable(NamedTuple):
    ranks: int
    src: Ints
    dst: Ints
    leaves_a_domain: Bools
    links: Ragged
    """Of each hop, as the router sprays it."""
    seconds: Floats
    """For which a byte keeps each of those links busy."""
    slowest: Ints
    """The hop with the most latency inside a domain, and that with the most across."""


class HopTables:
    """The hops between some ranks. They are the same pairs whatever the speeds and the faults.

    With `keeps_rails`, only GPUs of one rail are paired across domains.
    """

    def __init__(self, cluster: Cluster, gpus: Ints, *, keeps_rails: bool) -> None:
        self._cluster, self._gpus, self._keeps_rails = cluster, gpus, keeps_rails

    @property
    def have_latency(self) -> bool:
        return self._cluster.has_overheads or bool(self._cluster.fabric.latency.any())

    def as_they_are(self) -> HopTable:
        return self._routed_on(self._cluster.fabric)

    def before_faults(self) -> HopTable | None:
        """None if there is no fault."""
        fabric = self._cluster.fabric
        return self._routed_on(fabric.as_built) if fabric.is_damaged else None

    def at_standard_speeds(self) -> HopTable:
        """On the same wiring, with no faults, and with speeds that depend on the wiring alone."""
        fabric, speeds = self._cluster.fabric, self._standard_speeds
        return self._routed_on(replace(fabric.as_built, nominal=speeds, bandwidth=speeds))

    @property
    def are_at_standard_speeds(self) -> bool:
        """Whether the links' speeds are the standard ones, times a power of two.

        Any other factor would round the figures differently, and so break ties in another way.
        """
        factors = self._cluster.fabric.bandwidth / self._standard_speeds
        return bool((factors == factors[0]).all()) and math.frexp(factors[0])[0] == 0.5

    @cached_property
    def _standard_speeds(self) -> Floats:
        """Per link. A GPU's links into its domain share one speed, as do its links to switches."""
        fabric = self._cluster.fabric
        if self._cluster.is_plain_graph:
            return np.full(len(fabric.src), _STANDARD_NIC)
        is_outside, own = fabric.is_outside, fabric.src == 0
        inside = int((own & ~is_outside).sum())
        to_switches = int((own & is_outside & (fabric.dst >= fabric.n_gpus)).sum())
        nic, domain = _STANDARD_NIC / max(to_switches, 1), _STANDARD_INSIDE / max(inside, 1)
        return np.where(is_outside, nic, domain)

    def _routed_on(self, fabric: Fabric) -> HopTable:
        gpus, domain = self._gpus, fabric.domain_of[self._gpus]
        src, dst = _pairs(fabric, gpus)
        if self._keeps_rails:
            rail = fabric.wired_rail[gpus]
            kept = (domain[src] == domain[dst]) | (rail[src] == rail[dst])
            src, dst = src[kept], dst[kept]
        ones = np.ones(len(src))
        flows = Flows(ones, Hops(np.arange(len(src)), src, dst, ones), apart=True).onto(gpus)
        settings = Settings(routing="spray", fold=False)
        routes = lower(replace(self._cluster, fabric=fabric), [flows], settings)
        src, dst = src[routes.pattern], dst[routes.pattern]
        latencies = (routes.latency_inside, routes.latency_across)
        return HopTable(
            ranks=len(gpus),
            src=src,
            dst=dst,
            leaves_a_domain=domain[src] != domain[dst],
            links=routes.classes,
            seconds=routes.coefficient / routes.capacity[routes.classes.values],
            slowest=ints([np.nanargmax(one) for one in latencies if not np.isnan(one).all()]),
        )


def _pairs(fabric: Fabric, gpus: Ints) -> tuple[Ints, Ints]:
    """Both ways between ranks that are cabled together, near in a domain, or some stride apart."""
    count = len(gpus)
    rank_of = np.full(fabric.n_gpus, -1)
    rank_of[gpus] = np.arange(count)
    cabled = rank_of[[fabric.src[fabric.direct_links], fabric.dst[fabric.direct_links]]]
    pairs = [cabled[:, cabled.min(axis=0, initial=0) >= 0], _apart(count, _strides(fabric, gpus))]
    if fabric.is_outside.any():
        near = _apart(count, np.arange(1, _NEAREST_IN_A_DOMAIN))
        pairs.append(near[:, np.equal(*fabric.domain_of[gpus[near]])])
    src, dst = np.hstack(pairs)
    src, dst = np.divmod(np.unique([src * count + dst, dst * count + src]), count)
    return src[src != dst], dst[src != dst]


def _strides(fabric: Fabric, gpus: Ints) -> Ints:
    """A stride of one joins any ranks. Through switches far ranks are as good as near ones."""
    count = len(gpus)
    if not len(fabric.radix):
        return ints([] if _cables_join(fabric, gpus) else [1])
    wanted = max(_HOPS_BY_SWITCHES // (2 * count), _FEWEST_STRIDES)
    if count // 2 <= wanted:
        return np.arange(1, count // 2 + 1)
    # Networks are mostly built in powers of two. The other strides are drawn, to reach the rest.
    powers = 2 ** np.arange(int(np.log2(count)))
    return np.append(powers, np.random.default_rng(0).integers(1, count // 2, wanted))


def _cables_join(fabric: Fabric, gpus: Ints) -> bool:
    """Whether two-way cables, as they were built, join these GPUs without passing any other."""
    is_open = np.arange(fabric.n_nodes) >= fabric.n_gpus
    is_open[gpus] = True
    is_two_way = fabric.reverse != np.arange(len(fabric.src))
    parts = fabric.router.components(is_open[fabric.src] & is_open[fabric.dst] & is_two_way)
    return not np.ptp(parts[gpus])


def _apart(count: int, strides: Ints) -> Ints:
    rank = np.tile(np.arange(count), len(strides))
    return np.array([rank, (rank + np.repeat(strides, count)) % count])
