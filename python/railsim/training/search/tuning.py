"""The settings of the software that a search chooses, beside the degrees.

They are the overlap, the CUDA graphs, the fused experts and the dispatcher. None changes a plan's
memory. So the search ranks each plan under the best tuned settings that its software accepts, and
tries the other settings only on the plans that come out on top.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Bools
from railsim.fabric import Cluster
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import Plans
from railsim.llm.refusals import is_consistent
from railsim.llm.software import software_of
from railsim.training.libraries import has_cuda, has_fused_experts


class Setup(NamedTuple):
    """Fields of `Plan`."""

    cuda_graphs: str
    fused_experts: bool
    dispatch: str


@dataclass(frozen=True)
class Tuning:
    setups: tuple[Setup, ...]
    """The plainest comes first, and the one that is usually the fastest comes last."""
    chooses_overlap: bool

    @staticmethod
    def of(cluster: Cluster, model: Model, common: Plan, given: list[str]) -> "Tuning":
        """All that the software has for this cluster, but for the settings that are `given`."""
        software = software_of(common.software)
        choices: dict[str, list[Any]] = {name: [getattr(common, name)] for name in Setup._fields}
        available: dict[str, list[Any]] = {}
        if has_cuda(cluster):
            available["cuda_graphs"] = software.cuda_graphs.split()
        if model.experts and has_cuda(cluster) and not cluster.border:
            available["dispatch"] = software.dispatchers.split()
        if model.experts and has_fused_experts(cluster) and software.fuses_experts:
            available["fused_experts"] = [False, True]
        choices |= {name: values for name, values in available.items() if name not in given}
        setups = tuple(Setup(*values) for values in product(*choices.values()))
        return Tuning(setups, chooses_overlap="overlap" not in given)

    def accepts(self, plans: Plans) -> Bools:
        """Whether the software would run each plan under some setup."""
        return reduce(np.logical_or, map(is_consistent, self.each_setup(plans)))

    def each_setup(self, plans: Plans) -> Iterator[Plans]:
        return (with_settings(plans, **setup._asdict()) for setup in self.setups)

    def tuned(self, plans: Plans) -> Iterator[Plans]:
        """The plans, in groups that share their best tuned settings.

        Overlapping the experts' traffic costs multiprocessors and time on the host, and does not
        always pay. So a plan with spread experts comes twice: with that overlap and without.
        """
        for overlap, is_left in self._overlaps(plans):
            for tuned in reversed([*self.each_setup(with_settings(plans, overlap=overlap))]):
                is_taken = is_left & is_consistent(tuned)
                is_left &= ~is_taken
                if is_taken.any():
                    yield tuned.take(np.flatnonzero(is_taken))

    def _overlaps(self, plans: Plans) -> Iterator[tuple[tuple[str, ...], Bools]]:
        """Each overlap to try, and the plans to try it on."""
        every = np.ones(len(plans), np.bool_)
        if not self.chooses_overlap:
            yield plans.common.overlap, every
            return
        left_out = {"ep"} if plans.common.sequence_parallel else {"ep", "tp"}
        usual = tuple(kind for kind in plans.software.overlaps.split() if kind not in left_out)
        yield (*usual, "ep"), plans.ep > 1
        yield usual, every

    def alternatives(self, plans: Plans) -> Iterator[Plans]:
        """The tuned plans under each other choice of settings, the plainest first."""
        for setup in self.each_setup(plans):
            # Beside small products, the tp traffic's kernels cost more than the overlap hides.
            if self.chooses_overlap and "tp" in plans.common.overlap and (plans.tp > 1).any():
                yield with_settings(setup, overlap={*plans.common.overlap} - {"tp"})
            yield setup

    def plan(self, plans: Plans, row: int, placement: str) -> Plan:
        """A row as a plan. An overlap of the search's own names only traffic that the plan has."""
        plan = plans.plan(row, placement)
        if not self.chooses_overlap:
            return plan
        has_sends = plan.pp > 1 and plans.overlaps_sends[row]
        is_used = {"tp": plan.tp > 1, "cp": plan.cp > 1, "pp": has_sends}
        return replace(plan, overlap=tuple(k for k in plan.overlap if is_used.get(k, True)))


def with_settings(plans: Plans, **settings: Any) -> Plans:
    return replace(plans, common=replace(plans.common, **settings))
