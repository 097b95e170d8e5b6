"""Schedules as programs for the MSCCL runtime, in and out."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from railsim._base.checks import one_of
from railsim._base.columns import Ragged, floats, ints
from railsim._base.errors import InputError, ScheduleError
from railsim._base.files import FilePath, errors_located_at, read_text, write_atomically
from railsim._base.units import format_size
from railsim.formats.msccl import xml_files as msccl_xml
from railsim.formats.msccl.check import check
from railsim.formats.msccl.compiler import compiled
from railsim.formats.msccl.order import NONE, Order
from railsim.formats.msccl.program import PROTOCOLS, Program
from railsim.formats.msccl.runtimes import RUNTIMES, loadable
from railsim.schedules import Schedule
from railsim.schedules.send_graph import SendGraph
from railsim.schedules.sends import Sends


@dataclass(frozen=True, eq=False, kw_only=True)
class Imported(SendGraph):
    """A node for each step of a program. Adding and copying within a GPU take no time."""

    program: Program

    def check(self) -> None:
        """Runs the program on symbols; raises `ScheduleError` that names the step at fault."""
        check(self.program, Order(self.program))

    def to_sends(self) -> Sends:
        raise InputError("An imported program moves buffers, not regions. Check it with verify().")

    def facts(self) -> dict[str, str]:
        program = self.program
        most = format_size(program.max_bytes) if program.max_bytes else "any"
        return {
            "name": program.name,
            "protocol": program.protocol,
            "for sizes": f"{format_size(program.min_bytes)} to {most}",
            "chunks": f"{program.n_chunks:,}",
        } | super().facts()


def read_msccl(path: FilePath) -> Schedule:
    """A program in MSCCL's XML, for `play` to time.

    One that deadlocks, races or leaves data out raises `ScheduleError`.
    """
    text = read_text(path)
    with errors_located_at(path):
        program = msccl_xml.parse(text)
    try:
        order = Order(program)
        check(program, order)
    except ScheduleError as error:
        raise ScheduleError(f"{path}: {error}") from None
    ranks, count, stalls = len(program.gpus), len(order.steps), order.back_pressure()
    stage = Imported(
        src=ints([address.gpu for address in order.addresses]),
        dst=ints(order.peer),
        share=floats([step.chunks for step in order.steps]) / program.n_chunks,
        after_sent=_waits([*enumerate(order.previous), *enumerate(order.awaited), *stalls], count),
        after_arrived=_waits([*enumerate(order.sender)], count),
        program=program,
    )
    protocol = program.protocol.lower()
    return Schedule(
        program.op, "msccl", ranks, program.root, (stage,), goal=None, protocol=protocol
    )


def write_msccl(schedule: Schedule, path: FilePath, runtime: str, protocol: str | None) -> Path:
    """Writes a schedule as XML. It refuses what the runtime cannot express or hold."""
    target, stage = RUNTIMES[one_of("runtime", runtime, RUNTIMES)], schedule.send_graph
    chosen = None if protocol is None else one_of("protocol", protocol, PROTOCOLS)
    if isinstance(stage, Imported):
        program = loadable(stage.program, target)
    else:
        program = compiled(schedule, target)
    program = replace(program, protocol=chosen or program.protocol)
    written = write_atomically(path, msccl_xml.written(program, target))
    if program.is_rooted:
        warnings.warn(
            f"A runtime uses this program for every {program.op}, whatever its root. "
            "Load it only in a job whose roots are all rank 0.",
            stacklevel=3,
        )
    return written


def _waits(pairs: list[tuple[int, int]], steps: int) -> Ragged:
    step, awaited = ints(pairs).reshape(-1, 2).T
    return Ragged.grouped(step[awaited != NONE], awaited[awaited != NONE], steps)
