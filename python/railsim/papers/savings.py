"""What rail-only saves in dollars and watts."""

import polars as pl

from railsim import hardware
from railsim._base.resources import data_table
from railsim.fabric import rail_only, rail_optimized
from railsim.pricing import PricesLike, cost

FIRST_VERSION_PRICES = {"switch_dollars": 748, "transceiver_dollars": 374}
"""The prices in the first version of the Rail-only paper."""
RADIX = 64
"""The number of ports on a switch in `savings_by_gpu_count`."""
_EXPONENTS = range(10, 16)


def saving(gpus: int, radix: int, domain_size: int, prices: PricesLike) -> dict[str, float]:
    """Returns the shares of a rail-optimized network's `cost` and `power` that rail-only saves."""
    domain = hardware.domain("dgx-gh200", size=domain_size)
    with_spine = cost(rail_optimized(domain, gpus=gpus, radix=radix), prices=prices)
    without_spine = cost(rail_only(domain, gpus=gpus, radix=radix), prices=prices)
    return {
        "gpus": gpus,
        "domain_size": domain_size,
        "cost": _share_saved(without_spine.dollars, with_spine.dollars),
        "power": _share_saved(without_spine.watts, with_spine.watts),
    }


def _share_saved(amount: float, baseline: float) -> float:
    """A user's price list may set every price or wattage to 0, and nothing is saved then."""
    return 1 - amount / baseline if baseline else 0.0


def savings_at_the_papers_sizes(prices: PricesLike = None) -> pl.DataFrame:
    """Tabulates `saving` at the six pairs of size and radix that give the paper's ranges."""
    settings = data_table("rail_only_counts.csv").select("gpus", "radix").rows()
    return pl.DataFrame(saving(gpus, radix, 256, prices) for gpus, radix in settings)


def savings_by_gpu_count(prices: PricesLike) -> pl.DataFrame:
    """Tabulates `saving` from 1,024 to 65,536 GPUs, in domains of 8 and of 256.

    There are eight even steps in each doubling, and also a size one domain past each power of two.
    A new tier of switches can begin there, and rail-only may then cost more than rail-optimized.
    """
    even_steps = {2**exponent * eighths // 8 for exponent in _EXPONENTS for eighths in range(8, 17)}
    return pl.DataFrame(
        saving(gpus, RADIX, domain_size, prices)
        for domain_size in (8, 256)
        for gpus in sorted(even_steps | {2**exponent + domain_size for exponent in _EXPONENTS})
        if gpus % domain_size == 0
    )
