"""Clusters side by side."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import polars as pl

from railsim._base.checks import is_list, shown
from railsim._base.choices import OperationName, RoutingName, TechnologyName
from railsim._base.errors import InputError, NoRouteError, TooLargeError
from railsim._base.notes import notes_in_one_cell
from railsim._base.threads import on_all_cores
from railsim._base.units import format_time
from railsim.fabric import Cluster, check_cluster
from railsim.pricing import PricesLike, cost, load_prices
from railsim.reliability.long_runs import expected_goodput
from railsim.training import Model, Plan
from railsim.training.search.ranking import best_step
from railsim.workloads import Result, Settings, collective

_OPS = ("all_reduce", "all_to_all")
_TYPES: dict[str, Any] = dict.fromkeys([*_OPS, "step_time", "mfu", "goodput"], pl.Float64)
_TYPES |= dict.fromkeys(["technology", "plan", "notes"], pl.String) | {"headroom": pl.Int64}


def compare(
    clusters: Iterable[Cluster],
    model: Model | str | None = None,
    *,
    global_batch: int = 4096,
    size: float | str = "1GiB",
    prices: PricesLike = None,
    technology: TechnologyName | None = None,
    queue_pairs: int | None = None,
    routing: RoutingName | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> pl.DataFrame:
    """One row for each cluster: its network's parts, dollars and watts, and its collectives' times.

    With a model, also the best plan on each, its step time and MFU, and its goodput as `advise`
    has it. A figure is null where its traffic has no route or is too large to play, and `notes`
    says which.

    `technology` and `queue_pairs` replace those of all the clusters. A network that is no Clos and
    does not hash is routed off its shortest paths too, unless you name a `routing`. The other
    options are `collective`'s.
    """
    given = [clusters] if isinstance(clusters, Cluster) else clusters
    listed = [check_cluster(one, "clusters") for one in given] if is_list(given) else []
    if not listed:
        raise InputError(f"{shown('clusters', clusters)} lists no cluster. Give one or more.")
    priced, asked = load_prices(prices), Settings.checked(routing, seed, tolerance=tolerance)

    def row_of(cluster: Cluster) -> dict[str, Any]:
        bill, settings = cost(cluster, prices=priced), asked.fair_to(cluster)
        row: dict[str, Any] = {"name": cluster.name, "gpus": cluster.n_gpus}
        row["technology"] = cluster.technology
        row |= {"switches": bill.n_switches, "transceivers": bill.n_transceivers}
        row |= {"dollars": bill.dollars, "watts": bill.watts, "headroom": bill.headroom}
        notes = [*cluster.notes, *bill.notes]
        if settings != asked:
            notes.append(f"{cluster.name} is no Clos, so it is timed with routing='nonminimal'.")
        for op in _OPS:
            with _or_null(row, notes, op):
                result = _played(cluster, op, size, **vars(settings))
                row[op] = result.time
                notes += result.notes
        if model is not None:
            with _or_null(row, notes, "plan", "step_time", "mfu", "goodput"):
                step = best_step(cluster, model, global_batch=global_batch, settings=settings)
                row |= {"plan": plan_label(step.plan), "step_time": step.time, "mfu": step.mfu}
                notes += step.notes
                row["goodput"] = expected_goodput(cluster, step.plan.n_gpus)
        return row | {"notes": notes_in_one_cell(tuple(dict.fromkeys(notes)))}

    alike = [one.with_technology(technology, queue_pairs=queue_pairs) for one in listed]
    rows = on_all_cores(row_of, alike, "clusters")
    return pl.DataFrame(
        rows, schema_overrides={name: _TYPES[name] for name in rows[0] if name in _TYPES}
    )


def _played(cluster: Cluster, op: OperationName, size: float | str, **options: Any) -> Result:
    """Two phases post fewer messages. A network must not win only because it forces them."""
    result = collective(cluster, op, size, **options)
    if result.bottleneck == "messages" and result.algorithm == "direct":
        with suppress(InputError):
            phased = collective(cluster, op, size, algorithm="two_phase", **options)
            if phased.time < result.time:
                note = f"NCCL's own {op} takes {format_time(result.time)}, set by its messages. "
                return replace(phased, remarks=(f"{note}This is two_phase, by a framework.",))
    return result


@contextmanager
def _or_null(row: dict[str, Any], notes: list[str], *columns: str) -> Iterator[None]:
    """A question that has no route, or is too large, leaves its columns null and says why."""
    row |= dict.fromkeys(columns)
    try:
        yield
    except (NoRouteError, TooLargeError) as error:
        notes.append(f"No {next(name for name in columns if row[name] is None)}: {error}")


def plan_label(plan: Plan) -> str:
    degrees = {name: getattr(plan, name) for name in ("tp", "pp", "dp", "cp", "ep")}
    return " ".join(f"{name}{degree}" for name, degree in degrees.items() if degree > 1) or "1 GPU"
