"""Prices an hour of one GPU, and from that a million tokens."""

from dataclasses import dataclass
from functools import cached_property

from railsim._base.checks import finite_number
from railsim.fabric import Cluster
from railsim.pricing import PricesLike, load_prices
from railsim.pricing.ownership import Ownership


@dataclass(frozen=True, eq=False)
class GpuHourPrice:
    """The price that the user stated, or else one GPU's share of the cost of owning the cluster."""

    cluster: Cluster
    stated_dollars: float | None
    prices: PricesLike

    @staticmethod
    def checked(cluster: Cluster, dollars: float | None, prices: PricesLike) -> "GpuHourPrice":
        stated = None if dollars is None else finite_number("gpu_hour_dollars", dollars, most=1e9)
        return GpuHourPrice(cluster, stated, load_prices(prices))

    @cached_property
    def dollars(self) -> float:
        if self.stated_dollars is not None:
            return self.stated_dollars
        cluster_dollars = Ownership.checked().dollars_an_hour(self.cluster, self.prices)
        return float(cluster_dollars / self.cluster.n_gpus)

    def per_million_tokens(self, gpus: int, tokens_per_second: float) -> float:
        """Returns the dollars for a million tokens, if these GPUs together have this throughput."""
        return gpus * self.dollars / 3600 / tokens_per_second * 1e6

    @property
    def notes(self) -> list[str]:
        if self.stated_dollars is not None:
            return []
        return [
            f"At assumed prices, an hour of one GPU costs ${self.dollars:.2f}, including its share "
            "of the network and the power. Pass gpu_hour_dollars to use your own price."
        ]
