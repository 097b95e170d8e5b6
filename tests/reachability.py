"""Whether two GPUs have a route, by a plain search that shares no code with the router."""

from collections import defaultdict
from functools import cache

from railsim.fabric import Zone


def route_exists(cluster, src, dst, ranks, *, one_border_nic=False):
    """Whether `src` can reach `dst`, where `ranks` are the GPUs of their job.

    A route goes inside the sender's domain, over the network, and inside the receiver's domain.
    Under `relay="domain"` it may also do that twice, through a third domain.
    """
    fabric = cluster.fabric.with_one_border_nic if one_border_nic else cluster.fabric
    domain = fabric.domain_of
    tier = fabric.tier
    rail = fabric.rail_of
    has_framework = cluster.relay == "nccl" and fabric.is_damaged
    steps = defaultdict(list)
    for link in (fabric.bandwidth > 0).nonzero()[0]:
        steps[fabric.zone[link], fabric.src[link]].append(fabric.dst[link])

    def reached(starts, zones, may_take):
        found = set(starts)
        frontier = list(starts)
        while frontier:
            here = frontier.pop()
            new = {to for zone in zones for to in steps[zone, here] if may_take(here, to)} - found
            found |= new
            frontier += new
        return found

    @cache
    def inside(start, gpu):
        """What a GPU's traffic reaches in a domain, past switches and GPUs that may relay."""

        def may_leave(node, _):
            return node == start or node >= cluster.n_gpus or may_relay(gpu, node)

        return reached([start], [Zone.INSIDE], may_leave)

    @cache
    def network(gpu, zones):
        above = reached([gpu], zones, lambda here, to: tier[to] > tier[here])
        return reached(above, zones, lambda here, to: tier[to] < tier[here])

    def may_relay(gpu, relay):
        by_rule = {
            "domain": True,
            "job": relay in ranks,
            "nccl": relay in ranks and fabric.host_of[relay] == fabric.host_of[gpu],
            "none": False,
        }
        return relay == gpu or by_rule[cluster.relay]

    def joins(sender, receiver):
        crosses = fabric.partition_of[sender] != fabric.partition_of[receiver]
        gateway = fabric.border_gateway if crosses else fabric.gateway
        zones = (Zone.NETWORK, Zone.BORDER) if crosses else (Zone.NETWORK,)
        exits, entries = (
            [
                nic
                for nic in {*gateway[domain == domain[gpu]]}
                if nic == gateway[gpu] or may_relay(gpu, nic) or (has_framework and nic in ranks)
            ]
            for gpu in (sender, receiver)
        )
        partition = cluster.partitions[fabric.partition_of[sender]]
        if cluster.relay == "nccl" and not crosses and not partition.rails_meet:
            # NCCL needs a relay on the receiver's rail, unless that relay's NIC is dead.
            wanted = sender - rail[sender] + rail[gateway[receiver]]
            by_library = wanted == gateway[sender] or may_relay(sender, wanted)
            if not by_library and steps[Zone.NETWORK, wanted]:
                return False
        return any(
            entry in network(nic, zones) and receiver in inside(entry, receiver)
            for nic in exits
            if nic in inside(sender, sender)
            for entry in entries
        )

    thirds = [
        gpu
        for gpu in range(cluster.n_gpus)
        if cluster.relay == "domain"
        and domain[gpu] not in domain[[src, dst]]
        and fabric.partition_of[gpu] in fabric.partition_of[[src, dst]]
    ]
    return (
        dst in inside(src, src)
        or joins(src, dst)
        or any(joins(src, third) and joins(third, dst) for third in thirds)
    )


def is_cut_off(cluster, gpus, ranks, *, always_through_hosts=False, **options):
    """Whether the GPUs that a `NoRouteError` names really cannot reach each other."""
    fabric = cluster.fabric
    lost = (fabric.bandwidth == 0) & ((fabric.src == gpus[0]) | (fabric.dst == gpus[-1]))
    if len(gpus) == 1:
        return (fabric.zone[lost] == Zone.INSIDE).any()
    # Some backends need the links to the hosts too.
    may_pass_hosts = always_through_hosts or len({*fabric.partition_of[[*gpus]]}) > 1
    needs_hosts = may_pass_hosts and (fabric.zone[lost] == Zone.HOST).any()
    return needs_hosts or not route_exists(cluster, *gpus, ranks, **options)
