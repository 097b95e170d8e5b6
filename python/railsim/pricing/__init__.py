"""The price and the power of the parts in a cluster's network."""

from railsim.pricing.bill import Cost, cost
from railsim.pricing.prices import Prices, PricesLike, load_prices, radixes_on_sale

__all__ = ["Cost", "Prices", "PricesLike", "cost", "load_prices", "radixes_on_sale"]
