"""The diagnosis of one run, and its words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.diagnosis.channels import CHANNELS, LARGEST_PART, channels_of, least_times
from railsim.diagnosis.comparison import NEAR, TABLE, Comparison, Pace
from railsim.diagnosis.evidence import limits_in
from railsim.diagnosis.settings import allowed_by
from railsim.diagnosis.suspects import CAUSES, Case, Suspect, fitting, table_of

Status = Pace | Literal["corrupt", "crashed", "unjoined", "mismatched", "unreadable"]
_IN_WORDS = {
    "ring": "a ring",
    "tree": "a tree",
    "pat": "PAT",
    "in_switch": "reduction in the switches (NVLS or SHARP)",
}
_STALLS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """One run. `size`, `busbw` and `predicted_busbw` are those of the row it was judged by.

    They are None if it has no rows that could be judged.
    """

    title: str
    status: Status
    verdict: str
    size: float | None = None
    busbw: float | None = None
    predicted_busbw: float | None = None
    table: pl.DataFrame = field(default_factory=TABLE.to_frame)
    causes: pl.DataFrame = field(default_factory=CAUSES.to_frame)
    """Nearest first. Empty unless the run is slow."""
    op: str | None = None
    ranks: int | None = None
    hosts: tuple[str, ...] = ()
    """Those that its log names."""
    file: str | None = None
    is_ruled_by_latency: bool = False

    def overruled(self, status: Status, finding: str) -> "Diagnosis":
        """With a finding that outranks its rate."""
        rate = self.verdict.replace("Healthy: ", "Its ", 1)
        return replace(self, status=status, verdict=f"{finding} {rate}")


def diagnose(case: Case, others: Sequence[Case]) -> Diagnosis:
    """`others` are the runs of the same file."""
    seen, stated = case.comparison, case.stated_suspects()
    run, domain, pace = seen.run, seen.prediction.domain, seen.pace
    # A fault that the log states outranks a guess at the algorithm.
    is_guessed = pace == "healthy" and seen.algorithm != seen.fastest
    if is_guessed and any(one.miss <= NEAR for one in stated):
        pace = "slow"
    suspects = case.suspects(others) if pace == "slow" else []
    words = [_finding(seen, pace), _forced(case), _few_channels(seen)]
    if pace == "slow":
        words += _blame(suspects, seen)
        words += [f"This may limit it too ({quote})." for quote in limits_in(case.stated)]
        words += [] if any(one.is_in_fabric for one in suspects) else [case.route]
    else:
        words += [_also_shown(one) for one in stated]
    return Diagnosis(
        title=f"{run.op} on {run.ranks:,} ranks, {run.count_domains(domain):,} × {domain.name}",
        status=pace,
        verdict=" ".join(filter(None, words)),
        size=seen.size,
        busbw=seen.busbw(),
        predicted_busbw=seen.busbw(seen.predicted),
        table=seen.table(),
        causes=table_of(suspects, seen.busbw()),
        op=run.op,
        ranks=run.ranks,
        is_ruled_by_latency=seen.is_ruled_by_latency,
    )


def _finding(seen: Comparison, pace: Pace) -> str:
    busbw, best = seen.busbw(), seen.busbw(seen.predicted)
    measured = f"busbw is {format_bandwidth(busbw)} at {format_size(seen.size)}"
    figures = f"{measured}, {busbw / best:.0%} of the predicted {format_bandwidth(best)}."
    if pace in ("healthy", "stalled") and seen.algorithm not in (None, seen.fastest):
        own = seen.busbw(seen.options[str(seen.algorithm)])
        figures = (
            f"{measured}, {busbw / own:.0%} of the {format_bandwidth(own)} that "
            f"{_in_words(str(seen.algorithm))} gives. NCCL may have chosen that, though "
            f"{_in_words(seen.fastest)} would give {format_bandwidth(best)}."
        )
    if pace == "stalled":
        return f"Stalled: {_stalls(seen)} Otherwise {figures}"
    return {
        "healthy": f"Healthy: {figures}",
        "slow": f"Slow: {figures}",
        "inconclusive": f"Inconclusive: {figures} Latency rules at such sizes. Run with -e 8G.",
        "impossible": f"Faster than this hardware allows: {figures} Check the domain, its "
        "NICs and the number of ranks, and whether the network's switches reduce (SHARP).",
    }[pace]


def _stalls(seen: Comparison) -> str:
    run, rows = seen.run, seen.stalls
    worst = sorted(sorted(rows, key=lambda n: seen.predicted[n] / run.times[n])[:_STALLS_SHOWN])
    each = "; ".join(
        f"{format_size(run.sizes[row])} took {format_time(run.times[row])}, where "
        f"{format_time(seen.predicted[row])} is predicted"
        for row in worst
    )
    more = f", and {len(rows) - len(worst)} more sizes stall" * (len(rows) > len(worst))
    return (
        f"{each}{more}. Run it again: a stall that stays points to NCCL's tuning, and one that "
        "moves to retransmissions or to other jobs."
    )


def _few_channels(seen: Comparison) -> str:
    """Says why the rate dips where NCCL gives a pair few channels, if the run has such a size."""
    run, cluster = seen.run, seen.prediction.cluster
    is_limited = np.isclose(least_times(cluster, run, run.sizes), seen.predicted, atol=0)
    if not is_limited.any():
        return ""
    channels = channels_of(run.ranks, run.sizes)
    fewest = channels[is_limited].min()
    return (
        f"A lower rate is normal up to {format_size(run.sizes[is_limited].max())}: NCCL starts a "
        f"pair on {fewest:.0f} of its {CHANNELS} channels, and adds more only when each would "
        f"carry over {format_size(LARGEST_PART)}."
    )


def _forced(case: Case) -> str:
    """What the log's settings leave to NCCL, if they narrow its choice."""
    seen = case.comparison
    _, quotes = allowed_by(case.stated, seen.run.op)
    if not quotes or seen.run.op in ("all_to_all", "send_recv"):
        return ""
    free, algorithm = seen.prediction.unforced(seen.size)
    cost = f" Without them, {_in_words(algorithm)} would give {format_bandwidth(free)}."
    return (
        f"The prediction is for {_in_words(seen.fastest)}, under the log's settings "
        f"({'; '.join(quotes)}).{cost * (free > seen.busbw(seen.predicted) * NEAR)}"
    )


def _blame(suspects: list[Suspect], seen: Comparison) -> list[str]:
    fit = fitting(suspects, seen.busbw())
    stated, names = [one for one in fit if one.stated], [one.name for one in fit if not one.stated]
    words = [f"{one.source} states a cause: {one.statement}." for one in stated]
    if stated and all(one.least > seen.busbw() * NEAR for one in stated):
        words.append("That alone would not make it so slow.")
    elif stated:
        return words
    if len(names) > 1:
        words.append(f"This run cannot tell these causes apart: {'; '.join(names)}.")
    elif names:
        words.append(f"Of the causes simulated, one gives that number: {names[0]}.")
    elif any(one.denied and one.miss <= NEAR for one in suspects):
        words.append("The rest of the log rules out every simulated cause that gives that number.")
        if seen.run.op == "send_recv":
            words.append("NCCL gives a pair few channels: try NCCL_NCHANNELS_PER_NET_PEER.")
    else:
        words.append("No single cause that was simulated gives that number.")
    return words


def _also_shown(cause: Suspect) -> str:
    return f"{cause.source} also shows{' that' if cause.is_in_fabric else ''} {cause.statement}."


def _in_words(algorithm: str) -> str:
    return _IN_WORDS.get(algorithm, f"the {algorithm} algorithm")
