"""Other people's figures that railsim is checked against, and its own long study, as tables."""

from collections.abc import Callable
from functools import partial

import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import PublishedTable
from railsim._base.resources import data_table
from railsim.calibration.differences import step_differences
from railsim.calibration.published_steps import measured_steps
from railsim.papers import synthesis
from railsim.papers.synthesis_graphs import TOPOLOGIES, topology
from railsim.papers.training import deepseek_steps
from railsim.serving.notes import FIGURES


def published(name: PublishedTable) -> pl.DataFrame:
    """A table of figures that others have published, in bytes and seconds, with their sources.

    Args:
        name: "training_steps" (measured steps, with the columns of their plans),
            "step_differences" (pairs of those steps that differ in their network or in ep, with
            the measured ratio of their times and railsim's),
            "serving" (measured latencies and throughputs, with railsim's errors),
            "expert_exchanges" (DeepEP's), "deepseek_step" (its phases, with and without links
            between rails), "nccl_tests" (measured collectives), "teccl_times" and "teccl_links"
            (TE-CCL's results and topologies), "mixed_testbed" (training across two vendors), or
            "rail_only_counts" (switches and transceivers, rebuilt from the Rail-only paper's
            rules). "failure_study" is railsim's own: simulated, and stored because it is slow.
            "replayed_traces" sets public profiler traces' steps beside railsim's replays of them.
    """
    return _TABLES[one_of("name", name, _TABLES)]().clone()


def _training_steps() -> pl.DataFrame:
    # Some sources give FLOPs a second, from which the time follows.
    times = pl.Series([run.time for run in measured_steps()])
    table = data_table("measured_steps.csv").with_columns(time=times)
    in_bytes = {
        "activations": pl.col("activations_gib") * 2**30,
        "peak_memory": pl.col("peak_memory_gb") * 1e9,
        "nic_bandwidth": pl.col("nic_gbps") * 1e9 / 8,
        "gpu_memory": pl.col("gpu_memory_gib") * 2**30,
        "gpu_memory_bandwidth": pl.col("gpu_memory_tb_per_s") * 1e12,
    }
    given = [name for figure in in_bytes.values() for name in figure.meta.root_names()]
    errors = data_table("step_errors.csv").select("kind", left_out_error="left_out")
    return table.with_columns(*errors, **in_bytes).drop("tflops_per_gpu", *given)


def _step_differences() -> pl.DataFrame:
    steps = data_table("deepseek_step.csv").filter(phase="step")
    measured = dict(steps.select("network", "time").rows())
    without_spine, with_spine = deepseek_steps()
    deepseek = {
        **{"changed": "network", "family": "deepseek", "model": "deepseek-v3", "domain": "h800"},
        **{"dispatch": "deepep", "before": "rail-optimized", "after": "rail-only"},
        "measured": measured["rail-only"] / measured["rail-optimized"],
        "predicted": without_spine / with_spine,
        "source": steps["source"][0],
    }
    pairs = pl.concat([step_differences(), pl.DataFrame([deepseek])], how="diagonal")
    errors = pairs.with_columns(error=pl.col("predicted") / pl.col("measured") - 1)
    return errors.sort("changed", "family", "dispatch", maintain_order=True)


def _serving() -> pl.DataFrame:
    errors = data_table("serving_errors.csv").select(FIGURES)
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
        *("run", "domain", "op", "ranks"),
        size="size_bytes",
        time=pl.col("time_us") / 1e6,
        nic_bandwidth=pl.col("nic_gbps") * 1e9 / 8,
        source="source",
    )


def _teccl_links() -> pl.DataFrame:
    ends = ("src", "dst", "bandwidth", "latency")
    tables = (
        topology(name).links.select(pl.lit(name).alias("topology"), *ends) for name in TOPOLOGIES
    )
    return pl.concat(tables).with_columns(source=pl.lit("microsoft/TE-CCL (MIT)"))


_TABLES: dict[str, Callable[[], pl.DataFrame]] = {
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
