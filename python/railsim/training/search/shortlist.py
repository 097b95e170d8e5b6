"""The order in which the search times its shortlist.

The closed form has no contention, so it flatters the plans of ZeRO 2 and 3, whose gathers share
links with other traffic. It flatters the plans of one kind alike. So each plan that is timed
corrects the estimates of its kind, and the search does not spend all its tries on one bad guess.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from railsim.llm.plan import Plan
from railsim.training.jobs import Job
from railsim.training.search.candidates import Kind, by_zero


class Shortlist:
    """Plans by kind, each kind's in the order given. If it `explores`, every kind gets a try."""

    def __init__(
        self, plans: Iterable[Plan], job_of: Callable[[Plan], Job], kind: Kind, explores: bool
    ) -> None:
        self._job_of, self._kind, self._explores = job_of, kind, explores
        self._waiting: dict[int, deque[Plan]] = defaultdict(deque)
        for plan in _without_twins(plans):
            self._waiting[kind(plan)].append(plan)
        self._next: dict[int, Job] = {}
        self._misses: dict[int, list[float]] = defaultdict(list)

    @property
    def kinds(self) -> int:
        return len(self._waiting)

    def pop(self, to_beat: float) -> Job | None:
        """The likely fastest job, of those that the closed form puts at `to_beat` or less."""
        for kind, plans in self._waiting.items():
            if plans and kind not in self._next:
                self._next[kind] = self._job_of(plans.popleft())
        expected = {
            kind: _estimate(job) * min(self._misses[kind], default=0.0 if self._explores else 1.0)
            for kind, job in self._next.items()
            if _estimate(job) <= to_beat
        }
        return self._next.pop(min(expected, key=expected.__getitem__)) if expected else None

    def record(self, job: Job, time: float) -> None:
        """Notes how long the job's step really took."""
        self._misses[self._kind(job.plan)].append(time / _estimate(job))


def _without_twins(plans: Iterable[Plan]) -> list[Plan]:
    """The plans, less each that differs from an earlier one only in tuning or in ZeRO 0 or 1."""
    firsts: dict[Plan, Plan] = {}
    for plan in plans:
        untuned = replace(plan, overlap=(), cuda_graphs="none", dispatch="all_to_all")
        firsts.setdefault(replace(untuned, fused_experts=False, zero=by_zero(plan)), plan)
    return list(firsts.values())


def _estimate(job: Job) -> float:
    return max(replicas.estimated_time for replicas in job.replica_groups)
