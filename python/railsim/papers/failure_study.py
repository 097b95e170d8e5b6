"""How much many faults at once slow a job of 8,192 GPUs, with and without a spine.

The study takes most of an hour, so its table is stored. This command writes the table again:

python -m railsim.papers.failure_study data/failure_study.csv
"""

import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.choices import NetworkName, RoutingName
from railsim._base.columns import Ints
from railsim._base.errors import NoRouteError
from railsim._base.files import write_atomically
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import build_clos
from railsim.papers.failures import STUDY_GPUS
from railsim.training import Plan, train_step
from railsim.workloads import collective


class _StudiedDomain(NamedTuple):
    name: str
    gpus_used: int


_DOMAINS = {
    8: _StudiedDomain("dgx-h100", gpus_used=8),
    # NVIDIA's own runs also use 64 of a rack's 72 GPUs.
    72: _StudiedDomain("gb200-nvl72", gpus_used=64),
    256: _StudiedDomain("dgx-gh200", gpus_used=256),
}
_NETWORKS: tuple[NetworkName, ...] = ("rail-only", "rail-optimized")
_STEPS = {
    "dense step": ("gpt-1t", Plan(tp=8, pp=32, dp=32, global_batch=1024, zero=1)),
    # Without CUDA graphs, the GPUs' waits for a Grace host would hide much of the damage.
    "MoE step": (
        "deepseek-v3",
        Plan(pp=8, dp=1024, ep=256, global_batch=8192, zero=1, cuda_graphs="partial"),
    ),
}
# This is 2 MiB for each pair of GPUs, so sending takes far longer than posting the messages.
_ALL_TO_ALL_SIZE = "16GiB"
_ROUTED_LOADS: list[tuple[RoutingName, str]] = [
    ("spray", "all-to-all"),
    ("spray", "dense step"),
    ("spray", "MoE step"),
    ("ecmp", "MoE step"),
]
_FAILED_SHARES = (0.005, 0.02, 0.05)
_MIN_DRAWS = 10
_MAX_DRAWS = 100
# The draws stop once the standard error of the mean slowdown is below either of these limits.
_MAX_ABSOLUTE_ERROR = 0.005
_MAX_RELATIVE_ERROR = 0.05


class FailureTrial(NamedTuple):
    """One load on one network, with the seed that picks the failed parts and the hashes."""

    domain_size: int
    network: NetworkName
    routing: RoutingName
    load: str
    seed: int

    def time(self, part: str = "nics", share: float = 0.0) -> float | None:
        """Times the load with a share of the parts failed. None means that GPUs are cut off."""
        cluster, gpus = _healthy_cluster(self.domain_size, self.network)
        # The order depends only on the seed, so a larger share adds to the faults of a smaller one.
        order = np.random.default_rng(self.seed).permutation(_parts_that_can_fail(cluster, part))
        faults: dict[str, Any] = {part: order[: round(share * len(order))]}
        damaged = cluster.fail(**faults)
        options: dict[str, Any] = {"routing": self.routing, "seed": self.seed}
        try:
            if self.load in _STEPS:
                model, plan = _STEPS[self.load]
                return train_step(damaged, model, plan, **options).time
            return collective(damaged, "all_to_all", _ALL_TO_ALL_SIZE, ranks=gpus, **options).time
        except NoRouteError:
            return None


@lru_cache(maxsize=1)
def _healthy_cluster(domain_size: int, network: NetworkName) -> tuple[Cluster, Ints]:
    """Returns the cluster with no faults, and the GPUs that the job uses."""
    domain = _DOMAINS[domain_size]
    cluster = build_clos(network, domain.name, STUDY_GPUS // domain.gpus_used * domain_size)
    return cluster, np.flatnonzero(np.arange(cluster.n_gpus) % domain_size < domain.gpus_used)


def _parts_that_can_fail(cluster: Cluster, part: str) -> Ints:
    """Lists the parts of one kind. A NIC's own link is left out, since it fails as the NIC does."""
    fabric = cluster.fabric
    if part == "links":
        return np.flatnonzero(fabric.climbs & (fabric.tier[fabric.src] > 0))
    return np.arange(cluster.n_gpus if part == "nics" else len(fabric.radix))


def _draws(trial: FailureTrial, part: str, share: float) -> Iterator[dict[str, Any]]:
    """Yields a row for each seed, until the mean slowdown is precise enough.

    Some kinds of fault nearly always cost the same, and others need many draws.
    """
    slowdowns = []
    for seed in range(_MAX_DRAWS):
        drawn = trial._replace(seed=seed)
        # The healthy time depends on the seed only if flows are hashed.
        healthy_time = _healthy_time(drawn if trial.routing == "ecmp" else trial)
        time = drawn.time(part, share)
        yield drawn._asdict() | {
            "healthy_time": healthy_time,
            "part": part,
            "share": share,
            "time": time,
        }
        if time and healthy_time:
            slowdowns.append(time / healthy_time - 1)
        if _is_mean_precise(slowdowns):
            return


def _is_mean_precise(slowdowns: list[float]) -> bool:
    if len(slowdowns) < _MIN_DRAWS:
        return False
    standard_error = np.std(slowdowns, ddof=1) / np.sqrt(len(slowdowns))
    allowed = max(_MAX_ABSOLUTE_ERROR, _MAX_RELATIVE_ERROR * float(np.mean(slowdowns)))
    return bool(standard_error <= allowed)


@cache
def _healthy_time(trial: FailureTrial) -> float | None:
    return trial.time()


def run_study() -> pl.DataFrame:
    rows: list[dict[str, Any]] = []
    for domain_size, network, (routing, load) in product(_DOMAINS, _NETWORKS, _ROUTED_LOADS):
        trial = FailureTrial(domain_size, network, routing, load, seed=0)
        for part, share in product(("links", "switches", "nics"), _FAILED_SHARES):
            rows += _draws(trial, part, share)
        print(domain_size, network, routing, load, f"{len(rows):,} rows", flush=True)
    return pl.DataFrame(rows).with_columns(pl.col("healthy_time", "time").round_sig_figs(6))


if __name__ == "__main__":
    write_atomically(Path(sys.argv[1]), run_study().write_csv())
