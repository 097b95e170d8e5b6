"""The sentences that open the report on the papers stay true when the results change."""

from typing import get_args

import polars as pl
import pytest
import railsim as rs
from railsim._base.choices import PaperName, PublishedTable
from railsim.charts.papers import _HEADLINE_CHARTS
from railsim.papers import failures
from railsim.papers.ledger.headlines import HeadlineTopic, headlines, savings_headline
from railsim.papers.ledger.rail_only import savings_figures
from railsim.papers.ledger.results import PaperResults
from railsim.papers.ledger.verdicts import _RECOMPUTE
from railsim.papers.published import _TABLES
from railsim.papers.savings import saving


def savings_at(prices, sizes):
    table = pl.DataFrame(saving(gpus, 64, 8, prices) for gpus in sizes)
    return PaperResults(savings_figures(prices), {"savings": table})


def sentence_of(paper, **tables):
    [headline] = headlines({paper: PaperResults({}, tables)})
    return headline.sentence


def test_the_tables_have_a_row_for_each_name_of_their_types():
    assert tuple(_RECOMPUTE) == get_args(PaperName)
    assert tuple(_HEADLINE_CHARTS) == get_args(HeadlineTopic)
    assert tuple(_TABLES) == get_args(PublishedTable)


def test_the_cost_sentence_follows_the_prices_and_names_the_sizes_that_lose():
    prices = {"transceiver_dollars": 5000}
    only, full = (
        rs.cost(build("dgx-h100", gpus=1032), prices=prices).dollars
        for build in (rs.rail_only, rs.rail_optimized)
    )
    results = savings_at(prices, [1024, 1032, 4096])
    headline = savings_headline(results, "cost")
    loss = f"costs up to {only / full - 1:.1%} more"
    assert f"{loss} at 1,032 GPUs." in headline.sentence and loss in headline.chart_title
    assert "saves 38% to 77%" in headline.sentence and "38.3%" not in headline.sentence
    assert f"finds {results.figures['cost-least'].value:.1%} to" in headline.sentence

    never_loses = results._replace(tables={"savings": results.tables["savings"][[0, 2]]})
    sentence = savings_headline(never_loses, "cost").sentence
    assert sentence.endswith("costs no more at any size tried from 1,024 to 4,096 GPUs.")


def test_nothing_is_saved_of_a_network_that_draws_no_power():
    results = savings_at({"switch_watts": 0, "transceiver_watts": 0}, [1024, 1032])
    assert "finds 0.0% at the paper's sizes, and" in savings_headline(results, "power").sentence


@pytest.mark.parametrize(("gain", "words"), [(9.0, "claim lies"), (18.0, "claim does not lie")])
def test_hetccls_claim_is_said_to_lie_between_the_two_gloos_only_if_it_does(gain, words):
    gains = pl.DataFrame({"gloo": [5.0, gain], "torch_gloo": [100.0, 200.0]})
    assert f"{words} between" in sentence_of("HetCCL", gains=gains)


def test_a_slower_schedule_is_excused_only_where_te_ccls_time_is_below_the_bound():
    schedules = pl.DataFrame(
        {"ours": 1.0, "teccl": [1.0, 0.5, 0.5], "bound": [0.9, 0.9, 0.4], "taccl": [2.0, 0.9, None]}
    )
    sentence = sentence_of("TE-CCL", schedules=schedules)
    assert "TACCL's in 1 of 2" in sentence and "TE-CCL's in 1 of 3" in sentence
    assert "in 1 of the other 2" in sentence
    assert "bound" not in sentence_of("TE-CCL", schedules=schedules[[0, 2]])


def test_the_slowdowns_are_means_of_the_stored_study():
    case = {"load": "MoE step", "network": "rail-only"}
    trials = rs.published("failure_study").filter(
        **case, domain_size=8, routing="spray", part="nics", share=0.02
    )
    mean = failures.mean_slowdowns().filter(**case, part="NICs")["slowdown"].item()
    assert 1 + mean == pytest.approx((trials["time"] / trials["healthy_time"]).mean())
