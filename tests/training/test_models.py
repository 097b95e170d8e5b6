import pickle
import re

import pytest
import railsim as rs
from railsim.llm.model import catalogue

GPT = {"layers": 128, "hidden": 25_600, "heads": 160, "seq_len": 2048, "vocab": 51_200}


@pytest.mark.parametrize(
    "name", [name for name, entry in catalogue().items() if "published_parameters" in entry]
)
def test_the_catalogue_is_within_one_percent_of_the_published_counts(name):
    published = catalogue()[name]["published_parameters"]
    assert rs.model(name).parameters == pytest.approx(published, rel=0.01)


def test_the_help_of_model_names_every_model_of_the_catalogue():
    assert set(re.findall(r'"([\w.-]+)"', rs.model.__doc__.split("Args:")[0])) == set(catalogue())


def test_a_gpt_has_the_parameters_and_flops_of_the_textbook():
    layers, h, _, s, vocab = GPT.values()
    model = rs.Model(**GPT)
    assert model.parameters == layers * (12 * h * h + 13 * h) + (vocab + s + 2) * h
    flops = 72 * layers * h * h * (1 + s / (6 * h) + vocab / (12 * layers * h))
    assert model.flops_per_token == pytest.approx(flops)


def test_a_token_meets_only_its_own_experts():
    assert rs.model("deepseek-v3", mtp_layers=0).active_parameters == pytest.approx(37e9, rel=0.02)
    assert rs.model("moe-52b").has_experts[:4].tolist() == [False, True, False, True]


def test_a_catalogue_model_can_be_changed_pickled_and_shown():
    model = rs.model("Llama3_70B", seq_len=32_768)
    assert pickle.loads(pickle.dumps(model)) == model
    assert "32,768 tokens" in repr(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 0}, "layers=0 is too small"),
        ({"hidden": 1e30}, "hidden=.* too large"),
        ({"heads": 150}, "heads=150 does not divide hidden=25600. Use 128 or 160"),
        ({"kv_heads": 7}, "kv_heads=7 does not divide"),
        ({"top_k": 2}, "Give experts"),
        ({"experts": 4, "top_k": 5}, "top_k=5 is too large"),
        ({"gated": "yes"}, "gated must be True or False, not 'yes'"),
    ],
)
def test_an_impossible_shape_is_refused(changes, message):
    with pytest.raises(rs.InputError, match=message):
        rs.Model(**GPT | changes)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(rs.InputError, match="Did you mean 'llama3-70b'"):
        rs.model("llama-70b")
