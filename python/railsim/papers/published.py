"""The published figures that railsim is checked against, and its own stored studies, as tables."""

from collections.abc import Callable
from functools import partial
from typing import get_args

import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import PublishedTable
from railsim._base.resources import data_table
from railsim.calibration.differences import step_differences
from railsim.calibration.published_steps import measured_steps
from railsim.papers import synthesis
from railsim.papers.synthesis_graphs import TOPOLOGIES, topology
from railsim.papers.training import deepseek_step_times
from railsim.serving.notes import SCORED_FIGURES


def published(name: PublishedTable) -> pl.DataFrame:
    """Returns a table of published figures that railsim is checked against, or of a stored study.

    Sizes are in bytes and times in seconds. Each table also has a `source` column, except
    "failure_study", which railsim simulated itself.

    Args:
        name: The table. These are the names, each with what a row is and with the columns.

            - "training_steps": a measured training step. The columns are `family` (the series of
              runs), `model`, `domain`, `seq_len`, the fields of its `Plan`, the software's
              `release`, `time`, `calculon_time` (Calculon's prediction), `activations`,
              `peak_memory`, what we `assumed`, and why the run is `unfitted` if no fit uses it.
              `layers`, `dense_layers`, `mtp_layers`, `routing`, `domain_size`, `nic_bandwidth`,
              `gpu_memory` and `gpu_memory_bandwidth` say how the run differs from the catalogue.
              `kind` is the run's group in railsim's accuracy figures, and `left_out_error` is
              railsim's relative error when the run is left out of the fit.
            - "step_differences": two of those steps that differ in their network or in ep. The
              columns are what `changed`, what `also` changed, `family`, `model`, `domain`,
              `dispatch`, the values `before` and `after`, the ratio of the steps' GPU-seconds per
              sequence as `measured` and as `predicted`, and the prediction's relative `error`.
            - "serving": a measured point of serving. The columns are `family`, `model`, `domain`,
              the fields of its `Deployment`, `input_tokens`, `output_tokens`, their `spread`,
              `prefix_hits`, `concurrency`, the number of `requests`, `tokens_per_second`, `tpot`,
              `ttft`, and why the point is `unfitted` if no fit uses it. `tokens_per_second_error`,
              `tpot_error` and `ttft_error` are railsim's errors when it is left out of the fit.
            - "expert_exchanges": a measured dispatch or combine of DeepEP. The columns are `mode`,
              `domain`, `ep`, `tokens`, `op`, `time`, and any `fault` that keeps it out of the fit.
            - "deepseek_step": a phase of DeepSeek-V3's training step, with or without links
              between rails. The columns are `network`, `phase` and `time`.
            - "failure_study": a simulated trial of a job of 8,192 GPUs with many parts dead. The
              columns are `domain_size`, `network`, `routing`, `load`, `seed`, `healthy_time`, the
              kind of `part` that failed, the `share` of those parts that failed, and `time`.
            - "replayed_traces": a public profiler trace, replayed. The columns are `trace`,
              `ranks_traced`, `gpus`, `steps`, the `assumed` cluster, and the step's time as
              `recorded`, as replayed with the recorded times `put_back`, and as `simulated`.
              `recorded_communication` and `simulated_communication` are one GPU's in one step.
            - "nccl_tests": one size of a measured run of nccl-tests. The columns are `run`,
              `domain`, `op`, `ranks`, `size`, `time`, and `nic_bandwidth` in bytes per second if
              it differs from the catalogue's.
            - "teccl_times": a result of TE-CCL. The columns are `topology`, `op`, `size`, the
              times of the schedules of `teccl` and `taccl`, `teccl_solve_time`, and `teccl_gpus`,
              which is the number of GPUs that took part.
            - "teccl_links": a link of TE-CCL's topologies. The columns are `topology`, `src`,
              `dst`, `bandwidth` in bytes per second, and `latency`.
            - "mixed_testbed": a way to train across two vendors. The columns are `case`,
              `transport`, `border_nics`, `tflops_per_gpu`, and how well the figure is `known`.
            - "rail_only_counts": a setting of the Rail-only paper, rebuilt from the paper's rules.
              The columns are `gpus`, `radix`, `rail_optimized_switches`,
              `rail_optimized_transceivers`, `rail_only_switches`, `rail_only_transceivers`, and
              the savings in percent as `cost_saving_pct`, `power_saving_pct` and
              `cost_saving_pct_first_version`.

    Returns:
        A copy of the table, which you are free to change.

    Example:
        DeepSeek measured nearly the same step with and without links between rails.

        >>> steps = rs.published("deepseek_step").filter(phase="step")
        >>> steps.select("network", "time").rows()
        [('rail-optimized', 19.946), ('rail-only', 19.926)]
    """
    return _TABLES[one_of("name", name, get_args(PublishedTable))]().clone()


def _training_steps() -> pl.DataFrame:
    # Some sources give only FLOPs per second, from which `measured_steps` works out the time.
    times = pl.Series([run.time for run in measured_steps()])
    table = data_table("measured_steps.csv").with_columns(time=times)
    in_bytes = {
        "activations": pl.col("activations_gib") * 2**30,
        "peak_memory": pl.col("peak_memory_gb") * 1e9,
        "nic_bandwidth": pl.col("nic_gbps") * 1e9 / 8,
        "gpu_memory": pl.col("gpu_memory_gib") * 2**30,
        "gpu_memory_bandwidth": pl.col("gpu_memory_tb_per_s") * 1e12,
    }
    converted = [name for column in in_bytes.values() for name in column.meta.root_names()]
    errors = data_table("step_errors.csv").select("kind", left_out_error="left_out")
    return table.with_columns(*errors, **in_bytes).drop("tflops_per_gpu", *converted)


def _step_differences() -> pl.DataFrame:
    steps = data_table("deepseek_step.csv").filter(phase="step")
    measured = dict(steps.select("network", "time").rows())
    predicted = deepseek_step_times()
    deepseek = {
        "changed": "network",
        "family": "deepseek",
        "model": "deepseek-v3",
        "domain": "h800",
        "dispatch": "deepep",
        "before": "rail-optimized",
        "after": "rail-only",
        "measured": measured["rail-only"] / measured["rail-optimized"],
        "predicted": predicted.without_spine / predicted.with_spine,
        "source": steps["source"][0],
    }
    pairs = pl.concat([step_differences(), pl.DataFrame([deepseek])], how="diagonal")
    errors = pairs.with_columns(error=pl.col("predicted") / pl.col("measured") - 1)
    return errors.sort("changed", "family", "dispatch", maintain_order=True)


def _serving() -> pl.DataFrame:
    errors = data_table("serving_errors.csv").select(SCORED_FIGURES)
    return data_table("measured_serving.csv").with_columns(*errors.rename("{}_error".format))


def _expert_exchanges() -> pl.DataFrame:
    return (
        data_table("measured_exchanges.csv")
        .with_columns(time=pl.col("time_us") / 1e6)
        .drop("time_us")
    )


def _nccl_tests() -> pl.DataFrame:
    points = data_table("nccl_times.csv")
    return points.join(data_table("nccl_runs.csv"), on="run", maintain_order="left").select(
        "run",
        "domain",
        "op",
        "ranks",
        size="size_bytes",
        time=pl.col("time_us") / 1e6,
        nic_bandwidth=pl.col("nic_gbps") * 1e9 / 8,
        source="source",
    )


def _teccl_links() -> pl.DataFrame:
    columns = ("src", "dst", "bandwidth", "latency")
    tables = (
        topology(name).links.select(pl.lit(name).alias("topology"), *columns) for name in TOPOLOGIES
    )
    return pl.concat(tables).with_columns(source=pl.lit("microsoft/TE-CCL (MIT)"))


_TABLES: dict[PublishedTable, Callable[[], pl.DataFrame]] = {
    "training_steps": _training_steps,
    "step_differences": _step_differences,
    "serving": _serving,
    "expert_exchanges": _expert_exchanges,
    "deepseek_step": partial(data_table, "deepseek_step.csv"),
    "failure_study": partial(data_table, "failure_study.csv"),
    "replayed_traces": partial(data_table, "replayed_traces.csv"),
    "nccl_tests": _nccl_tests,
    "teccl_times": synthesis.teccl_times,
    "teccl_links": _teccl_links,
    "mixed_testbed": partial(data_table, "mixed_testbed.csv"),
    "rail_only_counts": partial(data_table, "rail_only_counts.csv"),
}
