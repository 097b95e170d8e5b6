"""Hands calls to a `concurrent.futures` executor or a Dask `Client`."""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from railsim._base.checks import shown
from railsim._base.errors import InputError, RailsimError

_MAX_IN_FLIGHT = 10_000


def check_executor(executor: Any) -> Any:
    """Checks for None, or for an object that calls can be submitted to."""
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise InputError(
            f"{shown('executor', executor)} cannot take work. "
            "Use a concurrent.futures executor, a Dask Client or None."
        )
    return executor


def as_finished(executor: Any, calls: Mapping[int, Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
    """Runs the calls, and yields the key and the future of each as it finishes.

    If the caller stops iterating, the calls that have not started are cancelled.
    """
    if hasattr(executor, "get_executor"):
        # Without `pure=False`, Dask would run two calls with equal arguments only once.
        executor = executor.get_executor(pure=False)
    waiting = deque(calls)
    running: dict[Any, int] = {}
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    try:
        while waiting or running:
            if waiting and len(running) < _MAX_IN_FLIGHT and finished.empty():
                key = waiting.popleft()
                future = submit_call(executor, calls[key])
                running[future] = key
                future.add_done_callback(finished.put)
            else:
                future = finished.get()
                yield running.pop(future), future
    finally:
        for future in running:
            future.cancel()


def submit_call(executor: Any, call: Callable[[], Any]) -> Any:
    """Submits a call and returns its future. A broken executor gives a failed future."""
    import loky

    # The standard library's pickle cannot send lambdas or a notebook's functions, but loky's can.
    portable = loky.wrap_non_picklable_objects(call, keep_wrapper=False)
    try:
        return executor.submit(portable)
    except BrokenExecutor as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed
    except RuntimeError as error:
        raise RailsimError(
            f"The executor refuses work: {error}. Use one that is running."
        ) from error
