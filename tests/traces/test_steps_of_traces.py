"""Which kernels and which ProfilerSteps make a trace's steps."""

import json

import pytest
import railsim as rs
from profiler_traces import Profiler

SERVER = rs.rail_only("dgx-h100", gpus=8)


@pytest.mark.parametrize(("name", "step"), [("hip_stream_a", 1e-3), ("earlier_step_a", 20e-3)])
def test_a_users_trace_has_its_step(shared, name, step):
    trace = rs.read_trace(shared / "data" / "user_files" / f"{name}.json")
    assert trace.step_time == pytest.approx(step)
    assert rs.simulate(SERVER, trace).time / trace.steps == pytest.approx(step)


def ahead_of_its_gpu(sum_micros):
    """The host takes 4 ms a step and never waits. Two steps come before the three recorded."""
    profiler = Profiler(4, lambda *_: sum_micros)
    for step in range(5):
        if step == 2:
            profiler.start_recording()
        profiler.compute(2000)
        profiler.collective("allreduce", 1000)
        profiler.wait()
        profiler.work(4000)
        profiler.step(synchronize=False)
    return profiler


@pytest.mark.parametrize("ranks", [[0], range(4)])
def test_collectives_of_an_earlier_step_are_left_out_and_the_host_still_sets_a_floor(
    tmp_path, ranks
):
    trace = rs.read_trace(ahead_of_its_gpu(8000.0).write(tmp_path, ranks))
    assert trace.step_time == pytest.approx(10e-3, rel=0.01)
    assert rs.simulate(SERVER, trace.as_recorded()).time == pytest.approx(30e-3, rel=0.01)
    run = rs.simulate(SERVER, trace)
    assert trace.communication(run)["count"].item() == 1
    assert run.time / 3 == pytest.approx(4e-3, rel=0.01)
    assert "launched before the first step" in " ".join(trace.notes)


@pytest.mark.parametrize("are_launches_recorded", [False, True])
@pytest.mark.parametrize(("work", "step"), [(0, 5e-3), (20_000, 20e-3)])
def test_a_host_that_waits_for_a_backlog_is_not_charged_for_it(
    tmp_path, are_launches_recorded, work, step
):
    profiler = Profiler(1)
    profiler.compute(9000)
    profiler.began = [*profiler.host]
    if not are_launches_recorded:
        profiler.start_recording()
    profiler.compute(5000)
    profiler.work(work)
    assert rs.read_trace(profiler.step().write(tmp_path)).step_time == pytest.approx(step, rel=0.01)


def test_a_kernel_whose_launch_was_lost_within_a_step_is_kept(tmp_path):
    profiler = Profiler(1)
    profiler.synchronize()
    profiler.compute(3000)
    profiler.compute(2000)
    file = profiler.step().trace()
    del file["traceEvents"][1]
    (tmp_path / "lost.json").write_text(json.dumps(file))
    assert rs.read_trace(tmp_path).step_time == pytest.approx(5e-3, rel=0.01)


def test_the_empty_step_in_which_the_profiler_stops_does_not_count(tmp_path):
    profiler = Profiler(1)
    profiler.compute(9000)
    trace = rs.read_trace(profiler.step().step().write(tmp_path))
    assert (trace.steps, trace.step_time) == (1, pytest.approx(9e-3, rel=0.01))


def test_a_trace_with_no_steps_shrinks_with_a_faster_network(tmp_path):
    profiler = Profiler(2, lambda *_: 9000.0)
    profiler.compute(1000)
    profiler.collective("allreduce", 10)
    trace = rs.read_trace(profiler.write(tmp_path))
    assert trace.step_time == pytest.approx(10e-3, rel=0.01)
    assert rs.simulate(SERVER, trace).time == pytest.approx(1e-3, rel=0.05)
