"""Sets clusters side by side, with their prices and their times."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import polars as pl

from railsim._base.checks import is_list, shown
from railsim._base.choices import OperationName, RoutingName, TechnologyName
from railsim._base.errors import InputError, NoRouteError, TooLargeError
from railsim._base.notes import ProblemNote, merge_notes, notes_in_one_cell
from railsim._base.threads import on_all_cores
from railsim._base.units import format_time
from railsim.fabric import Cluster, check_cluster
from railsim.pricing import PricesLike, cost, load_prices
from railsim.reliability.long_runs import expected_goodput
from railsim.training import Model, Plan
from railsim.training.search.ranking import best_step
from railsim.workloads import Result, Settings, collective

_OPS: tuple[OperationName, ...] = ("all_reduce", "all_to_all")
# Polars cannot infer the type of a column that is null in every row.
_NULLABLE_COLUMNS: dict[str, Any] = {
    "technology": pl.String,
    "headroom": pl.Int64,
    "all_reduce": pl.Float64,
    "all_to_all": pl.Float64,
    "plan": pl.String,
    "step_time": pl.Float64,
    "mfu": pl.Float64,
    "goodput": pl.Float64,
    "notes": pl.String,
}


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
    """Compares clusters by the price and the power of their networks, and by their times.

    Where the posting of messages sets the time of an all-to-all, every network may use the
    `two_phase` algorithm if that is faster. Otherwise rail-only would win only because it is forced
    to use that algorithm.

    Args:
        clusters: The clusters to compare.
        model: A `Model` or its name. With a model, railsim also finds the best plan for training it
            on each cluster.
        global_batch: The number of sequences in one training step.
        size: The size of the collectives, in bytes or as text such as "1GiB".
        prices: The price list, as in `rs.cost`. "paper" has the Rail-only paper's prices and is the
            default, and "shop" has retail prices. A TOML file or a dict gives your own.
        technology: "infiniband", "roce" or "ultra_ethernet", to replace the technology of every
            cluster. By default each cluster keeps its own.
        queue_pairs: The number of queue pairs between two NICs, to replace that of every cluster.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths. By default each cluster's
            technology decides, except that a network that is not a Clos gets "nonminimal" unless
            its technology hashes.
        seed: The seed of the hash under "ecmp".
        tolerance: The relative error allowed in each time, in return for speed, as in
            `rs.collective`.

    Returns:
        A table with a row for each cluster, and the columns below. A figure is null if its traffic
        has no route or is too large to play, and `notes` then says why.

        - `name`, `gpus` and `technology` describe the cluster.
        - `switches`, `transceivers`, `dollars` and `watts` are for its network, as in `rs.cost`.
        - `headroom` is how many more GPUs fit before the network needs another tier of switches.
        - `all_reduce` and `all_to_all` are the times of those collectives on all GPUs, in seconds.
        - With a model, `plan` is the best plan, `step_time` is its step in seconds, and `mfu` is
          its model FLOPs utilization.
        - With a model, `goodput` is the share of the time that failures and checkpoints leave for
          training, by Daly's closed form.
        - `notes` has what the figures rest on, each note once and the most important first.

    Example:
        >>> clusters = [build("dgx-h100", gpus=256) for build in (rs.rail_only, rs.rail_optimized)]
        >>> table = rs.compare(clusters)
        >>> table.select("name", "switches").rows()
        [('rail-only', 4), ('rail-optimized', 12)]
        >>> [round(seconds * 1e3) for seconds in table["all_to_all"]]
        [23, 23]
    """
    table, _ = compare_with_notes(
        clusters,
        model,
        global_batch=global_batch,
        size=size,
        prices=prices,
        technology=technology,
        queue_pairs=queue_pairs,
        routing=routing,
        seed=seed,
        tolerance=tolerance,
    )
    return table


def compare_with_notes(
    clusters: Iterable[Cluster],
    model: Model | str | None,
    *,
    global_batch: int,
    size: float | str,
    prices: PricesLike,
    technology: TechnologyName | None = None,
    queue_pairs: int | None = None,
    routing: RoutingName | None,
    seed: int,
    tolerance: float | None,
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Returns the table of `compare`, and the notes of all its rows with each note listed once."""
    entries = [clusters] if isinstance(clusters, Cluster) else clusters
    checked = [check_cluster(entry, "clusters") for entry in entries] if is_list(entries) else []
    if not checked:
        raise InputError(f"{shown('clusters', clusters)} lists no cluster. Give one or more.")
    price_list = load_prices(prices)
    user_settings = Settings.checked(routing, seed, tolerance=tolerance)

    def row_of(cluster: Cluster) -> dict[str, Any]:
        bill = cost(cluster, prices=price_list)
        row: dict[str, Any] = {
            "name": cluster.name,
            "gpus": cluster.n_gpus,
            "technology": cluster.technology,
            "switches": bill.n_switches,
            "transceivers": bill.n_transceivers,
            "dollars": bill.dollars,
            "watts": bill.watts,
            "headroom": bill.headroom,
        }
        notes = [*cluster.notes, *bill.notes]
        settings = user_settings.for_comparing(cluster)
        if settings != user_settings:
            notes.append(f"{cluster.name} is not a Clos, so it is timed with routing='nonminimal'.")
        for op in _OPS:
            with _null_if_unplayable(row, notes, op):
                result = _fair_collective(cluster, op, size, settings)
                row[op] = result.time
                notes += result.notes
        if model is not None:
            with _null_if_unplayable(row, notes, "plan", "step_time", "mfu", "goodput"):
                step = best_step(cluster, model, global_batch=global_batch, settings=settings)
                row |= {"plan": plan_label(step.plan), "step_time": step.time, "mfu": step.mfu}
                notes += step.notes
                row["goodput"] = expected_goodput(cluster, step.plan.n_gpus)
        return row | {"notes": notes}

    compared = [cluster.with_technology(technology, queue_pairs=queue_pairs) for cluster in checked]
    rows = on_all_cores(row_of, compared, "clusters")
    types = {column: dtype for column, dtype in _NULLABLE_COLUMNS.items() if column in rows[0]}
    all_notes = merge_notes(*(row["notes"] for row in rows))
    cells = [row | {"notes": notes_in_one_cell(row["notes"])} for row in rows]
    return pl.DataFrame(cells, schema_overrides=types), all_notes


def plan_label(plan: Plan) -> str:
    """Writes a plan's degrees of parallelism in short, as in "tp8 pp4 dp16"."""
    degrees = {name: getattr(plan, name) for name in ("tp", "pp", "dp", "cp", "ep")}
    return " ".join(f"{name}{degree}" for name, degree in degrees.items() if degree > 1) or "1 GPU"


def _fair_collective(
    cluster: Cluster, op: OperationName, size: float | str, settings: Settings
) -> Result:
    """Times a collective, and tries `two_phase` too if posting messages is the bottleneck.

    Two phases post fewer messages, and a network must not win only because it forces their use.
    """
    result = collective(cluster, op, size, **vars(settings))
    if result.bottleneck == "messages" and result.algorithm == "direct":
        with suppress(InputError):
            two_phase = collective(cluster, op, size, algorithm="two_phase", **vars(settings))
            if two_phase.time < result.time:
                note = (
                    f"The {op} is timed with the two_phase algorithm, which a framework must "
                    f"provide. NCCL's own {op} would take {format_time(result.time)}, because it "
                    "posts so many messages."
                )
                return replace(two_phase, remarks=(note,))
    return result


@contextmanager
def _null_if_unplayable(row: dict[str, Any], notes: list[str], *columns: str) -> Iterator[None]:
    """Leaves columns null, with a note, if the block's traffic has no route or is too large."""
    row |= dict.fromkeys(columns)
    try:
        yield
    except (NoRouteError, TooLargeError) as error:
        first_missing = next(column for column in columns if row[column] is None)
        notes.append(ProblemNote(f"No {first_missing} is given. {error}"))
