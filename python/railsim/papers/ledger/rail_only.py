"""Recomputes the claims of the Rail-only paper."""

import polars as pl

from railsim import hardware
from railsim.hardware import Domain
from railsim.papers import all_to_all, failures, savings, training
from railsim.papers.ledger.results import PaperResults, RecomputedFigure
from railsim.papers.published import published
from railsim.pricing import PricesLike

_BANDWIDTH_RATIOS = [0.5, 1, 2, 4, 6, 9, 12, 18]
_Figures = dict[str, RecomputedFigure]


def recompute_rail_only(prices: PricesLike) -> PaperResults:
    tables = {
        "savings": savings.savings_by_gpu_count(prices),
        "formula": training.formula_errors(),
        "overhead": all_to_all.overhead_by_domain_speed("dgx-h100", 16, _BANDWIDTH_RATIOS),
        "moe": training.moe_overheads(),
        "many_faults": failures.mean_slowdowns(),
        "one_fault": failures.blast_radii(),
        "month": failures.month_of_training(),
    }
    figures = savings_figures(prices) | _all_to_all() | _training() | _deepseek()
    figures["iteration-model"] = _formula_error(tables["formula"])
    figures["leaf-failure"] = _leaf_failure(tables["one_fault"])
    return PaperResults(figures, tables)


def savings_figures(prices: PricesLike) -> _Figures:
    """Recomputes both ends of each range of savings that the paper prints."""
    latest = savings.savings_at_the_papers_sizes(prices)
    first_version = savings.savings_at_the_papers_sizes(savings.FIRST_VERSION_PRICES)
    return {
        "cost-least": RecomputedFigure(min(latest["cost"])),
        "cost-most": RecomputedFigure(max(latest["cost"])),
        "power-least": RecomputedFigure(min(latest["power"])),
        "power-most": RecomputedFigure(max(latest["power"])),
        "cost-least-first": RecomputedFigure(min(first_version["cost"])),
        "cost-most-first": RecomputedFigure(max(first_version["cost"])),
    }


def _all_to_all() -> _Figures:
    """Recomputes the extra time of an all-to-all, for both versions of the paper.

    We infer that the first version took NVLink's two-way bandwidth for its one-way bandwidth.
    """
    figures = {}
    for end, name in (("least", "dgx-a100"), ("most", "dgx-h100")):
        server = hardware.domain(name)
        latest = _overhead(server)
        first = _overhead(hardware.domain(server, hb_bandwidth=2 * server.hb_bandwidth))
        remark = f"{first.remark} With NVLink's true speed it is {latest.value:.1%}."
        figures[f"all-to-all-{end}"] = latest
        figures[f"all-to-all-{end}-first"] = first._replace(remark=remark)
    return figures


def _overhead(server: Domain) -> RecomputedFigure:
    # The paper quotes the NIC's bandwidth divided by the domain's. That is the exact overhead only
    # if there are as many domains as rails.
    exact = all_to_all.overhead(server, n_domains=server.size)
    on_16 = all_to_all.overhead(server, n_domains=16)
    return RecomputedFigure(exact, (on_16, exact), f"On 16 servers the overhead is {on_16:.1%}.")


def _training() -> _Figures:
    figures = {}
    for domain_size in (8, 256):
        times = training.gpt_1t_step_times(domain_size)
        ratio = times.without_spine / times.with_spine
        figures[f"step-domains-of-{domain_size}"] = RecomputedFigure(ratio)
    shares = training.traffic_shares()
    return figures | {
        "silent-pairs": RecomputedFigure(shares["silent_pairs"]),
        "tensor-bytes": RecomputedFigure(shares["tp_bytes"]),
        "cross-rail-bytes": RecomputedFigure(shares["cross_rail_bytes"]),
        "domains-of-256": RecomputedFigure(training.slowdown_against_one_domain(256)),
    }


def _deepseek() -> _Figures:
    times = training.deepseek_step_times()
    measured = published("deepseek_step").filter(network="rail-only", phase="step")["time"].item()
    remark = f"railsim gives {times.without_spine:.2f} s, and DeepSeek measured {measured:.2f} s."
    return {
        "deepseek-networks": RecomputedFigure(times.without_spine / times.with_spine),
        "deepseek-step": RecomputedFigure(times.without_spine / measured, remark=remark),
    }


def _formula_error(runs: pl.DataFrame) -> RecomputedFigure:
    errors = runs["error"].abs().to_numpy()
    by_model = runs.group_by("model", maintain_order=True).agg(pl.col("error").abs().mean())
    listed = ", ".join(f"{error:.1%} on {model}" for model, error in by_model.rows())
    remark = (
        f"The formula is off by {listed}. It counts only FLOPs, and narrow models spend more of "
        "their time moving bytes. The range covers the runs."
    )
    span = (float(errors.min()), float(errors.max()))
    return RecomputedFigure(float(errors.mean()), span, remark)


def _leaf_failure(blast_radii: pl.DataFrame) -> RecomputedFigure:
    dead_leaf = blast_radii.filter(part="leaf switch")
    without_spine = dead_leaf.filter(cluster="rail-only").row(0, named=True)
    with_spine = dead_leaf.filter(cluster="rail-optimized").row(0, named=True)
    remark = (
        f"An all-to-all then takes {without_spine['all_to_all']:.3f} times as long on rail-only, "
        f"and {with_spine['all_to_all']:.3f} times as long on rail-optimized."
    )
    return RecomputedFigure(without_spine["gpus_lost"] - with_spine["gpus_lost"], remark=remark)
