"""Finds the hosts and switches that the slow runs of a fleet have in common."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from railsim.diagnosis.fleet import HostSet, host_set_outcomes
from railsim.diagnosis.placement import HostMap
from railsim.diagnosis.verdict import Diagnosis
from railsim.fabric.survey.findings import Finding
from railsim.formats.clusters.host_lists import abbreviated_names, natural_order

_LOCATIONS_SCHEMA = pl.Schema(
    {
        "where": pl.String(),
        "switches": pl.List(pl.String()),
        "slow": pl.Int64(),
        "fast": pl.Int64(),
        "findings": pl.String(),
    }
)
# A part is blamed only if at least this share of the sets of hosts that use it are slow.
_SLOW_SHARE = 0.8
_TEMPLATE_BY_KIND = {
    "host": "the links of {}",
    "leaf": "{}",
    "uplinks": "the uplinks of {}",
    "upper switch": "{}",
}
_NAMES_SHOWN = 8


class _RoutePart(NamedTuple):
    """A part of the fabric that traffic passes."""

    kind: str
    """A key of `_TEMPLATE_BY_KIND`."""
    name: str
    """The name of the host or the switch."""


class FaultLocation(NamedTuple):
    """Parts that are blamed together. The same sets of hosts use them, so no run separates them."""

    where: str
    """The parts, in words."""
    switches: list[str]
    slow_sets: frozenset[HostSet]
    n_fast_sets: int
    findings: str | None
    """The findings at those parts that lie on the route of every slow set."""


def locate_faults(runs: Sequence[Diagnosis], host_map: HostMap) -> list[FaultLocation]:
    """Blames the part that explains the most slow sets of hosts, and repeats for the other sets."""
    outcomes = host_set_outcomes(runs)
    slow = frozenset(outcomes.slow)
    users_of_part: dict[_RoutePart, set[HostSet]] = defaultdict(set)
    for hosts in (*outcomes.slow, *outcomes.fast):
        for part in _parts_on_route(host_map, host_map.find_hosts(hosts)):
            users_of_part[part].add(hosts)
    # These are the parts that could be blamed, grouped by the sets of hosts that use them.
    parts_by_users = defaultdict(list)
    for part, users in users_of_part.items():
        if len(users & slow) >= _SLOW_SHARE * len(users):
            parts_by_users[frozenset(users)].append(part)

    locations = []
    unexplained = set(slow)
    while parts_by_users:
        best = max(parts_by_users, key=lambda users: (len(users & unexplained), -len(users - slow)))
        if not best & unexplained:
            break
        parts = parts_by_users.pop(best)
        locations.append(_location_of(host_map, parts, best & slow, len(best - slow)))
        unexplained -= best
    return locations


def locations_table(locations: Sequence[FaultLocation]) -> pl.DataFrame:
    rows = [
        (place.where, place.switches, len(place.slow_sets), place.n_fast_sets, place.findings)
        for place in locations
    ]
    return pl.DataFrame(rows, schema=_LOCATIONS_SCHEMA, orient="row")


def _parts_on_route(host_map: HostMap, hosts: HostSet) -> Iterator[_RoutePart]:
    route = host_map.route_among(hosts)
    names_by_kind = {
        "host": hosts,
        "leaf": route.leaves,
        "uplinks": route.via_uplinks_of,
        "upper switch": route.turning_points - route.leaves,
    }
    for kind, names in names_by_kind.items():
        yield from (_RoutePart(kind, name) for name in sorted(names, key=natural_order))


def _location_of(
    host_map: HostMap, parts: list[_RoutePart], slow_sets: frozenset[HostSet], n_fast_sets: int
) -> FaultLocation:
    """Describes parts that are blamed together. If some have findings, only those are named."""
    findings = _findings_at(host_map, parts, slow_sets)
    with_findings = {
        name
        for finding in findings
        for name in (finding.switch, *host_map.inventory.hosts_of(finding))
    }
    parts = [part for part in parts if part.name in with_findings] or parts
    phrases = []
    for kind, template in _TEMPLATE_BY_KIND.items():
        if names := [part.name for part in parts if part.kind == kind]:
            phrases.append(template.format(abbreviated_names(names, _NAMES_SHOWN)))
    switches = [part.name for part in parts if part.kind != "host"]
    switches += [end for finding in findings for end in (finding.switch, finding.peer) if end]
    return FaultLocation(
        where="; or ".join(phrases),
        switches=list(dict.fromkeys(switches)),
        slow_sets=slow_sets,
        n_fast_sets=n_fast_sets,
        findings="; ".join(finding.detail for finding in findings) or None,
    )


def _findings_at(
    host_map: HostMap, parts: list[_RoutePart], slow_sets: frozenset[HostSet]
) -> list[Finding]:
    """Lists the findings that touch any of the parts and lie on the route of every slow set."""
    on_each_route = [
        set(host_map.findings_among(host_map.find_hosts(hosts))) for hosts in slow_sets
    ]
    part_names = {part.name for part in parts}
    return [
        finding
        for finding in host_map.inventory.findings
        if all(finding in on_route for on_route in on_each_route)
        and part_names & {finding.switch, finding.peer, *host_map.inventory.hosts_of(finding)}
    ]
