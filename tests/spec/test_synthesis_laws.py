"""What holds for every synthesized schedule on every graph."""

import pickle
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import railsim as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim._base.columns import Ragged
from railsim._base.errors import NoRouteError
from railsim.fabric.topologies.graphs import Edge
from railsim.papers.synthesis_graphs import graph
from railsim.schedules.goals import OPERATIONS
from reachability import is_cut_off
from strategies import calls, clusters, run

sizes = st.sampled_from([1e9, 1e5, 1e3])
operations = st.sampled_from(OPERATIONS)


@st.composite
def graphs(draw, max_gpus=6, max_switches=3):
    """A one-way cycle through all GPUs and switches in any order, and links at random."""
    names = [f"gpu{gpu}" for gpu in range(draw(st.integers(2, max_gpus)))]
    names += [f"switch{switch}" for switch in range(draw(st.integers(0, max_switches)))]
    cycle = draw(st.permutations(names))
    pairs = list(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    pairs += [draw(st.permutations(names))[:2] for _ in range(draw(st.integers(0, 10)))]
    rates, delays = st.sampled_from([1e10, 2.5e10, 1e11]), st.sampled_from([1e-6, 0, 3e-6])
    return graph("drawn", [Edge(*pair, draw(rates), draw(delays)) for pair in pairs])


def attempt(cluster, op, size, **options):
    """Switches do not copy, but they forward, so only a fault can cut a rank off."""
    try:
        return rs.synthesize(cluster, op, size, **options)
    except NoRouteError as error:
        assert is_cut_off(cluster, error.gpus, options.get("ranks", range(cluster.n_gpus))), error
        assume(False)


@settings(max_examples=40)
@given(graphs(max_gpus=5), operations, sizes, st.sampled_from(["milp", "astar", "lp", "greedy"]))
def test_every_method_verifies_and_is_not_below_the_bound(cluster, op, size, method):
    op = "all_to_all" if method == "lp" and op != "send_recv" else op
    result = rs.synthesize(cluster, op, size, method=method, chunks=1, time_limit=60)
    result.schedule.verify()
    assert result.method == method
    assert 0 < result.lower_bound <= result.time * (1 + 1e-9)


@given(calls(clusters(max_gpus=16, faults=True)), st.integers(1, 3))
def test_built_clusters_keep_their_rules(call, chunks):
    cluster, ranks = call["cluster"], call["ranks"]
    options = {"ranks": ranks, "root": call["root"], "chunks": chunks, "method": "greedy"}
    result = attempt(cluster, call["op"], call["size"], **options)
    links = result.links
    assert result.lower_bound <= result.time * (1 + 1e-9)
    assert (links["bytes"] <= links["bandwidth"] * result.time * (1 + 1e-9)).all()
    if result.chunks is None:
        assert cluster.domain.meshed
        assert cluster.relay != "domain"
    elif cluster.relay != "domain":
        assert set(result.sends["src"]) <= {*ranks, *cluster.fabric.gateway[ranks]}
    assert rs.play(cluster, result.schedule, call["size"], ranks=ranks).time == result.time


@given(calls(clusters(max_gpus=16, faults=True)))
def test_ranks_that_an_algorithm_can_join_get_a_schedule(call):
    run(call)
    options = {"ranks": call["ranks"], "root": call["root"], "chunks": 1, "method": "greedy"}
    assert rs.synthesize(call["cluster"], call["op"], call["size"], **options).time > 0


@settings(max_examples=30)
@given(graphs(), operations, st.integers(0, 10**6))
def test_a_send_that_does_not_wait_for_its_data_does_not_verify(cluster, op, which):
    schedule = rs.synthesize(cluster, op, 1e6, method="greedy", chunks=2).schedule
    waits = schedule.send_graph.after_arrived
    assume(len(waits.values))
    kept = np.arange(len(waits.values)) != which % len(waits.values)
    hasty = Ragged.grouped(waits.row_of_value[kept], waits.values[kept], len(waits))
    with pytest.raises(rs.ScheduleError, match=r"step \d+.*without waiting"):
        replace(schedule, stages=(replace(schedule.send_graph, after_arrived=hasty),)).verify()


@settings(max_examples=30)
@given(graphs(), st.integers(0, 99))
def test_any_matrix_is_delivered(cluster, seed):
    random, shape = np.random.default_rng(seed), (cluster.n_gpus,) * 2
    matrix = random.lognormal(14, 2, shape) * (random.random(shape) < 0.6)
    result = rs.synthesize(cluster, "all_to_all", matrix, method="greedy", chunks=4)
    pickle.loads(pickle.dumps(result)).schedule.verify()
    assert result.lower_bound <= result.time * (1 + 1e-9)
    assert result.bytes_sent >= (matrix.sum() - matrix.trace()) * (1 - 1e-9)


@given(graphs(), operations, sizes, st.integers(0, 10**6))
def test_a_bound_never_falls_when_a_link_fails(cluster, op, size, which):
    damaged = cluster.fail(links=[which % len(cluster.links)])
    before, after = (attempt(c, op, size, method="greedy", chunks=1) for c in (cluster, damaged))
    assert before.lower_bound <= after.lower_bound * (1 + 1e-9)
    assert after.lower_bound <= after.time * (1 + 1e-9)


@given(graphs(max_gpus=5, max_switches=2))
def test_the_all_gather_bound_is_the_tightest_of_all_cuts(cluster):
    fabric, times = cluster.fabric, []
    for side in map(np.array, product([False, True], repeat=fabric.n_nodes)):
        if 0 < (held := side[: fabric.n_gpus].mean()) < 1:
            times.append(held / fabric.bandwidth[side[fabric.src] & ~side[fabric.dst]].sum())
    bound = rs.collective(cluster.ideal(), "all_gather", 1e9).lower_bound
    assert bound == pytest.approx(max(times) * 1e9, rel=1e-9)


@pytest.mark.filterwarnings("ignore:A runtime uses this program")
@settings(max_examples=40)
@given(graphs(), st.sampled_from(OPERATIONS[:-1]), st.integers(1, 3))
def test_a_schedule_comes_back_from_msccl_with_its_bytes(tmp_path_factory, cluster, op, chunks):
    result = rs.synthesize(cluster, op, 1e9, method="greedy", chunks=chunks)
    path = result.schedule.to_msccl(tmp_path_factory.getbasetemp() / "law.xml")
    again = rs.play(cluster, rs.read_msccl(path), 1e9)
    assert again.bytes_sent == pytest.approx(result.bytes_sent)
    assert again.time >= result.lower_bound * (1 - 1e-9)


@pytest.mark.filterwarnings("ignore:A runtime uses this program")
@settings(max_examples=40)
@given(calls(clusters(max_gpus=8), ops=OPERATIONS[:-1]))
def test_a_built_in_algorithm_exports_or_says_why_not(tmp_path_factory, call):
    schedule, path = run(call).schedule, tmp_path_factory.getbasetemp() / "law.xml"
    try:
        schedule.to_msccl(path)
    except rs.InputError as refusal:
        other_root = call["op"] in ("broadcast", "reduce") and schedule.root != 0
        assert other_root or call["algorithm"] not in ("ring", "direct", "two_phase"), refusal
    else:
        assert rs.read_msccl(path).volume == pytest.approx(schedule.volume)
