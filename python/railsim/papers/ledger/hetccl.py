"""Recomputes HetCCL's claims, on a cluster that we chose because its testbed is not public."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import polars as pl

from railsim._base.choices import OperationName, TransportName
from railsim.fabric import Cluster
from railsim.hardware import hosts
from railsim.papers import mixed
from railsim.papers.ledger.results import PaperResults, RecomputedFigure
from railsim.workloads import collective

_SIZES = [2.0**exponent for exponent in range(16, 33, 2)]
_COLLECTIVES: tuple[OperationName, ...] = ("all_reduce", "all_gather", "reduce_scatter")
_AT_THE_BORDER = (
    "This Gloo carries only the partial sums that cross between vendors, with a thread for each "
    "GPU."
)
_OVER_ALL_RANKS = "This Gloo sends the whole buffer around one ring of TCP connections."
_ABOUT_THE_RANGE = "The range covers the measured speeds of Gloo's I/O thread."


class _ClustersByGlooSpeed(NamedTuple):
    """One cluster, with Gloo's I/O thread at its usual speed and at the measured extremes."""

    usual: Cluster
    slowest: Cluster
    fastest: Cluster


class _GainsByGlooSpeed(NamedTuple):
    """HetCCL's gain in bandwidth for each of some operations, on each of those clusters."""

    usual: list[float]
    slowest: list[float]
    fastest: list[float]

    def figure(self, pick: Callable[[list[float]], float], reason: str) -> RecomputedFigure:
        """Reduces the operations to one figure with `pick`. A faster Gloo gives a smaller gain."""
        span = (pick(self.fastest), pick(self.slowest))
        return RecomputedFigure(pick(self.usual), span, f"{reason} {_ABOUT_THE_RANGE}")


def recompute_hetccl() -> PaperResults:
    speeds = (None, *hosts.tcp_range())
    clusters = _ClustersByGlooSpeed(
        *(mixed.mixed_cluster(mixed.LIKE_THE_TESTBED, speed) for speed in speeds)
    )
    at_the_border = _gains(clusters, _COLLECTIVES, "gloo")
    over_all_ranks = _gains(clusters, _COLLECTIVES, "torch_gloo")
    one_send = _gains(clusters, ["send_recv"], "gloo")
    figures = {
        "gain-least": at_the_border.figure(min, _AT_THE_BORDER),
        "gain-most": at_the_border.figure(max, _AT_THE_BORDER),
        "gain-least-all-ranks": over_all_ranks.figure(min, _OVER_ALL_RANKS),
        "gain-most-all-ranks": over_all_ranks.figure(max, _OVER_ALL_RANKS),
        "send-gain": one_send.figure(min, "The gain is a NIC's speed over that of one thread."),
        "step-saving": _step_saving(clusters, "llama3-8b"),
        "step-saving-3b": _step_saving(clusters, "llama3-3b"),
        "least-volume": _volume_between_vendors(),
    }
    gains = {"op": _COLLECTIVES, "gloo": at_the_border.usual, "torch_gloo": over_all_ranks.usual}
    tables = {
        "gains": pl.DataFrame(gains),
        "bandwidths": mixed.bandwidths(clusters.usual, "all_reduce", _SIZES),
        "testbed": mixed.second_testbed(),
    }
    return PaperResults(figures, tables)


def _gains(
    clusters: _ClustersByGlooSpeed, ops: Iterable[OperationName], baseline: TransportName
) -> _GainsByGlooSpeed:
    return _GainsByGlooSpeed(
        *([mixed.bandwidth_gain(cluster, op, baseline) for op in ops] for cluster in clusters)
    )


def _step_saving(clusters: _ClustersByGlooSpeed, model: str) -> RecomputedFigure:
    plan = mixed.REPLICAS_ACROSS_VENDORS
    usual, slowest, fastest = (
        mixed.step_saving(cluster, model, plan, "gloo") for cluster in clusters
    )
    pipelined = mixed.step_saving(clusters.usual, model, mixed.PIPELINE_ACROSS_VENDORS, "gloo")
    over_all_ranks = mixed.step_saving(clusters.usual, model, plan, "torch_gloo")
    remark = (
        f"The saving grows with the traffic that Gloo carries. It is {pipelined:.1%} if only the "
        f"pipeline crosses between vendors, and {over_all_ranks:.1%} against Gloo over all ranks. "
        f"{_ABOUT_THE_RANGE}"
    )
    return RecomputedFigure(usual, (fastest, slowest), remark)


def _volume_between_vendors() -> RecomputedFigure:
    """Divides the bytes that an all-reduce sends between vendors by the fewest that would do."""
    result = collective(mixed.mixed_cluster(mixed.FOUR_VENDORS), "all_reduce", mixed.SIZE)
    fewest_bytes = 2 * mixed.SIZE * (len(mixed.FOUR_VENDORS) - 1)
    return RecomputedFigure(sum(result.border_bytes["sent"]) / fewest_bytes)
