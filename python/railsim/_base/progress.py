"""Progress bars. Only a long call shows one, and calls nested inside it share that bar."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Self, TypeVar

QUIET_SECONDS = 1.5
_SECONDS_A_FRAME = 0.2
_OUTERMOST: ContextVar["Progress | None"] = ContextVar("outermost", default=None)
IS_ABANDONED: ContextVar[threading.Event | None] = ContextVar("is_abandoned", default=None)
"""In a helper thread: set once nobody waits for its result any longer."""
T = TypeVar("T")


class Progress(ContextDecorator):
    """A piece of work, as a `with` block or as a decorator. `count` says how much of it is done.

    The outermost piece of work shows a bar once it has run for `QUIET_SECONDS`. If it has no
    `total`, the bar shows the time so far, and the count of the work that is nested inside it.
    """

    def __init__(self, what: str, total: int | None = None, unit: str = "") -> None:
        self._what, self._total, self._unit = what, total, unit
        self._done, self._has_ended = 0, False
        self._inside: Progress | None = None
        self._painter: threading.Thread | None = None

    def count(self, done: int) -> None:
        stop_if_abandoned()
        self._done = done
        outermost = _OUTERMOST.get()
        if outermost and (outermost._inside is None or outermost._inside._has_ended):
            outermost._inside = self

    def __enter__(self) -> Self:
        outermost = _OUTERMOST.get()
        self._token = _OUTERMOST.set(outermost or self)
        if outermost is None and _is_watched():
            self._wake = threading.Event()
            self._painter = threading.Thread(target=self._paint, daemon=True)
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        _OUTERMOST.reset(self._token)
        self._has_ended = True
        if self._painter:
            self._wake.set()
            self._painter.join()

    def _recreate_cm(self) -> "Progress":
        """`ContextDecorator` calls this, so each call of a decorated function starts afresh."""
        return Progress(self._what, self._total, self._unit)

    def _paint(self) -> None:
        if self._wake.wait(QUIET_SECONDS):
            return
        # Notebooks get the text bar too, because a widget would stay in the saved notebook.
        from tqdm import tqdm

        with tqdm(
            total=self._total,
            initial=self._done,
            desc=self._what,
            unit=f" {self._unit}",
            unit_scale=(self._total or 0) >= 10_000,
            bar_format=None if self._total else "{desc}: {elapsed}{postfix}",
            leave=False,
        ) as bar:
            if not self._total:
                bar.start_t -= QUIET_SECONDS  # The time so far includes the wait for the bar.
            while not self._wake.wait(_SECONDS_A_FRAME):
                bar.n = self._done
                bar.set_postfix_str("" if self._total else self._count_inside())

    def _count_inside(self) -> str:
        inside = self._inside
        if inside is None or inside._has_ended:
            return ""
        return f"{inside._done:,} of {inside._total:,} {inside._unit}"


def with_progress(items: Collection[T], unit: str) -> Iterator[T]:
    """Yields the items, and counts them on the bar of the outermost call."""
    progress = Progress("", len(items), unit)
    for done, item in enumerate(items):
        progress.count(done)
        yield item
    progress._has_ended = True


class Abandoned(BaseException):
    """Ends a helper thread whose result is no longer wanted, as after Ctrl-C."""


def stop_if_abandoned() -> None:
    """Ends this helper thread if nobody waits for it. Long loops call this now and then."""
    if (is_abandoned := IS_ABANDONED.get()) and is_abandoned.is_set():
        raise Abandoned


def _is_watched() -> bool:
    """Whether a person can see the bar, in a notebook or on a terminal."""
    in_notebook = "ipykernel.zmqshell" in sys.modules and sys.modules["IPython"].get_ipython()
    return bool(in_notebook) or (sys.stderr is not None and sys.stderr.isatty())
