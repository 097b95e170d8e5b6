"""The report of `railsim compare`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from railsim._base.files import FilePath
from railsim._base.notes import merge_notes
from railsim._base.units import format_dollars, format_share, format_time, format_watts
from railsim.fabric import Cluster
from railsim.pricing import PricesLike, cost

FORMATS: dict[str, Callable[[Any], str]] = {
    "dollars": format_dollars,
    "watts": format_watts,
    "headroom": "{:,} GPUs".format,
    **dict.fromkeys(["all_reduce", "all_to_all", "step_time"], format_time),
    **dict.fromkeys(["mfu", "goodput"], format_share),
}


def write_comparison(
    path: FilePath,
    title: str,
    clusters: Sequence[Cluster],
    table: pl.DataFrame,
    notes: Sequence[str],
    prices: PricesLike,
) -> Path:
    """Writes the report on some clusters. `table` is what `compare` returned for them."""
    # Altair takes a second or more to import, and a table in a terminal needs only `FORMATS`.
    from railsim.charts.comparison import comparison_chart
    from railsim.charts.topology import topology
    from railsim.reports.blocks import Heading, ReportBlock, ReportTable
    from railsim.reports.page import write_page

    blocks: list[ReportBlock] = [
        comparison_chart(table, "Side by side"),
        ReportTable(table.drop("notes"), FORMATS),
        "Cost and power are those of the network alone. Headroom is how many more GPUs fit before "
        "the network needs another tier of switches.",
        *merge_notes(notes),
    ]
    for cluster in clusters:
        blocks += [Heading(cluster.name), topology(cluster), cost(cluster, prices=prices).table]
    return write_page(path, title, blocks)
