"""Tells from a GPU kernel's name whether it communicates, and for which library."""

import re
from functools import lru_cache
from typing import NamedTuple

from railsim.llm.volumes import COMBINE, DISPATCH

NCCL, DEEPEP = "NCCL", "DeepEP"
OTHER = "custom"
"""In place of a library that has no pattern here."""
NOTIFY = "notify"

# All patterns are matched against a function's name and namespaces, in lower case.
_NCCL = re.compile(r"nccl|rccl|msccl")
_LIBRARIES = {
    "HybridEP": r"hybrid_ep::|^ag_nvl_kernel",
    DEEPEP: r"deep_ep::|dpsk::ep::|(^|::)(internode|internode_ll|intranode)::",
    "MoRI": r"mori::|^ep(dispatch|combine)",
    "NVSHMEM": r"nvshmem",
    "Userbuffers": r"userbuffers",
    OTHER: r"moe_comm::|moe_?a2a|(^|::|_)a2a(_|$)",
}
# These kernels of a communication library only move or count tokens inside one GPU.
_LOCAL = re.compile(r"layout|epilogue|permute|restripe|pad_tokens|::scan$|clean_|_mask_|expected")
# Inductor names a kernel of its own after the operators around it, collectives among them.
_COMPILED = re.compile(r"triton_(poi|red|per|tem|for|spl)_")
_COLLECTIVES = {
    "all_reduce": r"all_?reduce|cross_device_reduce|quickreduce",
    "reduce_scatter": r"reduce_?scatter",
    "all_gather": r"all_?gather|^ag_nvl",
    "all_to_all": r"all_?to_?all|all2all",
}
_PHASES = {NOTIFY: r"notify|barrier|_sync", DISPATCH: DISPATCH, COMBINE: COMBINE}
_MANGLED = re.compile(r"_ZN?L?(?=\d)")
_LENGTH = re.compile(r"L?(\d{1,4})")


class Communication(NamedTuple):
    """What a kernel's name says that it does."""

    library: str
    action: str = ""
    """A collective, or a phase of an exchange of tokens. It is empty if the name has neither."""

    def __str__(self) -> str:
        return f"{self.library} {self.action}".strip()


@lru_cache(maxsize=4096)
def communication_of(kernel: str) -> Communication | None:
    """None for a kernel that computes."""
    if kernel.startswith("Memcpy PtoP"):
        return Communication("GPU-to-GPU", "copy")
    function = _function_of(kernel).lower()
    if _NCCL.match(function):
        # One kernel of NCCL's may run any collective, whichever it is named after.
        return Communication(NCCL)
    library, collective = _first(_LIBRARIES, function), _first(_COLLECTIVES, function)
    if not (library or collective) or _COMPILED.match(function) or _LOCAL.search(function):
        return None
    if not library:
        return Communication(OTHER, collective)
    return Communication(library, collective or _first(_PHASES, function))


def _first(patterns: dict[str, str], function: str) -> str:
    return next((name for name, one in patterns.items() if re.search(one, function)), "")


def _function_of(kernel: str) -> str:
    """The name without its arguments, whose types may be a communication library's."""
    if mangled := _MANGLED.match(kernel):
        # Each part of a mangled name follows its length, as in _ZN7deep_ep9internode8dispatchI...
        parts, at = [], mangled.end()
        while length := _LENGTH.match(kernel, at):
            at = length.end() + int(length[1])
            parts.append(kernel[length.end() : at])
        return "::".join(parts)
    plain = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"[<(]", plain, maxsplit=1)[0]
