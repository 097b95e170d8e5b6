"""What a GPU's kernels reach under a training stack."""

from dataclasses import dataclass, fields
from functools import cache

import numpy as np

from railsim._base.resources import data_table
from railsim.hardware import Gpu
from railsim.llm.dispatchers import Dispatcher, dispatchers
from railsim.llm.plan_table import Amount
from railsim.llm.software import Software, software_of

# Matrix kernels work in tiles of this side, one on each multiprocessor at a time.
_TILE = 128


@dataclass(frozen=True, eq=False)
class Kernels:
    """A row of `data/gpu_kernels.csv`. Shares are of the data sheet's figures."""

    gpu: Gpu
    software: Software
    dispatchers: dict[str, Dispatcher]
    matmul_share: float
    fp8_speed: float
    """The share that FP8 products reach of their own peak, over `matmul_share`."""
    fp4_speed: float
    memory_share: float
    tuned_attention: float
    """The share of the peak that the vendor's attention reaches on long, wide heads."""
    portable_attention: float
    ramp: float
    """Filling and draining a tile's pipeline costs as much as this many more inner steps."""
    attention_ramp: float
    """Starting on a row of scores costs as much as this many more keys."""
    softmax: float
    """A score's exponential costs as much as this many more numbers in a head."""
    host_speed: float
    multiprocessors: int
    launch: float
    """The GPU's own seconds between two kernels."""
    fp4_over_fp8: float
    is_ideal: bool = False

    def peak(self, precision: str) -> float:
        fp8 = max(self.gpu.fp8_flops, self.gpu.flops)
        return {"bf16": self.gpu.flops, "fp8": fp8, "fp4": fp8 * self.fp4_over_fp8}[precision]

    def rate(self, precision: str) -> float:
        """The FLOPs a second of a large product."""
        peak = self.peak(precision)
        narrow = self.fp4_speed if peak > self.peak("fp8") else self.fp8_speed
        share = self.matmul_share * (narrow if peak > self.gpu.flops else 1.0)
        return peak * share * self.software.matmul_speed

    def ramp_at(self, precision: str) -> float:
        """A tile's pipeline takes as long to fill, however fast its steps then go."""
        return self.ramp * self.peak(precision) / self.gpu.flops

    def stream(self, moved: Amount, kernels: int = 1) -> Amount:
        """Operators that only move bytes through memory."""
        return moved / (self.gpu.memory_bandwidth * self.memory_share) + kernels * self.launch

    def matmul(
        self, outputs: Amount, inner: Amount, moved: Amount, precision: str = "bf16"
    ) -> Amount:
        """The time for `outputs` sums of `inner` products, with a last wave half empty."""
        idle = self.multiprocessors * _TILE**2 / 2
        flops = 2 * (outputs + idle) * (inner + self.ramp_at(precision))
        computing = flops / self.rate(precision)
        return at_least(computing, self.stream(moved, kernels=0)) + self.launch

    def attention(self, queries: Amount, keys: Amount, width: float, pieces: Amount) -> Amount:
        """Flash attention's forward pass over keys in `pieces`. `width` is a key and a value."""
        share = (
            getattr(self, f"{self.software.attention}_attention") * self.software.attention_speed
        )
        flops = 2 * queries * (keys + pieces * self.attention_ramp) * (width + self.softmax)
        seconds: Amount = flops / (self.gpu.flops * share)
        return seconds


def at_least(one: Amount, other: Amount) -> Amount:
    """The longer of two times, with a rounded corner: where both are near, neither is reached."""
    seconds: Amount = np.sqrt(one**2 + other**2)
    return seconds


@cache
def kernels_of(gpu: Gpu, software: str, is_ideal: bool = False) -> Kernels:
    """A GPU that the table lacks gets the row `other`."""
    rows = {row["gpu"]: row for row in data_table("gpu_kernels.csv").iter_rows(named=True)}
    row = rows.get(gpu.name, rows["other"])
    names = [field.name for field in fields(Kernels)[3:-1]]
    constants = {name: row[name] for name in names}
    return Kernels(gpu, software_of(software), dispatchers(), is_ideal=is_ideal, **constants)
