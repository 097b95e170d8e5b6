"""Compares many runs with each other, to find slow hosts and hosts that are slow only together.

The prediction may be wrong for a whole fleet. So here a run counts as slow if it lags behind the
best run that has the same operation, number of ranks and number of hosts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import polars as pl

from railsim.diagnosis.verdict import Diagnosis

LAGGING_SHARE = 0.85
"""A run lags below this share of the best rate. Equal hosts of a fleet differ by a few percent."""
_HOSTS_SCHEMA = pl.Schema(
    {
        "host": pl.String(),
        "group": pl.Int64(),
        "suspect": pl.Boolean(),
        "runs": pl.Int64(),
        "lagging": pl.Int64(),
        "failed": pl.Int64(),
    }
)
_PAIRS_SCHEMA = pl.Schema(
    {
        "op": pl.String(),
        "host": pl.String(),
        "peer": pl.String(),
        "busbw": pl.Float64(),
        "failed": pl.Boolean(),
    }
)
_FAILED_STATUSES = ("crashed", "corrupt")
_STATUSES_WITHOUT_VALID_RATE = (*_FAILED_STATUSES, "unjoined", "impossible")

HostSet = tuple[str, ...]
"""The hosts of one run, sorted by name."""


class HostSetOutcomes(NamedTuple):
    """The sets of hosts that ran together, by how their runs went."""

    fast: list[HostSet]
    slow: list[HostSet]
    failed: list[HostSet]
    """The sets that had a failed run, and no run whose rate could be compared."""


def pairs_table(runs: Sequence[Diagnosis]) -> pl.DataFrame:
    """Gives the busbw at the largest size for each operation and pair, as a median of repeats."""
    rows = []
    for run in runs:
        if len(run.hosts) == 2 and run.status != "unjoined":
            host, peer = run.hosts
            failed = run.status in _FAILED_STATUSES
            busbw = None if failed else run.table["busbw"][-1]
            rows.append((run.op or "unknown", host, peer, busbw, failed))
    table = pl.DataFrame(rows, schema=_PAIRS_SCHEMA, orient="row")
    by_pair = table.group_by("op", "host", "peer", maintain_order=True)
    return by_pair.agg(pl.col("busbw").median(), pl.col("failed").any())


def hosts_table(runs: Sequence[Diagnosis]) -> pl.DataFrame:
    """Gives a row for each host. The largest group is number 0, and each suspect is alone."""
    is_lagging = _lagging_by_run(runs)
    outcomes = _outcomes(runs, is_lagging)
    hosts = sorted({host for run in runs for host in run.hosts})
    grouping = _HostGrouping(hosts, outcomes)
    suspects = _slow_or_failing_hosts(outcomes, grouping.lone_hosts()) | _corrupting_host(runs)
    groups = [*grouping.groups(without=suspects), *({host} for host in sorted(suspects))]
    group_of = {host: number for number, group in enumerate(groups) for host in group}
    n_runs = _count_by_host(runs)
    n_lagging = _count_by_host(run for run, lags in is_lagging.items() if lags)
    n_failed = _count_by_host(run for run in runs if run.status in _FAILED_STATUSES)
    rows = [
        (host, group_of[host], host in suspects, n_runs[host], n_lagging[host], n_failed[host])
        for host in hosts
    ]
    return pl.DataFrame(rows, schema=_HOSTS_SCHEMA, orient="row").sort("group", "host")


def host_set_outcomes(runs: Sequence[Diagnosis]) -> HostSetOutcomes:
    return _outcomes(runs, _lagging_by_run(runs))


def _count_by_host(runs: Iterable[Diagnosis]) -> Counter[str]:
    return Counter(host for run in runs for host in run.hosts)


def _lagging_by_run(runs: Sequence[Diagnosis]) -> dict[Diagnosis, bool]:
    """Says whether each run lags. Runs without named hosts or a valid rate are left out."""
    # For each kind of run, this holds every run's rate as a share of its predicted rate.
    shares_by_kind: dict[object, dict[Diagnosis, float]] = defaultdict(dict)
    for run in runs:
        has_valid_rate = run.status not in _STATUSES_WITHOUT_VALID_RATE and not run.is_latency_bound
        if has_valid_rate and run.hosts and run.busbw and run.predicted_busbw:
            shares_by_kind[run.op, run.ranks, len(run.hosts)][run] = run.busbw / run.predicted_busbw
    is_lagging: dict[Diagnosis, bool] = {}
    for shares in shares_by_kind.values():
        # One lucky run must not raise the standard above both the median and the prediction.
        highest_standard = max(median(shares.values()), 1)
        standard = min(max(shares.values()), highest_standard)
        is_lagging |= {run: share < standard * LAGGING_SHARE for run, share in shares.items()}
    return is_lagging


def _outcomes(runs: Sequence[Diagnosis], is_lagging: dict[Diagnosis, bool]) -> HostSetOutcomes:
    """Sorts the sets of hosts. A set is slow if it lags in most runs of any one operation."""
    lagging_less_fast: dict[tuple[HostSet, str | None], int] = Counter()
    for run, lags in is_lagging.items():
        lagging_less_fast[run.hosts, run.op] += 1 if lags else -1
    slow = {hosts for (hosts, _op), balance in lagging_less_fast.items() if balance > 0}
    fast = {hosts for hosts, _op in lagging_less_fast} - slow
    failed = {run.hosts for run in runs if run.status in _FAILED_STATUSES and run.hosts}
    return HostSetOutcomes(sorted(fast), sorted(slow), sorted(failed - fast - slow))


class _HostGrouping:
    """Joins hosts into groups in which most of the measured pairs are fast.

    Every host starts alone. Each fast pair then merges the groups of its two hosts, provided that
    more of the pairs between those groups are fast than slow.

    Example:
        >>> outcomes = HostSetOutcomes(
        ...     fast=[("a", "b"), ("b", "c"), ("d", "e")], slow=[("a", "d"), ("c", "e")], failed=[]
        ... )
        >>> [sorted(group) for group in _HostGrouping("abcde", outcomes).groups(without=set())]
        [['a', 'b', 'c'], ['d', 'e']]
    """

    def __init__(self, hosts: Iterable[str], outcomes: HostSetOutcomes) -> None:
        self._group_of = {host: {host} for host in hosts}
        # A fast run of many hosts clears each host with the next. A slow run of many hosts does not
        # show which pair is slow.
        fast_pairs = [pair for host_set in outcomes.fast for pair in pairwise(host_set)]
        slow_pairs = [host_set for host_set in outcomes.slow if len(host_set) == 2]
        # Each measured pair has a vote, which is 1 if it is fast and -1 if it is slow.
        self._votes: dict[str, dict[str, int]] = {host: {} for host in self._group_of}
        for host, peer in fast_pairs:
            self._votes[host][peer] = self._votes[peer][host] = 1
        for host, peer in slow_pairs:
            self._votes[host][peer] = self._votes[peer][host] = -1
        self._merge_along(fast_pairs)

    def lone_hosts(self) -> set[str]:
        """Returns the hosts that joined no other host."""
        return {host for host, group in self._group_of.items() if len(group) == 1}

    def groups(self, without: set[str]) -> list[set[str]]:
        """Lists the groups, the largest first. Groups that no measurement separates are merged."""
        distinct = {id(group): group - without for group in self._group_of.values()}.values()
        merged: list[set[str]] = []
        for group in sorted(filter(None, distinct), key=len, reverse=True):
            larger = next((other for other in merged if self._balance(group, other) >= 0), None)
            if larger:
                larger |= group
            else:
                merged.append(group)
        return sorted(merged, key=len, reverse=True)

    def _merge_along(self, fast_pairs: list[tuple[str, str]]) -> None:
        fast_peers = {
            host: {peer for peer, vote in votes.items() if vote > 0}
            for host, votes in self._votes.items()
        }

        def common_fast_peers(pair: tuple[str, str]) -> int:
            host, peer = pair
            return len(fast_peers[host] & fast_peers[peer])

        # A pair that was fast only by luck has no fast peers in common. It therefore comes last,
        # when the slow pairs between its two groups outvote it.
        for host, peer in sorted(fast_pairs, key=common_fast_peers, reverse=True):
            smaller, larger = sorted((self._group_of[host], self._group_of[peer]), key=len)
            if smaller is not larger and self._balance(smaller, larger) > 0:
                larger |= smaller
                self._group_of |= dict.fromkeys(smaller, larger)

    def _balance(self, hosts: set[str], peers: set[str]) -> int:
        """Counts the fast pairs between two sets of hosts, minus the slow pairs."""
        return sum(
            vote for host in hosts for peer, vote in self._votes[host].items() if peer in peers
        )


def _slow_or_failing_hosts(outcomes: HostSetOutcomes, lone_hosts: set[str]) -> set[str]:
    """Finds the hosts that are to blame for the slow and the failed runs.

    A run on a single host blames that host. Any other run blames those of its hosts that joined no
    group, and among them only the hosts that are in the most bad runs.
    """
    bad_sets = [*outcomes.slow, *outcomes.failed]
    bad_count = Counter(host for hosts in bad_sets for host in hosts)
    suspects = set()
    for hosts in bad_sets:
        candidates = hosts if len(hosts) == 1 else lone_hosts.intersection(hosts)
        highest_count = max((bad_count[host] for host in candidates), default=0)
        suspects |= {host for host in candidates if bad_count[host] == highest_count}
    return suspects


def _corrupting_host(runs: Sequence[Diagnosis]) -> set[str]:
    """Finds the host that is in every corrupt run, if exactly one host is.

    Wrong values may come only now and then, so the host's good runs do not clear it.
    """
    host_sets = {run.hosts for run in runs if run.status == "corrupt" and run.hosts}
    common = set.intersection(*map(set, host_sets)) if host_sets else set()
    return common if len(common) == 1 else set()
