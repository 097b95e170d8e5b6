"""How many bytes each GPU sends to each other GPU in a step."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from railsim._base.columns import Floats, Ints, floats, sum_by_bin
from railsim._base.errors import InputError
from railsim.collectives.algorithms import ALGORITHMS
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Call
from railsim.collectives.tuner import group_shapes
from railsim.schedules.goals import PAIRWISE_OPERATIONS
from railsim.schedules.traffic import Exchange
from railsim.training.jobs import PlacedJob
from railsim.training.workload import StepWriter

MAX_PAIRS = 50_000_000
_SCHEMA = {"src": pl.Int64, "dst": pl.Int64, "kind": pl.String, "bytes": pl.Float64}


def traffic_table(job: PlacedJob) -> pl.DataFrame:
    """Lists the bytes that each GPU sends to each other GPU in a step, before any relaying.

    Gathers and reductions count as the hierarchical algorithm sends them, whichever algorithm the
    tuner picks. So the table is the same on every network, and no switch sends or receives.
    """
    step, repeats = StepWriter(job).write_shortened()
    ops = step.ops
    bytes_by_call = sum_by_bin(ops.call, ops.amount * repeats * ~ops.computes, len(ops.calls))
    tag_by_call = np.zeros(len(ops.calls), np.int64)
    tag_by_call[ops.call] = ops.tag
    tables = [pl.DataFrame(schema=_SCHEMA)]
    for call in np.flatnonzero(bytes_by_call).tolist():
        kind = ops.tags[tag_by_call[call]]
        for src, dst, share in _flows(job, ops.calls[call]):
            columns = {"src": src, "dst": dst, "kind": kind, "bytes": share * bytes_by_call[call]}
            tables.append(pl.DataFrame(columns, _SCHEMA))
    merged = pl.concat(tables).group_by("src", "dst", "kind").sum()
    return _scaled_by_batch(job, merged).sort("src", "dst", "kind")


def _flows(job: PlacedJob, call: Call) -> Iterator[tuple[Ints, Ints, Floats]]:
    """Yields the senders, the receivers and the shares of the call's size, pattern by pattern."""
    fabric = job.cluster.fabric
    op = call.operation.op
    if op == "all_to_all" and job.plan.n_gpus * job.plan.ep > MAX_PAIRS:
        raise InputError(
            f"ep={job.plan.ep} on {job.plan.n_gpus:,} GPUs has more than the limit of "
            f"{MAX_PAIRS:,} pairs to list. Use a smaller ep or dp."
        )
    example_groups, shape_of_group = group_shapes(fabric, call.groups)
    for shape, example in enumerate(example_groups):
        grid = RankGrid.of(job.cluster, call.groups[example])
        [schedule] = ALGORITHMS[_counted_algorithm(job, op, grid)].schedules(call.operation, grid)
        for pattern in (traffic.pattern for traffic in schedule.traffic):
            src, dst, share = pattern.onto(call.groups[shape_of_group == shape]).pairs()
            if isinstance(pattern, Exchange) and pattern.border_only:
                is_sent = fabric.partition_of[src] != fabric.partition_of[dst]
            else:
                is_sent = src != dst
            yield src[is_sent], dst[is_sent], share[is_sent]


def _counted_algorithm(job: PlacedJob, op: str, grid: RankGrid) -> str:
    """Names the algorithm whose traffic the table lists for a group."""
    if grid.partitions or job.backend.carries_all:
        return job.backend.name
    if op == "all_to_all":
        return job.dispatch.algorithm
    return "direct" if op in PAIRWISE_OPERATIONS else "hierarchical"


def _scaled_by_batch(job: PlacedJob, traffic: pl.DataFrame) -> pl.DataFrame:
    """Scales down what replicas with smaller batches send, except for weights and gradients."""
    if not (batches := job.plan.batch_per_replica):
        return traffic
    scale_by_gpu = np.zeros(job.cluster.n_gpus)
    scale_by_gpu[job.rank_map.gpus] = floats(batches)[:, None, None] / max(batches)
    scale = np.where(traffic["kind"] == "dp", 1.0, scale_by_gpu[traffic["src"]])
    return traffic.with_columns(bytes=traffic["bytes"] * pl.Series(scale))
