"""Ways to sort plans into categories, so that the search keeps the best plans of each category.

The closed form tends to be wrong by the same factor for all plans of one category.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from railsim.llm.plan import Plan
from railsim.llm.plan_table import PlanTable

PlanCategorizer = Callable[[Plan | PlanTable], Any]
"""Returns the number of a plan's category, or a column of such numbers for a table of plans."""


def single_category(plan: Plan | PlanTable) -> Any:
    return 0 * plan.tp


def by_zero_stage(plan: Plan | PlanTable) -> Any:
    """Sorts by ZeRO stage. Stage 0 counts as stage 1, since the two send about the same bytes."""
    return np.maximum(plan.zero, 1)


def by_pipeline_depth(plan: Plan | PlanTable) -> Any:
    return plan.pp


def by_parallelism(plan: Plan | PlanTable) -> Any:
    """Sorts by tp, and by which of pp, cp and ep are in use. Each of those three sets one bit."""
    return 8 * plan.tp + 4 * (plan.pp > 1) + 2 * (plan.cp > 1) + (plan.ep > 1)
