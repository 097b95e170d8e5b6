"""Says whether measured runs are healthy and, if not, which causes or hosts are to blame."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from railsim._base.choices import OperationName
from railsim._base.display import Summarized
from railsim._base.files import FilePath, as_path
from railsim._base.progress import Progress
from railsim._base.units import format_bandwidth
from railsim.calibration.measurements import Measurements, RunDefaults
from railsim.diagnosis.diagnoser import RunDiagnoser
from railsim.diagnosis.fleet import LAGGING_SHARE, hosts_table, pairs_table
from railsim.diagnosis.gpu_names import StatedHardware
from railsim.diagnosis.locations import FaultLocation, locate_faults, locations_table
from railsim.diagnosis.verdict import Diagnosis
from railsim.fabric import Cluster
from railsim.formats.clusters.host_lists import abbreviated_names
from railsim.hardware import Domain, domain

if TYPE_CHECKING:
    from altair import TopLevelMixin

_VERDICTS_SCHEMA = pl.Schema(
    {
        "run": pl.Int32(),
        "file": pl.String(),
        "op": pl.String(),
        "ranks": pl.Int64(),
        "hosts": pl.String(),
        "status": pl.String(),
        "busbw": pl.Float64(),
        "predicted_busbw": pl.Float64(),
        "verdict": pl.String(),
    }
)
# The other statuses can follow "the run is" as they are.
_STATUSES_IN_WORDS = {"crashed": "cut short by a crash", "mismatched": "on other hardware"}
_HOSTS_SHOWN = 24
_FILES_SHOWN = 8
_LOCATIONS_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Summarized):
    """The diagnosis of each run in a log, a folder of logs or a table, as `rs.explain` gives it.

    Sizes are in bytes, times in seconds, and rates in bytes per second. The column `run` of a table
    is the run's index in `runs`.

    The prediction may be wrong for a whole fleet, so `hosts` and `locations` compare runs with each
    other. A run lags if it is under 85% of the best run with the same operation and the same
    numbers of ranks and hosts. A lucky best run counts for no more than the prediction or the
    median run, whichever is higher. Runs may be on single hosts, on some or all pairs, or on larger
    sets of hosts.

    Attributes:
        healthy: Whether every run is healthy. For a folder, all hosts must also be in one group,
            and none may be suspect.
        headline: The outcome in one line.
        is_fleet: Whether a folder of logs was explained.
        runs: The diagnosis of each run. Each has a `title`, a `status`, a `verdict`, its `op`,
            `ranks`, `hosts` and `file`, its rows of `table` and `causes`, and the `size` at which
            its `busbw` was compared with the `predicted_busbw`.
        verdicts: A table with a row for each run, and for each file that could not be judged. Its
            columns are `run`, `file`, `op`, `ranks`, `hosts`, `status`, `busbw`, `predicted_busbw`
            and `verdict`. `rs.explain` lists the statuses.
        table: A table with a row for each `run` and `size`. It has the measured `time` and `busbw`,
            the `predicted_time` and `predicted_busbw` of the fastest `algorithm`, and the
            `lower_bound` on the time with its `bound_busbw`.
        causes: A table with a row for each slow `run` and each `cause` that would cost it over 5%,
            the likeliest first. The cause would give a rate from `least_busbw` to `most_busbw`.
            `fits` says whether it explains the run, `check` says how to confirm it, and `evidence`
            has anything that confirms it or rules it out.
        hosts: A table with a row for each `host` that the logs name. A `group` is a set of hosts
            among which most measured pairs do not lag, so two groups are slow only to each other.
            The largest group is number 0. A host is `suspect` if it lags or fails by itself or with
            every partner, or if it is the only host that is in all corrupt runs. If a slow pair ran
            with no other host, both of its hosts are suspect. Each suspect has a group to itself.
            `runs` counts the host's runs, and `lagging` and `failed` count the bad ones.
        pairs: A table with a row for each `op` that ran on just two hosts, `host` and `peer`. It
            has the `busbw` at the largest size, as a median over repeats, and whether any run
            `failed`. On a cluster that was read from an operator's file, `points_to` names the part
            that is blamed for a slow pair.
        locations: A table of the hosts, leaves, uplinks and spines that the slow runs have in
            common, even where the operator's file shows no fault. It is empty for a cluster that
            was not read from such a file. A part is blamed if at least 80% of the sets of hosts
            that use it are slow, and parts that the runs cannot tell apart share a row. `where`
            names the parts in words, and `switches` lists their switches. `slow` and `fast` count
            the sets of hosts that use the parts, and `findings` has what the file shows there.
        notes: What the diagnoses assume and how well measurements back them, the most important
            first.

    Example:
        >>> import polars as pl
        >>> times = pl.DataFrame({"size": [2**30, 2**32], "time": [0.0454, 0.1816]})
        >>> explanation = rs.explain("dgx-h100", times, op="all_reduce", ranks=16)
        >>> explanation.healthy, explanation.headline
        (False, 'The run is slow')
        >>> run = explanation.runs[0]
        >>> round(run.busbw / 1e9), round(run.predicted_busbw / 1e9)
        (44, 465)
    """

    runs: tuple[Diagnosis, ...]
    notes: tuple[str, ...] = ()
    _fault_locations: tuple[FaultLocation, ...] | None = None
    """None unless the runs were judged on a cluster that was read from an operator's file."""

    @property
    def is_fleet(self) -> bool:
        """Whether a folder of logs was explained."""
        return self.runs[0].file is not None

    @property
    def healthy(self) -> bool:
        """Whether every run is healthy and, in a fleet, no host lags behind the others."""
        if any(run.status != "healthy" for run in self.runs):
            return False
        if not self.is_fleet:
            return True
        return not self.hosts["suspect"].any() and self.hosts["group"].n_unique() <= 1

    @property
    def headline(self) -> str:
        """The outcome in one line."""
        return self._headline_of_hosts() if self.is_fleet else self._headline_of_runs()

    @property
    def table(self) -> pl.DataFrame:
        """The measured, predicted and bounding times and rates, by run and size."""
        return _concat_by_run([run.table for run in self.runs])

    @property
    def causes(self) -> pl.DataFrame:
        """For each slow run, every cause that would change its rate, and whether it fits."""
        return _concat_by_run([run.causes for run in self.runs])

    @property
    def verdicts(self) -> pl.DataFrame:
        """The status and the verdict of each run, and of each file that could not be judged."""
        rows = [
            vars(run) | {"run": index, "hosts": " ".join(run.hosts) or None}
            for index, run in enumerate(self.runs)
        ]
        cells = [[row[column] for column in _VERDICTS_SCHEMA] for row in rows]
        return pl.DataFrame(cells, schema=_VERDICTS_SCHEMA, orient="row")

    @cached_property
    def hosts(self) -> pl.DataFrame:
        """Each host that the logs name, with its group and whether it is suspect."""
        return hosts_table(self.runs)

    @cached_property
    def pairs(self) -> pl.DataFrame:
        """The busbw of each operation between each pair of hosts, at the largest size."""
        pairs = pairs_table(self.runs)
        if self._fault_locations is None:
            return pairs
        # A pair that passes several blamed parts points to the first, which explains the most.
        blame = {
            hosts: location.findings or location.where
            for location in reversed(self._fault_locations)
            for hosts in location.slow_sets
        }
        points_to = [blame.get(pair) for pair in pairs.select("host", "peer").rows()]
        return pairs.with_columns(points_to=pl.Series(points_to, dtype=pl.String))

    @property
    def locations(self) -> pl.DataFrame:
        """The hosts and switches that the slow runs have in common, on an operator's fabric."""
        return locations_table(self._fault_locations or ())

    def chart(self) -> "TopLevelMixin":
        """Draws the measured rates beside the predicted rates.

        Returns:
            An Altair chart. For a log or a table, it shows each run's rates by size, and the rate
            that each cause would give a slow run. For a folder, it shows the rate of every pair of
            hosts, or the slowest runs if no run was on a pair.

        Example:
            >>> import polars as pl
            >>> times = pl.DataFrame({"size": [2**30, 2**32], "time": [0.004, 0.016]})
            >>> chart = rs.explain("dgx-h100", times, op="all_reduce", ranks=8).chart()
            >>> chart.title.text
            'The run is healthy'
        """
        from railsim.charts.measurements import explanation_chart

        return explanation_chart(self)

    def _title(self) -> str:
        return self.headline

    def _headline_of_runs(self) -> str:
        counts = Counter(_STATUSES_IN_WORDS.get(run.status, run.status) for run in self.runs)
        if len(counts) == 1:
            [status] = counts
            return f"The {'run is' if len(self.runs) == 1 else 'runs are'} {status}"
        outcomes = (
            f"{count:,} {'is' if count == 1 else 'are'} {status}"
            for status, count in counts.items()
        )
        return f"Of {len(self.runs):,} runs, {' and '.join(outcomes)}"

    def _headline_of_hosts(self) -> str:
        if self.hosts.is_empty():
            return "The logs name no hosts"
        outcomes = []
        if (n_groups := self.hosts.filter(~pl.col("suspect"))["group"].n_unique()) > 1:
            outcomes.append(f"{n_groups} groups are slow to each other")
        if n_suspects := self.hosts["suspect"].sum():
            outcomes.append(f"{n_suspects} {'host is' if n_suspects == 1 else 'hosts are'} suspect")
        return f"Among {self.hosts.height:,} hosts, {' and '.join(outcomes) or 'none stands out'}"

    def _facts(self) -> dict[str, str]:
        if not self.is_fleet:
            return {f"{index}: {run.title}": run.verdict for index, run in enumerate(self.runs)}
        counts = Counter(run.status for run in self.runs)
        facts = {"runs": ", ".join(f"{count:,} {status}" for status, count in counts.most_common())}
        facts |= self._facts_of_hosts() | self._facts_of_pairs() | self._facts_of_locations()
        for status in counts:
            if status != "healthy":
                runs = [run for run in self.runs if run.status == status]
                files = abbreviated_names(
                    list(dict.fromkeys(str(run.file) for run in runs)), _FILES_SHOWN
                )
                facts[status] = f"{files}. The first has this verdict. {runs[0].verdict}"
        return facts

    def _facts_of_hosts(self) -> dict[str, str]:
        facts = {}
        if suspects := self.hosts.filter("suspect")["host"].to_list():
            facts["suspect"] = (
                f"{abbreviated_names(suspects, _HOSTS_SHOWN)}, whose runs fail or stay under "
                f"{LAGGING_SHARE:.0%} of the other hosts' best rate"
            )
        cleared = self.hosts.filter(~pl.col("suspect"))
        if cleared["group"].n_unique() > 1:
            for (number,), group in cleared.group_by("group", maintain_order=True):
                facts[f"group {number}"] = abbreviated_names(group["host"].to_list(), _HOSTS_SHOWN)
        return facts

    def _facts_of_pairs(self) -> dict[str, str]:
        """Gives each operation's median rate within groups and between groups, without suspects."""
        group_of = dict(self.hosts.filter(~pl.col("suspect")).select("host", "group").rows())
        host_group, peer_group = (
            pl.col(column).replace_strict(group_of, default=None, return_dtype=pl.Int64)
            for column in ("host", "peer")
        )
        pairs = self.pairs.select("op", "busbw", is_within=host_group == peer_group).drop_nulls()
        facts = {}
        for (op,), pairs_of_op in pairs.group_by("op", maintain_order=True):
            medians = pairs_of_op.group_by("is_within").agg(pl.col("busbw").median())
            facts[f"{op} in pairs"] = "a median of " + " and ".join(
                f"{format_bandwidth(busbw)} {'within a group' if is_within else 'between groups'}"
                for is_within, busbw in medians.sort("is_within", descending=True).rows()
            )
        return facts

    def _facts_of_locations(self) -> dict[str, str]:
        facts = {}
        for number, location in enumerate((self._fault_locations or ())[:_LOCATIONS_SHOWN]):
            text = (
                f"{location.where}, on the route of {len(location.slow_sets):,} slow and "
                f"{location.n_fast_sets:,} fast sets of hosts"
            )
            if location.findings:
                text += f". The fabric's file shows that {location.findings}"
            facts[f"location {number}"] = text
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
    """Judges whether runs of nccl-tests are healthy, and finds the causes or the hosts to blame.

    Logs that name their GPUs need no cluster, as in `rs.explain("run.log")`. Pass a log's path
    where you have it, because a table holds only times and none of the log's other evidence.

    Each run gets the first of these statuses that applies.

    - "corrupt": A row or the footer counts wrong values.
    - "unjoined": Two processes have the same rank, so MPI never joined them.
    - "crashed": The program or its launcher reports a failure, or the log ends before the first
      row.
    - "mismatched": The log lists another GPU than `cluster` has. The rate is then judged on the
      log's GPU if you gave a domain, and on your cluster if you gave a cluster.
    - "impossible": The run beats the lower bound, so the hardware or the number of ranks is wrong.
    - "inconclusive": The sizes are so small that latency hides the bandwidth.
    - "slow": The run reaches the rate of no algorithm that NCCL could have run.
    - "stalled": Some size takes twice as long as it should, plus five times a call's latency.
    - "healthy": None of the above applies.

    A file in a folder that cannot be judged has the status "unreadable".

    For a slow run, railsim simulates each of these causes. A cause fits if it comes within 15% of
    the measured rate. A cause that the log states outranks the others, unless it is too mild to
    explain the rate. The log's lines and its other runs can also rule a cause out.

    - TCP instead of RDMA, as one link of 1 to 6 GB/s on each host.
    - Only one NIC in use on each host, or only as many as the log lists.
    - No GPUDirect, as every NIC at 25% to 70% of its rate. Where the log shows GPUDirect, a slow
      PCIe path to the NICs has the same effect.
    - One NIC at half speed, or one NIC down, with no rebalancing.
    - A spine that is oversubscribed by 2 to 4, or ECMP collisions under three seeds. Each domain
      then has a separate leaf.
    - The hosts of a rack in separate NVLink domains.
    - PCIe instead of the domain's links, from 6 GB/s up to the GPU's whole PCIe link.
    - GPUs of a PCIe server that share links, from 3 GB/s up to 70% of a link.
    - A GPU with half of its links inside the domain.
    - Each finding on the run's route, if the cluster was read from an operator's file.

    Args:
        cluster: The hardware that the runs were on. For a domain or its name in the catalogue,
            railsim assumes a rail-optimized cluster of that domain. If a `Cluster` was read from
            the output of `ibnetdiscover` or from a `topology.conf`, each run is placed on the hosts
            that its log names, and is compared with the fabric with all its findings repaired. Slow
            runs then point to a switch or a link. By default, the GPU that each log names decides.
            If this is the only argument, it is taken as `measurements`.
        measurements: The path of a log of nccl-tests or rccl-tests, the path of a folder of logs,
            or a Polars table with the columns `op`, `ranks`, `size` and `time`, such as
            `rs.read_nccl_tests` gives. In a folder, up to 100,000 files are judged at any depth,
            except hidden files and `.html` files.
        op: The operation of the runs whose measurements do not show it: "all_reduce",
            "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce" or "send_recv".
        ranks: The number of ranks of the runs whose measurements do not show it.
        hosts: The number of hosts of the runs whose measurements do not show it. By default the
            hosts are taken to be full.

    Returns:
        An `Explanation`, which says whether all is `healthy`, and has the tables `verdicts`,
        `table`, `causes`, `hosts`, `pairs` and `locations`.

    Raises:
        InputError: If the measurements cannot be read, if neither they nor the arguments give the
            hardware, the operation or the ranks, or if `op`, `ranks` or `hosts` contradicts them.

    Example:
        This log has no header, but its rates show that it is an all-reduce on 16 ranks.

        >>> from pathlib import Path
        >>> _ = Path("run.log").write_text(
        ...     "1073741824   268435456  float  sum  -1   45400  23.65  44.35  0\\n"
        ...     "4294967296  1073741824  float  sum  -1  181600  23.65  44.35  0\\n"
        ... )
        >>> explanation = rs.explain("dgx-h100", "run.log")
        >>> explanation.verdicts.select("op", "ranks", "status").row(0)
        ('all_reduce', 16, 'slow')
        >>> explanation.causes.filter("fits")["cause"].to_list()
        ["PCIe instead of the domain's links", 'one NIC a node in use']
    """
    # The meaning of the first argument depends on the second, and later checks test its type.
    first_argument: Any = cluster
    if measurements is None:
        hardware = StatedHardware(None)
        measurements = first_argument
    elif isinstance(cluster, Cluster | None):
        hardware = StatedHardware(cluster)
    else:
        hardware = StatedHardware(domain(first_argument))
    return explain_on(hardware, measurements, RunDefaults.checked(op, ranks, hosts))


def explain_on(
    hardware: StatedHardware, measurements: Measurements, call_options: RunDefaults
) -> Explanation:
    """Does the work of `explain`, once its other arguments have been checked."""
    diagnoser = RunDiagnoser(hardware, call_options)
    if not isinstance(measurements, str | os.PathLike):
        runs = diagnoser.diagnose_table(measurements)
    # `Path.is_dir` would raise for some paths, such as a name that is too long.
    elif os.path.isdir(path := as_path(measurements)):  # noqa: PTH112
        runs = diagnoser.diagnose_folder(path)
    else:
        runs = diagnoser.diagnose_log(measurements)
    wiring = diagnoser.wiring
    locations = tuple(locate_faults(runs, wiring.host_map)) if wiring else None
    return Explanation(tuple(runs), diagnoser.notes, locations)


def _concat_by_run(tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Stacks one table for each run, with the run's index in a first column `run`."""
    run = np.repeat(np.arange(len(tables), dtype=np.int32), [table.height for table in tables])
    return pl.DataFrame({"run": run}).hstack(pl.concat(tables))
