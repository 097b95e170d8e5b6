"""What a search is asked, and the plans that could answer it."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Condition
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from railsim._base.checks import one_of, whole_number
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.llm.kernels import Kernels
from railsim.llm.memory import USABLE_SHARE
from railsim.llm.model import Model
from railsim.llm.pipeline import SCHEDULES
from railsim.llm.plan import RECOMPUTE, Plan, check_plan
from railsim.llm.plan_table import COLUMNS, Plans
from railsim.llm.refusals import broken_rules
from railsim.llm.routing import Routing
from railsim.llm.software import software_of
from railsim.training.analytic.alpha_beta import AlphaBetaModel
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import kernels_in
from railsim.training.rank_map import Pool
from railsim.training.search.candidates import Kind, by_zero, lightest, valid_plans
from railsim.training.search.estimates import Candidates, Room, ranked
from railsim.training.search.tuning import Setup, Tuning

_SETTINGS = ["sequence_parallel", "overlap", "precision", "attention", "efficiency"]
_SETTINGS += ["software", "gradients", "fused_loss", "fp8_dispatch", "drops_tokens"]
_SETTINGS += Setup._fields
_OF_GROUPS = ("ep", "etp", "dp_shard")
# The closed form has been at most 48% short of the engine, so twice an estimate is out of reach.
_WORST_FLATTERY = 2.0


@dataclass(frozen=True)
class Question:
    """All that the candidates depend on. The network is no part of it, so designs share them."""

    model: Model
    common: Plan
    gpus: int
    kernels: tuple[Kernels, ...]
    fixed: tuple[tuple[str, int], ...]
    tuning: Tuning
    schedule: str = "1f1b"
    routing: Routing = field(default_factory=Routing)
    needs_pipeline: bool = False
    """Whether pp must be above 1, since without a pipeline another question has the same plans."""
    room: float | None = None
    """A GPU's memory, if not that of the smallest."""

    @staticmethod
    def each(
        cluster: Cluster, model: Model, batch: int, experts: ExpertOptions, given: dict[str, Any]
    ) -> Iterator["Question"]:
        """One for each pipeline schedule that is worth a try; the plainest first."""
        known = [*COLUMNS, "etp", "dp_shard", "recompute", "schedule", *_SETTINGS]
        given = {
            one_of("choice", name, known): value
            for name, value in given.items()
            if value is not None
        }
        if experts.traffic is not None:
            given.setdefault("ep", len(experts.traffic))
        gpus = len(Pool.of(cluster).gpus)
        fixed, common = _checked(model, batch, gpus, given)
        kernels = tuple(dict.fromkeys(kernels_in(cluster, common.software)))
        schedules = software_of(common.software).schedules.split()
        if "schedule" in given:
            schedules = [one_of("schedule", given["schedule"], SCHEDULES)]
        # Only NCCL's all-to-all can be sent in the paper's two phases.
        settled = [*given, "dispatch"] if experts.two_phase else [*given]
        tuning = Tuning.of(cluster, model, common, settled)
        for nth, schedule in enumerate(schedules):
            yield Question(
                model, common, gpus, kernels, fixed, tuning, schedule, experts.routing, nth > 0
            )

    @property
    def memory(self) -> float:
        return USABLE_SHARE * (self.room or min(kernels.gpu.memory for kernels in self.kernels))

    def nothing_fits(self, needed: float) -> InputError:
        return InputError(
            f"No plan for {self.model.name} fits in memory on {self.gpus:,} GPUs: the least is "
            f"{needed / 2**30:,.1f} GiB a GPU, {(needed - self.memory) / 2**30:,.1f} GiB more than "
            f"the {self.memory / 2**30:,.1f} GiB usable. Use about "
            f"{math.ceil(self.gpus * needed / max(self.memory, 1)):,} GPUs or more, or larger ones."
        )


def _checked(
    model: Model, batch: int, gpus: int, given: dict[str, Any]
) -> tuple[tuple[tuple[str, int], ...], Plan]:
    """The fixed columns, and a plan with the settings. With the open degrees at 1, they meet a
    plan's own checks."""
    groups = {
        name: whole_number(name, given[name], most=gpus) for name in _OF_GROUPS if name in given
    }
    probe = Plan(
        global_batch=batch, **{n: given[n] for n in given if n not in (*groups, "schedule")}
    )
    check_plan(probe, model, gpus)
    ep, etp = groups.get("ep", 1), groups.get("etp", 1)
    check_plan(Plan(global_batch=ep * etp, dp=ep * etp, ep=ep, etp=etp), model, ep * etp)
    codes = {name: getattr(probe, name) for name in COLUMNS} | groups
    codes["recompute"] = RECOMPUTE.index(probe.recompute)
    common = Plan(global_batch=batch, **{name: getattr(probe, name) for name in _SETTINGS})
    return tuple((name, code) for name, code in codes.items() if name in given), common


@cached(LRUCache(64), condition=Condition())
def candidates_for(question: Question) -> list[Candidates]:
    """The plans that fit, in groups that share the settings of their software."""
    gpus, fixed, tuning = question.gpus, dict(question.fixed), question.tuning
    is_ideal = question.kernels[0].is_ideal
    like = Plans.of(question.model, question.common, routing=question.routing, is_ideal=is_ideal)
    like = dataclasses.replace(like, schedule=question.schedule)
    # If the GPU count has a factor that the batch lacks, dp cannot take it up.
    suits_batch = pow(2 * question.common.global_batch, gpus.bit_length(), gpus) == 0
    needed, rules = math.inf, list[str]()
    for leave_idle in (False, True) if suits_batch else (True,):
        valid = valid_plans(like, gpus, fixed, leave_idle=leave_idle)
        if question.needs_pipeline:
            valid = valid.take(np.flatnonzero(valid.pp > 1))
        accepted = valid.take(np.flatnonzero(tuning.accepts(valid)))
        fitting, least = lightest(accepted, question.memory, fixed)
        if groups := [Candidates.of(plans, question.kernels) for plans in tuning.tuned(fitting)]:
            return groups
        needed = min(needed, least)
        if len(refused := fitting if len(accepted) else valid):
            rules = min(map(broken_rules, tuning.each_setup(refused)), key=len)
    if rules:
        raise InputError(
            f"{question.common.software} would refuse every plan that fits with these choices: "
            f"{'; '.join(rules)}. Fix fewer choices, or other values."
        )
    if needed < math.inf:
        raise question.nothing_fits(needed)
    raise InputError(f"No plan on {gpus:,} GPUs has {fixed}. Fix fewer choices, or other values.")


@cached(LRUCache(256), condition=Condition())
def ranked_by_kind(
    question: Question, kind: Kind, network: AlphaBetaModel, pool: Room, count: int
) -> dict[Plan, float]:
    """The fastest plans of each kind. Seeds and designs that look alike here share them."""
    reach = _WORST_FLATTERY if kind is by_zero else math.inf
    return ranked(candidates_for(question), kind, question.tuning, network, pool, count, reach)
