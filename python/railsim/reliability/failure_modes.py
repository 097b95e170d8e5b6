"""Lists what can fail in a long run: how often, for how long, and with what effect on the job."""

from collections.abc import Mapping
from typing import NamedTuple

from railsim._base.checks import finite_number
from railsim._base.choices import SparePolicy
from railsim._base.resources import data_table
from railsim._base.toml_files import with_known_keys
from railsim._base.units import DAY, parse_time
from railsim.fabric import Cluster
from railsim.reliability.components import (
    Component,
    count_domains_hit,
    network_components,
    step_slowdown,
)
from railsim.reliability.spares import REMOTE_SPARE_POLICIES, replacement_slowdown
from railsim.training import Step


class FailureMode(NamedTuple):
    """One kind of failure, and what it does to the job."""

    name: str
    rate: float
    """The failures per second among all the job's parts of this kind."""
    mean_repair_time: float
    stops_job: bool
    slowdown: float = 1.0
    """The step's time until the repair, divided by its healthy time."""
    gpus_lost: int = 0
    """How many GPUs of one domain the failure takes."""
    domains_lost: int = 0
    is_switch: bool = False
    accumulates: bool = False
    """Whether the job works around the fault, so that its slowdown adds to that of other faults."""


class FailureRates(NamedTuple):
    """How often each category of part fails, and how long it takes to repair."""

    per_second: dict[str, float]
    """The failure rate of a single part."""
    mean_repair_time: dict[str, float]

    @staticmethod
    def checked(
        rates: Mapping[str, float] | None = None, repairs: Mapping[str, float | str] | None = None
    ) -> "FailureRates":
        """Takes the figures of `data/failures.csv`, and overrides them with the user's."""
        rows = data_table("failures.csv").to_dicts()
        per_second = {
            row["part"]: row["failures"] / row["among"] / row["days"] / DAY for row in rows
        }
        repair_time = {row["part"]: row["repair_hours"] * 3600.0 for row in rows}
        if rates is not None:
            for part, per_day in with_known_keys("rates", rates, per_second).items():
                per_second[part] = finite_number(f"rates[{part!r}]", per_day, most=1e6) / DAY
        if repairs is not None:
            for part, time in with_known_keys("repairs", repairs, repair_time).items():
                repair_time[part] = parse_time(f"repairs[{part!r}]", time)
        return FailureRates(per_second, repair_time)


def failure_modes(
    cluster: Cluster, step: Step, rates: FailureRates, policy: SparePolicy, recover: bool
) -> list[FailureMode]:
    """Lists the job's failure modes, and times the step once under each kind of damage."""
    slowdown_with_spare = replacement_slowdown(cluster, step, policy)

    def server_failure(category: str, gpus_lost: int) -> FailureMode:
        return FailureMode(
            name=category,
            rate=step.plan.n_gpus * rates.per_second[category],
            mean_repair_time=rates.mean_repair_time[category],
            stops_job=True,
            slowdown=slowdown_with_spare if gpus_lost else 1,
            gpus_lost=gpus_lost,
            accumulates=gpus_lost > 0 and policy in REMOTE_SPARE_POLICIES,
        )

    modes = [
        server_failure("gpu", gpus_lost=1),
        server_failure("host", gpus_lost=min(cluster.domain.host_size, cluster.domain.size)),
        server_failure("software", gpus_lost=0),
    ]
    modes += [
        _network_failure(cluster, step, rates, component, recover)
        for component in network_components(cluster, near_gpu=int(step.gpus.flat[0]))
        if rates.per_second[component.category]
    ]
    return [mode for mode in modes if mode.rate]


def stop_rate(cluster: Cluster, n_gpus: int, rates: FailureRates) -> float:
    """Returns how often per second a job of this size stops. It counts parts, and times nothing."""
    network_stops = sum(
        component.count * rates.per_second[component.category]
        for component in network_components(cluster)
        if component.breaks_connections
    )
    server_stops_per_gpu = sum(rates.per_second[part] for part in ("gpu", "host", "software"))
    return n_gpus * (network_stops / cluster.n_gpus + server_stops_per_gpu)


def _network_failure(
    cluster: Cluster, step: Step, rates: FailureRates, component: Component, recover: bool
) -> FailureMode:
    damaged = cluster.fail(**component.example_fault, recover=recover)
    slowdown = step_slowdown(damaged, step)
    cuts_gpus_off = slowdown is None
    # The job is taken to use the same share of these parts as of the GPUs.
    parts_in_use = component.count * step.plan.n_gpus / cluster.n_gpus
    return FailureMode(
        name=component.name,
        rate=parts_in_use * rates.per_second[component.category],
        mean_repair_time=rates.mean_repair_time[component.category],
        stops_job=component.breaks_connections or cuts_gpus_off,
        slowdown=max(slowdown or 1.0, 1.0),
        domains_lost=count_domains_hit(cluster, damaged) if cuts_gpus_off else 0,
        is_switch=component.category == "switch",
        accumulates=not cuts_gpus_off,
    )
