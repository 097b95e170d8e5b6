"""Sets railsim beside slowdowns measured on real hardware. Nothing is fitted to them.

python benchmarks/congestion.py

No source states its whole setting, so each cluster here is an assumption. Each figure is a time
divided by that of the same work on InfiniBand, or by that of the same work running alone. It is
printed as the median and the range over the seeds.
"""

from collections.abc import Callable

import numpy as np
import polars as pl
import railsim as rs
from railsim._base.choices import AlgorithmName, OperationName, TechnologyName
from railsim.fabric.topologies.graphs import graph_cluster

SEEDS = range(10)
Timer = Callable[[rs.Cluster, int], float]


def report(label: str, measured: str, figures: list[float]) -> None:
    low, middle, high = np.percentile(figures, [0, 50, 100])
    print(f"{label:58}{measured:22}{middle:6.2f} ({low:.2f} to {high:.2f})", flush=True)


def hashed_over_sprayed(cluster: rs.Cluster, time: Timer, pairs: int | None = None) -> list[float]:
    hashed = cluster.with_technology("roce", queue_pairs=pairs)
    sprayed_time = time(cluster, 0)
    return [time(hashed, seed) / sprayed_time for seed in SEEDS]


def calls(
    op: OperationName, size: str, algorithm: AlgorithmName = "ring", stride: int = 1
) -> Timer:
    """Makes a timer for concurrent collectives, one on each set of GPUs that lie `stride` apart."""

    def time(cluster: rs.Cluster, seed: int) -> float:
        workload = rs.Workload()
        for first in range(stride):
            workload.collective(
                op, size, ranks=range(first, cluster.n_gpus, stride), algorithm=algorithm
            )
        return rs.simulate(cluster, workload, seed=seed).time

    return time


def step(cluster: rs.Cluster, seed: int) -> float:
    plan = rs.Plan(tp=8, dp=56, global_batch=448, zero=1)
    return rs.train_step(cluster, "llama3-70b", plan, seed=seed).time


def hashing() -> None:
    ring = calls("all_reduce", "8GiB")
    meta = rs.fat_tree("dgx-h100", gpus=128, radix=32)
    for pairs, measured in ((None, "up to 1.5"), (4, "1.05 to 1.10"), (16, "1.05 to 1.10")):
        label = f"Meta: all-reduce, {pairs or 2} queue pairs"
        report(label, measured, hashed_over_sprayed(meta, ring, pairs))
    hpn = rs.rail_optimized("h800", gpus=448, radix=32)
    report("HPN: all-reduce", "up to 1.59", hashed_over_sprayed(hpn, ring))
    by_rail = calls("all_reduce", "8GiB", stride=8)
    report("HPN: an all-reduce a rail", "up to 2.58", hashed_over_sprayed(hpn, by_rail))
    report("HPN: training", "1.06 to 1.15", hashed_over_sprayed(hpn, step))
    exchange = calls("all_to_all", "1GiB", "direct")
    rails = rs.rail_optimized("dgx-h100", gpus=512)
    report("Spectrum-X: all-to-all", "1.15", hashed_over_sprayed(rails, exchange))
    for tp, measured in ((8, "1.27"), (4, "1.24"), (2, "1.96")):
        gathers = hashed_over_sprayed(hpn, calls("all_gather", "8GiB", stride=tp))
        report(f"DeepSeek: gathers at tp {tp}, on the cluster above", measured, gathers)
    tolly = rs.fat_tree("h20", gpus=64, radix=32)
    for size, measured in (("1GB", "1.11"), ("16GB", "1.23")):
        figures = hashed_over_sprayed(tolly, calls("all_reduce", size))
        report(f"Tolly: a ring of {size}", measured, figures)


def slowdown_beside(
    cluster: rs.Cluster, victim: rs.Workload, noise: rs.Workload, seed: int
) -> float:
    """Returns how many times longer the victim takes beside the noise than alone."""
    together = rs.simulate(cluster, [victim, noise], seed=seed, tolerance=0).ops
    return float(together["finish"][0]) / rs.simulate(cluster, victim, seed=seed).time


def incast(cluster: rs.Cluster, senders: int, seed: int) -> float:
    """Returns the slowdown of a send to GPU 1 that shares its leaf with an incast to GPU 0."""
    victim = rs.Workload()
    noise = rs.Workload()
    victim.send(31, 1, "1GB")
    for sender in range(senders):
        noise.send(16 + sender // 2 + 16 * (sender % 2), 0, "1GB")
    return slowdown_beside(cluster, victim, noise, seed)


def sharing() -> None:
    built = rs.fat_tree(rs.domain("dgx-h100", size=1), gpus=64, radix=20, oversubscription=4)
    links = built.links.filter(pl.col("kind") != "domain").drop("link", "kind")
    raw = graph_cluster("raw streams", links, "dgx-h100")
    by_technology: dict[TechnologyName, str] = {"roce": "4 to 13", "ultra_ethernet": "1"}
    for technology, measured in by_technology.items():
        cluster = raw.with_technology(technology, queue_pairs=1)
        figures = [incast(cluster, 7, seed) for seed in SEEDS]
        report(f"MRC: a flow beside a 7-to-1 incast, {technology}", measured, figures)
    for label, cluster, measured in (("raw", raw, "paused 10%"), ("NCCL's", built, "no pause")):
        figures = [incast(cluster.with_technology("roce"), 16, seed) for seed in SEEDS]
        report(f"Meta: a flow beside a 16-to-1 incast of {label} sends", measured, figures)
    by_technology = {"roce": "over 3.9", "infiniband": "about 1"}
    for technology, measured in by_technology.items():
        cluster = rs.rail_optimized("dgx-h100", gpus=512, technology=technology)
        figures = []
        for seed in SEEDS[:3]:
            servers = np.random.default_rng(seed).permutation(512 // 8)
            victim = rs.Workload()
            noise = rs.Workload()
            for workload, its_servers in ((victim, servers[:16]), (noise, servers[16:])):
                gpus = (8 * np.sort(its_servers)[:, None] + np.arange(8)).ravel()
                workload.collective("all_to_all", "1GiB", ranks=gpus)
            figures.append(slowdown_beside(cluster, victim, noise, seed))
        report(f"Spectrum-X: an all-to-all beside another, {technology}", measured, figures)


if __name__ == "__main__":
    print(f"{'':58}{'measured':22}  railsim")
    hashing()
    sharing()
