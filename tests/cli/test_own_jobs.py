import json

import pytest
import railsim as rs
from answers import railsim
from megatron_runs import COMMAND, log
from profiler_traces import Profiler


@pytest.fixture
def trace(tmp_path):
    profiler = Profiler(2)
    for _ in range(2):
        profiler.collective("allreduce", 10**7)
        profiler.compute(300)
        profiler.step()
    return profiler.write(tmp_path / "trace")


def test_replay_sets_the_recorded_step_beside_each_networks(trace):
    rows = json.loads(railsim("replay", trace, "--dp", 20, "--json").stdout)
    workload = rs.read_trace(trace, dp=20)
    run = rs.simulate(rs.fat_tree("dgx-h100", gpus=24), workload)
    assert [row["network"] for row in rows] == ["rail-only", "rail-optimized", "fat-tree"]
    assert rows[2]["recorded_step"] == workload.step_time
    assert rows[2]["predicted_step"] == pytest.approx(run.time / 2)
    assert rows[2]["hidden"] == pytest.approx(300e-6)
    assert rows[2]["exposed"] == pytest.approx(rows[2]["time"] - 300e-6)


def test_replay_writes_a_report_and_a_perfetto_trace_of_every_network(trace, tmp_path):
    report, timeline = tmp_path / "report.html", tmp_path / "runs.json"
    printed = railsim("replay", trace, "--report", report, "--perfetto", timeline).stdout
    assert "exposed" in printed and "the mean of 2 steps" in report.read_text()
    events = json.loads(timeline.read_text())["traceEvents"]
    assert sum(event["name"] == "all_reduce of 40000000 bytes" for event in events) == 2 * 3


def test_replay_takes_a_trace_with_no_communication_and_no_recorded_step(tmp_path):
    work = rs.Workload()
    work.compute([0], "3ms")
    folder = work.to_chakra(tmp_path / "trace")
    assert "3 ms" in railsim("replay", folder, "--report", tmp_path / "report.html").stdout


def test_replay_keeps_its_input_and_refuses_a_cluster_that_is_too_small(trace):
    before = (trace / "rank1.json").read_text()
    for given in (trace, trace / "rank1.json"):
        with pytest.raises(rs.InputError, match="is an input"):
            railsim("replay", given, "--perfetto", trace / "rank1.json")
    assert (trace / "rank1.json").read_text() == before
    with pytest.raises(rs.InputError, match="needs 64 GPUs, and the cluster has 8"):
        railsim("replay", trace, "--dp", 64, "--gpus", 8)


def test_plan_calibrates_on_a_log_and_ranks_the_changes(tmp_path):
    (path := tmp_path / "train.log").write_text(log(num_layers=8))
    printed = railsim("plan", "--job", path, "--gpus", 32).stdout
    assert "on 16 GPUs of rail-optimized: 2.5 s a step" in printed
    assert all(word in printed for word in ("compute", "bubble", "NICs of 800 Gb/s", "Measured"))
    rows = json.loads(railsim("plan", "--job", path, "--json").stdout)
    assert [row["time"] / (1 - row["gain"]) for row in rows] == pytest.approx(
        [2.5] * len(rows), rel=1e-3
    )


def test_plan_says_when_it_cannot_calibrate(tmp_path):
    (path := tmp_path / "train.log").write_text(log([1, 1], num_layers=4))
    assert "not calibrated. The step took 1 ms" in railsim("plan", "--job", path).stdout
    path.write_text(f"{COMMAND} --num-layers 4")
    printed = railsim("plan", "--job", path, "--gpus", 32).stdout
    assert "dp 8 on 32 GPUs" in printed and "no measured step" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [("--gpus 8", "Which model"), ("--job train.log --tp 2", "--job already sets what --tp would")],
)
def test_plan_takes_a_model_or_a_job(line, message):
    with pytest.raises(rs.InputError, match=message):
        railsim("plan", *line.split())
