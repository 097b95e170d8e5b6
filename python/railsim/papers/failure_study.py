"""How much many faults at once slow 8,192 GPUs, with and without a spine between the rails.

python -m railsim.papers.failure_study data/failure_study.csv

It takes most of an hour, so its table is stored.
"""

import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.columns import Ints
from railsim._base.errors import NoRouteError
from railsim._base.files import write_atomically
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import build
from railsim.fabric.topologies.design import NETWORKS
from railsim.training import Plan, train_step
from railsim.workloads import collective

_GPUS = 8192
# By size: a domain, and the GPUs of it that the job uses. NVIDIA's runs use 64 of a rack's 72 too.
_DOMAINS = {8: ("dgx-h100", 8), 72: ("gb200-nvl72", 64), 256: ("dgx-gh200", 256)}
_STEPS = {
    "dense step": ("gpt-1t", Plan(tp=8, pp=32, dp=32, global_batch=1024, zero=1)),
    # Without CUDA graphs, waits for a Grace host would hide much of the damage.
    "MoE step": (
        "deepseek-v3",
        Plan(pp=8, dp=1024, ep=256, global_batch=8192, zero=1, cuda_graphs="partial"),
    ),
}
# With 2 MiB a pair, the bytes take far longer than posting the messages does.
_EXCHANGE = "16GiB"
_LOADS = [*product(["spray"], ["all-to-all", *_STEPS]), ("ecmp", "MoE step")]
_SHARES = (0.005, 0.02, 0.05)
_FEWEST_DRAWS, _MOST_DRAWS = 10, 100
# A mean slowdown is known well enough once its standard error is below either of these.
_ERROR_IN_POINTS, _ERROR_OF_ITSELF = 0.005, 0.05


class Trial(NamedTuple):
    domain_size: int
    network: str
    routing: str
    load: str
    seed: int

    def time(self, part: str = "nics", share: float = 0.0) -> float | None:
        """With this share of the parts failed. None if that cuts some of the job's GPUs off."""
        cluster, gpus = _healthy(self.domain_size, self.network)
        # A larger share adds to the faults of a smaller one.
        parts = np.random.default_rng(self.seed).permutation(_parts(cluster, part))
        damaged = cluster.fail(**{part: parts[: round(share * len(parts))]})  # type: ignore[arg-type]
        options: dict[str, Any] = {"routing": self.routing, "seed": self.seed}
        try:
            if self.load in _STEPS:
                return train_step(damaged, *_STEPS[self.load], **options).time
            return collective(damaged, "all_to_all", _EXCHANGE, ranks=gpus, **options).time
        except NoRouteError:
            return None


@lru_cache(maxsize=1)
def _healthy(size: int, network: str) -> tuple[Cluster, Ints]:
    name, used = _DOMAINS[size]
    cluster = build(network, name, _GPUS // used * size)
    return cluster, np.flatnonzero(np.arange(cluster.n_gpus) % size < used)


def _parts(cluster: Cluster, part: str) -> Ints:
    """The links are those between switches, since losing one at a NIC is losing the NIC."""
    fabric = cluster.fabric
    if part == "links":
        return np.flatnonzero(fabric.climbs & (fabric.tier[fabric.src] > 0))
    return np.arange(cluster.n_gpus if part == "nics" else len(fabric.radix))


def _draws(trial: Trial, part: str, share: float) -> Iterator[dict[str, Any]]:
    """A row for each seed. Some faults nearly always cost the same, and some need many draws."""
    extras = []
    for seed in range(_MOST_DRAWS):
        drawn = trial._replace(seed=seed)
        healthy, time = (
            _healthy_time(drawn if trial.routing == "ecmp" else trial),
            drawn.time(part, share),
        )
        yield drawn._asdict() | {
            "healthy_time": healthy,
            "part": part,
            "share": share,
            "time": time,
        }
        extras += [time / healthy - 1] if time and healthy else []
        if _is_known(extras):
            return


def _is_known(extras: list[float]) -> bool:
    if len(extras) < _FEWEST_DRAWS:
        return False
    error = np.std(extras, ddof=1) / np.sqrt(len(extras))
    return bool(error <= max(_ERROR_IN_POINTS, _ERROR_OF_ITSELF * float(np.mean(extras))))


@cache
def _healthy_time(trial: Trial) -> float | None:
    return trial.time()


def study() -> pl.DataFrame:
    rows: list[dict[str, Any]] = []
    for size, network, (routing, load) in product(_DOMAINS, NETWORKS[:2], _LOADS):
        trial = Trial(size, network, routing, load, seed=0)
        for part, share in product(("links", "switches", "nics"), _SHARES):
            rows += _draws(trial, part, share)
        print(*trial[:-1], f"{len(rows):,} rows", flush=True)
    return pl.DataFrame(rows).with_columns(pl.col("healthy_time", "time").round_sig_figs(6))


if __name__ == "__main__":
    write_atomically(Path(sys.argv[1]), study().write_csv())
