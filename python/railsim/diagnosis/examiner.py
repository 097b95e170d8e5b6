"""Takes logs and tables apart into runs, and gives each its diagnosis."""

import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import polars as pl

from railsim._base.checks import bounded_list
from railsim._base.errors import InputError
from railsim._base.files import FilePath
from railsim._base.text import printable
from railsim._base.units import format_gigabits
from railsim.calibration.measurements import (
    Given,
    MeasuredRun,
    modelled,
    run_of,
    runs_of,
    unmodelled,
)
from railsim.diagnosis.comparison import Comparison
from railsim.diagnosis.evidence import failure_of
from railsim.diagnosis.gpu_names import Hardware, Reading, domain_of
from railsim.diagnosis.miswiring import WiringCauses
from railsim.diagnosis.placement import HostMap, PlacedRun
from railsim.diagnosis.prediction import Prediction
from railsim.diagnosis.settings import allowed_by, may_use_sharp
from railsim.diagnosis.suspects import Case
from railsim.diagnosis.verdict import Diagnosis, diagnose
from railsim.fabric import Cluster
from railsim.formats.nccl_tests import Entry, read_entries
from railsim.formats.nccl_tests.statements import Statements
from railsim.hardware import Domain

MAX_FILES = 100_000
_MAX_NOTES = 8
_PASSED_OVER = re.compile(r"^\.|\.html$", re.IGNORECASE)


@dataclass(eq=False)
class Examiner:
    hardware: Hardware
    given: Given
    notes: dict[str, None] = field(default_factory=dict)
    """An ordered set of what the diagnoses so far rest on."""
    _predictions: dict[Hashable, Prediction] = field(default_factory=dict)

    @cached_property
    def wiring(self) -> WiringCauses | None:
        """Only for a cluster that was read from an operator's file."""
        given = self.hardware.given
        if isinstance(given, Cluster) and given.inventory:
            return WiringCauses(HostMap(given, given.inventory))
        return None

    def table(self, table: pl.DataFrame) -> list[Diagnosis]:
        runs, reading = runs_of(table, self.given), self.hardware.beside([])
        cases = [self._case(run, Statements(), reading) for run in runs]
        self._note_left_out(unmodelled(table))
        return [diagnose(case, cases) for case in cases]

    def log(self, path: FilePath) -> list[Diagnosis]:
        everything = read_entries(path)
        entries = modelled(everything)
        self._note_left_out(sorted({str(one.op) for one in {*everything} - {*entries}}))
        # Programs that never joined have fewer ranks than were asked for, and that is the finding.
        sound = [one for one in entries if one.rows and not one.stated.twins()]
        _refuse_runs_apart(sound, self.given.ranks)
        self.given.check_against([vars(entry) for entry in sound])
        heard = [self._hear(entry) for entry in entries]
        cases = [case for case, _ in heard if case]
        return [
            _with_findings(entry, diagnose(case, cases) if case else None, remark)
            for entry, (case, remark) in zip(entries, heard, strict=True)
        ]

    def folder(self, folder: Path) -> list[Diagnosis]:
        """Every file below it, less the hidden ones and earlier reports."""
        files = bounded_list(f"The folder {folder}", _files_in(folder), MAX_FILES)
        if not files:
            raise InputError(f"{folder} holds no files. Give a log, or a folder of logs.")
        found: list[Diagnosis] = []
        for path in sorted(files):
            name = printable(path.relative_to(folder).as_posix())
            try:
                runs = self.log(path)
            except InputError as error:
                runs = [Diagnosis("no run", "unreadable", f"Unreadable: {printable(str(error))}")]
            found += [replace(run, file=name) for run in runs]
        if all(run.status == "unreadable" for run in found):
            reason = found[0].verdict.removeprefix("Unreadable: ")
            raise InputError(f"No file in {folder} could be judged. {found[0].file}: {reason}")
        return found

    def _hear(self, entry: Entry) -> tuple[Case | None, str]:
        """The run beside its prediction and any mismatch, or why a failed run's rows cannot be."""
        if not entry.rows:
            return None, ""
        try:
            reading = self.hardware.beside(entry.stated.devices)
            run = run_of(entry, Given() if entry.stated.twins() else self.given)
            return self._case(run, entry.stated, reading), reading.mismatch
        except InputError as error:
            if not failure_of(entry):
                raise
            return None, str(error)

    def _case(self, run: MeasuredRun, stated: Statements, reading: Reading) -> Case:
        """On the likeliest hardware that the run is not too fast for."""
        if self.wiring:
            run = self._placed(run, stated, self.wiring.hosts)
        for where, sharp in product(reading.options, sorted({False, may_use_sharp(stated)})):
            comparison = self._compared(where, run, stated, sharp)
            if comparison.pace != "impossible":
                break
        domain = comparison.prediction.domain
        if reading.gpu:
            self.notes[f"The log lists {reading.gpu}, and is judged as {domain.name}."] = None
        if len(gpus := sorted({one.gpu for one in stated.devices} - {""})) > 1:
            self.notes[f"A run mixes {' and '.join(gpus)}, and is judged as {domain.name}."] = None
        crosses = min(run.count_hosts(domain), run.count_domains(domain)) > 1
        if comparison.pace == "slow" and crosses:
            nics = f"{domain.nics} × {format_gigabits(domain.nic_bandwidth)}"
            self.notes[f"The prediction takes the NICs of a domain to be {nics}."] = None
        self.notes[domain.library.caveat] = None
        if self.wiring and isinstance(run, PlacedRun):
            return Case(comparison, stated, self.wiring.of(run), self.wiring.route_in_words(run))
        return Case(comparison, stated)

    def _placed(self, run: MeasuredRun, stated: Statements, hosts: HostMap) -> MeasuredRun:
        placed, name = hosts.placed(run, stated), hosts.wired.name
        if hosts.inventory.findings:
            self.notes["The predictions are for the fabric with all its findings repaired."] = None
        if not isinstance(placed, PlacedRun):
            unknown = sorted(one.host for one in stated.devices if not hosts.host(one.host))
            reason = f"it has no host {unknown[0]}" if unknown else "a run's hosts are not clear"
            if len(self.notes) < _MAX_NOTES:
                self.notes[f"A run is judged on the first hosts of {name}, since {reason}."] = None
        return placed

    def _compared(
        self, where: Domain | Cluster, run: MeasuredRun, stated: Statements, sharp: bool
    ) -> Comparison:
        domain, nodes = domain_of(where), stated.nodes
        if not run.hosts and nodes and domain.size <= domain.host_size:
            run = replace(run, hosts=min(nodes.number, run.ranks) or None)
        allowed, _ = allowed_by(stated, run.op)
        allowed = replace(allowed, sharp=allowed.sharp or sharp)
        place: Hashable = None
        if self.wiring:
            where = self.wiring.hosts.mended
            place = self.wiring.key(run) if isinstance(run, PlacedRun) else None
        key = where if where is domain else id(where), place, run.op, run.ranks, run.hosts, allowed
        if key not in self._predictions:
            self._predictions[key] = Prediction(where, run, allowed)
        return Comparison(run, self._predictions[key])

    def _note_left_out(self, programs: list[str]) -> None:
        self.notes |= dict.fromkeys(
            f"railsim has no {name}, so its runs are left out." for name in programs
        )


def _refuse_runs_apart(entries: list[Entry], ranks: int | None) -> None:
    """A launcher may hold back each program's output, so that theirs follow one another."""
    teams = {frozenset(one.host for one in entry.stated.devices): entry.ranks for entry in entries}
    if len(teams) > 1 and ranks == sum(filter(None, teams.values())) and all(teams.values()):
        raise InputError(
            f"ranks={ranks} (--ranks) contradicts the log, in which {len(teams)} runs on different "
            "hosts each have a rank 0. If they were started as one, MPI never joined them: build "
            "nccl-tests with MPI=1."
        )


def _with_findings(entry: Entry, by_rate: Diagnosis | None, remark: str) -> Diagnosis:
    failure = failure_of(entry)
    if by_rate and remark:
        by_rate = by_rate.overruled("mismatched", f"Other hardware: {remark}")
    if by_rate:
        found = by_rate.overruled(*failure) if failure else by_rate
    else:
        assert failure
        title = (entry.op or "a run") + (f" on {entry.ranks:,} ranks" if entry.ranks else "")
        verdict = f"{failure.text} Its rows were not judged. {remark}" if remark else failure.text
        found = Diagnosis(title, failure.status, verdict, op=entry.op, ranks=entry.ranks)
    devices = entry.stated.devices if entry.stated.twins() else entry.stated.members().values()
    return replace(found, hosts=tuple(sorted({one.host for one in devices})))


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not _PASSED_OVER.search(name))
        # Reading a pipe would wait for ever. A broken link is kept, to be reported.
        yield from (path for path in paths if path.is_file() or not path.exists())
