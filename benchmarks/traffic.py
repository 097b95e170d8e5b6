"""Traffic with no symmetry to fold, on a two-tier fabric that hashes each pair onto a spine."""

import itertools
import random
from collections.abc import Sequence

import polars as pl

BANDWIDTH = 50e9
GPUS_PER_LEAF = 32
SEED = 1

LinksAndFlows = tuple[pl.DataFrame, pl.DataFrame]


def all_to_all(gpus: int, skew: float = 0.0) -> LinksAndFlows:
    """Sends 1 MB between every two GPUs, times a log-normal factor whose sigma is `skew`."""
    generator = random.Random(SEED)
    pairs = list(itertools.permutations(range(gpus), 2))
    sizes = [1e6 * generator.lognormvariate(0, skew) for _ in pairs]
    return _tables(gpus, pairs, sizes, [0.0] * len(pairs))


def arrivals(gpus: int, flows: int, load: float = 0.6) -> LinksAndFlows:
    """Makes a Poisson stream between random GPUs, with exponential sizes of mean 10 MB."""
    generator = random.Random(SEED)
    per_second = load * gpus * BANDWIDTH / 1e7
    gaps, pairs, sizes = zip(
        *(
            (
                generator.expovariate(per_second),
                generator.sample(range(gpus), 2),
                generator.expovariate(1e-7),
            )
            for _ in range(flows)
        ),
        strict=True,
    )
    return _tables(gpus, pairs, sizes, list(itertools.accumulate(gaps)))


def _tables(
    gpus: int, pairs: Sequence[Sequence[int]], sizes: Sequence[float], starts: Sequence[float]
) -> LinksAndFlows:
    """Routes the flows, and returns the table of links and the table of flows.

    Links are numbered in four runs: out of GPUs, into GPUs, up to spines and down from spines.
    """
    src = pl.col("src")
    dst = pl.col("dst")
    spine = pl.col("spine")
    src_leaf = src - src % GPUS_PER_LEAF
    dst_leaf = dst - dst % GPUS_PER_LEAF
    up = 2 * gpus + src_leaf + spine
    down = 3 * gpus + dst_leaf + spine
    flows = pl.DataFrame(
        {
            "src": [sender for sender, _ in pairs],
            "dst": [receiver for _, receiver in pairs],
            "spine": [random.Random(f"{SEED}/{a}/{b}").randrange(GPUS_PER_LEAF) for a, b in pairs],
            "size": [float(max(1, round(size))) for size in sizes],
            "start": starts,
        }
    ).with_columns(
        path=pl.when(src_leaf == dst_leaf)
        .then(pl.concat_list(src, gpus + dst))
        .otherwise(pl.concat_list(src, up, down, gpus + dst))
    )
    return pl.DataFrame({"bandwidth": [BANDWIDTH] * (4 * gpus)}), flows.drop("spine")
