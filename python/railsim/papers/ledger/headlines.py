"""Sums up the recomputed papers in one sentence for each of their main claims.

Every figure in a sentence comes from `data/claims.csv` or from a result. So does every word that
judges a figure, such as "more" or "between", because the results change with the prices.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import polars as pl

from railsim._base.choices import PaperName
from railsim._base.resources import data_table
from railsim.papers.failures import FAILED_SHARE, STUDY_GPUS
from railsim.papers.ledger.results import PaperResults
from railsim.papers.savings import RADIX
from railsim.papers.training import MOE_SERVERS

HeadlineTopic = Literal["Cost", "Power", "MoE overhead", "Failures", "HetCCL", "TE-CCL"]
SavedQuantity = Literal["cost", "power"]

# Two bills that differ by less than this share differ only in their rounding.
_ROUNDING = 1e-9
_STEP_NAMES = {"dense step": "a dense step", "MoE step": "an MoE step"}


class Headline(NamedTuple):
    topic: HeadlineTopic
    sentence: str
    """What the paper claims, and what railsim finds."""
    chart_title: str
    """What `table` shows, in fewer words."""
    table: pl.DataFrame
    """The results to chart."""


def headlines(papers: Mapping[PaperName, PaperResults]) -> list[Headline]:
    """Returns the headlines of these papers, in the order of `HeadlineTopic`."""
    found = []
    if rail_only := papers.get("Rail-only"):
        found.append(savings_headline(rail_only, "cost"))
        found.append(savings_headline(rail_only, "power"))
        found.append(_moe_headline(rail_only.tables["moe"]))
        found.append(_failures_headline(rail_only))
    if hetccl := papers.get("HetCCL"):
        found.append(_hetccl_headline(hetccl.tables["gains"]))
    if te_ccl := papers.get("TE-CCL"):
        found.append(_te_ccl_headline(te_ccl.tables["schedules"]))
    return found


def claimed(claim_id: str, column: str = "published") -> float:
    """Looks up a claim's published figure, or another of its numbers in `data/claims.csv`."""
    return float(data_table("claims.csv").filter(id=claim_id)[column].item())


def percent_range(shares: Sequence[float] | pl.Series) -> str:
    """Writes the lowest and the highest of some shares, or one share if the two look the same.

    Example:
        >>> percent_range([0.104, 0.078, 0.09]), percent_range([0.5, 0.5])
        ('7.8% to 10.4%', '50.0%')
    """
    return " to ".join(dict.fromkeys([f"{min(shares):z.1%}", f"{max(shares):z.1%}"]))


def savings_headline(results: PaperResults, quantity: SavedQuantity) -> Headline:
    """States what rail-only saves at the paper's sizes, and at which other sizes it loses."""
    ids = (f"{quantity}-least", f"{quantity}-most")
    at_papers_sizes = percent_range([results.figures[claim_id].value for claim_id in ids])
    table = results.tables["savings"].select("gpus", "domain_size", saved=quantity)
    losses = table.filter(pl.col("saved") < -_ROUNDING)
    verb = "costs" if quantity == "cost" else "draws"
    title = f"Rail-only saves up to {max(table['saved']):z.1%} of the {quantity}"
    if losses.is_empty():
        sizes = f"{min(table['gpus']):,} to {max(table['gpus']):,} GPUs"
        elsewhere = f"and rail-only {verb} no more at any size tried from {sizes}"
        title += f", and {verb} no more at any of these sizes"
    else:
        worst_loss = f"{verb} up to {-min(losses['saved']):.1%} more"
        domain_sizes = " or ".join(map(str, losses["domain_size"].unique().sort()))
        elsewhere = (
            f"but with domains of {domain_sizes} GPUs and {RADIX}-port switches, rail-only "
            f"{worst_loss} at {describe_sizes(losses['gpus'].unique().sort().to_list())}"
        )
        title += f", but {worst_loss} at some sizes"
    sentence = (
        f"The Rail-only paper claims that dropping the spine saves {_claimed_percent(*ids)} of a "
        f"network's {quantity}; railsim finds {at_papers_sizes} at the paper's sizes, {elsewhere}."
    )
    return Headline("Cost" if quantity == "cost" else "Power", sentence, title, table)


def describe_sizes(sizes: list[int]) -> str:
    """Describes ascending cluster sizes as ranges. A new range starts where the size doubles.

    Example:
        >>> describe_sizes([1032, 1152, 1920, 16_392, 20_480])
        'some sizes from 1,032 to 1,920 and from 16,392 to 20,480 GPUs'
        >>> describe_sizes([1032, 16_392])
        '1,032 and 16,392 GPUs'
    """
    ranges = [[sizes[0]]]
    for previous, size in pairwise(sizes):
        if size > 2 * previous:
            ranges.append([])
        ranges[-1].append(size)
    single = [f"{min(group):,}" for group in ranges if len(group) == 1]
    wide = [f"from {min(group):,} to {max(group):,}" for group in ranges if len(group) > 1]
    phrases = []
    if single:
        phrases.append(f"{' and '.join(single)} GPUs")
    if wide:
        phrases.append(f"some sizes {' and '.join(wide)} GPUs")
    return " and at ".join(phrases)


def _claimed_percent(lowest_id: str, highest_id: str) -> str:
    """Writes a range with the digits that the paper prints."""
    return f"{100 * claimed(lowest_id):g}% to {100 * claimed(highest_id):g}%"


def _moe_headline(table: pl.DataFrame) -> Headline:
    phased = table.filter(forwarding="in two phases")
    pipelined = table.filter(forwarding="pipelined")["all-to-all"]
    if_pipelined = percent_range(pipelined) if max(pipelined) > 0 else "no extra time"
    all_to_all = percent_range(phased["all-to-all"])
    step = percent_range(phased["step"])
    sentence = (
        "The Rail-only paper claims that an MoE model's all-to-all takes "
        f"{_claimed_percent('all-to-all-least', 'all-to-all-most')} longer without a spine; on "
        f"{MOE_SERVERS} ideal servers railsim finds {all_to_all}, which is {step} of a training "
        f"step, and {if_pipelined} if forwarding between rails is pipelined."
    )
    title = f"An MoE step takes {step} longer without a spine, if it forwards in two phases"
    return Headline("MoE overhead", sentence, title, table)


def _failures_headline(results: PaperResults) -> Headline:
    """States the claim about one dead switch, and the training step that misses the spine most."""
    extra_gpus_lost = results.figures["leaf-failure"].value
    if extra_gpus_lost == 0:
        one_switch = "railsim finds the same"
    else:
        more_or_fewer = "more" if extra_gpus_lost > 0 else "fewer"
        one_switch = f"railsim finds that rail-only loses {abs(extra_gpus_lost):,} {more_or_fewer}"
    table = results.tables["many_faults"]
    steps = table.filter(pl.col("load").is_in([*_STEP_NAMES])).pivot("network", values="slowdown")
    gap = pl.col("rail-only") - pl.col("rail-optimized")
    worst = steps.sort(gap, descending=True).row(0, named=True)
    conjunction = "but" if worst["rail-only"] > worst["rail-optimized"] else "and"
    dead = f"{FAILED_SHARE:.0%} of the {worst['part']} dead"
    slowdowns = (
        f"{_STEP_NAMES[worst['load']]} slows by {worst['rail-only']:.0%} on rail-only and "
        f"{worst['rail-optimized']:.0%} on rail-optimized"
    )
    sentence = (
        "The Rail-only paper, as we recall it, argues that a dead rail switch costs both designs "
        f"the same GPUs; {one_switch}, {conjunction} on {STUDY_GPUS:,} H100s with {dead}, "
        f"{slowdowns}."
    )
    return Headline("Failures", sentence, f"With {dead}, {slowdowns}", table)


def _hetccl_headline(gains: pl.DataFrame) -> Headline:
    lowest = claimed("gain-least")
    highest = claimed("gain-most")
    claim = f"{lowest:g} to {highest:g} times"
    at_the_border = gains["gloo"]
    over_all_ranks = gains["torch_gloo"]
    is_between = max(at_the_border) < lowest and highest < min(over_all_ranks)
    position = "lies between" if is_between else "does not lie between"
    sentence = (
        f"The HetCCL paper claims {claim} the bandwidth of Gloo; railsim finds "
        f"{min(at_the_border):.1f} to {max(at_the_border):.1f} times if Gloo carries only the "
        f"traffic between vendors, and {min(over_all_ranks):.0f} to {max(over_all_ranks):.0f} "
        f"times if Gloo carries the whole collective, so the claim {position} the two."
    )
    title = f"HetCCL's claimed gain of {claim} {position} its gains over two kinds of Gloo"
    return Headline("HetCCL", sentence, title, gains)


def _te_ccl_headline(schedules: pl.DataFrame) -> Headline:
    tolerance = claimed("published-times", "tolerance")
    table = schedules.with_columns(
        is_matched=pl.col("ours") <= (1 + tolerance) * pl.col("teccl"),
        is_below_bound=pl.col("teccl") < pl.col("bound"),
    )
    with_taccl = table.drop_nulls("taccl")
    beats_taccl = with_taccl.filter(pl.col("ours") < pl.col("taccl"))
    missed = table.filter(~pl.col("is_matched"))
    matches = (
        f"at most {tolerance:.0%} slower than TE-CCL's in {table.height - missed.height} of "
        f"{table.height}"
    )
    sentence = (
        "The TE-CCL paper claims faster schedules than TACCL's; railsim's schedules beat TACCL's "
        f"in {beats_taccl.height} of {with_taccl.height} published cases and are {matches}"
    )
    if n_impossible := missed.filter("is_below_bound").height:
        which = "the other" if n_impossible == missed.height else f"{n_impossible} of the other"
        sentence += (
            f", while in {which} {missed.height} TE-CCL's published time is below the lower bound "
            "for all of the topology's GPUs"
        )
    return Headline("TE-CCL", f"{sentence}.", f"railsim's schedules are {matches} cases", table)
