"""Measures the blast radius of each kind of part: what the loss of one such part does."""

from typing import Any, NamedTuple, get_args

import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import OperationName, SparePolicy
from railsim._base.errors import InputError, NoRouteError
from railsim._base.progress import Progress
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.reach import connected_gpus
from railsim.reliability.components import network_components, step_slowdown
from railsim.reliability.spares import replacement_slowdown
from railsim.training import Model, Plan, train_step
from railsim.workloads import collective

_OPS: tuple[OperationName, ...] = ("all_reduce", "all_to_all")
# The other columns are slowdowns.
_COLUMN_TYPES = {"part": pl.String, "count": pl.Int64, "gpus_lost": pl.Int64}


class _PartToFail(NamedTuple):
    name: str
    n_in_cluster: int
    fault: dict[str, Any]
    """The arguments of `Cluster.fail` that fail one such part."""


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
    """Fails one part of each kind in turn, and measures the GPUs lost and the slowdown.

    The kinds are a GPU, a NIC, a cable and a switch of each tier, a rail and a domain, as far as
    the cluster has them.

    Args:
        cluster: The cluster whose parts are failed.
        model: A `Model` or its name, to time a training step as well. It needs a `plan`.
        plan: How that model is split over the GPUs.
        size: The size of the collectives, in bytes or as text such as "1GiB".
        policy: How the step replaces a single lost GPU: "spare_domain", "same_rail", "any_gpu",
            "optical" or "drop_replica", as in `rs.replace_failed`. The GPUs that any other part
            cuts off are always replaced by spare domains.
        recover: Whether software rebalances traffic around the fault, as in `Cluster.fail`.

    Returns:
        A table with a row for each kind of `part`, and these other columns.

        - `count` is how many such parts the cluster has.
        - `gpus_lost` is how many GPUs are lost or cut off when one of them fails.
        - `all_reduce` and `all_to_all` are the collective's time on the remaining GPUs, divided by
          its healthy time. They are null if the collective cannot run.
        - `step` is the training time for each token, divided by the healthy time. It is there only
          with a model and a plan.

    Raises:
        InputError: If only one of `model` and `plan` is given, or `policy` finds no spare.

    Example:
        On a fat tree, a leaf switch takes all the GPUs under it along.

        >>> cluster = rs.fat_tree("dgx-h100", gpus=64, radix=32).ideal()
        >>> table = rs.blast_radius(cluster)
        >>> table.filter(part="leaf switch").select("count", "gpus_lost").row(0)
        (4, 16)
        >>> round(table.filter(part="NIC")["all_to_all"][0], 2)
        1.14
    """
    policy = one_of("policy", policy, get_args(SparePolicy))
    if (model is None) != (plan is None):
        raise InputError("A step needs both a model and a plan. Give both, or neither.")
    connected = connected_gpus(check_cluster(cluster))
    healthy_times = {op: _time_on_connected_gpus(cluster, op, size) for op in _OPS}
    step = train_step(cluster, model, plan) if model is not None and plan is not None else None
    # The failed parts are chosen near a GPU that is in use, so that they matter.
    near_gpu = int(step.gpus.flat[0]) if step else int(connected[0])
    rows = []
    for part in _parts_to_fail(cluster, near_gpu, len(connected)):
        damaged = cluster.fail(**part.fault, recover=recover)
        gpus_lost = len(connected) - len(connected_gpus(damaged))
        row: dict[str, Any] = {"part": part.name, "count": part.n_in_cluster}
        row["gpus_lost"] = gpus_lost
        for op, healthy_time in healthy_times.items():
            time = _time_on_connected_gpus(damaged, op, size)
            row[op] = time / healthy_time if time and healthy_time else None
        if step:
            row["step"] = None if gpus_lost else step_slowdown(damaged, step)
            if not row["step"]:
                replacing: SparePolicy = policy if part.name == "GPU" else "spare_domain"
                row["step"] = replacement_slowdown(cluster, step, replacing)
        rows.append(row)
    return pl.DataFrame(rows, schema=dict.fromkeys(rows[0], pl.Float64) | _COLUMN_TYPES)


def _time_on_connected_gpus(cluster: Cluster, op: OperationName, size: float | str) -> float | None:
    """Times a collective on the GPUs that are still connected, or returns None if it cannot run."""
    ranks = connected_gpus(cluster)
    if len(ranks) < 2:
        return None
    try:
        return collective(cluster, op, size, ranks=ranks).time
    except NoRouteError:
        return None


def _parts_to_fail(cluster: Cluster, near_gpu: int, n_connected: int) -> list[_PartToFail]:
    fabric = cluster.fabric
    parts = [_PartToFail("GPU", cluster.n_gpus, {"gpus": [near_gpu]})]
    for component in network_components(cluster, near_gpu):
        parts.append(_PartToFail(component.name, component.count, component.example_fault))
    has_switches_between_domains = n_connected > cluster.domain.size and fabric.tier.any()
    if has_switches_between_domains:
        n_rails = min(cluster.domain.nics, int(fabric.rails[near_gpu]))
        n_domains = len(fabric.gpus_by_domain)
        parts.append(_PartToFail("rail", n_rails, {"rails": [fabric.wired_rail[near_gpu]]}))
        parts.append(_PartToFail("domain", n_domains, {"domains": [fabric.domain_of[near_gpu]]}))
    return parts
