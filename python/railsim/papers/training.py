"""Functions that recompute the Rail-only paper's claims about training."""

from typing import Any, NamedTuple

import polars as pl

from railsim.calibration.published_steps import measured_steps
from railsim.fabric import Cluster, rail_only, rail_optimized
from railsim.hardware import domain
from railsim.papers.all_to_all import FORWARDING
from railsim.training import Plan, Step, train_step
from railsim.training.search.ranking import best_step

# The paper's two examples are GPT-1T on 3,072 A100s, and a model with 128 experts on 16 servers.
# We chose the batch of the second.
_DENSE_PLAN = Plan(tp=8, pp=64, dp=6, global_batch=3072)
MOE_SERVERS = 16
_MOE_PLAN = Plan(dp=128, ep=128, global_batch=512, microbatch=4, overlap=())
# The plan that DeepSeek-V3 was trained with, as we recall it from arXiv 2412.19437.
_DEEPSEEK_PLAN = Plan(
    pp=16,
    dp=128,
    ep=64,
    global_batch=15_360,
    zero=1,
    precision="fp8",
    dispatch="deepep",
    fp8_dispatch=True,
    schedule="dualpipe",
    overlap=("ep", "pp", "dp"),
)
# The paper's search has no ZeRO 2 or 3, no context parallelism and no overlap.
_PAPER_CHOICES: dict[str, Any] = {"zero": 1, "cp": 1, "overlap": (), "method": "analytic"}


class StepTimes(NamedTuple):
    """The seconds of a training step on rail-only, and on rail-optimized."""

    without_spine: float
    with_spine: float


def traffic_shares() -> dict[str, float]:
    """Measures how sparse the traffic of GPT-1T's step is.

    Returns:
        The share of GPU pairs that carry nothing (`silent_pairs`), the share of bytes that are
        tensor-parallel (`tp_bytes`), and the share of bytes that cross rails (`cross_rail_bytes`).
    """
    cluster = rail_optimized("dgx-a100", gpus=_DENSE_PLAN.n_gpus)
    traffic = train_step(cluster, "gpt-1t", _DENSE_PLAN, method="analytic").traffic
    src = pl.col("src")
    dst = pl.col("dst")
    sent = pl.col("bytes")
    domain_size = cluster.domain.size
    leaves_domain = src // domain_size != dst // domain_size
    changes_rail = src % domain_size != dst % domain_size
    n_pairs = cluster.n_gpus * (cluster.n_gpus - 1)
    return traffic.select(
        silent_pairs=1 - pl.struct(src, dst).n_unique() / n_pairs,
        tp_bytes=sent.filter(pl.col("kind") == "tp").sum() / sent.sum(),
        cross_rail_bytes=sent.filter(leaves_domain & changes_rail).sum() / sent.sum(),
    ).row(0, named=True)


def gpt_1t_step_times(domain_size: int, gpus: int = 32_768) -> StepTimes:
    """Times GPT-1T on GH200s, with the best plan for each network."""
    gh200 = domain("dgx-gh200", size=domain_size)
    return StepTimes(
        without_spine=_best_gpt_1t_step(rail_only(gh200, gpus=gpus)).time,
        with_spine=_best_gpt_1t_step(rail_optimized(gh200, gpus=gpus)).time,
    )


def slowdown_against_one_domain(domain_size: int, gpus: int = 32_768) -> float:
    """Returns how much longer GPT-1T's best step takes than if one domain held all the GPUs.

    The clusters are ideal rail-only GH200s, and the steps are timed by the paper's formula.
    """

    def step_time(size: int) -> float:
        cluster = rail_only(domain("dgx-gh200", size=size), gpus=gpus).ideal()
        return _best_gpt_1t_step(cluster, **_PAPER_CHOICES).time

    return step_time(domain_size) / step_time(gpus) - 1


def _best_gpt_1t_step(cluster: Cluster, **fixed: Any) -> Step:
    return best_step(cluster, "gpt-1t", global_batch=4096, **fixed)


def formula_errors() -> pl.DataFrame:
    """Tabulates the relative error of the paper's formula on each of Megatron-LM's measured steps.

    Nothing in the formula is fitted.
    """
    rows = []
    for run in measured_steps("megatron-a100"):
        plan = run.plan
        step = train_step(run.cluster.ideal(), run.model, plan, method="analytic")
        # railsim's closed form also counts tp traffic while the pipeline fills and drains. The
        # paper's formula does not, so that time is taken out.
        bubble_share = (plan.pp - 1) / (plan.microbatches * plan.interleave)
        formula_time = step.time - bubble_share * _time_spent(step, "tp")
        rows.append((run.model.name, plan.recompute, formula_time / run.time - 1))
    return pl.DataFrame(rows, ["model", "recompute", "error"], orient="row")


def moe_overheads() -> pl.DataFrame:
    """Tabulates how much longer an MoE model's all-to-alls, and its step, take without a spine.

    The clusters are ideal. There is a row for each kind of server and each way of forwarding.
    """
    rows = []
    for name in ("dgx-a100", "dgx-h100"):
        without_spine = rail_only(name, gpus=_MOE_PLAN.n_gpus).ideal()
        with_spine = rail_optimized(name, gpus=_MOE_PLAN.n_gpus).ideal()
        baseline = train_step(with_spine, "moe-52b", _MOE_PLAN)
        for forwarding, algorithm in FORWARDING.items():
            step = train_step(without_spine, "moe-52b", _MOE_PLAN, all_to_all=algorithm)
            extra_all_to_all = _time_spent(step, "ep") / _time_spent(baseline, "ep") - 1
            extra_step = step.time / baseline.time - 1
            rows.append((name, forwarding, round(extra_all_to_all, 9), round(extra_step, 9)))
    return pl.DataFrame(rows, ["domain", "forwarding", "all-to-all", "step"], orient="row")


def _time_spent(step: Step, part: str) -> float:
    return float(step.time_breakdown.filter(part=part)["time"].item())


def deepseek_step_times() -> StepTimes:
    """Times DeepSeek-V3's step on the H800s that it was trained on."""

    def step_time(cluster: Cluster) -> float:
        return train_step(cluster, "deepseek-v3", _DEEPSEEK_PLAN, domains_per_token=4).time

    return StepTimes(
        without_spine=step_time(rail_only("h800", gpus=_DEEPSEEK_PLAN.n_gpus)),
        with_spine=step_time(rail_optimized("h800", gpus=_DEEPSEEK_PLAN.n_gpus)),
    )
