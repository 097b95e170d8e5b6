"""`railsim advise`: searches for the design that does the most work for a dollar."""

from pathlib import Path
from typing import Annotated, Any

import typer

from railsim import hardware
from railsim._base.choices import FlatNetworkName, JobPlacement, NetworkName, TrainingPrecision
from railsim._base.errors import InputError
from railsim._base.units import format_dollars, format_share, format_time, format_watts
from railsim.cli import options
from railsim.cli.options import choice, option, variant
from railsim.cli.output import ColumnFormats, Printer
from railsim.explore import advise as advisor
from railsim.explore.advise.space import ALL_NETWORKS
from railsim.formats.clusters import read_cluster
from railsim.hardware.catalogue import MAX_GPUS
from railsim.pricing import cost
from railsim.tenancy.jobs import check_jobs

_TRAINING = "Training"
_SERVING = "Serving"
_JOBS = "Shared jobs"
_LIMITS = "Limits"
_DESIGNS = "Designs to try (repeat an option for several values; by default, what is on sale)"
_PRICES = "Prices"
_FORMATS: ColumnFormats = {
    "dollars": format_dollars,
    "watts": format_watts,
    "time_to_train": format_time,
    "tokens_per_dollar": "{:,.0f}".format,
    "work_per_dollar": "{:.4f}".format,
    "efficiency": format_share,
    "behind": format_share,
    "within_error": lambda is_a_tie: "yes" if is_a_tie else "",
}


def _to_try(shared: object) -> Any:
    return variant(shared, panel=_DESIGNS)


def advise(
    context: typer.Context,
    model: Annotated[
        list[str] | None, variant(options.ModelOption, "Repeat it to train a mix.", panel=_TRAINING)
    ] = None,
    global_batch: Annotated[
        int | None,
        variant(options.GlobalBatchOption, "By default it is about 4,096.", panel=_TRAINING),
    ] = None,
    seq_len: Annotated[int | None, variant(options.SeqLenOption, panel=_TRAINING)] = None,
    precision: Annotated[
        TrainingPrecision | None,
        variant(
            options.TrainingPrecisionOption,
            "The default is fp8, on GPUs that have it.",
            panel=_TRAINING,
        ),
    ] = None,
    tokens: Annotated[float, option("The number of tokens to train on.", panel=_TRAINING)] = 1e12,
    serve: Annotated[
        str | None, option("A model to serve, named as for --model.", panel=_SERVING)
    ] = None,
    requests: Annotated[Path | None, option(options.REQUESTS_HELP, panel=_SERVING)] = None,
    ttft: Annotated[str, variant(options.TtftOption, panel=_SERVING)] = "2s",
    tpot: Annotated[str, variant(options.TpotOption, panel=_SERVING)] = "50ms",
    jobs: Annotated[Path | None, option(options.JOBS_HELP, panel=_JOBS)] = None,
    placement: Annotated[JobPlacement, variant(options.PlacementOption, panel=_JOBS)] = "packed",
    draws: Annotated[
        int, variant(options.DrawsOption, "Each plays the jobs in another order.", panel=_JOBS)
    ] = 3,
    share: Annotated[
        list[str] | None,
        option(
            "A share of the cluster's time, as in training=0.6. Repeat it for serving and jobs. "
            "By default the shares are equal."
        ),
    ] = None,
    top: options.TopOption = 10,
    prune: Annotated[bool, option("Whether to skip timing the designs that cannot win.")] = True,
    gpus: Annotated[int | None, variant(options.GpusOption, panel=_LIMITS)] = None,
    budget: Annotated[
        float | None, option("The most dollars for the GPUs and the network.", panel=_LIMITS)
    ] = None,
    power_cap: Annotated[
        float | None, option("The most watts for the GPUs and the network.", panel=_LIMITS)
    ] = None,
    network: Annotated[
        list[Any] | None,
        choice(options.NETWORK_HELP, NetworkName, FlatNetworkName, panel=_DESIGNS),
    ] = None,
    domain: Annotated[list[str] | None, _to_try(options.DomainOption)] = None,
    domain_size: Annotated[list[int] | None, _to_try(options.DomainSizeOption)] = None,
    nic_bandwidth: Annotated[list[str] | None, _to_try(options.NicBandwidthOption)] = None,
    radix: Annotated[list[int] | None, _to_try(options.RadixOption)] = None,
    oversubscription: Annotated[list[float] | None, _to_try(options.OversubscriptionOption)] = None,
    planes: Annotated[list[int] | None, _to_try(options.PlanesOption)] = None,
    pod: Annotated[list[int] | None, _to_try(options.PodOption)] = None,
    rails: Annotated[list[int] | None, _to_try(options.RailsOption)] = None,
    technology: Annotated[list[Any] | None, _to_try(options.TechnologyOption)] = None,
    files: Annotated[list[Path] | None, _to_try(options.ClusterFilesOption)] = None,
    queue_pairs: options.QueuePairsOption = None,
    relay: options.RelayOption = None,
    faults: options.FaultsOption = 0.0,
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    prices: Annotated[Path | None, variant(options.PricesOption, panel=_PRICES)] = None,
    gpu_dollars: Annotated[
        float | None, option("The price of a GPU, with its share of the server.", panel=_PRICES)
    ] = None,
    dollars_per_kwh: Annotated[float, option("The price of electricity.", panel=_PRICES)] = 0.10,
    years: Annotated[float, option("The years that the cluster will run.", panel=_PRICES)] = 4,
    report: options.ReportOption = None,
    cables: Annotated[
        Path | None, variant(options.CablesOption, "They are those of the best design.")
    ] = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Find the design that does the most for a dollar, and say why."""
    printer = Printer(as_json, as_csv)
    # The user's own clusters compete with railsim's designs only if there is a size to build.
    networks = network or (ALL_NETWORKS if files and (gpus or budget) else ())
    serving: dict[str, Any] | None = None
    if serve:
        serving = {"model": options.model_from(serve), "ttft": ttft, "tpot": tpot}
        if requests:
            serving["requests"] = requests
    else:
        options.refuse_given(context, ["requests", "ttft", "tpot"], "--{} needs --serve. Add it.")
    jobs_from_file = check_jobs(jobs, MAX_GPUS) if jobs else None
    designs = advisor.advise(
        [options.model_from(name, seq_len) for name in model] if model else None,
        serving=serving,
        jobs=jobs_from_file,
        shares=dict(map(_parse_share, share)) if share else None,
        draws=draws,
        precision=precision,
        placement=placement,
        gpus=gpus,
        budget=budget,
        power_cap=power_cap,
        global_batch=global_batch,
        tokens=tokens,
        networks=[*networks, *map(read_cluster, files or ())] or None,
        domains=_domains(domain or [], domain_size or []) or None,
        radixes=radix or None,
        nic_bandwidths=nic_bandwidth or None,
        oversubscriptions=oversubscription or None,
        planes=planes or None,
        pods=pod or None,
        rails=rails or None,
        technology=technology or None,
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
    written = []
    if report:
        written.append(designs.to_html(report))
    if cables:
        written.append(cost(designs.cluster(), prices=prices).cables_to_csv(cables))
    recommendation, *reasons = designs["why"][0].splitlines()
    printer.text(recommendation, "")
    if printer.is_for_programs:
        printer.table(designs if as_json else designs.drop("bill"))
    else:
        figures = [column for column in _FORMATS if column in designs]
        best = designs.head(top).select("design", "gpus", *figures)
        title = f"The best {best.height} of the {designs.height} designs that were timed"
        printer.table(best, title=title, formats=_FORMATS)
    printer.text(*reasons)
    notes_on_jobs = jobs_from_file.notes if jobs_from_file else ()
    unsaid = (note for note in notes_on_jobs if note not in designs["why"][0])
    printer.notes(unsaid, written=written)


def _domains(names: list[str], sizes: list[int]) -> list[str | hardware.Domain]:
    """Returns each `--domain` at each `--domain-size`."""
    if not sizes:
        return [*names]
    if not names:
        raise InputError("--domain-size needs --domain. Add it, as in --domain gb200-nvl72.")
    return [hardware.domain(name, size=size) for name in names for size in sizes]


def _parse_share(text: str) -> tuple[str, float]:
    kind, _, share = text.partition("=")
    try:
        return kind.strip(), float(share)
    except ValueError:
        raise InputError(f"--share {text} is not KIND=SHARE. Write training=0.6.") from None
