"""Which algorithms NCCL has, and what it adds to the links' own figures.

NCCL sends data in one of three protocols, and takes the one that it expects to be fastest. LL and
LL128 mix flags into the data, so that a receiver polls and needs no memory fence. Simple fences,
and sends only payload. The rules and ratios here are those of its src/graph/tuning.cc.
"""

from typing import Any

import numpy as np

from railsim.hardware import Domain
from railsim.hardware.library import Library
from railsim.schedules.protocol import Protocol

PAIR_BY_PAIR = ("direct", "two_phase")
"""The algorithms that are made of sends."""
# Each has a figure for Simple, LL128 and LL. The first two are the latency of a hop over the
# network, over Simple's. The third is the proxy's work for a step of a ring, in messages.
_RING_HOPS, _TREE_HOPS = (1, 4.0 / 14, 2.7 / 14), (1, 8.5 / 14, 5.0 / 14)
_PROXY_WORK = (3, 1.9, 1)
# The latency of a step along a tree's chain inside a domain, over LL's.
_CHAIN_STEPS = (4.0 / 0.6, 1.25 / 0.6, 1)
_PAT_HOP, _PAT_RATE = 1 / 3.5, 0.75
_LL128_PAYLOAD = 120 / 128
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
# A channel has 8 slots, of 512 KiB in a ring or a tree and of 128 KiB for a send (DEFAULT_BUFFSIZE
# and P2P_NET_CHUNKSIZE in src/init.cc). Two channels join two NICs.
_IN_FLIGHT, _IN_FLIGHT_OF_SENDS = 2 * 8 * 2**19, 2 * 8 * 2**17


def nccl_has(algorithm: str, op: str, n_domains: Any, *, meshed: bool, sharp: bool) -> Any:
    """Whether NCCL could run an operation in this way. `n_domains` may be a column of counts."""
    match algorithm:
        case "tree":
            return op == "all_reduce"
        case "in_switch":
            # A gather leaves a domain by way of its switch only with CollNet.
            return (op == "all_reduce" or sharp) | (n_domains == 1)
        case "hierarchical":
            # In one mesh this is each rank sending to all the others, as RCCL does.
            return (op in _PASSES and meshed) & (n_domains == 1)
        case "direct":
            return op not in ("all_reduce", "all_gather", "reduce_scatter")
    # NCCL has no spanning trees either, but only networks that it was not made for try them.
    return algorithm != "two_phase"


def nccl_protocols(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any
) -> list[Protocol]:
    """The protocols that may carry this algorithm.

    The counts may be columns, as in a search over plans. Then the figures are too.
    """
    limit = _IN_FLIGHT_OF_SENDS if algorithm in PAIR_BY_PAIR else _IN_FLIGHT
    protocols = _protocols(domain, op, algorithm, n_ranks, n_domains)
    return [protocol._replace(in_flight=limit) for protocol in protocols]


def _protocols(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any
) -> list[Protocol]:
    if algorithm == "in_switch":
        return [_in_switch(domain, n_ranks / n_domains, n_domains)]
    if algorithm == "pat":
        return [_pat(domain.library, n_ranks)]
    library, peers = domain.library, np.maximum(n_ranks - 1, 1)
    inside, across = library.efficiency_inside, library.efficiency_across
    if op in _PASSES:
        # Beside the shards that it sends, a rank copies its own. That shows with few ranks.
        inside /= 1 + library.own_shard / (_PASSES[op] * peers)
    steps, hops = _latencies(domain, op, algorithm, n_ranks, n_domains)
    in_tree = (algorithm == "tree") & (n_domains > 1)
    simple = inside * _only(in_tree, library.tree_share), across
    kept = _only(in_tree, library.ll128_share_tree)
    ll128 = inside * library.ll128_share * kept, across * _LL128_PAYLOAD * kept
    ll = inside * library.ll_share, across * library.ll_share_across
    return [
        Protocol("simple", library.launch, steps[0], hops[0], *simple),
        Protocol("ll128", library.launch_ll128, steps[1], hops[1], *ll128),
        Protocol("ll", library.launch_ll, steps[2], hops[2], *ll),
    ]


def _latencies(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any
) -> tuple[list[Any], list[Any]]:
    """Under each protocol: what a step inside a domain adds, and what one across does."""
    library = domain.library
    step, hop = library.step_inside, library.step_across
    if algorithm == "tree":
        # Inside a domain NCCL's tree is a chain, so each level here stands for several hops.
        peers = np.maximum(n_ranks - 1, 1)
        hops_a_level = peers / (np.floor(np.log2(peers)) + 1)
        lengths = (np.where(n_domains == 1, hops_a_level, times) for times in _CHAIN_STEPS)
        steps = [(step + domain.hop_latency) * times - domain.hop_latency for times in lengths]
        return steps, [_tree_hop(domain), *(hop * share for share in _TREE_HOPS[1:])]
    # With one rank a domain, no step inside hides any of the network's latency.
    shares = zip(_RING_HOPS, _TREE_HOPS, strict=True)
    hops = [hop * np.where(n_ranks == n_domains, bare, hidden) for hidden, bare in shares]
    if algorithm != "ring" or op not in _PASSES:
        return [step] * 3, hops
    # Across domains all its ranks move in step, so each step waits for a proxy to post a send.
    posts = [library.message_across * work * (n_domains > 1) for work in _PROXY_WORK]
    steps = [np.maximum(step, post - domain.hop_latency) for post in posts]
    return steps, [np.maximum(*both) for both in zip(hops, posts, strict=True)]


def _in_switch(domain: Domain, ranks_a_domain: Any, n_domains: Any) -> Protocol:
    """The protocol of NVLS and SHARP. A switch cannot add up flags, so it is Simple alone."""
    library = domain.library
    # The pipeline is full once a chunk of every rank has been through the switch.
    fill = ranks_a_domain * library.chunk / domain.hb_bandwidth
    inside = library.efficiency_inside * (library.switch_share if domain.switch_reduces else 1.0)
    inside *= _only(n_domains > 1, library.tree_share)
    steps = library.step_inside, _tree_hop(domain)
    return Protocol("simple", library.launch_ll + fill, *steps, inside, library.efficiency_across)


def _pat(library: Library, n_ranks: Any) -> Protocol:
    """PAT runs under Simple alone. Its steps are few, but it still posts every shard by itself."""
    launch = library.launch_ll + n_ranks * library.message_across
    rates = library.efficiency_inside, library.efficiency_across * _PAT_RATE
    return Protocol("simple", launch, library.step_inside, library.step_across * _PAT_HOP, *rates)


def _only(applies: Any, share: float) -> Any:
    return np.where(applies, share, 1.0)


def _tree_hop(domain: Domain) -> float:
    """A tree's hop under Simple, where each level waits for a whole chunk to pass it on."""
    return domain.library.step_across + domain.library.chunk / domain.nic_bandwidth
