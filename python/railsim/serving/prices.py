"""What an hour of one GPU costs."""

from dataclasses import dataclass
from functools import cached_property

from railsim._base.checks import finite_number
from railsim.fabric import Cluster
from railsim.pricing import PricesLike, load_prices
from railsim.pricing.ownership import Ownership


@dataclass(frozen=True, eq=False)
class GpuHour:
    cluster: Cluster
    stated: float | None
    prices: PricesLike

    @staticmethod
    def checked(cluster: Cluster, dollars: float | None, prices: PricesLike) -> "GpuHour":
        stated = None if dollars is None else finite_number("gpu_hour_dollars", dollars, most=1e9)
        return GpuHour(cluster, stated, load_prices(prices))

    @cached_property
    def dollars(self) -> float:
        if self.stated is not None:
            return self.stated
        return Ownership.checked().dollars_an_hour(self.cluster, self.prices) / self.cluster.n_gpus

    def per_million_tokens(self, gpus: int, tokens_per_second: float) -> float:
        return gpus * self.dollars / 3600 / tokens_per_second * 1e6

    @property
    def notes(self) -> list[str]:
        if self.stated is not None:
            return []
        return [
            f"An hour of a GPU costs ${self.dollars:.2f} with its share of the network and of the "
            "power, at assumed prices. Give gpu_hour_dollars for your own."
        ]
