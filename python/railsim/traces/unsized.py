"""Says how much of a step is communication whose sizes the trace lacks."""

from collections import defaultdict

from railsim._base.columns import sum_by_bin
from railsim._base.units import format_time
from railsim.formats.traces.rank import RankTrace, unsized_kind


def unsized_notes(traces: list[RankTrace], span: float | None) -> list[str]:
    """A note for each library, with the mean of the ranks. `span` is the time of all steps."""
    by_library: dict[str, float] = defaultdict(float)
    for trace in traces:
        totals = sum_by_bin(trace.tag, trace.seconds, len(trace.tags))
        for tag, seconds in zip(trace.tags, totals.tolist(), strict=True):
            if kind := unsized_kind(tag):
                by_library[kind.split()[0]] += seconds / len(traces)
    notes = []
    for library, seconds in by_library.items():
        share = f", or {seconds / span:.1%} of the step" if span else ""
        notes.append(
            f"The trace does not say what some {library} kernels sent, so they keep their recorded "
            f"time on every network: {format_time(seconds / traces[0].steps)}{share}."
        )
    return notes
