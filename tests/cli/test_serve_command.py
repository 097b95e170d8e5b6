import json

import polars as pl
import pytest
import railsim as rs
from railsim.cli import app
from typer.testing import CliRunner


def run(*arguments):
    command = ["serve", "--model", "llama3-70b", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def test_without_tp_it_lists_the_best_deployments():
    cluster = rs.rail_optimized("dgx-h100", gpus=16)
    best = rs.best_deployments(cluster, "llama3-70b", rs.request_mix(), ttft="1s", tpot="50ms")
    rows = json.loads(run("--gpus", 16, "--ttft", "1s", "--top", 3, "--json"))
    assert rows[0] == best.row(0, named=True) and len({row["deployment"] for row in rows}) == 3
    assert best["deployment"][0] in run("--gpus", 16, "--ttft", "1s")


def test_with_tp_it_times_one_deployment_and_writes_each_request(tmp_path):
    rs.request_mix(count=50, rate=3.0).write_csv(path := tmp_path / "requests.csv")
    deployment = rs.Deployment(tp=4, replicas=2, software="vllm", prefill=rs.Deployment(tp=2))
    served = rs.serve(rs.rail_optimized("dgx-h100", gpus=16), "llama3-70b", deployment, path)
    options = ["--tp", 4, "--replicas", 2, "--prefill-tp", 2, "--software", "vllm"]
    [row] = json.loads(run(path, *options, "--json", "--output", tmp_path / "out.csv"))
    assert (row["ttft"], row["tpot"], row["keeps_up"]) == (served.ttft, served.tpot, True)
    assert pl.read_csv(tmp_path / "out.csv").equals(served.requests)
    assert "cannot keep up" in run("--tp", 2, "--rate", 500)
    with pytest.raises(rs.InputError, match="is an input"):
        run(path, *options, "--output", path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", 8, "--replicas", 2], "--replicas is for one deployment"),
        (["--tp", 2, "--tpot", "1s"], "--tpot is for a search"),
        (["--tp", 2, "--prefill-replicas", 2], "needs --prefill-tp"),
        (["trace.csv", "--tp", 2, "--rate", 2], "already sets what --rate would"),
        ([], "Give --gpus"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(arguments, message):
    with pytest.raises(rs.InputError, match=message):
        run(*arguments)
