"""The table that `advise` gives."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from railsim._base.checks import whole_number
from railsim._base.columns import Bools, Floats
from railsim._base.files import FilePath
from railsim._base.notes import notes_in_one_cell
from railsim.explore.advise.advice import Advice
from railsim.explore.advise.appraisal import Appraisal
from railsim.explore.advise.margins import CANNOT_RUN, margin
from railsim.explore.advise.software import Setting, settings_for
from railsim.fabric import Cluster
from railsim.hardware.technology import technology_of

if TYPE_CHECKING:
    from altair import TopLevelMixin

_TYPES: dict[str, Any] = dict.fromkeys(["notes", "plan", "technology"], pl.String)
_TYPES |= dict.fromkeys(["pod", "rails", "tiers"], pl.Int64)


class Designs(pl.DataFrame):
    """A Polars table of designs, best first. A table that is derived from it is a plain one."""

    def __init__(self, advice: Advice) -> None:
        rows = [_row(one, advice) for one in advice.ranking.appraisals]
        table = pl.DataFrame(rows, schema_overrides=_TYPES, infer_schema_length=None)
        to_lower = table.select("dollars", "watts", "time_to_train", -pl.col("goodput")).to_numpy()
        is_whole = np.array([one.runs_everything for one in advice.ranking.appraisals])
        on_front = undominated(np.where(is_whole[:, None], to_lower, np.inf))
        super().__init__(table.with_columns(pareto=on_front))
        self._advice = advice

    @classmethod
    def _from_pydf(cls, py_df: Any) -> pl.DataFrame:
        return pl.DataFrame._from_pydf(py_df)

    def __reduce__(self) -> tuple[type, tuple[Advice]]:
        return Designs, (self._advice,)

    @property
    def scenarios(self) -> pl.DataFrame:
        """How far each finalist is `behind` the best design in each `scenario`, with its range.

        A design that cannot run a scenario is 1 behind.
        """
        rows = [
            (scenario.change, str(one), *scenario.behind(one))
            for scenario in self._advice.scenarios
            for one in self._advice.finalists
        ]
        columns = ["scenario", "design", "behind", "behind_least", "behind_most"]
        return pl.DataFrame(rows, schema=columns, orient="row")

    @property
    def ruled_out(self) -> pl.DataFrame:
        """The designs that are not in the table, each with its `reason`.

        `behind_least` is how far one would trail even at its best, if that ruled it out.
        """
        _, ceilings, refusals = self._advice.ranking
        best, reason = self._advice.first.value, "It could not win even on its best time."
        rows = [(one, 1 - ceilings[one] / best, reason) for one in ceilings]
        found = sorted(rows, key=lambda row: row[1])
        found += [(one, None, str(refusal)) for one, refusal in refusals.items()]  # type: ignore[misc]
        schema = {"design": pl.String, "network": pl.String, "domain": pl.String}
        return pl.DataFrame(
            [(str(one), one.network, one.domain.name, *rest) for one, *rest in found],
            schema=schema | {"behind_least": pl.Float64, "reason": pl.String},
            orient="row",
        )

    def cluster(self, row: int = 0) -> Cluster:
        """The design in a row, to price, draw or simulate further."""
        return self._advice.conditions.cluster_of(self._appraisal(row).proposal)

    def settings(self, row: int = 0) -> pl.DataFrame:
        """Each software `setting` that the design in a row needs, with the `reason`."""
        asked = self._advice.conditions.settings
        found = settings_for(self._appraisal(row), self.cluster(row), asked)
        return pl.DataFrame(found, schema=dict.fromkeys(Setting._fields, pl.String), orient="row")

    def chart(self) -> "TopLevelMixin":
        """How far the best designs trail the first, each with its range."""
        from railsim.charts.advisor import margins_chart

        return margins_chart(self)

    def to_html(self, path: FilePath) -> Path:
        """Writes a report in one file, with a part for the buyer and one for the network team."""
        from railsim.reports.advice import write_advice

        return write_advice(path, self, self._advice)

    def _appraisal(self, row: int) -> Appraisal:
        appraisals = self._advice.ranking.appraisals
        return appraisals[whole_number("row", row, least=0, most=len(appraisals) - 1)]


def undominated(points: Floats) -> Bools:
    """The rows that no other row beats in one column while matching them in the rest."""
    beaten = [((points <= row).all(axis=1) & (points < row).any(axis=1)).any() for row in points]
    return ~np.array(beaten)


def _row(appraisal: Appraisal, advice: Advice) -> dict[str, Any]:
    proposal, performance, mix = appraisal.proposal, appraisal.performance, appraisal.brief.mix
    behind = margin(advice.first, appraisal) if appraisal.runs_everything else CANNOT_RUN
    labels = (timing.label for timing in performance.timings.values())
    row = {
        "design": str(proposal),
        "network": proposal.network,
        "domain": proposal.domain.name,
        "gpus": proposal.gpus,
        "radix": proposal.radix,
        "nic_bandwidth": proposal.domain.nic_bandwidth,
        "oversubscription": proposal.oversubscription,
        "plan": "; ".join(filter(None, labels)) or None,
        "dollars": appraisal.bill.dollars,
        "watts": appraisal.bill.watts,
        "time_to_train": performance.seconds,
        "goodput": performance.goodput,
        mix.measure: appraisal.value,
        **performance.figures,
        **performance.choices,
        **({"never_placed": performance.never_placed} if "jobs" in mix.shares else {}),
        "idle_gpus": performance.idle_gpus,
        "network_dollars": appraisal.network_dollars,
        "electricity_dollars": appraisal.electricity_dollars,
        "bill": [*appraisal.bill.lines],
        "notes": notes_in_one_cell(appraisal.notes),
        "planes": proposal.planes,
        "pod": proposal.pod,
        "rails": proposal.rails,
        "tiers": proposal.tiers if proposal.design else None,
        "technology": proposal.technology or (proposal.own and proposal.own.technology),
        "routing": _routing(appraisal, advice),
    }
    row |= dict(zip(["behind", "behind_least", "behind_most"], behind, strict=True))
    return row | {"within_error": not behind.is_clear, "why": advice.why(appraisal)}


def _routing(appraisal: Appraisal, advice: Advice) -> str:
    """A Clos is not cabled again just for this."""
    proposal, settings = appraisal.proposal, advice.conditions.settings
    if proposal.own or proposal.is_flat:
        cluster = advice.conditions.cluster_of(proposal)
        return settings.fair_to(cluster).routing_on(cluster)
    return settings.routing or technology_of(proposal.technology).routing
