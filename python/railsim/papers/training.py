"""Rail-only's claims about training, each as a function that recomputes it."""

from typing import Any

import polars as pl

from railsim.calibration.published_steps import measured_steps
from railsim.fabric import Cluster, rail_only, rail_optimized
from railsim.hardware import domain
from railsim.papers.all_to_all import FORWARDING
from railsim.training import Plan, Step, train_step
from railsim.training.search.ranking import best_step

# The paper's examples: GPT-1T on 3,072 A100s, and 128 experts on 16 servers. The batch of the
# second is our choice.
_DENSE_PLAN = Plan(tp=8, pp=64, dp=6, global_batch=3072)
_MOE_PLAN = Plan(dp=128, ep=128, global_batch=512, microbatch=4, overlap=())
# DeepSeek-V3's own layout, as we recall it from arXiv 2412.19437.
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


def traffic_shares() -> dict[str, float]:
    """The share of GPU pairs that are silent, and of bytes that are tp or that cross rails."""
    cluster = rail_optimized("dgx-a100", gpus=_DENSE_PLAN.n_gpus)
    traffic = train_step(cluster, "gpt-1t", _DENSE_PLAN, method="analytic").traffic
    src, dst, size, gpus = pl.col("src"), pl.col("dst"), cluster.domain.size, cluster.n_gpus
    crosses = (src // size != dst // size) & (src % size != dst % size)
    sent = pl.col("bytes")
    return traffic.select(
        silent_pairs=1 - pl.struct(src, dst).n_unique() / (gpus * (gpus - 1)),
        tp_bytes=sent.filter(pl.col("kind") == "tp").sum() / sent.sum(),
        cross_rail_bytes=sent.filter(crosses).sum() / sent.sum(),
    ).row(0, named=True)


def gh200_pair(size: int, gpus: int = 32_768) -> list[Cluster]:
    """A rail-only and a rail-optimized cluster, in domains of `size`."""
    unit = domain("dgx-gh200", size=size)
    return [build(unit, gpus=gpus) for build in (rail_only, rail_optimized)]


def best_gpt_1t_step(cluster: Cluster, **fixed: Any) -> Step:
    return best_step(cluster, "gpt-1t", global_batch=4096, **fixed)


def slowdown_against_one_domain(size: int, gpus: int = 32_768) -> float:
    """Of GPT-1T's best step on ideal rail-only GH200s in domains of `size`, by the formula."""
    clusters = (rail_only(domain("dgx-gh200", size=n), gpus=gpus).ideal() for n in (size, gpus))
    split, single = (best_gpt_1t_step(cluster, **_PAPER_CHOICES).time for cluster in clusters)
    return split / single - 1


def formula_errors() -> pl.DataFrame:
    """The paper's formula, with nothing fitted, over each of Megatron-LM's steps, less one."""
    rows = []
    for run in measured_steps("megatron-a100"):
        plan = run.plan
        step = train_step(run.cluster.ideal(), run.model, plan, method="analytic")
        # Our closed form also counts the tp traffic of filling and draining. The paper's does not.
        filling = (plan.pp - 1) / (plan.microbatches * plan.interleave)
        papers = step.time - filling * step.time_breakdown.filter(part="tp")["time"].item()
        rows.append((run.model.name, plan.recompute, papers / run.time - 1))
    return pl.DataFrame(rows, ["model", "recompute", "error"], orient="row")


def moe_overheads() -> pl.DataFrame:
    """How much longer the all-to-alls, and the whole step, take on ideal clusters with no spine."""
    rows = []
    for name in ("dgx-a100", "dgx-h100"):
        only, full = (b(name, gpus=_MOE_PLAN.n_gpus).ideal() for b in (rail_only, rail_optimized))
        spined = train_step(full, "moe-52b", _MOE_PLAN)
        for way, algorithm in FORWARDING.items():
            step = train_step(only, "moe-52b", _MOE_PLAN, all_to_all=algorithm)
            slow, fast = (one.time_breakdown.filter(part="ep")["time"][0] for one in (step, spined))
            rows.append(
                (name, way, round(slow / fast - 1, 9), round(step.time / spined.time - 1, 9))
            )
    return pl.DataFrame(rows, ["domain", "forwarding", "all-to-all", "step"], orient="row")


def deepseek_steps() -> list[float]:
    """The seconds of DeepSeek-V3's step on its H800s, without a spine and with one."""
    clusters = (build("h800", gpus=_DEEPSEEK_PLAN.n_gpus) for build in (rail_only, rail_optimized))
    return [
        train_step(cluster, "deepseek-v3", _DEEPSEEK_PLAN, domains_per_token=4).time
        for cluster in clusters
    ]
