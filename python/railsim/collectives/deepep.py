"""DeepEP's kernels, which exchange an MoE layer's tokens without NCCL.

Those for throughput count the tokens first, and then pipeline them through a buffer for each other
domain. Those for latency write straight into buffers of a fixed size, with no count before.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from railsim._base.resources import data_table
from railsim.hardware import Domain
from railsim.schedules.protocol import Protocol

MODES = {"throughput": "deepep", "latency": "deepep_latency"}
"""The name that each mode has as an algorithm."""
COMBINING = "deepep_combine"
"""The throughput mode's combine, which takes longer to start than its dispatch."""
KERNELS = (*MODES.values(), COMBINING)
QUEUE_PAIRS = 24
"""V1's `num_qps_per_rank`, in deep_ep/buffers/legacy.py. V2 opens 65 or 129."""
MEASURED = ("dgx-h100", "dgx-h200", "h800")


@dataclass(frozen=True)
class DeepEp:
    """A row of `data/deepep_constants.csv`. The constants without a note are `Protocol`'s."""

    mode: str
    launch: float
    step_across: float
    peer_latency: float
    """The seconds that each other domain adds, as its counts and flags are posted in turn."""
    efficiency_inside: float
    efficiency_across: float
    combine_launch: float | None = None
    """In place of `launch`, where the combine has a kernel of its own."""
    forwarding: float | None = None
    """The most that the few multiprocessors which serve the NIC also send inside the domain, as a
    share of the GPU's memory bandwidth. The latency kernels forward nothing."""
    peer_cost: float | None = None
    """What each further domain adds to a byte's time, where every pair of GPUs has a buffer."""
    left_out_error: float = 0.0

    def protocol(self, algorithm: str, domain: Domain, n_domains: Any) -> Protocol:
        launch = self.combine_launch if algorithm == COMBINING else None
        latency = self.step_across + (n_domains - 1) * self.peer_latency
        inside: Any = self.efficiency_inside
        if self.forwarding:
            most = self.forwarding * domain.gpu.memory_bandwidth / domain.hb_bandwidth
            inside = np.where(n_domains > 1, min(inside, most), inside)[()]
        across = self.efficiency_across / (1 + np.maximum(n_domains - 2, 0) * (self.peer_cost or 0))
        return Protocol(algorithm, launch or self.launch, 0.0, latency, inside, across)


def algorithm_of(op: str, dispatch: str) -> str:
    """The algorithm of a "dispatch" or a "combine", given that of the dispatch."""
    return COMBINING if (op, dispatch) == ("combine", MODES["throughput"]) else dispatch


@cache
def deepep_of(algorithm: str) -> DeepEp:
    mode = "latency" if algorithm == MODES["latency"] else "throughput"
    return DeepEp(**data_table("deepep_constants.csv").filter(mode=mode).to_dicts()[0])
