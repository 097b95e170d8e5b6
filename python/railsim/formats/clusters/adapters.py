"""Groups the channel adapters of an InfiniBand fabric by host, and finds the GPU hosts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

from railsim.formats.clusters.host_lists import name_pattern

# An adapter has such a description until its host sets another, or while its host has no name.
_FACTORY_DESCRIPTION = re.compile(
    r"^$|^(localhost|\(none\))([. ]|$)|^MT\d{4,}\s|^(mlx\d_\d+|HCA-\d+)$|Mellanox Technologies"
    r"|^(NVIDIA|QLogic|Intel|Voltaire)\s+\S+\s+\S|\bConnectX-?\d?\s",
    re.IGNORECASE,
)
# A node name map may join the host and the device, as in `node01:mlx5_0`.
_JOINED_DEVICE = re.compile(r"(?<=\w)[-_:/](mlx\d_\d+|HCA-?\d+|ibp\d+s\d+)$", re.IGNORECASE)
_GPU_HOST = re.compile(r"gpu|dgx|hgx", re.IGNORECASE)
_SERVICE_HOST = re.compile(
    r"ufm|opensm|storage|lustre|weka|ddn|nfs|(?<![a-z])(oss|mds)(?![a-z])|mgmt|login"
    r"|head|admin",
    re.IGNORECASE,
)


class Adapter(NamedTuple):
    """One linked port of a channel adapter."""

    host: str
    """The host's name, which is empty if the adapter's description names no host."""
    device: str
    adapter_port: int
    switch: str
    port: int
    """The port of the switch that the adapter is cabled to."""
    bandwidth: float
    rate: str
    guid: str


def host_and_device(description: str) -> tuple[str, str]:
    """Splits an adapter's description. Both parts are empty for a factory description.

    rdma-ndd writes `node01 mlx5_0`, and OFED's start-up script writes `node01 HCA-1`.
    """
    if _FACTORY_DESCRIPTION.search(description.strip()):
        return "", ""
    host, *device = _JOINED_DEVICE.sub(r" \1", description.strip()).split()
    return host, " ".join(device)


def adapters_by_host(adapters: Iterable[Adapter], nics_per_host: int) -> dict[str, list[Adapter]]:
    """Groups adapters by host, in any letter case. Those with no known host are under "".

    If several hosts kept a default name such as `ubuntu`, they cannot be told apart. Their adapters
    then count as having no known host.
    """
    spelling: dict[str, str] = {}
    hosts = defaultdict(list)
    for adapter in adapters:
        hosts[spelling.setdefault(adapter.host.lower(), adapter.host)].append(adapter)
    for name in [name for name in hosts if name]:
        guids = {adapter.guid for adapter in hosts[name]}
        devices = {adapter.device for adapter in hosts[name]}
        has_repeated_device = len(devices) < len(guids)
        if has_repeated_device and (len(devices) > 1 or len(guids) >= 2 * nics_per_host):
            hosts[""] += hosts.pop(name)
    return hosts


def gpu_hosts(hosts: dict[str, list[Adapter]], nics_per_host: int) -> list[str]:
    """Tells GPU hosts from storage and management servers, by their adapters and their names.

    A GPU host has more than half of the usual number of adapters. A host with exactly half must
    also be named like the full hosts. Among hosts with few adapters, a name such as `gpu01` or
    `login1` decides.
    """
    counts = {name: len(adapters) for name, adapters in hosts.items() if name}
    if not counts:
        return []
    workers = {name for name in counts if not _SERVICE_HOST.search(name)}
    if likely := {name for name in workers if _GPU_HOST.search(name)} or workers:
        # An unlikely name excludes a host only if that host also has few adapters.
        few = min(max(counts[name] for name in likely), max(nics_per_host // 2, 2))
        counts = {name: count for name, count in counts.items() if count > few or name in likely}
    most = min(max(counts.values()), nics_per_host)
    usual_count = mode(
        sorted((count for count in counts.values() if 2 * count > most), reverse=True)
    )
    usual_count = min(usual_count, nics_per_host)
    full_host_patterns = {
        name_pattern(name) for name, count in counts.items() if count >= usual_count
    }
    return [
        name
        for name, count in counts.items()
        if 2 * count > usual_count
        or (2 * count == usual_count and name_pattern(name) in full_host_patterns)
    ]
