"""Pair by pair: the all-to-all, even or by a matrix, and all else that is sent directly."""

from dataclasses import replace
from functools import partial

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, ints, sum_by_bin
from railsim.collectives.algorithms import levels
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.deepep import QUEUE_PAIRS
from railsim.collectives.rank_grid import DoesNotApplyError, RankGrid
from railsim.schedules import Schedule
from railsim.schedules.goals import PAIRWISE, SEND, bands, matrix_regions
from railsim.schedules.sends import Sends, regions
from railsim.schedules.stages import LockStep, Pipelined, SideBySide, Traffic
from railsim.schedules.traffic import Exchange, Pattern, side_by_side

MAX_GATHERING_RANKS = 1024
_MAX_UNEVEN_RANKS = 2048


def direct(operation: Operation, grid: RankGrid) -> Schedule:
    """Every pair by its route, all at once. Relays forward as the data arrives."""
    if operation.op in PAIRWISE:
        return operation.schedule("direct", grid.n_ranks, [pair_by_pair(operation, grid)])
    if (ranks := grid.n_ranks) > MAX_GATHERING_RANKS:
        raise DoesNotApplyError(
            f"algorithm='direct' gathers among at most {MAX_GATHERING_RANKS:,} ranks, and there "
            f"are {ranks:,}. Use ring or hierarchical."
        )
    gather: LockStep = levels.gather_directly(Ragged.from_rows([np.arange(ranks)]), bands(ranks))
    return operation.schedule(
        "direct", grid.n_ranks, [Pipelined(tuple(operation.from_spread([gather])))]
    )


def without_nccl(name: str, operation: Operation, grid: RankGrid) -> Schedule:
    """Every pair by its route, from kernels that post to their own NIC and so know no PXN."""
    stage = pair_by_pair(operation, grid)
    pairs = Traffic(replace(stage.parts[0].pattern, by_nccl=False, queue_pairs=QUEUE_PAIRS))
    return operation.schedule(name, grid.n_ranks, [replace(stage, parts=[pairs])])


def pair_by_pair(operation: Operation, grid: RankGrid) -> SideBySide:
    """The one stage of an operation in which nothing is copied or summed on the way."""
    ranks, shares = grid.n_ranks, operation.shares
    flows: Pattern
    if operation.op != "all_to_all":
        src = ints([0]) if operation.op == SEND else np.arange(ranks)
        dst = (src + 1) % ranks
        sends = partial(Sends.of, src, dst, regions(src, src + 1))
        return SideBySide([Traffic(side_by_side(src, dst, 1.0))], sends, ranks)
    if shares is None:
        flows = Exchange(Ragged.from_rows([grid.by_domain.values]), 1 / ranks)
    else:
        flows = Exchange.of_matrix(shares)
    return SideBySide([Traffic(flows)], partial(_sends, grid, shares, None), ranks**2)


def two_phase(operation: Operation, grid: RankGrid) -> Schedule:
    """Rail-only's all-to-all: inside each domain onto the receiver's rail, then along it."""
    if not grid.forwards:
        raise DoesNotApplyError(
            "algorithm='two_phase' has ranks forward for each other, which this cluster's relay "
            "rule forbids, so it has no route. Use 'direct', or relay='nccl'."
        )
    ranks, domains, shares = grid.n_ranks, len(grid.by_domain), operation.shares
    phases: tuple[Pattern, Pattern]
    if shares is None and grid.is_grid:
        rails = Ragged.from_matrix(grid.channel_owners)
        phases = Exchange(grid.by_domain, domains / ranks), Exchange(rails, 1 / domains)
    elif ranks <= _MAX_UNEVEN_RANKS:
        phases = _uneven_phases(grid, _even(ranks) if shares is None else shares)
    else:
        raise DoesNotApplyError(
            f"algorithm='two_phase' takes at most {_MAX_UNEVEN_RANKS:,} ranks unless domains and "
            f"pairs are all alike, and there are {ranks:,}. Use 'direct'."
        )
    stages = [
        SideBySide([Traffic(flows)], partial(_sends, grid, shares, phase), ranks**2)
        for phase, flows in enumerate(phases)
    ]
    return operation.schedule("two_phase", grid.n_ranks, stages)


def _even(ranks: int) -> Floats:
    return np.full((ranks, ranks), 1 / ranks)


def relays(grid: RankGrid) -> Ints:
    """For each sender and receiver, the rank that forwards: on the receiver's rail if any is."""
    domains = grid.by_domain
    by_rank = np.argsort(domains.values)
    in_turn = domains.offsets[:-1, None] + domains.place_in_row[by_rank] % domains.lengths[:, None]
    chosen = domains.values[in_turn]
    if not grid.is_grid:
        on_rail = np.full((len(domains), grid.rail.max() + 1), -1)
        on_rail[domains.row_of_value, grid.rail[domains.values]] = domains.values
        chosen = np.where(on_rail[:, grid.rail] >= 0, on_rail[:, grid.rail], chosen)
    return chosen[domains.row_of_value[by_rank]]


def _uneven_phases(grid: RankGrid, shares: Floats) -> tuple[Pattern, Pattern]:
    ranks, relay = grid.n_ranks, relays(grid)
    rank = np.arange(ranks)

    def summed(src: Ints, dst: Ints) -> Pattern:
        totals = sum_by_bin((src * ranks + dst).ravel(), shares.ravel(), ranks**2)
        totals[:: ranks + 1] = 0.0
        return Exchange.of_matrix(totals.reshape(ranks, ranks))

    return summed(rank[:, None], relay), summed(relay, rank)


def _sends(grid: RankGrid, shares: Floats | None, phase: int | None) -> Sends:
    ranks = grid.n_ranks
    src, dst = np.divmod(np.arange(ranks**2), ranks)
    if shares is None:
        region, moves = regions(src, src + 1, dst / ranks, (dst + 1) / ranks), src != dst
    else:
        region, moves = matrix_regions(shares), shares.ravel() > 0
    if phase is not None:
        relay = relays(grid).ravel()
        src, dst = (src, relay) if phase == 0 else (relay, dst)
    return Sends.of(src, dst, region)[moves & (src != dst)]
