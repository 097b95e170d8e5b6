"""Lists the hops between ranks that spanning trees may use, and the links that each hop loads."""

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

# This many hops cover all pairs of up to 128 ranks. Among more ranks, the pairs are sampled.
_MAX_SWITCHED_HOPS = 16_384
_MIN_STRIDES = 8
# Within a domain, ranks that are less than this far apart are always paired.
_NEAR_IN_A_DOMAIN = 8
# The bytes per second of a DGX H100, inside its domain and through a NIC.
_STANDARD_INSIDE = 450e9
_STANDARD_NIC = 50e9


class HopTable(NamedTuple):
    """A table of hops from rank `src` to rank `dst`. The Rust packer reads the fields by name."""

    ranks: int
    """How many ranks there are."""
    src: Ints
    dst: Ints
    leaves_a_domain: Bools
    links: Ragged
    """The links over which the router sprays each hop."""
    seconds: Floats
    """For each of `links.values`, how long one byte of the hop keeps that link busy."""
    slowest: Ints
    """The hop with the most latency inside a domain, and the hop with the most between domains."""


class HopTables:
    """Routes the hops between some ranks, on the real fabric and on variants of it.

    The pairs of ranks are the same whatever the speeds and the faults. With `keeps_rails`, GPUs of
    different domains are paired only if they are on the same rail.
    """

    def __init__(self, cluster: Cluster, gpus: Ints, *, keeps_rails: bool) -> None:
        self._cluster = cluster
        self._gpus = gpus
        self._keeps_rails = keeps_rails

    @property
    def have_latency(self) -> bool:
        return self._cluster.has_overheads or bool(self._cluster.fabric.latency.any())

    def on_real_fabric(self) -> HopTable:
        return self._routed_on(self._cluster.fabric)

    def before_faults(self) -> HopTable | None:
        """Returns the hops on the undamaged fabric, or None if the fabric has no fault."""
        fabric = self._cluster.fabric
        return self._routed_on(fabric.as_built) if fabric.is_damaged else None

    def at_standard_speeds(self) -> HopTable:
        """Returns the hops on the undamaged fabric, with speeds that depend on its wiring alone."""
        speeds = self._standard_speeds
        fabric = replace(self._cluster.fabric.as_built, nominal=speeds, bandwidth=speeds)
        return self._routed_on(fabric)

    @property
    def are_at_standard_speeds(self) -> bool:
        """Whether the links' speeds are the standard speeds times one power of two.

        Any other factor would round the loads differently, and so break ties in another way.
        """
        factors = self._cluster.fabric.bandwidth / self._standard_speeds
        mantissa, _ = math.frexp(factors[0])
        return bool((factors == factors[0]).all()) and mantissa == 0.5

    @cached_property
    def _standard_speeds(self) -> Floats:
        """The standard bandwidth of each link.

        A GPU's links into its domain share `_STANDARD_INSIDE`, and its links to the network's
        switches share `_STANDARD_NIC`.
        """
        fabric = self._cluster.fabric
        if self._cluster.is_plain_graph:
            return np.full(len(fabric.src), _STANDARD_NIC)
        leaves_first_gpu = fabric.src == 0
        n_inside = int((leaves_first_gpu & ~fabric.is_outside).sum())
        n_uplinks = int(
            (leaves_first_gpu & fabric.is_outside & (fabric.dst >= fabric.n_gpus)).sum()
        )
        outside = _STANDARD_NIC / max(n_uplinks, 1)
        inside = _STANDARD_INSIDE / max(n_inside, 1)
        return np.where(fabric.is_outside, outside, inside)

    def _routed_on(self, fabric: Fabric) -> HopTable:
        gpus = self._gpus
        domain = fabric.domain_of[gpus]
        src, dst = _paired_ranks(fabric, gpus)
        if self._keeps_rails:
            rail = fabric.wired_rail[gpus]
            kept = (domain[src] == domain[dst]) | (rail[src] == rail[dst])
            src, dst = src[kept], dst[kept]
        ones = np.ones(len(src))
        one_hop_each = Hops(np.arange(len(src)), src, dst, ones)
        flows = Flows(ones, one_hop_each, separate_patterns=True).onto(gpus)
        settings = Settings(routing="spray", fold=False)
        routes = lower(replace(self._cluster, fabric=fabric), [flows], settings)
        src, dst = src[routes.pattern], dst[routes.pattern]
        slowest = [
            np.nanargmax(latency)
            for latency in (routes.latency_inside, routes.latency_across)
            if not np.isnan(latency).all()
        ]
        return HopTable(
            ranks=len(gpus),
            src=src,
            dst=dst,
            leaves_a_domain=domain[src] != domain[dst],
            links=routes.classes,
            seconds=routes.coefficient / routes.capacity[routes.classes.values],
            slowest=ints(slowest),
        )


def _paired_ranks(fabric: Fabric, gpus: Ints) -> tuple[Ints, Ints]:
    """Pairs the ranks that are cabled together, one of `_strides` apart, or near in a domain.

    Returns:
        The senders and the receivers. Each pair appears in both directions.
    """
    n_ranks = len(gpus)
    rank_of = np.full(fabric.n_gpus, -1)
    rank_of[gpus] = np.arange(n_ranks)
    src = rank_of[fabric.src[fabric.direct_links]]
    dst = rank_of[fabric.dst[fabric.direct_links]]
    are_ranks = (src >= 0) & (dst >= 0)
    pairs = [(src[are_ranks], dst[are_ranks]), _pairs_at_strides(n_ranks, _strides(fabric, gpus))]
    if fabric.is_outside.any():
        src, dst = _pairs_at_strides(n_ranks, np.arange(1, _NEAR_IN_A_DOMAIN))
        share_a_domain = fabric.domain_of[gpus[src]] == fabric.domain_of[gpus[dst]]
        pairs.append((src[share_a_domain], dst[share_a_domain]))
    src, dst = np.hstack(pairs)
    src, dst = np.divmod(np.unique([src * n_ranks + dst, dst * n_ranks + src]), n_ranks)
    return src[src != dst], dst[src != dst]


def _strides(fabric: Fabric, gpus: Ints) -> Ints:
    """Chooses the distances in rank order at which ranks are paired.

    Without switches, a stride of 1 is added only if cables do not already join the ranks. Through
    switches, far ranks are as good as near ranks, so there are many strides.
    """
    n_ranks = len(gpus)
    if not len(fabric.radix):
        return ints([] if _cables_join(fabric, gpus) else [1])
    wanted = max(_MAX_SWITCHED_HOPS // (2 * n_ranks), _MIN_STRIDES)
    if n_ranks // 2 <= wanted:
        return np.arange(1, n_ranks // 2 + 1)
    # Networks are mostly built in powers of two. Random strides reach the parts that those miss.
    powers = 2 ** np.arange(int(np.log2(n_ranks)))
    return np.append(powers, np.random.default_rng(0).integers(1, n_ranks // 2, wanted))


def _cables_join(fabric: Fabric, gpus: Ints) -> bool:
    """Whether two-way cables, as they were built, join these GPUs without passing any other GPU."""
    may_pass = np.arange(fabric.n_nodes) >= fabric.n_gpus
    may_pass[gpus] = True
    is_two_way = fabric.reverse != np.arange(len(fabric.src))
    component = fabric.router.components(may_pass[fabric.src] & may_pass[fabric.dst] & is_two_way)
    return not np.ptp(component[gpus])


def _pairs_at_strides(n_ranks: int, strides: Ints) -> tuple[Ints, Ints]:
    """Pairs each rank r with rank r + s, modulo the count, for each stride s."""
    rank = np.tile(np.arange(n_ranks), len(strides))
    return rank, (rank + np.repeat(strides, n_ranks)) % n_ranks
