"""`best_changes`: what one change to a plan, or to its network, would gain."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.divisors import divisors, nearest_options
from railsim._base.errors import InputError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress
from railsim._base.units import format_bandwidth, format_gigabits
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import rebuilt
from railsim.fabric.topologies.design import NETWORKS, Design
from railsim.llm.model import Model
from railsim.llm.plan import KINDS, RECOMPUTE, Plan, uses_flash
from railsim.llm.refusals import refusals
from railsim.llm.software import software_of
from railsim.training.libraries import has_cuda, has_fused_experts
from railsim.training.steps import Step, train_step

Change = tuple[str, dict[str, Any]]
"""Its name, and the fields that it sets."""
_TYPES: dict[str, Any] = {"of": pl.String, "change": pl.String, "time": pl.Float64}
_TYPES |= {"gain": pl.Float64, "memory": pl.Float64, "fits": pl.Boolean, "notes": pl.String}


@Progress("Trying changes")
def best_changes(cluster: Cluster, model: Model | str, plan: Plan, **options: Any) -> pl.DataFrame:
    """A row for each single change `of` the "plan" or the "network", the best first.

    `gain` is the share of the step that it saves; the gains of two changes do not add up. A change
    `fits` if its memory does, or is no more than the plan's own, and those that do not come last.
    The GPUs and the global batch stay as they are. The options are `train_step`'s.
    """
    base = train_step(cluster, model, plan, **options)
    design = None if cluster.faults else cluster.design
    trials = [("plan", change) for change in _of_the_plan(base.model, plan, cluster)]
    trials += [("network", change) for change in _of_the_network(design)] if design else []
    rows, known = [], {*base.notes}
    for of, (name, changed) in trials:
        try:
            if of == "plan":
                step = _replanned(cluster, base, changed, options)
            else:
                step = train_step(_rebuilt(cluster, changed), model, plan, **options)
        except InputError:
            continue  # The degrees do not divide the model, or such a network cannot be built.
        fits = step.fits or step.memory <= base.memory
        notes = notes_in_one_cell(tuple(note for note in step.notes if note not in known))
        rows.append((of, name, step.time, 1 - step.time / base.time, step.memory, fits, notes))
    table = pl.DataFrame(rows, _TYPES, orient="row")
    return table.sort("fits", "gain", descending=True, maintain_order=True)


def _replanned(cluster: Cluster, base: Step, changed: dict[str, Any], options: Any) -> Step:
    plan = replace(base.plan, **changed)
    if refused := {*refusals(plan, base.model)} - {*refusals(base.plan, base.model)}:
        raise InputError(min(refused))
    return train_step(cluster, base.model, plan, **options)


def _rebuilt(cluster: Cluster, changed: dict[str, Any]) -> Cluster:
    design = cluster.design
    assert design is not None
    built = rebuilt(design, **changed)
    return built.ideal() if cluster.is_ideal else built


def _of_the_plan(model: Model, plan: Plan, cluster: Cluster) -> Iterator[Change]:
    yield from _regroupings(plan)
    has_fp8 = cluster.domain.gpu.fp8_flops > cluster.domain.gpu.flops
    software = software_of(plan.software)
    chunks = divisors(max(model.layers // plan.pp, 1)) if plan.pp > 1 else []
    choices: dict[str, Any] = {
        "microbatch": _halved_and_doubled(plan.microbatch),
        "ep": _halved_and_doubled(plan.ep) if model.experts else [],
        "etp": _halved_and_doubled(plan.etp) if plan.etp else [],
        "interleave": nearest_options(chunks, plan.interleave),
        "recompute": RECOMPUTE,
        "sequence_parallel": [True] if plan.tp > 1 else [],
        "zero": range(4) if plan.dp * plan.cp > 1 else [],
        "gradients": ["bf16"],
        "precision": ["fp8"] if has_fp8 and plan.precision == "bf16" else [],
        "attention": ["flash"] if plan.attention == "unfused" else [],
        "fused_loss": [True] if uses_flash(model, plan.attention) else [],
        "dispatch": software.dispatchers.split() if plan.ep > 1 and has_cuda(cluster) else [],
        "cuda_graphs": software.cuda_graphs.split() if has_cuda(cluster) else [],
        "fused_experts": [True] if model.experts and has_fused_experts(cluster) else [],
    }
    for name, values in choices.items():
        for value in values:
            if value != getattr(plan, name):
                yield f"{name}={value}", {name: value}
    for kind in KINDS:
        # Megatron overlaps its sends only between interleaved chunks.
        degree = plan.interleave if kind == "pp" else getattr(plan, kind)
        if kind not in plan.overlap and degree > 1:
            yield f"overlap {kind}", {"overlap": (*plan.overlap, kind)}
    if plan.pp > 1 and plan.dp > 1:
        order = "tp cp dp pp" if plan.placement == "tp cp pp dp" else "tp cp pp dp"
        yield f"placement={order}", {"placement": order}


def _regroupings(plan: Plan) -> Iterator[Change]:
    """One degree halves or doubles, and dp makes up for it."""
    for name in ("tp", "pp", "cp"):
        for degree in _halved_and_doubled(getattr(plan, name)):
            dp, spare = divmod(plan.dp * getattr(plan, name), degree)
            changed: dict[str, Any] = {name: degree, "dp": dp, "batch_per_replica": None}
            if name == "pp":
                # The chunks keep their size, as they do in Megatron.
                chunks = plan.interleave * plan.pp // degree if plan.interleave > 1 < degree else 1
                changed |= {"interleave": max(chunks, 1), "layers_per_stage": None}
            elif name == "cp" and plan.cp == 1:
                # Ring attention sends beside its compute by default.
                changed["overlap"] = (*plan.overlap, "cp")
            if not spare:
                yield f"{name}={degree}, dp={dp}", changed


def _of_the_network(design: Design) -> Iterator[Change]:
    unit = design.domain
    for network in NETWORKS:
        if network != design.network:
            yield network, {"network": network}
    if np.any(np.greater(design.oversubscription, 1)):
        yield "no oversubscription", {"oversubscription": 1}
    if not design.sharp:
        yield "SHARP", {"sharp": True}
    nics, inside = 2 * unit.nic_bandwidth, 2 * unit.hb_bandwidth
    domains: dict[str, dict[str, Any]] = {
        f"NICs of {format_gigabits(nics)}": {"nic_bandwidth": nics},
        f"{format_bandwidth(inside)} inside a domain": {"hb_bandwidth": inside},
    }
    if not unit.meshed:
        domains[f"domains of {2 * unit.size}"] = {"size": 2 * unit.size, "nics": 2 * unit.nics}
    for name, changed in domains.items():
        yield name, {"domain": hardware.domain(unit, **changed)}


def _halved_and_doubled(count: int) -> list[int]:
    return [2 * count] if count % 2 else [count // 2, 2 * count]
