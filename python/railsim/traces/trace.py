"""A workload that was read from a trace, with what was recorded of it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim._base.checks import instance_of
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError
from railsim._base.units import format_time
from railsim.collectives.request import Call
from railsim.formats.traces.rank import AS_RECORDED, GAP, HOST, WAIT, unsized_kind
from railsim.workloads import Run, Workload
from railsim.workloads.ops import COMPUTE, Ops

_MAX_GPUS_AVERAGED = 64
_TIMES = ("recorded", "time", "hidden", "exposed")


class Recording(NamedTuple):
    gpus: Ints
    """Those that were traced."""
    steps: int
    span: float | None
    """The seconds of all the steps."""
    seconds: Floats
    """Of each op; zero where the trace has no time for it."""
    gpu: str | None = None


class Trace(Workload):
    """A `Workload` from `read_trace`. It holds all the steps that were recorded."""

    _recording: Recording

    @classmethod
    def of_recording(cls, ops: Ops, recording: Recording) -> "Trace":
        trace = cls.of(ops)
        trace._recording = recording
        return trace

    @property
    def n_gpus(self) -> int:
        """The fewest GPUs of a cluster that can play it."""
        return int(self.columns().gpus.max(initial=0)) + 1

    @property
    def gpu(self) -> str | None:
        """The GPU that it was recorded on, such as "NVIDIA H800", if the trace names one."""
        return self._recording.gpu

    @property
    def steps(self) -> int:
        return self._recording.steps

    @property
    def step_time(self) -> float | None:
        """The recorded seconds of a step, as a mean, if the trace has them."""
        span = self._recording.span
        return None if span is None else float(span / self.steps)

    def as_recorded(self) -> Workload:
        """The same, with all communication as compute that takes its recorded time."""
        ops, recorded = self.columns(), self._recording.seconds
        if len(ops) != len(recorded) or not (ops.computes.all() or recorded[~ops.computes].any()):
            raise InputError(f"{self.name} has communication with no recorded time. Simulate it.")
        calls = [Call(COMPUTE, call.groups.reshape(1, -1)) for call in ops.calls]
        tags, tag = [*ops.tags, AS_RECORDED], np.where(ops.computes, ops.tag, len(ops.tags))
        return Workload.of(replace(ops, calls=calls, tags=tags, tag=tag, amount=recorded))

    def communication(self, run: Run) -> pl.DataFrame:
        """A row for each kind of collective in a run of this trace, for one GPU and one step.

        Beside its `count` and `bytes` stand its `recorded` seconds, and the `time` for which any
        was under way in the run. That is `hidden` while the GPU computes, and else `exposed`.
        Kernels whose sizes the trace lacks have rows such as "DeepEP dispatch", with no `bytes`.
        Their `time` is the recorded one on every network.
        """
        played = instance_of("run", run, Run, "rs.simulate").workloads
        if len(played) != 1 or len(ops := played[0]) != len(self._recording.seconds):
            raise InputError(f"run is not a run of {self.name} alone. Use rs.simulate on it.")
        gpus = self._recording.gpus
        gpus = gpus[:: -(-len(gpus) // _MAX_GPUS_AVERAGED)]
        schema = {"kind": pl.String} | dict.fromkeys(["count", "bytes", *_TIMES], pl.Float64)
        rows = [row for gpu in gpus for row in self._rows_of(gpu, ops, run)]
        sums = pl.DataFrame(rows, schema, orient="row").group_by("kind").sum().sort("kind")
        sums = sums.with_columns(pl.col("bytes").fill_nan(None))
        means = sums.with_columns(pl.exclude("kind") / (len(gpus) * self.steps))
        return means.with_columns(pl.col("recorded").replace(0.0, None))

    def _rows_of(self, gpu: int, ops: Ops, run: Run) -> list[tuple[str | float, ...]]:
        named = ops.gpus_by_call
        is_own = np.isin(ops.call, named.row_of_value[named.values == gpu])
        is_idle = np.isin(ops.tags, (HOST, GAP, WAIT, AS_RECORDED))[ops.tag]
        unsized = np.array([unsized_kind(tag) or "" for tag in ops.tags])
        communicates = ~ops.computes | (unsized != "")[ops.tag]
        busy = np.flatnonzero(is_own & ~communicates & ~is_idle)
        busy_time, sending = _covered(run, busy), np.flatnonzero(is_own & communicates)
        operations = np.array([call.operation.op for call in ops.calls])[ops.call[sending]]
        kinds = np.where(ops.computes[sending], unsized[ops.tag[sending]], operations)
        rows: list[tuple[str | float, ...]] = []
        for kind in np.unique(kinds).tolist():
            own = sending[kinds == kind]
            time = _covered(run, own)
            exposed = min(max(_covered(run, np.append(busy, own)) - busy_time, 0.0), time)
            size = np.nan if ops.computes[own[0]] else ops.amount[own].sum()
            recorded = self._recording.seconds[own].sum()
            rows.append((kind, len(own), size, recorded, time, time - exposed, exposed))
        return rows

    def _facts(self) -> dict[str, str]:
        recorded = (
            "" if self.step_time is None else f" of {format_time(self.step_time)}, as recorded"
        )
        named = {"recorded on": self.gpu} if self.gpu else {}
        return super()._facts() | {"steps": f"{self.steps:,}{recorded}"} | named


def _covered(run: Run, ops: Ints) -> float:
    """For how long any of these ops was under way."""
    ops = ops[np.argsort(run.start[ops], kind="stable")]
    reached = np.maximum.accumulate(np.append(0.0, run.finish[ops]))
    return float(floats(reached[1:] - np.maximum(run.start[ops], reached[:-1])).sum())
