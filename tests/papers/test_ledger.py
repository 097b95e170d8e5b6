import json
import re
from dataclasses import replace
from unittest import mock

import polars as pl
import pytest
import railsim as rs
from answers import railsim
from browser import assert_works_offline
from railsim.cli import app
from railsim.hardware import catalogue
from railsim.papers.ledger.results import RecomputedFigure
from railsim.papers.ledger.verdicts import status_of
from railsim.reports.ledger import tally
from typer.testing import CliRunner


@pytest.fixture(scope="module")
def reproduced(tmp_path_factory):
    report = tmp_path_factory.mktemp("ledger") / "report.html"
    result = CliRunner().invoke(
        app, ["reproduce", "--json", "--report", str(report)], catch_exceptions=False
    )
    return {row["id"]: row for row in json.loads(result.stdout)}, report


def test_a_claim_that_is_not_reproduced_says_why(reproduced):
    claims, _ = reproduced
    assert all(row["note"] for row in claims.values() if row["status"] != "reproduced")


def test_each_claim_names_its_setting_and_lies_within_its_span(reproduced):
    for row in reproduced[0].values():
        assert row["setting"]
        assert row["least"] is None or row["least"] <= row["ours"] <= row["most"]


def test_recalled_claims_are_counted_apart():
    claims = pl.DataFrame(
        {"known": ["printed", "recalled", "printed"], "status": ["differs", *["reproduced"] * 2]}
    )
    assert tally(claims) == (
        "Of 2 printed claims: reproduced 1, differs 1. Of 1 recalled claim: reproduced 1."
    )


def test_the_report_works_offline_and_shows_power_experts_and_failures(reproduced):
    text = assert_works_offline(reproduced[1]).text
    assert all(title in text for title in ("of the power", "An MoE step", "Goodput is"))


def test_the_report_opens_with_a_sentence_and_a_chart_for_each_main_claim(reproduced):
    claims, report = reproduced
    opening, ledger = report.read_text().split(">Every claim<")
    sections = re.findall(r'<h2>(.*)</h2>\n<p>(.*)</p>\n<div class="chart">', opening)
    sentences = dict(sections)
    assert [*sentences] == ["Cost", "Power", "MoE overhead", "Failures", "HetCCL", "TE-CCL"]
    assert opening.count('class="chart"') == 6 and "<table" not in opening
    assert all(text.endswith(".") and ". " not in text for text in sentences.values())
    for topic, claim, style in [
        ("Cost", "cost-most", ".1%"),
        ("Power", "power-least", ".1%"),
        ("HetCCL", "gain-least", ".1f"),
        ("HetCCL", "gain-most-all-ranks", ".0f"),
    ]:
        assert format(claims[claim]["ours"], style) in sentences[topic]
    assert "from 1,032 to 1,920" in sentences["Cost"]
    assert ledger.count("<small>Setting: ") == len(claims)


def test_the_terminal_opens_with_the_sentence_of_the_chosen_paper_alone(tmp_path):
    printed = railsim("reproduce --paper hetccl --report", tmp_path / "report.html").stdout
    sentence = printed.splitlines()[0]
    assert sentence.startswith("The HetCCL paper claims 17 to 19 times")
    assert sentence in (tmp_path / "report.html").read_text()
    assert "Rail-only" not in printed and "TE-CCL" not in printed


def test_a_wrong_price_or_bandwidth_turns_its_claims_to_differs(reproduced):
    entry = catalogue._entry

    def with_a_slow_a100(name):
        return replace(entry(name), hb_bandwidth=200e9) if name == "dgx-a100" else entry(name)

    with mock.patch.object(catalogue, "_entry", with_a_slow_a100):
        claims = rs.claims(paper="rail-only", prices={"transceiver_dollars": 5000})
    moved = {row["id"] for row in claims.to_dicts() if row != reproduced[0][row["id"]]}
    differing = set(claims.filter(status="differs")["id"])
    assert {"cost-least", "cost-most"} <= moved & differing and "all-to-all-least" in moved
    assert not {"power-least", "all-to-all-most"} & moved


@pytest.mark.parametrize(
    ("test", "figure", "condition", "status"),
    [
        ("equals", RecomputedFigure(10.9), None, "reproduced"),
        ("equals", RecomputedFigure(11.1), "if", "differs"),
        ("equals", RecomputedFigure(3, span=(2, 12)), "if", "differs"),
        ("equals", RecomputedFigure(10, span=(20, 30)), "if", "conditional"),
        ("at_least", RecomputedFigure(50), None, "reproduced"),
        ("at_least", RecomputedFigure(8), None, "differs"),
        ("at_most", RecomputedFigure(12), None, "differs"),
        ("at_most", RecomputedFigure(float("nan")), None, "differs"),
    ],
)
def test_the_status_follows_from_the_tolerance(test, figure, condition, status):
    claim = {"published": 10, "tolerance": 1, "test": test, "condition": condition}
    assert status_of(claim, figure) == status
