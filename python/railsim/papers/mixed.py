"""HetCCL against Open MPI and Gloo. The paper's settings are not public, so these are ours."""

from collections.abc import Iterable, Mapping
from typing import get_args

import polars as pl

from railsim._base.choices import OperationName, TransportName
from railsim._base.resources import data_table
from railsim.fabric import Cluster, mixed, rail_only
from railsim.training import Plan, Step, train_step
from railsim.workloads import collective

LIKE_THE_TESTBED = {"dgx-a100": 32, "ascend-910b": 16}
"""The number of GPUs of each kind in our stand-in for the paper's testbed.

Readers of the paper report that it has A800s, which are A100s with a slower NVLink.
"""
FOUR_VENDORS = {"dgx-h100": 16, "mi300x": 16, "gaudi3": 8, "ascend-910b": 8}
SIZE = 2.0**30
REPLICAS_ACROSS_VENDORS = Plan(tp=4, dp=12, global_batch=96, zero=1)
PIPELINE_ACROSS_VENDORS = Plan(tp=4, pp=6, dp=2, global_batch=96, zero=1)


def mixed_cluster(gpus_by_domain: Mapping[str, int], tcp_bandwidth: float | None = None) -> Cluster:
    """Joins a rail-only partition for each vendor, with every NIC on the border.

    `tcp_bandwidth` is the bytes per second that Gloo's I/O thread can move.
    """
    partitions = [rail_only(name, gpus=gpus) for name, gpus in gpus_by_domain.items()]
    return mixed(partitions, tcp_bandwidth=tcp_bandwidth)


def bandwidths(cluster: Cluster, op: OperationName, sizes: Iterable[float]) -> pl.DataFrame:
    """Tabulates a collective's algorithm bandwidth for each transport and size."""
    return pl.DataFrame(
        {
            "transport": transport,
            "size": size,
            "algbw": collective(cluster, op, size, algorithm=transport).algbw,
        }
        for size in sizes
        for transport in get_args(TransportName)
    )


def bandwidth_gain(cluster: Cluster, op: OperationName, baseline: TransportName) -> float:
    """Returns HetCCL's bandwidth divided by that of the baseline transport."""
    baseline_time = collective(cluster, op, SIZE, algorithm=baseline).time
    return baseline_time / collective(cluster, op, SIZE, algorithm="hetccl").time


def step_saving(cluster: Cluster, model: str, plan: Plan, baseline: TransportName) -> float:
    """Returns the share of a training step that HetCCL saves against the baseline transport."""
    baseline_time = train_step(cluster, model, plan, transport=baseline).time
    return 1 - train_step(cluster, model, plan, transport="hetccl").time / baseline_time


def second_testbed() -> pl.DataFrame:
    """Sets the TFLOP/s per GPU of `data/mixed_testbed.csv` beside railsim's.

    The plans are those of the testbed's paper. Its batch is not known, so we assume 8 sequences
    for each GPU.
    """
    single_vendor = {
        "NVIDIA alone": rail_only("dgx-h200", gpus=8),
        "AMD alone": rail_only("mi325x", gpus=8),
    }

    def step_of(case: str, transport: TransportName | None, border_nics: int | None) -> Step:
        if transport is None:
            plan = Plan(pp=2, dp=4, global_batch=64, zero=1)
            return train_step(single_vendor[case], "llama3-8b", plan)
        both_vendors = mixed([*single_vendor.values()], border_nics=border_nics)
        plan = Plan(pp=2, dp=8, global_batch=128, zero=1, layers_per_stage=(17, 15))
        return train_step(both_vendors, "llama3-8b", plan, transport=transport)

    table = data_table("mixed_testbed.csv")
    steps = [step_of(*row) for row in table.select("case", "transport", "border_nics").rows()]
    flops_per_gpu = [
        step.tokens_per_second * step.model.flops_per_token / step.plan.n_gpus for step in steps
    ]
    return table.select("case", measured="tflops_per_gpu", railsim=pl.Series(flops_per_gpu) / 1e12)
