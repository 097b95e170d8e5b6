"""The operation that an algorithm is asked to perform, with helpers for writing its schedule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeVar

from railsim._base.choices import HetcclMechanism
from railsim._base.columns import Floats
from railsim.schedules import Schedule
from railsim.schedules.goals import Goal, goal_of, matrix_goal
from railsim.schedules.stages import Stage


class _Mirrorable(Protocol):
    def mirrored(self) -> Self: ...


_Spread = TypeVar("_Spread", bound=_Mirrorable)


class Operation(NamedTuple):
    """A collective operation, without its size or its ranks."""

    op: str
    root: int = 0
    shares: Floats | None = None
    """The [src, dst] matrix of an uneven all-to-all, as shares of the size."""
    without: frozenset[HetcclMechanism] = frozenset()
    """The mechanisms of HetCCL that are switched off."""

    @property
    def has_root(self) -> bool:
        return self.op in ("broadcast", "reduce")

    def from_spread(self, spread: Sequence[_Spread]) -> list[_Spread]:
        """Derives the operation's stages from the stages of an all-gather or a broadcast.

        A reduce-scatter is an all-gather played backward, and a reduce is a broadcast played
        backward. An all-reduce plays the stages backward and then forward.
        """
        if self.op in ("broadcast", "all_gather"):
            return [*spread]
        summing = [stage.mirrored() for stage in reversed(spread)]
        return [*summing, *spread] if self.op == "all_reduce" else summing

    def schedule(
        self,
        algorithm: str,
        n_ranks: int,
        stages: Sequence[Stage],
        shards: Callable[[], Floats] | None = None,
    ) -> Schedule:
        """Makes a schedule of these stages.

        `shards` returns each rank's region of a gathered buffer, if the algorithm lays the shards
        out in its own way.
        """
        goal = partial(_goal, self.op, n_ranks, self.root, shards)
        if self.shares is not None:
            goal = partial(matrix_goal, self.shares)
        return Schedule(self.op, algorithm, n_ranks, self.root, tuple(stages), goal, self.shares)


def _goal(op: str, n_ranks: int, root: int, shards: Callable[[], Floats] | None) -> Goal:
    return goal_of(op, n_ranks, root, shards() if shards else None)
