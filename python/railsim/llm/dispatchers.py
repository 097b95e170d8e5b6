"""The libraries that take tokens to their experts. Each is a row of `data/dispatchers.csv`."""

from dataclasses import dataclass
from functools import cache

from railsim._base.resources import data_table


@dataclass(frozen=True, eq=False)
class Dispatcher:
    """What a dispatcher sends, and what it costs the GPU and the host."""

    dispatch: str
    algorithm: str
    """The all-to-all that carries the tokens."""
    multiprocessors: int
    """Those that its kernels hold while tokens move, and that compute beside them cannot use."""
    sort_bytes: float
    """Moved in a pass for each number of a token's copy, to sort it to its expert and back."""
    host_pass: float
    """The host's seconds in one layer's forward pass, to route, count, sort and send the tokens."""


@cache
def dispatchers() -> dict[str, Dispatcher]:
    rows = data_table("dispatchers.csv").drop("source").to_dicts()
    return {row["dispatch"]: Dispatcher(**row) for row in rows}
