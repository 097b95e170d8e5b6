"""What looks miswired in a fabric, and what would repair it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from railsim._base.notes import ProblemNote
from railsim.fabric.survey.records import Trunk

FindingKind = Literal[
    "wrong rail", "slow link", "narrow link", "missing NIC", "missing leaf", "missing uplink"
]
_COLUMNS = pl.Schema(
    dict.fromkeys(("kind", "host", "nic", "switch"), pl.String())
    | {"port": pl.Int64(), "peer": pl.String(), "link": pl.Int64(), "detail": pl.String()}
)
_DETAILS_IN_A_NOTE = 3


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that looks miswired, with the change that would repair it."""

    kind: FindingKind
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
    """The share of their expected speed that those links have."""
    new_leaf: str | None = None
    """The leaf that a repair moves those links to."""
    new_trunks: tuple[Trunk, ...] = ()
    """The cables that a repair adds."""

    @property
    def link(self) -> int | None:
        """The row of `Cluster.links`, if the finding is about exactly one cable."""
        return self.links[0] if len(self.links) == 1 else None


def findings_table(findings: Sequence[Finding]) -> pl.DataFrame:
    rows = [[getattr(finding, column) for column in _COLUMNS] for finding in findings]
    return pl.DataFrame(rows, schema=_COLUMNS, orient="row")


def findings_note(findings: Sequence[Finding]) -> tuple[str, ...]:
    """Returns a note that counts the findings by kind and quotes the first few, if any."""
    if not findings:
        return ()
    counts = Counter(finding.kind for finding in findings)
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in counts.items())
    details = "; ".join(finding.detail for finding in findings[:_DETAILS_IN_A_NOTE])
    start = "The first are" if len(findings) > _DETAILS_IN_A_NOTE else "In detail"
    note = (
        f"The fabric looks miswired, and is simulated as it is: {kinds}. {start}: {details}. "
        "rs.check_wiring lists each finding with its cost in time."
    )
    return (ProblemNote(note),)
