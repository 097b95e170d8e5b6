"""Graphs to synthesize schedules on: TE-CCL's three public topologies, and some classic shapes."""

from collections.abc import Iterable
from itertools import product
from math import prod

import numpy as np

from railsim._base.checks import one_of
from railsim._base.resources import data_toml
from railsim.fabric import Cluster
from railsim.fabric.topologies.graphs import Edge, graph_cluster

TOPOLOGIES = ("ndv2x2", "ndv2x4", "dgx2x2")
_GPU_CATALOGUE_ENTRY = "dgx-a100"
_GB = 1e9
_US = 1e-6


def topology(name: str) -> Cluster:
    """Builds two or four NDv2 chassis, or two DGX-2s, with the link figures of TE-CCL's authors."""
    name = one_of("name", name, TOPOLOGIES)
    figures = data_toml("teccl_topologies.toml")
    system = figures["topologies"][name]
    chassis = figures["chassis"][system["chassis"]]
    edges = []
    # In the file, a number is a GPU and a string is a switch.
    for number, cables in product(range(system["count"]), chassis["cables"]):
        first_gpu = number * chassis["gpus"]
        for pair in cables["pairs"]:
            src, dst = (
                f"gpu{first_gpu + end}" if isinstance(end, int) else f"{end}{number}"
                for end in pair
            )
            edges += cable(src, dst, cables["gb_per_s"] * _GB, cables["latency_us"] * _US)
    for pair in system["one_way"]:
        src, dst = (f"gpu{end}" if isinstance(end, int) else end for end in pair)
        edges.append(Edge(src, dst, system["gb_per_s"] * _GB, system["latency_us"] * _US))
    return graph(name, edges)


def graph(name: str, edges: Iterable[Edge]) -> Cluster:
    """Builds a cluster that is a plain graph of these one-way links."""
    return graph_cluster(name, list(edges), _GPU_CATALOGUE_ENTRY)


def cable(src: str, dst: str, bandwidth: float, latency: float) -> list[Edge]:
    """Returns a link in each direction between two nodes."""
    return [Edge(src, dst, bandwidth, latency), Edge(dst, src, bandwidth, latency)]


def torus(
    *sides: int, bandwidth: float = 25 * _GB, latency: float = _US, one_way: bool = False
) -> Cluster:
    """Builds a torus. A single side makes a ring, and sides of 2 make a hypercube."""
    gpus = np.arange(prod(sides)).reshape(sides)
    pairs = {
        (int(src), int(dst))
        for axis, step in product(range(len(sides)), (-1,) if one_way else (-1, 1))
        for src, dst in zip(gpus.flat, np.roll(gpus, step, axis).flat, strict=True)
        if src != dst
    }
    name = f"{'×'.join(map(str, sides))} {'torus' if len(sides) > 1 else 'ring'}"
    edges = (Edge(f"gpu{src}", f"gpu{dst}", bandwidth, latency) for src, dst in sorted(pairs))
    return graph(f"one-way {name}" if one_way else name, edges)


def dragonfly(groups: int, routers: int, gpus: int, *, global_bandwidth: float) -> Cluster:
    """Builds a dragonfly with `routers` in each group and `gpus` on each router.

    The routers of a group form a full mesh, and one cable joins each pair of groups.
    """
    local_bandwidth = 50 * _GB
    edges = []
    for group, router in product(range(groups), range(routers)):
        name = f"router{group}.{router}"
        first_gpu = (group * routers + router) * gpus
        for gpu in range(first_gpu, first_gpu + gpus):
            edges += cable(f"gpu{gpu}", name, local_bandwidth, _US)
        for other_router in range(router):
            edges += cable(name, f"router{group}.{other_router}", local_bandwidth, _US)
    for group in range(groups):
        for other_group in range(group):
            src = f"router{group}.{other_group % routers}"
            dst = f"router{other_group}.{(group - 1) % routers}"
            edges += cable(src, dst, global_bandwidth, 2 * _US)
    return graph(f"dragonfly of {groups} groups", edges)


def switch_tree(leaves: int, gpus: int, *, spines: int, uplink: float) -> Cluster:
    """Builds two tiers of switches, with `gpus` on each leaf and every leaf on every spine."""
    edges = []
    for leaf in range(leaves):
        for gpu in range(leaf * gpus, (leaf + 1) * gpus):
            edges += cable(f"gpu{gpu}", f"leaf{leaf}", 50 * _GB, _US)
        for spine in range(spines):
            edges += cable(f"leaf{leaf}", f"spine{spine}", uplink, _US)
    return graph(f"{leaves} leaves under {spines} spines", edges)


def random_graph(gpus: int, extra: int, seed: int) -> Cluster:
    """Builds a one-way ring with `extra` more one-way links, of random bandwidths and latencies."""
    random = np.random.default_rng(seed)
    sources = np.append(np.arange(gpus), random.integers(gpus, size=extra))
    offsets = np.append(np.ones(gpus, int), random.integers(1, gpus, size=extra))
    bandwidths = random.choice([10, 25, 50, 100], len(sources)) * _GB
    latencies = random.choice([0.5, 1, 3], len(sources)) * _US
    links = zip(sources, offsets, bandwidths, latencies, strict=True)
    edges = (
        Edge(f"gpu{src}", f"gpu{(src + offset) % gpus}", bandwidth, latency)
        for src, offset, bandwidth, latency in links
    )
    return graph(f"random graph of {gpus} GPUs", edges)
