"""Every plan worth trying for a model, a batch and a number of GPUs, and every placement of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints
from railsim._base.divisors import divisors
from railsim.llm.groups import usual_etp
from railsim.llm.memory import memory_held
from railsim.llm.model import Model
from railsim.llm.plan import RECOMPUTE, Plan, even_layers, tensor_degrees
from railsim.llm.plan_table import Plans, typical_stages

MAX_MICROBATCH = 64
INTERLEAVES = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16]
SHORTEST_CONTEXT = 128
_SHARDS = (2, 8, 32, 128)
# A plan that cannot use every GPU must use this share of the most that any can.
_FULLNESS = 0.75
# An interleaved stage's longest chunk over its mean. Less even chunks stall the pipeline.
_UNEVENNESS = 1.15


Kind = Callable[[Plan | Plans], Any]
"""Sorts plans into kinds, which the closed form gets wrong alike."""


def as_one(plan: Plan | Plans) -> Any:
    return 0 * plan.tp


def by_zero(plan: Plan | Plans) -> Any:
    """Its ZeRO stage, where 0 counts as 1: the two send about the same bytes."""
    return np.maximum(plan.zero, 1)


def by_depth(plan: Plan | Plans) -> Any:
    return plan.pp


def by_shape(plan: Plan | Plans) -> Any:
    """Its tp, and whether it has a pipeline, a split sequence and spread experts."""
    return 8 * plan.tp + 4 * (plan.pp > 1) + 2 * (plan.cp > 1) + (plan.ep > 1)


def valid_plans(like: Plans, gpus: int, fixed: Mapping[str, int], *, leave_idle: bool) -> Plans:
    """All degrees, microbatches and interleavings that divide the model and the batch.

    Columns in `fixed` take only that value. `recompute` and `zero` are left for `lightest`.
    """
    model, common = like.model, like.common
    rows = _degrees(model, common.global_batch, gpus, fixed, leave_idle)
    rows = _crossed(rows, "ep", divisors(model.experts or 1), fixed)
    # Experts are whole, or split by what ep leaves of tp, which 0 stands for here.
    rows = _crossed(rows, "etp", [0, 1] if model.experts else [0], fixed)
    usual = usual_etp(rows["tp"], rows["ep"])
    is_new = (rows["etp"] != usual) | ("etp" in fixed)
    rows["etp"] = np.where(rows["etp"] > 0, rows["etp"], usual)
    rows["dp_shard"] = np.full_like(usual, fixed["dp_shard"]) if "dp_shard" in fixed else rows["dp"]
    divides = rows["tp"] * rows["cp"] * rows["dp"] % (rows["ep"] * rows["etp"]) == 0
    rows = _kept(rows, is_new & divides & (rows["dp"] % rows["dp_shard"] == 0))
    sizes = [n for n in divisors(common.global_batch) if n <= MAX_MICROBATCH]
    rows = _crossed(rows, "microbatch", sizes, fixed)
    rows = _kept(rows, common.global_batch % (rows["dp"] * rows["microbatch"]) == 0)
    rows = _crossed(rows, "interleave", INTERLEAVES, fixed)
    v, pp = rows["interleave"], rows["pp"]
    layers = -(-model.layers // pp)
    even = -(-layers // v) * v <= _UNEVENNESS * layers
    # Where dense and MoE layers alternate, other chunks would put the experts on a few stages.
    even &= (model.moe_every == 1) | (layers % (v * model.moe_every) == 0)
    count = common.global_batch // (rows["dp"] * rows["microbatch"])
    fills = even & (pp > 1) & (count >= pp)
    ends_alone = (pp > 1) & (v * pp <= model.layers + 2) & (v > 1)
    runs = ((v * pp <= model.layers) | ends_alone) & ((v == 1) | fills | ("interleave" in fixed))
    runs &= v <= even_layers(model, pp, pp - 1) + 1
    if like.pipeline.copies > 1:
        runs &= (v == 1) & (pp % 2 == 0) & (count % 2 == 0) & (count >= 2 * pp)
    columns: dict[str, Any] = _kept(rows, runs)
    return replace(like, zero=0 * columns["tp"], recompute=0 * columns["tp"], **columns)


def _degrees(
    model: Model, batch: int, gpus: int, fixed: Mapping[str, int], leave_idle: bool
) -> dict[str, Ints]:
    contexts = [
        n for n in divisors(model.seq_len) if n == 1 or n * SHORTEST_CONTEXT <= model.seq_len
    ]
    # Of the depths that give the fullest stage as many layers, only the least is worth trying.
    depths = {-(-model.layers // n) for n in range(1, model.layers + 1)} if leave_idle else set()
    depths |= {n for n in divisors(gpus) if n <= model.layers}
    rows = {"tp": ints([fixed["tp"]] if "tp" in fixed else tensor_degrees(model))}
    rows = _crossed(_crossed(rows, "cp", contexts, fixed), "pp", sorted(depths), fixed)
    replica = rows["tp"] * rows["cp"] * rows["pp"]
    options = ints(
        [fixed["dp"]] if "dp" in fixed else divisors(batch // fixed.get("microbatch", 1))
    )
    largest = np.searchsorted(options, gpus // replica, side="right") - 1
    rows["dp"] = options[largest]
    used = np.where(largest >= 0, replica * rows["dp"], 0)
    least = max(_FULLNESS * used.max(), 1) if leave_idle else gpus
    return _kept(rows, used >= least)


def _crossed(
    rows: dict[str, Ints], name: str, values: list[int], fixed: Mapping[str, int]
) -> dict[str, Ints]:
    values = [fixed[name]] if name in fixed else values
    repeated = {column: np.repeat(old, len(values)) for column, old in rows.items()}
    return repeated | {name: np.tile(ints(values), len(rows["tp"]))}


def _kept(rows: dict[str, Ints], keep: Bools) -> dict[str, Ints]:
    return {name: column[keep] for name, column in rows.items()}


def lightest(plans: Plans, memory: float, fixed: Mapping[str, int]) -> tuple[Plans, float]:
    """The plans that fit, and the least memory that any needs.

    More recomputation, or ZeRO 2 or 3, is never faster, so a plan gets them only where it does not
    fit without. ZeRO 0 and 1 are both kept: one sums in a single call, the other updates less.
    """
    modes = [fixed["recompute"]] if "recompute" in fixed else range(len(RECOMPUTE))
    found, least = [], math.inf
    is_shared = (plans.cp * plans.dp > 1) | ("zero" in fixed or "dp_shard" in fixed)
    modes_left = np.full(len(plans), len(RECOMPUTE))
    for zero in [fixed["zero"]] if "zero" in fixed else range("dp_shard" in fixed, 4):
        for mode in modes:
            rows = np.flatnonzero((modes_left > mode) & (is_shared | (zero == 0)))
            needed = _memory(_with(plans.take(rows), zero, mode))
            least = min(least, needed.min(initial=math.inf))
            fitting = rows[needed <= memory]
            modes_left[fitting] = mode
            found.append(np.stack([fitting, 0 * fitting + zero, 0 * fitting + mode]))
        if zero == 0:
            modes_left[:] = len(RECOMPUTE)
    rows, zeros, recomputes = np.concatenate(found, axis=1)
    chosen = replace(plans.take(rows), zero=zeros, recompute=recomputes)
    return chosen if "dp_shard" in fixed else _with_hybrids(chosen, memory), least


def _with_hybrids(plans: Plans, memory: float) -> Plans:
    """The plans, and each of ZeRO 2 or 3 again, sharded over the fewest replicas it fits on."""
    rows, shards = [np.arange(len(plans))], [plans.dp_shard]
    left = np.flatnonzero(plans.zero > 1)
    for shard in _SHARDS:
        tried = left[(plans.dp[left] % shard == 0) & (plans.dp[left] > shard)]
        fitting = tried[_memory(replace(plans.take(tried), dp_shard=0 * tried + shard)) <= memory]
        left = np.setdiff1d(left, fitting)
        rows.append(fitting)
        shards.append(0 * fitting + shard)
    return replace(plans.take(np.hstack(rows)), dp_shard=np.hstack(shards))


def _with(plans: Plans, zero: int, recompute: int) -> Plans:
    return replace(plans, zero=0 * plans.tp + zero, recompute=0 * plans.tp + recompute)


def _memory(plans: Plans) -> Floats:
    return floats(memory_held(plans, typical_stages(plans)).max(axis=0, initial=0))


def placements(plans: Plans, size: int, domains: int) -> tuple[Ints, Ints]:
    """Each way to fill a domain: the plan's row, and its tp, cp, dp and pp inside the domain."""
    ways = [_fillings(tuple(row), size, domains) for row in plans.degrees.T.tolist()]
    rows = Ragged.from_lengths([], [len(way) for way in ways]).row_of_value
    return rows, np.concatenate(ways).T


@lru_cache(maxsize=50_000)
def _fillings(degrees: tuple[int, ...], size: int, domains: int) -> Ints:
    """The ways to fill a domain with these degrees.

    It keeps only those that no dimension could add to, since a domain is there to be used.
    """
    gpus = math.prod(degrees)
    ways = ints(list(_within(degrees, size)))
    blocks = ways.prod(axis=1)
    ways = ways[size // blocks * blocks * domains >= gpus]
    blocks = ways.prod(axis=1)
    outgrown = [
        block for block in set(blocks.tolist()) if np.any((blocks % block == 0) & (blocks > block))
    ]
    return ints(ways[~np.isin(blocks, outgrown)])


def _within(degrees: tuple[int, ...], room: int) -> Iterator[tuple[int, ...]]:
    if not degrees:
        yield ()
        return
    for inside in reversed(divisors(degrees[0])):
        if inside <= room:
            yield from ((inside, *rest) for rest in _within(degrees[1:], room // inside))
