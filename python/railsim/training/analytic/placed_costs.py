"""The costs of one plan on its actual GPUs, including uneven routing and mixed clusters."""

from functools import cache

import numpy as np

from railsim._base.columns import Bools, Ints, ints
from railsim.collectives.algorithms import ALGORITHMS
from railsim.collectives.backends import Backend
from railsim.collectives.deepep import deepep_algorithm
from railsim.collectives.rank_grid import RankGrid
from railsim.fabric import Cluster
from railsim.llm.groups import ProcessGroup
from railsim.llm.placement import PlanPlacement
from railsim.llm.plan_table import PlanTable
from railsim.llm.volumes import layer_collective_size
from railsim.training.analytic.alpha_beta import (
    AlphaBeta,
    AlphaBetaModel,
    GroupExtent,
    alpha_beta_of,
)
from railsim.training.analytic.border import (
    crossing_cost,
    members_by_partition,
    through_hosts_cost,
)
from railsim.training.analytic.costs import FREE, TrafficCosts, costs_of, typical_collectives
from railsim.training.experts import ExpertDispatch
from railsim.training.rank_map import IntactDomains, RankMap


def placed_costs(
    cluster: Cluster,
    plans: PlanTable,
    rank_map: RankMap,
    dispatch: ExpertDispatch,
    backend: Backend,
) -> TrafficCosts:
    """Costs each stage's traffic by its slowest partition, plus any crossing of the border."""
    if backend.carries_all:
        return _costs_through_hosts(cluster, plans, rank_map, backend)
    domain_size = IntactDomains.of(cluster).size
    order = PlanPlacement.parse(rank_map.plan.placement).order
    networks = {
        partition: alpha_beta_of(cluster, domain_size, rank_map.gpus.ravel(), partition)
        for partition in cluster.partitions_of(rank_map.gpus)
    }
    is_plain_all_to_all = dispatch.shares is None and dispatch.algorithm != "two_phase"
    costs_by_partition = []
    stages_by_partition = []
    for partition, speeds in rank_map.lowest_speeds(cluster).items():
        network = networks[partition]
        costs = costs_of(plans, ints(rank_map.inside)[:, None], network, order)
        if rank_map.plan.ep > 1 and not is_plain_all_to_all:
            costs = _with_exact_all_to_alls(costs, cluster, plans, rank_map, dispatch, network)
        costs_by_partition.append(costs)
        stages_by_partition.append(speeds < np.inf)
    if len(networks) == 1:
        return costs_by_partition[0]
    slowest = _slowest_partition(costs_by_partition, stages_by_partition)
    return _with_border(slowest, cluster, plans, rank_map, backend, networks)


def _costs_through_hosts(
    cluster: Cluster, plans: PlanTable, rank_map: RankMap, backend: Backend
) -> TrafficCosts:
    collectives = {}
    for group, op, _ in typical_collectives(plans):
        ranks = rank_map.ranks(group).shape[-1]
        operation = "all_to_all" if group == "ep" else op
        collectives[group, op] = through_hosts_cost(cluster, backend, operation, ranks)
    send = through_hosts_cost(cluster, backend, "send_recv", 2)
    return TrafficCosts(collectives, send_inside=send, send_across=send)


def _with_exact_all_to_alls(
    costs: TrafficCosts,
    cluster: Cluster,
    plans: PlanTable,
    rank_map: RankMap,
    dispatch: ExpertDispatch,
    network: AlphaBetaModel,
) -> TrafficCosts:
    """Costs the all-to-alls from their real schedules, each stage of those by its busiest link."""
    first_group = rank_map.groups("ep")[0, 0]
    _, per_domain = first_group.shape
    grid = RankGrid.of(cluster, first_group.ravel())
    algorithm = ALGORITHMS["direct" if grid.partitions else dispatch.algorithm]
    collectives = dict(costs.collectives)
    for op, operation in dispatch.operations(grid, plans.model.top_k).items():
        size = layer_collective_size(plans, "ep", op)
        kernels = deepep_algorithm(op, dispatch.algorithm)
        [schedule] = algorithm.schedules(operation, grid)
        cost = FREE
        for traffic in schedule.traffic:
            src, dst, share = traffic.pattern.pairs()
            shares = np.zeros((first_group.size, first_group.size))
            shares[src, dst] = share
            cost = cost.plus(network.uneven_all_to_all(shares, per_domain, size, kernels))
        collectives["ep", op] = cost
    return costs._replace(collectives=collectives)


def _slowest_partition(
    costs_by_partition: list[TrafficCosts], stages_by_partition: list[Bools]
) -> TrafficCosts:
    """Takes the worst of the partitions' costs. Each counts on the stages where it has GPUs."""
    collectives = {}
    for group, op in costs_by_partition[0].collectives:
        on_own_stages = [
            AlphaBeta(*(term * has_gpus for term in costs.of(group, op)))
            for costs, has_gpus in zip(costs_by_partition, stages_by_partition, strict=True)
        ]
        collectives[group, op] = _worst(on_own_stages)
    return TrafficCosts(
        collectives,
        send_inside=_worst([costs.send_inside for costs in costs_by_partition]),
        send_across=_worst([costs.send_across for costs in costs_by_partition]),
    )


def _with_border(
    costs: TrafficCosts,
    cluster: Cluster,
    plans: PlanTable,
    rank_map: RankMap,
    backend: Backend,
    networks: dict[int, AlphaBetaModel],
) -> TrafficCosts:
    """Replaces the costs of the groups that span several partitions, and costs sends across."""

    @cache
    def members_of(group: ProcessGroup) -> Ints:
        return members_by_partition(cluster, rank_map.ranks(group))

    collectives = dict(costs.collectives)
    for group, op, size in typical_collectives(plans):
        members = members_of(group)
        if (np.count_nonzero(members, axis=2) == 1).all():
            continue
        if group == "ep":
            crossing = crossing_cost(cluster, backend, "all_to_all", members)
            collectives[group, op] = _worst([collectives[group, op], crossing])
            continue
        # Each vendor's library runs the collective among its ranks, and the backend joins them.
        per_domain = rank_map.groups(group).shape[-1]
        domains = np.maximum(members.max(axis=1) / per_domain, 1)
        within = _worst(
            [
                network.collective(op, GroupExtent(per_domain, domains[:, [partition]]), size)
                for partition, network in networks.items()
            ]
        )
        crossing = crossing_cost(cluster, backend, op, members)
        cost = within.plus(crossing)
        if backend.has("pipelining"):
            cost = cost._replace(per_byte=np.maximum(within.per_byte, crossing.per_byte))
        collectives[group, op] = cost
    senders = rank_map.by_stage
    pairs = np.stack([senders, np.roll(senders, -1, axis=0)], axis=-1)
    sends = crossing_cost(cluster, backend, "send_recv", members_by_partition(cluster, pairs))
    slowest_send = AlphaBeta(np.max(sends.per_byte), np.max(sends.per_call))
    return costs._replace(collectives=collectives, send_over_border=slowest_send)


def _worst(costs: list[AlphaBeta]) -> AlphaBeta:
    """Takes the largest time per byte and the largest time per call."""
    return AlphaBeta(
        *(np.max(np.broadcast_arrays(*terms), axis=0) for terms in zip(*costs, strict=True))
    )
