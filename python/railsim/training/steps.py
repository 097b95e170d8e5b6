"""One training step: its time, memory and traffic."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import polars as pl

from railsim._base.checks import instance_of, one_of
from railsim._base.choices import AllToAllAlgorithm, RoutingName, StepMethod, TransportName
from railsim._base.columns import Ints
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim._base.units import format_time
from railsim.collectives.backends import BACKENDS
from railsim.fabric import Cluster, check_cluster
from railsim.llm.memory import memory_items
from railsim.llm.model import Model, as_model
from railsim.llm.plan import Plan, check_plan
from railsim.llm.refusals import refusals
from railsim.training.accuracy import error_note, kind_of
from railsim.training.analytic.alpha_beta import UNREACHABLE
from railsim.training.analytic.coverage import formulas_hold, refuse_without_closed_form
from railsim.training.analytic.routed_costs import routed_costs
from railsim.training.balance import balanced
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import Job
from railsim.training.libraries import has_fused_experts
from railsim.training.playback import Simulation, simulate_step
from railsim.training.rank_map import map_ranks
from railsim.training.traffic import traffic_table
from railsim.training.workload import StepWriter
from railsim.workloads import Settings, Simulator, Workload

if TYPE_CHECKING:
    from altair import TopLevelMixin

METHODS: tuple[StepMethod, ...] = get_args(StepMethod)


@dataclass(frozen=True, eq=False, repr=False)
class Step(Summarized):
    """What `train_step` found. Times are seconds, and memory is bytes on the fullest GPU."""

    method: StepMethod
    _job: Job
    _simulation: Simulation | None
    """None if the method is analytic."""
    _closed_form: dict[str, float] = field(default_factory=dict)
    """The seconds of each part, if the method is analytic."""

    @property
    def model(self) -> Model:
        return self._job.model

    @property
    def plan(self) -> Plan:
        return self._job.plan

    @property
    def gpus(self) -> Ints:
        """The GPU at each position [pp, dp, cp, tp]."""
        return self._job.rank_map.gpus.copy()

    @property
    def time(self) -> float:
        return self._simulation.time if self._simulation else sum(self._parts.values())

    @property
    def tokens_per_second(self) -> float:
        return self.plan.global_batch * self.model.seq_len / self.time

    @property
    def mfu(self) -> float:
        """The model's FLOPs over what the plan's GPUs could do at their peak in its precision."""
        return self.model.flops_per_token * self.tokens_per_second / self._peak

    @property
    def hfu(self) -> float:
        """As `mfu`, with the recomputed FLOPs too."""
        model, plans = self.model, self._job.plans
        products = plans.recomputes_layers + plans.redone_products
        mlps = model.matrix_flops - model.projection_flops
        redone = model.attention_flops * plans.recomputes_scores + model.matrix_flops * products
        redone = redone + mlps * (plans.recomputes_mlp & ~plans.recomputes_layers)
        return self.mfu * (1 + float(redone[0]) / model.flops_per_token)

    @property
    def causal_mfu(self) -> float:
        """As `mfu`, with only the half of the scores that is not masked, as Megatron counts."""
        return self.mfu * (1 - 1.5 * self.model.attention_flops / self.model.flops_per_token)

    @property
    def memory(self) -> float:
        return float(self._job.held_by_stage.max())

    @property
    def fits(self) -> bool:
        """Whether every GPU keeps 7% of its memory free, for the driver and for fragmentation."""
        return self._job.missing_memory <= 0

    @property
    def time_breakdown(self) -> pl.DataFrame:
        """The step as its busiest stage spends it. Traffic counts where it holds up compute."""
        table = pl.DataFrame({"part": list(self._parts), "time": list(self._parts.values())})
        return table.with_columns(share=pl.col("time") / self.time)

    @property
    def memory_breakdown(self) -> pl.DataFrame:
        job = self._job
        items, fullest = memory_items(job.plans, job.stages), job.held_by_stage.argmax()
        held = [float(item[fullest, 0]) for item in items.values()]
        return pl.DataFrame({"part": list(items), "bytes": held})

    @cached_property
    def traffic(self) -> pl.DataFrame:
        """The bytes that each GPU sends to each other in the step, by kind, before any relaying."""
        return traffic_table(self._job)

    @property
    def timeline(self) -> pl.DataFrame:
        """When each stage starts and ends each pass of each microbatch.

        A very long step is played with fewer microbatches, and these are the ones listed.
        """
        if self._simulation is None:
            raise InputError("An analytic step has no timeline. Use method='simulate'.")
        return self._simulation.played.timeline

    @property
    def workload(self) -> Workload:
        """The whole step as ops, for `simulate`: on another network, or beside other workloads."""
        if self._simulation and len(self._job.replica_groups) == 1 and not self._simulation.shorter:
            return Workload.of(self._simulation.played.step.ops)
        return Workload.of(StepWriter(self._job).whole().ops)

    @property
    def notes(self) -> tuple[str, ...]:
        """What its time rests on."""
        job, simulation = self._job, self._simulation
        notes = [*(simulation.played.run.notes if simulation else job.cluster.notes_on(self.gpus))]
        if simulation and simulation.shorter:
            notes.append("The step is long, so its time is extended from two shorter runs.")
        notes += [*self.model.notes, *refusals(self.plan, self.model)]
        if self.plan.fused_experts and self.model.experts and not has_fused_experts(job.cluster):
            notes.append("Fused experts are timed, though their kernels need Blackwell GPUs.")
        if "tp" in self.plan.overlap and job.rank_map.inside[0] < self.plan.tp:
            notes.append("Real kernels overlap tp only inside a domain, and this tp spans several.")
        if (speed := job.cluster.domain.gpu.kernel_speed) != 1 and not job.cluster.is_ideal:
            notes.append(
                f"Kernels are calibrated to {speed:.2f} times the speed of the fitted ones."
            )
        elif not job.cluster.is_ideal:
            notes.append(error_note(kind_of(self.model, self.plan.software)))
        if not self.fits:
            lacking = job.missing_memory / 2**30
            notes.append(f"The plan does not fit: its fullest GPU lacks {lacking:,.1f} GiB.")
        return tuple(notes)

    def chart(self) -> "TopLevelMixin":
        """The pipeline's timeline; for an analytic step, where its time goes."""
        from railsim.charts.training import breakdown, timeline

        return breakdown(self) if self._simulation is None else timeline(self)

    @cached_property
    def _parts(self) -> dict[str, float]:
        return self._simulation.parts if self._simulation else self._closed_form

    @cached_property
    def _peak(self) -> float:
        job = self._job
        counts = np.bincount(job.cluster.fabric.partition_of[job.rank_map.gpus].ravel())
        peaks = [kernels.peak(self.plan.precision) for kernels in job.kernels]
        return float(counts @ peaks[: len(counts)])

    def _title(self) -> str:
        where = f"{self.plan.n_gpus:,} GPUs of {self._job.cluster.name}"
        return f"{self.model.name} on {where}: {format_time(self.time)} a step"

    def _facts(self) -> dict[str, str]:
        room = "fits" if self.fits else f"{self._job.missing_memory / 2**30:.1f} GiB too much"
        shares = {part: seconds / self.time for part, seconds in self._parts.items()}
        return {
            "plan": self.plan._title(),
            "throughput": f"{self.tokens_per_second:,.0f} tokens/s",
            "utilization": f"MFU {self.mfu:.1%} ({self.causal_mfu:.1%} causal), HFU {self.hfu:.1%}",
            "memory": f"{self.memory / 2**30:.1f} GiB a GPU ({room})",
            "time": ", ".join(f"{part} {n:.1%}" for part, n in shares.items() if n >= 0.0005),
            "method": self.method,
        }


@Progress("Simulating")
def train_step(
    cluster: Cluster,
    model: Model | str,
    plan: Plan,
    *,
    method: StepMethod = "simulate",
    routing: RoutingName | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    gpus: Any = None,
    skew: float = 0.0,
    domains_per_token: int | None = None,
    expert_traffic: Any = None,
    all_to_all: AllToAllAlgorithm = "direct",
    transport: TransportName = "hetccl",
) -> Step:
    """Predicts one step. A plan that does not fit in memory is no error: see `fits`.

    Args:
        method: "simulate" plays the step on the engine. "analytic" is the closed form of
            Rail-only, in which no two calls contend. It is only for clusters from `rail_only`,
            `rail_optimized` and `fat_tree`.
        routing, seed, tolerance: as in `collective`.
        gpus: the GPU at each position [pp, dp, cp, tp], as a step's `gpus` gives it. By default
            the plan takes the first domains in which no GPU has failed.
        skew: the standard deviation of the logarithm of an expert's popularity, drawn by `seed`.
        domains_per_token: a token's experts lie in at most this many domains, and it crosses to
            each only once, as in DeepSeek-V3.
        expert_traffic: measured token counts, [src][dst] within an expert-parallel group.
        all_to_all: "direct", or the paper's "two_phase".
        transport: between the partitions of a mixed cluster: "hetccl", "openmpi" or "gloo".
            "torch_gloo" carries all of a mixed cluster's traffic, within its partitions too.
    """
    cluster, model = check_cluster(cluster), as_model(model)
    check_plan(instance_of("plan", plan, Plan, "rs.Plan"), model, cluster.n_gpus)
    method = one_of("method", method, METHODS)
    settings = Settings.checked(routing, seed, tolerance=tolerance)
    experts = ExpertOptions.checked(
        model,
        plan.ep,
        skew=skew,
        matrix=expert_traffic,
        limit=domains_per_token,
        algorithm=all_to_all,
        seed=settings.seed,
    )
    if method == "analytic" and callable(plan.schedule):
        raise InputError("A schedule of your own has no closed form. Use method='simulate'.")
    rank_map = map_ranks(cluster, plan, gpus)
    job = Job.of(cluster, model, rank_map, experts, one_of("transport", transport, BACKENDS))
    return step_of(job, method, Simulator(cluster, settings))


def step_of(job: Job, method: StepMethod, simulator: Simulator) -> Step:
    """The step of a checked job. Steps that share a simulator share its trials."""
    job = balanced(job) if job.cluster.border else job
    if method == "simulate":
        return Step(method, job, simulate_step(job, simulator))
    refuse_without_closed_form(job.cluster)
    by_formulas = formulas_hold(job, simulator.settings)

    def parts_of(replicas: Job) -> dict[str, float]:
        # Where the formulas find no route, the router has the last word, and names the cause.
        if by_formulas and replicas.estimated_time < UNREACHABLE:
            return replicas.estimated_parts
        return replicas.parts_at(routed_costs(job, replicas, simulator))

    slowest = max(map(parts_of, job.replica_groups), key=lambda parts: sum(parts.values()))
    return Step(method, job, None, slowest)
