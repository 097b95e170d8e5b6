"""The options that the Rust router takes along with some patterns. It reads the fields by name."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, ints, sum_by_bin
from railsim.engine import transfers
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Exchange, Pattern, count_pattern_numbers

# Up to this many flows, listing an exchange is as quick as counting its flows from the structure.
MAX_LISTED = 20_000
# This is about a second's work, counted in the links of all routes. Exchanges that need more are
# summed, or played in steps of time.
EXACT_WORK = 12_000_000


class DetourRequest(NamedTuple):
    """Tells nonminimal routing which patterns to plan together, and how much each carries."""

    set: Ints
    """For each pattern, the number of the set that it is planned with."""
    bytes: Floats
    """For each pattern number, the total size of the tasks that play it."""

    @staticmethod
    def of(patterns: Sequence[Pattern], tasks: Tasks | None) -> "DetourRequest":
        """Assumes that patterns of one form run at once, as they do in a pipeline's stages."""
        set_of_form: dict[Hashable, int] = {}
        sets = [set_of_form.setdefault(_form_of(pattern), len(set_of_form)) for pattern in patterns]
        count = sum(map(count_pattern_numbers, patterns))
        if tasks is None:
            return DetourRequest(ints(sets), np.ones(count))
        # Delays have the pattern −1, so they fall in an extra first bin that is dropped.
        total_size = sum_by_bin(tasks.pattern + 1, tasks.size, count + 1)[1:]
        return DetourRequest(ints(sets), total_size)


def _form_of(pattern: Pattern) -> Hashable:
    """Returns a key that all sends share, as does one stage of a collective on equal groups."""
    if isinstance(pattern, Exchange):
        return "exchange", pattern.size
    return "sends" if pattern.separate_patterns else pattern.steps


class RouterOptions(NamedTuple):
    ecmp_seed: int | None
    """The seed of the hash, or None if flows are not hashed."""
    queue_pairs: Ints
    """For each pattern, how many queue pairs join two NICs."""
    detours: DetourRequest | None
    """None unless routing is nonminimal."""
    lists_streams: bool
    """Whether the engine will need each queue pair's path, to follow pauses."""
    fold: bool
    max_listed: int
    """See `MAX_LISTED`."""
    budget: int | None
    """See `EXACT_WORK`. With None, every exchange is played exactly."""
    min_crowd: int
    """See `transfers.MIN_CROWD`."""
    sums_equal_flows: bool = True
    """Whether to sum an exchange of equal flows, assuming that it meets no other traffic."""

    @staticmethod
    def of(
        cluster: Cluster,
        patterns: Sequence[Pattern],
        settings: Settings,
        tasks: Tasks | None,
        follows_pauses: bool,
    ) -> "RouterOptions":
        fabric = cluster.fabric
        is_hashed = settings.is_hashed_on(cluster)
        is_lossless = fabric.packets is not None and fabric.packets.pause_buffer is not None
        return RouterOptions(
            ecmp_seed=settings.seed if is_hashed else None,
            queue_pairs=ints([fabric.queue_pairs_of(pattern.queue_pairs) for pattern in patterns]),
            detours=DetourRequest.of(patterns, tasks) if settings.takes_detours else None,
            lists_streams=follows_pauses and is_hashed and is_lossless,
            fold=settings.fold,
            max_listed=MAX_LISTED,
            budget=EXACT_WORK if settings.may_estimate else None,
            min_crowd=transfers.MIN_CROWD,
        )
