"""The search over deployments."""

from functools import cache

import polars as pl
import pytest
import railsim as rs

CLUSTER, REQUESTS = rs.rail_only("dgx-h200", gpus=32), rs.request_mix(output_tokens=256)


@cache
def best(model="deepseek-v3", ttft="2s", tpot="50ms"):
    return rs.best_deployments(CLUSTER, model, REQUESTS, ttft=ttft, tpot=tpot)


def test_the_best_is_first_and_all_are_within_the_limits():
    table = best()
    assert table["tokens_per_second"].is_sorted(descending=True)
    assert table["ttft"].max() <= 2 and table["tpot"].max() <= 0.05 and table["gpus"].max() <= 32
    assert set(table["prefill_replicas"].is_null()) == set(table["attention_dp"]) == {True, False}
    assert best(tpot="25ms")["tokens_per_second"][0] < table["tokens_per_second"][0]


def test_the_front_has_the_points_that_none_beats_on_both_axes():
    table = best()
    for row in table.iter_rows(named=True):
        better = table.filter(
            pl.col("tokens_per_gpu") > row["tokens_per_gpu"],
            pl.col("tokens_per_user") > row["tokens_per_user"],
        )
        assert better.is_empty() == row["pareto"]


@pytest.mark.parametrize("model", ["deepseek-v3", "llama3-70b"])
def test_a_row_holds_when_serve_plays_its_rate_for_long(model):
    for row in best(model).unique("deployment", maintain_order=True).head(6).iter_rows(named=True):
        requests = rs.request_mix(count=100_000, output_tokens=256, rate=row["rate"])
        served = rs.serve(CLUSTER, model, rs.Deployment.from_row(row), requests)
        assert served.keeps_up
        assert served.tokens_per_second == pytest.approx(row["tokens_per_second"], rel=0.03)
        assert served.tpot == pytest.approx(row["tpot"], rel=0.1)
        assert served.ttft < 2 * 1.25


def test_no_plain_deployment_serves_a_tenth_more_within_the_limits():
    rate = 1.1 * best("llama3-70b")["rate"][0]
    requests = rs.request_mix(count=30_000, output_tokens=256, rate=rate)
    splits = [(tp, gpus) for tp in (1, 2, 4, 8) for gpus in range(tp, 33, tp)]
    for tp, gpus in splits:
        prefill = rs.Deployment(replicas=32 - gpus) if gpus < 32 else None
        deployment = rs.Deployment(tp=tp, replicas=gpus // tp, prefill=prefill)
        served = rs.serve(CLUSTER, "llama3-70b", deployment, requests)
        assert served.ttft > 2 or served.tpot > 0.05, deployment


def test_it_says_why_nothing_would_do():
    with pytest.raises(rs.InputError, match=r"least tpot [\d.]+ ms. Raise the limits"):
        best(tpot="1ms")
    with pytest.raises(rs.InputError, match=r"No deployment runs on these 8 GPUs.*do not fit"):
        rs.best_deployments(rs.rail_only("dgx-h100", gpus=8), "deepseek-v3", REQUESTS)


def test_it_needs_no_limits_and_takes_answers_of_one_token():
    server = rs.rail_only("dgx-h100", gpus=8)
    table = rs.best_deployments(server, "llama3-8b", rs.request_mix(output_tokens=1))
    assert table["tokens_per_second"][0] == pytest.approx(table["rate"][0])
    assert table["tokens_per_user"].is_null().all()


def test_only_a_spine_lets_it_try_the_old_kernels():
    spined = rs.best_deployments(rs.rail_optimized("dgx-h200", gpus=32), "deepseek-v3", REQUESTS)
    assert "deepep_v1" in spined["dispatch"] and best()["dispatch"].is_null().all()
