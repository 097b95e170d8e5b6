"""Decides which schedules the tuner tries for a call."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim.collectives.algorithms import ALGORITHMS, algorithms_for
from railsim.collectives.backends import BACKENDS, BORDER_BACKENDS
from railsim.collectives.nccl import nccl_has
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.collectives.request import Call
from railsim.fabric import Cluster
from railsim.fabric.reach import may_need_framework
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE_OPERATIONS

PHASED_ALGORITHMS = ("hierarchical", "two_phase")
"""The algorithms that a framework can build from NCCL calls inside domains and along rails."""
_MAX_DIRECT_RANKS = 64


def schedules_for(cluster: Cluster, call: Call, job: Ints | None) -> list[Schedule]:
    """Returns the schedules worth trying for the call's first group, in order of preference."""
    gpus = call.groups[0]
    op = call.operation.op
    algorithm = call.algorithm
    if isinstance(algorithm, Schedule):
        _check_partitions(cluster, algorithm, gpus)
        if algorithm.send_graph or algorithm.algorithm != "in_switch":
            return [algorithm.on(cluster.fabric, gpus)]
        # This schedule sums in the switches above its original GPUs, so it is written again.
        algorithm = "in_switch"
    if cluster.border is None and (algorithm in BACKENDS or call.operation.without):
        argument = "without" if call.operation.without else f"algorithm={algorithm!r}"
        raise DoesNotApplyError(
            f"{argument} is for traffic between vendors, but {cluster.name} is not a mixed "
            "cluster. Leave it out, or join clusters with rs.mixed."
        )
    grid = RankGrid.of(cluster, gpus, job)
    # If all ranks are in one partition, nothing crosses the border, and the vendor's library runs.
    if algorithm == "auto" or (algorithm in BORDER_BACKENDS and not grid.partitions):
        names = tried_by_auto(cluster, op, gpus)
        if cluster.has_overheads:
            names = [name for name in names if _library_has(name, op, grid)]
    else:
        _check_algorithm_applies(cluster, algorithm, op, gpus)
        names = [algorithm]
    schedules, refusals = [], []
    for name in names:
        try:
            schedules += ALGORITHMS[name].schedules(call.operation, grid)
        except DoesNotApplyError as refusal:
            refusals.append(refusal)
    if not schedules:
        raise refusals[0]
    return schedules


def fallbacks_for(cluster: Cluster, call: Call, job: Ints | None) -> Iterator[list[Schedule]]:
    """Yields what a framework can build from NCCL calls, if none of `schedules_for` has a route.

    If all domains have the same number of ranks, the first fallback runs in phases: inside each
    domain, and along each rail. The last fallback is NCCL's own algorithms, with other GPUs of the
    job forwarding each message that has no route.
    """
    ranks_per_domain = np.unique_counts(cluster.fabric.domain_of[call.groups[0]]).counts
    is_grid = not np.ptp(ranks_per_domain) and len(cluster.partitions_of(call.groups)) == 1
    if call.algorithm == "auto" and is_grid:
        for name in PHASED_ALGORITHMS:
            if call.operation.op in ALGORITHMS[name].ops:
                with suppress(DoesNotApplyError):
                    yield by_framework(schedules_for(cluster, call._replace(algorithm=name), job))
    yield by_framework(schedules_for(cluster, call, job))


def has_fallbacks(cluster: Cluster, call: Call) -> bool:
    """Whether a framework may step in where the call has no route.

    It never does if the user named one of NCCL's or DeepEP's algorithms.
    """
    allows_framework = call.algorithm in ("auto", *PHASED_ALGORITHMS, *BACKENDS)
    return allows_framework and may_need_framework(cluster, call.groups[0])


def by_framework(schedules: list[Schedule]) -> list[Schedule]:
    """Marks the schedules as built by a framework, which lets GPUs of the job forward for them."""
    return [replace(schedule, by_framework=True) for schedule in schedules]


def tried_by_auto(cluster: Cluster, op: str, gpus: Ints) -> list[str]:
    """Returns the algorithms that "auto" considers, before they are narrowed to the library's."""
    if len(cluster.partitions_of(gpus)) > 1:
        return list(BORDER_BACKENDS)
    is_worth_trying = {
        # PAT saves only some of a library's overheads.
        "pat": cluster.has_overheads,
        # Libraries gather pair by pair only where pairs of GPUs have their own links.
        "direct": op in PAIRWISE_OPERATIONS
        or (len(gpus) <= _MAX_DIRECT_RANKS and cluster.is_plain_graph),
        "spanning_trees": _is_irregular(cluster, gpus),
    }
    return [name for name in algorithms_for(op) if is_worth_trying.get(name, True)]


def _is_irregular(cluster: Cluster, gpus: Ints) -> bool:
    """Whether these ranks are joined by something other than a domain's links or a Clos."""
    spans_domains = np.ptp(cluster.fabric.domain_of[gpus]) > 0
    return cluster.is_plain_graph or (bool(spans_domains) and not cluster.is_clos)


def _library_has(name: str, op: str, grid: RankGrid) -> bool:
    n_domains = len(grid.by_domain)
    return bool(nccl_has(name, op, n_domains, meshed=grid.meshed, sharp=grid.network_reduces))


def _check_algorithm_applies(cluster: Cluster, name: str, op: str, gpus: Ints) -> None:
    partitions = cluster.partitions_of(gpus)
    if len(partitions) > 1 and not ALGORITHMS[name].crosses_vendors:
        vendors = ", ".join(cluster.partitions[number].domain.gpu.vendor for number in partitions)
        raise DoesNotApplyError(
            f"algorithm={name!r} belongs to a vendor's own library, which runs only inside that "
            f"vendor's cluster, but the ranks span {len(partitions)} parts ({vendors}). "
            f"Use {', '.join(BACKENDS)} or auto, or ranks within one part."
        )
    if op not in ALGORITHMS[name].ops:
        raise DoesNotApplyError(
            f"algorithm={name!r} has no {op}. Use {', '.join(algorithms_for(op))} or auto."
        )


def _check_partitions(cluster: Cluster, schedule: Schedule, gpus: Ints) -> None:
    """Refuses a built-in algorithm's schedule if its ranks were in other partitions than these."""
    if schedule.partition_of is None:
        if schedule.algorithm in BACKENDS and cluster.border is None:
            raise InputError(
                f"A {schedule.algorithm} schedule needs the host links of a mixed cluster, which "
                f"{cluster.name} does not have. Play it on a cluster from rs.mixed."
            )
        if not schedule.send_graph:
            _check_algorithm_applies(cluster, schedule.algorithm, schedule.op, gpus)
    elif not np.array_equal(cluster.fabric.partition_of[gpus], schedule.partition_of):
        raise InputError(
            f"This {schedule.algorithm} schedule was made for ranks in other parts of a cluster. "
            "Play it on a mixed cluster whose parts hold the same ranks."
        )
