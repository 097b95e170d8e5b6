"""Diagnoses one run, and writes the sentences of its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from railsim._base.units import format_bandwidth, format_size, format_time
from railsim.diagnosis.cause_matching import (
    CAUSES_SCHEMA,
    CauseEstimate,
    ObservedRun,
    causes_table,
    fitting_causes,
)
from railsim.diagnosis.channels import (
    MAX_BYTES_PER_CHANNEL,
    SEND_CHANNELS,
    channel_times,
    channels_used,
)
from railsim.diagnosis.comparison import MATCH_FACTOR, TIMES_SCHEMA, RateStatus, RunComparison
from railsim.diagnosis.evidence import limiting_settings
from railsim.diagnosis.nccl_settings import allowed_algorithms

RunStatus = RateStatus | Literal["corrupt", "crashed", "unjoined", "mismatched", "unreadable"]
_ALGORITHMS_IN_WORDS = {
    "ring": "a ring",
    "tree": "a tree",
    "pat": "PAT",
    "in_switch": "reduction in the switches (NVLS or SHARP)",
}
_STALLS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The diagnosis of one run.

    Attributes:
        title: The run's operation, ranks and hardware.
        status: One word for the outcome. `rs.explain` lists the statuses.
        verdict: The outcome and its reasons, in a few sentences.
        size: The size in bytes at which the rate was judged, or None if no row could be judged.
        busbw: The measured bus bandwidth at that size, in bytes per second, or None.
        predicted_busbw: The predicted bus bandwidth at that size, or None.
        table: This run's rows of `Explanation.table`.
        causes: This run's rows of `Explanation.causes`. It is empty unless the run is slow.
        op: The operation, if it is known.
        ranks: The number of ranks, if it is known.
        hosts: The hosts that the log names.
        file: The log's path within its folder, or None unless a folder was explained.
        is_latency_bound: Whether latency, and not bandwidth, dominates the time at `size`.
    """

    title: str
    status: RunStatus
    verdict: str
    size: float | None = None
    busbw: float | None = None
    predicted_busbw: float | None = None
    table: pl.DataFrame = field(default_factory=TIMES_SCHEMA.to_frame)
    causes: pl.DataFrame = field(default_factory=CAUSES_SCHEMA.to_frame)
    op: str | None = None
    ranks: int | None = None
    hosts: tuple[str, ...] = ()
    file: str | None = None
    is_latency_bound: bool = False


def diagnose(observed: ObservedRun, runs_in_file: Sequence[ObservedRun]) -> Diagnosis:
    """Judges a run by its rate. The other runs of its file can rule causes out."""
    comparison = observed.comparison
    run = comparison.run
    domain = comparison.prediction.domain
    confirmed = observed.confirmed_causes()
    status = comparison.status
    # If the run passes only on a guess that NCCL chose a slower algorithm, a confirmed fault that
    # gives the same rate is the better explanation.
    passes_on_a_guess = (
        status == "healthy" and comparison.matching_algorithm != comparison.fastest_algorithm
    )
    if passes_on_a_guess and any(cause.matches_rate for cause in confirmed):
        status = "slow"
    estimates = observed.all_causes(runs_in_file) if status == "slow" else []

    sentences = [
        _describe_rate(comparison, status),
        _describe_settings(observed),
        _describe_channel_limit(comparison),
    ]
    if status == "slow":
        sentences += _describe_causes(estimates, comparison)
        for quote in limiting_settings(observed.statements):
            sentences.append(f"A setting may also limit the rate ({quote}).")
        if not any(estimate.is_miswiring for estimate in estimates):
            sentences.append(observed.route_sentence)
    else:
        sentences += map(_mention_cause, confirmed)
    return Diagnosis(
        title=f"{run.op} on {run.ranks:,} ranks, {run.count_domains(domain):,} × {domain.name}",
        status=status,
        verdict=" ".join(filter(None, sentences)),
        size=comparison.size,
        busbw=comparison.busbw,
        predicted_busbw=comparison.predicted_busbw,
        table=comparison.table(),
        causes=causes_table(estimates, comparison.busbw),
        op=run.op,
        ranks=run.ranks,
        is_latency_bound=comparison.is_latency_bound,
    )


def with_status(diagnosis: Diagnosis, status: RunStatus, reason: str) -> Diagnosis:
    """Gives a run a status that matters more than its rate. The verdict starts with the reason."""
    on_the_rate = diagnosis.verdict.replace("Healthy: ", "The run's ", 1)
    return replace(diagnosis, status=status, verdict=f"{reason} {on_the_rate}")


def _describe_rate(comparison: RunComparison, status: RateStatus) -> str:
    """Writes the start of a verdict, which has the status and the measured and predicted rates."""
    busbw = comparison.busbw
    predicted = comparison.predicted_busbw
    algorithm = comparison.matching_algorithm
    rates = f"busbw is {format_bandwidth(busbw)} at {format_size(comparison.size)}, "
    if status in ("healthy", "stalled") and algorithm and algorithm != comparison.fastest_algorithm:
        of_algorithm = comparison.busbw_of(algorithm)
        rates += (
            f"{busbw / of_algorithm:.0%} of the {format_bandwidth(of_algorithm)} that "
            f"{_in_words(algorithm)} gives. NCCL may have chosen that algorithm, although "
            f"{_in_words(comparison.fastest_algorithm)} would give {format_bandwidth(predicted)}."
        )
    else:
        rates += f"{busbw / predicted:.0%} of the predicted {format_bandwidth(predicted)}."
    match status:
        case "healthy":
            return f"Healthy: {rates}"
        case "slow":
            return f"Slow: {rates}"
        case "stalled":
            return f"Stalled: {_describe_stalls(comparison)} Apart from that, {rates}"
        case "inconclusive":
            return (
                f"Inconclusive: {rates} At sizes this small, latency hides the bandwidth. Run the "
                "test again with larger sizes, as in -e 8G."
            )
        case "impossible":
            return (
                f"Faster than this hardware allows: {rates} Check the domain, its NICs and the "
                "number of ranks, and whether the network's switches reduce (SHARP)."
            )


def _describe_stalls(comparison: RunComparison) -> str:
    run = comparison.run
    predicted = comparison.predicted_times
    worst_first = sorted(comparison.stalled_rows, key=lambda row: predicted[row] / run.times[row])
    stalls = "; ".join(
        f"{format_size(run.sizes[row])} took {format_time(run.times[row])} instead of the "
        f"predicted {format_time(predicted[row])}"
        for row in sorted(worst_first[:_STALLS_SHOWN])
    )
    if not_shown := len(worst_first[_STALLS_SHOWN:]):
        stalls += f", and {not_shown} more {'size' if not_shown == 1 else 'sizes'} stalled"
    return (
        f"{stalls}. Run the test again. If the same sizes stall, suspect NCCL's tuning. If other "
        "sizes stall, suspect retransmissions or other jobs."
    )


def _describe_channel_limit(comparison: RunComparison) -> str:
    """Explains the dip in the rate at sizes for which NCCL gives a send few channels, if any."""
    run = comparison.run
    on_channels = channel_times(comparison.prediction.cluster, run, run.sizes)
    is_limited = np.isclose(on_channels, comparison.predicted_times, atol=0)
    if not is_limited.any():
        return ""
    fewest_channels = channels_used(run.ranks, run.sizes)[is_limited].min()
    return (
        f"A lower rate is normal up to {format_size(run.sizes[is_limited].max())}. NCCL starts "
        f"each pair of ranks on {fewest_channels:.0f} of its {SEND_CHANNELS} channels, and adds "
        f"more only when each channel would carry over {format_size(MAX_BYTES_PER_CHANNEL)}."
    )


def _describe_settings(observed: ObservedRun) -> str:
    """Says which algorithm the prediction is for, if the log's settings restrict NCCL's choice."""
    comparison = observed.comparison
    _, quotes = allowed_algorithms(observed.statements, comparison.run.op)
    if not quotes or comparison.run.op in ("all_to_all", "send_recv"):
        return ""
    text = (
        f"The prediction is for {_in_words(comparison.fastest_algorithm)}, under the log's "
        f"settings ({'; '.join(quotes)})."
    )
    best_busbw, best_algorithm = comparison.prediction.best_without_settings(comparison.size)
    if best_busbw > comparison.predicted_busbw * MATCH_FACTOR:
        text += (
            f" Without those settings, {_in_words(best_algorithm)} would give "
            f"{format_bandwidth(best_busbw)}."
        )
    return text


def _describe_causes(estimates: list[CauseEstimate], comparison: RunComparison) -> list[str]:
    """Names the causes that explain a slow run, or says that no cause does."""
    fitting = fitting_causes(estimates, comparison.busbw)
    confirmed = [cause for cause in fitting if cause.is_confirmed]
    sentences = list(map(_describe_confirmed_cause, confirmed))
    if any(cause.is_severe_enough_for(comparison.busbw) for cause in confirmed):
        return sentences
    if confirmed:
        sentences.append("That alone would not make the run this slow.")
    inferred = [cause.name for cause in fitting if not cause.is_confirmed]
    if len(inferred) > 1:
        sentences.append(f"This run cannot tell these causes apart: {'; '.join(inferred)}.")
    elif inferred:
        sentences.append(f"Only one of the simulated causes gives this rate: {inferred[0]}.")
    elif any(cause.objection and cause.matches_rate for cause in estimates):
        sentences.append(
            "The rest of the log rules out every simulated cause that gives this rate."
        )
        if comparison.run.op == "send_recv":
            sentences.append(
                "NCCL gives each pair of ranks only a few channels, so try raising "
                "NCCL_NCHANNELS_PER_NET_PEER."
            )
    else:
        sentences.append("None of the simulated causes gives this rate by itself.")
    return sentences


def _describe_confirmed_cause(cause: CauseEstimate) -> str:
    if cause.is_miswiring:
        return f"The fabric's file states a cause: {cause.name}."
    return f"The log states a cause: {cause.name} ({cause.quote})."


def _mention_cause(cause: CauseEstimate) -> str:
    """Mentions a confirmed fault in a run that was not judged slow."""
    if cause.is_miswiring:
        return f"The fabric's file also shows that {cause.name}."
    return f"The log also shows {cause.name} ({cause.quote})."


def _in_words(algorithm: str) -> str:
    return _ALGORITHMS_IN_WORDS.get(algorithm, f"the {algorithm} algorithm")
