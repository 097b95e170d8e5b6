import json
import pickle

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim.workloads import ops, workload

H = "dgx-h100"
IDEAL = rs.rail_only(H, gpus=16).ideal()


def example():
    mine = rs.Workload(name="mine")
    a = mine.compute(range(16), "3ms", tag="forward")
    b = mine.collective("all_gather", 6.4e9, ranks=range(0, 16, 8), after=a)
    mine.send(0, 8, 50e6, after=[a, b])
    return mine


def test_ops_follow_one_another_by_arithmetic():
    run = rs.simulate(IDEAL, example())
    assert run.ops.select("workload", "op", "kind", "tag", "size").rows() == [
        ("mine", 0, "compute", "forward", 0),
        ("mine", 1, "all_gather", "", 6.4e9),
        ("mine", 2, "send", "", 50e6),
    ]
    assert run.ops["finish"].to_list() == pytest.approx([0.003, 0.067, 0.068])
    assert run.time == pytest.approx(0.068)


def test_compute_takes_as_long_as_its_slowest_gpu_and_never_queues():
    both = rs.Workload()
    both.compute([0, 1], 1)
    both.compute(0, 1, start="1s")
    both.compute(0, 1, start="1s")
    assert rs.simulate(IDEAL.degrade(gpus={1: 0.25}), both).ops["finish"].to_list() == [4, 2, 2]


def test_workloads_share_links_and_are_told_apart():
    one = rs.Workload()
    one.send(0, 8, 50e9)
    run = rs.simulate(IDEAL, [one, one])
    assert run.ops.select("workload", "finish").rows() == [("workload", 2), ("workload (2)", 2)]


def test_an_op_on_groups_of_unlike_shapes_ends_with_the_slowest():
    groups = rs.Workload()
    op = groups.collective("all_gather", 100e9, ranks=[[0, 1], [2, 10]])
    groups.compute(0, 1, after=op)
    assert rs.simulate(IDEAL, groups).ops["finish"].to_list() == pytest.approx([1, 2])


def test_each_size_gets_its_own_algorithm_and_protocol():
    cluster, sizes, sweep, last = (
        rs.rail_only(H, gpus=64),
        4.0 ** np.arange(2, 18),
        rs.Workload(),
        None,
    )
    for size in sizes:
        last = sweep.collective("all_reduce", size, ranks=range(64), after=last)
    table, alone = (
        rs.simulate(cluster, sweep).ops,
        [rs.collective(cluster, "all_reduce", s) for s in sizes],
    )
    assert (table["finish"] - table["start"]).to_list() == pytest.approx([r.time for r in alone])
    assert table["algorithm"].to_list() == [result.algorithm for result in alone]
    assert table["algorithm"].n_unique() > 1


def test_an_uneven_all_to_all_is_an_op_too():
    matrix, uneven = np.random.default_rng(0).random((16, 16)) * 1e8, rs.Workload()
    uneven.collective("all_to_all", matrix, ranks=range(16))
    assert rs.simulate(IDEAL, uneven).time == rs.all_to_all_v(IDEAL, matrix).time


def test_a_group_that_cannot_run_its_shapes_choice_takes_another():
    cluster = rs.rail_optimized(H, gpus=16)
    [link] = cluster.links.filter(src="gpu9", kind="domain")["link"]
    both = rs.Workload()
    for first in (0, 8):
        both.collective("all_reduce", "1GiB", ranks=range(first, first + 8))
    healthy, struck = rs.simulate(cluster.fail(links=[link]), both).ops["algorithm"]
    assert healthy == "in_switch" != struck


def test_under_the_job_rule_any_gpu_of_the_workload_relays():
    cluster, job = rs.rail_only(H, gpus=16, relay="job").ideal(), rs.Workload()
    job.send(0, 9, 50e9)
    with pytest.raises(rs.InputError, match=r"no route from GPU 0 to GPU 9.*same job"):
        rs.simulate(cluster, job)
    other = rs.Workload()
    other.compute([1, 8], 0)
    with pytest.raises(rs.InputError, match="no route"):
        rs.simulate(cluster, [job, other])
    for relay in (1, 8):
        helped = pickle.loads(pickle.dumps(job))
        helped.compute(relay, 0)
        assert rs.simulate(cluster, helped).time == pytest.approx(1)


def test_notes_name_the_workload_that_borrows_a_gpu():
    lender, borrower = rs.Workload("lender"), rs.Workload("borrower")
    lender.send(1, 9, 1e6)
    borrower.send(0, 9, 1e6)
    [note] = rs.simulate(IDEAL, [lender, borrower]).notes
    assert "'borrower' relays through GPU 1" in note


def test_a_run_keeps_the_ops_that_it_was_given():
    mine = example()
    run = rs.simulate(IDEAL, mine)
    mine.compute(0, 1, after=2)
    assert (run.ops.height, len(mine)) == (3, 4)
    assert rs.simulate(IDEAL, mine).time == pytest.approx(run.time + 1)


def test_an_empty_workload_takes_no_time():
    run = rs.simulate(IDEAL, rs.Workload())
    assert (run.time, run.lower_bound, run.ops.height, run.notes) == (0, 0, 0, ())
    assert "0 s" in repr(run) and run.chart().to_dict()


def test_a_run_pickles_draws_and_writes_a_trace(tmp_path):
    run = pickle.loads(pickle.dumps(rs.simulate(IDEAL, example())))
    assert "mine on rail-only: 68 ms" in run.chart().to_dict()["title"]["text"]
    events = json.loads(run.to_perfetto(tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events if event["ph"] == "X"] == [3000, 64_000, 1000]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda w: w.compute(0, 1, after=3), "after=3 names no earlier op.*from 0 to 2"),
        (lambda w: w.compute(0, 1, after=[0, -1]), "after=-1 names no earlier op"),
        (lambda w: w.compute(0, 1, after=True), "names no earlier op"),
        (lambda w: w.compute(0, 1, after="a"), "names no earlier op"),
        (lambda w: w.compute(0, 1, after=range(10**15)), "after"),
        (lambda w: w.compute([], 1), "names no GPU"),
        (lambda w: w.compute(0, "1GB"), "not a time"),
        (lambda w: w.compute(0, float("nan")), "not a time"),
        (lambda w: w.compute(0, 1, start=-1), "start=-1"),
        (lambda w: w.compute(0, 1, start=None), "start=None"),
        (lambda w: w.compute(0, 1, tag=3), "tag must be a string, not 3"),
        (lambda w: w.compute(range(10**15), 1), "out of range"),
        (lambda w: w.send(3, 3, 1), "both GPU 3"),
        (lambda w: w.send(-1, 3, 1), "src=-1"),
        (lambda w: w.collective("all_reduce", 1, ranks=[1]), "two ranks"),
        (lambda w: w.collective("all_reduce", 1, ranks=[[0, 1], [1, 2]]), "repeats GPU 1"),
        (lambda w: w.collective("all_reduce", 1, ranks=[[0, 1], [2]]), "differ in length"),
        (lambda w: w.collective("all_reduce", 1, ranks=[0.5, 1]), "whole numbers"),
        (lambda w: w.collective("allsum", 1, ranks=[0, 1]), "unknown"),
        (lambda w: w.collective("reduce", 1, ranks=[0, 1], root=2), "root=2"),
        (lambda w: w.collective("reduce", 1, ranks=[0, 1], algorithm="rng"), "'ring'"),
    ],
)
def test_a_bad_op_is_refused_and_leaves_the_workload_as_it_was(add, message):
    mine = example()
    with pytest.raises(rs.InputError, match=message):
        add(mine)
    assert rs.simulate(IDEAL, mine).ops.equals(rs.simulate(IDEAL, example()).ops)


def test_a_gpu_outside_the_cluster_or_lost_is_named_with_its_op():
    mine = example()
    with pytest.raises(rs.InputError, match=r"Op 0 of 'mine' names GPU 3, which is lost"):
        rs.simulate(IDEAL.fail(gpus=[3]), mine)
    mine.send(0, 16, 1)
    with pytest.raises(rs.InputError, match=r"Op 3 of 'mine' names GPU 16.*from 0 to 15"):
        rs.simulate(IDEAL, mine)
    for wrong in ([], "mine", [mine, 3]):
        with pytest.raises(rs.InputError, match="workload"):
            rs.simulate(IDEAL, wrong)


def test_a_workload_past_a_limit_is_refused(monkeypatch):
    mine = example()
    monkeypatch.setattr(workload, "MAX_REFERENCES", 30)
    with pytest.raises(rs.InputError, match="limit of 30 GPUs"):
        mine.compute(range(15), 1)
    monkeypatch.setattr(ops, "MAX_OPS", 3)
    with pytest.raises(rs.InputError, match="4 ops is past the limit of 3"):
        mine.compute(0, 1)
    with pytest.raises(rs.InputError, match="6 ops is past the limit"):
        rs.simulate(IDEAL, [mine, mine])


def doubling(ranks=8):
    rows = [
        (step, rank, rank ^ 2**step, chunk)
        for step in range(ranks.bit_length() - 1)
        for rank in range(ranks)
        for chunk in range(ranks)
        if chunk >> step == rank >> step
    ]
    return pl.DataFrame(rows, ["step", "src", "dst", "chunk"], orient="row")


def test_recursive_doubling_verifies_and_plays(tmp_path):
    mine = rs.Schedule.from_sends("all_gather", doubling(), ranks=8, chunks=8)
    server = rs.rail_only(H, gpus=8)
    assert rs.play(server.ideal(), mine, 3.6e9).time == pytest.approx(7 / 8 * 3.6e9 / 450e9)
    library = server.domain.library
    hops = 3 * (server.domain.hop_latency + library.step_inside)
    assert rs.play(server, mine, 0).time == pytest.approx(library.launch_ll + hops)
    twice = rs.Workload()
    twice.collective("all_gather", 3.6e9, ranks=np.arange(16).reshape(2, 8), algorithm=mine)
    assert rs.simulate(IDEAL, twice).time == pytest.approx(0.007)
    again = rs.read_msccl(mine.to_msccl(tmp_path / "doubling.xml"))
    assert rs.play(server.ideal(), again, 3.6e9).bytes_sent == pytest.approx(7 * 3.6e9)


@pytest.mark.parametrize("row", [0, 10, 55])
def test_a_table_with_a_send_missing_is_a_schedule_error(row):
    lacking = doubling().with_row_index().filter(pl.col("index") != row)
    with pytest.raises(rs.ScheduleError):
        rs.Schedule.from_sends("all_gather", lacking, ranks=8, chunks=8)


def test_a_rank_waits_only_for_what_it_was_sent():
    # Rank 3 hears from the root in the last step, and the root waits for nothing.
    sends = pl.DataFrame({"step": [0, 1, 2], "src": [0, 1, 0], "dst": [1, 2, 3], "chunk": 0})
    chain = rs.Schedule.from_sends("broadcast", sends, ranks=4, chunks=1)
    assert rs.play(IDEAL, chain, 450e9, ranks=range(4)).time == pytest.approx(3)


def test_sums_are_counted_and_all_to_all_chunks_can_be_forwarded():
    swap = pl.DataFrame({"step": 0, "src": [0, 1], "dst": [1, 0], "chunk": 0, "reduce": True})
    assert rs.Schedule.from_sends("all_reduce", swap, ranks=2, chunks=1).verify() is None
    with pytest.raises(rs.ScheduleError):
        twice = pl.concat([swap, swap.with_columns(step=pl.col("step") + 1)])
        rs.Schedule.from_sends("all_reduce", twice, ranks=2, chunks=1)
    ring = [
        (hop, (origin + hop) % 3, (origin + hop + 1) % 3, (origin + far) % 3, origin)
        for origin in range(3)
        for far in (1, 2)
        for hop in range(far)
    ]
    table = pl.DataFrame(ring, ["step", "src", "dst", "chunk", "origin"], orient="row")
    around = rs.Schedule.from_sends("all_to_all", table, ranks=3, chunks=3)
    assert rs.play(IDEAL, around, 450e9, ranks=range(3)).time == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop("chunk"), {}, "no column 'chunk'"),
        (lambda t: t.clear(), {}, "0 rows"),
        (lambda t: t.to_dicts(), {}, "DataFrame"),
        (lambda t: t.with_columns(dst=8), {}, "Row 0 of sends has dst=8.*0 to 7"),
        (lambda t: t.with_columns(dst="src"), {}, "to itself"),
        (lambda t: t.with_columns(step=None), {}, "step"),
        (lambda t: t.with_columns(chunk=0.5), {}, "chunk=0.5"),
        (lambda t: t.with_columns(reduce=pl.lit("yes")), {}, "True or False"),
        (lambda t: t, {"chunks": 12}, "multiple of 8"),
        (lambda t: t, {"ranks": 1}, "ranks=1"),
    ],
)
def test_a_malformed_table_is_an_input_error(change, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.Schedule.from_sends(
            "all_gather", change(doubling()), **{"ranks": 8, "chunks": 8} | options
        )


def test_a_schedule_must_suit_its_op():
    mine = rs.Schedule.from_sends("all_gather", doubling(), ranks=8, chunks=8)
    with pytest.raises(rs.InputError, match="does all_gather, not all_reduce"):
        rs.Workload().collective("all_reduce", 1, ranks=range(8), algorithm=mine)
    with pytest.raises(rs.InputError, match="for 8 ranks"):
        rs.Workload().collective("all_gather", 1, ranks=range(4), algorithm=mine)


def test_deepeps_latency_kernels_can_be_written_as_an_op():
    cluster, workload = rs.rail_optimized("dgx-h100", gpus=32), rs.Workload()
    exchange = rs.expert_exchange(cluster, "qwen3-235b-a22b", tokens=128, mode="latency")
    options = {"ranks": range(32), "algorithm": "deepep_latency", "lockstep": True}
    workload.collective("all_to_all", exchange.size, **options)
    assert rs.simulate(cluster, workload).time == pytest.approx(exchange.time, rel=1e-9)
    workload.collective("all_reduce", 8, **options)
    with pytest.raises(rs.InputError, match="'deepep_latency' has no all_reduce"):
        rs.simulate(cluster, workload)


def test_flows_in_lockstep_leave_to_others_what_they_cannot_use_together():
    """GPU 0 has little to send, and in lockstep it takes as long for that as GPU 1 for its own."""
    cluster = rs.fat_tree(rs.domain("dgx-h100", size=1), gpus=3).ideal()
    finishes = []
    for lockstep in (False, True):
        workload = rs.Workload()
        matrix = [[0, 1e9], [10e9, 0]]
        workload.collective("all_to_all", matrix, ranks=[0, 1], lockstep=lockstep)
        workload.send(0, 2, 1e9)
        finishes.append(rs.simulate(cluster, workload).ops["finish"][1])
    assert finishes == pytest.approx([1e9 / 25e9, 1e9 / (50e9 * 10 / 11)])


def test_a_mixed_clusters_transport_and_mechanisms_can_be_written_as_ops(tmp_path):
    cluster = rs.mixed([rs.rail_only("dgx-h100", gpus=8), rs.rail_only("mi300x", gpus=8)])
    workload = rs.Workload()
    workload.collective("all_reduce", "1GB", ranks=range(16), without=["pipelining"])
    alone = rs.collective(cluster, "all_reduce", "1GB", without=["pipelining"])
    assert rs.simulate(cluster, workload).time == alone.time
    workload.send(range(8), range(8, 16), "1GB", algorithm="gloo")
    assert rs.simulate(cluster, workload).ops["algorithm"][1] == "gloo"
    with pytest.raises(rs.InputError, match="Leave out without"):
        workload.to_chakra(tmp_path)


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [([0, 1], [2], "2 GPUs and dst 1"), ([0, 1], [1, 2], "repeats GPU 1"), ([0], 1, "dst=1")],
)
def test_senders_and_receivers_must_pair_up(src, dst, message):
    with pytest.raises(rs.InputError, match=message):
        rs.Workload().send(src, dst, 8)
