"""Splits logs, folders of logs and tables into runs, and diagnoses each run."""

import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import polars as pl

from railsim._base.checks import bounded_list
from railsim._base.errors import InputError
from railsim._base.files import FilePath
from railsim._base.notes import EvidenceNote, merge_notes
from railsim._base.text import printable
from railsim._base.units import format_gigabits
from railsim.calibration.measurements import (
    MeasuredRun,
    RunDefaults,
    measured_runs,
    modelled_entries,
    run_from_entry,
    unmodelled_ops,
)
from railsim.diagnosis.cause_matching import ObservedRun
from railsim.diagnosis.comparison import RunComparison
from railsim.diagnosis.evidence import failure_of
from railsim.diagnosis.gpu_names import HardwareMatch, StatedHardware, domain_of
from railsim.diagnosis.miswiring import WiringCauses
from railsim.diagnosis.nccl_settings import allowed_algorithms, may_use_sharp
from railsim.diagnosis.placement import HostMap, PlacedRun
from railsim.diagnosis.prediction import CallPrediction
from railsim.diagnosis.verdict import Diagnosis, diagnose, with_status
from railsim.fabric import Cluster
from railsim.formats.nccl_tests import NcclTestRun, read_all_runs
from railsim.formats.nccl_tests.statements import LogStatements
from railsim.hardware import Domain

MAX_FILES = 100_000
# Once there are this many notes, further runs on unknown hosts add none.
_MAX_NOTES = 8
_IGNORED_FILE = re.compile(r"^\.|\.html$", re.IGNORECASE)


class _PreparedEntry(NamedTuple):
    """One run of a log, ready to be diagnosed."""

    entry: NcclTestRun
    observed: ObservedRun | None = None
    """None for a failed run that has no rows, or whose rows cannot be judged."""
    mismatch: str = ""
    """Says how the log contradicts the user's hardware, if it does."""
    why_not_judged: str = ""
    """Says why the rows of a failed run cannot be judged, if it has such rows."""


class RunDiagnoser:
    """Diagnoses runs, and collects the notes on what the diagnoses assume.

    Attributes:
        wiring: The causes from the fabric's findings, or None unless the user's cluster was read
            from an operator's file.
    """

    def __init__(self, hardware: StatedHardware, call_options: RunDefaults) -> None:
        self._hardware = hardware
        self._call_options = call_options
        # The dict serves as an ordered set.
        self._notes: dict[str, None] = {}
        self._predictions: dict[Hashable, CallPrediction] = {}
        self.wiring: WiringCauses | None = None
        cluster = hardware.domain_or_cluster
        if isinstance(cluster, Cluster) and cluster.inventory:
            self.wiring = WiringCauses(HostMap(cluster, cluster.inventory))

    @property
    def notes(self) -> tuple[str, ...]:
        return merge_notes(self._notes)

    def diagnose_table(self, table: pl.DataFrame) -> list[Diagnosis]:
        runs = measured_runs(table, self._call_options)
        hardware = self._hardware.match_devices([])
        observed_runs = [self._observe(run, LogStatements(), hardware) for run in runs]
        self._note_unsupported(unmodelled_ops(table))
        return [diagnose(observed, observed_runs) for observed in observed_runs]

    def diagnose_log(self, path: FilePath) -> list[Diagnosis]:
        all_entries = read_all_runs(path)
        entries = modelled_entries(all_entries)
        self._note_unsupported(sorted({str(entry.op) for entry in {*all_entries} - {*entries}}))
        # Processes that MPI never joined have fewer ranks than the user says. That is reported as
        # their status, so they are left out of the checks on the user's options.
        joined = [
            entry for entry in entries if entry.rows and not entry.statements.duplicate_ranks()
        ]
        _refuse_unjoined_runs(joined, self._call_options.ranks)
        self._call_options.check_against([vars(entry) for entry in joined])
        prepared_entries = [self._prepare(entry) for entry in entries]
        observed_runs = [prepared.observed for prepared in prepared_entries if prepared.observed]
        return [_diagnose_entry(prepared, observed_runs) for prepared in prepared_entries]

    def diagnose_folder(self, folder: Path) -> list[Diagnosis]:
        """Diagnoses every file below a folder, except hidden files and HTML reports."""
        paths = bounded_list(f"The folder {folder}", _files_below(folder), MAX_FILES)
        if not paths:
            raise InputError(f"{folder} holds no files. Give a log, or a folder of logs.")
        diagnoses: list[Diagnosis] = []
        for path in sorted(paths):
            name = printable(path.relative_to(folder).as_posix())
            try:
                runs = self.diagnose_log(path)
            except InputError as error:
                runs = [Diagnosis("no run", "unreadable", f"Unreadable: {printable(str(error))}")]
            diagnoses += [replace(run, file=name) for run in runs]
        if all(run.status == "unreadable" for run in diagnoses):
            first = diagnoses[0]
            reason = first.verdict.removeprefix("Unreadable: ")
            raise InputError(f"No file in {folder} could be judged. {first.file}: {reason}")
        return diagnoses

    def _prepare(self, entry: NcclTestRun) -> _PreparedEntry:
        if not entry.rows:
            return _PreparedEntry(entry)
        try:
            hardware = self._hardware.match_devices(entry.statements.devices)
            run = run_from_entry(
                entry, RunDefaults() if entry.statements.duplicate_ranks() else self._call_options
            )
            observed = self._observe(run, entry.statements, hardware)
        except InputError as error:
            # A failure is worth reporting even if the run's rate cannot be judged.
            if not failure_of(entry):
                raise
            return _PreparedEntry(entry, why_not_judged=str(error))
        return _PreparedEntry(entry, observed, mismatch=hardware.mismatch)

    def _observe(
        self, run: MeasuredRun, statements: LogStatements, hardware: HardwareMatch
    ) -> ObservedRun:
        """Compares a run with the likeliest hardware that could have reached its rate."""
        if self.wiring:
            run = self._place(run, statements, self.wiring.host_map)
        sharp_choices = (False, True) if may_use_sharp(statements) else (False,)
        for option, sharp in product(hardware.options, sharp_choices):
            comparison = self._compare(option, run, statements, sharp)
            if comparison.status != "impossible":
                break
        self._note_hardware(run, statements, hardware, comparison)
        if self.wiring and isinstance(run, PlacedRun):
            miswirings = self.wiring.causes_for(run)
            return ObservedRun(comparison, statements, miswirings, self.wiring.describe_route(run))
        return ObservedRun(comparison, statements)

    def _place(self, run: MeasuredRun, statements: LogStatements, host_map: HostMap) -> MeasuredRun:
        placed = host_map.place(run, statements)
        if host_map.inventory.findings:
            self._note("The predictions are for the fabric with all of its findings repaired.")
        if not isinstance(placed, PlacedRun) and len(self._notes) < _MAX_NOTES:
            hosts = (device.host for device in statements.devices)
            unknown = sorted(host for host in hosts if not host_map.find_host(host))
            if unknown:
                reason = f"the cluster has no host {unknown[0]}"
            else:
                reason = "the measurements do not show which host each rank was on"
            self._note(
                f"A run is judged as if it ran on the first hosts of {host_map.as_wired.name}, "
                f"because {reason}."
            )
        return placed

    def _compare(
        self, hardware: Domain | Cluster, run: MeasuredRun, statements: LogStatements, sharp: bool
    ) -> RunComparison:
        domain = domain_of(hardware)
        # NCCL's count of nodes is a count of hosts, unless a domain spans several hosts.
        if not run.hosts and statements.nodes and domain.size <= domain.host_size:
            run = replace(run, hosts=min(statements.nodes.number, run.ranks) or None)
        allowed, _ = allowed_algorithms(statements, run.op)
        allowed = replace(allowed, sharp=allowed.sharp or sharp)
        position_key: Hashable = None
        if self.wiring:
            hardware = self.wiring.host_map.fully_repaired
            if isinstance(run, PlacedRun):
                position_key = self.wiring.prediction_key(run)
        hardware_key = id(hardware) if isinstance(hardware, Cluster) else hardware
        key = (hardware_key, position_key, run.op, run.ranks, run.hosts, allowed)
        if key not in self._predictions:
            self._predictions[key] = CallPrediction(hardware, run, allowed)
        return RunComparison(run, self._predictions[key])

    def _note_hardware(
        self,
        run: MeasuredRun,
        statements: LogStatements,
        hardware: HardwareMatch,
        comparison: RunComparison,
    ) -> None:
        domain = comparison.prediction.domain
        if hardware.logged_gpu:
            self._note(f"The log lists {hardware.logged_gpu}, and is judged as {domain.name}.")
        gpu_names = sorted({device.gpu for device in statements.devices if device.gpu})
        if len(gpu_names) > 1:
            self._note(f"A run mixes {' and '.join(gpu_names)}, and is judged as {domain.name}.")
        uses_nics = run.count_hosts(domain) > 1 and run.count_domains(domain) > 1
        if comparison.status == "slow" and uses_nics:
            nics = f"{domain.nics} × {format_gigabits(domain.nic_bandwidth)}"
            self._note(f"The prediction assumes NICs of {nics} in each {domain.name} domain.")
        if domain.library.caveat:
            self._note(EvidenceNote(domain.library.caveat))

    def _note_unsupported(self, operations: list[str]) -> None:
        for operation in operations:
            self._note(f"railsim has no {operation} operation, so those runs are left out.")

    def _note(self, note: str) -> None:
        self._notes[note] = None


def _refuse_unjoined_runs(entries: list[NcclTestRun], ranks: int | None) -> None:
    """Refuses a log whose runs are on different hosts and add up to the ranks that the user gave.

    A launcher may hold back each process's output. Processes that MPI never joined then look like
    complete runs that follow one another.
    """
    ranks_by_hosts = {
        frozenset(device.host for device in entry.statements.devices): entry.ranks
        for entry in entries
    }
    rank_counts = list(ranks_by_hosts.values())
    if len(rank_counts) > 1 and all(rank_counts) and ranks == sum(filter(None, rank_counts)):
        raise InputError(
            f"ranks={ranks} (--ranks) contradicts the log, in which {len(rank_counts)} runs on "
            "different hosts each have a rank 0. If they were launched as one job, MPI never "
            "joined them. Build nccl-tests with MPI=1."
        )


def _diagnose_entry(prepared: _PreparedEntry, runs_in_file: list[ObservedRun]) -> Diagnosis:
    """Diagnoses a run of a log. A failure outranks a mismatch, which outranks the rate."""
    entry = prepared.entry
    failure = failure_of(entry)
    if prepared.observed:
        diagnosis = diagnose(prepared.observed, runs_in_file)
        if prepared.mismatch:
            diagnosis = with_status(diagnosis, "mismatched", f"Other hardware: {prepared.mismatch}")
        if failure:
            diagnosis = with_status(diagnosis, failure.status, failure.verdict)
    else:
        assert failure
        title = entry.op or "a run"
        if entry.ranks:
            title += f" on {entry.ranks:,} ranks"
        verdict = failure.verdict
        if prepared.why_not_judged:
            verdict += f" The run's times were not judged. {prepared.why_not_judged}"
        diagnosis = Diagnosis(title, failure.status, verdict, op=entry.op, ranks=entry.ranks)
    devices = (
        entry.statements.devices
        if entry.statements.duplicate_ranks()
        else entry.statements.members().values()
    )
    return replace(diagnosis, hosts=tuple(sorted({device.host for device in devices})))


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not _IGNORED_FILE.search(name))
        # Pipes are skipped, because reading a pipe could wait for ever. A broken symbolic link is
        # kept, so that it is reported as unreadable.
        yield from (path for path in paths if path.is_file() or not path.exists())
