"""How a training job goes on after it loses a GPU."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np

from railsim._base.checks import instance_of, one_of
from railsim._base.choices import SparePolicy
from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim._base.units import format_dollars
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.faults import damaged
from railsim.fabric.reach import may_need_framework, neighbours
from railsim.fabric.topologies.wiring import wire
from railsim.llm.groups import Degrees
from railsim.llm.model import as_model
from railsim.llm.placement import Placement
from railsim.llm.plan import check_plan
from railsim.pricing import cost
from railsim.training import Model, Plan, Step, train_step
from railsim.training.rank_map import RankMap, map_ranks

POLICIES: tuple[SparePolicy, ...] = get_args(SparePolicy)
SPARES_ELSEWHERE = ("same_rail", "any_gpu")
"""The policies whose spare may be in another domain than its neighbours."""
_WANTED = {
    "spare_domain": "whole idle domain",
    "same_rail": "idle GPU on its rail",
    "optical": "idle GPU in its domain",
}


@Progress("Simulating")
def replace_failed(
    cluster: Cluster, model: Model | str, plan: Plan, *, policy: SparePolicy = "spare_domain"
) -> Step:
    """The step of a job that was laid out before the cluster's GPUs failed.

    Spares are the GPUs that the plan leaves idle. `"spare_domain"` moves all of a struck domain to
    an idle one. `"same_rail"` and `"any_gpu"` move the one GPU, whose neighbours then reach it over
    the network. `"optical"` has circuit switches put a spare of the same domain on the lost GPU's
    rail. `"drop_replica"` goes on with fewer data-parallel replicas and a smaller batch.
    """
    fabric, model = check_cluster(cluster).fabric, as_model(model)
    check_plan(instance_of("plan", plan, Plan, "rs.Plan"), model, cluster.n_gpus)
    policy = one_of("policy", policy, POLICIES)
    as_built = replace(cluster, fabric=replace(fabric, gpu_speed=np.ones(cluster.n_gpus)))
    rank_map = map_ranks(as_built, plan)
    if policy == "drop_replica":
        return _with_fewer_replicas(cluster, model, rank_map)
    if policy == "spare_domain":
        return train_step(cluster, model, plan, gpus=_to_spare_domains(cluster, rank_map.gpus))
    old, new = rank_map.gpus, _to_spare_gpus(cluster, rank_map.gpus, policy)
    if policy == "optical":
        return train_step(
            _rewired(cluster, old[old != new], new[old != new]), model, plan, gpus=old
        )
    return train_step(_with_standby(cluster, old, new), model, plan, gpus=new)


def with_spare_domains(cluster: Cluster, plan: Plan, count: int = 1) -> Cluster:
    """The cluster itself if the plan leaves so many domains idle, else the same design larger."""
    lacking = int(count) - (cluster.n_gpus - plan.n_gpus) // cluster.domain.size
    if lacking <= 0:
        return cluster
    if cluster.design is None or cluster.faults:
        raise InputError(
            f"The plan leaves no domain of {cluster.name} idle to take a spare GPU from. "
            "Use a smaller plan, or policy='spare_domain'."
        )
    design = replace(cluster.design, gpus=cluster.n_gpus + lacking * cluster.domain.size)
    partition = replace(cluster.partitions[0], design=design)
    larger = replace(cluster, fabric=wire(design), partitions=(partition,))
    return larger.ideal() if cluster.is_ideal else larger


def _to_spare_domains(cluster: Cluster, gpus: Ints) -> Ints:
    fabric, by_domain = cluster.fabric, cluster.fabric.gpus_by_domain
    broken = np.unique(fabric.domain_of[fabric.gpu_speed == 0])
    used = np.unique(fabric.domain_of[gpus])
    idle = np.setdiff1d(np.arange(len(by_domain)), np.union1d(used, broken)).tolist()
    new = np.arange(cluster.n_gpus)
    for domain in np.intersect1d(used, broken):
        lost = by_domain[domain]
        alike = (
            d for d in idle if fabric.partition_of[by_domain[d][0]] == fabric.partition_of[lost[0]]
        )
        if (spare := next(alike, None)) is None:
            raise _no_spare(int(lost[fabric.gpu_speed[lost] == 0][0]), "spare_domain")
        idle.remove(spare)
        new[lost] = by_domain[spare]
    return new[gpus]


def _to_spare_gpus(cluster: Cluster, gpus: Ints, policy: SparePolicy) -> Ints:
    fabric, rail, new = cluster.fabric, cluster.fabric.rail_of, np.arange(cluster.n_gpus)
    idle = fabric.gpu_speed > 0
    idle[gpus] = False
    for lost in gpus[fabric.gpu_speed[gpus] == 0]:
        fits = idle & (fabric.partition_of == fabric.partition_of[lost])
        if policy == "same_rail":
            fits &= rail == rail[lost]
        at_home = fits & (fabric.domain_of == fabric.domain_of[lost])
        if not (at_home if policy == "optical" else fits).any():
            raise _no_spare(lost, policy)
        new[lost] = (at_home if at_home.any() else fits).argmax()
        idle[new[lost]] = False
    return new[gpus]


def _with_standby(cluster: Cluster, old: Ints, new: Ints) -> Cluster:
    """A spare's own rail is dead in the struck domain, so the job takes an idle neighbour too."""
    if not may_need_framework(cluster, new):
        return cluster
    beside = np.setdiff1d(neighbours(cluster, new), neighbours(cluster, old))
    idle = np.setdiff1d(beside[cluster.fabric.gpu_speed[beside] > 0], new)
    if not len(held := idle[np.unique(cluster.fabric.domain_of[idle], return_index=True)[1]]):
        return cluster
    note = "The job also holds an idle GPU in each spare's domain, to forward between rails."
    return replace(cluster, standby=tuple(held.tolist())).with_note(note)


def _rewired(cluster: Cluster, lost: Ints, spares: Ints) -> Cluster:
    """The cluster once each spare has a lost GPU's cable. It takes its number too, as its rail."""
    if not len(lost):
        return cluster
    fabric, swapped = cluster.fabric, np.arange(cluster.n_gpus)
    swapped[lost], swapped[spares] = spares, lost
    faults = [
        replace(one, numbers=tuple(swapped[[*one.numbers]].tolist()))
        if one.part in ("gpus", "nics")
        else one
        for one in cluster.faults
    ]
    built = replace(fabric.as_built, host_of=fabric.host_of[swapped])
    rewired = replace(cluster, fabric=damaged(built, faults, fabric.recover), faults=tuple(faults))
    price = cost(cluster, optical=True).dollars - cost(cluster).dollars
    more = f", and so for {len(lost) - 1:,} more" * (len(lost) > 1)
    return rewired.with_note(
        f"Optical switches put GPU {spares[0]} on the rail of GPU {lost[0]}, whose number it takes"
        f"{more}. They add {format_dollars(price)} to the network: see cost(optical=True)."
    )


def _no_spare(gpu: int, policy: SparePolicy) -> InputError:
    wanted, cure = _WANTED.get(policy, "idle GPU"), "a cluster larger than the plan"
    if policy == "optical":
        cure = "a plan that leaves GPUs idle in each domain, such as 64 of 72"
    return InputError(
        f"GPU {gpu} has failed, and policy={policy!r} finds no {wanted} to replace it. "
        f"Use {cure}, or policy='drop_replica'."
    )


def _with_fewer_replicas(cluster: Cluster, model: Model, rank_map: RankMap) -> Step:
    """Replicas that share a domain or their experts may have to go together. The fastest wins."""
    plan, (tp, cp, dp, pp) = rank_map.plan, rank_map.inside
    struck = (cluster.fabric.gpu_speed[rank_map.gpus] == 0).any(axis=(0, 2, 3))
    width = plan.ep * Degrees.of(plan).etp
    sharing = math.lcm(width // math.gcd(width, plan.tp * plan.cp), plan.dp_shard or 1)
    batches = np.full(plan.dp, plan.batch_per_replica or plan.global_batch // plan.dp)
    steps = []
    for together in sorted({sharing, math.lcm(sharing, dp)}):
        kept = np.repeat(~struck.reshape(-1, together).any(axis=1), together)
        if replicas := int(kept.sum()):
            inside = (tp, cp, dp if together % dp == 0 else 1, pp)
            smaller = replace(
                plan,
                dp=replicas,
                global_batch=int(batches[kept].sum()),
                batch_per_replica=plan.batch_per_replica and tuple(batches[kept].tolist()),
                placement=str(replace(Placement.parse(plan.placement), inside=inside)),
            )
            steps.append(train_step(cluster, model, smaller, gpus=rank_map.gpus[:, kept].ravel()))
    if not steps:
        raise InputError(f"With dp={plan.dp}, no replica is left whole. Use a policy with spares.")
    return max(steps, key=lambda step: step.tokens_per_second)
