"""How long `tenants` takes, how that grows with the jobs, and how accurate its shortcuts are.

python benchmarks/tenants.py
"""

import numpy as np
import polars as pl
import railsim as rs
from railsim._base.choices import JobPlacement
from timing import cpu_seconds, peak_bytes


def timed(cluster: rs.Cluster, jobs: pl.DataFrame, placement: JobPlacement = "packed") -> float:
    return cpu_seconds(lambda: rs.tenants(cluster, jobs, placement=placement))


def speed() -> None:
    week = rs.job_mix(gpus=16_384)
    oversubscribed = rs.rail_optimized("dgx-h100", gpus=16_384, oversubscription=3, name="3:1")
    for cluster in (rs.rail_only("dgx-h100", gpus=16_384), oversubscribed):
        seconds = timed(cluster, week)
        peak = peak_bytes() / 1e9
        print(f"A week of {week.height:,} jobs on {cluster.name}: {seconds:.1f} s, {peak:.1f} GB")
    placements: tuple[JobPlacement, ...] = ("first_fit", "random")
    for placement in placements:
        print(f"The same on 3:1, {placement}: {timed(oversubscribed, week, placement):.1f} s")
    few, many = (rs.job_mix(gpus=16_384, days=days) for days in (1, 10))
    ratio = timed(oversubscribed, many) / timed(oversubscribed, few)
    print(f"{many.height / few.height:.1f} times the jobs cost {ratio:.1f} times as much")


def retiming() -> None:
    cluster = rs.fat_tree("dgx-h100", gpus=1024, radix=32, oversubscription=3)
    for seed in range(4):
        jobs = rs.job_mix(gpus=1024, days=1, load=0.5, smallest=8, largest=128, seed=seed)
        usual = rs.tenants(cluster, jobs)
        exact = rs.tenants(cluster, jobs, retime=0)
        gaps = usual.jobs["slowdown"] / exact.jobs["slowdown"] - 1
        print(
            f"Against exact retiming: efficiency "
            f"{usual.efficiency / exact.efficiency - 1:+.2%},"
            f" a job's slowdown {np.abs(gaps.to_numpy()).mean():.2%} on average"
        )


def later_jobs() -> None:
    """Checks the slowdowns of successive jobs on random servers against their whole steps."""
    oversubscribed = rs.fat_tree("dgx-h100", gpus=1024, radix=32, oversubscription=7, relay="job")
    for model, plan in [
        ("llama3-70b", rs.Plan(tp=8, dp=32, global_batch=128, zero=1)),
        ("llama3-70b", rs.Plan(tp=4, pp=4, dp=16, global_batch=256, zero=1)),
        ("llama3-8b", rs.Plan(dp=256, global_batch=256, zero=3)),
        ("qwen3-235b-a22b", rs.Plan(dp=256, ep=64, global_batch=1024, zero=1)),
        ("deepseek-v3", rs.Plan(pp=4, dp=64, ep=64, global_batch=1024, zero=1, dispatch="deepep")),
    ]:
        job = {"duration": 1, "model": model, "plan": plan}
        jobs = rs.tenants(
            oversubscribed, [job | {"arrival": 1000 * n} for n in range(6)], placement="random"
        ).jobs
        whole = [
            rs.train_step(oversubscribed, model, plan, gpus=gpus).time
            for gpus in jobs["ranks"].to_list()
        ]
        ratios = jobs["slowdown"].to_numpy() / whole
        gaps = ratios / ratios[0] - 1
        print(
            f"{model}, zero {plan.zero}: later jobs are {gaps.min():+.1%} to {gaps.max():+.1%} off"
        )


if __name__ == "__main__":
    later_jobs()
    retiming()
    speed()
