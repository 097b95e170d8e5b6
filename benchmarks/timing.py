"""Tools that the benchmarks use to measure time and memory."""

import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class ResourceUse(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_gigabytes: float
    """The peak memory of the whole process."""


def resource_use(work: Callable[[], object]) -> ResourceUse:
    began = time.perf_counter()
    on_cpu = cpu_seconds(work)
    return ResourceUse(time.perf_counter() - began, on_cpu, peak_bytes() / 1e9)


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def peak_bytes() -> float:
    """Returns the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024.0


def in_a_fresh_process(work: Callable[[], T]) -> T:
    """Runs a function in a new process, where no cache is warm and no earlier peak counts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work).result()
