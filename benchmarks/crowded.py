"""How long a skewed all-to-all takes to simulate, alone and beside other traffic.

python benchmarks/crowded.py [--full]
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
import railsim as rs
from railsim._base.choices import RoutingName
from timing import ResourceUse, in_a_fresh_process, resource_use

SIZE = 2**30


class CrowdedCase(NamedTuple):
    gpus: int
    has_other_traffic: bool
    routing: RoutingName = "spray"


def measure(case: CrowdedCase, is_skewed: bool) -> ResourceUse:
    """Measures building the cluster and playing the case's traffic on it."""
    gpus = case.gpus
    matrix = np.random.default_rng(0).lognormal(size=(gpus, gpus))
    matrix *= SIZE / matrix[0].sum()

    def play() -> None:
        workload = rs.Workload()
        workload.collective("all_to_all", matrix if is_skewed else SIZE, ranks=range(gpus))
        if case.has_other_traffic:
            workload.send(0, gpus - 8, "1MB")
            workload.send(9, gpus // 2 + 1, "100MB", start="1ms")
            workload.collective("all_reduce", "16MB", ranks=range(0, gpus, 4))
        cluster = rs.rail_optimized("dgx-h100", gpus=gpus)
        assert rs.simulate(cluster, workload, routing=case.routing).time > 0

    return resource_use(play)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="also on 4,096 GPUs, and hashed")
    cases = [CrowdedCase(1024, has_other_traffic=False), CrowdedCase(1024, has_other_traffic=True)]
    if parser.parse_args().full:
        cases += [
            CrowdedCase(4096, has_other_traffic=False),
            CrowdedCase(4096, has_other_traffic=True),
            CrowdedCase(1024, has_other_traffic=True, routing="ecmp"),
            CrowdedCase(4096, has_other_traffic=True, routing="ecmp"),
        ]
    print(f"{'':32}   CPU  wall / CPU    GB  CPU relative to an even all-to-all alone")
    for case in cases:
        alone = CrowdedCase(case.gpus, has_other_traffic=False)
        even = in_a_fresh_process(partial(measure, alone, is_skewed=False))
        wall, cpu, peak = in_a_fresh_process(partial(measure, case, is_skewed=True))
        company = "in company" if case.has_other_traffic else "alone"
        label = f"{case.gpus:,} GPUs, {case.routing}, {company}"
        ratio = cpu / even.cpu_seconds
        print(f"{label:32}{cpu:6.1f}{wall / cpu:12.2f}{peak:6.2f}{ratio:10.0f}×", flush=True)
