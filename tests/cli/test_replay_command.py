"""The servers that `railsim replay` takes, and what it says when a trace lacks sizes."""

import pytest
import railsim as rs
from answers import railsim
from profiler_traces import Profiler

ONE_NETWORK = "replay --network rail-only"


def summing(gpu):
    profiler = Profiler(16, gpu=gpu)
    profiler.collective("allreduce", 1000)
    return profiler


def test_replay_takes_the_gpu_that_the_trace_names_unless_told_otherwise(shared):
    path = shared / "data" / "user_files" / "trace_gpu_a.json"
    assert rs.read_trace(path).gpu == "NVIDIA A100-SXM4-80GB"
    assert "16 GPUs of dgx-a100" in railsim(ONE_NETWORK, path).stdout
    assert "16 GPUs of dgx-h100" in railsim(ONE_NETWORK, path, "--domain", "dgx-h100").stdout


def test_a_gpu_that_the_catalogue_lacks_needs_a_domain_or_a_cluster(tmp_path):
    path = summing("Tesla V100-SXM2-32GB").step().write(tmp_path / "trace", [0])
    with pytest.raises(rs.InputError, match=r"Tesla V100-SXM2-32GB, which the catalogue.*--domain"):
        railsim(ONE_NETWORK, path)
    assert "of dgx-a100" in railsim(ONE_NETWORK, path, "--domain", "dgx-a100").stdout
    rs.rail_only("dgx-b200", gpus=16).to_toml(tmp_path / "ours.toml")
    assert "of dgx-b200" in railsim("replay", path, "--cluster", tmp_path / "ours.toml").stdout


def test_a_trace_of_one_gpu_plays_whatever_that_gpu_is(shared):
    printed = railsim(ONE_NETWORK, shared / "data" / "user_files" / "hip_stream_a.json").stdout
    assert "MI250X, which the catalogue lacks" in printed and "1 ms" in printed


def test_replay_states_no_difference_between_networks_that_it_cannot_tell_apart(shared):
    printed = railsim("replay", shared / "data" / "user_files" / "deepep_silent_a.json").stdout
    assert "cannot compare networks" in printed and "49.5% of the step" in printed
    assert "+0.0%" not in printed


@pytest.mark.parametrize(("micros", "is_compared"), [(9000, False), (100, True)])
def test_networks_are_compared_only_if_most_communication_has_sizes(tmp_path, micros, is_compared):
    profiler = summing("NVIDIA H800")
    profiler.compute(micros, name="void deep_ep::internode_ll::dispatch<true>()")
    printed = railsim(ONE_NETWORK, profiler.step().write(tmp_path, [0])).stdout
    assert ("difference" in printed, "cannot compare" in printed) == (is_compared, not is_compared)
