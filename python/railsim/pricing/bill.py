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
from railsim._base.notes import ProblemNote, merge_notes
from railsim._base.sheets import csv_text
from railsim._base.units import format_dollars, format_watts
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.topologies.wiring import wire
from railsim.pricing.cable_list import cable_list
from railsim.pricing.parts import CO_PACKAGED, BillLine, border_items, items_of
from railsim.pricing.prices import PRICE_LISTS, Prices, PricesLike, load_prices, price_list

if TYPE_CHECKING:
    from altair import TopLevelMixin


@dataclass(frozen=True, eq=False, repr=False)
class Cost(Summarized):
    """The bill for the network between a cluster's domains, in US dollars and watts.

    `rs.cost` makes it. GPUs, NICs and the links inside domains come with the servers, and are not
    on this bill.

    Attributes:
        name: The cluster's name.
        cluster: The cluster that was priced.
        optical: Whether the bill includes optical circuit switches between NICs and leaves.
        dollars: The price of all the parts.
        watts: The power that all the parts draw.
        n_switches: The number of switches.
        n_transceivers: The number of transceivers.
        headroom: How many more GPUs fit before the network needs another tier. It is None unless
            the cluster came from `rs.rail_only`, `rs.rail_optimized` or `rs.fat_tree`.
        totals: A dict of the network's price under each shipped price list, "paper" and "shop".
        table: The bill, with a row for each kind of part, tier, speed and length. The columns are
            `part`, `where` (the tier or the kind of link), `speed` (bytes per second), `count`,
            `unit_dollars`, `unit_watts`, `dollars`, `watts`, `source` (of the price), `item` (what
            to order) and `length` (metres).
        cables: A table with a row for each cable that the bill pays for. The columns are `cable`,
            `src`, `src_port`, `src_lane`, `dst`, `dst_port`, `dst_lane`, `kind`, `speed`, `length`,
            `medium` and `link`. `help(rs.Cost.cables)` explains them.
        substitutions: Sentences that say where co-packaged optics were asked for, but no such model
            fits.
        notes: The `substitutions`, and then a sentence for each price that is assumed.

    Example:
        >>> bill = rs.cost(rs.rail_only("dgx-h100", gpus=512))
        >>> bill.table.select("part", "where", "count", "dollars").rows()
        [('switch', 'leaf', 8, 355328.0), ('transceiver', 'nic', 1024, 203776.0)]
    """

    name: str
    table: pl.DataFrame
    headroom: int | None
    cluster: Cluster
    prices: Prices
    optical: bool = False

    _internal = ("prices",)

    @property
    def notes(self) -> tuple[str, ...]:
        """The `substitutions`, and then a sentence for each price that is assumed."""
        sources = self.table["source"].drop_nulls().unique(maintain_order=True)
        assumed = (f"A price is {text}." for text in sources if text.startswith("assumed"))
        return merge_notes(map(ProblemNote, self.substitutions), assumed)

    @property
    def substitutions(self) -> tuple[str, ...]:
        """Sentences that say where co-packaged optics were asked for, but no such model fits."""
        if not self.prices.co_packaged:
            return ()
        if not any(model.co_packaged for model in self.prices.models):
            return (
                "The price list has no model with co-packaged optics. For a list that has such "
                'models, set base = "shop".',
            )
        others = self.table.filter(~pl.col("item").str.ends_with(CO_PACKAGED), part="switch")
        return tuple(
            f"No model with co-packaged optics fits the {where} switches, so the bill gives "
            "them transceivers."
            for where in others["where"].unique(maintain_order=True)
        )

    @property
    def n_switches(self) -> int:
        """The number of switches."""
        return self._count("switch")

    @property
    def n_transceivers(self) -> int:
        """The number of transceivers."""
        return self._count("transceiver")

    @property
    def dollars(self) -> float:
        """The price of all the parts, in US dollars."""
        return float(self.table["dollars"].sum())

    @property
    def watts(self) -> float:
        """The power that all the parts draw, in watts."""
        return float(self.table["watts"].sum())

    @cached_property
    def totals(self) -> dict[str, float]:
        """The network's price under each shipped price list, by the list's name."""
        tables = {
            name: _table(self.cluster, price_list(name), self.optical) for name in PRICE_LISTS
        }
        return {name: float(table["dollars"].sum()) for name, table in tables.items()}

    @cached_property
    def cables(self) -> pl.DataFrame:
        """A table with a row for each cable that the bill pays for.

        - `cable` is the row's number, and `link` is the cable's row in `cluster.links`.
        - `src`, `dst` and `kind` are as in `cluster.links`.
        - `src_port` and `dst_port` count from 0, with a switch's downlinks before its uplinks.
        - `src_lane` and `dst_lane` say which part of a port the cable takes, where slower links
          share the port of a faster switch. Otherwise they are null.
        - `speed` is in bytes per second, and `length` is in metres. If the price list has no floor
          plan, the lengths come from the shop's.
        - `medium` is "copper", "multi-mode" or "single-mode".

        Example:
            >>> cables = rs.cost(rs.rail_only("dgx-h100", gpus=512)).cables
            >>> cables.select("src", "src_port", "dst", "dst_port", "medium").row(9)
            ('gpu9', 0, 'leaf1', 1, 'multi-mode')
        """
        return cable_list(self.cluster, self.prices, self.optical)

    def cables_to_csv(self, path: FilePath) -> Path:
        """Writes the `cables` table to a CSV file, with speeds in bytes per second.

        Args:
            path: The file to write. An existing file is replaced.

        Returns:
            The path of the file.

        Example:
            >>> path = rs.cost(rs.rail_only("dgx-h100", gpus=16)).cables_to_csv("cables.csv")
            >>> len(path.read_text().splitlines())  # a header and 16 cables
            17
        """
        return write_atomically(path, csv_text(self.cables))

    def to_csv(self, path: FilePath) -> Path:
        """Writes the bill's `table` to a CSV file, with speeds in bytes per second.

        Args:
            path: The file to write. An existing file is replaced.

        Returns:
            The path of the file.

        Example:
            >>> import polars as pl
            >>> path = rs.cost(rs.rail_only("dgx-h100", gpus=16)).to_csv("bill.csv")
            >>> pl.read_csv(path).select("part", "count").rows()
            [('switch', 1), ('transceiver', 32)]
        """
        return write_atomically(path, csv_text(self.table))

    def chart(self) -> "TopLevelMixin":
        """Draws the bill's dollars by part and tier.

        Returns:
            An Altair chart, which a notebook shows.

        Example:
            >>> rs.cost(rs.rail_only("dgx-h100", gpus=16)).chart().save("bill.json")
        """
        from railsim.charts.costs import bill_chart

        return bill_chart(self)

    def _count(self, part: str) -> int:
        return int(self.table.filter(part=part)["count"].sum())

    def _title(self) -> str:
        dollars = format_dollars(self.dollars)
        return f"The network of {self.name} costs {dollars} and draws {format_watts(self.watts)}"

    def _facts(self) -> dict[str, str]:
        facts = {
            "switches": f"{self.n_switches:,}",
            "transceivers": f"{self.n_transceivers:,}",
            "by price list": ", ".join(
                f"{name} {format_dollars(total)}" for name, total in self.totals.items()
            ),
        }
        if self.headroom is not None:
            facts["headroom"] = f"{self.headroom:,} more GPUs before another tier"
        return facts


def cost(cluster: Cluster, *, prices: PricesLike = None, optical: bool = False) -> Cost:
    """Counts and prices the switches, transceivers and cables of a cluster's network.

    Args:
        cluster: The cluster to price. Failed parts were paid for, so they still count.
        prices: The price list. "paper", the default, has the Rail-only paper's prices per port.
            "shop" has retail prices, with real switch models and cable lengths. A dict, or the path
            of a TOML file, changes one of those lists, as in
            `{"transceiver_dollars": 374, "copper": ["nic"]}`. It takes these keys:

            - `base`: the list to start from, which is "paper" by default.
            - `switch_dollars`, `switch_watts`: the price and power of one switch port.
            - `transceiver_dollars`, `transceiver_watts`: the same for one transceiver.
            - `copper_dollars`, `copper_watts`: the same for one copper cable.
            - `port`: a list of tables that set those six values for one `speed` each.
            - `copper`: the kinds of link that are always copper, such as "nic".
            - `switch`: a list of switch models, each with a `name`, `ports` and `speed`.
            - `co_packaged`: True to buy switches with co-packaged optics where a model fits.
            - `optical`: the `dollars` and `watts` of a port on an optical circuit switch.
            - `breakout`: the speed of the largest transceiver that slower links may share.
            - `floor`: the floor plan, which gives each cable a length.
            - `fibre_dollars`: the price of a metre of fibre.
            - `single_mode_factor`: how many times as much a long link's transceiver costs.

        optical: Whether each NIC's cables pass through optical circuit switches, which
            `rs.replace_failed` needs for `policy="optical"`.

    Returns:
        The bill, with its totals in US dollars and watts.

    Example:
        >>> bill = rs.cost(rs.rail_only("dgx-h100", gpus=512))
        >>> bill.n_switches, bill.n_transceivers, round(bill.dollars)
        (8, 1024, 559104)
    """
    cluster = check_cluster(cluster)
    loaded = load_prices(prices)
    table = _table(cluster, loaded, true_or_false("optical", optical))
    headroom = cluster.design.headroom if cluster.design else None
    return Cost(cluster.name, table, headroom, cluster, loaded, optical)


def _table(cluster: Cluster, prices: Prices, optical: bool) -> pl.DataFrame:
    """Makes the table of `Cost.table`."""
    schema = {"part": pl.String, "where": pl.String, "speed": pl.Float64, "count": pl.Int64}
    schema |= {"unit_dollars": pl.Float64, "unit_watts": pl.Float64}
    descriptions = {"source": pl.String, "item": pl.String, "length": pl.Float64}
    if cluster.border:
        items = _mixed_cluster_items(cluster, prices, optical)
    else:
        items = items_of(cluster.fabric, prices, optical)
    return pl.DataFrame(items, schema=schema | descriptions, orient="row").select(
        *schema,
        (pl.col("count") * pl.col("unit_dollars")).alias("dollars"),
        (pl.col("count") * pl.col("unit_watts")).alias("watts"),
        *descriptions,
    )


def _mixed_cluster_items(cluster: Cluster, prices: Prices, optical: bool) -> list[BillLine]:
    """Prices each partition and the border, and merges the lines that are for the same part."""
    fabrics = [wire(partition.design) for partition in cluster.partitions if partition.design]
    items = [item for fabric in fabrics for item in items_of(fabric, prices, optical)]
    totals: Counter[BillLine] = Counter()
    for item in (*items, *border_items(cluster.partitions, prices)):
        totals[item._replace(quantity=0)] += item.quantity
    return [item._replace(quantity=count) for item, count in totals.items()]
