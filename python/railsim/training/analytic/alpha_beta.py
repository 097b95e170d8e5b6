"""The alpha-beta cost of a collective with no contention: a time per call and a time per byte.

The formulas use the same protocols and algorithms as the simulated library, and pick the fastest.
As in the Rail-only paper, a group has x GPUs in each of y domains. Any figure may be a column with
an entry for each of many plans.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints
from railsim.collectives.backends import protocols_on
from railsim.collectives.messages import NO_MESSAGES, Messages, count_messages, max_merged_messages
from railsim.collectives.nccl import nccl_has
from railsim.fabric import Cluster
from railsim.fabric.faults import shares_left
from railsim.fabric.reach import relay_reach
from railsim.hardware import Domain
from railsim.llm.plan_table import Amount
from railsim.schedules.goals import SEND
from railsim.schedules.protocol import Protocol
from railsim.schedules.traffic import Exchange

# The seconds for a byte that has no route. It is finite, so that zero bytes still cost nothing.
_NO_ROUTE_PER_BYTE = 1e100
UNREACHABLE = 1e80
"""A step that is estimated to take longer than this has some traffic without a route."""


class AlphaBeta(NamedTuple):
    """The cost of a call, in seconds."""

    per_byte: Amount
    per_call: Amount

    def seconds(self, size: Amount) -> Amount:
        """Returns the time of one call. A size of zero means that there is no call."""
        return size * self.per_byte + (size > 0) * self.per_call

    def plus(self, other: "AlphaBeta") -> "AlphaBeta":
        return AlphaBeta(self.per_byte + other.per_byte, self.per_call + other.per_call)


_NO_ROUTE = AlphaBeta(_NO_ROUTE_PER_BYTE, 0.0)
_UNAVAILABLE = AlphaBeta(10 * _NO_ROUTE_PER_BYTE, 10 * _NO_ROUTE_PER_BYTE)
"""The cost of an algorithm that does not apply. It loses to every other cost."""


class GroupExtent(NamedTuple):
    """How a group of GPUs is spread over domains."""

    per_domain: Amount
    """The group's GPUs in each of its domains, which the formulas call x."""
    domains: Amount
    """The number of the group's domains, which the formulas call y."""
    stride: Amount = 1
    """The distance from each of those domains to the next, in domains."""


class _StageLoad(NamedTuple):
    """What one pipelined stage of an algorithm asks of the network."""

    inside: Amount = 0.0
    """The seconds per byte of the call's size, on the busiest link within a domain."""
    across: Amount = 0.0
    """The seconds per byte of the call's size, on the busiest link between domains."""
    hops_inside: Amount = 0
    """The hops within domains that follow one another, each of which adds latency."""
    hops_across: Amount = 0
    """The hops between domains that follow one another."""

    def times(self, factor: float) -> "_StageLoad":
        return _StageLoad(*(figure * factor for figure in self))

    def pipelined_with(self, other: "_StageLoad") -> "_StageLoad":
        """Merges two stages into one, whose links inside and across domains work at once."""
        return _StageLoad(*(left + right for left, right in zip(self, other, strict=True)))


@dataclass(frozen=True)
class AlphaBetaModel:
    """A cluster's network, reduced to a few numbers. Bandwidths are per GPU, before overheads."""

    domain_size: int
    domain_bandwidth: float
    nic_bandwidth: float
    meshed: bool = False
    overheads_of: Domain | None = None
    """The domain whose collective library and latencies apply, or None for no overheads."""
    only_hierarchical: bool = False
    """Whether every gather and reduction is hierarchical, as in the Rail-only paper's formula."""
    switch_reduces: bool = False
    sharp: bool = False
    rails_meet: bool = True
    pxn: bool = False
    relay_reach: int = 1
    """The number of GPUs in a domain that can forward for one another."""
    falls_back_to_two_phases: bool = False
    """Whether the framework runs an all-to-all in two phases where NCCL has no route for it."""
    merged_senders: int = 1
    """The number of GPUs whose messages for one receiver can be posted as a single message."""
    oversubscription: float = 1.0
    domains_per_leaf: float = 1.0
    leaves_are_rails: bool = False

    def optimistic(self) -> "AlphaBetaModel":
        """Returns a faster network, whose times are lower bounds that let the search prune."""
        inside = self.domain_bandwidth
        across = self.nic_bandwidth
        if self.overheads_of:
            inside *= self.overheads_of.library.efficiency_inside
            across *= self.overheads_of.library.efficiency_across
        return AlphaBetaModel(
            domain_size=self.domain_size,
            domain_bandwidth=max(inside, across),
            nic_bandwidth=across,
            only_hierarchical=self.only_hierarchical,
            switch_reduces=self.switch_reduces,
            sharp=self.sharp,
        )

    def collective(self, op: str, extent: GroupExtent, size: Amount) -> AlphaBeta:
        """Costs an all-gather, reduce-scatter or all-reduce by the best algorithm for this size."""
        return _cheapest(self._algorithm_costs(op, extent, size), size)

    def all_to_all(self, extent: GroupExtent, size: Amount) -> AlphaBeta:
        """Costs a uniform all-to-all. Any forwarding onto the rails overlaps with sending."""
        x, y, _ = extent
        slices_per_neighbour = np.where(self._forwards_onto_rails(x), y, 1)
        inside = (x - 1) * slices_per_neighbour / (x * y * self._rate_in_domain(x))
        across = (y - 1) / (y * self._all_to_all_rate(extent))
        load = _StageLoad(inside, across, hops_inside=(x > 1) & (y == 1), hops_across=y > 1)
        messages = Messages(x - 1, np.ceil(x * (y - 1) / np.minimum(x, self.merged_senders)))
        direct = self._stage_cost("all_to_all", "direct", extent, size, load, messages)
        has_no_route = (y > 1) & (x > self.relay_reach) & (not self.rails_meet)
        if not np.any(has_no_route):
            return direct
        return _where(has_no_route, self._two_phase_cost(extent, size, inside, across), direct)

    def all_to_all_on_rails(
        self, extent: GroupExtent, size: Amount, algorithm: str, to_gpu: Amount, to_domain: Amount
    ) -> AlphaBeta:
        """Costs an all-to-all that crosses on the sender's rail, and then fans out in the domain.

        `to_gpu` and `to_domain` are the shares of the size that go to one GPU and to one domain.
        """
        x, y, _ = extent
        load = _StageLoad(
            inside=y * (x - 1) * to_gpu / self._rate_in_domain(x),
            across=(y - 1) * to_domain / self._all_to_all_rate(extent._replace(per_domain=1)),
            hops_inside=(x > 1) & (y == 1),
            hops_across=y > 1,
        )
        return self._stage_cost("all_to_all", algorithm, extent, size, load, Messages(x - 1, y - 1))

    def uneven_all_to_all(self, shares: Floats, x: int, size: Amount, algorithm: str) -> AlphaBeta:
        """Costs an all-to-all with these [src, dst] shares of the size, by its busiest link."""
        y = len(shares) // x
        extent = GroupExtent(x, y)
        # These two are indexed by [src domain, src rail, dst domain, dst rail].
        traffic = shares.reshape(y, x, y, x)
        remote = traffic * (1 - np.eye(y))[:, None, :, None]
        # This is indexed by [domain, src rail, dst rail].
        in_domain = (traffic - remote).sum(axis=2)
        if self._forwards_onto_rails(x):
            forwarded = remote.sum(axis=2) * (1 - np.eye(x))
            has_no_route = bool(forwarded.any()) and x > self.relay_reach
            in_domain = in_domain + forwarded
            sent_by_nic = remote.sum(axis=(1, 2))
        else:
            has_no_route = False
            sent_by_nic = remote.sum(axis=(2, 3))
        received_by_nic = remote.sum(axis=(0, 1))
        busiest_in_domain = max(in_domain.sum(axis=1).max(), in_domain.sum(axis=2).max())
        inside = busiest_in_domain / self._rate_in_domain(x)
        across = max(sent_by_nic.max(), received_by_nic.max()) / self._all_to_all_rate(extent)
        if has_no_route:
            if algorithm != "direct":
                return _NO_ROUTE
            return self._two_phase_cost(extent, size, inside, across)
        leaves_domains = bool(remote.any())
        load = _StageLoad(inside, across, bool(inside > 0 and not leaves_domains), leaves_domains)
        domain, rail = np.divmod(np.arange(x * y), x)
        merged_sender = domain * x + rail // self.merged_senders
        messages = count_messages(Exchange.of_matrix(shares), domain, merged_sender)
        return self._stage_cost("all_to_all", algorithm, extent, size, load, messages)

    def send_inside(self, size: Amount) -> AlphaBeta:
        """Costs a send between two stages in the same domain."""
        load = _StageLoad(inside=1 / self._rate_in_domain(2), hops_inside=1)
        return self._stage_cost(SEND, "direct", GroupExtent(2, 1), size, load)

    def send_across(self, pipeline: GroupExtent, size: Amount) -> AlphaBeta:
        """Costs a send between two stages in different domains."""
        load = _StageLoad(across=1 / self._ring_rate(pipeline), hops_across=1)
        return self._stage_cost(SEND, "direct", GroupExtent(1, 2), size, load)

    def _two_phase_cost(
        self, extent: GroupExtent, size: Amount, inside: Amount, across: Amount
    ) -> AlphaBeta:
        """Costs an all-to-all that NCCL cannot route: within each domain, then along each rail."""
        if not self.falls_back_to_two_phases:
            return _NO_ROUTE
        x, y, _ = extent
        cost = partial(self._stage_cost, "all_to_all", "two_phase", extent, size)
        in_domains = cost(_StageLoad(inside=inside, hops_inside=1), Messages(inside=x - 1))
        on_rails = cost(_StageLoad(across=across, hops_across=1), Messages(across=y - 1))
        return in_domains.plus(on_rails)

    def _algorithm_costs(self, op: str, extent: GroupExtent, size: Amount) -> Iterator[AlphaBeta]:
        """Yields the cost of each algorithm for an all-gather, reduce-scatter or all-reduce.

        An all-reduce moves the data twice, unless a tree or a switch does the summing.
        """
        x, y, _ = extent
        ranks = x * y
        passes = 2 if op == "all_reduce" else 1
        # The seconds per byte over a domain's NICs together, and over one GPU's link in the domain.
        over_nics = 1 / (x * self._ring_rate(extent))
        over_link = 1 / self._rate_in_domain(x)

        def cost(algorithm: str, load: _StageLoad, applies: Amount = True) -> AlphaBeta:
            if self.overheads_of:
                applies = applies & nccl_has(algorithm, op, y, meshed=self.meshed, sharp=self.sharp)
            if not np.any(applies):
                return _UNAVAILABLE
            return _where(
                applies, self._stage_cost(op, algorithm, extent, size, load), _UNAVAILABLE
            )

        on_rails = _StageLoad(across=over_nics * (y - 1) / y, hops_across=y - 1)
        in_domain = _StageLoad(
            inside=over_link * (x - 1) / x, hops_inside=x > 1 if self.meshed else x - 1
        )
        one_pass = cost("hierarchical", on_rails).plus(cost("hierarchical", in_domain))
        yield one_pass.plus(one_pass) if passes == 2 else one_pass
        if self.only_hierarchical:
            return

        sent = (ranks - 1) / ranks
        crossings = np.minimum(y, ranks - 1) * (y > 1)
        ring = _StageLoad(
            inside=np.where(y > 1, (x - 1) / x, 1) * sent * over_link,
            across=over_nics * sent * (y > 1),
            hops_inside=ranks - 1 - crossings,
            hops_across=crossings,
        )
        yield cost("ring", ring.times(passes))

        tree_depth = np.ceil(np.log2(y))
        if op == "all_reduce":
            between_domains = _StageLoad(
                across=over_nics * np.minimum(y - 1, 2), hops_across=2 * tree_depth
            )
            yield cost("tree", in_domain.times(2).pipelined_with(between_domains))
            if self.sharp:
                between_domains = _StageLoad(across=over_nics * (y > 1), hops_across=y > 1)
                yield cost("in_switch", in_domain.times(2).pipelined_with(between_domains))
        else:
            between_domains = on_rails._replace(hops_across=y > 1) if self.sharp else on_rails
            if self.overheads_of:
                trees = _StageLoad(across=sent / self._pat_rate(extent), hops_across=tree_depth)
                yield cost("pat", trees, applies=(x == 1) & (y > 1))
        if self.switch_reduces:
            # A rank sends its slice to the domain's switch and gets all slices, or the reverse.
            moved = (1 + (passes - 1) / x) * (x > 1)
            via_switch = _StageLoad(inside=moved * over_link, hops_inside=2 * passes * (x > 1))
            yield cost("in_switch", via_switch.pipelined_with(between_domains))

    def _stage_cost(
        self,
        op: str,
        algorithm: str,
        extent: GroupExtent,
        size: Amount,
        load: _StageLoad,
        messages: Messages = NO_MESSAGES,
    ) -> AlphaBeta:
        """Costs one stage of an algorithm, under the best protocol for this size."""
        protocols = [Protocol()]
        latency_inside = latency_across = 0.0
        if domain := self.overheads_of:
            ranks = extent.per_domain * extent.domains
            protocols = protocols_on(domain, op, algorithm, ranks, extent.domains, messages)
            latency_inside = domain.hop_latency
            latency_across = 2 * domain.nic_latency
        moves_data = (load.hops_inside > 0) | (load.hops_across > 0)

        def cost_under(protocol: Protocol) -> AlphaBeta:
            per_byte = np.maximum(
                load.inside / protocol.efficiency_inside, load.across / protocol.efficiency_across
            )
            per_call = (
                protocol.launch * moves_data
                + load.hops_inside * (protocol.step_inside + latency_inside)
                + load.hops_across * (protocol.step_across + latency_across)
            )
            sending = AlphaBeta(per_byte, per_call)
            if not np.any(protocol.posting):
                return sending
            # The NIC sends while the proxy thread posts messages, so only the longer time counts.
            posting = AlphaBeta(0.0, per_call + protocol.posting)
            return _where(protocol.posting > per_byte * size, posting, sending)

        return _cheapest(map(cost_under, protocols), size)

    def _forwards_onto_rails(self, x: Amount) -> Amount:
        """Whether an all-to-all first crosses the sender's domain to the receiver's rail."""
        return (not self.rails_meet) | (self.pxn & (x <= self.relay_reach))

    def _rate_in_domain(self, x: Amount) -> Amount:
        """Returns a GPU's rate to x − 1 others. In a mesh, only the links to those GPUs count."""
        share = np.maximum(x - 1, 1) / max(self.domain_size - 1, 1) if self.meshed else 1.0
        return self.domain_bandwidth * share

    def _ring_rate(self, extent: GroupExtent) -> Amount:
        """Returns a NIC's rate toward the group's next domain."""
        outgrows_a_leaf = extent.domains * extent.stride > self.domains_per_leaf
        return self._nic_rate(outgrows_a_leaf * extent.stride / self.domains_per_leaf)

    def _pat_rate(self, extent: GroupExtent) -> Amount:
        """Returns a NIC's rate under PAT.

        PAT sends half of its bytes to the next domain, a quarter twice as far, and so on.
        """
        next_is_remote = np.minimum(extent.stride / self.domains_per_leaf, 1)
        outgrows_a_leaf = extent.domains * extent.stride > self.domains_per_leaf
        return self._nic_rate(outgrows_a_leaf * next_is_remote * (1 - np.log2(next_is_remote) / 2))

    def _all_to_all_rate(self, extent: GroupExtent) -> Amount:
        """Returns a NIC's rate toward all the rest of the group."""
        on_same_leaf = np.minimum(self.domains_per_leaf / (extent.domains * extent.stride), 1)
        if self.leaves_are_rails:
            x = extent.per_domain
            on_same_leaf = on_same_leaf / np.where(self._forwards_onto_rails(x), 1, x)
        return self._nic_rate(1 - on_same_leaf)

    def _nic_rate(self, uplink_share: Amount) -> Amount:
        """Returns a NIC's rate, if this share of the traffic of its leaf's NICs takes an uplink."""
        slowdown = np.maximum(1, self.oversubscription * np.minimum(uplink_share, 1))
        rate: Amount = self.nic_bandwidth / slowdown
        return rate


def alpha_beta_of(
    cluster: Cluster, domain_size: int, gpus: Ints, partition: int | None = None
) -> AlphaBetaModel:
    """Models the network for a job on these GPUs.

    All GPUs wait for the slowest, so the worst damage to any of them is applied to all.
    """
    network = _healthy_model(cluster, domain_size, partition)
    if not cluster.fabric.is_damaged:
        if network.oversubscription > 1:
            return network
        # The leaves do not matter in a non-blocking network. Leaving them out makes more models
        # equal, and equal models share the search's cached rankings.
        return replace(network, domains_per_leaf=1.0, leaves_are_rails=False)
    domain_share, nic_share, uplink_share = shares_left(cluster.fabric, gpus)
    return replace(
        network,
        domain_bandwidth=network.domain_bandwidth * domain_share,
        nic_bandwidth=network.nic_bandwidth * nic_share,
        oversubscription=network.oversubscription * nic_share / uplink_share,
    )


def _healthy_model(cluster: Cluster, domain_size: int, number: int | None) -> AlphaBetaModel:
    """Models the partition with this number, or with None the slowest links of all partitions."""
    partitions = cluster.partitions if number is None else [cluster.partitions[number]]
    domains = [partition.domain for partition in partitions]
    first = partitions[0]
    network = AlphaBetaModel(
        domain_size=domain_size,
        domain_bandwidth=min(domain.hb_bandwidth for domain in domains),
        nic_bandwidth=min(domain.nic_bandwidth * domain.nics / domain.size for domain in domains),
        meshed=first.domain.meshed,
        overheads_of=first.domain if cluster.has_overheads else None,
        only_hierarchical=cluster.is_ideal,
        switch_reduces=first.domain.switch_reduces,
    )
    if len(partitions) > 1 or not (first.design or first.graph):
        return network
    network = replace(
        network,
        sharp=first.sharp,
        rails_meet=first.rails_meet,
        pxn=bool(cluster.fabric.pxn[cluster.fabric.partition_of == (number or 0)].any()),
        relay_reach=relay_reach(cluster, domain_size),
        falls_back_to_two_phases=cluster.relay == "nccl",
        merged_senders=max_merged_messages(cluster, first),
    )
    if first.design is None:
        return network
    # If a pod's uplinks are the most oversubscribed, the formulas treat the pod as a leaf.
    tier, oversubscription, domains_below = first.design.thinnest_tier
    return replace(
        network,
        oversubscription=oversubscription,
        domains_per_leaf=domains_below,
        leaves_are_rails=first.design.network != "fat-tree" and tier == 0,
    )


def _where(condition: Amount, if_true: AlphaBeta, if_false: AlphaBeta) -> AlphaBeta:
    return AlphaBeta(
        np.where(condition, if_true.per_byte, if_false.per_byte),
        np.where(condition, if_true.per_call, if_false.per_call),
    )


def _cheapest(costs: Iterable[AlphaBeta], size: Amount) -> AlphaBeta:
    def cheaper(best: AlphaBeta, other: AlphaBeta) -> AlphaBeta:
        other_wins = (other.per_byte - best.per_byte) * size < best.per_call - other.per_call
        return _where(other_wins, other, best)

    return reduce(cheaper, costs)
