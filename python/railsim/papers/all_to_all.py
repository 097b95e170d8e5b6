"""How much longer an all-to-all takes on a network without a spine."""

from collections.abc import Iterable

import polars as pl

from railsim import hardware
from railsim._base.choices import AllToAllAlgorithm
from railsim.fabric import rail_only, rail_optimized
from railsim.hardware import Domain
from railsim.workloads import collective

FORWARDING: dict[str, AllToAllAlgorithm] = {"in two phases": "two_phase", "pipelined": "direct"}
"""The two ways to forward traffic between rails, each with the algorithm that uses it."""
_SIZE = 2**30


def overhead(domain: Domain, n_domains: int, algorithm: AllToAllAlgorithm = "two_phase") -> float:
    """Returns the extra time of an all-to-all on rail-only, as a share of rail-optimized's time.

    Both clusters are ideal. Rail-only runs `algorithm`, and rail-optimized sends directly.
    """
    gpus = domain.size * n_domains
    without_spine = rail_only(domain, gpus=gpus).ideal()
    with_spine = rail_optimized(domain, gpus=gpus).ideal()
    forwarded = collective(without_spine, "all_to_all", _SIZE, algorithm=algorithm)
    direct = collective(with_spine, "all_to_all", _SIZE, algorithm="direct")
    return round(forwarded.time / direct.time - 1, 12)


def overhead_by_domain_speed(name: str, n_domains: int, ratios: Iterable[float]) -> pl.DataFrame:
    """Tabulates `overhead` for each ratio of the domain's bandwidth to the NIC's bandwidth."""
    nic_bandwidth = hardware.domain(name).nic_bandwidth
    rows = []
    for ratio in ratios:
        domain = hardware.domain(name, hb_bandwidth=ratio * nic_bandwidth)
        for forwarding, algorithm in FORWARDING.items():
            extra = overhead(domain, n_domains, algorithm)
            rows.append({"ratio": float(ratio), "forwarding": forwarding, "overhead": extra})
    return pl.DataFrame(rows)
