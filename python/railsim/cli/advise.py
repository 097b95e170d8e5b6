"""`railsim advise`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from railsim._base.errors import InputError
from railsim._base.units import format_dollars, format_share, format_time, format_watts
from railsim.cli import options
from railsim.cli.output import show
from railsim.explore import advise as advisor
from railsim.explore.advise.space import ALL_NETWORKS
from railsim.formats.clusters import read_cluster
from railsim.hardware.catalogue import MAX_GPUS
from railsim.pricing import cost
from railsim.tenancy.jobs import check_jobs

_TRIED, _PRICES = "Designs to try (each may repeat; unset, what can be bought)", "Prices"
_SERVING = "Serving, with --serve"
_FORMATS: dict[str, Callable[[Any], str]] = {
    "dollars": format_dollars,
    "watts": format_watts,
    "time_to_train": format_time,
    "tokens_per_dollar": "{:,.0f}".format,
    "work_per_dollar": "{:.4f}".format,
    "efficiency": format_share,
    "behind": format_share,
    "within_error": lambda is_a_tie: "yes" * is_a_tie,
}


def advise(
    context: typer.Context,
    model: Annotated[
        list[str] | None, typer.Option(help="To train: a name or a config.json; repeat for a mix.")
    ] = None,
    serve: Annotated[str | None, typer.Option(help="A model to serve.")] = None,
    jobs: Annotated[Path | None, typer.Option(help="Many jobs, as CSV or from sacct.")] = None,
    share: Annotated[
        list[str] | None,
        typer.Option(help="Of the time, as in training=0.6; repeat for serving and jobs."),
    ] = None,
    requests: Annotated[
        Path | None, typer.Option(help="A CSV file or a trace.", rich_help_panel=_SERVING)
    ] = None,
    ttft: Annotated[
        str, typer.Option(help="The limit on the time to a first token.", rich_help_panel=_SERVING)
    ] = "2s",
    tpot: Annotated[
        str, typer.Option(help="The limit on the time per token.", rich_help_panel=_SERVING)
    ] = "50ms",
    draws: Annotated[int, typer.Option(help="How often the jobs are played.")] = 3,
    placement: options.Placement = "packed",
    gpus: Annotated[int | None, typer.Option(help="How many GPUs.")] = None,
    budget: Annotated[float | None, typer.Option(help="Dollars for GPUs and network.")] = None,
    power_cap: Annotated[float | None, typer.Option(help="Watts for GPUs and network.")] = None,
    global_batch: Annotated[
        int | None,
        typer.Option("--global-batch", "--batch", help="Sequences a step. Unset, about 4,096."),
    ] = None,
    precision: Annotated[str | None, typer.Option(help="bf16, fp8 or fp4. Unset, FP8.")] = None,
    seq_len: options.SeqLen = None,
    tokens: Annotated[float, typer.Option(help="How many to train on.")] = 1e12,
    top: Annotated[int, typer.Option(min=1, help="How many designs to print for people.")] = 10,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report here.")] = None,
    cables: Annotated[
        Path | None, typer.Option(help="Also write the first design's cables here, as CSV.")
    ] = None,
    prune: Annotated[bool, typer.Option(help="Leave untimed the designs that cannot win.")] = True,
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
    usual = network or (ALL_NETWORKS if cluster and (gpus or budget) else ())
    serving: dict[str, Any] | None = None
    if serve:
        serving = {"model": options.model_from(serve), "ttft": ttft, "tpot": tpot}
        serving |= {"requests": requests} if requests else {}
    else:
        options.refuse_given(context, ["requests", "ttft", "tpot"], "--{} needs --serve. Add it.")
    from_file = check_jobs(jobs, MAX_GPUS) if jobs else None
    designs = advisor.advise(
        [options.model_from(name, seq_len) for name in model] if model else None,
        serving=serving,
        jobs=from_file,
        shares=dict(map(_share_from, share)) if share else None,
        draws=draws,
        precision=precision,  # type: ignore[arg-type]
        placement=placement,
        gpus=gpus,
        budget=budget,
        power_cap=power_cap,
        global_batch=global_batch,
        tokens=tokens,
        networks=[*usual, *map(read_cluster, cluster or ())] or None,
        domains=domain or None,
        radixes=radix or None,
        nic_bandwidths=nic_bandwidth or None,
        oversubscriptions=oversubscription or None,
        planes=planes or None,
        pods=pod or None,
        rails=rails or None,
        technology=technology or None,  # type: ignore[arg-type]
        queue_pairs=queue_pairs,
        relay=relay,
        routing=routing,
        faults=faults,
        seed=seed,
        prices=prices,
        gpu_dollars=gpu_dollars,
        dollars_per_kwh=dollars_per_kwh,
        years=years,
        prune=prune,
    )
    notes = [designs["why"][0], *(from_file.notes if from_file else ())]
    if report:
        notes.append(f"Wrote {designs.to_html(report)}")
    if cables:
        notes.append(f"Wrote {cost(designs.cluster(), prices=prices).cables_to_csv(cables)}")
    for_people = designs.head(top).select("design", "gpus", *(c for c in _FORMATS if c in designs))
    table = designs if as_json else designs.drop("bill") if as_csv else for_people
    title = f"The first {for_people.height} of {designs.height} designs that were timed"
    show(table, as_json=as_json, as_csv=as_csv, title=title, formats=_FORMATS, notes=notes)


def _share_from(text: str) -> tuple[str, float]:
    kind, _, share = text.partition("=")
    try:
        return kind.strip(), float(share)
    except ValueError:
        raise InputError(f"--share {text} will not do. Write it as in training=0.6.") from None
