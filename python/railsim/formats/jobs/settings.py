"""Finds the settings in a job's log or environment that slow its communication or its kernels."""

import re
from collections.abc import Iterable

from railsim.formats.nccl_tests.statements import Statements, quoted

_OVER_TCP = "Traffic between hosts went over TCP, and not over RDMA"
_WITHOUT = {
    "rdma": _OVER_TCP,
    "gpudirect": "Traffic between hosts went through host memory, without GPUDirect",
    "nvlink": "Traffic inside a host did not use NVLink",
    "nvlink between hosts": "NVLink did not join the hosts of a rack",
}
_BLOCKING = re.compile(r"\b(?:CUDA|HIP)_LAUNCH_BLOCKING=1\b")


def slowing_causes(lines: Iterable[tuple[int, str]], environment: Iterable[str]) -> tuple[str, ...]:
    """A sentence for each cause, with the first line that states it."""
    stated = Statements()
    found: dict[str, str] = {}
    for number, line in [*((None, setting) for setting in environment), *lines]:
        if "NCCL" in line:
            stated.note(line, quoted(_from_its_setting(line), number))
        if "_LAUNCH_BLOCKING" in line and (blocking := _BLOCKING.search(line)):
            found.setdefault("The host waited for each kernel", quoted(blocking[0], number))
    found |= {_WITHOUT[name]: quote for name, quote in stated.turned_off().items()}
    # What NCCL says that it did outranks what it was told to do.
    if sockets := stated.networks.get("socket"):
        found.setdefault(_OVER_TCP, sockets)
    elif stated.networks:
        found.pop(_OVER_TCP, None)
    return tuple(f"{cause} ({quote})." for cause, quote in found.items())


def _from_its_setting(line: str) -> str:
    """A launcher's line may be too long to quote whole, so this keeps what it says of NCCL."""
    return line.strip() if len(line) < 160 else " ".join(re.findall(r"NCCL[_ ][^;,\n]{0,60}", line))
