"""`railsim map`: the sizes at which rail-only saves money, and what it costs in time."""

from typing import Annotated

import polars as pl

from railsim import hardware
from railsim._base.choices import TechnologyName
from railsim.cli import options
from railsim.cli.output import Printer, span
from railsim.explore.rail_only_map import EXTRA_TIME_COLUMNS, rail_only_map

_DEFAULT_DOMAINS = ("dgx-h100", "gb200-nvl72")
_HEADINGS = {
    "saved_paper": "saves,\npaper",
    "saved_shop": "saves,\nshop",
    "dense_step": "dense\nstep",
    "moe_step": "MoE\nstep",
    "all_to_all": "all-\nto-all",
    "all_to_all_nic_down": "NIC\ndown",
}
_LEGEND = """\
"Saves" is the share of the network's cost, at the paper's prices and a shop's.
The other columns are rail-only's extra time with the software that ships: for
a step of Llama 3 70B (dense) and of Qwen3-235B (MoE), and for an all-to-all of
1 MiB a pair, healthy and with one NIC down. A row spans the sizes that need
the same tiers of switches. --csv lists each size that was tried."""


def map_savings(
    domain: Annotated[
        list[str] | None,
        options.variant(
            options.DomainOption,
            f"Repeat it for several. The defaults are {' and '.join(_DEFAULT_DOMAINS)}.",
        ),
    ] = None,
    gpus: Annotated[
        list[int] | None,
        options.variant(options.GpusOption, "Repeat it for several. By default many are tried."),
    ] = None,
    domain_size: options.DomainSizeOption = None,
    nic_bandwidth: options.NicBandwidthOption = None,
    radix: options.RadixOption = 64,
    technology: Annotated[TechnologyName, options.variant(options.TechnologyOption)] = "infiniband",
    queue_pairs: options.QueuePairsOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Show at which sizes rail-only saves money, and what it costs in time."""
    printer = Printer(as_json, as_csv)
    tables = [
        rail_only_map(
            hardware.domain(name, size=domain_size, nic_bandwidth=nic_bandwidth),
            gpus=gpus or None,
            radix=radix,
            technology=technology,
            queue_pairs=queue_pairs,
        )
        for name in domain or _DEFAULT_DOMAINS
    ]
    if printer.is_for_programs:
        printer.table(pl.concat(tables))
        return
    for table in tables:
        title = f"{table['domain'][0]}: rail-only against rail-optimized, on {radix}-port switches"
        printer.table(_by_tiers(table), title=title)
    printer.text(_LEGEND)


def _by_tiers(table: pl.DataFrame) -> pl.DataFrame:
    """Merges the sizes that need the same tiers into one row, which shows their worst times."""
    rows = []
    for _, sizes in table.group_by("tiers", "tiers_with_spine", maintain_order=True):
        row = {"GPUs": span(sizes["gpus"].to_list(), None, "–")}
        for column in ("saved_paper", "saved_shop"):
            row[_HEADINGS[column]] = span(sizes[column].to_list(), "{:z.0%}".format)
        for column in EXTRA_TIME_COLUMNS:
            row[_HEADINGS[column]] = format(sizes[column].max(), "+z.0%")
        rows.append(row)
    return pl.DataFrame(rows)
