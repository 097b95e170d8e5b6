"""The report on the papers: what railsim found, then every claim, then further charts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from railsim._base.choices import PaperName
from railsim._base.files import FilePath
from railsim.charts.papers import detail_charts, headline_chart
from railsim.papers.ledger.headlines import headlines
from railsim.papers.ledger.results import PaperResults
from railsim.reports.blocks import Heading, PartHeading, ReportBlock, ReportTable
from railsim.reports.page import write_page

_SIGN_OF_TEST = {"equals": "", "at_least": "≥ ", "at_most": "≤ "}
_ABOUT_STATUSES = (
    "Each claim is judged at one setting. It is reproduced if railsim's figure there is within the "
    "tolerance of the paper's, and it differs otherwise. It is conditional if the figure passes, "
    "but rests on something that the paper does not give. A range under railsim's figure covers "
    "other settings, and does not affect the status."
)
_ABOUT_SOURCES = (
    "A printed claim comes from the paper's abstract or its authors' files. A recalled or "
    "second-hand claim could not be checked against the paper."
)


def write_ledger(
    path: FilePath, claims: pl.DataFrame, papers: Mapping[PaperName, PaperResults]
) -> Path:
    return write_page(
        path, "What the papers claim, and what railsim finds", _blocks(claims, papers)
    )


def _blocks(
    claims: pl.DataFrame, papers: Mapping[PaperName, PaperResults]
) -> Iterator[ReportBlock]:
    for headline in headlines(papers):
        yield Heading(headline.topic)
        yield headline.sentence
        yield headline_chart(headline)
    yield PartHeading("Every claim")
    yield from (_ABOUT_STATUSES, _ABOUT_SOURCES, tally(claims))
    small_print = {"claim": "reasons", "published": "source", "recomputed": "range"}
    for paper in papers:
        yield Heading(paper)
        yield ReportTable(readable_claims(claims.filter(paper=paper)), small_print=small_print)
    yield PartHeading("Further charts")
    for paper, results in papers.items():
        yield Heading(paper)
        yield from detail_charts(results.tables)


def readable_claims(claims: pl.DataFrame) -> pl.DataFrame:
    """Writes a paper's claims as text, with each figure in its unit."""
    return pl.DataFrame(_readable_row(claim) for claim in claims.iter_rows(named=True))


def _readable_row(claim: Mapping[str, Any]) -> dict[str, str]:
    unit = claim["unit"]
    source = claim["known"]
    if claim["tolerance"]:
        source += f", ±{_tolerance_text(claim['tolerance'], unit)}"
    ends = [claim[end] for end in ("least", "most") if claim[end] is not None]
    return {
        "claim": claim["claim"],
        "published": _SIGN_OF_TEST[claim["test"]] + _figure_text(claim["published"], unit),
        "recomputed": _figure_text(claim["ours"], unit),
        "status": claim["status"],
        "reasons": f"Setting: {claim['setting']}.\n{claim['note']}".strip(),
        "source": source,
        "range": " to ".join(_figure_text(end, unit) for end in ends),
    }


def _figure_text(value: float, unit: str) -> str:
    return {"share": f"{value:.1%}", "ratio": f"×{value:.4g}", "count": f"{value:,.0f}"}[unit]


def _tolerance_text(tolerance: float, unit: str) -> str:
    return f"{tolerance:.1%}" if unit == "share" else f"{tolerance:f}".rstrip("0").rstrip(".")


def tally(claims: pl.DataFrame) -> str:
    """Counts the claims with each status. Printed claims are counted apart from the others."""
    sentences = []
    for (known,), rows in claims.group_by("known", maintain_order=True):
        counts = rows["status"].value_counts().sort("status", descending=True).rows()
        statuses = ", ".join(f"{status} {count}" for status, count in counts)
        noun = "claims" if rows.height > 1 else "claim"
        sentences.append(f"Of {rows.height} {known} {noun}: {statuses}.")
    return " ".join(sentences)
