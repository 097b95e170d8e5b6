"""Blast radius: what the loss of one part of each kind does."""

from typing import Any

import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import OperationName, SparePolicy
from railsim._base.errors import InputError, NoRouteError
from railsim._base.progress import Progress
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.reach import connected_gpus
from railsim.reliability.components import network_components, step_slowdown
from railsim.reliability.spares import (
    POLICIES,
    SPARES_ELSEWHERE,
    replace_failed,
    with_spare_domains,
)
from railsim.training import Model, Plan, Step, train_step
from railsim.workloads import collective

_OPS = ("all_reduce", "all_to_all")
_SCHEMA = {"part": pl.String, "count": pl.Int64, "gpus_lost": pl.Int64}


@Progress("Failing parts")
def blast_radius(
    cluster: Cluster,
    model: Model | str | None = None,
    plan: Plan | None = None,
    *,
    size: float | str = "1GiB",
    policy: SparePolicy = "spare_domain",
    recover: bool = True,
) -> pl.DataFrame:
    """For each kind of part: how many there are, the GPUs that one takes along, and the slowdowns.

    Collectives run over the GPUs that are left. With a model and a plan there is a `step` column,
    in time per token, where lost GPUs are replaced by `policy`. Null means that it cannot run.
    """
    policy = one_of("policy", policy, POLICIES)
    if (model is None) != (plan is None):
        raise InputError("A step needs both a model and a plan. Give both, or neither.")
    connected = connected_gpus(check_cluster(cluster))
    healthy = {op: surviving_time(cluster, op, size) for op in _OPS}
    step = train_step(cluster, model, plan) if model is not None and plan is not None else None
    near = int(step.gpus.flat[0]) if step else int(connected[0])
    rows = []
    for name, count, fault in _faults(cluster, near, len(connected)):
        damaged = cluster.fail(**fault, recover=recover)
        lost = len(connected) - len(connected_gpus(damaged))
        row: dict[str, Any] = {"part": name, "count": count, "gpus_lost": lost}
        for op, usual in healthy.items():
            time = surviving_time(damaged, op, size)
            row[op] = time / usual if time and usual else None
        if step:
            slowdown = None if lost else step_slowdown(damaged, step)
            row["step"] = slowdown or _after_replacing(cluster, step, policy, one_gpu=name == "GPU")
        rows.append(row)
    return pl.DataFrame(rows, schema=dict.fromkeys(rows[0], pl.Float64) | _SCHEMA)


def surviving_time(
    cluster: Cluster, op: OperationName, size: float | str, **options: Any
) -> float | None:
    """A collective's time over the GPUs that are still connected; None if it cannot run."""
    ranks = connected_gpus(cluster)
    try:
        return (
            collective(cluster, op, size, ranks=ranks, **options).time if len(ranks) > 1 else None
        )
    except NoRouteError:
        return None


def replacement_slowdown(cluster: Cluster, healthy: Step, policy: SparePolicy) -> float:
    """The time a token takes with one GPU replaced, over the healthy time."""
    if policy == "spare_domain":
        return 1.0
    model, plan = healthy.model, healthy.plan
    if policy in SPARES_ELSEWHERE and (roomy := with_spare_domains(cluster, plan)) is not cluster:
        cluster, healthy = roomy, train_step(roomy, model, plan)
    # The last GPU of a domain, so that the first spare is on another rail.
    lost = healthy.gpus[healthy.gpus < healthy.gpus.min() + cluster.domain.size].max()
    after = replace_failed(cluster.fail(gpus=[lost]), model, plan, policy=policy)
    return healthy.tokens_per_second / after.tokens_per_second


def _after_replacing(cluster: Cluster, step: Step, policy: SparePolicy, one_gpu: bool) -> float:
    """The step's slowdown once the lost GPUs are replaced.

    The loss of more than one GPU is always made up with whole domains.
    """
    return replacement_slowdown(cluster, step, policy if one_gpu else "spare_domain")


def _faults(cluster: Cluster, near: int, connected: int) -> list[tuple[str, int, dict[str, Any]]]:
    fabric = cluster.fabric
    faults: list[tuple[str, int, dict[str, Any]]] = [("GPU", cluster.n_gpus, {"gpus": [near]})]
    faults += [(part.name, part.count, part.example) for part in network_components(cluster, near)]
    if connected > cluster.domain.size and fabric.tier.any():
        rails = min(cluster.domain.nics, int(fabric.rails[near]))
        faults.append(("rail", rails, {"rails": [fabric.wired_rail[near]]}))
        faults.append(("domain", len(fabric.gpus_by_domain), {"domains": [fabric.domain_of[near]]}))
    return faults
