"""Times what each finding in an operator's fabric costs a collective."""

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
"""A set of findings that are repaired together."""
_NO_REPAIR = Repair()


class _RepairTimes(NamedTuple):
    """The columns that `check_wiring` adds to a finding."""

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
    has two costs: what repairing it would save today, and what it would cost as the only fault. Of
    two equal faults, neither has a `cost`, and both have a `cost_alone`.

    Both costs assume that the software steers traffic around a weak NIC, so that one NIC of eight
    at half speed costs 7%. NCCL by itself does not steer, and the same NIC then doubles the time.
    `cost_unsteered` is for that case.

    Args:
        cluster: A cluster that `rs.read_cluster` read from the output of `ibnetdiscover`.
        op: The collective to time: "all_reduce", "all_gather", "reduce_scatter", "all_to_all",
            "broadcast", "reduce" or "send_recv".
        size: The collective's size as nccl-tests counts it, in bytes or as text such as "1GiB".
        ranks: The GPUs that run the collective. By default all surviving GPUs run it.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the hash under "ecmp".

    Returns:
        The rows of `cluster.findings`, sorted by `cost` and then by `cost_alone`, the highest
        first. Besides `kind`, `host`, `nic`, `switch`, `port`, `peer`, `link` and `detail`, they
        have the columns below. Times are in seconds, and are null where the collective has no
        route.

        - `time` is the collective's time on the fabric as it is wired.
        - `cost` is `time` minus the time with only this finding repaired.
        - `cost_alone` is the time with all other findings repaired, minus `time_repaired`.
        - `time_repaired` is the time with every finding repaired.
        - `cost_unsteered` is `cost_alone` for software that does not move traffic away from a
          weak link.
        - `workload` describes the collective.

        A host's NICs that are on the wrong rails are repaired together, so each of their rows has
        the cost of them all.

    Raises:
        InputError: If the cluster was not read from an operator's file.

    Example:
        This writes the dump of four hosts under one leaf, where one link runs at half speed.

        >>> from pathlib import Path
        >>> leaf, adapters = ['Switch 64 "S-1" # "leaf0"'], []
        >>> for port in range(1, 33):
        ...     nic = f"dgx{(port - 1) // 8} mlx5_{(port - 1) % 8}"
        ...     rate = "4xHDR" if nic == "dgx1 mlx5_3" else "4xNDR"
        ...     leaf.append(f'[{port}] "H-{port}"[1] # "{nic}" {rate}')
        ...     adapters.append(f'Ca 1 "H-{port}" # "{nic}"')
        ...     adapters.append(f'[1] "S-1"[{port}] # "leaf0" {rate}')
        >>> _ = Path("fabric.txt").write_text("\\n".join(leaf + adapters))
        >>> cluster = rs.read_cluster("fabric.txt", like="dgx-h100")
        >>> [finding] = rs.check_wiring(cluster).to_dicts()
        >>> finding["kind"], finding["host"], finding["nic"]
        ('slow link', 'dgx1', 'mlx5_3')
        >>> round(finding["cost_unsteered"] / finding["time_repaired"], 1)
        1.0
    """
    inventory = check_cluster(cluster).inventory
    if inventory is None:
        raise InputError(
            f"{cluster.name} was not read from an operator's file, so it has no cables to check. "
            "Give rs.read_cluster the output of ibnetdiscover."
        )
    request = Request.checked(cluster, op, size, ranks, 0)

    def time_after(as_wired: Cluster, repair: Repair) -> float | None:
        fixed = repaired(as_wired, [finding for finding in inventory.findings if finding in repair])
        try:
            return collective(fixed, op, size, ranks=request.gpus, routing=routing, seed=seed).time
        except NoRouteError:
            return None

    rows = _time_repairs(_repair_of_each(inventory.findings), cluster, time_after)
    times = pl.DataFrame(rows, schema=dict.fromkeys(_RepairTimes._fields, pl.Float64), orient="row")
    workload = f"{request.op} of {format_size(request.size)} on {len(request.gpus):,} GPUs"
    table = cluster.findings.hstack(times).with_columns(workload=pl.lit(workload))
    return table.sort("cost", "cost_alone", descending=True, maintain_order=True)


class _RepairTimer:
    """Times the collective after a repair, and never times the same repair twice.

    It starts by timing the fully repaired fabric, and each fault as the only one that is left.
    """

    def __init__(self, repairs: list[Repair], time_after: Callable[[Repair], float | None]) -> None:
        self._time_after = time_after
        self._full_repair = _NO_REPAIR.union(*repairs)
        self.times: dict[Repair, float | None] = {}
        self.simulate([self._full_repair, *(self._full_repair - repair for repair in repairs)])

    def simulate(self, repairs: Iterable[Repair]) -> None:
        """Adds the time after each of these repairs to `times`."""
        new = [repair for repair in dict.fromkeys(repairs) if repair not in self.times]
        self.times.update(zip(new, on_all_cores(self._time_after, new, "repairs"), strict=True))

    @property
    def time_repaired(self) -> float | None:
        return self.times[self._full_repair]

    def time_with_only(self, findings: Repair) -> float | None:
        """Returns the time with all findings repaired except these."""
        return self.times[self._full_repair - findings]

    def cost_alone(self, findings: Repair) -> float | None:
        return _time_saved(self.time_with_only(findings), self.time_repaired)


def _time_repairs(
    repairs: list[Repair], cluster: Cluster, time_after: Callable[[Cluster, Repair], float | None]
) -> list[_RepairTimes]:
    """Computes the costs of each repair, with few simulations of a fabric that has many faults.

    A fabric with one fault is quick to simulate, and a fabric with many is slow. So each fault is
    first timed as the only one. If it is then as slow as the whole fabric, it is a bottleneck.
    While a bottleneck stays, no other repair can save anything, so those need no simulation.
    """
    if not repairs:
        return []
    steered = _RepairTimer(repairs, partial(time_after, cluster))
    unsteered = _RepairTimer(repairs, partial(time_after, cluster.fail(recover=False)))
    steered.simulate([_NO_REPAIR])
    as_wired = steered.times[_NO_REPAIR]
    bottlenecks = {
        repair for repair in repairs if _time_saved(as_wired, steered.time_with_only(repair)) == 0
    }
    steered.simulate(repair for repair in repairs if not bottlenecks - {repair})
    return [
        _RepairTimes(
            time=as_wired,
            cost=_time_saved(as_wired, steered.times.get(repair, as_wired)),
            cost_alone=steered.cost_alone(repair),
            time_repaired=steered.time_repaired,
            cost_unsteered=unsteered.cost_alone(repair),
        )
        for repair in repairs
    ]


def _repair_of_each(findings: Sequence[Finding]) -> list[Repair]:
    """Returns the repair that each finding belongs to.

    Swapped cables can only be swapped back together, so a host's wrong rails make one repair. Any
    other finding is repaired alone.
    """
    keys: list[Hashable] = [
        finding.host if finding.kind == "wrong rail" else finding for finding in findings
    ]
    findings_by_key = defaultdict(list)
    for key, finding in zip(keys, findings, strict=True):
        findings_by_key[key].append(finding)
    return [frozenset(findings_by_key[key]) for key in keys]


def _time_saved(before: float | None, after: float | None) -> float | None:
    if before is None or after is None:
        return None
    return before - after if abs(before - after) > _ROUNDING * after else 0.0
