"""What one round of a job asks of each link that other jobs may use too."""

from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats, sum_by_bin
from railsim.engine.lowering import Lowered
from railsim.engine.playback import transfers_of
from railsim.engine.transfers import Timeline, Transfers
from railsim.workloads.run import Run

# With more transfers than this, a job is taken to fill each of its links at some moment.
_FEW_TRANSFERS = 200


@dataclass(frozen=True, eq=False)
class Footprint:
    """One round as the engine plays it, on classes of links that are the job's own."""

    lowered: Lowered
    transfers: Transfers
    time: float
    """Of a round, with no other job on the cluster."""
    links: Ints
    """Those that other jobs may use too, in ascending order."""
    class_of: Ints
    """Of each of those links."""
    peak: Floats
    """Per class: the most that the job ever takes of a link, as a share of it."""

    @staticmethod
    def of(run: Run, may_be_shared: Bools) -> "Footprint | None":
        """None if the run uses none of the links that may be shared."""
        playback, lowered = run.playback, run.playback.lowered
        shared = np.flatnonzero(may_be_shared[lowered.link])
        if not (len(shared) and run.time):
            return None
        shared, transfers = shared[np.argsort(lowered.link[shared])], playback.transfers
        if not np.bincount(transfers.links.values, minlength=len(lowered.capacity)).all():
            # A long run is played without the links that it cannot fill by itself.
            _, transfers = transfers_of(
                lowered, playback.tasks, playback.protocols, every_link=True
            )
        peak = _peaks(transfers, playback.timeline)
        links, class_of = lowered.link[shared], lowered.class_of[shared]
        return Footprint(lowered, transfers, run.time, links, class_of, peak)


def _peaks(transfers: Transfers, timeline: Timeline) -> Floats:
    """Each transfer counts at the rate that it would have with no other beside it."""
    uses, classes = transfers.links, len(transfers.capacity)
    if len(uses) > _FEW_TRANSFERS:
        return np.ones(classes)
    busy, fullest = transfers.coefficient / transfers.capacity[uses.values], np.zeros(len(uses))
    np.maximum.at(fullest, uses.row_of_value, busy)
    share, began = busy / fullest[uses.row_of_value], timeline.began
    peak = np.zeros(classes)
    for moment in np.unique(began[uses.lengths > 0]):
        is_sending = (began <= moment) & (moment < timeline.sent)
        peak = np.maximum(
            peak, sum_by_bin(uses.values, share * is_sending[uses.row_of_value], classes)
        )
    return floats(np.minimum(peak, 1.0))
