"""Decides in which order the search times its shortlist of plans.

The closed form ignores contention. So it underestimates plans with ZeRO 2 and 3, whose gathers
share links with other traffic. It is wrong by about the same factor for all plans of a category.
So each plan that is timed corrects the estimates of its category, and the search does not spend
all its tries on one category that only looks fast.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from railsim.llm.plan import Plan
from railsim.training.jobs import PlacedJob
from railsim.training.search.categories import PlanCategorizer, by_zero_stage


class PlanShortlist:
    """A queue of plans for each category. Each queue keeps the order in which its plans came."""

    def __init__(
        self,
        plans: Iterable[Plan],
        job_of: Callable[[Plan], PlacedJob],
        categorize: PlanCategorizer,
        tries_every_category: bool,
    ) -> None:
        self._job_of = job_of
        self._categorize = categorize
        # With a correction of zero, a category that has not been timed looks the fastest.
        self._initial_correction = 0.0 if tries_every_category else 1.0
        self._queues: dict[int, deque[Plan]] = defaultdict(deque)
        for plan in _without_near_duplicates(plans):
            self._queues[categorize(plan)].append(plan)
        self._next_jobs: dict[int, PlacedJob] = {}
        # For each category, the real time divided by the estimate, for each plan that was timed.
        self._corrections: dict[int, list[float]] = defaultdict(list)

    @property
    def categories(self) -> int:
        """The number of categories that had any plan."""
        return len(self._queues)

    def pop(self, to_beat: float) -> PlacedJob | None:
        """Takes the job that is likely fastest, among those estimated at `to_beat` or less."""
        for category, queue in self._queues.items():
            if queue and category not in self._next_jobs:
                self._next_jobs[category] = self._job_of(queue.popleft())
        expected_times = {}
        for category, job in self._next_jobs.items():
            if (estimate := job.slowest_estimated_time) <= to_beat:
                correction = min(self._corrections[category], default=self._initial_correction)
                expected_times[category] = estimate * correction
        if not expected_times:
            return None
        return self._next_jobs.pop(min(expected_times, key=expected_times.__getitem__))

    def record(self, job: PlacedJob, time: float) -> None:
        """Records how long a job's step really took."""
        self._corrections[self._categorize(job.plan)].append(time / job.slowest_estimated_time)


def _without_near_duplicates(plans: Iterable[Plan]) -> list[Plan]:
    """Drops each plan that differs from an earlier plan only in tuned settings, or ZeRO 0 or 1."""
    first_by_key: dict[Plan, Plan] = {}
    for plan in plans:
        key = replace(
            plan,
            overlap=(),
            cuda_graphs="none",
            dispatch="all_to_all",
            fused_experts=False,
            zero=by_zero_stage(plan),
        )
        first_by_key.setdefault(key, plan)
    return list(first_by_key.values())
