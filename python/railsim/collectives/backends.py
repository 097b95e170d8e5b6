"""Says which library carries a schedule's traffic, and under which protocols.

Within a partition, the vendor's library carries the traffic, and railsim models it as NCCL. Between
partitions, a backend does: HetCCL, Open MPI or Gloo. These differ in how much of the path leads
through the hosts. Under `torch.distributed`, Gloo carries the traffic within a partition too.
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
_THROUGH_HOST_MEMORY = HostLink.PCIE | HostLink.COPY


@dataclass(frozen=True)
class Backend:
    """A library that carries data between vendors, described by how it differs from HetCCL."""

    name: str
    lacks: frozenset[HetcclMechanism] = frozenset()
    """The mechanisms of HetCCL that the backend does not have."""
    is_gloo: bool = False
    """Whether it sends over TCP, sums in a plain loop, and copies whole tensors to the host."""
    carries_all: bool = False
    """Whether it runs whole collectives, and leaves nothing to the vendors' libraries."""

    def without(self, mechanisms: frozenset[HetcclMechanism]) -> "Backend":
        return replace(self, lacks=self.lacks | mechanisms)

    def has(self, mechanism: HetcclMechanism) -> bool:
        return mechanism not in self.lacks

    def host_path(self, reduces: bool = False) -> HostLink:
        """Returns the host links that data passes. With no border communicator, a CPU reduces."""
        path = HostLink.NONE if self.has("device_to_device") else _THROUGH_HOST_MEMORY
        if reduces and not self.has("border_communicator"):
            path |= _THROUGH_HOST_MEMORY | (HostLink.GLOO_SUM if self.is_gloo else HostLink.CPU)
        if self.is_gloo:
            path |= HostLink.TCP
        return path

    def actual_operation(self, op: str) -> str:
        """Returns the operation that the backend really runs when it is asked for `op`.

        PyTorch makes Gloo's reduce-scatter from a whole all-reduce, and drops the other shards.
        """
        return "all_reduce" if self.is_gloo and op == "reduce_scatter" else op

    def carrying(self, pattern: Pattern, copies: Copies, reduces: bool = False) -> Traffic:
        """Returns the pattern as traffic that takes this backend's path through hosts and border.

        Only Gloo waits for the `copies`. The other backends copy piece by piece while they send.
        """
        routed = replace(
            pattern,
            host_link_kinds=self.host_path(reduces),
            always_through_host=self.carries_all,
            one_border_nic=not self.has("spreading"),
        )
        return Traffic(routed, self.name, copies=copies)

    def protocol(self, cluster: Cluster, copies: Copies = NO_COPIES) -> Protocol:
        """Returns the backend's overheads. Links get the lowest efficiency of any vendor."""
        if not cluster.has_overheads:
            return Protocol()
        libraries = [partition.domain.library for partition in cluster.partitions]
        pcie = min(hosts.pcie_rate(partition.domain.gpu) for partition in cluster.partitions)
        copying = copies.over_pcie / pcie + copies.on_the_host / hosts.transport_constant(
            "gloo_unpack"
        )
        return Protocol(
            name=self.name,
            step_across=hosts.transport_constant(
                "tcp_latency" if self.is_gloo else "control_latency"
            ),
            efficiency_inside=min(library.efficiency_inside for library in libraries),
            efficiency_across=min(library.efficiency_across for library in libraries),
            copying=copying if self.is_gloo else 0.0,
        )


_ALL_EXCEPT_SPREADING = frozenset(MECHANISMS) - {"spreading"}
BACKENDS = {
    "hetccl": Backend("hetccl"),
    "openmpi": Backend("openmpi", lacks=_ALL_EXCEPT_SPREADING),
    "gloo": Backend("gloo", lacks=_ALL_EXCEPT_SPREADING, is_gloo=True),
    "torch_gloo": Backend(
        "torch_gloo", lacks=_ALL_EXCEPT_SPREADING, is_gloo=True, carries_all=True
    ),
}

BORDER_BACKENDS = tuple(name for name, backend in BACKENDS.items() if not backend.carries_all)
"""The backends that carry only the traffic between partitions."""


def gloo_copies(op: str, ranks: int) -> Copies:
    """Returns what Gloo copies: a rank's whole input to the host, and its whole output back.

    After an all-gather, Gloo also unpacks the output on the host.
    """
    if op == "all_gather":
        return Copies(over_pcie=1 + 1 / ranks, on_the_host=1.0)
    return Copies(over_pcie=2.0)


def library_protocols(
    cluster: Cluster, call: LibraryCall, messages: Messages = NO_MESSAGES
) -> list[Protocol]:
    """Returns the protocols that a partition's library may choose from for this call."""
    if not cluster.has_overheads:
        return [Protocol()]
    domain = cluster.partitions[call.partition].domain
    return protocols_on(domain, call.op, call.algorithm, call.n_ranks, call.n_domains, messages)


def protocols_on(
    domain: Domain, op: str, algorithm: str, n_ranks: Any, n_domains: Any, messages: Messages
) -> list[Protocol]:
    """Returns NCCL's protocols on this hardware, or the one protocol of a DeepEP kernel.

    The counts may be numpy columns.
    """
    if algorithm in KERNELS:
        return [deepep_of(algorithm).protocol(algorithm, domain, n_domains)]
    protocols = nccl_protocols(domain, op, algorithm, n_ranks, n_domains)
    return [messages.added_to(protocol, domain.library) for protocol in protocols]


def send_protocols(cluster: Cluster, op: str, gpus: Ints) -> list[Protocol]:
    """Returns the protocols for a schedule that lists its sends.

    Across vendors there is only one, with the worst figures of their libraries and of HetCCL.
    """
    calls = [LibraryCall(number, op, "sends", len(gpus)) for number in cluster.partitions_of(gpus)]
    if len(calls) == 1:
        return library_protocols(cluster, calls[0])
    hetccl = BACKENDS["hetccl"].protocol(cluster)
    protocols = [hetccl, *(library_protocols(cluster, call)[0] for call in calls)]
    worst = hetccl._replace(
        launch=max(protocol.launch for protocol in protocols),
        step_inside=max(protocol.step_inside for protocol in protocols),
        step_across=max(protocol.step_across for protocol in protocols),
    )
    return [worst]


def protocol_choices(cluster: Cluster, schedule: Schedule, gpus: Ints) -> list[list[Protocol]]:
    """Lists the ways to play a schedule. Each has a protocol for each of `schedule.traffic`.

    In choice i, all traffic takes its i-th protocol, or its last protocol if it has fewer.
    """
    partition = int(cluster.fabric.partition_of[gpus[0]])
    n_domains = int(np.count_nonzero(np.bincount(cluster.fabric.domain_of[gpus])))
    whole_call = LibraryCall(
        partition, schedule.op, schedule.algorithm, schedule.n_ranks, n_domains
    )

    def protocols_for(traffic: Traffic) -> list[Protocol]:
        if isinstance(traffic.carrier, str):
            return [BACKENDS[traffic.carrier].protocol(cluster, traffic.copies)]
        if schedule.send_graph is None:
            call = traffic.carrier or whole_call
            if cluster.has_overheads and call.algorithm in PAIR_BY_PAIR:
                return library_protocols(cluster, call, messages_of(traffic.pattern, cluster, gpus))
            return library_protocols(cluster, call)
        protocols = send_protocols(cluster, schedule.op, gpus)
        # A program may name one of NCCL's protocols. An ideal cluster and a border have no such.
        if named := [protocol for protocol in protocols if protocol.name == schedule.protocol]:
            protocols = named
        if traffic.launches:
            return protocols
        return [protocol._replace(launch=0.0) for protocol in protocols]

    by_traffic = [protocols_for(traffic) for traffic in schedule.traffic]
    return [
        [protocols[min(choice, len(protocols) - 1)] for protocols in by_traffic]
        for choice in range(max(map(len, by_traffic)))
    ]


def check_mechanisms(without: object) -> frozenset[HetcclMechanism]:
    """Checks the argument `without`, which is the name of a mechanism or a list of such names."""
    names = [without] if isinstance(without, str) else without
    if not is_list(names):
        raise InputError(
            f"{shown('without', without)} is not a list. List any of {', '.join(MECHANISMS)}."
        )
    return frozenset(one_of("without", name, MECHANISMS) for name in names)
