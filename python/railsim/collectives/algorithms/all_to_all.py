"""The algorithms that send pair by pair, chiefly for even and uneven all-to-alls."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, ints, sum_by_bin
from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import QUEUE_PAIRS
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE_OPERATIONS, SEND, equal_shards, matrix_regions
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import LockstepStage, ParallelStage, PipelinedStage, Traffic
from railsim.schedules.traffic import Exchange, independent_flows

MAX_GATHERING_RANKS = 1024
_MAX_UNEVEN_RANKS = 2048

_Leg = Literal["whole_way", "to_relay", "from_relay"]


def direct(operation: Operation, grid: RankGrid) -> Schedule:
    """Sends between all pairs at once, each on its own route. Relays forward data as it arrives."""
    n_ranks = grid.n_ranks
    if operation.op in PAIRWISE_OPERATIONS:
        return operation.schedule("direct", n_ranks, [pair_by_pair(operation, grid)])
    if n_ranks > MAX_GATHERING_RANKS:
        raise DoesNotApplyError(
            f"algorithm='direct' runs {operation.op} on at most {MAX_GATHERING_RANKS:,} ranks, and "
            f"there are {n_ranks:,}. Use ring or hierarchical."
        )
    everyone = Ragged.from_rows([np.arange(n_ranks)])
    gather: LockstepStage = levels.gather_directly(everyone, equal_shards(n_ranks))
    stages = operation.from_spread([gather])
    return operation.schedule("direct", n_ranks, [PipelinedStage(tuple(stages))])


def deepep_kernels(name: str, operation: Operation, grid: RankGrid) -> Schedule:
    """Sends like `direct`, but from kernels that post to their own NIC and so never use PXN."""
    stage = pair_by_pair(operation, grid)
    [traffic] = stage.parts
    pattern = replace(traffic.pattern, by_nccl=False, queue_pairs=QUEUE_PAIRS)
    return operation.schedule(name, grid.n_ranks, [replace(stage, parts=[Traffic(pattern)])])


def pair_by_pair(operation: Operation, grid: RankGrid) -> ParallelStage:
    """Returns the only stage of a pairwise operation, which has a single pattern."""
    n_ranks = grid.n_ranks
    if operation.op != "all_to_all":
        src = ints([0]) if operation.op == SEND else np.arange(n_ranks)
        dst = (src + 1) % n_ranks
        list_sends = partial(Sends.of, src, dst, regions(src, src + 1))
        return ParallelStage([Traffic(independent_flows(src, dst, 1.0))], list_sends, n_ranks)
    if operation.shares is None:
        exchange = Exchange(Ragged.from_rows([grid.by_domain.values]), 1 / n_ranks)
    else:
        exchange = Exchange.of_matrix(operation.shares)
    return _exchange_stage(exchange, grid, operation.shares, "whole_way")


def two_phase(operation: Operation, grid: RankGrid) -> Schedule:
    """Runs Rail-only's all-to-all: inside each domain onto the receiver's rail, then along it."""
    if not grid.forwards:
        raise DoesNotApplyError(
            "algorithm='two_phase' has no route, because it needs ranks to forward for each other "
            "and this cluster has relay='none'. Use algorithm='direct', or relay='nccl'."
        )
    n_ranks = grid.n_ranks
    n_domains = len(grid.by_domain)
    shares = operation.shares
    if shares is None and grid.has_equal_domains:
        inside = Exchange(grid.by_domain, n_domains / n_ranks)
        along_rails = Exchange(Ragged.from_matrix(grid.channel_owners), 1 / n_domains)
    elif n_ranks <= _MAX_UNEVEN_RANKS:
        matrix = np.full((n_ranks, n_ranks), 1 / n_ranks) if shares is None else shares
        rank = np.arange(n_ranks)
        relay = two_phase_relays(grid)
        inside = _exchange_between(rank[:, None], relay, matrix)
        along_rails = _exchange_between(relay, rank, matrix)
    else:
        raise DoesNotApplyError(
            f"algorithm='two_phase' takes at most {_MAX_UNEVEN_RANKS:,} ranks if pairs differ in "
            f"size or domains differ in their number of ranks, and there are {n_ranks:,}. "
            "Use 'direct'."
        )
    stages = [
        _exchange_stage(inside, grid, shares, "to_relay"),
        _exchange_stage(along_rails, grid, shares, "from_relay"),
    ]
    return operation.schedule("two_phase", n_ranks, stages)


def two_phase_relays(grid: RankGrid) -> Ints:
    """Returns the rank in the sender's domain that forwards to a receiver, by [sender, receiver].

    That is the rank at the receiver's place in its domain. If the domains differ in size, it is the
    rank on the receiver's rail where there is one, and otherwise the ranks take turns.
    """
    domains = grid.by_domain
    by_rank = np.argsort(domains.values)
    place = domains.place_in_row[by_rank] % domains.lengths[:, None]
    relay_in_domain = domains.values[domains.offsets[:-1, None] + place]
    if not grid.has_equal_domains:
        rank_on_rail = np.full((len(domains), grid.rail.max() + 1), -1)
        rank_on_rail[domains.row_of_value, grid.rail[domains.values]] = domains.values
        on_receivers_rail = rank_on_rail[:, grid.rail]
        relay_in_domain = np.where(on_receivers_rail >= 0, on_receivers_rail, relay_in_domain)
    return relay_in_domain[domains.row_of_value[by_rank]]


def _exchange_between(src: Ints, dst: Ints, shares: Floats) -> Exchange:
    """Makes the exchange in which `shares[i, j]` travels from `src[i, j]` to `dst[i, j]`."""
    n_ranks = len(shares)
    totals = sum_by_bin((src * n_ranks + dst).ravel(), shares.ravel(), n_ranks**2)
    matrix = totals.reshape(n_ranks, n_ranks)
    np.fill_diagonal(matrix, 0.0)
    return Exchange.of_matrix(matrix)


def _exchange_stage(
    exchange: Exchange, grid: RankGrid, shares: Floats | None, leg: _Leg
) -> ParallelStage:
    list_sends = partial(_all_to_all_sends, grid, shares, leg)
    return ParallelStage([Traffic(exchange)], list_sends, max_sends=grid.n_ranks**2)


def _all_to_all_sends(grid: RankGrid, shares: Floats | None, leg: _Leg) -> Sends:
    n_ranks = grid.n_ranks
    src, dst = np.divmod(np.arange(n_ranks**2), n_ranks)
    if shares is None:
        region = regions(src, src + 1, dst / n_ranks, (dst + 1) / n_ranks)
        has_data = src != dst
    else:
        region = matrix_regions(shares)
        has_data = shares.ravel() > 0
    if leg == "to_relay":
        dst = two_phase_relays(grid).ravel()
    elif leg == "from_relay":
        src = two_phase_relays(grid).ravel()
    return Sends.of(src, dst, region)[has_data & (src != dst)]
