"""How the time and memory to build a cluster and play a collective grow with its size.

python benchmarks/scale.py [--full]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import get_args

import railsim as rs
from railsim._base.choices import NetworkName, OperationName
from railsim.fabric.topologies.builders import build_clos
from timing import ResourceUse, in_a_fresh_process, resource_use

GPUS = 65_536
REPEATS = 3


def one_collective(network: NetworkName, gpus: int, op: OperationName) -> ResourceUse:
    """Builds a cluster and plays a collective. Returns the best time, and the highest peak."""

    def play() -> None:
        assert rs.collective(build_clos(network, "dgx-h100", gpus), op, "1GiB").lower_bound > 0

    runs = [resource_use(play) for _ in range(REPEATS)]
    fastest = min(runs, key=lambda run: run.wall_seconds)
    return fastest._replace(peak_gigabytes=runs[-1].peak_gigabytes)


def scaling(networks: tuple[NetworkName, ...], ops: tuple[OperationName, ...]) -> None:
    print(f"{'network':16}{'operation':16}{GPUS:>10,} GPUs{'':6}ten times as many")
    for network in networks:
        for op in ops:
            small, large = (
                in_a_fresh_process(partial(one_collective, network, gpus, op))
                for gpus in (GPUS, 10 * GPUS)
            )
            print(
                f"{network:16}{op:16}{small.wall_seconds:5.2f} s {small.peak_gigabytes:5.2f} GB"
                f"      ×{large.wall_seconds / small.wall_seconds:4.1f} time"
                f"  ×{large.peak_gigabytes / small.peak_gigabytes:4.1f} memory"
            )


def faults() -> None:
    cluster = rs.rail_optimized("dgx-h100", gpus=32_768)
    plan = rs.Plan(tp=8, pp=64, dp=64, global_batch=4096)
    questions: dict[str, Callable[[], object]] = {
        "all-reduce, one GPU down": lambda: rs.collective(
            cluster.fail(gpus=[3]), "all_reduce", 1e9
        ),
        "all-to-all, one NIC down": lambda: rs.collective(
            cluster.fail(nics=[3]), "all_to_all", 1e9
        ),
        "all-to-all, one core down": lambda: rs.collective(
            cluster.fail(switches=[2559]), "all_to_all", 1e9
        ),
        "step, one leaf down": lambda: rs.train_step(cluster.fail(switches=[0]), "gpt-1t", plan),
        "goodput, 200 trials of 30 days": lambda: rs.goodput(cluster, "gpt-1t", plan),
    }
    print("\nOn 32,768 GPUs")
    for question, ask in questions.items():
        start = time.perf_counter()
        ask()
        print(f"{question:32}{time.perf_counter() - start:5.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="every network and operation")
    if parser.parse_args().full:
        scaling(get_args(NetworkName), get_args(OperationName))
    else:
        scaling(("rail-only",), ("all_reduce", "all_to_all"))
    faults()
