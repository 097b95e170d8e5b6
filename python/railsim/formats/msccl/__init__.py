"""Reads and writes schedules as XML programs for the MSCCL runtimes."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from railsim._base.checks import one_of
from railsim._base.choices import MscclProtocol, MscclRuntime
from railsim._base.columns import Ragged, floats, ints
from railsim._base.errors import InputError, ScheduleError
from railsim._base.files import FilePath, errors_located_at, read_text, write_atomically
from railsim._base.units import format_size
from railsim.formats.msccl.check import check_program
from railsim.formats.msccl.compiler import compile_schedule
from railsim.formats.msccl.order import NO_STEP, StepOrder
from railsim.formats.msccl.program import PROTOCOLS, MscclProgram
from railsim.formats.msccl.runtimes import RUNTIMES, fit_to_runtime
from railsim.formats.msccl.xml_files import parse_program, program_as_xml
from railsim.schedules import Schedule
from railsim.schedules.send_graph import SendGraph
from railsim.schedules.sends import Sends


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportedProgram(SendGraph):
    """A send graph with a node for each step of a program. Work within a GPU takes no time."""

    program: MscclProgram

    def check(self) -> None:
        """Runs the program on symbols, and raises a `ScheduleError` that names any faulty step."""
        check_program(self.program, StepOrder(self.program))

    def to_sends(self) -> Sends:
        raise InputError(
            "An imported MSCCL program cannot be listed as sends of data regions. To check it, use "
            "verify()."
        )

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
    """Reads an MSCCL program from its XML, and checks that it is correct.

    The program may do an all-gather, a reduce-scatter, an all-reduce, an all-to-all, a broadcast or
    a reduce. Its steps may be of the types `s`, `r`, `rcs`, `rrs`, `rrc`, `rrcs`, `cpy`, `re` and
    `nop`. The root is the attribute `root` of `<algo>`, or rank 0. A `<copy>` element moves
    nothing, as in the runtimes.

    `play` times the program under the protocol in its `proto`, at any size, whatever its `minBytes`
    and `maxBytes` say. Each step moves its chunks whole, and work inside a GPU takes no time. A
    send does not wait for its receiver. But a receive that waits for another receive holds its
    sender back, as a full buffer would.

    Args:
        path: The XML file. It may have up to 8,192 GPUs and 20 million chunks.

    Returns:
        The program as a schedule, which `play` can time on any cluster.

    Raises:
        InputError: If the file is not an MSCCL program, or passes a limit.
        ScheduleError: If the program deadlocks, two steps race for a chunk, or data goes missing
            or is added twice. The error names the step.

    Example:
        In a ring all-gather of 8 GB on eight GPUs, each GPU sends 7 GB over NVLink at 450 GB/s.

        >>> cluster = rs.rail_only("dgx-h100", gpus=8).ideal()
        >>> ring = rs.collective(cluster, "all_gather", "8GB", algorithm="ring").schedule
        >>> program = rs.read_msccl(ring.to_msccl("ring.xml"))
        >>> program.op, program.n_ranks
        ('all_gather', 8)
        >>> round(rs.play(cluster, program, "8GB").time, 4)
        0.0156
    """
    text = read_text(path)
    with errors_located_at(path):
        program = parse_program(text)
    try:
        order = StepOrder(program)
        check_program(program, order)
    except ScheduleError as error:
        raise ScheduleError(f"{path}: {error}") from None
    n_steps = len(order.steps)
    after_sent = [*enumerate(order.previous), *enumerate(order.awaited), *order.back_pressure()]
    stage = ImportedProgram(
        src=ints([address.gpu for address in order.addresses]),
        dst=ints(order.peer),
        share=floats([step.chunks for step in order.steps]) / program.n_chunks,
        after_sent=_waits_by_step(after_sent, n_steps),
        after_arrived=_waits_by_step([*enumerate(order.sender)], n_steps),
        program=program,
    )
    protocol = program.protocol.lower()
    return Schedule(
        program.op, "msccl", len(program.gpus), program.root, (stage,), goal=None, protocol=protocol
    )


def write_msccl(
    schedule: Schedule, path: FilePath, runtime: MscclRuntime, protocol: MscclProtocol | None
) -> Path:
    """Writes a schedule as XML, and refuses one that the runtime cannot express or hold."""
    limits = RUNTIMES[one_of("runtime", runtime, get_args(MscclRuntime))]
    if protocol is not None:
        protocol = one_of("protocol", protocol, PROTOCOLS)
    graph = schedule.send_graph
    if isinstance(graph, ImportedProgram):
        program = fit_to_runtime(graph.program, limits)
    else:
        program = compile_schedule(schedule, limits)
    program = replace(program, protocol=protocol or program.protocol)
    written = write_atomically(path, program_as_xml(program, limits))
    if program.is_rooted:
        warnings.warn(
            f"A runtime uses this program for every {program.op}, whatever its root. "
            "Load it only in a job whose roots are all rank 0.",
            stacklevel=3,
        )
    return written


def _waits_by_step(pairs: list[tuple[int, int]], steps: int) -> Ragged:
    """Groups pairs of a step and the step that it waits for, and drops those with `NO_STEP`."""
    step, awaited = ints(pairs).reshape(-1, 2).T
    return Ragged.grouped(step[awaited != NO_STEP], awaited[awaited != NO_STEP], steps)
