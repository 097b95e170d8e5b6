"""Estimates how much the jobs that run together slow each other.

Each job keeps the routes that it has alone. A link can change a job's time only if the jobs' peak
loads together would overfill it. So only the jobs on such contended links are played, and links
that all jobs use in the same way are played as one. The engine runs each job's loop round after
round. A job's slowdown comes from the mean time of its rounds while all the other jobs still run.

If one loop took a millisecond and another a minute, that would need too many rounds. So each loop
is stretched until a round alone takes one to two seconds. Stretching keeps the share of the time
that the job spends sending.
"""

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats
from railsim.engine.transfers import Transfers, play_transfers
from railsim.fabric import Cluster
from railsim.schedules.tasks import Dependencies
from railsim.workloads.footprints import LinkFootprint
from railsim.workloads.run import Run

_MIN_ROUNDS = 3
_MAX_ROUNDS = 24
# The work allowed in all rounds together. Each transfer and each use of a link counts as one.
_MAX_WORK = 1_200_000
_FULL = 1 + 1e-6
# Multiples of these numbers, modulo 1, spread evenly. They give each job a different length of
# round and a different start, so that no two jobs stay synchronized.
_LENGTH_SPACING = (5**0.5 - 1) / 2
_START_SPACING = 2**0.5 - 1


class SharedLinks:
    """Tracks how the running jobs load the links that several jobs may use."""

    def __init__(self, cluster: Cluster) -> None:
        fabric = cluster.fabric
        # In a Clos, only a GPU's own job uses its links, unless several GPUs share a NIC.
        is_gpu_port = (np.minimum(fabric.src, fabric.dst) < fabric.n_gpus) & cluster.is_clos
        self._may_be_shared = ~is_gpu_port | (cluster.domain.nics < cluster.domain.size)
        self._footprints: dict[int, LinkFootprint] = {}
        # For each link, the sum of the jobs' peak loads, as a share of its bandwidth.
        self._peak_load = np.zeros(len(fabric.src))
        # Two links have the same fingerprint if every job has both in the same class.
        self._fingerprint = np.zeros(len(fabric.src), np.int64)

    def add(self, job: int, round_alone: Run) -> bool:
        """Adds a job that repeats this run, and returns whether it uses a contended link."""
        if (footprint := LinkFootprint.of(round_alone, self._may_be_shared)) is None:
            return False
        self._footprints[job] = footprint
        self._change_load(job, sign=1)
        return self._is_contended(footprint)

    def remove(self, job: int) -> bool:
        """Removes a job, and returns whether it was using a contended link."""
        if job not in self._footprints:
            return False
        was_contended = self._is_contended(self._footprints[job])
        self._change_load(job, sign=-1)
        del self._footprints[job]
        return was_contended

    def slowdowns(self) -> dict[int, float]:
        """For each job on a contended link, divides its time among the others by its time alone."""
        contended = np.flatnonzero(self._peak_load > _FULL)
        _, first_alike = np.unique(self._fingerprint[contended], return_index=True)
        links = np.sort(contended[first_alike])
        loops = {
            job: transfers
            for job, footprint in self._footprints.items()
            if (transfers := _on_contended_links(footprint, links)) is not None
        }
        if not loops:
            return {}
        time_alone = floats([self._footprints[job].time for job in loops])
        slowdowns = _play_together(list(loops.values()), time_alone, np.array([*loops]), len(links))
        return dict(zip(loops, slowdowns.tolist(), strict=True))

    def _change_load(self, job: int, sign: int) -> None:
        footprint = self._footprints[job]
        hash_of_class = np.random.default_rng(job).integers(2**40, size=len(footprint.peak))
        self._peak_load[footprint.links] += sign * footprint.peak[footprint.class_of]
        self._fingerprint[footprint.links] += sign * hash_of_class[footprint.class_of]

    def _is_contended(self, footprint: LinkFootprint) -> bool:
        return bool((self._peak_load[footprint.links] > _FULL).any())


def _on_contended_links(footprint: LinkFootprint, links: Ints) -> Transfers | None:
    """Rewrites a job's transfers to use the contended `links`, or returns None if it uses none.

    In the result, the contended links are numbered first, and then the job's own classes that can
    fill. All have a capacity of 1, and `capacity` has entries for only the job's own classes.
    """
    index = np.minimum(np.searchsorted(footprint.links, links), len(footprint.links) - 1)
    used = np.flatnonzero(footprint.links[index] == links)
    if not len(used):
        return None
    transfers = footprint.transfers
    class_of_use = transfers.links.values
    transfer_of_use = transfers.links.row_of_value
    seconds_per_byte = transfers.coefficient / transfers.capacity[class_of_use]
    contended_by_class = Ragged.grouped(
        footprint.class_of[index[used]], used, len(transfers.capacity)
    )
    contended_by_use = contended_by_class.take(class_of_use)
    can_fill = footprint.lowered.can_fill
    private_uses = np.flatnonzero(can_fill[class_of_use])
    private_link_of_class = len(links) + np.cumsum(can_fill) - 1
    # A use of a class becomes a use of each contended link in that class. It also stays a use of
    # the class itself, if the class can fill.
    use = np.append(contended_by_use.row_of_value, private_uses)
    link = np.append(contended_by_use.values, private_link_of_class[class_of_use[private_uses]])
    order = np.argsort(transfer_of_use[use], kind="stable")
    n_uses = np.bincount(transfer_of_use[use], minlength=len(transfers.size))
    return Transfers(
        capacity=np.ones(np.count_nonzero(can_fill)),
        size=transfers.size,
        latency=transfers.latency,
        start=transfers.start,
        links=Ragged.from_lengths(link[order], n_uses),
        coefficient=seconds_per_byte[use][order],
        after_sent=transfers.after_sent,
        after_arrived=transfers.after_arrived,
        least_time=transfers.least_time,
    )


def _play_together(loops: list[Transfers], time_alone: Floats, jobs: Ints, n_shared: int) -> Floats:
    """Plays the loops together for some rounds, and returns the slowdown of each."""
    work_per_round = sum(len(loop.size) + len(loop.coefficient) for loop in loops)
    n_rounds = int(np.clip(_MAX_WORK // work_per_round, _MIN_ROUNDS, _MAX_ROUNDS))
    stretched_time = 1 + jobs * _LENGTH_SPACING % 1
    start = floats(jobs * _START_SPACING % 1)
    transfers = _in_rounds(loops, stretched_time / time_alone, start, n_shared, n_rounds)
    round_ends = play_transfers(transfers).arrived.reshape(n_rounds, -1)[:, -len(loops) :]
    # Only the rounds with full contention count. The first round starts among fewer jobs, and so
    # does any round after the first job has finished.
    first_job_finish = round_ends[-1].min()
    n_finished = (round_ends <= first_job_finish).sum(axis=0)
    last_counted = np.maximum(n_finished - 1, 1)
    mean = (round_ends[last_counted, np.arange(len(loops))] - round_ends[0]) / last_counted
    # A job that the others starve may not finish two rounds while they all run.
    least_if_starved = (first_job_finish - start) / (n_finished + 1)
    round_time = np.where(n_finished < 2, np.maximum(mean, least_if_starved), mean)
    return floats(np.maximum(round_time / stretched_time, 1.0))


def _in_rounds(
    loops: list[Transfers], stretch: Floats, start: Floats, n_shared: int, n_rounds: int
) -> Transfers:
    """Repeats the loops for `n_rounds` rounds, with each loop's times scaled by its `stretch`.

    Each round lists the transfers of all loops, and then an empty transfer for each loop that marks
    the end of its round. A loop's next round waits for that marker.
    """
    n_loops = len(loops)
    loop_of = np.repeat(np.arange(n_loops), [len(loop.size) for loop in loops])
    round_length = len(loop_of) + n_loops
    # All loops share the first `n_shared` links, and each loop's private links follow in turn.
    private_offsets = np.cumsum([0, *(len(loop.capacity) for loop in loops)])
    links = [
        np.where(loop.links.values < n_shared, 0, offset) + loop.links.values
        for loop, offset in zip(loops, private_offsets, strict=False)
    ]

    def stretched(by_loop: list[Floats]) -> Floats:
        return np.hstack(by_loop) * stretch[loop_of]

    def in_every_round(by_transfer: Floats) -> Floats:
        return np.tile(np.append(by_transfer, np.zeros(n_loops)), n_rounds)

    # These are indexed by [round, transfer].
    round_start = np.arange(n_rounds)[:, None] * round_length
    transfer = round_start + np.arange(len(loop_of))
    end_marker = round_start + len(loop_of) + loop_of

    def within_rounds(by_loop: list[Ragged]) -> Dependencies:
        after = Ragged.stacked(by_loop)
        return Dependencies(round_start + after.row_of_value, round_start + after.values)

    on_sending = [within_rounds([loop.after_sent for loop in loops])]
    on_arrival = [
        within_rounds([loop.after_arrived for loop in loops]),
        Dependencies(later=end_marker, earlier=transfer),
        Dependencies(later=transfer[1:], earlier=end_marker[:-1]),
    ]
    n_uses = np.hstack([*(loop.links.lengths for loop in loops), np.zeros(n_loops)])
    return Transfers(
        capacity=np.ones(n_shared + private_offsets[-1]),
        size=in_every_round(stretched([loop.size for loop in loops])),
        latency=in_every_round(stretched([loop.latency for loop in loops])),
        least_time=in_every_round(stretched([loop.least_time for loop in loops])),
        start=in_every_round(stretched([loop.start for loop in loops]) + start[loop_of]),
        links=Ragged.from_lengths(np.hstack(links), n_uses),
        coefficient=np.hstack([loop.coefficient for loop in loops]),
        copies=n_rounds,
        after_sent=Dependencies.joined(on_sending).by_later(n_rounds * round_length),
        after_arrived=Dependencies.joined(on_arrival).by_later(n_rounds * round_length),
    )
