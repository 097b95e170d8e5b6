"""Times a trace's DeepEP dispatches and combines with the all-to-alls of a training step."""

from functools import lru_cache

import numpy as np

from railsim._base.divisors import ceil_div
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import ALGORITHM_OF_MODE, deepep_algorithm
from railsim.collectives.rank_grid import RankGrid
from railsim.fabric.topologies.builders import rail_only
from railsim.formats.traces.rank import TokenExchange
from railsim.llm.routing import ExpertRouting
from railsim.training.experts import expert_dispatch

# DeepEP V1 treats every eight consecutive ranks as a server, whatever the hardware.
_RANKS_PER_SERVER = 8
_EIGHT_GPU_SERVER = "dgx-h100"


def algorithm_for(exchange: TokenExchange) -> str:
    """Returns the name of the algorithm that times a dispatch or a combine."""
    return deepep_algorithm(exchange.phase, ALGORITHM_OF_MODE["throughput"])


@lru_cache(maxsize=16)
def operation_for(exchange: TokenExchange, ranks: int) -> Operation:
    """Returns the all-to-all of an exchange whose tokens are spread evenly over the experts.

    A token crosses the network once for each server that needs it, and is forwarded inside that
    server.
    """
    dispatch = expert_dispatch(ExpertRouting(), ranks, ALGORITHM_OF_MODE["throughput"])
    servers = rail_only(
        _EIGHT_GPU_SERVER, gpus=ceil_div(ranks, _RANKS_PER_SERVER) * _RANKS_PER_SERVER
    )
    grid = RankGrid.of(servers, np.arange(ranks))
    return dispatch.operations(grid, exchange.top_k)[exchange.phase]
