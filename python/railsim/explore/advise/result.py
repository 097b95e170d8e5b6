"""The table of designs that `advise` returns."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from railsim._base.checks import whole_number
from railsim._base.columns import Bools, Floats
from railsim._base.files import FilePath
from railsim._base.notes import notes_in_one_cell
from railsim.explore.advise.advice import Advice
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.evaluation import DesignEvaluation
from railsim.explore.advise.inputs import NetworkOptions
from railsim.explore.advise.margins import CANNOT_RUN, margin_between
from railsim.explore.advise.software import SoftwareSetting, required_settings
from railsim.fabric import Cluster
from railsim.hardware.technology import technology_of

if TYPE_CHECKING:
    from altair import TopLevelMixin

# Polars cannot infer the type of a column that is null in every row.
_NULLABLE_COLUMNS: dict[str, Any] = {
    "notes": pl.String,
    "plan": pl.String,
    "technology": pl.String,
    "pod": pl.Int64,
    "rails": pl.Int64,
    "tiers": pl.Int64,
}
_RULED_OUT_SCHEMA = pl.Schema(
    {
        "design": pl.String(),
        "network": pl.String(),
        "domain": pl.String(),
        "behind_least": pl.Float64(),
        "reason": pl.String(),
    }
)
_CANNOT_WIN = "It would lose even at the best time that its network could reach."


class Designs(pl.DataFrame):
    """The Polars table that `rs.advise` returns, with a row for each timed design, the best first.

    A table that you derive from it, as with `filter`, is a plain `DataFrame`. These columns
    describe a design.

    - `design` is its name. `network`, `domain`, `gpus`, `radix`, `nic_bandwidth` in bytes per
      second, `oversubscription`, `planes`, `pod`, `rails`, `tiers`, `technology` and `routing` are
      its choices. A null `rails` means one rail for each NIC.
    - `dollars` and `watts` are for its GPUs, NICs and network, and `bill` lists the lines that add
      up to them. `network_dollars` is for the NICs and the network, and `electricity_dollars` is
      for the cluster's whole life.

    These columns say how it runs the workload.

    - `time_to_train` is the seconds for the whole workload, with goodput taken into account.
    - `goodput` is Daly's closed form, from the design's number of parts. It leaves out the slower
      steps during repairs, which `rs.goodput` includes.
    - `plan`, `precision`, `global_batch` and `mfu` say how it trains, and `plan`, `precision` and
      `tokens_per_second` say how it serves.
    - `idle_gpus` counts the GPUs that its plan or its deployment leaves unused.
    - With jobs, `efficiency`, the mean `wait`, `stranded` and `never_placed` are as in
      `rs.tenants`. A design that can never place some of the jobs is listed last.

    These columns rank it.

    - `tokens_per_dollar` is its output over the cluster's life, divided by its price and its
      electricity. With jobs, or with training and serving together, the column is
      `work_per_dollar`, in hours of one GPU of the reference servers.
    - `behind` is the share by which it trails the first design. `behind_least` and `behind_most`
      give the range that the model's error allows, and `within_error` says whether that range
      reaches 0.
    - `pareto` is true unless another row is as good in dollars, watts, time and goodput, and better
      in one of them.
    - `notes` has what its times and its prices rest on, each note once and the most important
      first.
    - `why` says how it differs from the first design. In the first row it is the whole verdict.

    Attributes:
        scenarios: A table of how far each finalist trails the best design after each change of the
            workload, the faults or the prices. Its columns are `scenario`, `design`, `behind`,
            `behind_least` and `behind_most`. A design that cannot run a scenario is 1 behind.
        ruled_out: A table of all the other designs, with the columns `design`, `network`, `domain`,
            `behind_least` and `reason`. If a design was ruled out because it could not win,
            `behind_least` is how far it would trail at best. Otherwise it is null.

    Example:
        >>> choices = {"domains": "dgx-h100", "radixes": 64, "technology": "infiniband"}
        >>> networks = ["rail-only", "zcube"]
        >>> designs = rs.advise("llama3-8b", gpus=24, global_batch=24, networks=networks, **choices)
        >>> designs.select("network", "gpus", "idle_gpus").rows()
        [('rail-only', 24, 0)]
        >>> designs.ruled_out.select("network", "reason").rows()
        [('zcube', 'A ZCube needs a square number of GPUs, and 24 is not.')]
    """

    def __init__(self, advice: Advice) -> None:
        evaluations = advice.ranking.evaluations
        rows = [_row(evaluation, advice) for evaluation in evaluations]
        table = pl.DataFrame(rows, schema_overrides=_NULLABLE_COLUMNS, infer_schema_length=None)
        costs = table.select("dollars", "watts", "time_to_train", -pl.col("goodput")).to_numpy()
        runs_everything = np.array([evaluation.runs_everything for evaluation in evaluations])
        pareto = _on_pareto_front(np.where(runs_everything[:, None], costs, np.inf))
        super().__init__(table.with_columns(pareto=pareto))
        self._advice = advice

    @classmethod
    def _from_pydf(cls, py_df: Any) -> pl.DataFrame:
        # Polars makes derived tables through this method. Their rows do not match the advice.
        return pl.DataFrame._from_pydf(py_df)

    def __reduce__(self) -> tuple[type, tuple[Advice]]:
        return Designs, (self._advice,)

    @property
    def scenarios(self) -> pl.DataFrame:
        """How far each finalist trails the best design in each scenario, with its range."""
        rows = [
            (scenario.change, str(design), *scenario.behind(design))
            for scenario in self._advice.scenarios
            for design in self._advice.finalists
        ]
        columns = ["scenario", "design", "behind", "behind_least", "behind_most"]
        return pl.DataFrame(rows, schema=columns, orient="row")

    @property
    def ruled_out(self) -> pl.DataFrame:
        """The designs that are not in the table, each with the reason."""

        def row(design: CandidateDesign, behind: float | None, reason: str) -> tuple[object, ...]:
            return str(design), design.network, design.domain.name, behind, reason

        ranking = self._advice.ranking
        best = self._advice.first.output_per_dollar
        behind = {design: 1 - ceiling / best for design, ceiling in ranking.ceilings.items()}
        nearest_first = sorted(behind, key=behind.__getitem__)
        rows = [row(design, behind[design], _CANNOT_WIN) for design in nearest_first]
        rows += [row(design, None, str(error)) for design, error in ranking.refusals.items()]
        return pl.DataFrame(rows, schema=_RULED_OUT_SCHEMA, orient="row")

    def cluster(self, row: int = 0) -> Cluster:
        """Builds the cluster of a design, so that you can price, draw or simulate it further.

        Args:
            row: The design's row in the table. The default is the first design.

        Returns:
            The cluster, without any faults.

        Example:
            >>> choices = {"domains": "dgx-h100", "networks": "rail-only", "technology": "roce"}
            >>> designs = rs.advise("llama3-8b", gpus=16, global_batch=16, radixes=64, **choices)
            >>> designs.cluster().name
            'rail-only dgx-h100 (400 Gb/s, radix 64, roce)'
        """
        return self._advice.options.cluster_of(self._evaluation_at(row).design)

    def settings(self, row: int = 0) -> pl.DataFrame:
        """Lists the software settings that a design needs in order to run as it was timed.

        Args:
            row: The design's row in the table. The default is the first design.

        Returns:
            A table with the columns `setting` and `reason`.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=16)
            >>> designs = rs.advise("llama3-8b", networks=[cluster], global_batch=16)
            >>> designs.settings()["setting"][0]
            'NCCL_CROSS_NIC=0'
        """
        user_settings = self._advice.options.settings
        required = required_settings(self._evaluation_at(row), self.cluster(row), user_settings)
        schema = dict.fromkeys(SoftwareSetting._fields, pl.String)
        return pl.DataFrame(required, schema=schema, orient="row")

    def chart(self) -> "TopLevelMixin":
        """Draws how far the best designs trail the first, each with its range.

        Returns:
            An Altair chart.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=16)
            >>> chart = rs.advise("llama3-8b", networks=[cluster], global_batch=16).chart()
            >>> "rail-only" in chart.title.text
            True
        """
        from railsim.charts.advisor import margins_chart

        return margins_chart(self)

    def to_html(self, path: FilePath) -> Path:
        """Writes a report as one HTML file, which works offline and can be printed.

        One part of the report is for the buyer. The other is for the network team, and has the
        network's diagram, bill, cables and software settings.

        Args:
            path: The file to write.

        Returns:
            The file's path.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=16)
            >>> designs = rs.advise("llama3-8b", networks=[cluster], global_batch=16)
            >>> designs.to_html("advice.html").name
            'advice.html'
        """
        from railsim.reports.advice import write_advice

        return write_advice(path, self, self._advice)

    def _evaluation_at(self, row: int) -> DesignEvaluation:
        evaluations = self._advice.ranking.evaluations
        return evaluations[whole_number("row", row, least=0, most=len(evaluations) - 1)]


def _on_pareto_front(costs: Floats) -> Bools:
    """Marks each row for which no other row is as low in every column, and lower in one.

    Example:
        >>> _on_pareto_front(np.array([[1.0, 5.0], [2.0, 2.0], [2.0, 3.0]])).tolist()
        [True, True, False]
    """
    is_dominated = [((costs <= row).all(axis=1) & (costs < row).any(axis=1)).any() for row in costs]
    return ~np.array(is_dominated)


def _row(evaluation: DesignEvaluation, advice: Advice) -> dict[str, Any]:
    design = evaluation.design
    performance = evaluation.performance
    mix = evaluation.inputs.mix
    behind = margin_between(advice.first, evaluation) if evaluation.runs_everything else CANNOT_RUN
    labels = (timing.label for timing in performance.timings.values())
    return {
        "design": str(design),
        "network": design.network,
        "domain": design.domain.name,
        "gpus": design.gpus,
        "radix": design.radix,
        "nic_bandwidth": design.domain.nic_bandwidth,
        "oversubscription": design.oversubscription,
        "plan": "; ".join(filter(None, labels)) or None,
        "dollars": evaluation.bill.dollars,
        "watts": evaluation.bill.watts,
        "time_to_train": performance.seconds,
        "goodput": performance.goodput,
        mix.ranking_column: evaluation.output_per_dollar,
        **performance.metrics,
        **performance.choices,
        **({"never_placed": performance.never_placed} if "jobs" in mix.shares else {}),
        "idle_gpus": performance.idle_gpus,
        "network_dollars": evaluation.network_dollars,
        "electricity_dollars": evaluation.electricity_dollars,
        "bill": list(evaluation.bill.lines),
        "notes": notes_in_one_cell(evaluation.notes),
        "planes": design.planes,
        "pod": design.pod,
        "rails": design.rails,
        "tiers": design.tiers if design.clos_design else None,
        "technology": _technology_of(design),
        "routing": _routing_of(design, advice.options),
        "behind": behind.likely,
        "behind_least": behind.least,
        "behind_most": behind.most,
        "within_error": not behind.is_clear,
        "why": advice.why(evaluation),
    }


def _technology_of(design: CandidateDesign) -> str | None:
    if design.user_cluster and not design.technology:
        return design.user_cluster.technology
    return design.technology


def _routing_of(design: CandidateDesign, options: NetworkOptions) -> str:
    """Names a design's routing. That of a Clos is known without the work of building it again."""
    if design.user_cluster or design.is_flat:
        cluster = options.cluster_of(design)
        return options.settings.for_comparing(cluster).routing_on(cluster)
    return options.settings.routing or technology_of(design.technology).routing
