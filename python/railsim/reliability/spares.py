"""Works out how a training job goes on after it loses a GPU."""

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
from railsim.fabric.reach import gpus_in_same_domains, may_need_framework
from railsim.fabric.topologies.wiring import wire
from railsim.llm.groups import Degrees
from railsim.llm.model import as_model
from railsim.llm.placement import PlanPlacement
from railsim.llm.plan import check_plan
from railsim.pricing import cost
from railsim.training import Model, Plan, Step, train_step
from railsim.training.rank_map import RankMap, map_ranks

REMOTE_SPARE_POLICIES: tuple[SparePolicy, ...] = ("same_rail", "any_gpu")
"""The policies under which a spare GPU may be in another domain than the GPU that it replaces."""
_SPARE_IN_WORDS = {
    "spare_domain": "whole idle domain",
    "same_rail": "idle GPU on its rail",
    "any_gpu": "idle GPU",
    "optical": "idle GPU in its domain",
}


@Progress("Simulating")
def replace_failed(
    cluster: Cluster, model: Model | str, plan: Plan, *, policy: SparePolicy = "spare_domain"
) -> Step:
    """Times a training step after the job's failed GPUs have been replaced.

    The job is placed as if no GPU had failed, and the GPUs that the plan leaves idle are its
    spares. On a rail-only network, a lone spare in another domain also holds an idle GPU beside it,
    which forwards its traffic between rails.

    Args:
        cluster: A cluster with failed GPUs, as `Cluster.fail` gives it.
        model: A `Model` or its name.
        plan: How the model was split over the GPUs before the failure.
        policy: How the job goes on.

            - "spare_domain" moves all the ranks of a domain with a failed GPU to an idle domain.
            - "same_rail" takes an idle GPU on the same rail. The other ranks of the old domain
              reach it over the network.
            - "any_gpu" takes any idle GPU, with forwarding between rails.
            - "optical" takes an idle GPU of the same domain, which optical circuit switches put on
              the failed GPU's rail, as the Rail-only paper proposes. The plan must leave GPUs idle
              in each domain, as with 64 of 72. The step is then as fast as before, and its `notes`
              give the price of the switches.
            - "drop_replica" goes on without the data-parallel replicas that lost a GPU, and so with
              a smaller batch.

    Returns:
        The step, as `rs.train_step` gives it. Its `gpus` are those that the job then runs on.

    Raises:
        InputError: If the policy finds no spare, or "drop_replica" leaves no replica.

    Example:
        The job holds GPUs 0 to 15, so it finds a spare for GPU 3 on rail 3 of the third domain.

        >>> cluster = rs.rail_optimized("dgx-h100", gpus=24).fail(gpus=[3])
        >>> plan = rs.Plan(tp=8, dp=2, global_batch=16)
        >>> step = rs.replace_failed(cluster, "llama3-8b", plan, policy="same_rail")
        >>> step.gpus.ravel()[:8].tolist()
        [0, 1, 2, 19, 4, 5, 6, 7]
        >>> rs.replace_failed(cluster, "llama3-8b", plan, policy="drop_replica").plan.global_batch
        8
    """
    fabric = check_cluster(cluster).fabric
    model = as_model(model)
    check_plan(instance_of("plan", plan, Plan, "rs.Plan"), model, cluster.n_gpus)
    policy = one_of("policy", policy, get_args(SparePolicy))
    before_failure = replace(cluster, fabric=replace(fabric, gpu_speed=np.ones(cluster.n_gpus)))
    rank_map = map_ranks(before_failure, plan)
    if policy == "drop_replica":
        return _step_with_fewer_replicas(cluster, model, rank_map)
    old_gpus = rank_map.gpus
    if policy == "spare_domain":
        return train_step(cluster, model, plan, gpus=_move_to_spare_domains(cluster, old_gpus))
    new_gpus = _move_to_spare_gpus(cluster, old_gpus, policy)
    if policy == "optical":
        is_replaced = old_gpus != new_gpus
        rewired = _rewire_optically(cluster, old_gpus[is_replaced], new_gpus[is_replaced])
        return train_step(rewired, model, plan, gpus=old_gpus)
    return train_step(_with_relay_gpus(cluster, old_gpus, new_gpus), model, plan, gpus=new_gpus)


def replacement_slowdown(cluster: Cluster, healthy_step: Step, policy: SparePolicy) -> float:
    """Returns the time for each token with one GPU replaced, divided by the healthy time."""
    if policy == "spare_domain":
        return 1.0
    model = healthy_step.model
    plan = healthy_step.plan
    if policy in REMOTE_SPARE_POLICIES:
        larger = with_spare_domains(cluster, plan)
        if larger is not cluster:
            cluster = larger
            healthy_step = train_step(larger, model, plan)
    # The last GPU of the job's first domain fails, so that the first idle GPU is on another rail.
    gpus = healthy_step.gpus
    failed_gpu = gpus[gpus < gpus.min() + cluster.domain.size].max()
    step = replace_failed(cluster.fail(gpus=[failed_gpu]), model, plan, policy=policy)
    return healthy_step.tokens_per_second / step.tokens_per_second


def with_spare_domains(cluster: Cluster, plan: Plan, count: int = 1) -> Cluster:
    """Returns the cluster, enlarged if necessary so that the plan leaves `count` domains idle."""
    idle_domains = (cluster.n_gpus - plan.n_gpus) // cluster.domain.size
    missing_domains = int(count) - idle_domains
    if missing_domains <= 0:
        return cluster
    if cluster.design is None or cluster.faults:
        raise InputError(
            f"The plan leaves no domain of {cluster.name} idle to take a spare GPU from. "
            "Use a smaller plan, or policy='spare_domain'."
        )
    design = replace(cluster.design, gpus=cluster.n_gpus + missing_domains * cluster.domain.size)
    partition = replace(cluster.partitions[0], design=design)
    larger = replace(cluster, fabric=wire(design), partitions=(partition,))
    return larger.ideal() if cluster.is_ideal else larger


def _move_to_spare_domains(cluster: Cluster, gpus: Ints) -> Ints:
    """Returns the job's GPUs, with each broken domain replaced by an idle domain of its vendor."""
    fabric = cluster.fabric
    gpus_of = fabric.gpus_by_domain
    broken = np.unique(fabric.domain_of[fabric.gpu_speed == 0])
    used = np.unique(fabric.domain_of[gpus])
    idle = np.setdiff1d(np.arange(len(gpus_of)), np.union1d(used, broken)).tolist()
    replacement = np.arange(cluster.n_gpus)
    for domain in np.intersect1d(used, broken):
        old_gpus = gpus_of[domain]
        partition = fabric.partition_of[old_gpus[0]]
        spares = (spare for spare in idle if fabric.partition_of[gpus_of[spare][0]] == partition)
        spare_domain = next(spares, None)
        if spare_domain is None:
            failed_gpus = old_gpus[fabric.gpu_speed[old_gpus] == 0]
            raise _no_spare_error(int(failed_gpus[0]), "spare_domain")
        idle.remove(spare_domain)
        replacement[old_gpus] = gpus_of[spare_domain]
    return replacement[gpus]


def _move_to_spare_gpus(cluster: Cluster, gpus: Ints, policy: SparePolicy) -> Ints:
    """Returns the job's GPUs, with each failed GPU replaced. A spare in its domain is preferred."""
    fabric = cluster.fabric
    replacement = np.arange(cluster.n_gpus)
    is_idle = fabric.gpu_speed > 0
    is_idle[gpus] = False
    for failed in gpus[fabric.gpu_speed[gpus] == 0]:
        is_suitable = is_idle & (fabric.partition_of == fabric.partition_of[failed])
        if policy == "same_rail":
            is_suitable &= fabric.rail_of == fabric.rail_of[failed]
        in_same_domain = is_suitable & (fabric.domain_of == fabric.domain_of[failed])
        if policy == "optical" or in_same_domain.any():
            is_suitable = in_same_domain
        if not is_suitable.any():
            raise _no_spare_error(failed, policy)
        spare = is_suitable.argmax()
        replacement[failed] = spare
        is_idle[spare] = False
    return replacement[gpus]


def _with_relay_gpus(cluster: Cluster, old_gpus: Ints, new_gpus: Ints) -> Cluster:
    """Gives the job one more idle GPU in each spare's domain, if traffic must change rails there.

    The spare's rail may lead only to the failed GPU in the old domain. Its traffic then has to
    change rails inside its own domain.
    """
    if not may_need_framework(cluster, new_gpus):
        return cluster
    fabric = cluster.fabric
    in_new_domains = np.setdiff1d(
        gpus_in_same_domains(cluster, new_gpus), gpus_in_same_domains(cluster, old_gpus)
    )
    idle = np.setdiff1d(in_new_domains[fabric.gpu_speed[in_new_domains] > 0], new_gpus)
    if not len(idle):
        return cluster
    _, first_of_each_domain = np.unique(fabric.domain_of[idle], return_index=True)
    note = "The job also holds an idle GPU in each spare's domain, to forward between rails."
    return replace(cluster, standby=tuple(idle[first_of_each_domain].tolist())).with_note(note)


def _rewire_optically(cluster: Cluster, failed: Ints, spares: Ints) -> Cluster:
    """Returns the cluster after each spare has been switched onto a failed GPU's cable.

    A GPU's number decides its rail, so the spare and the failed GPU swap their numbers.
    """
    if not len(failed):
        return cluster
    fabric = cluster.fabric
    new_number = np.arange(cluster.n_gpus)
    new_number[failed] = spares
    new_number[spares] = failed
    faults = [
        replace(fault, numbers=tuple(new_number[list(fault.numbers)].tolist()))
        if fault.part in ("gpus", "nics")
        else fault
        for fault in cluster.faults
    ]
    renumbered = replace(fabric.as_built, host_of=fabric.host_of[new_number])
    rewired = replace(
        cluster, fabric=damaged(renumbered, faults, fabric.recover), faults=tuple(faults)
    )
    note = (
        f"Optical switches put GPU {spares[0]} on the rail of GPU {failed[0]}, and the two swap "
        "their numbers."
    )
    if len(failed) > 1:
        note += f" In all, {len(failed):,} GPUs are replaced in this way."
    price = cost(cluster, optical=True).dollars - cost(cluster).dollars
    return rewired.with_note(
        f"{note} The switches add {format_dollars(price)} to the network's price, as "
        "rs.cost(cluster, optical=True) shows."
    )


def _no_spare_error(gpu: int, policy: SparePolicy) -> InputError:
    if policy == "optical":
        remedy = "a plan that leaves GPUs idle in each domain, such as 64 of 72"
    else:
        remedy = "a cluster larger than the plan"
    return InputError(
        f"GPU {gpu} has failed, and policy={policy!r} finds no {_SPARE_IN_WORDS[policy]} to "
        f"replace it. Use {remedy}, or policy='drop_replica'."
    )


def _step_with_fewer_replicas(cluster: Cluster, model: Model, rank_map: RankMap) -> Step:
    """Drops the replicas that lost a GPU, and returns the fastest step on the others.

    Replicas that share their experts or their sharded weights must be dropped together. Dropping
    all the replicas of a domain as well keeps the domains whole, so both ways are tried.
    """
    plan = rank_map.plan
    tp_inside, cp_inside, dp_inside, pp_inside = rank_map.inside
    # The axes of `rank_map.gpus` are pp, dp, cp and tp.
    replica_is_hit = (cluster.fabric.gpu_speed[rank_map.gpus] == 0).any(axis=(0, 2, 3))
    gpus_sharing_experts = plan.ep * Degrees.of(plan).etp
    sharing_experts = gpus_sharing_experts // math.gcd(gpus_sharing_experts, plan.tp * plan.cp)
    inseparable = math.lcm(sharing_experts, plan.dp_shard or 1)
    batches = np.full(plan.dp, plan.batch_per_replica or plan.global_batch // plan.dp)
    steps = []
    for group_size in sorted({inseparable, math.lcm(inseparable, dp_inside)}):
        group_is_hit = replica_is_hit.reshape(-1, group_size).any(axis=1)
        is_kept = np.repeat(~group_is_hit, group_size)
        if not is_kept.any():
            continue
        keeps_domains_whole = group_size % dp_inside == 0
        inside = (tp_inside, cp_inside, dp_inside if keeps_domains_whole else 1, pp_inside)
        smaller_plan = replace(
            plan,
            dp=int(is_kept.sum()),
            global_batch=int(batches[is_kept].sum()),
            batch_per_replica=tuple(batches[is_kept].tolist()) if plan.batch_per_replica else None,
            placement=str(replace(PlanPlacement.parse(plan.placement), inside=inside)),
        )
        kept_gpus = rank_map.gpus[:, is_kept].ravel()
        steps.append(train_step(cluster, model, smaller_plan, gpus=kept_gpus))
    if not steps:
        raise InputError(f"With dp={plan.dp}, no replica is left whole. Use a policy with spares.")
    return max(steps, key=lambda step: step.tokens_per_second)
