"""What the router is told about some patterns, besides the patterns themselves."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, ints, sum_by_bin
from railsim.engine import transfers
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Exchange, Pattern, count_patterns

# Listing this few flows is as quick as counting them from the structure.
MAX_LISTED = 20_000
# About a second's work, counted in links that routes use. Past it, exchanges are summed
# or played in steps.
EXACT_WORK = 12_000_000


class DetourRequest(NamedTuple):
    set: Ints
    """By pattern: the set that it is planned with."""
    bytes: Floats
    """By pattern number: what it carries in all."""

    @staticmethod
    def of(patterns: Sequence[Pattern], tasks: Tasks | None) -> "DetourRequest":
        """Calls of one form are taken to run at once, as those of a step's stages do."""
        sets: dict[Hashable, int] = {}
        numbers = [sets.setdefault(_form_of(pattern), len(sets)) for pattern in patterns]
        count = sum(map(count_patterns, patterns))
        if tasks is None:
            return DetourRequest(ints(numbers), np.ones(count))
        return DetourRequest(
            ints(numbers), sum_by_bin(tasks.pattern + 1, tasks.size, count + 1)[1:]
        )


def _form_of(pattern: Pattern) -> Hashable:
    """Equal for all sends, and for the same stage of a collective on groups of one size."""
    if isinstance(pattern, Exchange):
        return "exchange", pattern.size
    return "sends" if pattern.apart else pattern.steps


class RouterOptions(NamedTuple):
    ecmp_seed: int | None
    """None unless flows are hashed."""
    queue_pairs: Ints
    """By pattern."""
    detours: DetourRequest | None
    """None unless routing is nonminimal."""
    lists_streams: bool
    """Whether the engine will need each queue pair's path, to follow pauses."""
    fold: bool
    most_listed: int
    budget: int | None
    least_crowd: int
    sums_equal_flows: bool = True
    """Whether exchanges of equal flows are taken to meet no other traffic."""

    @staticmethod
    def of(
        cluster: Cluster,
        patterns: Sequence[Pattern],
        settings: Settings,
        tasks: Tasks | None,
        may_pause: bool,
    ) -> "RouterOptions":
        fabric, is_hashed = cluster.fabric, settings.is_hashed_on(cluster)
        is_lossless = fabric.packets is not None and fabric.packets.pause_buffer is not None
        return RouterOptions(
            ecmp_seed=settings.seed if is_hashed else None,
            queue_pairs=ints([fabric.queue_pairs_of(one.queue_pairs) for one in patterns]),
            detours=DetourRequest.of(patterns, tasks) if settings.takes_detours else None,
            lists_streams=may_pause and is_hashed and is_lossless,
            fold=settings.fold,
            most_listed=MAX_LISTED,
            budget=EXACT_WORK if settings.may_estimate else None,
            least_crowd=transfers.LEAST_CROWD,
        )
