"""`railsim advise`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from railsim._base.units import format_dollars, format_share, format_time, format_watts
from railsim.cli import options
from railsim.cli.output import show
from railsim.explore import advise as advisor
from railsim.explore.advise import search
from railsim.fabric.topologies.design import NETWORKS
from railsim.formats.clusters import read_cluster
from railsim.hardware.technology import technology_of

_TRIED, _PRICES = "Designs to try (each may repeat)", "Prices"
_FORMATS: dict[str, Callable[[Any], str]] = {
    "dollars": format_dollars,
    "watts": format_watts,
    "time_to_train": format_time,
    "goodput": format_share,
    "tokens_per_dollar": "{:,.0f}".format,
    "work_per_dollar": "{:.4f}".format,
    "efficiency": format_share,
    "pareto": lambda on_front: "yes" * on_front,
}


def advise(
    model: Annotated[
        list[str] | None, typer.Option(help="A name or a config.json; repeat for a mix.")
    ] = None,
    jobs: Annotated[Path | None, typer.Option(help="Or many jobs, as CSV or from sacct.")] = None,
    placement: options.Placement = "packed",
    gpus: Annotated[int | None, typer.Option(help="How many GPUs.")] = None,
    budget: Annotated[float | None, typer.Option(help="Dollars for GPUs and network.")] = None,
    power_cap: Annotated[float | None, typer.Option(help="Watts for GPUs and network.")] = None,
    global_batch: options.GlobalBatch = 4096,
    seq_len: options.SeqLen = None,
    tokens: Annotated[float, typer.Option(help="How many to train on.")] = 1e12,
    top: Annotated[int, typer.Option(min=1, help="How many designs to print for people.")] = 10,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report here.")] = None,
    network: Annotated[list[str] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    domain: Annotated[list[str] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    radix: Annotated[list[int] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    nic_bandwidth: Annotated[list[str] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    oversubscription: Annotated[list[float] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    planes: Annotated[list[int] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    pod: Annotated[list[int] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    rails: Annotated[list[int] | None, typer.Option(rich_help_panel=_TRIED)] = None,
    cluster: Annotated[
        list[Path] | None, typer.Option(help="A file.", rich_help_panel=_TRIED)
    ] = None,
    technology: Annotated[
        list[str] | None, typer.Option(help=options.TECHNOLOGY, rich_help_panel=_TRIED)
    ] = None,
    queue_pairs: Annotated[int | None, typer.Option(help=options.QUEUE_PAIRS)] = None,
    relay: options.Relay = None,
    routing: options.Routing = None,
    faults: Annotated[float, typer.Option(help="The share of parts that are dead.")] = 0.0,
    seed: options.Seed = 0,
    prices: options.PricesFile = None,
    gpu_dollars: Annotated[
        float | None, typer.Option(help="With its share of the server.", rich_help_panel=_PRICES)
    ] = None,
    dollars_per_kwh: Annotated[float, typer.Option(rich_help_panel=_PRICES)] = 0.10,
    years: Annotated[float, typer.Option(help="The cluster's life.", rich_help_panel=_PRICES)] = 4,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Find the design that does the most for a dollar, and say why."""
    usual = network or (NETWORKS if gpus or budget or not cluster else ())
    designs = advisor.advise(
        [options.model_from(name, seq_len) for name in model] if model else None,
        jobs=jobs,
        placement=placement,
        gpus=gpus,
        budget=budget,
        power_cap=power_cap,
        global_batch=global_batch,
        tokens=tokens,
        networks=[*usual, *map(read_cluster, cluster or ())],
        domains=domain or search.DOMAINS,
        radixes=radix or search.RADIXES,
        nic_bandwidths=nic_bandwidth or search.NIC_BANDWIDTHS,
        oversubscriptions=oversubscription or search.OVERSUBSCRIPTIONS,
        planes=planes or None,
        pods=pod or None,
        rails=rails or None,
        technology=[technology_of(name).name for name in technology or ()] or None,
        queue_pairs=queue_pairs,
        relay=relay,
        routing=routing,
        faults=faults,
        seed=seed,
        prices=prices,
        gpu_dollars=gpu_dollars,
        dollars_per_kwh=dollars_per_kwh,
        years=years,
    )
    notes = [designs["why"][0]]
    if report:
        from railsim.reports.advice import write_advice

        notes.append(f"Wrote {write_advice(report, designs)}")
    for_people = designs.head(top).select("design", "gpus", *(c for c in _FORMATS if c in designs))
    table = designs if as_json else designs.drop("bill") if as_csv else for_people
    title = f"The first {for_people.height} of {designs.height} feasible designs"
    show(table, as_json=as_json, as_csv=as_csv, title=title, formats=_FORMATS, notes=notes)
