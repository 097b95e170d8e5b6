"""Decides how many GPUs each design gets, within a budget and a cap on power."""

import math
from dataclasses import replace

from railsim._base.errors import InputError, TooLargeError
from railsim._base.units import format_dollars, format_watts
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.evaluation import DesignBill
from railsim.explore.advise.evaluator import DesignEvaluator, DesignRefusals
from railsim.explore.advise.inputs import ScenarioInputs, SizeLimits
from railsim.explore.advise.space import DesignSpace
from railsim.hardware import Domain
from railsim.pricing.ownership import Ownership

MAX_ADVISED_GPUS = 2**20


def sizes_to_try(domain: Domain, limits: SizeLimits, ownership: Ownership) -> list[int]:
    """Lists the numbers of GPUs to try, the largest first.

    Without a number from the user, a size has 1, 3, 5 or 7 times a power of two of domains, so that
    plans can divide it. The servers alone must fit within the budget and the power cap.
    """
    if limits.gpus is not None:
        return [limits.gpus // domain.size * domain.size] if limits.gpus >= domain.size else []
    one_domain = DesignBill(tuple(ownership.servers(domain, domain.size)))
    within_budget = limits.budget / max(one_domain.dollars, 1)
    within_power_cap = limits.power_cap / one_domain.watts
    most_gpus = min(within_budget, within_power_cap) * domain.size
    if most_gpus > MAX_ADVISED_GPUS:
        raise TooLargeError(
            f"budget={limits.budget:g} buys {most_gpus:,.3g} GPUs, and the limit is "
            f"{MAX_ADVISED_GPUS:,}. Use a budget of "
            f"{0.9 * limits.budget / most_gpus * MAX_ADVISED_GPUS:.2g} or less, or give gpus."
        )
    sizes = {domain.size * odd * 2**power for odd in (1, 3, 5, 7) for power in range(21)}
    return sorted((gpus for gpus in sizes if gpus <= most_gpus), reverse=True)


def designs_within_limits(
    space: DesignSpace, limits: SizeLimits, inputs: ScenarioInputs, evaluator: DesignEvaluator
) -> tuple[list[CandidateDesign], DesignRefusals]:
    """Returns each design at the largest size within the limits, and those that fit at no size."""
    designs, over_limits = _split_by_limits(space.user_designs, limits, inputs, evaluator)
    for domain in space.domains_to_build:
        already_sized: set[CandidateDesign] = set()
        refusals: DesignRefusals = {}
        for gpus in sizes_to_try(domain, limits, inputs.ownership):
            remaining = [
                design
                for design in space.designs_for(domain, gpus)
                if _without_size(design) not in already_sized
            ]
            fitting, refusals = _split_by_limits(remaining, limits, inputs, evaluator)
            designs += fitting
            already_sized.update(map(_without_size, fitting))
            if not refusals:
                break
        over_limits |= refusals
    by_name: dict[str, CandidateDesign] = {}
    for design in designs:
        if by_name.setdefault(str(design), design) != design:
            raise InputError(f"Two designs are named {design}. Tell them apart with name=.")
    return list(by_name.values()), over_limits


def _without_size(design: CandidateDesign) -> CandidateDesign:
    return replace(design, gpus=0)


def _split_by_limits(
    designs: list[CandidateDesign],
    limits: SizeLimits,
    inputs: ScenarioInputs,
    evaluator: DesignEvaluator,
) -> tuple[list[CandidateDesign], DesignRefusals]:
    """Refuses the designs that exceed the budget or the power cap, and returns the others too."""
    if limits.budget == limits.power_cap == math.inf:
        return list(designs), {}
    refusals = {}
    network_bills, _ = evaluator.network_bills(designs, inputs.prices)
    for design, network_bill in network_bills.items():
        bill = network_bill.with_servers(design, inputs)
        if bill.dollars > limits.budget or bill.watts > limits.power_cap:
            limit = "budget" if bill.dollars > limits.budget else "power_cap"
            refusals[design] = InputError(
                f"{design.gpus:,} GPUs need {format_dollars(bill.dollars)} and "
                f"{format_watts(bill.watts)}. Raise {limit}, or ask for fewer GPUs."
            )
    return [design for design in designs if design not in refusals], refusals
