"""What each finding in an operator's fabric costs in time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import polars as pl

from railsim._base.choices import OperationName, RoutingName
from railsim._base.errors import InputError, NoRouteError
from railsim._base.progress import Progress
from railsim._base.threads import on_all_cores
from railsim._base.units import format_size
from railsim.collectives.request import Request
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.survey.findings import Finding
from railsim.fabric.survey.repair import repaired
from railsim.workloads import collective

# Two times that differ by less than this share differ only in their rounding.
_ROUNDING = 1e-9

Repair = frozenset[Finding]
"""Findings that are put right together."""


class _RepairTimes(NamedTuple):
    time: float | None
    cost: float | None
    cost_alone: float | None
    time_repaired: float | None
    cost_unsteered: float | None


@Progress("Timing repairs")
def check_wiring(
    cluster: Cluster,
    op: OperationName = "all_to_all",
    size: float | str = "1GiB",
    *,
    ranks: Iterable[int] | None = None,
    routing: RoutingName | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """Lists what looks miswired in an operator's fabric, with what each finding costs in time.

    A collective waits for its slowest link, so one fault can hide another. Each finding therefore
    has what its repair saves today, and also what it would cost as the only fault.

    Args:
        cluster: A cluster that `read_cluster` read from the output of `ibnetdiscover`.
        op: The collective to time, as in `collective`.
        size: Its size, as in nccl-tests.
        ranks: The GPUs that run it. By default, all that survive.
        routing: As in `collective`. By default, that of the cluster's technology.
        seed: For routes that are hashed.

    Returns:
        The rows of `cluster.findings`, the costliest first, with these further columns in seconds.
        A time is null where the collective has no route.

        - `time`: the collective as wired.
        - `cost`: that, less the time with this one finding repaired.
        - `cost_alone`: the time with all the others repaired, less `time_repaired`.
        - `time_repaired`: the collective with every finding repaired.
        - `cost_unsteered`: as `cost_alone`, for software that does not move traffic away from a
          weak link. NCCL by itself does not, so it loses this much to a slow NIC.

        The column `workload` names the collective. A host's NICs that are on the wrong rails are
        repaired together, so each of their rows has the cost of them all.

    Raises:
        InputError: The cluster was not read from an operator's file.

    Example:
        With the dump of a fabric in `fabric.ibnetdiscover`::

            cluster = rs.read_cluster("fabric.ibnetdiscover", like="dgx-h100")
            rs.check_wiring(cluster).select("detail", "cost", "cost_alone")
    """
    if (inventory := check_cluster(cluster).inventory) is None:
        raise InputError(
            f"{cluster.name} was not read from an operator's file, so it has no cables to check. "
            "Give rs.read_cluster the output of ibnetdiscover."
        )
    request = Request.checked(cluster, op, size, ranks, 0)

    def time_after(wired: Cluster, repair: Repair) -> float | None:
        mended = repaired(wired, [one for one in inventory.findings if one in repair])
        try:
            return collective(mended, op, size, ranks=request.gpus, routing=routing, seed=seed).time
        except NoRouteError:
            return None

    rows = _costs(_repairs(inventory.findings), cluster, time_after)
    workload = f"{request.op} of {format_size(request.size)} on {len(request.gpus):,} GPUs"
    table = cluster.findings.hstack(
        pl.DataFrame(rows, schema=dict.fromkeys(_RepairTimes._fields, pl.Float64), orient="row")
    )
    table = table.with_columns(workload=pl.lit(workload))
    return table.sort("cost", "cost_alone", descending=True, maintain_order=True)


class _Timer:
    """Times the collective after each set of repairs once, starting with each as the only fault."""

    def __init__(self, repairs: list[Repair], time_after: Callable[[Repair], float | None]) -> None:
        self._time_after, self.everything = time_after, Repair().union(*repairs)
        self.times: dict[Repair, float | None] = {}
        self.simulate([self.everything, *(self.everything - own for own in repairs)])

    def simulate(self, cases: Iterable[Repair]) -> None:
        new = [case for case in dict.fromkeys(cases) if case not in self.times]
        self.times.update(zip(new, on_all_cores(self._time_after, new, "repairs"), strict=True))

    def alone(self, own: Repair) -> float | None:
        """The time with only these findings left."""
        return self.times[self.everything - own]

    def cost_alone(self, own: Repair) -> float | None:
        return _saving(self.alone(own), self.times[self.everything])


def _costs(
    repairs: list[Repair], cluster: Cluster, time_after: Callable[[Cluster, Repair], float | None]
) -> list[_RepairTimes]:
    """A fabric with one fault is quick to simulate, and one with many is slow.

    So each finding is first timed as the only fault. If one is then as slow as the whole fabric,
    no other repair can save anything while it stays, and those need not be simulated.
    """
    if not repairs:
        return []
    steered = _Timer(repairs, partial(time_after, cluster))
    unsteered = _Timer(repairs, partial(time_after, cluster.fail(recover=False)))
    steered.simulate([Repair()])
    wired = steered.times[Repair()]
    decisive = {own for own in repairs if _saving(wired, steered.alone(own)) == 0}
    steered.simulate(own for own in repairs if decisive <= {own})
    return [
        _RepairTimes(
            time=wired,
            cost=_saving(wired, steered.times.get(own, wired)),
            cost_alone=steered.cost_alone(own),
            time_repaired=steered.times[steered.everything],
            cost_unsteered=unsteered.cost_alone(own),
        )
        for own in repairs
    ]


def _repairs(findings: Sequence[Finding]) -> list[Repair]:
    """For each finding, those that are repaired with it. Swapped cables can only swap back."""
    keys: list[Hashable] = [one.host if one.kind == "wrong rail" else one for one in findings]
    together = defaultdict(list)
    for key, finding in zip(keys, findings, strict=True):
        together[key].append(finding)
    return [frozenset(together[key]) for key in keys]


def _saving(before: float | None, after: float | None) -> float | None:
    if before is None or after is None:
        return None
    return before - after if abs(before - after) > _ROUNDING * after else 0.0
