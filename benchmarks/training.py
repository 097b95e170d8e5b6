"""How long predicting a step and searching for a plan take.

python benchmarks/training.py
"""

from collections.abc import Callable
from functools import partial

from railsim.fabric import Cluster, rail_only
from railsim.training import Plan, best_plans, train_step
from timing import cpu_seconds

GPUS = 32_768
BATCH = 4096
RUNS = 3


def seconds_of_runs(
    question: Callable[[Cluster], object], domain: str, gpus: int = GPUS
) -> list[float]:
    """Times several runs. Each gets a new cluster, so that it finds no routes in a cache."""
    return [cpu_seconds(partial(question, rail_only(domain, gpus=gpus))) for _ in range(RUNS)]


def step(cluster: Cluster) -> object:
    plan = Plan(
        tp=8, pp=64, dp=cluster.n_gpus // 512, global_batch=cluster.n_gpus // 8, interleave=2
    )
    return train_step(cluster, "gpt-1t", plan)


def search(cluster: Cluster) -> object:
    return best_plans(cluster, "gpt-1t", global_batch=BATCH)


def analytic_search(cluster: Cluster) -> object:
    return best_plans(cluster, "gpt-1t", global_batch=BATCH, top=1, method="analytic")


def main() -> None:
    print(f"GPT-1T on {GPUS:,} GPUs, CPU seconds: the first run, and the best of {RUNS}")
    for domain in ("dgx-h100", "dgx-gh200"):
        for question in (step, analytic_search, search):
            seconds = seconds_of_runs(question, domain)
            print(f"{domain:10} {question.__name__:16} {seconds[0]:6.3f} {min(seconds):6.3f}")
    large, small = (min(seconds_of_runs(step, "dgx-h100", gpus)) for gpus in (GPUS, 512))
    print(f"One pipeline on {GPUS // 512} times the GPUs takes {large / small:.1f} times as long.")


if __name__ == "__main__":
    main()
