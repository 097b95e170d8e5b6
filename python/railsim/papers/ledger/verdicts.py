"""Each claim's status, from its published figure, ours, and a stated tolerance."""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from railsim._base.checks import one_of
from railsim._base.choices import PaperName
from railsim._base.progress import Progress
from railsim._base.resources import data_table
from railsim.papers.ledger import hetccl, rail_only, te_ccl
from railsim.papers.ledger.findings import Figure, Findings
from railsim.pricing import PricesLike, load_prices

_PAPERS: dict[str, Callable[[PricesLike], Findings]] = {
    "Rail-only": rail_only.findings,
    "HetCCL": lambda _: hetccl.findings(),
    "TE-CCL": lambda _: te_ccl.findings(),
}


def claims(*, paper: PaperName | None = None, prices: PricesLike = None) -> pl.DataFrame:
    """Recomputes the claims of Rail-only, HetCCL and TE-CCL, or of one `paper`. One row each.

    `ours` is at the claim's one `setting`. `status` is "reproduced" where it passes the `test`
    against the published figure within the `tolerance`, and "differs" where it does not. It is
    "conditional" where it passes, but rests on something that the paper does not give. `least` and
    `most` span other settings, and decide nothing. The `note` gives the reasons.
    """
    return ledger(recomputed(paper, prices))


@Progress("Recomputing claims")
def recomputed(paper: PaperName | None, prices: PricesLike) -> dict[str, Findings]:
    names = list(_PAPERS) if paper is None else [one_of("paper", paper, _PAPERS)]
    priced = load_prices(prices)
    return {name: _PAPERS[name](priced) for name in names}


def ledger(papers: Mapping[str, Findings]) -> pl.DataFrame:
    rows = [
        _row(claim, papers[claim["paper"]].figures[claim["id"]])
        for claim in data_table("claims.csv").to_dicts()
        if claim["paper"] in papers
    ]
    return pl.DataFrame(rows, schema_overrides=dict.fromkeys(("ours", "least", "most"), pl.Float64))


def written(value: float, unit: str) -> str:
    return {"share": f"{value:.1%}", "ratio": f"×{value:.4g}", "count": f"{value:,.0f}"}[unit]


def status_of(claim: Mapping[str, Any], figure: Figure) -> str:
    slack = claim["tolerance"] + 1e-12
    high_enough = claim["test"] == "at_most" or figure.value >= claim["published"] - slack
    low_enough = claim["test"] == "at_least" or figure.value <= claim["published"] + slack
    if not (high_enough and low_enough):
        return "differs"
    return "conditional" if claim["condition"] else "reproduced"


def _row(claim: dict[str, Any], figure: Figure) -> dict[str, Any]:
    least, most = figure.span or (None, None)
    return (
        {name: claim[name] for name in ("id", "paper", "claim", "published")}
        | {"ours": figure.value, "status": status_of(claim, figure)}
        | {"note": " ".join(filter(None, [claim["condition"], figure.remark]))}
        | {name: claim[name] for name in ("unit", "test", "tolerance", "known", "setting")}
        | {"least": least, "most": most}
    )
