"""The rates and latencies of the hosts, through which traffic between vendors may pass."""

import math
from functools import cache
from typing import NamedTuple

from railsim._base.resources import data_table
from railsim.hardware.catalogue import Gpu

_ON_PCIE_4 = ("a100", "a100-40gb", "a800", "a100-pcie", "l20", "ascend-910b")


class HostLinkRates(NamedTuple):
    """The bytes per second of each link between a GPU and its host, in the order of `HostLink`."""

    pcie: float
    copy: float
    tcp: float
    cpu: float
    gloo_sum: float


@cache
def transport_constant(name: str) -> float:
    """Returns a named value of `transports.csv`, in seconds, bytes or bytes per second."""
    return float(data_table("transports.csv").filter(name=name)["value"].item())


def tcp_range() -> tuple[float, float]:
    """Returns the lowest and the highest measured rate of Gloo's single I/O thread.

    The rate counts the bytes that the thread sends and the bytes that it receives.
    """
    return transport_constant("tcp_least"), transport_constant("tcp_most")


def default_tcp_bandwidth() -> float:
    """Returns the geometric mean of `tcp_range`, which is the default rate of Gloo's thread."""
    return math.sqrt(math.prod(tcp_range()))


def pcie_rate(gpu: Gpu) -> float:
    """Returns the bytes per second that a copy reaches over the GPU's PCIe link."""
    return transport_constant("pcie_4" if gpu.name in _ON_PCIE_4 else "pcie_5")


def link_rates(gpu: Gpu, tcp_bandwidth: float, border_latency: float) -> HostLinkRates:
    """Returns the rate of each link between a GPU and its host."""
    pcie = pcie_rate(gpu)
    # Gloo's ring keeps two segments in flight, so it sums at most two in the latency of one hop.
    window_rate = transport_constant("gloo_window") / (
        transport_constant("tcp_latency") + border_latency
    )
    return HostLinkRates(
        pcie=pcie,
        copy=pcie * transport_constant("staged_copy") / transport_constant("local_copy"),
        tcp=tcp_bandwidth,
        cpu=transport_constant("cpu_sum"),
        gloo_sum=min(transport_constant("gloo_sum"), window_rate),
    )
