"""Measured times as the simulator needs them: an operation, its GPUs, sizes and times."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, one_of, shown, whole_number
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError
from railsim._base.files import FilePath, errors_located_at
from railsim._base.units import parse_size, parse_time
from railsim.collectives.request import Request
from railsim.fabric import rail_optimized
from railsim.fabric.cluster import Cluster
from railsim.formats.nccl_tests import OTHER_PROGRAMS, Entry, read_tables
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import OPERATIONS, bus_factor
from railsim.workloads import Result, Simulator

MAX_ROWS = 100_000
Measurements = pl.DataFrame | FilePath


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    """One operation on one set of ranks, at rising sizes."""

    op: str
    ranks: int
    hosts: int | None
    sizes: Floats
    times: Floats

    def count_domains(self, domain: Domain) -> int:
        hosts_per_domain = -(-domain.size // domain.host_size)
        return max(-(-self.ranks // domain.size), -(-(self.hosts or 1) // hosts_per_domain))

    def count_hosts(self, domain: Domain) -> int:
        return self.hosts or -(-self.ranks // domain.host_size)

    def gpus_on(self, cluster: Cluster) -> Ints:
        """Live GPUs, shared evenly among the first domains with room, as few as the hosts need."""
        fabric, domains = cluster.fabric, self.count_domains(cluster.domain)
        live = np.flatnonzero(fabric.gpu_speed > 0)
        room = np.bincount(fabric.domain_of[live])
        shares = [len(ranks) for ranks in np.array_split(np.arange(self.ranks), domains)]
        firsts = (np.cumsum(room) - room)[room >= shares[0]]
        if len(firsts) >= domains:
            taken = zip(firsts, shares, strict=False)
            return np.concatenate([live[first : first + share] for first, share in taken])
        if len(live) < self.ranks or len(room) < domains:
            raise InputError(
                f"A run has {self.ranks:,} ranks in {domains:,} domains, which {cluster.name} "
                f"cannot hold. Use a cluster of {domains * cluster.domain.size:,} GPUs or more."
            )
        return live[: self.ranks]

    def request_on(self, cluster: Cluster) -> Request:
        request = Request.checked(cluster, self.op, 0, self.gpus_on(cluster), 0)
        if cluster.fabric.partition_of[request.gpus].any():
            raise InputError(
                f"A run of {self.ranks:,} ranks reaches beyond the first part of {cluster.name}, "
                "and a library runs within one. Pass the cluster that it ran on, before rs.mixed."
            )
        return request

    def played_on(self, cluster: Cluster) -> list[Result]:
        """What `collective` gives at each size, routed only once."""
        request, simulator = self.request_on(cluster), Simulator(cluster)
        by_size = {n: simulator.play_alone(replace(request, size=n)) for n in set(self.sizes)}
        return [by_size[size] for size in self.sizes]

    def busbw(self, times: Floats) -> Floats:
        return self.sizes / times * bus_factor(self.op, self.ranks)


def healthy_cluster(domain: Domain, domains: int, *, sharp: bool = False) -> Cluster:
    """The cluster that a run is taken to be on, where only its domain is known."""
    return rail_optimized(domain, gpus=domains * domain.size, sharp=sharp, name=domain.name)


class Given(NamedTuple):
    """What the user says of runs whose log or table does not."""

    op: str | None = None
    ranks: int | None = None
    hosts: int | None = None

    @staticmethod
    def checked(op: str | None, ranks: int | None, hosts: int | None) -> "Given":
        return Given(
            op if op is None else one_of("op", op, OPERATIONS),
            ranks if ranks is None else whole_number("ranks", ranks, least=2, most=MAX_GPUS),
            hosts if hosts is None else whole_number("hosts", hosts),
        )

    def check_against(self, calls: Sequence[Mapping[str, Any]]) -> None:
        """Refuses a value that no run needs and some run contradicts."""
        for name, value in self._asdict().items():
            stated = [call.get(name) for call in calls]
            if value is None or None in stated:
                continue
            for other in stated:
                if (one_of("op", other, OPERATIONS) if name == "op" else other) != value:
                    raise _contradiction(name, value, f"give {name}={other!r}")


def runs_of(measurements: Measurements, given: Given) -> list[MeasuredRun]:
    """The runs of a log or a table, less those of programs that railsim has no operation for."""
    if isinstance(measurements, str | os.PathLike):
        entries = modelled(read_tables(measurements))
        given.check_against([vars(entry) for entry in entries])
        return [run_of(entry, given) for entry in entries]
    table, passed_over = _checked_table(measurements), unmodelled(measurements)
    rows = [(n, row) for n, row in enumerate(table.to_dicts()) if row.get("op") not in passed_over]
    runs = _runs_of_rows(rows, given)
    given.check_against([row for _, row in rows])
    return runs


def run_of(entry: Entry, given: Given) -> MeasuredRun:
    """A run of a log. What `given` fills in must fit the log's figures and its devices."""
    call = {name: getattr(entry, name) for name in Given._fields}
    rows = (call | {"size": size, "time": time} for size, time, _ in entry.rows)
    [run] = _runs_of_rows(enumerate(rows), given)
    counts, members = entry.rank_counts, entry.stated.members().values()
    if entry.op is None and counts and run.op not in counts:
        raise _contradiction("op", run.op, f"have the rates of {' or '.join(counts)}")
    if entry.ranks is None and run.ranks not in (fitting := counts.get(run.op, [run.ranks])):
        some = " to ".join(dict.fromkeys(f"{count:,}" for count in (fitting[0], fitting[-1])))
        raise _contradiction("ranks", run.ranks, f"have the busbw / algbw of {some} ranks")
    if run.hosts and run.hosts < (named := len({one.host for one in members})):
        raise _contradiction("hosts", run.hosts, f"name {named:,} hosts")
    return run


def modelled(entries: list[Entry]) -> list[Entry]:
    """Those that railsim has an operation for, or all if there is none such."""
    _check_length(sum(len(entry.rows) for entry in entries))
    return [entry for entry in entries if entry.op not in OTHER_PROGRAMS] or entries


def unmodelled(table: pl.DataFrame) -> list[str]:
    """Programs of nccl-tests that railsim has no operation for, if the table has others too."""
    ops = table["op"].unique(maintain_order=True).to_list() if "op" in table.columns else []
    others = [op for op in ops if op in OTHER_PROGRAMS]
    return others if len(others) < len(ops) else []


def _runs_of_rows(rows: Iterable[tuple[int, dict[str, Any]]], given: Given) -> list[MeasuredRun]:
    points: dict[tuple[object, str, int, int | None], list[tuple[float, float]]] = {}
    for place, cells in rows:
        row = given._asdict() | {name: cell for name, cell in cells.items() if cell is not None}
        _ask_for_what_is_missing(row)
        with errors_located_at(f"measurements, row {place}"):
            count = whole_number("ranks", row["ranks"], least=2, most=MAX_GPUS)
            spread = (
                None if row["hosts"] is None else whole_number("hosts", row["hosts"], most=count)
            )
            key = (row.get("run", 0), one_of("op", row["op"], OPERATIONS), count, spread)
            time = finite_number("time", parse_time("time", row.get("time")), least=1e-9)
            if size := parse_size("size", row.get("size")):
                points.setdefault(key, []).append((size, time))
    if not points:
        raise InputError("measurements has no row of a size above zero. Add one.")
    return [MeasuredRun(*key[1:], *floats(sorted(pairs)).T) for key, pairs in points.items()]


def _checked_table(table: object) -> pl.DataFrame:
    if not isinstance(table, pl.DataFrame) or not {"size", "time"} <= set(table.columns):
        found = table.columns if isinstance(table, pl.DataFrame) else type(table).__name__
        raise InputError(
            f"{shown('measurements', found)} will not do. Use the path of a log, or a Polars "
            "DataFrame with the columns op, ranks, size and time."
        )
    _check_length(table.height)
    return table


def _check_length(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"measurements has more than the limit of {MAX_ROWS:,} rows. Use fewer.")


def _contradiction(name: str, value: object, found: str) -> InputError:
    return InputError(
        f"{shown(name, value)} (--{name}) contradicts the measurements, which {found}. "
        "Correct it, or leave it out."
    )


def _ask_for_what_is_missing(row: dict[str, object]) -> None:
    questions = {
        "op": ("which operation ran", "op='all_reduce'", "--op all_reduce"),
        "ranks": ("how many ranks ran", "ranks=16", "--ranks 16"),
    }
    if missing := [question for name, question in questions.items() if row[name] is None]:
        what, arguments, options = zip(*missing, strict=True)
        raise InputError(
            f"The measurements do not say {' or '.join(what)}. Say so, as in "
            f"{', '.join(arguments)} ({' '.join(options)} on the command line)."
        )
