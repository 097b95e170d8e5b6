"""Writes the notes of a run, which say what its times rest on."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from railsim._base.columns import Ints
from railsim._base.notes import EvidenceNote, MethodNote, ProblemNote
from railsim.collectives.offers import PHASED_ALGORITHMS
from railsim.engine.lowering import Lowered
from railsim.engine.playback import Playback
from railsim.fabric import Cluster
from railsim.hardware.library import MOST_MEASURED_RANKS
from railsim.schedules import Schedule
from railsim.workloads.ops import Ops

# A collective gets a note if it has this many times the ranks of the largest measured collective.
_FAR_BEYOND = 4
_MAX_GPUS_SHOWN = 8


def relay_notes(
    cluster: Cluster, workloads: dict[str, Ops], lowered: Lowered, pattern_edges: Sequence[int]
) -> Iterator[str]:
    """Names the GPUs that relay a workload's traffic but are not part of that workload."""
    fabric = cluster.fabric
    for (name, ops), (first, end) in zip(workloads.items(), pairwise(pattern_edges), strict=True):
        is_outside_relay = np.zeros(fabric.n_nodes, np.bool_)
        is_outside_relay[fabric.src[lowered.links_of(np.arange(first, end))]] = True
        # A NIC that several GPUs share belongs to all of them.
        for in_job in (ops.gpus, fabric.gateway[ops.gpus], fabric.border_gateway[ops.gpus]):
            is_outside_relay[in_job] = False
        is_outside_relay[[*cluster.standby]] = False
        if len(relays := np.flatnonzero(is_outside_relay[: fabric.n_gpus])):
            traffic = f"The traffic of {name!r}" if len(workloads) > 1 else "Traffic"
            note = f"{traffic} relays through {_gpus_outside_the_job(relays)}."
            # In a torus or a plain graph, forwarding is part of the network under any relay rule.
            if cluster.is_clos:
                note += " relay='nccl' and relay='job' forbid that."
            yield note


def framework_notes(schedules: Sequence[Schedule], lowered: Lowered) -> Iterator[str]:
    """Says which software the run needs besides NCCL."""
    for schedule in schedules:
        if schedule.by_framework and schedule.algorithm in PHASED_ALGORITHMS:
            yield (
                f"NCCL's own {schedule.op} has no route between these GPUs, so the time is for the "
                f"{schedule.algorithm} algorithm. That needs a framework that makes a communicator "
                "for each domain and for each rail, and calls NCCL on them in turn."
            )
    if lowered.has_forwarding:
        yield (
            "NCCL has no route for some messages. They need a framework that sends them to "
            "another GPU of the job, which passes them on in a second call."
        )


def routing_notes(cluster: Cluster, lowered: Lowered) -> Iterator[str]:
    """Says where the routes differ from what the cluster and the settings suggest."""
    if lowered.cluster is not cluster:
        n_drained = np.count_nonzero(lowered.cluster.fabric.bandwidth < cluster.fabric.bandwidth)
        yield (
            f"Recovery takes {n_drained:,} slow links out of use, because the traffic is faster "
            "without them."
        )
    if lowered.lacks_detours:
        yield "Some traffic is too large to plan detours for, so it takes only shortest paths."


def evidence_notes(cluster: Cluster, schedules: Sequence[Schedule]) -> Iterator[str]:
    """Warns if a collective has many more ranks than any that NCCL's overheads were fitted to."""
    largest = max(schedules, key=lambda schedule: schedule.n_ranks, default=None)
    if cluster.has_overheads and largest and largest.n_ranks > _FAR_BEYOND * MOST_MEASURED_RANKS:
        yield EvidenceNote(
            f"The {largest.op} on {largest.n_ranks:,} ranks lies far beyond the measurements "
            f"behind NCCL's overheads, which reach {MOST_MEASURED_RANKS} ranks."
        )


def shortcut_notes(playback: Playback) -> Iterator[str]:
    """Says which shortcuts the engine took, and how exact they are."""
    lowered = playback.lowered
    last_change = playback.timeline.last_change
    if len(lowered.summed):
        yield MethodNote(
            "The load of an even all-to-all was summed link by link, without playing each flow. "
            "That is exact, except that all its flows get the latency of the farthest pair."
        )
    if last_change is not None and last_change <= lowered.tolerance:
        yield MethodNote(
            f"The times are estimates, each within about {100 * lowered.tolerance:.3g}% of the "
            "exact time, because an all-to-all with many flows was played in steps of time. "
            "tolerance=0 gives exact times."
        )
    elif last_change is not None:
        yield ProblemNote(
            "The times are estimates, and some may be far off. An all-to-all with many flows was "
            "played in steps of time, and halving the steps still moved a finish by "
            f"{last_change:.0%}."
        )
    if lowered.options.lists_streams and (lowered.crowds or len(lowered.summed)):
        yield (
            "The pauses that flow control would cause in an all-to-all are left out, because it "
            "has too many flows to follow them."
        )


def _gpus_outside_the_job(gpus: Ints) -> str:
    if len(gpus) == 1:
        return f"GPU {gpus[0]}, which is outside the job"
    listed = ", ".join(map(str, gpus[:_MAX_GPUS_SHOWN]))
    if len(gpus) > _MAX_GPUS_SHOWN:
        listed += " and more"
    return f"{len(gpus):,} GPUs ({listed}) that are outside the job"
