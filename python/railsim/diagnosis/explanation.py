"""Says whether measured runs are healthy and, if not, which causes or hosts are to blame."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

from railsim import hardware
from railsim._base.choices import OperationName
from railsim._base.display import Summarized
from railsim._base.files import FilePath, as_path
from railsim._base.progress import Progress
from railsim._base.units import format_bandwidth
from railsim.calibration.measurements import Given, Measurements
from railsim.diagnosis.examiner import Examiner
from railsim.diagnosis.fleet import KEEPS_UP, hosts_of, pairs_of
from railsim.diagnosis.gpu_names import Hardware
from railsim.diagnosis.locations import Location, locate, locations_table
from railsim.diagnosis.verdict import Diagnosis
from railsim.fabric import Cluster
from railsim.formats.clusters.host_lists import some_names
from railsim.hardware import Domain

if TYPE_CHECKING:
    from altair import TopLevelMixin

_VERDICTS = pl.Schema(
    {"file": pl.String(), "op": pl.String(), "ranks": pl.Int64(), "hosts": pl.String()}
    | {"status": pl.String(), "busbw": pl.Float64(), "predicted_busbw": pl.Float64()}
    | {"verdict": pl.String()}
)
_NAMES_SHOWN, _LOCATIONS_SHOWN = 24, 8


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Summarized):
    """A diagnosis for each run of a log, or of a folder of logs."""

    runs: tuple[Diagnosis, ...]
    notes: tuple[str, ...] = ()
    located: tuple[Location, ...] | None = None
    """None unless the runs were judged on a cluster that was read from an operator's file."""

    @property
    def is_fleet(self) -> bool:
        """Whether it is of a folder."""
        return self.runs[0].file is not None

    @property
    def healthy(self) -> bool:
        """Whether every run is and, in a fleet, no host lags behind the others."""
        if any(run.status != "healthy" for run in self.runs):
            return False
        return not (self.is_fleet and (self.hosts["suspect"].any() or self.hosts["group"].sum()))

    @property
    def table(self) -> pl.DataFrame:
        """Measured, predicted and bounding times and rates, by run and size."""
        return _by_run([run.table for run in self.runs])

    @property
    def causes(self) -> pl.DataFrame:
        """For each slow run, every cause that would change its rate, and whether it `fits`."""
        return _by_run([run.causes for run in self.runs])

    @property
    def verdicts(self) -> pl.DataFrame:
        """A row for each run, and for each file that could not be judged."""
        rows = [vars(run) | {"hosts": " ".join(run.hosts) or None} for run in self.runs]
        cells = [[row[name] for name in _VERDICTS] for row in rows]
        table = pl.DataFrame(cells, schema=_VERDICTS, orient="row")
        return table.select(pl.int_range(pl.len(), dtype=pl.Int32).alias("run"), pl.all())

    @cached_property
    def hosts(self) -> pl.DataFrame:
        """Each named host, its `group` of hosts that are fast together, and if it is `suspect`."""
        return hosts_of(self.runs)

    @cached_property
    def pairs(self) -> pl.DataFrame:
        """The busbw of each operation between each pair of hosts, at its largest size.

        On an operator's own fabric, `points_to` has the part that is blamed for a slow pair.
        """
        pairs = pairs_of(self.runs)
        if self.located is None:
            return pairs
        blamed = {
            team: one.findings or one.where for one in self.located[::-1] for team in one.slow
        }
        parts = [blamed.get(team) for team in pairs.select("host", "peer").rows()]
        return pairs.with_columns(points_to=pl.Series(parts, dtype=pl.String))

    @property
    def locations(self) -> pl.DataFrame:
        """The hosts and switches that slow runs have in common, on an operator's own fabric.

        Each row has `where` in words, the `switches` in question, how many `slow` and `fast` sets
        of hosts pass there, and any `findings` that the fabric's file shows there.
        """
        return locations_table(self.located or ())

    def chart(self) -> "TopLevelMixin":
        from railsim.charts.measurements import explanation_chart

        return explanation_chart(self)

    @property
    def headline(self) -> str:
        """The finding in a few words."""
        if not self.is_fleet:
            statuses = " and ".join(dict.fromkeys(run.status for run in self.runs))
            statuses = statuses.replace("crashed", "cut short by a crash")
            return f"The {'run is' if len(self.runs) == 1 else 'runs are'} {statuses}"
        groups = self.hosts.filter(~pl.col("suspect"))["group"].n_unique()
        suspects = self.hosts["suspect"].sum()
        findings = [f"{groups} groups are slow to each other"] * (groups > 1)
        findings += [f"{suspects} {'is' if suspects == 1 else 'are'} suspect"] * bool(suspects)
        if self.hosts.is_empty():
            return "The logs name no hosts"
        return f"Of {self.hosts.height:,} hosts, {' and '.join(findings) or 'none stands out'}"

    def _title(self) -> str:
        return self.headline if self.is_fleet else "Measured beside predicted"

    def _facts(self) -> dict[str, str]:
        if not self.is_fleet:
            return {f"{place}: {run.title}": run.verdict for place, run in enumerate(self.runs)}
        counts = Counter(run.status for run in self.runs)
        facts = {"runs": ", ".join(f"{count:,} {name}" for name, count in counts.most_common())}
        facts |= self._facts_of_hosts()
        for number, one in enumerate((self.located or ())[:_LOCATIONS_SHOWN]):
            shown = f". The fabric's file shows that {one.findings}" if one.findings else ""
            facts[f"location {number}"] = (
                f"{one.where}, which {len(one.slow):,} slow sets of hosts pass and "
                f"{one.fast:,} fast ones{shown}"
            )
        for status in (name for name in counts if name != "healthy"):
            runs = [run for run in self.runs if run.status == status]
            files = some_names([*dict.fromkeys(str(run.file) for run in runs)], _NAMES_SHOWN // 3)
            facts[status] = f"{files}. In the first: {runs[0].verdict}"
        return facts

    def _facts_of_hosts(self) -> dict[str, str]:
        sound, facts = self.hosts.filter(~pl.col("suspect")), {}
        if suspects := self.hosts.filter("suspect")["host"].to_list():
            facts["suspect"] = (
                f"{some_names(suspects, _NAMES_SHOWN)}: "
                f"failing, or under {KEEPS_UP:.0%} of the others' best rate"
            )
        group_of = dict(sound.select("host", "group").rows())
        if sound["group"].n_unique() > 1:
            for (number,), group in sound.group_by("group", maintain_order=True):
                facts[f"group {number}"] = some_names(group["host"].to_list(), _NAMES_SHOWN)
        host, peer = (
            pl.col(end).replace_strict(group_of, default=None, return_dtype=pl.Int64)
            for end in ("host", "peer")
        )
        pairs = self.pairs.select("op", "busbw", within=host == peer).drop_nulls()
        for (op,), own in pairs.group_by("op", maintain_order=True):
            rates = own.group_by("within").agg(pl.col("busbw").median()).sort("within").rows()
            facts[f"{op} in pairs"] = "a median of " + " and ".join(
                f"{format_bandwidth(rate)} {'within a group' if within else 'between groups'}"
                for within, rate in reversed(rates)
            )
        return facts


@Progress("Explaining")
def explain(
    cluster: str | Domain | Cluster | FilePath | None = None,
    measurements: Measurements | None = None,
    *,
    op: OperationName | None = None,
    ranks: int | None = None,
    hosts: int | None = None,
) -> Explanation:
    """Judges a log of nccl-tests, a folder of them, or a table of times.

    Given a domain or its name, the runs are taken to be on a rail-optimized cluster of it. Logs
    that name their GPUs need neither: `explain(path)`. `op`, `ranks` and `hosts` fill in where the
    measurements are silent, and must not contradict them.

    On a cluster that was read from `ibnetdiscover`'s output or a `topology.conf`, each run is put
    on the hosts that its log names. Slow runs then point to a switch or a link.
    """
    where, runs = cast(Any, (None, cluster) if measurements is None else (cluster, measurements))
    if not isinstance(where, Cluster | None):
        where = hardware.domain(where)
    return explain_on(Hardware(where), runs, Given.checked(op, ranks, hosts))


def explain_on(where: Hardware, measurements: Measurements, given: Given) -> Explanation:
    examiner = Examiner(where, given)
    if not isinstance(measurements, str | os.PathLike):
        runs = examiner.table(measurements)
    elif os.path.isdir(path := as_path(measurements)):  # noqa: PTH112, since Path's may raise
        runs = examiner.folder(path)
    else:
        runs = examiner.log(measurements)
    located = tuple(locate(runs, examiner.wiring.hosts)) if examiner.wiring else None
    return Explanation(tuple(runs), tuple(filter(None, examiner.notes)), located)


def _by_run(tables: list[pl.DataFrame]) -> pl.DataFrame:
    run = np.repeat(np.arange(len(tables), dtype=np.int32), [one.height for one in tables])
    return pl.DataFrame({"run": run}).hstack(pl.concat(tables))
