"""Ranks many plans in closed form, each in its best placement and with its best settings."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats, ints
from railsim.llm.kernels import Kernels
from railsim.llm.passes import step_work
from railsim.llm.placement import PP, TP, PlanPlacement
from railsim.llm.plan import Plan
from railsim.llm.plan_table import PlanTable, typical_stages
from railsim.llm.refusals import breaks_no_rule
from railsim.training.analytic.alpha_beta import UNREACHABLE, AlphaBetaModel
from railsim.training.analytic.costs import FREE_NETWORK, TrafficCosts, costs_of
from railsim.training.analytic.step_time import analytic_parts
from railsim.training.search.candidates import placements
from railsim.training.search.categories import PlanCategorizer
from railsim.training.search.tuning import SettingsSpace, without_tp_overlap

# Each extra setting is one more thing that can go wrong, so it must save this share of the step.
_MIN_GAIN_OF_A_SETTING = 0.005


@dataclass(frozen=True, eq=False)
class CandidatePlans:
    """Plans that share their software settings, sorted by `lower_bound`."""

    plans: PlanTable
    kernels: tuple[Kernels, ...]
    lower_bound: Floats
    """Each plan's time on a network that costs nothing."""

    @staticmethod
    def of(plans: PlanTable, kernels: tuple[Kernels, ...]) -> "CandidatePlans":
        bounds = _step_times(plans, kernels, plans.degrees, FREE_NETWORK)
        return CandidatePlans(plans, kernels, bounds).take(np.argsort(bounds, kind="stable"))

    def take(self, rows: Ints) -> "CandidatePlans":
        return CandidatePlans(self.plans.take(rows), self.kernels, self.lower_bound[rows])

    def tighter_bound(self, network: AlphaBetaModel) -> Floats:
        """Times each plan on an optimistic network, as if each dimension had a domain to itself."""
        inside = np.minimum(self.plans.degrees, network.domain_size)
        return _placed_times(self.plans, self.kernels, inside, network.optimistic())

    def best_placements(self, network: AlphaBetaModel, domains: int) -> tuple[Ints, Floats]:
        """Returns each plan's best degrees inside a domain, by [dimension, plan], and its time."""
        domain_size = network.domain_size
        plan_row, inside = placements(self.plans, domain_size, domains)
        placed = self.plans.take(plan_row)
        times = _placed_times(placed, self.kernels, inside, network)
        if not network.rails_meet and network.relay_reach < domain_size:
            # If a domain holds several tiles of a placement, traffic leaves the domain on one rail
            # and must enter the next on another. This network has no route for that.
            has_several_tiles = 2 * inside.prod(axis=0) <= domain_size
            spans_domains = placed.degrees.prod(axis=0) > domain_size
            times[has_several_tiles & spans_domains] = UNREACHABLE
        by_plan_then_time = np.lexsort((times, plan_row))
        first_of_plan = np.searchsorted(plan_row[by_plan_then_time], np.arange(len(self.plans)))
        best = by_plan_then_time[first_of_plan]
        return inside[:, best], times[best]


class _LeadingPlan(NamedTuple):
    """A plan that is among the fastest so far."""

    time: float
    table: int
    """The index of the plan's `CandidatePlans`."""
    row: int
    inside: tuple[int, ...]
    """The plan's tp, cp, dp and pp inside a domain."""


def fastest_plans(
    tables: list[CandidatePlans],
    categorize: PlanCategorizer,
    settings: SettingsSpace,
    network: AlphaBetaModel,
    domains: int,
    count: int,
    max_slowdown: float = math.inf,
) -> dict[Plan, float]:
    """Returns the `count` fastest plans of each category, with their times in closed form.

    A plan is left out if earlier categories have `count` plans that are over `max_slowdown` times
    as fast.
    """
    leaders: list[_LeadingPlan] = []
    for rows_by_table in _rows_by_category(tables, categorize):
        time_limit = UNREACHABLE
        if len(leaders) >= count:
            earlier_times = sorted(leader.time for leader in leaders)
            time_limit = min(max_slowdown * earlier_times[count - 1], UNREACHABLE)
        in_category = [table.take(rows) for table, rows in zip(tables, rows_by_table, strict=True)]
        for leader in _branch_and_bound(in_category, network, domains, count, time_limit):
            leaders.append(leader._replace(row=rows_by_table[leader.table][leader.row]))
    times: dict[Plan, float] = {}
    for index, table in enumerate(tables):
        if in_table := [leader for leader in leaders if leader.table == index]:
            best = table.take(ints([leader.row for leader in in_table]))
            inside = ints([leader.inside for leader in in_table]).T
            times |= _with_simplest_settings(best, inside, settings, network)
    return times


def _rows_by_category(
    tables: list[CandidatePlans], categorize: PlanCategorizer
) -> Iterator[list[Ints]]:
    """Yields, for each category in turn, the rows of each table that belong to it."""
    categories_by_table = [categorize(table.plans) for table in tables]
    for category in np.unique(np.hstack(categories_by_table)):
        yield [np.flatnonzero(categories == category) for categories in categories_by_table]


def _branch_and_bound(
    tables: list[CandidatePlans],
    network: AlphaBetaModel,
    domains: int,
    count: int,
    time_limit: float,
) -> list[_LeadingPlan]:
    """Finds the `count` fastest plans that take less than `time_limit`.

    Trying every placement is the costly step. So plans are taken in growing batches, in the order
    of their lower bounds, and a plan is skipped if either of its bounds cannot beat the leaders.
    """
    leaders: list[_LeadingPlan] = []
    to_beat = time_limit
    for index, table in enumerate(tables):
        bounds = table.lower_bound
        start = 0
        while start < len(bounds) and bounds[start] < to_beat:
            end = min(4 * start + 16 * count, len(bounds))
            rows = np.arange(start, end)
            start = end
            rows = rows[bounds[rows] < to_beat]
            rows = rows[table.take(rows).tighter_bound(network) < to_beat]
            if not len(rows):
                continue
            inside, times = table.take(rows).best_placements(network, domains)
            leaders += [
                _LeadingPlan(times[best], index, rows[best], tuple(inside[:, best].tolist()))
                for best in np.argsort(times, kind="stable")[:count]
                if times[best] < to_beat
            ]
            leaders = sorted(leaders, key=lambda leader: leader.time)[:count]
            to_beat = leaders[-1].time if len(leaders) == count else time_limit
    return leaders


def _with_simplest_settings(
    best: CandidatePlans, inside: Ints, settings: SettingsSpace, network: AlphaBetaModel
) -> dict[Plan, float]:
    """Gives each plan the simplest settings under which it is nearly as fast as it can be."""
    # Among these settings, only the dispatcher changes what a collective costs.
    cost_caches: dict[str, dict[bytes, TrafficCosts]] = defaultdict(dict)
    variants = []
    times_by_variant = []
    for variant in settings.variants(best.plans):
        is_accepted = breaks_no_rule(variant)
        if is_accepted.any():
            cost_cache = cost_caches[variant.common.dispatch]
            variant_times = _placed_times(variant, best.kernels, inside, network, cost_cache)
            variants.append(variant)
            times_by_variant.append(np.where(is_accepted, variant_times, np.inf))
    times = np.array(times_by_variant)
    is_fast_enough = times <= times.min(axis=0) * (1 + _MIN_GAIN_OF_A_SETTING)
    plans = {}
    for row, simplest in enumerate(is_fast_enough.argmax(axis=0)):
        placement = str(PlanPlacement(tuple(inside[:, row].tolist())))
        plans[settings.plan(variants[simplest], row, placement)] = times[simplest, row]
    return plans


def _placed_times(
    plans: PlanTable,
    kernels: tuple[Kernels, ...],
    inside: Ints,
    network: AlphaBetaModel,
    cost_cache: dict[bytes, TrafficCosts] | None = None,
) -> Floats:
    """Times each plan with these degrees inside a domain.

    As with the real kernels, tp traffic overlaps only if tp lies within a domain. `cost_cache`
    keeps the costs of each set of rows, for a later call whose plans have the same collectives.
    """
    if cost_cache is None:
        cost_cache = {}
    cannot_overlap_tp = (inside[TP] < plans.tp) & ("tp" in plans.common.overlap)
    times = np.zeros(len(plans))
    for variant, rows in (
        (plans, np.flatnonzero(~cannot_overlap_tp)),
        (without_tp_overlap(plans), np.flatnonzero(cannot_overlap_tp)),
    ):
        if not len(rows):
            continue
        selected = variant.take(rows)
        key = rows.tobytes()
        if key not in cost_cache:
            cost_cache[key] = costs_of(selected, inside[:, rows], network)
        times[rows] = _step_times(selected, kernels, inside[:, rows], cost_cache[key])
    return times


def _step_times(
    plans: PlanTable, kernels: tuple[Kernels, ...], inside: Ints, costs: TrafficCosts
) -> Floats:
    """Times each plan's step in closed form, given the costs of its traffic."""
    work = step_work(plans, dict.fromkeys(kernels, 1.0))
    parts = analytic_parts(plans, typical_stages(plans), work, costs, inside[PP])
    return floats(np.sum(list(parts.values()), axis=0))
