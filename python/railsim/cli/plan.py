"""`railsim plan`."""

from pathlib import Path
from typing import Annotated, Any

import polars as pl
import typer

from railsim._base.checks import whole_number
from railsim._base.errors import InputError
from railsim.cli import options
from railsim.cli.job import FORMATS, job_from, plan_job
from railsim.cli.output import show
from railsim.formats.jobs.megatron.flags import megatron_flags
from railsim.training import Model, Plan, best_plans

_PLAN = "Plan"
_CHOICES = ["tp", "pp", "dp", "cp", "ep", "microbatch", "interleave", "recompute", "zero"]
_SHOWN_IF_SET: dict[str, Any] = {"etp": None, "dp_shard": None, "dispatch": "all_to_all"}
_SHOWN_IF_SET |= {"cuda_graphs": "none", "fused_experts": False, "schedule": "1f1b"}
_OF_A_JOB = ["model", "global_batch", "seq_len", "tp", "pp", "dp", "cp", "ep", "zero", "precision"]
_OF_A_JOB += ["overlap", "efficiency", "software", "cuda_graphs", "dispatch"]

_Fixed = Annotated[int | None, typer.Option(help="Hold it fixed.", rich_help_panel=_PLAN)]


@options.with_cluster_options
def plan(
    given: options.ClusterOptions,
    context: typer.Context,
    model: Annotated[
        str | None, typer.Option(help="A catalogue name, or a Hugging Face config.json.")
    ] = None,
    job: Annotated[
        Path | None, typer.Option(help="Megatron-LM's log or launch script, in place of --model.")
    ] = None,
    arg: Annotated[
        list[str] | None, typer.Option(help="An argument of the --job script. Repeat it in order.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(help="A variable of the --job script, as NAME=VALUE.")
    ] = None,
    global_batch: options.GlobalBatch = 4096,
    seq_len: options.SeqLen = None,
    top: Annotated[int, typer.Option(help="How many plans, or changes, to list.")] = 10,
    method: Annotated[str, typer.Option(help="simulate or analytic.")] = "simulate",
    tp: _Fixed = None,
    pp: _Fixed = None,
    dp: _Fixed = None,
    cp: _Fixed = None,
    ep: _Fixed = None,
    zero: _Fixed = None,
    precision: Annotated[
        str, typer.Option(help="bf16, fp8 or fp4.", rich_help_panel=_PLAN)
    ] = "bf16",
    overlap: Annotated[
        str | None,
        typer.Option(help="Hold the traffic beside compute, as in tp,dp.", rich_help_panel=_PLAN),
    ] = None,
    cuda_graphs: Annotated[
        str | None, typer.Option(help="Hold at none, partial or full.", rich_help_panel=_PLAN)
    ] = None,
    dispatch: Annotated[
        str | None,
        typer.Option(help="Hold at all_to_all, deepep or hybridep.", rich_help_panel=_PLAN),
    ] = None,
    efficiency: Annotated[
        float, typer.Option(help="Your kernels' speed, up to 1.", rich_help_panel=_PLAN)
    ] = 1.0,
    software: Annotated[
        str, typer.Option(help="megatron, fsdp or torchtitan.", rich_help_panel=_PLAN)
    ] = "megatron",
    skew: Annotated[float, typer.Option(help="How unevenly tokens go to experts.")] = 0.0,
    domains_per_token: Annotated[
        int | None, typer.Option(help="The most domains that a token visits.")
    ] = None,
    routing: options.Routing = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Find the fastest ways to train a model on a cluster, or what to change in a job."""
    step = {"skew": skew, "domains_per_token": domains_per_token, "routing": routing}
    if job is not None:
        options.refuse_given(context, _OF_A_JOB, "--job says what --{} would. Drop one of the two.")
        read = job_from(job, given.gpus, arg or [], env or [])
        plan_job(given, read, whole_number("--top", top), as_json, as_csv, method=method, **step)
        return
    options.refuse_given(context, ["arg", "env"], "--{} is for a launch script. Give --job too.")
    if model is None:
        raise InputError("Which model? Give --model, as in --model llama3-70b, or --job train.log.")
    shape = options.model_from(model, seq_len)
    given, racks = given.in_powers_of_two()
    cluster = given.one()
    degrees = {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "ep": ep, "zero": zero}
    fixed: dict[str, Any] = {name: value for name, value in degrees.items() if value is not None}
    fixed |= {"precision": precision, "overlap": overlap, "efficiency": efficiency}
    fixed |= {"software": software, "cuda_graphs": cuda_graphs, "dispatch": dispatch, **step}
    best = best_plans(cluster, shape, global_batch=global_batch, top=top, method=method, **fixed)
    title = f"{shape.name} on {cluster.n_gpus:,} GPUs of {cluster.name}, "
    title += f"batch {global_batch:,} of {shape.seq_len:,} tokens"
    notes = [*racks, best["notes"][0] or "", *_flags(shape, Plan.from_row(best.row(0, named=True)))]
    if not as_json:
        best = best.with_columns(pl.col("overlap").list.join(" "))
    if as_csv:
        best = best.drop("layers_per_stage")
    elif not as_json:
        best = _for_people(best)
    show(best, as_json=as_json, as_csv=as_csv, title=title, formats=FORMATS, notes=notes)


def _for_people(best: pl.DataFrame) -> pl.DataFrame:
    """The columns that say something. The MFU is Megatron's, which counts no masked scores."""
    unusual = [name for name, usual in _SHOWN_IF_SET.items() if best[name].ne_missing(usual).any()]
    shown = [*_CHOICES, "overlap", *unusual, "placement", "gpus", "time", "mfu", "memory"]
    return best.with_columns(mfu="causal_mfu").select(shown)


def _flags(model: Model, plan: Plan) -> list[str]:
    try:
        flags = megatron_flags(model, plan)
    except InputError:
        return []  # Megatron cannot run this plan.
    return ["Megatron's flags for the first plan:", *flags.splitlines()]
