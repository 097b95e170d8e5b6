"""The public class for a workload that was read from a trace, with its recorded times."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from railsim._base.checks import instance_of
from railsim._base.columns import Floats, Ints, floats
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim._base.units import format_time
from railsim.collectives.request import Call
from railsim.formats.traces.rank import AS_RECORDED, GAP, HOST, WAIT, unsized_kind
from railsim.workloads import Run, Workload
from railsim.workloads.ops import COMPUTE, Ops

_MAX_GPUS_AVERAGED = 64


class Recording(NamedTuple):
    """What a trace recorded beyond its ops."""

    traced_gpus: Ints
    steps: int
    total_time: float | None
    """The seconds of all the steps together, if the trace has them."""
    seconds: Floats
    """The recorded seconds of each op, or zero where the trace has none."""
    gpu_name: str | None = None


class _CommunicationRow(NamedTuple):
    """The columns of `Trace.communication`, for one GPU and summed over all steps."""

    kind: str
    n_ops: int
    bytes: float
    recorded: float
    time: float
    hidden: float
    exposed: float


_FIGURES = ("count", "bytes", "recorded", "time", "hidden", "exposed")


class Trace(Workload):
    """A `Workload` that `read_trace` made from a recorded job.

    A trace holds all the steps that were recorded, and `simulate` plays them all. Divide a run's
    time by `steps` to compare it with `step_time`.

    Attributes:
        n_gpus: How many GPUs the job has. A cluster needs at least as many to play the trace.
        steps: How many steps the trace holds.
        step_time: The mean recorded time of a step in seconds, or None if the trace has no such
            time, as with Chakra and SimAI. With several ranks, the recorded time runs from the
            first rank's start to the last rank's end.
        gpu: The GPU's name in the profiler's `deviceProperties`, such as "NVIDIA H800", or None if
            the trace names no GPU.
        notes: Sentences on what was assumed or left out in reading the trace.

    Example:
        >>> workload = rs.Workload()
        >>> backward = workload.compute(range(16), "3ms")
        >>> _ = workload.collective("all_reduce", "1GB", ranks=range(16), after=backward)
        >>> trace = rs.read_trace(workload.to_chakra("step"))
        >>> trace.n_gpus, trace.steps, trace.step_time
        (16, 1, None)
    """

    _recording: Recording

    @property
    def n_gpus(self) -> int:
        """How many GPUs a cluster needs to play the trace."""
        return int(self.columns().gpus.max(initial=0)) + 1

    @property
    def gpu(self) -> str | None:
        """The GPU that the trace was recorded on, such as "NVIDIA H800", if the trace names it."""
        return self._recording.gpu_name

    @property
    def steps(self) -> int:
        """How many steps the trace holds."""
        return self._recording.steps

    @property
    def step_time(self) -> float | None:
        """The mean recorded time of a step in seconds, if the trace has it."""
        total_time = self._recording.total_time
        return None if total_time is None else float(total_time / self.steps)

    def as_recorded(self) -> Workload:
        """Returns the workload with its recorded communication times put back.

        Every collective and send becomes compute that takes its recorded time, so the network no
        longer matters. Play the result to check that the replay reproduces the recorded step.

        Returns:
            A new workload that has only compute.

        Raises:
            InputError: If the trace has communication but no recorded times for it, as a SimAI
                workload has, or if ops were added after the trace was read.

        Example:
            This profiler trace has an all-reduce of 4 MB on 16 ranks, which took 5 ms.

            >>> import json
            >>> from pathlib import Path
            >>> args = {"Collective name": "allreduce", "In msg nelems": 10**6, "dtype": "Float"}
            >>> kernel = dict(ph="X", cat="kernel", name="ncclKernel", ts=0, dur=5000, args=args)
            >>> profile = {"traceEvents": [kernel], "distributedInfo": {"world_size": 16}}
            >>> _ = Path("rank0.json").write_text(json.dumps(profile))
            >>> recorded = rs.read_trace("rank0.json").as_recorded()
            >>> round(rs.simulate(rs.rail_only("dgx-h100", gpus=16), recorded).time, 4)
            0.005
        """
        ops = self.columns()
        recorded = self._recording.seconds
        if len(ops) != len(recorded) or not (ops.computes.all() or recorded[~ops.computes].any()):
            raise InputError(
                f"{self.name} has communication with no recorded time. Pass the trace itself to "
                "rs.simulate."
            )
        calls = [Call(COMPUTE, call.groups.reshape(1, -1)) for call in ops.calls]
        tags = [*ops.tags, AS_RECORDED]
        tag = np.where(ops.computes, ops.tag, len(ops.tags))
        return Workload.of(replace(ops, calls=calls, tags=tags, tag=tag, amount=recorded))

    def communication(self, run: Run) -> pl.DataFrame:
        """Shows how much of each kind of communication a run hides behind compute.

        The figures are for one GPU and one step. They are means over the steps, and over up to 64
        of the traced GPUs.

        Args:
            run: The result of `simulate` on this trace alone.

        Returns:
            A table with a row for each kind of communication, and these columns.

            - `kind`: The operation, such as "all_reduce". Kernels whose sizes the trace lacks have
              a kind such as "DeepEP dispatch", and keep their recorded time on every network.
            - `count`: How many ops of this kind there are.
            - `bytes`: Their total size, or null if the trace lacks their sizes.
            - `recorded`: Their recorded seconds, or null if the trace has none.
            - `time`: The seconds of the run during which any of them was under way.
            - `hidden`: The part of `time` during which the GPU was computing.
            - `exposed`: The rest of `time`.

        Raises:
            InputError: If `run` is not a run of this trace alone.

        Example:
            A send of 20 ms overlaps with 15 ms of compute.

            >>> workload = rs.Workload()
            >>> _ = workload.compute([0, 8], "15ms")
            >>> _ = workload.send(0, 8, "1GB")
            >>> trace = rs.read_trace(workload.to_chakra("overlap"))
            >>> run = rs.simulate(rs.rail_only("dgx-h100", gpus=16).ideal(), trace)
            >>> [send] = trace.communication(run).to_dicts()
            >>> round(send["hidden"], 3), round(send["exposed"], 3)
            (0.015, 0.005)
        """
        played = instance_of("run", run, Run, "rs.simulate").workloads
        if len(played) != 1 or len(played[0]) != len(self._recording.seconds):
            raise InputError(f"run is not a run of {self.name} alone. Use rs.simulate on it.")
        traced = self._recording.traced_gpus
        sampled = traced[:: ceil_div(len(traced), _MAX_GPUS_AVERAGED)]
        schema = {"kind": pl.String} | dict.fromkeys(_FIGURES, pl.Float64)
        rows = [tuple(row) for gpu in sampled for row in self._rows_of_gpu(gpu, played[0], run)]
        sums = pl.DataFrame(rows, schema, orient="row").group_by("kind").sum().sort("kind")
        sums = sums.with_columns(pl.col("bytes").fill_nan(None))
        means = sums.with_columns(pl.exclude("kind") / (len(sampled) * self.steps))
        return means.with_columns(pl.col("recorded").replace(0.0, None))

    def _rows_of_gpu(self, gpu: int, ops: Ops, run: Run) -> list[_CommunicationRow]:
        gpus_by_call = ops.gpus_by_call
        is_on_gpu = np.isin(ops.call, gpus_by_call.row_of_value[gpus_by_call.values == gpu])
        is_idle = np.isin(ops.tags, (HOST, GAP, WAIT, AS_RECORDED))[ops.tag]
        # A kernel with no size is stored as compute, and only its tag shows that it communicates.
        unsized_kinds = np.array([unsized_kind(tag) or "" for tag in ops.tags])
        communicates = ~ops.computes | (unsized_kinds != "")[ops.tag]
        computing = np.flatnonzero(is_on_gpu & ~communicates & ~is_idle)
        sending = np.flatnonzero(is_on_gpu & communicates)
        compute_time = _time_covered(run, computing)
        operations = np.array([call.operation.op for call in ops.calls])[ops.call[sending]]
        kinds = np.where(ops.computes[sending], unsized_kinds[ops.tag[sending]], operations)
        rows = []
        for kind in np.unique(kinds).tolist():
            of_kind = sending[kinds == kind]
            time = _time_covered(run, of_kind)
            beyond_compute = _time_covered(run, np.append(computing, of_kind)) - compute_time
            exposed = min(max(beyond_compute, 0.0), time)
            size = np.nan if ops.computes[of_kind[0]] else ops.amount[of_kind].sum()
            recorded = self._recording.seconds[of_kind].sum()
            hidden = time - exposed
            rows.append(
                _CommunicationRow(kind, len(of_kind), size, recorded, time, hidden, exposed)
            )
        return rows

    def _facts(self) -> dict[str, str]:
        facts = super()._facts() | {"steps": f"{self.steps:,}"}
        if self.step_time is not None:
            facts["steps"] += f" of {format_time(self.step_time)}, as recorded"
        if self.gpu:
            facts["recorded on"] = self.gpu
        return facts


def make_trace(ops: Ops, recording: Recording) -> Trace:
    """Makes a trace from its ops and what was recorded of them."""
    trace = Trace.of(ops)
    trace._recording = recording
    return trace


def _time_covered(run: Run, ops: Ints) -> float:
    """Returns the seconds during which at least one of these ops was under way."""
    ops = ops[np.argsort(run.start[ops], kind="stable")]
    latest_finish = np.maximum.accumulate(np.append(0.0, run.finish[ops]))
    return float(floats(latest_finish[1:] - np.maximum(run.start[ops], latest_finish[:-1])).sum())
