import io
import json

import polars as pl
import pytest
import railsim as rs
from railsim.cli import app
from typer.testing import CliRunner

SMALL = ["plan", "--gpus", "16", "--global-batch", "32", "--top", "2"]


def run(*arguments):
    return CliRunner().invoke(app, [*SMALL, *arguments], catch_exceptions=False).stdout


def test_it_lists_the_plans_of_best_plans():
    best = rs.best_plans(rs.rail_only("dgx-h100", gpus=16), "gpt-22b", global_batch=32, top=2, tp=4)
    assert json.loads(run("--model", "gpt-22b", "--tp", "4", "--json")) == best.to_dicts()
    assert f"{best['causal_mfu'][0]:.1%}" in run("--model", "gpt-22b", "--tp", "4")


def test_it_reads_a_config_and_writes_csv_that_gives_the_plan_back(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config | {"n_positions": 1024, "vocab_size": 50257}))
    row = pl.read_csv(io.StringIO(run("--model", str(path), "--csv"))).row(0, named=True)
    step = rs.train_step(
        rs.rail_only("dgx-h100", gpus=16), rs.read_model(path), rs.Plan.from_row(row)
    )
    assert step.time == pytest.approx(row["time"])


def test_it_prints_the_flags_of_the_first_plan():
    best = json.loads(run("--model", "qwen3-30b-a3b", "--dispatch", "deepep", "--json"))[0]
    flags = rs.megatron_flags("qwen3-30b-a3b", rs.Plan.from_row(best))
    assert "backend deepep" in flags
    assert flags in run("--model", "qwen3-30b-a3b", "--dispatch", "deepep")
    assert "flags" not in run("--model", "llama3-8b", "--software", "fsdp")


def test_a_power_of_two_of_gpus_takes_64_of_each_rack_of_72():
    racks = ["--model", "llama3-8b", "--domain", "gb200-nvl72", "--batch", "2304"]
    assert "uses 64 of the 72 GPUs" in run(*racks, "--gpus", "256")
    assert "of the 72 GPUs" not in run(*racks, "--gpus", "576")
    with pytest.raises(rs.InputError, match="whole gb200-nvl72 domains"):
        run(*racks, "--gpus", "100")


def test_it_says_when_nothing_fits():
    with pytest.raises(rs.InputError, match="GiB more"):
        run("--model", "gpt-1t")
