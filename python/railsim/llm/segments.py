"""A pass as stretches of compute with collectives between them, and how the two overlap."""

from typing import NamedTuple

import numpy as np

from railsim.llm.groups import Group
from railsim.llm.plan_table import Amount


class Segment(NamedTuple):
    """A stretch of compute, and any collective that feeds it its input or drains its output."""

    seconds: Amount
    deferred: Amount = 0.0
    """The part of `seconds` that forms the weights' gradients."""
    group: Group | None = None
    op: str = ""
    size: Amount = 0.0
    """Where it is zero there is no collective."""
    feeds: bool = True
    beside: Amount = 0.0
    """The share of the compute that runs while the collective does."""

    def times(self, factor: Amount) -> "Segment":
        return self._replace(seconds=self.seconds * factor, deferred=self.deferred * factor)


Block = list[Segment]


def busy_seconds(block: Block) -> Amount:
    return sum(one.seconds for one in block)


def exchanged_bytes(block: Block) -> Amount:
    """The sum of the sizes of the experts' all-to-alls."""
    return sum(one.size for one in block if one.group == "ep")


def beside_exchanges(block: Block, seconds: Amount) -> Block:
    """Spreads more seconds over the block's all-to-alls, in proportion to their bytes.

    A block without all-to-alls gets the seconds at its end.
    """
    exchanged = exchanged_bytes(block)
    per_byte = seconds / np.maximum(exchanged, 1)

    def lengthened(exchange: Segment) -> Segment:
        return exchange._replace(seconds=exchange.seconds + per_byte * exchange.size, beside=1.0)

    spread = [lengthened(one) if one.group == "ep" else one for one in block]
    return [*spread, Segment(seconds * (exchanged == 0))]


def beside_another(block: Block, held: float) -> Block:
    """A pass that shares its GPU with another microbatch's pass, as under DualPipe.

    Each pass's compute hides the other's all-to-alls. Here the pass's own compute stands in for
    the other's: all the compute that hides nothing yet moves beside the all-to-alls.

    While tokens move, their kernels hold the share `held` of the multiprocessors. Compute loses as
    much as if it stood still for that share of each all-to-all, so no compute runs beside that
    share. A wait for the host, which an all-to-all may already have beside it, still does.
    """
    has_exchanges = exchanged_bytes(block) > 0
    spare: Amount = 0.0
    left: Block = []
    for one in block:
        stays = np.where(has_exchanges, one.seconds * one.beside * (one.size > 0), one.seconds)
        spare = spare + one.seconds - stays
        left.append(one._replace(seconds=stays, beside=np.where(has_exchanges, 1.0, one.beside)))
    paired: Block = []
    for before, one in zip([*left, None], beside_exchanges(left, spare), strict=True):
        if before is None or one.group != "ep" or not held:
            paired.append(one)
            continue
        idle = np.minimum(before.seconds, held * one.seconds)
        paired.append(one._replace(seconds=idle, size=one.size * held))
        paired.append(one._replace(seconds=one.seconds - idle, size=one.size * (1 - held)))
    return paired
