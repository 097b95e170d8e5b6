"""`railsim plan`: searches for the fastest training plans."""

from pathlib import Path
from typing import Annotated, Any, get_args

import polars as pl
import typer

from railsim._base.choices import (
    CudaGraphScope,
    ParallelismKind,
    StepMethod,
    TrainingDispatch,
    TrainingPrecision,
    TrainingSoftware,
)
from railsim._base.errors import InputError
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.job import FORMATS, job_from_options, print_job_advice
from railsim.cli.output import Printer
from railsim.formats.jobs.megatron.flags import megatron_flags
from railsim.training import Model, Plan, best_plans

_JOB = "An existing job, in place of --model"
_FIXED = "Parts of the plan to hold fixed"
_ALWAYS_PRINTED = ["tp", "pp", "dp", "cp", "ep", "microbatch", "interleave", "recompute", "zero"]
_PRINTED_UNLESS_EQUAL_TO: dict[str, Any] = {
    "etp": None,
    "dp_shard": None,
    "dispatch": "all_to_all",
    "cuda_graphs": "none",
    "fused_experts": False,
    "schedule": "1f1b",
}


@with_cluster_options
def plan(
    cluster_options: ClusterOptions,
    context: typer.Context,
    model: options.ModelOption = None,
    global_batch: options.GlobalBatchOption = 4096,
    seq_len: options.SeqLenOption = None,
    top: options.TopOption = 10,
    method: Annotated[
        StepMethod,
        options.choice("Whether steps are played on the engine or timed by formula.", StepMethod),
    ] = "simulate",
    skew: options.SkewOption = 0.0,
    domains_per_token: Annotated[
        int | None, options.option("The most domains that hold the experts of one token.")
    ] = None,
    job: Annotated[
        Path | None, options.option("The log or launch script of a Megatron-LM job.", panel=_JOB)
    ] = None,
    arg: Annotated[
        list[str] | None,
        options.option("An argument of the launch script. Repeat it, in order.", panel=_JOB),
    ] = None,
    env: Annotated[
        list[str] | None,
        options.option("A variable that the launch script reads, as NAME=VALUE.", panel=_JOB),
    ] = None,
    tp: Annotated[int | None, options.variant(options.TpOption, panel=_FIXED)] = None,
    pp: Annotated[
        int | None, options.option("The number of pipeline stages.", panel=_FIXED)
    ] = None,
    dp: Annotated[int | None, options.variant(options.DpOption, panel=_FIXED)] = None,
    cp: Annotated[
        int | None, options.option("The degree of context parallelism.", panel=_FIXED)
    ] = None,
    ep: Annotated[int | None, options.variant(options.EpOption, panel=_FIXED)] = None,
    zero: Annotated[
        int | None, options.option("The ZeRO stage, from 0 to 3.", panel=_FIXED)
    ] = None,
    precision: Annotated[
        TrainingPrecision, options.variant(options.TrainingPrecisionOption, panel=_FIXED)
    ] = "bf16",
    overlap: Annotated[
        str | None,
        options.option(
            "The kinds of traffic that overlap with compute, as in tp,dp. Any of: "
            f"{', '.join(get_args(ParallelismKind))}.",
            panel=_FIXED,
        ),
    ] = None,
    cuda_graphs: Annotated[
        CudaGraphScope | None,
        options.choice("How much of a layer runs as a CUDA graph.", CudaGraphScope, panel=_FIXED),
    ] = None,
    dispatch: Annotated[
        TrainingDispatch | None,
        options.choice("How tokens reach their experts.", TrainingDispatch, panel=_FIXED),
    ] = None,
    efficiency: Annotated[
        float,
        options.option("Your kernels' speed as a share of the usual speed, up to 1.", panel=_FIXED),
    ] = 1.0,
    software: Annotated[
        TrainingSoftware, options.choice("The training framework.", TrainingSoftware, panel=_FIXED)
    ] = "megatron",
    routing: options.RoutingOption = None,
    seed: options.SeedOption = 0,
    tolerance: options.ToleranceOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Find the fastest ways to train a model on a cluster, or what to change in a job.

    By default the network is rail-only for --model, and rail-optimized for --job.
    """
    printer = Printer(as_json, as_csv)
    step_options: dict[str, Any] = {
        "method": method,
        "skew": skew,
        "domains_per_token": domains_per_token,
        "routing": routing,
        "seed": seed,
        "tolerance": tolerance,
    }
    degrees = {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "ep": ep, "zero": zero}
    fixed: dict[str, Any] = {
        "precision": precision,
        "overlap": overlap,
        "efficiency": efficiency,
        "software": software,
        "cuda_graphs": cuda_graphs,
        "dispatch": dispatch,
    }
    if job is not None:
        options.refuse_given(
            context,
            ["model", "global_batch", "seq_len", *degrees, *fixed],
            "--job already sets what --{} would. Drop one of the two.",
        )
        training_job = job_from_options(job, cluster_options.gpus, arg or [], env or [])
        print_job_advice(printer, cluster_options, training_job, top, step_options)
        return
    options.refuse_given(context, ["arg", "env"], "--{} is for a launch script. Give --job too.")
    if model is None:
        raise InputError("Which model? Give --model, as in --model llama3-70b, or --job train.log.")
    trained_model = options.model_from(model, seq_len)
    cluster_options, rack_notes = cluster_options.with_partly_used_racks()
    cluster = cluster_options.cluster(seed)
    fixed |= {name: degree for name, degree in degrees.items() if degree is not None}
    plans = best_plans(
        cluster, trained_model, global_batch=global_batch, top=top, **step_options, **fixed
    )
    title = (
        f"{trained_model.name} on {cluster.n_gpus:,} GPUs of {cluster.name}, with a batch of "
        f"{global_batch:,} sequences of {trained_model.seq_len:,} tokens"
    )
    printer.table(_table_to_print(plans, printer), title=title, formats=FORMATS)
    best = plans.row(0, named=True)
    printer.text(*_megatron_lines(trained_model, Plan.from_row(best)))
    printer.notes([best["notes"] or ""], rack_notes)


def _table_to_print(plans: pl.DataFrame, printer: Printer) -> pl.DataFrame:
    """Fits the table to its format. CSV cannot hold lists, and people need fewer columns."""
    if printer.as_json:
        return plans
    plans = plans.with_columns(pl.col("overlap").list.join(" "))
    if printer.as_csv:
        return plans.drop("layers_per_stage")
    unusual = [
        column
        for column, usual in _PRINTED_UNLESS_EQUAL_TO.items()
        if plans[column].ne_missing(usual).any()
    ]
    columns = [*_ALWAYS_PRINTED, "overlap", *unusual, "placement", "gpus", "time", "mfu", "memory"]
    # People compare with the MFU that Megatron logs, which does not count masked attention scores.
    return plans.with_columns(mfu="causal_mfu").select(columns)


def _megatron_lines(model: Model, plan: Plan) -> list[str]:
    """Returns Megatron's flags for a plan, or nothing if Megatron cannot run the plan."""
    try:
        flags = megatron_flags(model, plan)
    except InputError:
        return []
    return ["Megatron's flags for the first plan:", *flags.splitlines(), ""]
