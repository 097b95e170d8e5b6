"""What a whole cluster costs to buy and to run. Every default here is an assumption."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from railsim._base.checks import finite_number, one_of
from railsim._base.resources import data_table
from railsim._base.units import format_gigabits
from railsim.fabric import Cluster
from railsim.hardware import Domain
from railsim.pricing.bill import cost
from railsim.pricing.prices import PricesLike

_HOURS_A_YEAR = 8766
# These describe a NIC of 400 Gb/s. A NIC of another speed costs and draws in proportion.
_NIC_SPEED = 50e9
_NIC_DOLLARS = 1500.0
_NIC_WATTS = 25.0


@dataclass(frozen=True)
class Ownership:
    """The prices of GPUs and electricity, and the years for which a cluster runs."""

    gpu_dollars: Mapping[str, float]
    """The price of each type of GPU, including its share of the server."""
    dollars_per_kwh: float
    years: float

    @staticmethod
    def checked(
        gpu_dollars: float | Mapping[str, float] | None = None,
        dollars_per_kwh: float = 0.10,
        years: float = 4.0,
    ) -> "Ownership":
        """Checks a user's arguments. A single `gpu_dollars` applies to every type of GPU."""
        prices = {gpu: row["dollars"] for gpu, row in _listed_gpus().items()}
        if not isinstance(gpu_dollars, Mapping):
            gpu_dollars = {} if gpu_dollars is None else dict.fromkeys(prices, gpu_dollars)
        for name, dollars in gpu_dollars.items():
            prices[one_of("gpu_dollars", name, prices)] = finite_number(
                "gpu_dollars", dollars, most=1e12
            )
        return Ownership(
            gpu_dollars=prices,
            dollars_per_kwh=finite_number("dollars_per_kwh", dollars_per_kwh, most=1e6),
            years=finite_number("years", years, least=0.01, most=100),
        )

    @property
    def seconds(self) -> float:
        """The cluster's life, in seconds."""
        return self.years * _HOURS_A_YEAR * 3600

    def electricity(self, watts: float) -> float:
        """Returns the dollars that this much power costs over the cluster's life."""
        return watts / 1000 * self.years * _HOURS_A_YEAR * self.dollars_per_kwh

    def dollars_an_hour(self, cluster: Cluster, prices: PricesLike) -> float:
        """Returns the hourly cost of a cluster's servers, its network and their power."""
        network = cost(cluster, prices=prices)
        servers = self.servers(cluster.domain, cluster.n_gpus)
        dollars = network.dollars + sum(line["dollars"] for line in servers)
        dollars += self.electricity(network.watts + sum(line["watts"] for line in servers))
        return float(dollars / (self.years * _HOURS_A_YEAR))

    def servers(self, domain: Domain, gpus: int) -> list[dict[str, Any]]:
        """Returns two lines of a bill: the GPUs with their share of the servers, and the NICs."""
        gpu = domain.gpu.name
        listed = _listed_gpus()[gpu]

        def line(
            part: str, count: int, dollars: float, watts: float, item: str, source: str
        ) -> dict[str, Any]:
            return {
                "part": part,
                "where": gpu,
                "count": count,
                "unit_dollars": float(dollars),
                "dollars": float(count * dollars),
                "watts": float(count * watts),
                "item": item,
                "source": source,
            }

        gpu_dollars = self.gpu_dollars[gpu]
        gpu_source = "assumed" if gpu_dollars == listed["dollars"] else "given by the user"
        nics = gpus // domain.size * domain.nics
        nic_scale = domain.nic_bandwidth / _NIC_SPEED
        nic_item = f"{format_gigabits(domain.nic_bandwidth, 'G')} NIC"
        return [
            line("GPU", gpus, gpu_dollars, listed["watts"], f"GPU in a {domain.name}", gpu_source),
            line(
                "NIC", nics, _NIC_DOLLARS * nic_scale, _NIC_WATTS * nic_scale, nic_item, "assumed"
            ),
        ]


@cache
def _listed_gpus() -> dict[str, dict[str, Any]]:
    return {row["gpu"]: row for row in data_table("gpu_prices.csv").to_dicts()}
