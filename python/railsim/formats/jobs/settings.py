"""Finds the settings in a job's log or environment that slow its communication or its kernels."""

import re
from collections.abc import Iterable

from railsim.formats.nccl_tests.statements import Statements, quoted

_OVER_TCP = "Traffic between hosts went over TCP, and not over RDMA"
_SLOWING: dict[str, dict[str, tuple[str, ...]]] = {
    _OVER_TCP: {"NCCL_IB_DISABLE": ("1",), "NCCL_NET": ("socket",)},
    "Traffic between hosts went through host memory, without GPUDirect": {
        "NCCL_NET_GDR_LEVEL": ("0", "loc"),
        "NCCL_IB_CUDA_SUPPORT": ("0",),
    },
    "Traffic inside a host did not use NVLink": {
        "NCCL_P2P_DISABLE": ("1",),
        "NCCL_P2P_LEVEL": ("0", "loc"),
    },
    "NVLink did not join the hosts of a rack": {"NCCL_MNNVL_ENABLE": ("0",)},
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
    for cause, switches in _SLOWING.items():
        for name, values in switches.items():
            if (setting := stated.settings.get(name)) and setting.value.lower() in values:
                found.setdefault(cause, setting.quote)
    # What NCCL says that it did outranks what it was told to do.
    if sockets := stated.networks.get("socket"):
        found.setdefault(_OVER_TCP, sockets)
    elif stated.networks:
        found.pop(_OVER_TCP, None)
    return tuple(f"{cause} ({quote})." for cause, quote in found.items())


def _from_its_setting(line: str) -> str:
    """A launcher's line may be too long to quote whole, so this keeps what it says of NCCL."""
    return line.strip() if len(line) < 160 else " ".join(re.findall(r"NCCL[_ ][^;,\n]{0,60}", line))
