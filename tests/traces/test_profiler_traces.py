import gzip
import json
import tarfile
from functools import cache

import polars as pl
import pytest
import railsim as rs
from hypothesis import given, settings
from hypothesis import strategies as st
from profiler_traces import Profiler
from railsim.formats.traces import kineto as events
from railsim.formats.traces import sources
from railsim.traces import merge

SERVER = rs.rail_only("dgx-h100", gpus=8)
MILLION = 1_000_000


def ddp(profiler, steps=1):
    """The first all-reduce runs beside 5 ms of compute, and the second holds up the optimizer."""
    for _ in range(steps):
        profiler.work(500)
        profiler.compute(2000)
        profiler.collective("allreduce", 4 * MILLION)
        profiler.compute(5000)
        profiler.collective("allreduce", 16 * MILLION)
        profiler.wait()
        profiler.compute(1000)
        profiler.step()
    return profiler


def sent(trace, cluster=SERVER):
    return rs.simulate(cluster, trace).ops.filter(pl.col("kind") != "compute")


def groups(trace):
    return [
        call.groups.tolist() for call in trace.columns().calls if call.operation.op != "compute"
    ]


@cache
def on_the_server(name, size):
    return 1e6 * rs.collective(SERVER, name, size, ranks=range(4)).time


ACTIONS = {
    "compute": lambda profiler, n: profiler.compute(n),
    "straggle": lambda profiler, n: profiler.compute(n, ranks=[1]),
    "work": lambda profiler, n: profiler.work(n),
    "sum": lambda profiler, n: profiler.collective("all_reduce", 50_000 * n),
    "wait": lambda profiler, _: profiler.wait(),
    "synchronize": lambda profiler, _: profiler.synchronize(),
}


@settings(max_examples=40)
@given(
    program=st.lists(
        st.tuples(st.sampled_from(list(ACTIONS)), st.sampled_from([100, 300, 3000])), max_size=12
    ),
    slowness=st.sampled_from([0.25, 4]),
    sync_events=st.booleans(),
)
def test_a_trace_from_another_network_plays_as_the_program_would_on_this_one(
    tmp_path_factory, program, slowness, sync_events
):
    def recorded(factor):
        profiler = Profiler(4, lambda *call: factor * on_the_server(*call), sync_events=sync_events)
        for action, amount in [*program, ("compute", 1000)]:
            ACTIONS[action](profiler, amount)
        return profiler.step()

    elsewhere = recorded(slowness)
    trace = rs.read_trace(elsewhere.write(tmp_path_factory.mktemp("trace")))
    assert rs.simulate(SERVER, trace).time == pytest.approx(recorded(1).time, rel=0.02)
    assert rs.simulate(SERVER, trace.as_recorded()).time == pytest.approx(elsewhere.time, rel=0.02)


def test_communication_is_hidden_beside_compute_and_exposed_where_compute_waits(tmp_path):
    trace = rs.read_trace(ddp(Profiler(4), steps=3).write(tmp_path))
    [row] = trace.communication(rs.simulate(SERVER, trace)).to_dicts()
    small, large = (on_the_server("all_reduce", n * MILLION) / 1e6 for n in (16, 64))
    assert (trace.steps, row["kind"], row["count"], row["bytes"]) == (3, "all_reduce", 2, 80e6)
    assert [row["recorded"], row["hidden"], row["exposed"]] == pytest.approx([2e-3, small, large])


def test_waiting_for_a_slow_rank_is_not_communication(tmp_path):
    profiler = Profiler(4, lambda *_: 100.0)
    profiler.compute(9000, ranks=[2])
    profiler.collective("allreduce", 1000)
    trace = rs.read_trace(profiler.step().write(tmp_path))
    run = rs.simulate(SERVER, trace)
    assert trace.communication(run)["recorded"].item() == pytest.approx(100e-6)
    assert run.time == pytest.approx(9e-3, rel=0.01)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("allreduce", "all_reduce", 4000),
        ("_allgather_base", "all_gather", 16_000),
        ("_reduce_scatter_base", "reduce_scatter", 4000),
        ("all_to_all", "all_to_all", 4000),
        ("broadcast", "broadcast", 4000),
    ],
)
def test_a_size_is_the_whole_buffer_from_the_kernel_or_from_the_hosts_call(
    tmp_path, old, name, kind, size
):
    profiler = Profiler(4, old=old)
    profiler.collective(name, 1000)
    trace = rs.read_trace(profiler.step().write(tmp_path, [0]))
    assert sent(trace).select("kind", "size").rows() == [(kind, size)]
    assert any("no process group" in note for note in trace.notes) == old


def hybrid():
    """Eight ranks, in tensor-parallel pairs and data-parallel fours."""
    profiler = Profiler(8)
    profiler.compute(1000)
    for first in range(0, 8, 2):
        profiler.collective("allreduce", MILLION, [first, first + 1], f"t{first}", "TENSOR_GROUP")
    for first in range(2):
        profiler.collective("allreduce", MILLION, range(first, 8, 2), f"d{first}", "DATA_PARALLEL")
    return profiler.step()


def test_one_rank_stands_for_all_and_takes_as_long_as_all_their_traces(tmp_path):
    one, every = (rs.read_trace(hybrid().write(tmp_path / n, r)) for n, r in [("a", [0]), ("b", 0)])
    assert groups(one) == [[[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 2, 4, 6], [1, 3, 5, 7]]]
    assert rs.simulate(SERVER, one).time == pytest.approx(rs.simulate(SERVER, every).time, rel=1e-3)
    assert "stand for all" in one.notes[0]


@pytest.mark.parametrize("ranks", [[0], range(8)])
@pytest.mark.parametrize("dp", [2, 32])
def test_dp_widens_the_groups_that_sum_gradients_and_no_others(tmp_path, ranks, dp):
    trace = rs.read_trace(hybrid().write(tmp_path, ranks), dp=dp)
    found = sorted(group for call in groups(trace) for group in call)
    pairs = [[first, first + 1] for first in range(0, 2 * dp, 2)]
    assert found == sorted([*pairs, [*range(0, 2 * dp, 2)], [*range(1, 2 * dp, 2)]])


def test_sends_pair_up_with_their_receives(tmp_path):
    profiler = Profiler(2)
    profiler.compute(3000, ranks=[0])
    profiler.send(0, 1, 100 * MILLION)
    profiler.wait()
    profiler.compute(3000, ranks=[1])
    trace = rs.read_trace(profiler.step().write(tmp_path))
    alone = rs.Workload()
    alone.send(0, 1, 400e6)
    expected = 6e-3 + rs.simulate(SERVER, alone).time
    assert rs.simulate(SERVER, trace).time == pytest.approx(expected, rel=0.01)


def test_an_uneven_all_to_all_keeps_its_splits(tmp_path):
    profiler = Profiler(2)
    profiler.collective("all_to_allv", 100 * MILLION, **{"In split size": "[3, 1]"})
    trace = rs.read_trace(profiler.step().write(tmp_path))
    expected = rs.all_to_all_v(SERVER, [[3e8, 1e8], [3e8, 1e8]], ranks=[0, 1]).time
    [(start, finish)] = sent(trace).select("start", "finish").rows()
    assert finish - start == pytest.approx(expected)


def test_past_a_limit_of_different_splits_the_rest_are_even_and_a_note_says_so(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(merge, "_MAX_MATRICES", 1)
    profiler = Profiler(2)
    for splits, is_noted in [("[3, 1]", False), ("[6, 2]", False), ("[1, 3]", True)]:
        profiler.collective("all_to_allv", 1000, **{"In split size": splits})
        trace = rs.read_trace(profiler.step().write(tmp_path))
        assert ("timed as even ones" in " ".join(trace.notes)) == is_noted


def test_a_file_a_folder_an_archive_and_their_packed_forms_read_alike(tmp_path):
    folder = ddp(Profiler(2)).write(tmp_path / "plain", [0])
    text = (folder / "rank0.json").read_text()
    (folder / "config.json").write_text("{}")
    (tmp_path / "packed.json.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "windows.json").write_text(text, encoding="utf-8-sig")
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(folder, "traces")
    names = ["plain", "plain/rank0.json", "packed.json.gz", "windows.json", "all.tar.gz"]
    assert len({rs.simulate(SERVER, rs.read_trace(tmp_path / name)).time for name in names}) == 1


def test_a_trace_with_no_sizes_says_how_to_record_them(tmp_path):
    profiler = Profiler(2, old=True)
    profiler.collective("all_reduce", None)
    with pytest.raises(rs.InputError, match=r"rank0\.json: ncclKernel.* at ts.*record_shapes=True"):
        rs.read_trace(profiler.step().write(tmp_path))
    profiler.collective("all_reduce", 1000)
    trace = rs.read_trace(profiler.step().write(tmp_path))
    assert sent(trace).height == 1 and "keep their recorded time" in " ".join(trace.notes)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_file_is_named(tmp_path, pack):
    whole = pack(json.dumps(ddp(Profiler(2)).trace()).encode())
    (tmp_path / "cut.json").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(rs.InputError, match=r"cut\.json.*truncated"):
        rs.read_trace(tmp_path / "cut.json")


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("allreduce", 10)], r"rank1\.json has 1 on .*none for all_reduce.*rank0\.json"),
        ([("allreduce", 10), ("allreduce", 99)], r"number 2 on .*80 bytes.*396 bytes \(rank1"),
        ([("broadcast", 10), ("allreduce", 20)], r"number 1 on .*broadcast of 40 bytes \(rank1"),
    ],
)
def test_collectives_that_do_not_pair_up_are_named(tmp_path, calls, message):
    for rank, own in enumerate([[("allreduce", 10), ("allreduce", 20)], calls]):
        profiler = Profiler(2)
        for call in own:
            profiler.collective(*call)
        profiler.step().write(tmp_path, [rank])
    with pytest.raises(rs.InputError, match=f"do not pair up.*{message}"):
        rs.read_trace(tmp_path)


def test_ranks_that_wait_for_each_other_are_named(tmp_path):
    for rank, order in enumerate(["ab", "ba"]):
        profiler = Profiler(2)
        for group in order:
            profiler.collective("allreduce", 10, group=group)
        profiler.step().write(tmp_path, [rank])
    with pytest.raises(rs.InputError, match=r"in a cycle, through all_reduce.*rank0\.json"):
        rs.read_trace(tmp_path)


@pytest.mark.parametrize("name", ["big.json", "big.json.gz", "big.tar.gz"])
def test_a_file_past_the_limit_is_refused_by_its_unpacked_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 2**20)
    (tmp_path / "big.json").write_bytes(content := b" " * (2**20 + 1))
    (tmp_path / "big.json.gz").write_bytes(gzip.compress(content))
    with tarfile.open(tmp_path / "big.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "big.json.gz", "big.json.gz")
    with pytest.raises(rs.InputError, match=r"big\.json.* is past the limit of .* unpacked"):
        rs.read_trace(tmp_path / name)


@pytest.mark.parametrize("event", [{}, {"ph": "i"}])
def test_too_many_events_are_refused(tmp_path, monkeypatch, event):
    monkeypatch.setattr(events, "MAX_EVENTS", 100)
    (tmp_path / "many.json").write_text(json.dumps({"traceEvents": [event] * 101}))
    with pytest.raises(rs.InputError, match=r"many\.json: past the limit of 100 events"):
        rs.read_trace(tmp_path / "many.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("{}", "no traceEvents"),
        ('{"traceEvents": []}', "ProfilerActivity.CUDA"),
        ('{"traceEvents": 3}', "not a whole profiler trace"),
        ('{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1, "dur": -1}]}', "has dur -1"),
    ],
)
def test_what_is_no_trace_is_refused(tmp_path, content, message):
    (tmp_path / "trace.json").write_text(content)
    with pytest.raises(rs.InputError, match=message):
        rs.read_trace(tmp_path / "trace.json")
