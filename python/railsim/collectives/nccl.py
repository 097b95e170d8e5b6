"""Says which algorithms NCCL has, and which overheads it adds to the links' own figures.

NCCL sends data in one of three protocols, and takes the protocol that it expects to be fastest. LL
and LL128 mix flags into the data, so that a receiver polls and needs no memory fence. Simple uses
fences, and sends only payload. The rules and ratios here come from NCCL's src/graph/tuning.cc.

Counts of ranks and domains may be numpy columns, as in a search over plans. The figures that come
back are then columns too.
"""

from typing import Any, NamedTuple

import numpy as np

from railsim.hardware import Domain
from railsim.hardware.library import Library
from railsim.schedules.protocol import Protocol

PAIR_BY_PAIR = ("direct", "two_phase")
"""The algorithms that are made of point-to-point sends."""


class _ProtocolRatios(NamedTuple):
    """How the latencies of one protocol compare with those of the others."""

    ring_hop: float
    """The latency of a ring's hop over the network, as a multiple of Simple's."""
    tree_hop: float
    """The latency of a tree's hop over the network, as a multiple of Simple's."""
    chain_step: float
    """The latency of a step along a tree's chain inside a domain, as a multiple of LL's."""
    proxy_work: float
    """The proxy thread's work for one step of a ring, counted in messages."""


_SIMPLE = _ProtocolRatios(ring_hop=1, tree_hop=1, chain_step=4.0 / 0.6, proxy_work=3)
_LL128 = _ProtocolRatios(
    ring_hop=4.0 / 14, tree_hop=8.5 / 14, chain_step=1.25 / 0.6, proxy_work=1.9
)
_LL = _ProtocolRatios(ring_hop=2.7 / 14, tree_hop=5.0 / 14, chain_step=1, proxy_work=1)
# PAT's latency for a hop and its bandwidth over the network, as multiples of a ring's.
_PAT_HOP = 1 / 3.5
_PAT_RATE = 0.75
_LL128_PAYLOAD = 120 / 128
# How many times a rank sends n − 1 shards, in the operations that cut their data into n shards.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
# Two channels join two NICs. A channel has 8 slots, of 512 KiB in a ring or a tree and of 128 KiB
# for a send (DEFAULT_BUFFSIZE and P2P_NET_CHUNKSIZE in src/init.cc).
_IN_FLIGHT = 2 * 8 * 2**19
_IN_FLIGHT_OF_SENDS = 2 * 8 * 2**17


def nccl_has(algorithm: str, op: str, n_domains: Any, *, meshed: bool, sharp: bool) -> Any:
    """Whether NCCL could run the operation with this algorithm."""
    match algorithm:
        case "tree":
            return op == "all_reduce"
        case "in_switch":
            # Across domains, a gather or a scatter can use the switches only with CollNet.
            return (op == "all_reduce" or sharp) | (n_domains == 1)
        case "hierarchical":
            # Within one mesh, this algorithm has each rank send to all the others, as RCCL does.
            return (op in _PASSES and meshed) & (n_domains == 1)
        case "direct":
            return op not in ("all_reduce", "all_gather", "reduce_scatter")
    # NCCL has no spanning trees either, but they are tried only on networks that it does not suit.
    return algorithm != "two_phase"


def nccl_protocols(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any
) -> list[Protocol]:
    """Returns the protocols that may carry this algorithm. Simple comes first."""
    if algorithm == "in_switch":
        protocols = [_in_switch_protocol(domain, n_ranks / n_domains, n_domains)]
    elif algorithm == "pat":
        protocols = [_pat_protocol(domain.library, n_ranks)]
    else:
        protocols = _three_protocols(domain, op, algorithm, n_ranks, n_domains)
    in_flight = _IN_FLIGHT_OF_SENDS if algorithm in PAIR_BY_PAIR else _IN_FLIGHT
    return [protocol._replace(in_flight=in_flight) for protocol in protocols]


def _three_protocols(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any
) -> list[Protocol]:
    """Returns Simple, LL128 and LL."""
    library = domain.library
    inside = library.efficiency_inside
    across = library.efficiency_across
    if op in _PASSES:
        # Besides the shards that it sends, a rank copies its own shard. That matters on few ranks.
        inside /= 1 + library.own_shard / (_PASSES[op] * np.maximum(n_ranks - 1, 1))
    is_tree_across = (algorithm == "tree") & (n_domains > 1)
    simple_tree_share = _factor_where(is_tree_across, library.tree_share)
    ll128_tree_share = _factor_where(is_tree_across, library.ll128_share_tree)

    def protocol(
        name: str, launch: float, ratios: _ProtocolRatios, *, inside: Any, across: Any
    ) -> Protocol:
        if algorithm == "tree":
            step_inside, step_across = _tree_latencies(domain, ratios, n_ranks, n_domains)
        else:
            is_ring = algorithm == "ring" and op in _PASSES
            step_inside, step_across = _other_latencies(domain, ratios, is_ring, n_ranks, n_domains)
        return Protocol(name, launch, step_inside, step_across, inside, across)

    return [
        protocol(
            "simple", library.launch, _SIMPLE, inside=inside * simple_tree_share, across=across
        ),
        protocol(
            "ll128",
            library.launch_ll128,
            _LL128,
            inside=inside * library.ll128_share * ll128_tree_share,
            across=across * _LL128_PAYLOAD * ll128_tree_share,
        ),
        protocol(
            "ll",
            library.launch_ll,
            _LL,
            inside=inside * library.ll_share,
            across=across * library.ll_share_across,
        ),
    ]


def _tree_latencies(
    domain: Domain, ratios: _ProtocolRatios, n_ranks: Any, n_domains: Any
) -> tuple[Any, Any]:
    """Returns the seconds that a tree adds for a step inside a domain, and for a step across."""
    library = domain.library
    # Inside a domain NCCL's tree is a chain, so each level of railsim's tree stands for many hops.
    peers = np.maximum(n_ranks - 1, 1)
    hops_per_level = peers / (np.floor(np.log2(peers)) + 1)
    factor = np.where(n_domains == 1, hops_per_level, ratios.chain_step)
    inside = (library.step_inside + domain.hop_latency) * factor - domain.hop_latency
    if ratios is _SIMPLE:
        return inside, _simple_tree_hop(domain)
    return inside, library.step_across * ratios.tree_hop


def _other_latencies(
    domain: Domain, ratios: _ProtocolRatios, is_ring: bool, n_ranks: Any, n_domains: Any
) -> tuple[Any, Any]:
    """Returns the same two latencies for any other algorithm. `is_ring` excludes rooted chains."""
    library = domain.library
    # With one rank in each domain, no step inside a domain hides any of the network's latency.
    across = library.step_across * np.where(n_ranks == n_domains, ratios.tree_hop, ratios.ring_hop)
    if not is_ring:
        return library.step_inside, across
    # All ranks of a ring move in lockstep, so across domains each step waits for a proxy to post.
    posting = np.where(n_domains > 1, library.message_across * ratios.proxy_work, 0.0)
    return np.maximum(library.step_inside, posting - domain.hop_latency), np.maximum(
        across, posting
    )


def _in_switch_protocol(domain: Domain, ranks_per_domain: Any, n_domains: Any) -> Protocol:
    """Returns the protocol of NVLS and SHARP. A switch cannot add up flags, so it is Simple."""
    library = domain.library
    # The pipeline is full once a chunk from every rank has passed through the switch.
    filling = ranks_per_domain * library.chunk / domain.hb_bandwidth
    inside = library.efficiency_inside * (library.switch_share if domain.switch_reduces else 1.0)
    return Protocol(
        name="simple",
        launch=library.launch_ll + filling,
        step_inside=library.step_inside,
        step_across=_simple_tree_hop(domain),
        efficiency_inside=inside * _factor_where(n_domains > 1, library.tree_share),
        efficiency_across=library.efficiency_across,
    )


def _pat_protocol(library: Library, n_ranks: Any) -> Protocol:
    """Returns PAT's only protocol, Simple. PAT takes few steps, but posts each shard separately."""
    return Protocol(
        name="simple",
        launch=library.launch_ll + n_ranks * library.message_across,
        step_inside=library.step_inside,
        step_across=library.step_across * _PAT_HOP,
        efficiency_inside=library.efficiency_inside,
        efficiency_across=library.efficiency_across * _PAT_RATE,
    )


def _factor_where(applies: Any, factor: float) -> Any:
    return np.where(applies, factor, 1.0)


def _simple_tree_hop(domain: Domain) -> float:
    """Returns the latency of a tree's hop under Simple, where each level awaits a whole chunk."""
    return domain.library.step_across + domain.library.chunk / domain.nic_bandwidth
