"""The errors that railsim raises."""

from railsim._base.text import printable


class RailsimError(Exception):
    """The base of every error that railsim raises on purpose.

    Catch it to handle both `InputError` and `ScheduleError`.

    Example:
        >>> try:
        ...     rs.rail_only("dgx-h100", gpus=0)
        ... except rs.RailsimError as error:
        ...     print(error)
        gpus=0 is too small. Use 1 or more.
    """

    def __str__(self) -> str:
        # Messages quote names from users' files, and end up in a terminal.
        return printable(super().__str__())


class InputError(RailsimError, ValueError):
    """An argument or a file is wrong, a limit of size is passed, or ranks cannot reach each other.

    The message names the cause, and says what would work. This is also a `ValueError`.

    Example:
        >>> try:
        ...     rs.rail_only("gb200-nvl72", gpus=1000)
        ... except rs.InputError as error:
        ...     print(error)
        gpus=1000 does not fill whole gb200-nvl72 domains of 72 GPUs. Use 936 or 1008.
    """


class NoRouteError(InputError):
    """Two ranks that must exchange data cannot reach each other."""

    gpus: tuple[int, ...] = ()
    """The GPUs that are cut off from each other, if the router found the error."""


class TooLargeError(InputError):
    """The question is valid, but past one of railsim's limits of size."""


class ScheduleError(RailsimError):
    """A schedule loses data, adds it twice, sends it before it has arrived, or deadlocks.

    Example:
        An all-gather on two ranks, in which rank 1 never sends its chunk:

        >>> import polars as pl
        >>> sends = pl.DataFrame({"step": [0], "src": [0], "dst": [1], "chunk": [0]})
        >>> try:
        ...     rs.Schedule.from_sends("all_gather", sends, ranks=2, chunks=2)
        ... except rs.ScheduleError as error:
        ...     print(type(error).__name__)
        ScheduleError
    """
