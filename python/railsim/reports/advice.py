"""The advisor's report: a part for whoever pays, and a part for the network team."""

import math
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from railsim._base.files import FilePath
from railsim._base.sheets import csv_text
from railsim._base.units import (
    format_dollars,
    format_gigabits,
    format_share,
    format_time,
    format_watts,
)
from railsim.charts.advisor import margins_chart
from railsim.charts.tiers import tiers_chart
from railsim.charts.topology import topology
from railsim.explore.advise import Designs
from railsim.explore.advise.advice import Advice
from railsim.explore.advise.evaluation import DesignEvaluation
from railsim.pricing import cost
from railsim.pricing.ownership import Ownership
from railsim.reports.blocks import (
    Bullets,
    Callout,
    Download,
    FactList,
    Heading,
    PartHeading,
    ReportBlock,
    ReportTable,
)
from railsim.reports.page import write_page

_CABLES_SHOWN_PER_KIND = 4
_MAX_ATTACHED_CABLES = 250_000
_COUNT = "{:,}".format
_WHOLE_DOLLARS = "${:,.0f}".format


def write_advice(path: FilePath, designs: Designs, advice: Advice) -> Path:
    blocks = [
        *_for_the_buyer(designs, advice),
        *_for_the_network_team(designs, advice),
        *_on_the_search(designs, advice),
    ]
    return write_page(path, "Which design should this cluster have?", blocks)


def _for_the_buyer(designs: Designs, advice: Advice) -> Iterator[ReportBlock]:
    yield Callout(tuple(filter(None, [advice.recommendation, advice.margin])))
    yield Bullets(advice.cautions)
    yield Heading("What was asked")
    yield FactList(dict(_inputs(advice)))
    yield margins_chart(designs)
    yield Heading("What it costs and draws")
    yield FactList(_totals(advice.first))
    if advice.scenario_outcomes:
        yield Heading("What would change the answer")
        changes = {
            "with": [*advice.scenario_outcomes],
            "the_design": [*advice.scenario_outcomes.values()],
        }
        yield pl.DataFrame(changes)
        yield "This is how far each price can move on its own before another design wins."
        yield Bullets(advice.break_even_prices)
    yield Heading("Which prices are assumptions")
    yield _price_sources(advice.first)
    yield (
        "The choice of GPU depends largely on the GPUs' prices and watts, and railsim has no "
        "source for those watts. Cooling, buildings, storage and staff are left out."
    )


def _inputs(advice: Advice) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each thing that the user asked for."""
    brief = advice.first.inputs
    limits = advice.limits
    for kind, share in brief.mix.shares.items():
        label = kind.capitalize() + (f", {share:.0%} of the time" if share < 1 else "")
        yield label, "; ".join(str(amount) for amount in brief.mix.amounts if amount.kind == kind)
    if limits.gpus:
        yield "GPUs", f"up to {limits.gpus:,}, in whole servers or racks"
    if limits.budget < math.inf:
        yield "Budget", format_dollars(limits.budget)
    if limits.power_cap < math.inf:
        yield "Power", f"up to {format_watts(limits.power_cap)}"
    if brief.faults:
        yield "Faults", f"{format_share(brief.faults)} of the network's parts are dead at any time"
    yield "Life", f"{brief.ownership.years:g} years at full load"


def _totals(first: DesignEvaluation) -> dict[str, str]:
    mix = first.inputs.mix
    ownership = first.inputs.ownership
    bill = first.bill
    return {
        "GPUs and their servers": format_dollars(first.gpu_dollars),
        "NICs and network": format_dollars(first.network_dollars),
        "Price": format_dollars(bill.dollars),
        "Power": format_watts(bill.watts),
        f"Electricity for {ownership.years:g} years": format_dollars(first.electricity_dollars),
        "Price and electricity": format_dollars(first.lifetime_dollars),
        "Output for a dollar": f"{_in_words(first.output_per_dollar)} {mix.unit}",
        f"Time for {_in_words(mix.output)} {mix.unit}": format_time(first.performance.seconds),
    }


def _in_words(amount: float) -> str:
    """Writes a large number in words, as in "1.5 billion"."""
    for name, size in {"trillion": 1e12, "billion": 1e9, "million": 1e6}.items():
        if amount >= size:
            return f"{amount / size:,.3g} {name}"
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def _price_sources(first: DesignEvaluation) -> pl.DataFrame:
    """Tabulates each price with its source."""
    rows = {
        line["item"]: (_WHOLE_DOLLARS(line["unit_dollars"]), line["source"])
        for line in first.bill.lines
    }
    tariff = first.inputs.ownership.dollars_per_kwh
    is_default = tariff == Ownership.checked().dollars_per_kwh
    rows["electricity, per kWh"] = (
        f"${tariff:.2f}",
        "assumed" if is_default else "given by the user",
    )
    listed = [(item, *price) for item, price in rows.items()]
    return pl.DataFrame(listed, schema=["item", "price", "source"], orient="row")


def _for_the_network_team(designs: Designs, advice: Advice) -> Iterator[ReportBlock]:
    cluster = designs.cluster()
    network = cost(cluster, prices=advice.first.inputs.prices)
    yield PartHeading("For the network team")
    yield tiers_chart(cluster) if cluster.design else topology(cluster)
    yield Heading("Bill of materials")
    bill = pl.DataFrame(advice.first.bill.lines)
    yield ReportTable(
        bill.select("item", "where", "count", each="unit_dollars", price="dollars", power="watts"),
        {"count": _COUNT, "each": _WHOLE_DOLLARS, "price": _WHOLE_DOLLARS, "power": format_watts},
    )
    yield Heading("Cables")
    yield from _cables(network.cables)
    yield Heading("Software settings")
    yield designs.settings()
    yield Bullets(advice.how_models_run)


def _cables(cables: pl.DataFrame) -> Iterator[ReportBlock]:
    cable_type = ["kind", "speed", "medium", "length"]
    formats = {"speed": lambda speed: format_gigabits(speed, "G"), "length": "{:g} m".format}
    yield "The lengths come from an assumed floor plan, unless your price list describes the floor."
    yield ReportTable(cables.group_by(cable_type).agg(cables=pl.len()).sort(cable_type), formats)
    sample = cables.group_by("kind", maintain_order=True).head(_CABLES_SHOWN_PER_KIND)
    yield "These are the first cables of each kind."
    ends = {"src": "from", "src_port": "from_port", "dst": "to", "dst_port": "to_port"}
    yield ReportTable(sample.select("cable", *ends, *cable_type).rename(ends), formats)
    if cables.height <= _MAX_ATTACHED_CABLES:
        yield Download(f"All {cables.height:,} cables, as CSV", "cables.csv", csv_text(cables))
    else:
        yield f"railsim advise --cables FILE writes all {cables.height:,} cables as CSV."


def _on_the_search(designs: Designs, advice: Advice) -> Iterator[ReportBlock]:
    yield PartHeading("How the answer was found")
    yield Bullets([*advice.method, *advice.first.notes])
    yield Heading("The designs that were timed")
    yield ReportTable(
        designs.select(
            "design",
            GPUs="gpus",
            idle="idle_gpus",
            price="dollars",
            power="watts",
            time="time_to_train",
            behind="behind",
            tie="within_error",
        ),
        {
            "price": format_dollars,
            "power": format_watts,
            "time": format_time,
            "behind": format_share,
        },
    )
