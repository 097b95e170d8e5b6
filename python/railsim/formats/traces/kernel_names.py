"""Tells from a GPU kernel's name whether it communicates, and for which library."""

import re
from functools import lru_cache
from typing import NamedTuple

from railsim.llm.volumes import COMBINE, DISPATCH

NCCL = "NCCL"
DEEPEP = "DeepEP"
UNKNOWN_LIBRARY = "custom"
"""The library of a communication kernel that belongs to none of the libraries named below."""
NOTIFY = "notify"

# All patterns are matched against a function's name and namespaces, in lower case.
_NCCL = re.compile(r"nccl|rccl|msccl")
_LIBRARIES = {
    "HybridEP": r"hybrid_ep::|^ag_nvl_kernel",
    DEEPEP: r"deep_ep::|dpsk::ep::|(^|::)(internode|internode_ll|intranode)::",
    "MoRI": r"mori::|^ep(dispatch|combine)",
    "NVSHMEM": r"nvshmem",
    "Userbuffers": r"userbuffers",
    UNKNOWN_LIBRARY: r"moe_comm::|moe_?a2a|(^|::|_)a2a(_|$)",
}
# These kernels of a communication library only move or count tokens inside one GPU.
_LOCAL_KERNELS = re.compile(
    r"layout|epilogue|permute|restripe|pad_tokens|::scan$|clean_|_mask_|expected"
)
# Inductor names its compute kernels after the operators around them, which may be collectives.
_INDUCTOR_KERNELS = re.compile(r"triton_(poi|red|per|tem|for|spl)_")
_COLLECTIVES = {
    "all_reduce": r"all_?reduce|cross_device_reduce|quickreduce",
    "reduce_scatter": r"reduce_?scatter",
    "all_gather": r"all_?gather|^ag_nvl",
    "all_to_all": r"all_?to_?all|all2all",
}
_PHASES = {NOTIFY: r"notify|barrier|_sync", DISPATCH: DISPATCH, COMBINE: COMBINE}
_MANGLED = re.compile(r"_ZN?L?(?=\d)")
_LENGTH_PREFIX = re.compile(r"L?(?P<length>\d{1,4})")


class CommunicationKernel(NamedTuple):
    """The library that a communication kernel belongs to, and what its name says that it does."""

    library: str
    action: str = ""
    """A collective or a phase of a token exchange. It is empty if the name mentions neither."""

    def __str__(self) -> str:
        return f"{self.library} {self.action}".strip()


@lru_cache(maxsize=4096)
def communication_of(kernel: str) -> CommunicationKernel | None:
    """Classifies a kernel by its name. Returns None for a kernel that only computes.

    Example:
        >>> communication_of("void deep_ep::internode::dispatch<8>(int4*)")
        CommunicationKernel(library='DeepEP', action='dispatch')
        >>> communication_of("ampere_sgemm_128x64_nn") is None
        True
    """
    if kernel.startswith("Memcpy PtoP"):
        return CommunicationKernel("GPU-to-GPU", "copy")
    function = _function_name(kernel).lower()
    if _NCCL.match(function):
        # An NCCL kernel may run any collective, whatever its name says.
        return CommunicationKernel(NCCL)
    library = _first_match(_LIBRARIES, function)
    collective = _first_match(_COLLECTIVES, function)
    if (
        not (library or collective)
        or _INDUCTOR_KERNELS.match(function)
        or _LOCAL_KERNELS.search(function)
    ):
        return None
    if not library:
        return CommunicationKernel(UNKNOWN_LIBRARY, collective)
    return CommunicationKernel(library, collective or _first_match(_PHASES, function))


def _first_match(patterns: dict[str, str], function: str) -> str:
    return next((name for name, pattern in patterns.items() if re.search(pattern, function)), "")


def _function_name(kernel: str) -> str:
    """Strips a kernel's arguments, since their types may mention a communication library."""
    if mangled := _MANGLED.match(kernel):
        # Each part of a mangled name follows its length, as in _ZN7deep_ep9internode8dispatchI...
        parts = []
        position = mangled.end()
        while prefix := _LENGTH_PREFIX.match(kernel, position):
            position = prefix.end() + int(prefix["length"])
            parts.append(kernel[prefix.end() : position])
        return "::".join(parts)
    signature = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"[<(]", signature, maxsplit=1)[0]
