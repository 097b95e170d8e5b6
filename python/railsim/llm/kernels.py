"""The speeds that a GPU's kernels reach under a training stack."""

from dataclasses import dataclass, fields
from functools import cache

import numpy as np

from railsim._base.choices import TrainingDispatch, TrainingPrecision, TrainingSoftware
from railsim._base.resources import data_table
from railsim.hardware import Gpu
from railsim.llm.dispatchers import Dispatcher, dispatchers
from railsim.llm.plan_table import Amount
from railsim.llm.software import TrainingStack, software_of

# Matrix kernels work in square tiles with this side. A multiprocessor runs one tile at a time.
_TILE = 128


@dataclass(frozen=True, eq=False)
class Kernels:
    """A GPU's row of `data/gpu_kernels.csv`, with the software that runs on the GPU."""

    gpu: Gpu
    software: TrainingStack
    dispatchers: dict[TrainingDispatch, Dispatcher]
    matmul_share: float
    """The share of the data sheet's peak that large BF16 matrix products reach."""
    fp8_speed: float
    """The share of the FP8 peak that FP8 products reach, divided by `matmul_share`."""
    fp4_speed: float
    """The share of the FP4 peak that FP4 products reach, divided by `matmul_share`."""
    memory_share: float
    """The share of the data sheet's memory bandwidth that kernels reach."""
    tuned_attention: float
    """The share of the peak that the vendor's attention reaches on long, wide heads."""
    portable_attention: float
    """The share of the peak that FlashAttention 2 reaches on long, wide heads."""
    ramp: float
    """The cost of filling and draining a tile's pipeline, as extra steps of the inner dimension."""
    attention_ramp: float
    """The cost of starting a row of attention scores, as extra keys."""
    softmax: float
    """The cost of a score's exponential, as extra elements in a head."""
    host_speed: float
    """The speed of the GPU's host, relative to the host that the software's costs are for."""
    multiprocessors: int
    launch: float
    """The seconds between two kernels on the GPU, even if the host is ahead."""
    fp4_over_fp8: float
    """The FP4 peak divided by the FP8 peak. It is 1 on a GPU without FP4 units."""
    is_ideal: bool = False

    @property
    def has_fp4(self) -> bool:
        return self.fp4_over_fp8 > 1

    def peak(self, precision: TrainingPrecision) -> float:
        """Returns the data sheet's FLOP/s. A GPU without a format runs it as the next wider one."""
        fp8 = max(self.gpu.fp8_flops, self.gpu.flops)
        return {"bf16": self.gpu.flops, "fp8": fp8, "fp4": fp8 * self.fp4_over_fp8}[precision]

    def rate(self, precision: TrainingPrecision) -> float:
        """Returns the FLOP/s that a large matrix product reaches."""
        peak = self.peak(precision)
        share = self.matmul_share
        if peak > self.gpu.flops:
            share = share * (self.fp4_speed if peak > self.peak("fp8") else self.fp8_speed)
        return peak * share * self.software.matmul_speed

    def ramp_at(self, precision: TrainingPrecision) -> float:
        """Returns `ramp` for a format. The ramp's time is fixed, so faster steps mean more."""
        return self.ramp * self.peak(precision) / self.gpu.flops

    def stream(self, moved: Amount, launches: int = 1) -> Amount:
        """Times memory-bound kernels that read and write `moved` bytes in all."""
        return moved / (self.gpu.memory_bandwidth * self.memory_share) + launches * self.launch

    def matmul(
        self, outputs: Amount, inner: Amount, moved: Amount, precision: TrainingPrecision = "bf16"
    ) -> Amount:
        """Times a matrix product that has `outputs` elements, each a sum of `inner` terms.

        The last wave of tiles is assumed to leave half of the multiprocessors idle.
        """
        idle_outputs = self.multiprocessors * _TILE**2 / 2
        flops = 2 * (outputs + idle_outputs) * (inner + self.ramp_at(precision))
        computing = flops / self.rate(precision)
        return smooth_max(computing, self.stream(moved, launches=0)) + self.launch

    def attention(self, queries: Amount, keys: Amount, width: float, key_chunks: Amount) -> Amount:
        """Times flash attention's forward pass. `width` is that of a key plus a value.

        Each query sees `keys` keys, which come in `key_chunks` chunks that each cost a ramp.
        """
        is_tuned = self.software.attention == "tuned"
        gpu_share = self.tuned_attention if is_tuned else self.portable_attention
        share = gpu_share * self.software.attention_speed
        flops = 2 * queries * (keys + key_chunks * self.attention_ramp) * (width + self.softmax)
        seconds: Amount = flops / (self.gpu.flops * share)
        return seconds


def smooth_max(first: Amount, second: Amount) -> Amount:
    """Returns about the longer of two times, or up to √2 times that where they are close.

    A kernel that nears two limits at once, such as FLOPs and memory bandwidth, reaches neither.
    """
    seconds: Amount = np.sqrt(first**2 + second**2)
    return seconds


@cache
def kernels_of(gpu: Gpu, software: TrainingSoftware, is_ideal: bool = False) -> Kernels:
    """Looks up a GPU's constants. A GPU that is not in the table gets the row "other"."""
    rows = {row.pop("gpu"): row for row in data_table("gpu_kernels.csv").to_dicts()}
    row = rows.get(gpu.name, rows["other"])
    constants = {field.name: row[field.name] for field in fields(Kernels) if field.name in row}
    return Kernels(gpu, software_of(software), dispatchers(), is_ideal=is_ideal, **constants)
