"""`railsim compare`."""

from pathlib import Path
from typing import Annotated

import typer

from railsim._base.units import format_size, parse_size
from railsim.cli import options
from railsim.cli.output import show
from railsim.explore import compare as comparison
from railsim.workloads import Settings


@options.with_cluster_options
def compare(
    given: options.ClusterOptions,
    model: Annotated[
        str | None, typer.Option(help="Train this too: a catalogue name or a config.json.")
    ] = None,
    global_batch: options.GlobalBatch = 4096,
    seq_len: options.SeqLen = None,
    size: Annotated[str, typer.Option(help="Of the collectives.")] = "1GiB",
    prices: options.PricesFile = None,
    routing: options.Routing = None,
    seed: options.Seed = 0,
    draws: options.Draws = 3,
    tolerance: options.Tolerance = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report here.")] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Set rail-only, rail-optimized and fat-tree side by side, or your own clusters."""
    from railsim.reports.comparison import FORMATS, write_comparison

    built = given.built()
    clusters = given.drawn(built, seed)
    shape = None if model is None else options.model_from(model, seq_len)
    is_hashed = any(map(Settings.checked(routing).is_hashed_on, built))
    seeds, drawn = options.seeds_shown(
        seed,
        draws,
        is_drawn=is_hashed or bool(given.faults),
        is_printed=not (as_json or as_csv or report),
    )
    table, *others = (
        comparison.compare(
            clusters if one == seed else given.drawn(built, one),
            shape,
            global_batch=global_batch,
            size=size,
            prices=prices,
            routing=routing,
            seed=one,
            tolerance=tolerance,
        )
        for one in seeds
    )
    unit = clusters[0].domain
    title = (
        "Your clusters"
        if given.files
        else f"{given.gpus:,} GPUs in {unit.name} domains of {unit.size}"
    )
    title += f"; collectives of {format_size(parse_size('size', size))}"
    title += f"; {shape.name} at a batch of {global_batch:,}" if shape else ""
    title += "; hashed routing" * is_hashed
    title += f"; {given.faults:.1%} of the parts dead" * bool(given.faults) + drawn
    notes = [*dict.fromkeys(note for one in (table, *others) for note in one["notes"] if note)]
    if report:
        notes.append(f"Wrote {write_comparison(report, title, clusters, table, prices)}")
    show(
        table if as_json or as_csv else table.drop("notes"),
        as_json=as_json,
        as_csv=as_csv,
        title=title,
        formats=FORMATS,
        sideways=True,
        notes=notes,
        other_draws=others,
    )
