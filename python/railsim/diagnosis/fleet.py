"""Compares many runs with each other, to find slow hosts and hosts that are slow only together.

The prediction may be wrong for a whole fleet, so a run counts as slow here if it lags behind the
best of its kind.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import polars as pl

from railsim.diagnosis.verdict import Diagnosis

KEEPS_UP = 0.85
"""Of the best rate. Equal hosts of one fleet differ by a few percent."""
HOSTS = pl.Schema(
    {"host": pl.String(), "group": pl.Int64(), "suspect": pl.Boolean()}
    | dict.fromkeys(("runs", "lagging", "failed"), pl.Int64())
)
PAIRS = pl.Schema(
    dict.fromkeys(("op", "host", "peer"), pl.String())
    | {"busbw": pl.Float64(), "failed": pl.Boolean()}
)
_FAILED = ("crashed", "corrupt")
_UNTIMED = (*_FAILED, "unjoined", "impossible")

Team = tuple[str, ...]
"""The hosts of a run."""


class Outcomes(NamedTuple):
    fast: list[Team]
    slow: list[Team]
    failed: list[Team]


def pairs_of(runs: Sequence[Diagnosis]) -> pl.DataFrame:
    """A row for each operation and pair, at the largest size. Repeats give a median."""
    rows = [
        (run.op or "unknown", *run.hosts, None if failed else run.table["busbw"][-1], failed)
        for run in runs
        if len(run.hosts) == 2 and run.status != "unjoined"
        for failed in [run.status in _FAILED]
    ]
    table = pl.DataFrame(rows, schema=PAIRS, orient="row")
    by_pair = table.group_by("op", "host", "peer", maintain_order=True)
    return by_pair.agg(pl.col("busbw").median(), pl.col("failed").any())


def hosts_of(runs: Sequence[Diagnosis]) -> pl.DataFrame:
    """Groups are numbered from the largest down. A suspect has one to itself."""
    lagging = _lagging(runs)
    outcomes = _outcomes(runs, lagging)
    names = sorted({host for run in runs for host in run.hosts})
    ties = _Ties(names, outcomes)
    suspects = _suspects(outcomes, ties.loners()) | _corrupting(runs)
    groups = [*ties.groups(without=suspects), *({host} for host in sorted(suspects))]
    group_of = {host: number for number, hosts in enumerate(groups) for host in hosts}
    counts = [
        Counter(host for run in some for host in run.hosts)
        for some in (
            runs,
            (run for run, lags in lagging.items() if lags),
            (run for run in runs if run.status in _FAILED),
        )
    ]
    rows = [(one, group_of[one], one in suspects, *(n[one] for n in counts)) for one in names]
    return pl.DataFrame(rows, schema=HOSTS, orient="row").sort("group", "host")


def outcomes_of(runs: Sequence[Diagnosis]) -> Outcomes:
    return _outcomes(runs, _lagging(runs))


def _lagging(runs: Sequence[Diagnosis]) -> dict[Diagnosis, bool]:
    """For each run with a rate and named hosts, whether it lags behind others of its kind."""
    kinds: dict[object, dict[Diagnosis, float]] = defaultdict(dict)
    for run in runs:
        timed = run.status not in _UNTIMED and not run.is_ruled_by_latency
        if timed and run.hosts and run.busbw and run.predicted_busbw:
            kinds[run.op, run.ranks, len(run.hosts)][run] = run.busbw / run.predicted_busbw
    lagging: dict[Diagnosis, bool] = {}
    for shares in kinds.values():
        # One lucky run does not raise the bar above both the prediction and the usual rate.
        best = min(max(shares.values()), max(median(shares.values()), 1))
        lagging |= {run: share < best * KEEPS_UP for run, share in shares.items()}
    return lagging


def _outcomes(runs: Sequence[Diagnosis], lagging: dict[Diagnosis, bool]) -> Outcomes:
    """A team is slow if it lags in most runs of any one operation."""
    votes: dict[tuple[Team, str | None], int] = Counter()
    for run, lags in lagging.items():
        votes[run.hosts, run.op] += 1 if lags else -1
    slow = {team for (team, _), vote in votes.items() if vote > 0}
    failed = {run.hosts for run in runs if run.status in _FAILED and run.hosts}
    fast = {team for team, _ in votes} - slow
    return Outcomes(sorted(fast), sorted(slow), sorted(failed - fast - slow))


class _Ties:
    """Joins hosts into groups in which most of the measured pairs are fast."""

    def __init__(self, hosts: Iterable[str], outcomes: Outcomes) -> None:
        self._group = {host: {host} for host in hosts}
        self._votes: dict[str, dict[str, int]] = {host: {} for host in self._group}
        fast = [pair for team in outcomes.fast for pair in pairwise(team)]
        for vote, pairs in ((1, fast), (-1, [one for one in outcomes.slow if len(one) == 2])):
            for host, peer in pairs:
                self._votes[host][peer] = self._votes[peer][host] = vote
        friends = {
            host: {peer for peer, vote in votes.items() if vote > 0}
            for host, votes in self._votes.items()
        }
        # A pair that is fast by luck has no friends in common, so it comes last and is outvoted.
        for host, peer in sorted(fast, key=lambda pair: -len(friends[pair[0]] & friends[pair[1]])):
            small, large = sorted((self._group[host], self._group[peer]), key=len)
            if small is not large and self._vote(small, large) > 0:
                large |= small
                self._group |= dict.fromkeys(small, large)

    def loners(self) -> set[str]:
        return {host for host, group in self._group.items() if len(group) == 1}

    def groups(self, without: set[str]) -> list[set[str]]:
        """Groups that no measurement sets apart count as one."""
        distinct = {id(group): group - without for group in self._group.values()}.values()
        merged: list[set[str]] = []
        for group in sorted(filter(None, distinct), key=len, reverse=True):
            if home := next((one for one in merged if self._vote(group, one) >= 0), None):
                home |= group
            else:
                merged.append(group)
        return sorted(merged, key=len, reverse=True)

    def _vote(self, some: set[str], others: set[str]) -> int:
        """The fast pairs between two sets of hosts, less the slow ones."""
        return sum(n for host in some for peer, n in self._votes[host].items() if peer in others)


def _suspects(outcomes: Outcomes, loners: set[str]) -> set[str]:
    """Hosts that are slow or fail alone, or with all others and with no likelier culprit."""
    bad = [*outcomes.slow, *outcomes.failed]
    counts = Counter(host for team in bad for host in team)
    suspects = set()
    for team in bad:
        blamed = team if len(team) == 1 else loners.intersection(team)
        most = max((counts[host] for host in blamed), default=0)
        suspects |= {host for host in blamed if counts[host] == most}
    return suspects


def _corrupting(runs: Sequence[Diagnosis]) -> set[str]:
    """Wrong values may come only now and then, so one host in all such runs is enough."""
    teams = {run.hosts for run in runs if run.status == "corrupt" and run.hosts}
    common = set.intersection(*map(set, teams)) if teams else set()
    return common if len(common) == 1 else set()
