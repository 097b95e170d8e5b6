"""Writes the notes on communication that cannot be simulated, since the trace lacks its sizes."""

from collections import defaultdict

from railsim._base.columns import sum_by_bin
from railsim._base.notes import ProblemNote
from railsim._base.units import format_time
from railsim.formats.traces.rank import RankTrace, unsized_kind


def unsized_notes(traces: list[RankTrace], total_time: float | None) -> list[str]:
    """Returns a note for each library, with its time per step as a mean over the traced ranks.

    `total_time` is the recorded time of all the steps together, if it is known.
    """
    seconds_by_library: dict[str, float] = defaultdict(float)
    for trace in traces:
        totals = sum_by_bin(trace.tag, trace.seconds, len(trace.tags))
        for tag, seconds in zip(trace.tags, totals.tolist(), strict=True):
            if kind := unsized_kind(tag):
                seconds_by_library[kind.split()[0]] += seconds / len(traces)
    notes: list[str] = []
    for library, seconds in seconds_by_library.items():
        share = f", or {seconds / total_time:.1%} of the step" if total_time else ""
        notes.append(
            ProblemNote(
                f"The trace does not say what some {library} kernels sent, so they keep their "
                f"recorded time on every network: {format_time(seconds / traces[0].steps)}{share}."
            )
        )
    return notes
