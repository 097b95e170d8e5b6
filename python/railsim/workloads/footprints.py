"""Measures how much one round of a job uses each link that other jobs may use too."""

from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, floats, sum_by_bin
from railsim.engine.lowering import Lowered
from railsim.engine.playback import transfers_of
from railsim.engine.transfers import Transfers, TransferTimes
from railsim.workloads.run import Run

# With more transfers than this, a job is assumed to fill each of its links at some moment.
_MAX_TRANSFERS_EXAMINED = 200


@dataclass(frozen=True, eq=False)
class LinkFootprint:
    """One round of a job as the engine plays it alone, on the job's own classes of links."""

    lowered: Lowered
    transfers: Transfers
    time: float
    """The seconds of one round, with no other job on the cluster."""
    links: Ints
    """The job's links that other jobs may use too, in ascending order."""
    class_of: Ints
    """The class of each of `links`."""
    peak: Floats
    """For each class, the largest share of a link's bandwidth that the job ever takes."""

    @staticmethod
    def of(run: Run, may_be_shared: Bools) -> "LinkFootprint | None":
        """Returns the run's footprint, or None if it uses no link that may be shared."""
        playback = run.playback
        lowered = playback.lowered
        shared = np.flatnonzero(may_be_shared[lowered.link])
        if not (len(shared) and run.time):
            return None
        shared = shared[np.argsort(lowered.link[shared])]
        transfers = playback.transfers
        if not np.bincount(transfers.links.values, minlength=len(lowered.capacity)).all():
            # A long run was played without the links that it cannot fill alone. Others may.
            _, transfers = transfers_of(
                lowered, playback.tasks, playback.protocols, every_link=True
            )
        return LinkFootprint(
            lowered=lowered,
            transfers=transfers,
            time=run.time,
            links=lowered.link[shared],
            class_of=lowered.class_of[shared],
            peak=_peak_use(transfers, playback.timeline),
        )


def _peak_use(transfers: Transfers, timeline: TransferTimes) -> Floats:
    """Bounds the use of each class, by counting each transfer at the rate that it has alone."""
    uses = transfers.links
    n_classes = len(transfers.capacity)
    if len(uses) > _MAX_TRANSFERS_EXAMINED:
        return np.ones(n_classes)
    transfer_of_use = uses.row_of_value
    seconds_per_byte = transfers.coefficient / transfers.capacity[uses.values]
    on_bottleneck = np.zeros(len(uses))
    np.maximum.at(on_bottleneck, transfer_of_use, seconds_per_byte)
    share_of_link = seconds_per_byte / on_bottleneck[transfer_of_use]
    peak = np.zeros(n_classes)
    for moment in np.unique(timeline.began[uses.lengths > 0]):
        is_sending = (timeline.began <= moment) & (moment < timeline.sent)
        use = sum_by_bin(uses.values, share_of_link * is_sending[transfer_of_use], n_classes)
        peak = np.maximum(peak, use)
    return floats(np.minimum(peak, 1.0))
