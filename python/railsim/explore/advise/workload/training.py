"""Times the training of one model for the advisor. A unit of this work is a token."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

from railsim._base.choices import StepMethod, TrainingPrecision
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.explore.advise.workload.part import PartTiming, ShortlistedConfig, WorkloadPart
from railsim.explore.compare import plan_label
from railsim.fabric import Cluster
from railsim.reliability.long_runs import expected_goodput
from railsim.training import Model, Plan, Step, train_step
from railsim.training.accuracy import left_out_errors, step_kind
from railsim.training.analytic.coverage import has_closed_form
from railsim.training.search.crossings import nearby_divisible_batch
from railsim.training.search.ranking import best_step, first_in_closed_form
from railsim.workloads import Settings

DEFAULT_BATCH = 4096
MAX_SIMULATED_GPUS = 100_000
"""On more GPUs the engine takes seconds for each step, so the closed form times the steps."""


@dataclass(frozen=True)
class TrainingPart(WorkloadPart):
    """One model to train. Its configuration is a `Plan`."""

    kind: ClassVar[str] = "training"
    model: Model
    global_batch: int = DEFAULT_BATCH
    precision: TrainingPrecision | None = None
    """None stands for FP8 on the GPUs that have FP8 units, and BF16 on the others."""
    method: StepMethod = "simulate"
    may_adjust_batch: bool = True
    """Whether it may take a nearby batch that suits the number of GPUs, if that trains faster."""

    def shortlist(self, cluster: Cluster, settings: Settings) -> list[ShortlistedConfig]:
        step = self._best_step(cluster, self._batch_for(cluster), settings)
        return [ShortlistedConfig(step.plan, 1 / step.tokens_per_second)]

    def time_with(self, cluster: Cluster, settings: Settings, config: Plan) -> PartTiming:
        step = train_step(
            cluster,
            self.model,
            config,
            method=self._method_on(cluster),
            routing=settings.routing,
            seed=settings.seed,
        )
        return PartTiming(
            seconds=floats([1 / step.tokens_per_second]),
            config=config,
            label=plan_label(config),
            goodput=expected_goodput(cluster, config.n_gpus),
            notes=step.notes,
            idle_gpus=cluster.n_gpus - config.n_gpus,
            metrics={"mfu": step.mfu},
            choices={"precision": config.precision, "global_batch": config.global_batch},
        )

    def validation_errors(self) -> Floats:
        return left_out_errors(step_kind(self.model, "megatron"))

    def config_for_network(self, cluster: Cluster, usual_config: Plan) -> Plan | None:
        design = cluster.design
        if not design:
            return None
        # Under a full spine, the closed form would pick the same plan as for the shortlist.
        if design.network != "rail-only" and design.thinnest_tier.oversubscription <= 1:
            return None
        plan, _ = self._closed_form_favourite(cluster, usual_config.global_batch)
        # The closed form is too kind to ZeRO 2 and 3, so the engine checks such a plan's rivals.
        return self._best_step(cluster, usual_config.global_batch).plan if plan.zero > 1 else plan

    def normalized_for(self, gpus: int) -> "TrainingPart":
        batch_already_suits = nearby_divisible_batch(self.global_batch, gpus) == self.global_batch
        return replace(self, may_adjust_batch=False) if batch_already_suits else self

    def __str__(self) -> str:
        precision = self.precision.upper() if self.precision else "FP8 where the GPU has it"
        about = "about " if self.may_adjust_batch else ""
        batch = f"{about}{self.global_batch:,} sequences of {self.model.seq_len:,} tokens a step"
        return f"{self.model.name}, {batch}, in {precision}"

    def _method_on(self, cluster: Cluster) -> StepMethod:
        return self.method if has_closed_form(cluster) else "simulate"

    def _batch_for(self, cluster: Cluster) -> int:
        """Chooses between the user's batch and a nearby batch that suits the number of GPUs."""
        if not self.may_adjust_batch:
            return self.global_batch
        adjusted = nearby_divisible_batch(self.global_batch, cluster.n_gpus)
        if not has_closed_form(cluster):
            return adjusted
        throughput = {}
        for batch in (adjusted, self.global_batch):
            with suppress(InputError):
                _, step_time = self._closed_form_favourite(cluster, batch)
                throughput[batch] = batch / step_time
        return max(throughput, key=throughput.__getitem__, default=self.global_batch)

    def _precision_on(self, cluster: Cluster) -> TrainingPrecision:
        gpu = cluster.domain.gpu
        return self.precision or ("fp8" if gpu.fp8_flops > gpu.flops else "bf16")

    def _closed_form_favourite(self, cluster: Cluster, batch: int) -> tuple[Plan, float]:
        """Returns the plan that the closed form ranks first, and its estimated step time."""
        return first_in_closed_form(
            cluster, self.model, batch, precision=self._precision_on(cluster)
        )

    def _best_step(self, cluster: Cluster, batch: int, settings: Settings | None = None) -> Step:
        return best_step(
            cluster,
            self.model,
            global_batch=batch,
            method=self._method_on(cluster),
            settings=settings,
            precision=self._precision_on(cluster),
        )
