"""How long `serve` and `best_deployments` take, and how accurate the search's shortcuts are.

python benchmarks/serving.py
"""

from dataclasses import replace
from functools import partial
from statistics import median

import railsim as rs
from railsim.calibration.published_serving import measured_points
from timing import cpu_seconds, in_a_fresh_process, peak_bytes

WIDE = rs.Deployment(
    tp=32, attention_dp=True, replicas=20, prefill=rs.Deployment(tp=8, replicas=48)
)
LARGE = [
    ("deepseek-v3", WIDE, 600),
    ("deepseek-v3", rs.Deployment(tp=64, attention_dp=True, replicas=16), 5),
    ("llama3-70b", rs.Deployment(tp=2, replicas=512, software="vllm"), 2000),
]
SEARCHES = [
    ("gb200-nvl72", "deepseek-v3"),
    ("dgx-h200", "deepseek-v3"),
    ("gb200-nvl72", "qwen3-30b-a3b"),
    ("dgx-h100", "llama3-70b"),
]


def published_points() -> None:
    seconds = [cpu_seconds(point.predicted) for point in measured_points()]
    print(f"A published point: {median(seconds):.3f} s, and at most {max(seconds):.2f} s")


def on_1024_gpus(model: str, deployment: rs.Deployment, rate: float) -> str:
    def timed(count: int, output_tokens: int = 512) -> float:
        cluster = rs.rail_optimized("dgx-h200", gpus=1024)
        share = 512 / output_tokens
        requests = rs.request_mix(count=count, output_tokens=output_tokens, rate=rate * share)
        return cpu_seconds(lambda: rs.serve(cluster, model, deployment, requests).requests)

    million = timed(10**6)
    peak = peak_bytes() / 1e9
    return (
        f"A million requests on {deployment.label}: {million:.1f} s, {peak:.2f} GB. That is "
        f"{million / timed(10**5):.1f} times a tenth as many, and answers of 8 times the length "
        f"cost {timed(10**6, 4096) / million:.1f} times as much"
    )


def search(domain: str, model: str) -> None:
    """Checks the five best rows against `serve`, at their rates and with 30 rounds of requests."""
    cluster = rs.rail_optimized(domain, gpus=72)
    found = []
    run_search = partial(
        rs.best_deployments, cluster, model, rs.request_mix(), ttft="2s", tpot="50ms"
    )
    seconds = cpu_seconds(lambda: found.append(run_search()))
    ttfts = []
    tpot_errors = []
    for row in found[0].unique("deployment", maintain_order=True).head(5).iter_rows(named=True):
        requests = rs.request_mix(count=30 * row["concurrency"], rate=row["rate"])
        served = rs.serve(cluster, model, rs.Deployment.from_row(row), requests)
        ttfts.append(served.ttft)
        tpot_errors.append(served.tpot / row["tpot"] - 1)
    print(
        f"A search for {model} on 72 of {domain}: {seconds:.1f} s. Served at length, tpot is "
        f"{min(tpot_errors):+.0%} to {max(tpot_errors):+.0%} off, and ttft is at most "
        f"{max(ttfts):.2f} s"
    )


def sharing() -> None:
    """Compares two extremes: a replica alone, and all replicas exchanging at the same moment."""
    requests = rs.request_mix(count=128 * 64, output_tokens=50, spread=0)
    for ratio in (1, 3):
        cluster = rs.fat_tree("dgx-h200", gpus=384, oversubscription=ratio)
        for dispatch in ("deepep", "deepep_v1"):
            replica = rs.Deployment(tp=64, attention_dp=True, dispatch=dispatch)
            # The second replica shares both of its leaves with other replicas.
            elsewhere = cluster.fail(gpus=range(64))
            alone = rs.serve(elsewhere, "deepseek-v3", replica, requests, prefix_hits=1).tpot
            for_all_replicas = requests.sample(6 * requests.height, with_replacement=True)
            served = rs.serve(
                cluster,
                "deepseek-v3",
                replace(replica, replicas=6),
                for_all_replicas,
                prefix_hits=1,
            )
            together = served.requests.filter(replica=1)["tpot"].to_numpy().mean()
            print(f"At {ratio}:1 with {dispatch}, the others add {together / alone - 1:.1%}")


if __name__ == "__main__":
    for case in LARGE:
        print(in_a_fresh_process(partial(on_1024_gpus, *case)))
    published_points()
    for domain, model in SEARCHES:
        search(domain, model)
    sharing()
