"""Where dropping the spine saves money, and what it costs in time."""

import math
from collections.abc import Iterable
from typing import Any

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
from railsim.tenancy.kinds import usual_model, usual_plan
from railsim.training import train_step
from railsim.workloads import collective

_FEWEST_GPUS, _MOST_GPUS, _MOST_SIZES = 512, 65_536, 1000
_PRICED_A_DOUBLING = 6
_BYTES_A_PAIR = 2**20
_Options = dict[str, Any]
"""Those of the builders."""
TIMES = ("dense_step", "moe_step", "all_to_all", "all_to_all_nic_down")


@Progress("Trying sizes")
def rail_only_map(
    domain: str | Domain = "dgx-h100",
    *,
    gpus: Iterable[int] | None = None,
    radix: int = 64,
    technology: TechnologyName = "infiniband",
    queue_pairs: int | None = None,
) -> pl.DataFrame:
    """Rail-only against rail-optimized with the software that ships, in a row for each size.

    `saved_paper` and `saved_shop` are the shares of the network's cost that rail-only saves at
    the two price lists. The other shares are the extra time that it takes: for a step of Llama 3
    70B and of Qwen3-235B, and for an all-to-all of 1 MiB a pair, healthy and with one NIC dead.

    Args:
        gpus: the sizes to try. By default each doubling from 512 to 65,536, and both sides of
            each size at which a network needs another tier of switches. Each pod that opens moves
            the saving too, so the default also prices sizes in between, with nulls for times.
        radix, technology, queue_pairs: as in `rail_only`.
    """
    unit = hardware.domain(domain)
    options = {"radix": radix, "technology": technology, "queue_pairs": queue_pairs}
    if gpus is None:
        timed = _timed_sizes(unit, options)
        return _table(unit, options, sorted(timed | _even_steps(unit, _PRICED_A_DOUBLING)), timed)
    if not (sizes := bounded_list("gpus", gpus, _MOST_SIZES) if is_list(gpus) else []):
        raise InputError(f"{shown('gpus', gpus)} lists no size. Give some, such as [1024, 4096].")
    if min(sizes := [whole_domains("gpus", size, unit) for size in sizes]) == unit.size:
        raise InputError(f"gpus={unit.size} is one domain, which needs no network. Use more.")
    return _table(unit, options, sizes, timed=set(sizes))


def _pair(domain: Domain, gpus: int, options: _Options) -> list[Cluster]:
    return [build(domain, gpus=gpus, **options) for build in (rail_only, rail_optimized)]


def _even_steps(domain: Domain, a_doubling: int) -> set[int]:
    """Sizes in whole domains, evenly spaced on a logarithmic scale."""
    count = a_doubling * int(math.log2(_MOST_GPUS / _FEWEST_GPUS)) + 1
    sizes = (round(_FEWEST_GPUS * 2 ** (step / a_doubling)) for step in range(count))
    return {max(gpus // domain.size, 2) * domain.size for gpus in sizes}


def _timed_sizes(domain: Domain, options: _Options) -> set[int]:
    doublings = _even_steps(domain, 1)
    designs = (one.design for gpus in doublings for one in _pair(domain, gpus, options))
    fullest = {one.gpus + one.headroom for one in designs if one}
    at_steps = {gpus + more for gpus in fullest for more in (0, domain.size)}
    return doublings | {gpus for gpus in at_steps if min(doublings) <= gpus < max(doublings)}


def _table(domain: Domain, options: _Options, sizes: list[int], timed: set[int]) -> pl.DataFrame:
    rows = on_all_cores(lambda gpus: _row(domain, gpus, options, gpus in timed), sizes, "sizes")
    return pl.DataFrame(rows)


def _row(domain: Domain, gpus: int, options: _Options, is_timed: bool) -> dict[str, Any]:
    only, full = pair = _pair(domain, gpus, options)
    tiers = [int(cluster.fabric.tier.max()) for cluster in pair]
    row: dict[str, Any] = {"domain": domain.name, "gpus": gpus}
    row |= {"tiers": tiers[0], "tiers_with_spine": tiers[1]}
    cheap, dear = (cost(cluster).totals for cluster in pair)
    row |= {f"saved_{prices}": 1 - cheap[prices] / dear[prices] for prices in cheap}
    if not is_timed:
        return row
    extra = (slow / fast - 1 for slow, fast in zip(_times(only), _times(full), strict=True))
    return row | dict(zip(TIMES, extra, strict=True))


def _times(cluster: Cluster) -> list[float]:
    """Each of `TIMES`. A step takes a power of two of the domains, and of the GPUs in each."""
    size, times = cluster.domain.size, []
    gpus = floor_power_of_two(cluster.n_gpus // size) * floor_power_of_two(size)
    for model in (usual_model(kind, _MOST_GPUS) for kind in ("dense", "moe")):
        times.append(train_step(cluster, model, usual_plan(model, gpus, size)).time)
    for state in (cluster, cluster.fail(nics=[0])):
        times.append(collective(state, "all_to_all", _BYTES_A_PAIR * cluster.n_gpus).time)
    return times
