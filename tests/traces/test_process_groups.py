"""Groups, peers and batches, as PyTorch's versions record them."""

import json

import polars as pl
import pytest
import railsim as rs
from profiler_traces import Profiler, listed

CLUSTER = rs.rail_optimized(rs.domain("dgx-h100", size=2), gpus=12)
FLOATS = 10_000_000
# Ranks count through tp 2, then dp 2, then pp 3, so that no peer's place is its global rank.
TP = [[rank, rank + 1] for rank in range(0, 12, 2)]
DP = [[rank, rank + 2] for rank in range(12) if rank % 4 < 2]
PP = [[rank, rank + 4, rank + 8] for rank in range(4)]
STAGES = [range(first, first + 4) for first in (0, 4, 8)]


def three_ways(batched, **options):
    """A microbatch goes down the stages and comes back, and then the replicas sum."""
    profiler = Profiler(12, **options)
    for stage, to in [(0, 1), (1, 2), (2, 1), (1, 0), (0, None)]:
        profiler.compute(5000, STAGES[stage])
        for pair in TP[2 * stage : 2 * stage + 2]:
            profiler.collective("allreduce", FLOATS, pair, f"tp{pair}", "TENSOR_GROUP")
        for ranks in PP if to is not None else ():
            group = (FLOATS, ranks, f"pp{ranks}", "PIPELINE_GROUP")
            if batched:
                profiler.batch_isend_irecv([(ranks[stage], ranks[to])], *group)
            else:
                profiler.send(ranks[stage], ranks[to], *group)
        profiler.wait()
    for pair in DP:
        profiler.collective("allreduce", 4 * FLOATS, pair, f"dp{pair}", "DATA_PARALLEL_GROUP")
    return profiler.step()


def groups(trace, op):
    calls = [call for call in trace.columns().calls if call.operation.op == op]
    return sorted(group for call in calls for group in call.groups.tolist())


def between_stages(pipelines):
    return sorted(
        [one[a], one[b]] for one in pipelines for a, b in [(0, 1), (1, 2), (2, 1), (1, 0)]
    )


def sent(trace):
    ops = trace.columns()
    table = pl.DataFrame({"kind": ops.kinds, "size": ops.amount})
    return table.filter(~ops.computes).rows()


@pytest.mark.parametrize("global_peers", [True, False])
@pytest.mark.parametrize("batched", [False, True])
def test_a_job_with_tp_pp_and_dp_takes_what_arithmetic_says(tmp_path, batched, global_peers):
    trace = rs.read_trace(three_ways(batched, global_peers=global_peers).write(tmp_path))
    assert groups(trace, "send") == between_stages(PP)
    assert groups(trace, "all_reduce") == sorted(TP + DP)
    (hop := rs.Workload()).send(0, 4, 4 * FLOATS)
    in_tp, in_dp = (
        rs.collective(CLUSTER, "all_reduce", size * FLOATS, ranks=ranks).time
        for size, ranks in [(4, TP[0]), (16, DP[0])]
    )
    by_hand = 5 * (5e-3 + in_tp) + 4 * rs.simulate(CLUSTER, hop).time + in_dp
    assert rs.simulate(CLUSTER, trace).time == pytest.approx(by_hand, rel=0.01)


@pytest.mark.parametrize("batched", [False, True])
def test_a_rank_of_each_stage_stands_for_its_stage(tmp_path, batched):
    profiler = three_ways(batched)
    every = rs.read_trace(profiler.write(tmp_path / "every"))
    some = rs.read_trace(profiler.write(tmp_path / "some", PP[0]))
    for op in ("send", "all_reduce"):
        assert groups(some, op) == groups(every, op)
    expected = rs.simulate(CLUSTER, every).time
    assert rs.simulate(CLUSTER, some).time == pytest.approx(expected, rel=0.01)
    wider = rs.read_trace(tmp_path / "some", dp=4)
    assert groups(wider, "send") == between_stages([range(first, 24, 8) for first in range(8)])


@pytest.mark.parametrize("ranks", [[0], [5], [0, 1], [0, 8], [3, 6]])
def test_with_stages_missing_the_recorded_times_still_add_up_to_the_step(tmp_path, ranks):
    trace = rs.read_trace(three_ways(batched=True).write(tmp_path, ranks))
    assert {abs(src - dst) for src, dst in groups(trace, "send")} == {4}
    assert rs.simulate(CLUSTER, trace.as_recorded()).time == pytest.approx(trace.step_time, 0.01)


@pytest.mark.parametrize("old", [False, True])
def test_a_batch_that_also_sends_keeps_its_wait_for_a_stage_with_no_trace(tmp_path, old):
    profiler = Profiler(2, old=old)
    profiler.compute(50_000, [1])
    profiler.batch_isend_irecv([(0, 1), (1, 0)], FLOATS)
    profiler.wait()
    profiler.compute(1000)
    trace = rs.read_trace(profiler.step().write(tmp_path, [0]))
    assert groups(trace, "send") == [[0, 1], [1, 0]]
    assert rs.simulate(CLUSTER, trace).time == pytest.approx(profiler.time, rel=0.01)
    slow = rs.rail_optimized(rs.domain("dgx-h100", size=1, nic_bandwidth="1Gb/s"), gpus=2)
    assert rs.simulate(slow, trace).time > 4 * FLOATS / 125e6


def test_a_batch_of_collectives_is_one_of_all_their_bytes(tmp_path):
    profiler = Profiler(4)
    profiler.collective("allgather_into_tensor_coalesced", 1000, batch=3)
    profiler.collective("allreduce", 500)
    trace = rs.read_trace(profiler.step().write(tmp_path))
    assert sent(trace) == [("all_gather", 48_000), ("all_reduce", 2000)]


def edited(tmp_path, profiler, edit, rank=0):
    edit(file := profiler.step().trace(rank))
    (path := tmp_path / "edited.json").write_text(json.dumps(file))
    return rs.read_trace(path)


def test_a_call_with_two_kernels_is_one_collective(tmp_path):
    def split(file):
        [kernel] = [event for event in file["traceEvents"] if event["cat"] == "kernel"]
        kernel["dur"] /= 2
        file["traceEvents"].append(kernel | {"ts": kernel["ts"] + kernel["dur"]})

    (profiler := Profiler(4)).collective("all_to_all", 1000)
    trace = edited(tmp_path, profiler, split)
    [row] = trace.communication(rs.simulate(CLUSTER, trace)).to_dicts()
    assert (row["count"], row["bytes"], row["recorded"]) == (1, 4000, pytest.approx(1e-3))


def as_on_demand(file):
    """Kineto then writes pg_config itself, from the text that the kernels have."""
    for group in file["distributedInfo"]["pg_config"]:
        group["ranks"] = listed(group["ranks"])


@pytest.mark.parametrize(
    "ranks", [[*range(1, 128, 2)], [first + n for first in range(0, 128, 16) for n in range(8)]]
)
def test_a_list_of_ranks_that_was_cut_short_is_continued(tmp_path, ranks):
    (profiler := Profiler(128)).collective("allreduce", 1000, ranks, "7")
    assert ranks in groups(edited(tmp_path, profiler, as_on_demand, rank=1), "all_reduce")


def test_a_list_that_was_cut_short_and_has_no_pattern_is_refused(tmp_path):
    (profiler := Profiler(128)).collective("allreduce", 1000, [*range(39), 100], "7")
    with pytest.raises(rs.InputError, match=r"is cut short.*Add the group to pg_config"):
        edited(tmp_path, profiler, as_on_demand)


def test_splits_that_were_cut_short_are_noted(tmp_path):
    splits = {"In split size": listed([9] + [1] * 31)}
    (profiler := Profiler(32)).collective("all_to_allv", 4000, **splits)
    assert "at most 30" in " ".join(rs.read_trace(profiler.step().write(tmp_path, [0])).notes)


def test_a_peer_outside_its_group_is_refused(tmp_path):
    (profiler := Profiler(8)).collective("send", 1000, [2, 6], "3", **{"Dst Rank": 1})
    with pytest.raises(rs.InputError, match=r"rank 1, is not in its group.*global rank"):
        rs.read_trace(profiler.step().write(tmp_path, [2]))


@pytest.mark.parametrize(
    ("dtype", "width"),
    [("BFloat16", 2), ("Float8_e4m3fn", 1), ("UInt16", 2), ("Long", 8), ("ComplexDouble", 16)],
)
def test_a_size_counts_the_bytes_of_its_type(tmp_path, dtype, width):
    (profiler := Profiler(2)).collective("broadcast", 1000, dtype=dtype)
    assert sent(rs.read_trace(profiler.step().write(tmp_path))) == [("broadcast", 1000 * width)]
