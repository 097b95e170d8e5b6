"""Finds the settings in a job's log or environment that slow its communication or its kernels."""

import re
from collections.abc import Iterable

from railsim._base.notes import ProblemNote
from railsim.formats.nccl_tests.statements import LogStatements, quote_line

_OVER_TCP = "Traffic between hosts went over TCP, and not over RDMA"
_CAUSE_BY_DISABLED_TRANSPORT = {
    "rdma": _OVER_TCP,
    "gpudirect": "Traffic between hosts went through host memory, without GPUDirect",
    "nvlink": "Traffic inside a host did not use NVLink",
    "nvlink between hosts": "NVLink did not join the hosts of a rack",
}
_LAUNCH_BLOCKING = re.compile(r"\b(?:CUDA|HIP)_LAUNCH_BLOCKING=1\b")
_LONG_LINE = 160


def slowdown_causes(
    numbered_lines: Iterable[tuple[int, str]], environment: Iterable[str]
) -> tuple[str, ...]:
    """Returns a sentence for each cause of slowness, with a quote of the first line that shows it.

    Args:
        numbered_lines: The lines of the job's output, each after its line number.
        environment: The variables of the launch, each as `NAME=value`.
    """
    nccl = LogStatements()
    quote_by_cause: dict[str, str] = {}
    for number, line in [*((None, setting) for setting in environment), *numbered_lines]:
        if "NCCL" in line:
            nccl.read_line(line, quote_line(_part_to_quote(line), number))
        if "_LAUNCH_BLOCKING" in line and (blocking := _LAUNCH_BLOCKING.search(line)):
            quote = quote_line(blocking.group(), number)
            quote_by_cause.setdefault("The host waited for each kernel", quote)
    for transport, quote in nccl.turned_off().items():
        quote_by_cause[_CAUSE_BY_DISABLED_TRANSPORT[transport]] = quote
    # NCCL's report of the network that it used is better evidence than the settings.
    if socket_quote := nccl.networks.get("socket"):
        quote_by_cause.setdefault(_OVER_TCP, socket_quote)
    elif nccl.networks:
        quote_by_cause.pop(_OVER_TCP, None)
    return tuple(ProblemNote(f"{cause} ({quote}).") for cause, quote in quote_by_cause.items())


def _part_to_quote(line: str) -> str:
    """Returns a short line whole, and only the parts about NCCL from a launcher's long line."""
    if len(line) < _LONG_LINE:
        return line.strip()
    return " ".join(re.findall(r"NCCL[_ ][^;,\n]{0,60}", line))
