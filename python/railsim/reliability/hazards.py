"""What can go wrong in a long run: how often, for how long, and with what effect."""

from collections.abc import Mapping
from typing import NamedTuple

from railsim._base.checks import finite_number
from railsim._base.choices import SparePolicy
from railsim._base.resources import data_table
from railsim._base.toml_files import with_known_keys
from railsim._base.units import DAY, parse_time
from railsim.fabric import Cluster
from railsim.reliability.blast import replacement_slowdown
from railsim.reliability.components import (
    Component,
    domains_touched,
    network_components,
    step_slowdown,
)
from railsim.reliability.spares import SPARES_ELSEWHERE
from railsim.training import Step


class Hazard(NamedTuple):
    name: str
    rate: float
    """Failures a second, over all its parts."""
    repair: float
    """The mean time."""
    stops: bool
    slowdown: float = 1.0
    """Of the step, until the repair."""
    gpus_lost: int = 0
    """From one domain."""
    domains_lost: int = 0
    is_switch: bool = False
    piles_up: bool = False
    """Whether the job runs on around it, so that it adds to other damage."""


class Fleet(NamedTuple):
    """By sort of part: failures a second of one part, and the mean time to repair it."""

    rate: dict[str, float]
    repair: dict[str, float]

    @staticmethod
    def checked(
        rates: Mapping[str, float] | None = None, repairs: Mapping[str, float | str] | None = None
    ) -> "Fleet":
        rows = data_table("failures.csv").to_dicts()
        rate = {row["part"]: row["failures"] / row["among"] / row["days"] / DAY for row in rows}
        repair = {row["part"]: row["repair_hours"] * 3600.0 for row in rows}
        for part, given in with_known_keys("rates", {} if rates is None else rates, rate).items():
            rate[part] = finite_number(f"rates[{part!r}]", given, most=1e6) / DAY
        for part, given in with_known_keys(
            "repairs", {} if repairs is None else repairs, rate
        ).items():
            repair[part] = parse_time(f"repairs[{part!r}]", given)
        return Fleet(rate, repair)


def hazards_of(
    cluster: Cluster, step: Step, fleet: Fleet, policy: SparePolicy, recover: bool
) -> list[Hazard]:
    """The engine times the step once under each kind of damage."""
    gpus, host = step.plan.n_gpus, min(cluster.domain.host_size, cluster.domain.size)
    slowdown = replacement_slowdown(cluster, step, policy)
    moves = policy in SPARES_ELSEWHERE
    hazards = [
        Hazard(
            sort,
            gpus * fleet.rate[sort],
            fleet.repair[sort],
            True,
            slowed,
            lost,
            piles_up=moves and lost > 0,
        )
        for sort, slowed, lost in [
            ("gpu", slowdown, 1),
            ("host", slowdown, host),
            ("software", 1, 0),
        ]
    ]
    hazards += [
        _network_hazard(cluster, step, fleet, part, recover)
        for part in network_components(cluster, int(step.gpus.flat[0]))
        if fleet.rate[part.sort]
    ]
    return [hazard for hazard in hazards if hazard.rate]


def stop_rate(cluster: Cluster, gpus: int, fleet: Fleet) -> float:
    """Stops a second of a job on this many GPUs, by counting alone."""
    breaking = (part for part in network_components(cluster) if part.breaks_connections)
    network = sum(part.count * fleet.rate[part.sort] for part in breaking) / cluster.n_gpus
    return gpus * (network + sum(fleet.rate[sort] for sort in ("gpu", "host", "software")))


def _network_hazard(
    cluster: Cluster, step: Step, fleet: Fleet, part: Component, recover: bool
) -> Hazard:
    damaged = cluster.fail(**part.example, recover=recover)
    slowdown = step_slowdown(damaged, step)
    return Hazard(
        name=part.name,
        rate=part.count * step.plan.n_gpus / cluster.n_gpus * fleet.rate[part.sort],
        repair=fleet.repair[part.sort],
        stops=part.breaks_connections or slowdown is None,
        slowdown=max(slowdown or 1.0, 1.0),
        domains_lost=0 if slowdown else domains_touched(cluster, damaged),
        is_switch=part.sort == "switch",
        piles_up=slowdown is not None,
    )
