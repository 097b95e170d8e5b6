"""Goodput: the share of a long run that ends up as training."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, one_of, true_or_false, whole_number
from railsim._base.choices import SparePolicy
from railsim._base.errors import TooLargeError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress, with_progress
from railsim._base.units import DAY, parse_time
from railsim.fabric import Cluster
from railsim.reliability.hazards import Fleet, Hazard, hazards_of, stop_rate
from railsim.reliability.pileups import Pileups, State
from railsim.reliability.spares import POLICIES
from railsim.reliability.trials import Regime, spells, trial
from railsim.training import Model, Plan, train_step

# Both are assumptions.
CHECKPOINT, RESTART = 30.0, 300.0
MAX_FAILURES = 10_000_000
# The states to time are chosen from this many trials.
_SURVEYED = 20


@Progress("Simulating failures")
def goodput(
    cluster: Cluster,
    model: Model | str,
    plan: Plan,
    *,
    days: float = 30,
    trials: int = 200,
    seed: int = 0,
    checkpoint: float | str = CHECKPOINT,
    interval: float | str | None = None,
    restart: float | str = RESTART,
    policy: SparePolicy = "spare_domain",
    spares: int | None = None,
    spare_switches: int = 0,
    rates: Mapping[str, float] | None = None,
    repairs: Mapping[str, float | str] | None = None,
    recover: bool = True,
) -> pl.DataFrame:
    """A seeded Monte Carlo of a long run: one row a trial.

    `goodput` is the training done, over what a run with no failures and no checkpoints would do.
    The other shares (`slowed`, `checkpointing`, `redone`, `restarting`, `waiting`) are the rest.

    Args:
        checkpoint, restart: how long each takes.
        interval: the work between checkpoints; Young and Daly's by default.
        policy: how a lost GPU is replaced, as in `replace_failed`.
        spares: spare domains, outside the plan; unlimited by default. Without one the job waits.
        spare_switches: one is swapped in within an hour, and is a spare again after the repair.
        rates: failures a day of one part, for any of gpu, host, software, nic, link and switch.
        repairs: mean times to repair, for the same parts. The times have a long tail.
    """
    duration = finite_number("days", days, least=1e-6, most=36_500) * DAY
    count, seed = (
        whole_number("trials", trials, most=1_000_000),
        whole_number("seed", seed, least=0),
    )
    saving, restarting = parse_time("checkpoint", checkpoint), parse_time("restart", restart)
    between = None if interval is None else parse_time("interval", interval)
    policy, fleet = one_of("policy", policy, POLICIES), Fleet.checked(rates, repairs)
    spare_domains = math.inf if spares is None else whole_number("spares", spares, least=0)
    switches = whole_number("spare_switches", spare_switches, least=0)
    step = train_step(cluster, model, plan)
    hazards = hazards_of(cluster, step, fleet, policy, true_or_false("recover", recover))
    _refuse_too_many(hazards, duration, count)
    if between is None:
        between = young_daly(sum(hazard.rate for hazard in hazards if hazard.stops), saving)
    _, held = np.unique_counts(cluster.fabric.domain_of[step.gpus])
    regime = Regime(
        duration=duration,
        interval=min(max(between, 1e-3), 2 * duration),
        checkpoint=saving,
        restart=restarting,
        policy=policy,
        spare_domains=spare_domains,
        spare_switches=switches,
        domains=len(held),
        domain_size=cluster.domain.size,
        replicas=plan.dp,
        spares_inside=cluster.domain.size - int(held.max()),
    )
    states = _time_by_state(hazards, regime, min(count, _SURVEYED), seed)
    pileups = Pileups.timed(step, hazards, states, cluster, policy, recover, seed)
    rows = []
    for which in with_progress(range(count), "trials"):
        sheet = trial(hazards, regime, pileups, np.random.default_rng([seed, which]))
        shares = {use: min(max(time / duration, 0.0), 1.0) for use, time in sheet.seconds.items()}
        rows.append({"trial": which, **shares, "stops": sheet.stops})
    return pl.DataFrame(rows).with_columns(notes=pl.lit(notes_in_one_cell(step.notes), pl.String))


def _time_by_state(
    hazards: Sequence[Hazard], regime: Regime, trials: int, seed: int
) -> dict[State, float]:
    seconds: dict[State, float] = defaultdict(float)
    for which in with_progress(range(trials), "trials"):
        for time, damage, _ in spells(hazards, regime, np.random.default_rng([seed, which])):
            seconds[damage.state] += time
    return seconds


def young_daly(stops: float, checkpoint: float) -> float:
    """The interval √(2CM), for a checkpoint time C and `stops` = 1 / M a second."""
    return math.sqrt(2 * checkpoint / stops) if stops else math.inf


def expected_goodput(cluster: Cluster, gpus: int) -> float:
    """Daly's closed form at the defaults. It counts the stops, and not the slow spells between."""
    stops = stop_rate(cluster, gpus, Fleet.checked())
    interval = young_daly(stops, CHECKPOINT)
    return (
        stops * interval / math.exp(stops * RESTART) / math.expm1(stops * (interval + CHECKPOINT))
    )


def _refuse_too_many(hazards: Sequence[Hazard], duration: float, trials: int) -> None:
    failures = sum(hazard.rate for hazard in hazards) * duration * trials
    if failures > MAX_FAILURES:
        raise TooLargeError(
            f"trials={trials} of days={duration / DAY:g} play about {failures:,.0f} failures, "
            f"and the limit is {MAX_FAILURES:,}. Use fewer trials or days."
        )
