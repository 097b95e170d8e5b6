"""The columns that describe any cluster's nodes and links."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import Any, get_args

import numpy as np
import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import RelayRule
from railsim._base.columns import Bools, Floats, Ints, Ragged, bools, floats, ints, sum_by_bin
from railsim._base.extension import core
from railsim.hardware.technology import Technology

RELAY_RULES: tuple[RelayRule, ...] = get_args(RelayRule)
MAX_LINKS = 50_000_000


class Zone(IntEnum):
    """Which routes may use a link."""

    INSIDE = 0
    """Routes within a domain. Any node forwards."""
    NETWORK = 1
    """Routes between domains: up the tiers, then down, or any way through a flat network."""
    BORDER = 2
    """As NETWORK, but only between the partitions of a mixed cluster."""
    HOST = 3
    """Those of a transport that stages data in the hosts, on its way between partitions."""


class HostLink(IntFlag):
    """The kinds of link between a GPU and its host, in the order of `Fabric.kind_names`."""

    NONE = 0
    PCIE = 1
    COPY = 2
    """Through buffers in the host's memory."""
    TCP = 4
    """Gloo's I/O thread. It serves both directions, so they both count on the link to the host."""
    CPU = 8
    """The core that adds what arrives. It has one direction: toward the GPU."""
    GLOO_SUM = 16
    """The same core in Gloo's slower loop."""


@dataclass(frozen=True, eq=False)
class Fabric:
    """GPUs are the first nodes, domain by domain. Faults zero bandwidths and never renumber."""

    # Per GPU.
    domain_of: Ints
    host_of: Ints
    partition_of: Ints
    gateway: Ints
    """The GPU whose NIC this one uses."""
    gpu_speed: Floats
    """1 when healthy, 0 when failed."""
    pxn: Bools
    """Whether it relays onto the receiver's rail even where a spine joins the rails."""
    rails: Ints
    """How many rails its domain is wired as. So many GPUs in a row make a tray."""

    # Per node.
    tier: Ints
    """0 for GPUs and all else inside a domain, 1 for leaves, and so on up.

    A flat network has no up: its switches are all at 1, or at 0 if GPUs forward in it too.
    """
    switch_of: Ints
    """The row of `Cluster.switches`, or −1. Isolated rails on one switch are separate nodes."""

    # Per switch.
    radix: Ints

    # Per directed link.
    src: Ints
    dst: Ints
    nominal: Floats
    bandwidth: Floats
    latency: Floats
    zone: Ints
    kind: Ints
    """A place in `kind_names`."""

    kind_names: tuple[str, ...]
    given_names: tuple[str, ...] | None = None
    """One for each node, where a file named them."""
    chosen_relay: str | None = "domain"
    """None where a builder was given no rule. In a plain graph every GPU forwards."""
    recover: bool = True
    border_nic: Ints | None = None
    """Per GPU of a mixed cluster: the GPU whose NIC it uses to reach another partition."""
    copper: Bools | None = None
    """Per link, where a table said so: whether it is cabled in copper."""
    technology: Technology | None = None
    """None for a file's links, unless one was given."""
    queue_pairs: int | None = None
    """Between two NICs' ports, if not as many as the sending software opens by itself."""
    is_fluid: bool = False
    """Whether its technology shows in nothing but its bill and its queue pairs."""
    times_last_switch: bool = False
    """A library's measured latency covers one switch. Without one, that switch is timed too."""
    n_extra_links: int = 0
    """The last links are the extra uplinks of part-filled switches. Saved faults name links by
    row, and the rows of all other links do not depend on these."""

    def __post_init__(self) -> None:
        for column in vars(self).values():
            if isinstance(column, np.ndarray):
                column.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def n_gpus(self) -> int:
        return len(self.domain_of)

    @property
    def n_nodes(self) -> int:
        return len(self.tier)

    @property
    def relay(self) -> str:
        return self.chosen_relay or "nccl"

    @property
    def border_gateway(self) -> Ints:
        return self.gateway if self.border_nic is None else self.border_nic

    @property
    def packets(self) -> Technology | None:
        """The technology whose packets are simulated."""
        return None if self.is_fluid else self.technology

    @property
    def adapts_locally(self) -> bool:
        return self.packets is not None and self.packets.adapts_locally

    def queue_pairs_of(self, own: int | None) -> int:
        """For a library that opens so many by itself, or for NCCL if that is None."""
        return self.queue_pairs or ((own or self.technology.queue_pairs) if self.technology else 1)

    @property
    def hop_latency(self) -> Floats:
        """Per link: its latency, and the time for which the switch before it holds a packet."""
        if self.packets is None:
            return self.latency
        is_timed = self.is_network & (self.src >= self.n_gpus)
        if not self.times_last_switch:
            is_timed &= self.dst >= self.n_gpus
        return floats(self.latency + is_timed * (self.packets.packet / self.nominal))

    @cached_property
    def is_damaged(self) -> bool:
        """Whether any link is dead or slow."""
        return bool((self.bandwidth != self.nominal).any())

    @cached_property
    def as_built(self) -> "Fabric":
        """The same fabric before any fault."""
        return replace(self, bandwidth=self.nominal, gpu_speed=np.ones(self.n_gpus), recover=True)

    @cached_property
    def with_one_border_nic(self) -> "Fabric":
        """The same fabric, where all that leaves a domain for the border takes its first NIC."""
        return replace(self, border_nic=np.arange(self.n_gpus) - self.rail_of)

    @cached_property
    def border_links(self) -> Ints:
        """For each partition of a mixed cluster, its link to the border and its link from it."""
        at_the_top = self.link_tier == self.tier.max()
        return np.flatnonzero(at_the_top & (self.zone == Zone.BORDER)).reshape(-1, 2)

    @property
    def believed_bandwidth(self) -> Floats:
        """Per link: what a library plans with. Without recovery it knows of no fault."""
        return self.bandwidth if self.recover else self.nominal

    @cached_property
    def border_nic_speed(self) -> Floats:
        """Per GPU: the mean speed of its domain's border NICs, among which routes even out."""
        up = np.flatnonzero((self.link_tier > 0) & (self.src < self.n_gpus))
        is_border = self.border_gateway == np.arange(self.n_gpus)
        speed = sum_by_bin(self.src[up], self.believed_bandwidth[up], self.n_gpus) * is_border
        totals, counts = (np.bincount(self.domain_of, each) for each in (speed, is_border))
        return floats((totals / counts)[self.domain_of])

    @cached_property
    def gpus_by_domain(self) -> Ragged:
        return Ragged.from_lengths(np.arange(self.n_gpus), np.bincount(self.domain_of))

    @cached_property
    def rail_of(self) -> Ints:
        """Each GPU's place in its domain. Algorithms pair GPUs by it, whatever the wiring."""
        return self.gpus_by_domain.place_in_row

    @property
    def wired_rail(self) -> Ints:
        """The rail that each GPU is cabled to."""
        return self.rail_of % self.rails

    @cached_property
    def direct_links(self) -> Ints:
        """The links from one GPU straight to another."""
        return np.flatnonzero(np.maximum(self.src, self.dst) < self.n_gpus)

    @cached_property
    def is_outside(self) -> Bools:
        """Whether each link belongs to a network between domains."""
        return bools((self.zone == Zone.NETWORK) | (self.zone == Zone.BORDER))

    @cached_property
    def is_network(self) -> Bools:
        """Whether each link carries the technology's packets. In a plain graph, all do."""
        return self.is_outside if self.is_outside.any() else np.ones(len(self.src), np.bool_)

    @cached_property
    def is_clos(self) -> bool:
        """Whether it has a network, and all links of that lead up or down."""
        outside = self.is_outside
        return bool(outside.any() and (self.tier[self.src] != self.tier[self.dst])[outside].all())

    @cached_property
    def port_speed(self) -> Floats:
        """Per switch: that of its fastest link."""
        speed = np.zeros(len(self.radix) + 1)
        for ends in (self.src, self.dst):
            np.maximum.at(speed, self.switch_of[ends], self.nominal)
        return speed[:-1]

    @property
    def ports_used(self) -> Ints:
        """Per switch, at its `port_speed`. Slower links share ports."""
        sent = sum_by_bin(self.switch_of[self.src] + 1, self.nominal, len(self.radix) + 1)[1:]
        return ints(np.ceil(sent / self.port_speed - 1e-9))

    @cached_property
    def links_by_node(self) -> Ragged:
        """The links that leave or enter each node."""
        links = np.tile(np.arange(len(self.src)), 2)
        return Ragged.grouped(np.append(self.src, self.dst), links, self.n_nodes)

    @cached_property
    def link_tier(self) -> Ints:
        """The tier of each link's upper end."""
        return np.maximum(self.tier[self.src], self.tier[self.dst])

    @cached_property
    def climbs(self) -> Bools:
        """Whether each link leads up to a higher tier."""
        return self.tier[self.dst] > self.tier[self.src]

    @cached_property
    def router(self) -> core.Router:
        return core.Router(self)

    @cached_property
    def reverse(self) -> Ints:
        """The other direction of each link's cable, or the link itself where it is one-way."""
        pair = np.minimum(self.src, self.dst) * self.n_nodes + np.maximum(self.src, self.dst)
        ends = pl.DataFrame({"pair": pair, "up": self.src < self.dst}).with_row_index("link")
        cables = ends.with_columns(cable=pl.int_range(pl.len()).over("pair", "up"))
        both = pl.col("link").min() + pl.col("link").max()
        other = both.over("pair", "cable") - pl.col("link")
        return cables.select(other.cast(pl.Int64)).to_series().to_numpy()

    @cached_property
    def node_names(self) -> pl.Series:
        if self.given_names is not None:
            return pl.Series(self.given_names)
        nodes = pl.DataFrame({"tier": self.tier, "switch": self.switch_of}).with_row_index("node")
        node, tier, switch = pl.col("node"), pl.col("tier"), pl.col("switch")
        tiers = {level: tier_name(level) for level in range(int(self.tier.max()) + 1)}
        hosts = 0
        if self.partition_of.any():
            tiers |= {len(tiers) - 2: "edge", len(tiers) - 1: "border"}
            hosts = int(self.host_of.max()) + 1
        name = (
            pl.when(node < self.n_gpus)
            .then(pl.format("gpu{}", node))
            .when(node >= self.n_nodes - hosts)
            .then(pl.format("host{}", node.cast(pl.Int64) - (self.n_nodes - hosts)))
            .when(switch >= 0)
            .then(pl.format("{}{}", tier.replace_strict(tiers), switch))
            .otherwise(pl.format("domain{}", (switch < 0).cum_sum() - self.n_gpus - 1))
        )
        return nodes.select(name).to_series()


def tier_name(tier: int) -> str:
    return ("switch", "leaf", "spine", "core")[tier] if tier <= 3 else f"tier{tier}core"


def link_kind(tier: int) -> str:
    """What the links that climb to a tier are called."""
    return ("domain", "nic", "spine", "core")[tier] if tier <= 3 else f"tier{tier}"


def check_relay(relay: object) -> RelayRule | None:
    return None if relay is None else one_of("relay", relay, RELAY_RULES)
