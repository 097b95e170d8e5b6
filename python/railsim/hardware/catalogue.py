"""The catalogue of high-bandwidth domains, and changes to its entries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any

from railsim._base.checks import (
    finite_number,
    instance_of,
    one_of,
    string,
    true_or_false,
    whole_number,
)
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.resources import data_table
from railsim._base.units import (
    format_bandwidth,
    format_gigabits,
    format_size,
    parse_bandwidth,
    parse_size,
    parse_time,
)
from railsim.hardware.library import Library, library_of

MAX_GPUS = 2**21
_MAX_MESH = 256


@dataclass(frozen=True)
class Gpu:
    """The data-sheet figures of a GPU. It is `domain.gpu`, and `rs.domain` changes its fields.

    Attributes:
        name: The GPU's name in the catalogue, such as "h100".
        vendor: Its maker, such as "nvidia" or "amd".
        flops: Its peak for dense BF16 matrix products, in FLOP/s.
        fp8_flops: Its peak for dense FP8 matrix products, in FLOP/s.
        memory: The size of its memory, in bytes.
        memory_bandwidth: The bandwidth of its memory, in bytes per second.
        kernel_speed: The speed of your training software's kernels, relative to the kernels that
            railsim was fitted to. It is 1 by default, and `rs.calibrate` sets it from a measured
            step.
    """

    name: str
    vendor: str
    flops: float
    fp8_flops: float
    memory: float
    memory_bandwidth: float
    kernel_speed: float = 1.0


@dataclass(frozen=True, repr=False)
class Domain(Summarized):
    """A high-bandwidth domain: GPUs joined by NVLink or a similar link, with their NICs.

    A domain is usually one server or one rack. Make one with `rs.domain`. Bandwidths are in bytes
    per second in one direction, and latencies are in seconds.

    Attributes:
        name: The name of the catalogue entry, unless it was changed.
        gpu: The GPU, with its `name`, `vendor`, `flops`, `fp8_flops`, `memory`, `memory_bandwidth`
            and `kernel_speed`.
        size: The number of GPUs in the domain.
        host_size: The number of GPUs in one host. NCCL's PXN relays only within a host.
        hb_bandwidth: The bandwidth from one GPU into the domain, over all its links.
        hb_latency: The latency of one link inside the domain.
        meshed: Whether every GPU is linked directly to every other. If not, they meet at a switch.
        switch_reduces: Whether the domain's switch can sum data, as NVSwitch does for NVLS.
        nics: The number of NICs in the domain.
        nic_bandwidth: The bandwidth of one NIC.
        nic_latency: The latency of one link of the network between domains.
        library: The overheads of the collective library, which `help(domain.library)` explains. Its
            `caveat` says which sizes no measurement backs.

    Example:
        >>> rack = rs.domain("gb200-nvl72")
        >>> rack.size, rack.host_size, rack.gpu.name, rack.hb_bandwidth / 1e9
        (72, 4, 'gb200', 900.0)
    """

    name: str
    gpu: Gpu
    size: int
    host_size: int
    hb_bandwidth: float
    hb_latency: float
    meshed: bool
    switch_reduces: bool
    nics: int
    nic_bandwidth: float
    nic_latency: float
    library: Library

    _internal = ("hop_latency",)

    @property
    def hop_latency(self) -> float:
        """The latency between two of its GPUs: one link in a mesh, or two through a switch."""
        return self.hb_latency * (1 if self.meshed else 2)

    def _title(self) -> str:
        return f"{self.name}: a domain of {self.size} {self.gpu.name} GPUs"

    def _facts(self) -> dict[str, str]:
        wiring = "meshed" if self.meshed else "switched"
        facts = {
            "GPU": f"{self.gpu.flops / 1e12:,.0f} TFLOP/s, {format_size(self.gpu.memory)}",
            "inside": f"{format_bandwidth(self.hb_bandwidth)} per GPU, {wiring}",
            "NICs": f"{self.nics} × {format_gigabits(self.nic_bandwidth)}",
        }
        if self.library.caveat:
            facts["note"] = self.library.caveat
        return facts


def domain(base: str | Domain, /, **changes: object) -> Domain:
    """Returns a high-bandwidth domain from the catalogue, with any of its fields changed.

    The catalogue has these entries:

    - NVIDIA servers of 8 GPUs on NVSwitch: "dgx-a100", "dgx-a100-40gb", "dgx-h100", "dgx-h200",
      "dgx-b200", "dgx-b300", "a800", "h800" and "h20".
    - NVIDIA racks of 72 GPUs: "gb200-nvl72", "gb300-nvl72" and "vr200-nvl72".
    - NVIDIA's system of 256 GPUs: "dgx-gh200".
    - NVIDIA servers of 4 GPUs in a mesh: "hgx-a100-4" and "hgx-h100-4".
    - NVIDIA servers of 8 PCIe cards: "a100-pcie", "h100-pcie" and "l20-pcie". In
      "a100-pcie-bridged" and "h100-pcie-bridged", a domain is a pair of cards with an NVLink
      bridge.
    - AMD servers of 8 GPUs in a mesh: "mi300x", "mi325x" and "mi355x".
    - AMD's rack of 72 GPUs: "mi455x-helios".
    - Other servers of 8 accelerators in a mesh: "gaudi3" and "ascend-910b".

    Args:
        base: The name of a catalogue entry, or a `Domain` to start from.
        **changes: New values for any of the fields below. None leaves a field as it is. A bandwidth
            is in bytes per second in one direction, a time is in seconds and a size is in bytes.
            Each may also be text with a unit, such as "400Gb/s", "2us" or "96GiB".

            - `name`: the name that results show.
            - `size`: the number of GPUs in the domain.
            - `host_size`: the number of GPUs in one host.
            - `hb_bandwidth`: the bandwidth from one GPU into the domain.
            - `hb_latency`: the latency of one link inside the domain.
            - `meshed`: True to link every pair of GPUs directly, or False for a switch. A mesh
              holds at most 256 GPUs.
            - `switch_reduces`: whether the domain's switch can sum data. A mesh cannot.
            - `nics`: the number of NICs in the domain, at most one per GPU. If `base` has one per
              GPU, the number follows `size`.
            - `nic_bandwidth`: the bandwidth of one NIC.
            - `nic_latency`: the latency of one link of the network.
            - `library`: a dict of the collective library's constants to change, such as
              `{"efficiency_across": 0.8}`, or the `library` of another domain.
            - `gpu`: the name of another GPU in the catalogue, such as "h200".
            - `vendor`: the GPU's maker.
            - `flops` and `fp8_flops`: the GPU's dense peaks in BF16 and FP8, in FLOP/s.
            - `memory` and `memory_bandwidth`: the size and bandwidth of the GPU's memory.
            - `kernel_speed`: the speed of your training kernels, where 1 is the fitted speed.

    Returns:
        The `Domain`, which every builder of a cluster accepts.

    Raises:
        InputError: If the entry or a field is unknown, or if the fields contradict each other.

    Example:
        >>> server = rs.domain("dgx-h100", size=16, nic_bandwidth="800Gb/s")
        >>> server
        dgx-h100: a domain of 16 h100 GPUs
          GPU     989 TFLOP/s, 80 GiB
          inside  450 GB/s per GPU, switched
          NICs    16 × 800 Gb/s
    """
    old = base if isinstance(base, Domain) else _entry(one_of("domain", base, domain_names()))
    new_values = {}
    for spelling, value in changes.items():
        field = one_of("field", spelling, _READERS)
        if value is not None:
            new_values[field] = _READERS[field](field, value)
    gpu_changes = {name: new_values.pop(name) for name in _GPU_FIELDS if name in new_values}
    new_values["gpu"] = replace(new_values.get("gpu", old.gpu), **gpu_changes)
    if old.nics == old.size:
        new_values.setdefault("nics", new_values.get("size", old.size))
    if new_values.get("meshed"):
        new_values.setdefault("switch_reduces", False)
    if isinstance(new_values.get("library"), Mapping):
        new_values["library"] = _changed_library(old.library, new_values["library"])
    return _checked(replace(old, **new_values))


def domain_names() -> list[str]:
    """Lists the names of the catalogue's entries."""
    return data_table("domains.csv")["name"].to_list()


def _checked(domain: Domain) -> Domain:
    """Returns the domain, or refuses it if its fields contradict each other."""
    if domain.nics > domain.size:
        raise InputError(
            f"nics={domain.nics} is more than the domain's {domain.size} GPUs. "
            f"Use {domain.size} or fewer, and raise nic_bandwidth to model several ports per GPU."
        )
    if domain.meshed and domain.size > _MAX_MESH:
        raise InputError(
            f"size={domain.size} is too large for a mesh. Use {_MAX_MESH} or less, or meshed=False."
        )
    if domain.meshed and domain.switch_reduces:
        raise InputError("switch_reduces=True needs a switch. Use meshed=False with it.")
    return domain


@cache
def _entry(name: str) -> Domain:
    row = next(row for row in data_table("domains.csv").to_dicts() if row["name"] == name)
    values = {field: read(field, row[field]) for field, read in _READERS.items() if field in row}
    return Domain(**values, nics=row["size"], library=library_of(name))


def _gpu(field: str, value: object) -> Gpu:
    if isinstance(value, Gpu):
        return value
    rows = {row["name"]: row for row in data_table("gpus.csv").to_dicts()}
    row = rows[one_of(field, value, rows)]
    return Gpu(
        name=row["name"],
        vendor=row["vendor"],
        flops=row["bf16_tflops"] * 1e12,
        fp8_flops=row["fp8_tflops"] * 1e12,
        memory=float(row["memory_gib"] * 2**30),
        memory_bandwidth=row["memory_tb_per_s"] * 1e12,
    )


def _library(field: str, value: object) -> object:
    if isinstance(value, Mapping):
        return value
    return instance_of(field, value, Library, "rs.calibrate")


def _changed_library(old: Library, changes: Mapping[str, object]) -> Library:
    known = [field.name for field in fields(Library)]
    new_values: dict[str, Any] = {}
    for spelling, value in changes.items():
        name = one_of("library constant", spelling, known)
        is_text = isinstance(getattr(old, name), str)
        new_values[name] = string(name, value) if is_text else finite_number(name, value)
    return replace(old, **new_values)


_GPU_FIELDS = ("vendor", "flops", "fp8_flops", "memory", "memory_bandwidth", "kernel_speed")
# For each field that `domain` can change, the function that checks and converts a user's value.
_READERS: dict[str, Callable[[str, object], Any]] = {
    "name": string,
    "gpu": _gpu,
    "size": partial(whole_number, most=MAX_GPUS),
    "host_size": partial(whole_number, most=MAX_GPUS),
    "hb_bandwidth": parse_bandwidth,
    "hb_latency": parse_time,
    "meshed": true_or_false,
    "switch_reduces": true_or_false,
    "nics": whole_number,
    "nic_bandwidth": parse_bandwidth,
    "nic_latency": parse_time,
    "library": _library,
    "vendor": string,
    "flops": partial(finite_number, least=1.0),
    "fp8_flops": partial(finite_number, least=1.0),
    "memory": parse_size,
    "memory_bandwidth": parse_bandwidth,
    "kernel_speed": partial(finite_number, least=0.01, most=100),
}
