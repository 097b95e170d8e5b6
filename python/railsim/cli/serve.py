"""`railsim serve`: searches for the best deployments of a model, or times one deployment."""

from pathlib import Path
from typing import Annotated, Any

import polars as pl
import typer

from railsim import serving
from railsim._base.choices import CachePrecision, EngineName, ServingDispatch, WeightPrecision
from railsim._base.files import write_atomically
from railsim._base.sheets import csv_text
from railsim._base.units import format_time
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.options import choice, option, variant
from railsim.cli.output import ColumnFormats, Printer
from railsim.fabric import Cluster
from railsim.serving import Deployment

_RANDOM = "Random requests, if there is no file"
_SEARCH = "Search, without --tp"
_ONE = "One deployment, with --tp"
_ENGINE = "Serving engine"
_FORMATS: ColumnFormats = {
    **dict.fromkeys(["tokens_per_second", "tokens_per_gpu"], "{:,.0f}".format),
    **dict.fromkeys(["ttft", "tpot"], format_time),
    "dollars_per_million_tokens": "${:,.3f}".format,
    "rate": "{:,.1f}/s".format,
}
_FOR_RANDOM_REQUESTS = ["count", "input_tokens", "output_tokens", "rate"]
_FOR_A_SEARCH = ["ttft", "tpot", "top"]
_FOR_A_PREFILL_POOL = ["prefill_attention_dp", "prefill_replicas"]
_FOR_ONE_DEPLOYMENT = [
    "ep",
    "attention_dp",
    "replicas",
    "prefill_tp",
    *_FOR_A_PREFILL_POOL,
    "concurrency",
    "output",
    "rate",
]


@with_cluster_options
def serve(
    cluster_options: ClusterOptions,
    context: typer.Context,
    model: Annotated[str, variant(options.ModelOption)],
    requests: Annotated[Path | None, typer.Argument(help=options.REQUESTS_HELP)] = None,
    count: Annotated[int, option("The number of requests.", panel=_RANDOM)] = 2000,
    input_tokens: Annotated[int, option("The mean tokens in a prompt.", panel=_RANDOM)] = 1024,
    output_tokens: Annotated[int, option("The mean tokens in an answer.", panel=_RANDOM)] = 512,
    rate: Annotated[
        float | None, option("Requests per second. By default all arrive at once.", panel=_RANDOM)
    ] = None,
    ttft: Annotated[str, variant(options.TtftOption, panel=_SEARCH)] = "2s",
    tpot: Annotated[str, variant(options.TpotOption, panel=_SEARCH)] = "50ms",
    top: Annotated[int, variant(options.TopOption, panel=_SEARCH)] = 5,
    tp: Annotated[
        int | None, variant(options.TpOption, "It is the GPUs of one replica.", panel=_ONE)
    ] = None,
    ep: Annotated[int | None, variant(options.EpOption, panel=_ONE)] = None,
    attention_dp: Annotated[
        bool, option("Give each GPU of a replica its own requests.", "--attention-dp", panel=_ONE)
    ] = False,
    replicas: Annotated[int, option("The number of copies of the model.", panel=_ONE)] = 1,
    prefill_tp: Annotated[
        int | None, option("Add a separate prefill pool, with this as its --tp.", panel=_ONE)
    ] = None,
    prefill_attention_dp: Annotated[
        bool,
        option("Use --attention-dp in the prefill pool.", "--prefill-attention-dp", panel=_ONE),
    ] = False,
    prefill_replicas: Annotated[
        int, option("The number of copies of the model in the prefill pool.", panel=_ONE)
    ] = 1,
    concurrency: Annotated[
        int | None,
        option("The number of clients, each of which waits for its last answer.", panel=_ONE),
    ] = None,
    output: Annotated[Path | None, variant(options.RowsFileOption, panel=_ONE)] = None,
    precision: Annotated[
        WeightPrecision, choice("The number format of the weights.", WeightPrecision, panel=_ENGINE)
    ] = "fp8",
    kv_precision: Annotated[
        CachePrecision | None,
        choice("The number format of the KV cache.", CachePrecision, panel=_ENGINE),
    ] = None,
    software: Annotated[
        EngineName, choice("The serving engine.", EngineName, panel=_ENGINE)
    ] = "sglang",
    dispatch: Annotated[
        ServingDispatch | None,
        choice("How tokens reach their experts.", ServingDispatch, panel=_ENGINE),
    ] = None,
    skew: Annotated[float, variant(options.SkewOption, panel=_ENGINE)] = 0.0,
    speculation: Annotated[
        float, option("The drafted tokens that are accepted in each step.", panel=_ENGINE)
    ] = 0.0,
    prefix_hits: Annotated[
        float, option("The share of each prompt that is already cached.", panel=_ENGINE)
    ] = 0.0,
    gpu_hour_dollars: Annotated[
        float | None, option("The price of a GPU for an hour, in place of the cost of owning it.")
    ] = None,
    prices: options.PricesOption = None,
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Find the best ways to serve a model on a cluster, or time one deployment.

    The network is rail-optimized unless --network or --cluster names another.
    """
    printer = Printer(as_json, as_csv)
    _refuse_unused_options(context, has_file=bool(requests), is_search=tp is None)
    served_model = options.model_from(model)
    traffic = requests or serving.request_mix(
        count=count, input_tokens=input_tokens, output_tokens=output_tokens, rate=rate, seed=seed
    )
    engine: dict[str, Any] = {
        "precision": precision,
        "kv_precision": kv_precision,
        "software": software,
        "dispatch": dispatch,
    }
    conditions: dict[str, Any] = {
        "skew": skew,
        "speculation": speculation,
        "prefix_hits": prefix_hits,
        "gpu_hour_dollars": gpu_hour_dollars,
        "prices": prices,
        "routing": routing,
        "seed": seed,
    }

    def title_on(cluster: Cluster, outcome: str) -> str:
        return f"{served_model.name} on {cluster.n_gpus:,} GPUs of {cluster.name}, {outcome}"

    if tp is None:
        cluster = cluster_options.cluster(seed, default_network="rail-optimized")
        found = serving.best_deployments(
            cluster, served_model, traffic, ttft=ttft, tpot=tpot, **engine, **conditions
        )
        best = found.unique("deployment", keep="first", maintain_order=True).head(top)
        printer.table(
            best if printer.is_for_programs else best.select("deployment", *_FORMATS),
            title=title_on(cluster, f"within {ttft} to the first token and {tpot} a token"),
            formats=_FORMATS,
        )
        printer.notes(best["notes"].head(1).drop_nulls())
        return
    prefill = None
    if prefill_tp is None:
        options.refuse_given(context, _FOR_A_PREFILL_POOL, "--{} needs --prefill-tp. Add it.")
    else:
        prefill = Deployment(
            tp=prefill_tp, attention_dp=prefill_attention_dp, replicas=prefill_replicas
        )
    deployment = Deployment(
        tp=tp, ep=ep, attention_dp=attention_dp, replicas=replicas, prefill=prefill, **engine
    )
    cluster = cluster_options.sized_for(deployment.n_gpus).cluster(
        seed, default_network="rail-optimized"
    )
    served = serving.serve(
        cluster, served_model, deployment, traffic, concurrency=concurrency, **conditions
    )
    written = [write_atomically(output, csv_text(served.requests))] if output else []
    title = title_on(cluster, f"{served.requests.height:,} requests in {format_time(served.time)}")
    printer.table(_summary(served), title=title, formats=_FORMATS, sideways=True)
    printer.notes(served.notes, written=written)


def _refuse_unused_options(context: typer.Context, *, has_file: bool, is_search: bool) -> None:
    if has_file:
        message = "The file of requests already sets what --{} would. Drop one of the two."
        options.refuse_given(context, _FOR_RANDOM_REQUESTS, message)
    if is_search:
        message = "--{} is for one deployment. Add --tp, or drop it to search."
        options.refuse_given(context, _FOR_ONE_DEPLOYMENT, message)
    else:
        options.refuse_given(context, _FOR_A_SEARCH, "--{} is for a search. Drop it, or drop --tp.")


def _summary(served: serving.Served) -> pl.DataFrame:
    figures = ("ttft", "tpot", "tokens_per_second", "dollars_per_million_tokens", "keeps_up")
    values = {name: getattr(served, name) for name in figures}
    return pl.DataFrame({"deployment": served.deployment.label, **values})
