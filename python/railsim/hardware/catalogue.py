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
    name: str
    vendor: str
    flops: float
    """Dense BF16 peak."""
    fp8_flops: float
    memory: float
    memory_bandwidth: float
    kernel_speed: float = 1.0
    """Of its owner's training stack, over the fitted ones. `calibrate` sets it."""


@dataclass(frozen=True, repr=False)
class Domain(Summarized):
    """GPUs on NVLink or its like. Bandwidths are per GPU or per NIC, latencies per link."""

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

    @property
    def hop_latency(self) -> float:
        """The links' latency from one GPU to another inside: one of a mesh, or two via a switch."""
        return self.hb_latency * (1 if self.meshed else 2)

    def _title(self) -> str:
        return f"{self.name}: a domain of {self.size} {self.gpu.name} GPUs"

    def _facts(self) -> dict[str, str]:
        wiring = "meshed" if self.meshed else "switched"
        return {
            "GPU": f"{self.gpu.flops / 1e12:,.0f} TFLOP/s, {format_size(self.gpu.memory)}",
            "inside": f"{format_bandwidth(self.hb_bandwidth)} a GPU, {wiring}",
            "NICs": f"{self.nics} × {format_gigabits(self.nic_bandwidth)}",
        } | ({"note": self.library.caveat} if self.library.caveat else {})


def domain(base: str | Domain, /, **changes: object) -> Domain:
    """A catalogue entry, or another domain, with any of its fields changed.

    The fields are `name`, `size`, `host_size`, `hb_bandwidth`, `hb_latency`, `meshed`,
    `switch_reduces`, `nics`, `nic_bandwidth`, `nic_latency` and `gpu` (a catalogue name), and the
    GPU's `vendor`, `flops`, `fp8_flops`, `memory`, `memory_bandwidth` and `kernel_speed`.
    """
    old = base if isinstance(base, Domain) else _entry(one_of("domain", base, domain_names()))
    given = {}
    for spelled, value in changes.items():
        field = one_of("field", spelled, _READERS)
        if value is not None:
            given[field] = _READERS[field](field, value)
    of_gpu = {name: given.pop(name) for name in _GPU_FIELDS if name in given}
    given["gpu"] = replace(given.get("gpu", old.gpu), **of_gpu)
    if old.nics == old.size:
        given.setdefault("nics", given.get("size", old.size))
    if given.get("meshed"):
        given.setdefault("switch_reduces", False)
    if isinstance(given.get("library"), Mapping):
        given["library"] = _changed_library(old.library, given["library"])
    return _checked(replace(old, **given))


def domain_names() -> list[str]:
    return data_table("domains.csv")["name"].to_list()


def _checked(made: Domain) -> Domain:
    if made.nics > made.size:
        raise InputError(
            f"nics={made.nics} is more than the domain's {made.size} GPUs. "
            f"Use {made.size} or fewer, and raise nic_bandwidth for more ports a GPU."
        )
    if made.meshed and made.size > _MAX_MESH:
        raise InputError(
            f"size={made.size} is too large for a mesh. Use {_MAX_MESH} or less, or meshed=False."
        )
    if made.meshed and made.switch_reduces:
        raise InputError("switch_reduces=True needs a switch. Use meshed=False with it.")
    return made


@cache
def _entry(name: str) -> Domain:
    row = next(row for row in data_table("domains.csv").to_dicts() if row["name"] == name)
    given = {field: read(field, row[field]) for field, read in _READERS.items() if field in row}
    return Domain(**given, nics=row["size"], library=library_of(name))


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
    given: dict[str, Any] = {}
    for spelled, value in changes.items():
        name = one_of("library constant", spelled, known)
        is_text = isinstance(getattr(old, name), str)
        given[name] = _text(name, value) if is_text else finite_number(name, value)
    return replace(old, **given)


def _text(field: str, value: object) -> str:
    return string(field, value)


_GPU_FIELDS = ("vendor", "flops", "fp8_flops", "memory", "memory_bandwidth", "kernel_speed")
_READERS: dict[str, Callable[[str, object], Any]] = {
    "name": _text,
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
    "vendor": _text,
    "flops": partial(finite_number, least=1.0),
    "fp8_flops": partial(finite_number, least=1.0),
    "memory": parse_size,
    "memory_bandwidth": parse_bandwidth,
    "kernel_speed": partial(finite_number, least=0.01, most=100),
}
