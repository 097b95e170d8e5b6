"""How long damaged, skewed and scattered cases take to simulate, against healthy ones.

python benchmarks/damage.py [part of a case's name]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args
from unittest import mock

import numpy as np
import polars as pl
import railsim as rs
import simgrid
from railsim._base.choices import NetworkName, OperationName, RelayRule
from railsim.engine import router_options
from railsim.fabric.topologies.builders import build_clos
from timing import ResourceUse, in_a_fresh_process, resource_use

SHARE = 0.01
OPS: tuple[OperationName, ...] = ("all_to_all", "all_reduce")
Simulation = Callable[[], Any]


def random_subset(count: int, share: float = SHARE, seed: int = 0) -> list[int]:
    return [*map(int, np.random.default_rng(seed).choice(count, round(share * count), False))]


def dead_nics(cluster: rs.Cluster) -> rs.Cluster:
    return cluster.fail(nics=random_subset(cluster.n_gpus))


def dead_cables(cluster: rs.Cluster) -> rs.Cluster:
    kind = cluster.fabric.kind[::2]
    cables = 2 * np.flatnonzero(kind >= cluster.fabric.kind_names.index("spine"))
    return cluster.fail(links=cables[random_subset(len(cables))])


def slow_nics(cluster: rs.Cluster) -> rs.Cluster:
    nics = random_subset(cluster.n_gpus, seed=1)
    speeds = np.random.default_rng(0).uniform(0.1, 0.9, len(nics))
    return cluster.degrade(nics=dict(zip(nics, speeds.tolist(), strict=True)))


def dead_gpus(cluster: rs.Cluster) -> rs.Cluster:
    return cluster.fail(gpus=random_subset(cluster.n_gpus, seed=2))


class DamageCase(NamedTuple):
    gpus: int
    damage: Callable[[rs.Cluster], rs.Cluster] = lambda cluster: cluster
    domain: str = "dgx-h100"
    routing: str = "spray"
    scattered: bool = False
    skewed: bool = False


CASES = {
    "log-normal matrix": DamageCase(4096, skewed=True),
    "1% of NICs dead": DamageCase(32_768, dead_nics),
    "1% of cables dead": DamageCase(32_768, dead_cables),
    "1% of NICs slow": DamageCase(32_768, slow_nics),
    "NVL72, 1% of GPUs dead": DamageCase(32_760, dead_gpus, "gb200-nvl72"),
    "NVL72, a rail down": DamageCase(
        32_760, lambda cluster: cluster.fail(rails=[3]), "gb200-nvl72"
    ),
    "a random half": DamageCase(32_768, scattered=True),
    "hashed": DamageCase(16_384, routing="ecmp"),
    "healthy NVL72": DamageCase(100_008, domain="gb200-nvl72"),
    "healthy million": DamageCase(2**20),
}


def collective(name: str, network: NetworkName, op: OperationName, healthy: bool) -> Simulation:
    case = DamageCase(CASES[name].gpus, domain=CASES[name].domain) if healthy else CASES[name]
    ranks = random_subset(case.gpus, 0.5) if case.scattered else None
    options: dict[str, Any] = {"ranks": ranks, "routing": case.routing}
    simulate = partial(rs.collective, op=op, size="1GiB", **options)
    if case.skewed:
        matrix = np.random.default_rng(0).lognormal(size=(case.gpus, case.gpus))
        simulate = partial(rs.all_to_all_v, matrix=matrix * 2**30 / matrix[0].sum())
    # With the software that ships, scattered ranks have no route unless a spine joins the rails.
    relay: RelayRule | None = "domain" if case.scattered and network == "rail-only" else None
    return lambda: simulate(
        cluster=case.damage(build_clos(network, case.domain, case.gpus, relay=relay))
    )


def step(network: NetworkName, healthy: bool) -> Simulation:
    """Prepares a step of GPT-1T on 32,768 GPUs. Spare domains replace any that lost a GPU."""
    plan = rs.Plan(tp=8, pp=64, dp=64, global_batch=4096)

    def simulate() -> rs.Step:
        cluster = build_clos(network, "dgx-h100", 36_864)
        if not healthy:
            cluster = dead_gpus(slow_nics(dead_cables(dead_nics(cluster))))
        return rs.train_step(cluster, "gpt-1t", plan, routing="spray" if healthy else "ecmp")

    return simulate


def measure(prepare: Callable[[], Simulation]) -> tuple[ResourceUse, float]:
    """Returns what a simulation and its notes use, and the simulated seconds."""
    simulate = prepare()
    simulated_times = []

    def run() -> None:
        result = simulate()
        _ = result.notes
        simulated_times.append(result.time)

    return resource_use(run), simulated_times[0]


def print_row(label: str, prepare: Callable[[bool], Simulation]) -> None:
    """Measures a case and its healthy twin. `prepare` takes whether the cluster is healthy."""
    healthy, healthy_time = in_a_fresh_process(partial(measure, partial(prepare, True)))
    (wall, cpu, peak), damaged_time = in_a_fresh_process(partial(measure, partial(prepare, False)))
    ratios = f"{cpu / healthy.cpu_seconds:8.1f}×{damaged_time / healthy_time:9.3f}×"
    print(f"{label:54}{wall:6.2f}{cpu:6.2f}{peak:6.2f}{ratios}", flush=True)


def against_simgrid(name: str, gpus: int = 128) -> None:
    """Plays a case on a fat tree small enough for SimGrid, which needs one path for each flow."""
    case = CASES[name]
    cluster = case.damage(build_clos("fat-tree", case.domain, gpus, radix=16)).ideal()
    ranks = random_subset(gpus, 0.5) if case.scattered else list(range(gpus))
    sigma = 1 if case.skewed else 0
    matrix = 1e6 * np.random.default_rng(0).lognormal(0, sigma, (len(ranks), len(ranks)))
    simulate = partial(
        rs.all_to_all_v, cluster, matrix, ranks=ranks, routing="ecmp", algorithm="direct"
    )
    with mock.patch.object(router_options, "EXACT_WORK", 0):
        began = time.process_time()
        ours = simulate()
        seconds = time.process_time() - began
    reference = simgrid.play(*single_paths(simulate(fold=False)), "Full")
    gap = ours.time / reference.finish.max() - 1
    times = f"{seconds:8.3f}{reference.cpu_seconds:9.1f}{reference.cpu_seconds / seconds:8.0f}×"
    print(f"{name:26}{times}{gap:+9.2%}")


def single_paths(result: rs.Result) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the links and the flows of an unfolded result, as SimGrid's driver takes them."""
    transfers = result.run.playback.transfers
    count = len(result.run.playback.kinds.values)
    flows = np.arange(count)
    # SimGrid has one route for each pair of hosts, so every flow gets a pair of its own.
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
    print(f"{'':54}  wall   CPU    GB  CPU and answer, relative to healthy")
    for network in get_args(NetworkName):
        for name in CASES:
            for op in OPS[:1] if CASES[name].skewed else OPS:
                if wanted in (label := f"{network:16}{name:26}{op}"):
                    print_row(label, partial(collective, name, network, op))
        if wanted in (label := f"{network:16}{'all faults, hashed':26}GPT-1T step"):
            print_row(label, partial(step, network))
    if wanted in "simgrid":
        if missing := simgrid.build():
            print(f"No comparison with SimGrid: {missing}.")
            sys.exit()
        print(f"\n{'128 GPUs, hashed':26}    ours  SimGrid    ratio      gap")
        # A detour around a weak NIC splits a flow over many paths, which SimGrid cannot play.
        for name in ("log-normal matrix", "1% of cables dead", "a random half", "hashed"):
            against_simgrid(name)
