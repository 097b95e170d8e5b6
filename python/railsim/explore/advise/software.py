"""Lists the software settings that a design needs in order to run as it was timed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from railsim.explore.advise.evaluation import DesignEvaluation
from railsim.fabric import Cluster
from railsim.fabric.reach import rails_meet
from railsim.workloads import Settings


class SoftwareSetting(NamedTuple):
    setting: str
    reason: str


def required_settings(
    evaluation: DesignEvaluation, cluster: Cluster, user_settings: Settings
) -> list[SoftwareSetting]:
    design = evaluation.design
    required = [
        *_rail_settings(evaluation, cluster),
        *_routing_settings(cluster, user_settings.for_comparing(cluster)),
    ]
    if design.planes > 1 or design.network == "zcube":
        reason = "NCCL then uses all the ports of a NIC as one. This is the default."
        required.append(SoftwareSetting("NCCL_IB_MERGE_NICS=1", reason))
    if design.tiers > 1:
        reason = "The times assume that jobs are packed under the fewest switches, in rank order."
        required.append(SoftwareSetting("A scheduler that knows the topology", reason))
    return required


def _rail_settings(evaluation: DesignEvaluation, cluster: Cluster) -> Iterator[SoftwareSetting]:
    rails_are_separate = not rails_meet(cluster, np.arange(cluster.n_gpus))
    if rails_are_separate:
        yield SoftwareSetting(
            "NCCL_CROSS_NIC=0",
            "No cable joins the rails, and by default NCCL may send across them. Its maintainers "
            "do not guarantee that it keeps to the rails even with this setting, and do not test "
            "that systematically (NVIDIA/nccl issue 836). A job that crosses rails fails.",
        )
        yield SoftwareSetting(
            "The same GPUs of each host for every job",
            "Two ranks on different rails can talk only through a third rank on either host.",
        )
    if rails_are_separate or cluster.fabric.pxn.any():
        yield SoftwareSetting(
            "NCCL_PXN_DISABLE=0",
            "Ranks then pass traffic to the receiver's rail inside the host. This is the default.",
        )
    may_serve = any(part.kind != "training" for part in evaluation.performance.timings)
    if rails_are_separate and may_serve:
        yield SoftwareSetting(
            "DeepEP V2 in hybrid mode, and MC_ENABLE_DEST_DEVICE_AFFINITY",
            "In serving, the experts' traffic and Mooncake's KV transfers keep to the rails only "
            "with these settings.",
        )


def _routing_settings(cluster: Cluster, settings: Settings) -> Iterator[SoftwareSetting]:
    packets = cluster.fabric.packets
    if settings.is_hashed_on(cluster):
        queue_pairs = cluster.fabric.queue_pairs_of(None)
        yield SoftwareSetting(
            f"ECMP, with {queue_pairs} queue pairs between two NICs",
            "Each queue pair is hashed onto one path. NCCL_IB_QPS_PER_CONNECTION adds more.",
        )
        if packets and packets.pause_buffer:
            yield SoftwareSetting(
                "PFC on the class of RDMA traffic", "The times assume a lossless network."
            )
    elif settings.takes_detours:
        yield SoftwareSetting(
            "Routes that leave the shortest paths",
            "The times assume that routes are planned for each collective, which stock switch "
            "software does not do. Shortest paths alone can be several times slower.",
        )
    elif packets and not packets.adapts_locally:
        yield SoftwareSetting(
            "NICs and switches that spray packets",
            "The NICs must support Ultra Ethernet or a similar transport, but are priced like any "
            "other NIC. With plain RoCE NICs, the same cables perform like the roce designs.",
        )
    elif packets:
        yield SoftwareSetting(
            "Adaptive routing",
            "The times assume that traffic is spread over all shortest paths. Turn adaptive "
            "routing on in the subnet manager.",
        )
