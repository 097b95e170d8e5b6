"""How long 16,384 H100s with 8,192 MI300Xs take to simulate, against 24,576 H100s.

python benchmarks/mixed.py
"""

from collections.abc import Callable
from functools import partial

from railsim.fabric import Cluster, mixed, rail_only
from railsim.schedules.goals import OPERATIONS
from railsim.training import Plan, best_plans, train_step
from railsim.workloads import collective
from timing import cpu_seconds

RUNS = 3
MODEL = "llama3-405b"
BATCH = 6144
PLANS = {
    "pipeline across": Plan(tp=8, pp=12, dp=256, global_batch=BATCH, zero=1),
    "replicas across": Plan(tp=8, pp=12, dp=256, global_batch=BATCH, zero=1, placement="tp pp dp"),
}


def two_vendors() -> Cluster:
    return mixed([rail_only("dgx-h100", gpus=16_384), rail_only("mi300x", gpus=8192)])


def one_vendor() -> Cluster:
    return rail_only("dgx-h100", gpus=24_576)


def best_seconds(build: Callable[[], Cluster], question: Callable[[Cluster], object]) -> float:
    return min(cpu_seconds(lambda: question(build())) for _ in range(RUNS))


def main() -> None:
    questions: dict[str, Callable[[Cluster], object]] = {
        **{op: partial(collective, op=op, size="1GiB") for op in OPERATIONS},
        **{name: partial(train_step, model=MODEL, plan=plan) for name, plan in PLANS.items()},
        "best_plans": partial(best_plans, model=MODEL, global_batch=BATCH),
    }
    print(f"CPU seconds with building the cluster, best of {RUNS}: mixed, one vendor, their ratio")
    for name, question in questions.items():
        mixed_seconds = best_seconds(two_vendors, question)
        single_seconds = best_seconds(one_vendor, question)
        ratio = mixed_seconds / single_seconds
        print(f"{name:16} {mixed_seconds:6.2f} {single_seconds:6.2f} {ratio:6.1f}")


if __name__ == "__main__":
    main()
