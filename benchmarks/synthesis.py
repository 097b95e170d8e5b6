"""Checks synthesis against TE-CCL's published times, on other graphs, and on its time limit.

python benchmarks/synthesis.py [published] [graphs] [limits]
"""

import sys
import time

import polars as pl
from railsim._base.choices import OperationName, SynthesisMethod
from railsim.fabric import Cluster
from railsim.papers import synthesis_graphs as graphs
from railsim.papers.synthesis import GIGABYTE, against_published
from railsim.synthesis import synthesize

MAX_OVER_TARGET = 1.02
MAX_GAP = 0.1
OPS: tuple[OperationName, ...] = ("all_gather", "all_to_all", "broadcast")


def published() -> bool:
    table = against_published()
    print(table.select("topology", "op", "size", "teccl", "bound", "ours", "chunks", "solve_time"))
    worst, slowest = table.select(pl.max("over_target"), pl.max("solve_time")).row(0)
    ahead = table.filter(pl.col("ours") < pl.col("teccl")).height
    print(
        f"ahead on {ahead} of {table.height}; at worst {worst:.4f} of the target, {slowest:.1f} s"
    )
    return bool(worst <= MAX_OVER_TARGET)


def other_graphs() -> bool:
    gaps = []
    for cluster in (
        graphs.torus(16, 16),
        graphs.torus(8, 8, one_way=True),
        graphs.torus(*[2] * 6),
        graphs.torus(32),
        graphs.dragonfly(5, 4, 2, global_bandwidth=25e9),
        graphs.switch_tree(4, 8, spines=2, uplink=20e9),
        graphs.random_graph(64, 200, seed=2),
    ):
        for op in OPS:
            found = synthesize(cluster, op, GIGABYTE, method="greedy")
            gaps.append(found.gap)
            print(f"{cluster.name:<28}{op:<12}{found.gap:7.2%}{found.solve_time:6.1f} s")
    return max(gaps) <= MAX_GAP


def limits() -> bool:
    """Checks that searches which would take longer still end within their time limit."""
    shares = []
    cases: list[tuple[SynthesisMethod, OperationName, Cluster]] = [
        ("auto", "all_gather", graphs.dragonfly(9, 4, 2, global_bandwidth=25e9)),
        ("greedy", "broadcast", graphs.torus(16, 16)),
        ("milp", "all_gather", graphs.topology("ndv2x4")),
        ("astar", "all_gather", graphs.torus(8, 8)),
        ("lp", "all_to_all", graphs.torus(8, 8)),
    ]
    for method, op, cluster in cases:
        began = time.monotonic()
        synthesize(cluster, op, GIGABYTE, method=method, time_limit=2)
        shares.append((time.monotonic() - began) / 2)
        print(f"{method:<8}{shares[-1]:5.0%} of the limit")
    return max(shares) <= 1


if __name__ == "__main__":
    parts = {"published": published, "graphs": other_graphs, "limits": limits}
    with pl.Config(tbl_rows=-1):
        met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
