"""The overheads of DeepEP's kernels, which exchange an MoE layer's tokens without NCCL.

The throughput kernels first count the tokens, and then pipeline them through one buffer for each
other domain. The latency kernels skip the count, and write straight into buffers of a fixed size.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from railsim._base.resources import data_table
from railsim.hardware import Domain
from railsim.schedules.protocol import Protocol

ALGORITHM_OF_MODE = {"throughput": "deepep", "latency": "deepep_latency"}
"""The name that each of DeepEP's modes has as an algorithm."""
COMBINING = "deepep_combine"
"""The throughput mode's combine, which takes longer to start than its dispatch."""
KERNELS = (*ALGORITHM_OF_MODE.values(), COMBINING)
QUEUE_PAIRS = 24
"""V1's `num_qps_per_rank`, in deep_ep/buffers/legacy.py. V2 opens 65 or 129."""
MEASURED_DOMAINS = ("dgx-h100", "dgx-h200", "h800")
"""The domains whose DeepEP constants are backed by measurements."""


@dataclass(frozen=True)
class DeepEp:
    """A row of `data/deepep_constants.csv`. Fields that `Protocol` has too mean the same there."""

    mode: str
    launch: float
    step_across: float
    peer_latency: float
    """The seconds that each other domain adds, because its counts and flags are posted in turn."""
    efficiency_inside: float
    efficiency_across: float
    combine_launch: float | None = None
    """The `launch` of the combine, if the combine has a separate kernel."""
    forwarding: float | None = None
    """A limit on the rate inside a domain, as a share of the GPU's memory bandwidth.

    The few multiprocessors that serve the NIC also forward tokens inside the domain. The latency
    kernels forward nothing.
    """
    peer_cost: float | None = None
    """The share that each domain past the second adds to a byte's time on the network.

    It applies where every pair of GPUs has a separate buffer.
    """
    left_out_error: float = 0.0
    """The median relative error on measurements that were left out of the fit."""

    def protocol(self, algorithm: str, domain: Domain, n_domains: Any) -> Protocol:
        """Returns the overheads of one of `KERNELS`. `n_domains` may be a numpy column."""
        launch = self.launch
        if algorithm == COMBINING and self.combine_launch:
            launch = self.combine_launch
        inside: Any = self.efficiency_inside
        if self.forwarding:
            limit = self.forwarding * domain.gpu.memory_bandwidth / domain.hb_bandwidth
            # Indexing with () turns an array of no dimensions back into a number.
            inside = np.where(n_domains > 1, min(inside, limit), inside)[()]
        slowdown = 1 + np.maximum(n_domains - 2, 0) * (self.peer_cost or 0)
        return Protocol(
            name=algorithm,
            launch=launch,
            step_across=self.step_across + (n_domains - 1) * self.peer_latency,
            efficiency_inside=inside,
            efficiency_across=self.efficiency_across / slowdown,
        )


def deepep_algorithm(op: str, dispatch: str) -> str:
    """Returns the algorithm of a "dispatch" or a "combine", given the dispatch's algorithm."""
    return (
        COMBINING if op == "combine" and dispatch == ALGORITHM_OF_MODE["throughput"] else dispatch
    )


@cache
def deepep_of(algorithm: str) -> DeepEp:
    """Returns the constants of one of `KERNELS`."""
    mode = "latency" if algorithm == ALGORITHM_OF_MODE["latency"] else "throughput"
    return DeepEp(**data_table("deepep_constants.csv").filter(mode=mode).to_dicts()[0])
