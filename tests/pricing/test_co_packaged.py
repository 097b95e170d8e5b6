"""Switches with co-packaged optics, and ports of 1.6 Tb/s."""

import pytest
import railsim as rs
from answers import railsim

CO_PACKAGED = {"base": "shop", "co_packaged": True}


def switches(bill):
    return bill.table.filter(part="switch")


def test_only_the_nics_keep_their_transceivers_and_the_price_stays():
    cluster = rs.rail_optimized("dgx-b300", gpus=576, radix=144)
    plain, built_in = (rs.cost(cluster, prices=one) for one in ("shop", CO_PACKAGED))
    assert set(switches(plain)["item"]) == {"Q3400 switch, 144 × 800G"}
    assert (plain.n_transceivers, built_in.n_transceivers) == (4 * 576, 576)
    assert built_in.dollars == pytest.approx(plain.dollars)
    assert built_in.watts == 12 * 3950 + 576 * 17 < plain.watts
    assert any("as much as its ports and their transceivers" in note for note in built_in.notes)
    assert not built_in.substitutions


def test_a_co_packaged_switch_takes_no_copper():
    rack = rs.fat_tree("dgx-b300", gpus=32, radix=144)
    assert set(rs.cost(rack, prices="shop").cables["medium"]) == {"copper"}
    bill = rs.cost(rack, prices=CO_PACKAGED)
    assert set(bill.cables["medium"]) == {"single-mode"}
    assert bill.n_transceivers == 32


def test_a_tier_that_no_model_fits_keeps_its_transceivers_and_the_notes_say_so(tmp_path):
    (tmp_path / "p.toml").write_text("version = 1\nbase = 'shop'\nco_packaged = true\n")
    bill = rs.cost(rs.fat_tree("dgx-b300", gpus=512, radix=(32, 144)), prices=tmp_path / "p.toml")
    assert bill.table.filter(part="transceiver", where="spine")["count"].sum() == 512
    assert len(bill.substitutions) == 1 and "fits the leaf switches" in bill.notes[0]
    printed = railsim(f"cost --cluster deepseek --prices {tmp_path / 'p.toml'}").stdout
    assert "No model with co-packaged optics fits the spine switches" in printed


def test_a_list_with_no_such_models_says_so_and_costs_the_same():
    cluster = rs.fat_tree("dgx-b300", gpus=32, radix=144)
    bill = rs.cost(cluster, prices={"co_packaged": True})
    assert bill.dollars == rs.cost(cluster).dollars
    assert "has no model with co-packaged optics" in bill.notes[0]


def test_a_models_price_follows_the_transceivers_but_its_watts_do_not():
    prices = CO_PACKAGED | {"transceiver_dollars": 100, "transceiver_watts": 1}
    line = switches(rs.cost(rs.fat_tree("dgx-b300", gpus=32, radix=144), prices=prices))
    assert line.select("dollars", "watts").row(0) == (144 * (1400 + 100), 3950)


def test_a_model_of_ones_own_is_its_ports_and_their_transceivers_unless_priced():
    model = {"name": "ours", "ports": 64, "speed": "400Gb/s", "co_packaged": True}
    cluster = rs.fat_tree("dgx-h100", gpus=64)
    plain, built_in = (
        rs.cost(cluster, prices={"switch": [model], "co_packaged": asked})
        for asked in (False, True)
    )
    assert (plain.n_transceivers, built_in.n_transceivers) == (128, 64)
    assert (built_in.dollars, built_in.watts) == (plain.dollars, plain.watts)


@pytest.mark.parametrize(
    ("domain", "radix", "item"),
    [
        ("vr200-nvl72", 64, "Tomahawk 6 switch, 64 × 1600G"),
        ("gb300-nvl72", 128, "SN6600 switch, 128 × 800G"),
        ("gb200-nvl72", 256, "switch, 256 × 400G"),
    ],
)
def test_switches_of_102_terabits_serve_links_of_800_gigabits_and_more(domain, radix, item):
    cluster = rs.fat_tree(domain, gpus=72, radix=radix, technology="roce")
    assert set(switches(rs.cost(cluster, prices="shop"))["item"]) == {item}


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        ({"co_packaged": "yes"}, "co_packaged"),
        (
            {"switch": [{"name": "a", "ports": 8, "speed": "1Gb/s", "co_packaged": 2}]},
            "co_packaged",
        ),
        ({"switch": [{"name": "a", "ports": 8, "speed": "1Gb/s", "slowest": "2Gb/s"}]}, "or less"),
    ],
)
def test_bad_keys_say_what_would_work(prices, message):
    with pytest.raises(rs.InputError, match=message):
        rs.cost(rs.fat_tree("dgx-h100", gpus=8), prices=prices)
