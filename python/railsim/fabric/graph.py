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
    """The part of the fabric that a link is in, which decides the routes that may use it."""

    INSIDE = 0
    """A link within a domain. Routes here may pass through any node."""
    NETWORK = 1
    """A link between domains. Routes go up the tiers and then down, or any way if it is flat."""
    BORDER = 2
    """Like NETWORK, but only for routes between the partitions of a mixed cluster."""
    HOST = 3
    """A link to a host, for transports that stage data there on its way between partitions."""


class HostLink(IntFlag):
    """The kinds of link between a GPU and its host, in the order of `Fabric.kind_names`."""

    NONE = 0
    PCIE = 1
    COPY = 2
    """A copy through buffers in the host's memory."""
    TCP = 4
    """Gloo's I/O thread. It serves both directions, so both count on the link to the host."""
    CPU = 8
    """The CPU core that sums arriving data. This link has one direction, toward the GPU."""
    GLOO_SUM = 16
    """The same core when it runs Gloo's slower summing loop."""


@dataclass(frozen=True, eq=False)
class Fabric:
    """The nodes and directed links of a cluster, as read-only numpy columns.

    The first nodes are the GPUs, domain by domain. A fault lowers bandwidths or sets them to zero,
    and never renumbers a node or a link. The Rust router reads many of these fields by name.
    """

    # Per GPU.
    domain_of: Ints
    host_of: Ints
    partition_of: Ints
    gateway: Ints
    """The GPU whose NIC this GPU uses. That is the GPU itself if it has a NIC."""
    gpu_speed: Floats
    """The share of its compute speed that the GPU has left: 1 if healthy, and 0 if failed."""
    pxn: Bools
    """Whether the GPU relays onto the receiver's rail even where a spine joins the rails."""
    rails: Ints
    """How many rails the GPU's domain is wired as. That many consecutive GPUs make a tray."""

    # Per node.
    tier: Ints
    """0 for GPUs and every other node inside a domain, 1 for leaves, 2 for spines, and so on.

    In a flat network all switches are at tier 1, or at tier 0 if GPUs forward in that network too.
    """
    switch_of: Ints
    """The node's row in `Cluster.switches`, or −1 if it is not a switch of the network.

    Isolated rails that share a physical switch are separate nodes with the same row.
    """

    # Per switch.
    radix: Ints

    # Per directed link.
    src: Ints
    dst: Ints
    nominal: Floats
    """The bandwidth that the link has without faults."""
    bandwidth: Floats
    """The bandwidth that the faults leave."""
    latency: Floats
    zone: Ints
    kind: Ints
    """An index into `kind_names`."""

    kind_names: tuple[str, ...]
    given_names: tuple[str, ...] | None = None
    """The name of each node, if a file or a table named the nodes."""
    chosen_relay: RelayRule | None = "domain"
    """The user's relay rule, or None if a builder got none. In a plain graph all GPUs forward."""
    recover: bool = True
    """Whether software knows of the faults, and rebalances traffic around them."""
    border_nic: Ints | None = None
    """For each GPU of a mixed cluster, the GPU whose NIC it uses to reach another partition."""
    copper: Bools | None = None
    """Whether each link is a copper cable, if the user's table marked any as copper."""
    technology: Technology | None = None
    """None for links that were read from a file, unless the user gave a technology."""
    queue_pairs: int | None = None
    """The queue pairs between two NIC ports. None leaves the count to the sending software."""
    is_fluid: bool = False
    """Whether packets are ignored, so that the technology sets only the bill and queue pairs."""
    times_last_switch: bool = False
    """Whether `hop_latency` includes the last switch of a route.

    A collective library's measured latency already covers one switch, so this is True only where no
    library's overheads are added.
    """
    n_extra_links: int = 0
    """How many links at the end of the table are the extra uplinks of part-filled switches.

    They come last so that the rows of the other links, by which saved faults name them, do not
    depend on them.
    """

    def __post_init__(self) -> None:
        for column in vars(self).values():
            if isinstance(column, np.ndarray):
                column.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the cached properties, such as the Rust router, out of a pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def n_gpus(self) -> int:
        return len(self.domain_of)

    @property
    def n_nodes(self) -> int:
        return len(self.tier)

    @property
    def relay(self) -> RelayRule:
        return self.chosen_relay or "nccl"

    @property
    def border_gateway(self) -> Ints:
        return self.gateway if self.border_nic is None else self.border_nic

    @property
    def packets(self) -> Technology | None:
        """The technology whose packets are simulated, or None if traffic is a pure fluid."""
        return None if self.is_fluid else self.technology

    @property
    def adapts_locally(self) -> bool:
        return self.packets is not None and self.packets.adapts_locally

    def queue_pairs_of(self, library_default: int | None) -> int:
        """Returns how many queue pairs a library has between two NIC ports of this fabric.

        `library_default` is how many the library opens unless told otherwise. None means NCCL.
        """
        if self.queue_pairs:
            return self.queue_pairs
        if self.technology is None:
            return 1
        return library_default or self.technology.queue_pairs

    @property
    def hop_latency(self) -> Floats:
        """Each link's latency, plus the time for which the switch before it stores a packet."""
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
        """The same fabric, with each domain sending to the border only from its first NIC."""
        return replace(self, border_nic=np.arange(self.n_gpus) - self.rail_of)

    @cached_property
    def border_links(self) -> Ints:
        """A row for each partition, with its link to the border and its link from the border."""
        at_the_top = self.link_tier == self.tier.max()
        return np.flatnonzero(at_the_top & (self.zone == Zone.BORDER)).reshape(-1, 2)

    @property
    def believed_bandwidth(self) -> Floats:
        """The bandwidths that a library plans with. Without recovery, it knows of no fault."""
        return self.bandwidth if self.recover else self.nominal

    @cached_property
    def border_nic_speed(self) -> Floats:
        """For each GPU, the mean bandwidth of its domain's border NICs, which share its traffic."""
        nic_links = np.flatnonzero((self.link_tier > 0) & (self.src < self.n_gpus))
        is_border_nic = self.border_gateway == np.arange(self.n_gpus)
        nic_speed = sum_by_bin(self.src[nic_links], self.believed_bandwidth[nic_links], self.n_gpus)
        totals = np.bincount(self.domain_of, nic_speed * is_border_nic)
        counts = np.bincount(self.domain_of, is_border_nic)
        return floats((totals / counts)[self.domain_of])

    @cached_property
    def gpus_by_domain(self) -> Ragged:
        return Ragged.from_lengths(np.arange(self.n_gpus), np.bincount(self.domain_of))

    @cached_property
    def rail_of(self) -> Ints:
        """Each GPU's index in its domain. Algorithms pair GPUs by it, whatever the wiring."""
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
        """Whether there is a network between domains, and no link of it stays within a tier."""
        outside = self.is_outside
        return bool(outside.any() and (self.tier[self.src] != self.tier[self.dst])[outside].all())

    @cached_property
    def port_speed(self) -> Floats:
        """For each switch, the bandwidth of its fastest link."""
        # Nodes that are not switches have the row −1, so they land in a spare last entry.
        speed = np.zeros(len(self.radix) + 1)
        for ends in (self.src, self.dst):
            np.maximum.at(speed, self.switch_of[ends], self.nominal)
        return speed[:-1]

    @property
    def ports_used(self) -> Ints:
        """How many ports each switch uses, at its `port_speed`. Slower links share ports."""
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
        # Between two nodes, the nth link one way and the nth link back make the nth cable.
        cables = ends.with_columns(cable=pl.int_range(pl.len()).over("pair", "up"))
        sum_of_rows = pl.col("link").min() + pl.col("link").max()
        other = sum_of_rows.over("pair", "cable") - pl.col("link")
        return cables.select(other.cast(pl.Int64)).to_series().to_numpy()

    @cached_property
    def node_names(self) -> pl.Series:
        """Each node's name: as a file gave it, or else such as `gpu0`, `leaf3` or `domain1`."""
        if self.given_names is not None:
            return pl.Series(self.given_names)
        nodes = pl.DataFrame({"tier": self.tier, "switch": self.switch_of}).with_row_index("node")
        node = pl.col("node")
        switch = pl.col("switch")
        tier_names = {level: tier_name(level) for level in range(int(self.tier.max()) + 1)}
        n_hosts = 0
        if self.partition_of.any():
            tier_names |= {len(tier_names) - 2: "edge", len(tier_names) - 1: "border"}
            n_hosts = int(self.host_of.max()) + 1
        name = (
            pl.when(node < self.n_gpus)
            .then(pl.format("gpu{}", node))
            .when(node >= self.n_nodes - n_hosts)
            .then(pl.format("host{}", node.cast(pl.Int64) - (self.n_nodes - n_hosts)))
            .when(switch >= 0)
            .then(pl.format("{}{}", pl.col("tier").replace_strict(tier_names), switch))
            .otherwise(pl.format("domain{}", (switch < 0).cum_sum() - self.n_gpus - 1))
        )
        return nodes.select(name).to_series()


def tier_name(tier: int) -> str:
    """Returns the word for a switch of this tier."""
    return ("switch", "leaf", "spine", "core")[tier] if tier <= 3 else f"tier{tier}core"


def link_kind(tier: int) -> str:
    """Returns the word for a link that climbs to this tier."""
    return ("domain", "nic", "spine", "core")[tier] if tier <= 3 else f"tier{tier}"


def check_relay(relay: object) -> RelayRule | None:
    return None if relay is None else one_of("relay", relay, RELAY_RULES)
