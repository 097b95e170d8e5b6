"""Judges each claim by its published figure, railsim's figure and a stated tolerance."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import PaperName
from railsim._base.progress import Progress
from railsim._base.resources import data_table
from railsim.papers.ledger.hetccl import recompute_hetccl
from railsim.papers.ledger.rail_only import recompute_rail_only
from railsim.papers.ledger.results import PaperResults, RecomputedFigure
from railsim.papers.ledger.te_ccl import recompute_te_ccl
from railsim.pricing import PricesLike, load_prices

_RECOMPUTE: dict[PaperName, Callable[[PricesLike], PaperResults]] = {
    "Rail-only": recompute_rail_only,
    "HetCCL": lambda _prices: recompute_hetccl(),
    "TE-CCL": lambda _prices: recompute_te_ccl(),
}


def claims(*, paper: PaperName | None = None, prices: PricesLike = None) -> pl.DataFrame:
    """Recomputes the claims of three papers, and sets each result beside the published figure.

    Each claim is judged at one setting. All three papers take some twenty seconds. The command
    `railsim reproduce` also sums up the results in words and charts.

    Args:
        paper: "Rail-only" (arXiv 2307.12169), "HetCCL" (arXiv 2605.31000) or "TE-CCL" (arXiv
            2305.13479) to recompute only that paper. By default all three are recomputed.
        prices: The prices behind Rail-only's savings, as in `cost`. By default they are the
            paper's own, which "paper" also names. "shop" gives retail prices.

    Returns:
        A table with a row for each claim, and these columns.

        - `id` is a short name for the claim, `paper` is its paper, and `claim` describes it.
        - `published` is the paper's figure, and `ours` is railsim's.
        - `status` is "reproduced" if railsim's figure passes the test, and "differs" if it does
          not. It is "conditional" if the figure passes, but rests on something that the paper does
          not give.
        - `note` gives the reasons for the status.
        - `unit` is "share", "ratio" or "count".
        - `test` is "equals", "at_least" or "at_most", and `tolerance` is its absolute margin.
        - `known` is "printed" for a claim from an abstract or the authors' files. A "recalled" or
          "second-hand" claim could not be checked against the paper.
        - `setting` describes the cluster and the load at which the claim is judged.
        - `least` and `most` span railsim's figures at other settings, or are null. They never
          decide the status.

    Example:
        HetCCL claims to send the fewest bytes possible between vendors.

        >>> table = rs.claims(paper="HetCCL")
        >>> claim = table.filter(id="least-volume").row(0, named=True)
        >>> claim["published"], round(claim["ours"], 3), claim["status"]
        (1.0, 1.0, 'reproduced')
    """
    return ledger(recompute_papers(paper, prices))


@Progress("Recomputing claims")
def recompute_papers(paper: PaperName | None, prices: PricesLike) -> dict[PaperName, PaperResults]:
    """Recomputes one paper, or all three if `paper` is None."""
    known: tuple[PaperName, ...] = get_args(PaperName)
    names = known if paper is None else [one_of("paper", paper, known)]
    price_list = load_prices(prices)
    return {name: _RECOMPUTE[name](price_list) for name in names}


def ledger(papers: Mapping[PaperName, PaperResults]) -> pl.DataFrame:
    """Makes the table that `claims` returns."""
    rows = [
        _row(claim, papers[claim["paper"]].figures[claim["id"]])
        for claim in data_table("claims.csv").to_dicts()
        if claim["paper"] in papers
    ]
    return pl.DataFrame(rows, schema_overrides=dict.fromkeys(("ours", "least", "most"), pl.Float64))


def status_of(claim: Mapping[str, Any], figure: RecomputedFigure) -> str:
    # The small extra margin keeps rounding from failing a figure that is exactly at the limit.
    margin = claim["tolerance"] + 1e-12
    is_high_enough = claim["test"] == "at_most" or figure.value >= claim["published"] - margin
    is_low_enough = claim["test"] == "at_least" or figure.value <= claim["published"] + margin
    if not (is_high_enough and is_low_enough):
        return "differs"
    return "conditional" if claim["condition"] else "reproduced"


def _row(claim: dict[str, Any], figure: RecomputedFigure) -> dict[str, Any]:
    least, most = figure.span or (None, None)
    return {
        "id": claim["id"],
        "paper": claim["paper"],
        "claim": claim["claim"],
        "published": claim["published"],
        "ours": figure.value,
        "status": status_of(claim, figure),
        "note": " ".join(filter(None, [claim["condition"], figure.remark])),
        "unit": claim["unit"],
        "test": claim["test"],
        "tolerance": claim["tolerance"],
        "known": claim["known"],
        "setting": claim["setting"],
        "least": least,
        "most": most,
    }
