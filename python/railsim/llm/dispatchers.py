"""The libraries that send tokens to their experts. Each is a row of `data/dispatchers.csv`."""

from dataclasses import dataclass
from functools import cache

from railsim._base.choices import TrainingDispatch
from railsim._base.resources import data_table


@dataclass(frozen=True, eq=False)
class Dispatcher:
    """How a token dispatcher sends, and what it costs the GPU and the host."""

    dispatch: TrainingDispatch
    algorithm: str
    """The all-to-all algorithm that carries the tokens."""
    multiprocessors: int
    """The multiprocessors that its kernels occupy. Overlapped compute cannot use them."""
    sort_bytes: float
    """The memory traffic of sorting tokens by expert and back, per pass and per element sent."""
    host_pass: float
    """The host's seconds in one layer's forward pass, to route, count, sort and send the tokens."""


@cache
def dispatchers() -> dict[TrainingDispatch, Dispatcher]:
    rows = data_table("dispatchers.csv").drop("source").to_dicts()
    return {row["dispatch"]: Dispatcher(**row) for row in rows}
