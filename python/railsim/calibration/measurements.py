"""Turns a log or a table of measured collectives into runs that the simulator can replay."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, one_of, shown, whole_number
from railsim._base.choices import OperationName
from railsim._base.columns import Floats, Ints, floats
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim._base.files import FilePath, errors_located_at
from railsim._base.units import parse_size, parse_time
from railsim.collectives.request import Request
from railsim.fabric import rail_optimized
from railsim.fabric.cluster import Cluster
from railsim.formats.nccl_tests import UNMODELLED_PROGRAMS, NcclTestRun, read_runs_with_rows
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import bus_factor
from railsim.workloads import Result, Simulator

_MAX_ROWS = 100_000
Measurements = pl.DataFrame | FilePath


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    """The measured times of one operation on one set of ranks, in ascending order of size."""

    op: OperationName
    ranks: int
    hosts: int | None
    sizes: Floats
    times: Floats

    def count_domains(self, domain: Domain) -> int:
        """Returns the fewest domains that hold both the run's ranks and its hosts."""
        hosts_per_domain = ceil_div(domain.size, domain.host_size)
        return max(ceil_div(self.ranks, domain.size), ceil_div(self.hosts or 1, hosts_per_domain))

    def count_hosts(self, domain: Domain) -> int:
        """Returns the stated number of hosts, or else the fewest that hold the ranks."""
        return self.hosts or ceil_div(self.ranks, domain.host_size)

    def gpus_on(self, cluster: Cluster) -> Ints:
        """Picks live GPUs for the ranks, shared evenly among the first domains that have room.

        If too few domains have room for an even share, it takes the first live GPUs.
        """
        fabric = cluster.fabric
        n_domains = self.count_domains(cluster.domain)
        live = np.flatnonzero(fabric.gpu_speed > 0)
        live_in_domain = np.bincount(fabric.domain_of[live])
        shares = [len(ranks) for ranks in np.array_split(np.arange(self.ranks), n_domains)]
        domain_starts = np.cumsum(live_in_domain) - live_in_domain
        roomy_starts = domain_starts[live_in_domain >= max(shares)]
        if len(roomy_starts) >= n_domains:
            slices = zip(roomy_starts, shares, strict=False)
            return np.concatenate([live[start : start + share] for start, share in slices])
        if len(live) < self.ranks or len(live_in_domain) < n_domains:
            raise InputError(
                f"A run has {self.ranks:,} ranks in {n_domains:,} domains, which {cluster.name} "
                f"cannot hold. Use a cluster of {n_domains * cluster.domain.size:,} GPUs or more."
            )
        return live[: self.ranks]

    def request_on(self, cluster: Cluster) -> Request:
        """Returns the run's collective on a cluster, with a size of zero."""
        request = Request.checked(cluster, self.op, 0, self.gpus_on(cluster), 0)
        if cluster.fabric.partition_of[request.gpus].any():
            raise InputError(
                f"A run of {self.ranks:,} ranks reaches beyond the first part of {cluster.name}, "
                "but a vendor's library runs within one part. Pass the cluster that it ran on, "
                "without rs.mixed."
            )
        return request

    def played_on(self, cluster: Cluster) -> list[Result]:
        """Returns what `collective` gives at each size. The traffic is routed only once."""
        request = self.request_on(cluster)
        simulator = Simulator(cluster)
        results = {
            size: simulator.play_alone(replace(request, size=size)) for size in set(self.sizes)
        }
        return [results[size] for size in self.sizes]

    def busbw(self, times: Floats) -> Floats:
        """Converts times at the run's sizes into bus bandwidths."""
        return self.sizes / times * bus_factor(self.op, self.ranks)


def healthy_cluster(domain: Domain, domains: int, *, sharp: bool = False) -> Cluster:
    """Builds the cluster that a run is assumed to be on if only its domain is known."""
    return rail_optimized(domain, gpus=domains * domain.size, sharp=sharp, name=domain.name)


class RunDefaults(NamedTuple):
    """The user's `op`, `ranks` and `hosts`, for the runs whose log or table does not state them."""

    op: OperationName | None = None
    ranks: int | None = None
    hosts: int | None = None

    @staticmethod
    def checked(op: str | None, ranks: int | None, hosts: int | None) -> "RunDefaults":
        return RunDefaults(
            None if op is None else _checked_op(op),
            None if ranks is None else whole_number("ranks", ranks, least=2, most=MAX_GPUS),
            None if hosts is None else whole_number("hosts", hosts),
        )

    def check_against(self, calls: Sequence[Mapping[str, Any]]) -> None:
        """Refuses a value that no run needs and that some run contradicts."""
        for name, value in self._asdict().items():
            stated_values = [call.get(name) for call in calls]
            if value is None or None in stated_values:
                continue
            for stated in stated_values:
                if (_checked_op(stated) if name == "op" else stated) != value:
                    raise _contradiction(name, value, f"give {name}={stated!r}")


class _RunKey(NamedTuple):
    """The columns that all rows of one run have in common."""

    label: object
    op: OperationName
    ranks: int
    hosts: int | None


def measured_runs(measurements: object, defaults: RunDefaults) -> list[MeasuredRun]:
    """Returns the runs of a log or a table, except those of operations that railsim lacks."""
    if isinstance(measurements, str | os.PathLike):
        entries = modelled_entries(read_runs_with_rows(measurements))
        defaults.check_against([vars(entry) for entry in entries])
        return [run_from_entry(entry, defaults) for entry in entries]
    table = _checked_table(measurements)
    skipped_ops = unmodelled_ops(table)
    rows = {
        number: row
        for number, row in enumerate(table.to_dicts())
        if row.get("op") not in skipped_ops
    }
    runs = _group_into_runs(rows.items(), defaults)
    defaults.check_against(list(rows.values()))
    return runs


def run_from_entry(entry: NcclTestRun, defaults: RunDefaults) -> MeasuredRun:
    """Converts one run of a log. The defaults must agree with its bandwidths and its devices."""
    call = {"op": entry.op, "ranks": entry.ranks, "hosts": entry.hosts}
    rows = (call | {"size": size, "time": time} for size, time, _ in entry.rows)
    [run] = _group_into_runs(enumerate(rows), defaults)
    possible_ranks_of_op = entry.rank_counts
    if entry.op is None and possible_ranks_of_op and run.op not in possible_ranks_of_op:
        raise _contradiction("op", run.op, f"have the rates of {' or '.join(possible_ranks_of_op)}")
    possible_ranks = possible_ranks_of_op.get(run.op, [run.ranks])
    if entry.ranks is None and run.ranks not in possible_ranks:
        span = f"{possible_ranks[0]:,}"
        if len(possible_ranks) > 1:
            span += f" to {possible_ranks[-1]:,}"
        raise _contradiction("ranks", run.ranks, f"have the busbw / algbw of {span} ranks")
    named_hosts = len({member.host for member in entry.statements.members().values()})
    if run.hosts and run.hosts < named_hosts:
        raise _contradiction("hosts", run.hosts, f"name {named_hosts:,} hosts")
    return run


def modelled_entries(entries: list[NcclTestRun]) -> list[NcclTestRun]:
    """Keeps the runs whose operation railsim has. If there are none, it keeps them all."""
    _refuse_too_many_rows(sum(len(entry.rows) for entry in entries))
    return [entry for entry in entries if entry.op not in UNMODELLED_PROGRAMS] or entries


def unmodelled_ops(table: pl.DataFrame) -> list[str]:
    """Lists the table's operations that railsim lacks, unless the table has no other operations."""
    ops = table["op"].unique(maintain_order=True).to_list() if "op" in table.columns else []
    lacking = [op for op in ops if op in UNMODELLED_PROGRAMS]
    return lacking if len(lacking) < len(ops) else []


def _group_into_runs(
    numbered_rows: Iterable[tuple[int, dict[str, Any]]], defaults: RunDefaults
) -> list[MeasuredRun]:
    """Checks the rows and groups them into runs. Rows of size zero are left out."""
    points_of_run: dict[_RunKey, list[tuple[float, float]]] = defaultdict(list)
    for number, cells in numbered_rows:
        row = defaults._asdict() | {name: cell for name, cell in cells.items() if cell is not None}
        _refuse_missing_op_or_ranks(row)
        with errors_located_at(f"measurements, row {number}"):
            ranks = whole_number("ranks", row["ranks"], least=2, most=MAX_GPUS)
            hosts = None
            if row["hosts"] is not None:
                hosts = whole_number("hosts", row["hosts"], most=ranks)
            key = _RunKey(row.get("run", 0), _checked_op(row["op"]), ranks, hosts)
            time = finite_number("time", parse_time("time", row.get("time")), least=1e-9)
            if size := parse_size("size", row.get("size")):
                points_of_run[key].append((size, time))
    if not points_of_run:
        raise InputError("measurements has no row with a size above zero. Add one.")
    runs = []
    for key, points in points_of_run.items():
        sizes, times = floats(sorted(points)).T
        runs.append(MeasuredRun(key.op, key.ranks, key.hosts, sizes, times))
    return runs


def _checked_op(op: object) -> OperationName:
    names: tuple[OperationName, ...] = get_args(OperationName)
    return one_of("op", op, names)


def _checked_table(table: object) -> pl.DataFrame:
    if not isinstance(table, pl.DataFrame) or not {"size", "time"} <= set(table.columns):
        found = table.columns if isinstance(table, pl.DataFrame) else type(table).__name__
        raise InputError(
            f"{shown('measurements', found)} is not a table of measured times. Use the path of a "
            "log, or a Polars DataFrame with the columns op, ranks, size and time."
        )
    _refuse_too_many_rows(table.height)
    return table


def _refuse_too_many_rows(rows: int) -> None:
    if rows > _MAX_ROWS:
        raise InputError(f"measurements has more than the limit of {_MAX_ROWS:,} rows. Use fewer.")


def _contradiction(name: str, value: object, evidence: str) -> InputError:
    """Makes the error for an argument. `evidence` completes "the measurements, which ..."."""
    return InputError(
        f"{shown(name, value)} (--{name}) contradicts the measurements, which {evidence}. "
        "Correct it, or leave it out."
    )


def _refuse_missing_op_or_ranks(row: dict[str, object]) -> None:
    questions = {"op": "which operation ran", "ranks": "how many ranks ran"}
    examples = {"op": "all_reduce", "ranks": 16}
    missing = [name for name in questions if row[name] is None]
    if missing:
        unknown = " or ".join(questions[name] for name in missing)
        arguments = ", ".join(f"{name}={examples[name]!r}" for name in missing)
        flags = " ".join(f"--{name} {examples[name]}" for name in missing)
        raise InputError(
            f"The measurements do not say {unknown}. Say so, as in {arguments} ({flags} on the "
            "command line)."
        )
