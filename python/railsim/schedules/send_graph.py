"""A stage that lists every send and its dependencies, as custom and synthesized schedules do."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged
from railsim.schedules.stages import Stage, Traffic
from railsim.schedules.tasks import DELAY, Tasks
from railsim.schedules.traffic import Flows, Hops


@dataclass(frozen=True, eq=False, kw_only=True)
class SendGraph(Stage):
    """A DAG in which node i sends `share[i]` of the size from rank `src[i]` to rank `dst[i]`.

    A node whose `src` equals its `dst` sends nothing, and only waits for other nodes. All nodes
    run in one kernel. Task 0 of the stage is the kernel's launch, and node i is task i + 1.
    """

    src: Ints
    dst: Ints
    share: Floats
    after_sent: Ragged
    """For each node, the nodes that must have sent their last byte before it begins."""
    after_arrived: Ragged
    """For each node, the nodes whose last byte must have arrived before it begins."""

    @property
    def n_sends(self) -> int:
        return int(np.count_nonzero(self.src != self.dst))

    @property
    def names_links(self) -> bool:
        """Whether the sends are pinned to the links of certain GPUs, and so suit no other GPUs."""
        return False

    def traffic(self) -> list[Traffic]:
        launch = Traffic(Flows(np.ones(1)))
        flows, _ = self.flows
        return [launch, Traffic(flows, launches=False)]

    def tasks(self, traffic: list[Traffic]) -> Tasks:
        _, flow_of_node = self.flows
        launch = Tasks.of([0], 0.0)
        sends = Tasks.of(
            flow_of_node, self.share, after_sent=self.after_sent, after_arrived=self.after_arrived
        )
        tasks = Tasks.together([launch, sends.shifted(patterns=1, protocols=1)])
        first_nodes = np.flatnonzero(self.after_sent.lengths + self.after_arrived.lengths == 0)
        return tasks.with_dependencies(first_nodes + 1, 0)

    def volume(self) -> float:
        return float(self.share[self.src != self.dst].sum())

    def facts(self) -> dict[str, str]:
        """Returns the facts that the schedule displays about this stage."""
        return {"sends": f"{self.n_sends:,}"}

    @cached_property
    def flows(self) -> tuple[Flows, Ints]:
        """One flow for each pair of ranks that sends anything, and the flow that each node uses."""
        return flows_between(self.src, self.dst)


def flows_between(src: Ints, dst: Ints) -> tuple[Flows, Ints]:
    """Makes one flow for each distinct (src, dst) pair.

    Returns:
        The flows, and the number of each pair's flow. A pair with equal ends gets `DELAY`.
    """
    n_ranks = max(src.max(initial=0), dst.max(initial=0)) + 1
    is_send = src != dst
    flow_of_pair = np.full(len(src), DELAY)
    pairs, flow_of_pair[is_send] = np.unique((src * n_ranks + dst)[is_send], return_inverse=True)
    ones = np.ones(len(pairs))
    hops = Hops(np.arange(len(pairs)), pairs // n_ranks, pairs % n_ranks, ones)
    return Flows(ones, hops, separate_patterns=True), flow_of_pair
