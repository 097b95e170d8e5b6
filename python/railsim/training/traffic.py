"""Who sends how much to whom in a step."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ints, floats, sum_by_bin
from railsim._base.errors import InputError
from railsim.collectives.algorithms import ALGORITHMS
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.collectives.tuner import shapes
from railsim.schedules.goals import PAIRWISE
from railsim.schedules.traffic import Exchange
from railsim.training.jobs import Job
from railsim.training.workload import StepWriter

MAX_PAIRS = 50_000_000
_SCHEMA = {"src": pl.Int64, "dst": pl.Int64, "kind": pl.String, "bytes": pl.Float64}


def traffic_table(job: Job) -> pl.DataFrame:
    """The bytes that each GPU sends to each other in a step, before any relaying.

    Gathers count as the hierarchical algorithm sends them, whichever the tuner takes. So the table
    is the same on every network, and has no switch as an end.
    """
    step, repeats = StepWriter(job).in_brief()
    ops = step.ops
    moved = sum_by_bin(ops.call, ops.amount * repeats * ~ops.computes, len(ops.calls))
    tag = np.zeros(len(ops.calls), np.int64)
    tag[ops.call] = ops.tag
    tables = [pl.DataFrame(schema=_SCHEMA)]
    for number in np.flatnonzero(moved).tolist():
        for src, dst, share in _pairs(job, ops.calls[number]):
            columns = [src, dst, ops.tags[tag[number]], share * moved[number]]
            tables.append(pl.DataFrame(dict(zip(_SCHEMA, columns, strict=True)), _SCHEMA))
    merged = pl.concat(tables).group_by("src", "dst", "kind").sum()
    return _by_batch(job, merged).sort("src", "dst", "kind")


def _pairs(job: Job, call: Call) -> Iterator[tuple[Ints, Ints, Floats]]:
    fabric, op = job.cluster.fabric, call.operation.op
    if op == "all_to_all" and job.plan.n_gpus * job.plan.ep > MAX_PAIRS:
        raise InputError(
            f"ep={job.plan.ep} on {job.plan.n_gpus:,} GPUs has more than the limit of "
            f"{MAX_PAIRS:,} pairs to list. Use a smaller ep or dp."
        )
    examples, shape = shapes(fabric, call.groups)
    for number, example in enumerate(examples):
        grid, algorithm = RankGrid.of(job.cluster, call.groups[example]), "hierarchical"
        if grid.partitions or job.backend.carries_all:
            algorithm = job.backend.name
        elif op in PAIRWISE:
            algorithm = job.dispatch.algorithm if op == "all_to_all" else "direct"
        [schedule] = ALGORITHMS[algorithm].schedules(call.operation, grid)
        for pattern in (traffic.pattern for traffic in schedule.traffic):
            src, dst, share = pattern.onto(call.groups[shape == number]).pairs()
            kept = src != dst
            if isinstance(pattern, Exchange) and pattern.border_only:
                kept = fabric.partition_of[src] != fabric.partition_of[dst]
            yield src[kept], dst[kept], share[kept]


def _by_batch(job: Job, traffic: pl.DataFrame) -> pl.DataFrame:
    """A replica with a smaller batch sends that much less, except of weights and gradients."""
    if not (batches := job.plan.batch_per_replica):
        return traffic
    share = np.zeros(job.cluster.n_gpus)
    share[job.rank_map.gpus] = floats(batches)[:, None, None] / max(batches)
    scale = np.where(traffic["kind"] == "dp", 1.0, share[traffic["src"]])
    return traffic.with_columns(bytes=traffic["bytes"] * pl.Series(scale))
