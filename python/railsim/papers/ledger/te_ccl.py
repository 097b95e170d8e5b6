"""Recomputes TE-CCL's claims. Four sizes and fixed numbers of chunks keep this to seconds."""

import polars as pl

from railsim.papers import synthesis
from railsim.papers.ledger.results import PaperResults, RecomputedFigure
from railsim.papers.synthesis_graphs import torus
from railsim.synthesis import synthesize

_SIZES = (1e3, 1e6, 16e6, synthesis.GIGABYTE)
_TORUS_SIDES = (4, 8, 12)


def recompute_te_ccl() -> PaperResults:
    table = synthesis.against_published(_SIZES, quick=True)
    all_gathers = table.filter(op="all_gather")
    figures = {
        "beats-taccl": _worst(table, pl.col("ours") / pl.col("taccl")),
        "published-times": _worst(
            table, pl.col("over_target"), f"This covers {table.height} of TE-CCL's results."
        ),
        "fewer-bytes": _worst(all_gathers, pl.col("link_bytes") / pl.col("baseline_link_bytes")),
        "ndv2-all-to-all": _ndv2_all_to_all(table),
        "larger-topologies": RecomputedFigure(max(map(_gpus_solved, _TORUS_SIDES))),
    }
    return PaperResults(figures, {"schedules": table})


def _worst(table: pl.DataFrame, ratio: pl.Expr, remark: str = "") -> RecomputedFigure:
    return RecomputedFigure(table.select(ratio.max()).item(), remark=remark)


def _ndv2_all_to_all(table: pl.DataFrame) -> RecomputedFigure:
    case = table.filter(topology="ndv2x2", op="all_to_all", size=synthesis.GIGABYTE)
    row = case.row(0, named=True)
    remark = (
        f"TE-CCL's files treat GPU 0 as a switch, so only {row['teccl_gpus']} GPUs take part. "
        f"With all 16, no schedule can beat {row['bound'] * 1e3:.0f} ms."
    )
    return RecomputedFigure(row["ours"] / row["teccl"], remark=remark)


def _gpus_solved(side: int) -> int:
    """Returns the GPUs of a square torus if its all-gather comes within 10% of the bound, or 0."""
    cluster = torus(side, side)
    result = synthesize(cluster, "all_gather", synthesis.GIGABYTE, method="greedy", chunks=2)
    return cluster.n_gpus if result.time <= 1.1 * result.lower_bound else 0
