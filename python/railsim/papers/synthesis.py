"""railsim's synthesized schedules beside those that TE-CCL's authors published."""

from collections.abc import Iterable

import polars as pl

from railsim._base.choices import AlgorithmName
from railsim._base.resources import data_table
from railsim.papers.synthesis_graphs import topology
from railsim.synthesis import synthesize
from railsim.synthesis.search import SMALLEST_CHUNK
from railsim.workloads import collective

GIGABYTE = 1e9
_QUICK_CHUNKS = {"all_gather": 8, "all_to_all": 1}
"""The chunks per shard with which the whole published table takes only seconds to synthesize."""


def teccl_times() -> pl.DataFrame:
    """Returns TE-CCL's and TACCL's times in seconds, by topology, operation and size."""
    return data_table("teccl_results.csv").select(
        "topology",
        "op",
        size=pl.col("size_bytes").cast(pl.Float64),
        teccl=pl.col("teccl_us") / 1e6,
        taccl=pl.col("taccl_us") / 1e6,
        teccl_solve_time="teccl_solve_s",
        teccl_gpus="teccl_gpus",
        source="source",
    )


def against_published(
    sizes: Iterable[float] | None = None, *, quick: bool = False, time_limit: float = 10
) -> pl.DataFrame:
    """Adds railsim's time, the lower bound and a baseline to the rows of `teccl_times`.

    The baseline is a ring for an all-gather, and the direct exchange for an all-to-all. The column
    `over_target` is railsim's time divided by TE-CCL's, or by the bound where that is higher.

    Args:
        sizes: The sizes to keep, in bytes. By default all are kept.
        quick: Whether to use only the greedy method, with a fixed number of chunks.
        time_limit: The seconds that each search may take.
    """
    table = teccl_times()
    if sizes is not None:
        table = table.filter(pl.col("size").is_in([float(size) for size in sizes]))
    clusters = {name: topology(name) for name in table["topology"].unique()}
    rows = []
    for name, op, size in table.select("topology", "op", "size").rows():
        cluster = clusters[name]
        max_chunks = max(int(size / cluster.n_gpus / SMALLEST_CHUNK), 1)
        synthesized = synthesize(
            cluster,
            op,
            size,
            method="greedy" if quick else "auto",
            chunks=min(_QUICK_CHUNKS[op], max_chunks) if quick else None,
            time_limit=time_limit,
        )
        algorithm: AlgorithmName = "ring" if op == "all_gather" else "direct"
        baseline = collective(cluster, op, size, algorithm=algorithm)
        rows.append(
            {
                "ours": synthesized.time,
                "bound": synthesized.lower_bound,
                "baseline": baseline.time,
                "link_bytes": _bytes_out_of_gpus(synthesized.links),
                "baseline_link_bytes": _bytes_out_of_gpus(baseline.links),
                "bytes_sent": synthesized.bytes_sent,
                "chunks": synthesized.chunks,
                "method": synthesized.method,
                "solve_time": synthesized.solve_time,
            }
        )
    target = pl.max_horizontal("teccl", "bound")
    return table.hstack(pl.DataFrame(rows)).with_columns(over_target=pl.col("ours") / target)


def _bytes_out_of_gpus(links: pl.DataFrame) -> float:
    """Sums the bytes that GPUs put on their links, including the bytes that they only forward."""
    return float(links.filter(pl.col("src").str.starts_with("gpu"))["bytes"].sum())
