"""Finds the hosts and switches that the slow runs of a fleet have in common."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from railsim.diagnosis.fleet import Team, outcomes_of
from railsim.diagnosis.placement import HostMap
from railsim.diagnosis.verdict import Diagnosis
from railsim.formats.clusters.host_lists import natural_order, some_names

LOCATIONS = pl.Schema(
    {"where": pl.String(), "switches": pl.List(pl.String()), "slow": pl.Int64()}
    | {"fast": pl.Int64(), "findings": pl.String()}
)
# Of the teams that pass a part, at least this share must be slow for it to be blamed.
_MOSTLY = 0.8
_WORDS = {"host": "the links of {}", "leaf": "{}", "uplinks": "the uplinks of {}", "top": "{}"}
_NAMES_SHOWN = 8


class _Waypoint(NamedTuple):
    kind: str
    name: str


class Location(NamedTuple):
    """Parts that the same teams pass, so that the runs cannot tell them apart."""

    where: str
    switches: list[str]
    slow: frozenset[Team]
    fast: int
    findings: str | None
    """What the operator's file shows on the route of all those slow teams."""


def locate(runs: Sequence[Diagnosis], hosts: HostMap) -> list[Location]:
    """Takes the part that explains most slow teams, and then does so again for those left."""
    outcomes = outcomes_of(runs)
    passing: dict[_Waypoint, set[Team]] = defaultdict(set)
    for team in (*outcomes.slow, *outcomes.fast):
        for part in _parts(hosts, hosts.team(team)):
            passing[part].add(team)
    slow, alike = frozenset(outcomes.slow), defaultdict(list)
    for part, teams in passing.items():
        if len(teams & slow) >= _MOSTLY * len(teams):
            alike[frozenset(teams)].append(part)
    found, unexplained = [], set(slow)
    while alike:
        best = max(alike, key=lambda teams: (len(teams & unexplained), -len(teams - slow)))
        if not best & unexplained:
            break
        found.append(_location(hosts, alike.pop(best), best & slow, len(best - slow)))
        unexplained -= best
    return found


def locations_table(locations: Sequence[Location]) -> pl.DataFrame:
    rows = [(one.where, one.switches, len(one.slow), one.fast, one.findings) for one in locations]
    return pl.DataFrame(rows, schema=LOCATIONS, orient="row")


def _parts(hosts: HostMap, team: Team) -> Iterator[_Waypoint]:
    route = hosts.route(team)
    names = {"host": team, "leaf": route.leaves, "uplinks": route.climbing}
    names["top"] = route.tops - route.leaves
    for kind, own in names.items():
        yield from (_Waypoint(kind, name) for name in sorted(own, key=natural_order))


def _location(hosts: HostMap, parts: list[_Waypoint], slow: frozenset[Team], fast: int) -> Location:
    """A finding on one of the parts singles that part out."""
    met = [set(hosts.findings_on(hosts.team(team))) for team in slow]
    named = {part.name for part in parts}
    shown = [
        one
        for one in hosts.inventory.findings
        if all(one in own for own in met)
        and named & {one.switch, one.peer, *hosts.inventory.hosts_of(one)}
    ]
    if (
        ends := {end for one in shown for end in (one.switch, *hosts.inventory.hosts_of(one))}
        & named
    ):
        parts = [part for part in parts if part.name in ends]
    by_kind = {kind: [part.name for part in parts if part.kind == kind] for kind in _WORDS}
    where = "; or ".join(
        _WORDS[kind].format(some_names(names, _NAMES_SHOWN))
        for kind, names in by_kind.items()
        if names
    )
    switches = [part.name for part in parts if part.kind != "host"]
    switches += [end for one in shown for end in (one.switch, one.peer) if end]
    details = "; ".join(one.detail for one in shown) or None
    return Location(where, list(dict.fromkeys(switches)), slow, fast, details)
