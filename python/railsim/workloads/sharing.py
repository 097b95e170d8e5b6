"""How much the jobs that run together slow each other.

Each job keeps the routes that it has alone. Only a link that their peaks together could overfill
can change any job's time, so only the jobs on such links are played, and links that all jobs use
alike are played as one. The engine runs each job's loop round after round, and a job's slowdown is
the mean time of its rounds while all the others still run.

Loops of a millisecond and of a minute would need too many rounds. So each is stretched until a
round alone takes one to two seconds, which keeps the share of its time that it spends sending.
"""

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats
from railsim.engine.transfers import Transfers, run
from railsim.fabric import Cluster
from railsim.workloads.footprints import Footprint
from railsim.workloads.run import Run

_MOST_ROUNDS, _FEWEST_ROUNDS = 24, 3
# In all rounds together, a transfer and each use of a link count as one piece of work.
_WORK = 1_200_000
_FULL = 1 + 1e-6
# Multiples of these, modulo 1, spread evenly. They keep any two jobs from running in step.
_FOR_LENGTHS, _FOR_PHASES = (5**0.5 - 1) / 2, 2**0.5 - 1


class SharedLinks:
    """The running jobs that use links which others may use too."""

    def __init__(self, cluster: Cluster) -> None:
        fabric = cluster.fabric
        # A GPU's links to switches are its own job's, unless others forward through it.
        is_port = (np.minimum(fabric.src, fabric.dst) < fabric.n_gpus) & cluster.is_clos
        self._may_be_shared = ~is_port | (cluster.domain.nics < cluster.domain.size)
        self._footprints: dict[int, Footprint] = {}
        self._asked = np.zeros(len(cluster.fabric.src))
        # Per link: a sum that is equal where each job has two links in the same class.
        self._fingerprint = np.zeros(len(cluster.fabric.src), np.int64)

    def add(self, job: int, round_alone: Run) -> bool:
        """Adds a job that repeats this run. Says whether it is on a link that may be overfilled."""
        if (footprint := Footprint.of(round_alone, self._may_be_shared)) is None:
            return False
        self._footprints[job] = footprint
        self._count(job, 1)
        return self._is_crowded(footprint)

    def remove(self, job: int) -> bool:
        """Says whether it was on such a link."""
        if job not in self._footprints:
            return False
        was_crowded = self._is_crowded(self._footprints[job])
        self._count(job, -1)
        del self._footprints[job]
        return was_crowded

    def slowdowns(self) -> dict[int, float]:
        """For each job on a crowded link, its time among the others over its time alone."""
        crowded = np.flatnonzero(self._asked > _FULL)
        links = np.sort(crowded[np.unique(self._fingerprint[crowded], return_index=True)[1]])
        parts = {
            job: part
            for job, footprint in self._footprints.items()
            if (part := _on_crowded_links(footprint, links)) is not None
        }
        if not parts:
            return {}
        alone = floats([self._footprints[job].time for job in parts])
        slowdowns = _played(list(parts.values()), alone, np.array([*parts]), len(links))
        return dict(zip(parts, slowdowns.tolist(), strict=True))

    def _count(self, job: int, sign: int) -> None:
        footprint = self._footprints[job]
        marks = np.random.default_rng(job).integers(2**40, size=len(footprint.peak))
        self._asked[footprint.links] += sign * footprint.peak[footprint.class_of]
        self._fingerprint[footprint.links] += sign * marks[footprint.class_of]

    def _is_crowded(self, footprint: Footprint) -> bool:
        return bool((self._asked[footprint.links] > _FULL).any())


def _on_crowded_links(footprint: Footprint, links: Ints) -> Transfers | None:
    """The job's transfers on these links, each of capacity 1, and after them on its own classes."""
    place = np.minimum(np.searchsorted(footprint.links, links), len(footprint.links) - 1)
    if not len(used := np.flatnonzero(footprint.links[place] == links)):
        return None
    own = footprint.transfers
    members = Ragged.grouped(footprint.class_of[place[used]], used, len(own.capacity))
    shared, busy = members.take(own.links.values), own.coefficient / own.capacity[own.links.values]
    owner, can_fill = own.links.row_of_value, footprint.lowered.can_fill
    kept = can_fill[own.links.values]
    order = np.argsort(owners := np.append(owner[shared.row_of_value], owner[kept]), kind="stable")
    renumbered = np.cumsum(can_fill) - 1
    on = np.append(shared.values, len(links) + renumbered[own.links.values[kept]])[order]
    return Transfers(
        capacity=np.ones(np.count_nonzero(can_fill)),
        size=own.size,
        latency=own.latency,
        start=own.start,
        links=Ragged.from_lengths(on, np.bincount(owners, minlength=len(own.size))),
        coefficient=np.append(busy[shared.row_of_value], busy[kept])[order],
        after_sent=own.after_sent,
        after_arrived=own.after_arrived,
        least_time=own.least_time,
    )


def _played(parts: list[Transfers], alone: Floats, jobs: Ints, n_shared: int) -> Floats:
    """The slowdown of each loop, when all are played together."""
    work = sum(len(part.size) + len(part.coefficient) for part in parts)
    rounds = int(np.clip(_WORK // work, _FEWEST_ROUNDS, _MOST_ROUNDS))
    length = 1 + jobs * _FOR_LENGTHS % 1
    phase = floats(jobs * _FOR_PHASES % 1)
    transfers = _in_rounds(parts, length / alone, phase, n_shared, rounds)
    ends = run(transfers).arrived.reshape(rounds, -1)[:, -len(parts) :]
    # The first round starts among fewer jobs, and once one has ended the rest are fewer again.
    done = (ends <= ends[-1].min()).sum(axis=0)
    last = np.maximum(done - 1, 1)
    mean = (ends[last, np.arange(len(parts))] - ends[0]) / last
    # A job that the others starve may not end two rounds while they all run.
    starved = (ends[-1].min() - phase) / (done + 1)
    return floats(np.maximum(np.where(done < 2, np.maximum(mean, starved), mean) / length, 1.0))


def _in_rounds(
    parts: list[Transfers], stretch: Floats, phase: Floats, n_shared: int, rounds: int
) -> Transfers:
    """Each round lists all the loops' transfers, and then for each loop one that marks its end."""
    counts, loops = [len(part.size) for part in parts], len(parts)
    loop, total = np.repeat(np.arange(loops), counts), sum(counts)
    first_class = np.cumsum([0, *(len(part.capacity) for part in parts)])
    on = [
        np.where(part.links.values < n_shared, 0, first) + part.links.values
        for part, first in zip(parts, first_class, strict=False)
    ]
    first = np.arange(rounds)[:, None] * (total + loops)

    def tiled(per_transfer: Floats | Ints) -> Floats:
        return np.tile(np.append(per_transfer, np.zeros(loops)), rounds)

    def waits(later: list[Ints], earlier: list[Ints]) -> Ragged:
        rows, values = (np.concatenate(side, axis=None) for side in (later, earlier))
        return Ragged.grouped(rows, values, rounds * (total + loops))

    sent = Ragged.stacked([part.after_sent for part in parts])
    arrived = Ragged.stacked([part.after_arrived for part in parts])
    members, marks = first + np.arange(total), first + total + loop
    start = tiled(np.hstack([part.start for part in parts]) * stretch[loop] + phase[loop])
    return Transfers(
        capacity=np.ones(n_shared + first_class[-1]),
        size=tiled(np.hstack([part.size for part in parts]) * stretch[loop]),
        latency=tiled(np.hstack([part.latency for part in parts]) * stretch[loop]),
        least_time=tiled(np.hstack([part.least_time for part in parts]) * stretch[loop]),
        start=start,
        links=Ragged.from_lengths(
            np.hstack(on), np.hstack([*(part.links.lengths for part in parts), np.zeros(loops)])
        ),
        coefficient=np.hstack([part.coefficient for part in parts]),
        copies=rounds,
        after_sent=waits([first + sent.row_of_value], [first + sent.values]),
        after_arrived=waits(
            [first + arrived.row_of_value, marks, members[1:]],
            [first + arrived.values, members, marks[:-1]],
        ),
    )
