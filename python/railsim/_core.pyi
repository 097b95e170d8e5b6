from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from railsim._base.columns import Bools, Floats, Ints

__all__ = [
    "MAX_FLOWS",
    "NoRoute",
    "Router",
    "TooLarge",
    "embedded_files",
    "engine_bytes_left",
    "engine_link_bytes_until",
    "engine_run",
    "greedy_sends",
    "least_tree_depth",
    "pack_trees",
    "replay",
    "tightest_cut",
]

MAX_FLOWS: int

class NoRoute(Exception): ...
class TooLarge(Exception): ...

@final
class Router:
    def __new__(cls, fabric: object) -> Router: ...
    def lower(
        self,
        patterns: Sequence[object],
        ecmp_seed: int | None,
        fold: bool,
        most_listed: int,
        budget: int | None,
    ) -> dict[str, Any]: ...
    def shapes(self, groups: Ints) -> Ints: ...
    def least_latencies(self, gpu: int, inward: bool) -> Floats: ...
    def nested_cuts(self, levels: Ints) -> list[tuple[Ints, Floats, Floats]]: ...
    def components(self, chosen: Bools) -> Ints: ...

def replay(
    before: NDArray[np.uint32], after: NDArray[np.uint32], sends: NDArray[np.uint32], frugal: bool
) -> None: ...
def embedded_files(folder: str) -> list[tuple[str, bytes]]: ...
def engine_run(
    transfers: object, tolerance: float, report: Callable[[int], None]
) -> tuple[Floats, Floats, Floats]: ...
def engine_bytes_left(
    transfers: object, at: float, tolerance: float, report: Callable[[int], None]
) -> Floats: ...
def engine_link_bytes_until(
    transfers: object, times: list[float], tolerance: float, report: Callable[[int], None]
) -> Floats: ...
def greedy_sends(problem: object) -> dict[str, Any]: ...
def least_tree_depth(problem: object) -> tuple[int, int] | None: ...
def pack_trees(problem: object, limit: tuple[int, int] | None) -> dict[str, Any] | None: ...
def tightest_cut(problem: object) -> dict[str, Any]: ...
