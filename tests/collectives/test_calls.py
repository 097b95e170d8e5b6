import json
import pickle

import numpy as np
import pytest
import railsim as rs

CLUSTER = rs.rail_optimized("dgx-h100", gpus=16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": -1}, "size=-1 is not a size"),
        ({"size": float("nan")}, "size=nan is not a size"),
        ({"size": "400Gb/s"}, "is a bandwidth, not a size"),
        ({"op": "all_reduse"}, "Did you mean 'all_reduce'"),
        ({"algorithm": "rign"}, "Did you mean 'ring'"),
        ({"algorithm": "two_phase"}, "has no all_reduce. Use ring"),
        ({"ranks": [0, 1, 1]}, "repeats GPU 1"),
        ({"ranks": [0, 16]}, "16, which is out of range. Use whole numbers from 0 to 15"),
        ({"ranks": [0.5, 1]}, "not a list of whole numbers"),
        ({"ranks": 8}, "not a list"),
        ({"ranks": range(10**12)}, "out of range"),
        ({"ranks": [3]}, "two ranks or more"),
        ({"root": 16}, "root=16 is too large"),
        ({"routing": "ospf"}, "Use spray, ecmp"),
        ({"tolerance": -1}, "tolerance"),
        ({"cluster": "dgx-h100"}, "must be a Cluster"),
    ],
)
def test_bad_input_says_what_would_work(arguments, message):
    with pytest.raises(rs.InputError, match=message):
        rs.collective(**{"cluster": CLUSTER, "op": "all_reduce", "size": 1} | arguments)


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        ({"routing": "ecmp", "tolerance": 0}, "routing='spray' and tolerance=None"),
        ({"fold": False}, "fold=True"),
    ],
)
def test_a_run_too_large_to_list_is_refused_with_the_way_out(options, way_out):
    with pytest.raises(rs.InputError, match=way_out):
        rs.collective(rs.fat_tree("dgx-h100", gpus=8192), "all_to_all", "1GiB", **options)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((4, 4)), "shape"),
        ([[1, 2], [3]], "not a square table"),
        (-np.ones((16, 16)), r"matrix\[0\]\[0\] is -1"),
        (np.full((16, 16), np.nan), "is nan"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, message):
    with pytest.raises(rs.InputError, match=message):
        rs.all_to_all_v(CLUSTER, matrix)


def test_an_incast_shares_the_receivers_nic():
    matrix = np.zeros((16, 16))
    matrix[8:, 0] = 1e9
    assert rs.all_to_all_v(CLUSTER.ideal(), matrix).time == pytest.approx(8e9 / 50e9)


def test_nothing_to_send_takes_only_latency():
    empty = rs.all_to_all_v(CLUSTER.ideal(), np.zeros((16, 16)))
    assert (empty.time, empty.busbw, empty.lower_bound) == (0, 0, 0)
    assert 0 < rs.collective(CLUSTER, "all_reduce", 0).time < 1e-3


def test_ecmp_collides_where_spraying_does_not():
    cluster = rs.fat_tree("dgx-h100", gpus=128, queue_pairs=1).ideal()
    sprayed = rs.collective(cluster, "all_to_all", "1GiB", algorithm="direct").time
    hashed = {
        rs.collective(
            cluster, "all_to_all", "1GiB", algorithm="direct", routing="ecmp", seed=s
        ).time
        for s in range(3)
    }
    assert len(hashed) > 1
    assert min(hashed) > sprayed


def test_a_result_survives_pickling_and_its_schedule_plays_elsewhere():
    result = pickle.loads(pickle.dumps(rs.collective(CLUSTER, "all_to_all", "1GiB")))
    assert "lower bound" in repr(result)
    elsewhere = rs.play(rs.fat_tree("dgx-h100", gpus=32), result.schedule, "1GiB", ranks=range(16))
    assert elsewhere.time == pytest.approx(result.time, rel=1e-3)


def test_link_use_follows_the_two_phases():
    result = rs.collective(CLUSTER.ideal(), "all_to_all", "1GiB", algorithm="two_phase")
    use = result.link_use(intervals=20)
    for kind, first, last in [("domain", 1, 0), ("nic", 0, 1)]:
        rows = use.filter(kind=kind)
        assert (rows["mean"][0], rows["peak"][-1]) == pytest.approx((first, last))
    assert result.chart().to_dict()["title"]["text"].startswith("all_to_all")


def test_a_trace_holds_the_stages_in_order(tmp_path):
    result = rs.collective(CLUSTER.ideal(), "all_gather", "1GiB", algorithm="hierarchical")
    events = json.loads(result.to_perfetto(tmp_path / "t.json").read_text())["traceEvents"]
    first, second = (event for event in events if event["ph"] == "X")
    assert second["ts"] == pytest.approx(first["ts"] + first["dur"])
    assert second["ts"] + second["dur"] == pytest.approx(result.time * 1e6, abs=1e-3)


def test_jobs_interfere_only_where_they_share_links():
    cluster = rs.rail_only("dgx-h100", gpus=32).ideal()
    job = {"op": "all_to_all", "size": "1GiB", "algorithm": "direct"}
    apart = rs.concurrent(cluster, [job | {"ranks": range(16)}, job | {"ranks": range(16, 32)}])
    assert apart["slowdown"].to_list() == pytest.approx([1, 1])
    assert rs.concurrent(cluster, [job, job])["slowdown"].to_list() == pytest.approx([2, 2])
    later = rs.concurrent(cluster, [job, job | {"start": "1s"}])
    assert later["slowdown"].to_list() == pytest.approx([1, 1])


def test_a_bad_job_is_named():
    with pytest.raises(rs.InputError, match=r"jobs\[1\].*Did you mean 'size'"):
        rs.concurrent(CLUSTER, [{"op": "reduce", "size": 1}, {"op": "reduce", "sise": 1}])
