import polars as pl
import pytest
import railsim as rs

CLUSTER = rs.rail_only("dgx-h100", gpus=32)
HEADER = "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 4 ep: 2 pp: 1 all_gpus: 16"
LAYERS = [
    "attention -1 1000000 ALLGATHER 8000000 2000000 NONE 0 0 NONE 0 0",
    "experts -1 3000000 ALLTOALL_EP 4000000 4000000 NONE 0 500000 ALLREDUCE 1000000 0",
]


@pytest.fixture
def read(tmp_path):
    def read(lines=(HEADER, "2", *LAYERS), end="\n", encoding="utf-8", **options):
        (tmp_path / "job.txt").write_bytes(end.join(lines).encode(encoding))
        return rs.read_trace(tmp_path / "job.txt", **options)

    return read


def test_passes_run_down_and_up_and_only_the_weights_sums_are_overlapped(read):
    run = rs.simulate(CLUSTER, read())
    sent = run.ops.filter(pl.col("kind") != "compute").sort("start")
    assert sent.select("kind", "tag", "size").rows() == [
        ("all_gather", "tp", 8e6),
        ("all_to_all", "ep", 4e6),
        ("all_reduce", "dp", 1e6),
    ]
    assert run.time == pytest.approx(10.5e-3 + (sent["finish"] - sent["start"])[:2].sum())


@pytest.mark.parametrize(("dp", "gpus"), [(None, 16), (8, 32)])
def test_groups_are_carved_as_tp_then_ep_then_dp(read, dp, gpus):
    calls = [call for call in read(dp=dp).columns().calls if call.operation.op != "compute"]
    firsts = {call.operation.op: call.groups[0].tolist() for call in calls}
    replicas = [*range(0, gpus, 4)]
    assert firsts == {"all_gather": [0, 1, 2, 3], "all_to_all": [0, 4], "all_reduce": replicas}
    assert {call.groups.size for call in calls} == {gpus}


def test_a_file_saved_on_windows_reads_alike(read):
    lines = ["My job", HEADER.lower(), "", "2", *(line.replace(" ", "\t") for line in LAYERS), ""]
    saved = read(lines, "\r\n", "utf-8-sig")
    assert rs.simulate(CLUSTER, saved).time == rs.simulate(CLUSTER, read()).time


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "3", *LAYERS], "line 2: 3 layers are announced, and 2 follow"),
        ([HEADER, "2", LAYERS[0], LAYERS[1][:30]], "line 4: 4 fields"),
        ([HEADER, "1", LAYERS[0].replace("ALLGATHER", "GOSSIP")], "line 3: collective='GOSSIP'"),
        ([HEADER, "1", LAYERS[0].replace("1000000", "nan")], "line 3: compute=nan"),
        ([HEADER.replace("16", "18"), "2", *LAYERS], "line 1: .* does not divide the 18 GPUs"),
        (["Dear diary"], "not a SimAI workload"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(read, lines, message):
    with pytest.raises(rs.InputError, match=message):
        read(lines)


def sent(trace):
    ops = rs.simulate(CLUSTER, trace).ops.filter(pl.col("kind") != "compute").sort("start")
    return ops.select("kind", "tag", "size").rows()


def test_a_broadcast_is_on_the_tensor_parallel_group(shared):
    trace = rs.read_trace(shared / "data" / "user_files" / "simai_broadcast_a.txt")
    assert sent(trace)[0] == ("broadcast", "tp", 32768) and len(sent(trace)) == 4


def test_micro_runs_its_collectives_in_turn_on_all_ranks(shared):
    trace = rs.read_trace(shared / "data" / "user_files" / "simai_micro_a.txt", dp=32)
    alone = sum(rs.collective(CLUSTER, "all_reduce", 2**power).time for power in (20, 24, 28))
    assert rs.simulate(CLUSTER, trace).time == pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize(("policy", "compute"), [("MICRO", 0), ("DATA", 8.5e-3)])
def test_micro_and_data_send_only_the_weights_gradients(read, policy, compute):
    trace = read(["Data of May", policy, "2", *LAYERS], dp=4)
    assert sent(trace) == [("all_reduce", "dp", 1e6)] and trace.n_gpus == 4
    ops = trace.columns()
    assert ops.amount[ops.computes].sum() == pytest.approx(compute)


def test_a_count_that_is_too_high_is_only_noted_if_the_step_has_its_last_layer(read):
    last = "cross_entropy3 -1 1 ALLREDUCE 8192 1 NONE 0 1 NONE 0 100"
    assert "839 layers are announced, and 3" in read([HEADER, "839", *LAYERS, last]).notes[0]


def test_a_policy_that_takes_its_groups_from_the_network_is_refused(read):
    with pytest.raises(rs.InputError, match=r"line 1: the policy HYBRID_DLRM .*HYBRID_TRANSFORMER"):
        read(["HYBRID_DLRM", "2", *LAYERS])
