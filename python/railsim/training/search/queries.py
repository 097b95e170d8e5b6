"""The inputs of a search in a hashable form, and the caches of their candidates and rankings."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Condition
from typing import Any, get_args

import numpy as np
from cachetools import LRUCache, cached

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import PipelineScheduleName
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.llm.kernels import Kernels
from railsim.llm.memory import USABLE_SHARE
from railsim.llm.model import Model
from railsim.llm.plan import RECOMPUTE_POLICIES, Plan, check_plan
from railsim.llm.plan_table import COUNT_FIELDS, PlanTable
from railsim.llm.refusals import broken_rules
from railsim.llm.routing import ExpertRouting
from railsim.llm.software import software_of
from railsim.training.analytic.alpha_beta import AlphaBetaModel
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import kernels_by_partition
from railsim.training.rank_map import IntactDomains
from railsim.training.search.candidates import fit_in_memory, valid_plans
from railsim.training.search.categories import PlanCategorizer, by_zero_stage
from railsim.training.search.estimates import CandidatePlans, fastest_plans
from railsim.training.search.tuning import KernelSettings, SettingsSpace

# The fields of `Plan` that have no column in `PlanTable`.
_COMMON_FIELDS = (
    "sequence_parallel",
    "overlap",
    "precision",
    "attention",
    "efficiency",
    "software",
    "gradients",
    "fused_loss",
    "fp8_dispatch",
    "drops_tokens",
    *KernelSettings._fields,
)
_FIXABLE_FIELDS = (*COUNT_FIELDS, "etp", "dp_shard", "recompute", "schedule", *_COMMON_FIELDS)
# These must divide other degrees, so a plan cannot check them while the others are open.
_DEPENDENT_DEGREES = ("ep", "etp", "dp_shard")
# The closed form has been at most 48% below the simulated time. So a plan whose estimate is twice
# the leaders' cannot turn out to beat them.
_MAX_UNDERESTIMATE = 2.0


@dataclass(frozen=True)
class PlanQuery:
    """Everything that the candidate plans depend on.

    The network is not a part of it, so searches on different networks share their candidates.
    """

    model: Model
    common: Plan
    """The global batch, and the settings that have no column."""
    gpus: int
    kernels: tuple[Kernels, ...]
    fixed: tuple[tuple[str, int], ...]
    """The name and the value of each column that the user has fixed."""
    settings: SettingsSpace
    schedule: PipelineScheduleName = "1f1b"
    routing: ExpertRouting = field(default_factory=ExpertRouting)
    needs_pipeline: bool = False
    """Whether pp must be above 1. Without a pipeline, another schedule's query has these plans."""
    gpu_memory: float | None = None
    """The bytes of memory to assume for each GPU, or None for that of the smallest GPU."""

    @property
    def usable_memory(self) -> float:
        smallest = min(kernels.gpu.memory for kernels in self.kernels)
        return USABLE_SHARE * (self.gpu_memory or smallest)

    def out_of_memory_error(self, needed: float) -> InputError:
        usable = self.usable_memory
        enough_gpus = math.ceil(self.gpus * needed / max(usable, 1))
        return InputError(
            f"No plan for {self.model.name} fits in memory on {self.gpus:,} GPUs: the least is "
            f"{needed / 2**30:,.1f} GiB a GPU, {(needed - usable) / 2**30:,.1f} GiB more than "
            f"the {usable / 2**30:,.1f} GiB usable. Use about {enough_gpus:,} GPUs or more, or "
            "GPUs with more memory."
        )


def queries_by_schedule(
    cluster: Cluster, model: Model, batch: int, experts: ExpertOptions, choices: dict[str, Any]
) -> Iterator[PlanQuery]:
    """Checks the user's fixed choices, and yields a query for each schedule, the simplest first."""
    choices = {
        one_of("choice", name, _FIXABLE_FIELDS): value
        for name, value in choices.items()
        if value is not None
    }
    if experts.traffic is not None:
        choices.setdefault("ep", len(experts.traffic))
    gpus = len(IntactDomains.of(cluster).gpus)
    fixed_columns, common = _checked_choices(model, batch, gpus, choices)
    kernels = tuple(dict.fromkeys(kernels_by_partition(cluster, common.software)))
    schedules = software_of(common.software).schedules
    if "schedule" in choices:
        schedules = (one_of("schedule", choices["schedule"], get_args(PipelineScheduleName)),)
    fixed_names = set(choices)
    if experts.two_phase:
        # Only NCCL's all-to-all can be sent in the Rail-only paper's two phases.
        fixed_names.add("dispatch")
    settings = SettingsSpace.of(cluster, model, common, fixed_names)
    for schedule in schedules:
        yield PlanQuery(
            model,
            common,
            gpus,
            kernels,
            tuple(fixed_columns.items()),
            settings,
            schedule,
            experts.routing,
            needs_pipeline=schedule != schedules[0],
        )


def _checked_choices(
    model: Model, batch: int, gpus: int, choices: dict[str, Any]
) -> tuple[dict[str, int], Plan]:
    """Returns the fixed columns, and a plan that holds the other fixed settings.

    The choices are checked by making plans of them, in which the open degrees are 1.
    """
    dependent = {
        name: whole_number(name, choices[name], most=gpus)
        for name in _DEPENDENT_DEGREES
        if name in choices
    }
    independent = {
        name: value for name, value in choices.items() if name not in (*dependent, "schedule")
    }
    probe = Plan(global_batch=batch, **independent)
    check_plan(probe, model, gpus)
    ep = dependent.get("ep", 1)
    etp = dependent.get("etp", 1)
    check_plan(Plan(global_batch=ep * etp, dp=ep * etp, ep=ep, etp=etp), model, ep * etp)
    columns = {name: getattr(probe, name) for name in COUNT_FIELDS} | dependent
    columns["recompute"] = RECOMPUTE_POLICIES.index(probe.recompute)
    common = Plan(global_batch=batch, **{name: getattr(probe, name) for name in _COMMON_FIELDS})
    return {name: value for name, value in columns.items() if name in choices}, common


@cached(LRUCache(64), condition=Condition())
def candidates_for(query: PlanQuery) -> list[CandidatePlans]:
    """Lists the plans that fit in memory, with a table for each combination of settings."""
    gpus, settings = query.gpus, query.settings
    fixed = dict(query.fixed)
    is_ideal = query.kernels[0].is_ideal
    template = PlanTable.of(query.model, query.common, routing=query.routing, is_ideal=is_ideal)
    template = dataclasses.replace(template, schedule=query.schedule)
    # If the number of GPUs has an odd prime factor that the batch lacks, dp cannot use that factor.
    # Plans that leave GPUs idle then compete from the start. Otherwise they are a last resort.
    batch_has_odd_factors = pow(2 * query.common.global_batch, gpus.bit_length(), gpus) == 0
    least_memory = math.inf
    rules: list[str] = []
    for leave_idle in (False, True) if batch_has_odd_factors else (True,):
        valid = valid_plans(template, gpus, fixed, leave_idle=leave_idle)
        if query.needs_pipeline:
            valid = valid.take(np.flatnonzero(valid.pp > 1))
        accepted = valid.take(np.flatnonzero(settings.accepts(valid)))
        fitting, needed = fit_in_memory(accepted, query.usable_memory, fixed)
        if tables := [CandidatePlans.of(plans, query.kernels) for plans in settings.tuned(fitting)]:
            return tables
        least_memory = min(least_memory, needed)
        refused = fitting if len(accepted) else valid
        if len(refused):
            rules = min(map(broken_rules, settings.with_each_kernel_setting(refused)), key=len)
    if rules:
        raise InputError(
            f"{query.common.software} would refuse every plan that fits with these choices: "
            f"{'; '.join(rules)}. Fix fewer choices, or other values."
        )
    if least_memory < math.inf:
        raise query.out_of_memory_error(least_memory)
    raise InputError(f"No plan on {gpus:,} GPUs has {fixed}. Fix fewer choices, or other values.")


@cached(LRUCache(256), condition=Condition())
def fastest_plans_for(
    query: PlanQuery, categorize: PlanCategorizer, network: AlphaBetaModel, domains: int, count: int
) -> dict[Plan, float]:
    """Returns the fastest plans of each category, with their times in closed form.

    The result is cached, so it serves all seeds, and all clusters that have an equal `network`.
    """
    max_slowdown = _MAX_UNDERESTIMATE if categorize is by_zero_stage else math.inf
    return fastest_plans(
        candidates_for(query), categorize, query.settings, network, domains, count, max_slowdown
    )
