"""What a skewed all-to-all costs, alone and beside other traffic, against an even one.

python benchmarks/crowded.py [--full]
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import railsim as rs
from railsim._base.choices import RoutingName
from timing import in_a_fresh_process, peak_bytes

SIZE = 2**30


class Case(NamedTuple):
    gpus: int
    has_company: bool
    routing: RoutingName = "spray"


def measured(case: Case, is_skewed: bool) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and the process's peak gigabytes, building the cluster included."""
    gpus, workload = case.gpus, rs.Workload()
    matrix = np.random.default_rng(0).lognormal(size=(gpus, gpus))
    matrix *= SIZE / matrix[0].sum()
    wall, cpu = time.perf_counter(), time.process_time()
    workload.collective("all_to_all", matrix if is_skewed else SIZE, ranks=range(gpus))
    if case.has_company:
        workload.send(0, gpus - 8, "1MB")
        workload.send(9, gpus // 2 + 1, "100MB", start="1ms")
        workload.collective("all_reduce", "16MB", ranks=range(0, gpus, 4))
    assert (
        rs.simulate(rs.rail_optimized("dgx-h100", gpus=gpus), workload, routing=case.routing).time
        > 0
    )
    return time.perf_counter() - wall, time.process_time() - cpu, peak_bytes() / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="also on 4,096 GPUs, and hashed")
    cases = [Case(1024, False), Case(1024, True)]
    if parser.parse_args().full:
        cases += [Case(4096, False), Case(4096, True)]
        cases += [Case(1024, True, "ecmp"), Case(4096, True, "ecmp")]
    print(f"{'':32}   CPU  wall / CPU    GB  CPU over an even one alone")
    for case in cases:
        _, even, _ = in_a_fresh_process(partial(measured, Case(case.gpus, False), False))
        wall, cpu, peak = in_a_fresh_process(partial(measured, case, True))
        label = (
            f"{case.gpus:,} GPUs, {case.routing}, {'in company' if case.has_company else 'alone'}"
        )
        print(f"{label:32}{cpu:6.1f}{wall / cpu:12.2f}{peak:6.2f}{cpu / even:10.0f}×", flush=True)
