"""`best_changes`: how much each single change to a plan, or to its network, would gain."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.choices import NetworkName, ParallelismKind
from railsim._base.divisors import divisors, nearest_options
from railsim._base.errors import InputError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress
from railsim._base.units import format_bandwidth, format_gigabits
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import rebuilt
from railsim.fabric.topologies.design import Design
from railsim.llm.model import Model
from railsim.llm.plan import RECOMPUTE_POLICIES, Plan, uses_flash
from railsim.llm.refusals import refusals
from railsim.llm.software import software_of
from railsim.training.libraries import has_cuda, has_fused_experts
from railsim.training.steps import Step, train_step

_SCHEMA: dict[str, Any] = {
    "of": pl.String,
    "change": pl.String,
    "time": pl.Float64,
    "gain": pl.Float64,
    "memory": pl.Float64,
    "fits": pl.Boolean,
    "notes": pl.String,
}


class _SingleChange(NamedTuple):
    target: Literal["plan", "network"]
    label: str
    fields: dict[str, Any]
    """The new values of the plan's fields, or of the arguments that built the network."""


@Progress("Trying changes")
def best_changes(cluster: Cluster, model: Model | str, plan: Plan, **options: Any) -> pl.DataFrame:
    """Tries single changes to a plan and to its network, and ranks them by the time they save.

    Each change is timed alone, on the same GPUs and with the same global batch, so the gains of
    two changes do not add up. `best_plans` searches all plans at once instead.

    The changes to the plan are:

    - half and twice tp, pp or cp, with dp making up the difference
    - half and twice ep, etp and the microbatch, and the nearest other values of `interleave`
    - each other recomputation policy, ZeRO stage, dispatcher and scope of CUDA graphs
    - overlapping one more kind of traffic, and swapping pp and dp in the placement
    - FP8, BF16 gradients, flash attention, sequence parallelism, fused experts and a fused loss

    The changes to the network are the other two of rail-only, rail-optimized and fat-tree, no
    oversubscription, SHARP, NICs or domains twice as fast, and domains twice as large. They are
    tried only on a cluster from `rail_only`, `rail_optimized` or `fat_tree` that has no faults.

    Args:
        cluster: The cluster that the job runs on.
        model: A `Model`, or a name that `rs.model` knows.
        plan: The plan to start from.
        **options: The options of `train_step`, which are `method`, `routing`, `seed`, `tolerance`,
            `gpus`, `skew`, `domains_per_token`, `expert_traffic`, `all_to_all` and `transport`.

    Returns:
        A table with a row for each change. The largest gain is first, and changes that do not fit
        are last. A change is left out if it is invalid, or if the software would refuse it.

        - `of` is "plan" or "network", and `change` says what was changed.
        - `time` is the step's seconds after the change.
        - `gain` is the share of the original step that is saved. It is negative for a loss.
        - `memory` is the bytes on the fullest GPU.
        - `fits` is whether the step fits, or at least needs no more memory than the original.
        - `notes` has the notes that the original step does not have, as one text.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=8)
        >>> plan = rs.Plan(tp=8, global_batch=8, recompute="full")
        >>> changes = rs.best_changes(cluster, "llama3-8b", plan, method="analytic")
        >>> gain = changes.filter(change="recompute=selective")["gain"].item()
        >>> f"{gain:.0%}"
        '24%'
    """
    original = train_step(cluster, model, plan, **options)
    changes = list(_plan_changes(original.model, plan, cluster))
    if cluster.design and not cluster.faults:
        changes += _network_changes(cluster.design)
    original_notes = set(original.notes)
    rows = []
    for change in changes:
        try:
            if change.target == "plan":
                step = _step_with_plan_fields(cluster, original, change.fields, options)
            else:
                step = train_step(_changed_cluster(cluster, change.fields), model, plan, **options)
        except InputError:
            continue  # The changed plan is invalid, or the changed network cannot be built.
        gain = 1 - step.time / original.time
        fits = step.fits or step.memory <= original.memory
        notes = notes_in_one_cell(note for note in step.notes if note not in original_notes)
        rows.append((change.target, change.label, step.time, gain, step.memory, fits, notes))
    table = pl.DataFrame(rows, _SCHEMA, orient="row")
    return table.sort("fits", "gain", descending=True, maintain_order=True)


def _step_with_plan_fields(
    cluster: Cluster, original: Step, fields: dict[str, Any], options: dict[str, Any]
) -> Step:
    """Times the changed plan. Raises an error if it breaks a rule that the original did not."""
    model = original.model
    plan = replace(original.plan, **fields)
    if new_refusals := set(refusals(plan, model)) - set(refusals(original.plan, model)):
        raise InputError(min(new_refusals))
    return train_step(cluster, model, plan, **options)


def _changed_cluster(cluster: Cluster, fields: dict[str, Any]) -> Cluster:
    assert cluster.design is not None
    changed = rebuilt(cluster.design, **fields)
    return changed.ideal() if cluster.is_ideal else changed


def _plan_changes(model: Model, plan: Plan, cluster: Cluster) -> Iterator[_SingleChange]:
    yield from _degree_changes(plan)
    has_fp8 = cluster.domain.gpu.fp8_flops > cluster.domain.gpu.flops
    software = software_of(plan.software)
    even_interleaves = divisors(max(model.layers // plan.pp, 1)) if plan.pp > 1 else []
    values_by_field: dict[str, Any] = {
        "microbatch": _halved_and_doubled(plan.microbatch),
        "ep": _halved_and_doubled(plan.ep) if model.experts else [],
        "etp": _halved_and_doubled(plan.etp) if plan.etp else [],
        "interleave": nearest_options(even_interleaves, plan.interleave),
        "recompute": RECOMPUTE_POLICIES,
        "sequence_parallel": [True] if plan.tp > 1 else [],
        "zero": range(4) if plan.dp * plan.cp > 1 else [],
        "gradients": ["bf16"],
        "precision": ["fp8"] if has_fp8 and plan.precision == "bf16" else [],
        "attention": ["flash"] if plan.attention == "unfused" else [],
        "fused_loss": [True] if uses_flash(model, plan.attention) else [],
        "dispatch": software.dispatchers if plan.ep > 1 and has_cuda(cluster) else [],
        "cuda_graphs": software.cuda_graphs if has_cuda(cluster) else [],
        "fused_experts": [True] if model.experts and has_fused_experts(cluster) else [],
    }
    for name, values in values_by_field.items():
        for value in values:
            if value != getattr(plan, name):
                yield _SingleChange("plan", f"{name}={value}", {name: value})
    for kind in get_args(ParallelismKind):
        # Megatron overlaps its sends only in an interleaved pipeline.
        degree = plan.interleave if kind == "pp" else getattr(plan, kind)
        if kind not in plan.overlap and degree > 1:
            yield _SingleChange("plan", f"overlap {kind}", {"overlap": (*plan.overlap, kind)})
    if plan.pp > 1 and plan.dp > 1:
        order = "tp cp dp pp" if plan.placement == "tp cp pp dp" else "tp cp pp dp"
        yield _SingleChange("plan", f"placement={order}", {"placement": order})


def _degree_changes(plan: Plan) -> Iterator[_SingleChange]:
    """Halves or doubles one degree, and changes dp so that the number of GPUs stays the same."""
    for name in ("tp", "pp", "cp"):
        for degree in _halved_and_doubled(getattr(plan, name)):
            dp, remainder = divmod(plan.dp * getattr(plan, name), degree)
            if remainder:
                continue
            fields: dict[str, Any] = {name: degree, "dp": dp, "batch_per_replica": None}
            if name == "pp":
                # The chunks keep their size, as they do in Megatron.
                stays_interleaved = plan.interleave > 1 and degree > 1
                interleave = plan.interleave * plan.pp // degree if stays_interleaved else 1
                fields |= {"interleave": max(interleave, 1), "layers_per_stage": None}
            elif name == "cp" and plan.cp == 1:
                # Ring attention overlaps its sends with its compute by default.
                fields["overlap"] = (*plan.overlap, "cp")
            yield _SingleChange("plan", f"{name}={degree}, dp={dp}", fields)


def _network_changes(design: Design) -> Iterator[_SingleChange]:
    for network in get_args(NetworkName):
        if network != design.network:
            yield _SingleChange("network", network, {"network": network})
    if np.any(np.greater(design.oversubscription, 1)):
        yield _SingleChange("network", "no oversubscription", {"oversubscription": 1})
    if not design.sharp:
        yield _SingleChange("network", "SHARP", {"sharp": True})
    domain = design.domain
    nic_bandwidth = 2 * domain.nic_bandwidth
    hb_bandwidth = 2 * domain.hb_bandwidth
    domain_changes: dict[str, dict[str, Any]] = {
        f"NICs of {format_gigabits(nic_bandwidth)}": {"nic_bandwidth": nic_bandwidth},
        f"{format_bandwidth(hb_bandwidth)} inside a domain": {"hb_bandwidth": hb_bandwidth},
    }
    if not domain.meshed:
        size = 2 * domain.size
        domain_changes[f"domains of {size}"] = {"size": size, "nics": 2 * domain.nics}
    for label, fields in domain_changes.items():
        yield _SingleChange("network", label, {"domain": hardware.domain(domain, **fields)})


def _halved_and_doubled(count: int) -> list[int]:
    return [2 * count] if count % 2 else [count // 2, 2 * count]
