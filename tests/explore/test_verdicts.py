"""What the advisor says of its first design."""

import base64
import io
import re

import polars as pl
import pytest
import railsim as rs
from browser import assert_works_offline

ONE = {"domains": "dgx-h100", "radixes": 64, "oversubscriptions": 1, "planes": 1, "rails": [None]}
ONE |= {"technology": "infiniband", "networks": ["rail-only", "rail-optimized"]}


@pytest.fixture(scope="module")
def racks():
    options = ONE | {"domains": "gb300-nvl72", "global_batch": 4096}
    return rs.advise("deepseek-v3", gpus=9216, **options)


def first_line(designs):
    return designs["why"][0].splitlines()[0]


def test_a_saving_on_the_network_at_the_same_speed_is_a_clear_win(racks):
    cheap, dear = racks.to_dicts()
    assert (round(cheap["dollars"] / 1e6), round(dear["dollars"] / 1e6)) == (726, 769)
    assert dear["time_to_train"] == pytest.approx(cheap["time_to_train"], rel=0.01)
    assert 0.04 < dear["behind_least"] < dear["behind"] < dear["behind_most"] < 0.07
    assert not dear["within_error"] and "beyond the model's error" in cheap["why"]


def test_idle_gpus_are_counted_and_priced_and_a_batch_that_uses_them_is_named(racks):
    assert racks["idle_gpus"][0] == 1024
    assert "they cost $71.68M. A batch of 4,608 would leave 0 idle" in racks["why"][0]


@pytest.mark.usefixtures("no_timed_scenarios")
def test_unless_a_batch_is_given_racks_get_one_that_uses_them_all():
    designs = rs.advise("llama3-8b", gpus=1024, **ONE | {"domains": "gb200-nvl72"})
    assert designs["gpus", "global_batch", "idle_gpus"].row(0) == (1008, 4032, 0)


@pytest.mark.usefixtures("no_timed_scenarios")
def test_between_two_gpus_the_whole_time_is_in_doubt():
    options = ONE | {"domains": ["dgx-h100", "dgx-h200"], "gpus": 128, "global_batch": 128}
    designs = rs.advise("llama3-8b", **options).with_columns(
        width=pl.col("behind_most") - pl.col("behind_least")
    )
    is_like_the_first = pl.col("domain") == designs["domain"][0]
    same, other = designs.filter(is_like_the_first), designs.filter(~is_like_the_first)
    assert same["width"].max() < 0.01 < 0.1 < other["width"].min()


def test_a_flip_is_in_the_first_line_with_the_design_that_is_never_far_behind():
    options = ONE | {"networks": "fat-tree", "radixes": 16, "oversubscriptions": [1, 7]}
    options |= {"gpus": 256, "pods": [None]}
    designs = rs.advise("llama3-8b", global_batch=4096, **options)
    safe = designs.filter(oversubscription=1)["design"][0]
    assert designs["oversubscription"][0] == 7
    assert re.search(r"wins with .*qwen3-235b-a22b as the model to train", first_line(designs))
    stated = re.search(
        rf"{re.escape(safe)}, which is never more than ([\d.]+)%", first_line(designs)
    )
    worst = designs.scenarios.filter(design=safe)["behind"].max()
    assert float(stated[1]) / 100 == pytest.approx(worst, abs=1e-3)
    direct = rs.advise("qwen3-235b-a22b", global_batch=4096, **options)
    scenario = designs.scenarios.filter(scenario="qwen3-235b-a22b as the model to train").sort(
        "behind"
    )
    assert dict(scenario["design", "behind"].rows()) == pytest.approx(
        dict(direct["design", "behind"].rows())
    )


def test_where_nothing_flips_the_answer_the_first_line_says_that():
    designs = rs.advise("llama3-8b", gpus=256, **ONE | {"domains": "gb200-nvl72"})
    assert "holds under all" in first_line(designs)
    assert designs.scenarios.filter(design=designs["design"][0])["behind"].max() == 0


def test_the_price_that_is_said_to_flip_the_choice_does():
    options = ONE | {"gpus": 256, "global_batch": 256, "nic_bandwidths": ["100Gb/s", "400Gb/s"]}
    why = rs.advise("llama3-8b", **options)["why"][0]
    side, factor, rival = re.search(
        r"h100 GPUs \w+ (below|above) ([\d.]+) times the price used here, (.+?) wins", why
    ).groups()
    past = float(factor) * (1.02 if side == "above" else 0.98)
    assert rs.advise("llama3-8b", gpu_dollars=35_000 * past, **options)["design"][0] == rival


@pytest.mark.parametrize(("gpus", "is_just_past"), [(2056, True), (2048, False), (3072, False)])
def test_a_size_just_past_a_tier_is_told_so(gpus, is_just_past):
    why = rs.advise("llama3-8b", gpus=gpus, **ONE | {"networks": "fat-tree"})["why"][0]
    fewer = rs.cost(rs.fat_tree("dgx-h100", gpus=2048)).dollars
    assert ("would save a tier" in why) == is_just_past
    assert not is_just_past or (
        f"costs ${fewer / 1e6:.2f}M instead" in why and "8 GPUs fewer" in why
    )


def test_only_rail_only_needs_nccl_kept_to_the_rails(racks):
    only, full = (dict(racks.settings(row).rows()) for row in (0, 1))
    assert "do not guarantee" in only["NCCL_CROSS_NIC=0"] and "NCCL_CROSS_NIC=0" not in full


def test_the_report_serves_both_readers_offline(racks, tmp_path):
    path = racks.to_html(tmp_path / "advice.html")
    text = assert_works_offline(path).text
    for_the_buyer, for_the_team = text.split("For the network team")
    for expected in (
        first_line(racks),
        f"${racks['dollars'][0] / 1e6:.2f}M",
        "MW",
        "Electricity",
        "$70,000\tassumed",
    ):
        assert expected in for_the_buyer
    for expected in ("NCCL_CROSS_NIC=0", "To port", "multi-mode"):
        assert expected in for_the_team
    assert not re.search(r"\b[a-z]+_(dollar|train|gpus|port)", text)
    attached = base64.b64decode(re.search(r"text/csv;base64,([^\"]+)", path.read_text())[1])
    assert pl.read_csv(io.BytesIO(attached)).height == rs.cost(racks.cluster()).cables.height


def test_a_name_stays_text_in_the_report(tmp_path):
    name = "</script><b>ours"
    own = [rs.fat_tree("dgx-h100", gpus=16, name=name)]
    path = rs.advise("llama3-8b", networks=own).to_html(tmp_path / "advice.html")
    assert name not in path.read_text() and name in assert_works_offline(path).text


def test_a_tier_is_also_saved_by_switches_that_the_full_size_has_no_use_for():
    options = {"domains": "dgx-h100", "networks": "rail-only", "technology": "roce"}
    why = rs.advise("llama3-8b", gpus=2056, oversubscriptions=1, **options)["why"][0]
    assert (
        "with 2,048 GPUs, the network of rail-only dgx-h100 (400 Gb/s, radix 256, 2 planes" in why
    )


def test_a_tie_between_servers_is_said_beside_a_clear_lead_of_the_network():
    options = ONE | {"domains": ["dgx-h100", "dgx-h200"], "gpus": 256, "global_batch": 4096}
    why = rs.advise("llama3-8b", gpu_dollars={"h200": 35_000}, **options)["why"][0]
    assert "beyond the model's error" in why
    assert re.search("servers is too close to call: it leads rail-only dgx-h100", why)
