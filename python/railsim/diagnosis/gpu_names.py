"""Chooses the hardware to judge a run on, from the GPU that its log names and the user's input."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from railsim import hardware
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.formats.nccl_tests.statements import LoggedDevice
from railsim.hardware import Domain
from railsim.hardware.catalogue import domain_names

# The first pattern that occurs in a GPU's name gives its catalogue entries, the likeliest first.
_ENTRIES_BY_PATTERN = {
    r"A(100|800)X?\b.*PCIE": ("a100-pcie", "a100-pcie-bridged"),
    r"H(100|200|800)\b.*(PCIE|NVL)": ("h100-pcie", "h100-pcie-bridged"),
    r"A100\b.*40GB": ("dgx-a100-40gb",),
    r"A100": ("dgx-a100",),
    r"A800": ("a800",),
    r"H100": ("dgx-h100",),
    r"H200": ("dgx-h200",),
    r"H800": ("h800",),
    r"H20": ("h20",),
    r"GH200": ("dgx-gh200",),
    r"GB200": ("gb200-nvl72",),
    r"GB300": ("gb300-nvl72",),
    r"VR200": ("vr200-nvl72",),
    r"B200": ("dgx-b200",),
    r"B300": ("dgx-b300",),
    r"L20": ("l20-pcie",),
    r"MI300X": ("mi300x",),
    r"MI325X": ("mi325x",),
    r"MI355X": ("mi355x",),
    r"MI455X": ("mi455x-helios",),
    # Like the L20, these GPUs have PCIe 4 x16 and no other link, so their collectives are the same.
    r"L4|L40S?|A10G?|RTX 4090( ?D)?|RTX 6000 ADA": ("l20-pcie",),
}
# Each of these GPUs differs from the other only in its memory.
_GPU_WITH_SAME_LINKS = {"a100-40gb": "a100", "h200": "h100"}


@lru_cache
def domain_names_for_gpu(gpu_name: str) -> tuple[str, ...]:
    """Returns the catalogue entries that a GPU may be in, the likeliest first.

    Example:
        >>> domain_names_for_gpu("NVIDIA A100 80GB PCIe")
        ('a100-pcie', 'a100-pcie-bridged')
        >>> domain_names_for_gpu("Tesla V100-SXM2")
        ()
    """
    words = gpu_name.upper().replace("_", " ")
    for pattern, entries in _ENTRIES_BY_PATTERN.items():
        if re.search(rf"\b({pattern})\b", words):
            return entries
    return ()


class HardwareMatch(NamedTuple):
    """The hardware that a run may have been on."""

    options: tuple[Domain | Cluster, ...]
    """The likeliest comes first."""
    mismatch: str = ""
    """Says how the log contradicts the user's hardware, if it does."""
    logged_gpu: str = ""
    """The log's name for the GPU, if a note should say which domain stands for that GPU."""


@dataclass(frozen=True)
class StatedHardware:
    """The hardware that the user says the runs were on."""

    domain_or_cluster: Domain | Cluster | None
    """None if the user leaves it to the logs."""
    changes: Mapping[str, object] = field(default_factory=dict)
    """New values for fields of the domain, whether the user or the log names that domain."""

    def match_devices(self, devices: list[LoggedDevice]) -> HardwareMatch:
        """Reconciles this hardware with the GPUs that a log lists.

        If the two disagree, the log's GPU replaces the user's domain. A cluster is always kept.
        """
        device = next((device for device in devices if device.gpu), None)
        entries = domain_names_for_gpu(device.gpu) if device else ()
        from_log = tuple(self._with_changes(entry) for entry in entries)
        from_user = self.domain_or_cluster
        if from_user is None:
            if not device or not from_log:
                raise _unknown_hardware_error(device)
            return HardwareMatch(from_log, logged_gpu=device.gpu)
        if not isinstance(from_user, Cluster):
            from_user = self._with_changes(from_user)
        domain = domain_of(from_user)
        if not device or _gpu_family(domain) in map(_gpu_family, from_log):
            return HardwareMatch((from_user,))
        if from_log and _has_catalogue_links(from_user):
            mismatch = (
                f"the log lists {device.gpu} ({device.quote}), but {domain.name} has another GPU."
            )
            options = (from_user,) if isinstance(from_user, Cluster) else from_log
            return HardwareMatch(options, mismatch=mismatch)
        return HardwareMatch((from_user,), logged_gpu=device.gpu)

    def _with_changes(self, domain: str | Domain) -> Domain:
        return hardware.domain(domain, **self.changes)


def domain_of(domain_or_cluster: Domain | Cluster) -> Domain:
    if isinstance(domain_or_cluster, Cluster):
        return domain_or_cluster.domain
    return domain_or_cluster


def _gpu_family(domain: Domain) -> str:
    """Returns one name for all the GPUs that differ only in their memory."""
    return _GPU_WITH_SAME_LINKS.get(domain.gpu.name, domain.gpu.name)


def _has_catalogue_links(domain_or_cluster: Domain | Cluster) -> bool:
    """Whether the links inside a domain are as in the catalogue.

    If the user has described other links, the GPU's name in the log does not matter.
    """
    if isinstance(domain_or_cluster, Cluster) and domain_or_cluster.as_written:
        return False
    domain = domain_of(domain_or_cluster)
    if domain.name not in domain_names():
        return False
    return domain.hb_bandwidth == hardware.domain(domain.name).hb_bandwidth


def _unknown_hardware_error(device: LoggedDevice | None) -> InputError:
    if device:
        problem = f"The catalogue has no {device.gpu} ({device.quote}). Name the nearest entry"
    else:
        problem = "The measurements name no GPU. Name the hardware that they ran on"
    return InputError(
        f"{problem}, as in rs.explain('dgx-h100', ...) (--domain dgx-h100 or --cluster FILE on "
        f"the command line). The entries are {', '.join(domain_names())}."
    )
