"""Who carries a schedule's traffic, and under which protocols.

Within a partition it is the vendor's own library, for which NCCL stands. Between partitions it is
HetCCL, Open MPI or Gloo, which differ in how much of the way leads through the hosts. Under
`torch.distributed`, Gloo carries the traffic within a partition too.
"""

from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from railsim._base.checks import is_list, one_of, shown
from railsim._base.choices import HetcclMechanism
from railsim._base.columns import Ints
from railsim._base.errors import InputError
from railsim.collectives.deepep import KERNELS, deepep_of
from railsim.collectives.messages import NO_MESSAGES, Messages, messages_of
from railsim.collectives.nccl import PAIR_BY_PAIR, nccl_protocols
from railsim.fabric import Cluster
from railsim.fabric.graph import HostLink
from railsim.hardware import Domain, hosts
from railsim.schedules import Schedule
from railsim.schedules.protocol import Protocol
from railsim.schedules.stages import NO_COPIES, Copies, LibraryCall, Traffic
from railsim.schedules.traffic import Pattern

MECHANISMS: tuple[HetcclMechanism, ...] = get_args(HetcclMechanism)
_STAGED = HostLink.PCIE | HostLink.COPY


@dataclass(frozen=True)
class Backend:
    """A way to carry data between vendors: HetCCL, less the mechanisms that it lacks."""

    name: str
    lacks: frozenset[str] = frozenset()
    is_gloo: bool = False
    """Whether it sends over TCP, sums in a plain loop, and copies whole tensors to the host."""
    carries_all: bool = False
    """Whether it runs whole collectives, and leaves nothing to the vendors' libraries."""

    def without(self, mechanisms: frozenset[str]) -> "Backend":
        return replace(self, lacks=self.lacks | mechanisms)

    def has(self, mechanism: str) -> bool:
        return mechanism not in self.lacks

    def host_path(self, reduces: bool = False) -> HostLink:
        """The host links that data passes. With no border communicator, a CPU does the adding."""
        path = HostLink.NONE if self.has("device_to_device") else _STAGED
        if reduces and not self.has("border_communicator"):
            path |= _STAGED | (HostLink.GLOO_SUM if self.is_gloo else HostLink.CPU)
        return path | HostLink.TCP if self.is_gloo else path

    def runs(self, op: str) -> str:
        """PyTorch makes Gloo's reduce-scatter from a whole all-reduce, and drops the rest."""
        return "all_reduce" if self.is_gloo and op == "reduce_scatter" else op

    def carrying(self, pattern: Pattern, copies: Copies, reduces: bool = False) -> Traffic:
        """A pattern on this backend's way through the hosts and over the border.

        Only Gloo waits for its `copies`. The other backends copy piece by piece, as they send.
        """
        path, one_nic = self.host_path(reduces), not self.has("spreading")
        routed = replace(
            pattern, through_host=path, always_through_host=self.carries_all, one_border_nic=one_nic
        )
        return Traffic(routed, self.name, copies=copies)

    def protocol(self, cluster: Cluster, copies: Copies = NO_COPIES) -> Protocol:
        """Its overheads. Links carry as much payload as under the least efficient library."""
        if not cluster.has_overheads:
            return Protocol()
        libraries = [partition.domain.library for partition in cluster.partitions]
        pcie = min(hosts.pcie_rate(partition.domain.gpu) for partition in cluster.partitions)
        copying = copies.over_pcie / pcie + copies.on_the_host / hosts.figure("gloo_unpack")
        return Protocol(
            name=self.name,
            step_across=hosts.figure("tcp_latency" if self.is_gloo else "control_latency"),
            efficiency_inside=min(library.efficiency_inside for library in libraries),
            efficiency_across=min(library.efficiency_across for library in libraries),
            copying=copying if self.is_gloo else 0.0,
        )


_ON_THE_HOST = frozenset(MECHANISMS) - {"spreading"}
BACKENDS = {
    "hetccl": Backend("hetccl"),
    "openmpi": Backend("openmpi", _ON_THE_HOST),
    "gloo": Backend("gloo", _ON_THE_HOST, is_gloo=True),
    "torch_gloo": Backend("torch_gloo", _ON_THE_HOST, is_gloo=True, carries_all=True),
}


BORDER_BACKENDS = tuple(name for name, backend in BACKENDS.items() if not backend.carries_all)
"""Those that carry only what crosses between partitions."""


def copies_of(op: str, ranks: int) -> Copies:
    """Gloo copies a rank's whole input to the host and its output back, and unpacks a gather."""
    return Copies(1 + 1 / ranks, on_the_host=1.0) if op == "all_gather" else Copies(2.0)


def library_protocols(
    cluster: Cluster, call: LibraryCall, messages: Messages = NO_MESSAGES
) -> list[Protocol]:
    """The protocols that a partition's library may choose from for this call."""
    if not cluster.has_overheads:
        return [Protocol()]
    domain = cluster.partitions[call.partition].domain
    return protocols_on(domain, call.op, call.algorithm, call.n_ranks, call.n_domains, messages)


def protocols_on(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any, messages: Messages
) -> list[Protocol]:
    """NCCL's protocols, unless the algorithm has kernels of its own."""
    if algorithm in KERNELS:
        return [deepep_of(algorithm).protocol(algorithm, domain, n_domains)]
    protocols = nccl_protocols(domain, op, algorithm, n_ranks, n_domains)
    return [messages.added_to(one, domain.library) for one in protocols]


def send_protocols(cluster: Cluster, op: str, gpus: Ints) -> list[Protocol]:
    """The protocols for a schedule that lists its sends.

    Across vendors there is one, with the worst figures of their libraries and of HetCCL.
    """
    calls = [LibraryCall(number, op, "sends", len(gpus)) for number in cluster.partitions_of(gpus)]
    if len(calls) == 1:
        return library_protocols(cluster, calls[0])
    each = [BACKENDS["hetccl"].protocol(cluster)]
    each += [library_protocols(cluster, call)[0] for call in calls]
    return [
        each[0]._replace(
            launch=max(one.launch for one in each),
            step_inside=max(one.step_inside for one in each),
            step_across=max(one.step_across for one in each),
        )
    ]


def protocol_choices(cluster: Cluster, schedule: Schedule, gpus: Ints) -> list[list[Protocol]]:
    """For each protocol that the libraries may choose, that of each of the schedule's patterns."""
    partition = int(cluster.fabric.partition_of[gpus[0]])
    n_domains = int(np.count_nonzero(np.bincount(cluster.fabric.domain_of[gpus])))
    whole = LibraryCall(partition, schedule.op, schedule.algorithm, schedule.n_ranks, n_domains)

    def open_to(traffic: Traffic) -> list[Protocol]:
        if isinstance(traffic.carrier, str):
            return [BACKENDS[traffic.carrier].protocol(cluster, traffic.copies)]
        if schedule.send_graph is None:
            call = traffic.carrier or whole
            if cluster.has_overheads and call.algorithm in PAIR_BY_PAIR:
                return library_protocols(cluster, call, messages_of(traffic.pattern, cluster, gpus))
            return library_protocols(cluster, call)
        protocols = send_protocols(cluster, schedule.op, gpus)
        # An ideal cluster and a border between vendors have none of NCCL's protocols.
        protocols = [one for one in protocols if one.name == schedule.protocol] or protocols
        return protocols if traffic.launches else [one._replace(launch=0.0) for one in protocols]

    options = [open_to(traffic) for traffic in schedule.traffic]
    return [
        [own[min(choice, len(own) - 1)] for own in options]
        for choice in range(max(map(len, options)))
    ]


def check_mechanisms(without: object) -> frozenset[str]:
    names = [without] if isinstance(without, str) else without
    if not is_list(names):
        raise InputError(f"{shown('without', without)} is not a list. Use {', '.join(MECHANISMS)}.")
    return frozenset(one_of("without", name, MECHANISMS) for name in names)
