"""Lists the plans worth trying for a model, a batch and a number of GPUs, and their placements."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats, ints
from railsim._base.divisors import ceil_div, divisors
from railsim.llm.groups import default_etp
from railsim.llm.memory import total_memory
from railsim.llm.model import Model
from railsim.llm.plan import RECOMPUTE_POLICIES, even_layers, valid_tp_degrees
from railsim.llm.plan_table import PlanTable, typical_stages

_MAX_MICROBATCH = 64
_INTERLEAVES = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16]
# Context parallelism leaves each GPU at least this many tokens of a sequence.
_MIN_TOKENS_PER_CP_RANK = 128
_HYBRID_DP_SHARDS = (2, 8, 32, 128)
# If no plan can use every GPU, a plan must use this share of the most GPUs that any plan can.
_MIN_SHARE_OF_GPUS = 0.75
# The most that a stage's longest chunk may exceed its mean. Less even chunks stall the pipeline.
_MAX_CHUNK_IMBALANCE = 1.15
# This value of etp stands for the default, until each row's tp and ep are known.
_DEFAULT_ETP = 0

_PlanColumns = dict[str, Ints]


def valid_plans(
    template: PlanTable, gpus: int, fixed: Mapping[str, int], *, leave_idle: bool
) -> PlanTable:
    """Lists all degrees, microbatch sizes and interleavings that divide the model and the batch.

    A column in `fixed` takes only that value. With `leave_idle`, plans need not use every GPU.
    `recompute` and `zero` are 0 in the result, and `fit_in_memory` chooses them later.
    """
    model = template.model
    batch = template.common.global_batch
    rows = _main_degrees(model, batch, gpus, fixed, leave_idle)
    rows = _with_expert_degrees(rows, model, fixed)
    rows["dp_shard"] = (
        np.full_like(rows["dp"], fixed["dp_shard"]) if "dp_shard" in fixed else rows["dp"]
    )
    rows = _filtered(rows, rows["dp"] % rows["dp_shard"] == 0)
    microbatch_sizes = [size for size in divisors(batch) if size <= _MAX_MICROBATCH]
    rows = _cross_join(rows, "microbatch", microbatch_sizes, fixed)
    rows = _filtered(rows, batch % (rows["dp"] * rows["microbatch"]) == 0)
    rows = _cross_join(rows, "interleave", _INTERLEAVES, fixed)
    columns: dict[str, Any] = _filtered(rows, _has_sound_pipeline(rows, template, fixed))
    zeros = np.zeros_like(columns["tp"])
    return replace(template, zero=zeros, recompute=zeros, **columns)


def _main_degrees(
    model: Model, batch: int, gpus: int, fixed: Mapping[str, int], leave_idle: bool
) -> _PlanColumns:
    """Lists the combinations of tp, cp and pp, each with the largest dp that fits the GPUs."""
    cp_degrees = [
        cp
        for cp in divisors(model.seq_len)
        if cp == 1 or cp * _MIN_TOKENS_PER_CP_RANK <= model.seq_len
    ]
    pp_degrees = {pp for pp in divisors(gpus) if pp <= model.layers}
    if leave_idle:
        # For each number of layers on the fullest stage, only the fewest stages are worth trying.
        pp_degrees |= {ceil_div(model.layers, layers) for layers in range(1, model.layers + 1)}
    rows = {"tp": ints([fixed["tp"]] if "tp" in fixed else valid_tp_degrees(model))}
    rows = _cross_join(rows, "cp", cp_degrees, fixed)
    rows = _cross_join(rows, "pp", sorted(pp_degrees), fixed)
    replica_gpus = rows["tp"] * rows["cp"] * rows["pp"]
    dp_degrees = ints(
        [fixed["dp"]] if "dp" in fixed else divisors(batch // fixed.get("microbatch", 1))
    )
    largest_that_fits = np.searchsorted(dp_degrees, gpus // replica_gpus, side="right") - 1
    rows["dp"] = dp_degrees[largest_that_fits]
    used_gpus = np.where(largest_that_fits >= 0, replica_gpus * rows["dp"], 0)
    fewest_gpus = max(_MIN_SHARE_OF_GPUS * used_gpus.max(), 1) if leave_idle else gpus
    return _filtered(rows, used_gpus >= fewest_gpus)


def _with_expert_degrees(
    rows: _PlanColumns, model: Model, fixed: Mapping[str, int]
) -> _PlanColumns:
    """Adds each valid ep, with the default etp and with whole experts."""
    rows = _cross_join(rows, "ep", divisors(model.experts or 1), fixed)
    rows = _cross_join(rows, "etp", [_DEFAULT_ETP, 1] if model.experts else [_DEFAULT_ETP], fixed)
    default = default_etp(rows["tp"], rows["ep"])
    repeats_the_default = (rows["etp"] == default) & ("etp" not in fixed)
    rows["etp"] = np.where(rows["etp"] == _DEFAULT_ETP, default, rows["etp"])
    divides_stage = rows["tp"] * rows["cp"] * rows["dp"] % (rows["ep"] * rows["etp"]) == 0
    return _filtered(rows, divides_stage & ~repeats_the_default)


def _has_sound_pipeline(rows: _PlanColumns, template: PlanTable, fixed: Mapping[str, int]) -> Bools:
    """Returns whether each row's pipeline can run, and whether its interleaving is worth a try."""
    model = template.model
    v, pp = rows["interleave"], rows["pp"]
    microbatches = template.common.global_batch // (rows["dp"] * rows["microbatch"])

    # In an interleaved pipeline, the embedding and the head may each form a chunk with no layer.
    most_chunks = np.where((pp > 1) & (v > 1), model.layers + 2, model.layers)
    has_enough_layers = (v * pp <= most_chunks) & (v <= even_layers(model, pp, pp - 1) + 1)

    stage_layers = ceil_div(model.layers, pp)
    has_even_chunks = ceil_div(stage_layers, v) * v <= _MAX_CHUNK_IMBALANCE * stage_layers
    # If dense and MoE layers alternate, a chunk must hold whole periods of that pattern. Otherwise
    # the experts would gather on a few stages.
    has_even_chunks &= (model.moe_every == 1) | (stage_layers % (v * model.moe_every) == 0)
    interleaving_pays = has_even_chunks & (pp > 1) & (microbatches >= pp)

    is_sound: Bools = has_enough_layers & ((v == 1) | interleaving_pays | ("interleave" in fixed))
    if template.schedule == "dualpipe":
        is_sound &= (v == 1) & (pp % 2 == 0) & (microbatches % 2 == 0) & (microbatches >= 2 * pp)
    return is_sound


def _cross_join(
    rows: _PlanColumns, name: str, values: list[int], fixed: Mapping[str, int]
) -> _PlanColumns:
    """Repeats each row for each value of a new column, or for just the column's fixed value."""
    values = [fixed[name]] if name in fixed else values
    repeated = {other: np.repeat(column, len(values)) for other, column in rows.items()}
    return repeated | {name: np.tile(ints(values), len(rows["tp"]))}


def _filtered(rows: _PlanColumns, keep: Bools) -> _PlanColumns:
    return {name: column[keep] for name, column in rows.items()}


def fit_in_memory(
    plans: PlanTable, memory: float, fixed: Mapping[str, int]
) -> tuple[PlanTable, float]:
    """Chooses `zero` and `recompute` so that plans fit, and drops the plans that cannot.

    More recomputation is never faster, and neither is ZeRO 2 or 3. So a plan gets a higher ZeRO
    stage only if that lets it fit with less recomputation. ZeRO 0 and 1 are both kept, since the
    first reduces in a single collective and the second updates fewer parameters.

    The second result is the least memory that any of the plans needs.
    """
    policies = [fixed["recompute"]] if "recompute" in fixed else range(len(RECOMPUTE_POLICIES))
    lowest_zero = 1 if "dp_shard" in fixed else 0
    zero_stages = [fixed["zero"]] if "zero" in fixed else range(lowest_zero, 4)
    can_shard = (plans.cp * plans.dp > 1) | ("zero" in fixed or "dp_shard" in fixed)
    # For each plan, the lowest policy with which it has fitted so far.
    fitting_policy = np.full(len(plans), len(RECOMPUTE_POLICIES))
    kept_rows, kept_zeros, kept_policies = [], [], []
    least_memory = math.inf
    for zero in zero_stages:
        for policy in policies:
            rows = np.flatnonzero((fitting_policy > policy) & (can_shard | (zero == 0)))
            trials = replace(
                plans.take(rows),
                zero=np.full_like(rows, zero),
                recompute=np.full_like(rows, policy),
            )
            needed = _peak_memory(trials)
            least_memory = min(least_memory, needed.min(initial=math.inf))
            fitting = rows[needed <= memory]
            fitting_policy[fitting] = policy
            kept_rows.append(fitting)
            kept_zeros.append(np.full_like(fitting, zero))
            kept_policies.append(np.full_like(fitting, policy))
        if zero == 0:
            # ZeRO 1 is tried whether or not ZeRO 0 fitted.
            fitting_policy[:] = len(RECOMPUTE_POLICIES)
    kept = replace(
        plans.take(np.hstack(kept_rows)),
        zero=np.hstack(kept_zeros),
        recompute=np.hstack(kept_policies),
    )
    if "dp_shard" not in fixed:
        kept = _with_hybrid_sharding(kept, memory)
    return kept, least_memory


def _with_hybrid_sharding(plans: PlanTable, memory: float) -> PlanTable:
    """Adds a copy of each ZeRO 2 or 3 plan that is sharded over the fewest replicas that fit."""
    rows = [np.arange(len(plans))]
    dp_shards = [plans.dp_shard]
    without_copy = np.flatnonzero(plans.zero >= 2)
    for dp_shard in _HYBRID_DP_SHARDS:
        dp = plans.dp[without_copy]
        tried = without_copy[(dp % dp_shard == 0) & (dp > dp_shard)]
        trials = replace(plans.take(tried), dp_shard=np.full_like(tried, dp_shard))
        fitting = tried[_peak_memory(trials) <= memory]
        without_copy = np.setdiff1d(without_copy, fitting)
        rows.append(fitting)
        dp_shards.append(np.full_like(fitting, dp_shard))
    return replace(plans.take(np.hstack(rows)), dp_shard=np.hstack(dp_shards))


def _peak_memory(plans: PlanTable) -> Floats:
    return floats(total_memory(plans, typical_stages(plans)).max(axis=0, initial=0))


def placements(plans: PlanTable, domain_size: int, domains: int) -> tuple[Ints, Ints]:
    """Lists every way to fill a domain with each plan.

    Returns the plan's row for each placement, and the degrees inside a domain by
    [dimension, placement].
    """
    by_plan = [
        _domain_fillings(tuple(degrees), domain_size, domains)
        for degrees in plans.degrees.T.tolist()
    ]
    rows = np.repeat(np.arange(len(plans)), [len(fillings) for fillings in by_plan])
    return rows, np.concatenate(by_plan).T


@lru_cache(maxsize=50_000)
def _domain_fillings(degrees: tuple[int, ...], domain_size: int, domains: int) -> Ints:
    """Lists the degrees inside a domain that let a plan fit and that cannot be grown.

    Links within a domain are the fastest, so a filling is dropped if another one takes a multiple
    of its GPUs.

    Example:
        >>> _domain_fillings((4, 1, 4, 1), domain_size=8, domains=2).tolist()
        [[4, 1, 2, 1], [2, 1, 4, 1]]
    """
    fillings = ints(list(_factors_within(degrees, domain_size)))
    tiles = fillings.prod(axis=1)
    plan_fits = domain_size // tiles * tiles * domains >= math.prod(degrees)
    fillings = fillings[plan_fits]
    tiles = tiles[plan_fits]
    can_grow = [
        tile for tile in set(tiles.tolist()) if np.any((tiles % tile == 0) & (tiles > tile))
    ]
    return ints(fillings[~np.isin(tiles, can_grow)])


def _factors_within(degrees: tuple[int, ...], limit: int) -> Iterator[tuple[int, ...]]:
    """Yields each choice of one factor of every degree, such that the product is within a limit."""
    if not degrees:
        yield ()
        return
    for factor in reversed(divisors(degrees[0])):
        if factor <= limit:
            for rest in _factors_within(degrees[1:], limit // factor):
                yield (factor, *rest)
