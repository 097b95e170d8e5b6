"""DeepEP's dispatches and combines in a trace, as the all-to-alls that training's steps use."""

from functools import lru_cache

import numpy as np

from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import MODES, algorithm_of
from railsim.collectives.rank_grid import RankGrid
from railsim.fabric.topologies.builders import rail_only
from railsim.formats.traces.rank import TokenExchange
from railsim.llm.routing import Routing
from railsim.training.experts import dispatch_of

# V1's kernels forward among eight ranks in a row, whatever the hardware. This domain has eight.
_SERVER, _RANKS_A_SERVER = "dgx-h100", 8


def algorithm_for(exchange: TokenExchange) -> str:
    return algorithm_of(exchange.phase, MODES["throughput"])


@lru_cache(maxsize=16)
def operation_for(exchange: TokenExchange, ranks: int) -> Operation:
    """Each token crosses once to each server that it needs, and is forwarded there."""
    dispatch = dispatch_of(Routing(), ranks, MODES["throughput"])
    servers = rail_only(_SERVER, gpus=-(-ranks // _RANKS_A_SERVER) * _RANKS_A_SERVER)
    grid = RankGrid.of(servers, np.arange(ranks))
    return dispatch.operations(grid, exchange.top_k)[exchange.phase]
