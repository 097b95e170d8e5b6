"""What recomputing a paper's claims gives."""

from typing import NamedTuple

import polars as pl


class RecomputedFigure(NamedTuple):
    """railsim's figure for one claim."""

    value: float
    """The figure at the claim's setting. Only this value decides the claim's status."""
    span: tuple[float, float] | None = None
    """The lowest and the highest figure over the settings that the paper leaves open."""
    remark: str = ""


class PaperResults(NamedTuple):
    figures: dict[str, RecomputedFigure]
    """The figure for each claim, by its `id` in `data/claims.csv`."""
    tables: dict[str, pl.DataFrame]
    """The tables behind the headlines and the report's charts, by name."""
