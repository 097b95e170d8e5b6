"""The costs of one plan on its own GPUs: with uneven routing, and across the partitions."""

import numpy as np

from railsim._base.columns import Bools, Ints, ints
from railsim.collectives.algorithms import ALGORITHMS
from railsim.collectives.backends import Backend
from railsim.collectives.deepep import algorithm_of
from railsim.collectives.rank_grid import RankGrid
from railsim.fabric import Cluster
from railsim.llm.placement import Placement
from railsim.llm.plan_table import Plans
from railsim.llm.volumes import layer_size
from railsim.training.analytic.alpha_beta import AlphaBeta, AlphaBetaModel, Extent, alpha_beta_of
from railsim.training.analytic.border import crossing_cost, flat_cost, members_by_partition
from railsim.training.analytic.costs import FREE, Costs, costs_of, usual_calls
from railsim.training.experts import Dispatch
from railsim.training.rank_map import Pool, RankMap


def placed_costs(
    cluster: Cluster, plans: Plans, rank_map: RankMap, dispatch: Dispatch, backend: Backend
) -> Costs:
    """By stage. A stage pays what its slowest partition does, and what the border adds."""
    if backend.carries_all:
        return _through_hosts(cluster, plans, rank_map, backend)
    size, order = Pool.of(cluster).size, Placement.parse(rank_map.plan.placement).order
    networks = {
        n: alpha_beta_of(cluster, size, rank_map.gpus.ravel(), n)
        for n in cluster.partitions_of(rank_map.gpus)
    }
    each = []
    for partition, speed in rank_map.speeds(cluster).items():
        costs = costs_of(plans, ints(rank_map.inside)[:, None], networks[partition], order)
        if rank_map.plan.ep > 1 and (
            dispatch.shares is not None or dispatch.algorithm == "two_phase"
        ):
            costs = _with_routing(costs, cluster, plans, rank_map, dispatch, networks[partition])
        each.append((speed < np.inf, costs))
    if len(networks) == 1:
        return each[0][1]
    return _with_border(_slowest(each), cluster, plans, rank_map, backend, networks)


def _through_hosts(cluster: Cluster, plans: Plans, rank_map: RankMap, backend: Backend) -> Costs:
    collectives = {
        (group, op): flat_cost(
            cluster, backend, "all_to_all" if group == "ep" else op, rank_map.ranks(group).shape[2]
        )
        for group, op, _ in usual_calls(plans)
    }
    send = flat_cost(cluster, backend, "send_recv", 2)
    return Costs(collectives, send, send)


def _with_routing(
    costs: Costs,
    cluster: Cluster,
    plans: Plans,
    rank_map: RankMap,
    dispatch: Dispatch,
    network: AlphaBetaModel,
) -> Costs:
    """Each stage of the library's own schedule costs what its busiest link does."""
    group = rank_map.groups("ep")[0, 0]
    grid, routed = RankGrid.of(cluster, group.ravel()), dict(costs.collectives)
    algorithm = ALGORITHMS["direct" if grid.partitions else dispatch.algorithm]
    for op, operation in dispatch.operations(grid, plans.model.top_k).items():
        cost, size = FREE, layer_size(plans, "ep", op)
        [schedule] = algorithm.schedules(operation, grid)
        for traffic in schedule.traffic:
            (src, dst, share), shares = traffic.pattern.pairs(), np.zeros((group.size, group.size))
            shares[src, dst] = share
            kernels = algorithm_of(op, dispatch.algorithm)
            cost = cost.plus(network.exchange_of(shares, group.shape[1], size, kernels))
        routed["ep", op] = cost
    return costs._replace(collectives=routed)


def _slowest(each: list[tuple[Bools, Costs]]) -> Costs:
    """The worst of the partitions' costs, each counted on the stages that it has GPUs on."""
    collectives = {
        call: _worst(
            [AlphaBeta(*(term * used for term in costs.collectives[call])) for used, costs in each]
        )
        for call in each[0][1].collectives
    }
    inside = _worst([costs.send_inside for _, costs in each])
    return Costs(collectives, inside, _worst([costs.send_across for _, costs in each]))


def _with_border(
    costs: Costs,
    cluster: Cluster,
    plans: Plans,
    rank_map: RankMap,
    backend: Backend,
    networks: dict[int, AlphaBetaModel],
) -> Costs:
    collectives, members = dict(costs.collectives), dict[str, tuple[int, Ints]]()
    for group, op, size in usual_calls(plans):
        if group not in members:
            gpus = rank_map.groups(group)
            members[group] = gpus.shape[3], members_by_partition(cluster, rank_map.ranks(group))
        x, counts = members[group]
        if (np.count_nonzero(counts, axis=2) == 1).all():
            continue
        if group == "ep":
            crossing = crossing_cost(cluster, backend, "all_to_all", counts)
            collectives[group, op] = _worst([collectives[group, op], crossing])
            continue
        # Each library gathers among its own members, and the border joins them.
        domains = np.maximum(counts.max(axis=1) / x, 1)
        inside = _worst(
            [one.gather(op, Extent(x, domains[:, [n]]), size) for n, one in networks.items()]
        )
        both = inside.plus(crossing := crossing_cost(cluster, backend, op, counts))
        if backend.has("pipelining"):
            both = both._replace(per_byte=np.maximum(inside.per_byte, crossing.per_byte))
        collectives[group, op] = both
    here = rank_map.by_stage
    pairs = members_by_partition(cluster, np.stack([here, np.roll(here, -1, axis=0)], axis=-1))
    sends = crossing_cost(cluster, backend, "send_recv", pairs)
    return costs._replace(collectives=collectives, send_over_border=AlphaBeta(*map(np.max, sends)))


def _worst(costs: list[AlphaBeta]) -> AlphaBeta:
    return AlphaBeta(
        *(np.max(np.broadcast_arrays(*terms), axis=0) for terms in zip(*costs, strict=True))
    )
