"""The software settings that a search chooses in addition to the degrees.

They are the overlap, the CUDA graphs, fused experts and the dispatcher. None of them changes a
plan's memory. So the search ranks each plan under the most tuned settings that its software
accepts, and tries the other settings only on the plans that come out on top.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from railsim._base.choices import CudaGraphScope, ParallelismKind, TrainingDispatch
from railsim._base.columns import Bools
from railsim.fabric import Cluster
from railsim.llm.model import Model
from railsim.llm.plan import Plan
from railsim.llm.plan_table import PlanTable
from railsim.llm.refusals import breaks_no_rule
from railsim.llm.software import software_of
from railsim.training.libraries import has_cuda, has_fused_experts


class KernelSettings(NamedTuple):
    """Values for the fields of `Plan` that have these names."""

    cuda_graphs: CudaGraphScope
    fused_experts: bool
    dispatch: TrainingDispatch


@dataclass(frozen=True)
class SettingsSpace:
    """The settings that a search may choose from."""

    kernel_settings: tuple[KernelSettings, ...]
    """The simplest combination comes first, and the one that is usually fastest comes last."""
    chooses_overlap: bool

    @staticmethod
    def of(cluster: Cluster, model: Model, common: Plan, fixed: Collection[str]) -> "SettingsSpace":
        """Lists what the software offers on this cluster. Fields in `fixed` stay as in `common`."""
        software = software_of(common.software)
        offered: dict[str, tuple[Any, ...]] = {}
        if has_cuda(cluster):
            offered["cuda_graphs"] = software.cuda_graphs
        if model.experts and has_cuda(cluster) and not cluster.border:
            offered["dispatch"] = software.dispatchers
        if model.experts and has_fused_experts(cluster) and software.fuses_experts:
            offered["fused_experts"] = (False, True)
        values_by_field = [
            offered[name] if name in offered and name not in fixed else (getattr(common, name),)
            for name in KernelSettings._fields
        ]
        combinations = tuple(KernelSettings(*values) for values in product(*values_by_field))
        return SettingsSpace(combinations, chooses_overlap="overlap" not in fixed)

    def accepts(self, plans: PlanTable) -> Bools:
        """Returns whether the software would run each plan under any of the kernel settings."""
        return reduce(np.logical_or, map(breaks_no_rule, self.with_each_kernel_setting(plans)))

    def with_each_kernel_setting(self, plans: PlanTable) -> Iterator[PlanTable]:
        return (_with_settings(plans, **settings._asdict()) for settings in self.kernel_settings)

    def tuned(self, plans: PlanTable) -> Iterator[PlanTable]:
        """Gives each plan the most tuned settings that it accepts, and yields a table for each.

        Overlapping the experts' traffic costs multiprocessors and time on the host, so it does not
        always pay. A plan with ep above 1 therefore comes twice, with and without that overlap.
        """
        for overlap, is_unassigned in self._overlaps_to_try(plans):
            variants = list(self.with_each_kernel_setting(_with_settings(plans, overlap=overlap)))
            for variant in reversed(variants):
                is_assigned = is_unassigned & breaks_no_rule(variant)
                is_unassigned &= ~is_assigned
                if is_assigned.any():
                    yield variant.take(np.flatnonzero(is_assigned))

    def _overlaps_to_try(
        self, plans: PlanTable
    ) -> Iterator[tuple[tuple[ParallelismKind, ...], Bools]]:
        """Yields each value of `overlap`, with a mask of the plans to try it on."""
        all_plans = np.ones(len(plans), np.bool_)
        if not self.chooses_overlap:
            yield plans.common.overlap, all_plans
            return
        excluded = {"ep"} if plans.common.sequence_parallel else {"ep", "tp"}
        without_ep = tuple(kind for kind in plans.software.overlaps if kind not in excluded)
        yield (*without_ep, "ep"), plans.ep > 1
        yield without_ep, all_plans

    def variants(self, plans: PlanTable) -> Iterator[PlanTable]:
        """Yields the tuned plans under every choice of settings, with the simplest first."""
        # With small matrix products, the tp collectives' kernels cost more than overlap hides.
        tries_without_tp_overlap = (
            self.chooses_overlap and "tp" in plans.common.overlap and (plans.tp > 1).any()
        )
        for variant in self.with_each_kernel_setting(plans):
            if tries_without_tp_overlap:
                yield without_tp_overlap(variant)
            yield variant

    def plan(self, plans: PlanTable, row: int, placement: str) -> Plan:
        """Returns a row as a `Plan`. A chosen overlap omits any tp, cp or pp that has no effect."""
        plan = plans.plan(row, placement)
        if not self.chooses_overlap:
            return plan
        has_effect = {
            "tp": plan.tp > 1,
            "cp": plan.cp > 1,
            "pp": plan.pp > 1 and plans.overlaps_sends[row],
        }
        overlap = tuple(kind for kind in plan.overlap if has_effect.get(kind, True))
        return replace(plan, overlap=overlap)


def without_tp_overlap(plans: PlanTable) -> PlanTable:
    return _with_settings(plans, overlap=set(plans.common.overlap) - {"tp"})


def _with_settings(plans: PlanTable, **settings: Any) -> PlanTable:
    return replace(plans, common=replace(plans.common, **settings))
