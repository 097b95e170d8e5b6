"""Damaged, skewed and scattered clusters at full size, beside the same question on a healthy one.

python benchmarks/damage.py [part of a case's name]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import polars as pl
import railsim as rs
import simgrid
from railsim.engine import router_options
from railsim.fabric.topologies.builders import build
from railsim.fabric.topologies.design import NETWORKS
from timing import in_a_fresh_process, peak_bytes

SHARE = 0.01
OPS = ("all_to_all", "all_reduce")
Question = Callable[[], Any]


def some(count: int, share: float = SHARE, seed: int = 0) -> list[int]:
    return [*map(int, np.random.default_rng(seed).choice(count, round(share * count), False))]


def dead_nics(cluster: rs.Cluster) -> rs.Cluster:
    return cluster.fail(nics=some(cluster.n_gpus))


def dead_cables(cluster: rs.Cluster) -> rs.Cluster:
    kind = cluster.fabric.kind[::2]
    cables = 2 * np.flatnonzero(kind >= cluster.fabric.kind_names.index("spine"))
    return cluster.fail(links=cables[some(len(cables))])


def slow_nics(cluster: rs.Cluster) -> rs.Cluster:
    nics = some(cluster.n_gpus, seed=1)
    speeds = np.random.default_rng(0).uniform(0.1, 0.9, len(nics))
    return cluster.degrade(nics=dict(zip(nics, speeds.tolist(), strict=True)))


def dead_gpus(cluster: rs.Cluster) -> rs.Cluster:
    return cluster.fail(gpus=some(cluster.n_gpus, seed=2))


class Case(NamedTuple):
    gpus: int
    damage: Callable[[rs.Cluster], rs.Cluster] = lambda cluster: cluster
    domain: str = "dgx-h100"
    routing: str = "spray"
    scattered: bool = False
    skewed: bool = False


CASES = {
    "log-normal matrix": Case(4096, skewed=True),
    "1% of NICs dead": Case(32_768, dead_nics),
    "1% of cables dead": Case(32_768, dead_cables),
    "1% of NICs slow": Case(32_768, slow_nics),
    "NVL72, 1% of GPUs dead": Case(32_760, dead_gpus, "gb200-nvl72"),
    "NVL72, a rail down": Case(32_760, lambda cluster: cluster.fail(rails=[3]), "gb200-nvl72"),
    "a random half": Case(32_768, scattered=True),
    "hashed": Case(16_384, routing="ecmp"),
    "healthy NVL72": Case(100_008, domain="gb200-nvl72"),
    "healthy million": Case(2**20),
}


def collective(name: str, network: str, op: str, healthy: bool) -> Question:
    case = Case(CASES[name].gpus, domain=CASES[name].domain) if healthy else CASES[name]
    ranks = some(case.gpus, 0.5) if case.scattered else None
    options: dict[str, Any] = {"ranks": ranks, "routing": case.routing}
    ask = partial(rs.collective, op=op, size="1GiB", **options)
    if case.skewed:
        matrix = np.random.default_rng(0).lognormal(size=(case.gpus, case.gpus))
        ask = partial(rs.all_to_all_v, matrix=matrix * 2**30 / matrix[0].sum())
    # With the software that ships, scattered ranks have no route unless the rails meet.
    relay = "domain" if case.scattered and network == "rail-only" else None
    return lambda: ask(cluster=case.damage(build(network, case.domain, case.gpus, relay=relay)))


def step(network: str, healthy: bool) -> Question:
    """GPT-1T on 32,768 GPUs. The spare domains stand in for those that lost a GPU."""
    plan = rs.Plan(tp=8, pp=64, dp=64, global_batch=4096)

    def ask() -> rs.Step:
        cluster = build(network, "dgx-h100", 36_864)
        if not healthy:
            cluster = dead_gpus(slow_nics(dead_cables(dead_nics(cluster))))
        return rs.train_step(cluster, "gpt-1t", plan, routing="spray" if healthy else "ecmp")

    return ask


def measured(make: Callable[[], Question]) -> tuple[float, float, float, float]:
    """Wall seconds, CPU seconds, the process's peak gigabytes, and the simulated seconds."""
    ask = make()
    wall, cpu = time.perf_counter(), time.process_time()
    answer = ask()
    _ = answer.notes
    peak = peak_bytes() / 1e9
    return time.perf_counter() - wall, time.process_time() - cpu, peak, answer.time


def row(label: str, make: Callable[[bool], Question]) -> None:
    usual, (wall, cpu, peak, answer) = (
        in_a_fresh_process(partial(measured, partial(make, healthy))) for healthy in (True, False)
    )
    ratios = f"{cpu / usual[1]:8.1f}×{answer / usual[3]:9.3f}×"
    print(f"{label:54}{wall:6.2f}{cpu:6.2f}{peak:6.2f}{ratios}", flush=True)


def against_simgrid(name: str, gpus: int = 128) -> None:
    """The case on a fat tree small enough for SimGrid, whose flows must each keep to one path."""
    case = CASES[name]
    cluster = case.damage(build("fat-tree", case.domain, gpus, radix=16)).ideal()
    ranks = some(gpus, 0.5) if case.scattered else list(range(gpus))
    matrix = 1e6 * np.random.default_rng(0).lognormal(0, case.skewed, (len(ranks),) * 2)
    ask = partial(rs.all_to_all_v, cluster, matrix, ranks=ranks, routing="ecmp", algorithm="direct")
    with mock.patch.object(router_options, "EXACT_WORK", 0):
        began, ours = time.process_time(), ask()
        seconds = time.process_time() - began
    theirs = simgrid.play(*single_paths(ask(fold=False)), "Full")
    gap = ours.time / theirs.finish.max() - 1
    times = f"{seconds:8.3f}{theirs.cpu_seconds:9.1f}{theirs.cpu_seconds / seconds:8.0f}×"
    print(f"{name:26}{times}{gap:+9.2%}")


def single_paths(result: rs.Result) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The links and the flows of an unfolded result, as SimGrid's driver takes them."""
    transfers, count = result.run.playback.transfers, len(result.run.playback.kinds.values)
    flows = np.arange(count)
    columns = {
        "src": flows // 256,
        "dst": 256 + flows % 256,
        "size": transfers.size[:count].round(),
    }
    paths = [transfers.links[flow].tolist() for flow in range(count)]
    return pl.DataFrame({"bandwidth": transfers.capacity}), pl.DataFrame(
        columns | {"start": 0.0, "path": paths}
    )


if __name__ == "__main__":
    wanted = "".join(sys.argv[1:])
    print(f"{'':54}  wall   CPU    GB  CPU, and answer, over healthy")
    for network in NETWORKS:
        for name in CASES:
            for op in OPS[: 1 if CASES[name].skewed else None]:
                if wanted in (label := f"{network:16}{name:26}{op}"):
                    row(label, partial(collective, name, network, op))
        if wanted in (label := f"{network:16}{'all faults, hashed':26}GPT-1T step"):
            row(label, partial(step, network))
    if wanted in "simgrid":
        if missing := simgrid.build():
            sys.exit(print(f"No comparison with SimGrid: {missing}."))
        print(f"\n{'128 GPUs, hashed':26}    ours  SimGrid    ratio      gap")
        # A detour around a weak NIC splits a flow over many paths, which SimGrid cannot play.
        for name in ("log-normal matrix", "1% of cables dead", "a random half", "hashed"):
            against_simgrid(name)
