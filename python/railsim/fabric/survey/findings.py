"""What looks miswired in a fabric, and what would repair it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from railsim.fabric.survey.records import Trunk

Kind = Literal[
    "wrong rail", "slow link", "narrow link", "missing NIC", "missing leaf", "missing uplink"
]
_COLUMNS = pl.Schema(
    dict.fromkeys(("kind", "host", "nic", "switch"), pl.String())
    | {"port": pl.Int64(), "peer": pl.String(), "link": pl.Int64(), "detail": pl.String()}
)
_DETAILS_IN_A_NOTE = 3


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: Kind
    detail: str
    """One sentence that names the parts, without its full stop."""
    switch: str | None = None
    port: int | None = None
    host: str | None = None
    nic: str | None = None
    peer: str | None = None
    """The switch at the other end of a trunk."""
    links: tuple[int, ...] = ()
    """The rows of `Cluster.links` that are slow, dead or misplaced: one for each cable."""
    speed: float = 1.0
    """The share of their speed that those links have."""
    home: str | None = None
    """The leaf that a repair moves those links to."""
    new_trunks: tuple[Trunk, ...] = ()
    """The cables that a repair adds."""

    @property
    def link(self) -> int | None:
        return self.links[0] if len(self.links) == 1 else None


def findings_table(findings: Sequence[Finding]) -> pl.DataFrame:
    rows = [[getattr(one, column) for column in _COLUMNS] for one in findings]
    return pl.DataFrame(rows, schema=_COLUMNS, orient="row")


def findings_note(findings: Sequence[Finding]) -> tuple[str, ...]:
    """Counts the findings by kind, and quotes the first few."""
    if not findings:
        return ()
    counts = Counter(one.kind for one in findings)
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in counts.items())
    details = "; ".join(one.detail for one in findings[:_DETAILS_IN_A_NOTE])
    start = "The first are" if len(findings) > _DETAILS_IN_A_NOTE else "In detail"
    return (
        f"The fabric looks miswired, and is simulated as it is: {kinds}. {start}: {details}. "
        "rs.check_wiring lists each finding with its cost in time.",
    )
