"""`railsim map`."""

from typing import Annotated

import polars as pl
import typer

from railsim.cli import options
from railsim.cli.output import show, span
from railsim.explore.rail_only_map import TIMES, rail_only_map
from railsim.hardware.technology import technology_of

_HEADINGS = {
    "saved_paper": "saves,\npaper",
    "saved_shop": "saves,\nshop",
    "dense_step": "dense\nstep",
    "moe_step": "MoE\nstep",
    "all_to_all": "all-\nto-all",
    "all_to_all_nic_down": "NIC\ndown",
}
_NOTE = """\
Saves: the share of the network's cost, at the paper's prices and at a shop's.
The rest is extra time with the software that ships: a step of Llama 3 70B and
of Qwen3-235B, and an all-to-all of 1 MiB a pair, also with one NIC down.
A row spans the sizes that need the same tiers. --csv lists those tried."""


def map_savings(
    domain: Annotated[
        list[str] | None, typer.Option(help="Catalogue entries; by default H100 and GB200.")
    ] = None,
    radix: Annotated[int, typer.Option(help="Ports a switch.")] = 64,
    technology: Annotated[str, typer.Option(help=options.TECHNOLOGY)] = "infiniband",
    queue_pairs: Annotated[int | None, typer.Option(help=options.QUEUE_PAIRS)] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Show at which sizes rail-only saves money, and what it costs in time."""
    chosen = technology_of(technology).name
    tables = [
        rail_only_map(name, radix=radix, technology=chosen, queue_pairs=queue_pairs)
        for name in domain or ["dgx-h100", "gb200-nvl72"]
    ]
    if as_json or as_csv:
        show(pl.concat(tables), as_json=as_json, as_csv=as_csv)
        return
    for table in tables:
        title = f"{table['domain'][0]}: rail-only against rail-optimized, on {radix}-port switches"
        show(_by_tiers(table), as_json=False, as_csv=False, title=title)
    typer.echo(_NOTE)


def _by_tiers(table: pl.DataFrame) -> pl.DataFrame:
    rows = []
    for _, alike in table.group_by("tiers", "tiers_with_spine", maintain_order=True):
        row = {"GPUs": span(alike["gpus"].to_list(), None, "–")}
        for name in ("saved_paper", "saved_shop"):
            row[_HEADINGS[name]] = span(alike[name].to_list(), "{:z.0%}".format)
        rows.append(row | {_HEADINGS[one]: format(alike[one].max(), "+z.0%") for one in TIMES})
    return pl.DataFrame(rows)
