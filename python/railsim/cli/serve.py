"""`railsim serve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import polars as pl
import typer

from railsim import serving
from railsim._base.files import write_atomically
from railsim._base.sheets import csv_text
from railsim._base.units import format_time
from railsim.cli import options
from railsim.cli.output import show
from railsim.serving import Deployment

_NETWORK = "rail-optimized"
_REQUESTS, _SEARCH = "Requests to draw, if there is no file", "Search, without --tp"
_ONE, _ENGINE = "One deployment, with --tp", "Engine"
_FORMATS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(["ttft", "tpot"], format_time),
    **dict.fromkeys(["tokens_per_second", "tokens_per_gpu", "tokens_per_user"], "{:,.0f}".format),
    "dollars_per_million_tokens": "${:,.3f}".format,
    "rate": "{:,.1f}/s".format,
}
_SHOWN = ["deployment", "tokens_per_second", "tokens_per_gpu", "ttft", "tpot"]
_SHOWN += ["dollars_per_million_tokens", "rate"]
_DRAWING = ["count", "input_tokens", "output_tokens", "rate"]
_SEARCHING = ["ttft", "tpot", "top"]
_OF_ONE = ["ep", "attention_dp", "replicas", "prefill_tp", "prefill_attention_dp"]
_OF_ONE += ["prefill_replicas", "concurrency", "output", "rate"]


def _option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


@options.with_cluster_options
def serve(
    given: options.ClusterOptions,
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A catalogue name, or a Hugging Face config.json.")],
    requests: Annotated[
        Path | None, typer.Argument(help="A CSV file, or Azure's, Mooncake's or BurstGPT's trace.")
    ] = None,
    count: Annotated[int, _option(_REQUESTS, "How many.")] = 2000,
    input_tokens: Annotated[int, _option(_REQUESTS, "The mean prompt.")] = 1024,
    output_tokens: Annotated[int, _option(_REQUESTS, "The mean answer.")] = 512,
    rate: Annotated[float | None, _option(_REQUESTS, "A second. Unset, all at once.")] = None,
    ttft: Annotated[str, _option(_SEARCH, "The limit on the mean time to a first token.")] = "2s",
    tpot: Annotated[str, _option(_SEARCH, "The limit on the mean time per token.")] = "50ms",
    top: Annotated[int, typer.Option(min=1, help="Rows to show.", rich_help_panel=_SEARCH)] = 5,
    tp: Annotated[int | None, _option(_ONE, "The GPUs of a replica.")] = None,
    ep: Annotated[int | None, _option(_ONE, "The groups that share out the experts.")] = None,
    attention_dp: Annotated[
        bool, _option(_ONE, "Each GPU has its own requests.", "--attention-dp")
    ] = False,
    replicas: Annotated[int, _option(_ONE, "Copies of the model.")] = 1,
    prefill_tp: Annotated[int | None, _option(_ONE, "The same for a separate pool.")] = None,
    prefill_attention_dp: Annotated[bool, _option(_ONE, "", "--prefill-attention-dp")] = False,
    prefill_replicas: Annotated[int, _option(_ONE, "")] = 1,
    concurrency: Annotated[int | None, _option(_ONE, "The clients of a closed loop.")] = None,
    output: Annotated[
        Path | None, _option(_ONE, "Write each request's times here, as CSV.")
    ] = None,
    precision: Annotated[str, _option(_ENGINE, "bf16, fp8, fp4 or int4.")] = "fp8",
    kv_precision: Annotated[str | None, _option(_ENGINE, "bf16 or fp8.")] = None,
    software: Annotated[str, _option(_ENGINE, "sglang, vllm or trtllm.")] = "sglang",
    dispatch: Annotated[
        str | None, _option(_ENGINE, "all_gather, all_to_all, deepep or deepep_v1.")
    ] = None,
    skew: Annotated[float, _option(_ENGINE, "How unevenly tokens go to experts.")] = 0.0,
    speculation: Annotated[float, _option(_ENGINE, "Drafted tokens accepted a step.")] = 0.0,
    prefix_hits: Annotated[float, _option(_ENGINE, "The share of a prompt that is cached.")] = 0.0,
    gpu_hour_dollars: Annotated[
        float | None, typer.Option(help="If not the cost of owning.")
    ] = None,
    prices: options.PricesFile = None,
    routing: options.Routing = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Find the best ways to serve a model on a cluster, or time one deployment."""
    if requests:
        options.refuse_given(
            context, _DRAWING, "The file of requests says what --{} would. Drop one of the two."
        )
    if tp is None:
        options.refuse_given(
            context, _OF_ONE, "--{} is for one deployment. Add --tp, or drop it to search."
        )
    else:
        options.refuse_given(context, _SEARCHING, "--{} is for a search. Drop it, or drop --tp.")
    shape = options.model_from(model)
    load = requests or serving.request_mix(
        count=count, input_tokens=input_tokens, output_tokens=output_tokens, rate=rate, seed=seed
    )
    engine: dict[str, Any] = {"precision": precision, "kv_precision": kv_precision}
    engine |= {"software": software, "dispatch": dispatch}
    common: dict[str, Any] = {"skew": skew, "speculation": speculation, "prefix_hits": prefix_hits}
    common |= {
        "gpu_hour_dollars": gpu_hour_dollars,
        "prices": prices,
        "routing": routing,
        "seed": seed,
    }
    if tp is None:
        cluster = given.one(_NETWORK, seed)
        best = serving.best_deployments(
            cluster, shape, load, ttft=ttft, tpot=tpot, **engine, **common
        )
        table = best.unique("deployment", keep="first", maintain_order=True).head(top)
        title, notes = f"within {ttft} to the first token and {tpot} a token", [table["notes"][0]]
        table = table if as_json or as_csv else table.select(_SHOWN)
    else:
        if prefill_tp is None:
            options.refuse_given(
                context,
                ["prefill_attention_dp", "prefill_replicas"],
                "--{} needs --prefill-tp. Add it.",
            )
            prefill = None
        else:
            prefill = Deployment(
                tp=prefill_tp, attention_dp=prefill_attention_dp, replicas=prefill_replicas
            )
        deployment = Deployment(
            tp=tp, ep=ep, attention_dp=attention_dp, replicas=replicas, prefill=prefill, **engine
        )
        cluster = given.holding(deployment.n_gpus).one(_NETWORK, seed)
        served = serving.serve(cluster, shape, deployment, load, concurrency=concurrency, **common)
        table, notes = _summary(served), [*served.notes]
        title = f"{served.requests.height:,} requests in {format_time(served.time)}"
        if output:
            notes.append(f"Wrote {write_atomically(output, csv_text(served.requests))}")
    title = f"{shape.name} on {cluster.n_gpus:,} GPUs of {cluster.name}, {title}"
    show(
        table,
        as_json=as_json,
        as_csv=as_csv,
        title=title,
        formats=_FORMATS,
        sideways=tp is not None,
        notes=notes,
    )


def _summary(served: serving.Served) -> pl.DataFrame:
    figures = ("ttft", "tpot", "tokens_per_second", "dollars_per_million_tokens", "keeps_up")
    values = {name: getattr(served, name) for name in figures}
    return pl.DataFrame({"deployment": served.deployment.label, **values})
