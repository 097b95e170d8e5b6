"""How long 100,000 ops take to add in a Python loop, and to play.

python benchmarks/workloads.py
"""

import time
from collections.abc import Callable

import numpy as np
import railsim as rs

OPS = 100_000
GPUS = 1024
OpAdder = Callable[[rs.Workload, int], int]


def mixture(workload: rs.Workload, number: int) -> int:
    after = number - 1 if number else None
    first = 8 * (number % 64)
    if number % 3 == 0:
        return workload.compute(range(first, first + 16), "3ms", after=after)
    if number % 3 == 1:
        return workload.collective(
            "all_reduce", "1MiB", ranks=range(first, first + 16), after=after
        )
    return workload.send(first, first + 8, "1MiB", after=after)


def random_sends() -> OpAdder:
    """Makes sends with random pairs and sizes, of which 64 are under way at a time."""
    random = np.random.default_rng(0)
    src, offset = random.integers(1, GPUS, (2, OPS)).tolist()
    sizes = random.lognormal(14, 1, OPS).tolist()

    def add(workload: rs.Workload, number: int) -> int:
        after = number - 64 if number >= 64 else None
        return workload.send(
            src[number], (src[number] + offset[number]) % GPUS, sizes[number], after=after
        )

    return add


def main() -> None:
    cluster = rs.rail_only("dgx-h100", gpus=GPUS)
    print(f"{OPS:,} ops on {GPUS:,} GPUs, CPU seconds: adding, playing, and their ratio")
    for name, add in {"a chain of all kinds": mixture, "random sends": random_sends()}.items():
        start = time.process_time()
        workload = rs.Workload()
        for number in range(OPS):
            add(workload, number)
        added = time.process_time()
        rs.simulate(cluster, workload)
        adding = added - start
        playing = time.process_time() - added
        print(f"{name:24} {adding:5.2f} {playing:5.2f} {adding / playing:5.1f}")


if __name__ == "__main__":
    main()
