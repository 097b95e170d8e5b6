"""What a search is asked, and its plans in the order of the closed form."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Condition
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from railsim._base.checks import one_of, whole
from railsim._base.columns import Floats, Ints, floats, ints
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.llm.kernels import Kernels
from railsim.llm.memory import USABLE_SHARE
from railsim.llm.model import Model
from railsim.llm.passes import work_of
from railsim.llm.pipeline import SCHEDULES
from railsim.llm.placement import Placement
from railsim.llm.plan import DISPATCHES, RECOMPUTE, Plan, check_plan
from railsim.llm.plan_table import COLUMNS, Plans, typical_stages
from railsim.llm.routing import Routing
from railsim.llm.software import software_of
from railsim.training.analytic.alpha_beta import UNREACHABLE, AlphaBetaModel
from railsim.training.analytic.costs import Costs, costs_of
from railsim.training.analytic.step_time import analytic_parts
from railsim.training.experts import ExpertOptions, has_deepep
from railsim.training.jobs import kernels_in
from railsim.training.rank_map import Pool
from railsim.training.search.candidates import Kind, lightest, placements, valid_plans

_SETTINGS = ["sequence_parallel", "overlap", "precision", "attention", "efficiency"]
_SETTINGS += ["software", "gradients", "dispatch"]
_OF_GROUPS = ("ep", "etp", "dp_shard")


@dataclass(frozen=True)
class Question:
    """All that the candidates depend on. The network is no part of it, so designs share them."""

    model: Model
    common: Plan
    gpus: int
    kernels: tuple[Kernels, ...]
    fixed: tuple[tuple[str, int], ...]
    schedule: str = "1f1b"
    routing: Routing = field(default_factory=Routing)
    above_one: tuple[str, ...] = ()
    """The degrees without which its plans would be those of another question."""
    room: float | None = None
    """A GPU's memory, if not that of the smallest."""

    @staticmethod
    def each(
        cluster: Cluster, model: Model, batch: int, experts: ExpertOptions, given: dict[str, Any]
    ) -> Iterator["Question"]:
        """One for each dispatch and pipeline schedule that is worth a try; the plainest first."""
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
        is_settled = experts.two_phase or "dispatch" in given or cluster.border
        tries_both = model.experts and has_deepep(cluster) and not is_settled
        for nth, dispatch in enumerate(DISPATCHES if tries_both else [common.dispatch]):
            for mth, schedule in enumerate(schedules):
                own = dataclasses.replace(common, dispatch=dispatch)
                above_one = ("ep",) * nth + ("pp",) * mth
                yield Question(
                    model, own, gpus, kernels, fixed, schedule, experts.routing, above_one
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
    groups = {name: whole(name, given[name], most=gpus) for name in _OF_GROUPS if name in given}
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


class Room(NamedTuple):
    """All of a pool that a ranking depends on."""

    size: int
    domains: int

    @staticmethod
    def of(pool: Pool) -> "Room":
        return Room(pool.size, pool.domains)


@dataclass(frozen=True, eq=False)
class Candidates:
    plans: Plans
    kernels: tuple[Kernels, ...]

    def take(self, rows: Ints) -> "Candidates":
        return Candidates(self.plans.take(rows), self.kernels)

    def time(self, inside: Ints, network: AlphaBetaModel | None) -> Floats:
        """Each plan's step in closed form; with no `network`, on one that costs nothing."""
        costs = costs_of(self.plans, inside, network) if network else Costs()
        stages = typical_stages(self.plans)
        work = work_of(self.plans, dict.fromkeys(self.kernels, 1.0))
        parts = analytic_parts(self.plans, stages, work, costs, inside[3])
        return floats(np.sum(list(parts.values()), axis=0))

    def best_case(self, network: AlphaBetaModel) -> Floats:
        """The time if every dimension had a domain to itself."""
        return self.time(np.minimum(self.plans.degrees, network.size), network.at_best())

    def best_placements(self, network: AlphaBetaModel, pool: Room) -> tuple[Ints, Floats]:
        row, inside = placements(self.plans, pool.size, pool.domains)
        placed = self.take(row)
        time = placed.time(inside, network)
        if not network.joins_rails and network.relay_reach < pool.size:
            # A placement that repeats within a domain leaves it on one rail and enters on another.
            repeats = 2 * inside.prod(axis=0) <= pool.size
            time[repeats & (placed.plans.degrees.prod(axis=0) > pool.size)] = UNREACHABLE
        by_plan = np.lexsort((time, row))
        best = by_plan[np.searchsorted(row[by_plan], np.arange(len(self.plans)))]
        return inside[:, best], time[best]


@cached(LRUCache(64), condition=Condition())
def candidates_for(question: Question) -> tuple[Candidates, Floats]:
    """The plans that fit, in the order of their time on a network that costs nothing."""
    model, gpus, fixed = question.model, question.gpus, dict(question.fixed)
    # If the GPU count has a factor that the batch lacks, dp cannot take it up.
    suits_batch = pow(2 * question.common.global_batch, gpus.bit_length(), gpus) == 0
    needed = math.inf
    for leave_idle in (False, True) if suits_batch else (True,):
        like = dataclasses.replace(
            Plans.of(
                model,
                question.common,
                routing=question.routing,
                is_ideal=question.kernels[0].is_ideal,
            ),
            schedule=question.schedule,
        )
        valid = valid_plans(like, gpus, fixed, leave_idle=leave_idle)
        for name in question.above_one:
            valid = valid.take(np.flatnonzero(getattr(valid, name) > 1))
        plans, least = lightest(valid, question.memory, fixed)
        if len(plans):
            found = Candidates(plans, question.kernels)
            floor = found.time(plans.degrees, None)
            order = np.argsort(floor, kind="stable")
            return found.take(order), floor[order]
        needed = min(needed, least)
    if needed < math.inf:
        raise question.nothing_fits(needed)
    raise InputError(f"No plan on {gpus:,} GPUs has {fixed}. Fix fewer choices, or other values.")


@cached(LRUCache(256), condition=Condition())
def ranked_by_kind(
    question: Question, kind: Kind, network: AlphaBetaModel, pool: Room, count: int
) -> dict[Plan, float]:
    """The fastest plans of each kind. Seeds and designs that look alike here share them."""
    (found, floor), times = candidates_for(question), dict[Plan, float]()
    kinds = kind(found.plans)
    for rows in (np.flatnonzero(kinds == one) for one in np.unique(kinds)):
        times |= ranked(found.take(rows), floor[rows], network, pool, count)
    return times


def ranked(
    candidates: Candidates, floor: Floats, network: AlphaBetaModel, pool: Room, count: int
) -> dict[Plan, float]:
    """The `count` fastest plans in closed form, each in its best placement, with its time.

    Candidates come in batches, and are dropped once a time that they cannot beat is too slow.
    """
    rows, insides, times = ints([]), np.zeros((4, 0), np.int64), np.zeros(0)
    start, to_beat = 0, UNREACHABLE
    while start < len(floor) and floor[start] < to_beat:
        batch = np.arange(start, min(4 * start + 16 * count, len(floor)))
        start = batch[-1] + 1
        batch = batch[floor[batch] < to_beat]
        batch = batch[candidates.take(batch).best_case(network) < to_beat]
        if len(batch):
            inside, time = candidates.take(batch).best_placements(network, pool)
            rows = np.append(rows, batch)
            insides = np.hstack([insides, inside])
            times = np.append(times, time)
            best = np.argsort(times, kind="stable")[:count]
            rows, insides, times = rows[best], insides[:, best], times[best]
            to_beat = min(times[-1], UNREACHABLE) if len(times) == count else UNREACHABLE
    return {
        candidates.plans.plan(row, str(Placement(tuple(inside)))): float(time)
        for row, inside, time in zip(rows, insides.T.tolist(), times, strict=True)
        if time < UNREACHABLE
    }
