"""Notices when a few GPUs fewer would save a whole tier of switches."""

from dataclasses import replace

from railsim._base.units import format_dollars
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.evaluation import DesignEvaluation
from railsim.explore.advise.evaluator import DesignEvaluator
from railsim.explore.advise.space import DesignSpace

# These are the shares of its GPUs that a design may give up. Only the winner is worth a large cut.
_LARGEST_CUT_OF_WINNER = 1 / 8
_LARGEST_CUT_OF_OTHERS = 1 / 32


def describe_tier_saving(
    winner: DesignEvaluation, space: DesignSpace, evaluator: DesignEvaluator
) -> str | None:
    """Names the cheapest network for the winner's servers in which a small cut saves a tier."""
    smaller_of = {
        design: _with_one_tier_fewer(design, _LARGEST_CUT_OF_OTHERS)
        for design in space.non_blocking_designs(winner.design.servers)
    }
    smaller_of[winner.design] = _with_one_tier_fewer(winner.design, _LARGEST_CUT_OF_WINNER)
    pairs = [(design, smaller) for design, smaller in smaller_of.items() if smaller]
    to_price = [design for pair in pairs for design in pair]
    bills, _ = evaluator.network_bills(to_price, winner.inputs.prices)
    dollars_per_gpu = {
        (design, smaller): bills[smaller].dollars / smaller.gpus
        for design, smaller in pairs
        if design in bills and smaller in bills
    }
    if not dollars_per_gpu:
        return None
    design, smaller = min(dollars_per_gpu, key=dollars_per_gpu.__getitem__)
    return (
        f"{design.gpus - smaller.gpus:,} GPUs fewer would save a tier of switches: with "
        f"{smaller.gpus:,} GPUs, the network of {smaller} costs "
        f"{format_dollars(bills[smaller].dollars)} instead of "
        f"{format_dollars(bills[design].dollars)}."
    )


def _with_one_tier_fewer(design: CandidateDesign, largest_cut: float) -> CandidateDesign | None:
    """Shrinks a design until it needs one tier fewer, or returns None if the cut is too large."""
    clos = None if design.user_cluster else design.clos_design
    if not clos or clos.gpus_in_fewer_tiers < (1 - largest_cut) * design.gpus:
        return None
    # The oversubscription goes away with the top tier if it was right below that tier.
    ratio = 1.0 if design.pod or design.tiers == 2 else design.oversubscription
    smaller = replace(design, gpus=clos.gpus_in_fewer_tiers, oversubscription=ratio, pod=None)
    return smaller if smaller.tiers < design.tiers else None
