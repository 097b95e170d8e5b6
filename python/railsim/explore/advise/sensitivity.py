"""Why the first design wins, how surely, and what would change that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from railsim.explore.advise.requirements import Requirements
from railsim.training import model
from railsim.training.accuracy import kind_of, left_out_error

Row = dict[str, Any]
Retrial = Callable[[Sequence[Row], Requirements], list[Row]]
"""Appraises some designs again under other needs, and gives the feasible ones, best first."""

_TIE = 1e-9
_STANDING_FAULTS = 0.01


def measured_error(needs: Requirements) -> float:
    """The median error on published runs that the fit never saw, for the hardest kind of work."""
    if needs.jobs:
        return needs.jobs.error
    return max(left_out_error(kind_of(shape, "megatron")) for shape, _ in needs.mix)


def with_sensitivity(table: pl.DataFrame, needs: Requirements, retrial: Retrial) -> pl.DataFrame:
    """Adds how far each design is `behind` the first, `within_error`, and the reasons in `why`."""
    rows = table.to_dicts()
    reasons = [_case_for_the_first(rows, needs, retrial)]
    reasons += [f"Against the first, it {_contrast(row, rows[0])}." for row in rows[1:]]
    behind = 1 - pl.col(needs.measure) / rows[0][needs.measure]
    return table.with_columns(
        behind=behind, within_error=behind <= measured_error(needs), why=pl.Series(reasons)
    )


def _case_for_the_first(rows: list[Row], needs: Requirements, retrial: Retrial) -> str:
    first, error = rows[0], measured_error(needs)
    if len(rows) == 1:
        return f"{first['design']} is the only feasible design."
    rivals = _rivals(rows)
    does = "does the most work" if needs.jobs else "trains the most tokens"
    lines = [f"{first['design']} {does} for a dollar."]
    for rival in rivals:
        lead, contrast = _lead(first, rival, needs), _contrast(first, rival)
        if lead > error:
            verdict = f"It beats {rival['design']} by {lead:.2%}, beyond the model's error"
        else:
            verdict = f"It ties with {rival['design']}: {lead:.2%} is within the model's error"
        lines.append(f"{verdict}. It {contrast}.")
    lines.append(f"That error is {error:.1%}: the median on such runs that the fit never saw.")
    if not needs.jobs:
        lines.append("This is for one job on an empty fabric. For a shared cluster, give jobs.")
    elif (played := len(needs.jobs.jobs.programs)) < needs.jobs.n_given:
        lines.append(f"Of {needs.jobs.n_given:,} jobs it played {played}, without the smallest.")
    if needs.method == "analytic" and not needs.jobs:
        lines.append(
            "At this size the steps are timed in closed form, in which no two calls contend."
        )
    if first["notes"]:
        lines.append(first["notes"])
    return "\n".join([*lines, *_price_flips(rows), *_other_flips([first, *rivals], needs, retrial)])


def _lead(row: Row, other: Row, needs: Requirements) -> float:
    """By how much the other trails, as `behind` has it."""
    return max(float(1 - other[needs.measure] / row[needs.measure]), 0.0)


def _rivals(rows: list[Row]) -> list[Row]:
    """The runner-up, and the best design that differs in each of the main choices."""
    first, choices = rows[0], ("design", "network", "oversubscription", "domain")
    places = {
        next((place for place, row in enumerate(rows) if row[choice] != first[choice]), 0)
        for choice in choices
    }
    return [rows[place] for place in sorted(places - {0})]


def _contrast(row: Row, other: Row) -> str:
    dollars = _lifetime_dollars(row) / _lifetime_dollars(other) - 1
    time = row["time_to_train"] / other["time_to_train"] - 1
    costs = f"costs {_change(dollars, 'more', 'less')} with its electricity"
    return f"{costs} and takes {_change(time, 'more', 'less')} time"


def _change(share: float, more: str, less: str) -> str:
    return "the same" if abs(share) < 5e-4 else f"{abs(share):.1%} {more if share > 0 else less}"


def _lifetime_dollars(row: Row) -> float:
    return float(row["dollars"] + row["electricity_dollars"])


def _price_flips(rows: list[Row]) -> Iterator[str]:
    gpu = rows[0]["bill"][0]["where"]
    levers: dict[str, Callable[[Row], float]] = {
        "network parts": lambda row: row["network_dollars"],
        f"{gpu} GPUs": lambda row: row["bill"][0]["dollars"] * (row["bill"][0]["where"] == gpu),
        "electricity": lambda row: row["electricity_dollars"],
    }
    for name, spent in levers.items():
        flips = [
            f"{'below' if factor < 1 else 'above'} {factor:.3g} times the price, "
            f"{row['design']} wins"
            for factor, row in break_even(rows, spent)
        ]
        yield f"For {name}: {'; '.join(flips) or 'no price changes the winner'}."


def break_even(rows: list[Row], spent: Callable[[Row], float]) -> list[tuple[float, Row]]:
    """The nearest factors on one price, down and up, at which another design overtakes the first.

    Dollars a token are linear in the factor, so each rival's line crosses the first's once.
    """

    def per_token(row: Row) -> tuple[float, float]:
        return row["time_to_train"] * _lifetime_dollars(row), row["time_to_train"] * spent(row)

    (level, slope), crossings = per_token(rows[0]), []
    for row in rows[1:]:
        its_level, its_slope = per_token(row)
        if abs(slope - its_slope) > _TIE * level:
            crossings.append((1 + (its_level - level) / (slope - its_slope), row))
    down = max((one for one in crossings if 0 < one[0] < 1), key=lambda one: one[0], default=None)
    up = min((one for one in crossings if one[0] >= 1), key=lambda one: one[0], default=None)
    return [crossing for crossing in (down, up) if crossing]


def _other_flips(finalists: list[Row], needs: Requirements, retrial: Retrial) -> Iterator[str]:
    for change, changed in _changes(needs, finalists[0]["routing"]).items():
        if not (again := retrial(finalists, changed)):
            yield f"With {change}, neither it nor any of those rivals is feasible."
            continue
        best, *others = again
        own = [row for row in again if row["design"] == finalists[0]["design"]]
        if not own:
            yield f"With {change}, it is not feasible, and {best['design']} is."
        elif not others:
            yield f"With {change}, it alone is feasible."
        else:
            rival, is_ahead = (others[0], True) if best is own[0] else (best, False)
            lead = _lead(best, others[0] if is_ahead else own[0], changed)
            tie = ": a tie" * (lead <= measured_error(changed))
            stands = "leads" if is_ahead else "trails"
            yield f"With {change}, it {stands} {rival['design']} by {lead:.1%}{tie}."


def _changes(needs: Requirements, its_routing: str) -> dict[str, Requirements]:
    changes = {}
    if needs.jobs:
        other = "first_fit" if needs.jobs.placement == "packed" else "packed"
        changes[f"placement={other!r}"] = replace(needs, jobs=replace(needs.jobs, placement=other))
    else:
        has_experts = any(shape.experts for shape, _ in needs.mix)
        shape, smaller = (
            model("llama3-70b" if has_experts else "deepseek-v3"),
            max(needs.global_batch // 4, 1),
        )
        changes[f"a batch of {smaller:,}"] = replace(needs, global_batch=smaller)
        changes[f"{shape.name} to train"] = replace(needs, mix=((shape, 1.0),))
    relay = "nccl" if needs.relay in ("domain", "job") else "domain"
    changes[f"relay={relay!r}"] = replace(needs, relay=relay)
    # These two need every collective routed, which the largest clusters leave no time for.
    if needs.jobs or needs.method == "simulate":
        routing = "spray" if its_routing == "ecmp" else "ecmp"
        changes[f"routing={routing!r}"] = replace(
            needs, settings=replace(needs.settings, routing=routing)
        )
        faults = 0.0 if needs.faults else _STANDING_FAULTS
        changes[f"{faults:.0%} of the network's parts dead"] = replace(needs, faults=faults)
    return changes
