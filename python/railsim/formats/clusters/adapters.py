"""The channel adapters of an InfiniBand fabric, and which of them are in GPU hosts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

from railsim.formats.clusters.host_lists import name_pattern

# What an adapter calls itself until its host has set a description, or has a name to put in it.
_FACTORY_DESCRIPTION = re.compile(
    r"^$|^(localhost|\(none\))([. ]|$)|^MT\d{4,}\s|^(mlx\d_\d+|HCA-\d+)$|Mellanox Technologies"
    r"|^(NVIDIA|QLogic|Intel|Voltaire)\s+\S+\s+\S|\bConnectX-?\d?\s",
    re.IGNORECASE,
)
# A node name map may join the two names, as in `node01:mlx5_0`.
_JOINED_DEVICE = re.compile(r"(?<=\w)[-_:/](mlx\d_\d+|HCA-?\d+|ibp\d+s\d+)$", re.IGNORECASE)
_GPU_HOST = re.compile(r"gpu|dgx|hgx", re.IGNORECASE)
_SERVICE = re.compile(
    r"ufm|opensm|storage|lustre|weka|ddn|nfs|(?<![a-z])(oss|mds)(?![a-z])|mgmt|login"
    r"|head|admin",
    re.IGNORECASE,
)


class Adapter(NamedTuple):
    """One linked port of a channel adapter."""

    host: str
    """Empty if its description names no host."""
    device: str
    own_port: int
    switch: str
    port: int
    """Of the switch."""
    bandwidth: float
    rate: str
    guid: str


def host_and_device(description: str) -> tuple[str, str]:
    """rdma-ndd writes `node01 mlx5_0`, and OFED's start-up script `node01 HCA-1`."""
    if _FACTORY_DESCRIPTION.search(description.strip()):
        return "", ""
    host, *device = _JOINED_DEVICE.sub(r" \1", description.strip()).split()
    return host, " ".join(device)


def by_host(adapters: Iterable[Adapter], nics_per_host: int) -> dict[str, list[Adapter]]:
    """The adapters of each host. Those of no known host are under the empty name.

    Hosts that all kept a name such as `ubuntu` cannot be told apart, so that name counts as none.
    """
    spelling: dict[str, str] = {}
    hosts = defaultdict(list)
    for adapter in adapters:
        hosts[spelling.setdefault(adapter.host.lower(), adapter.host)].append(adapter)
    for name in [name for name in hosts if name]:
        guids = {one.guid for one in hosts[name]}
        devices = {one.device for one in hosts[name]}
        is_repeated = len(devices) < len(guids)
        if is_repeated and (len(devices) > 1 or len(guids) >= 2 * nics_per_host):
            hosts[""] += hosts.pop(name)
    return hosts


def gpu_hosts(hosts: dict[str, list[Adapter]], nics_per_host: int) -> list[str]:
    """Tells GPU hosts from storage and management servers, by their adapters and their names.

    A GPU host has over half of the usual number of adapters. With just half, it must also be named
    like the others. Among hosts with few adapters, a name such as `gpu01` or `login1` decides.
    """
    counts = {name: len(adapters) for name, adapters in hosts.items() if name}
    if not counts:
        return []
    workers = {name for name in counts if not _SERVICE.search(name)}
    if likely := {name for name in workers if _GPU_HOST.search(name)} or workers:
        # A name counts only against a host that has few adapters.
        few = min(max(counts[name] for name in likely), max(nics_per_host // 2, 2))
        counts = {name: n for name, n in counts.items() if n > few or name in likely}
    most = min(max(counts.values()), nics_per_host)
    usual = mode(sorted((n for n in counts.values() if 2 * n > most), reverse=True))
    usual = min(usual, nics_per_host)
    patterns = {name_pattern(name) for name, n in counts.items() if n >= usual}
    return [
        name
        for name, n in counts.items()
        if 2 * n > usual or (2 * n == usual and name_pattern(name) in patterns)
    ]
