"""What a cluster's network costs and draws, line by line."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from railsim._base.checks import true_or_false
from railsim._base.display import Summarized
from railsim._base.files import FilePath, write_atomically
from railsim._base.sheets import csv_text
from railsim._base.units import format_dollars, format_watts
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.topologies.wiring import wire
from railsim.pricing.cable_list import cable_list
from railsim.pricing.parts import CO_PACKAGED, Item, border_items, items_of
from railsim.pricing.prices import PRICE_LISTS, Prices, PricesLike, load_prices, price_list

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Cost(Summarized):
    """The network between domains. GPUs, NICs and the insides of domains come with the servers."""

    name: str
    table: pl.DataFrame
    """One row for each kind of part, tier, speed and length. `item` says what to order."""
    headroom: int | None
    """How many more GPUs fit before the network needs another tier; None unless built as one."""
    cluster: Cluster
    prices: Prices
    optical: bool = False
    """Whether it has optical circuit switches between the NICs and the leaves."""

    @property
    def notes(self) -> tuple[str, ...]:
        """The prices that it rests on and that are assumed, and then its `substitutions`."""
        sources = self.table["source"].drop_nulls().unique(maintain_order=True)
        assumed = (f"A price is {text}." for text in sources if text.startswith("assumed"))
        return (*assumed, *self.substitutions)

    @property
    def substitutions(self) -> tuple[str, ...]:
        """Says where co-packaged optics were asked for, but no such model fits."""
        if not self.prices.co_packaged:
            return ()
        if not any(model.co_packaged for model in self.prices.models):
            return ('The price list has no model with co-packaged optics. base = "shop" has some.',)
        others = self.table.filter(~pl.col("item").str.ends_with(CO_PACKAGED), part="switch")
        return tuple(
            f"No model with co-packaged optics fits the {where} switches. They take transceivers."
            for where in others["where"].unique(maintain_order=True)
        )

    @property
    def n_switches(self) -> int:
        return self._count("switch")

    @property
    def n_transceivers(self) -> int:
        return self._count("transceiver")

    @property
    def dollars(self) -> float:
        return float(self.table["dollars"].sum())

    @property
    def watts(self) -> float:
        return float(self.table["watts"].sum())

    @cached_property
    def totals(self) -> dict[str, float]:
        """Its dollars under each of the price lists that have a name."""
        tables = {
            name: _table(self.cluster, price_list(name), self.optical) for name in PRICE_LISTS
        }
        return {name: float(table["dollars"].sum()) for name, table in tables.items()}

    @cached_property
    def cables(self) -> pl.DataFrame:
        """One row for each cable that the bill pays for.

        `src` and `dst` are named as in `cluster.links`, where `link` is the cable's row. Ports
        count from 0, with downlinks before uplinks. Slower links that share a port of a faster
        switch have a `src_lane` or a `dst_lane`, which is otherwise null. `speed` is in bytes a
        second and `length` in metres. `medium` is "copper", "multi-mode" or "single-mode". A price
        list with no floor plan takes its lengths from the shop's.

        Example:
            >>> cables = rs.cost(rs.rail_only("dgx-h100", gpus=512)).cables
            >>> cables.select("src", "src_port", "dst", "dst_port", "medium").row(9)
            ('gpu9', 0, 'leaf1', 1, 'multi-mode')
        """
        return cable_list(self.cluster, self.prices, self.optical)

    def cables_to_csv(self, path: FilePath) -> Path:
        """Writes `cables`, in plain units."""
        return write_atomically(path, csv_text(self.cables))

    def to_csv(self, path: FilePath) -> Path:
        """Writes `table`, in plain units."""
        return write_atomically(path, csv_text(self.table))

    def chart(self) -> "TopLevelMixin":
        """Dollars by part and tier."""
        from railsim.charts.costs import bill_chart

        return bill_chart(self)

    def _count(self, part: str) -> int:
        return int(self.table.filter(part=part)["count"].sum())

    def _title(self) -> str:
        return f"The network of {self.name}"

    def _facts(self) -> dict[str, str]:
        facts = {
            "switches": f"{self.n_switches:,}",
            "transceivers": f"{self.n_transceivers:,}",
            "cost": format_dollars(self.dollars),
            "power": format_watts(self.watts),
            "by price list": ", ".join(
                f"{name} {format_dollars(total)}" for name, total in self.totals.items()
            ),
        }
        if self.headroom is not None:
            facts["headroom"] = f"{self.headroom:,} more GPUs before another tier"
        return facts


def cost(cluster: Cluster, *, prices: PricesLike = None, optical: bool = False) -> Cost:
    """What the cluster's network costs and draws. Failed parts were paid for, and count.

    `prices` is `"paper"`, the default, or `"shop"`; a TOML file; or a dict such as
    `{"transceiver_dollars": 374, "copper": ["nic"]}`. `{"base": "shop", "co_packaged": True}` buys
    switches with co-packaged optics where a model fits. `optical` leads each NIC's cables through
    optical circuit switches, which `replace_failed` needs for `policy="optical"`.
    """
    cluster, loaded = check_cluster(cluster), load_prices(prices)
    table = _table(cluster, loaded, true_or_false("optical", optical))
    headroom = cluster.design.headroom if cluster.design else None
    return Cost(cluster.name, table, headroom, cluster, loaded, optical)


def _table(cluster: Cluster, prices: Prices, optical: bool) -> pl.DataFrame:
    schema = {"part": pl.String, "where": pl.String, "speed": pl.Float64, "count": pl.Int64}
    schema |= {"unit_dollars": pl.Float64, "unit_watts": pl.Float64}
    last = {"source": pl.String, "item": pl.String, "length": pl.Float64}
    if cluster.border:
        items = _of_partitions(cluster, prices, optical)
    else:
        items = items_of(cluster.fabric, prices, optical)
    return pl.DataFrame(items, schema=schema | last, orient="row").select(
        *schema,
        (pl.col("count") * pl.col("unit_dollars")).alias("dollars"),
        (pl.col("count") * pl.col("unit_watts")).alias("watts"),
        *last,
    )


def _of_partitions(cluster: Cluster, prices: Prices, optical: bool) -> list[Item]:
    fabrics = [wire(one.design) for one in cluster.partitions if one.design]
    items = [item for fabric in fabrics for item in items_of(fabric, prices, optical)]
    totals: Counter[Item] = Counter()
    for item in (*items, *border_items(cluster.partitions, prices)):
        totals[item._replace(quantity=0)] += item.quantity
    return [item._replace(quantity=count) for item, count in totals.items()]
