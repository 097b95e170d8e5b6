import pickle
from collections import Counter
from typing import get_args
from xml.etree import ElementTree

import pytest
import railsim as rs
from railsim._base.choices import MscclRuntime
from railsim.formats.msccl import runtimes
from railsim.papers.synthesis_graphs import topology, torus


def step(number, kind, src="o0", dst="o0", after=(-1, -1)):
    return (
        f'<step s="{number}" type="{kind}" srcbuf="{src[0]}" srcoff="{src[1]}" dstbuf="{dst[0]}" '
        f'dstoff="{dst[1]}" cnt="1" depid="{after[0]}" deps="{after[1]}" hasdep="0"/>'
    )


def ring(coll, steps_of, gpus=3, inplace=1):
    """One block on each GPU, which sends to the next and receives from the last."""
    blocks = "".join(
        f'<gpu id="{gpu}" s_chunks="1">\n<tb id="0" send="{(gpu + 1) % gpus}" '
        f'recv="{(gpu - 1) % gpus}" chan="0">\n'
        + "\n".join(
            step(number, kind, *[f"o{(gpu - back) % gpus}"] * 2)
            for number, (kind, back) in enumerate(steps_of)
        )
        + "</tb></gpu>\n"
        for gpu in range(gpus)
    )
    head = f'name="ring" nchunksperloop="{gpus}" ngpus="{gpus}" coll="{coll}" inplace="{inplace}"'
    return f"<algo {head}>\n{blocks}</algo>"


GATHER = ring("allgather", [("s", 0), ("rcs", 1), ("r", 2)])
SERVER = rs.rail_only("dgx-h100", gpus=8)
# From each runtime's source: steps in a block, blocks on a GPU, and its word for reduce-scatter.
RUNTIMES = {
    "azure": (64, 1024, "reducescatter"),
    "rccl": (64, 64, "reducescatter"),
    "microsoft": (256, 216, "reduce_scatter"),
}


def assert_loads(path, runtime):
    """What the runtime's parser demands, and what its kernel takes on trust."""
    max_steps, max_blocks, reduce_scatter = RUNTIMES[runtime]
    top = ElementTree.parse(path).getroot()
    others = ("allgather", "allreduce", "alltoall", "broadcast", "reduce")
    assert top.get("coll") in (reduce_scatter, *others) and "root" not in top.attrib
    assert {"proto", "minBytes", "maxBytes", "inplace", "outofplace"} <= set(top.attrib)
    assert int(top.get("nchannels")) <= 32
    for gpu in top:
        assert 1 + len(top) + len(gpu) + sum(map(len, gpu)) < 4096
        assert [int(block.get("id")) for block in gpu] == list(range(len(gpu)))
        assert len(gpu) <= max_blocks and max(map(len, gpu)) <= max_steps
        for end in ("send", "recv"):
            peers = Counter(block.get("chan") for block in gpu if block.get(end) != "-1")
            assert max(peers.values(), default=0) <= 32
        steps = list(gpu.iter("step"))
        assert all(int(one.get("cnt")) < 72 and int(one.get("depid")) < 128 for one in steps)
        awaited = {(one.get("depid"), one.get("deps")) for one in steps}
        flagged = {(b.get("id"), s.get("s")) for b in gpu for s in b if s.get("hasdep") == "1"}
        assert flagged == awaited - {("-1", "-1")}
    return top


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "program.xml").write_text(text, encoding)
        return rs.read_msccl(tmp_path / "program.xml")

    return read


def test_a_ring_of_fused_steps_is_timed_by_hand(read):
    reduce = ring("allreduce", [("s", 0), ("rrs", 1), ("rrcs", 2), ("rcs", 0), ("r", 1)])
    cluster = torus(3, bandwidth=10, latency=1)
    assert rs.play(cluster, read(GATHER), 60).time == pytest.approx(2 * (2 + 1))
    assert rs.play(cluster, read(reduce), 60).time == pytest.approx(4 * (2 + 1))


def test_the_program_of_teccl_loads_verifies_and_is_written_back(shared, tmp_path):
    program = pickle.loads(pickle.dumps(rs.read_msccl(shared / "data" / "msccl" / "amd_32.xml")))
    program.verify()
    cluster = rs.rail_only("mi300x", gpus=32)
    result = rs.play(cluster, program, "1GB")
    assert result.bytes_sent == pytest.approx(31e9)
    assert result.time > result.lower_bound
    again = rs.read_msccl(program.to_msccl(tmp_path / "again.xml"))
    assert rs.play(cluster, again, "1GB").time == result.time


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ring("allgather", [("r", 1), ("s", 0)]), r"step \d of thread block 0 on GPU \d.*deadlock"),
        (ring("allgather", [("s", 0), ("r", 1)]), "incomplete: output chunk 1 of GPU 0 is missing"),
        (ring("allgather", [("s", 0), ("rcs", 1)]), "step 1 .* never receives"),
        (ring("allgather", [("s", 0), ("r", 1), ("r", 2)]), "step 2 .* never makes"),
        (ring("allgather", [("s", 1), ("r", 2)]), "step 0 .* before anything is there"),
        (ring("allgather", [("s", 0), ("rcs", 2), ("r", 1)]), "holds other data .after step"),
        (ring("allreduce", [("s", 0), ("rrc", 0)]), "step 1 .* two different chunks"),
        (ring("allreduce", [("s", 0), ("rrc", 1)] * 2), "step 3 .* a contribution twice"),
        (GATHER.replace('dstoff="1"', 'dstoff="3"'), "from 3 of buffer o, which has 3"),
        (GATHER.replace('depid="-1" deps="-1"', 'depid="4" deps="0"', 1), "does not exist"),
        (GATHER.replace('cnt="1"', 'cnt="2"', 1), "receives 1 chunks of 2"),
        (GATHER.replace('inplace="1"', 'inplace="0"'), "before anything is there"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_program_names_the_step(read, text, message):
    with pytest.raises(rs.ScheduleError, match=message):
        read(text)


def test_a_send_that_races_its_receive_is_wrong(read, tmp_path):
    result = rs.synthesize(torus(3, one_way=True), "all_gather", 1e6, chunks=1)
    top = ElementTree.parse(result.schedule.to_msccl(tmp_path / "out.xml")).getroot()
    next(one for one in top.iter("step") if one.get("depid") != "-1").set("depid", "-1")
    with pytest.raises(rs.ScheduleError, match=r"step 1 of thread block . on GPU 0"):
        read(ElementTree.tostring(top, "unicode"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not well-formed"),
        (GATHER[:200], "not well-formed"),
        ("<html/>", "<algo>"),
        ('<!DOCTYPE algo [<!ENTITY a "b">]>' + GATHER, "no entities"),
        (GATHER.replace("allgather", "custom"), "coll='custom'"),
        (GATHER.replace('"rcs"', '"xyz"'), "gpu 0: thread block 0: step 1: type='xyz'"),
        (GATHER.replace('loop="3"', 'loop="3000000000"'), "nchunksperloop"),
        (GATHER.replace('send="1"', 'send="7"'), "send='7'"),
        (GATHER.replace('gpu id="1"', 'gpu id="0"'), "Two <gpu>"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_is_no_program_is_refused(read, text, message):
    with pytest.raises(rs.InputError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_program_reads_as_an_editor_saves_it(read, encoding):
    text = GATHER.replace("allgather", "AllGather").replace("\n", "\r\n<!-- a note -->\r\n")
    assert (
        read(f'\n<?xml version="1.0" encoding="{encoding}"?>{text}', encoding).send_graph.n_sends
        == 6
    )


@pytest.mark.parametrize(
    ("name", "op", "chunks"),
    [
        ("ndv2x2", "all_gather", 48),
        ("ndv2x4", "all_gather", 4),
        ("dgx2x2", "all_to_all", 1),
        ("dgx2x2", "reduce_scatter", 1),
    ],
)
def test_an_export_keeps_to_the_limits_and_to_its_time(tmp_path, name, op, chunks):
    cluster = topology(name)
    result = rs.synthesize(cluster, op, "1GB", method="greedy", chunks=chunks)
    path = result.schedule.to_msccl(tmp_path / "out.xml")
    assert_loads(path, "azure")
    assert rs.play(cluster, rs.read_msccl(path), "1GB").time == pytest.approx(result.time, rel=0.02)


def test_what_msccl_cannot_express_is_refused(tmp_path):
    path = tmp_path / "out.xml"
    for result, message in [
        (rs.collective(SERVER, "all_reduce", 1e6, algorithm="in_switch"), "switches add or copy"),
        (rs.collective(SERVER, "send_recv", 1e6), "no send_recv"),
        (rs.all_to_all_v(torus(2), [[0, 1], [2, 0]]), "uneven"),
        (rs.synthesize(torus(4), "all_gather", 1e6, ranks=[0, 2], chunks=1), "outside its ranks"),
        (rs.collective(SERVER, "broadcast", 1e6, algorithm="ring", root=3), "root=0"),
        (rs.synthesize(torus(3), "all_gather", 1e9, method="greedy", chunks=1024), "XML elements"),
    ]:
        with pytest.raises(rs.InputError, match=message):
            result.schedule.to_msccl(path)
    assert not path.exists()


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("op", "algorithm"),
    [
        ("reduce_scatter", "ring"),
        ("all_reduce", "ring"),
        ("all_reduce", "tree"),
        ("all_gather", "hierarchical"),
        ("all_to_all", "two_phase"),
    ],
)
def test_a_built_in_algorithm_loads_in_the_runtime_that_is_named(tmp_path, op, algorithm, runtime):
    result = rs.collective(rs.rail_only("dgx-h100", gpus=16), op, "1GB", algorithm=algorithm)
    assert_loads(result.schedule.to_msccl(tmp_path / "out.xml", runtime=runtime), runtime)


def test_each_runtime_has_its_own_room_for_thread_blocks(tmp_path):
    cluster, path = rs.fat_tree("dgx-h100", gpus=40), tmp_path / "out.xml"
    schedule = rs.collective(cluster, "all_to_all", 1e6, algorithm="direct").schedule
    with pytest.raises(rs.InputError, match="79 thread blocks, and RCCL allows 64"):
        schedule.to_msccl(path, runtime="rccl")
    assert_loads(schedule.to_msccl(path), "azure")
    with pytest.raises(rs.InputError, match="runtime='nccl'"):
        schedule.to_msccl(path, runtime="nccl")


def test_a_block_that_others_wait_for_gets_a_number_below_128(read, tmp_path):
    def with_waits(pairs):
        copy = step(0, "cpy", "i0", "s0")
        blocks = [step(0, "nop", after=(block + pairs, 0)) for block in range(1, pairs + 1)]
        blocks += [copy] * pairs
        more = "".join(f'<tb id="{n}">{steps}</tb>' for n, steps in enumerate(blocks, start=1))
        return read(GATHER.replace("</tb>", f"</tb>{more}", 1))

    path = with_waits(100).to_msccl(tmp_path / "out.xml")
    assert_loads(path, "azure")
    rs.read_msccl(path).verify()
    with pytest.raises(rs.InputError, match="129 thread blocks that others wait for"):
        with_waits(129).to_msccl(path)


def test_steps_are_written_back_as_a_runtime_counts_them(read, tmp_path):
    """It skips a gap in the numbers, and wants the last of a step's waits on the step itself."""
    waiting = step(0, "nop", after=(2, 5)) + step(1, "cpy", "i0", "s0")
    more = f'<tb id="1">{waiting}</tb><tb id="2">{step(5, "cpy", "i0", "s0")}</tb>'
    path = read(GATHER.replace("</tb>", f"</tb>{more}", 1)).to_msccl(tmp_path / "out.xml")
    [only] = assert_loads(path, "azure")[0][1]
    assert [only.get(key) for key in ("s", "type", "depid", "deps")] == ["0", "cpy", "2", "0"]


def test_a_rooted_program_comes_with_a_warning(tmp_path):
    schedule = rs.collective(SERVER, "broadcast", "1GB", algorithm="ring").schedule
    with pytest.warns(UserWarning, match="whatever its root"):
        assert_loads(schedule.to_msccl(tmp_path / "out.xml"), "azure")


def test_scratch_that_is_allocated_in_advance_fits_in_a_gpu(tmp_path):
    cluster = rs.rail_only("dgx-h100", gpus=16)
    schedule = rs.collective(cluster, "all_to_all", "1GB", algorithm="two_phase").schedule
    top = assert_loads(schedule.to_msccl(tmp_path / "out.xml", runtime="microsoft"), "microsoft")
    share = max(int(gpu.get("s_chunks")) for gpu in top) / int(top.get("nchunksperloop"))
    assert int(top.get("maxBytes")) * share == pytest.approx(2**32)


def test_a_program_is_played_under_its_own_protocol(tmp_path):
    schedule = rs.collective(SERVER, "all_reduce", "1GB", algorithm="ring").schedule

    def time(protocol, size):
        path = schedule.to_msccl(tmp_path / "out.xml", protocol=protocol)
        return rs.play(SERVER, rs.read_msccl(path), size).time

    share = SERVER.domain.library.ll_share
    assert time("Simple", "100GB") / time("LL", "100GB") == pytest.approx(share, rel=0.01)
    assert time("LL", "1kB") < time("Simple", "1kB")


def test_an_ll_program_of_azure_cannot_pass_the_rate_of_ll(shared):
    program = rs.read_msccl(shared / "data" / "msccl" / "r48ll.xml")
    result = rs.play(SERVER, program, "1GB")
    assert result.busbw < SERVER.domain.hb_bandwidth * SERVER.domain.library.ll_share


def test_a_program_is_written_back_with_its_protocol_and_sizes(read, tmp_path):
    given = {"proto": "LL128", "minBytes": "4096", "maxBytes": "65536"}
    words = " ".join(f'{key}="{value}"' for key, value in given.items())
    path = read(GATHER.replace("<algo", f"<algo {words}")).to_msccl(tmp_path / "again.xml")
    assert given.items() <= assert_loads(path, "azure").attrib.items()


def test_a_copy_element_moves_nothing(read):
    text = ring("allgather", [("s", 0), ("r", 1)], gpus=2, inplace=0)
    for gpu in "01":
        text = text.replace(f'"s" srcbuf="o" srcoff="{gpu}"', '"s" srcbuf="i" srcoff="0"')
        head = f'<gpu id="{gpu}" s_chunks="1">'
        text = text.replace(head, f'{head}<copy i_off="0" o_off="{gpu}"/>')
    with pytest.raises(rs.ScheduleError, match=r"chunk 0 of GPU 0 is missing.*ignore <copy>"):
        read(text)


def test_every_runtime_name_has_its_limits():
    assert tuple(runtimes.RUNTIMES) == get_args(MscclRuntime)
