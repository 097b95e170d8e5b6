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
QUEUE_PAIRS = 24
"""V1's `num_qps_per_rank`, in deep_ep/buffers/legacy.py. V2 opens 65 or 129."""
MEASURED = {"throughput": ("dgx-h100", "dgx-h200"), "latency": ("dgx-h100", "dgx-h200", "h800")}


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
    peer_cost: float
    """What each other domain adds to a byte's time, as the buffers are split among more."""
    left_out_error: float

    def protocol(self, domain: Domain, n_ranks: Any) -> Protocol:
        peers = np.ceil(n_ranks / domain.size) - 1
        latency = self.step_across + peers * self.peer_latency
        across = self.efficiency_across / (1 + np.maximum(peers - 1, 0) * self.peer_cost)
        return Protocol(MODES[self.mode], self.launch, 0.0, latency, self.efficiency_inside, across)


@cache
def deepep_of(algorithm: str) -> DeepEp:
    rows = data_table("deepep_constants.csv").to_dicts()
    return next(DeepEp(**row) for row in rows if MODES[row["mode"]] == algorithm)
