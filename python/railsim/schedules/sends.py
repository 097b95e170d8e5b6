"""Describes a collective's data as rectangles, and lists the sends of those rectangles.

The data is a plane with axes u and v, in which the collective's size has an area of 1. A region
is a rectangle, stored as a row of `(u0, u1, v0, v1)`. With two axes, a piece of data that is split
twice (by rail and then by domain, or by rank and then by ring) is still one rectangle, whatever
the sizes of the groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Floats, Ints, floats, ints
from railsim.schedules.traffic import SWITCH, Flows, Steps, lockstep_flow


def regions(u0: ArrayLike = 0, u1: ArrayLike = 1, v0: ArrayLike = 0, v1: ArrayLike = 1) -> Floats:
    """Makes a table of regions from edges that broadcast together. The default is all the data."""
    edges = np.broadcast_arrays(*(floats(edge) for edge in (u0, u1, v0, v1)))
    return np.stack(edges, axis=-1).reshape(-1, 4)


def areas(region: Floats) -> Floats:
    """Returns each region's share of the size."""
    u0, u1, v0, v1 = region.T
    return floats((u1 - u0) * (v1 - v0))


def switch_holders(numbers: Ints) -> Ints:
    """Numbers switches as holders of data. Switch 0 is holder −1, switch 1 is −2, and so on."""
    return SWITCH - numbers


class Effect(IntEnum):
    """What a send does with its data."""

    COPY = 0
    ADD = 1
    """The receiver adds the data to what it holds."""
    MOVE = 2
    """A copy after which the sender no longer holds the data."""


@dataclass(frozen=True, eq=False)
class Sends:
    """A table of sends. Each send carries the data that its sender held before the send's step."""

    step: Ints
    src: Ints
    dst: Ints
    effect: Ints
    region: Floats

    @staticmethod
    def of(
        src: ArrayLike,
        dst: ArrayLike,
        region: Floats,
        *,
        step: ArrayLike = 0,
        effect: ArrayLike = Effect.COPY,
    ) -> "Sends":
        """Makes the table from columns that broadcast together."""
        shape = np.broadcast_shapes(*map(np.shape, (src, dst, step, effect)))
        columns = [np.full(shape, column, np.int64).ravel() for column in (step, src, dst, effect)]
        steps, senders, receivers, effects = columns
        return Sends(steps, senders, receivers, effects, np.broadcast_to(region, (len(steps), 4)))

    @staticmethod
    def in_sequence(parts: Sequence["Sends"]) -> "Sends":
        """Joins tables so that the steps of each come after those of the table before it."""
        first_steps = np.cumsum([0, *(part.n_steps for part in parts)])
        steps = [part.step + first for part, first in zip(parts, first_steps, strict=False)]
        return Sends(
            step=np.concatenate(steps),
            src=np.concatenate([part.src for part in parts]),
            dst=np.concatenate([part.dst for part in parts]),
            effect=np.concatenate([part.effect for part in parts]),
            region=np.concatenate([part.region for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: ArrayLike) -> "Sends":
        return Sends(*(column[np.asarray(rows)] for column in vars(self).values()))

    @property
    def n_steps(self) -> int:
        return int(self.step.max(initial=-1)) + 1

    def mirrored(self) -> "Sends":
        """Reverses the sends in time and in direction, which turns a broadcast into a reduction."""
        effect = ints(np.where(self.effect == Effect.COPY, Effect.ADD, self.effect))
        step = self.n_steps - 1 - self.step
        return replace(self, step=step, src=self.dst, dst=self.src, effect=effect)

    def in_lockstep(self, steps: Steps) -> Flows:
        """Returns the sends as one flow whose hops advance together."""
        # A pattern has one number for all switches.
        src = np.maximum(self.src, SWITCH)
        dst = np.maximum(self.dst, SWITCH)
        return lockstep_flow(src, dst, areas(self.region), steps)
