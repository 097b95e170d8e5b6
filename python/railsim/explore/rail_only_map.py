"""Maps the cluster sizes at which dropping the spine saves money, and what that costs in time."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import polars as pl

from railsim import hardware
from railsim._base.checks import bounded_list, is_list, shown
from railsim._base.choices import TechnologyName
from railsim._base.divisors import floor_power_of_two
from railsim._base.errors import InputError
from railsim._base.progress import Progress
from railsim._base.threads import on_all_cores
from railsim.fabric import Cluster, rail_only, rail_optimized
from railsim.fabric.topologies.domains import whole_domains
from railsim.hardware import Domain
from railsim.pricing import cost
from railsim.tenancy.kinds import default_model, default_plan
from railsim.training import train_step
from railsim.workloads import collective

EXTRA_TIME_COLUMNS = ("dense_step", "moe_step", "all_to_all", "all_to_all_nic_down")
"""The columns that hold rail-only's extra time."""
_FEWEST_GPUS = 512
_MOST_GPUS = 65_536
_MAX_SIZES = 1000
_PRICED_SIZES_PER_DOUBLING = 6
_BYTES_PER_PAIR = 2**20


class _NetworkPair(NamedTuple):
    """The same GPUs on a rail-only network and on a rail-optimized network."""

    without_spine: Cluster
    with_spine: Cluster


@Progress("Trying sizes")
def rail_only_map(
    domain: str | Domain = "dgx-h100",
    *,
    gpus: Iterable[int] | None = None,
    radix: int = 64,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> pl.DataFrame:
    """Compares rail-only with rail-optimized at many sizes, with the software that ships today.

    Args:
        domain: The servers, as a `Domain` or its name in the catalogue.
        gpus: The sizes to try, each in whole domains. By default railsim times each doubling from
            512 to 65,536 GPUs, and both sides of each size at which a network needs another tier of
            switches. The saving also moves with each new pod, so the default prices six sizes in
            each doubling as well, and leaves their times null.
        radix: The number of ports of a switch.
        technology: "infiniband", "roce" or "ultra_ethernet", as in `rs.rail_only`.
        queue_pairs: The number of queue pairs between two NICs. By default the technology decides.

    Returns:
        A table with a row for each size, and the columns below. Savings and extra times are shares
        of rail-optimized's figure, so 0.1 means 10%.

        - `domain` and `gpus` describe the cluster.
        - `tiers` and `tiers_with_spine` are the tiers of switches in rail-only and in
          rail-optimized.
        - `saved_paper` and `saved_shop` are what rail-only saves of the network's cost, at the
          Rail-only paper's prices and at retail prices.
        - `dense_step` and `moe_step` are rail-only's extra time for a training step of Llama 3 70B
          and of Qwen3-235B, on the plans that `rs.tenants` gives such jobs. A step uses a power of
          two of the domains, and a power of two of the GPUs in each.
        - `all_to_all` is rail-only's extra time for an all-to-all of 1 MiB between each pair of
          GPUs, and `all_to_all_nic_down` is the same with one NIC dead on both networks.

    Example:
        At 128 GPUs each rail fits on one switch, so rail-only needs no second tier.

        >>> [row] = rs.rail_only_map("dgx-h100", gpus=[128]).to_dicts()
        >>> row["tiers"], row["tiers_with_spine"], round(row["saved_paper"], 2)
        (1, 2, 0.62)
    """
    servers = hardware.domain(domain)
    options: dict[str, Any] = {"radix": radix, "technology": technology, "queue_pairs": queue_pairs}

    def build_pair(n_gpus: int) -> _NetworkPair:
        return _NetworkPair(
            without_spine=rail_only(servers, gpus=n_gpus, **options),
            with_spine=rail_optimized(servers, gpus=n_gpus, **options),
        )

    if gpus is None:
        timed_sizes = _default_timed_sizes(servers, build_pair)
        sizes = sorted(timed_sizes | _log_spaced_sizes(servers, _PRICED_SIZES_PER_DOUBLING))
    else:
        sizes = _check_sizes(gpus, servers)
        timed_sizes = set(sizes)
    rows = on_all_cores(
        lambda size: _row(servers, size, build_pair(size), size in timed_sizes), sizes, "sizes"
    )
    return pl.DataFrame(rows)


def _check_sizes(gpus: Iterable[int], domain: Domain) -> list[int]:
    entries = bounded_list("gpus", gpus, _MAX_SIZES) if is_list(gpus) else []
    if not entries:
        raise InputError(f"{shown('gpus', gpus)} lists no size. Give some, such as [1024, 4096].")
    sizes = [whole_domains("gpus", entry, domain) for entry in entries]
    if min(sizes) == domain.size:
        raise InputError(f"gpus={domain.size} is one domain, which needs no network. Use more.")
    return sizes


def _log_spaced_sizes(domain: Domain, per_doubling: int) -> set[int]:
    """Returns sizes in whole domains that are evenly spaced on a logarithmic scale."""
    count = per_doubling * int(math.log2(_MOST_GPUS / _FEWEST_GPUS)) + 1
    sizes = (round(_FEWEST_GPUS * 2 ** (step / per_doubling)) for step in range(count))
    return {max(gpus // domain.size, 2) * domain.size for gpus in sizes}


def _default_timed_sizes(domain: Domain, build_pair: Callable[[int], _NetworkPair]) -> set[int]:
    """Returns each doubling, and the sizes just before and just after each new tier of switches."""
    doublings = _log_spaced_sizes(domain, per_doubling=1)
    designs = (cluster.design for gpus in doublings for cluster in build_pair(gpus))
    before_new_tier = {design.gpus + design.headroom for design in designs if design}
    after_new_tier = {gpus + domain.size for gpus in before_new_tier}
    return doublings | {
        gpus for gpus in before_new_tier | after_new_tier if min(doublings) <= gpus < max(doublings)
    }


def _row(domain: Domain, gpus: int, pair: _NetworkPair, is_timed: bool) -> dict[str, Any]:
    row: dict[str, Any] = {
        "domain": domain.name,
        "gpus": gpus,
        "tiers": int(pair.without_spine.fabric.tier.max()),
        "tiers_with_spine": int(pair.with_spine.fabric.tier.max()),
    }
    dollars = cost(pair.without_spine).totals
    dollars_with_spine = cost(pair.with_spine).totals
    for price_list in dollars:
        row[f"saved_{price_list}"] = 1 - dollars[price_list] / dollars_with_spine[price_list]
    if is_timed:
        times = _times(pair.without_spine)
        times_with_spine = _times(pair.with_spine)
        row |= {
            column: times[column] / times_with_spine[column] - 1 for column in EXTRA_TIME_COLUMNS
        }
    return row


def _times(cluster: Cluster) -> dict[str, float]:
    """Returns the cluster's time for each of `EXTRA_TIME_COLUMNS`."""
    domain_size = cluster.domain.size
    job_gpus = floor_power_of_two(cluster.n_gpus // domain_size) * floor_power_of_two(domain_size)
    dense = default_model("dense", _MOST_GPUS)
    moe = default_model("moe", _MOST_GPUS)
    size = _BYTES_PER_PAIR * cluster.n_gpus
    return {
        "dense_step": train_step(cluster, dense, default_plan(dense, job_gpus, domain_size)).time,
        "moe_step": train_step(cluster, moe, default_plan(moe, job_gpus, domain_size)).time,
        "all_to_all": collective(cluster, "all_to_all", size).time,
        "all_to_all_nic_down": collective(cluster.fail(nics=[0]), "all_to_all", size).time,
    }
