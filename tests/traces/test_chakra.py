"""Chakra's own package writes the inputs here, and reads what railsim writes."""

import gzip
import json

import polars as pl
import pytest
import railsim as rs
from chakra.schema.protobuf import et_def_pb2 as et
from chakra.src.third_party.utils.protolib import decodeMessage, encodeMessage

CLUSTER = rs.rail_only("dgx-h100", gpus=64)


def node(number, kind=et.COMP_NODE, after=(), micros=0, **facts):
    types = {bool: "bool_val", int: "uint64_val", str: "string_val"}
    attr = [et.AttributeProto(name=k, **{types[type(v)]: v}) for k, v in facts.items()]
    return et.Node(id=number, type=kind, data_deps=after, duration_micros=micros, attr=attr)


def collective(number, kind=et.ALL_REDUCE, size=1000, **more):
    return node(number, et.COMM_COLL_NODE, comm_type=kind, comm_size=size, **more)


def written(folder, *ranks):
    for rank, nodes in enumerate(ranks):
        with (folder / f"job.{rank}.et").open("wb") as file:
            for message in [et.GlobalMetadata(version="0.0.4"), *nodes]:
                encodeMessage(file, message)
    return folder


def nodes_in(path):
    with path.open("rb") as file:
        assert decodeMessage(file, et.GlobalMetadata())
        while decodeMessage(file, one := et.Node()):
            yield one


def test_a_ring_of_sends_and_receives_takes_what_arithmetic_says(tmp_path):
    ranks, rounds, size, micros = 8, 7, 45_000_000, 30

    def ring(rank):
        for turn in range(rounds):
            after, first = [3 * turn - 1] if turn else [], 3 * turn
            sizes = {"comm_size": size, "comm_tag": turn}
            yield node(first, et.COMM_SEND_NODE, after, comm_dst=(rank + 1) % ranks, **sizes)
            yield node(first + 1, et.COMM_RECV_NODE, after, comm_src=(rank - 1) % ranks, **sizes)
            yield node(first + 2, after=[first + 1], micros=micros)

    trace = rs.read_trace(written(tmp_path, *map(ring, range(ranks))))
    by_hand = rounds * (size / CLUSTER.domain.hb_bandwidth + micros * 1e-6)
    assert rs.simulate(CLUSTER.ideal(), trace).time == pytest.approx(by_hand, rel=1e-9)


def test_an_all_gathers_size_is_a_shard_and_its_group_comes_from_the_side_file(tmp_path):
    (tmp_path / "comm_group.json").write_text(json.dumps({"1": [0, 2], "2": ["1", 3.0]}))
    ranks = [[collective(0, et.ALL_GATHER, pg_name=str(1 + rank % 2))] for rank in range(4)]
    trace = rs.read_trace(written(tmp_path, *ranks))
    assert rs.simulate(CLUSTER, trace).ops["size"].to_list() == [2000, 2000]
    assert [call.groups.tolist() for call in trace.columns().calls[-2:]] == [[[0, 2]], [[1, 3]]]


def test_order_comes_from_data_deps_and_streams_and_a_hosts_wrapper_sends_nothing(tmp_path):
    first, wrapper = node(1, after=[9], micros=100, stream=7), collective(2, is_cpu_op=True)
    first.ctrl_deps.append(12345)
    nodes = [first, wrapper, node(3, micros=20, stream=7), node(9, micros=5, stream=7)]
    run = rs.simulate(CLUSTER, rs.read_trace(written(tmp_path, nodes)))
    assert run.time == pytest.approx(125e-6) and set(run.ops["kind"]) == {"compute"}


def test_a_lone_file_says_that_its_ranks_are_unknown_and_dp_gives_them(tmp_path):
    path = written(tmp_path, [collective(0)]) / "job.0.et"
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert "does not say how many ranks" in rs.read_trace(path).notes[0]
    wide = rs.simulate(CLUSTER, rs.read_trace(path, dp=64))
    assert wide.time == pytest.approx(rs.collective(CLUSTER, "all_reduce", 1000).time)


STEPS = {
    "dense": ("llama3-8b", rs.Plan(tp=2, pp=2, dp=4, global_batch=8, zero=1, interleave=2)),
    "experts": ("mixtral-8x7b", rs.Plan(pp=2, dp=8, ep=8, global_batch=16, dispatch="deepep")),
}


@pytest.mark.parametrize(("name", "plan"), STEPS.values(), ids=STEPS)
def test_a_step_written_as_chakra_reads_back_to_the_same_time(tmp_path, name, plan):
    step = rs.train_step(CLUSTER, rs.model(name, layers=4), plan)
    again = rs.read_trace(step.workload.to_chakra(tmp_path))
    assert rs.simulate(CLUSTER, again).time == pytest.approx(step.time, rel=1e-9)


def test_chakras_package_opens_a_step_and_its_standard_fields_alone_give_the_time(tmp_path):
    step = rs.train_step(CLUSTER, rs.model("llama3-8b", layers=4), STEPS["dense"][1])
    folder, plain = step.workload.to_chakra(tmp_path / "own"), tmp_path / "plain"
    files = sorted(folder.glob("*.et"), key=lambda path: int(path.suffixes[-2][1:]))
    ranks = [[*nodes_in(path)] for path in files]
    assert len(ranks) == 16
    for nodes in ranks:
        assert {dep for one in nodes for dep in one.data_deps} <= {one.id for one in nodes}
    plain.mkdir()
    (plain / "comm_groups.json").write_text((folder / "comm_groups.json").read_text())
    # Without railsim's metadata, the files are read as any other tool's would be.
    run = rs.simulate(CLUSTER, rs.read_trace(written(plain, *ranks)))
    assert run.time == pytest.approx(step.time, rel=0.01)
    assert run.ops.filter(pl.col("kind") == "send").height > 0


def test_a_written_trace_that_lost_a_file_or_its_end_is_refused(tmp_path):
    work = rs.Workload(name="w")
    work.collective("all_reduce", 8, ranks=[0, 1], after=work.compute([0, 1], "1ms"))
    path = work.to_chakra(tmp_path) / "w.1.et"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(rs.InputError, match=r"w\.1\.et: the message at byte \d+ .* truncated"):
        rs.read_trace(tmp_path)
    path.unlink()
    with pytest.raises(rs.InputError, match="1 of the 2 files"):
        rs.read_trace(tmp_path)


SEND = node(0, et.COMM_SEND_NODE, comm_dst=1, comm_size=8)


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([[node(4, after=[5]), node(5, after=[4])]], r"job\.0\.et.* 4, 5 form a cycle"),
        ([[node(4, after=[4])]], r"job\.0\.et.* 4 form a cycle"),
        ([[node(4, after=[6])]], "node 4 waits for node 6, which is not in the file"),
        ([[node(4), node(4)]], "two nodes have the id 4"),
        ([[]], "no nodes"),
        ([[collective(0)], [collective(7, et.BROADCAST)]], r"pair up.*job\.1\.et, node 7"),
        ([[collective(0)], [node(0)]], r"pair up: job\.1\.et has 0"),
        ([[SEND], [node(0)]], r"job\.0\.et, node 0\) does not pair up with anything on rank 1"),
        ([[node(3, et.COMM_SEND_NODE, comm_size=8)]], "node 3: a send has no comm_dst"),
    ],
)
def test_a_broken_trace_is_refused_with_its_place(tmp_path, ranks, message):
    with pytest.raises(rs.InputError, match=message):
        rs.read_trace(written(tmp_path, *ranks))


def test_converted_kernels_with_no_sizes_are_communication_and_keep_their_turn(tmp_path):
    batch, dispatch = (
        collective(2, et.ALL_TO_ALL, 0, micros=300, stream=7),
        node(3, micros=500, stream=7),
    )
    batch.name, dispatch.name = "ncclDevKernel_SendRecv", "void deep_ep::internode::dispatch<8>()"
    compute = node(1, micros=200, stream=7)
    trace = rs.read_trace(written(tmp_path, [compute, batch, dispatch], [compute]))
    run = rs.simulate(CLUSTER, trace)
    assert run.time == pytest.approx(1e-3)
    assert trace.communication(run)["kind"].to_list() == ["DeepEP dispatch", "NCCL"]
