"""`railsim compare`: sets several clusters side by side."""

from typing import Annotated

import polars as pl

from railsim._base.units import format_size, parse_size
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import Printer
from railsim.explore import compare as comparison
from railsim.workloads import Settings


@with_cluster_options
def compare(
    cluster_options: ClusterOptions,
    model: Annotated[
        str | None, options.variant(options.ModelOption, "It adds the best training step.")
    ] = None,
    global_batch: options.GlobalBatchOption = 4096,
    seq_len: options.SeqLenOption = None,
    size: options.SizeOption = "1GiB",
    prices: options.PricesOption = None,
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    tolerance: options.ToleranceOption = None,
    draws: options.SpannedDrawsOption = 3,
    report: options.ReportOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Compare the cost, power and speed of several networks.

    They are rail-only, rail-optimized and fat-tree, unless you repeat --cluster with your own.
    """
    from railsim.reports.comparison import FORMATS, write_comparison

    printer = Printer(as_json, as_csv)
    as_wired = cluster_options.as_wired()
    clusters = cluster_options.with_faults(as_wired, seed)
    trained_model = None if model is None else options.model_from(model, seq_len)
    is_hashed = any(map(Settings.checked(routing).is_hashed_on, as_wired))
    is_random = is_hashed or bool(cluster_options.faults)
    is_printed = not (printer.is_for_programs or report)
    seeds = options.seeds_to_run(seed, draws, is_random=is_random, is_printed=is_printed)
    notes: list[str] = []

    def compared_with(draw_seed: int) -> pl.DataFrame:
        table, notes_of_draw = comparison.compare_with_notes(
            clusters if draw_seed == seed else cluster_options.with_faults(as_wired, draw_seed),
            trained_model,
            global_batch=global_batch,
            size=size,
            prices=prices,
            routing=routing,
            seed=draw_seed,
            tolerance=tolerance,
        )
        notes.extend(notes_of_draw)
        return table

    table, *other_draws = map(compared_with, seeds)
    domain = clusters[0].domain
    if cluster_options.files:
        clauses = ["Your clusters"]
    else:
        clauses = [f"{cluster_options.gpus:,} GPUs in {domain.name} domains of {domain.size}"]
    clauses.append(f"collectives of {format_size(parse_size('size', size))}")
    if trained_model:
        clauses.append(f"{trained_model.name} at a batch of {global_batch:,}")
    if is_hashed:
        clauses.append("hashed routing")
    if cluster_options.faults:
        clauses.append(f"{cluster_options.faults:.1%} of the parts dead")
    if is_random:
        clauses.append(options.describe_seeds(seeds))
    title = "; ".join(clauses)
    written = [write_comparison(report, title, clusters, table, notes, prices)] if report else []
    printer.table(
        table if printer.is_for_programs else table.drop("notes"),
        title=title,
        formats=FORMATS,
        sideways=True,
        other_draws=other_draws,
    )
    printer.notes(notes, written=written)
