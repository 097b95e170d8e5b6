"""Estimates goodput, which is the share of a long run that ends up as useful training."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
import polars as pl

from railsim._base.checks import finite_number, one_of, true_or_false, whole_number
from railsim._base.choices import SparePolicy
from railsim._base.errors import TooLargeError
from railsim._base.notes import notes_in_one_cell
from railsim._base.progress import Progress, with_progress
from railsim._base.units import DAY, parse_time
from railsim.fabric import Cluster
from railsim.reliability.combined_faults import CombinedFaults, FaultCounts
from railsim.reliability.failure_modes import FailureMode, FailureRates, failure_modes, stop_rate
from railsim.reliability.trials import LongRunSettings, periods_between_events, play_trial
from railsim.training import Model, Plan, train_step

# These two times, in seconds, are assumptions.
_CHECKPOINT_TIME = 30.0
_RESTART_TIME = 300.0
MAX_FAILURES = 10_000_000
# The states of damage that the engine times are chosen from this many trials.
_SAMPLE_TRIALS = 20


@Progress("Simulating failures")
def goodput(
    cluster: Cluster,
    model: Model | str,
    plan: Plan,
    *,
    days: float = 30,
    trials: int = 200,
    seed: int = 0,
    checkpoint: float | str = _CHECKPOINT_TIME,
    interval: float | str | None = None,
    restart: float | str = _RESTART_TIME,
    policy: SparePolicy = "spare_domain",
    spares: int | None = None,
    spare_switches: int = 0,
    rates: Mapping[str, float] | None = None,
    repairs: Mapping[str, float | str] | None = None,
    recover: bool = True,
) -> pl.DataFrame:
    """Simulates a long training run under random failures, and says where its time goes.

    Goodput is the training that gets done, divided by what a run with no failures and no
    checkpoints would do. Each trial starts healthy, and parts fail independently at constant rates.
    A stop loses the work since the last checkpoint, and a repaired part is back in use at once.

    - A failed "gpu" or "host" stops the job, and is replaced by `policy` until its repair.
    - A "software" failure only stops the job.
    - A failed "nic" stops the job, and slows the step until its repair.
    - A failed "link" or "switch" slows the step until its repair. It also stops the job if it is a
      NIC's only way into the network. Domains that it cuts off are replaced by spare domains.

    Args:
        cluster: The cluster to train on.
        model: A `Model` or its name.
        plan: How the model is split over the GPUs.
        days: The length of the run.
        trials: How many times the run is simulated, each time with other failures.
        seed: The seed of the random failures. The same seed gives the same table.
        checkpoint: How long a checkpoint takes, in seconds or as text such as "1min". The default
            of 30 s is an assumption.
        interval: The training time between two checkpoints. The default is Young and Daly's
            √(2CM), for a checkpoint time C and a mean time between stops M.
        restart: How long a restart takes. The default of 5 minutes is an assumption.
        policy: How a lost GPU is replaced: "spare_domain", "same_rail", "any_gpu", "optical" or
            "drop_replica", as in `rs.replace_failed`. Under "optical", a domain that has used up
            its idle GPUs takes a spare domain.
        spares: The number of spare domains, which stand outside the plan. With none left, the job
            waits for a repair. By default they are unlimited.
        spare_switches: The number of spare switches. A spare is swapped in within an hour, and the
            failed switch becomes a spare after its repair.
        rates: The failures per day of a single part, by "gpu", "host", "software", "nic", "link" or
            "switch". The rates of "host" and "software" are per GPU. A part that is left out keeps
            the rate of a published fleet.
        repairs: The mean times to repair, by the same keys, in seconds or as text such as "12h".
            The defaults are from published fleets, except that of "switch", which is an assumption.
            Repair times are drawn with the long tail of a real fleet's trace.
        recover: Whether software rebalances traffic around faults, as in `Cluster.fail`.

    Returns:
        A table with a row for each `trial`. Its next six columns are shares of the run's time, and
        add up to 1.

        - `goodput` is the training that was kept, counted at full speed.
        - `slowed` is the extra time that this training took because of faults.
        - `checkpointing` is the time spent writing checkpoints.
        - `redone` is the training time that stops threw away.
        - `restarting` is the time spent restarting.
        - `waiting` is the time in which the job could not run, as when no spare was left.
        - `stops` counts how often the job stopped.
        - `notes` has the notes of the step, such as that the plan does not fit in memory.

    Raises:
        InputError: If all the trials together would have more than 10,000,000 failures.

    Example:
        If each of 16 GPUs fails once in 10 days, the job stops about 50 times in a month.

        >>> cluster = rs.rail_only("dgx-h100", gpus=16)
        >>> plan = rs.Plan(tp=8, dp=2, global_batch=16)
        >>> runs = rs.goodput(cluster, "llama3-8b", plan, trials=20, rates={"gpu": 0.1})
        >>> round(runs["stops"].mean()), round(runs["goodput"].mean(), 2)
        (50, 0.96)
    """
    duration = finite_number("days", days, least=1e-6, most=36_500) * DAY
    trials = whole_number("trials", trials, most=1_000_000)
    seed = whole_number("seed", seed, least=0)
    checkpoint_time = parse_time("checkpoint", checkpoint)
    restart_time = parse_time("restart", restart)
    interval = None if interval is None else parse_time("interval", interval)
    policy = one_of("policy", policy, get_args(SparePolicy))
    failure_rates = FailureRates.checked(rates, repairs)
    spare_domains = math.inf if spares is None else whole_number("spares", spares, least=0)
    spare_switches = whole_number("spare_switches", spare_switches, least=0)

    step = train_step(cluster, model, plan)
    modes = failure_modes(cluster, step, failure_rates, policy, true_or_false("recover", recover))
    _refuse_too_many_failures(modes, duration, trials)
    if interval is None:
        stops_per_second = sum(mode.rate for mode in modes if mode.stops_job)
        interval = _young_daly_interval(stops_per_second, checkpoint_time)
    _, gpus_per_domain = np.unique_counts(cluster.fabric.domain_of[step.gpus])
    settings = LongRunSettings(
        duration=duration,
        checkpoint_interval=min(max(interval, 1e-3), 2 * duration),
        checkpoint_time=checkpoint_time,
        restart_time=restart_time,
        policy=policy,
        spare_domains=spare_domains,
        spare_switches=spare_switches,
        n_domains=len(gpus_per_domain),
        domain_size=cluster.domain.size,
        n_replicas=plan.dp,
        idle_gpus_per_domain=cluster.domain.size - int(gpus_per_domain.max()),
    )
    time_by_state = _time_by_state(modes, settings, min(trials, _SAMPLE_TRIALS), seed)
    combined = CombinedFaults.measured(step, modes, time_by_state, cluster, policy, recover, seed)

    rows = []
    for trial in with_progress(range(trials), "trials"):
        account = play_trial(modes, settings, combined, np.random.default_rng([seed, trial]))
        shares = {use: min(max(time / duration, 0.0), 1.0) for use, time in account.seconds.items()}
        rows.append({"trial": trial, **shares, "stops": account.stops})
    return pl.DataFrame(rows).with_columns(notes=pl.lit(notes_in_one_cell(step.notes), pl.String))


def expected_goodput(cluster: Cluster, gpus: int) -> float:
    """Returns the goodput of a job on so many GPUs by Daly's closed form, at the default rates.

    It counts what the stops cost, but not the slower steps while a part waits for its repair.
    """
    stops_per_second = stop_rate(cluster, gpus, FailureRates.checked())
    interval = _young_daly_interval(stops_per_second, _CHECKPOINT_TIME)
    return (
        stops_per_second
        * interval
        / math.exp(stops_per_second * _RESTART_TIME)
        / math.expm1(stops_per_second * (interval + _CHECKPOINT_TIME))
    )


def _young_daly_interval(stops_per_second: float, checkpoint_time: float) -> float:
    """Returns √(2CM), for a checkpoint time C and a mean time between stops M."""
    return math.sqrt(2 * checkpoint_time / stops_per_second) if stops_per_second else math.inf


def _time_by_state(
    modes: Sequence[FailureMode], settings: LongRunSettings, trials: int, seed: int
) -> dict[FaultCounts, float]:
    """Adds up how long the first trials spend in each state of damage."""
    seconds: dict[FaultCounts, float] = defaultdict(float)
    for trial in with_progress(range(trials), "trials"):
        random = np.random.default_rng([seed, trial])
        for time, damage, _ in periods_between_events(modes, settings, random):
            seconds[damage.fault_counts] += time
    return seconds


def _refuse_too_many_failures(modes: Sequence[FailureMode], duration: float, trials: int) -> None:
    failures = sum(mode.rate for mode in modes) * duration * trials
    if failures > MAX_FAILURES:
        raise TooLargeError(
            f"trials={trials} and days={duration / DAY:g} would play about {failures:,.0f} "
            f"failures, and the limit is {MAX_FAILURES:,}. Use fewer trials or days."
        )
