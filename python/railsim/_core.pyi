"""The Rust extension. The bindings in `rust/py/src` say what each `object` must be."""

from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from railsim._base.columns import Bools, Floats, Ints

__all__ = [
    "MAX_FLOWS",
    "Crowd",
    "NoRoute",
    "Router",
    "TooLarge",
    "count_threads",
    "embedded_files",
    "engine_bytes_left",
    "engine_link_bytes_until",
    "engine_run",
    "greedy_sends",
    "least_tree_depth",
    "pack_trees",
    "replay",
    "serve_requests",
    "serving_step_seconds",
    "tightest_cut",
]

MAX_FLOWS: int

class NoRoute(Exception):
    """Two nodes are cut off from each other. The arguments are the sender and the receiver."""

class TooLarge(Exception):
    """The traffic is too large to route. The argument is its number of flows, or 0 if unknown."""

@final
class Crowd:
    """The many flows that one transfer stands for. They stay on the Rust side."""

    @property
    def flows(self) -> int: ...

@final
class Router:
    """Routes and folds traffic on one fabric."""

    def __new__(cls, fabric: object) -> Router: ...
    def lower(self, patterns: Sequence[object], options: object) -> dict[str, Any]: ...
    def shapes(self, groups: Ints) -> Ints: ...
    def least_latencies(self, gpu: int, inward: bool) -> Floats: ...
    def nested_cuts(self, levels: Ints) -> list[tuple[Ints, Floats, Floats]]: ...
    def components(self, chosen: Bools) -> Ints: ...

def replay(
    before: NDArray[np.uint32],
    after: NDArray[np.uint32],
    sends: NDArray[np.uint32],
    forbids_repeats: bool,
) -> None: ...
def count_threads() -> int: ...
def embedded_files(folder: str) -> list[tuple[str, bytes]]: ...
def engine_run(
    transfers: object, accuracy: object, report: Callable[[int], None]
) -> tuple[Floats, Floats, Floats, float | None]: ...
def engine_bytes_left(
    transfers: object, at: float, accuracy: object, report: Callable[[int], None]
) -> Floats: ...
def engine_link_bytes_until(
    transfers: object, times: list[float], accuracy: object, report: Callable[[int], None]
) -> Floats: ...
def greedy_sends(problem: object) -> dict[str, Any]: ...
def least_tree_depth(problem: object) -> tuple[int, int] | None: ...
def pack_trees(problem: object, limit: tuple[int, int] | None) -> dict[str, Any] | None: ...
def serve_requests(requests: object, decode: object, prefill: object | None) -> dict[str, Any]: ...
def serving_step_seconds(costs: object, batch: object) -> Floats: ...
def tightest_cut(problem: object) -> dict[str, Any]: ...
