import _thread
import json
import threading
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim._base.columns import Ragged
from railsim.cli import app
from railsim.fabric import Zone
from railsim.fabric.topologies.graphs import Edge
from railsim.papers import synthesis_graphs as graphs
from railsim.papers.synthesis_graphs import TOPOLOGIES, topology, torus
from typer.testing import CliRunner


@pytest.mark.parametrize(
    ("name", "op", "bound", "most"),
    [
        ("ndv2x2", "all_gather", 40, 40.5),
        ("ndv2x2", "all_to_all", 320, 320.05),
        ("ndv2x4", "all_gather", 60, 61),
        ("dgx2x2", "all_gather", 7.75, 7.8),
        ("dgx2x2", "all_to_all", 80, 80.1),
    ],
)
def test_a_gigabyte_on_the_public_topologies(name, op, bound, most):
    result = rs.synthesize(topology(name), op, "1GB", time_limit=60)
    assert result.lower_bound == pytest.approx(bound / 1e3)
    assert result.lower_bound <= result.time <= most / 1e3


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_the_topologies_have_the_authors_links(shared, name):
    theirs = rs.read_cluster(shared / "data" / "topologies" / f"{name}.csv")
    links = [
        cluster.links.select("src", "dst", "bandwidth", (pl.col("latency") * 1e9).round())
        for cluster in (topology(name), theirs)
    ]
    assert sorted(links[0].rows()) == sorted(links[1].rows())


@pytest.mark.parametrize(
    ("cluster", "op", "chunks"),
    [
        (torus(16, 16), "all_gather", 1),
        (torus(4, 6, one_way=True), "reduce_scatter", 2),
        (torus(2, 2, 2, 2), "all_to_all", 4),
        (torus(8), "broadcast", 256),
        (graphs.random_graph(16, 30, seed=1), "all_gather", 8),
        (graphs.random_graph(12, 20, seed=2), "all_to_all", 16),
        (graphs.dragonfly(3, 2, 2, global_bandwidth=20e9), "all_gather", 32),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_greedy_comes_within_a_tenth_of_the_bound(cluster, op, chunks):
    assert rs.synthesize(cluster, op, 1e9, method="greedy", chunks=chunks, time_limit=60).gap < 0.1


def test_a_line_of_three_by_hand():
    line = graphs.graph("line", [Edge("gpu0", "gpu1", 10, 1), Edge("gpu1", "gpu2", 10, 1)])
    result = rs.synthesize(line, "broadcast", 40, method="greedy", chunks=4)
    assert result.time == pytest.approx(4 + 1 + 1 + 1)
    assert result.bytes_sent == 80
    assert result.sends.filter(src=1)["start"].sort().to_list() == [2, 3, 4, 5]


def test_a_gpu_that_is_no_rank_relays_and_gets_nothing_else():
    result = rs.synthesize(torus(8), "all_gather", 1e3, ranks=[0, 2], method="greedy", chunks=1)
    assert sorted(result.sends["dst"]) == [0, 1, 1, 2]
    assert rs.play(torus(2), result.schedule, 1e3).time == pytest.approx(1e-6 + 500 / 25e9)


def test_auto_is_never_behind_a_built_in_algorithm():
    cluster = rs.rail_only("mi300x", gpus=8)
    result = rs.synthesize(cluster, "all_reduce", "4kB", time_limit=1)
    assert result.time <= rs.collective(cluster, "all_reduce", "4kB").time


def test_a_launch_is_paid_once_however_fine_the_chunks():
    cluster = rs.rail_only("dgx-h100", gpus=16)
    result = rs.synthesize(cluster, "broadcast", "1MB", method="greedy", chunks=32)
    library = cluster.domain.library
    launch = result.sends["start"].min()
    assert launch in (library.launch, library.launch_ll, library.launch_ll128)
    inside = result.sends.filter(pl.col("links").list.min() >= 32)
    assert (inside["arrived"] - inside["sent"]).max() < launch


def test_only_traffic_between_parts_crosses_the_border():
    parts = [rs.rail_only("dgx-h100", gpus=16), rs.rail_only("mi300x", gpus=8)]
    cluster = rs.mixed(parts, border_nics=2)
    result = rs.synthesize(cluster, "all_to_all", "1GB", method="greedy", chunks=1)
    uses = result.sends.explode("links")
    zone = cluster.fabric.zone[uses["links"]]
    border = uses.filter(zone == Zone.BORDER)
    assert Zone.HOST not in zone
    assert ((border["src"] < 16) != (border["dst"] < 16)).all()
    assert {*border["src"] % 8, *border["dst"] % 8} == {0, 4}


@pytest.mark.parametrize("method", ["auto", "greedy", "milp"])
def test_two_ranks_of_a_mesh_go_around_their_dead_link_only_if_others_may_relay(method):
    def synthesized(relay):
        cluster = rs.rail_only("mi300x", gpus=8, relay=relay)
        broken = cluster.fail(links=cluster.links.filter(src="gpu5", dst="gpu7")["link"])
        return rs.synthesize(broken, "broadcast", "1MB", ranks=[5, 7], method=method, chunks=2)

    assert synthesized("domain").links.filter(bandwidth=0)["bytes"].sum() == 0
    with pytest.raises(rs.InputError, match="no route from GPU 5 to GPU 7"):
        synthesized("job")


def test_a_schedule_is_routed_anew_where_its_links_are_gone():
    ring = torus(6)
    result = rs.synthesize(ring, "all_gather", "1GB", method="greedy", chunks=2)
    assert rs.play(ring, result.schedule, "1GB").time == pytest.approx(result.time)
    assert rs.play(ring.fail(links=[0]), result.schedule, "1GB").time > 1.5 * result.time
    assert rs.play(torus(2, 3), result.schedule, "1GB").time >= result.time * 2 / 3
    with pytest.raises(rs.InputError, match="for 6 ranks"):
        rs.play(torus(4), result.schedule, "1GB")


def test_a_wait_for_a_later_send_does_not_verify():
    schedule = rs.synthesize(torus(4), "all_gather", 1e6, method="greedy", chunks=1).schedule
    circular = Ragged.from_rows([[1], [0], *[[]] * (schedule.send_graph.n_sends - 2)])
    with pytest.raises(rs.ScheduleError, match="step 0 waits for step 1"):
        replace(schedule, stages=(replace(schedule.send_graph, after_sent=circular),)).verify()


def test_nothing_to_send_takes_no_time():
    assert rs.synthesize(torus(3), "all_to_all", np.zeros((3, 3))).time == 0
    assert rs.synthesize(torus(3).ideal(), "all_gather", 0, method="greedy").time == 0


@pytest.mark.parametrize(
    ("op", "size", "options", "message"),
    [
        ("all_gather", 1e6, {"method": "gurobi"}, "method='gurobi' is unknown"),
        ("all_gather", 1e6, {"method": "lp"}, "cannot copy"),
        ("all_gather", 1e6, {"time_limit": 0}, "time_limit"),
        ("all_gather", 1e6, {"time_limit": float("nan")}, "time_limit"),
        ("all_gather", 1e6, {"chunks": 0}, "chunks=0"),
        ("all_gather", 1e6, {"chunks": 10**9}, "the limit is"),
        ("all_gather", [[0] * 4] * 4, {}, "op='all_to_all'"),
        ("all_to_all", [[1, 2]], {}, "shape"),
    ],
)
def test_bad_input_says_what_would_work(op, size, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.synthesize(torus(4), op, size, **options)


@pytest.mark.parametrize("op", ["broadcast", "reduce", "all_to_all"])
def test_a_rank_that_is_cut_off_is_named(op):
    one_way = graphs.graph("pair", [Edge("gpu0", "gpu1", 1, 0)])
    with pytest.raises(rs.InputError, match="no route from GPU 1 to GPU 0"):
        rs.synthesize(one_way, op, 1e6, root=int(op == "broadcast"))


@pytest.mark.parametrize(("method", "chunks"), [("greedy", 4096), ("milp", 2)])
def test_ctrl_c_stops_the_search(method, chunks):
    cluster, timer = topology("ndv2x2"), threading.Timer(0.3, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        rs.synthesize(cluster, "all_gather", "1GB", method=method, chunks=chunks, time_limit=600)


def test_the_timeline_has_a_row_for_each_link_in_use():
    result = rs.synthesize(torus(4), "all_gather", "1MB", method="greedy", chunks=2)
    assert len(result.chart().to_dict()["encoding"]["y"]["sort"]) == 8
    assert "gap" in repr(result)


def test_the_command_prints_json_and_writes_msccl(tmp_path):
    out = tmp_path / "out.xml"
    words = f"synthesize all_gather 1GB --gpus 8 --ideal --chunks 1 --json --msccl {out}"
    [row] = json.loads(CliRunner().invoke(app, words.split()).stdout)
    assert row["lower_bound"] <= row["time"] < 1.3 * row["lower_bound"]
    assert rs.read_msccl(out).n_ranks == 8


def test_the_command_takes_fewer_chunks_where_the_runtime_cannot_hold_more(tmp_path, monkeypatch):
    def lavish(*args, chunks, **options):
        return rs.synthesize(*args, chunks=chunks or 1024, **options)

    monkeypatch.setattr("railsim.synthesis.synthesize", lavish)
    cluster, out = torus(3).to_toml(tmp_path / "ring.toml"), tmp_path / "out.xml"
    words = f"synthesize all_gather --cluster {cluster} --method greedy --json --msccl {out}"
    result = CliRunner().invoke(app, [*words.split(), "--runtime", "rccl"])
    assert json.loads(result.stdout)[0]["chunks"] == 512 and "fewer chunks" in result.stderr
    assert rs.read_msccl(out).n_ranks == 3


def test_the_bound_follows_a_failed_link():
    """The ring is now a line, and six GPUs send half their data over its middle link."""
    result = rs.synthesize(torus(12).fail(links=[0]), "all_to_all", "1GB", chunks=1)
    assert result.lower_bound == pytest.approx(6 * 0.5e9 / 25e9, rel=0.01)


def test_past_the_limits_auto_takes_a_built_in_algorithm_and_says_so():
    cluster = rs.rail_only("dgx-h100", gpus=4096)
    assert "the limit is" in rs.synthesize(cluster, "broadcast", "1GB").notes[0]
    with pytest.raises(rs.InputError, match="method='auto'"):
        rs.synthesize(cluster, "broadcast", "1GB", method="greedy")
