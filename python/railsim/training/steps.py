"""`train_step`: the time, the memory and the traffic of one training step."""

from collections.abc import Iterator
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
from railsim._base.notes import EvidenceNote, MethodNote, ProblemNote, merge_notes
from railsim._base.progress import Progress
from railsim._base.units import format_time
from railsim.fabric import Cluster, check_cluster
from railsim.llm.memory import memory_by_part
from railsim.llm.model import Model, as_model
from railsim.llm.placement import TP
from railsim.llm.plan import Plan, check_plan
from railsim.llm.refusals import refusals
from railsim.training.accuracy import accuracy_note, step_kind
from railsim.training.analytic.alpha_beta import UNREACHABLE
from railsim.training.analytic.coverage import formulas_hold, require_closed_form
from railsim.training.analytic.routed_costs import routed_costs
from railsim.training.balance import balanced
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import PlacedJob
from railsim.training.libraries import has_fused_experts
from railsim.training.playback import StepSimulation, simulate_step
from railsim.training.rank_map import map_ranks
from railsim.training.traffic import traffic_table
from railsim.training.workload import StepWriter
from railsim.workloads import Settings, Simulator, Workload

if TYPE_CHECKING:
    from altair import TopLevelMixin

# A smaller part of the step would be shown as 0.0%.
_SMALLEST_SHARE_SHOWN = 0.0005


@dataclass(frozen=True, eq=False, repr=False)
class Step(Summarized):
    """One training step, as `train_step` predicts it.

    Attributes:
        time: The seconds that the step takes.
        tokens_per_second: The tokens of the global batch, divided by `time`.
        mfu: The model FLOPs utilization, from 0 to 1. It is the model's FLOPs divided by what the
            plan's GPUs could do at their peak in the plan's precision. Masked attention scores
            count, and recomputation does not.
        causal_mfu: Like `mfu`, but with only the unmasked half of the attention scores. This is
            how Megatron counts.
        hfu: The hardware FLOPs utilization. It is like `mfu`, but also counts recomputation.
        memory: The bytes that the fullest GPU needs.
        fits: Whether every GPU keeps 7% of its memory free. railsim assumes that the driver, the
            collective library and fragmentation need that much.
        time_breakdown: How the busiest stage spends the step, as a table of `part`, `time` in
            seconds, and `share`. The parts are "compute", "tp", "cp", "ep", "pp", "dp", "bubble"
            and "optimizer". Compute includes waits for the host. Traffic counts only where it
            holds up compute.
        memory_breakdown: What the fullest GPU holds, as a table of `part` and `bytes`. The parts
            are "weights", "gradients", "optimizer", "activations" and "workspace".
        traffic: What each GPU sends to each other GPU in the step, as a table of `src`, `dst`,
            `kind` of parallelism, and `bytes`. It is the same on every network, because it ignores
            relaying, and counts gathers and reductions as the hierarchical algorithm sends them.
        timeline: Each stage's passes, as a table of `stage`, `chunk`, `microbatch`, `direction`,
            and `start` and `end` in seconds. Only a simulated step has a timeline. For a step that
            was extrapolated, it lists only the microbatches that were played.
        workload: The whole step as a `Workload`, which `simulate` can play on another network or
            together with other workloads. Its ops are tagged "forward", "backward", "optimizer",
            or with their kind of parallelism.
        gpus: The GPU at each position, as an array that is indexed by [pp, dp, cp, tp].
        model: The model that was trained.
        plan: The plan that was timed. On a mixed cluster, it includes any uneven split of the
            layers or the batch that railsim chose.
        method: How the step was timed, which is "simulate" or "analytic".
        notes: Sentences on what the prediction rests on. Any reason why the plan would not run
            comes first.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=16)
        >>> plan = rs.Plan(tp=4, pp=2, dp=2, global_batch=8)
        >>> step = rs.train_step(cluster, "llama3-8b", plan)
        >>> round(step.time, 2), round(step.mfu, 2), step.fits
        (0.74, 0.32, True)
        >>> round(step.time_breakdown.filter(part="bubble")["share"].item(), 2)
        0.18
    """

    method: StepMethod
    _job: PlacedJob
    _simulation: StepSimulation | None
    """The simulated step, or None if the method is analytic."""
    _analytic_parts: dict[str, float] = field(default_factory=dict)
    """The seconds of each part of the step, if the method is analytic."""

    @property
    def model(self) -> Model:
        """The model that was trained."""
        return self._job.model

    @property
    def plan(self) -> Plan:
        """The plan that was timed, with any uneven splits that railsim chose."""
        return self._job.plan

    @property
    def gpus(self) -> Ints:
        """The GPU at each position [pp, dp, cp, tp]."""
        return self._job.rank_map.gpus.copy()

    @property
    def time(self) -> float:
        """The seconds that the step takes."""
        return float(self._simulation.time) if self._simulation else sum(self._parts.values())

    @property
    def tokens_per_second(self) -> float:
        """The tokens of the global batch, divided by `time`."""
        return self.plan.global_batch * self.model.seq_len / self.time

    @property
    def mfu(self) -> float:
        """The model's FLOPs, as a share of the peak of the plan's GPUs in the plan's precision."""
        return self.model.flops_per_token * self.tokens_per_second / self._peak_flops

    @property
    def hfu(self) -> float:
        """Like `mfu`, but with the recomputed FLOPs too."""
        model, plans = self.model, self._job.plans
        in_scores = model.attention_flops * plans.recomputes_scores
        in_matrices = model.matrix_flops * (plans.recomputes_layers + plans.recomputed_products)
        recomputes_only_mlp = plans.recomputes_mlp & ~plans.recomputes_layers
        in_mlps = (model.matrix_flops - model.projection_flops) * recomputes_only_mlp
        recomputed = float((in_scores + in_matrices + in_mlps).item())
        return self.mfu * (1 + recomputed / model.flops_per_token)

    @property
    def causal_mfu(self) -> float:
        """Like `mfu`, but with only the unmasked half of the scores, as Megatron counts."""
        # The scores cost three times their forward FLOPs, and half of that is masked.
        return self.mfu * (1 - 1.5 * self.model.attention_flops / self.model.flops_per_token)

    @property
    def memory(self) -> float:
        """The bytes that the fullest GPU needs."""
        return float(self._job.memory_by_stage.max())

    @property
    def fits(self) -> bool:
        """Whether every GPU keeps 7% of its memory free, for the driver and for fragmentation."""
        return self._job.missing_memory <= 0

    @property
    def time_breakdown(self) -> pl.DataFrame:
        """How the busiest stage spends the step. Traffic counts only where it holds up compute."""
        table = pl.DataFrame({"part": list(self._parts), "time": list(self._parts.values())})
        return table.with_columns(share=pl.col("time") / self.time)

    @property
    def memory_breakdown(self) -> pl.DataFrame:
        """The bytes of weights, gradients and so on that the fullest GPU holds."""
        job = self._job
        parts = memory_by_part(job.plans, job.stages)
        fullest_stage = job.memory_by_stage.argmax()
        sizes = [float(by_stage[fullest_stage, 0]) for by_stage in parts.values()]
        return pl.DataFrame({"part": list(parts), "bytes": sizes})

    @cached_property
    def traffic(self) -> pl.DataFrame:
        """The bytes that each GPU sends to each other in the step, by kind, before any relaying."""
        return traffic_table(self._job)

    @property
    def timeline(self) -> pl.DataFrame:
        """The times at which each stage starts and ends each pass of each microbatch.

        A very long step is played with fewer microbatches, and only those are listed.
        """
        if self._simulation is None:
            raise InputError("An analytic step has no timeline. Use method='simulate'.")
        return self._simulation.played.timeline

    @property
    def workload(self) -> Workload:
        """The whole step as ops, which `simulate` can play on another network or with others."""
        if self._simulation and len(self._job.replica_groups) == 1 and not self._simulation.shorter:
            return Workload.of(self._simulation.played.step.ops)
        return Workload.of(StepWriter(self._job).write_whole().ops)

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on what the prediction rests on, with the most important first."""
        if self._simulation:
            network_notes = self._simulation.played.run.notes
        else:
            network_notes = self._job.cluster.notes_on(self.gpus)
        return merge_notes(
            self._problem_notes(), network_notes, self.model.notes, self._accuracy_notes()
        )

    def _problem_notes(self) -> Iterator[str]:
        """Yields the reasons why the plan would not run as it was timed."""
        job, plan = self._job, self.plan
        if not self.fits:
            yield ProblemNote(
                "The plan does not fit in memory: its fullest GPU needs "
                f"{job.missing_memory / 2**30:,.1f} GiB more than it can use."
            )
        yield from refusals(plan, self.model)
        if plan.fused_experts and self.model.experts and not has_fused_experts(job.cluster):
            yield ProblemNote(
                "The step is timed with fused experts, though their kernels need Blackwell GPUs."
            )
        if "tp" in plan.overlap and job.rank_map.inside[TP] < plan.tp:
            yield ProblemNote(
                "The step is timed with tp traffic overlapped, but real kernels can overlap it "
                f"only inside a domain, and tp={plan.tp} spans several domains here."
            )

    def _accuracy_notes(self) -> Iterator[str]:
        if self._simulation and self._simulation.shorter:
            yield MethodNote(
                "The step is long, so its time is extrapolated from two runs with fewer "
                "microbatches."
            )
        cluster = self._job.cluster
        if cluster.is_ideal:
            return
        gpu = cluster.domain.gpu
        if gpu.kernel_speed == 1:
            yield accuracy_note(step_kind(self.model, self.plan.software))
        else:
            yield EvidenceNote(
                f"Kernels on {gpu.name} are calibrated to {gpu.kernel_speed:.2f} times railsim's "
                "default speed."
            )

    def chart(self) -> "TopLevelMixin":
        """Draws the pipeline's timeline, or for an analytic step the breakdown of its time.

        Returns:
            An Altair chart, which a notebook displays.

        Example:
            >>> from pathlib import Path
            >>> cluster = rs.rail_only("dgx-h100", gpus=8)
            >>> step = rs.train_step(cluster, "llama3-8b", rs.Plan(tp=2, pp=4, global_batch=4))
            >>> step.chart().save("timeline.json")
            >>> Path("timeline.json").exists()
            True
        """
        from railsim.charts.training import breakdown, timeline

        return breakdown(self) if self._simulation is None else timeline(self)

    @cached_property
    def _parts(self) -> dict[str, float]:
        return self._simulation.parts if self._simulation else self._analytic_parts

    @cached_property
    def _peak_flops(self) -> float:
        """The peak FLOP/s of all the plan's GPUs together."""
        job = self._job
        gpus_by_partition = np.bincount(job.cluster.fabric.partition_of[job.rank_map.gpus].ravel())
        peaks = [kernels.peak(self.plan.precision) for kernels in job.kernels]
        return float(gpus_by_partition @ peaks[: len(gpus_by_partition)])

    def _title(self) -> str:
        where = f"{self.plan.n_gpus:,} GPUs of {self._job.cluster.name}"
        return f"{self.model.name} on {where}: {format_time(self.time)} a step"

    def _facts(self) -> dict[str, str]:
        fit = "fits" if self.fits else f"{self._job.missing_memory / 2**30:.1f} GiB too much"
        shares = {part: seconds / self.time for part, seconds in self._parts.items()}
        breakdown = ", ".join(
            f"{part} {share:.1%}"
            for part, share in shares.items()
            if share >= _SMALLEST_SHARE_SHOWN
        )
        return {
            "plan": self.plan._title(),
            "throughput": f"{self.tokens_per_second:,.0f} tokens/s",
            "utilization": f"MFU {self.mfu:.1%} ({self.causal_mfu:.1%} causal), HFU {self.hfu:.1%}",
            "memory": f"{self.memory / 2**30:.1f} GiB a GPU ({fit})",
            "time": breakdown,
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
    """Predicts the time, the memory and the traffic of one training step.

    A plan that does not fit in memory is still timed, and so is a plan that its software would
    refuse. Check the result's `fits` and `notes`. On a damaged cluster, each stage runs at the
    speed of its slowest GPU.

    Args:
        cluster: The cluster to train on. The plan may use only a part of it.
        model: A `Model`, or a name that `rs.model` knows.
        plan: How the step is split over GPUs.
        method: "simulate" plays the step layer by layer, so pipeline bubbles, contention and faults
            all show. A step of over 250,000 ops may be extrapolated from two shorter runs.
            "analytic" extends the closed form of the Rail-only paper, in which collectives never
            contend. It is faster, but only for clusters from `rail_only`, `rail_optimized` and
            `fat_tree`.
        routing: How traffic is spread over the paths between two NICs. "spray" uses all shortest
            paths, "ecmp" hashes each queue pair onto one of them, and "nonminimal" also
            uses longer paths on a network that is not a Clos. By default the cluster's technology
            decides.
        seed: The seed for the experts' popularity and for hashing.
        tolerance: The relative error that is accepted in return for a faster simulation of very
            many flows, as in `collective`.
        gpus: The GPU for each position, as an array that is indexed by [pp, dp, cp, tp] or as a
            flat list in that order. To choose spares yourself, edit an earlier step's `gpus`. By
            default the plan takes the first domains in which no GPU has failed.
        skew: How unevenly tokens pick experts. The experts' popularity is log-normal, and this is
            the standard deviation of its logarithm. The default of 0 is even.
        domains_per_token: The most domains in which a token's experts may lie. The token then
            crosses to each of them only once, as in DeepSeek-V3. By default only the model's
            `groups_per_token` limits the domains.
        expert_traffic: Measured token counts to use in place of `skew`, as a matrix that is indexed
            by [src][dst] within a group of ep GPUs. Only the proportions matter.
        all_to_all: How the experts' all-to-all crosses between domains. "direct" sends straight to
            each receiver. "two_phase" sends inside the domain and then along the rails, as in the
            Rail-only paper.
        transport: The library that carries traffic between the parts of a mixed cluster, which is
            "hetccl", "openmpi" or "gloo". "torch_gloo" also carries the traffic within each part.
            Other clusters ignore this option.

    Returns:
        The step, with its `time` in seconds, its `mfu`, its `memory` in bytes, and tables that
        break these down.

    Raises:
        InputError: The plan cannot split the model, it needs more GPUs than the cluster has, or
            some of its traffic has no route.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=16)
        >>> plan = rs.Plan(tp=4, dp=4, global_batch=16, zero=1)
        >>> step = rs.train_step(cluster, "llama3-8b", plan)
        >>> f"{step.time:.2f} s, MFU {step.mfu:.0%}, {step.memory / 2**30:.0f} GiB"
        '1.13 s, MFU 42%, 24 GiB'
    """
    cluster = check_cluster(cluster)
    model = as_model(model)
    check_plan(instance_of("plan", plan, Plan, "rs.Plan"), model, cluster.n_gpus)
    method = one_of("method", method, get_args(StepMethod))
    settings = Settings.checked(routing, seed, tolerance=tolerance)
    experts = ExpertOptions.checked(
        model,
        plan.ep,
        skew=skew,
        expert_traffic=expert_traffic,
        domains_per_token=domains_per_token,
        all_to_all=all_to_all,
        seed=settings.seed,
    )
    if method == "analytic" and callable(plan.schedule):
        raise InputError(
            "A schedule that is given as a function has no closed form. Use method='simulate'."
        )
    rank_map = map_ranks(cluster, plan, gpus)
    transport = one_of("transport", transport, get_args(TransportName))
    job = PlacedJob.of(cluster, model, rank_map, experts, transport)
    return time_job(job, method, Simulator(cluster, settings))


def time_job(job: PlacedJob, method: StepMethod, simulator: Simulator) -> Step:
    """Times the step of a checked job. Steps that share a simulator reuse its tuned algorithms."""
    if job.cluster.border:
        job = balanced(job)
    if method == "simulate":
        return Step(method, job, simulate_step(job, simulator))
    require_closed_form(job.cluster)
    use_formulas = formulas_hold(job, simulator.settings)

    def parts_of(replicas: PlacedJob) -> dict[str, float]:
        # If the formulas find no route, routing the traffic either finds one or names the cause.
        if use_formulas and replicas.estimated_time < UNREACHABLE:
            return replicas.estimated_parts
        return replicas.parts_with(routed_costs(job, replicas, simulator))

    slowest = max(map(parts_of, job.replica_groups), key=lambda parts: sum(parts.values()))
    return Step(method, job, None, slowest)
