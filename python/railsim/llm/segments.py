"""A pass as a list of compute segments with collectives between them, and how the two overlap."""

from typing import NamedTuple

import numpy as np

from railsim.llm.groups import ProcessGroup
from railsim.llm.plan_table import Amount


class Segment(NamedTuple):
    """A stretch of compute, with any collective that brings its input or takes its output."""

    seconds: Amount
    weight_gradients: Amount = 0.0
    """The part of `seconds` that computes the weights' gradients. A schedule may defer it."""
    group: ProcessGroup | None = None
    op: str = ""
    size: Amount = 0.0
    """The collective's bytes. A plan with a size of zero has no collective here."""
    brings_input: bool = True
    """Whether the collective comes before the compute that does not overlap with it, or after."""
    overlapped_share: Amount = 0.0
    """The share of the compute that runs at the same time as the collective."""

    def times(self, factor: Amount) -> "Segment":
        """Scales the compute, and leaves the collective as it is."""
        return self._replace(
            seconds=self.seconds * factor, weight_gradients=self.weight_gradients * factor
        )


Segments = list[Segment]


class LayerPass(NamedTuple):
    """One pass through a layer."""

    recomputed: Segments
    """The forward work that a backward pass repeats before it starts."""
    main: Segments

    @property
    def segments(self) -> Segments:
        return self.recomputed + self.main


def compute_seconds(segments: Segments) -> Amount:
    return sum(segment.seconds for segment in segments)


def all_to_all_bytes(segments: Segments) -> Amount:
    """Adds up the sizes of the experts' all-to-alls."""
    return sum(segment.size for segment in segments if segment.group == "ep")


def spread_over_all_to_alls(segments: Segments, seconds: Amount) -> Segments:
    """Adds compute that overlaps with the all-to-alls, divided in proportion to their bytes.

    A plan that has no all-to-alls gets the seconds in a new segment at the end.
    """
    total_bytes = all_to_all_bytes(segments)
    per_byte = seconds / np.maximum(total_bytes, 1)

    def lengthened(segment: Segment) -> Segment:
        longer = segment.seconds + per_byte * segment.size
        return segment._replace(seconds=longer, overlapped_share=1.0)

    spread = [lengthened(segment) if segment.group == "ep" else segment for segment in segments]
    return [*spread, Segment(seconds * (total_bytes == 0))]


def paired_with_another_microbatch(segments: Segments, sm_share: float) -> Segments:
    """Rearranges a pass that shares its GPU with another microbatch's pass, as under DualPipe.

    In reality each pass's compute hides the other pass's all-to-alls. Here a pass hides its own
    all-to-alls instead: all its compute that does not yet overlap with a collective moves there.

    While tokens move, their kernels occupy the share `sm_share` of the multiprocessors. That costs
    as much as if compute stopped for the same share of each all-to-all. So each all-to-all is split
    in two, and no compute overlaps with the first part. A wait for the host needs no
    multiprocessors, so it can still overlap with that part.
    """
    has_all_to_alls = all_to_all_bytes(segments) > 0
    movable: Amount = 0.0
    remaining: Segments = []
    for segment in segments:
        already_overlapped = segment.seconds * segment.overlapped_share * (segment.size > 0)
        staying = np.where(has_all_to_alls, already_overlapped, segment.seconds)
        movable = movable + segment.seconds - staying
        share = np.where(has_all_to_alls, 1.0, segment.overlapped_share)
        remaining.append(segment._replace(seconds=staying, overlapped_share=share))
    *spread, leftover = spread_over_all_to_alls(remaining, movable)
    paired: Segments = []
    for before, segment in zip(remaining, spread, strict=True):
        if segment.group != "ep" or not sm_share:
            paired.append(segment)
            continue
        # Before the compute was spread, an all-to-all's seconds were all waits for the host.
        host_wait = np.minimum(before.seconds, sm_share * segment.seconds)
        rest = segment.seconds - host_wait
        paired.append(segment._replace(seconds=host_wait, size=segment.size * sm_share))
        paired.append(segment._replace(seconds=rest, size=segment.size * (1 - sm_share)))
    return [*paired, leftover]
