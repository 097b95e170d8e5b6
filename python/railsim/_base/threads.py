"""Runs independent pieces of one call on all cores. The core and numpy let threads overlap."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

from railsim._base.extension import core
from railsim._base.progress import IS_ABANDONED, Progress

_SECONDS_BETWEEN_LOOKS = 0.05
T = TypeVar("T")
R = TypeVar("R")


def count_threads() -> int:
    """How many pieces of work can run at once. A helper thread starts no helpers of its own."""
    return 1 if IS_ABANDONED.get() else core.count_threads()


def on_all_cores(work: Callable[[T], R], items: Iterable[T], unit: str) -> list[R]:
    """Calls `work` on each item in parallel, and returns the results in the order of the items.

    If several items fail, the error of the first is raised. `unit` names them on the progress bar.
    """
    listed, results = list(items), []
    with Progress("Simulating", len(listed), unit) as progress:
        progress.count(0)
        if min(count_threads(), len(listed)) <= 1:
            for item in listed:
                results.append(work(item))
                progress.count(len(results))
            return results
        is_abandoned, context = threading.Event(), copy_context()
        context.run(IS_ABANDONED.set, is_abandoned)
        threads = ThreadPoolExecutor(count_threads())
        try:
            futures = [threads.submit(context.copy().run, work, item) for item in listed]
            for future in futures:
                # Only this thread receives Ctrl-C, so it never blocks for long.
                while wait([future], _SECONDS_BETWEEN_LOOKS).not_done:
                    progress.count(sum(other.done() for other in futures))
                results.append(future.result())
            return results
        finally:
            is_abandoned.set()
            threads.shutdown(wait=False, cancel_futures=True)
